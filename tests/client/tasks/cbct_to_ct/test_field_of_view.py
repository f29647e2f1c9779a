import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.tasks.cbct_to_ct.field_of_view import normalize_cbct
from fedrt.client.tasks.cbct_to_ct.tissue import compute_body_mask
from tests.errors import raises_code

GRID = VoxelGrid.from_spacing((8, 100, 100), (3, 3, 3))
Y, X = (np.indices((100, 100)) - 49.5) * 3
BODY_MASK = np.hypot(X / 120, Y / 75) < 1


def make_fov_mask(radius_mm):
    """Make a disk-shaped mask on all but the end slices."""
    fov_mask = np.zeros(GRID.shape, bool)
    fov_mask[1:-2] = np.hypot(X, Y) < radius_mm
    return fov_mask


def make_cbct_hu(radius_mm=140, *, air=-970, tissue=-150, padding=-1000):
    noise = np.random.default_rng(0).normal(0, 8, GRID.shape)
    hu = np.where(BODY_MASK, tissue + X / 2, air) + noise
    return np.where(make_fov_mask(radius_mm), hu, padding).astype(np.int16)


@pytest.mark.parametrize("padding", [-1000, -1024, 0])
def test_normalization_preserves_hu_and_sets_padding_to_air(padding):
    raw_hu, fov_mask = make_cbct_hu(padding=padding), make_fov_mask(140)
    normalized = normalize_cbct(raw_hu, GRID)
    assert normalized.offset_hu == 0 and not normalized.is_truncated
    assert (normalized.fov_mask != fov_mask).sum() < 3 and not normalized.fov_mask[~fov_mask].any()
    assert np.array_equal(normalized.hu[normalized.fov_mask], raw_hu[normalized.fov_mask])
    assert (normalized.hu[~fov_mask] == -1000).all()


@given(st.integers(900, 3000), st.integers(500, 4000))
def test_normalization_removes_offset_and_preserves_scale(offset, contrast):
    raw_hu = make_cbct_hu(air=offset - 1000, tissue=offset - 1000 + contrast, padding=-200)
    normalized = normalize_cbct(raw_hu, GRID)
    assert normalized.offset_hu == pytest.approx(-offset, abs=3)
    assert normalized.hu[3][BODY_MASK].mean() == pytest.approx(contrast - 1000, abs=4)
    assert np.array_equal(
        normalized.body_mask[3],
        compute_body_mask(np.where(make_fov_mask(140) & BODY_MASK, 0, -1000), GRID)[3],
    )


@pytest.mark.parametrize(
    ("tissue", "padding", "offset"),
    [(-150, -1000, 0), (40, 0, 0), (800, 0, -1000), (800, -1000, -1000)],
)
def test_tissue_is_not_mistaken_for_absent_air(tissue, padding, offset):
    normalized = normalize_cbct(make_cbct_hu(70, tissue=tissue, padding=padding), GRID)
    assert normalized.offset_hu == offset and normalized.is_truncated


@pytest.mark.parametrize(("radius_mm", "truncated"), [(140, False), (100, True)])
@pytest.mark.parametrize("air", [-970, -1200])
def test_truncation_is_detected_with_clipped_air(air, radius_mm, truncated):
    normalized = normalize_cbct(make_cbct_hu(radius_mm, air=air).clip(-1000), GRID)
    assert normalized.is_truncated == truncated
    assert normalized.fov_mask[make_fov_mask(radius_mm) & BODY_MASK].all()
    assert not normalized.fov_mask[~make_fov_mask(radius_mm)].any()


def test_normalization_is_invariant_to_axis_order():
    transposed_grid = VoxelGrid((100, 100, 8), GRID.origin_mm, GRID.axis_vectors_mm[::-1])
    expected, actual = (
        normalize_cbct(make_cbct_hu(100), GRID),
        normalize_cbct(make_cbct_hu(100).T, transposed_grid),
    )
    assert np.array_equal(actual.fov_mask.T, expected.fov_mask)
    assert np.array_equal(actual.body_mask.T, expected.body_mask) and actual.is_truncated


def test_body_mask_includes_lungs_and_excludes_couch():
    plane = np.where(BODY_MASK, 0, -1000)
    plane[np.hypot(X - 50, Y) < 30] = -850
    plane[75:77] = 200
    body = compute_body_mask(np.broadcast_to(plane, GRID.shape), GRID)[4]
    assert body[BODY_MASK].mean() > 0.995 and not body[75:77, :35].any()
    assert not compute_body_mask(np.full(GRID.shape, -1000), GRID).any()


def test_blank_scan_is_rejected():
    with raises_code("blank-image"):
        normalize_cbct(np.zeros(GRID.shape, np.int16), GRID)


@pytest.mark.parametrize(
    ("name", "slice_count", "truncated"),
    [("pancreas-ct-cbct-mim", 60, True), ("catphan-varian-cbct", 64, False)],
)
def test_real_scans_keep_hu_and_have_expected_field_of_view(
    real_data, name, slice_count, truncated
):
    (scan,) = [case.scan for case in find_cases(real_data(name)) if case.modality == "CBCT"]
    raw_hu = scan.read_hu()
    normalized = normalize_cbct(raw_hu, scan.grid)
    assert np.array_equal(normalized.hu, raw_hu)
    assert (normalized.fov_mask.any(axis=(1, 2)).sum(), normalized.is_truncated) == (
        slice_count,
        truncated,
    )
