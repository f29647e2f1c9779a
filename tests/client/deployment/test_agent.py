"""A real site agent, whose worker runs a stub ClientApp."""

import os
import select
import socket
import socketserver
import threading

from flwr.proto import fleet_pb2

from fedrt.client.config import SITE_FILE
from fedrt.client.deployment import approval
from fedrt.client.deployment.agent import validate_site_setup
from fedrt.client.deployment.state import find_pending_study
from fedrt.client.privacy.audit import AUDIT_FILE, read_audit_log
from fedrt.server.deployment import site_registry
from fedrt.server.deployment.jobs import stop_study, wait_for_job
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.errors import ERROR_CODE_DESCRIPTIONS, ErrorCode
from fedrt.shared.transport.fleet_client import CoordinatorUnreachableError, FleetClient
from tests.deployment.fixtures import collect_replies, send_summary_request, wait_until
from tests.errors import raises_code

STUDY = Study(structures=["X"], strategies=["multi-site"], folds=2)


def is_process_alive(pid_file):
    try:
        os.kill(int(pid_file.read_text()), 0)
    except ProcessLookupError:
        return False
    return True


def test_study_waits_for_approval_and_stop_withdrawal_and_revocation_kill_the_worker(deployment):
    deployment.join_site("a")
    state_directory, run_directory = deployment.get_site_directory("a"), deployment.run_directory
    (state_directory / "busy").touch()

    def assert_worker_exits_after(action):
        wait_until(lambda: deployment.read_site_status("a").task.startswith("train"))
        assert is_process_alive(state_directory / "worker.pid")
        old_pid_file = deployment.base_directory / "old.pid"
        old_pid_file.write_text((state_directory / "worker.pid").read_text())
        action()
        wait_until(
            lambda: (
                not (
                    is_process_alive(old_pid_file)
                    or deployment.read_site_status("a").task.startswith("train")
                )
            ),
            30,
        )

    def approve_pending_study():
        wait_until(
            lambda: (
                deployment.read_server_status().sites[0].problem
                == ERROR_CODE_DESCRIPTIONS[ErrorCode.NOT_APPROVED]
            )
        )
        approval.approve_study(state_directory, find_pending_study(state_directory))

    with deployment.run_coordinator(), deployment.run_site_agent("a"):
        deployment.submit_study(STUDY, run_directory)
        approve_pending_study()
        assert_worker_exits_after(lambda: stop_study(run_directory))
        deployment.submit_study(STUDY, run_directory)
        assert_worker_exits_after(lambda: approval.withdraw_from_studies(state_directory))
        approve_pending_study()
        assert_worker_exits_after(
            lambda: site_registry.revoke_site(deployment.server_directory, "a")
        )
        wait_until(lambda: "revoked" in (deployment.read_site_status("a").connection_error or ""))


def test_stopped_study_no_longer_awaits_approval(deployment):
    deployment.join_site("a")
    with deployment.run_coordinator(), deployment.run_site_agent("a"):
        deployment.submit_study(STUDY, deployment.run_directory)
        wait_until(lambda: find_pending_study(deployment.get_site_directory("a")))
        stop_study(deployment.run_directory)
        wait_until(lambda: not find_pending_study(deployment.get_site_directory("a")), 20)


def test_withdrawal_cancels_a_pending_upload(deployment, monkeypatch):
    post_request, sender_threads = FleetClient._post_request, []

    def fail_uploads(self, request, *arguments, **options):
        if isinstance(request, fleet_pb2.PushMessagesRequest):
            sender_threads.append(threading.current_thread())
            raise CoordinatorUnreachableError("connection reset")
        return post_request(self, request, *arguments, **options)

    monkeypatch.setattr(FleetClient, "_post_request", fail_uploads)
    deployment.join_site("a")
    broker, state_directory = deployment.start_fleet_server("a"), deployment.get_site_directory("a")
    approval.approve_study(state_directory, StudyManifest(study=STUDY, sites=("a",)))
    with deployment.run_site_agent("a"):
        message_id = send_summary_request(broker, "a")
        sender = wait_until(lambda: sender_threads)[0]
        approval.withdraw_from_studies(state_directory)
        wait_until(lambda: not sender.is_alive(), 10)
        assert wait_until(lambda: collect_replies(broker, message_id))[0].has_error()


def test_missing_gpu_is_reported_at_startup(deployment):
    deployment.join_site("a")
    settings_path = deployment.get_site_directory("a") / SITE_FILE
    settings_path.write_text(settings_path.read_text().replace('"auto"', '"cuda:99"'))
    with raises_code("gpu-not-found", match="cuda:99"):
        validate_site_setup(deployment.get_site_directory("a"))


def test_repeated_worker_crash_is_reported_and_audited(deployment):
    deployment.join_site("a")
    (deployment.base_directory / "a/crash").touch()
    with (
        deployment.run_coordinator(),
        deployment.run_site_agent("a"),
        raises_code("study-failed", match=f"a {ERROR_CODE_DESCRIPTIONS[ErrorCode.OUT_OF_MEMORY]}"),
    ):
        wait_for_job(
            deployment.submit_study(STUDY, deployment.run_directory),
            lambda status: None,
            print,
        )
    (entry,) = read_audit_log(deployment.get_site_directory("a") / AUDIT_FILE)
    assert entry.reply == {"kind": "failed", "code": "out-of-memory"}


def test_oversized_reply_fails_the_study_but_not_the_site(deployment, monkeypatch):
    deployment.join_site("a")
    with deployment.run_coordinator(), deployment.run_site_agent("a"):
        job = deployment.submit_study(STUDY, deployment.run_directory)
        wait_until(lambda: find_pending_study(deployment.get_site_directory("a")))
        monkeypatch.setattr("fedrt.shared.schema.serialization.MAX_WEIGHT_BYTES", 1)
        approval.approve_study(deployment.get_site_directory("a"), job.manifest)
        assert "Site a sent a malformed" in wait_until(
            lambda: deployment.read_server_status().study.error
        )
        assert deployment.read_site_status("a").is_running


def test_site_connects_through_an_https_proxy(deployment, monkeypatch):
    connect_requests = []

    class TunnelHandler(socketserver.BaseRequestHandler):
        def handle(self):
            connect_requests.append(self.request.recv(4096).split()[:2])
            with socket.create_connection(("127.0.0.1", deployment.coordinator.port)) as upstream:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                peer_by_socket = {self.request: upstream, upstream: self.request}
                while data := (readable_socket := select.select(peer_by_socket, [], [])[0][0]).recv(
                    65536
                ):
                    peer_by_socket[readable_socket].sendall(data)

    deployment.join_site("a")
    broker = deployment.start_fleet_server("a")
    proxy = deployment.enter_context(
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), TunnelHandler)
    )
    proxy.daemon_threads = True
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    deployment.callback(proxy.shutdown)
    for name in ("no_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "[::1],fd00::/8")
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.server_address[1]}")
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.server_address[1]}")
    with deployment.run_site_agent("a"):
        message_id = send_summary_request(broker, "a")
        assert wait_until(lambda: collect_replies(broker, message_id))[0].has_content()
    assert connect_requests[0] == [b"CONNECT", f"127.0.0.1:{deployment.coordinator.port}".encode()]
