"""The adapter, contract checks and signature of a custom network."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from fedrt.client.networks.spec import NetworkFactory, NetworkSpec
from fedrt.client.networks.torch_utils import SeededModule, fork_seeded_rng
from fedrt.shared.config.plan import SIGNATURE_RESPONSE_LENGTH, NetworkSignature
from fedrt.shared.errors import FedrtError
from fedrt.shared.records import compute_digest


class NetworkContractError(FedrtError):
    """A violation of the contract in docs/python.md. `message` follows the network's name."""

    def __init__(self, message: str, *, hint: str = "") -> None:
        super().__init__(message, code="network-contract-violated", hint=hint)


def build_custom_network(factory: NetworkFactory, spec: NetworkSpec) -> nn.Module:
    network = factory(spec)
    if not isinstance(network, nn.Module):
        raise NetworkContractError(
            f"is a {type(network).__name__}.", hint="Return a torch.nn.Module."
        )
    for name, tensor in network.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            raise NetworkContractError(
                f"has no initialized tensor in {name}.",
                hint="Use no lazy layer and no extra state.",
            )
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise NetworkContractError(
                f"has {tensor.dtype} in {name}.",
                hint="Use float32: fedrt applies mixed precision itself.",
            )
    return network


def validate_network_output(
    output: object, images: torch.Tensor, spec: NetworkSpec
) -> torch.Tensor:
    expected_shape = (len(images), spec.out_channels, *images.shape[2:])
    if not isinstance(output, torch.Tensor):
        raise NetworkContractError(
            f"returns a {type(output).__name__}.",
            hint=f"Return one tensor of shape {expected_shape}.",
        )
    if output.shape != expected_shape:
        raise NetworkContractError(
            f"maps {tuple(images.shape)} to {tuple(output.shape)}, not {expected_shape}.",
            hint="Return one logit for each structure and voxel, with no background "
            "channel and no deep supervision.",
        )
    if type(output.grad_fn).__name__.startswith(("Sigmoid", "Softmax")):
        raise NetworkContractError(
            "ends in a sigmoid or softmax.", hint="Return logits: the loss applies the sigmoid."
        )
    return output


class CustomNetwork(SeededModule):
    """Adapts a factory's network to the behavior of the built-in networks."""

    def __init__(
        self,
        factory: NetworkFactory,
        spec: NetworkSpec,
        output_transform: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        """Build the network. `output_transform` is the task's last step, and has no weights."""
        super().__init__()
        self.body = build_custom_network(factory, spec)
        self._spec, self._output_transform = spec, output_transform
        self._uses_rng = True  # until a training pass consumes no random numbers
        for weight in self.parameters():
            weight.data = weight.data.contiguous()  # the fused optimizer indexes raw memory

        # A tied tensor has several names, and is stored and sent only under the first.
        name_by_tensor_id: dict[int, str] = {}
        tensors = super().state_dict(keep_vars=True).items()
        self._canonical_tensor_names = {
            name: name_by_tensor_id.setdefault(id(tensor), name) for name, tensor in tensors
        }

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.training:
            # On a CPU in bfloat16, torch 2.13 gives a kernel that is deeper than its input a
            # gradient of uninitialized memory. The built-in networks never downsample that far.
            with torch.autocast("cpu", enabled=False):
                output = self._forward_with_seed(images.float())
        else:
            output = self.body(images)
        return self._output_transform(validate_network_output(output, images, self._spec))

    def to(self, *args: Any, memory_format: object = None, **options: Any) -> Any:
        """Move the network, with only 3D kernels channels-last: 4D tensors reject that format."""
        super().to(*args, **options)
        return nn.utils.convert_conv3d_weight_memory_format(self, torch.channels_last_3d)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        tensors = super().state_dict(*args, **options)
        return {
            name: tensors[name] for name in dict.fromkeys(self._canonical_tensor_names.values())
        }

    def load_state_dict(self, state_dict: Any, *args: Any, **options: Any) -> Any:
        tied_tensors = {
            name: state_dict[canonical_name]
            for name, canonical_name in self._canonical_tensor_names.items()
            if canonical_name in state_dict
        }
        return super().load_state_dict(state_dict | tied_tensors, *args, **options)

    def named_parameters(self, *args: Any, **options: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the output layer's kernel last, which is how the optimizer identifies it."""
        head = None
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                head = layer.weight if layer.out_channels == self._spec.out_channels else head
        weights = super().named_parameters(*args, **options)
        return iter(sorted(weights, key=lambda item: item[1] is head))

    def _forward_with_seed(self, images: torch.Tensor) -> object:
        """Run the body with torch's global generator seeded, one simulated site at a time."""
        seed = int(torch.randint(2**62, (), generator=self.generator, device=images.device))
        if not self._uses_rng:
            return self.body(images)
        with fork_seeded_rng(seed, images.device):
            initial_state = _get_rng_state(images.device)
            output = self.body(images)
            self._uses_rng = _get_rng_state(images.device) != initial_state
        return output


def _get_rng_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states).numpy().tobytes()


@torch.no_grad()
def compute_network_signature(factory: NetworkFactory, spec: NetworkSpec) -> NetworkSignature:
    """Compute a signature from the tensor shapes and the response to fixed random input.

    Shapes alone would miss a different activation, and source code differs between equal networks.
    Model files store the signature, so this computation is part of their format.
    """
    rng = np.random.RandomState(0)  # unlike torch's and `default_rng`'s, its stream is frozen

    def sample_noise(*shape: int) -> torch.Tensor:
        return torch.from_numpy(np.asarray(rng.uniform(-1, 1, shape), np.float32))

    with fork_seeded_rng(0, torch.device("cpu")):
        network = build_custom_network(factory, spec).cpu().eval()
        for _, weight in sorted(network.named_parameters()):
            if weight.ndim > 1:
                weight.copy_(sample_noise(*weight.shape) * math.sqrt(3 / weight[0].numel()))
            else:
                weight.copy_(0.5 + sample_noise(*weight.shape) / 2)
        images = sample_noise(1, spec.in_channels, *spec.patch)
        output = validate_network_output(network(images), images, spec).numpy().astype(np.float64)
    # A random projection preserves distances, so a difference anywhere in the output shows.
    terms = (output - output.mean(axis=(2, 3, 4), keepdims=True)) * sample_noise(
        *output.shape
    ).numpy()
    sums = np.array(
        [chunk.sum() for chunk in np.array_split(terms.ravel(), SIGNATURE_RESPONSE_LENGTH)]
    )
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    dropout = [
        module.p
        for module in network.modules()
        if isinstance(module, nn.Dropout | nn.Dropout3d) and module.p
    ]
    return NetworkSignature(
        layout=compute_digest(shapes, dropout)[:16],
        response=(sums / (np.linalg.norm(sums) or 1)).round(6).tolist(),
    )
