"""Federated training plus scoring, to one Dice: fedrt against the textbook recipe under FLARE.

Run with: python benchmarks/flare_training.py DATA [--rounds 20] [--steps 100]

DATA is the OpenKBP cohort, partitioned into two sites. FLARE's simulator trains one model, and is
timed until the first checkpoint within 0.005 of its best Dice is scored. fedrt's time is that of
the whole `simulate` command, which trains two folds, the minimum. Dice is compared on the test
patients of the first fold, whose training patients both use.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import peers
from openkbp import STRUCTURES, read_cases, write_peer_case

SITES = ("site-1", "site-2")
DICE_TOLERANCE = 0.005
FEDRT_ROUND_COUNTS = (4, 5, 6, 8, 12, 20)  # of 25 steps; each is a study with a separate schedule
STUDY = """
structures = {structures}
strategies = ["multi-site"]
folds = 2
training.rounds = {rounds}
"""


def read_site_rows(run_directory, site, name):
    with (run_directory / "sites" / site / name).open() as file:
        return list(csv.DictReader(file))


def read_patient_roles(run_directory, site):
    """Return the roles in fold 1. The textbook also trains on the validation patients."""
    fold_rows = (
        row for row in read_site_rows(run_directory, site, "splits.csv") if row["fold"] == "1"
    )
    return {row["patient"]: "test" if row["role"] == "test" else "training" for row in fold_rows}


def measure_fedrt(data_directory, rounds, run_directory):
    study = run_directory.with_suffix(".toml")
    study.write_text(STUDY.format(structures=list(STRUCTURES), rounds=rounds))
    command = ["simulate", study, "--split", data_directory, "--sites", "2", "--out", run_directory]
    start_time = time.time()
    subprocess.run([sys.executable, "-m", "fedrt", *command], check=True, capture_output=True)
    duration_s, dice = time.time() - start_time, defaultdict(list)
    for site in SITES:
        role = read_patient_roles(run_directory, site)
        for row in read_site_rows(run_directory, site, "cases.csv"):
            if row["metric"] == "dice" and role[row["patient"]] == "test":
                dice[row["patient"]].append(float(row["value"]))
    return duration_s, fmean(map(fmean, dice.values()))


def measure_flare(data_directory, run_directory, directory, rounds, steps):
    """Return the seconds and mean Dice at each checkpoint, on the split in `run_directory`."""
    cases = {case.patient: case for case in read_cases(data_directory)}
    for site in SITES:
        for patient, role in read_patient_roles(run_directory, site).items():
            write_peer_case(cases[patient], directory / site / role)
    peers.ensure_peer_installed("flare")
    job = [
        "simulated",
        "TextbookNetwork",
        len(STRUCTURES),
        "--rounds",
        rounds + 1,
        "--steps",
        steps,
    ]
    start_time = time.time()
    peers.run_peer_script("flare", "flare_job.py", *job, directory=directory)
    by_site = [json.loads((directory / f"{site}.json").read_text()) for site in SITES]
    return [
        (
            max(checkpoint["scored_time"] for checkpoint in checkpoints) - start_time,
            fmean(d for checkpoint in checkpoints for d in checkpoint["dice"]),
        )
        for checkpoints in zip(*by_site, strict=True)
    ]


def print_result(name, duration_s, dice):
    print(f"{name:20} {duration_s:6.1f} s   Dice {dice:.3f}", flush=True)
    return duration_s, dice


def compare_time_to_dice(data_directory, scratch_directory, peer_rounds, peer_steps):
    peer_curve = []
    for rounds in FEDRT_ROUND_COUNTS:
        run_directory = scratch_directory / f"run-{rounds}"
        duration_s, dice = print_result(
            f"fedrt, {rounds} rounds", *measure_fedrt(data_directory, rounds, run_directory)
        )
        if not peer_curve:
            curve = measure_flare(
                data_directory, run_directory, scratch_directory / "flare", peer_rounds, peer_steps
            )
            peer_curve = [print_result("FLARE", *point) for point in curve]
        best_dice = max(dice for _, dice in peer_curve)
        if dice >= best_dice:
            peer_s = next(
                duration_s for duration_s, dice in peer_curve if dice >= best_dice - DICE_TOLERANCE
            )
            print(f"FLARE's best Dice, {peer_s / duration_s:.1f} times as fast (target: 4)")
            return
    print("fedrt did not reach FLARE's best Dice")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=20, help="FLARE's")
    parser.add_argument("--steps", type=int, default=100, help="in each of FLARE's rounds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare_time_to_dice(options.data, Path(scratch), options.rounds, options.steps)
