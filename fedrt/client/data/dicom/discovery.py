"""Group the files of a DICOM export into cases, regardless of directory layout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedrt.client.data.case import Case, DataIssue
from fedrt.client.data.dicom.acquisitions import split_acquisitions
from fedrt.client.data.dicom.config import DicomConfig, contains_any_phrase
from fedrt.client.data.dicom.headers import (
    CT,
    REG,
    RTSTRUCT,
    SEG,
    UNKNOWN_DICOM,
    DicomHeader,
    SeriesHeader,
    read_dicom_headers,
)
from fedrt.client.data.dicom.parser import build_unreadable_file_issue
from fedrt.client.data.dicom.references import StructureSetFile
from fedrt.client.data.dicom.rtstruct_reader import RtstructReader
from fedrt.client.data.dicom.scan import DicomScan
from fedrt.client.data.dicom.seg_reader import SegReader
from fedrt.client.data.dicom.series import ImageSeries, SliceTable, build_scan_label
from fedrt.client.data.dicom.slice_geometry import SliceGeometryError
from fedrt.client.data.dicom.stack_issues import iter_stack_issues
from fedrt.client.data.dicom.structure_selection import StructureSetLinks, select_structures
from fedrt.shared.records import compute_digest

_PATIENT_DIRECTORY_HINT = (
    "Give each patient one directory directly under the data directory, and set "
    '`patient_id = "folder"` under [dicom] in site.toml.'
)
_MAX_LISTED_ISSUES = 3  # per case


def find_dicom_cases(
    files: Sequence[Path],
    *,
    data_directory: Path,
    dicom_config: DicomConfig,
    cache_directory: Path | None,
) -> list[Case]:
    """Return a case per CT acquisition, and cases without a scan for the remaining issues."""
    export_index = _ExportIndex(data_directory, dicom_config)
    for path, header in read_dicom_headers(files, cache_directory):
        export_index.add_file(path, header)
    return sorted(export_index.build_cases(), key=lambda case: (case.patient, case.label))


class _ExportIndex:
    def __init__(self, data_directory: Path, dicom_config: DicomConfig) -> None:
        self.data_directory, self.dicom_config = data_directory, dicom_config
        self.patient_resolver = PatientIdResolver(data_directory, dicom_config)
        self.slice_tables: dict[tuple[str, str], SliceTable] = {}
        self.structure_sets: list[StructureSetFile] = []
        self.referenced_series_uids: set[str] = set()
        self.registrations: dict[str, list[Path]] = defaultdict(list)  # by patient
        # Structure sets, and files whose series is unknown.
        self.unreadable_files: list[tuple[Path, DicomHeader]] = []
        # The kind of each series, by patient and series UID.
        self.non_ct_series: dict[str, dict[str, str]] = defaultdict(dict)

    def add_file(self, path: Path, header: DicomHeader) -> None:
        series = header.series
        patient = self.patient_resolver.resolve_patient_id(path, series)
        if series.kind == REG:
            self.registrations[patient].append(path)
        if series.kind == CT and (series.uid or header.planes):
            key = (patient, series.uid or f"{path.parent} {series.frame_of_reference_uid}")
            if key not in self.slice_tables:
                self.slice_tables[key] = SliceTable(series, patient)
                self.patient_resolver.add_ct_series(patient, series)
            self.slice_tables[key].add_file(path, header)
        elif header.structure_set:
            self.structure_sets.append(
                StructureSetFile(path, header, header.structure_set, patient)
            )
            self.referenced_series_uids.update(header.structure_set.series_uids)
        elif series.kind in (CT, RTSTRUCT, SEG, UNKNOWN_DICOM):
            self.unreadable_files.append((path, header))
        elif series.patient_id or (series.uid and self.dicom_config.patient_id == "folder"):
            self.non_ct_series[patient][series.uid] = series.kind

    def build_cases(self) -> list[Case]:
        structure_set_issues: dict[str, list[DataIssue]] = defaultdict(list)
        directory_issues: dict[tuple[str, Path], list[DataIssue]] = defaultdict(list)
        for path, header in self.unreadable_files:
            patient = self.patient_resolver.resolve_patient_id(path, header.series)
            issue = build_unreadable_file_issue(path, header.error_message, header.error_code)
            if header.series.kind == RTSTRUCT and patient in self.patient_resolver.ct_identities:
                # It may belong to any of the patient's scans.
                structure_set_issues[patient].append(issue)
            else:
                directory_issues[patient, path.parent].append(issue)

        sets_by_patient = defaultdict(list)
        for structure_set in self.structure_sets:
            sets_by_patient[structure_set.patient].append(structure_set)
        ct_series = [
            image_series
            for table in self.slice_tables.values()
            for image_series in split_acquisitions(table, sets_by_patient[table.patient])
        ]
        links, cases = self._link_structure_sets(ct_series)
        scans: list[Case] = []
        references: list[Case] = []
        for image_series in ct_series:
            case = self._build_case(
                image_series, links[image_series], structure_set_issues[image_series.patient]
            )
            (references if self._is_reference(image_series) else scans).append(case)
        cases += link_cbct_references(scans, references, self.registrations)
        for (patient, directory), issues in directory_issues.items():
            cases.append(
                self._build_case_without_scan(
                    patient, "unreadable", directory, _truncate_issues(issues)
                )
            )
        for patient in self.non_ct_series.keys() - {case.patient for case in cases}:
            kinds = ", ".join(sorted(set(self.non_ct_series[patient].values())))
            issue = DataIssue(
                f"There is no CT, only {kinds}.",
                "Export the CT too.",
                is_fatal=True,
                code="missing-ct",
            )
            cases.append(
                self._build_case_without_scan(patient, "no CT", self.data_directory, [issue])
            )
        return cases

    def _build_case_without_scan(
        self, patient: str, title: str, path: Path, issues: list[DataIssue]
    ) -> Case:
        label = build_scan_label(title, identity=path.relative_to(self.data_directory).parts)
        return Case(patient, label, "CT", None, tuple(issues))

    def _link_structure_sets(
        self, ct_series: Sequence[ImageSeries]
    ) -> tuple[Mapping[ImageSeries, StructureSetLinks], list[Case]]:
        """Return each series' structure sets, and a case for each set without a series."""
        by_patient, by_uid = defaultdict(list), defaultdict(list)
        for image_series in ct_series:
            by_patient[image_series.patient].append(image_series)
            by_uid[image_series.series.uid].append(image_series)
            by_uid[image_series.series.frame_of_reference_uid].append(image_series)
        links: dict[ImageSeries, dict[StructureSetFile, DataIssue | None]] = defaultdict(dict)
        orphans = []
        for structure_set in self.structure_sets:
            patient, content = structure_set.patient, structure_set.content
            referenced_series = structure_set.find_referenced_series(by_patient[patient])
            if not referenced_series:
                # Search other patients too, so that a patient id mismatch is reported as such.
                uids = (*content.series_uids, *structure_set.frame_of_reference_uids)
                candidates = dict.fromkeys(series for uid in uids for series in by_uid[uid])
                referenced_series = structure_set.find_referenced_series(list(candidates))
            if len(referenced_series) > 1 and not (
                content.series_uids or structure_set.image_uid_hashes
            ):
                referenced_series = self._prefer_planning_ct(referenced_series)
            for image_series in referenced_series:
                mismatch = structure_set.find_mismatch(image_series, referenced_series)
                links[image_series][structure_set] = mismatch
            if not referenced_series:
                non_ct_kinds = self.non_ct_series.get(patient, {})
                issue = structure_set.build_orphan_issue(by_patient[patient], non_ct_kinds)
                orphans.append(
                    self._build_case_without_scan(
                        patient, content.label, structure_set.path, [issue]
                    )
                )
        return links, orphans

    def _prefer_planning_ct(self, candidates: list[ImageSeries]) -> list[ImageSeries]:
        """Narrow the series in the frame of reference of a structure set without references."""
        planning_cts = [
            image_series
            for image_series in candidates
            if image_series.infer_modality(self.dicom_config) == "CT"
            and not self._is_reference(image_series)
        ]
        # If the CT has a structure set already, this one may well be a CBCT's.
        if any(
            image_series.series.uid in self.referenced_series_uids for image_series in planning_cts
        ):
            return candidates
        return planning_cts or candidates

    def _is_reference(self, image_series: ImageSeries) -> bool:
        return contains_any_phrase(image_series.series.description, self.dicom_config.reference)

    def _build_case(
        self,
        image_series: ImageSeries,
        links: StructureSetLinks,
        structure_set_issues: list[DataIssue],
    ) -> Case:
        names_by_set, issues = select_structures(image_series, links, self.dicom_config)
        issues = [
            replace(issue, scope="contours")
            for issue in issues + _truncate_issues(structure_set_issues)
        ]
        issues += _truncate_issues(image_series.read_issues)
        scan, modality = None, image_series.infer_modality(self.dicom_config)
        if not image_series.read_issues:
            try:
                stack, slices = image_series.build_stack()
            except SliceGeometryError as error:
                issues.append(DataIssue.from_error(error))
            else:
                stack_issues = iter_stack_issues(stack, image_series, list(names_by_set))
                issues += (replace(issue, scope="image") for issue in stack_issues)
                scan = DicomScan(stack, slices, self.dicom_config, image_series.series, modality)
                for structure_set, names in names_by_set.items():
                    reader = (
                        SegReader(structure_set.path, stack)
                        if structure_set.series.kind == SEG
                        else RtstructReader(
                            structure_set.path, stack, self.dicom_config.interpolate
                        )
                    )
                    issues += scan.add_structures(reader, names)
        issues += self.patient_resolver.iter_issues(image_series.patient, image_series.series)
        return Case(image_series.patient, image_series.label, modality, scan, tuple(issues))


def _truncate_issues(issues: list[DataIssue]) -> list[DataIssue]:
    if (omitted_count := len(issues) - _MAX_LISTED_ISSUES) <= 0:
        return issues
    summary_issue = DataIssue(
        f"{omitted_count} more files cannot be read.",
        "Export them again.",
        is_fatal=True,
        code=issues[_MAX_LISTED_ISSUES].code,
    )
    return [*issues[:_MAX_LISTED_ISSUES], summary_issue]


class PatientIdResolver:
    """Assigns files to patients. It never guesses, because every split is by patient."""

    def __init__(self, data_directory: Path, dicom_config: DicomConfig) -> None:
        self._data_directory = data_directory
        self._uses_directory_names = dicom_config.patient_id == "folder"
        # The (PatientID, name and birth date) pairs in each patient's CT series.
        self.ct_identities: dict[str, set[tuple[str, str]]] = defaultdict(set)

    def resolve_patient_id(self, path: Path, series: SeriesHeader) -> str:
        if self._uses_directory_names:
            directory_names = path.relative_to(self._data_directory).parts[:-1]
            return directory_names[0] if directory_names else self._data_directory.resolve().name
        return series.patient_id or f"no id {compute_digest(series.study_uid or series.uid)[:8]}"

    def add_ct_series(self, patient: str, series: SeriesHeader) -> None:
        self.ct_identities[patient].add((series.patient_id, series.name_and_birth_date))

    def iter_issues(self, patient: str, series: SeriesHeader) -> Iterator[DataIssue]:
        if not (series.patient_id or self._uses_directory_names):
            # It could belong to any other patient, and so leak between training and test sets.
            yield DataIssue(
                "The scan has no patient id.",
                _PATIENT_DIRECTORY_HINT,
                is_fatal=len(self.ct_identities) > 1,
                code="missing-patient-id",
            )
        elif len(self.ct_identities[patient]) > 1:
            yield DataIssue(
                "The scans assigned to this patient differ in id, name or date of birth.",
                f"Check whether they belong to several people. {_PATIENT_DIRECTORY_HINT}",
                code="conflicting-patient-identity",
            )


def link_cbct_references(
    cases: Sequence[Case], references: Sequence[Case], registrations: Mapping[str, Sequence[Path]]
) -> list[Case]:
    """Attach REG objects and deformed CTs to the CBCTs in `cases`.

    Returns `cases`, followed by an unusable case for each of `references` without a unique CBCT.
    """
    cbcts_by_frame: dict[tuple[str, str], list[DicomScan]] = defaultdict(list)
    for case in cases:
        if case.modality == "CBCT" and isinstance(case.scan, DicomScan):
            case.scan.registrations = registrations.get(case.patient, ())
            cbcts_by_frame[_get_patient_frame_key(case)].append(case.scan)
    references_by_frame = defaultdict(list)
    for reference in references:
        references_by_frame[_get_patient_frame_key(reference)].append(reference)
    unused_references = []
    for (patient, frame_uid), frame_references in references_by_frame.items():
        cbcts = cbcts_by_frame[patient, frame_uid]
        if frame_uid and len(frame_references) == len(cbcts) == 1:
            cbcts[0].reference = frame_references[0].scan
        else:
            unused_references += [
                _build_unused_reference_case(reference, len(cbcts), len(frame_references))
                for reference in frame_references
            ]
    return [*cases, *unused_references]


def _get_patient_frame_key(case: Case) -> tuple[str, str]:
    frame_uid = case.scan.frame_of_reference_uid if isinstance(case.scan, DicomScan) else ""
    return case.patient, frame_uid


def _build_unused_reference_case(reference: Case, cbct_count: int, reference_count: int) -> Case:
    if not reference.scan:
        return reference
    issue = DataIssue(
        f"This deformed CT is not used: its frame of reference has {cbct_count} CBCT series and "
        f"{reference_count} deformed.",
        "Export one deformed CT for each CBCT, in that CBCT's frame of reference.",
        is_fatal=True,
        code="unmatched-reference",
    )
    return replace(reference, scan=None, issues=(issue,))
