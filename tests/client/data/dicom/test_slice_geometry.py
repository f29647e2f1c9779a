import shutil

import numpy as np
import pytest

from fedrt.client.data.dicom.slice_geometry import find_nearest_indices
from tests.client.data.dicom.exports import (
    ORIENTATIONS,
    CtSeriesFixture,
    compute_voxel_positions_mm,
    edit_dicom_file,
    find_single_case,
    format_issues,
    list_issue_codes,
    make_box_contours,
    make_expected_box_mask,
    make_tilted_orientation,
    read_dense_mask,
)


@pytest.mark.parametrize("position", ORIENTATIONS)
def test_all_patient_positions_are_read_with_anisotropic_pixels(tmp_path, position):
    ct = CtSeriesFixture(tmp_path, orientation=ORIENTATIONS[position], pixel_spacing_mm=(0.8, 1.2))
    ct.write_structure_set({"Box": make_box_contours()})
    case = find_single_case(tmp_path)
    grid = case.scan.grid

    order = slice(None, None, -1 if position.startswith("FF") else 1)
    np.testing.assert_allclose(compute_voxel_positions_mm(grid), ct.points_mm[order], atol=1e-6)
    assert (case.scan.read_hu() == ct.hu[order]).all()
    assert make_expected_box_mask(grid).sum() > 50
    assert (read_dense_mask(case) == make_expected_box_mask(grid)).all()
    assert case.issues == ()


def test_gantry_tilt_preserves_pixel_positions(tmp_path):
    ct = CtSeriesFixture(tmp_path, orientation=make_tilted_orientation(15))
    corners = [(5, 7), (5, 20), (12, 20), (12, 7)]
    outlines = [
        [ct.points_mm[z, y : y + 2, x : x + 2].mean((0, 1)) for y, x in corners] for z in (0, 1)
    ]
    ct.write_structure_set({"Box": outlines})
    case = find_single_case(tmp_path)

    np.testing.assert_allclose(compute_voxel_positions_mm(case.scan.grid), ct.points_mm, atol=1e-5)
    expected = np.zeros(ct.hu.shape, bool)
    expected[:2, 6:13, 8:21] = True
    assert (read_dense_mask(case) == expected).all()
    assert case.is_usable and list_issue_codes(case) == ["gantry-tilt"]
    assert "15.0 degrees" in format_issues(case)


@pytest.mark.parametrize("depths_mm", [(0, 2, 4, 6, 12, 18, 24), (0, 5, 10, 13, 16, 19, 24, 29)])
def test_uneven_slices_preserve_positions(tmp_path, depths_mm):
    ct = CtSeriesFixture(tmp_path, depths_mm=depths_mm)
    ct.write_structure_set({"Box": make_box_contours(depths_mm[2:6])})
    case = find_single_case(tmp_path)
    z_mm = compute_voxel_positions_mm(case.scan.grid)[:, 0, 0, 2]

    nearest_indices = np.abs(z_mm[:, None] - 1e-4 - depths_mm).argmin(axis=1)
    assert set(nearest_indices) == set(range(len(depths_mm)))
    assert (case.scan.read_hu() == ct.hu[nearest_indices]).all()
    slab_mm = (sum(depths_mm[1:3]) / 2 + 1e-4, sum(depths_mm[5:7]) / 2 + 1e-4)
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid, slab_mm)).all()
    assert case.is_usable and list_issue_codes(case) == ["uneven-slice-spacing"]


@pytest.mark.parametrize("extra_depth_mm", [-0.05, 2.9, 6.1, 15.05])
def test_near_duplicate_slice_is_ignored(tmp_path, extra_depth_mm):
    regular_depths_mm = (0, 3, 6, 9, 12, 15)
    depths_mm = sorted((*regular_depths_mm, extra_depth_mm))
    ct = CtSeriesFixture(tmp_path, depths_mm=depths_mm)
    ct.write_structure_set({"Box": make_box_contours([z for z in depths_mm if 2 < z < 10])})
    case = find_single_case(tmp_path)
    assert case.is_usable and list_issue_codes(case) == ["duplicate-slices"]
    assert (case.scan.read_hu() == ct.hu[np.isin(depths_mm, regular_depths_mm)]).all()
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid, (2, 10))).all()


def test_stack_of_near_duplicate_pairs_is_rejected(tmp_path):
    CtSeriesFixture(tmp_path, depths_mm=(0, 0.05, 3, 3.05, 6, 6.05, 9))
    assert list_issue_codes(find_single_case(tmp_path)) == ["irregular-slice-spacing"]


def test_rounded_positions_count_as_evenly_spaced(tmp_path):
    CtSeriesFixture(tmp_path, depths_mm=tuple(round(0.625 * z, 1) for z in range(9)))
    case = find_single_case(tmp_path)
    assert case.scan.grid.spacing_mm[0] == pytest.approx(0.625)
    assert case.issues == ()


def test_missing_slice_is_fatal_only_inside_series(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    ct.write_structure_set({"Box": make_box_contours()})
    ct.paths[0].unlink()
    case = find_single_case(tmp_path)
    assert case.is_usable and "1 of the 6 images" in format_issues(case)
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()

    ct.paths[3].unlink()
    case = find_single_case(tmp_path)
    assert not case.is_usable and "2 of the 6 images" in format_issues(case)


def test_duplicate_slices_are_ignored(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    shutil.copy(ct.paths[2], tmp_path / "again")
    edit_dicom_file(shutil.copy(ct.paths[3], tmp_path / "resent"), SOPInstanceUID="1.2.3")
    case = find_single_case(tmp_path)
    assert case.scan.grid.spacing_mm == (3, 1, 1)
    assert (case.scan.read_hu() == ct.hu).all()
    assert case.is_usable and list_issue_codes(case) == ["duplicate-slices"]
    assert format_issues(case).startswith("2 ")


@pytest.mark.parametrize(
    ("attributes", "code", "quoted_value"),
    [
        ({"ImagePositionPatient": [-19.5, -15.5, -7.5]}, "duplicate-slice-position", "a2.dcm"),
        ({"ImagePositionPatient": [-17.5, -15.5, -1.5]}, "misaligned-slices", ""),
        ({"ImagePositionPatient": [-19.5, -15.5, 90]}, "missing-slices", "82.5 mm"),
        ({"PixelSpacing": [1, 1.1]}, "mixed-slice-geometry", ""),
        ({"FrameOfReferenceUID": "1.2.3"}, "mixed-slice-geometry", ""),
        ({"ImagePositionPatient": None}, "invalid-dicom", "image position"),
        ({"NumberOfFrames": 40}, "invalid-dicom", "40 frames"),
        ({"RescaleIntercept": None}, "invalid-dicom", "rescale intercept"),
    ],
)
def test_inconsistent_slice_is_rejected(tmp_path, attributes, code, quoted_value):
    edit_dicom_file(CtSeriesFixture(tmp_path).paths[2], **attributes)
    case = find_single_case(tmp_path)
    assert case.scan is None and list_issue_codes(case) == [code]
    assert quoted_value in format_issues(case)


@pytest.mark.parametrize(
    ("attributes", "code", "quoted_value"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 0.5, 0.866, 0]}, "invalid-orientation", "0.866"),
        ({"PixelSpacing": [0, 1]}, "invalid-spacing", "(0.0, 1.0)"),
    ],
)
def test_invalid_plane_geometry_is_rejected(tmp_path, attributes, code, quoted_value):
    CtSeriesFixture(tmp_path, attributes=attributes)
    case = find_single_case(tmp_path)
    assert case.scan is None and list_issue_codes(case) == [code]
    assert quoted_value in format_issues(case)


def test_nearest_index_tie_takes_lower_index():
    assert find_nearest_indices(np.array([0.0, 2, 6]), np.array([-5, 1, 1.1, 4, 9])).tolist() == [
        0,
        0,
        1,
        1,
        2,
    ]
