"""Seconds for the commands that must respond immediately, and whether they import torch.

Run with: python benchmarks/startup.py
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from timeit import repeat

from fedrt.client.config import SiteSettings
from fedrt.server.deployment.state import ServerStatus
from fedrt.simulations.local_cluster import LocalCluster

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        LocalCluster(Path(scratch_directory)) as cluster,
    ):
        # Compiled modules are kept, as they are in an installed package.
        cluster.environment |= {
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": f"{scratch_directory}/pyc",
        }
        cluster.set_up_server()
        cluster.set_up_site(
            "north", SiteSettings(data=Path(tempfile.mkdtemp(dir=scratch_directory)))
        )
        cluster.start_server()
        cluster.start_site("north")
        while not any(
            not site.problem
            for site in ServerStatus.load_or_default(cluster.server_directory).sites
        ):
            cluster.raise_if_process_exited()
            time.sleep(1)
        time.sleep(5)  # until the site has started its worker, and is idle
        Path(scratch_directory, "torch.py").write_text(
            "raise SystemExit('The command imported torch.')"
        )
        cluster.environment["PYTHONPATH"] = scratch_directory
        for arguments in (
            ["--help"],
            ["server", "status", "--folder", cluster.server_directory],
            ["client", "status", "--folder", cluster.get_site_directory("north")],
        ):
            duration_s = sorted(
                repeat(partial(cluster.run_command, *arguments), number=1, repeat=7)
            )[3]
            print(f"fedrt {' '.join(arguments[:2]):14} {duration_s:.2f} s, without torch")
