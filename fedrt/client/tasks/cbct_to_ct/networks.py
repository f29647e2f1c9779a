"""Generators and discriminators on batches of HU slices: residual, and Liang et al.'s."""

import math
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrt.client.data.case import AIR_HU, MIN_HU

if TYPE_CHECKING:
    from fedrt.shared.config.plan import HuWindow, Plan

LEAKY_RELU_SLOPE = 0.2
FLOOR_SLOPE = 0.01  # keeps a gradient below the floor, so that a collapsed generator can recover
WEIGHT_INIT_STD = 0.02
NORMALIZATION_SCALE_HU = 1000
OUTPUT_SCALE_HU = 100  # HU per unit of output, so that an optimizer step changes a few HU


class SliceGenerator(nn.Module, ABC):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._stride = 2 ** len(plan.channels)
        # Instance normalization needs more than one pixel at the coarsest level.
        self._patch_size = [max(side, 2 * self._stride) for side in plan.patch[1:]]

    def forward(self, hu: Tensor) -> Tensor:
        """Translate slices of any size, padded with air to at least the training patch size."""
        height, width = hu.shape[2:]
        pad_height, pad_width = (
            max(side - length, 0) + -max(side, length) % self._stride
            for length, side in zip((height, width), self._patch_size, strict=True)
        )
        top, left = pad_height // 2, pad_width // 2
        padded = functional.pad(hu, (left, pad_width - left, top, pad_height - top), value=AIR_HU)
        return self.translate_slices(padded)[..., top : top + height, left : left + width]

    @abstractmethod
    def translate_slices(self, hu: Tensor) -> Tensor: ...

    def normalize_hu(self, hu: Tensor) -> Tensor:
        """Map `hu` to the scale of the L1 losses."""
        return hu / NORMALIZATION_SCALE_HU


class HuWindowEncoder(nn.Module):
    """Encodes each HU window as a channel, then unshuffles 2 x 2 pixel blocks to channels."""

    def __init__(self, windows_hu: tuple[HuWindow, ...]) -> None:
        super().__init__()
        self.out_channels = 4 * len(windows_hu)
        low, high = torch.tensor(windows_hu).T[..., None, None]
        self.centers = nn.Buffer((low + high) / 2, persistent=False)
        self.radii = nn.Buffer((high - low) / 2, persistent=False)

    def forward(self, hu: Tensor) -> Tensor:
        folded = functional.pixel_unshuffle(torch.tanh((hu - self.centers) / self.radii), 2)
        return folded.contiguous(memory_format=torch.channels_last)


class ResidualGenerator(SliceGenerator):
    """A U-Net that predicts a gain and an offset per pixel, initialized as the identity.

    It has no normalization layers, which would discard a slice's absolute intensity.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        base_channels, channel_pairs = plan.channels[0], list(pairwise(plan.channels))
        self.windows = HuWindowEncoder(plan.windows_hu)
        self.stem = _build_conv_block(self.windows.out_channels, base_channels)
        self.downs = nn.ModuleList(
            _build_conv_block(fine, coarse, stride=2) for fine, coarse in channel_pairs
        )
        self.mixes = nn.ModuleList(_build_conv_block(width, width) for width in plan.channels)
        self.ups = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in channel_pairs)
        self.dropout = nn.Dropout(plan.dropout)
        self.head = nn.Conv2d(base_channels, 8, 3, padding=1)
        self.air = nn.Parameter(torch.zeros(()))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def translate_slices(self, hu: Tensor) -> Tensor:
        skips = [self.stem(self.windows(hu))]
        for down in self.downs:
            skips.append(down(skips[-1]))
        features = self.mixes[-1](self.dropout(skips.pop()))
        for level, skip in reversed(list(enumerate(skips))):
            coarse = functional.interpolate(self.ups[level](features), scale_factor=2)
            features = self.mixes[level](skip + coarse)
        gain, offset = functional.pixel_shuffle(self.head(features).float(), 2).split(1, dim=1)
        corrected = hu + OUTPUT_SCALE_HU * (offset + gain * (hu - AIR_HU) / NORMALIZATION_SCALE_HU)
        # A learned floor makes air uniform, which convolutions alone do not achieve.
        floor_hu = MIN_HU + OUTPUT_SCALE_HU * self.air
        return floor_hu + functional.leaky_relu(corrected - floor_hu, FLOOR_SLOPE)


class PatchDiscriminator(nn.Sequential):
    """A PatchGAN with a receptive field of 46 pixels and no normalization."""

    def __init__(self, plan: Plan) -> None:
        windows, base_channels, max_channels = (
            HuWindowEncoder(plan.windows_hu),
            plan.channels[0],
            plan.channels[-1],
        )
        super().__init__(
            windows,
            _build_conv_block(windows.out_channels, base_channels, stride=2),
            _build_conv_block(base_channels, max_channels, stride=2),
            _build_conv_block(max_channels, max_channels),
            nn.Conv2d(max_channels, 1, 3, padding=1),
        )


def _build_conv_block(in_channels: int, out_channels: int, *, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
    nn.init.kaiming_normal_(convolution.weight, LEAKY_RELU_SLOPE)
    return nn.Sequential(convolution, nn.LeakyReLU(LEAKY_RELU_SLOPE, inplace=True))


class LiangGenerator(SliceGenerator):
    """Liang et al.'s U-Net on tanh(HU / 1000). It has no skip connection at full resolution."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        base_channels, channel_pairs = plan.channels[0], list(pairwise(plan.channels))
        self.downs = nn.ModuleList(
            nn.Sequential(
                _build_conv_norm_block(in_channels, out_channels),
                _build_conv_norm_block(out_channels, out_channels, stride=2),
            )
            for in_channels, out_channels in pairwise((1, *plan.channels))
        )
        self.ups = nn.ModuleList(
            _build_conv_norm_block(coarse, fine) for fine, coarse in channel_pairs
        )
        self.joins = nn.ModuleList(
            _build_conv_norm_block(2 * fine, fine) for fine, _ in channel_pairs
        )
        self.dropout = nn.Dropout(plan.dropout)
        self.last = _build_conv_norm_block(base_channels, base_channels)
        self.head = _build_padded_conv(base_channels, 1, kernel_size=1)

    def translate_slices(self, hu: Tensor) -> Tensor:
        features, skips = self.normalize_hu(hu), []
        for down in self.downs:
            skips.append(features := down(features))
        features = self.dropout(skips.pop())
        for level, skip in reversed(list(enumerate(skips))):
            coarse = self.ups[level](functional.interpolate(features, scale_factor=2))
            features = self.joins[level](torch.cat([coarse, skip], dim=1))
        features = self.last(functional.interpolate(features, scale_factor=2))
        with torch.autocast(hu.device.type, enabled=False):  # 16 bits would give steps of 8 HU
            # The published last tanh, and the arctanh that returns to HU, cancel.
            return NORMALIZATION_SCALE_HU * self.head(features.float())

    def normalize_hu(self, hu: Tensor) -> Tensor:
        return torch.tanh(hu / NORMALIZATION_SCALE_HU)


class LiangDiscriminator(nn.Sequential):
    """Liang et al.'s PatchGAN. With five levels, its receptive field is 142 pixels."""

    def __init__(self, plan: Plan) -> None:
        widths = plan.channels[1:]
        super().__init__(
            _build_padded_conv(1, widths[0], stride=2),
            nn.LeakyReLU(LEAKY_RELU_SLOPE),
            *(
                _build_conv_norm_block(in_channels, out_channels, stride=2)
                for in_channels, out_channels in pairwise(widths)
            ),
            _build_conv_norm_block(widths[-1], widths[-1]),
            _build_padded_conv(widths[-1], 1),
        )

    def forward(self, hu: Tensor) -> Tensor:
        return super().forward(torch.tanh(hu / NORMALIZATION_SCALE_HU))


def _build_conv_norm_block(in_channels: int, out_channels: int, *, stride: int = 1) -> nn.Module:
    instance_norm = nn.GroupNorm(out_channels, out_channels)
    return nn.Sequential(
        _build_padded_conv(in_channels, out_channels, stride=stride),
        instance_norm,
        nn.LeakyReLU(LEAKY_RELU_SLOPE),
    )


def _build_padded_conv(
    in_channels: int, out_channels: int, *, kernel_size: int = 4, stride: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, bias=False)
    nn.init.normal_(convolution.weight, std=WEIGHT_INIT_STD)
    before, after = (kernel_size - stride) // 2, math.ceil((kernel_size - stride) / 2)
    return nn.Sequential(nn.ZeroPad2d((before, after, before, after)), convolution)
