import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.data.dicom.rasterization import ScanlineCrossings
from tests.client.data.dicom.exports import (
    DEPTHS_MM,
    CtSeriesFixture,
    compute_voxel_positions_mm,
    find_single_case,
    make_box_contours,
    make_expected_box_mask,
    make_rectangle_contour,
    read_dense_mask,
    write_dataset,
)
from tests.errors import raises_code

OUTER_BOX_MM, INNER_BOX_MM = (-10, 10, -10, 10), (-4, 6, -6, 2)


def inspect_mask(directory, name="Box", **dicom_settings):
    """Return the dense mask of `name`, and its issue messages by code."""
    scan = find_single_case(directory, **dicom_settings).scan
    ((_, mask, issues),) = scan.inspect_masks([name])
    return mask.to_dense(scan.grid.shape), {issue.code: issue.message for issue in issues}


def is_inside(polygon, y, x):
    inside = False
    for (y0, x0), (y1, x1) in zip(polygon, np.roll(polygon, 1, axis=0), strict=True):
        if (y0 > y) != (y1 > y) and x < x0 + (y - y0) / (y1 - y0) * (x1 - x0):
            inside = not inside
    return inside


@given(seed=st.integers(0, 10**6), polygon_count=st.integers(1, 3))
def test_fill_matches_reference_loop(seed, polygon_count):
    rng = np.random.default_rng(seed)
    polygons = [rng.uniform(-4, 14, (rng.integers(3, 9), 2)).round(4) for _ in range(polygon_count)]
    slices, shape = rng.integers(0, 3, polygon_count).tolist(), (3, 9, 11)
    expected = np.zeros(shape, bool)
    for z, polygon in zip(slices, polygons, strict=True):
        expected[z] ^= [[is_inside(polygon, y, x) for x in range(11)] for y in range(9)]
    assert (
        ScanlineCrossings.from_polygons(polygons, slices, shape).fill_mask().to_dense(shape)
        == expected
    ).all()


def test_circle_has_analytic_area_and_center(tmp_path):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    circle = np.c_[3.3 + 9 * np.cos(angles), -2.2 + 9 * np.sin(angles), np.full(90, 1.5)]
    CtSeriesFixture(tmp_path, pixel_spacing_mm=(0.5, 0.5), shape=(64, 64)).write_structure_set(
        {"Box": [circle]}
    )
    case = find_single_case(tmp_path)
    inside = read_dense_mask(case)
    assert inside.sum() * 0.25 == pytest.approx(np.pi * 81, rel=0.01)
    assert compute_voxel_positions_mm(case.scan.grid)[inside].mean(0) == pytest.approx(
        (3.3, -2.2, 1.5), abs=0.05
    )


def test_edges_through_pixel_centers_preserve_area(tmp_path):
    CtSeriesFixture(tmp_path).write_structure_set(
        {"Box": [make_rectangle_contour(1.5, (-2.5, 5.5, -3.5, 1.5))]}
    )
    assert read_dense_mask(find_single_case(tmp_path)).sum() == 8 * 5


@pytest.mark.parametrize("hole_encoding", ["nested", "keyhole", "xor"])
def test_all_hole_encodings_yield_same_mask(tmp_path, hole_encoding):
    outer, inner = (
        make_rectangle_contour(1.5, OUTER_BOX_MM),
        make_rectangle_contour(1.5, INNER_BOX_MM),
    )
    keyhole = [*outer, outer[0], inner[0], *inner[::-1]]
    kind = "CLOSEDPLANAR_XOR" if hole_encoding == "xor" else "CLOSED_PLANAR"
    CtSeriesFixture(tmp_path).write_structure_set(
        {"Box": [keyhole] if hole_encoding == "keyhole" else [outer, inner]}, kind=kind
    )
    grid = find_single_case(tmp_path).scan.grid
    inside, issues = inspect_mask(tmp_path)
    assert (
        inside
        == make_expected_box_mask(grid, (0, 3), OUTER_BOX_MM)
        & ~make_expected_box_mask(grid, (0, 3), INNER_BOX_MM)
    ).all()
    assert not issues


def test_duplicate_contour_does_not_cancel(tmp_path):
    CtSeriesFixture(tmp_path).write_structure_set(
        {"Box": make_box_contours() + make_box_contours()}
    )
    case = find_single_case(tmp_path)
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()


def test_intersecting_contours_are_reported(tmp_path):
    CtSeriesFixture(tmp_path).write_structure_set(
        {
            "Box": [
                make_rectangle_contour(1.5, OUTER_BOX_MM),
                make_rectangle_contour(1.5, (5, 15, -3, 3)),
            ]
        }
    )
    assert " 1 of " in inspect_mask(tmp_path)[1]["intersecting-contours"]


@pytest.mark.parametrize(
    ("planes_mm", "slab_mm"),
    [
        ((1.0, 2.0), (0, 3)),  # two in one slice
        (np.arange(-2.5, 6), (-3, 6)),  # finer than the slices
        ((-0.5, 2.5), (-3, 3)),  # shifted
        ((0, 3), (0, 6)),  # midway between slices
        ((-4, 1, 6), (-6, 9)),  # coarser
        ((2.5,), (0, 3)),
    ],
)
def test_contours_between_slices_preserve_extent(tmp_path, planes_mm, slab_mm):
    CtSeriesFixture(tmp_path).write_structure_set({"Box": make_box_contours(planes_mm)})
    inside, issues = inspect_mask(tmp_path)
    assert (inside == make_expected_box_mask(find_single_case(tmp_path).scan.grid, slab_mm)).all()
    assert "contours-between-slices" in issues


def test_alternate_slice_contours_require_interpolation(tmp_path):
    half_widths_mm = {-7.5: 4, -1.5: 8, 4.5: 12}
    CtSeriesFixture(tmp_path).write_structure_set(
        {
            "Box": [
                make_rectangle_contour(z, (-half_width_mm, half_width_mm, -14, 14))
                for z, half_width_mm in half_widths_mm.items()
            ]
        }
    )
    with raises_code("skipped-slices", match=r"Box .* 2 .*interpolate = true"):
        read_dense_mask(find_single_case(tmp_path))
    assert read_dense_mask(find_single_case(tmp_path, interpolate=True))[:, 16].sum(1).tolist() == [
        8,
        12,
        16,
        20,
        24,
        0,
    ]


def test_skipped_slice_is_reported_but_separate_components_are_not(tmp_path):
    component_contours = make_box_contours((-7.5, -4.5)) + make_box_contours(
        (1.5, 4.5), (-9, -3, 2, 8)
    )
    CtSeriesFixture(tmp_path).write_structure_set(
        {"Box": make_box_contours((-7.5, -4.5, 1.5, 4.5)), "Nodes": component_contours}
    )
    assert " 1 of " in inspect_mask(tmp_path)[1]["skipped-slices"]
    assert read_dense_mask(find_single_case(tmp_path)).any(axis=(1, 2)).tolist() == [
        1,
        1,
        0,
        1,
        1,
        0,
    ]
    assert not inspect_mask(tmp_path, "Nodes")[1]


def test_contours_outside_scan_are_cropped_and_reported(tmp_path):
    CtSeriesFixture(tmp_path).write_structure_set(
        {
            "Box": make_box_contours((4.5, 7.5, 10.5), (10, 90, -90, 0)),
            "Far": make_box_contours((60,)),
        }
    )
    inside, issues = inspect_mask(tmp_path)
    assert (
        inside
        == make_expected_box_mask(find_single_case(tmp_path).scan.grid, (3, 9), (10, 90, -90, 0))
    ).all()
    assert "1 of its 3" in issues["contours-outside-scan"]
    assert find_single_case(tmp_path).scan.read_masks(["Far"]) == {}


def test_non_parallel_contours_are_rejected(tmp_path):
    CtSeriesFixture(tmp_path).write_structure_set(
        {"Box": [[(0, -5, -6), (0, 5, -6), (0, 5, 6), (0, -5, 6)]]}
    )
    with raises_code("non-parallel-contours"):
        read_dense_mask(find_single_case(tmp_path))


def test_empty_structures_are_not_contoured(tmp_path):
    dataset = CtSeriesFixture(tmp_path).make_structure_set(
        {"NoContours": [], "Box": make_box_contours(), "NoItem": make_box_contours((-4.5,))}
    )
    del dataset.ROIContourSequence[0]
    del dataset.ROIContourSequence[1].ContourSequence
    write_dataset(dataset, tmp_path / "rs")
    case = find_single_case(tmp_path)
    assert case.scan.structures == ("NoContours", "Box", "NoItem")
    assert list(case.scan.read_masks(case.scan.structures)) == ["Box"]
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()


@pytest.mark.parametrize(
    ("kind", "point_count"),
    [("POINT", 1), ("OPEN_PLANAR", 4), ("OPEN_NONPLANAR", 4), ("CLOSED_PLANAR", 2)],
)
def test_points_and_lines_have_no_volume(tmp_path, kind, point_count):
    CtSeriesFixture(tmp_path).write_structure_set(
        {"Box": [make_rectangle_contour(1.5)[:point_count]]}, kind=kind
    )
    assert find_single_case(tmp_path).scan.read_masks(["Box"]) == {}
    assert "open-contours" in inspect_mask(tmp_path)[1]


def test_overlapping_structures_are_independent(tmp_path):
    CtSeriesFixture(tmp_path).write_structure_set(
        {"Body": make_box_contours(DEPTHS_MM, OUTER_BOX_MM), "Box": make_box_contours()}
    )
    case = find_single_case(tmp_path)
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()
    assert (
        read_dense_mask(case, "Body")
        == make_expected_box_mask(case.scan.grid, (-9, 9), OUTER_BOX_MM)
    ).all()


def test_duplicate_structure_name_is_rejected(tmp_path):
    CtSeriesFixture(tmp_path).write_structure_set(
        {"Box": make_box_contours(), "Box ": make_box_contours((-4.5,))}
    )
    with raises_code("duplicate-structure", match="^2 .*Box"):
        read_dense_mask(find_single_case(tmp_path))


@pytest.mark.filterwarnings("ignore:The value for the data element")
def test_contour_over_64_kib_in_explicit_vr_is_read(tmp_path):
    corners = np.array(make_rectangle_contour(1.5))
    sides = np.linspace(corners, np.roll(corners, -1, axis=0), 1201, endpoint=False, axis=1)
    path = CtSeriesFixture(tmp_path).write_structure_set({"Box": [sides.reshape(-1, 3)]})
    assert (
        pydicom.dcmread(path).ROIContourSequence[0].ContourSequence[0].get_item(0x30060050).VR
        == "UN"
    )
    case = find_single_case(tmp_path)
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid, (0, 3))).all()


def test_distant_isolated_slices_are_rejected(tmp_path):
    CtSeriesFixture(tmp_path, depths_mm=range(0, 75, 5)).write_structure_set(
        {"Box": make_box_contours((0, 30, 60))}
    )
    with raises_code("skipped-slices", match=" 10 "):
        read_dense_mask(find_single_case(tmp_path))
