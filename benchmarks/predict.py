"""DICOM in, RTSTRUCT out: `fedrt predict` against pydicom, MONAI's sliding window and rt-utils.

Run with: python benchmarks/predict.py SERIES [--model FILE]

SERIES is a directory with one head-first supine CT. Without a model, one is trained on the pelvic
phantoms. Both sides run the same network at the same spacing, each in a separate process, so
imports count.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
import torch

from fedrt.client.device import Device
from fedrt.client.tasks import create_task
from fedrt.shared.model.file import TrainedModel
from fedrt.simulations.demo import set_up_demo
from fedrt.simulations.in_process import run_in_process


def train_phantom_model(run_directory):
    manifest, settings = set_up_demo("male-pelvis", run_directory)
    study = manifest.study.model_copy(update={"strategies": ("multi-site",)})
    run_in_process(manifest.model_copy(update={"study": study}), settings, run_directory)
    return TrainedModel.get_path(run_directory, "multi-site/fold-1")


def write_peer_network(model, path):
    study, plan = model.provenance.study, model.provenance.plan
    network = create_task(study, plan, Device.from_name("cpu")).create_network(model.weights)
    torch.save((network, plan.model_dump(), study.structures), path)


def compare_prediction_time(series, model, scratch_directory):
    write_peer_network(TrainedModel.load(model), scratch_directory / "network.pt")
    fedrt_command = [sys.executable, "-m", "fedrt", "predict", model, series, "--out"]
    runs = {
        "fedrt": lambda output_directory: subprocess.run(
            [*fedrt_command, output_directory], check=True, capture_output=True
        ),
        "peer": lambda output_directory: peers.run_peer_script(
            "monai",
            "predict_peer.py",
            scratch_directory / "network.pt",
            series,
            directory=output_directory,
        ),
    }
    best_s = dict.fromkeys(runs, float("inf"))
    for index in range(4):
        for name, run in runs.items():
            start_s = time.perf_counter()
            run(scratch_directory / f"{name}-{index}")
            best_s[name] = min(best_s[name], time.perf_counter() - start_s)
    fedrt_s, peer_s = best_s.values()
    print(f"fedrt {fedrt_s:.2f} s, peer {peer_s:.2f} s, {peer_s / fedrt_s:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", type=Path)
    parser.add_argument("--model", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or train_phantom_model(Path(scratch, "run"))
        compare_prediction_time(options.series.resolve(), model, Path(scratch))
