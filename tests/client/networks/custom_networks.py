"""Valid and invalid custom networks. Sites list them as `NETWORKS_MODULE:factory_name`."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

NETWORKS_MODULE = __name__


def build_basic_network(spec, *hidden_layers, width=4, out_channels=None):
    return nn.Sequential(
        nn.Conv3d(spec.in_channels, width, 3, padding=1),
        *(hidden_layers or [nn.ReLU()]),
        nn.Conv3d(width, out_channels or spec.out_channels, 1),
    )


def build_leaky_relu_network(spec):
    return build_basic_network(spec, nn.LeakyReLU(0.01))


def build_wide_network(spec):
    return build_basic_network(spec, width=6)


def build_dropout_network(spec):
    return build_basic_network(spec, nn.ReLU(), nn.Dropout3d(0.1))


class EdgeCaseNetwork(nn.Module):
    """Has its head first, a fixed input size, and dropout from the global generator.

    Its weights include tied, strided, frozen and unused ones.
    """

    def __init__(self, spec):
        super().__init__()
        self.head = nn.Conv3d(8, spec.out_channels, 1)
        self.stem = nn.Conv3d(spec.in_channels, 8, 3, padding=1)
        self.position = nn.Parameter(torch.zeros(8, *spec.patch).flatten(1)[None])
        self.mix, self.tied, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.mix.weight = self.tied.weight = nn.Parameter(torch.randn(16, 8)[::2].T / 8)
        self.scale = nn.Parameter(torch.ones(16)[::2])
        self.norms = nn.Sequential(nn.InstanceNorm3d(8, affine=True), nn.GroupNorm(2, 8))
        self.stem.bias.requires_grad_(False)
        self.register_buffer("keep_mask", torch.ones(8, 1, 1, 1, dtype=torch.bool))

    def forward(self, images):
        features = self.norms(self.stem(images)).relu()
        tokens = (features.flatten(2) + self.position).mT
        tokens = tokens + self.tied(self.mix(tokens).relu()) * self.scale
        features = tokens.mT.reshape(features.shape) * self.keep_mask
        return self.head(functional.dropout3d(features, 0.1, self.training))


class OutputTransformNetwork(nn.Module):
    def __init__(self, body, output_transform):
        super().__init__()
        self.body, self.output_transform = body, output_transform

    def forward(self, images):
        return self.output_transform(self.body(images))


class CheckpointedSequential(nn.Sequential):
    def forward(self, images):
        return checkpoint(super().forward, images, use_reentrant=False)


def build_stride_8_network(spec):
    return build_basic_network(spec, nn.MaxPool3d(8), nn.Upsample(scale_factor=8))


def build_numpy_initialized_network(spec):
    network = build_basic_network(spec)
    network[0].bias.data = torch.tensor(np.random.default_rng().random(4), dtype=torch.float32)
    return network


SHARED_NETWORK = nn.Conv3d(2, 2, 1)
INVALID_FACTORIES_BY_MESSAGE = {
    "is a tuple": lambda spec: (build_basic_network(spec),),
    "fails on a patch of .*takes 0 positional": lambda: None,
    r"to \(1, 3, 12, 12, 12\), not \(1, 2,": lambda spec: build_basic_network(spec, out_channels=3),
    "returns a list": lambda spec: OutputTransformNetwork(build_basic_network(spec), lambda x: [x]),
    "ends in a sigmoid": lambda spec: OutputTransformNetwork(
        build_basic_network(spec), torch.sigmoid
    ),
    "random numbers": lambda spec: OutputTransformNetwork(
        build_basic_network(spec), functional.dropout
    ),
    "recomputes dropout": lambda spec: CheckpointedSequential(
        build_basic_network(spec, nn.Dropout(0.1))
    ),
    "no lazy layer": lambda spec: nn.LazyConv3d(spec.out_channels, 1),
    "float64": lambda spec: build_basic_network(spec).double(),
    "ignores the seed in body.0.bias": build_numpy_initialized_network,
    "shares weights": lambda spec: SHARED_NETWORK,
    r"works with patch = \[16, 16, 16\]": build_stride_8_network,
}
