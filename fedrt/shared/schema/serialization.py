"""Requests and replies inside Flower messages: JSON, and weights as one array."""

from contextlib import suppress
from typing import Annotated, Any
from weakref import WeakValueDictionary

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from pydantic import Field, TypeAdapter

from fedrt.shared.errors import ErrorCode, FedrtError
from fedrt.shared.schema.messages import ErrorReply, Reply, Request

MESSAGE_TYPE = "train"  # Flower routes by this; fedrt dispatches on the body's `kind`
MAX_JSON_CHARACTERS = 8 << 20
MAX_WEIGHT_BYTES = 1 << 30

_REQUEST_ADAPTER: TypeAdapter[Request] = TypeAdapter(
    Annotated[Request, Field(discriminator="kind")]
)
_REPLY_ADAPTER: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])
# Keyed by `id(weights)`. An Array caches its hashes, so broadcast weights are hashed once.
_ARRAY_CACHE: WeakValueDictionary[int, Array] = WeakValueDictionary()


class MalformedMessageError(FedrtError):
    """A message from the other side violates the schema, the protocol or a size limit."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="malformed-message")


def serialize_message(body: Request | Reply, weights: bytes | None = None) -> RecordDict:
    content = RecordDict({"body": ConfigRecord({"json": body.model_dump_json()})})
    if weights is not None:
        packed_array = Array(
            dtype="uint8", shape=(len(weights),), stype="safetensors", data=weights
        )
        content["weights"] = ArrayRecord(
            {"packed": _ARRAY_CACHE.setdefault(id(weights), packed_array)}
        )
    return content


def parse_request(message: Message) -> tuple[Request, bytes | None]:
    return _parse_message(message, _REQUEST_ADAPTER)


def parse_reply(message: Message) -> tuple[Reply, bytes | None]:
    return _parse_message(message, _REPLY_ADAPTER)


def find_reply_error_code(message: Message) -> ErrorCode | None:
    """Return the code of an ErrorReply. Other replies, even lost or malformed ones, give None."""
    with suppress(MalformedMessageError):
        if isinstance(reply := parse_reply(message)[0], ErrorReply):
            return reply.code
    return None


def _parse_message(message: Message, adapter: TypeAdapter) -> tuple[Any, bytes | None]:
    try:
        # Avoid typed views such as `array_records`: their reference cycles retain the weights.
        text, arrays = message.content["body"]["json"], message.content.get("weights")
        if not isinstance(arrays, ArrayRecord | None):
            raise ValueError("`weights` is not an ArrayRecord")
        weights = None if arrays is None else arrays["packed"].data
        if not isinstance(text, str) or len(text) > MAX_JSON_CHARACTERS:
            raise ValueError(f"`body` is not a string of at most {MAX_JSON_CHARACTERS} characters")
        if len(weights or b"") > MAX_WEIGHT_BYTES:
            raise ValueError("`weights` exceeds 1 GiB")
        return adapter.validate_json(text), weights
    except (KeyError, ValueError) as error:
        raise MalformedMessageError(f"A message is malformed: {error}") from error
