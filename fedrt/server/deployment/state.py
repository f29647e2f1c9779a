"""The files in the coordinator's state directory, which are the daemon's only control channel."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from fedrt.server.state.status import RunStatus
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.daemon import HeartbeatStatus, load_optional_record
from fedrt.shared.errors import FedrtError
from fedrt.shared.records import Record, VersionedRecord, serialize_as
from fedrt.shared.schema.invitation import CoordinatorEndpoint

COORDINATOR_FILE = "coordinator.json"
JOB_FILE = "order.json"
SPOOL_DIRECTORY = ".uploads"  # emptied at every start, so its name must not collide with a user's
NOT_RUNNING_MESSAGE = "The coordinator is not running."
START_HINT = "Start it with `fedrt server start`."


def load_coordinator(state_directory: Path) -> CoordinatorEndpoint:
    if not (state_directory / COORDINATOR_FILE).exists():
        raise FedrtError(
            f"There is no coordinator in {state_directory}.",
            code="no-coordinator",
            hint="Create one with `fedrt server init`, or give its directory with --folder.",
        )
    return CoordinatorEndpoint.load(state_directory / COORDINATOR_FILE)


class RunJob(VersionedRecord):
    """The study that the coordinator should run, from `fedrt run` and `fedrt stop`."""

    id: str  # new for every start or resumption
    state_directory: Annotated[Path, serialize_as("server")]
    run_directory: Annotated[Path, serialize_as("out")]
    manifest: Annotated[StudyManifest, serialize_as("charter")]
    dropped_sites: Annotated[tuple[str, ...], serialize_as("without")] = ()
    stop: bool = False
    finished: bool = False  # set in the run directory's copy, once every output is written

    @classmethod
    def from_directory(cls, directory: Path) -> RunJob | None:
        return load_optional_record(cls, directory / JOB_FILE)


class JobStatus(Record):
    """The state and progress of a job."""

    job_id: Annotated[str, serialize_as("order")]
    run_directory: Annotated[Path, serialize_as("out")]
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    error: str = ""
    progress: RunStatus | None = None


class SiteConnectionStatus(Record):
    name: str
    problem: str | None  # why the site is unavailable, as a phrase to follow its name


class ServerStatus(HeartbeatStatus):
    certificate_expires: datetime | None = None
    sites: tuple[SiteConnectionStatus, ...] = ()
    study: JobStatus | None = None

    def has_job_ended(self, job: RunJob) -> bool:
        job_status = self.study
        return (
            job_status is not None and job_status.job_id == job.id and job_status.state != "running"
        )
