"""Run a study in one process, through the same ServerApp and ClientApp as a deployment."""

import itertools
import logging
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
from flwr.serverapp import Grid

from fedrt.client.app import create_client_app
from fedrt.client.config import SiteSettings
from fedrt.client.data.case import Case
from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import Cohort
from fedrt.client.dataset.identity import link_patients
from fedrt.client.dataset.splits import partition_patients
from fedrt.client.dataset.verification import restore_frozen_names
from fedrt.client.gpus import list_usable_gpus
from fedrt.client.runtime.site import Site
from fedrt.server.app import create_server_app
from fedrt.server.orchestration.rpc import SiteRequestError
from fedrt.server.state.results import RESULTS_FILE, StudyResults
from fedrt.server.state.run_store import RunStore
from fedrt.server.state.status import RunStatus, StatusCallback
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.cpu import count_available_cores
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import encode_file_name, lock_directory
from fedrt.shared.records import VersionedRecord
from fedrt.simulations.grid import InProcessGrid, InProcessNode, create_node_context
from fedrt.simulations.sites import (
    PooledSite,
    SharedCohortReader,
    SimulatedDataSource,
    SimulatedSite,
)
from fedrt.strategies.core.arm import POOLED_SITE

SIMULATION_LOG_FILE = "sites/log.txt"  # under sites/, because it may contain patient ids


class SiteAssignment(VersionedRecord):
    """The site of each patient of a split cohort. Stored, so that new patients reassign nobody."""

    sites: dict[str, str]


def run_in_process(
    manifest: StudyManifest,
    settings_by_site: Mapping[str, SiteSettings],
    run_directory: Path,
    status_callback: StatusCallback = lambda status: None,
    *,
    split: bool = False,
) -> StudyResults:
    """Run or resume a study. With `split`, all sites name one cohort, which is partitioned."""
    settings_by_site = assign_devices(settings_by_site)
    with lock_directory(run_directory), _log_to_file(run_directory / SIMULATION_LOG_FILE):
        store = RunStore.open(run_directory, manifest, split=split)
        cases_by_site, cohort = (
            _partition_cases(store, settings_by_site[manifest.sites[0]]) if split else ({}, None)
        )
        cohort_reader = SharedCohortReader(count_cpu_workers(settings_by_site.values()), cohort)
        sites: dict[str, Site] = {}
        for name in manifest.sites:
            settings = settings_by_site[name]
            state_directory = run_directory / "sites" / encode_file_name(name)
            data_source = SimulatedDataSource(
                settings, state_directory, name, cohort_reader, cases_by_site.get(name)
            )
            cohort_reader.data_sources[name] = data_source
            sites[name] = SimulatedSite(settings, state_directory, data_source)
        if any(POOLED_SITE in arm.trainers for arm in store.list_active_arms()):
            training_sites = [sites[name] for name in manifest.training_sites]
            sites[POOLED_SITE] = PooledSite(
                training_sites[0].settings, run_directory / "pool", training_sites
            )
        _run_server_app(store, sites, status_callback)
        shutil.rmtree(run_directory / "pool" / "work", ignore_errors=True)
        return StudyResults.load(run_directory / RESULTS_FILE)


def _run_server_app(
    store: RunStore, sites: Mapping[str, Site], status_callback: StatusCallback
) -> None:
    node_ids = {name: node_id for node_id, name in enumerate(sites, 2)}  # 1 is the coordinator
    worker_count = count_cpu_workers(site.settings for site in sites.values())
    executors: dict[torch.device, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
    executors[torch.device("cpu")] = ThreadPoolExecutor(worker_count)
    grid = InProcessGrid(
        {
            node_ids[name]: InProcessNode(
                create_client_app(site), executors[site.device.torch_device]
            )
            for name, site in sites.items()
        }
    )
    stop_event = threading.Event()

    def publish_status(status: RunStatus) -> None:
        if stop_event.is_set():
            raise CancelledError
        status_callback(status)

    # Use a separate thread: the caller's may already run an event loop, as in a notebook.
    coordinator = ThreadPoolExecutor(1)
    app = create_server_app(store, node_ids, publish_status, poll_interval_s=0.002)
    try:
        future = coordinator.submit(app, cast(Grid, grid), create_node_context(1))
        while not future.done():  # poll: a signal delivered to another thread interrupts no wait
            wait([future], timeout=0.05)
        future.result()
    except SiteRequestError as failure:
        # Unlike a coordinator, the user of a simulation may see the site's error message.
        cause = sites[failure.site].egress.last_error
        if isinstance(cause, FedrtError):
            raise FedrtError(
                f"At site {failure.site}: {cause.message}", code=cause.code, hint=cause.hint
            ) from cause
        raise FedrtError(
            f"{failure} {store.run_directory / SIMULATION_LOG_FILE} has: {cause!r}",
            code=failure.code,
        ) from cause
    finally:
        stop_event.set()
        for site in sites.values():
            site.interrupt_event.set()
        coordinator.shutdown()
        grid.close()


def assign_devices(settings_by_site: Mapping[str, SiteSettings]) -> dict[str, SiteSettings]:
    """Distribute sites over GPUs, and cores over sites, unless their settings specify them."""
    gpus = (
        list_usable_gpus()
        if any(site.device == "auto" for site in settings_by_site.values())
        else []
    )
    devices = itertools.cycle(gpus or ["cpu"])
    # Concurrent single-threaded sites are faster than sequential multi-threaded ones.
    threads = max(1, count_available_cores() // len(settings_by_site))
    return {
        name: site.model_copy(
            update={
                "device": next(devices) if site.device == "auto" else site.device,
                "threads": site.threads or threads,
            }
        )
        for name, site in settings_by_site.items()
    }


def count_cpu_workers(site_settings: Iterable[SiteSettings]) -> int:
    """Count the sites that can run concurrently on the CPU, after `assign_devices`."""
    return max(1, count_available_cores() // max(site.threads or 1 for site in site_settings))


def _partition_cases(
    store: RunStore, settings: SiteSettings
) -> tuple[dict[str, list[Case]], Cohort | None]:
    """Partition the usable patients. The others go to the first site, which reports them.

    Also return the whole cohort, unless the assignment was stored and so no image was read.
    """
    site_names, study = store.run.manifest.sites, store.run.manifest.study
    path = store.run_directory / "sites" / "split.json"
    assert settings.data
    cases = find_cases(
        settings.data,
        aliases=settings.aliases,
        dicom_config=settings.dicom,
        patient_pattern=settings.patient_pattern,
        structures=study.structures,
        cache_directory=path.with_name(".index"),
    )
    cohort = None
    if store.run.plan and path.exists():
        cohort_paths = path.parent.glob(f"*/cohorts/{study.id}.json")
        cases = restore_frozen_names(cases, list(map(Cohort.load, cohort_paths)))
    else:
        cohort = link_patients(Cohort.from_cases(cases))
        patients = set(map(cohort.resolve_patient, cohort.split_patient_ids))
        if len(patients) < 2 * len(site_names):
            reasons = (
                f" {case.patient}: {issue}"
                for case in cases
                for issue in case.issues
                if issue.is_fatal
            )
            raise FedrtError(
                f"{settings.data} has {len(patients)} usable patients, "
                f"too few for {len(site_names)} sites.{next(reasons, '')}",
                code="too-few-patients",
                hint="Use fewer --sites, or run `fedrt check`.",
            )
        partitions = zip(
            site_names,
            partition_patients(patients, len(site_names), "sites", study.seed),
            strict=True,
        )
        sites = {patient: name for name, partition in partitions for patient in partition}
        sites |= {alias: sites[patient] for alias, patient in cohort.patient_aliases.items()}
        SiteAssignment(sites=sites).save(path)
    site_by_patient = SiteAssignment.load(path).sites
    return {
        name: [case for case in cases if site_by_patient.get(case.patient, site_names[0]) == name]
        for name in site_names
    }, cohort


@contextmanager
def _log_to_file(log_path: Path) -> Iterator[None]:
    log_path.parent.mkdir(mode=0o700, exist_ok=True)
    handler = logging.FileHandler(log_path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("fedrt")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
