"""`fedrt server start`: the daemon that serves the sites and runs submitted jobs."""

import logging
import socket
import threading
from pathlib import Path

from flwr.app import Message

from fedrt.server.app import create_server_app
from fedrt.server.deployment.certificates import create_server_ssl_context, read_certificate_expiry
from fedrt.server.deployment.site_registry import SiteRegistry
from fedrt.server.deployment.state import (
    JOB_FILE,
    SPOOL_DIRECTORY,
    JobStatus,
    RunJob,
    ServerStatus,
    SiteConnectionStatus,
    load_coordinator,
)
from fedrt.server.state.run_store import RunStore
from fedrt.server.state.status import RunStatus
from fedrt.shared.daemon import POLL_INTERVAL_S, StatusPublisher, lock_state_directory
from fedrt.shared.errors import ERROR_CODE_DESCRIPTIONS, ErrorCode, FedrtError
from fedrt.shared.filesystem import lock_directory
from fedrt.shared.schema.serialization import find_reply_error_code
from fedrt.shared.transport.broker import MessageBroker
from fedrt.shared.transport.fleet_server import FleetServer, run_fleet_server
from fedrt.shared.transport.grid import BrokerGrid, GridStoppedError
from fedrt.shared.transport.protocol import RejectionReason

log = logging.getLogger(__name__)

REJECTION_MESSAGES = {
    RejectionReason.CLOCK: "has a clock skew of over 5 minutes. Synchronize both clocks with NTP",
    RejectionReason.VERSION: ERROR_CODE_DESCRIPTIONS[ErrorCode.VERSION_MISMATCH],
}


class StudyThread:
    """Runs a job's ServerApp. The constructor returns once the run is assigned, or has failed."""

    def __init__(self, job: RunJob, broker: MessageBroker) -> None:
        self.job_status = JobStatus(job_id=job.id, run_directory=job.run_directory)
        self.unapproved_sites: set[str] = set()
        self._broker = broker
        self._grid = BrokerGrid(broker, self._is_final_reply)
        self._started_event = threading.Event()
        self._thread = threading.Thread(target=self._run_job, args=(job,), daemon=True)
        self._thread.start()
        self._started_event.wait()

    def stop(self) -> None:
        self._grid.stop_event.set()

    def join(self, timeout_s: float | None = None) -> bool:
        """Wait up to `timeout_s`, and return whether the thread has ended."""
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run_job(self, job: RunJob) -> None:
        state, error_message = "failed", ""
        try:
            with lock_directory(job.run_directory):
                self._run_study(job)
            state = "finished"
        except GridStoppedError:
            state = "stopped"
        except FedrtError as error:
            error_message = str(error)
        except OSError as error:
            error_message = (
                f"Cannot use {job.run_directory}: {error.strerror}. Fix that, then resume."
            )
        except Exception:
            log.exception("The study failed with an unexpected error.")
            error_message = "The coordinator failed unexpectedly. See its server.log for details."
        self._update_job_status(state=state, error=error_message, progress=None)
        self._started_event.set()

    def _run_study(self, job: RunJob) -> None:
        store = RunStore.open(job.run_directory, job.manifest)
        for site in job.dropped_sites:
            store.drop_site(site)
        self._broker.start_run(store.run.id, store.active_sites)
        self._started_event.set()
        log.info("Running the study in %s.", job.run_directory)
        node_ids_by_site = {site: self._broker.get_node_id(site) for site in store.active_sites}
        self._grid.run_server_app(create_server_app(store, node_ids_by_site, self._record_progress))
        job.model_copy(update={"finished": True}).save(job.run_directory / JOB_FILE)

    def _record_progress(self, progress: RunStatus) -> None:
        self._update_job_status(progress=progress)

    def _update_job_status(self, **fields: object) -> None:
        self.job_status = self.job_status.model_copy(update=fields)

    def _is_final_reply(self, site: str, reply: Message) -> bool:
        """Treat NOT_APPROVED as non-final: the site activates again once it has approved."""
        if find_reply_error_code(reply) is ErrorCode.NOT_APPROVED:
            self.unapproved_sites.add(site)
            return False
        self.unapproved_sites.discard(site)
        return True


def run_coordinator(
    state_directory: Path,
    bind_address: str | None,
    stop_event: threading.Event,
    port: int | None = None,
) -> None:
    """Serve until `stop_event` is set. A job that was running at the last exit resumes."""
    coordinator = load_coordinator(state_directory)
    port = port or coordinator.port
    with lock_state_directory(
        state_directory, error_message=f"The coordinator of {state_directory} is already running."
    ):
        ssl_context = create_server_ssl_context(state_directory)
        with _create_listener(bind_address, port) as listener:
            daemon = CoordinatorDaemon(state_directory)
            publisher = StatusPublisher(state_directory)
            try:
                daemon.reconcile_job()  # before any site is told that it has no run
                with run_fleet_server(daemon.fleet, listener, ssl_context) as thread:
                    log.info(
                        "Listening on port %d, for sites that connect to %s.", port, coordinator.url
                    )
                    while thread.is_alive() and not stop_event.is_set():
                        daemon.reconcile_job()
                        publisher.publish_status(daemon.get_status())
                        stop_event.wait(POLL_INTERVAL_S)
            finally:
                publisher.publish_status(daemon.get_status(), is_running=False)
                daemon.close()
    if not stop_event.is_set():
        raise FedrtError(
            "The coordinator's HTTP server stopped unexpectedly.",
            code="daemon-crashed",
            hint="Start it again.",
        )
    log.info("Stopped. An unfinished study resumes at the next start.")


def _create_listener(bind_address: str | None, port: int) -> socket.socket:
    is_dual_stack = bind_address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in (bind_address or "") else socket.AF_INET
    try:
        return socket.create_server(
            (bind_address or "", port), family=family, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]  # Python adds the address, as a tuple
        raise FedrtError(
            f"Cannot listen on port {port} of {bind_address or 'this machine'}: {cause}.",
            code="cannot-listen",
            hint="Free the port, correct --bind, or choose another port with `fedrt server init "
            "HOST:PORT`. Behind a router or proxy, give the port that it forwards to with "
            "--port.",
        ) from None


class CoordinatorDaemon:
    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._broker = MessageBroker(state_directory / SPOOL_DIRECTORY)
        self.fleet = FleetServer(
            self._broker, lambda: SiteRegistry.from_directory(state_directory).site_names_by_key
        )
        self._certificate_expiry = read_certificate_expiry(state_directory)
        self._study_thread: StudyThread | None = None
        self._job_status = ServerStatus.load_or_default(state_directory).study
        self._site_errors: dict[str, str | None] = {}

    def reconcile_job(self) -> None:
        """Start, stop or reap the study thread, so that it converges on the job file."""
        job = RunJob.from_directory(self._state_directory)
        if self._study_thread:
            if not job or job.stop or job.id != self._study_thread.job_status.job_id:
                self._study_thread.stop()
            has_ended = self._study_thread.join(0)
            self._job_status = status = self._study_thread.job_status
            if not has_ended:
                return
            log.info("The study in %s has %s. %s", status.run_directory, status.state, status.error)
            self._study_thread = None
        if not job or ServerStatus(study=self._job_status).has_job_ended(job):
            self._broker.start_run("", ())
        elif job.stop:
            self._job_status = JobStatus(
                job_id=job.id, run_directory=job.run_directory, state="stopped"
            )
        else:
            self._study_thread = StudyThread(job, self._broker)
            self._job_status = JobStatus(job_id=job.id, run_directory=job.run_directory)

    def close(self) -> None:
        self._broker.close()
        if self._study_thread:
            self._study_thread.stop()
            self._study_thread.join()
        self._broker.start_run("", ())  # deletes the spooled uploads

    def get_status(self) -> ServerStatus:
        registry = SiteRegistry.from_directory(self._state_directory)
        site_errors = {
            name: registry.get_rejection_reason(name) or self._get_site_error(name)
            for name in registry.site_names
        }
        for name, error_message in sorted(site_errors.items() - self._site_errors.items()):
            log.info("Site %s %s.", name, error_message or "is connected")
        self._site_errors = site_errors
        sites = tuple(
            SiteConnectionStatus(name=name, problem=error_message)
            for name, error_message in site_errors.items()
        )
        return ServerStatus(
            certificate_expires=self._certificate_expiry, sites=sites, study=self._job_status
        )

    def _get_site_error(self, site: str) -> str | None:
        contact = self.fleet.contacts_by_site.get(site)
        if not (contact and contact.is_active):
            return "is not connected"
        if contact.rejection_reason:
            return REJECTION_MESSAGES[contact.rejection_reason]
        if self._study_thread and site in self._study_thread.unapproved_sites:
            return ERROR_CODE_DESCRIPTIONS[ErrorCode.NOT_APPROVED]
        return None
