"""Sites in a simulation, whose user has access to the data of all of them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fedrt.client.config import SitePolicy, SiteSettings
from fedrt.client.data.case import Case
from fedrt.client.dataset.cohort import Cohort
from fedrt.client.dataset.identity import link_patients_across_sites
from fedrt.client.dataset.partitions import PatientPartitions, ScansByPatient
from fedrt.client.runtime.session import RunSession
from fedrt.client.runtime.site import DataSource, DirectoryDataSource, Site
from fedrt.client.tasks import create_task
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.errors import ErrorCode, SiteError
from fedrt.strategies.core.arm import POOLED_SITE, Arm


def _validate_simulation_policy(
    manifest: StudyManifest, site_name: str, patient_count: int, policy: SitePolicy
) -> None:
    """Require only one training and one test patient, because nothing leaves the machine."""
    if patient_count < 2 and site_name in manifest.training_sites:
        raise SiteError(
            ErrorCode.TOO_FEW_PATIENTS,
            f"A training site needs at least 2 patients, but has {patient_count}.",
            hint="Add patients.",
        )


class SharedCohortReader:
    """Reads the cohorts of all sites at once, so that each patient is used at only one."""

    def __init__(self, worker_count: int, cached_cohort: Cohort | None = None) -> None:
        """`cached_cohort` has scans that were already read."""
        self.data_sources: dict[str, DataSource] = {}  # by site, in order of precedence
        self._worker_count, self._cached_cohort = worker_count, cached_cohort
        self._lock = threading.Lock()
        self._futures: dict[str, Future[tuple[list[Case], Cohort]]] = {}
        self._linked_cohorts: dict[str, Cohort] = {}

    def read_cohort(
        self, site_name: str, study: Study, check_interrupt: Callable[[], None]
    ) -> tuple[list[Case], Cohort]:
        def read_site(data_source: DataSource) -> tuple[list[Case], Cohort]:
            cases = data_source.find_cases(study)
            return cases, Cohort.from_cases(cases, self._cached_cohort, check_interrupt)

        with self._lock:
            if not self._futures:
                with ThreadPoolExecutor(self._worker_count) as executor:
                    futures = {
                        name: executor.submit(read_site, data_source)
                        for name, data_source in self.data_sources.items()
                    }
                # A site that cannot be read raises its own error, which stops the run.
                self._linked_cohorts = link_patients_across_sites(
                    {
                        name: future.result()[1]
                        for name, future in futures.items()
                        if not future.exception()
                    }
                )
                self._futures = futures
        return self._futures[site_name].result()[0], self._linked_cohorts[site_name]


@dataclass(frozen=True)
class SimulatedDataSource(DirectoryDataSource):
    """A site's directory or its partition of a cohort, without the patients of earlier sites."""

    site_name: str
    cohort_reader: SharedCohortReader
    assigned_cases: list[Case] | None = None

    def find_cases(self, study: Study) -> list[Case]:
        return super().find_cases(study) if self.assigned_cases is None else self.assigned_cases

    def read_cohort(
        self, study: Study, check_interrupt: Callable[[], None]
    ) -> tuple[list[Case], Cohort]:
        return self.cohort_reader.read_cohort(self.site_name, study, check_interrupt)


class SimulatedSite(Site):
    """Approves every study, releases local models, and stores one run in `state_directory`."""

    def __init__(
        self, settings: SiteSettings, state_directory: Path, data_source: DataSource | None = None
    ) -> None:
        if "release_own_models" not in settings.policy.model_fields_set:
            policy = settings.policy.model_copy(update={"release_own_models": True})
            settings = settings.model_copy(update={"policy": policy})
        super().__init__(
            settings,
            state_directory,
            is_approved=lambda manifest, site_name: True,
            validate_policy=_validate_simulation_policy,
            data_source=data_source,
        )

    def get_run_directory(self, run_id: str) -> Path:
        return self.state_directory


@dataclass(frozen=True)
class _PooledPartitions(PatientPartitions):
    """The patients of several sites, each in the role that its site assigned."""

    site_partitions: Sequence[PatientPartitions]

    def select_training_scans(self, arm: Arm) -> ScansByPatient:
        return _merge_scans(site.select_training_scans(arm) for site in self.site_partitions)

    def select_validation_scans(self, arm: Arm) -> ScansByPatient:
        return _merge_scans(site.select_validation_scans(arm) for site in self.site_partitions)


def _merge_scans(scans_by_site: Iterable[ScansByPatient]) -> ScansByPatient:
    """Prefix patient ids with the site index, because they are unique only within a site."""
    return {
        f"{site_index}/{patient}": scans
        for site_index, site_scans in enumerate(scans_by_site)
        for patient, scans in site_scans.items()
    }


class PooledSite(SimulatedSite):
    """Trains centrally on the patients of `sites`."""

    def __init__(
        self, settings: SiteSettings, state_directory: Path, sites: Sequence[Site]
    ) -> None:
        super().__init__(settings, state_directory)
        self._sites = sites
        self._pooled_session: RunSession | None = None

    def get_session(self, run_id: str) -> RunSession:
        if not self._pooled_session:
            sessions = [site.get_session(run_id) for site in self._sites]
            site_task = sessions[0].task
            partitions = _PooledPartitions(
                enrollment=sessions[0].enrollment.model_copy(update={"site": POOLED_SITE}),
                scans_by_patient={},
                min_patients=1,
                site_partitions=[session.partitions for session in sessions],
            )
            task = create_task(
                site_task.study, site_task.plan, self.device, site_task.network_factory
            )
            self._pooled_session = RunSession(
                task, partitions, self.state_directory, self.check_interrupt
            )
        return self._pooled_session
