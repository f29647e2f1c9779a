"""A site under NVIDIA FLARE, and its networks. This runs in FLARE's environment."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import nvflare.client as flare
import torch
from torch import nn

TENSOR_COUNT = 60


class PayloadNetwork(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size  # FLARE rebuilds a network from its attributes
        self.tensors = nn.ParameterList(torch.randn(1, size) for _ in range(TENSOR_COUNT))


class TextbookNetwork(nn.Module):
    def __init__(self, size):
        import textbook

        super().__init__()
        self.size = size
        self.body = textbook.build_network(size)

    def forward(self, images):
        return self.body(images)


def run_without_training(directory):
    while flare.is_running():
        model = flare.receive()
        with (directory / f"{flare.get_site_name()}.txt").open("a") as times:
            times.write(f"{time.time()}\n")
        flare.send(
            flare.FLModel(params={name: tensor + 0.01 for name, tensor in model.params.items()})
        )


def run_training(directory, structure_count, steps):
    """Train, then score the received models in the last round and record their timestamps."""
    import textbook

    site = flare.get_site_name()
    training_cases, test_cases = (
        [
            textbook.LabeledScan(**np.load(path))
            for path in sorted((directory / site / role).iterdir())
        ]
        for role in ("training", "test")
    )
    network, batches, received_models = (
        TextbookNetwork(structure_count),
        textbook.iter_batches(training_cases),
        [],
    )
    optimizer = textbook.build_optimizer(network)
    while flare.is_running():
        model = flare.receive()
        received_models.append((time.time(), model.params))
        if len(received_models) < model.total_rounds:
            network.load_state_dict(model.params)
            for _ in range(steps):
                textbook.train_step(network, optimizer, next(batches))
        else:
            checkpoints = []
            for received_time, weights in received_models[::-2][:-1]:
                start_time = time.time()
                network.load_state_dict(weights)
                dice = [textbook.compute_dice(network, case) for case in test_cases]
                checkpoints.append(
                    {"scored_time": received_time + time.time() - start_time, "dice": dice}
                )
            (directory / f"{site}.json").write_text(json.dumps(checkpoints[::-1]))
        meta = {"NUM_STEPS_CURRENT_ROUND": len(training_cases)}  # its weight in the average
        flare.send(flare.FLModel(params=network.state_dict(), meta=meta))


if __name__ == "__main__":
    directory, size, steps = Path(sys.argv[1]), *map(int, sys.argv[2:])
    torch.set_num_threads(1)  # two sites on two cores
    flare.init()
    run_training(directory, size, steps) if steps else run_without_training(directory)
