"""The broker reports every lost request, isolates sites, and releases its resources."""

import os
import threading
import time
import tracemalloc
from collections.abc import Sized
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from flwr.app import Message
from flwr.proto import fleet_pb2, message_pb2

from fedrt.shared.schema.messages import DoneReply
from fedrt.shared.schema.serialization import parse_reply, parse_request, serialize_message
from fedrt.shared.transport import objects, protocol
from fedrt.shared.transport.fleet_client import (
    CoordinatorUnreachableError,
    FleetClient,
    SessionResetError,
)
from fedrt.shared.transport.objects import set_coordinator_identity
from tests.deployment.fixtures import RUN_ID, collect_replies, send_summary_request, wait_until
from tests.errors import raises_code

THREE_CHUNK_BYTES = 2 * protocol.CHUNK_BYTES + 5


@pytest.fixture
def broker_and_client(deployment):
    deployment.join_site("a")
    broker, client = deployment.start_fleet_server("a", "b"), deployment.create_fleet_client("a")
    client.activate_node()
    return broker, client


def make_done_reply(request, weights=None):
    return Message(serialize_message(DoneReply(), weights), reply_to=request)


def test_weights_round_trip_and_leave_no_state(broker_and_client):
    broker, client = broker_and_client
    request_weights, reply_weights = (
        os.urandom(THREE_CHUNK_BYTES),
        bytes(THREE_CHUNK_BYTES),
    )  # equal chunks are one object
    message_id = send_summary_request(broker, "a", request_weights)
    request = client.receive_request()
    assert (parse_request(request)[1], client.assigned_run_id) == (request_weights, RUN_ID)
    assert (client.receive_request(), collect_replies(broker, message_id)) == (None, [])
    client.send_reply(make_done_reply(request, reply_weights))
    (reply,) = collect_replies(broker, message_id)
    assert (parse_reply(reply)[1], reply.metadata.reply_to_message_id) == (
        reply_weights,
        message_id,
    )
    assert len(broker._object_store) == 0
    assert broker._pending_requests == {}
    assert not any(broker.spool_directory.iterdir())


@pytest.mark.parametrize("outcome", ["answered", "lost", "study replaced"])
def test_flower_stores_do_not_grow_with_the_request_count(broker_and_client, outcome):
    broker, client = broker_and_client

    def get_store_sizes():
        return {
            name: len(store)
            for name, store in vars(broker._link_state).items()
            if isinstance(store, Sized)
        }

    expected_sizes = get_store_sizes()
    for _ in range(3):
        message_id = send_summary_request(broker, "a", b"weights")
        if outcome == "study replaced":
            broker.start_run(RUN_ID, ["a"])
            continue
        request = client.receive_request()
        if outcome == "answered":
            client.send_reply(make_done_reply(request))
        else:
            client.activate_node()
        assert collect_replies(broker, message_id)[0].has_error() == (outcome == "lost")
    assert get_store_sizes() == expected_sizes


@pytest.mark.parametrize("is_response_lost", [True, False])
def test_each_call_survives_a_failure_without_storing_a_chunk_twice(
    broker_and_client, monkeypatch, is_response_lost
):
    broker, client = broker_and_client
    post_request, failed_keys, stored_object_ids = FleetClient._post_request, set(), []

    def fail_first_attempt(self, request, *arguments, **options):
        call_key = type(request), getattr(request, "object_id", "")
        is_first = call_key not in failed_keys
        failed_keys.add(call_key)
        if is_response_lost or not is_first:
            response = post_request(self, request, *arguments, **options)
            if isinstance(response, message_pb2.PushObjectResponse) and response.stored:
                stored_object_ids.append(request.object_id)
        if is_first:
            raise CoordinatorUnreachableError("connection reset")
        return response

    monkeypatch.setattr(FleetClient, "_post_request", fail_first_attempt)
    weights = os.urandom(THREE_CHUNK_BYTES)
    message_id = send_summary_request(broker, "a", weights)
    request = client.receive_request()
    client.send_reply(make_done_reply(request, parse_request(request)[1][::-1]))
    assert parse_reply(*collect_replies(broker, message_id))[1] == weights[::-1]
    assert len(stored_object_ids) == len(set(stored_object_ids)) == 8
    assert client.receive_request() is None


def test_restarted_site_loses_only_its_unanswered_received_requests(broker_and_client):
    broker, client = broker_and_client
    answered_id, received_id, queued_id = (
        send_summary_request(broker, "a", bytes([index])) for index in range(3)
    )
    client.send_reply(make_done_reply(client.receive_request()))
    client.receive_request()
    client.activate_node()
    errors = {
        reply.metadata.reply_to_message_id: reply.has_error()
        for reply in collect_replies(broker, answered_id, received_id, queued_id)
    }
    assert errors == {answered_id: False, received_id: True}
    assert client.receive_request().metadata.message_id == queued_id


def test_non_final_reply_is_reported_lost_only_after_reactivation(broker_and_client):
    broker, client = broker_and_client
    message_id = send_summary_request(broker, "a")
    non_final_reply = make_done_reply(client.receive_request())
    client.send_reply(non_final_reply)
    assert not list(broker.iter_replies([message_id], lambda site, reply: False))
    client.send_reply(non_final_reply)
    assert not collect_replies(broker, message_id)
    client.activate_node()
    assert collect_replies(broker, message_id)[0].has_error()


@pytest.mark.parametrize(
    "failure", ["large body", "many chunks", "wrong node", "corrupt", "disk error"]
)
def test_unacceptable_reply_fails_the_request(broker_and_client, monkeypatch, failure):
    broker, client = broker_and_client
    message_id = send_summary_request(broker, "a")
    reply = make_done_reply(client.receive_request(), bytes(2000))
    if failure == "large body":
        monkeypatch.setattr(protocol, "MAX_BODY_BYTES", 1500)
    elif failure == "many chunks":
        monkeypatch.setattr(objects, "MAX_OBJECTS_PER_MESSAGE", 3)
    elif failure == "corrupt":
        packed_message = objects.pack_message(reply)
        swapped_objects = dict(
            zip(
                packed_message.objects_by_id,
                reversed(packed_message.objects_by_id.values()),
                strict=True,
            )
        )
        monkeypatch.setattr(
            "fedrt.shared.transport.fleet_client.pack_message",
            lambda _: replace(packed_message, objects_by_id=swapped_objects),
        )
    elif failure == "disk error":
        reply.content = serialize_message(DoneReply(), bytes(100_000))
        broker.spool_directory.rmdir()
    else:
        reply.metadata.dst_node_id = broker.get_node_id("b")
    attempts = iter(range(10))
    with suppress(SessionResetError):
        client.send_reply(reply, lambda: next(attempts, None) is not None)
    with raises_code("malformed-message", match="site a"):
        collect_replies(broker, message_id)


def test_request_does_not_expire_while_a_site_is_offline(broker_and_client, monkeypatch):
    broker, client = broker_and_client
    message_id, future_time = (
        send_summary_request(broker, "a"),
        datetime.now(UTC) + timedelta(days=30),
    )
    for module in (
        "server.superlink.linkstate.in_memory_linkstate",
        "supercore.corestate.in_memory_corestate",
    ):
        monkeypatch.setattr(f"flwr.{module}.now", lambda: future_time)
    client.send_reply(make_done_reply(client.receive_request()))
    assert not collect_replies(broker, message_id)[0].has_error()


def test_reply_is_accepted_after_an_outage_longer_than_its_ttl(broker_and_client):
    broker, client = broker_and_client
    message_id = send_summary_request(broker, "a")
    reply = make_done_reply(client.receive_request(), b"weights")
    reply.metadata.created_at -= reply.metadata.ttl + 3600
    attempts = iter(range(20))
    client.send_reply(reply, lambda: next(attempts, None) is not None)
    assert parse_reply(*collect_replies(broker, message_id))[1] == b"weights"


def test_memory_use_does_not_grow_with_concurrent_transfers(deployment):
    sites, weights = [f"site {index}" for index in range(8)], os.urandom(1 << 20)
    broker = deployment.start_fleet_server(*sites)
    tracemalloc.start()
    deployment.callback(tracemalloc.stop)
    for site in sites:
        request = broker._pending_requests[send_summary_request(broker, site, weights)].header
        reply = objects.pack_message(make_done_reply(request, os.urandom(1 << 20)))
        push_fields = {"messages_list": [reply.header], "message_object_trees": [reply.object_tree]}
        for object_id in broker.handle_fleet_request(
            site, fleet_pb2.PushMessagesRequest(**push_fields)
        ).objects_to_push:
            content = {
                "object_id": object_id,
                "object_content": reply.objects_by_id[object_id].deflate(),
            }
            assert broker.handle_fleet_request(
                site, message_pb2.PushObjectRequest(**content)
            ).stored
    assert tracemalloc.get_traced_memory()[0] < 4 * len(weights)  # includes the last reply
    assert len(collect_replies(broker, *broker._pending_requests)) == len(sites)


@pytest.mark.parametrize("size", [1, 127, 128, 16_383, 16_384, 2**21 - 1, 2**21])
def test_pull_object_response_matches_protobuf_serialization(size):
    content = bytes(size)
    response_fields = {"object_found": True, "object_available": True, "object_content": content}
    expected = message_pb2.PullObjectResponse(**response_fields).SerializeToString()
    assert b"".join(protocol.serialize_pull_object_response(content)) == expected


def test_long_poll_returns_as_soon_as_a_request_is_queued(broker_and_client, monkeypatch):
    broker, client = broker_and_client
    monkeypatch.setattr("fedrt.shared.transport.broker.LONG_POLL_TIMEOUT_S", 600)
    received = []
    threading.Thread(target=lambda: received.append(client.receive_request()), daemon=True).start()
    time.sleep(0.2)
    message_id = send_summary_request(broker, "a")
    assert wait_until(lambda: received, 20)[0].metadata.message_id == message_id


def test_site_cannot_read_delete_or_answer_another_sites_request(broker_and_client):
    broker, client = broker_and_client
    message_id = send_summary_request(broker, "a", b"secret")
    assert broker.get_object_content("b", message_id) is None
    broker.handle_fleet_request(
        "b", message_pb2.ConfirmMessageReceivedRequest(message_object_id=message_id)
    )
    request = client.receive_request()
    assert parse_request(request)[1] == b"secret"
    packed_reply = objects.pack_message(make_done_reply(request))
    push_request = fleet_pb2.PushMessagesRequest(
        messages_list=[packed_reply.header], message_object_trees=[packed_reply.object_tree]
    )
    assert not broker.handle_fleet_request("b", push_request).objects_to_push
    assert broker.handle_fleet_request("a", push_request).objects_to_push


def test_reply_addressed_to_another_site_is_not_delivered(broker_and_client):
    broker, client = broker_and_client
    send_summary_request(broker, "a")
    reply = objects.pack_message(make_done_reply(client.receive_request()))
    reply.header.metadata.dst_node_id = broker.get_node_id("b")
    push_fields = {"messages_list": [reply.header], "message_object_trees": [reply.object_tree]}
    with raises_code("malformed-message", match="node"):
        broker.handle_fleet_request("a", fleet_pb2.PushMessagesRequest(**push_fields))
    message_id = send_summary_request(broker, "b")
    response = broker.handle_fleet_request(
        "b", fleet_pb2.PullMessagesRequest(node={"node_id": broker.get_node_id("b")})
    )
    assert [tree.object_id for tree in response.message_object_trees] == [message_id]


def test_message_that_inflates_beyond_the_limit_is_rejected():
    set_coordinator_identity(1)
    packed_message = objects.pack_message(Message(serialize_message(DoneReply(), b"x"), 2, "train"))
    contents = {
        object_id: inflatable.deflate()
        for object_id, inflatable in packed_message.objects_by_id.items()
    }
    assert parse_reply(objects.unpack_message(packed_message.object_tree, contents.get))[1] == b"x"
    repeated = b'"arraychunk_ids": [0' + b",0" * 100_000
    contents = {
        object_id: content.replace(b'"arraychunk_ids": [0', repeated)
        for object_id, content in contents.items()
    }
    with raises_code("malformed-message", match="1 GiB"):
        objects.unpack_message(packed_message.object_tree, contents.get)
    packed_message.object_tree.children.extend(
        [message_pb2.ObjectTree()] * objects.MAX_OBJECTS_PER_MESSAGE
    )
    with raises_code("malformed-message", match="1 GiB"):
        objects.unpack_message(packed_message.object_tree, pytest.fail)
