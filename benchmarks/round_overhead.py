"""Seconds for a round with two sites and no training: fedrt against NVIDIA FLARE and stock Flower.

Run with: python benchmarks/round_overhead.py [--megabytes 30] [--peers flare flower]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import peers
from round_stock import measure_flower_round_s
from round_stubs import (
    compute_tensor_size,
    iter_deployed_rounds,
    read_round_start_times,
    simulate_rounds,
    start_stub_cluster,
)

ROUNDS, PEER_ROUNDS = 20, 4


def compute_mean_round_s(starts, rounds):
    """Return the mean round duration, excluding one warm-up round."""
    return np.diff(starts)[1 : rounds + 1].mean()


def measure_fedrt_round_s(scratch_directory, megabytes, mode, transfer):
    """Time a single arm, so that nothing overlaps. Rounds include averaging and checkpointing."""
    if mode == "simulated":
        starts = simulate_rounds(
            scratch_directory, 2, megabytes, rounds=ROUNDS + 2, transfer=transfer
        )
    else:
        with start_stub_cluster(scratch_directory, 2, megabytes) as cluster:
            for _ in iter_deployed_rounds(cluster, 2, rounds=ROUNDS + 2, arms=1, transfer=transfer):
                pass
        starts = read_round_start_times(cluster, "site-0")
    return compute_mean_round_s(starts, ROUNDS)


def measure_flare_round_s(scratch_directory, megabytes, mode):
    job = [mode, "PayloadNetwork", compute_tensor_size(megabytes), "--rounds", PEER_ROUNDS + 2]
    peers.run_peer_script("flare", "flare_job.py", *job, directory=scratch_directory)
    return compute_mean_round_s(np.loadtxt(scratch_directory / "site-1.txt"), PEER_ROUNDS)


def compare_round_times(scratch_directory, megabytes, mode, peer_names):
    peer_times_s = {}
    if "flare" in peer_names:
        peer_times_s["FLARE"] = measure_flare_round_s(scratch_directory / "flare", megabytes, mode)
    if "flower" in peer_names and mode == "deployed":  # its simulation needs Ray
        peer_times_s["stock Flower"] = measure_flower_round_s(
            scratch_directory / "flower", megabytes, PEER_ROUNDS
        )
    for name, duration_s in peer_times_s.items():
        print(f"{mode}, {name:15} {duration_s:6.3f} s")
    for transfer in ("float16", "float32"):
        fedrt_s = measure_fedrt_round_s(scratch_directory / transfer, megabytes, mode, transfer)
        ratios = "".join(
            f"  {s / fedrt_s:.1f} times as fast as {name}." for name, s in peer_times_s.items()
        )
        print(f"{mode}, fedrt, {transfer}  {fedrt_s:6.3f} s{ratios}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=30, help="of float32 weights")
    parser.add_argument("--peers", nargs="*", default=["flare", "flower"])
    options = parser.parse_args()
    for peer in options.peers:
        peers.ensure_peer_installed(peer)  # while there is a network
    peers.reexecute_in_network_namespace()
    for mode in ("simulated", "deployed"):
        with tempfile.TemporaryDirectory() as scratch:
            compare_round_times(Path(scratch), options.megabytes, mode, options.peers)
