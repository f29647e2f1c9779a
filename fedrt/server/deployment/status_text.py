"""The text of `fedrt server status`."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from fedrt.server.deployment.state import NOT_RUNNING_MESSAGE, START_HINT, JobStatus, ServerStatus
from fedrt.shared.schema.invitation import CoordinatorEndpoint

CERTIFICATE_RENEWAL_WINDOW = timedelta(days=30)


def format_server_status(coordinator: CoordinatorEndpoint, status: ServerStatus) -> str:
    return "\n".join(_iter_status_lines(coordinator, status))


def _iter_status_lines(coordinator: CoordinatorEndpoint, status: ServerStatus) -> Iterator[str]:
    if not status.is_running:
        yield f"{NOT_RUNNING_MESSAGE} {START_HINT}"
        if status.study and status.study.state == "running":
            yield f"The study in {status.study.run_directory} will then resume."
        return
    yield f"The coordinator is running at {coordinator.url}."
    expiry = status.certificate_expires
    if expiry and expiry - datetime.now(UTC) < CERTIFICATE_RENEWAL_WINDOW:
        yield f"Its certificate expires on {expiry:%Y-%m-%d}. Renew it with `fedrt server init`."
    yield "\nSites" if status.sites else "\nNo site yet. Begin with `fedrt server invite NAME`."
    for site in status.sites:
        yield f"  {site.name} {site.problem or 'is connected'}."
    if status.study:
        yield from _iter_job_status_lines(status.study)


def _iter_job_status_lines(job_status: JobStatus) -> Iterator[str]:
    progress = job_status.progress
    subject = f"\nThe study in {job_status.run_directory}"
    if job_status.state != "running":
        yield f"{subject} has {job_status.state}. {job_status.error}".rstrip()
        return
    yield f"{subject} is {progress.phase if progress else 'starting'}."
    if not progress:
        return
    yield f"{sum(arm.scored for arm in progress.arms)} of {len(progress.arms)} models are done."
    active_arms = [arm for arm in progress.arms if arm.rounds_done and not arm.scored]
    width = max((len(arm.id) for arm in active_arms), default=0)
    for arm in active_arms:
        yield f"  {arm.id:{width}}  round {arm.rounds_done} of {arm.rounds}"
    if progress.awaited:
        yield f"Waiting for: {', '.join(progress.awaited)}"
    if progress.seconds_left is not None:
        yield f"Time left: about {timedelta(seconds=round(progress.seconds_left))}"
