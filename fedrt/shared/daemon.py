"""Process support for the daemons and their workers: locks, logging, shutdown and heartbeat."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Self

from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import lock_directory
from fedrt.shared.records import VersionedRecord

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.2
HEARTBEAT_INTERVAL_S = 3.0
HEARTBEAT_TIMEOUT_S = 5 * HEARTBEAT_INTERVAL_S
STATUS_FILE = "status.json"


def load_optional_record[RecordT: VersionedRecord](
    record_type: type[RecordT], path: Path
) -> RecordT | None:
    try:
        return record_type.load(path)
    except FileNotFoundError, NotADirectoryError:
        return None


def create_private_directory(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)


@contextmanager
def lock_state_directory(
    state_directory: Path, *, error_message: str, hint: str = ""
) -> Iterator[None]:
    """Lock `state_directory`, or raise `error_message` if another process holds the lock."""
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(state_directory))
        except FedrtError:
            raise FedrtError(error_message, code="already-running", hint=hint) from None
        yield


def configure_logging(log_path: Path) -> None:
    """Log to stderr, and to rotating files of 20 MB in total."""
    file_handler = RotatingFileHandler(log_path, maxBytes=5 << 20, backupCount=3, encoding="utf-8")
    logging.basicConfig(
        format="%(asctime)s %(message)s", handlers=[logging.StreamHandler(), file_handler]
    )
    logging.getLogger("fedrt").setLevel(logging.INFO)
    logging.getLogger("flwr").disabled = True  # Flower logs every message
    logging.raiseExceptions = False  # a full disk is reported by the write that fails


def install_stop_signal_handlers() -> threading.Event:
    """Return an event that SIGINT and SIGTERM set."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # Set it from a thread: the handler may interrupt `wait`, which holds the event's lock.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())
    return stop_event


def start_parent_watchdog() -> None:
    """Exit this `multiprocessing` child when its parent dies, to release its locks and device."""
    parent = multiprocessing.parent_process()
    assert parent

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


class HeartbeatStatus(VersionedRecord):
    """A status file that a daemon rewrites periodically to show that it is alive."""

    written_at: float = 0.0  # 0 after a clean stop

    @property
    def is_running(self) -> bool:
        return time.time() - self.written_at < HEARTBEAT_TIMEOUT_S

    @classmethod
    def load_or_default(cls, state_directory: Path) -> Self:
        return load_optional_record(cls, state_directory / STATUS_FILE) or cls()


class StatusPublisher:
    """Writes the status when it changes, and at least every `HEARTBEAT_INTERVAL_S`."""

    def __init__(self, state_directory: Path) -> None:
        self._status_path = state_directory / STATUS_FILE
        self._last_status: HeartbeatStatus | None = None
        self._written_at = 0.0

    def publish_status(self, status: HeartbeatStatus, *, is_running: bool = True) -> None:
        now = time.time()
        if (
            is_running
            and status == self._last_status
            and 0 <= now - self._written_at < HEARTBEAT_INTERVAL_S
        ):
            return
        self._last_status, self._written_at = status, now
        try:
            self._save_status(status.model_copy(update={"written_at": now if is_running else 0.0}))
        except OSError as error:
            log.error("Cannot write %s: %s.", self._status_path, error.strerror)

    def _save_status(self, status: HeartbeatStatus) -> None:
        try:
            status.save(self._status_path)
        except OSError:
            self._status_path.unlink(missing_ok=True)  # frees space on a full disk
            status.save(self._status_path)
