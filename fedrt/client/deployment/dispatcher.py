"""Dispatches the requests of one run to a worker, while a second thread uploads the replies."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from flwr.app import Message

from fedrt.client.config import SITE_FILE, SitePolicy
from fedrt.client.deployment.worker import ClientAppFactory, WorkerProcess
from fedrt.client.privacy.audit import AUDIT_FILE, AuditLog
from fedrt.client.privacy.egress import Egress
from fedrt.shared.errors import SiteError
from fedrt.shared.schema.messages import Request
from fedrt.shared.schema.serialization import (
    MESSAGE_TYPE,
    MalformedMessageError,
    parse_request,
    serialize_message,
)

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3  # per request, if the worker dies

ReplySender = Callable[[Message, Callable[[], bool]], None]  # (reply, should_send)


class RequestDispatcher:
    def __init__(
        self,
        run_id: str,
        app_factory: ClientAppFactory,
        state_directory: Path,
        send_reply: ReplySender,
    ) -> None:
        self.run_id = run_id
        self.current_task = ""
        self._app_factory = app_factory
        self._state_directory = state_directory
        self._send_reply = send_reply
        self._initial_settings_bytes = self._read_settings_bytes()
        self._request_queue: SimpleQueue[Message | None] = SimpleQueue()
        self._reply_queue: SimpleQueue[Message | None] = SimpleQueue()
        self._lock = threading.Lock()  # prevents a worker from starting after `close`
        self._worker: WorkerProcess | None = None
        self._is_closed = False
        loops = (self._run_request_loop, self._run_send_loop)
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    @property
    def has_crashed(self) -> bool:
        return not (all(thread.is_alive() for thread in self._threads) or self._is_closed)

    @property
    def has_stale_settings(self) -> bool:
        """Whether site.toml has changed. A worker reads it only at startup."""
        return self._read_settings_bytes() != self._initial_settings_bytes

    def _read_settings_bytes(self) -> bytes | None:
        with suppress(OSError):  # the worker reports it
            return (self._state_directory / SITE_FILE).read_bytes()
        return None

    @property
    def backlog_size(self) -> int:
        return self._request_queue.qsize() + self._reply_queue.qsize()

    def submit_request(self, request: Message) -> None:
        self._request_queue.put(request)

    def clear_pending_requests(self) -> None:
        with suppress(Empty):
            while not self._is_closed:
                self._request_queue.get_nowait()

    def close(self) -> None:
        """Kill the worker and cancel uploads. The device is released when this returns."""
        with self._lock:
            self._is_closed = True
            if self._worker:
                self._worker.kill()
        self._request_queue.put(None)
        self._reply_queue.put(None)

    def _run_request_loop(self) -> None:
        while (message := self._request_queue.get()) and not self._is_closed:
            try:
                request = parse_request(message)[0]
            except MalformedMessageError:
                request = None  # the ClientApp rejects it
            message.metadata.message_type = MESSAGE_TYPE  # Flower raises on any other type
            self.current_task = _format_request(request)
            if reply := self._process_request(message, request):
                self._reply_queue.put(reply)
            self.current_task = ""

    def _process_request(self, message: Message, request: Request | None) -> Message | None:
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            with self._lock:
                if self._is_closed:
                    break
                self._worker = worker = self._worker or WorkerProcess(
                    self._app_factory, self._state_directory
                )
            try:
                return worker.handle_request(message)
            except SiteError as error:
                self._worker = None
                if self._is_closed:
                    break
                if not attempts_left:
                    egress = Egress(SitePolicy(), AuditLog(self._state_directory / AUDIT_FILE))
                    return Message(
                        serialize_message(egress.reject_request(request, error)), reply_to=message
                    )
                log.warning("%s Retrying.", error)
        return None

    def _run_send_loop(self) -> None:
        while (reply := self._reply_queue.get()) and not self._is_closed:
            self._send_reply(reply, lambda: not self._is_closed)


def _format_request(request: Request | None) -> str:
    if request is None:
        return "an unreadable request"
    if hasattr(request, "arm") and hasattr(request, "round"):
        return f"{request.kind} {request.arm!r:.80}, round {request.round}"
    return request.kind
