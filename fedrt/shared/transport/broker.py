"""The message broker between a study's Grid and the sites' Fleet calls.

Flower's in-memory SuperLink state queues the requests, and its object store validates and holds the
objects of requests and replies. The broker spools large objects to disk, restricts each site to the
requests addressed to it, and reports every lost request.
"""

import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Error, Message, Metadata
from flwr.common.constant import (
    HEARTBEAT_INTERVAL_INF,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
    ErrorCode,
)
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2, message_pb2
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.servicer.fleet import fleet_handlers

from fedrt.shared.schema.serialization import MalformedMessageError
from fedrt.shared.transport.objects import list_object_ids, pack_message, unpack_message
from fedrt.shared.transport.protocol import LONG_POLL_TIMEOUT_S

MESSAGE_TTL_S = 10 * 365 * 86_400  # in effect, requests never expire
SPOOL_THRESHOLD_BYTES = 1 << 16  # the most memory that one upload may occupy


class SpoolingObjectStore(InMemoryObjectStore):
    """Keeps large objects on disk, so that concurrent uploads do not increase memory use."""

    def __init__(self, spool_directory: Path) -> None:
        super().__init__()
        shutil.rmtree(spool_directory, ignore_errors=True)  # left by a killed process
        spool_directory.mkdir()
        self._spool_directory = spool_directory
        self._spooled_object_ids: set[str] = set()

    def spool_object(self, object_id: str, content: bytes) -> None:
        self.put(object_id, content)  # checks that the id is the content's hash
        if len(content) > SPOOL_THRESHOLD_BYTES:
            # Register before writing, so that a file truncated by a full disk is deleted too.
            self._spooled_object_ids.add(object_id)
            (self._spool_directory / object_id).write_bytes(content)
            self.store[object_id].content = b""

    def get(self, object_id: str) -> bytes | None:
        if object_id in self._spooled_object_ids:
            return (self._spool_directory / object_id).read_bytes()
        return super().get(object_id)

    def delete(self, object_id: str) -> None:
        super().delete(object_id)  # calls this method for each child
        if object_id in self._spooled_object_ids and object_id not in self:
            self._spooled_object_ids.remove(object_id)
            (self._spool_directory / object_id).unlink(missing_ok=True)


@dataclass
class _PendingRequest:
    """A request to a site, from its submission until its reply is consumed."""

    site: str
    header: Message
    object_ids: set[str]  # that the site may fetch
    is_received: bool = False
    reply_tree: message_pb2.ObjectTree | None = None
    missing_object_ids: set[str] = field(default_factory=set)  # objects of the reply
    is_released: bool = False  # the reply was read, and Flower's copies are deleted
    is_lost: bool = False
    error_message: str = ""  # set if the reply can never be accepted

    @property
    def has_complete_reply(self) -> bool:
        return self.reply_tree is not None and not self.missing_object_ids


class MessageBroker:
    """A thread-safe request queue. `spool_directory` is emptied, and then holds uploads."""

    def __init__(self, spool_directory: Path) -> None:
        self.spool_directory = spool_directory
        self._object_store = SpoolingObjectStore(spool_directory)
        self._link_state = InMemoryLinkState(NoOpFederationManager(), self._object_store)
        self._condition = threading.Condition()
        self._node_ids_by_site: dict[str, int] = {}
        self._pending_requests: dict[str, _PendingRequest] = {}
        self._active_run_id, self._active_sites = "", frozenset[str]()
        self._is_closed = False
        self.flower_run_id = self._link_state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, None, TaskType.SERVER_APP
        )
        (task_id,) = self._link_state.task_store
        self._link_state.claim_task(task_id)
        self._link_state.activate_task(task_id)
        self._link_state.task_token_store.clear()  # or Flower ends the run after 60 s of silence

    def get_node_id(self, site: str) -> int:
        """Return the node id of `site`, creating the node on first use.

        A node is bound to the site's name, so it survives key rotation and exists before the site
        connects.
        """
        with self._condition:
            if site not in self._node_ids_by_site:
                node_id = self._link_state.create_node(
                    NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, site.encode(), 0
                )
                self._link_state.activate_node(node_id, HEARTBEAT_INTERVAL_INF)
                self._node_ids_by_site[site] = node_id
            return self._node_ids_by_site[site]

    def start_run(self, run_id: str, sites: Collection[str]) -> None:
        """Discard all requests, assign `run_id` to `sites`, and leave all other sites idle."""
        with self._condition:
            self._pending_requests.clear()
            self._link_state.cleanup_run(self.flower_run_id)
            self._link_state.message_store.clear()  # `cleanup_run` keeps each message's record
            self._active_run_id, self._active_sites = run_id, frozenset(sites)
            self._condition.notify_all()

    def close(self) -> None:
        """Wake all long-polling calls."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def get_assigned_run_id(self, site: str) -> str:
        with self._condition:
            return self._active_run_id if site in self._active_sites else ""

    def send_request(self, message: Message) -> str:
        """Queue `message` for its destination node, and return its message id."""
        node_id = message.metadata.dst_node_id
        metadata = Metadata(
            run_id=self.flower_run_id,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=node_id,
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=MESSAGE_TTL_S,
            message_type=message.metadata.message_type,
        )
        packed_message = pack_message(Message(content=message.content, metadata=metadata))  # type: ignore[call-overload]
        header = message_from_proto(packed_message.header)
        with self._condition:
            for object_id in self._object_store.preregister(
                self.flower_run_id, packed_message.object_tree
            ):
                self._object_store.put(object_id, packed_message.objects_by_id[object_id].deflate())
            if self._link_state.store_messages([header]) != [True]:
                raise RuntimeError(
                    f"Flower rejected request {packed_message.message_id} for node {node_id}."
                )
            site = next(
                site_name
                for site_name, site_node_id in self._node_ids_by_site.items()
                if site_node_id == node_id
            )
            self._pending_requests[packed_message.message_id] = _PendingRequest(
                site, header, set(packed_message.objects_by_id)
            )
            self._condition.notify_all()
        return packed_message.message_id

    def fail_pending_requests(self, site: str, error_message: str) -> None:
        """Fail the pending requests of `site` after an error that no retry can fix."""
        with self._condition:
            for request in self._get_pending_requests(site).values():
                request.error_message = error_message

    def iter_replies(
        self, message_ids: Iterable[str], is_final_reply: Callable[[str, Message], bool]
    ) -> Iterator[Message]:
        """Yield the complete replies, and an error reply for each request that a site has lost.

        `is_final_reply` filters both kinds. A non-final reply is dropped, and its request is marked
        as lost at the site's next activation.
        """
        for message_id in message_ids:
            with self._condition:
                request = self._pending_requests.get(message_id)
                if request and request.error_message:
                    raise MalformedMessageError(
                        f"From site {request.site}: {request.error_message}"
                    )
                if request is None or not (request.is_lost or request.has_complete_reply):
                    continue
                tree = request.reply_tree if request.has_complete_reply else None
                contents = (
                    {
                        object_id: self._object_store.get(object_id) or b""
                        for object_id in list_object_ids(tree)
                    }
                    if tree
                    else {}
                )
                self._release_request(message_id, request)
            if tree is None:
                reply = Message(Error(ErrorCode.NODE_UNAVAILABLE), reply_to=request.header)
            else:
                try:
                    content = unpack_message(tree, contents.__getitem__).content
                except MalformedMessageError as error:
                    raise MalformedMessageError(f"From site {request.site}: {error}") from error
                reply = Message(content, reply_to=request.header)  # overrides the claimed sender
            if not is_final_reply(request.site, reply):
                continue
            with self._condition:
                self._pending_requests.pop(message_id, None)
            yield reply

    def _release_request(self, message_id: str, request: _PendingRequest) -> None:
        """Delete the request's message and its reply's objects from Flower's stores."""
        self._delete_message(message_id)
        if request.reply_tree is not None:
            self._object_store.delete(request.reply_tree.object_id)
        request.is_received, request.is_released, request.reply_tree = True, True, None

    def _delete_message(self, message_id: str) -> None:
        """Stop redelivery of a request, and free its objects and its record."""
        self._link_state.acknowledge_messages({message_id})
        self._link_state.message_store.pop(message_id, None)  # Flower never deletes a record

    def get_object_content(self, site: str, object_id: str) -> bytes | None:
        """Return an object of a request to `site`, or None. Sites share one copy of the bytes."""
        with self._condition:
            is_authorized = any(
                object_id in request.object_ids
                for request in self._get_pending_requests(site).values()
            )
            return self._object_store.get(object_id) if is_authorized else None

    def handle_fleet_request(self, site: str, fleet_request: Any) -> Any:
        """Handle any Fleet call but PullObject from the authenticated `site`."""
        with self._condition:
            match fleet_request:
                case fleet_pb2.ActivateNodeRequest():
                    return self._activate_node(site)
                case fleet_pb2.DeactivateNodeRequest():
                    return fleet_pb2.DeactivateNodeResponse()
                case fleet_pb2.PullMessagesRequest():
                    return self._pull_messages(site, fleet_request)
                case fleet_pb2.PushMessagesRequest():
                    return self._push_reply(site, fleet_request)
                case message_pb2.PushObjectRequest():
                    return self._push_object(site, fleet_request)
            return self._confirm_message_received(site, fleet_request)

    def _get_pending_requests(self, site: str) -> dict[str, _PendingRequest]:
        return {
            message_id: request
            for message_id, request in self._pending_requests.items()
            if request.site == site and not request.is_lost
        }

    def _activate_node(self, site: str) -> fleet_pb2.ActivateNodeResponse:
        for request in self._get_pending_requests(site).values():
            request.is_lost = request.is_received
        return fleet_pb2.ActivateNodeResponse(node_id=self.get_node_id(site))

    def _pull_messages(
        self, site: str, fleet_request: fleet_pb2.PullMessagesRequest
    ) -> fleet_pb2.PullMessagesResponse:
        def has_undelivered_request() -> bool:
            requests = self._get_pending_requests(site).values()
            return not all(request.is_received for request in requests)

        run_id = self.get_assigned_run_id(site)
        self._condition.wait_for(
            lambda: (
                has_undelivered_request()
                or self._is_closed
                or self.get_assigned_run_id(site) != run_id
            ),
            LONG_POLL_TIMEOUT_S,
        )
        return fleet_handlers.pull_messages(fleet_request, self._link_state, self._object_store)

    def _confirm_message_received(
        self, site: str, fleet_request: message_pb2.ConfirmMessageReceivedRequest
    ) -> message_pb2.ConfirmMessageReceivedResponse:
        if request := self._get_pending_requests(site).get(fleet_request.message_object_id):
            request.is_received = True
            self._delete_message(fleet_request.message_object_id)
        return message_pb2.ConfirmMessageReceivedResponse()

    def _push_reply(
        self, site: str, fleet_request: fleet_pb2.PushMessagesRequest
    ) -> fleet_pb2.PushMessagesResponse:
        """Register a reply, and list its missing objects, so that an interrupted upload resumes.

        This bypasses Flower's handlers, which discard an upload that pauses for three minutes and
        ask for a corrupt object to be resent. It also bypasses Flower's message queue, which
        rejects a reply after a TTL of 12 hours and delivers it to any node that the reply names.
        """
        (header,), (tree,) = fleet_request.messages_list, fleet_request.message_object_trees
        list_object_ids(tree)  # enforces MAX_OBJECTS_PER_MESSAGE
        request = self._get_pending_requests(site).get(header.metadata.reply_to_message_id)
        if request is None or request.has_complete_reply or request.is_released:
            return fleet_pb2.PushMessagesResponse()
        if request.reply_tree not in (None, tree) or header.metadata.message_id != tree.object_id:
            raise MalformedMessageError(
                "The reply conflicts with its header or with an earlier reply."
            )
        route = header.metadata.src_node_id, header.metadata.dst_node_id
        if route != (self.get_node_id(site), SUPERLINK_NODE_ID):
            raise MalformedMessageError("The reply has the wrong source or destination node.")
        request.missing_object_ids = set(self._object_store.preregister(self.flower_run_id, tree))
        request.reply_tree = tree
        return fleet_pb2.PushMessagesResponse(objects_to_push=request.missing_object_ids)

    def _push_object(
        self, site: str, fleet_request: message_pb2.PushObjectRequest
    ) -> message_pb2.PushObjectResponse:
        if waiting_requests := [
            request
            for request in self._get_pending_requests(site).values()
            if fleet_request.object_id in request.missing_object_ids
        ]:
            self._object_store.spool_object(fleet_request.object_id, fleet_request.object_content)
        for request in waiting_requests:
            request.missing_object_ids.remove(fleet_request.object_id)
        return message_pb2.PushObjectResponse(stored=bool(waiting_requests))
