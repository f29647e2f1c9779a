"""50 sites against 5: the coordinator's time and peak memory for a round. Linux only.

Run with: python benchmarks/round_scale.py [--megabytes 30]

The sites are stubs in the coordinator's process, as in a simulation. They hold nothing between
rounds and train nothing, so the memory that remains is the coordinator's.
"""

import argparse
import multiprocessing
import resource
import tempfile
from pathlib import Path

import numpy as np
from round_stubs import simulate_rounds


def measure_round_cost(site_count, megabytes):
    with tempfile.TemporaryDirectory() as scratch_directory:
        starts = simulate_rounds(Path(scratch_directory), site_count, megabytes, rounds=4)
    return np.diff(starts).mean(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=30, help="of float32 weights")
    megabytes, measurements = parser.parse_args().megabytes, []
    for site_count in (5, 50):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            measurements.append(pool.apply(measure_round_cost, (site_count, megabytes)))
        print(
            "{:2} sites: {:.2f} s a round, {:.0f} MB".format(site_count, *measurements[-1]),
            flush=True,
        )
    print("{:.1f} times the time, {:.2f} times the memory".format(*np.divide(*measurements[::-1])))
