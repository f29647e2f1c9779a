"""What federation and 16-bit transfer cost in Dice, and the bytes transferred.

    python benchmarks/federation.py [DATA] [--seeds 3] [--out DIR]

DATA is the OpenKBP cohort, partitioned into three sites. Without it, the sites are the demo's four
heterogeneous phantom hospitals. With `--out`, the runs are kept, and a second call resumes them.
"""

import argparse
import csv
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from openkbp import STRUCTURES

from fedrt.client.config import SiteSettings
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.model.file import TrainedModel
from fedrt.shared.schema.serialization import parse_request
from fedrt.simulations.demo import set_up_demo
from fedrt.simulations.grid import InProcessGrid
from fedrt.simulations.in_process import run_in_process

VARIANTS = {
    "multi-site": ("multi-site", "float16"),
    "pooled": ("pooled", "float32"),
    "multi-site at float32": ("multi-site", "float32"),
}


def set_up_sites(data_directory, directory):
    if not data_directory:
        return set_up_demo("male-pelvis", directory)
    manifest = StudyManifest(study=Study(structures=STRUCTURES, folds=2), sites=["a", "b", "c"])
    return manifest, dict.fromkeys(manifest.sites, SiteSettings.from_data_path(data_directory))


def patch_to_count_traffic(traffic):
    """Sum the bytes of every message into `traffic`, by request kind."""
    deliver = InProcessGrid._deliver_message

    def deliver_and_count(grid, message):
        reply, kind = deliver(grid, message), parse_request(message)[0].kind
        for content in (message.content, reply.content):
            traffic[kind] += sum(record.count_bytes() for record in content.values())
        traffic["updates"] += kind == "train"
        return reply

    return patch.object(InProcessGrid, "_deliver_message", deliver_and_count)


def print_traffic(traffic, run_directory):
    model = TrainedModel.load(next(run_directory.glob("models/multi-site/*.safetensors")))
    float32_bytes = traffic["updates"] * 2 * 4 * sum(array.size for array in model.weights.values())
    total_bytes = traffic.total() - traffic["updates"]
    print(
        f"  bytes against float32 weights down and up: "
        f"{traffic['train'] / float32_bytes:.3f} in the "
        f"rounds, {total_bytes / float32_bytes:.3f} with validation, scoring and all else"
    )


def read_mean_dice(run_directory):
    with (run_directory / "scores.csv").open() as file:
        rows = {
            (row["site"], row["structure"], row["metric"]): row["mean"]
            for row in csv.DictReader(file)
        }
    return float(rows["all", "all", "dice"])


def compare_variants(data_directory, seed_count, directory):
    manifest, settings = set_up_sites(data_directory, directory)
    dice = defaultdict(list)
    for seed in range(seed_count):
        for name, (strategy, transfer) in VARIANTS.items():
            table = manifest.study.model_dump() | {"seed": seed, "strategies": [strategy]}
            table["training"]["transfer"] = transfer
            variant_manifest = manifest.model_copy(update={"study": Study.model_validate(table)})
            run_directory = directory / f"{name}, seed {seed}"
            is_fresh = not run_directory.exists()
            with patch_to_count_traffic(traffic := Counter()):
                run_in_process(
                    variant_manifest, settings, run_directory, split=bool(data_directory)
                )
            dice[name].append(read_mean_dice(run_directory))
            print(f"{run_directory.name:32} Dice {dice[name][-1]:.4f}", flush=True)
            if is_fresh and transfer == "float16":
                print_traffic(traffic, run_directory)
    baseline_dice = fmean(dice.pop("multi-site"))
    print(f"multi-site, mean of {seed_count} seeds: {baseline_dice:.4f}")
    for name, variant_dice in dice.items():
        print(
            f"  against {name}, {fmean(variant_dice):.4f}: "
            f"{baseline_dice - fmean(variant_dice):+.4f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        compare_variants(options.data, options.seeds, options.out or Path(scratch_directory))
