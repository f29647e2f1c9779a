"""Routing, authentication and resource limits of the coordinator's HTTP server."""

import socket
from datetime import datetime, timedelta

import httpx
import pytest
from flwr.proto import fleet_pb2
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

from fedrt import __version__
from fedrt.server.deployment import site_registry
from fedrt.shared.transport import protocol
from fedrt.shared.transport.fleet_server import MAX_CONCURRENT_REQUESTS_PER_SITE
from tests.deployment.fixtures import send_summary_request, wait_until
from tests.errors import raises_code

ACTIVATE_PATH = protocol.PATHS_BY_REQUEST_TYPE[fleet_pb2.ActivateNodeRequest]
PULL_PATH = protocol.PATHS_BY_REQUEST_TYPE[fleet_pb2.PullMessagesRequest]


def make_headers(deployment, name):
    return protocol.create_signed_headers(deployment.load_site_key(name)) | {
        protocol.VERSION_HEADER: __version__
    }


def create_http_client(deployment):
    return deployment.enter_context(
        httpx.Client(base_url=deployment.coordinator.url, verify=deployment.ssl_context)
    )


def open_tls_connection(deployment):
    tcp_socket = socket.create_connection(("127.0.0.1", deployment.coordinator.port), timeout=20)
    return deployment.enter_context(
        deployment.ssl_context.wrap_socket(tcp_socket, server_hostname="127.0.0.1")
    )


def test_only_fleet_routes_exist_even_for_an_admitted_site(deployment):
    deployment.join_site("a")
    deployment.start_fleet_server("a")
    excluded_paths = {path for _, path in PROTOBUF_REQUEST_TYPES} - set(
        protocol.PATHS_BY_REQUEST_TYPE.values()
    )
    assert {
        "/v1/control/start-run",
        "/v1/control/register-node",
        "/v1/fleet/get-fab",
    } < excluded_paths
    client, headers = create_http_client(deployment), make_headers(deployment, "a")
    for path in (*excluded_paths, "/docs", "/health", "/v1/fleet/%2e%2e/control/start-run"):
        assert client.post(path, headers=headers).status_code == 404, path
    assert client.get(PULL_PATH, headers=headers).status_code == 404
    assert client.post("/v1/fleet/activate-node", headers=headers).status_code == 200


def test_unknown_key_is_rejected_until_admitted(deployment):
    request = deployment.join_site("a", admit=False)
    deployment.start_fleet_server("a")
    with raises_code("site-not-admitted"):
        deployment.create_fleet_client("a").activate_node()
    site_registry.admit_site(deployment.server_directory, request)
    deployment.create_fleet_client("a").activate_node()


def test_revoked_key_is_rejected_at_its_next_request(deployment):
    deployment.join_site("a")
    broker, client = deployment.start_fleet_server("a"), deployment.create_fleet_client("a")
    client.activate_node()
    send_summary_request(broker, "a")
    site_registry.revoke_site(deployment.server_directory, "a")
    with raises_code("site-not-admitted"):
        client.receive_request()


def test_signature_from_another_key_is_rejected(deployment):
    deployment.join_site("a"), deployment.join_site("b")
    deployment.start_fleet_server("a")
    mismatched_headers = make_headers(deployment, "b") | {
        "flwr-public-key": make_headers(deployment, "a")["flwr-public-key"]
    }
    assert (
        create_http_client(deployment)
        .post("/v1/fleet/activate-node", headers=mismatched_headers)
        .status_code
        == 401
    )


def test_site_cannot_pull_as_another_node(deployment):
    deployment.join_site("a"), deployment.join_site("b")
    broker = deployment.start_fleet_server("a", "b")
    send_summary_request(broker, "a")
    request = fleet_pb2.PullMessagesRequest(node={"node_id": broker.get_node_id("a")})
    response = create_http_client(deployment).post(
        PULL_PATH, headers=make_headers(deployment, "b"), content=request.SerializeToString()
    )
    assert (response.status_code, response.content) == (401, b"")


@pytest.mark.parametrize(
    ("minutes", "expected_text"), [(7, "7 minutes ahead"), (-60, "60 minutes behind")]
)
def test_large_clock_skew_is_reported(deployment, monkeypatch, minutes, expected_text):
    deployment.join_site("a")
    deployment.start_fleet_server("a")
    skew_site_clock(monkeypatch, minutes)
    with raises_code("clock-skew", match=expected_text):
        deployment.create_fleet_client("a").activate_node()


def test_small_clock_skew_is_accepted(deployment, monkeypatch):
    deployment.join_site("a")
    broker, client = deployment.start_fleet_server("a"), deployment.create_fleet_client("a")
    skew_site_clock(monkeypatch, 4)
    client.activate_node()
    send_summary_request(broker, "a")
    assert client.receive_request()


def skew_site_clock(monkeypatch, minutes):
    """Shift only the site's clock by `minutes`."""
    create_signed_headers, offset = protocol.create_signed_headers, timedelta(minutes=minutes)

    class SkewedDatetime(datetime):
        @classmethod
        def now(cls, tz):
            return datetime.now(tz) + offset

    def create_skewed_headers(key):
        with monkeypatch.context() as patch:
            patch.setattr(protocol, "datetime", SkewedDatetime)
            return create_signed_headers(key)

    class SkewedTime:
        @staticmethod
        def time():
            return (datetime.now() + offset).timestamp()

    monkeypatch.setattr(protocol, "create_signed_headers", create_skewed_headers)
    monkeypatch.setattr("fedrt.shared.transport.fleet_client.time", SkewedTime)


def test_version_mismatch_is_rejected(deployment, monkeypatch):
    deployment.join_site("a")
    deployment.start_fleet_server("a")
    monkeypatch.setattr("fedrt.shared.transport.fleet_client.__version__", "0.0.1")
    with raises_code("version-mismatch", match=f"'{__version__}'.*'0.0.1'"):
        deployment.create_fleet_client("a").activate_node()


def test_unauthenticated_request_is_rejected_before_its_body_is_read(deployment):
    deployment.start_fleet_server()
    connection = open_tls_connection(deployment)
    connection.sendall(
        f"POST {PULL_PATH} HTTP/1.1\r\nhost: x\r\ncontent-length: 9999999\r\n\r\n".encode()
    )
    assert connection.recv(4096).startswith(b"HTTP/1.1 401")


def test_idle_connection_is_closed(deployment, monkeypatch):
    monkeypatch.setattr("fedrt.shared.transport.fleet_server.HEADER_TIMEOUT_S", 0.1)
    deployment.start_fleet_server()
    assert open_tls_connection(deployment).recv(1) == b""


def test_connection_without_a_tls_handshake_is_closed(deployment, monkeypatch):
    monkeypatch.setattr("fedrt.shared.transport.fleet_server.HEADER_TIMEOUT_S", 0.1)
    deployment.start_fleet_server()
    with socket.create_connection(("127.0.0.1", deployment.coordinator.port), 10) as connection:
        assert connection.recv(1) == b""


def test_oversized_and_malformed_bodies_are_rejected(deployment, monkeypatch):
    deployment.join_site("a")
    deployment.start_fleet_server("a")
    monkeypatch.setattr(protocol, "MAX_BODY_BYTES", 1000)
    client, headers = create_http_client(deployment), make_headers(deployment, "a")
    assert client.post(PULL_PATH, headers=headers, content=b"\xff" * 1001).status_code == 413
    assert client.post(PULL_PATH, headers=headers, content=b"\xff" * 1000).status_code == 400


def test_concurrency_limit_applies_per_site(deployment):
    deployment.join_site("a"), deployment.join_site("b")
    deployment.start_fleet_server("a", "b")
    header_lines = "".join(
        f"{name}: {value}\r\n" for name, value in make_headers(deployment, "a").items()
    )
    for _ in range(MAX_CONCURRENT_REQUESTS_PER_SITE):
        raw_request = (
            f"POST {PULL_PATH} HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n{header_lines}\r\n"
        )
        open_tls_connection(deployment).sendall(raw_request.encode())
    wait_until(
        lambda: (
            create_http_client(deployment)
            .post(ACTIVATE_PATH, headers=make_headers(deployment, "a"))
            .status_code
            == 429
        )
    )
    assert (
        create_http_client(deployment)
        .post(ACTIVATE_PATH, headers=make_headers(deployment, "b"))
        .status_code
        == 200
    )
