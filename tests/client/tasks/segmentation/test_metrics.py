from math import dist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.tasks.segmentation.metrics import (
    MISS_DISTANCE_MM,
    SEGMENTATION_METRICS,
    score_structure,
)
from fedrt.client.tasks.segmentation.surface import MaskBoundary, compute_cell_measures

SEEDS = st.integers(0, 2**32 - 1)
SPACINGS = st.tuples(*[st.sampled_from([0.7, 0.98, 1.3, 2.5, 3.0])] * 3)


def score_dense_masks(predicted, reference, grid, tolerance_mm=2.0):
    masks = Mask.from_dense(predicted), Mask.from_dense(reference)
    return score_structure(*masks, grid, tolerance_mm=tolerance_mm)


def make_random_masks(seed, shape=(12, 18, 15)):
    rng = np.random.default_rng(seed)
    fields = [ndimage.gaussian_filter(rng.normal(size=shape), rng.uniform(0, 2)) for _ in "ab"]
    return [field > np.quantile(field, rng.uniform(0.3, 0.995)) for field in fields]


def compute_points_mm(grid):
    return grid.origin_mm + np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.axis_vectors_mm


def make_sphere(grid, radius_mm, center_mm=(0, 0, 0)):
    return np.linalg.norm(compute_points_mm(grid) - center_mm, axis=-1) <= radius_mm


@pytest.mark.parametrize("spacing_mm", [(1, 1, 1), (3, 0.7, 1.3)])
def test_cell_areas_match_monai(spacing_mm):
    from monai.metrics.utils import get_code_to_measure_table

    areas, kernel = get_code_to_measure_table(spacing_mm)
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    expected = areas.numpy()[bits @ kernel.numpy().ravel()]
    np.testing.assert_allclose(compute_cell_measures(np.diag(spacing_mm)), expected, rtol=1e-6)


@given(SEEDS, SPACINGS, st.booleans())
def test_scores_match_monai(seed, spacing_mm, has_far_island):
    import torch
    from monai.metrics import compute_dice, compute_surface_dice
    from monai.metrics.utils import get_edge_surface_distance

    predicted, reference = make_random_masks(seed)
    if has_far_island:
        predicted, reference = (np.pad(mask, (0, 12)) for mask in (predicted, reference))
        predicted[-1, -1, -1] = True
    scores = score_dense_masks(
        predicted, reference, VoxelGrid.from_spacing(predicted.shape, spacing_mm), 2.05
    )

    pair = [torch.from_numpy(mask) for mask in (predicted, reference)]
    options = {"spacing": spacing_mm, "use_subvoxels": True}
    edges, distances, areas = get_edge_surface_distance(*pair, symmetric=True, **options)
    distances = [d.double().numpy() for d in distances]
    areas = [a[e].double().numpy() for a, e in zip(areas, edges, strict=True)]
    hd95 = max(
        np.sort(d)[np.argmax(np.cumsum(a[np.argsort(d)]) >= 0.95 * a.sum())]
        for d, a in zip(distances, areas, strict=True)
    )
    batch = [mask[None, None] for mask in pair]
    surface_dice = compute_surface_dice(*batch, [2.05], include_background=True, **options)
    assert scores["dice"] == pytest.approx(compute_dice(*batch).item(), abs=1e-6)
    assert scores["surface_dice"] == pytest.approx(surface_dice.item(), abs=1e-5)
    assert scores["hd95"] == pytest.approx(hd95, abs=1e-4)
    assert scores["msd"] == pytest.approx(
        np.average(np.concatenate(distances), weights=np.concatenate(areas)), abs=1e-4
    )


def test_concentric_spheres_have_analytic_scores():
    grid = VoxelGrid.from_spacing((52, 110, 90), (1.0, 0.5, 0.6))
    inner, outer = make_sphere(grid, 18), make_sphere(grid, 24)
    scores = score_dense_masks(inner, outer, grid)
    assert scores["dice"] == pytest.approx(2 * 18**3 / (18**3 + 24**3), abs=0.003)
    assert scores["hd95"] == pytest.approx(6, abs=0.5)
    assert scores["msd"] == pytest.approx(6, abs=0.6)
    assert scores["volume_difference"] == pytest.approx(4 / 3 * np.pi * (1.8**3 - 2.4**3), rel=0.01)
    assert scores["surface_dice"] == 0
    assert score_dense_masks(inner, outer, grid, tolerance_mm=7)["surface_dice"] == 1


def test_shifted_sphere_has_analytic_distances():
    """Distances to a sphere shifted by d are uniformly distributed on [0, d]."""
    grid = VoxelGrid.from_spacing((70, 110, 130), (0.8, 0.5, 0.5))
    scores = score_dense_masks(
        make_sphere(grid, 24, (4, 0, 0)), make_sphere(grid, 24, (-4, 0, 0)), grid, tolerance_mm=4
    )
    assert scores["hd95"] == pytest.approx(7.6, abs=0.5)
    assert scores["msd"] == pytest.approx(4, abs=0.5)
    assert scores["surface_dice"] == pytest.approx(0.5, abs=0.07)


def test_sheared_grid_is_measured_in_patient_coordinates():
    axis_vectors_mm = np.array([[0, 0.5, 1], [0, 0.6, 0], [0.6, 0, 0]])
    shape = (52, 130, 90)
    grid = VoxelGrid(shape, -(np.array(shape) - 1) / 2 @ axis_vectors_mm, axis_vectors_mm)
    assert score_dense_masks(make_sphere(grid, 18), make_sphere(grid, 24), grid)[
        "hd95"
    ] == pytest.approx(6, abs=0.5)
    block = Mask((0, 0, 0), np.ones(shape, bool))
    a, b, c = axis_vectors_mm * np.array(shape)[:, None]
    area = 2 * np.linalg.norm(np.cross([a, b, c], [b, c, a]), axis=1).sum()
    assert MaskBoundary.from_surface(block, grid).weights.sum() == pytest.approx(area, rel=0.02)


def make_box_and_perimeter():
    grid = VoxelGrid.from_spacing((12, 30, 30), (1.0, 0.5, 2.0))
    box = np.zeros(grid.shape, bool)
    box[2:8, 5:25, 5:15] = True
    corners_cut_mm = 4 * (0.25 + 1 - np.hypot(0.25, 1))
    return grid, box, 2 * (20 * 0.5 + 10 * 2.0) - corners_cut_mm


def test_missing_slice_adds_its_whole_contour_length():
    grid, box, perimeter_mm = make_box_and_perimeter()
    truncated_box = box.copy()
    truncated_box[6:] = False
    assert score_dense_masks(truncated_box, box, grid, tolerance_mm=5)["apl"] == pytest.approx(
        2 * perimeter_mm
    )
    assert score_dense_masks(box, truncated_box, grid)["apl"] == 0


def test_path_within_tolerance_is_not_added():
    grid, box, _ = make_box_and_perimeter()
    wider = box.copy()
    wider[2:8, 5:25, 15] = True  # one side moves by 2 mm
    assert score_dense_masks(wider, box, grid, tolerance_mm=2)["apl"] == 0
    assert score_dense_masks(wider, box, grid, tolerance_mm=0)["apl"] == pytest.approx(6 * 19 * 0.5)


@given(SEEDS, SPACINGS, st.booleans())
def test_added_path_length_matches_reference_loop(seed, spacing_mm, has_far_island):
    def compute_contour_lengths(plane):
        """Compute the contour length in each 2 x 2 cell that the contour crosses."""
        dy, dx = spacing_mm[1:]
        lengths, plane = {}, np.pad(plane, 1)
        for y, x in np.ndindex(plane.shape[0] - 1, plane.shape[1] - 1):
            a, b, c, d = map(int, plane[y : y + 2, x : x + 2].ravel())
            if (a + b + c + d) % 2:
                lengths[y * dy, x * dx] = np.hypot(dy, dx) / 2
            elif a + b + c + d == 2:
                lengths[y * dy, x * dx] = dx if a == b else dy if a == c else np.hypot(dy, dx)
        return lengths

    predicted, reference = (
        np.pad(mask, (0, 12 * has_far_island)) for mask in make_random_masks(seed, (3, 12, 10))
    )
    predicted[-1, -1, -1] = has_far_island
    expected = 0
    for predicted_lengths, reference_lengths in zip(
        map(compute_contour_lengths, predicted),
        map(compute_contour_lengths, reference),
        strict=True,
    ):
        expected += sum(
            mm
            for p, mm in reference_lengths.items()
            if all(dist(p, q) > 2.05 for q in predicted_lengths)
        )
    grid = VoxelGrid.from_spacing(predicted.shape, spacing_mm)
    assert score_dense_masks(predicted, reference, grid, 2.05)["apl"] == pytest.approx(expected)


def test_empty_prediction_scores_maximum_finite_distance():
    grid, box, perimeter_mm = make_box_and_perimeter()
    assert score_dense_masks(np.zeros_like(box), box, grid) == pytest.approx(
        {
            "dice": 0,
            "hd95": MISS_DISTANCE_MM,
            "msd": MISS_DISTANCE_MM,
            "surface_dice": 0,
            "apl": 6 * perimeter_mm,
            "volume_difference": -1.2,
        }
    )
    large_grid = VoxelGrid.from_spacing((300, 300, 300), (1, 1, 1))
    far, near = (Mask((i, i, i), np.ones((2, 2, 2), bool)) for i in (290, 0))
    scores = score_structure(far, near, large_grid, tolerance_mm=2)
    assert (scores["dice"], scores["hd95"], scores["msd"]) == (0, 100, 100)


def test_perfect_prediction_has_optimal_scores():
    grid, box, _ = make_box_and_perimeter()
    scores = score_dense_masks(box, box, grid, tolerance_mm=0)
    assert list(scores) == [metric.name for metric in SEGMENTATION_METRICS]
    assert list(scores.values()) == [1, 0, 0, 1, 0, 0]


def test_empty_reference_is_rejected():
    grid, box, _ = make_box_and_perimeter()
    with pytest.raises(ValueError, match="empty reference"):
        score_dense_masks(box, np.zeros_like(box), grid)


@given(SEEDS, SPACINGS, st.permutations(range(3)))
def test_scores_are_invariant_to_axis_order(seed, spacing_mm, order):
    predicted, reference = make_random_masks(seed)
    grid = VoxelGrid.from_spacing(predicted.shape, spacing_mm)
    permuted_masks = [mask.transpose(order)[::-1] for mask in (predicted, reference)]
    permuted_grid = VoxelGrid(
        permuted_masks[0].shape, grid.origin_mm, grid.axis_vectors_mm[order] * [[-1], [1], [1]]
    )
    assert score_dense_masks(*permuted_masks, permuted_grid) == pytest.approx(
        score_dense_masks(predicted, reference, grid), rel=0.01
    )
