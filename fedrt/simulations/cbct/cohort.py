"""Copy a cohort and add a simulated CBCT for every CT."""

import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedrt.client.config import SITE_FILE, SiteSettings
from fedrt.client.data.case import Case, Scan
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask
from fedrt.client.data.nifti_export import (
    REFERENCE_FILENAME,
    append_position_suffix,
    export_case,
    mark_patient_directories,
)
from fedrt.shared.config.settings import format_toml
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import (
    PRIVATE_DIRECTORY_MODE,
    create_directory_atomically,
    encode_file_name,
    remove_abandoned_directories,
    write_atomically,
)
from fedrt.shared.records import compute_digest
from fedrt.simulations.cbct.scanner import CBCT_PROFILES, resolve_cbct_profile_name, simulate_cbct
from fedrt.simulations.markers import (
    SIMULATED_CBCT_MARKER_FILE,
    has_phantom_marker,
    write_phantom_marker,
)

ScanProgressCallback = Callable[[str], None]


def write_pseudo_cbct(
    settings: SiteSettings,
    output_directory: Path,
    *,
    profile: str,
    seed: int = 0,
    report_progress: ScanProgressCallback = print,
) -> int:
    """Write the cohort to `output_directory`, and return the number of simulated CBCTs."""
    assert settings.data
    profile = resolve_cbct_profile_name(profile)
    output_directory = output_directory.resolve()
    if output_directory.is_relative_to(settings.data.resolve()):
        raise FedrtError(
            f"{output_directory} is inside the data directory.",
            code="output-inside-data",
            hint=f"Choose a directory outside {settings.data}.",
        )
    for directory in (output_directory, output_directory.parent):
        remove_abandoned_directories(directory)
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise FedrtError(
            f"{output_directory} is not an empty directory.",
            code="output-exists",
            hint="Choose a new directory.",
        )
    cases = find_cases(
        settings.data,
        aliases=settings.aliases,
        dicom_config=settings.dicom,
        patient_pattern=settings.patient_pattern,
    )

    # Write atomically: a cohort with missing patients would be split into different folds.
    with create_directory_atomically(
        output_directory, mode=PRIVATE_DIRECTORY_MODE
    ) as partial_directory:
        scan_counts: Counter[str] = Counter()
        for case in cases:
            try:
                patient_directory = partial_directory / encode_file_name(case.patient)
                _write_scan_pair(
                    case,
                    patient_directory,
                    scan_counts[case.patient] + 1,
                    profile,
                    seed,
                    report_progress,
                )
                scan_counts[case.patient] += 1
            except FedrtError as error:
                report_progress(f"{case.patient}, {case.label}: excluded. {error}")
        if not scan_counts:
            raise FedrtError(
                f"{settings.data} has no usable CT.",
                code="no-usable-scans",
                hint="Run `fedrt check` to list the causes.",
            )
        _write_marker(partial_directory, "every CBCT here from the CT beside it", profile, seed)
        _write_site_file(settings, partial_directory)
        mark_patient_directories(partial_directory)
        if has_phantom_marker(settings.data):
            write_phantom_marker(partial_directory)
    return scan_counts.total()


def _write_scan_pair(
    case: Case,
    patient_directory: Path,
    scan_number: int,
    profile_name: str,
    seed: int,
    report_progress: ScanProgressCallback,
) -> None:
    if not (case.is_usable and case.scan):
        raise next(issue for issue in case.issues if issue.is_fatal).to_error()
    if case.modality != "CT":
        raise FedrtError("The scan is already a CBCT.", code="wrong-modality")
    hu, grid = case.scan.read_hu(), case.scan.grid
    masks = _read_valid_masks(
        case.scan, lambda message: report_progress(f"{case.patient}, {case.label}: {message}")
    )
    rng = np.random.default_rng(
        int(compute_digest(seed, profile_name, case.patient, case.label), 16)
    )
    ct_directory, cbct_directory = (
        patient_directory / append_position_suffix(f"{modality}-{scan_number}", case)
        for modality in ("ct", "cbct")
    )
    export_case(hu, masks, grid, ct_directory, "CT")
    shutil.copytree(ct_directory, cbct_directory)
    (cbct_directory / "ct.nii.gz").rename(cbct_directory / REFERENCE_FILENAME)
    export_case(
        simulate_cbct(hu, grid, CBCT_PROFILES[profile_name], rng), {}, grid, cbct_directory, "CBCT"
    )
    _write_marker(
        cbct_directory, f"this CBCT from the patient's CT {case.label!r}", profile_name, seed
    )
    report_progress(f"{case.patient}, {case.label}: wrote {cbct_directory.name}.")


def _read_valid_masks(scan: Scan, report_progress: ScanProgressCallback) -> dict[str, Mask]:
    masks: dict[str, Mask] = {}
    for name in scan.structures:
        try:
            masks |= scan.read_masks([name])
        except FedrtError as error:
            report_progress(f"{name} is excluded. {error}")
    return masks


def _write_marker(directory: Path, description: str, profile_name: str, seed: int) -> None:
    text = (
        f"fedrt generated {description}, with profile {profile_name} and seed {seed}. "
        "It was not acquired by a scanner.\n"
    )
    write_atomically(directory / SIMULATED_CBCT_MARKER_FILE, text)


def _write_site_file(settings: SiteSettings, data_directory: Path) -> None:
    """Copy the aliases and policy, which apply to the same patients.

    Unset keys stay unset, since a simulation has another default for `release_own_models`.
    """
    tables = settings.model_dump(include={"aliases", "policy"}, exclude_unset=True)
    write_atomically(data_directory / SITE_FILE, format_toml(tables))
