"""The subprocess that runs the site's ClientApp for the duration of one run.

Killing it releases the device immediately. Its crash does not close the connection, and its
training does not compete with transfers for the GIL.
"""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedrt.client.deployment.state import WORKER_LOG_FILE
from fedrt.shared.daemon import configure_logging, start_parent_watchdog
from fedrt.shared.errors import ErrorCode, FedrtError, SiteError

log = logging.getLogger(__name__)

ClientAppFactory = Callable[[Path], ClientApp]  # picklable; takes the state directory


class WorkerProcess:
    def __init__(self, app_factory: ClientAppFactory, state_directory: Path) -> None:
        spawn_context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = spawn_context.Pipe()
        self._process = spawn_context.Process(
            target=_run_worker, args=(app_factory, state_directory, child_pipe)
        )
        self._process.start()
        child_pipe.close()

    def handle_request(self, request: Message) -> Message:
        """Return the worker's reply to `request`. Raises SiteError if the process dies."""
        try:
            self._pipe.send(request)
            return self._pipe.recv()
        except EOFError, OSError:
            self._process.join()
            exit_code = self._process.exitcode
            # SIGKILL is how Linux ends a process when memory runs out.
            code = ErrorCode.OUT_OF_MEMORY if exit_code == -signal.SIGKILL else ErrorCode.INTERNAL
            raise SiteError(code, f"The worker process exited with code {exit_code}.") from None

    def kill(self) -> None:
        """Kill the process. The site's stored state is crash-safe."""
        self._process.kill()
        self._process.join()


def _run_worker(app_factory: ClientAppFactory, state_directory: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    start_parent_watchdog()
    configure_logging(state_directory / WORKER_LOG_FILE)
    try:
        app = app_factory(state_directory)
        context = Context(run_id=0, node_id=0, node_config={}, state=RecordDict(), run_config={})
        while True:
            pipe.send(app(pipe.recv(), context))
    except EOFError, ConnectionError:
        pass  # the parent is gone
    except Exception as error:
        log.error("The worker failed: %s", error, exc_info=not isinstance(error, FedrtError))
        os._exit(1)
