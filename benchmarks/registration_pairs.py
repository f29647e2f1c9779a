"""Simulated CBCTs of a CT with a known setup error and deformation."""

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.itk import resample_volume, to_itk_image
from fedrt.client.tasks.cbct_to_ct.field_of_view import normalize_cbct
from fedrt.client.tasks.cbct_to_ct.registration.pyramid import compute_axis_aligned_grid
from fedrt.simulations.cbct.scanner import CBCT_PROFILES, simulate_cbct

CBCT_LENGTH_MM = 120
MIN_CBCT_SPACING_MM = 2
SHIFT_SD_MM, ROTATION_SD_DEGREES, DEFORMATION_SD_MM = 5, 1.5, 3  # for each axis
DEFORMATION_SIGMA_MM = 30  # of the Gaussian that smooths the random field
FIELD_SPACING_MM = 6


def make_random_transform(grid, rng):
    """Make a rigid transform after a Gaussian random field, which is in neither method's basis."""
    field_grid = compute_axis_aligned_grid(grid, FIELD_SPACING_MM, margin_mm=FIELD_SPACING_MM)
    sigmas = np.divide(DEFORMATION_SIGMA_MM, field_grid.spacing_mm)
    noise = gaussian_filter(rng.normal(size=(*field_grid.shape, 3)), (*sigmas, 0), mode="wrap")
    rigid = sitk.Euler3DTransform(
        grid.origin_mm + (np.array(grid.shape) - 1) / 2 @ grid.axis_vectors_mm,
        *np.radians(rng.normal(0, ROTATION_SD_DEGREES, 3)),
        rng.normal(0, SHIFT_SD_MM, 3),
    )
    field = to_itk_image(noise * DEFORMATION_SD_MM / noise.std(), field_grid)
    return sitk.CompositeTransform([rigid, sitk.DisplacementFieldTransform(field)])


def simulate_treatment_cbct(hu, grid, seed):
    """Return a CBCT of the central slices, and the true transform from its points to the CT's."""
    rng, full_grid = (
        np.random.default_rng(seed),
        compute_axis_aligned_grid(grid, MIN_CBCT_SPACING_MM),
    )
    slice_count = min(int(CBCT_LENGTH_MM / full_grid.spacing_mm[0]), full_grid.shape[0])
    start_index = (full_grid.shape[0] - slice_count) // 2
    cbct_grid = VoxelGrid(
        (slice_count, *full_grid.shape[1:]),
        full_grid.origin_mm + start_index * full_grid.axis_vectors_mm[0],
        full_grid.axis_vectors_mm,
    )
    transform = make_random_transform(cbct_grid, rng)
    deformed_hu = resample_volume(hu, grid, cbct_grid, transform, fill_value=AIR_HU)
    cbct_hu = simulate_cbct(deformed_hu, cbct_grid, CBCT_PROFILES[("xvi", "obi")[seed % 2]], rng)
    return normalize_cbct(cbct_hu, cbct_grid), transform
