import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.tasks.cbct_to_ct.field_of_view import CbctImage, normalize_cbct
from fedrt.client.tasks.cbct_to_ct.metrics import SYNTHETIC_CT_METRICS, score_synthetic_ct
from fedrt.simulations.phantoms.patients import make_phantom_pair
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES
from tests.errors import raises_code

GRID = VoxelGrid.from_spacing((10, 40, 40), (4, 4, 4))
FULL_MASK = np.ones(GRID.shape, bool)


def make_block_phantom(bone_hu=600):
    """Make a phantom whose slices have 1200 pixels of air, 100 fat, 284 soft and 16 bone."""
    hu = np.full(GRID.shape, -1000, np.int16)
    hu[:, 10:30, 10:30] = 40
    hu[:, 10:15, 10:30] = -100
    hu[:, 20:24, 15:19] = bone_hu
    return hu


def compute_scores(synthetic, reference=None, fov_mask=FULL_MASK, coverage_mask=FULL_MASK):
    reference = make_block_phantom() if reference is None else reference
    return score_synthetic_ct(
        synthetic, reference, CbctImage(reference, fov_mask, 0, GRID), coverage_mask
    )


def test_scores_match_manual_computation():
    hu = make_block_phantom()
    errors = np.select([hu == -1000, hu == -100, hu == 40], [2, -10, 20], -100)
    scores = compute_scores(hu + errors)
    body_squared_error = 100 * 10**2 + 284 * 20**2 + 16 * 100**2
    signal = 1200 * 24**2 + 100 * 924**2 + 284 * 1064**2 + 16 * 1624**2
    expected = {
        "mae": (2400 + 1000 + 5680 + 1600) / 1600,
        "rmse": ((4800 + body_squared_error) / 1600) ** 0.5,
        "snr": 10 * np.log10(signal / (4800 + body_squared_error)),
        "mae_body": (1000 + 5680 + 1600) / 400,
        "psnr_body": 10 * np.log10(4024**2 / (body_squared_error / 400)),
        **{"bias_air": 2, "bias_fat": -10, "bias_soft": 20, "bias_bone": -100},
        **{"body_dice": 1, "bone_dice": 1},
    }
    assert list(scores) == [metric.name for metric in SYNTHETIC_CT_METRICS]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_ssim_of_constant_slices_is_luminance_term():
    c1 = 40.95**2
    expected = (2 * 1024 * 524 + c1) / (1024**2 + 524**2 + c1)
    actual = compute_scores(np.full(GRID.shape, -500), np.zeros(GRID.shape, np.int16))["ssim"]
    assert actual == pytest.approx(expected, abs=1e-4)


@given(st.integers(0, 10**6), st.integers(1, 1500), st.integers(0, 18))
def test_scores_match_scikit_image(seed, noise_hu, margin):
    reference, inner = make_block_phantom(3500), slice(margin, 40 - margin)
    synthetic = reference.copy()
    noise = np.random.default_rng(seed).normal(0, noise_hu, GRID.shape).astype(np.int16)
    synthetic[:, inner, inner] += noise[:, inner, inner]
    scores = compute_scores(synthetic, reference)
    ssim_options = {"data_range": 4095, "gaussian_weights": True, "use_sample_covariance": False}
    pairs = zip(synthetic + 1024.0, reference + 1024.0, strict=True)
    ssim = np.mean([structural_similarity(a, b, **ssim_options) for a, b in pairs])
    assert scores["ssim"] == pytest.approx(ssim, abs=1e-4)

    body = reference > -1000
    a, b = (np.where(body, hu.clip(-1024, 3000) + 1024.0, 0) for hu in (synthetic, reference))
    _, similarity = structural_similarity(a, b, data_range=4024, full=True)
    assert scores["ssim_body"] == pytest.approx(similarity[3:-3][body[3:-3]].mean(), abs=1e-4)
    if np.mean((a - b)[body] ** 2) > 1:
        psnr = peak_signal_noise_ratio(b[body], a[body], data_range=4024)
        assert scores["psnr_body"] == pytest.approx(psnr, abs=1e-3)


def test_scores_ignore_voxels_outside_either_scan():
    fov_mask, coverage_mask = FULL_MASK.copy(), FULL_MASK.copy()
    fov_mask[:2], fov_mask[:, :, 25:] = False, False
    coverage_mask[8:], coverage_mask[7, 12:] = False, False
    synthetic = make_block_phantom() + 8
    synthetic[~fov_mask], synthetic[7:] = 3000, 3000
    scores = compute_scores(synthetic, fov_mask=fov_mask, coverage_mask=coverage_mask)
    assert scores["mae"] == pytest.approx(8 * 25 / 40) and scores["mae_body"] == 8
    with raises_code("insufficient-coverage"):
        compute_scores(synthetic, coverage_mask=~FULL_MASK)


@pytest.mark.parametrize("hu", [make_block_phantom(), -1000, -1024, 0, -32768, 32767])
def test_scores_are_complete_and_finite_for_any_image(hu):
    scores = compute_scores(np.broadcast_to(hu, GRID.shape).astype(np.int16))
    assert len(scores) == len(SYNTHETIC_CT_METRICS) and np.isfinite(list(scores.values())).all()


def test_scan_without_bone_has_no_bone_scores():
    missing = {metric.name for metric in SYNTHETIC_CT_METRICS} - compute_scores(
        make_block_phantom(), make_block_phantom(40)
    ).keys()
    assert missing == {"bias_bone", "bone_dice"}


def test_dice_detects_added_tissue_and_shifted_bone():
    dilated_hu, shifted_bone_hu = make_block_phantom(), make_block_phantom(40)
    dilated_hu[:, 30:35, 10:30], shifted_bone_hu[:, 20:24, 17:21] = 40, 600
    assert compute_scores(dilated_hu)["body_dice"] == pytest.approx(2 * 400 / 900)
    assert compute_scores(shifted_bone_hu)["bone_dice"] == pytest.approx(0.5, abs=0.02)
    assert compute_scores(make_block_phantom(40))["bone_dice"] < 0.1


def test_true_ct_preserves_anatomy_of_shaded_cbct():
    pair = make_phantom_pair(
        next(profile for profile in SITE_PROFILES if profile.linac.cbct_profile_name == "xvi"), 1
    )
    cbct, true_hu = normalize_cbct(pair.cbct.hu, pair.cbct.grid), pair.reference_hu
    raw_scores, true_scores, shifted_scores = (
        score_synthetic_ct(hu, true_hu, cbct, np.ones(hu.shape, bool))
        for hu in (cbct.hu, true_hu, np.roll(true_hu, 3, axis=2))
    )
    assert (
        raw_scores["mae_body"] > 100
        and true_scores["body_dice"] > 0.98
        and true_scores["bone_dice"] > 0.75
    )
    assert shifted_scores["body_dice"] < 0.95 and shifted_scores["bone_dice"] < 0.6
