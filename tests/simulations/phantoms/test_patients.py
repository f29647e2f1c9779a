from functools import cache
from itertools import combinations_with_replacement, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fedrt.simulations.phantoms.patients import (
    make_cbct_phantom,
    make_ct_phantom,
    make_phantom_pair,
)
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES

ORGANS = {
    "breast": ["Breast_L", "Breast_R", "Heart"],
    "female-pelvis": ["Bladder", "Rectum", "Uterus"],
    "male-pelvis": ["Bladder", "Rectum", "Prostate", "SeminalVes"],
}
SITE_PROFILE = SITE_PROFILES[0]


@cache
def make_cohort(preset):
    return [
        make_ct_phantom(preset, site_profile, patient_number)
        for site_profile in SITE_PROFILES
        for patient_number in (1, 2, 3)
    ]


def compute_best_interval_dice(hu, mask):
    """Return the highest Dice with `mask` that any HU interval achieves."""
    bins = (hu + 1000) // 2
    cumulative_counts = np.r_[0, np.bincount(bins.ravel()).cumsum()]
    cumulative_overlap = np.r_[
        0, np.bincount(bins[mask], minlength=len(cumulative_counts) - 1).cumsum()
    ]
    return (
        2
        * (cumulative_overlap - cumulative_overlap[:, None])
        / (abs(cumulative_counts - cumulative_counts[:, None]) + mask.sum())
    ).max()


def compute_centroid_mm(phantom, name):
    index = ndimage.center_of_mass(phantom.masks[name].to_dense(phantom.grid.shape))
    return phantom.grid.origin_mm + np.array(index) @ phantom.grid.axis_vectors_mm


def test_interval_search_finds_separable_organ():
    hu = make_cohort("breast")[0].hu
    assert compute_best_interval_dice(hu, (hu >= 20) & (hu < 60)) == 1


@pytest.mark.parametrize("preset", ORGANS)
def test_no_hu_interval_segments_an_organ(preset):
    for hu, masks, grid in make_cohort(preset):
        for mask in masks.values():
            assert compute_best_interval_dice(hu, mask.to_dense(grid.shape)) < 0.5


@given(st.sampled_from(list(ORGANS)), st.sampled_from(SITE_PROFILES), st.integers(0, 2**32 - 1))
def test_organs_are_large_disjoint_and_inside_scan(preset, site_profile, seed):
    hu, masks, grid = make_ct_phantom(preset, site_profile, 1, seed=seed)
    assert list(masks) == ORGANS[preset]
    assert (hu.shape, hu.dtype) == (grid.shape, np.int16)
    assert min(mask.voxel_count for mask in masks.values()) >= 150
    label_counts = sum(mask.to_dense(grid.shape).astype(int) for mask in masks.values())
    assert label_counts.max() == 1
    assert not label_counts[:, [0, -1]].any()
    assert not label_counts[:, :, [0, -1]].any()


def test_organ_positions_are_anatomical():
    left, back, head = 0, 1, 2
    for phantom in make_cohort("breast"):
        right_breast, heart, left_breast = (
            compute_centroid_mm(phantom, name) for name in ("Breast_R", "Heart", "Breast_L")
        )
        assert right_breast[left] < 0 < heart[left] < left_breast[left]
        assert left_breast[back] < heart[back]
    for phantom in make_cohort("male-pelvis"):
        bladder, rectum, prostate, vesicles = (
            compute_centroid_mm(phantom, name) for name in phantom.masks
        )
        assert bladder[back] < vesicles[back] < rectum[back]
        assert prostate[head] < min(bladder[head], vesicles[head])


def test_variation_within_patient_is_smaller_than_between_patients():
    def compute_uterus_volume_cm3(patient_number, scan_number):
        _, masks, grid = make_ct_phantom(
            "female-pelvis", SITE_PROFILE, patient_number, scan_number=scan_number
        )
        return masks["Uterus"].voxel_count * grid.voxel_volume_cm3

    first, second = np.array(
        [
            [compute_uterus_volume_cm3(patient_number, scan_number) for patient_number in range(10)]
            for scan_number in (1, 2)
        ]
    )
    assert 0 < np.std(first - second) < np.std(first) / 2


@pytest.mark.parametrize(
    ("preset", "organ", "style_overrides"),
    [
        ("male-pelvis", "Rectum", {"rectum_top_mm": 60}),
        ("male-pelvis", "Prostate", {"prostate_margin_mm": 2}),
        ("breast", "Breast_L", {"breast_margin_mm": 7}),
    ],
)
def test_contouring_style_changes_mask_but_not_image(preset, organ, style_overrides):
    default_phantom = make_ct_phantom(preset, SITE_PROFILE, 1)
    expanded_phantom = make_ct_phantom(
        preset,
        SITE_PROFILE._replace(
            contouring_style=SITE_PROFILE.contouring_style._replace(**style_overrides)
        ),
        1,
    )
    assert np.array_equal(default_phantom.hu, expanded_phantom.hu)
    assert (
        expanded_phantom.masks[organ].voxel_count > 1.05 * default_phantom.masks[organ].voxel_count
    )


def test_cbct_phantom_preserves_masks_and_organ_contrast():
    ct, cbct = (
        make_phantom("female-pelvis", SITE_PROFILE, 1, scan_number=2)
        for make_phantom in (make_ct_phantom, make_cbct_phantom)
    )
    for name, mask in cbct.masks.items():
        assert np.array_equal(mask.voxels, ct.masks[name].voxels)
        organ = mask.to_dense(cbct.grid.shape)
        surroundings = ndimage.binary_dilation(organ) & ~organ
        assert np.median(cbct.hu[organ]) > np.median(cbct.hu[surroundings]) + 40
    assert np.abs(cbct.hu - ct.hu).mean() > 15


@pytest.mark.parametrize(
    "site_profile", SITE_PROFILES[2:], ids=lambda site_profile: site_profile.name
)
def test_cbct_errors_are_spatial_and_generalize_across_patients(site_profile):
    pairs = [make_phantom_pair(site_profile, patient_number) for patient_number in range(1, 7)]
    cbct = np.array([pair.cbct.hu for pair in pairs], float)
    reference = np.array([pair.reference_hu for pair in pairs], float)
    linear = np.polyval(np.polyfit(cbct.ravel(), reference.ravel(), 1), cbct)
    assert np.abs(linear - reference).mean() > np.abs(cbct - reference).mean() / 3

    # Fit a cubic in voxel and neighborhood intensities on half of the patients.
    smoothed = [ndimage.gaussian_filter(cbct, sd, axes=(2, 3)) / 1000 for sd in (0, 3, 8)]
    terms = np.stack(
        [
            np.prod(factors, 0)
            for factors in combinations_with_replacement([cbct * 0 + 1, *smoothed], 3)
        ],
        -1,
    )
    weights = np.linalg.lstsq(terms[:3].reshape(reference[:3].size, -1), reference[:3].ravel())[0]
    residual_mae = np.abs(terms[3:] @ weights - reference[3:]).mean()
    assert residual_mae < min(
        np.abs(cbct - reference).mean() / 2, np.abs(linear - reference).mean()
    )


def test_planning_ct_is_same_patient_on_different_day():
    def compute_mae(ct, cbct):
        return np.abs(ct.ct.hu[2:-2] - cbct.reference_hu).mean()

    pairs = [make_phantom_pair(SITE_PROFILES[3], patient_number) for patient_number in range(1, 7)]
    same_patient_mae = np.mean([compute_mae(pair, pair) for pair in pairs])
    assert 15 < same_patient_mae < np.mean([compute_mae(a, b) for a, b in permutations(pairs, 2)])
