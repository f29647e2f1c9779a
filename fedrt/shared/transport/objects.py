"""Flower's internal representation of a message: its ids, and a tree of hashed objects."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import Array, Message
from flwr.app.message.message import remove_content_from_message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import message_to_proto
from flwr.proto import message_pb2
from flwr.supercore.inflatable import inflatable_object
from flwr.supercore.inflatable.inflatable_object import InflatableObject
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.task_identity import TaskIdentity

from fedrt.shared.schema.serialization import MAX_WEIGHT_BYTES, MalformedMessageError
from fedrt.shared.transport.protocol import CHUNK_BYTES

MAX_OBJECTS_PER_MESSAGE = MAX_WEIGHT_BYTES // CHUNK_BYTES + 8  # chunks, and enclosing records


@dataclass(frozen=True)
class PackedMessage:
    header: message_pb2.Message  # the message without its content
    object_tree: message_pb2.ObjectTree
    objects_by_id: dict[str, InflatableObject]

    @property
    def message_id(self) -> str:
        return self.object_tree.object_id


def pack_message(message: Message) -> PackedMessage:
    objects: dict[str, InflatableObject] = {}
    tree = _build_object_tree(message.object_id, message, objects)
    header = message_to_proto(remove_content_from_message(message))
    header.metadata.message_id = tree.object_id
    return PackedMessage(header, tree, objects)


def _build_object_tree(
    object_id: str, inflatable: InflatableObject, objects_by_id: dict[str, InflatableObject]
) -> message_pb2.ObjectTree:
    """Build the tree of Flower's `get_object_tree`, without hashing every chunk again."""
    objects_by_id[object_id] = inflatable
    children = [
        _build_object_tree(*child, objects_by_id) for child in (inflatable.children or {}).items()
    ]
    return message_pb2.ObjectTree(object_id=object_id, children=children)


def list_object_ids(object_tree: message_pb2.ObjectTree) -> list[str]:
    """List the ids in `object_tree`. Raises MalformedMessageError if there are too many."""
    object_ids = [
        subtree.object_id for subtree in inflatable_object.iterate_object_tree(object_tree)
    ]
    if len(object_ids) > MAX_OBJECTS_PER_MESSAGE:
        raise MalformedMessageError("A message exceeds 1 GiB.")
    return object_ids


def unpack_message(
    object_tree: message_pb2.ObjectTree, fetch_object: Callable[[str], bytes]
) -> Message:
    """Assemble an untrusted message. Raises MalformedMessageError if it is invalid."""
    contents = {object_id: fetch_object(object_id) for object_id in list_object_ids(object_tree)}
    try:
        if (
            sum(map(_compute_inflated_size, contents.values()))
            > MAX_OBJECTS_PER_MESSAGE * CHUNK_BYTES
        ):
            raise ValueError("it exceeds 1 GiB")
        message = inflate_object_from_contents(object_tree.object_id, contents)
        if not (isinstance(message, Message) and message.has_content()):
            raise ValueError("it has no content")
    except Exception as error:  # Flower's parsers raise arbitrary exception types
        raise MalformedMessageError(f"A message is malformed: {error!r:.200}") from error
    set_message_id(message, object_tree.object_id)
    return message


def _compute_inflated_size(content: bytes) -> int:
    """Return an upper bound on the bytes that the object `content` adds to a message.

    An array may repeat a chunk id, so a few bytes can inflate to terabytes.
    """
    object_type = inflatable_object.get_object_type_from_object_content(content)
    if object_type == "Array":
        chunk_ids = json.loads(inflatable_object.get_object_body(content, Array))["arraychunk_ids"]
        return len(chunk_ids) * CHUNK_BYTES
    if object_type == "ArrayChunk":
        if len(content) > CHUNK_BYTES + 64:
            raise ValueError(f"a chunk exceeds {CHUNK_BYTES} bytes")
        return 0
    return len(content)


def set_coordinator_identity(flower_run_id: int) -> None:
    """Set the process-wide task identity, without which Flower cannot construct a Message."""
    TaskIdentity.run_id = flower_run_id
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    TaskIdentity.task_id = 0


def set_message_id(message: Message, message_id: str) -> str:
    """Assign the id that the reply to `message` will reference, as a SuperLink does."""
    message.metadata.__dict__["_message_id"] = message_id
    return message_id
