"""AdamW and Muon, with a state and a learning rate schedule that persist across rounds."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fedrt.client.device import Device
from fedrt.client.networks.torch_utils import to_numpy_weights

if TYPE_CHECKING:
    from fedrt.shared.model.weights import Weights
    from fedrt.strategies.core.arm import TrainingSchedule

# The quintic iteration of torch.optim.Muon, which moves every singular value towards 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with an orthogonalized update for each kernel.

    Rare gradient directions then weigh as much as common ones, which small organs need.
    torch.optim.Muon accepts only matrices, one at a time. This version batches kernels of equal
    shape, has no weight decay, and uses one learning rate for every shape.
    """

    def __init__(self, kernels: list[torch.nn.Parameter], momentum: float, device: Device) -> None:
        super().__init__(kernels, {"lr": 0.0})
        self._momentum = momentum
        self._dtype = torch.bfloat16 if device.autocast_dtype == torch.bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
        if not kernels:
            return
        for kernel in kernels:
            if kernel not in self.state:
                self.state[kernel]["velocity"] = torch.zeros_like(kernel)
        # Use foreach operations: on a GPU, launch overhead exceeds the work for one tensor.
        velocities = [self.state[kernel]["velocity"] for kernel in kernels]
        gradients = [kernel.grad for kernel in kernels]
        torch._foreach_lerp_(velocities, gradients, 1 - self._momentum)
        directions = torch._foreach_lerp(gradients, velocities, self._momentum)

        pairs_by_shape = defaultdict(list)
        for pair in zip(kernels, directions, strict=True):
            # Input channels last, to match the memory layout.
            pairs_by_shape[pair[0].shape].append([tensor.movedim(1, -1) for tensor in pair])
        for pairs in pairs_by_shape.values():
            group_kernels, group_directions = zip(*pairs, strict=True)
            stacked = torch.stack(group_directions)
            updates = orthogonalize_matrices(stacked.flatten(2).to(self._dtype)).reshape(
                stacked.shape
            )
            torch._foreach_sub_(group_kernels, updates.float().unbind(), alpha=group["lr"])


def orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Move each matrix's singular values close to 1, and keep its singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


INITIAL_LOSS_SCALE = 2.0**12
# The scale grows only after 2,000 steps without overflow, so the count persists across rounds.
GRAD_SCALER_STATE_KEYS = {"scale": "loss-scale", "_growth_tracker": "clean-steps"}


def select_last_kernel(network: nn.Module) -> list[nn.Parameter]:
    """Select the output kernel of a network that declares its only output layer last."""
    return [parameter for parameter in network.parameters() if parameter.ndim > 1][-1:]


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimizer hyperparameters and parameter groups that a task declares.

    Attributes:
        select_output_kernels: Returns the kernels that AdamW updates when Muon updates the others.
    """

    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.01
    warmup_fraction: float = 0.04
    decay_fraction: float = 0.6
    select_output_kernels: Callable[[nn.Module], list[nn.Parameter]] = select_last_kernel

    def compute_learning_rate(self, schedule: TrainingSchedule, step: int) -> float:
        """Compute the rate at `step`: linear warmup, constant, then linear decay to zero."""
        warmup_factor = (step + 1) / max(1.0, self.warmup_fraction * schedule.steps)
        decay_factor = (schedule.steps - step) / (self.decay_fraction * schedule.steps)
        return schedule.learning_rate * min(warmup_factor, 1.0, decay_factor)


class Optimizer:
    """Fused AdamW. If `name` is `"muon"`, Muon updates the kernels of the hidden layers."""

    def __init__(
        self,
        name: str,
        network: nn.Module,
        *,
        config: OptimizerConfig,
        schedule: TrainingSchedule,
        device: Device,
        state: Weights,
    ) -> None:
        """Restore `state`, the previous round's `state_dict()`. It is empty in round 1."""
        self._config, self._schedule = config, schedule
        self._parameters = dict(network.named_parameters())
        output_kernels = set(config.select_output_kernels(network))
        muon_parameters = [
            parameter
            for parameter_name, parameter in self._parameters.items()
            if name == "muon" and parameter.ndim > 1 and parameter.requires_grad
            # A restored velocity keeps its kernel in Muon: 0.2.0 has them for CycleGAN outputs.
            if parameter not in output_kernels or f"{parameter_name}:velocity" in state
        ]
        muon_parameter_set = set(muon_parameters)
        adam_parameters = [
            parameter
            for parameter in self._parameters.values()
            if parameter not in muon_parameter_set
        ]
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(
                adam_parameters, betas=config.betas, weight_decay=config.weight_decay, fused=True
            )
        ]
        if muon_parameter_set:
            self._optimizers.append(Muon(muon_parameters, config.betas[0], device))
        self._grad_scaler = torch.GradScaler(
            device.torch_device.type,
            INITIAL_LOSS_SCALE,
            enabled=device.autocast_dtype == torch.float16,
        )
        scaler_state = {
            name: state[key].item() for name, key in GRAD_SCALER_STATE_KEYS.items() if key in state
        }
        self._grad_scaler.load_state_dict(self._grad_scaler.state_dict() | scaler_state)
        for key, array in state.items():
            parameter_name, _, slot = key.partition(":")
            if slot:
                parameter = self._parameters[parameter_name]
                # The fused kernel indexes raw memory, so moments need their parameter's layout.
                buffer = parameter.new_empty(()) if slot == "step" else torch.empty_like(parameter)
                optimizer = self._optimizers[parameter in muon_parameter_set]
                optimizer.state[parameter][slot] = buffer.copy_(torch.from_numpy(array))

    def accumulate_gradients(self, loss: torch.Tensor) -> None:
        self._grad_scaler.scale(loss).backward()

    def step(self, step_index: int) -> None:
        """Apply the gradients accumulated since the last step."""
        learning_rate = self._config.compute_learning_rate(self._schedule, step_index)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            self._grad_scaler.step(optimizer)
            optimizer.zero_grad()
        self._grad_scaler.update()

    def state_dict(self) -> Weights:
        slots = {
            f"{name}:{slot}": tensor
            for name, parameter in self._parameters.items()
            for optimizer in self._optimizers
            for slot, tensor in optimizer.state.get(parameter, {}).items()
        }
        if scaler := self._grad_scaler.state_dict():  # empty if loss scaling is disabled
            slots |= {
                key: torch.tensor(scaler[name]) for name, key in GRAD_SCALER_STATE_KEYS.items()
            }
        return to_numpy_weights(slots)
