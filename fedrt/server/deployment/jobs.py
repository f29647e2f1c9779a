"""Submitting, monitoring and stopping jobs, through the coordinator's state directory."""

import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from fedrt.server.deployment.site_registry import SiteRegistry, resolve_site_name
from fedrt.server.deployment.state import (
    JOB_FILE,
    NOT_RUNNING_MESSAGE,
    START_HINT,
    RunJob,
    ServerStatus,
    load_coordinator,
)
from fedrt.server.state.results import RESULTS_FILE, StudyResults
from fedrt.server.state.run_store import RUN_FILE, RunRecord, RunStore, resolve_resumed_manifest
from fedrt.server.state.status import StatusCallback
from fedrt.shared.config.registry import select_strategies
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.daemon import POLL_INTERVAL_S, load_optional_record
from fedrt.shared.errors import FedrtError

JOB_LOCK_FILE = ".order.lock"


def build_manifest(
    state_directory: Path,
    study: Study,
    run_directory: Path | None,
    *,
    sites: Sequence[str] = (),
    score_only: Sequence[str] = (),
    phantoms: bool = False,
) -> StudyManifest:
    """Resolve the participating sites, and build the manifest of `study`.

    Without `sites`, a new run takes all admitted sites, and a resumed run keeps its sites. Without
    `run_directory` nothing will run, so `sites` need not be registered.
    """
    if names := select_strategies(lambda traits: traits.is_simulation_only, study.strategies):
        raise FedrtError(
            f"strategies: `{names[0]}` needs all scans on one machine, so it runs only in "
            "`fedrt simulate`.",
            code="simulation-only-strategy",
            hint="Remove it.",
        )
    if run_directory or not sites:
        load_coordinator(state_directory)
    run = run_directory and load_optional_record(RunRecord, run_directory / RUN_FILE)
    registry = SiteRegistry.from_directory(state_directory)
    if run_directory and run and not RunJob.from_directory(run_directory):
        raise FedrtError(
            f"{run_directory} contains a simulation.",
            code="simulated-run",
            hint="Choose another --out.",
        )
    admitted_sites = sorted(registry.admitted)
    previous_sites = run.manifest.sites if run else ()
    known_sites = (
        (*registry.site_names, *previous_sites)
        if run_directory
        else (*sites, *score_only, *admitted_sites)
    )
    selected_sites, scored_sites = (
        [resolve_site_name(name, known_sites) for name in names] for names in (sites, score_only)
    )
    for site in (*selected_sites, *scored_sites):
        if (
            run_directory
            and site not in previous_sites
            and (reason := registry.get_rejection_reason(site))
        ):
            raise FedrtError(
                f"{site} {reason}.",
                code="site-not-admitted",
                hint="Admit it with `fedrt server add`, or omit it.",
            )
    if run and not selected_sites:
        scored_sites = scored_sites or list(run.manifest.score_only)
    all_sites = tuple(
        dict.fromkeys((*(selected_sites or previous_sites or admitted_sites), *scored_sites))
    )
    if {*all_sites} == {*previous_sites}:
        all_sites = previous_sites  # the order of the options is irrelevant
    if not all_sites:
        raise FedrtError(
            "No site has been admitted.",
            code="no-sites",
            hint="Send each site a file from `fedrt server invite NAME`, and give its request to "
            "`fedrt server add`.",
        )
    score_only_sites = tuple(site for site in all_sites if site in scored_sites)
    manifest = StudyManifest.from_study(
        study, all_sites, score_only=score_only_sites, phantoms=phantoms
    )
    return resolve_resumed_manifest(run_directory, manifest) if run_directory else manifest


def find_finished_results(
    manifest: StudyManifest, run_directory: Path, dropped_sites: Sequence[str] = ()
) -> StudyResults | None:
    """Return the stored results if the run of `manifest` has finished, without contacting sites."""
    last_job = RunJob.from_directory(run_directory)
    sites_to_drop = {resolve_site_name(name, manifest.sites) for name in dropped_sites}
    if (
        last_job
        and last_job.finished
        and last_job.manifest == manifest
        and sites_to_drop <= set(last_job.dropped_sites)
    ):
        return StudyResults.load(run_directory / RESULTS_FILE)
    return None


def submit_job(
    state_directory: Path,
    manifest: StudyManifest,
    run_directory: Path,
    dropped_sites: Sequence[str] = (),
) -> RunJob:
    """Submit a job that starts or resumes a study, or return the equivalent running job."""
    run = load_optional_record(RunRecord, run_directory / RUN_FILE)
    run_directory = run_directory.resolve()
    sites_to_drop = {resolve_site_name(name, manifest.sites) for name in dropped_sites}
    if run and run.manifest == manifest:
        sites_to_drop.update(run.dropped)
    elif run and run.plan:
        RunStore.open(run_directory, manifest)  # raises, naming what changed
    # Validate in a scratch directory, so that invalid input cannot disturb a running study.
    with tempfile.TemporaryDirectory() as scratch_directory:
        store = RunStore.open(Path(scratch_directory), manifest)
        for site in sites_to_drop:
            store.drop_site(site)
    with FileLock(state_directory / JOB_LOCK_FILE):
        status = ServerStatus.load_or_default(state_directory)
        current_job = RunJob.from_directory(state_directory)
        if not status.is_running:
            raise FedrtError(NOT_RUNNING_MESSAGE, code="coordinator-not-running", hint=START_HINT)
        if current_job and not (current_job.stop or status.has_job_ended(current_job)):
            if (current_job.run_directory, current_job.manifest) != (run_directory, manifest):
                raise FedrtError(
                    f"The coordinator is running another study in {current_job.run_directory}.",
                    code="coordinator-busy",
                    hint="Wait for it, or stop it with `fedrt stop`.",
                )
            if sites_to_drop <= set(current_job.dropped_sites):
                return current_job
        job = RunJob(
            id=secrets.token_hex(8),
            state_directory=state_directory.resolve(),
            run_directory=run_directory,
            manifest=manifest,
            dropped_sites=tuple(sorted(sites_to_drop)),
        )
        job.save(run_directory / JOB_FILE)  # lets `fedrt stop` find the state directory
        job.save(state_directory / JOB_FILE)
    return job


def wait_for_job(
    job: RunJob, on_status: StatusCallback, report_blocker: Callable[[str], None]
) -> StudyResults:
    """Wait for the results of `job`. `report_blocker` receives each new cause of delay."""
    reported_blockers: set[str] = set()
    while True:
        status = ServerStatus.load_or_default(job.state_directory)
        current_job = RunJob.from_directory(job.state_directory)
        if current_job and (current_job.run_directory, current_job.manifest) == (
            job.run_directory,
            job.manifest,
        ):
            job = current_job  # perhaps resumed from another terminal
        elif not status.has_job_ended(job):
            raise FedrtError(
                "The coordinator has started another study.",
                code="job-superseded",
                hint="See its server.log for the outcome of this study.",
            )
        job_status = status.study if status.study and status.study.job_id == job.id else None
        if job_status and job_status.state == "finished":
            return StudyResults.load(job.run_directory / RESULTS_FILE)
        if job_status and job_status.error:
            raise FedrtError(job_status.error, code="study-failed")
        if job_status and job_status.state != "running":
            raise FedrtError(
                "The study was stopped.", code="study-stopped", hint="The same command resumes it."
            )
        if job_status and job_status.progress:
            on_status(job_status.progress)
        blockers = set(_iter_blockers(status))
        for blocker in sorted(blockers - reported_blockers):
            report_blocker(blocker)
        reported_blockers = blockers
        time.sleep(POLL_INTERVAL_S)


def _iter_blockers(status: ServerStatus) -> Iterator[str]:
    if not status.is_running:
        yield f"{NOT_RUNNING_MESSAGE} {START_HINT} The study will then resume."
    elif status.study and status.study.progress:
        for site in status.sites:
            if site.problem and site.name in status.study.progress.awaited:
                yield f"Waiting for {site.name}, which {site.problem}."


def stop_study(run_directory: Path) -> bool:
    """Stop the study in `run_directory`, also across restarts. Return whether it was running."""
    if not (submitted_job := RunJob.from_directory(run_directory)):
        raise FedrtError(
            f"{run_directory} is not a run directory of `fedrt run`.",
            code="not-a-run",
            hint="Give the directory that was its --out.",
        )
    state_directory = submitted_job.state_directory
    load_coordinator(state_directory)
    with FileLock(state_directory / JOB_LOCK_FILE):
        job = RunJob.from_directory(state_directory)
        if (
            not job
            or job.run_directory != submitted_job.run_directory
            or ServerStatus.load_or_default(state_directory).has_job_ended(job)
        ):
            return False
        job.model_copy(update={"stop": True}).save(state_directory / JOB_FILE)
        while (
            status := ServerStatus.load_or_default(state_directory)
        ).is_running and not status.has_job_ended(job):
            time.sleep(POLL_INTERVAL_S)
    return True
