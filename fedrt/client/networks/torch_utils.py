"""Seeding, memory layout and weight conversion for torch modules."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from fedrt.shared.model.weights import Weights

_GLOBAL_RNG_LOCK = threading.RLock()  # simulated sites share torch's global generators


class SeededModule(nn.Module):
    """A module whose random numbers come from the round's generator."""

    generator: torch.Generator | None = None


class SeededDropout(SeededModule):
    """Dropout with an explicit generator, which other sites' threads cannot advance."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p  # torch's attribute name, which a custom network may read

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.p):
            return features
        keep_mask = torch.empty_like(features).bernoulli_(1 - self.p, generator=self.generator)
        return features * keep_mask.div_(1 - self.p)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators, and restore their state on exit."""
    gpu_indices = [device.index or 0] if device.type == "cuda" else []
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(devices=gpu_indices):
        torch.default_generator.manual_seed(seed)
        for index in gpu_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def build_seeded_network(
    build_network: Callable[[], nn.Module], seed: int, device: torch.device
) -> nn.Module:
    with fork_seeded_rng(seed, torch.device("cpu")):
        network = build_network()
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Dropout):
            network.set_submodule(name, SeededDropout(module.p))
    enable_onednn_convolutions(network)
    is_3d = any(weight.ndim == 5 for weight in network.parameters())
    layout = torch.channels_last_3d if is_3d else torch.channels_last
    return network.to(device, memory_format=layout)  # type: ignore[call-overload]


def set_dropout_generator(network: nn.Module, generator: torch.Generator) -> None:
    for module in network.modules():
        if isinstance(module, SeededModule):
            module.generator = generator


def to_numpy_weights(tensors: dict[str, torch.Tensor]) -> Weights:
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()
        for name, tensor in tensors.items()
    }


def load_weights(network: nn.Module, weights: Weights) -> nn.Module:
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return network


class _OneDnnConv3d(nn.Conv3d):
    """Forces oneDNN for CPU inference.

    Torch's heuristic ignores the last axis of a single volume, and so selects its slow kernel.
    """

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        is_supported = features.is_cpu and features.ndim == 5 and features.dtype == torch.float32
        if self.training or not is_supported or torch.is_autocast_enabled("cpu"):
            return super().forward(features)
        assert not isinstance(self.padding, str)
        return torch.mkldnn_convolution(
            features, self.weight, self.bias, self.padding, self.stride, self.dilation, self.groups
        )


def enable_onednn_convolutions(network: nn.Module) -> None:
    """Switch the 3D convolutions to oneDNN. Results are equal up to rounding."""
    if not torch.backends.mkldnn.is_available():
        return
    for module in network.modules():
        is_builtin = type(module) is nn.Conv3d
        if is_builtin and module.padding_mode == "zeros" and isinstance(module.padding, tuple):
            module.__class__ = _OneDnnConv3d
