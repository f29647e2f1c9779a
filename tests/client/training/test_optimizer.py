import numpy as np
import pytest
import torch
from torch import nn

from fedrt.client.device import Device
from fedrt.client.networks.torch_utils import SeededDropout, build_seeded_network
from fedrt.client.training.optimizer import Muon, Optimizer, OptimizerConfig, orthogonalize_matrices
from fedrt.strategies.core.arm import TrainingSchedule

CPU = Device(torch.device("cpu"), None, 1)
SCHEDULE = TrainingSchedule(steps=6, local_steps=2, batch_size=1, learning_rate=0.02)


def train_network(name, round_ends, device):
    def build_network():
        return nn.Sequential(nn.Conv3d(2, 4, 3), nn.Conv3d(4, 4, 3), nn.Conv3d(4, 1, 1))

    network, state = build_seeded_network(build_network, 0, device.torch_device), {}
    images = torch.randn(6, 1, 2, 6, 6, 6, generator=torch.Generator().manual_seed(0))
    for start, stop in zip([0, *round_ends], round_ends, strict=False):
        options = {
            "config": OptimizerConfig(),
            "schedule": SCHEDULE,
            "device": device,
            "state": state,
        }
        optimizer = Optimizer(name, network, **options)
        for step in range(start, stop):
            optimizer.accumulate_gradients(network(images[step]).square().mean())
            optimizer.step(step)
        state = optimizer.state_dict()
    return torch.cat([weight.flatten() for weight in network.parameters()])


@pytest.mark.parametrize("name", ["adam", "muon"])
@pytest.mark.parametrize("autocast_dtype", [None, torch.float16])  # float16 scales the loss
def test_optimizer_state_and_schedule_persist_across_rounds(name, autocast_dtype):
    device = Device(CPU.torch_device, autocast_dtype, 1)
    assert torch.equal(train_network(name, [2, 4, 6], device), train_network(name, [6], device))


def test_learning_rate_has_warmup_plateau_and_decay():
    schedule = TrainingSchedule(steps=500, local_steps=25, batch_size=1, learning_rate=1.0)
    rates = [OptimizerConfig().compute_learning_rate(schedule, step) for step in (0, 100, 350, 499)]
    assert rates == pytest.approx([0.05, 1, 0.5, 1 / 300])


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalization_preserves_singular_vectors(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    singular_values = u.T @ orthogonalize_matrices(matrix[None])[0] @ v.T
    assert torch.allclose(singular_values, singular_values.diag().diag(), atol=1e-4)
    assert 0.6 < singular_values.diag().min() <= singular_values.diag().max() < 1.25


def test_muon_matches_torch_on_flattened_kernel():
    generator = torch.Generator().manual_seed(0)
    kernel, matrix = nn.Parameter(torch.zeros(4, 2, 3, 3, 3)), nn.Parameter(torch.zeros(4, 54))
    muon = Muon([kernel], 0.9, CPU)
    muon.param_groups[0]["lr"] = 0.1
    torch_muon = torch.optim.Muon([matrix], lr=0.1, momentum=0.9, weight_decay=0)
    for _ in range(3):
        kernel.grad = torch.randn(kernel.shape, generator=generator)
        matrix.grad = kernel.grad.flatten(1).clone()
        muon.step()
        torch_muon.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * matrix.norm()


def test_seeded_dropout_preserves_mean_and_ignores_global_generator():
    dropout, results = SeededDropout(0.5), []
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        dropout.generator = torch.Generator().manual_seed(0)
        results.append(dropout(torch.ones(10_000)))
    assert torch.equal(*results)
    assert (results[0].mean(), results[0].max()) == pytest.approx((1, 2), abs=0.03)


def test_network_with_frozen_body_trains_in_float16():
    network = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))
    device, initial_weight = Device(CPU.torch_device, torch.float16, 1), network[1].weight.clone()
    optimizer = Optimizer(
        "muon", network, config=OptimizerConfig(), schedule=SCHEDULE, device=device, state={}
    )
    optimizer.accumulate_gradients(network(torch.ones(3)).sum())
    optimizer.step(0)
    assert not torch.equal(network[1].weight, initial_weight)


def test_loss_scale_grows_across_rounds():
    network, device = nn.Linear(1, 1), Device(CPU.torch_device, torch.float16, 1)
    state = {"loss-scale": np.array(8, np.float32), "clean-steps": np.array(1998)}
    for step in range(2):
        options = {
            "config": OptimizerConfig(),
            "schedule": SCHEDULE,
            "device": device,
            "state": state,
        }
        optimizer = Optimizer("adam", network, **options)
        optimizer.accumulate_gradients(network(torch.ones(1)).sum())
        optimizer.step(step)
        state = optimizer.state_dict()
    assert state["loss-scale"] == 16
