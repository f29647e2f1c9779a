"""Memory and disk over a long deployed run, with two sites and no training. Linux only.

Run with: python benchmarks/round_soak.py [--rounds 300] [--megabytes 30]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from peers import reexecute_in_network_namespace
from round_stubs import iter_deployed_rounds, start_stub_cluster

INTERVAL_COUNT = 6


def measure_memory_mb(pid):
    """Return the resident memory of a process and all its descendants."""
    resident_kb = Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return int(resident_kb) / 1024 + sum(map(measure_memory_mb, children.split()))


def measure_disk_mb(*directories):
    sizes = subprocess.run(["du", "-sck", *directories], capture_output=True, text=True).stdout
    return int(sizes.split()[-2]) / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--megabytes", type=float, default=30, help="of float32 weights")
    options = parser.parse_args()
    reexecute_in_network_namespace()
    interval_rounds, samples = options.rounds // INTERVAL_COUNT, {}
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        start_stub_cluster(Path(scratch_directory), 2, options.megabytes) as cluster,
    ):
        server, site = cluster.server_directory, cluster.get_site_directory("site-0")
        for completed_rounds in iter_deployed_rounds(cluster, 2, rounds=options.rounds, arms=1):
            if 0 < completed_rounds < options.rounds:
                memory = [
                    measure_memory_mb(cluster.processes[directory].pid)
                    for directory in (server, site)
                ]
                disk = [
                    measure_disk_mb(server, cluster.cluster_directory / "run"),
                    measure_disk_mb(site),
                ]
                samples.setdefault(completed_rounds // interval_rounds, []).append(memory + disk)
    print("Peak MB      coordinator memory  site memory  coordinator disk  site disk")
    for index, rows in samples.items():
        server_mb, site_mb, server_disk_mb, site_disk_mb = np.max(rows, axis=0)
        print(
            f"to round {(index + 1) * interval_rounds:3} {server_mb:18.0f} {site_mb:12.0f} "
            f"{server_disk_mb:17.1f} {site_disk_mb:10.1f}"
        )
