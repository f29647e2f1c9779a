"""Group volume files into cases: determine each one's patient, and which file is the image."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fedrt.client.data.case import Case, DataIssue
from fedrt.client.data.structure_names import split_words
from fedrt.client.data.volumes import naming, path_names, tool_layouts
from fedrt.client.data.volumes.header import get_volume_stem, get_volume_suffix
from fedrt.client.data.volumes.io import read_volume_header
from fedrt.client.data.volumes.nnunet import find_nnunet_cases, is_nnunet_image, is_nnunet_label_map
from fedrt.client.data.volumes.path_names import ScanIdentity, identify_sibling_names
from fedrt.client.data.volumes.patients import (
    apply_patient_pattern,
    identify_directories,
    unify_patient_letter_case,
)
from fedrt.client.data.volumes.scan import VolumeScan
from fedrt.client.data.volumes.tool_layouts import (
    DATASTORE_FILE,
    build_paired_cases,
    get_uncorrected_stem,
    iter_paired_datasets,
)
from fedrt.shared.errors import FedrtError


def find_volume_cases(
    files: Sequence[Path],
    data_path: Path,
    *,
    dicom_directories: Collection[Path],
    patient_pattern: str | None = None,
) -> list[Case]:
    """Find the NIfTI, NRRD and MHA cases among the `files` of `data_path`, which may be a file."""
    if list(files) == [data_path]:
        cases, data_path = [build_single_file_case(files[0])], data_path.parent
    else:
        cases = unify_patient_letter_case(_find_layout_cases(files, data_path, dicom_directories))
    if patient_pattern:
        pattern = re.compile(patient_pattern)
        cases = [apply_patient_pattern(case, pattern, data_path) for case in cases]
    return [replace(case, has_prone_name=_has_prone_name(case)) for case in cases]


def _has_prone_name(case: Case) -> bool:
    """Volumes do not record the position. A word in the label overrides one in the patient id."""
    words = (*reversed(split_words(case.label)), *split_words(case.patient))
    return next((word for word in words if word in ("prone", "supine")), None) == "prone"


def _find_layout_cases(
    files: Sequence[Path], data_path: Path, dicom_directories: Collection[Path]
) -> list[Case]:
    volumes = tool_layouts.select_relevant_volumes(
        [path for path in files if get_volume_suffix(path)]
    )
    dataset_directories = {path.parents[1] for path in volumes if is_nnunet_image(path)}
    cases = []
    for path in files:
        if path.name.lower() == "dataset.json" and path.parent in dataset_directories:
            cases += find_nnunet_cases(
                path, [volume for volume in volumes if volume.is_relative_to(path.parent)]
            )
            volumes = [volume for volume in volumes if not volume.is_relative_to(path.parent)]
    if label_map := next(filter(is_nnunet_label_map, volumes), None):
        raise FedrtError(
            f"The labels in {label_map.parent} need imagesTr and a dataset.json that names them.",
            code="missing-dataset-json",
            hint="Pass the directory that contains all three.",
        )
    datastore_paths = {path.parent: path for path in files if path.name == DATASTORE_FILE}
    paired_volumes: set[Path] = set()
    for dataset in iter_paired_datasets(volumes, data_path):
        cases += build_paired_cases(dataset, datastore_paths.get(dataset.directory))
        paired_volumes.update(dataset.volumes)
    volumes = [path for path in volumes if path not in paired_volumes]
    return cases + find_directory_cases(volumes, data_path, dicom_directories=dicom_directories)


def has_image_name(path: Path, patient: str = "") -> bool:
    return naming.is_image_name(get_uncorrected_stem(path), patient)


def build_single_file_case(path: Path, identity: ScanIdentity | None = None) -> Case:
    """Build the case of an image without masks, named by its file or its parent directory."""
    stem = get_uncorrected_stem(path)
    if has_image_name(path) and not naming.has_digit(stem):
        return _build_case(path_names.split_patient_and_label(path.parent.name)[0], stem, path)
    identity = identity or ScanIdentity(*path_names.split_patient_and_label(stem))
    return _add_issues(_build_case(identity.patient, identity.label or "scan", path), identity)


def _add_issues(case: Case, identity: ScanIdentity) -> Case:
    return replace(case, issues=(*case.issues, *identity.issues))


def find_directory_cases(
    volumes: Sequence[Path], data_directory: Path, *, dicom_directories: Collection[Path]
) -> list[Case]:
    """Find the cases under `data_directory`. `dicom_directories` may contain stray volumes."""
    volumes_by_directory = defaultdict(list)
    derivative_directories = tool_layouts.locate_bids_derivatives(volumes, data_directory)
    for path in volumes:
        if naming.is_synthetic_ct_name(get_volume_stem(path)):
            continue  # model output is not training data
        is_in_mask_directory = path.parent != data_directory and naming.is_mask_directory_name(
            path.parent.name
        )
        scan_directory = derivative_directories.get(path) or path.parents[is_in_mask_directory]
        volumes_by_directory[scan_directory].append(path)
    _merge_sibling_directories(volumes_by_directory)
    identities = identify_directories(volumes_by_directory, data_directory)
    directories = [
        _VolumeDirectory.from_volumes(directory, identities[directory], paths)
        for directory, paths in volumes_by_directory.items()
    ]
    cases, flat_volumes = [], []
    for directory in directories:
        if directory.path in dicom_directories and not directory.named_images:
            cases += [_build_unassigned_case(path) for path in directory.candidate_images]
        elif directory.is_flat:
            flat_volumes += [
                path for path in directory.volumes if not naming.is_dose_name(get_volume_stem(path))
            ]
        else:
            cases += [
                _add_issues(case, identities[directory.path]) for case in directory.iter_cases()
            ]
    listed_patients = {case.patient for case in cases}
    for directory in directories:
        if (
            directory.is_non_ct
            and directory.patient not in listed_patients
            and not dicom_directories
        ):
            listed_patients.add(directory.patient)
            cases.append(directory.build_unusable_case(()))
    is_cohort = any(case.scan and case.scan.structures for case in cases)
    flat_identities = identify_sibling_names(list(map(get_uncorrected_stem, flat_volumes)))
    return cases + [
        _build_unassigned_case(path)
        if is_cohort
        else build_single_file_case(path, flat_identities[get_uncorrected_stem(path)])
        for path in flat_volumes
    ]


def _merge_sibling_directories(volumes_by_directory: dict[Path, list[Path]]) -> None:
    """Assign the masks in `pt7/masks` to the single image in `pt7/CT`, if it is the only scan."""
    children_by_parent = defaultdict(list)
    for directory in volumes_by_directory:
        if not naming.is_non_ct_name(directory.name):
            children_by_parent[directory.parent].append(directory)
    for parent, (directory, *siblings) in children_by_parent.items():
        masks = volumes_by_directory.get(parent, ())
        if masks and not siblings and all(mask.parent != parent for mask in masks):
            images = [
                path
                for path in volumes_by_directory[directory]
                if not naming.is_non_ct_name(get_volume_stem(path))
            ]
            if len(images) == 1 and naming.is_image_directory_name(directory.name):
                volumes_by_directory[directory] += volumes_by_directory.pop(parent)


@dataclass(frozen=True)
class _VolumeDirectory:
    path: Path
    patient: str
    label: str  # empty for the patient's top directory
    may_contain_multiple_patients: bool
    volumes: Sequence[Path]  # including those in its mask subdirectory
    candidate_images: Sequence[Path]
    named_images: Sequence[Path]  # the candidates that are named as an image
    masks: Sequence[Path]
    references: Sequence[Path]

    @classmethod
    def from_volumes(cls, path: Path, identity: ScanIdentity, volumes: Sequence[Path]) -> Self:
        patient = identity.patient
        references = [
            volume
            for volume in volumes
            if naming.is_reference_name(get_volume_stem(volume), patient)
        ]
        volumes = [volume for volume in volumes if volume not in references]
        may_contain_multiple_patients = identity.is_group or _has_several_patient_files(
            path, volumes
        )
        direct_volumes = [volume for volume in volumes if volume.parent == path]
        named_images = [
            volume
            for volume in direct_volumes
            if has_image_name(volume, _find_id_prefix(volume, patient))
            and _is_candidate_image(volume)
        ]
        has_named_ct = not all(_is_non_ct_volume(image, patient) for image in named_images)
        if has_named_ct and not may_contain_multiple_patients:
            # The remaining files are masks whatever their data type, so their headers are not read.
            direct_volumes = [
                volume
                for volume in direct_volumes
                if volume in named_images or _is_non_ct_volume(volume, patient)
            ]
        images = [
            volume
            for volume in direct_volumes
            if volume in named_images or _is_candidate_image(volume)
        ]
        return cls(
            path,
            patient,
            label=identity.label,
            may_contain_multiple_patients=may_contain_multiple_patients,
            volumes=volumes,
            candidate_images=[image for image in images if not _is_non_ct_volume(image, patient)],
            named_images=[image for image in named_images if not _is_non_ct_volume(image, patient)],
            masks=[volume for volume in volumes if volume not in images],
            references=references,
        )

    @property
    def is_flat(self) -> bool:
        """Whether each volume is the image of a different patient."""
        stems = [get_uncorrected_stem(path) for path in self.named_images]
        is_single_patient = path_names.are_scans_of_one_patient(stems) or stems == [self.patient]
        has_related_files = self.masks or self.references
        return (
            self.may_contain_multiple_patients and not has_related_files and not is_single_patient
        )

    @property
    def is_non_ct(self) -> bool:
        """Whether the directory name indicates a dose, MR or similar, and no file name a CT."""
        has_non_ct_name = naming.is_non_ct_name(self.label) or naming.is_dose_name(self.patient)
        return has_non_ct_name and not any(
            naming.is_ct_name(get_volume_stem(path)) for path in self.named_images
        )

    def iter_cases(self) -> Iterator[Case]:
        if self.is_non_ct:
            return
        images = self.named_images or self.candidate_images
        masks = sorted({*self.masks, *self.candidate_images}.difference(images))
        has_structures = any(
            not naming.is_body_mask_name(get_volume_stem(mask), self.patient) for mask in masks
        )
        if len(images) == 1:
            label = self.label or get_uncorrected_stem(images[0])
            yield _build_case(self.patient, label, images[0], masks, self.references)
        elif self.named_images and not has_structures:
            yield from self._build_case_per_image(images)
        else:
            yield self.build_unusable_case(images)

    def build_unusable_case(self, images: Sequence[Path]) -> Case:
        modality = naming.infer_modality(self.label)
        return Case(
            self.patient,
            self.label or "scan",
            modality,
            None,
            (self._build_image_selection_issue(images),),
        )

    def _build_case_per_image(self, images: Sequence[Path]) -> list[Case]:
        cases = [
            _build_case(
                self.patient,
                naming.join_label(self.label, get_uncorrected_stem(image)),
                image,
                (),
                self.references,
            )
            for image in images
        ]
        if not self.references or sum(case.modality == "CBCT" for case in cases) < 2:
            return cases
        issue = DataIssue(
            f"{self.references[0]} could belong to any of several CBCTs.",
            "Put each CBCT in a separate directory.",
            is_fatal=True,
            code="ambiguous-reference",
        )
        return [
            replace(case, issues=(issue,)) if case.modality == "CBCT" else case for case in cases
        ]

    def _build_image_selection_issue(self, images: Sequence[Path]) -> DataIssue:
        if not images:
            return DataIssue(
                f"{self.path} has no CT, only masks, 8-bit files or other image types.",
                "Create a directory per patient, with the CT, named ct, and a file per mask.",
                is_fatal=True,
                code="missing-image",
            )
        names = ", ".join(path.name for path in images)
        return DataIssue(
            f"Several files in {self.path} could be the image: {names:.500}.",
            "Name the image ct or cbct, and put each scan and its masks in a separate directory.",
            is_fatal=True,
            code="ambiguous-image",
        )


def _has_several_patient_files(directory: Path, volumes: Sequence[Path]) -> bool:
    """Accept `north/pt_1.nii` beside `north/pt_2.nii`."""
    stems = list(map(get_uncorrected_stem, volumes))
    return (
        all(map(path_names.is_patient_name, stems))
        and not path_names.is_patient_name(directory.name)
        and len({path_names.split_patient_and_label(stem)[0] for stem in stems}) > 1
    )


def _find_id_prefix(path: Path, patient: str) -> str:
    """Return the longest id that the file name repeats: `pt7_week1` or, by default, `patient`."""
    directory_names = (
        name
        for name in path.parts[-3:-1]
        if re.match(rf"{re.escape(name)}[ _.-]", path.name)
        and naming.has_digit(name)
        and not path_names.is_scan_name(name)
    )
    return max((*directory_names, tool_layouts.find_bids_prefix(path)), key=len) or patient


def _is_candidate_image(path: Path) -> bool:
    try:
        return not (naming.is_mask_name(get_volume_stem(path)) or read_volume_header(path).is_mask)
    except FedrtError:
        return True  # the error is reported if the file is used


def _is_non_ct_volume(path: Path, patient: str) -> bool:
    """Test the file name without the patient id, since `MR0042` is a record number."""
    return naming.is_non_ct_name(get_volume_stem(path).removeprefix(_find_id_prefix(path, patient)))


def _build_case(
    patient: str,
    label: str,
    image: Path,
    masks: Sequence[Path] = (),
    references: Sequence[Path] = (),
) -> Case:
    modality = naming.infer_modality(label, get_volume_stem(image))
    named_masks = [
        (
            tool_layouts.find_roi_name(path)
            or naming.parse_structure_name(path, _find_id_prefix(path, patient)),
            path,
        )
        for path in masks
    ]
    try:
        reference = _get_single_reference(references) if modality == "CBCT" else None
        scan = VolumeScan(read_volume_header(image), modality, named_masks, reference)
        return Case(patient, label, modality, scan)
    except FedrtError as error:
        return Case(patient, label, modality, None, (DataIssue.from_error(error),))


def _get_single_reference(references: Sequence[Path]) -> Path | None:
    if len(references) > 1:
        raise FedrtError(
            f"{references[0]} and {references[1].name} are references of the same CBCT.",
            code="ambiguous-reference",
            hint="Remove one of them.",
        )
    return next(iter(references), None)


def _build_unassigned_case(path: Path) -> Case:
    issue = DataIssue(
        f"{path} is among other scans but belongs to no case, and is ignored.",
        "If it is a CT, move it to a directory named after its patient.",
        is_fatal=True,
        code="unassigned-volume",
    )
    return replace(build_single_file_case(path), scan=None, issues=(issue,))
