"""The Python API of the data check."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedrt.api.context import StrPath, collect_warnings, public_api, to_path
from fedrt.api.studies import StudyLike, load_study


@dataclass(frozen=True, kw_only=True)
class CheckedScan:
    """The result of `check` for one scan."""

    patient: str
    label: str  # unique among a patient's scans
    modality: str  # CT or CBCT
    usable: bool
    problems: tuple[str, ...]
    volumes_cm3: dict[str, float]  # by structure


@dataclass(frozen=True, kw_only=True)
class Check:
    """The result of `check`."""

    scans: tuple[CheckedScan, ...]
    problems: tuple[str, ...]  # of the dataset as a whole
    page: Path  # an HTML report with an overlay of each scan


@public_api()
def check(
    data: StrPath | None = None,
    *,
    study: StudyLike | None = None,
    site: StrPath | None = None,
    out: StrPath | None = None,
    export: StrPath | None = None,
    progress: Callable[[int, int], None] = lambda completed_count, total_count: None,
) -> Check:
    """List the scans in a dataset, and validate them as a study would.

    Args:
        data: The data directory. Defaults to `data` in the site file.
        study: The study whose structures and task the scans must support.
        site: The site.toml with the aliases and DICOM settings.
        out: The parent directory of the page and the cache. Defaults to ~/.cache/fedrt.
        export: An empty or new directory in which to write the usable scans as NIfTI.
        progress: Called with the completed and total scan counts, unless the result is cached.

    Returns:
        Every scan, usable or not, with its problems and structure volumes.

    Raises:
        FedrtError: If no scan is found, a settings file is invalid, or `out` or `export` is
            inside the data or cannot be written.
    """
    from fedrt.client.check import command

    with collect_warnings():
        output = command.run_data_check(
            to_path(data),
            study=None if study is None else load_study(study),
            site_file=to_path(site),
            output_directory=to_path(out),
            export_directory=to_path(export),
            report_progress=progress,
        )
    result = output.result
    scans = (
        CheckedScan(
            patient=case["patient"],
            label=case["label"],
            modality=case["modality"],
            usable=case["usable"],
            problems=tuple(case["problems"]),
            volumes_cm3={
                name: measurement["volume_cm3"] for name, measurement in case["structures"].items()
            },
        )
        for case in result["cases"]
    )
    return Check(scans=tuple(scans), problems=tuple(result["problems"]), page=Path(result["page"]))
