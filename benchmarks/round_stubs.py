"""A real coordinator and real sites that sleep in place of training, for the round benchmarks."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import Message
from flwr.clientapp import ClientApp

from fedrt.client.config import SiteSettings
from fedrt.client.deployment.agent import run_agent
from fedrt.server.app import create_server_app
from fedrt.server.deployment.jobs import submit_job
from fedrt.server.deployment.state import ServerStatus
from fedrt.server.state.run_store import RunStore
from fedrt.shared.config.plan import GeometrySummary, HardwareSummary
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.cpu import count_available_cores
from fedrt.shared.daemon import configure_logging, install_stop_signal_handlers
from fedrt.shared.errors import FedrtError
from fedrt.shared.model.weights import (
    cast_kernels,
    deserialize_weights,
    encode_update,
    serialize_weights,
    upcast_to_float32,
)
from fedrt.shared.schema import messages
from fedrt.shared.schema.serialization import parse_request, serialize_message
from fedrt.simulations.grid import InProcessGrid, InProcessNode, create_node_context
from fedrt.simulations.local_cluster import LocalCluster

TENSOR_COUNT = 60
TIMES_FILE = "times.txt"  # when each round of training began at a site


def compute_tensor_size(megabytes):
    return round(megabytes * 1e6 / 4 / TENSOR_COUNT)


def make_random_weights(megabytes):
    rng, size = np.random.default_rng(0), compute_tensor_size(megabytes)
    return {f"layer{i}": rng.standard_normal((1, size), np.float32) for i in range(TENSOR_COUNT)}


def make_stub_app(megabytes, train_s, directory):
    app, rng, transfer = ClientApp(), np.random.default_rng(), None
    noise = rng.standard_normal(compute_tensor_size(megabytes) + 1000, np.float32) / 100

    def handle_request(request, weights):
        nonlocal transfer
        match request:
            case messages.EnrollSite():
                study = request.manifest.study
                transfer = study.training.transfer
                enrolled = messages.EnrolledSite(
                    n_patients=20,
                    n_scans=20,
                    structures=study.structures,
                    geometry=GeometrySummary(spacing_mm=(2, 1, 1), extent_mm=(300, 500, 500)),
                    hardware=HardwareSummary(kind="cpu"),
                )
                return enrolled, None
            case messages.InitializeWeights():
                return messages.DoneReply(), serialize_weights(
                    cast_kernels(make_random_weights(megabytes), transfer)
                )
            case messages.TrainRound():
                with (directory / TIMES_FILE).open("a") as times:
                    print(time.time(), file=times)
                time.sleep(train_s)
                # Every update differs, or equal chunks would be sent only once.
                received = deserialize_weights(weights)
                perturbed = {
                    name: upcast_to_float32(array) + noise[rng.integers(1000) :][: array.size]
                    for name, array in received.items()
                }
                trained = messages.TrainedRound(
                    n_patients=20,
                    n_validation_patients=0,
                    steps=1,
                    samples=2,
                    is_finite=True,
                    loss=1,
                )
                return trained, serialize_weights(encode_update(perturbed, received))
        return messages.DoneReply(), None

    @app.train()
    def handle_message(message, context):
        return Message(
            serialize_message(*handle_request(*parse_request(message))), reply_to=message
        )

    return app


@contextmanager
def start_stub_cluster(scratch_directory, site_count, megabytes, train_s=0.0):
    with LocalCluster(scratch_directory) as cluster:
        cluster.set_up_server()
        cluster.start_server()
        for index in range(site_count):
            cluster.set_up_site(f"site-{index}", SiteSettings())
            command = [sys.executable, __file__, str(megabytes), str(train_s)]
            cluster.start_process(cluster.get_site_directory(f"site-{index}"), command)
        yield cluster


def create_run_store(run_directory, site_count, rounds, arms, transfer):
    """Create the store of a `multi-site` study with `arms` folds left to train."""
    training = {"rounds": rounds + 1, "transfer": transfer}  # one more keeps scoring out of it
    study = Study(
        structures=["X"], strategies=["multi-site"], folds=max(2, arms), training=training
    )
    store = RunStore.open(
        run_directory,
        StudyManifest(study=study, sites=[f"site-{index}" for index in range(site_count)]),
    )
    for arm in store.list_active_arms()[arms:]:  # a study has two folds at least
        finished = {"rounds_done": rounds + 1, "scored": True}
        store.commit_record(store.load_arm_record(arm).model_copy(update=finished))
    return store


def simulate_rounds(
    scratch_directory,
    site_count,
    megabytes,
    *,
    rounds,
    transfer="float16",
    watch=lambda status: None,
):
    """Run one arm in this process, and return the start time of each round."""
    store = create_run_store(scratch_directory / "run", site_count, rounds, 1, transfer)
    workers, nodes = ThreadPoolExecutor(count_available_cores()), {}
    for index, site in enumerate(store.active_sites, 2):
        (scratch_directory / site).mkdir()
        nodes[index] = InProcessNode(make_stub_app(megabytes, 0, scratch_directory / site), workers)
    app = create_server_app(
        store, dict(zip(store.active_sites, nodes, strict=True)), watch, poll_interval_s=0.002
    )
    # Stubs have no scores, so the run ends when it asks for their summaries.
    with closing(InProcessGrid(nodes)) as grid, suppress(FedrtError):
        app(grid, create_node_context(1))
    starts = np.loadtxt(scratch_directory / "site-0" / TIMES_FILE)
    assert len(starts) == rounds + 1
    return starts


def iter_deployed_rounds(cluster, site_count, *, rounds, arms, transfer="float16"):
    """Run a deployed study, and yield the completed round count several times per second."""
    run_directory = cluster.cluster_directory / "run"
    cluster.wait_for_server()
    submit_job(
        cluster.server_directory,
        create_run_store(run_directory, site_count, rounds, arms, transfer).run.manifest,
        run_directory,
    )
    completed_rounds = 0
    while completed_rounds < rounds * arms:
        time.sleep(0.2)
        cluster.raise_if_process_exited()
        state = ServerStatus.load_or_default(cluster.server_directory).study
        if state and state.progress:
            completed_rounds = sum(
                min(rounds, arm.rounds_done) for arm in state.progress.arms[:arms]
            )
        if completed_rounds < rounds * arms and state and state.error:
            sys.exit(state.error)
        yield completed_rounds


def read_round_start_times(cluster, site):
    return np.loadtxt(cluster.get_site_directory(site) / TIMES_FILE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("megabytes", type=float)
    parser.add_argument("train_s", type=float)
    parser.add_argument("--folder", dest="state_directory", type=Path)
    options = parser.parse_args()
    configure_logging(options.state_directory / "connection.log")
    make_app = partial(make_stub_app, options.megabytes, options.train_s)
    run_agent(options.state_directory, install_stop_signal_handlers(), make_app)
