"""Voxel grids, masks and boxes. Arrays and per-axis triples are always ordered z, y, x."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np
from numpy.typing import NDArray

MAX_VOXELS = 2**30  # 1024 x 1024 x 1024; a whole-body planning CT has a fifth of that
MAX_AXIS_VOXELS = 8192
MAX_EXTENT_MM = 10_000
SPACING_RANGE_MM = (0.001, 100)

Box = tuple[slice, ...]
AxisIndices = Sequence[int] | NDArray  # one value per axis


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """A regular grid: the voxel at `index` is centered at `origin_mm + index @ axis_vectors_mm`.

    Points are DICOM patient coordinates: left, posterior, superior (LPS). Row i of
    `axis_vectors_mm` is one step along array axis i; the rows need not be orthogonal.
    """

    shape: tuple[int, ...]
    origin_mm: NDArray[np.float64]
    axis_vectors_mm: NDArray[np.float64]

    @classmethod
    def from_spacing(cls, shape: tuple[int, ...], spacing_mm: tuple[float, ...]) -> Self:
        """Create the grid of a head-first supine scan, centered on the origin."""
        axis_vectors_mm = np.diag(np.array(spacing_mm, float))[:, ::-1]
        return cls(shape, -(np.array(shape) - 1) / 2 @ axis_vectors_mm, axis_vectors_mm)

    @property
    def spacing_mm(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.axis_vectors_mm, axis=1).tolist())

    @property
    def axial_axis(self) -> int:
        """The array axis that is closest to the inferior-superior direction."""
        return int(np.argmax(np.abs(self.axis_vectors_mm[:, 2]) / self.spacing_mm))

    @property
    def voxel_volume_cm3(self) -> float:
        return abs(float(np.linalg.det(self.axis_vectors_mm))) / 1000

    @property
    def limit_violation(self) -> str:
        """A description of the first exceeded size or spacing limit, or `""`."""
        if prod(self.shape) > MAX_VOXELS:
            return f"{prod(self.shape):,} voxels, and the limit is {MAX_VOXELS:,}"
        for voxel_count, spacing_mm in zip(self.shape, self.spacing_mm, strict=True):
            if voxel_count > MAX_AXIS_VOXELS:
                return (
                    f"{voxel_count:,} voxels along one axis, and the limit is {MAX_AXIS_VOXELS:,}"
                )
            if (
                not SPACING_RANGE_MM[0] <= spacing_mm <= SPACING_RANGE_MM[1]
                or voxel_count * spacing_mm > MAX_EXTENT_MM
            ):
                return f"an implausible {voxel_count:,} voxels of {spacing_mm:.3g} mm on one axis"
        return ""


@dataclass(frozen=True, eq=False)
class Mask:
    """A binary mask cropped to its bounding box, since an organ fills about 0.1% of a scan."""

    offset: tuple[int, ...]  # the scan index of voxels[0, 0, 0]
    voxels: NDArray[np.bool_]

    @classmethod
    def from_dense(cls, voxels: NDArray[np.bool_], offset: tuple[int, ...] = (0, 0, 0)) -> Self:
        """Crop `voxels`, which starts at scan index `offset`. An empty mask has size 0."""
        box: list[slice] = []
        for axis in range(3):
            other_axes = tuple(other_axis for other_axis in range(3) if other_axis != axis)
            nonzero_indices = np.flatnonzero(voxels[tuple(box)].any(axis=other_axes))
            if not nonzero_indices.size:
                return cls((0, 0, 0), np.zeros((0, 0, 0), bool))
            box.append(slice(int(nonzero_indices[0]), int(nonzero_indices[-1]) + 1))
        start = tuple(base + extent.start for base, extent in zip(offset, box, strict=True))
        return cls(start, voxels[tuple(box)].copy())

    @property
    def box(self) -> Box:
        return tuple(
            slice(start, start + size)
            for start, size in zip(self.offset, self.voxels.shape, strict=True)
        )

    @property
    def voxel_count(self) -> int:
        return int(np.count_nonzero(self.voxels))

    def to_dense(self, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Expand the mask to the full scan `shape`."""
        dense = np.zeros(shape, bool)
        dense[self.box] = self.voxels
        return dense


EMPTY_MASK = Mask.from_dense(np.zeros((0, 0, 0), bool))


def compute_voxel_centers_mm(voxel_count: int, spacing_mm: float) -> NDArray[np.float64]:
    """Return the voxel centers along one axis, relative to the axis midpoint."""
    return (np.arange(voxel_count) - (voxel_count - 1) / 2) * spacing_mm


def compute_overlap_slices(
    offset: AxisIndices, shape: AxisIndices, array_shape: AxisIndices
) -> tuple[Box, Box]:
    """Intersect a box with an array, and return the slices into the array and into the box."""
    array_slices, box_slices = [], []
    for start, size, limit in zip(offset, shape, array_shape, strict=True):
        low = max(start, 0)
        high = max(min(start + size, limit), low)
        array_slices.append(slice(low, high))
        box_slices.append(slice(low - start, high - start))
    return tuple(array_slices), tuple(box_slices)
