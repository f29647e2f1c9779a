"""`fedrt client start`: the daemon that holds the connection and runs a worker for each study."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from flwr.app import Message
from flwr.clientapp import ClientApp

from fedrt.client.config import SITE_FILE, SiteSettings
from fedrt.client.data.listing import is_directory_or_archive
from fedrt.client.deployment.dispatcher import RequestDispatcher
from fedrt.client.deployment.preflight import validate_site_device
from fedrt.client.deployment.state import (
    KEY_FILE,
    ClientStatus,
    StudyApprovals,
    check_study_approval,
    delete_proposal,
    load_site_invitation,
)
from fedrt.client.deployment.worker import ClientAppFactory
from fedrt.shared.daemon import POLL_INTERVAL_S, StatusPublisher, lock_state_directory
from fedrt.shared.errors import ErrorCode, FedrtError
from fedrt.shared.schema.serialization import find_reply_error_code
from fedrt.shared.transport.fleet_client import RETRY_INTERVAL_S, FleetClient, SessionResetError
from fedrt.shared.transport.tls import create_client_ssl_context, load_private_key

log = logging.getLogger(__name__)

MAX_BACKLOG = 8  # a conforming coordinator sends two requests at a time


def create_installed_app(state_directory: Path) -> ClientApp:
    """Create the locally installed ClientApp, the only code that a site runs for a coordinator."""
    from fedrt.client.app import create_client_app  # imports torch, which only the worker needs
    from fedrt.client.runtime.site import Site

    settings = SiteSettings.from_toml_file(state_directory / SITE_FILE)
    is_approved = partial(check_study_approval, state_directory, settings.policy.accept_any_study)
    return create_client_app(Site(settings, state_directory, is_approved=is_approved))


def validate_site_setup(state_directory: Path) -> None:
    """Raise at startup the errors that would otherwise occur when a study begins."""
    load_site_invitation(state_directory)
    settings = SiteSettings.from_toml_file(state_directory / SITE_FILE)
    if settings.data is None or not is_directory_or_archive(settings.data):
        raise FedrtError(
            f"{state_directory / SITE_FILE}: `data` is not a directory or a zip archive.",
            code="missing-data-directory",
            hint="Set it to the directory of the scans.",
        )
    if not find_spec("torch"):
        raise FedrtError(
            "A site needs the imaging libraries.",
            code="missing-dependency",
            hint='Run `pip install ".[client]"`.',
        )
    validate_site_device(state_directory)


def run_agent(
    state_directory: Path,
    stop_event: threading.Event,
    app_factory: ClientAppFactory = create_installed_app,
) -> None:
    """Run until `stop_event` is set, through any network or coordinator failure."""
    with lock_state_directory(
        state_directory, error_message=f"The site of {state_directory} is already running."
    ):
        agent = SiteAgent(state_directory, app_factory, stop_event)
        publisher = StatusPublisher(state_directory)
        receiver = threading.Thread(target=agent.run_receive_loop, daemon=True)
        receiver.start()
        try:
            while receiver.is_alive() and not (agent.has_crashed or stop_event.is_set()):
                agent.reload_approvals()
                publisher.publish_status(agent.get_status())
                stop_event.wait(POLL_INTERVAL_S)
        finally:
            agent.close()
            publisher.publish_status(ClientStatus(), is_running=False)
    if not stop_event.is_set():
        raise FedrtError(
            "The site failed with the unexpected error above.",
            code="daemon-crashed",
            hint="Start it again.",
        )
    log.info("Stopped. An unfinished study resumes at the next start.")


class SiteAgent:
    """Receives requests from the coordinator, and routes them to the current run's dispatcher."""

    def __init__(
        self, state_directory: Path, app_factory: ClientAppFactory, stop_event: threading.Event
    ) -> None:
        coordinator = load_site_invitation(state_directory).coordinator
        ssl_context = create_client_ssl_context(coordinator.authority)
        private_key = load_private_key(state_directory / KEY_FILE)
        self._fleet_client = FleetClient(
            coordinator.url, ssl_context, private_key, self._set_connection_error
        )
        self._state_directory = state_directory
        self._app_factory = app_factory
        self._stop_event = stop_event
        self._approvals = StudyApprovals.from_directory(state_directory)
        self._connection_error: str | None = "Connecting."
        self._failure_code: ErrorCode | None = None
        self._dispatcher: RequestDispatcher | None = None
        self._lock = threading.Lock()
        self._is_active = False  # False makes the receive loop activate the node again
        self._is_closed = False

    @property
    def has_crashed(self) -> bool:
        return bool((dispatcher := self._dispatcher) and dispatcher.has_crashed)

    def get_status(self) -> ClientStatus:
        dispatcher = self._dispatcher
        run_id, task = (dispatcher.run_id, dispatcher.current_task) if dispatcher else ("", "")
        return ClientStatus(
            connection_error=self._connection_error,
            run=run_id,
            task=task,
            failure=self._failure_code,
        )

    def reload_approvals(self) -> None:
        approvals, previous_approvals = (
            StudyApprovals.from_directory(self._state_directory),
            self._approvals,
        )
        if approvals != previous_approvals:
            has_withdrawal = any(
                manifest not in approvals.manifests for manifest in previous_approvals.manifests
            )
            # An approval covers the current settings, so stop a worker that has older ones.
            if has_withdrawal or (
                (dispatcher := self._dispatcher) and dispatcher.has_stale_settings
            ):
                self._switch_run("")
            # Reset last, or a request received meanwhile would be discarded and never resent.
            self._approvals, self._is_active = approvals, False

    def run_receive_loop(self) -> None:
        while not self._is_closed:
            try:
                self._receive_request()
            except SessionResetError:
                self._is_active = False  # the current task continues, and will be requested again
            except FedrtError as error:
                self._is_active = False
                self._set_connection_error(str(error))
                self._switch_run("")
                self._stop_event.wait(RETRY_INTERVAL_S)

    def close(self) -> None:
        self._is_closed = True
        self._switch_run("")
        self._fleet_client.close()

    def _receive_request(self) -> None:
        if not self._is_active:
            self._is_active = True
            if dispatcher := self._dispatcher:
                dispatcher.clear_pending_requests()
            self._fleet_client.activate_node()
        request = self._fleet_client.receive_request()
        if dispatcher := self._switch_run(self._fleet_client.assigned_run_id):
            if request:
                dispatcher.submit_request(request)
            while dispatcher.backlog_size >= MAX_BACKLOG and dispatcher is self._dispatcher:
                self._stop_event.wait(POLL_INTERVAL_S)
        elif not self._fleet_client.assigned_run_id:
            delete_proposal(self._state_directory)  # the coordinator has abandoned that study

    def _send_reply(self, reply: Message, should_send: Callable[[], bool]) -> None:
        if (code := find_reply_error_code(reply)) not in (None, ErrorCode.NOT_APPROVED):
            self._failure_code = code
        try:
            self._fleet_client.send_reply(reply, should_send)
        except SessionResetError:
            pass  # the request was cancelled
        except FedrtError:
            self._is_active = False  # so that the coordinator asks for this reply again

    def _switch_run(self, run_id: str) -> RequestDispatcher | None:
        with self._lock:
            if self._dispatcher and self._dispatcher.run_id != run_id:
                self._dispatcher.close()
                log.info("Left run %s, and released the device.", self._dispatcher.run_id)
                self._dispatcher = None
            if run_id and not self._dispatcher and not self._is_closed:
                log.info("The coordinator assigned run %s.", run_id)
                self._failure_code = None
                self._dispatcher = RequestDispatcher(
                    run_id, self._app_factory, self._state_directory, self._send_reply
                )
            return self._dispatcher

    def _set_connection_error(self, error_message: str | None) -> None:
        if error_message != self._connection_error and not self._is_closed:
            log.info("%s", error_message or "Connected to the coordinator.")
            self._connection_error = error_message
