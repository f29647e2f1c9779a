"""Run each peer in a separate virtual environment and a loopback-only network namespace."""

import os
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PEERS_DIRECTORY = Path(os.environ.get("FEDRT_PEERS", BENCHMARK_DIRECTORY.parent / ".peers"))
# A name without a version is pinned to fedrt's version, so that versions do not affect ratios.
REQUIREMENTS = {
    "elastix": ["itk-elastix==0.25.4"],
    "flare": ["nvflare==2.9.0", "torch", "monai", "numpy"],
    "flower": ["flwr"],
    "monai": ["torch", "monai", "numpy", "scipy", "pydicom", "rt-utils==1.2.7"],
}
# A process namespace too, so that no server outlives its benchmark.
UNSHARE_PREFIX = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "-"),
]


def ensure_peer_installed(peer):
    """Install `peer` if necessary, and return its `bin` directory."""
    directory = PEERS_DIRECTORY / peer
    pins = [
        name if "==" in name else f"{name}=={version(name).partition('+')[0]}"
        for name in REQUIREMENTS[peer]
    ]
    pins_path = directory / "installed.txt"
    if not pins_path.exists() or pins_path.read_text().split() != pins:
        venv.create(directory, clear=True, with_pip=True)
        subprocess.run([directory / "bin/pip", "install", "--quiet", *pins], check=True)
        pins_path.write_text("\n".join(pins))
    return directory / "bin"


def run_peer_script(peer, script, *arguments, directory):
    """Run `script` with the peer's Python, with `directory` as working and log directory."""
    directory.mkdir(parents=True, exist_ok=True)
    path = f"{ensure_peer_installed(peer)}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "PATH": path,
        "HOME": str(directory),
        "PYTHONPATH": f"{BENCHMARK_DIRECTORY}{os.pathsep}{BENCHMARK_DIRECTORY.parent}",
    }
    command = [*UNSHARE_PREFIX, "python", BENCHMARK_DIRECTORY / script, *map(str, arguments)]
    with (directory / "log.txt").open("w") as log:
        if subprocess.call(command, cwd=directory, env=environment, stdout=log, stderr=log):
            sys.exit(f"{script} failed:\n{(directory / 'log.txt').read_text()[-3000:]}")


def reexecute_in_network_namespace():
    """Re-execute this script in a loopback-only network namespace."""
    if "FEDRT_ISOLATED" not in os.environ:
        command = [*UNSHARE_PREFIX, sys.executable, *sys.argv]
        sys.exit(subprocess.call(command, env=os.environ | {"FEDRT_ISOLATED": "1"}))
