import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.losses import DiceCELoss, DiceLoss, TverskyLoss
from scipy import ndimage
from torch import nn

from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.resampling import Resampler
from fedrt.client.device import Device
from fedrt.client.tasks.segmentation.dataset import (
    PatchSampler,
    PreprocessedSegmentationCase,
    preprocess_segmentation_case,
)
from fedrt.client.tasks.segmentation.inference import predict_sliding_window, segment_image
from fedrt.client.tasks.segmentation.losses import compute_segmentation_loss
from fedrt.client.tasks.segmentation.networks import _PReLU, build_segmentation_network
from fedrt.shared.config.plan import Plan

CPU = Device(torch.device("cpu"), None, 1)
GRID = VoxelGrid.from_spacing((24, 32, 40), (3.0, 2.0, 2.0))
PLAN = Plan(
    spacing_mm=GRID.spacing_mm,
    patch=(12, 16, 16),
    windows_hu=((-1000, 1000),),
    network="bibnet",
    channels=(4, 8, 8),
    strides=((1, 2, 2), (2, 2, 2)),
    dropout=0.1,
)


def make_logits_and_labels():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 3, 16, 16, 16, generator=generator)
    return logits.requires_grad_(), (torch.rand(logits.shape, generator=generator) < 0.2).float()


@pytest.mark.parametrize(
    ("name", "monai_loss"),
    [
        ("dice-ce", DiceCELoss(sigmoid=True, batch=True, lambda_ce=0)),
        ("jaccard", DiceLoss(sigmoid=True, batch=True, jaccard=True)),
        ("tversky", TverskyLoss(sigmoid=True, batch=True, alpha=0.5, beta=2)),
    ],
)
def test_losses_match_monai(name, monai_loss):
    logits, labels = make_logits_and_labels()
    expected = monai_loss(logits, labels) + (name == "dice-ce") * nn.BCEWithLogitsLoss()(
        logits, labels
    )
    loss = compute_segmentation_loss(name, logits, labels, torch.ones(2, 3))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("logit_scale", [1, 10, 200])
def test_fused_loss_gradient_matches_autograd(logit_scale):
    logits, labels = make_logits_and_labels()
    labels = labels * torch.rand(labels.shape, generator=torch.Generator().manual_seed(1)).sqrt()
    scaled_logits, float64_logits = logits * logit_scale, logits.double() * logit_scale
    overlap = torch.minimum(float64_logits.sigmoid(), labels).sum((0, 2, 3, 4))
    size = (float64_logits.sigmoid() + labels).sum((0, 2, 3, 4)) / 2
    reference_loss = ((size - overlap) / (size + 1)).mean() + nn.BCEWithLogitsLoss()(
        float64_logits, labels.double()
    )
    loss = compute_segmentation_loss("dice-ce", scaled_logits, labels, torch.ones(2, 3))
    (actual,), (expected,) = (
        torch.autograd.grad(loss, logits),
        torch.autograd.grad(reference_loss, logits),
    )
    assert loss.isfinite()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5 * expected.abs().max())


@pytest.mark.parametrize("name", ["dice-ce", "jaccard", "tversky"])
def test_unannotated_structure_gets_no_gradient(name):
    logits, labels = make_logits_and_labels()
    is_annotated = torch.tensor([[1.0, 0, 0], [1, 1, 0]])
    compute_segmentation_loss(name, logits, labels, is_annotated).backward()
    assert torch.equal(logits.grad.abs().sum((2, 3, 4)) > 0, is_annotated > 0)


@pytest.mark.parametrize("network", ["bibnet", "unet"])
def test_every_parameter_gets_a_gradient(network):
    model = build_segmentation_network(PLAN.model_copy(update={"network": network}), 3)
    logits = model(torch.randn(2, 1, *PLAN.patch))
    assert logits.shape == (2, 3, *PLAN.patch)
    logits.square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_fast_prelu_matches_torch():
    values = torch.linspace(-2, 2, 10, requires_grad=True)
    results = [
        (
            output := activation(values),
            *torch.autograd.grad(output.square().sum(), (values, activation.weight)),
        )
        for activation in (_PReLU(), nn.PReLU())
    ]
    torch.testing.assert_close(*results)


@pytest.fixture
def case(tmp_path):
    """A bright left organ, a dark right one, and a third that was not contoured."""
    left, right = np.zeros((2, *GRID.shape), bool)
    left[8:16, 12:20, 21:26] = right[8:16, 12:20, 14:19] = True
    hu = (500 * left - 500 * right).astype(np.int16)
    preprocess_segmentation_case(
        hu, [Mask.from_dense(left), None, Mask.from_dense(right)], GRID, GRID.spacing_mm, tmp_path
    )
    return PreprocessedSegmentationCase(tmp_path)


def test_augmentation_preserves_label_alignment_and_laterality(case):
    batch = PatchSampler(PLAN, 3, CPU.torch_device).sample_batch(
        [[case]], 64, np.random.default_rng(0)
    )
    assert batch.is_annotated.tolist() == [[1, 0, 1]] * 64
    images, (left, _, right) = batch.images[:, 0], batch.labels.unbind(1)
    assert images[left > 0.99].min() > 0.4
    assert images[right > 0.99].max() < -0.4
    x = torch.arange(16.0)
    centroids = [(side * x).sum((1, 2, 3)) / side.sum((1, 2, 3)) for side in (left, right)]
    separations = (centroids[0] - centroids[1])[~(centroids[0] - centroids[1]).isnan()]
    assert len(separations) > 30
    assert separations.min() > 3


def test_affine_warp_matches_scipy(case):
    sampler, center = PatchSampler(PLAN, 3, CPU.torch_device), np.array([11.3, 15.6, 20.2])
    (warp,) = sampler._sample_affine_matrices(1, np.random.default_rng(1))
    hu = sampler._extract_warped_patches([case], center[None], warp[None])[:, 0]
    offset = center - warp @ (np.array(PLAN.patch) - 1) / 2
    expected = ndimage.affine_transform(
        np.float32(case.load_image()), warp, offset, PLAN.patch, order=1
    )
    np.testing.assert_allclose(hu[0], expected, atol=0.05)


def test_patient_sampling_is_independent_of_scan_count(case, tmp_path_factory):
    case_directory = tmp_path_factory.mktemp("other")
    small_mask = Mask.from_dense(np.ones((2, 2, 2), bool))
    preprocess_segmentation_case(
        np.zeros(GRID.shape, np.int16),
        [None, small_mask, None],
        GRID,
        GRID.spacing_mm,
        case_directory,
    )
    patients = [[case] * 9, [PreprocessedSegmentationCase(case_directory)]]
    batch = PatchSampler(PLAN, 3, CPU.torch_device).sample_batch(
        patients, 200, np.random.default_rng(0)
    )
    assert 0.4 < batch.is_annotated[:, 1].mean() < 0.6


@given(st.tuples(*[st.integers(4, 20)] * 3))
def test_sliding_window_matches_whole_volume_result(stride_counts):
    hu = 500 * torch.randn(*np.multiply(stride_counts, PLAN.total_stride))
    probability = predict_sliding_window([nn.Identity(), nn.Identity()], hu, PLAN, CPU)
    torch.testing.assert_close(probability[0], (hu / 1000).clamp(-1, 1).sigmoid())


def test_postprocessing_removes_small_components_and_keeps_paired_organs():
    organs = np.zeros(GRID.shape, bool)
    organs[4:10, 4:10, 4:10] = organs[14:19, 20:26, 30:36] = True
    image = np.where(organs, 900, -400).astype(np.int16)
    image[5, 28, 5] = image[6, 12, 6] = 900
    (mask,) = segment_image([nn.Identity()], image, Resampler(GRID, GRID.spacing_mm), PLAN, CPU)
    assert np.array_equal(mask.to_dense(GRID.shape), organs)


@given(st.tuples(*[st.integers(1, 50)] * 3))
def test_custom_network_gets_full_patches_that_cover_the_image(shape):
    def check_patch_shape(images):
        assert images.shape[2:] == PLAN.patch
        return images

    grid = VoxelGrid.from_spacing(shape, GRID.spacing_mm)
    image, plan = np.full(shape, 900, np.int16), PLAN.model_copy(update={"network": "custom"})
    (mask,) = segment_image([check_patch_shape], image, Resampler(grid, grid.spacing_mm), plan, CPU)
    assert mask.to_dense(shape).all()
