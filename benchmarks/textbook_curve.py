"""The textbook's Dice against its seconds of training. training.py runs it as a peer.

It reads cases from training/ and test/ in the working directory, and writes curve.json there.
"""

import copy
import json
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import textbook
import torch
from timing import read_clock_s

CHECKPOINT_COUNT = 12  # evenly spaced in time
DICE_GAP = 0.1  # scoring runs backwards, and stops this far below the best Dice


def read_cases(role):
    return [textbook.LabeledScan(**np.load(path)) for path in sorted(Path(role).iterdir())]


def iter_checkpoints(cases, total_s, torch_device, autocast_dtype):
    batches = textbook.iter_batches(cases)
    network = textbook.build_network(int(max(case.labels.max() for case in cases))).to(torch_device)
    optimizer, scaler = (
        textbook.build_optimizer(network),
        torch.GradScaler(enabled=autocast_dtype == torch.float16),
    )
    elapsed_s = 0
    for stop_s in np.linspace(0, total_s, CHECKPOINT_COUNT + 1)[1:]:
        start_s = read_clock_s(torch_device) - elapsed_s
        while (elapsed_s := read_clock_s(torch_device) - start_s) < stop_s:
            textbook.train_step(network, optimizer, next(batches), autocast_dtype, scaler)
        yield elapsed_s, copy.deepcopy(network)


def main(total_s, device, threads, dtype_name):
    """On a CPU it trains in 32 bits, but is scored with autocast, which saves minutes."""
    torch.set_num_threads(int(threads))
    torch_device, autocast_dtype = (
        torch.device(device),
        getattr(torch, dtype_name.removeprefix("torch."), None),
    )
    checkpoints = iter_checkpoints(
        read_cases("training"),
        float(total_s),
        torch_device,
        autocast_dtype if torch_device.type == "cuda" else None,
    )
    test_cases, curve = read_cases("test"), {}
    for elapsed_s, network in reversed(list(checkpoints)):
        curve[elapsed_s] = fmean(
            textbook.compute_dice(network, case, autocast_dtype=autocast_dtype)
            for case in test_cases
        )
        if curve[elapsed_s] < max(curve.values()) - DICE_GAP:
            break
    Path("curve.json").write_text(json.dumps(sorted(curve.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
