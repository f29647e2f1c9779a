"""The built-in segmentation networks: BibNet and MONAI's U-Net."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fedrt.client.networks.spec import NetworkFactory, NetworkSpec

if TYPE_CHECKING:
    from fedrt.shared.config.plan import Plan


class _PReLU(nn.PReLU):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if features.is_cuda or not self.training:
            return super().forward(features)
        # Equivalent to PReLU, whose unvectorized backward pass adds a sixth to CPU time.
        slope = self.weight.to(features.dtype)
        return torch.addcmul(features, (-features).relu_(), 1 - slope)


def _build_conv_block(convolution: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels), _PReLU())


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.unit = _build_conv_block(nn.Conv3d(channels, channels, 3, padding=1, bias=False))
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + self.dropout(self.unit(features))


class BibNet(nn.Module):
    """An interpretation of the network of Schreier et al., who publish no layer table.

    Resolution levels run in parallel, and each coarser level starts later and ends sooner. Level l
    has a node in every second column from l to `last_column - l`. A node sums the latest features
    of its level and of both adjacent levels.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        channels: Sequence[int],
        strides: Sequence[tuple[int, int, int]],
        dropout: float,
    ) -> None:
        super().__init__()
        strides = [*strides, (1, 1, 1)]  # the bottom level is wider, not coarser
        last_column = 2 * (len(channels) - 1)
        self._nodes = sorted(
            (column, level)
            for level in range(len(channels))
            for column in range(level, last_column - level + 1, 2)
        )
        self.stem = _build_conv_block(
            nn.Conv3d(in_channels, channels[0], 3, strides[0], 1, bias=False)
        )
        self.blocks, self.down, self.up = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        for column, level in self._nodes:
            key, width = f"{column}-{level}", channels[level]
            self.blocks[key] = _ResidualBlock(width, dropout)
            if (column - 1, level - 1) in self._nodes:
                stride = strides[level]
                self.down[key] = _build_conv_block(
                    nn.Conv3d(channels[level - 1], width, stride, stride, bias=False)
                )
            if (column - 1, level + 1) in self._nodes:
                stride = strides[level + 1]
                self.up[key] = _build_conv_block(
                    nn.ConvTranspose3d(channels[level + 1], width, stride, stride, bias=False)
                )
        self.head = nn.ConvTranspose3d(channels[0], out_channels, strides[0], strides[0])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features_by_level = {0: self.stem(images)}
        for column, level in self._nodes:
            key = f"{column}-{level}"
            inputs = [features_by_level[level]] if level in features_by_level else []
            if key in self.down:
                inputs.append(self.down[key](features_by_level[level - 1]))
            if key in self.up:
                inputs.append(self.up[key](features_by_level[level + 1]))
            features_by_level[level] = self.blocks[key](sum(inputs[1:], inputs[0]))
        return self.head(features_by_level[0])


# Initialize the foreground probability near its prior: organs fill about 1% of a patch.
LOGIT_BIAS = -4.0
# Scale outputs by LOGIT_GAIN so that small weight updates can saturate the sigmoid.
LOGIT_GAIN = 5.0


class _LogitScaler(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return _to_logits(self.body(images))


def _to_logits(output: torch.Tensor) -> torch.Tensor:
    # Leave channels-last: spatial sums are slow with a short innermost structure axis.
    logits = output.to(torch.float32, memory_format=torch.contiguous_format)
    return logits.mul(LOGIT_GAIN).add_(LOGIT_BIAS)


def build_segmentation_network(
    plan: Plan, structure_count: int, factory: NetworkFactory | None = None
) -> nn.Module:
    """Build a network that maps the plan's HU windows to one logit per structure."""
    if factory:
        # Imported lazily: benchmarks/gpu.py runs this module with only torch and NumPy.
        from fedrt.client.networks.custom import CustomNetwork

        return CustomNetwork(factory, NetworkSpec.from_plan(plan, structure_count), _to_logits)
    in_channels = len(plan.windows_hu)
    network: nn.Module
    if plan.network == "bibnet":
        network = BibNet(in_channels, structure_count, plan.channels, plan.strides, plan.dropout)
    else:
        from monai.networks.nets import UNet  # imported lazily: it takes seconds

        network = UNet(
            spatial_dims=3,
            in_channels=in_channels,
            out_channels=structure_count,
            channels=plan.channels,
            strides=plan.strides,  # type: ignore[arg-type]
            num_res_units=2,
            norm="batch",
            dropout=plan.dropout,
        )
    return _LogitScaler(network)
