"""A real coordinator and real sites, as threads of the test's process, over TLS on loopback."""

import os
import socket
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from flwr.app import Message
from flwr.clientapp import ClientApp

from fedrt.client.deployment import join
from fedrt.client.deployment.agent import run_agent
from fedrt.client.deployment.state import KEY_FILE, ClientStatus, check_study_approval
from fedrt.server.deployment import site_registry
from fedrt.server.deployment.certificates import create_server_ssl_context, initialize_coordinator
from fedrt.server.deployment.jobs import build_manifest, submit_job
from fedrt.server.deployment.state import SPOOL_DIRECTORY, RunJob, ServerStatus
from fedrt.shared.config.plan import GeometrySummary, HardwareSummary
from fedrt.shared.errors import ErrorCode
from fedrt.shared.model.weights import serialize_weights
from fedrt.shared.schema import messages
from fedrt.shared.schema.serialization import MESSAGE_TYPE, parse_request, serialize_message
from fedrt.shared.transport.broker import MessageBroker
from fedrt.shared.transport.fleet_client import FleetClient
from fedrt.shared.transport.fleet_server import FleetServer, run_fleet_server
from fedrt.shared.transport.objects import set_coordinator_identity
from fedrt.shared.transport.tls import create_client_ssl_context, load_private_key

RUN_ID = "0123456789abcdef"


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.02)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class DeploymentFixture(ExitStack):
    def __init__(self, base_directory, monkeypatch):
        super().__init__()
        self.base_directory, self.server_directory = base_directory, base_directory / "server"
        self.data_directory = base_directory / "scans"
        self.data_directory.mkdir()
        self.run_directory = base_directory / "run"
        self.coordinator = initialize_coordinator(
            self.server_directory, f"127.0.0.1:{find_free_port()}"
        )
        self.ssl_context = create_client_ssl_context(self.coordinator.authority)
        self.connection_errors = []
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("fedrt.shared.transport.broker.LONG_POLL_TIMEOUT_S", 0.1)
        monkeypatch.setattr("fedrt.shared.transport.fleet_client.RETRY_INTERVAL_S", 0.05)
        monkeypatch.setattr("fedrt.client.deployment.agent.RETRY_INTERVAL_S", 0.05)
        monkeypatch.setattr("fedrt.server.orchestration.rpc.RESEND_DELAY_S", 0.05)

    def join_site(self, site_name, *, admit=True):
        request = join.join_federation(
            self.get_site_directory(site_name),
            site_registry.invite_site(self.server_directory, site_name),
            self.data_directory,
        )
        if admit:
            site_registry.admit_site(self.server_directory, request)
        return request

    def get_site_directory(self, site_name):
        return self.base_directory / site_name

    def load_site_key(self, site_name):
        return load_private_key(self.get_site_directory(site_name) / KEY_FILE)

    def create_fleet_client(self, site_name):
        client = FleetClient(
            self.coordinator.url,
            self.ssl_context,
            self.load_site_key(site_name),
            self.connection_errors.append,
        )
        self.callback(client.close)
        return client

    def start_fleet_server(self, *sites):
        """Start only the transport. The test acts as the study, through the returned broker."""
        broker = MessageBroker(self.server_directory / SPOOL_DIRECTORY)
        broker.start_run(RUN_ID, sites)
        set_coordinator_identity(broker.flower_run_id)
        fleet_server = FleetServer(
            broker,
            lambda: (
                site_registry.SiteRegistry.from_directory(self.server_directory).site_names_by_key
            ),
        )
        listener = self.enter_context(socket.create_server(("127.0.0.1", self.coordinator.port)))
        self.enter_context(
            run_fleet_server(
                fleet_server, listener, create_server_ssl_context(self.server_directory)
            )
        )
        self.callback(broker.close)
        return broker

    @contextmanager
    def run_coordinator(self, port=None):
        from fedrt.server.deployment.daemon import run_coordinator

        with _run_in_thread(
            lambda stop_event: run_coordinator(self.server_directory, "127.0.0.1", stop_event, port)
        ):
            wait_until(lambda: self.read_server_status().is_running)
            yield

    def run_site_agent(self, site_name, app_factory=None):
        return _run_in_thread(
            lambda stop_event: run_agent(
                self.get_site_directory(site_name), stop_event, app_factory or make_stub_app
            )
        )

    def submit_study(self, study, run_directory, *, dropped_sites=(), **options):
        manifest = build_manifest(self.server_directory, study, run_directory, **options)
        return submit_job(self.server_directory, manifest, run_directory, dropped_sites)

    def read_server_status(self):
        return ServerStatus.load_or_default(self.server_directory)

    def read_site_status(self, site_name):
        return ClientStatus.load_or_default(self.get_site_directory(site_name))


@contextmanager
def _run_in_thread(target):
    stop_event = threading.Event()
    thread = threading.Thread(target=target, args=(stop_event,))
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def send_summary_request(broker, site, weights=None, content=None):
    content = content or serialize_message(messages.SummarizeScores(run=RUN_ID), weights)
    return broker.send_request(Message(content, broker.get_node_id(site), MESSAGE_TYPE))


def collect_replies(broker, *message_ids):
    return list(broker.iter_replies(message_ids, lambda site, reply: True))


def make_stub_app(state_directory):
    """Make a site without torch, controlled by marker files in `state_directory`.

    `busy` blocks training, `crash` kills the worker, and `fail` holds an error code to reply with.
    """
    app = ClientApp()
    (state_directory / "worker.pid").write_text(str(os.getpid()))

    def build_reply(request, weights):
        if (state_directory / "fail").exists():
            return messages.ErrorReply(code=(state_directory / "fail").read_text()), None
        # Read the manifest from the job file, so that the stub needs no enrollment state.
        job = RunJob.from_directory(state_directory.parent / "server")
        if job and not check_study_approval(
            state_directory, False, job.manifest, state_directory.name
        ):
            return messages.ErrorReply(code=ErrorCode.NOT_APPROVED), None
        match request:
            case messages.EnrollSite():
                geometry = GeometrySummary(spacing_mm=(2, 1, 1), extent_mm=(300, 500, 500))
                fields = {
                    "structures": ["X"],
                    "geometry": geometry,
                    "hardware": HardwareSummary(kind="cpu"),
                }
                return messages.EnrolledSite(n_patients=9, n_scans=9, **fields), None
            case messages.InitializeWeights():
                return messages.DoneReply(), serialize_weights({"w": np.zeros(3, np.float32)})
            case messages.TrainRound():
                wait_until(lambda: not (state_directory / "busy").exists())
                counts = {"n_patients": 9, "n_validation_patients": 0, "steps": 1, "samples": 1}
                return messages.TrainedRound(is_finite=True, loss=None, **counts), weights
        return messages.DoneReply(), None

    @app.train()
    def handle_message(message, context):
        if (state_directory / "crash").exists():
            os.kill(os.getpid(), 9)
        return Message(serialize_message(*build_reply(*parse_request(message))), reply_to=message)

    return app


@pytest.fixture
def deployment(tmp_path, monkeypatch):
    with DeploymentFixture(tmp_path, monkeypatch) as fixture:
        yield fixture
