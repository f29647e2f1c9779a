"""Validate slice positions and map them to a regular voxel grid."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.dicom.headers import ImagePlane
from fedrt.client.data.geometry import SPACING_RANGE_MM, Mask, VoxelGrid
from fedrt.shared.errors import FedrtError

SAME_SLICE_TOLERANCE_MM = 0.02
SLICE_TOLERANCE_FRACTION = 0.1  # of the slice spacing; positions are stored with few decimals
_MAX_UPSAMPLING_FACTOR = 8  # grid slices per source slice
_NEAR_DUPLICATE_FRACTION = 0.25  # of the median interval
_MAX_GAP_MM = 15  # above this, a gap far larger than the median means missing slices


class SliceGeometryError(FedrtError):
    """The slices of a series do not form a volume."""

    def __init__(self, message: str, *, code: str) -> None:
        super().__init__(message, code=code, hint="Export the entire series again, by itself.")


def compute_in_plane_vectors_mm(plane: ImagePlane) -> NDArray[np.float64]:
    """Return the displacement to the next row and to the next column."""
    directions = np.array([plane.orientation[3:], plane.orientation[:3]])
    if not np.allclose(directions @ directions.T, np.eye(2), atol=0.005):
        raise SliceGeometryError(
            f"The axes of the image orientation {plane.orientation} are not orthonormal.",
            code="invalid-orientation",
        )
    if not all(
        SPACING_RANGE_MM[0] <= spacing_mm <= SPACING_RANGE_MM[1]
        for spacing_mm in plane.pixel_spacing_mm
    ):
        raise SliceGeometryError(
            f"The pixel spacing of {plane.pixel_spacing_mm} mm is out of range.",
            code="invalid-spacing",
        )
    return directions * (plane.pixel_spacing_mm / np.linalg.norm(directions, axis=1))[:, None]


def compute_slice_normal(axis_vectors_mm: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the unit slice normal. The last two `axis_vectors_mm` are the in-plane axes."""
    normal = np.cross(axis_vectors_mm[-1], axis_vectors_mm[-2])
    return normal / np.linalg.norm(normal)


def find_nearest_indices(
    sorted_values: NDArray[np.float64], queries: NDArray[np.float64]
) -> NDArray[np.intp]:
    """Return the index in `sorted_values` nearest to each query. Ties take the lower index."""
    return np.searchsorted((sorted_values[1:] + sorted_values[:-1]) / 2, queries - 1e-3)


@dataclass(frozen=True, eq=False)
class SliceStack:
    """Source slices on a regular grid. Each grid slice takes the nearest source slice.

    With even spacing the mapping is the identity. Gantry tilt is represented as a shear of the
    grid, so pixels are never interpolated.
    """

    grid: VoxelGrid
    positions_mm: NDArray[np.float64]  # of each source slice's first pixel, by ascending depth

    @classmethod
    def from_positions(cls, plane: ImagePlane, positions_mm: NDArray[np.float64]) -> Self:
        """Build a stack from distinct `positions_mm` that ascend along the normal of `plane`."""
        in_plane_mm = compute_in_plane_vectors_mm(plane)
        normal = compute_slice_normal(in_plane_mm)
        offsets_mm = positions_mm - positions_mm[0]
        depths_mm = offsets_mm @ normal
        if len(positions_mm) == 1:
            has_thickness = 0.01 < plane.thickness_mm <= SPACING_RANGE_MM[1]
            slice_count, step_mm = 1, normal * (plane.thickness_mm if has_thickness else 1)
        else:
            stack_direction = offsets_mm[-1] / depths_mm[-1]
            in_plane_error_mm = np.abs(offsets_mm - np.outer(depths_mm, stack_direction)).max()
            if (
                in_plane_error_mm > max(min(plane.pixel_spacing_mm) / 4, 0.1)
                or np.linalg.norm(stack_direction) > 1.5
            ):
                raise SliceGeometryError(
                    "The slices are shifted in-plane relative to each other.",
                    code="misaligned-slices",
                )
            slice_count = _count_grid_slices(depths_mm)
            step_mm = offsets_mm[-1] / (slice_count - 1)
        grid = VoxelGrid(
            (slice_count, *plane.shape), positions_mm[0], np.vstack([step_mm, in_plane_mm])
        )
        if violation := grid.limit_violation:
            raise SliceGeometryError(f"The scan has {violation}.", code="limit-exceeded")
        return cls(grid, positions_mm)

    @cached_property
    def normal(self) -> NDArray[np.float64]:
        return compute_slice_normal(self.grid.axis_vectors_mm)

    @property
    def slice_spacing_mm(self) -> float:
        """Distance between grid slices, along the normal."""
        return abs(float(self.grid.axis_vectors_mm[0] @ self.normal))

    @property
    def depths_mm(self) -> NDArray[np.float64]:
        return self.positions_mm @ self.normal

    @property
    def is_evenly_spaced(self) -> bool:
        return are_evenly_spaced(self.depths_mm)

    @property
    def source_slice_indices(self) -> NDArray[np.intp]:
        """Index of the nearest source slice, for each grid slice."""
        return find_nearest_indices(self.depths_mm, self._grid_depths_mm)

    @property
    def grid_slice_indices(self) -> NDArray[np.intp]:
        """Index of the nearest grid slice, for each source slice."""
        return find_nearest_indices(self._grid_depths_mm, self.depths_mm)

    def map_mask_to_grid(self, mask: Mask) -> Mask:
        """Reindex `mask` from source slices to grid slices."""
        if self.is_evenly_spaced:
            return mask
        source_indices = self.source_slice_indices
        start_index, stop_index = np.searchsorted(
            source_indices, [mask.box[0].start, mask.box[0].stop]
        )
        return Mask(
            (int(start_index), *mask.offset[1:]),
            mask.voxels[source_indices[start_index:stop_index] - mask.offset[0]],
        )

    @property
    def _grid_depths_mm(self) -> NDArray[np.float64]:
        return np.linspace(self.depths_mm[0], self.depths_mm[-1], self.grid.shape[0])


def are_evenly_spaced(depths_mm: NDArray[np.float64]) -> bool:
    if len(depths_mm) < 3:
        return True
    even_depths_mm, step_mm = np.linspace(depths_mm[0], depths_mm[-1], len(depths_mm), retstep=True)
    return bool(np.abs(depths_mm - even_depths_mm).max() <= SLICE_TOLERANCE_FRACTION * abs(step_mm))


def _covers_all_slices(depths_mm: NDArray[np.float64], grid_slice_count: int) -> bool:
    """Return whether every source slice maps to a grid slice that maps back to it."""
    even_depths_mm = np.linspace(depths_mm[0], depths_mm[-1], grid_slice_count)
    nearest_indices = find_nearest_indices(
        depths_mm, even_depths_mm[find_nearest_indices(even_depths_mm, depths_mm)]
    )
    return np.array_equal(nearest_indices, np.arange(len(depths_mm)))


def compute_max_gap_mm(depths_mm: NDArray[np.float64]) -> float:
    """Return the largest plausible interval between neighbors among ascending `depths_mm`."""
    return max(_MAX_GAP_MM, 2.5 * float(np.median(np.diff(depths_mm))))


def find_near_duplicate_slices(depths_mm: NDArray[np.float64]) -> set[int]:
    """Of each two slices far closer than is typical, return the index of the less regular one."""
    gaps_mm = np.diff(depths_mm)
    typical_gap_mm = np.median(gaps_mm)
    anchor_mm = depths_mm[np.abs(gaps_mm - typical_gap_mm).argmin()]
    errors = np.abs(((depths_mm - anchor_mm) / typical_gap_mm + 0.5) % 1 - 0.5)
    duplicate_indices, previous = set(), 0
    for index in range(1, len(depths_mm)):
        if depths_mm[index] - depths_mm[previous] >= _NEAR_DUPLICATE_FRACTION * typical_gap_mm:
            previous = index
        else:
            previous, duplicate_index = sorted((previous, index), key=errors.__getitem__)
            duplicate_indices.add(duplicate_index)
    # If many slices are paired, they are two acquisitions, and dropping some would mix them.
    return duplicate_indices if 4 * len(duplicate_indices) <= len(depths_mm) else set()


def _count_grid_slices(depths_mm: NDArray[np.float64]) -> int:
    if are_evenly_spaced(depths_mm):
        return len(depths_mm)
    gaps_mm = np.diff(depths_mm)
    if gaps_mm.max() > compute_max_gap_mm(depths_mm):
        raise SliceGeometryError(
            f"Images are missing: the scan has a gap of {gaps_mm.max():.3g} mm.",
            code="missing-slices",
        )
    # Use at most the smallest gap as spacing, so that no source slice is dropped.
    slice_count = int(np.ceil(depths_mm[-1] / gaps_mm.min() * 0.995 - 0.01)) + 1
    while slice_count <= _MAX_UPSAMPLING_FACTOR * len(depths_mm) and not _covers_all_slices(
        depths_mm, slice_count
    ):
        slice_count += 1
    if slice_count > _MAX_UPSAMPLING_FACTOR * len(depths_mm):
        raise SliceGeometryError(
            f"The slices lie between {gaps_mm.min():.3g} and {gaps_mm.max():.3g} mm apart.",
            code="irregular-slice-spacing",
        )
    return slice_count
