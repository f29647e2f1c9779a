"""Deformable registration: a cosine-basis displacement field, fitted by Gauss-Newton.

Unlike demons, it also recovers motion along edges, and it ignores voxels outside the valid masks.
"""

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse.linalg import LinearOperator, cg

from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.itk import to_itk_image
from fedrt.client.tasks.cbct_to_ct.registration.pyramid import (
    COARSE_SPACING_MM,
    FINE_SPACING_MM,
    RegistrationImage,
    compute_axis_aligned_grid,
)

FloatVolume = NDArray[np.float32]

_MIN_HALF_WAVELENGTH_MM = 15  # of the finest cosine
# Wavelengths below 2 pi times this length are penalized as bending, and longer ones as strain.
_BENDING_LENGTH_MM = 35
_REGULARIZATION_WEIGHT = 0.05
_ITERATION_SCHEDULE = (
    *((COARSE_SPACING_MM, scale) for scale in (8, 4, 2, 1, 1)),
    *[(FINE_SPACING_MM, 1)] * 6,
)  # (spacing in mm, regularization scale)
_MAX_CG_ITERATIONS = 15
_OUTLIER_SCALE = 1.0  # larger contrast residuals, such as from bowel gas, are downweighted


def register_deformable(
    cbct: RegistrationImage, ct: RegistrationImage, rigid: sitk.Transform, output_grid: VoxelGrid
) -> sitk.Image:
    """Fit the displacement field in mm, applied before `rigid`, that covers `output_grid`."""
    cosine_basis = CosineBasis(cbct.grid)
    amplitudes_mm = np.zeros(cosine_basis.shape, np.float32)
    pyramid = {
        spacing_mm: (cbct.downsample_to_spacing(spacing_mm), ct.downsample_to_spacing(spacing_mm))
        for spacing_mm in (COARSE_SPACING_MM, FINE_SPACING_MM)
    }
    for spacing_mm, regularization_scale in _ITERATION_SCHEDULE:
        fixed, moving = pyramid[spacing_mm]
        field = cosine_basis.compute_displacement_field(amplitudes_mm, fixed.grid)
        warped = moving.apply_transform(
            fixed.grid, compose_transforms(rigid, field)
        ).intersect_valid_mask(fixed)
        amplitudes_mm += _compute_gauss_newton_step(
            fixed.intersect_valid_mask(warped),
            warped,
            cosine_basis,
            amplitudes_mm,
            regularization_scale,
        )
    return cosine_basis.compute_displacement_field(
        amplitudes_mm, compute_axis_aligned_grid(output_grid, _MIN_HALF_WAVELENGTH_MM / 3)
    )


def compose_transforms(rigid: sitk.Transform, displacement_field: sitk.Image) -> sitk.Transform:
    return sitk.CompositeTransform(
        [rigid, sitk.DisplacementFieldTransform(sitk.Image(displacement_field))]
    )


def compute_deformation_statistics(
    displacement_field: sitk.Image, cbct: RegistrationImage
) -> tuple[float, float]:
    """Compute the maximum displacement in mm and the folded fraction in the CBCT's tissue."""
    displacement_field = sitk.Resample(displacement_field, to_itk_image(cbct.density, cbct.grid))
    tissue = cbct.valid_mask & (cbct.density > 0.5)
    lengths_mm = np.linalg.norm(sitk.GetArrayFromImage(displacement_field)[tissue], axis=1)
    determinants = sitk.GetArrayFromImage(
        sitk.DisplacementFieldJacobianDeterminant(displacement_field)
    )[tissue]
    return float(lengths_mm.max(initial=0)), np.count_nonzero(determinants <= 0) / max(
        determinants.size, 1
    )


class CosineBasis:
    """Cosines over an axis-aligned box, constant outside it. Amplitudes are ordered z, y, x."""

    def __init__(self, grid: VoxelGrid) -> None:
        self._extents_mm = np.multiply(grid.shape, grid.spacing_mm)
        self._origin_mm = grid.origin_mm[::-1] - np.divide(grid.spacing_mm, 2)
        self._frequencies = [
            np.arange(length_mm // _MIN_HALF_WAVELENGTH_MM + 1) * np.pi / length_mm
            for length_mm in self._extents_mm
        ]
        squares = sum(frequency**2 for frequency in np.ix_(*self._frequencies))
        self.regularization_weights = np.float32(
            1e-5 + squares * (1 + squares * _BENDING_LENGTH_MM**2)
        )
        self.shape = (3, *self.regularization_weights.shape)

    def compute_axis_bases(self, grid: VoxelGrid) -> list[FloatVolume]:
        """Evaluate each axis's cosines at the voxels of `grid`, with a mean square of 1."""
        bases = []
        for axis, frequencies in enumerate(self._frequencies):
            start_mm = grid.origin_mm[2 - axis] - self._origin_mm[axis]
            positions_mm = start_mm + grid.spacing_mm[axis] * np.arange(grid.shape[axis])
            cosines = np.cos(np.outer(positions_mm.clip(0, self._extents_mm[axis]), frequencies))
            bases.append((cosines * np.sqrt(1 + (frequencies > 0))).astype(np.float32))
        return bases

    def compute_displacement_field(self, amplitudes_mm: FloatVolume, grid: VoxelGrid) -> sitk.Image:
        vectors_mm = np.stack(
            list(_apply_separable_matrices(self.compute_axis_bases(grid), amplitudes_mm)[::-1]),
            axis=-1,
        )
        return to_itk_image(vectors_mm.astype(np.float64), grid)


def _compute_gauss_newton_step(
    cbct: RegistrationImage,
    ct: RegistrationImage,
    cosine_basis: CosineBasis,
    amplitudes_mm: FloatVolume,
    regularization_scale: float,
) -> FloatVolume:
    """Compute the amplitude update that minimizes the linearized, regularized residual."""
    cbct_contrast, ct_contrast = cbct.compute_local_contrast(), ct.compute_local_contrast()
    interior_mask = ndimage.binary_erosion(cbct.valid_mask, border_value=1)
    weights = np.sqrt(
        interior_mask
        / (1 + ((cbct_contrast - ct_contrast) / _OUTLIER_SCALE) ** 2)
        / cbct_contrast.size
    )
    gradients = (
        np.array(np.gradient((cbct_contrast + ct_contrast) / 2, *cbct.grid.spacing_mm)) * weights
    )
    bases = cosine_basis.compute_axis_bases(cbct.grid)
    transposed = [basis.T for basis in bases]
    penalty = regularization_scale * _REGULARIZATION_WEIGHT * cosine_basis.regularization_weights

    def apply_hessian(vector: FloatVolume) -> FloatVolume:
        update = vector.reshape(cosine_basis.shape)
        contrast_change = (gradients * _apply_separable_matrices(bases, update)).sum(axis=0)
        return _apply_separable_matrices(transposed, gradients * contrast_change) + penalty * update

    negative_gradient = (
        _apply_separable_matrices(transposed, gradients * (weights * (cbct_contrast - ct_contrast)))
        - penalty * amplitudes_mm
    )
    diagonal = ((gradients**2).sum(axis=(1, 2, 3), keepdims=True) + penalty).ravel()
    size = (negative_gradient.size, negative_gradient.size)
    update, _ = cg(
        LinearOperator(size, apply_hessian, dtype=np.float32),
        negative_gradient.ravel(),
        maxiter=_MAX_CG_ITERATIONS,
        M=LinearOperator(size, lambda vector: vector / diagonal, dtype=np.float32),
    )
    return update.reshape(cosine_basis.shape)


def _apply_separable_matrices(matrices: list[FloatVolume], values: FloatVolume) -> FloatVolume:
    """Apply one matrix along each of the last three axes of `values`."""
    for matrix in matrices:
        values = np.tensordot(values, matrix, axes=(1, 1))
    return values
