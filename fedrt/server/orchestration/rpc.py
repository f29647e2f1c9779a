"""Typed, asynchronous requests from the coordinator to sites, over a Flower Grid."""

import asyncio
from collections import Counter
from collections.abc import Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from fedrt.shared.errors import ERROR_CODE_DESCRIPTIONS, ErrorCode, FedrtError
from fedrt.shared.schema.messages import ErrorReply, Reply, Request
from fedrt.shared.schema.serialization import (
    MESSAGE_TYPE,
    MalformedMessageError,
    parse_reply,
    serialize_message,
)

MAX_IN_FLIGHT_REQUESTS = 2  # per site: one is in transit while the other is processed
RESEND_DELAY_S = 2.0
VERSION_HINT = "Check the site's fedrt version."


class SiteRequestError(FedrtError):
    def __init__(self, site: str, code: ErrorCode) -> None:
        super().__init__(f"Site {site} {ERROR_CODE_DESCRIPTIONS[code]}.", code=code)
        self.site = site


class SiteRpcClient:
    """`poll_replies` must run concurrently with any `send_request`."""

    def __init__(self, grid: Grid, node_ids: Mapping[str, int], *, poll_interval_s: float) -> None:
        self._grid = grid
        self._node_ids = node_ids
        self._poll_interval_s = poll_interval_s
        self._semaphores = {site: asyncio.Semaphore(MAX_IN_FLIGHT_REQUESTS) for site in node_ids}
        self._pending_replies: dict[str, asyncio.Future[Message]] = {}
        self._pending_counts: Counter[str] = Counter()

    @property
    def pending_sites(self) -> tuple[str, ...]:
        return tuple(site for site in self._node_ids if self._pending_counts[site])

    async def send_request[ReplyT: Reply](
        self, site: str, request: Request, reply_type: type[ReplyT], weights: bytes | None = None
    ) -> tuple[ReplyT, bytes | None]:
        """Return the site's reply and weights. There is no timeout: no site is ever skipped."""
        async with self._semaphores[site]:
            self._pending_counts[site] += 1
            while (message := await self._send_and_receive(site, request, weights)).has_error():
                # Flower lost the message. Resending is safe, because the site caches results.
                await asyncio.sleep(RESEND_DELAY_S)
            self._pending_counts[site] -= 1
        try:
            reply, reply_weights = parse_reply(message)
        except MalformedMessageError as error:
            raise FedrtError(
                f"Site {site} sent a malformed reply.", code="malformed-message", hint=VERSION_HINT
            ) from error
        if isinstance(reply, ErrorReply):
            raise SiteRequestError(site, reply.code)
        if not isinstance(reply, reply_type):
            raise FedrtError(
                f"Site {site} replied {reply.kind!r} to {request.kind!r}; "
                f"expected {reply_type.__name__}.",
                code="unexpected-reply",
                hint=VERSION_HINT,
            )
        return reply, reply_weights

    async def poll_replies(self) -> None:
        """Resolve the future of each pending request with its reply, until cancelled."""
        while True:
            message_ids = list(self._pending_replies)
            replies = (
                list(await asyncio.to_thread(self._grid.pull_messages, message_ids))
                if message_ids
                else []
            )
            for reply in replies:
                future = self._pending_replies.pop(reply.metadata.reply_to_message_id, None)
                if future and not future.done():
                    future.set_result(reply)
            await asyncio.sleep(0 if replies else self._poll_interval_s)

    async def _send_and_receive(
        self, site: str, request: Request, weights: bytes | None
    ) -> Message:
        message = Message(serialize_message(request, weights), self._node_ids[site], MESSAGE_TYPE)
        (message_id,) = await asyncio.to_thread(self._grid.push_messages, [message])
        self._pending_replies[message_id] = future = asyncio.get_running_loop().create_future()
        return await future
