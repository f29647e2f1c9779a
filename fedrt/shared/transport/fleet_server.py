"""The coordinator's HTTP server, which exposes only Flower's Fleet routes, over TLS."""

import asyncio
import logging
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import uvicorn
from flwr.proto import fleet_pb2, message_pb2
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from fedrt import __version__
from fedrt.shared.config.study import MAX_SITES
from fedrt.shared.transport import protocol
from fedrt.shared.transport.broker import SPOOL_THRESHOLD_BYTES, MessageBroker
from fedrt.shared.transport.protocol import RejectionReason

log = logging.getLogger(__name__)

REQUEST_TYPES_BY_PATH = {
    path: request_type for request_type, path in protocol.PATHS_BY_REQUEST_TYPE.items()
}
MAX_CONCURRENT_REQUESTS_PER_SITE = 16  # a site makes two; network failures leave a few more open
HEADER_TIMEOUT_S = 10.0  # for a new connection to complete TLS and send its first headers
BODY_TIMEOUT_S = 180.0  # for a body to arrive
SITE_CONTACT_TIMEOUT_S = 4 * protocol.LONG_POLL_TIMEOUT_S
BODY_TOO_LARGE_MESSAGE = (
    f"A reply exceeds {protocol.MAX_BODY_BYTES >> 20} MiB. "
    "Run a study with fewer structures, strategies or experiments."
)


@dataclass(frozen=True)
class SiteContact:
    """The time and outcome of a site's latest request."""

    timestamp: float
    rejection_reason: RejectionReason | None = None
    is_disconnected: bool = False

    @property
    def is_active(self) -> bool:
        return not self.is_disconnected and time.time() - self.timestamp < SITE_CONTACT_TIMEOUT_S


class FleetServer:
    """An ASGI app. It calls `get_site_names_by_key` per request, so revocation is immediate."""

    def __init__(
        self, broker: MessageBroker, get_site_names_by_key: Callable[[], Mapping[str, str]]
    ) -> None:
        self.contacts_by_site: dict[str, SiteContact] = {}
        self._broker = broker
        self._get_site_names_by_key = get_site_names_by_key
        self._active_request_counts: Counter[str] = Counter()
        self._long_poll_executor = ThreadPoolExecutor(3 * MAX_SITES)  # every site holds a long poll
        self._request_executor = ThreadPoolExecutor(1)  # so that one body at a time is in memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._handle_request(Request(scope, receive))
        if response.status_code != 200:
            response.headers["connection"] = "close"  # leaves the body unread
        await response(scope, receive, send)

    async def _handle_request(self, request: Request) -> Response:
        if request.method != "POST" or request.scope["path"] not in REQUEST_TYPES_BY_PATH:
            return Response(status_code=404)
        if not (
            signer := protocol.verify_signed_headers(request.headers, self._get_site_names_by_key())
        ):
            return _build_rejection_response(RejectionReason.KEY)
        site, clock_skew_s = signer
        rejection_reason = None
        if abs(clock_skew_s) > protocol.MAX_CLOCK_SKEW_S:
            rejection_reason = RejectionReason.CLOCK
        elif request.headers.get(protocol.VERSION_HEADER) != __version__:
            rejection_reason = RejectionReason.VERSION
        self.contacts_by_site[site] = SiteContact(time.time(), rejection_reason)
        if rejection_reason:
            return _build_rejection_response(rejection_reason)
        if self._active_request_counts[site] >= MAX_CONCURRENT_REQUESTS_PER_SITE:
            return Response(status_code=429)
        self._active_request_counts[site] += 1
        try:
            return await self._handle_authenticated_request(site, request)
        except ClientDisconnect, TimeoutError:
            return Response(status_code=408)
        except OSError as error:
            self._broker.fail_pending_requests(
                site, f"{self._broker.spool_directory}: {error.strerror}. Fix that, then resume."
            )
            return Response(status_code=507)
        except Exception as error:  # Flower's parsers raise arbitrary exception types
            log.warning("Site %s sent a malformed request: %.200r", site, error)
            self._broker.fail_pending_requests(site, f"A message is malformed: {error!r:.200}")
            return Response(status_code=400)
        finally:
            self._active_request_counts[site] -= 1

    async def _handle_authenticated_request(self, site: str, request: Request) -> Response:
        request_type = REQUEST_TYPES_BY_PATH[request.scope["path"]]
        executor = (
            self._long_poll_executor
            if request_type is fleet_pb2.PullMessagesRequest
            else self._request_executor
        )
        with SpooledTemporaryFile(
            SPOOL_THRESHOLD_BYTES, dir=str(self._broker.spool_directory)
        ) as body:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    if body.tell() + len(chunk) > protocol.MAX_BODY_BYTES:
                        self._broker.fail_pending_requests(site, BODY_TOO_LARGE_MESSAGE)
                        return Response(status_code=413)
                    body.write(chunk)
            response_parts = await asyncio.wrap_future(
                executor.submit(self._dispatch_fleet_request, site, request_type, body)
            )
        if site not in self._get_site_names_by_key().values():  # revoked during the long poll
            return _build_rejection_response(RejectionReason.KEY)
        if response_parts is None:
            return _build_rejection_response(RejectionReason.NODE)
        headers = {
            protocol.RUN_ID_HEADER: self._broker.get_assigned_run_id(site),
            "content-length": str(sum(map(len, response_parts))),
        }
        return StreamingResponse(
            _iter_response_chunks(response_parts), 200, headers, protocol.MEDIA_TYPE
        )

    def _dispatch_fleet_request(
        self, site: str, request_type: Any, body: IO[bytes]
    ) -> list[bytes] | None:
        """Return the serialized response, or None if the request names another site's node."""
        body.seek(0)
        fleet_request = request_type.FromString(body.read())
        if hasattr(
            fleet_request, "node"
        ) and fleet_request.node.node_id != self._broker.get_node_id(site):
            return None
        if request_type is message_pb2.PullObjectRequest:
            return protocol.serialize_pull_object_response(
                self._broker.get_object_content(site, fleet_request.object_id)
            )
        if request_type is fleet_pb2.DeactivateNodeRequest:
            self.contacts_by_site[site] = SiteContact(time.time(), is_disconnected=True)
        return [self._broker.handle_fleet_request(site, fleet_request).SerializeToString()]


async def _iter_response_chunks(parts: list[bytes]) -> AsyncIterator[bytes]:
    """Yield small chunks, so that TLS encrypts no faster than the site reads."""
    for part in parts:
        for start in range(0, len(part), SPOOL_THRESHOLD_BYTES):
            yield part[start : start + SPOOL_THRESHOLD_BYTES]


def _build_rejection_response(rejection_reason: RejectionReason) -> Response:
    headers = {protocol.REJECTION_HEADER: rejection_reason.value}
    if rejection_reason is RejectionReason.VERSION:
        headers[protocol.VERSION_HEADER] = __version__
    return Response(status_code=401, headers=headers)


class _HeaderTimeoutProtocol(H11Protocol):
    """Aborts connections without complete headers after `HEADER_TIMEOUT_S`.

    h11 limits only the size of headers, so unauthenticated clients could otherwise stay connected.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._header_deadline = self.loop.time() + HEADER_TIMEOUT_S  # includes the TLS handshake

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.loop.call_at(self._header_deadline, lambda: self.cycle or transport.abort())


class _HandshakeTimeoutServer(uvicorn.Server):
    """Limits the TLS handshake to `HEADER_TIMEOUT_S`. uvicorn has no setting for that."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        for listener in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                partial(_HeaderTimeoutProtocol, self.config, self.server_state, {}),
                sock=listener,
                backlog=self.config.backlog,
                ssl=self.config.ssl,
                ssl_handshake_timeout=HEADER_TIMEOUT_S,
                ssl_shutdown_timeout=HEADER_TIMEOUT_S,
            )
            self.servers.append(server)


@contextmanager
def run_fleet_server(
    fleet_server: FleetServer, listener: socket.socket, ssl_context: ssl.SSLContext
) -> Iterator[threading.Thread]:
    """Serve on `listener` from a background thread until the context exits."""
    config = uvicorn.Config(
        fleet_server,
        interface="asgi3",
        http=_HeaderTimeoutProtocol,
        ws="none",
        lifespan="off",
        ssl_context_factory=lambda *_: ssl_context,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=1,
        proxy_headers=False,
        server_header=False,
        log_config=None,
        log_level="critical",  # unauthenticated clients could otherwise fill the log
    )
    server = _HandshakeTimeoutServer(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
