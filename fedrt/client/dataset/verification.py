"""Verification of a site's current data against a frozen cohort, whose patient ids it keeps."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from fedrt.client.data.archives import get_source_file
from fedrt.client.data.case import AMBIGUOUS_PATIENT_CODE, Case
from fedrt.client.data.listing import is_archive
from fedrt.client.dataset.cohort import (
    MAX_LISTED_SCANS,
    Cohort,
    compute_image_digests,
    format_scan_name,
)
from fedrt.shared.errors import ErrorCode, FedrtError, SiteError


def restore_frozen_names(cases: Sequence[Case], frozen_cohorts: Sequence[Cohort]) -> list[Case]:
    """Give each case the patient and label under which its image is in `frozen_cohorts`.

    Images are read only if a frozen name is absent. The caller still verifies the contents.
    """
    frozen_scans = [scan for cohort in frozen_cohorts for scan in cohort.all_scans]
    frozen_keys = {(scan.patient, scan.label) for scan in frozen_scans}
    usable_keys = {(case.patient, case.label) for case in cases if case.is_usable}
    if frozen_keys <= usable_keys:
        return _omit_excluded_archives(cases, frozen_cohorts)
    scans_by_digest = {scan.image_digest: scan for scan in frozen_scans}
    matched_keys = frozen_keys & usable_keys
    restored_cases = []
    for case in cases:
        issues = tuple(issue for issue in case.issues if issue.code != AMBIGUOUS_PATIENT_CODE)
        is_matched = case.is_usable and (case.patient, case.label) in frozen_keys
        digests: Sequence[str] = ()
        if case.scan and not is_matched and replace(case, issues=issues).is_usable:
            with suppress(FedrtError):  # reported when the cohort is read
                digests = compute_image_digests(case.scan.read_hu())
        if not (scan := next(filter(None, map(scans_by_digest.get, digests)), None)):
            restored_cases.append(case)
        elif (scan.patient, scan.label) not in matched_keys:  # otherwise an excluded duplicate
            matched_keys.add((scan.patient, scan.label))
            restored_cases.append(
                replace(case, patient=scan.patient, label=scan.label, issues=issues)
            )
    restored_cases.sort(key=lambda case: (case.patient, case.label))
    return _omit_excluded_archives(restored_cases, frozen_cohorts)


def _omit_excluded_archives(cases: Sequence[Case], frozen_cohorts: Sequence[Cohort]) -> list[Case]:
    """Omit the scans in an archive, or in a directory of archives, that 0.2.0 could not read."""
    excluded_names = {
        name
        for cohort in frozen_cohorts
        if cohort.is_legacy
        for scan in cohort.excluded_scans
        if scan.label.lower().endswith(".zip")
        for name in (scan.label, scan.patient)
    }
    frozen_keys = {(scan.patient, scan.label) for cohort in frozen_cohorts for scan in cohort.scans}

    def is_excluded(case: Case) -> bool:
        if not case.scan or (case.patient, case.label) in frozen_keys:
            return False
        source_file = get_source_file(case.scan.files[0])
        return is_archive(source_file) and not excluded_names.isdisjoint(source_file.parts)

    return [case for case in cases if not (excluded_names and is_excluded(case))]


def verify_cohort(cohort: Cohort, frozen_cohort: Cohort) -> None:
    """Raise `SiteError` if a scan was added, removed or changed since `frozen_cohort`."""
    if changes := list(islice(_iter_changes(cohort, frozen_cohort), MAX_LISTED_SCANS)):
        raise SiteError(
            ErrorCode.COHORT_CHANGED,
            f"The cohort has changed since the study began: {'; '.join(changes)}.",
            hint="Restore the data to resume. New data need a new study: another --out in a "
            "simulation, or another `seed` in a deployment.",
        )


def _iter_changes(cohort: Cohort, frozen_cohort: Cohort) -> Iterator[str]:
    old_digests, new_digests = (
        {(scan.patient, scan.label): scan.content_digest for scan in scans}
        for scans in (frozen_cohort.all_scans, cohort.all_scans)
    )
    added_keys = new_digests.keys() - old_digests.keys()
    if frozen_cohort.is_legacy:  # it remains without the scans that only later releases can read
        excluded_keys = {(scan.patient, scan.label) for scan in frozen_cohort.excluded_scans}
        excluded_patients = {key[0] for key in excluded_keys} - {key[0] for key in old_digests}
        added_keys = {key for key in added_keys - excluded_keys if key[0] not in excluded_patients}
    for key in sorted(old_digests.keys() | added_keys):
        if key not in old_digests:
            yield f"{format_scan_name(*key)} is new"
        elif key not in new_digests:
            yield f"{format_scan_name(*key)} is missing or unusable"
        elif old_digests[key] != new_digests[key]:
            yield f"{format_scan_name(*key)} has a different image or contours"
