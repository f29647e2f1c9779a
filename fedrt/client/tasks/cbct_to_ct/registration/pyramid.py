"""Downsampled, axis-aligned images for registration, and their local contrast."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import Box, Mask, VoxelGrid
from fedrt.client.data.volumes.itk import resample_volume
from fedrt.client.tasks.cbct_to_ct.field_of_view import CbctImage
from fedrt.client.tasks.cbct_to_ct.tissue import (
    compute_in_plane_kernel_size,
    estimate_soft_tissue_hu,
)
from fedrt.shared.errors import FedrtError

FINE_SPACING_MM, COARSE_SPACING_MM = 3.0, 8.0
_AIR_MARGIN_MM = 12  # of air around the skin
_MAX_RELATIVE_DENSITY = 2.2  # times soft tissue; scanners disagree on denser bone, and on metal
_CONTRAST_SIGMA_VOXELS = 1.5
_NOISE_FLOOR = 0.03  # of soft tissue


@dataclass(frozen=True, eq=False)
class RegistrationImage:
    density: NDArray[np.float32]  # 0 in air and 1 in soft tissue
    valid_mask: NDArray[np.bool_]
    grid: VoxelGrid

    @classmethod
    def from_ct(cls, hu: NDArray[np.int16], grid: VoxelGrid) -> Self:
        return cls._from_tissue_mask(hu > AIR_HU / 2, hu, np.ones(hu.shape, bool), grid, "CT")

    @classmethod
    def from_cbct(cls, cbct: CbctImage) -> Self:
        """Mark only the body and the air next to it as valid, since couches differ."""
        valid_mask = ndimage.maximum_filter(
            cbct.body_mask, compute_in_plane_kernel_size(cbct.grid, 2 * _AIR_MARGIN_MM)
        )
        if cbct.is_truncated:  # otherwise what looks like padding is air
            valid_mask &= cbct.fov_mask
        return cls._from_tissue_mask(cbct.body_mask, cbct.hu, valid_mask, cbct.grid, "CBCT")

    @classmethod
    def _from_tissue_mask(
        cls,
        tissue_mask: NDArray[np.bool_],
        hu: NDArray[np.int16],
        valid_mask: NDArray[np.bool_],
        grid: VoxelGrid,
        modality: str,
    ) -> Self:
        if not tissue_mask.any():
            raise FedrtError(
                f"The {modality} shows no patient.", code="no-body-found", hint="Export it again."
            )
        coarse_grid = compute_axis_aligned_grid(
            grid, FINE_SPACING_MM, Mask.from_dense(tissue_mask).box, _AIR_MARGIN_MM
        )
        density, valid_mask = _downsample_masked(
            hu - np.float32(AIR_HU), valid_mask, grid, coarse_grid
        )
        density /= estimate_soft_tissue_hu(hu[tissue_mask]) - AIR_HU
        return cls(density.clip(0, _MAX_RELATIVE_DENSITY), valid_mask, coarse_grid)

    @property
    def valid_points_mm(self) -> NDArray[np.float64]:
        return self.grid.origin_mm + np.argwhere(self.valid_mask) @ self.grid.axis_vectors_mm

    def downsample_to_spacing(self, spacing_mm: float) -> RegistrationImage:
        if spacing_mm <= min(self.grid.spacing_mm):
            return self
        return self.downsample_to_grid(compute_axis_aligned_grid(self.grid, spacing_mm))

    def downsample_to_grid(self, grid: VoxelGrid) -> RegistrationImage:
        return RegistrationImage(
            *_downsample_masked(self.density, self.valid_mask, self.grid, grid), grid
        )

    def apply_transform(self, grid: VoxelGrid, transform: sitk.Transform) -> RegistrationImage:
        """Resample onto `grid`. `transform` maps points of `grid` to points of this image."""
        density = resample_volume(self.density, self.grid, grid, transform, fill_value=None)
        valid_fraction = resample_volume(
            self.valid_mask.view(np.uint8), self.grid, grid, transform, fill_value=0
        )
        return RegistrationImage(density, valid_fraction > 0.5, grid)

    def intersect_valid_mask(self, other: RegistrationImage) -> RegistrationImage:
        return replace(self, valid_mask=self.valid_mask & other.valid_mask)

    def compute_local_contrast(
        self, mean_sigma_voxels: float = _CONTRAST_SIGMA_VOXELS, noise_floor: float = _NOISE_FLOOR
    ) -> NDArray[np.float32]:
        """Normalize by the local mean and standard deviation, which removes CBCT shading."""

        def smooth_volume(values: NDArray[Any], sigma_voxels: float) -> NDArray[np.float32]:
            return ndimage.gaussian_filter(values, sigma_voxels, output=np.float32, truncate=2.5)

        weights_by_sigma = {
            sigma_voxels: np.maximum(smooth_volume(self.valid_mask, sigma_voxels), 1e-3)
            for sigma_voxels in {mean_sigma_voxels, _CONTRAST_SIGMA_VOXELS}
        }

        def compute_local_mean(values: NDArray[Any], sigma_voxels: float) -> NDArray[np.float32]:
            return smooth_volume(values, sigma_voxels) / weights_by_sigma[sigma_voxels]

        means = compute_local_mean(self.density * self.valid_mask, mean_sigma_voxels)
        residual = (self.density - means) * self.valid_mask
        variances = compute_local_mean(residual**2, _CONTRAST_SIGMA_VOXELS)
        return np.divide(residual, np.sqrt(variances + noise_floor**2))


def compute_axis_aligned_grid(
    grid: VoxelGrid, min_spacing_mm: float, box: Box | None = None, margin_mm: float = 0
) -> VoxelGrid:
    """Compute a grid on the patient axes that covers `box` of `grid`, and is no finer."""
    box = box or tuple(slice(0, length) for length in grid.shape)
    corners = np.array(list(product(*((side.start, side.stop - 1) for side in box))))
    corners_mm = (grid.origin_mm + corners @ grid.axis_vectors_mm)[:, ::-1]
    low_mm, high_mm = corners_mm.min(axis=0), corners_mm.max(axis=0)
    spacing_mm = np.maximum(np.abs(grid.axis_vectors_mm).max(axis=0)[::-1], min_spacing_mm)
    margins = np.ceil([0, margin_mm, margin_mm] / spacing_mm)
    shape = np.ceil((high_mm - low_mm) / spacing_mm - 0.01) + 1 + 2 * margins
    centered_grid = VoxelGrid.from_spacing(tuple(shape.astype(int).tolist()), tuple(spacing_mm))
    return replace(centered_grid, origin_mm=centered_grid.origin_mm + (low_mm + high_mm)[::-1] / 2)


def _downsample_masked(
    values: NDArray[np.float32],
    valid_mask: NDArray[np.bool_],
    source_grid: VoxelGrid,
    target_grid: VoxelGrid,
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Average the valid voxels onto `target_grid`, and mark where most voxels are valid."""
    ratios = 1 / np.abs(
        source_grid.axis_vectors_mm @ np.linalg.inv(target_grid.axis_vectors_mm)
    ).max(axis=1)
    sigmas = 0.4 * np.sqrt(np.maximum(ratios**2 - 1, 0)).round(1)
    sums, valid_fractions = (
        resample_volume(
            ndimage.gaussian_filter(volume, sigmas, truncate=2.5),
            source_grid,
            target_grid,
            fill_value=0,
        )
        for volume in (values * valid_mask, valid_mask.astype(np.float32))
    )
    return np.divide(sums, np.maximum(valid_fractions, 0.01)), valid_fractions > 0.75
