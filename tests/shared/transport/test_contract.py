"""Contract tests against Flower's client and server, which fail if its internals change."""

import ast
from pathlib import Path
from types import SimpleNamespace

from flwr.app import Message
from flwr.proto import fleet_pb2
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.inflatable.inflatable_utils import (
    pull_and_inflate_object_from_tree,
    push_objects,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.supernode.fleet_http_connection import http_request_response
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

import fedrt
from fedrt.shared.schema.messages import DoneReply
from fedrt.shared.schema.serialization import parse_reply, parse_request, serialize_message
from fedrt.shared.transport import protocol
from fedrt.shared.transport.objects import set_message_id
from tests.deployment.fixtures import collect_replies, send_summary_request


def test_routes_match_flower():
    assert {
        path: PROTOBUF_REQUEST_TYPES["POST", path]
        for path in protocol.PATHS_BY_REQUEST_TYPE.values()
    } == {path: request_type for request_type, path in protocol.PATHS_BY_REQUEST_TYPE.items()}


def test_flower_accepts_the_signed_headers(deployment):
    deployment.join_site("a")
    key = deployment.load_site_key("a")
    request = fleet_pb2.ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()))
    state = SimpleNamespace(protobuf_request=request)
    assert (
        authenticate_node(SimpleNamespace(headers=protocol.create_signed_headers(key), state=state))
        is None
    )


def test_stock_supernode_connection_works_with_the_version_header(deployment, monkeypatch):
    original_intercept = NodeAuthHttpInterceptor.intercept

    def add_version_header(self, context, call_next):
        context.request.headers[protocol.VERSION_HEADER] = fedrt.__version__
        return original_intercept(self, context, call_next)

    monkeypatch.setattr(NodeAuthHttpInterceptor, "intercept", add_version_header)
    monkeypatch.setattr("flwr.supercore.heartbeat.HeartbeatSender.start", lambda self: None)
    deployment.join_site("a")
    broker, key = deployment.start_fleet_server("a"), deployment.load_site_key("a")
    message_id = send_summary_request(broker, "a", b"down")
    address, ca_certificate = (
        f"127.0.0.1:{deployment.coordinator.port}",
        deployment.coordinator.authority.encode(),
    )
    with http_request_response(
        address, False, ca_certificate, (key, key.public_key())
    ) as connection:
        _, receive, send, _, _, pull, push, confirm = connection
        header, tree = receive()
        run_id = header.metadata.run_id
        request = pull_and_inflate_object_from_tree(
            tree,
            lambda object_id: pull(run_id, object_id),
            lambda object_id: confirm(run_id, object_id),
        )
        reply = Message(
            serialize_message(DoneReply(), parse_request(request)[1] + b" and up"), reply_to=header
        )
        set_message_id(reply, reply.object_id)
        _, session = send(reply, get_object_tree(reply), 0.0)
        push_objects(
            get_all_nested_objects(reply),
            lambda object_id, data: push(run_id, session, object_id, data),
        )
    assert parse_reply(*collect_replies(broker, message_id)) == (DoneReply(), b"down and up")


def test_only_the_adapter_imports_flowers_private_modules():
    package_directory, imported_modules = Path(fedrt.__file__).parent, set()
    for path in set(package_directory.rglob("*.py")) - set(
        package_directory.glob("shared/transport/*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported_modules.add(node.module)
            elif isinstance(node, ast.Import):
                imported_modules.update(alias.name for alias in node.names)
    flower_modules = {module for module in imported_modules if module.partition(".")[0] == "flwr"}
    assert flower_modules == {"flwr.app", "flwr.clientapp", "flwr.serverapp"}
