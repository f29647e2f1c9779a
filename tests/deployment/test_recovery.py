"""A study that survives a kill on each side and a network outage, in network namespaces."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedrt.client.deployment.state import ClientStatus
from fedrt.server.deployment.state import ServerStatus
from fedrt.simulations.in_process import run_in_process
from fedrt.simulations.local_cluster import LocalCluster, wait_for_results
from tests.deployment.fixtures import wait_until
from tests.deployment.marked_sites import SITE_NAMES, make_tiny_manifest, write_marked_sites

pytestmark = pytest.mark.slow

COORDINATOR_ADDRESS = "10.77.0.1"
OUTAGE_DURATION_S = 90


def run_command(*command):
    subprocess.run(" ".join(command).split(), check=True)


@pytest.fixture
def command_prefixes():
    """Command prefixes for the namespaces of the coordinator and two sites, on one bridge."""
    if not (os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables")
    coordinator_namespace, *site_namespaces = namespaces = [
        f"fedrt-{os.getpid()}-{index}" for index in range(3)
    ]
    try:
        for namespace in namespaces:
            run_command(f"ip netns add {namespace}")
            run_command(f"ip -n {namespace} link set lo up")
        run_command(f"ip -n {coordinator_namespace} link add hub up type bridge")
        run_command(f"ip -n {coordinator_namespace} address add {COORDINATOR_ADDRESS}/24 dev hub")
        for index, namespace in enumerate(site_namespaces, 2):
            run_command(
                f"ip -n {coordinator_namespace} link add to{index} master hub up",
                f"type veth peer wan netns {namespace}",
            )
            run_command(f"ip -n {namespace} address add 10.77.0.{index}/24 dev wan")
            run_command(f"ip -n {namespace} link set wan up")
        yield [("ip", "netns", "exec", namespace) for namespace in namespaces]
    finally:
        for namespace in namespaces:
            subprocess.run(["ip", "netns", "delete", namespace])


class NamespacedCluster(LocalCluster):
    """Starts the coordinator and each site with its entry of `command_prefixes`."""

    def __init__(self, cluster_directory, command_prefixes):
        super().__init__(cluster_directory, COORDINATOR_ADDRESS)
        directories = [self.server_directory, *map(self.get_site_directory, SITE_NAMES)]
        self._prefix_by_directory = dict(zip(directories, command_prefixes, strict=True))

    def start_process(self, state_directory, command):
        prefix = self._prefix_by_directory[state_directory]
        super().start_process(state_directory, [*prefix, *command])


def test_interrupted_study_matches_an_uninterrupted_run(command_prefixes, tmp_path):
    settings, manifest = write_marked_sites(tmp_path), make_tiny_manifest(rounds=8, local_steps=30)
    (north, south), run_directory = SITE_NAMES, tmp_path / "interrupted"

    def read_progress():
        job_status = ServerStatus.load_or_default(cluster.server_directory).study
        return job_status and job_status.progress

    def count_completed_rounds():
        return sum(arm.rounds_done for arm in read_progress().arms) if read_progress() else 0

    def wait_until_training(site):
        target_round_count = count_completed_rounds() + 4
        wait_until(lambda: count_completed_rounds() >= target_round_count, 300)
        wait_until(
            lambda: ClientStatus.load_or_default(cluster.get_site_directory(site)).task.startswith(
                "train"
            )
        )

    def kill_process(state_directory):
        process = cluster.processes.pop(state_directory)
        process.kill()
        process.communicate()

    with (
        ThreadPoolExecutor(1) as executor,
        NamespacedCluster(run_directory, command_prefixes) as cluster,
    ):
        cluster.set_up_server()
        cluster.start_server()
        for name in SITE_NAMES:
            cluster.set_up_site(name, settings[name])
            cluster.start_site(name)
        results = executor.submit(
            wait_for_results, cluster, cluster.start_study(manifest, run_directory), id
        )

        wait_until_training(north)
        kill_process(cluster.get_site_directory(north))
        cluster.start_site(north)

        wait_until_training(north)
        round_count_before = count_completed_rounds()
        kill_process(cluster.server_directory)
        cluster.start_server()
        killed_at = time.time()
        wait_until(
            lambda: (
                ServerStatus.load_or_default(cluster.server_directory).written_at > killed_at
                and read_progress()
            )
        )
        assert count_completed_rounds() >= round_count_before

        wait_until_training(south)
        run_command(*command_prefixes[2], "nft add table inet cut")
        for hook in ("input", "output"):
            chain = f"{{ type filter hook {hook} priority 0 ; policy drop ; }}"
            run_command(*command_prefixes[2], f"nft add chain inet cut {hook} {chain}")
        time.sleep(OUTAGE_DURATION_S)
        status_text = cluster.run_command("server", "status", "--folder", cluster.server_directory)
        assert f"{south} is not connected" in status_text
        assert f"Waiting for: {south}\n" in status_text
        run_command(*command_prefixes[2], "nft delete table inet cut")

        assert results.result(600) == run_in_process(manifest, settings, tmp_path / "uninterrupted")
    assert (run_directory / "scores.csv").read_text() == (
        tmp_path / "uninterrupted/scores.csv"
    ).read_text()
