"""Attach NIfTI, NRRD and MHA masks to the DICOM scans that they are stored beside."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrt.client.data.case import Case, DataIssue
from fedrt.client.data.dicom.scan import DicomScan
from fedrt.client.data.volumes import naming
from fedrt.client.data.volumes.header import VolumeHeader, get_volume_stem
from fedrt.client.data.volumes.io import read_volume_header, read_volume_voxels
from fedrt.client.data.volumes.masks import is_on_image_grid
from fedrt.client.data.volumes.scan import VolumeScan
from fedrt.shared.errors import FedrtError


def attach_volume_masks(
    cases: Sequence[Case], volumes: Sequence[Path]
) -> tuple[list[Case], set[Path]]:
    """Return `cases` with the masks among `volumes`, and the paths of these masks."""
    # The scans at or below each directory, by patient.
    scans_by_directory: dict[Path, dict[str, list[_MaskTarget]]] = defaultdict(dict)
    targets = [
        _MaskTarget(case, case.scan) if isinstance(case.scan, DicomScan) else None for case in cases
    ]
    for target in filter(None, targets):
        for directory in target.image_header.path.parents:
            scans_by_directory[directory].setdefault(target.case.patient, []).append(target)
    scan_patients = {case.patient for case in cases if case.scan}
    # The location of a case without a scan is unknown, so a mask in any subdirectory may be its.
    has_unlocated_patient = len(scan_patients) == 1 and any(
        case.patient not in scan_patients for case in cases
    )

    volumes_by_owner = defaultdict(list)
    for path in volumes:
        for directory in path.parents:
            if patients := set(scans_by_directory.get(directory, ())):
                branch = _get_branch(path, directory)
                is_adjacent = branch == directory or naming.is_mask_directory_name(branch.name)
                if len(patients) > 1 or (has_unlocated_patient and not is_adjacent):
                    patients &= {
                        directory.name,
                        *path.relative_to(directory).parts,
                        get_volume_stem(path),
                    }
                if len(patients) == 1:
                    volumes_by_owner[directory, min(patients)].append(path)
                break
    mask_paths: set[Path] = set()
    for (directory, patient), paths in volumes_by_owner.items():
        mask_paths |= _assign_masks(paths, directory, scans_by_directory[directory][patient])
    return [
        target.build_case() if target else case for case, target in zip(cases, targets, strict=True)
    ], mask_paths


class _MaskTarget:
    """A DICOM scan, and the mask files that match it."""

    def __init__(self, case: Case, scan: DicomScan) -> None:
        self.case, self.scan = case, scan
        self.image_header = VolumeHeader(scan.slice_paths[0], scan.grid, is_8_bit=False)
        self.mask_paths: list[Path] = []
        self.ambiguous_path: Path | None = None

    def build_case(self) -> Case:
        case, issues = self.case, []
        if self.ambiguous_path:
            issues.append(
                DataIssue(
                    f"{self.ambiguous_path} is on the grid of several scans of this patient.",
                    "Put each scan and its masks in a separate directory.",
                    is_fatal=not (self.scan.structures or self.mask_paths),
                    scope="contours",
                    code="ambiguous-series",
                )
            )
        named_paths = [
            (naming.parse_structure_name(path, case.patient), path) for path in self.mask_paths
        ]
        reader = VolumeScan(self.image_header, case.modality, named_paths)
        names = list(dict.fromkeys(reader.structures))
        if self.scan.structures:  # a file such as CT_mask.nii.gz names no further structure
            names = [
                name
                for name in names
                if not (
                    naming.is_image_name(name, case.patient) or naming.is_mask_directory_name(name)
                )
            ]
        issues += self.scan.add_structures(reader, names)
        return replace(case, issues=(*case.issues, *issues))


def _assign_masks(
    volumes: Sequence[Path], directory: Path, targets: list[_MaskTarget]
) -> set[Path]:
    """Assign the masks among `volumes`, under `directory`, to the `targets` of one patient."""
    patient = targets[0].case.patient
    masks = [path for path in volumes if _is_mask(path, patient)]
    images = [path for path in set(volumes).difference(masks) if not _is_non_ct(path, patient)]
    # A volume image owns the masks that are closer to it than to the DICOM files.
    image_branches = {
        _get_branch(path, directory)
        for path in images
        if naming.is_image_name(get_volume_stem(path), patient)
    }
    assigned_paths = set()
    for path in masks:
        if not image_branches.isdisjoint((directory, _get_branch(path, directory))):
            continue
        matches = [target for target in targets if is_on_image_grid(path, target.image_header)]
        matches = [target for target in matches if target.case.modality == "CT"] or matches
        if not (matches or images or targets[1:] or targets[0].scan.structures):
            matches = targets  # reading the mask reports why it does not match
        for target in matches:
            assigned_paths.add(path)
            if len(matches) == 1:
                target.mask_paths.append(path)
            else:
                target.ambiguous_path = path
    return assigned_paths


def _get_branch(path: Path, directory: Path) -> Path:
    """Return the subdirectory of `directory` that contains `path`, or `directory` itself."""
    return directory.joinpath(*path.parent.relative_to(directory).parts[:1])


def _is_non_ct(path: Path, patient: str) -> bool:
    return naming.is_non_ct_name(get_volume_stem(path).removeprefix(patient))


def _is_mask(path: Path, patient: str) -> bool:
    stem = get_volume_stem(path)
    if naming.is_mask_name(stem) or naming.is_mask_directory_name(path.parent.name):
        return True
    if _is_non_ct(path, patient):
        return False
    try:
        if (header := read_volume_header(path)).is_mask:
            return True
        if naming.is_image_name(stem, patient):
            return False
        voxels = read_volume_voxels(header)
    except FedrtError:
        return False  # volume discovery reports it
    return bool(((voxels == 0) | (voxels == voxels.max())).all())
