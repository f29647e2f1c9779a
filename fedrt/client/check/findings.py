"""Findings that compare scans: volume outliers, duplicate images and CBCT pairing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fedrt.client.check.report import CaseReport, format_volume_cm3
from fedrt.client.data.case import Case, DataIssue
from fedrt.client.data.signature import find_matching_pairs, group_linked_items
from fedrt.client.tasks.cbct_to_ct.pairing import classify_initial_alignment, find_planning_ct
from fedrt.shared.errors import FedrtError

_MIN_SCANS_FOR_OUTLIERS = 5
_OUTLIER_THRESHOLD_MADS = 3.5 * 1.4826  # 3.5 robust standard deviations, in MADs
_MIN_OUTLIER_RATIO = 2


def flag_volume_outliers(case_reports: Sequence[CaseReport]) -> None:
    """Flag outlying log volumes, by median and median absolute deviation (MAD)."""
    measurements_by_structure = defaultdict(list)
    for case in case_reports:
        if case.is_usable:
            for name, volume_cm3 in case.volumes_cm3.items():
                measurements_by_structure[name].append((case, volume_cm3))
    for name, measurements in measurements_by_structure.items():
        if len(measurements) < _MIN_SCANS_FOR_OUTLIERS:
            continue
        log_volumes = np.log([volume_cm3 for _, volume_cm3 in measurements])
        deviations = np.abs(log_volumes - np.median(log_volumes))
        threshold = max(_OUTLIER_THRESHOLD_MADS * np.median(deviations), np.log(_MIN_OUTLIER_RATIO))
        median_cm3 = format_volume_cm3(np.exp(np.median(log_volumes)))
        for index in np.flatnonzero(deviations > threshold):
            case, volume_cm3 = measurements[index]
            message = f"{name} has {format_volume_cm3(volume_cm3)} cm3; the median is {median_cm3}."
            case.issues.append(DataIssue(message, "Review its contour.", code="volume-outlier"))
            case.outliers.add(name)


def flag_duplicate_images(case_reports: Sequence[CaseReport]) -> list[list[CaseReport]]:
    """Flag identical images, and matching ones under several patient ids. Return the groups."""
    reports_by_fingerprint = defaultdict(list)
    for case in case_reports:
        if case.inspection.fingerprint:
            reports_by_fingerprint[case.inspection.fingerprint].append(case)
    groups = [group for group in reports_by_fingerprint.values() if len(group) > 1]
    for group in groups:
        for case in group:
            duplicate = next((report for report in group if report.patient != case.patient), None)
            location = (
                f"under the patient id {duplicate.patient}" if duplicate else "of the same patient"
            )
            message = f"The image is a duplicate of one {location}."
            case.issues.append(
                DataIssue(
                    message, "Remove one: a study uses only the first.", code="duplicate-image"
                )
            )
    unique_reports = [group[0] for group in reports_by_fingerprint.values()]
    return groups + _flag_matching_images(unique_reports)


def _flag_matching_images(case_reports: Sequence[CaseReport]) -> list[list[CaseReport]]:
    pairs = find_matching_pairs([case.inspection.signature for case in case_reports])
    reports_by_root = defaultdict(list)
    for index, root_index in group_linked_items(range(len(case_reports)), pairs).items():
        reports_by_root[root_index].append(case_reports[index])
    groups = [
        group for group in reports_by_root.values() if len({case.patient for case in group}) > 1
    ]
    for group in groups:
        for case in group:
            match = next(report for report in group if report.patient != case.patient)
            case.issues.append(
                DataIssue(
                    f"The image shows the same patient as one under the id {match.patient}.",
                    "A study counts them as one patient, in one fold. Remove it if it is a copy.",
                    code="same-patient",
                )
            )
    return groups


def flag_cbct_pairs(cases: Sequence[Case], reports: Sequence[CaseReport]) -> list[DataIssue]:
    """Record the reference that a `cbct-to-ct` study will use for each CBCT, without registering.

    Return the issues of the site as a whole.
    """
    cases_by_patient: dict[str, list[Case]] = defaultdict(list)
    fingerprints, blank_cases, cbct_cases = set(), [], []
    for case, report in zip(cases, reports, strict=True):
        if not report.is_usable:
            continue
        if not (fingerprint := report.inspection.fingerprint):
            report.issues.insert(
                0,
                DataIssue(
                    "The image is blank.", "Export it again.", is_fatal=True, code="blank-image"
                ),
            )
            blank_cases.append(case)
        elif fingerprint in fingerprints:  # a study uses only the first duplicate
            continue
        fingerprints.add(fingerprint)
        cases_by_patient[case.patient].append(case)
        if case.modality == "CBCT" and fingerprint:
            cbct_cases.append((case, report))
    patients_with_ct = {case.patient for case in cases if case.modality == "CT"}
    for case, report in cbct_cases:
        try:
            report.reference = _describe_reference(
                case, report, cases_by_patient[case.patient], blank_cases
            )
        except FedrtError as error:
            report.issues.insert(0, DataIssue.from_error(error))
        if report.is_usable and not report.reference:
            report.issues.append(_build_unpaired_issue(has_ct=case.patient in patients_with_ct))
    return list(_iter_site_issues([report for report in reports if report.is_usable]))


def _describe_reference(
    case: Case, report: CaseReport, patient_cases: Sequence[Case], blank_cases: list[Case]
) -> str:
    if report.inspection.has_reference:
        return "your own deformed CT"
    if not (ct := find_planning_ct(case, patient_cases)):
        return ""
    if ct in blank_cases:
        raise FedrtError("The planning CT is blank.", code="blank-image", hint="Export it again.")
    assert case.scan and ct.scan
    name = f"the CT {ct.label}" if ct.label else "the patient's CT"
    alignment = classify_initial_alignment(case.scan.find_rigid_transform(ct.scan))
    return f"{name}, to be registered from a {alignment}"


def _build_unpaired_issue(*, has_ct: bool) -> DataIssue:
    cause = "its patient's CT cannot be used" if has_ct else "its patient has no CT"
    return DataIssue(
        f"This CBCT can train unpaired, but not be scored: {cause}.",
        "To score it, add a usable planning CT or a deformed reference CT.",
        code="unpaired-cbct",
    )


def _iter_site_issues(usable_reports: Sequence[CaseReport]) -> Iterator[DataIssue]:
    modalities = {report.modality for report in usable_reports}
    has_reference = any(report.reference for report in usable_reports)
    hint = "Add some. If DICOM series are misclassified, set `ct` or `cbct` in site.toml."
    if "CBCT" not in modalities:
        yield DataIssue(
            "There is no usable CBCT, so this site cannot train or score.",
            hint,
            code="missing-cbct",
        )
    elif not has_reference and "CT" not in modalities:
        yield DataIssue(
            "There is no usable CT, so this site cannot train or score.", hint, code="missing-ct"
        )
    elif not has_reference:
        yield DataIssue(
            "No CBCT has a reference, so this site can train but will get no scores.",
            "Export some patients' CT and CBCT under the same patient id.",
            code="no-cbct-pairs",
        )
