"""The unknown voxels of structures that are contoured over part of their length.

Beyond the contoured slices, a voxel is unknown unless the structure cannot reach it: it is far
from the contour in plane, or inside a disjoint structure. Those voxels stay background, since a
network with no loss on a slice may predict anything there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedrt.client.data.geometry import Box, Mask, VoxelGrid
from fedrt.client.data.resampling import Resampler, compute_patient_axis_order
from fedrt.client.device import upload_array
from fedrt.client.tasks.segmentation.overlap import count_intersection_voxels

# The in-plane margin around the contour's bounding box grows with the distance from its end.
# It contains over 99% of the remainder of a truncated spinal cord or esophagus, on average.
MIN_MARGIN_MM = 15.0
MARGIN_SLOPE = 0.75
MAX_MARGIN_MM = 80.0  # or the shorter side of the box, for a wide structure such as the bowel
MAX_DISJOINT_OVERLAP_FRACTION = 0.1  # of the smaller structure: adjacent contours overlap slightly


@dataclass(frozen=True, eq=False)
class ContouredRange:
    """The extent of one structure's contour in one case, on the plan's grid."""

    box: Box  # of the label
    slice_coverage: NDArray[np.float32]  # the contoured fraction of each slice of `box`
    disjoint_indices: list[int]  # the case's structures that do not overlap this one

    @classmethod
    def from_masks(
        cls,
        structure_index: int,
        box: Box,
        masks: Mapping[int, Mask],
        grid: VoxelGrid,
        spacing_mm: tuple[float, ...],
    ) -> Self:
        """Compute the range of `masks[structure_index]`. `masks` are on the native `grid`."""
        mask = masks[structure_index]
        is_axial = np.arange(3) == compute_patient_axis_order(grid)[0]
        # One column of the scan is resampled along z with the same weights as the label.
        column_grid = VoxelGrid(
            tuple(np.where(is_axial, grid.shape, 1).tolist()), grid.origin_mm, grid.axis_vectors_mm
        )
        column = Mask(
            tuple(np.where(is_axial, mask.offset, 0).tolist()),
            np.ones(np.where(is_axial, mask.voxels.shape, 1).tolist(), bool),
        )
        _, coverage = Resampler(column_grid, spacing_mm).resample_mask_to_plan(column)
        disjoint_indices = [
            index
            for index, other_mask in masks.items()
            if count_intersection_voxels(mask, other_mask)
            < MAX_DISJOINT_OVERLAP_FRACTION * min(mask.voxel_count, other_mask.voxel_count)
        ]
        return cls(box, coverage[:, 0, 0], disjoint_indices)

    def compute_label_scales(self, z: NDArray) -> NDArray:
        """Compute the label's scale at the fractional slice indices `z`: 0 beyond the contour.

        Interpolation mixes uncontoured slices into the label's ends, and the scale corrects that.
        """
        slice_indices = np.arange(self.box[0].start - 1, self.box[0].stop + 1)
        coverage = np.interp(z, slice_indices, np.pad(self.slice_coverage, 1))
        is_contoured = coverage >= self.slice_coverage.max() / 2
        return np.divide(1, coverage, out=np.zeros_like(coverage), where=is_contoured)

    def compute_margins_mm(self, z: NDArray, spacing_mm: Sequence[float]) -> NDArray:
        """Compute the in-plane margin around `box` at the fractional slice indices `z`."""
        distances = np.maximum(self.box[0].start - z, z - (self.box[0].stop - 1)).clip(0)
        width_mm = min(
            (self.box[axis].stop - self.box[axis].start) * spacing_mm[axis] for axis in (1, 2)
        )
        return np.minimum(
            MIN_MARGIN_MM + MARGIN_SLOPE * distances * spacing_mm[0], max(MAX_MARGIN_MM, width_mm)
        )


class PatchPosition(NamedTuple):
    """Maps a voxel's offset from the patch center to `center + affine_matrix @ offset`."""

    center: NDArray  # a fractional index on the plan's grid
    affine_matrix: NDArray  # it never mixes z with y or x


class UnknownRegion(NamedTuple):
    is_uncontoured_slice: torch.Tensor  # sample, structure, z
    is_unknown: torch.Tensor  # sample, structure, z, y, x: a subset of those slices


def mask_unknown_labels(
    labels: torch.Tensor,
    ranges_by_sample: Sequence[Mapping[int, ContouredRange]],
    positions: Sequence[PatchPosition],
    spacing_mm: Sequence[float],
) -> UnknownRegion:
    """Zero `labels` beyond each contoured range, in place, and return the unknown region.

    The host computes one value per slice, row and column. The device expands them with shapes that
    depend only on that of `labels`, and nothing is read back.

    Args:
        labels: The voxel fractions (sample, structure, z, y, x).
        ranges_by_sample: The range of each partial-length structure, by structure index.
        positions: The position of each sample in its case.
        spacing_mm: The plan's spacing.
    """
    sample_count, structure_count, *patch_size = labels.shape
    z_offsets, y_offsets, x_offsets = (np.arange(side) - (side - 1) / 2 for side in patch_size)
    in_plane_spacing_mm = np.array(spacing_mm[1:])[:, None]
    scales = np.ones((sample_count, structure_count, len(z_offsets)))
    margins_mm = np.zeros_like(scales)
    # A voxel's (y, x) offset from the box center is the sum of its row's and its column's term.
    row_terms_mm = np.zeros((sample_count, structure_count, 2, len(y_offsets)))
    column_terms_mm = np.zeros((sample_count, structure_count, 2, len(x_offsets)))
    half_sides_mm = np.zeros((sample_count, structure_count, 2, 1))
    is_disjoint = np.zeros((sample_count, structure_count, structure_count))
    for sample_index, (center, matrix) in enumerate(positions):
        z = center[0] + matrix[0, 0] * z_offsets
        for structure_index, contoured_range in ranges_by_sample[sample_index].items():
            index = sample_index, structure_index
            scales[index] = contoured_range.compute_label_scales(z)
            margins_mm[index] = contoured_range.compute_margins_mm(z, spacing_mm)
            starts, stops = np.array([(s.start, s.stop) for s in contoured_range.box[1:]]).T
            center_offset = (center[1:] - (starts + stops - 1) / 2)[:, None]
            row_terms_mm[index] = (
                center_offset + matrix[1:, 1:2] * y_offsets
            ) * in_plane_spacing_mm
            column_terms_mm[index] = matrix[1:, 2:] * x_offsets * in_plane_spacing_mm
            half_sides_mm[index] = (stops - starts)[:, None] / 2 * in_plane_spacing_mm
            is_disjoint[index][contoured_range.disjoint_indices] = 1

    def upload_floats(array: NDArray) -> torch.Tensor:
        return upload_array(array.astype(np.float32), labels.device)

    slice_scales = upload_floats(scales)
    labels.mul_(slice_scales[..., None, None]).clamp_(max=1)
    offsets_mm = (
        upload_floats(row_terms_mm)[..., None] + upload_floats(column_terms_mm)[..., None, :]
    )
    gaps_mm = (offsets_mm.abs_() - upload_floats(half_sides_mm)[..., None]).clamp_(min=0)
    distances_mm = torch.hypot(*gaps_mm.unbind(2))  # sample, structure, y, x
    is_uncontoured_slice = slice_scales == 0
    slice_margins_mm = upload_floats(margins_mm) * is_uncontoured_slice
    is_unknown = distances_mm[:, :, None] < slice_margins_mm[..., None, None]
    is_unknown &= (upload_floats(is_disjoint) @ labels.flatten(2)).view_as(labels) < 0.5
    return UnknownRegion(is_uncontoured_slice, is_unknown)
