import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

from fedrt.client.data.geometry import VoxelGrid
from fedrt.simulations.cbct.scanner import (
    CBCT_PROFILES,
    WATER_ATTENUATION_PER_MM,
    CbctScannerProfile,
    simulate_cbct,
)

GRID = VoxelGrid.from_spacing((4, 96, 96), (3.0, 3.0, 3.0))
Y_MM, X_MM = (np.mgrid[:96, :96] - 47.5) * 3
R_MM = np.hypot(Y_MM, X_MM)
RADIUS_MM = 110
CENTER, RIM, INSIDE = R_MM < 15, (R_MM > 85) & (R_MM < 100), R_MM < 100


def make_disc(radius_mm, x_mm=0):
    return np.clip(0.5 + (radius_mm - np.hypot(Y_MM, X_MM - x_mm)) / 3, 0, 1)


WATER = np.tile(np.rint(1000 * make_disc(RADIUS_MM) - 1000), (4, 1, 1)).astype(np.int16)


def simulate_scan(hu=WATER, grid=GRID, seed=0, **artifacts):
    return simulate_cbct(hu, grid, CbctScannerProfile(**artifacts), np.random.default_rng(seed))


def test_ideal_scanner_preserves_water_and_air():
    cbct = simulate_scan()
    assert abs(cbct[:, INSIDE].mean()) < 0.5
    assert np.abs(cbct[:, INSIDE]).max() < 10
    assert cbct[:, R_MM > 120].mean() == pytest.approx(-1000, abs=2)


def test_beam_hardening_cupping_matches_abel_transform():
    variance = 0.05

    def compute_slope(
        offset_mm,
    ):  # derivative of the measured line integral with respect to the offset
        half_chord_mm = np.sqrt(RADIUS_MM**2 - offset_mm**2)
        return 2 / half_chord_mm / (1 + variance * 2 * WATER_ATTENUATION_PER_MM * half_chord_mm)

    center_hu = 1000 * (quad(compute_slope, 0, RADIUS_MM)[0] / np.pi - 1)
    cbct = simulate_scan(hardening=variance)
    assert cbct[:, CENTER].mean() == pytest.approx(center_hu, abs=2)
    assert cbct[:, RIM].mean() > cbct[:, CENTER].mean() + 20


def test_scatter_cupping_increases_with_body_width():
    narrow = np.broadcast_to(1000 * make_disc(50) - 1000, GRID.shape).astype(np.int16)
    wide = simulate_scan(scatter=0.05)
    assert wide[:, CENTER].mean() < wide[:, RIM].mean() - 50
    assert wide[:, CENTER].mean() < simulate_scan(narrow, scatter=0.05)[:, CENTER].mean() - 50


@pytest.mark.parametrize("artifact", [{"scatter": 0.05}, {"hardening": 0.05}])
def test_dark_streak_appears_between_bones(artifact):
    bones = (WATER + 1500 * (make_disc(18, -55) + make_disc(18, 55))).astype(np.int16)
    difference_hu = (simulate_scan(bones, **artifact) - simulate_scan(**artifact)).mean(axis=0)
    beside_mask = (np.abs(X_MM) < 15) & (np.abs(np.abs(Y_MM) - 45) < 10)
    assert difference_hu[CENTER].mean() < difference_hu[beside_mask].mean() - 5


def test_quadrupled_photon_count_halves_noise():
    noise = [
        (simulate_scan(photons_per_mm2=photon_count) - simulate_scan())[:, INSIDE]
        for photon_count in (1e6, 4e6)
    ]
    assert noise[0].std() / noise[1].std() == pytest.approx(2, rel=0.05)
    assert abs(noise[0].mean()) < noise[0].std() / 10


def test_gain_errors_produce_concentric_rings():
    error = (simulate_scan(gain_error=0.02) - simulate_scan())[0].astype(float)
    ring = (R_MM[INSIDE] * 4).astype(int)
    means = np.bincount(ring, error[INSIDE]) / np.bincount(ring).clip(1)
    assert error[INSIDE].std() > 5
    assert (error[INSIDE] - means[ring]).std() < error[INSIDE].std() / 3


def test_blur_adds_its_variance_to_wire_profile():
    def compute_variance_mm2(cbct):
        return np.average(X_MM[R_MM < 30] ** 2, weights=cbct[0][R_MM < 30] + 1000.0)

    wire = np.broadcast_to(1000 * np.exp(-(R_MM**2) / 50) - 999.5, GRID.shape).astype(np.int16)
    widening = compute_variance_mm2(simulate_scan(wire, blur_mm=3)) - compute_variance_mm2(
        simulate_scan(wire)
    )
    assert widening == pytest.approx(9, rel=0.15)


def test_narrow_field_of_view_is_padded_and_biased():
    cbct = simulate_scan(field_mm=120)
    assert (cbct[:, R_MM > 60] == -1000).all()
    assert 20 < np.abs(cbct[:, R_MM < 60]).mean() < 200


def test_field_of_view_enclosing_body_preserves_values():
    assert np.abs(simulate_scan(field_mm=270) - simulate_scan())[:, INSIDE].mean() < 2


def test_calibration_errors_shift_air_and_water():
    cbct = simulate_scan(air_error_hu=100, water_error_hu=-200)
    assert cbct[:, INSIDE].mean() == pytest.approx(-200, abs=1)
    assert cbct[:, R_MM > 120].mean() == pytest.approx(-900, abs=2)


def test_air_and_padding_match_ct_air_at_minus_1024():
    cbct = simulate_scan(np.where(WATER == -1000, -1024, WATER), field_mm=270)
    assert np.median(cbct[:, (R_MM > 120) & (R_MM < 135)]) == pytest.approx(-1024, abs=2)
    assert (cbct[:, R_MM > 135] == -1024).all()
    assert abs(cbct[:, INSIDE].mean()) < 1


def test_rotation_axis_is_independent_of_array_axis_order():
    sagittal = VoxelGrid((96, 96, 4), GRID.origin_mm, GRID.axis_vectors_mm[[1, 2, 0]])
    transposed_cbct = simulate_scan(WATER.transpose(1, 2, 0), sagittal, scatter=0.05)
    assert np.array_equal(transposed_cbct, simulate_scan(scatter=0.05).transpose(1, 2, 0))


def test_simulation_is_seeded():
    first, repeated, reseeded = (
        simulate_scan(seed=seed, **CBCT_PROFILES["xvi"]._asdict()) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)


def test_xvi_has_more_bias_cupping_and_noise_than_obi():
    def measure_artifacts(name):
        first, second = (
            simulate_scan(seed=seed, **CBCT_PROFILES[name]._asdict()) for seed in (1, 2)
        )
        cupping = first[:, RIM].mean() - first[:, CENTER].mean()
        return np.abs(first[:, INSIDE]).mean(), cupping, (first - second)[:, INSIDE].std()

    obi, xvi = np.array(measure_artifacts("obi")), np.array(measure_artifacts("xvi"))
    assert obi[0] < 30
    assert (obi > 0).all()
    assert (xvi > 2 * obi).all()


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40)),
    st.floats(0.3, 12),
    st.sampled_from([0, 21551]),
    st.sampled_from(list(CBCT_PROFILES)),
)
def test_water_and_metal_blocks_never_yield_nan(shape, pixel_mm, block_hu, name):
    hu = np.full(shape, -1024, np.int16)
    hu[:, shape[1] // 3 :] = block_hu
    grid = VoxelGrid.from_spacing(shape, (3, pixel_mm, pixel_mm))
    with np.errstate(invalid="raise", divide="raise", over="raise"):
        cbct = simulate_scan(hu, grid, **CBCT_PROFILES[name]._asdict())
    assert (cbct.shape, cbct.dtype) == (shape, np.int16)
