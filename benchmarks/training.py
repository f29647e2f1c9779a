"""Dice for training time on real head-and-neck CT: fedrt against the textbook MONAI recipe.

    python benchmarks/training.py DATA [--seconds 240] [--threads 2] [--device cuda]
    python benchmarks/training.py DATA --choices

DATA is the OpenKBP cohort, one directory per patient. One in three patients is held out, and
scoring is not timed. `--choices` changes one default at a time instead, at 500 steps each.
"""

import argparse
import json
import tempfile
from pathlib import Path

import peers
from openkbp import STRUCTURES, read_cases, write_peer_case
from single_site import SingleSiteBenchmark

from fedrt.client.device import Device
from fedrt.shared.config.study import Study

DICE_TOLERANCE = 0.005  # the textbook has converged once it is this close to its best
STEP_COUNTS = (75, 100, 125, 150, 200, 300, 500, 1000)  # each is a separate fedrt training
CHOICES = {
    "the defaults": {},
    "unet": {"plan": {"network": "unet"}},
    "adam at 0.005": {"training": {"optimiser": "adam", "learning_rate": 0.005}},
    "jaccard": {"training": {"loss": "jaccard"}},
    "tversky": {"training": {"loss": "tversky"}},
    "batch of 2": {"training": {"batch_size": 2}},
}


def measure_textbook_curve(training_cases, test_cases, device, total_s, directory):
    """Return the textbook's elapsed seconds and mean Dice at each checkpoint."""
    for role, cases in {"training": training_cases, "test": test_cases}.items():
        for case in cases:
            write_peer_case(case, directory / role)
    arguments = total_s, device.torch_device, device.thread_count, device.autocast_dtype
    peers.run_peer_script("monai", "textbook_curve.py", *arguments, directory=directory)
    return json.loads((directory / "curve.json").read_text())


def print_result(name, duration_s, scores):
    print(f"{name:24} {duration_s:6.1f} s   Dice {scores['dice']:.3f}", flush=True)
    return duration_s, scores["dice"]


def compare_time_to_dice(benchmark, curve):
    peer_curve = [
        print_result("textbook", duration_s, {"dice": dice}) for duration_s, dice in curve
    ]
    best_dice = max(dice for _, dice in peer_curve)
    peer_s = next(
        duration_s for duration_s, dice in peer_curve if dice >= best_dice - DICE_TOLERANCE
    )
    print(
        f"The textbook's best Dice is {best_dice:.3f}. It is within {DICE_TOLERANCE} at "
        f"{peer_s:.0f} s"
    )
    for steps in STEP_COUNTS:
        duration_s, dice = print_result(f"fedrt, {steps} steps", *benchmark.train_and_score(steps))
        if dice >= best_dice:
            print(f"fedrt reaches it {peer_s / duration_s:.1f} times as fast (target: 5)")
            break
    else:
        print(f"fedrt does not reach it in {steps} steps")
    total_s, last_dice = peer_curve[-1]
    steps = int(steps * total_s / duration_s)
    _, dice = print_result(
        "fedrt, in the same time", *benchmark.train_and_score(steps, time_limit_s=total_s)
    )
    print(
        f"That is {dice - last_dice:.3f} higher (target: 0.10), "
        f"and {dice - best_dice:.3f} over their best"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--choices", action="store_true")
    options = parser.parse_args()
    device = Device.from_name(options.device, options.threads)
    device.activate(deterministic=False)
    cases = read_cases(options.data)
    test_cases, training_cases = cases[::3], cases[1::3] + cases[2::3]

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)

        def create_benchmark(**changes):
            study = Study(structures=STRUCTURES, strategies=["single-site"], **changes)
            return SingleSiteBenchmark(study, training_cases, test_cases, device, directory)

        if options.choices:
            for choice, changes in CHOICES.items():
                print_result(choice, *create_benchmark(**changes).train_and_score(500))
        else:
            compare_time_to_dice(
                create_benchmark(),
                measure_textbook_curve(
                    training_cases, test_cases, device, options.seconds, directory / "peer"
                ),
            )


if __name__ == "__main__":
    main()
