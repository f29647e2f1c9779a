"""Structures that are contoured over part of their length, in the loss and in the scores."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.device import Device
from fedrt.client.tasks.segmentation import partial_length
from fedrt.client.tasks.segmentation.dataset import (
    PatchSampler,
    PreprocessedSegmentationCase,
    preprocess_segmentation_case,
)
from fedrt.client.tasks.segmentation.losses import TVERSKY_WEIGHTS, compute_segmentation_loss
from fedrt.client.tasks.segmentation.metrics import MISS_DISTANCE_MM, score_structure
from fedrt.client.tasks.segmentation.surface import MaskBoundary
from fedrt.client.tasks.segmentation.task import SegmentationTask
from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import Study

CPU = Device(torch.device("cpu"), None, 1)
GRID = VoxelGrid.from_spacing((30, 20, 24), (4.0, 5.0, 5.0))
PLAN = Plan(
    spacing_mm=GRID.spacing_mm,
    patch=(16, 12, 16),
    windows_hu=((-1000, 1000),),
    network="bibnet",
    channels=(4, 8),
    strides=((2, 2, 2),),
    dropout=0,
)
CONTOURED_SLICES = slice(9, 17)  # off center, so that a reversed axis changes the range
# The array axis order, and the sign of each array axis.
ORIENTATIONS = [
    ((0, 1, 2), (1, 1, 1)),
    ((0, 1, 2), (-1, -1, 1)),
    ((1, 0, 2), (1, -1, 1)),
    ((1, 2, 0), (-1, 1, -1)),
]


def make_tube(slices=slice(None), y=slice(8, 12), x=slice(6, 10)):
    voxels = np.zeros(GRID.shape, bool)
    voxels[slices, y, x] = True
    return voxels


def reorient_arrays(arrays, axis_order, signs):
    """Return the grid and the arrays of the same anatomy in another array layout."""
    shape = tuple(GRID.shape[axis] for axis in axis_order)
    vectors_mm = GRID.axis_vectors_mm[list(axis_order)] * np.array(signs)[:, None]
    grid = VoxelGrid(shape, -(np.array(shape) - 1) / 2 @ vectors_mm, vectors_mm)
    flips = tuple(slice(None, None, sign) for sign in signs)
    return grid, [array.transpose(axis_order)[flips].copy() for array in arrays]


def make_case(case_directory, hu, masks, orientation=ORIENTATIONS[0], plan=PLAN):
    grid, (hu, *masks) = reorient_arrays([hu.astype(np.int16), *masks], *orientation)
    masks = [Mask.from_dense(mask) if mask.any() else None for mask in masks]
    case_directory.mkdir(exist_ok=True)
    preprocess_segmentation_case(hu, masks, grid, plan.spacing_mm, case_directory)
    return PreprocessedSegmentationCase(case_directory)


def make_tube_case(case_directory, orientation=ORIENTATIONS[0], plan=PLAN):
    """Make a bright tube through the whole scan, with a contour on `CONTOURED_SLICES`."""
    hu = np.where(make_tube(), 400, -400)
    return make_case(case_directory, hu, [make_tube(CONTOURED_SLICES)], orientation, plan)


def make_task(partial_length_structures=("Tube",), plan=PLAN):
    study = Study(structures=["Tube"], partial_length_structures=partial_length_structures)
    return SegmentationTask(study, plan, CPU)


def score_dense_masks(predicted, reference, grid=GRID, cut_axis=0):
    masks = Mask.from_dense(predicted), Mask.from_dense(reference)
    return score_structure(*masks, grid, tolerance_mm=2, cut_axis=cut_axis)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize("slice_spacing_mm", [2.5, 4.0, 7.0])
def test_known_labels_match_the_augmented_tube(tmp_path, orientation, slice_spacing_mm):
    plan = PLAN.model_copy(update={"spacing_mm": (slice_spacing_mm, 5.0, 5.0)})
    case = make_tube_case(tmp_path, orientation, plan)
    batch = make_task(plan=plan).sample_batch([[case]], 32, np.random.default_rng(0))
    is_tube, is_unknown = batch.images > 0.35, batch.unknown_region.is_unknown
    assert (is_tube & is_unknown).sum() > 300
    assert (is_tube & ~is_unknown).sum() > 300
    assert batch.labels[is_tube & ~is_unknown].min() > 0.85  # also on the cut slices
    assert not batch.labels[is_unknown].any()


@pytest.mark.parametrize("loss_name", TVERSKY_WEIGHTS)
@pytest.mark.parametrize("partial_length_structures", [("Tube",), ()])
def test_only_unknown_voxels_get_no_gradient(tmp_path, loss_name, partial_length_structures):
    task, rng = make_task(partial_length_structures), np.random.default_rng(0)
    batch = task.sample_batch([[make_tube_case(tmp_path)]], 8, rng)
    logits = batch.images.clone().requires_grad_()
    task.compute_loss(lambda images: logits, batch, SimpleNamespace(loss=loss_name), rng).backward()
    is_uncontoured_tube = (batch.images > 0.35) & (batch.labels == 0)
    assert is_uncontoured_tube.sum() > 100
    if partial_length_structures:
        assert not logits.grad[is_uncontoured_tube].any()
        assert torch.equal(logits.grad == 0, batch.unknown_region.is_unknown)
    else:
        assert (logits.grad[is_uncontoured_tube] > 0).all()


@pytest.mark.parametrize("loss_name", TVERSKY_WEIGHTS)
def test_loss_equals_the_loss_of_the_known_voxels(loss_name):
    logits, labels = torch.randn(2, 2, 2, 6, 4, 4, generator=torch.Generator().manual_seed(0))
    labels, is_unknown = (labels > 0).float(), torch.zeros(logits.shape, dtype=torch.bool)
    is_unknown[:, :, 4:], labels[:, :, 4:] = True, 0
    is_annotated = torch.ones(2, 2)
    torch.testing.assert_close(
        compute_segmentation_loss(loss_name, logits, labels, is_annotated, is_unknown),
        compute_segmentation_loss(loss_name, logits[:, :, :4], labels[:, :, :4], is_annotated),
        rtol=1e-4,
        atol=0,
    )


def test_a_batch_without_known_voxels_has_zero_loss():
    logits = torch.ones(1, 1, 4, 4, 4, requires_grad=True)
    loss = compute_segmentation_loss(
        "dice-ce", logits, torch.zeros_like(logits), torch.ones(1, 1), logits > 0
    )
    loss.backward()
    assert loss.item() == pytest.approx(0, abs=1e-9)
    assert not logits.grad.any()


@pytest.mark.parametrize(("center_z", "box_side"), [(11.3, 3), (50.6, 3), (-45.2, 25)])
def test_unknown_voxels_match_a_reference_loop(center_z, box_side):
    spacing_mm, shape = np.array([3.0, 4.0, 5.0]), np.array([8, 9, 10])
    box = (slice(5, 12), slice(2, 2 + box_side), slice(7, 7 + box_side))
    center = np.array([center_z, -8.2, 1.3])
    matrix = np.array([[1.1, 0, 0], [0, 2.9, -0.5], [0, 0.4, 3.1]])
    region = partial_length.mask_unknown_labels(
        torch.zeros(1, 1, *shape),
        [{0: partial_length.ContouredRange(box, np.ones(7, np.float32), [])}],
        [partial_length.PatchPosition(center, matrix)],
        spacing_mm,
    )
    expected = np.zeros(shape, bool)
    for index in np.ndindex(*shape):
        point = center + matrix @ (index - (shape - 1) / 2)
        nearest_point = np.clip(point[1:], (1.5, 6.5), (1.5 + box_side, 6.5 + box_side))
        distance_mm = np.linalg.norm((point[1:] - nearest_point) * spacing_mm[1:])
        margin_mm = min(15 + 0.75 * 3 * max(5 - point[0], point[0] - 11), max(80, 4 * box_side))
        expected[index] = not 4.5 <= point[0] <= 11.5 and distance_mm < margin_mm
    assert 0 < expected.mean() < 1
    assert np.array_equal(region.is_unknown[0, 0], expected)


def test_a_disjoint_structure_is_background_but_an_enclosing_one_is_not(tmp_path):
    cord, brainstem = make_tube(CONTOURED_SLICES), make_tube(slice(17, 20))
    body, uncontoured = np.ones(GRID.shape, bool), np.zeros(GRID.shape, bool)
    case = make_case(tmp_path, 400 * make_tube(), [cord, brainstem, body, uncontoured])
    batch = PatchSampler(PLAN, 4, CPU.torch_device, [0, 3]).extract_centered_patch(case, 0)
    is_unknown, labels = batch.unknown_region.is_unknown[0], batch.labels[0] > 0
    is_uncontoured_tube = (batch.images[0, 0] > 0.3) & ~labels[0]
    assert labels[1].any()
    assert not is_unknown[0][labels[1]].any()
    assert is_unknown[0][is_uncontoured_tube & ~labels[1]].tolist() == [True] * 5 * 16
    assert not is_unknown[1:].any()


def test_masking_and_loss_read_nothing_back_from_the_device(monkeypatch):
    """A meta tensor has no values, so a synchronization or a value-dependent shape raises."""
    monkeypatch.setattr(
        partial_length, "upload_array", lambda array, device: torch.from_numpy(array).to(device)
    )
    labels = torch.zeros(1, 2, 4, 4, 4, device="meta")
    contoured_range = partial_length.ContouredRange((slice(0, 2),) * 3, np.ones(2), [1])
    position = partial_length.PatchPosition(np.zeros(3), np.eye(3))
    region = partial_length.mask_unknown_labels(labels, [{0: contoured_range}], [position], [1] * 3)
    loss = compute_segmentation_loss(
        "dice-ce", labels, labels, labels.new_ones(1, 2), region.is_unknown
    )
    assert loss.is_meta


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_whole_tube_prediction_scores_perfectly_on_a_partial_contour(tmp_path, orientation):
    case, network = make_tube_case(tmp_path, orientation), nn.Identity()
    task, whole_length_task = make_task(), make_task(())
    assert task.compute_validation_scores(network, case) == {"Tube": 1}
    assert whole_length_task.compute_validation_scores(network, case) == {
        "Tube": pytest.approx(2 * 8 / (8 + 16))
    }
    whole_length_dice = 2 * 8 / (8 + 30)
    scores = task.score_case([network], case)["Tube"]
    assert list(scores) == [metric.name for metric in task.metrics]
    assert list(scores.values()) == [1, 0, 0, 1, 0, 0, pytest.approx(1 - whole_length_dice)]
    scores = whole_length_task.score_case([network], case)["Tube"]
    assert list(scores) == [metric.name for metric in SegmentationTask.metrics]
    assert scores["dice"] == pytest.approx(whole_length_dice)


@pytest.mark.parametrize("slice_count", [1, 2, 8])
def test_open_surface_area_is_perimeter_times_length(slice_count):
    slices = slice(0, slice_count)
    surface = MaskBoundary.from_open_surface(Mask.from_dense(make_tube(slices)), GRID, 0, slices)
    perimeter_mm = 4 * (3 * 5 + 5 / np.sqrt(2))  # a square with chamfered corners
    assert surface.weights.sum() == pytest.approx(perimeter_mm * slice_count * 4)


def test_cut_ends_do_not_count_as_matching_surface():
    reference = make_tube(slice(9, 11), slice(4, 16), slice(4, 16))
    predicted = make_tube(slice(None), slice(6, 14), slice(6, 14))
    scores = score_dense_masks(predicted, reference)
    assert scores["surface_dice"] == 0
    assert 10 <= scores["msd"] < 11
    assert scores["dice"] == pytest.approx(2 * 8**2 / (8**2 + 12**2))
    assert scores["volume_difference"] == pytest.approx(2 * (8**2 - 12**2) * 0.1)


def test_a_prediction_that_ends_within_the_range_keeps_its_cap():
    slices = slice(0, 12)
    predicted = Mask.from_dense(make_tube(slice(0, 6)))
    closed_area = MaskBoundary.from_surface(predicted, GRID).weights.sum()
    open_area = MaskBoundary.from_open_surface(predicted, GRID, 0, slice(0, 6)).weights.sum()
    area = MaskBoundary.from_open_surface(predicted, GRID, 0, slices).weights.sum()
    assert area == pytest.approx((closed_area + open_area) / 2)
    assert score_dense_masks(make_tube(slice(0, 6)), make_tube(slices))["hd95"] >= 5 * 4


@pytest.mark.parametrize("slices", [slice(0, 9), slice(17, 30), slice(25, 30), slice(0, 0)])
def test_a_prediction_without_voxels_in_the_range_is_a_miss(slices):
    scores = score_dense_masks(make_tube(slices), make_tube(CONTOURED_SLICES))
    assert (scores["dice"], scores["surface_dice"]) == (0, 0)
    assert scores["hd95"] == scores["msd"] == MISS_DISTANCE_MM
    assert scores["volume_difference"] == pytest.approx(-8 * 16 * 0.1)


def test_a_gap_within_the_range_is_scored():
    reference = make_tube(slice(9, 11)) | make_tube(slice(15, 17))
    assert score_dense_masks(make_tube(), reference)["dice"] == pytest.approx(2 * 4 / (4 + 8))


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from(list(permutations(range(3)))),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
)
def test_scores_ignore_the_array_layout_and_voxels_beyond_the_range(seed, axis_order, signs):
    rng = np.random.default_rng(seed)
    predicted, reference, noise = rng.random((3, *GRID.shape)) < 0.7
    predicted, reference = predicted & make_tube(), reference & make_tube(CONTOURED_SLICES)
    noise[CONTOURED_SLICES] = False
    grid, masks = reorient_arrays([predicted ^ noise, reference], axis_order, signs)
    scores = score_dense_masks(*masks, grid, axis_order.index(0))
    assert scores == pytest.approx(score_dense_masks(predicted, reference), rel=0.02)
    overlap_count = (predicted & reference).sum()
    voxel_count = predicted[CONTOURED_SLICES].sum() + reference.sum()
    assert scores["dice"] == pytest.approx(2 * overlap_count / voxel_count)
