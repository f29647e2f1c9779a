"""The fraction of time that sites train, in a deployed 5-fold study whose training is a sleep.

Run with: python benchmarks/round_busy.py [--sites 4] [--round-seconds 10] [--megabytes 30]
"""

import argparse
import tempfile
import time
from pathlib import Path

from peers import reexecute_in_network_namespace
from round_stubs import iter_deployed_rounds, read_round_start_times, start_stub_cluster

FOLDS, ROUNDS = 5, 4

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--round-seconds", type=float, default=10)
    parser.add_argument("--megabytes", type=float, default=30, help="of float32 weights")
    options = parser.parse_args()
    reexecute_in_network_namespace()
    site_count, round_s = options.sites, options.round_seconds
    with tempfile.TemporaryDirectory() as scratch_directory:
        with start_stub_cluster(
            Path(scratch_directory), site_count, options.megabytes, round_s
        ) as cluster:
            for _ in iter_deployed_rounds(cluster, site_count, rounds=ROUNDS, arms=FOLDS):
                pass
            end_time = time.time()
        starts = [read_round_start_times(cluster, f"site-{index}") for index in range(site_count)]
    start_time = min(times[0] for times in starts)
    for index, times in enumerate(starts):
        trained_s = (end_time - times).clip(0, round_s).sum()
        print(
            f"site-{index} trained for {trained_s / (end_time - start_time):.1%} of "
            f"{end_time - start_time:.0f} s"
        )
