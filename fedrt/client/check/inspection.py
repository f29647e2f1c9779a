"""Inspect a dataset's cases as training would read them, with one scan in memory at a time."""

import hashlib
import multiprocessing
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedrt.client.check import CHECK_PAGE_FILENAME
from fedrt.client.check.alias_suggestions import build_alias_proposals
from fedrt.client.check.cache import clear_check_directory
from fedrt.client.check.findings import flag_cbct_pairs, flag_duplicate_images, flag_volume_outliers
from fedrt.client.check.report import CaseReport, CheckReport, ScanInspection, StructureMeasurement
from fedrt.client.config import SiteSettings
from fedrt.client.data.archives import get_source_file
from fedrt.client.data.case import Case, DataIssue
from fedrt.client.data.dicom.headers import NOT_DICOM, read_dicom_header
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.laterality import iter_laterality_issues
from fedrt.client.data.listing import compute_file_fingerprint, iter_files
from fedrt.client.data.nifti_export import (
    export_case,
    open_export_directory,
    plan_export_directories,
)
from fedrt.client.data.rendering import render_contour_overlay
from fedrt.client.data.signature import compute_signature
from fedrt.client.data.volumes.header import get_volume_suffix
from fedrt.shared.config.study import Study
from fedrt.shared.daemon import start_parent_watchdog
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import PRIVATE_FILE_MODE, remove_partial_files, write_atomically
from fedrt.shared.records import compute_digest

MAX_SLICE_SPACING_MM = 10
SUBPROCESS_FILE_THRESHOLD = 10_000


def inspect_dataset(
    data_path: Path,
    study: Study | None,
    settings: SiteSettings,
    check_directory: Path,
    code_fingerprint: str,
    export_directory: Path | None,
    report_progress: Callable[[int, int], None],
) -> CheckReport:
    required_structures = study.structures if study else ()
    try:
        cases = _discover_cases(
            data_path, settings, required_structures if study else None, check_directory
        )
    except FedrtError:  # such as no scan: every cached patient may have been removed
        clear_check_directory(check_directory)
        raise
    remove_partial_files(check_directory / "scans")

    patients_with_cbct = {case.patient for case in cases if case.modality == "CBCT"}
    reports, cache_keys = [], set()
    with (
        open_export_directory(export_directory)
        if export_directory
        else nullcontext() as staging_directory
    ):
        case_directories = (
            plan_export_directories(cases, staging_directory)
            if staging_directory
            else [None] * len(cases)
        )
        for case, case_directory in zip(cases, case_directories, strict=True):
            inspection = ScanInspection()
            if case.scan:
                cache_key = compute_digest(
                    code_fingerprint,
                    settings.dicom.model_dump(),
                    bool(study),
                    required_structures,
                    dict(case.structure_name_map),
                    compute_file_fingerprint(case.scan.files),
                )[:32]
                cache_keys.add(cache_key)
                cache_path = check_directory / "scans" / f"{cache_key}.json"
                inspection = _load_or_inspect_case(case, study, cache_path, case_directory)
            reports.append(report := _build_case_report(case, inspection))
            # Without a study, a patient with a CBCT may be intended for synthesis.
            if report.is_usable and (
                required_structures or not (study or case.patient in patients_with_cbct)
            ):
                _flag_missing_contours(report, required_structures)
            report.issues.sort(key=lambda issue: not issue.is_fatal)
            report_progress(len(reports), len(cases))
    for path in check_directory.glob("scans/[!.]*"):
        if path.stem not in cache_keys:  # delete the patient data of removed scans
            path.unlink(missing_ok=True)

    flag_volume_outliers(reports)
    proposals, aliases_toml = build_alias_proposals(cases, required_structures, settings.aliases)
    return CheckReport(
        data_path=data_path,
        page_path=check_directory / CHECK_PAGE_FILENAME,
        cases=reports,
        issues=flag_cbct_pairs(cases, reports) if study and study.task == "cbct-to-ct" else [],
        required_structures=required_structures,
        proposed_aliases=proposals,
        aliases_toml=aliases_toml,
        duplicates=flag_duplicate_images(reports),
        unused_files=_count_unused_files(data_path, cases),
        export_directory=export_directory,
    )


def _discover_cases(
    data_path: Path,
    settings: SiteSettings,
    required_structures: Sequence[str] | None,
    cache_directory: Path,
) -> list[Case]:
    find_site_cases = partial(
        find_cases,
        data_path,
        aliases=settings.aliases,
        dicom_config=settings.dicom,
        patient_pattern=settings.patient_pattern,
        structures=required_structures,
        cache_directory=cache_directory,
    )
    if not any(islice(iter_files(data_path), SUBPROCESS_FILE_THRESHOLD, None)):
        return find_site_cases()
    # Python does not release the memory of this many paths, so a subprocess lists them.
    # Unlike the default, forkserver, fork does not rerun a script that has no `__main__` guard.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    with futures.ProcessPoolExecutor(1, context, initializer=start_parent_watchdog) as pool:
        return pool.submit(find_site_cases).result()


def _load_or_inspect_case(
    case: Case, study: Study | None, cache_path: Path, export_directory: Path | None
) -> ScanInspection:
    overlay_path = cache_path.with_suffix(".jpg")
    if not export_directory and overlay_path.exists():
        with suppress(OSError, FedrtError):
            return ScanInspection.load(cache_path)
    inspection = inspect_case(
        case, study=study, overlay_path=overlay_path, export_directory=export_directory
    )
    with suppress(ValueError):  # a scan with a non-Unicode file name is not cached
        inspection.save(cache_path)
    return inspection


def inspect_case(
    case: Case, *, study: Study | None, overlay_path: Path, export_directory: Path | None
) -> ScanInspection:
    """Measure `case`, render its overlay and, if it is usable, export it."""
    scan, has_study = case.scan, study is not None
    assert scan
    study_names = {name_in_file: name for name, name_in_file in case.structure_name_map.items()}
    study_names = study_names if has_study else {name: name for name in scan.structures}
    structures, masks, invalid_names, issues = {}, {}, set(), []
    try:
        for name_in_file, mask, mask_issues in scan.inspect_masks(study_names):
            name = study_names[name_in_file]
            volume_cm3 = round(mask.voxel_count * scan.grid.voxel_volume_cm3, 9)
            empty_note = mask_issues[0].message if mask_issues else f"{name_in_file} is empty."
            structures[name] = StructureMeasurement(
                name_in_file=name_in_file,
                volume_cm3=volume_cm3,
                note="" if volume_cm3 else empty_note,
            )
            if volume_cm3:
                masks[name] = mask
            if any(issue.is_fatal for issue in mask_issues):
                invalid_names.add(name)
            issues += mask_issues if has_study else _downgrade_issues(mask_issues, bool(volume_cm3))
        hu = scan.read_hu()
        reference = scan.read_reference()
    except FedrtError as error:
        return ScanInspection(issues=(DataIssue.from_error(error),))

    laterality_issues = list(iter_laterality_issues(hu, masks, scan.grid, case.modality))
    issues += (
        laterality_issues if has_study else _downgrade_issues(laterality_issues, has_volume=True)
    )
    overlay = render_contour_overlay(hu, list(masks.values()), scan.grid)
    write_atomically(overlay_path, overlay, mode=PRIVATE_FILE_MODE)
    lacks_contours = study and study.structures and not masks
    if export_directory and not (lacks_contours or any(issue.is_fatal for issue in issues)):
        valid_masks = {name: mask for name, mask in masks.items() if name not in invalid_names}
        export_case(hu, valid_masks, scan.grid, export_directory, case.modality, reference)
    return ScanInspection(
        structures=structures,
        issues=tuple(dict.fromkeys(issues)),
        has_reference=reference is not None,
        fingerprint=_compute_image_fingerprint(hu),
        signature=compute_signature(hu, scan.grid),
        overlay_path=f"{overlay_path.parent.name}/{overlay_path.name}",
    )


def _downgrade_issues(issues: list[DataIssue], has_volume: bool) -> list[DataIssue]:
    """Make `issues` non-fatal, as no structure is required, and drop those of point structures."""
    return [
        DataIssue(
            issue.message,
            f"A study that requires it cannot use this scan. {issue.hint}",
            code=issue.code,
        )
        if issue.is_fatal
        else issue
        for issue in issues
        if issue.is_fatal or has_volume
    ]


def _compute_image_fingerprint(hu: NDArray[np.int16]) -> str:
    """Compute a digest that is independent of headers and slice order, or `""` if blank."""
    sample = np.ascontiguousarray(hu[:, ::4, ::4])
    if sample.min() == sample.max():
        return ""
    return hashlib.sha256(str(sorted(zlib.crc32(plane) for plane in sample)).encode()).hexdigest()


def _build_case_report(case: Case, inspection: ScanInspection) -> CaseReport:
    issues = [*case.issues, *inspection.issues]
    report = CaseReport(case.patient, case.label, case.modality, "", issues, inspection)
    if not case.scan:
        return report
    grid = case.scan.grid
    spacing_text = " x ".join(f"{spacing_mm:.3g}" for spacing_mm in grid.spacing_mm[::-1])
    report.geometry = f"{' x '.join(map(str, grid.shape[::-1]))} voxels of {spacing_text} mm"
    if (step_mm := max(grid.spacing_mm)) > MAX_SLICE_SPACING_MM:
        message = f"The slices are {step_mm:.3g} mm apart, too far for accurate volumes."
        issues.append(
            DataIssue(message, "Export a series with thinner slices.", code="thick-slices")
        )
    return report


def _flag_missing_contours(report: CaseReport, required_structures: Sequence[str]) -> None:
    missing_names = [name for name in required_structures if name not in report.volumes_cm3]
    if not report.volumes_cm3:
        message = (
            f"The scan has no contoured structure{' of the study' * bool(required_structures)}."
        )
        hint = "To train or score segmentation on it, export it with its contours."
        report.issues.append(
            DataIssue(message, hint, is_fatal=bool(required_structures), code="no-structures")
        )
    elif missing_names:
        hint = "Training and scoring use the other structures. If the name differs, add an alias."
        report.issues.append(
            DataIssue(
                f"Not contoured: {', '.join(missing_names)}.", hint, code="missing-structures"
            )
        )


def _count_unused_files(data_path: Path, cases: Sequence[Case]) -> dict[str, int]:
    used_files = {
        str(get_source_file(path)) for case in cases if case.scan for path in case.scan.files
    }
    unused_files = (Path(file) for file in iter_files(data_path) if file not in used_files)
    return dict(Counter(map(_classify_file, unused_files)).most_common())


def _classify_file(path: Path) -> str:
    kind = read_dicom_header(path).series.kind
    return (
        (get_volume_suffix(path) or path.suffix.lower() or "other") if kind == NOT_DICOM else kind
    )
