"""Rigid registration. Transforms map CBCT points to the corresponding CT points."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.itk import to_itk_image
from fedrt.client.tasks.cbct_to_ct.registration.pyramid import (
    COARSE_SPACING_MM,
    FINE_SPACING_MM,
    RegistrationImage,
)

_METRIC_SAMPLE_COUNT = 5000


def compute_correlation(
    cbct: RegistrationImage, ct: RegistrationImage, transform: sitk.Transform
) -> float:
    """Correlate the local contrast over the jointly valid voxels; 0 if there are none."""
    warped = ct.apply_transform(cbct.grid, transform).intersect_valid_mask(cbct)
    return correlate_contrasts(
        cbct.intersect_valid_mask(warped).compute_local_contrast(), warped.compute_local_contrast()
    )


def correlate_contrasts(
    cbct_contrast: NDArray[np.float32], ct_contrast: NDArray[np.float32]
) -> float:
    """Correlate two zero-mean arrays; 0 if either is all zeros."""
    return float(
        np.sum(cbct_contrast * ct_contrast)
        / np.maximum(
            np.sqrt(np.sum(cbct_contrast * cbct_contrast) * np.sum(ct_contrast * ct_contrast)), 1e-6
        )
    )


def search_translation(cbct: RegistrationImage, ct: RegistrationImage) -> NDArray[np.float64]:
    """Find the best-correlated translation that overlaps at least half of the smaller scan."""
    cbct = cbct.downsample_to_spacing(COARSE_SPACING_MM)
    shape = np.ceil(np.multiply(ct.grid.shape, ct.grid.spacing_mm) / cbct.grid.spacing_mm)
    grid = VoxelGrid(
        tuple(shape.astype(int).tolist()), ct.grid.origin_mm, cbct.grid.axis_vectors_mm
    )
    ct = ct.downsample_to_grid(grid)
    arrays = (
        ct.compute_local_contrast(),
        cbct.compute_local_contrast(),
        ct.valid_mask,
        cbct.valid_mask,
    )
    images = (sitk.GetImageFromArray(array.astype(np.float32)) for array in arrays)
    correlation_filter = sitk.MaskedFFTNormalizedCorrelationImageFilter()
    correlation_filter.SetRequiredFractionOfOverlappingPixels(0.5)
    scores = sitk.GetArrayFromImage(correlation_filter.Execute(*images))
    index = np.array(np.unravel_index(scores.argmax(), scores.shape)) + 1 - cbct.grid.shape
    matrix = np.eye(4)
    matrix[:3, 3] = grid.origin_mm + index @ grid.axis_vectors_mm - cbct.grid.origin_mm
    return matrix


def to_rigid_transform(
    matrix: NDArray[np.float64], cbct: RegistrationImage
) -> sitk.Euler3DTransform:
    """Convert a 4 x 4 `matrix` to a transform that rotates about the centroid of `cbct`."""
    center_mm = cbct.valid_points_mm.mean(axis=0)
    rotation = Rotation.from_matrix(matrix[:3, :3]).as_matrix()  # removes rounding errors
    rigid = sitk.Euler3DTransform(center_mm.tolist())
    rigid.SetMatrix(rotation.ravel().tolist())
    rigid.SetTranslation((matrix[:3] @ [*center_mm, 1] - center_mm).tolist())
    return rigid


def register_rigid(
    cbct: RegistrationImage, ct: RegistrationImage, initial_transform: sitk.Euler3DTransform
) -> sitk.Transform:
    rigid = sitk.Euler3DTransform(initial_transform)
    variances_mm2 = cbct.valid_points_mm.var(axis=0)
    for spacing_mm in (COARSE_SPACING_MM, FINE_SPACING_MM):
        fixed, moving = cbct.downsample_to_spacing(spacing_mm), ct.downsample_to_spacing(spacing_mm)
        method = sitk.ImageRegistrationMethod()
        method.SetNumberOfWorkUnits(1)  # the summation order must not depend on the core count
        method.SetMetricAsCorrelation()
        method.SetMetricFixedMask(to_itk_image(fixed.valid_mask.view(np.uint8), fixed.grid))
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(
            min(1, _METRIC_SAMPLE_COUNT / fixed.valid_mask.sum()), seed=1
        )
        method.SetMetricUseFixedImageGradientFilter(False)
        method.SetMetricUseMovingImageGradientFilter(False)
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(
            spacing_mm / 2, spacing_mm / 20, 30, gradientMagnitudeTolerance=1e-12
        )
        method.SetOptimizerScales([*(variances_mm2.sum() - variances_mm2), 1, 1, 1])
        method.SetInitialTransform(rigid)
        method.Execute(
            to_itk_image(fixed.compute_local_contrast(), fixed.grid),
            to_itk_image(moving.compute_local_contrast(), moving.grid),
        )
    return rigid
