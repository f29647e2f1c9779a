"""Simulate a CBCT: forward-project a CT, add detector artifacts, and reconstruct.

The profiles resemble images from two vendors, but are not fitted to any real scanner.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from fedrt.client.data.case import AIR_HU, MIN_HU
from fedrt.client.data.geometry import VoxelGrid, compute_voxel_centers_mm
from fedrt.shared.config.settings import normalize_name, suggest_name
from fedrt.shared.errors import FedrtError
from fedrt.simulations.cbct.tomography import Float32Array, RadonTransform


class CbctScannerProfile(NamedTuple):
    """Residual artifacts after a scanner's corrections. The defaults give an ideal scanner."""

    field_mm: float = math.inf  # diameter of the field of view
    scatter: float = 0.0  # fraction of attenuated photons that still reach the detector
    hardening: float = 0.0  # relative variance of water's attenuation over the spectrum
    photons_per_mm2: float = math.inf  # unattenuated, summed over all projections
    gain_error: float = 0.0  # SD between detector cells of 1 mm2
    blur_mm: float = 0.0  # SD of the detector's response
    air_error_hu: float = 0.0  # calibration offset, in addition to the artifacts above
    water_error_hu: float = 0.0


CBCT_PROFILES = {
    "obi": CbctScannerProfile(
        field_mm=450,
        scatter=0.008,
        hardening=0.012,
        photons_per_mm2=8e7,
        gain_error=0.001,
        blur_mm=0.8,
        water_error_hu=60,
    ),
    "xvi": CbctScannerProfile(
        field_mm=410,
        scatter=0.15,
        hardening=0.06,
        photons_per_mm2=2e6,
        gain_error=0.002,
        blur_mm=1.0,
        air_error_hu=60,
        water_error_hu=-20,
    ),
}


def resolve_cbct_profile_name(name: str) -> str:
    if normalize_name(name) not in CBCT_PROFILES:
        raise FedrtError(
            f"There is no scanner profile {name!r}.",
            code="unknown-profile",
            hint=suggest_name(name, CBCT_PROFILES),
        )
    return normalize_name(name)


WATER_ATTENUATION_PER_MM = 0.02  # attenuation near 60 keV
MAX_CBCT_HU = 3071  # maximum of the 12-bit scale
SCATTER_SD_MM = 60.0
EXTRAPOLATION_WIDTH_MM = 60.0  # extrapolation of projections beyond the detector edge
MIN_TRANSMISSION = 1e-6  # smallest detectable fraction of the unattenuated beam

# A site's scans usually have the same geometry.
_get_radon_transform = lru_cache(maxsize=1)(RadonTransform)


def simulate_cbct(
    hu: NDArray[np.integer], grid: VoxelGrid, profile: CbctScannerProfile, rng: np.random.Generator
) -> NDArray[np.int16]:
    """Return a CBCT centered on `grid`, with air outside the field of view."""
    axis = grid.axial_axis
    slices = np.moveaxis(hu, axis, 0)
    spacing_mm = list(grid.spacing_mm)
    slice_spacing_mm = spacing_mm.pop(axis)
    radon_transform = _get_radon_transform(slices.shape[1:], tuple(spacing_mm))

    air_hu = _estimate_air_hu(hu)
    density: NDArray[np.floating] = 1 - slices.clip(air_hu, MAX_CBCT_HU) / np.float32(air_hu)
    projections = radon_transform.project_slices(
        np.multiply(WATER_ATTENUATION_PER_MM, density, dtype=np.float32)
    )
    _simulate_detector(projections, radon_transform, slice_spacing_mm, profile, rng)
    _truncate_projections(projections, radon_transform.cell_positions_mm, profile.field_mm)
    density = radon_transform.reconstruct_slices(projections) / WATER_ATTENUATION_PER_MM

    values = (1 - density) * (air_hu + profile.air_error_hu) + density * profile.water_error_hu
    cbct = np.rint(values).clip(air_hu, MAX_CBCT_HU).astype(np.int16)
    y_mm, x_mm = map(compute_voxel_centers_mm, slices.shape[1:], spacing_mm, strict=True)
    cbct[:, np.hypot(y_mm[:, None], x_mm) > profile.field_mm / 2] = air_hu
    return np.ascontiguousarray(np.moveaxis(cbct, 0, axis))


def _estimate_air_hu(hu: NDArray[np.integer]) -> int:
    """Return the CT's air value. A -1024 versus -1000 offset would dominate the artifacts."""
    uses_min_hu = np.count_nonzero(hu <= MIN_HU) > np.count_nonzero(hu < -900) / 2
    return MIN_HU if uses_min_hu else AIR_HU


def _simulate_detector(
    projections: Float32Array,
    radon_transform: RadonTransform,
    slice_spacing_mm: float,
    profile: CbctScannerProfile,
    rng: np.random.Generator,
) -> None:
    """Replace the ideal line integrals in `projections` with measured values, in place."""
    slice_count, projection_count, cell_count = projections.shape
    cell_mm2 = radon_transform.detector_pitch_mm * slice_spacing_mm
    photons_per_cell = profile.photons_per_mm2 * cell_mm2 / projection_count
    axial_scatter, lateral_scatter = (
        _build_scatter_matrix(slice_count, slice_spacing_mm),
        _build_scatter_matrix(cell_count, radon_transform.detector_pitch_mm),
    )
    # In a full rotation each cell samples both sides of the axis, giving a full ring.
    gain_errors = rng.normal(0, profile.gain_error / math.sqrt(cell_mm2), (slice_count, cell_count))
    gain = (1 + (gain_errors + gain_errors[:, ::-1]) / 2).astype(np.float32)

    for projection in projections.swapaxes(0, 1):
        ringing = np.minimum(projection, 0)  # numerical artifact at sharp edges; not attenuation
        line_integrals = _apply_beam_hardening(projection - ringing, profile.hardening)
        primary = np.exp(-line_integrals)
        # Scatter is proportional to the line integral, and is attenuated like the primary.
        signal = primary + profile.scatter * (
            axial_scatter @ (primary * line_integrals) @ lateral_scatter.T
        )
        signal += np.sqrt(signal / photons_per_cell) * rng.standard_normal(
            projection.shape, np.float32
        )
        if profile.blur_mm:
            signal = gaussian_filter1d(signal, profile.blur_mm / radon_transform.detector_pitch_mm)
        projection[:] = ringing - np.log(np.maximum(gain * signal, MIN_TRANSMISSION))


def _apply_beam_hardening(line_integrals: Float32Array, variance: float) -> Float32Array:
    """Apply beam hardening, exactly for gamma-distributed attenuation over the spectrum."""
    return np.log1p(variance * line_integrals) / variance if variance else line_integrals


def _build_scatter_matrix(cell_count: int, spacing_mm: float) -> Float32Array:
    """Build the Gaussian matrix that spreads scatter over `cell_count` cells."""
    centers_mm = compute_voxel_centers_mm(cell_count, spacing_mm)
    weights = np.exp(-(((centers_mm[:, None] - centers_mm) / SCATTER_SD_MM) ** 2) / 2)
    weights[weights < MIN_TRANSMISSION] = 0  # subnormal floats slow down matmul
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _truncate_projections(
    projections: Float32Array, cell_positions_mm: NDArray[np.floating], fov_diameter_mm: float
) -> None:
    """Replace values beyond the detector with a cosine taper from its edge, as scanners do."""
    beyond_mm = np.abs(cell_positions_mm) - fov_diameter_mm / 2
    first_index, last_index = np.flatnonzero(beyond_mm <= 0)[[0, -1]]
    taper = np.cos(np.pi / 2 * (beyond_mm / EXTRAPOLATION_WIDTH_MM).clip(0, 1)) ** 2
    projections[..., :first_index] = projections[..., [first_index]] * taper[:first_index]
    projections[..., last_index + 1 :] = projections[..., [last_index]] * taper[last_index + 1 :]
