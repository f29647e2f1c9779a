"""Export cases as a NIfTI cohort that every command can read."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import AIR_HU, Case, Modality
from fedrt.client.data.dicom.slice_geometry import compute_slice_normal
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.listing import is_empty_or_absent
from fedrt.client.data.structure_names import split_words
from fedrt.client.data.volumes import naming
from fedrt.client.data.volumes.io import write_named_mask, write_volume
from fedrt.client.data.volumes.path_names import split_patient_and_label
from fedrt.client.data.volumes.patients import PATIENT_MARKER_FILE
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import (
    PRIVATE_DIRECTORY_MODE,
    create_directories,
    create_directory_atomically,
    encode_file_name,
    lock_directory,
    remove_partial_files,
    write_atomically,
)

REFERENCE_FILENAME = "reference.nii.gz"
_MAX_STEM_BYTES = 200  # file systems allow 255 for the whole name


@contextmanager
def open_export_directory(export_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, since a partial export would look like a complete cohort."""
    if not is_empty_or_absent(export_directory):
        raise FedrtError(
            f"{export_directory} is not an empty directory.",
            code="output-exists",
            hint="Pass a new directory to --export.",
        )
    create_directories(export_directory, PRIVATE_DIRECTORY_MODE)
    with lock_directory(export_directory):
        remove_partial_files(export_directory)
        with create_directory_atomically(
            export_directory, mode=PRIVATE_DIRECTORY_MODE
        ) as staging_directory:
            yield staging_directory
            mark_patient_directories(staging_directory)


def mark_patient_directories(export_directory: Path) -> None:
    """Mark each subdirectory as one patient, so that ids such as `HN017_1` are read back whole."""
    for directory in export_directory.glob("*/"):
        write_atomically(directory / PATIENT_MARKER_FILE, "")


def plan_export_directories(cases: Sequence[Case], export_directory: Path) -> list[Path | None]:
    """Return each usable case's directory: the patient's, or one inside it for several scans."""
    scan_counts = Counter(case.patient for case in cases if case.is_usable)
    scan_numbers: Counter[str] = Counter()
    directories: list[Path | None] = []
    for case in cases:
        scan_numbers[case.patient] += case.is_usable
        scan_name = (
            f"{case.modality}_{scan_numbers[case.patient]}" if scan_counts[case.patient] > 1 else ""
        )
        directory = (
            export_directory
            / encode_file_name(case.patient)
            / append_position_suffix(scan_name, case)
        )
        directories.append(directory if case.is_usable else None)
    return directories


def append_position_suffix(directory_name: str, case: Case) -> str:
    """Append the position, which NIfTI does not record, unless supine is read by default."""
    if case.position == "prone" or "prone" in split_words(case.patient):
        return f"{directory_name}_{case.position}".lstrip("_")
    return directory_name


def export_case(
    hu: NDArray[np.int16],
    masks: Mapping[str, Mask],
    grid: VoxelGrid,
    output_directory: Path,
    modality: Modality,
    reference: NDArray[np.int16] | None = None,
) -> None:
    orthogonal_grid, slice_offsets = _remove_shear(grid)

    def shift_slices(voxels: NDArray, fill_value: int) -> NDArray:
        if orthogonal_grid.shape == grid.shape:
            return voxels
        shifted_voxels = np.full(orthogonal_grid.shape, fill_value, voxels.dtype)
        for z, (y, x) in enumerate(slice_offsets):
            shifted_voxels[z, y : y + grid.shape[1], x : x + grid.shape[2]] = voxels[z]
        return shifted_voxels

    for image, filename in ((hu, f"{modality.lower()}.nii.gz"), (reference, REFERENCE_FILENAME)):
        if image is not None:
            write_volume(shift_slices(image, AIR_HU), orthogonal_grid, output_directory / filename)
    for name, path in _plan_mask_paths(masks, output_directory).items():
        voxels = shift_slices(masks[name].to_dense(grid.shape), False)
        # The name is stored only where needed, so that renaming any other file still takes effect.
        if _is_name_recoverable(name, path):
            write_volume(voxels, orthogonal_grid, path)
        else:
            write_named_mask(voxels, orthogonal_grid, path, name)


def _plan_mask_paths(names: Iterable[str], output_directory: Path) -> dict[str, Path]:
    """Choose paths that are read as masks, and are distinct on a case-insensitive file system."""
    paths, used_keys = {}, set()
    for name in names:
        stem = encode_file_name(name).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        if any(
            naming.is_image_name(stem, patient) or naming.is_reference_name(stem, patient)
            for patient in ("", *_list_possible_patient_ids(output_directory))
        ) or naming.is_synthetic_ct_name(stem):
            stem = f"mask_{stem}"
        candidates = chain([stem], (f"{stem}_{number}" for number in count(2)))
        unique_stem = next(text for text in candidates if _fold_case(text) not in used_keys)
        used_keys.add(_fold_case(unique_stem))
        paths[name] = output_directory / f"{unique_stem}.nii.gz"
    return paths


def _fold_case(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()


def _is_name_recoverable(name: str, path: Path) -> bool:
    return all(
        naming.parse_structure_name(path, patient) == name
        for patient in _list_possible_patient_ids(path.parent)
    )


def _list_possible_patient_ids(scan_directory: Path) -> set[str]:
    """List the ids that discovery may derive from the scan's directory or from its parent."""
    names = (scan_directory.name, scan_directory.parent.name)
    return {*map(unquote, names), *(split_patient_and_label(name)[0] for name in names)}


def _remove_shear(grid: VoxelGrid) -> tuple[VoxelGrid, NDArray[np.intp]]:
    """Return `grid` without gantry shear, which NIfTI cannot store, and each slice's offset in it.

    Slices shift by whole pixels, which preserves values and volumes. The position error is at
    most half a pixel.
    """
    in_plane_mm, normal = grid.axis_vectors_mm[1:], compute_slice_normal(grid.axis_vectors_mm)
    shift_per_slice = grid.axis_vectors_mm[0] @ np.linalg.pinv(in_plane_mm)
    shifts = np.rint(np.outer(range(grid.shape[0]), shift_per_slice)).astype(np.intp)
    min_shift = shifts.min(axis=0)
    shape = (grid.shape[0], *(grid.shape[1:] + np.ptp(shifts, axis=0)).tolist())
    axis_vectors_mm = np.vstack([normal * (grid.axis_vectors_mm[0] @ normal), in_plane_mm])
    return VoxelGrid(
        shape, grid.origin_mm + min_shift @ in_plane_mm, axis_vectors_mm
    ), shifts - min_shift
