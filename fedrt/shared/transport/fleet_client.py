"""The site's client of the Fleet protocol. It has no call that fetches a Flower app bundle.

It selects its proxy itself, since httpx fails on proxy variables that do not apply to the
coordinator.
"""

import re
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.proto import fleet_pb2, message_pb2, node_pb2
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Protobuf

from fedrt import __version__
from fedrt.shared.errors import FedrtError
from fedrt.shared.transport import protocol
from fedrt.shared.transport.objects import pack_message, unpack_message
from fedrt.shared.transport.protocol import RejectionReason
from fedrt.shared.transport.tls import format_certificate_error

HTTPS_PORT = 443


def find_proxy_url(url: str) -> str | None:
    """Return the proxy for the HTTPS `url`, or None for a direct connection."""
    proxies, target = getproxies(), urlsplit(url)
    proxy_url = proxies.get("https") or proxies.get("all")
    if not proxy_url or any(
        _is_excluded_by(entry, target.hostname or "", target.port or HTTPS_PORT)
        for entry in proxies.get("no", "").replace(",", " ").split()
    ):
        return None
    return proxy_url if "://" in proxy_url else f"http://{proxy_url}"


def _is_excluded_by(entry: str, host: str, port: int) -> bool:
    """Match one NO_PROXY entry: `*`, an IP address or range, or a domain. A port is optional."""
    with suppress(ValueError):
        network = ip_network(entry.replace("[", "").replace("]", ""), strict=False)
        if "]:" not in entry:  # or else a port was parsed as the last group of the address
            return ip_address(host) in network
    try:
        pattern = urlsplit(entry if "://" in entry else f"//{entry}")
        if pattern.scheme not in ("", "https", "all") or pattern.port not in (None, port):
            return False
    except ValueError:  # an entry in another program's syntax
        return False
    domain = pattern.hostname or ""
    with suppress(ValueError):
        return ip_address(domain) == ip_address(host)
    if domain.startswith(("*", ".")):
        return host.endswith(domain.removeprefix("*"))
    return f".{host}".endswith(f".{domain}")


RETRY_INTERVAL_S = 2.0
HTTP_TIMEOUT = httpx.Timeout(30.0, connect=10.0)  # per read or write, not per transfer


class CoordinatorUnreachableError(FedrtError):
    """A transient failure: a retry of the same call may succeed."""


class SiteRejectedError(FedrtError):
    """The coordinator rejects this site's key, clock or fedrt version."""


class SessionResetError(FedrtError):
    """The two sides disagree on the site's pending requests. The node must activate again."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="session-reset")


class FleetClient:
    """One thread may receive while another sends. Proxies come from HTTPS_PROXY and NO_PROXY.

    Calls are retried through any outage. `report_connection_error` receives each failure's message,
    and None after each success.
    """

    def __init__(
        self,
        url: str,
        ssl_context: ssl.SSLContext,
        private_key: EllipticCurvePrivateKey,
        report_connection_error: Callable[[str | None], None],
    ) -> None:
        self.assigned_run_id = ""  # as of the last `receive_request`
        self._url = url
        self._private_key = private_key
        self._report_connection_error = report_connection_error
        self._node = node_pb2.Node()
        self._closed_event = threading.Event()
        try:
            self._http_client = httpx.Client(
                base_url=url,
                verify=ssl_context,
                timeout=HTTP_TIMEOUT,
                proxy=find_proxy_url(url),
                trust_env=False,
            )
        except ValueError, ImportError, httpx.InvalidURL:
            raise FedrtError(
                "The proxy URL in HTTPS_PROXY or ALL_PROXY is invalid or unsupported.",
                code="invalid-proxy",
                hint="Set HTTPS_PROXY=http://HOST:PORT, or add the coordinator to NO_PROXY.",
            ) from None

    def activate_node(self) -> None:
        """Start a new session, in which the coordinator resends all unanswered requests."""
        response = self._call_with_retry(
            fleet_pb2.ActivateNodeRequest(), fleet_pb2.ActivateNodeResponse
        )
        self._node = node_pb2.Node(node_id=response.node_id)

    def receive_request(self) -> Message | None:
        """Return the next request, or None if none arrives within `LONG_POLL_TIMEOUT_S`."""
        node = self._node
        response = self._call_with_retry(
            fleet_pb2.PullMessagesRequest(node=node), fleet_pb2.PullMessagesResponse
        )
        if not response.message_object_trees:
            return None
        tree = response.message_object_trees[0]

        def fetch_object(object_id: str) -> bytes:
            object_request = message_pb2.PullObjectRequest(node=node, object_id=object_id)
            object_response = self._call_with_retry(object_request, message_pb2.PullObjectResponse)
            if not object_response.object_available:
                raise SessionResetError("The coordinator withdrew a request during its download.")
            return object_response.object_content

        message = unpack_message(tree, fetch_object)
        self._call_with_retry(
            message_pb2.ConfirmMessageReceivedRequest(node=node, message_object_id=tree.object_id),
            message_pb2.ConfirmMessageReceivedResponse,
        )
        return message

    def send_reply(
        self, reply: Message, should_continue: Callable[[], bool] = lambda: True
    ) -> None:
        """Upload `reply` while `should_continue()`. A retry sends only the missing objects."""
        packed_message, node = (
            pack_message(reply),
            node_pb2.Node(node_id=reply.metadata.src_node_id),
        )
        push_request = fleet_pb2.PushMessagesRequest(
            node=node,
            messages_list=[packed_message.header],
            message_object_trees=[packed_message.object_tree],
        )

        def push_object(object_id: str) -> bool:
            content = packed_message.objects_by_id[object_id].deflate()
            object_request = message_pb2.PushObjectRequest(
                node=node, object_id=object_id, object_content=content
            )
            return self._call_with_retry(
                object_request, message_pb2.PushObjectResponse, should_continue
            ).stored

        while True:
            response = self._call_with_retry(
                push_request, fleet_pb2.PushMessagesResponse, should_continue
            )
            missing_object_ids = packed_message.objects_by_id.keys() & response.objects_to_push
            if all(map(push_object, missing_object_ids)):
                return
            time.sleep(RETRY_INTERVAL_S)

    def close(self) -> None:
        self._closed_event.set()
        with suppress(FedrtError):
            request = fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id)
            self._post_request(request, fleet_pb2.DeactivateNodeResponse, timeout=2.0)

    def _call_with_retry[ResponseT: Protobuf](
        self,
        request: Protobuf,
        response_type: type[ResponseT],
        should_continue: Callable[[], bool] = lambda: True,
    ) -> ResponseT:
        while should_continue() and not self._closed_event.is_set():
            try:
                result = self._post_request(request, response_type)
            except CoordinatorUnreachableError as error:
                self._report_connection_error(str(error))
                self._closed_event.wait(RETRY_INTERVAL_S)
            else:
                self._report_connection_error(None)
                return result
        raise SessionResetError("The call was cancelled.")

    def _post_request[ResponseT: Protobuf](
        self, request: Protobuf, response_type: type[ResponseT], timeout: Any = HTTP_TIMEOUT
    ) -> ResponseT:
        headers = protocol.create_signed_headers(self._private_key) | {
            "content-type": protocol.MEDIA_TYPE,
            "accept-encoding": "identity",
            protocol.VERSION_HEADER: __version__,
        }
        path, content = protocol.PATHS_BY_REQUEST_TYPE[type(request)], request.SerializeToString()
        body, result = bytearray(), response_type()
        try:
            with self._http_client.stream(
                "POST", path, content=content, headers=headers, timeout=timeout
            ) as response:
                self._raise_for_response(response)
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) > protocol.MAX_BODY_BYTES:
                        raise DecodeError
            result.ParseFromString(body)
        except httpx.HTTPError as error:
            raise CoordinatorUnreachableError(
                self._format_http_error(error), code="coordinator-unreachable"
            ) from error
        except DecodeError:
            raise CoordinatorUnreachableError(
                f"{self._url} sent a malformed response.",
                code="malformed-response",
                hint="Report this to its administrator.",
            ) from None
        if isinstance(request, fleet_pb2.PullMessagesRequest):
            run_id = response.headers.get(protocol.RUN_ID_HEADER, "")
            self.assigned_run_id = run_id if re.fullmatch(r"[0-9a-f]{16}", run_id) else ""
        return result

    def _raise_for_response(self, response: httpx.Response) -> None:
        match response.headers.get(protocol.REJECTION_HEADER):
            case RejectionReason.KEY:
                raise SiteRejectedError(
                    "The coordinator has not admitted this site's key, or has revoked it.",
                    code="site-not-admitted",
                    hint="Ask its administrator to run `fedrt server add`.",
                )
            case RejectionReason.CLOCK:
                skew = _format_clock_skew(response.headers.get("date", ""))
                raise SiteRejectedError(
                    f"This machine's clock is {skew} the coordinator's.",
                    code="clock-skew",
                    hint="Synchronize it with NTP.",
                )
            case RejectionReason.VERSION:
                coordinator_version = response.headers.get(protocol.VERSION_HEADER)
                raise SiteRejectedError(
                    f"The coordinator runs fedrt {coordinator_version!r:.40} and this site "
                    f"{__version__!r}.",
                    code="version-mismatch",
                    hint="Install the same version on both.",
                )
            case RejectionReason.NODE:
                raise SessionResetError("The coordinator has restarted.")
        if response.status_code != 200:
            raise CoordinatorUnreachableError(
                f"{self._url} returned HTTP status {response.status_code}.",
                code="coordinator-unreachable",
            )

    def _format_http_error(self, error: httpx.HTTPError) -> str:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, ssl.SSLCertVerificationError):
                hint = "If a proxy inspects TLS, exempt this host from inspection."
                return format_certificate_error(cause, self._http_client.base_url.host, hint)
            cause = cause.__cause__ or cause.__context__
        if isinstance(error, httpx.ProxyError):
            return f"The proxy refused to connect to {self._url} ({error}). Allow that URL."
        return (
            f"Cannot reach the coordinator at {self._url} ({str(error) or 'timed out':.200}). "
            "Check that it is running, and that the firewall or HTTPS_PROXY allows the connection."
        )


def _format_clock_skew(date_header: str) -> str:
    try:
        skew_s = time.time() - parsedate_to_datetime(date_header).timestamp()
    except ValueError, OverflowError:
        return "far from"
    return f"{abs(skew_s) / 60:.0f} minutes {'ahead of' if skew_s > 0 else 'behind'}"
