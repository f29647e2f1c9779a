"""Resampling of a cohort to the plan's grid, cached for all arms and runs with that plan."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from fedrt import __version__
from fedrt.client.data.case import Case
from fedrt.client.data.resampling import validate_resampled_size
from fedrt.client.dataset.cohort import Cohort, CohortScan, ExcludedScan
from fedrt.client.dataset.partitions import PreprocessedScan, ScansByPatient
from fedrt.client.training.task import Task
from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import Study
from fedrt.shared.errors import FedrtError, SiteError
from fedrt.shared.filesystem import (
    PRIVATE_DIRECTORY_MODE,
    PRIVATE_FILE_MODE,
    create_directory_atomically,
    escape_surrogates,
    lock_directory,
    remove_partial_files,
    write_csv,
)
from fedrt.shared.records import compute_digest

EXCLUSION_REASON_FILE = "left-out.txt"


def ensure_cache_directory(directory: Path, populate: Callable[[Path], None]) -> Path:
    """Return `directory`, first populating it under an inter-process lock if it is missing."""
    if not directory.exists():
        with lock_directory(directory.parent, blocking=True):
            remove_partial_files(directory.parent)
            if not directory.exists():
                with create_directory_atomically(
                    directory, mode=PRIVATE_DIRECTORY_MODE
                ) as partial_directory:
                    populate(partial_directory)
    return directory


def compute_cache_key(
    scan: CohortScan,
    patient_scans: Sequence[CohortScan],
    study: Study,
    plan: Plan,
    version: str = __version__,
) -> str:
    """Return the name of the cache entry that fedrt `version` writes for `scan`."""
    digests = [entry.content_digest for entry in (scan, *patient_scans)]
    return compute_digest(version, study.task, study.structures, plan.spacing_mm, digests)[:32]


def preprocess_cohort(
    task: Task,
    cohort: Cohort,
    cache_directory: Path,
    find_cases: Callable[[], Iterable[Case]],
    check_interrupt: Callable[[], None] = lambda: None,
) -> tuple[ScansByPatient, list[ExcludedScan]]:
    """Return each patient's scans, and the scans that `task` rejected. Read only uncached ones."""
    study, cohort_scans = task.study, cohort.scans_by_patient

    @cache
    def load_cases() -> dict[tuple[str, str], Case]:
        return {(case.patient, case.label): case for case in find_cases()}

    def populate_entry(scan: CohortScan, entry_directory: Path) -> None:
        check_interrupt()
        patient_cases = {
            patient_scan.label: load_cases()[patient_scan.patient, patient_scan.label]
            for patient_scan in cohort_scans[scan.patient]
        }
        case = patient_cases.pop(scan.label)
        assert case.scan
        validate_resampled_size(case.scan.grid, task.plan)
        try:
            task.preprocess_case(case, list(patient_cases.values()), entry_directory)
        except SiteError:
            raise
        except FedrtError as error:
            for patient_case in (case, *patient_cases.values()):
                # Raises on a read error, which may be transient and so must not be cached.
                CohortScan.from_case(patient_case)
            (entry_directory / EXCLUSION_REASON_FILE).write_text(
                escape_surrogates(str(error)), encoding="utf-8"
            )

    scans: ScansByPatient = {}
    excluded_scans = []
    study_subgroups = set(study.experiments.subgroups)
    for scan in cohort.scans:
        cache_key = compute_cache_key(scan, cohort_scans[scan.patient], study, task.plan)
        entry_directory = ensure_cache_directory(
            cache_directory / cache_key, partial(populate_entry, scan)
        )
        if (entry_directory / EXCLUSION_REASON_FILE).exists():
            reason = (entry_directory / EXCLUSION_REASON_FILE).read_text(encoding="utf-8")
            excluded_scans.append(
                ExcludedScan(patient=scan.patient, label=scan.label, reason=reason)
            )
        else:
            subgroups = frozenset(study_subgroups & {scan.modality, scan.position})
            preprocessed_case = task.load_preprocessed_case(entry_directory)
            preprocessed_scan = PreprocessedScan(
                scan.label, subgroups, preprocessed_case, task.can_validate(preprocessed_case)
            )
            scans.setdefault(scan.patient, []).append(preprocessed_scan)
    return scans, excluded_scans


def build_scan_rows(
    task: Task, scans_by_patient: ScansByPatient, patient_aliases: Mapping[str, str]
) -> list[dict[str, object]]:
    """Build one row per scan, with the task's preprocessing metadata."""
    return [
        {"patient": patient, "scan": scan.label}
        | task.get_scan_metadata(scan.preprocessed_case)
        | ({"same_patient_as": patient_aliases[patient]} if patient in patient_aliases else {})
        for patient, scans in scans_by_patient.items()
        for scan in scans
    ]


def write_scans_csv(output_directory: Path, rows: list[dict[str, object]]) -> None:
    header = list(dict.fromkeys(column for row in rows for column in row))
    write_csv(
        output_directory / "scans.csv",
        header,
        ([row.get(column) for column in header] for row in rows),
        mode=PRIVATE_FILE_MODE,
    )
