"""Body and bone masks from relative contrast, since CBCT values are not calibrated."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import Mask, VoxelGrid

_SAMPLE_VOXEL_COUNT = 100_000
_MIN_CONTRAST_HU = 200  # above air
_MAX_COUCH_THICKNESS_MM = 7  # couch tops and masks are thinner, and limbs are thicker
_SHADING_SIGMA_MM = 20  # shading is smooth over this distance
_MIN_BONE_RATIO = 1.01  # times the soft tissue around it
_DENOISING_SIGMA_MM = 2.0


def compute_in_plane_kernel_size(grid: VoxelGrid, width_mm: float) -> list[int]:
    """Compute the odd kernel size closest to an axial square of `width_mm`."""
    kernel_size = [
        2 * int(width_mm / axis_spacing_mm / 2) + 1 for axis_spacing_mm in grid.spacing_mm
    ]
    kernel_size[grid.axial_axis] = 1
    return kernel_size


def subsample_values(values: NDArray[Any]) -> NDArray[np.float64]:
    return values.ravel()[:: values.size // _SAMPLE_VOXEL_COUNT | 1].astype(float)


def estimate_soft_tissue_hu(hu: NDArray[Any]) -> float:
    """Estimate the median of soft tissue. All of `hu` must be well above air."""
    sample = subsample_values(hu)
    return float(np.median(sample[sample >= (AIR_HU + sample.mean()) / 2]))


def compute_body_mask(hu: NDArray[Any], grid: VoxelGrid) -> NDArray[np.bool_]:
    """Segment the body, including lungs and gas but not the couch. Air must be near -1000."""
    body = np.zeros(hu.shape, bool)
    non_air = Mask.from_dense(hu > AIR_HU + _MIN_CONTRAST_HU)
    if not non_air.voxels.size:
        return body
    box, kernel_size = non_air.box, compute_in_plane_kernel_size(grid, _MAX_COUCH_THICKNESS_MM)
    tissue_mask = hu[box] > (AIR_HU + estimate_soft_tissue_hu(hu[box][non_air.voxels])) / 2
    tissue_mask = ndimage.maximum_filter(
        ndimage.minimum_filter(tissue_mask, kernel_size, mode="constant"), kernel_size
    )
    component_labels, _ = ndimage.label(tissue_mask)
    component_sizes = np.bincount(component_labels[tissue_mask], minlength=1)
    is_large = component_sizes > component_sizes.max() / 20
    body[box] = _fill_holes_per_slice(is_large[component_labels], grid.axial_axis)
    return body


def _fill_holes_per_slice(mask: NDArray[np.bool_], axis: int) -> NDArray[np.bool_]:
    filled = np.empty_like(mask)
    for plane, filled_plane in zip(
        np.moveaxis(mask, axis, 0), np.moveaxis(filled, axis, 0), strict=True
    ):
        background_labels, _ = ndimage.label(np.pad(~plane, 1, constant_values=True))
        filled_plane[:] = background_labels[1:-1, 1:-1] != background_labels[0, 0]
    return filled


def select_densest_voxels(
    hu: NDArray[Any], region_mask: NDArray[np.bool_], voxel_count: int, grid: VoxelGrid
) -> NDArray[np.bool_]:
    """Select the `voxel_count` voxels of `region_mask` densest relative to nearby soft tissue.

    Scatter can remove most of the bone contrast, which defeats a threshold but preserves the rank.
    """
    box = Mask.from_dense(region_mask).box
    sigmas = np.divide(_DENOISING_SIGMA_MM, grid.spacing_mm)
    density = ndimage.gaussian_filter(hu[box] - np.float32(AIR_HU), sigmas, truncate=2)
    ratios = (density / _estimate_soft_tissue_level(density, region_mask[box], grid))[
        region_mask[box]
    ]
    rank = max(ratios.size - voxel_count - 1, 0)
    return ratios > max(np.partition(ratios, rank)[rank], _MIN_BONE_RATIO)


def _estimate_soft_tissue_level(
    density: NDArray[np.float32], region_mask: NDArray[np.bool_], grid: VoxelGrid
) -> NDArray[np.float32]:
    """Estimate the soft tissue density at each voxel. Shading is smooth, so subsample."""
    strides = [
        max(1, int(_SHADING_SIGMA_MM / 4 / axis_spacing_mm)) for axis_spacing_mm in grid.spacing_mm
    ]
    strided_slices = tuple(slice(None, None, stride) for stride in strides)
    sample, spacing_mm = density[strided_slices], np.multiply(grid.spacing_mm, strides)
    is_soft = sample > np.median(subsample_values(density[region_mask])) / 2
    for _ in range(3):
        level = _compute_local_mean(sample, is_soft & region_mask[strided_slices], spacing_mm).clip(
            _MIN_CONTRAST_HU
        )
        is_soft = (sample > 0.8 * level) & (sample < 1.12 * level)
    for axis, stride in enumerate(strides):
        level = level.take(np.arange(density.shape[axis]) // stride, axis)
    return level


def _compute_local_mean(
    values: NDArray[Any], mask: NDArray[np.bool_], spacing_mm: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Compute a Gaussian-weighted mean within `mask`, or the global mean far from `mask`."""
    sums = np.stack([np.where(mask, values, 0), mask]).astype(np.float32)
    global_mean = sums[0].sum() / max(sums[1].sum(), 1)
    for length, axis_spacing_mm in zip(values.shape, spacing_mm, strict=True):
        distances_mm = np.subtract.outer(range(length), range(length)) * axis_spacing_mm
        weights = np.exp(-0.5 * np.minimum((distances_mm / _SHADING_SIGMA_MM) ** 2, 40)).astype(
            np.float32
        )
        sums = np.tensordot(sums, weights, axes=(1, 0))
    return (sums[0] + 0.01 * global_mean) / (sums[1] + 0.01)
