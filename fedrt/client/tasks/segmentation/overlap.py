"""Intersections of masks with each other, and with a range of slices."""

import numpy as np

from fedrt.client.data.geometry import Mask, compute_overlap_slices


def count_intersection_voxels(a: Mask, b: Mask) -> int:
    b_slices, a_slices = compute_overlap_slices(
        np.subtract(a.offset, b.offset), a.voxels.shape, b.voxels.shape
    )
    return int(np.count_nonzero(a.voxels[a_slices] & b.voxels[b_slices]))


def crop_to_reference_slices(mask: Mask, reference: Mask, axis: int) -> Mask:
    """Remove the voxels of `mask` beyond the first and last slice of `reference` along `axis`."""
    offset, shape = list(mask.offset), list(mask.voxels.shape)
    offset[axis], shape[axis] = reference.offset[axis], reference.voxels.shape[axis]
    box, _ = compute_overlap_slices(np.subtract(offset, mask.offset), shape, mask.voxels.shape)
    offset[axis] = max(offset[axis], mask.offset[axis])
    return Mask.from_dense(mask.voxels[box], tuple(offset))
