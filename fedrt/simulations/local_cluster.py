"""Run a study as a deployment on one machine: real commands and processes, over loopback TLS."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from fedrt.client.config import SITE_FILE, SiteSettings
from fedrt.client.deployment.state import find_pending_study
from fedrt.server.deployment.jobs import wait_for_job
from fedrt.server.deployment.state import JOB_FILE, RunJob, ServerStatus
from fedrt.server.state.results import StudyResults
from fedrt.server.state.run_store import resolve_resumed_manifest
from fedrt.server.state.status import RunStatus, StatusCallback
from fedrt.shared.config.settings import write_settings
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.daemon import POLL_INTERVAL_S
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import encode_file_name, lock_directory
from fedrt.simulations.in_process import assign_devices

# Runs `fedrt`, and terminates it when stdin closes, which happens however the parent exits.
LAUNCHER_SCRIPT = """
import os, runpy, signal, threading
threading.Thread(
    target=lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM)), daemon=True
).start()
runpy.run_module("fedrt", run_name="__main__")
"""


class LocalCluster:
    """Stores all state in `cluster_directory`. Exiting the context terminates every process."""

    def __init__(self, cluster_directory: Path, host: str = "127.0.0.1") -> None:
        self.cluster_directory = cluster_directory.resolve()
        self.server_directory = self.cluster_directory / "coordinator"
        self.host = host
        self.environment = os.environ | {"NO_PROXY": host, "no_proxy": host}
        self.processes: dict[Path, subprocess.Popen[bytes]] = {}  # by state directory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.communicate()

    def get_site_directory(self, site_name: str) -> Path:
        return self.cluster_directory / "sites" / encode_file_name(site_name)

    def run_command(self, *arguments: object) -> str:
        """Run a `fedrt` command to completion and return its stdout."""
        command = [sys.executable, "-m", "fedrt", *map(str, arguments)]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if result.returncode:
            raise FedrtError(
                (result.stderr or result.stdout).strip().removeprefix("Error: "),
                code="command-failed",
            )
        return result.stdout

    def set_up_server(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.run_command(
            "server", "init", f"{self.host}:{port}", "--move", "--folder", self.server_directory
        )

    def set_up_site(self, site_name: str, settings: SiteSettings) -> None:
        state_directory = self.get_site_directory(site_name)
        invitation, request = (
            state_directory / "received.invitation",
            state_directory / "sent.request",
        )
        data_directory = settings.data and settings.data.resolve()
        write_settings(
            state_directory / SITE_FILE, settings.model_copy(update={"data": data_directory})
        )
        self.run_command(
            "server",
            "invite",
            "--folder",
            self.server_directory,
            "--out",
            invitation,
            "--",
            site_name,
        )
        self.run_command(
            "client", "join", invitation, "--folder", state_directory, "--out", request
        )
        self.run_command("server", "add", request, "--folder", self.server_directory)

    def start_server(self) -> None:
        self.start_process(
            self.server_directory, _build_launcher_command("server", "start", "--bind", self.host)
        )

    def start_site(self, site_name: str) -> None:
        self.start_process(
            self.get_site_directory(site_name), _build_launcher_command("client", "start")
        )

    def start_process(self, state_directory: Path, command: Sequence[str]) -> None:
        with (state_directory / "terminal.log").open("wb") as terminal:
            self.processes[state_directory] = subprocess.Popen(
                [*command, "--folder", str(state_directory)],
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=terminal,
                stderr=terminal,
            )

    def wait_for_server(self) -> None:
        while not ServerStatus.load_or_default(self.server_directory).is_running:
            self.raise_if_process_exited()
            time.sleep(POLL_INTERVAL_S)

    def start_study(self, manifest: StudyManifest, run_directory: Path) -> RunJob:
        self.wait_for_server()
        study_path = self.server_directory / "study.toml"
        write_settings(study_path, resolve_resumed_manifest(run_directory, manifest).study)
        options = ["--out", run_directory.resolve(), "--folder", self.server_directory, "--detach"]
        options += [f"--site={name}" for name in manifest.sites]
        options += [f"--score-only={name}" for name in manifest.score_only]
        self.run_command("run", study_path, *options, *["--phantoms"] * manifest.phantoms)
        return RunJob.load(self.server_directory / JOB_FILE)

    def raise_if_process_exited(self) -> None:
        for state_directory, process in list(self.processes.items()):
            if process.poll() is not None:
                output = (state_directory / "terminal.log").read_text(errors="replace")
                last_line = output.strip().rpartition("\n")[2]
                raise FedrtError(
                    f"The process of {state_directory} has exited. {last_line}",
                    code="process-exited",
                )


def _build_launcher_command(*arguments: str) -> list[str]:
    return [sys.executable, "-c", LAUNCHER_SCRIPT, *arguments]


def run_on_local_cluster(
    manifest: StudyManifest,
    settings_by_site: Mapping[str, SiteSettings],
    run_directory: Path,
    status_callback: StatusCallback,
) -> StudyResults:
    """Run or resume a study, with the state of all processes under `run_directory`."""
    with lock_directory(run_directory / "sites"), LocalCluster(run_directory) as cluster:
        cluster.set_up_server()
        cluster.start_server()
        for name, settings in assign_devices(settings_by_site).items():
            cluster.set_up_site(name, settings)
            cluster.start_site(name)
        return wait_for_results(
            cluster, cluster.start_study(manifest, run_directory), status_callback
        )


def wait_for_results(
    cluster: LocalCluster, job: RunJob, status_callback: StatusCallback
) -> StudyResults:
    """Wait for `job`, approving its study at each site where approval is pending."""

    def handle_status(status: RunStatus) -> None:
        cluster.raise_if_process_exited()
        for state_directory in map(cluster.get_site_directory, job.manifest.sites):
            if find_pending_study(state_directory):
                cluster.run_command("client", "approve", "--yes", "--folder", state_directory)
        status_callback(status)

    return wait_for_job(job, handle_status, lambda blocker: cluster.raise_if_process_exited())
