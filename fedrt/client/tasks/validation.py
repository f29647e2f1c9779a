"""Checks a plan against the site's limits, and a custom network against its contract."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import nn

from fedrt.client.config import SitePolicy, SiteSettings
from fedrt.client.device import Device
from fedrt.client.networks.custom import NetworkContractError, compute_network_signature
from fedrt.client.networks.loader import find_network_factory
from fedrt.client.networks.spec import NetworkSpec
from fedrt.client.networks.torch_utils import SeededDropout, fork_seeded_rng, to_numpy_weights
from fedrt.client.tasks import create_task
from fedrt.client.training.task import Task
from fedrt.shared.config.plan import WINDOWS_HU, NetworkSignature, Plan
from fedrt.shared.config.study import Study
from fedrt.shared.errors import ErrorCode, SiteError

# Defaults of the probe plan, used before the real plan exists. Stored signatures depend on them.
PROBE_PATCH_SIZE = (32, 32, 32)
PROBE_CHANNELS = (16, 32, 64)

COMMON_PATCH_DIVISORS = (8, 16, 32, 64)
FEATURES_PER_VOXEL = 64  # allowed for each voxel of `max_batch_voxels`, over all levels


def validate_network(
    study: Study, settings: SiteSettings, device: Device
) -> NetworkSignature | None:
    """Test the study's custom network and return its signature, or None if it is built in."""
    if not study.plan.has_custom_network:
        return None
    task = _create_task_within_limits(study, _build_probe_plan(study), settings, device)
    smoke_test_network(task, settings)
    return _compute_task_signature(task)


def create_validated_task(study: Study, plan: Plan, settings: SiteSettings, device: Device) -> Task:
    """Create a task within the site's limits, whose network matches `plan.signature`."""
    if plan.network != study.plan.network:
        raise SiteError(
            ErrorCode.BAD_REQUEST,
            f"The plan has the network `{plan.network}`, but its study has `{study.plan.network}`.",
        )
    if plan.has_custom_network:
        signature = _compute_task_signature(
            _create_task_within_limits(study, _build_probe_plan(study), settings, device)
        )
        if not (plan.signature and plan.signature.is_close_to(signature)):
            raise SiteError(
                ErrorCode.NETWORK_DIFFERS,
                f"The network listed here as `{plan.network}` differs from the one that the "
                "study began with.",
                hint="Install that version, or start a new run.",
            )
    return _create_task_within_limits(study, plan, settings, device)


def smoke_test_network(task: Task, settings: SiteSettings) -> None:
    """Raise a SiteError if the task's custom network cannot train on its plan."""

    def suggest_patch_size() -> str:
        patch = task.plan.patch[::-1]
        for divisor in COMMON_PATCH_DIVISORS:
            x, y, z = (math.ceil(side / divisor) * divisor for side in patch)
            with suppress(Exception):
                if (x, y, z) != patch:
                    plan = _build_probe_plan(task.study, (x, y, z))
                    _run_contract_checks(
                        _create_task_within_limits(task.study, plan, settings, task.device)
                    )
                    return f"It works with patch = [{x}, {y}, {z}]: set that under [plan]."
        return ""

    if task.network_factory:
        with _translate_network_errors(task.plan, suggest_patch_size):
            _run_contract_checks(task)


def _create_task_within_limits(
    study: Study, plan: Plan, settings: SiteSettings, device: Device
) -> Task:
    task = create_task(study, plan, device, find_network_factory(study, settings))
    with _translate_network_errors(plan):
        validate_task_limits(task, settings.policy)
    return task


def _build_probe_plan(study: Study, patch_xyz: tuple[int, int, int] | None = None) -> Plan:
    plan_settings = study.plan
    patch = (patch_xyz or plan_settings.patch or PROBE_PATCH_SIZE)[::-1]
    channels = plan_settings.channels or PROBE_CHANNELS
    total_strides = (2**level for level in range(1, len(channels)))
    return Plan.model_validate(
        {
            "spacing_mm": (1, 1, 1),
            "patch": patch,
            "windows_hu": WINDOWS_HU,
            "network": plan_settings.network,
            "channels": channels,
            "strides": [
                [1 if length % stride or length < 2 * stride else 2 for length in patch]
                for stride in total_strides
            ],
            "dropout": plan_settings.dropout,
        }
    )


def _compute_task_signature(task: Task) -> NetworkSignature:
    assert task.network_factory
    with _translate_network_errors(task.plan):
        return compute_network_signature(
            task.network_factory, NetworkSpec.from_plan(task.plan, len(task.study.structures))
        )


def _run_contract_checks(task: Task) -> None:
    """Build the network twice, predict twice and compute a gradient, all on random input."""
    network, second_network = task.create_network(), task.create_network()
    if set(network.parameters()) & set(second_network.parameters()):
        raise NetworkContractError(
            "shares weights between two calls of its factory.",
            hint="Build a new module in each call.",
        )
    first_weights, second_weights = (
        to_numpy_weights(network.state_dict()),
        to_numpy_weights(second_network.state_dict()),
    )
    for name, tensor in first_weights.items():
        if not torch.from_numpy(tensor).isfinite().all():
            raise NetworkContractError(
                f"has NaN or infinity in {name}.", hint="Keep them out of its state_dict."
            )
        if (tensor != second_weights[name]).any():
            raise NetworkContractError(
                f"ignores the seed in {name}.", hint="Draw its initial weights with torch."
            )

    plan, device = task.plan, task.device
    sample_count = min(2, task.study.training.batch_size)
    with fork_seeded_rng(0, device.torch_device):
        images = torch.rand(
            sample_count, *plan.patch, len(plan.windows_hu), device=device.torch_device
        )
        images = images.movedim(-1, 1)
        with device.autocast():
            with torch.inference_mode():
                if not torch.allclose(network(images[:1]), network(images[:1]), atol=0.1):
                    raise NetworkContractError(
                        "returns NaN, or draws random numbers in evaluation mode."
                    )
            logits = network.train()(images)
        for layer in filter(_is_active_dropout, network.modules()):
            layer.register_forward_pre_hook(_reject_recomputation)
        logits.mean().backward()


def _is_active_dropout(layer: nn.Module) -> bool:
    return isinstance(layer, SeededDropout | nn.modules.dropout._DropoutNd) and layer.p > 0


def _reject_recomputation(*_: object) -> None:
    """Raise: checkpointing replays only torch's global generator, so gradients would be wrong."""
    raise NetworkContractError(
        "recomputes dropout in the backward pass.",
        hint="Disable activation checkpointing or dropout.",
    )


@contextmanager
def _translate_network_errors(plan: Plan, get_hint: Callable[[], str] = str) -> Iterator[None]:
    """Convert any exception from a custom network to a SiteError that names the network."""
    try:
        yield
    except SiteError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        if not plan.has_custom_network:
            raise
        if isinstance(error, NetworkContractError):
            violation, hint = error.message, error.hint
        else:
            violation, hint = f"fails on a patch of {list(plan.patch[::-1])}: {error!r:.300}.", ""
        raise SiteError(
            ErrorCode.NETWORK_UNFIT,
            f"The network `{plan.network}` {violation}",
            hint=f"{hint} {get_hint()}".strip(),
        ) from error


def validate_task_limits(task: Task, policy: SitePolicy) -> None:
    plan, study = task.plan, task.study
    voxel_count = study.training.batch_size * math.prod(plan.patch)
    downsampling_factors = np.cumprod([*np.prod(plan.strides, axis=1), 1])
    features = len(study.structures) + (plan.channels / downsampling_factors).sum()
    if voxel_count * max(1, features / FEATURES_PER_VOXEL) > policy.max_batch_voxels:
        raise SiteError(
            ErrorCode.PLAN_TOO_LARGE,
            f"A batch of {voxel_count:,} voxels with {features:.0f} features each exceeds "
            "the policy's `max_batch_voxels`.",
            hint="Use a smaller patch or batch, or raise that limit.",
        )
    if (parameter_count := _count_parameters(task)) > policy.max_parameters:
        raise SiteError(
            ErrorCode.PLAN_TOO_LARGE,
            f"The network's {parameter_count:,} parameters exceed the policy's `max_parameters`.",
            hint="Use fewer channels, or raise that limit.",
        )


def _count_parameters(task: Task) -> int:
    try:
        with torch.device("meta"):  # counts without allocating
            network = task.build_network()
    except RuntimeError:  # a custom factory may read tensor values
        network = task.create_network()
    return sum(weight.numel() for weight in network.parameters())
