"""The CycleGAN's two generators and two discriminators, and their joint loss."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedrt.client.data.case import AIR_HU
from fedrt.client.tasks.cbct_to_ct.networks import (
    LiangDiscriminator,
    LiangGenerator,
    PatchDiscriminator,
    ResidualGenerator,
    SliceGenerator,
)
from fedrt.client.tasks.cbct_to_ct.sampling import SliceBatch
from fedrt.client.training.optimizer import OptimizerConfig, select_last_kernel

if TYPE_CHECKING:
    from fedrt.shared.config.plan import Plan
    from fedrt.shared.config.study import SynthesisSettings

CYCLEGAN_ARCHITECTURES: dict[
    str, tuple[Callable[[Plan], SliceGenerator], Callable[[Plan], nn.Module]]
] = {
    "residual-cyclegan": (ResidualGenerator, PatchDiscriminator),
    "cyclegan": (LiangGenerator, LiangDiscriminator),
}


class ImagePool(nn.Module):
    """A history of generated slices for a discriminator. It contains patient data."""

    def __init__(self, size: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.slices = nn.Buffer(torch.zeros(size, *shape))
        self.n_filled = nn.Buffer(torch.zeros((), dtype=torch.int64))  # a checkpoint key
        self._filled_count = 0  # a host copy of `n_filled`, to avoid GPU synchronization
        self.register_load_state_dict_post_hook(ImagePool._sync_filled_count)

    def _sync_filled_count(self, _: object) -> None:
        self._filled_count = int(self.n_filled)

    def swap_images(self, fakes: Tensor, rng: np.random.Generator) -> Tensor:
        """Store `fakes` until the pool is full, then swap each with probability 0.5."""
        fakes, size = fakes.detach().clone(), len(self.slices)
        for (fake,) in fakes:
            if self._filled_count < size:
                self.slices[self._filled_count] = fake
                self._filled_count += 1
            elif size and rng.random() < 0.5:
                slot = self.slices[int(rng.integers(size))]
                stored_fake = slot.clone()
                slot.copy_(fake)
                fake.copy_(stored_fake)
        self.n_filled.fill_(self._filled_count)
        return fakes


class DiscriminatorLoss(nn.Module):
    """The adversarial loss of one image domain."""

    def __init__(self, discriminator: nn.Module, pool: ImagePool) -> None:
        super().__init__()
        self.discriminator = discriminator
        self.pool = pool

    def compute_loss(self, real: Tensor, fake: Tensor, rng: np.random.Generator) -> Tensor:
        """Compute each sample's least-squares GAN loss, divided by the batch size.

        It is the generator's term plus the discriminator's.
        """
        frozen_weights = {
            name: weight.detach() for name, weight in self.discriminator.named_parameters()
        }
        generator_scores = functional_call(self.discriminator, frozen_weights, fake).float()
        images = torch.cat([real, self.pool.swap_images(fake, rng)])
        real_scores, fake_scores = self.discriminator(images).float().chunk(2)
        generator_errors = (generator_scores - 1).square()
        discriminator_errors = (real_scores - 1).square() + fake_scores.square()
        errors = generator_errors + discriminator_errors / 2
        return errors.sum(dim=(1, 2, 3)) / errors.numel()


class CycleGan(nn.Module):
    def __init__(self, plan: Plan, settings: SynthesisSettings) -> None:
        super().__init__()
        generator, discriminator = CYCLEGAN_ARCHITECTURES[plan.network]
        self._settings = settings
        self.to_ct, self.to_cbct = generator(plan), generator(plan)
        self.ct_adversary, self.cbct_adversary = (
            DiscriminatorLoss(discriminator(plan), ImagePool(settings.pool_size, plan.patch[1:]))
            for _ in range(2)
        )

    def forward(self, hu: Tensor) -> Tensor:
        return self.to_ct(hu)

    def compute_loss(self, batch: SliceBatch, rng: np.random.Generator) -> Tensor:
        """Compute each sample's generator plus discriminator loss, divided by the batch size.

        Each of the two losses has a gradient only for its own networks.
        """
        settings, normalize_hu = self._settings, self.to_ct.normalize_hu

        def translate_in_fov(generator: SliceGenerator, hu: Tensor) -> Tensor:
            return torch.where(batch.fov_mask, generator(hu), AIR_HU)

        def compute_l1_loss(hu: Tensor, target_hu: Tensor) -> Tensor:
            return (normalize_hu(hu) - normalize_hu(target_hu)).abs().mean(dim=(1, 2, 3))

        fake_ct, fake_cbct = (
            translate_in_fov(self.to_ct, batch.cbct),
            translate_in_fov(self.to_cbct, batch.ct),
        )
        loss = self.ct_adversary.compute_loss(batch.ct, fake_ct, rng)
        loss += self.cbct_adversary.compute_loss(batch.cbct, fake_cbct, rng)
        l1_losses = (
            settings.paired_weight * batch.is_paired * compute_l1_loss(fake_ct, batch.reference)
        )
        for generator, real, fake in (
            (self.to_ct, batch.ct, fake_cbct),
            (self.to_cbct, batch.cbct, fake_ct),
        ):
            for weight, source in ((settings.cycle_weight, fake), (settings.identity_weight, real)):
                if weight:
                    l1_losses = l1_losses + weight * compute_l1_loss(
                        translate_in_fov(generator, source), real
                    )
        return loss + l1_losses / len(l1_losses)


def select_output_kernels(cyclegan: nn.Module) -> list[nn.Parameter]:
    """Select the output kernel of each generator and each discriminator."""
    return [kernel for network in cyclegan.children() for kernel in select_last_kernel(network)]


CYCLEGAN_OPTIMIZER_CONFIG = OptimizerConfig(
    betas=(0.5, 0.999),
    weight_decay=0,
    warmup_fraction=0,
    decay_fraction=0.5,
    select_output_kernels=select_output_kernels,
)
