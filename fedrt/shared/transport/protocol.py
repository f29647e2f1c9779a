"""The subset of Flower's Fleet protocol that fedrt uses: seven routes, and a signed timestamp."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from enum import StrEnum

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE, TIMESTAMP_HEADER
from flwr.proto import fleet_pb2, message_pb2
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives import asymmetric

from fedrt.shared.schema.serialization import MAX_JSON_CHARACTERS

PATHS_BY_REQUEST_TYPE: dict[type, str] = {
    fleet_pb2.ActivateNodeRequest: "/v1/fleet/activate-node",
    fleet_pb2.DeactivateNodeRequest: "/v1/fleet/deactivate-node",
    fleet_pb2.PullMessagesRequest: "/v1/fleet/pull-messages",
    fleet_pb2.PushMessagesRequest: "/v1/fleet/push-messages",
    message_pb2.PullObjectRequest: "/v1/fleet/pull-object",
    message_pb2.PushObjectRequest: "/v1/fleet/push-object",
    message_pb2.ConfirmMessageReceivedRequest: "/v1/fleet/confirm-message-received",
}
MEDIA_TYPE = "application/protobuf"

# Headers that fedrt adds to the protocol.
VERSION_HEADER = "fedrt-version"  # in requests and responses
RUN_ID_HEADER = "fedrt-study"  # the run assigned to the site; empty if it is idle
REJECTION_HEADER = "fedrt-refusal"

CHUNK_BYTES = FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
MAX_BODY_BYTES = max(CHUNK_BYTES, MAX_JSON_CHARACTERS) + (1 << 20)  # one object, plus framing
MAX_CLOCK_SKEW_S = 300
LONG_POLL_TIMEOUT_S = 5.0  # how long PullMessages blocks while no request is queued


class RejectionReason(StrEnum):
    KEY = "key"
    CLOCK = "clock"
    VERSION = "version"
    NODE = "node"  # the coordinator restarted, so the site must activate itself again


def serialize_pull_object_response(content: bytes | None) -> list[bytes]:
    """Serialize a PullObjectResponse in parts. Protobuf would copy `content` twice per site."""
    if not content:
        return []  # every field is false
    prefix = message_pb2.PullObjectResponse(object_found=True, object_available=True)
    # The tag of field 3, then its length as a varint.
    varint_groups = [
        len(content) >> shift & 0x7F for shift in range(0, len(content).bit_length(), 7)
    ]
    field_header = bytes(
        [3 << 3 | 2, *(group | 0x80 for group in varint_groups[:-1]), varint_groups[-1]]
    )
    return [prefix.SerializeToString() + field_header, content]


def create_signed_headers(private_key: EllipticCurvePrivateKey) -> dict[str, str]:
    timestamp = datetime.now(UTC).isoformat()
    public_key = asymmetric.public_key_to_bytes(private_key.public_key())
    signature = asymmetric.sign_message(private_key, timestamp.encode())
    return {
        FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(public_key).decode(),
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature).decode(),
        TIMESTAMP_HEADER: timestamp,
    }


def verify_signed_headers(
    headers: Mapping[str, str], site_names_by_key: Mapping[str, str]
) -> tuple[str, float] | None:
    """Return the signer's site name and clock skew in seconds, or None if authentication fails.

    `site_names_by_key` is keyed by PEM public key. The skew is positive if the signer is ahead.
    """
    try:
        public_key = b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])
        # Look the key up first, so that an unknown key costs no signature verification.
        site_name = site_names_by_key[public_key.decode()]
        timestamp = headers[TIMESTAMP_HEADER]
        is_valid = asymmetric.verify_signature(
            asymmetric.bytes_to_public_key(public_key),
            timestamp.encode(),
            b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER]),
        )
        clock_skew = datetime.fromisoformat(timestamp) - datetime.now(UTC)
    except KeyError, ValueError, TypeError:
        return None
    return (site_name, clock_skew.total_seconds()) if is_valid else None
