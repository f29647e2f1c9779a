from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import l1_loss, mse_loss

from fedrt.client.tasks.cbct_to_ct.cyclegan import CYCLEGAN_OPTIMIZER_CONFIG, CycleGan, ImagePool
from fedrt.client.tasks.cbct_to_ct.networks import LiangDiscriminator
from fedrt.client.tasks.cbct_to_ct.sampling import SliceBatch
from fedrt.client.training.optimizer import Optimizer, select_last_kernel
from fedrt.shared.config.study import Study
from fedrt.shared.errors import FedrtError
from fedrt.strategies.core.arm import TrainingSchedule
from tests.client.tasks.cbct_to_ct.sites import CPU, make_cbct_plan, make_cbct_study, make_cbct_task

NETWORKS = ("residual-cyclegan", "cyclegan")
PAPER = Study(task="cbct-to-ct", recipe="paper")
SIDES = st.integers(1, 45)


def make_network(name, **synthesis):
    study = make_cbct_study(plan={"network": name, "channels": (4, 4)}, synthesis=synthesis)
    return make_cbct_task(study).create_network()


def make_slices(seed, shape=(2, 1, 28, 32)):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2000 - 1000


@given(height=SIDES, width=SIDES)
def test_generator_preserves_shape_and_residual_generator_starts_as_identity(height, width):
    hu = make_slices(0, (1, 1, height, width))
    residual, published = (make_network(name)(hu) for name in NETWORKS)
    torch.testing.assert_close(residual, hu, rtol=0, atol=1e-3)
    assert published.shape == hu.shape


@pytest.mark.parametrize("name", NETWORKS)
def test_joint_loss_matches_separate_generator_and_discriminator_gradients(name):
    gan = make_network(name, cycle_weight=10, identity_weight=5, paired_weight=7, pool_size=0)
    for seed, weight in enumerate(gan.parameters()):
        weight.data += make_slices(seed, weight.shape) / 20_000
    cbct, ct, reference = map(make_slices, range(3))
    batch = SliceBatch(
        cbct, ct, reference, torch.ones_like(ct, dtype=bool), torch.tensor([True, False])
    )
    gan.compute_loss(batch, np.random.default_rng(0)).sum().backward()

    def compute_l1_loss(a, b):
        normalize = torch.tanh if name == "cyclegan" else torch.clone
        return l1_loss(normalize(a / 1000), normalize(b / 1000))

    def compute_gan_loss(scores, label):
        return mse_loss(scores, torch.full_like(scores, label))

    to_ct, to_cbct = gan.to_ct, gan.to_cbct
    ct_critic, cbct_critic = gan.ct_adversary.discriminator, gan.cbct_adversary.discriminator
    generator_loss = compute_gan_loss(ct_critic(to_ct(cbct)), 1) + compute_gan_loss(
        cbct_critic(to_cbct(ct)), 1
    )
    generator_loss += 10 * (
        compute_l1_loss(to_cbct(to_ct(cbct)), cbct) + compute_l1_loss(to_ct(to_cbct(ct)), ct)
    )
    generator_loss += 5 * (compute_l1_loss(to_ct(ct), ct) + compute_l1_loss(to_cbct(cbct), cbct))
    generator_loss += 7 * compute_l1_loss(to_ct(cbct)[0], reference[0]) / 2
    discriminator_loss = (
        compute_gan_loss(ct_critic(ct), 1)
        + compute_gan_loss(ct_critic(to_ct(cbct)), 0)
        + compute_gan_loss(cbct_critic(cbct), 1)
        + compute_gan_loss(cbct_critic(to_cbct(ct)), 0)
    )
    for loss, modules in (
        (generator_loss, (to_ct, to_cbct)),
        (discriminator_loss / 2, (ct_critic, cbct_critic)),
    ):
        weights = [weight for module in modules for weight in module.parameters()]
        for weight, expected in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            torch.testing.assert_close(weight.grad, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_loss_term_depends_only_on_its_sample(name):
    gan, rng = make_network(name, pool_size=0), np.random.default_rng(0)
    cbct, ct, reference = (make_slices(seed, (3, 1, 28, 32)) for seed in range(3))
    is_paired = torch.tensor([True, False, True])
    batch = SliceBatch(cbct, ct, reference, ct > -900, is_paired)
    samples = [SliceBatch(*(tensor[[index]] for tensor in batch)) for index in range(3)]
    expected = torch.cat([gan.compute_loss(sample, rng) for sample in samples]) / 3
    torch.testing.assert_close(gan.compute_loss(batch, rng), expected)


def run_optimizer_step(gan, state, config=CYCLEGAN_OPTIMIZER_CONFIG):
    schedule = TrainingSchedule(steps=10, local_steps=5, batch_size=1, learning_rate=0.02)
    optimizer = Optimizer("muon", gan, config=config, schedule=schedule, device=CPU, state=state)
    optimizer.accumulate_gradients(sum(weight.sum() for weight in gan.parameters()))
    optimizer.step(0)
    return optimizer.state_dict()


@pytest.mark.parametrize("name", NETWORKS)
def test_muon_updates_every_kernel_except_the_four_output_layers(name):
    gan = make_network(name)
    state = run_optimizer_step(gan, {})
    kernels = {name: weight for name, weight in gan.named_parameters() if weight.ndim > 1}
    # Hidden layers have 4 channels. Outputs have 1, or a gain and an offset for 2 x 2 pixels.
    output_names = {name for name, kernel in kernels.items() if len(kernel) != 4}
    assert len(output_names) == 4
    assert {name for name in kernels if f"{name}:exp_avg" in state} == output_names
    assert {name for name in kernels if f"{name}:velocity" not in state} == output_names


def test_checkpoint_with_muon_output_layers_resumes_with_its_state():
    gan = make_network("residual-cyclegan")
    config = replace(CYCLEGAN_OPTIMIZER_CONFIG, select_output_kernels=select_last_kernel)
    state = run_optimizer_step(gan, {}, config)
    resumed_state = run_optimizer_step(gan, state)
    assert resumed_state.keys() == state.keys()
    assert (resumed_state["to_ct.head.weight:velocity"] == 0.75).all()  # two steps at momentum 0.5


def test_image_pool_loses_no_image_and_swaps_half():
    pool, rng = ImagePool(5, (1, 1)), np.random.default_rng(0)
    fakes = torch.arange(1.0, 401).reshape(-1, 1, 1, 1)
    returned_images = torch.cat([pool.swap_images(batch, rng) for batch in fakes.split(4)])
    assert torch.equal(returned_images[:5], fakes[:5])
    assert (returned_images <= fakes).all()
    assert 0.4 < (returned_images < fakes).float().mean() < 0.6
    assert sorted(returned_images[5:].flatten().tolist() + pool.slices.flatten().tolist()) == [
        *range(1, 401)
    ]


def test_image_pool_resumes_from_state_dict():
    pool, restored_pool, rng = ImagePool(3, (1, 1)), ImagePool(3, (1, 1)), np.random.default_rng(0)
    pool.swap_images(torch.ones(2, 1, 1, 1), rng)
    restored_pool.load_state_dict(pool.state_dict())
    restored_pool.swap_images(torch.full((1, 1, 1, 1), 2.0), rng)
    assert restored_pool.slices.flatten().tolist() == [1, 1, 2]


def test_paper_recipe_has_published_sizes():
    plan = make_cbct_plan(PAPER, (2, 0.5, 0.5), (140, 260, 260))
    assert (plan.patch, plan.spacing_mm) == ((1, 512, 512), (2, 0.51, 0.51))
    with torch.device("meta"):
        gan = CycleGan(plan, PAPER.synthesis)
    modules = gan.to_ct, gan.ct_adversary
    assert [
        round(sum(weight.numel() for weight in module.parameters()) / 1e6, 1) for module in modules
    ] == [14, 7]

    discriminator = LiangDiscriminator(plan.model_copy(update={"channels": (2,) * 5}))
    for layer in list(discriminator)[2:-1]:
        layer[1] = torch.nn.Identity()  # normalization would extend the receptive field
    hu = make_slices(0, (1, 1, 256, 256)).requires_grad_()
    discriminator(hu)[0, 0, 7, 7].backward()
    assert hu.grad.any(dim=3).sum() == 142


@given(
    pixel_mm=st.floats(0.2, 8), width_mm=st.floats(20, 800), kind=st.sampled_from(["cpu", "cuda"])
)
def test_planned_patch_covers_slice_without_upsampling(pixel_mm, width_mm, kind):
    study = Study(task="cbct-to-ct")
    plan = make_cbct_plan(study, (3, pixel_mm, pixel_mm), (200, width_mm, width_mm), kind)
    assert plan.patch[0] == 1
    assert plan.patch[1] <= {"cpu": 128, "cuda": 512}[kind]
    assert plan.patch[1] * plan.spacing_mm[1] > 0.97 * width_mm
    assert plan.spacing_mm[1] > pixel_mm - 0.01


@pytest.mark.parametrize("patch", [(30, 32, 1), (32, 32, 8)])
def test_invalid_patch_is_rejected_with_valid_suggestion(patch):
    with pytest.raises(FedrtError, match=r"\[32, 32, 1\]"):
        make_cbct_plan(make_cbct_study(plan={"patch": patch}))
