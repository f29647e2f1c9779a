"""The format-independent volume header, its errors, and alignment without resampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.geometry import VoxelGrid
from fedrt.shared.errors import FedrtError

VOLUME_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")
GRID_TOLERANCE_VOXELS = 0.1  # of the finest spacing; real misalignments start at 0.5
_UNIT_CORNERS = np.array(list(product((0, 1), repeat=3)))


def get_volume_suffix(path: Path) -> str:
    """Return the matching entry of `VOLUME_SUFFIXES`, or `""`."""
    name = path.name.lower()
    return next((suffix for suffix in VOLUME_SUFFIXES if name.endswith(suffix)), "")


def get_volume_stem(path: Path) -> str:
    return path.name[: len(path.name) - len(get_volume_suffix(path))]


class Segment(NamedTuple):
    """A structure within a mask file."""

    name: str
    values: Sequence[int] | None = None  # None for the single nonzero value of a binary mask
    layer: int = 0


@dataclass(frozen=True)
class VolumeHeader:
    path: Path
    grid: VoxelGrid
    is_8_bit: bool  # too few values for HU, so the file is a mask
    segments: Sequence[Segment] = ()  # the structures that the header names
    is_slicer_segmentation: bool = False
    quantization_step: float = 0  # between the values of a rescaled integer file
    aligned_grid: VoxelGrid | None = None  # of a second affine, to a template or another scan
    rotation_error_rad: float = 0  # bounds the rounding error of a grid from a quaternion

    @property
    def is_mask(self) -> bool:
        """Whether the header alone shows that the file is a mask or a label map."""
        return self.is_8_bit or bool(self.segments)

    def __post_init__(self) -> None:
        is_finite = np.isfinite(np.vstack([self.grid.axis_vectors_mm, self.grid.origin_mm])).all()
        if not is_finite or min(self.grid.shape) < 1 or self.grid.voxel_volume_cm3 < 1e-13:
            raise build_corrupt_file_error(self.path)
        if violation := self.grid.limit_violation:
            raise FedrtError(
                f"{self.path} has {violation}.",
                code="grid-too-large",
                hint="Crop it, or correct its spacing.",
            )


def build_corrupt_file_error(path: Path) -> FedrtError:
    return FedrtError(
        f"{path} is corrupt or truncated.", code="corrupt-file", hint="Copy or export it again."
    )


def build_missing_orientation_error(path: Path, missing_fields: str) -> FedrtError:
    return FedrtError(
        f"{path} does not specify the patient orientation: it has {missing_fields}.",
        code="missing-orientation",
        hint="Convert it from DICOM again.",
    )


def build_not_a_volume_error(path: Path) -> FedrtError:
    return FedrtError(
        f"{path} is not a 3D image with one value per voxel.",
        code="not-a-volume",
        hint="Save each time point, channel or structure as a separate 3D file.",
    )


def are_grids_close(
    grid: VoxelGrid,
    other_grid: VoxelGrid,
    *,
    tolerance_voxels: float = GRID_TOLERANCE_VOXELS,
    rotation_error_rad: float = 0,
) -> bool:
    """Return whether two grids of the same shape agree at all eight corners.

    They may also differ by a rotation of `rotation_error_rad` around the first voxel.
    """
    corners = _UNIT_CORNERS * (np.array(grid.shape) - 1)
    offsets_mm = (
        grid.origin_mm
        - other_grid.origin_mm
        + corners @ (grid.axis_vectors_mm - other_grid.axis_vectors_mm)
    )
    tolerance_mm = tolerance_voxels * min(grid.spacing_mm)
    if (distances_mm := np.linalg.norm(offsets_mm, axis=1)).max() <= tolerance_mm:
        return True
    radii_mm, other_radii_mm = (
        np.linalg.norm(corners @ axis_vectors_mm, axis=1)
        for axis_vectors_mm in (grid.axis_vectors_mm, other_grid.axis_vectors_mm)
    )
    return bool(
        (distances_mm <= tolerance_mm + rotation_error_rad * radii_mm).all()
        and abs(radii_mm - other_radii_mm).max() <= 2 * tolerance_mm  # rotation preserves radii
    )


def align_to_grid(
    voxels: NDArray[Any], header: VolumeHeader, image_header: VolumeHeader
) -> tuple[NDArray[Any], tuple[int, ...]]:
    """Return `voxels` in the axis order of the image, and their offset in it."""
    rotation_error_rad = header.rotation_error_rad + image_header.rotation_error_rad
    # Some tools copy an image's scanner affine to its masks, and others its aligned affine.
    for grid in filter(None, (header.grid, header.aligned_grid)):
        for image_grid in filter(None, (image_header.grid, image_header.aligned_grid)):
            if alignment := _find_alignment(voxels, grid, image_grid, rotation_error_rad):
                return alignment
    raise _build_grid_mismatch_error(header, image_header.grid)


def _find_alignment(
    voxels: NDArray[Any], source_grid: VoxelGrid, grid: VoxelGrid, rotation_error_rad: float
) -> tuple[NDArray[Any], tuple[int, ...]] | None:
    to_index = np.linalg.inv(grid.axis_vectors_mm)
    index_steps = np.rint(source_grid.axis_vectors_mm @ to_index)
    origin = np.rint((source_grid.origin_mm - grid.origin_mm) @ to_index)
    snapped_grid = VoxelGrid(
        voxels.shape,
        grid.origin_mm + origin @ grid.axis_vectors_mm,
        index_steps @ grid.axis_vectors_mm,
    )
    if not np.array_equal(index_steps @ index_steps.T, np.eye(3)) or not are_grids_close(
        source_grid, snapped_grid, rotation_error_rad=rotation_error_rad
    ):
        return None
    end = origin + (np.array(voxels.shape) - 1) @ index_steps
    min_index, max_index = np.minimum(origin, end), np.maximum(origin, end)
    # A crop lies inside `grid`. Anything that extends beyond it has a wrong origin.
    if (min_index < 0).any() or (max_index >= grid.shape).any():
        return None
    flipped = np.flip(voxels, tuple(np.flatnonzero(index_steps.sum(axis=1) < 0)))
    return flipped.transpose(abs(index_steps).argmax(axis=0)), tuple(min_index.astype(int).tolist())


def _build_grid_mismatch_error(header: VolumeHeader, grid: VoxelGrid) -> FedrtError:
    return FedrtError(
        f"{header.path} is not on its image's grid: it has {_format_grid(header.grid)}, "
        f"and the image has {_format_grid(grid)}.",
        code="grid-mismatch",
        hint="Export it again with this image as the reference.",
    )


def _format_grid(grid: VoxelGrid) -> str:
    shape = " x ".join(map(str, grid.shape[::-1]))
    spacing = " x ".join(f"{value_mm:.5g}" for value_mm in grid.spacing_mm[::-1])
    last_mm = grid.origin_mm + (np.array(grid.shape) - 1) @ grid.axis_vectors_mm
    first, last = (
        ", ".join(f"{value_mm:z.1f}" for value_mm in point) for point in (grid.origin_mm, last_mm)
    )
    return f"{shape} voxels of {spacing} mm from ({first}) to ({last})"
