"""Run the data check. Imports are deferred, so that a cached result returns quickly."""

import json
import os
import site
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import fedrt
from fedrt.client.check import CHECK_PAGE_FILENAME
from fedrt.client.check.cache import get_check_directory, remove_orphaned_checks, save_data_path
from fedrt.client.data.listing import compute_file_fingerprint, iter_files, resolve_existing_path
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import (
    PRIVATE_DIRECTORY_MODE,
    PRIVATE_FILE_MODE,
    create_directories,
    lock_directory,
    remove_partial_files,
    write_atomically,
)

if TYPE_CHECKING:
    from fedrt.shared.config.study import Study

_CACHED_OUTPUT_FILENAME = "answer.json"


class CheckOutput(NamedTuple):
    result: dict[str, Any]  # see `CheckReport.to_json_dict`
    text: str  # for a terminal, with ANSI colors

    @property
    def json(self) -> str:
        return json.dumps(self.result, indent=1)


def run_data_check(
    data_path: Path | None,
    *,
    study: Path | Study | None = None,
    site_file: Path | None = None,
    output_directory: Path | None = None,
    export_directory: Path | None = None,
    report_progress: Callable[[int, int], None] = lambda completed_count, total_count: None,
) -> CheckOutput:
    """Check the scans under `data_path` or, if it is None, under the `data` of `site_file`.

    The page and the cache are written to an owner-only subdirectory of `output_directory`, which
    defaults to ~/.cache/fedrt. As in other commands, `data_path` may itself be a site file.
    """
    remove_orphaned_checks()
    if data_path and data_path.suffix.lower() == ".toml" and not site_file:
        data_path, site_file = None, data_path
    data_path = resolve_existing_path(data_path or _read_site_data_path(site_file))
    for directory in filter(None, (output_directory, export_directory)):
        if Path(os.path.realpath(directory)).is_relative_to(data_path.resolve()):
            raise FedrtError(
                f"{directory} is inside the data directory.",
                code="output-inside-data",
                hint=f"Choose a directory outside {data_path}.",
            )
    check_directory = get_check_directory(data_path, output_directory)

    code_fingerprint = _compute_code_fingerprint()
    settings_files = [path.absolute() for path in (study, site_file) if isinstance(path, Path)]
    input_fingerprint = compute_file_fingerprint(chain(settings_files, iter_files(data_path)))
    fingerprint = code_fingerprint + getattr(study, "id", "") + input_fingerprint
    if not export_directory and (output := _load_cached_output(check_directory, fingerprint)):
        return output

    from fedrt.client.check.html_report import write_check_page
    from fedrt.client.check.inspection import inspect_dataset
    from fedrt.client.check.text_report import format_check_report
    from fedrt.client.config import SiteSettings
    from fedrt.shared.config.study import Study

    settings = SiteSettings.from_data_path(data_path, site_file)
    study = Study.from_toml_file(study) if isinstance(study, Path) else study
    cache_path = check_directory / _CACHED_OUTPUT_FILENAME
    try:
        create_directories(check_directory, PRIVATE_DIRECTORY_MODE)
        check_directory.chmod(PRIVATE_DIRECTORY_MODE)
        # The lock keeps the page, its images and the cached output consistent.
        with lock_directory(check_directory, blocking=True):
            remove_partial_files(check_directory)
            save_data_path(check_directory, data_path)
            cache_path.unlink(missing_ok=True)
            report = inspect_dataset(
                data_path,
                study,
                settings,
                check_directory,
                code_fingerprint,
                export_directory,
                report_progress,
            )
            write_check_page(report, report.page_path)
            output = CheckOutput(report.to_json_dict(), format_check_report(report))
            if not export_directory:
                content = json.dumps({"fingerprint": fingerprint, **output._asdict()})
                write_atomically(cache_path, content, mode=PRIVATE_FILE_MODE)
    except OSError as error:
        raise FedrtError(
            f"Cannot write {error.filename or check_directory}: {error.strerror}.",
            code="os-error",
            hint="Free some disk space, or choose another directory with --out or --export.",
        ) from None
    return output


def _compute_code_fingerprint() -> str:
    """Fingerprint fedrt and its libraries, so that only the code that wrote a cache reads it.

    Installing or upgrading a library changes the modification time of its site-packages directory.
    """
    library_directories = [*site.getsitepackages(), site.getusersitepackages()]
    package_files = iter_files(Path(fedrt.__file__).parent)
    return compute_file_fingerprint(chain(library_directories, package_files))


def _load_cached_output(check_directory: Path, fingerprint: str) -> CheckOutput | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        cache = json.loads((check_directory / _CACHED_OUTPUT_FILENAME).read_bytes())
        if cache["fingerprint"] == fingerprint and (check_directory / CHECK_PAGE_FILENAME).exists():
            return CheckOutput(cache["result"], cache["text"])
    return None


def _read_site_data_path(site_file: Path | None) -> Path:
    from fedrt.client.config import SiteSettings

    if not (site_file and (data_path := SiteSettings.from_toml_file(site_file).data)):
        raise FedrtError(
            "No data directory was given.",
            code="missing-data-directory",
            hint="Pass the directory to check, or a site file that sets `data`.",
        )
    return data_path
