"""Generate a phantom patient with a site's scanner and contouring style."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.shared.records import compute_digest
from fedrt.simulations.cbct.scanner import CBCT_PROFILES, simulate_cbct
from fedrt.simulations.phantoms.canvas import PhantomCanvas, ScalarField
from fedrt.simulations.phantoms.pelvis import paint_female_pelvis, paint_male_pelvis
from fedrt.simulations.phantoms.site_profiles import CtScannerProfile, PhantomSiteProfile
from fedrt.simulations.phantoms.thorax import paint_thorax

# At the preset's spacing. A scanner with finer spacing covers the same extent with more voxels.
PHANTOM_SHAPE = (32, 44, 56)
PAIR_GRID = VoxelGrid.from_spacing((16, 64, 64), (6.0, 6.0, 6.0))
CBCT_SHAPE = (12, 64, 64)  # inside the planning CT for any patient shift


class AnatomySpec(NamedTuple):
    paint_anatomy: Callable[[PhantomCanvas, PhantomSiteProfile], dict[str, ScalarField]]
    spacing_mm: float
    has_rescans: bool = False  # whether organ motion justifies adaptive replanning


ANATOMIES = {
    "breast": AnatomySpec(paint_thorax, 6.5),
    "female-pelvis": AnatomySpec(paint_female_pelvis, 5.0, has_rescans=True),
    "male-pelvis": AnatomySpec(paint_male_pelvis, 5.0),
}


class PhantomScan(NamedTuple):
    hu: NDArray[np.int16]
    masks: dict[str, Mask]
    grid: VoxelGrid


class PhantomScanPair(NamedTuple):
    ct: PhantomScan
    cbct: PhantomScan
    reference_hu: NDArray[np.int16]  # the CT from which the CBCT was simulated, on the CBCT grid


def make_ct_phantom(
    preset: str,
    site_profile: PhantomSiteProfile,
    patient_number: int,
    *,
    scan_number: int = 1,
    seed: int = 0,
) -> PhantomScan:
    """Generate a CT. Each `scan_number` is the same patient on a different day."""
    canvas, masks = _paint_patient(
        preset, site_profile, _build_grid(preset, site_profile), patient_number, scan_number, seed
    )
    return PhantomScan(_simulate_ct(canvas, site_profile.scanner), masks, canvas.grid)


def make_cbct_phantom(
    preset: str,
    site_profile: PhantomSiteProfile,
    patient_number: int,
    *,
    scan_number: int,
    seed: int = 0,
) -> PhantomScan:
    """Generate that scan as a CBCT, with the `obi` profile, which is good enough to contour."""
    canvas, masks = _paint_patient(
        preset, site_profile, _build_grid(preset, site_profile), patient_number, scan_number, seed
    )
    cbct = simulate_cbct(
        _simulate_ct(canvas, site_profile.scanner),
        canvas.grid,
        CBCT_PROFILES["obi"],
        canvas.scan_rng,
    )
    return PhantomScan(cbct, masks, canvas.grid)


def make_phantom_pair(
    site_profile: PhantomSiteProfile, patient_number: int, *, seed: int = 0
) -> PhantomScanPair:
    """Generate a planning CT and a shorter CBCT from a later day."""
    planning_canvas, treatment_canvas = (
        _paint_patient(
            site_profile.linac.anatomy, site_profile, PAIR_GRID, patient_number, scan_number, seed
        )[0]
        for scan_number in (1, 2)
    )
    grid = VoxelGrid.from_spacing(CBCT_SHAPE, PAIR_GRID.spacing_mm)
    margin_slice_count = (PAIR_GRID.shape[0] - CBCT_SHAPE[0]) // 2
    reference_hu = _round_hu(treatment_canvas.hu[margin_slice_count:-margin_slice_count])
    cbct = simulate_cbct(
        reference_hu,
        grid,
        CBCT_PROFILES[site_profile.linac.cbct_profile_name],
        treatment_canvas.scan_rng,
    )
    return PhantomScanPair(
        PhantomScan(_simulate_ct(planning_canvas, site_profile.scanner), {}, PAIR_GRID),
        PhantomScan(cbct, {}, grid),
        reference_hu,
    )


def _build_grid(preset: str, site_profile: PhantomSiteProfile) -> VoxelGrid:
    factors = (
        site_profile.scanner.slice_spacing_factor,
        site_profile.scanner.pixel_spacing_factor,
        site_profile.scanner.pixel_spacing_factor,
    )
    return VoxelGrid.from_spacing(
        tuple(round(size / factor) for size, factor in zip(PHANTOM_SHAPE, factors, strict=True)),
        tuple(round(ANATOMIES[preset].spacing_mm * factor, 1) for factor in factors),
    )


def _paint_patient(
    preset: str,
    site_profile: PhantomSiteProfile,
    grid: VoxelGrid,
    patient_number: int,
    scan_number: int,
    seed: int,
) -> tuple[PhantomCanvas, dict[str, Mask]]:
    patient_seed = int(compute_digest(seed, preset, site_profile.name, patient_number), 16)
    canvas = PhantomCanvas(
        grid,
        np.random.default_rng(patient_seed),
        np.random.default_rng([patient_seed, scan_number]),
    )
    contours = ANATOMIES[preset].paint_anatomy(canvas, site_profile)
    return canvas, {name: Mask.from_dense(shape < 0) for name, shape in contours.items()}


def _simulate_ct(canvas: PhantomCanvas, scanner: CtScannerProfile) -> NDArray[np.int16]:
    hu = gaussian_filter(canvas.hu, scanner.blur_mm / np.array(canvas.grid.spacing_mm))
    hu += canvas.scan_rng.normal(scanner.offset_hu, scanner.noise_hu, hu.shape)
    return _round_hu(hu)


def _round_hu(hu: ScalarField) -> NDArray[np.int16]:
    return np.rint(hu).clip(AIR_HU).astype(np.int16)
