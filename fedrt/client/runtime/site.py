"""A site's runtime: it authorizes requests, keeps the cohort fixed and replies through egress."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from fedrt import __version__
from fedrt.client.config import SitePolicy, SiteSettings
from fedrt.client.data.case import Case
from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import (
    MAX_LISTED_SCANS,
    Cohort,
    ExcludedScan,
    compute_typical_geometry,
    write_excluded_scans,
)
from fedrt.client.dataset.enrollment import ENROLLMENT_RECORD_FILE, EnrollmentRecord
from fedrt.client.dataset.identity import link_patients
from fedrt.client.dataset.partitions import PatientPartitions, merge_aliased_scans
from fedrt.client.dataset.preprocessing import build_scan_rows, preprocess_cohort, write_scans_csv
from fedrt.client.dataset.verification import restore_frozen_names, verify_cohort
from fedrt.client.device import Device
from fedrt.client.privacy import outcomes
from fedrt.client.privacy.audit import AUDIT_FILE, AuditLog
from fedrt.client.privacy.egress import Egress, OutgoingReply
from fedrt.client.privacy.policy import build_release_terms, validate_release_policy
from fedrt.client.runtime.session import RunSession
from fedrt.client.tasks import get_task_class
from fedrt.client.tasks.validation import (
    create_validated_task,
    smoke_test_network,
    validate_network,
)
from fedrt.shared.config.settings import normalize_name, suggest_name
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.errors import ErrorCode, SiteError
from fedrt.shared.schema import messages
from fedrt.shared.schema.messages import Request

log = logging.getLogger(__name__)


PolicyValidator = Callable[[StudyManifest, str, int, SitePolicy], None]


class DataSource(Protocol):
    """The origin of a site's scans."""

    def find_cases(self, study: Study) -> list[Case]:
        """List the current cases for `study`, including unusable ones."""

    def read_cohort(
        self, study: Study, check_interrupt: Callable[[], None]
    ) -> tuple[list[Case], Cohort]:
        """Read the cases and the cohort of a study that has not begun."""


@dataclass(frozen=True)
class DirectoryDataSource:
    """The scans under `data` in site.toml."""

    settings: SiteSettings
    state_directory: Path

    def find_cases(self, study: Study) -> list[Case]:
        if not self.settings.data:
            raise SiteError(ErrorCode.BAD_DATA, "site.toml has no `data` key.", hint="Add it.")
        return find_cases(
            self.settings.data,
            aliases=self.settings.aliases,
            dicom_config=self.settings.dicom,
            patient_pattern=self.settings.patient_pattern,
            structures=study.structures,
            cache_directory=self.state_directory / "cache" / "index",
        )

    def read_cohort(
        self, study: Study, check_interrupt: Callable[[], None]
    ) -> tuple[list[Case], Cohort]:
        cases = self.find_cases(study)
        return cases, link_patients(Cohort.from_cases(cases, None, check_interrupt))


class Site:
    """Handles one request at a time, and persists all state under `state_directory`."""

    def __init__(
        self,
        settings: SiteSettings,
        state_directory: Path,
        *,
        is_approved: Callable[[StudyManifest, str], bool],
        validate_policy: PolicyValidator = validate_release_policy,
        data_source: DataSource | None = None,
    ) -> None:
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.settings = settings
        self.state_directory = state_directory
        self.device = Device.from_name(settings.device, settings.threads)
        self.egress = Egress(settings.policy, AuditLog(state_directory / AUDIT_FILE))
        self.interrupt_event = threading.Event()  # while set, work ends within one step
        self._is_approved = is_approved
        self._validate_policy = validate_policy
        self._data_source = data_source or DirectoryDataSource(settings, state_directory)
        self._current_session: RunSession | None = None
        self._last_read_cohorts: dict[str, Cohort] = {}  # by study id, for their file fingerprints

    def handle_request(self, request: Request, weights: bytes | None = None) -> OutgoingReply:
        return self.egress.process_request(
            request, partial(self._dispatch_request, request, weights)
        )

    def get_run_directory(self, run_id: str) -> Path:
        """Return the directory of a run's models and per-patient scores."""
        return self.state_directory / "runs" / run_id

    def get_session(self, run_id: str) -> RunSession:
        if not (self._current_session and self._current_session.enrollment.run == run_id):
            self._current_session = self._create_session(self._load_enrollment(run_id))
        return self._current_session

    def _dispatch_request(self, request: Request, weights: bytes | None) -> outcomes.Outcome:
        if isinstance(request, messages.EnrollSite):
            return self._enroll_in_run(request)
        if isinstance(request, messages.PrepareCohort):
            self._prepare_run(request)
            return None
        session = self.get_session(request.run)
        self._authorize_study(session.enrollment.manifest, session.enrollment.site)
        match request:
            case messages.InitializeWeights():
                return session.initialize_weights(request)
            case messages.TrainRound():
                terms = self._build_release_terms(session.enrollment)
                return session.train_round(request, weights, terms)
            case messages.ValidateModel():
                return session.validate_round(request, weights)
            case messages.RankTrials():
                return session.rank_trials(request)
            case messages.DetectStructures():
                return session.detect_structures(request, weights)
            case messages.ScoreModel():
                return session.score_model(request, weights)
            case messages.SummarizeScores():
                return session.summarize_study(request)

    def _authorize_study(self, manifest: StudyManifest, site_name: str) -> None:
        if not self._is_approved(manifest, site_name):
            raise SiteError(ErrorCode.NOT_APPROVED, f"Study {manifest.study.id} is not approved.")
        self.device.activate(deterministic=manifest.study.training.deterministic)

    def _build_release_terms(self, enrollment: EnrollmentRecord) -> messages.ReleaseTerms:
        return build_release_terms(
            enrollment.manifest,
            enrollment.site,
            self.settings.policy,
            has_one_site_approval=enrollment.has_one_site_approval,
        )

    def _enroll_in_run(self, request: messages.EnrollSite) -> outcomes.EnrollmentOutcome:
        if request.version != __version__:
            raise SiteError(
                ErrorCode.VERSION_MISMATCH,
                f"The coordinator runs fedrt {request.version!r}, and this site {__version__}.",
            )
        manifest, study = request.manifest, request.manifest.study
        if request.site not in manifest.sites:
            raise SiteError(ErrorCode.NOT_APPROVED, f"Study {study.id} does not list this site.")
        self._authorize_study(manifest, request.site)
        path = self.get_run_directory(request.run) / ENROLLMENT_RECORD_FILE
        stored = EnrollmentRecord.load(path) if path.exists() else None
        planned_enrollment = (
            stored if stored and stored.run == request.run and stored.plan else None
        )
        if planned_enrollment and (planned_enrollment.manifest, planned_enrollment.site) != (
            manifest,
            request.site,
        ):
            raise SiteError(
                ErrorCode.BAD_REQUEST, f"Run {request.run} began with a different study."
            )
        _validate_primary_metric(study)
        signature = validate_network(study, self.settings, self.device)
        cases, cohort = self._read_cohort(
            study, planned_enrollment.cohort if planned_enrollment else None
        )
        excluded_scans = cohort.excluded_scans
        _report_excluded_scans(
            excluded_scans, excluded_scans, bool(cohort.scans), request.site, path.parent
        )
        _log_missing_structures(cases, cohort, study, request.site)
        _log_patient_aliases(cohort, request.site)
        input_patients = {
            case.patient
            for case in cases
            if case.is_usable and get_task_class(study).is_model_input(case)
        }
        patient_count = cohort.count_patients(input_patients)
        self._validate_policy(manifest, request.site, patient_count, self.settings.policy)
        enrollment = planned_enrollment or EnrollmentRecord(
            run=request.run,
            manifest=manifest,
            site=request.site,
            cohort=cohort,
            min_validation_patients=self.settings.policy.min_patients,
        )
        enrollment.save(path)
        is_training_site = request.site in manifest.training_sites
        reply = messages.EnrolledSite(
            n_patients=cohort.count_patients(),
            n_scans=len(cohort.scans),
            structures=tuple(name for name in study.structures if cohort.has_structure(name)),
            geometry=(
                compute_typical_geometry(cases, cohort.resolve_patient)
                if is_training_site
                else None
            ),
            hardware=self.device.hardware,
            network_signature=signature,
            release_terms=self._build_release_terms(enrollment),
            training_patient_counts=(
                enrollment.count_training_patients(input_patients) if is_training_site else {}
            ),
        )
        return outcomes.EnrollmentOutcome(
            reply,
            {
                name: enrollment.count_min_training_patients(name)
                for name in study.experiments.subgroups
            },
        )

    def _prepare_run(self, request: messages.PrepareCohort) -> None:
        enrollment = self._load_enrollment(request.run)
        if enrollment.plan not in (None, request.plan):
            raise SiteError(
                ErrorCode.BAD_REQUEST, f"Run {request.run} began with a different plan."
            )
        enrollment = enrollment.model_copy(update={"plan": request.plan})
        self._current_session = self._create_session(enrollment)
        run_directory = self.get_run_directory(request.run)
        enrollment.cohort.save(self._get_cohort_path(enrollment.manifest.study))
        self._current_session.partitions.write_splits(run_directory / "splits.csv")
        enrollment.save(run_directory / ENROLLMENT_RECORD_FILE)

    def _create_session(self, enrollment: EnrollmentRecord) -> RunSession:
        """Validate the plan and the cohort, and preprocess every case that is not yet cached."""
        study, plan = enrollment.manifest.study, enrollment.plan
        self._authorize_study(enrollment.manifest, enrollment.site)
        if not plan:
            raise SiteError(ErrorCode.BAD_REQUEST, f"Run {enrollment.run} has no plan yet.")
        task = create_validated_task(study, plan, self.settings, self.device)
        smoke_test_network(task, self.settings)

        run_directory = self.get_run_directory(enrollment.run)
        # Even if every scan is cached: a patient may have been deleted while the site was stopped.
        cases, _ = self._read_cohort(study, enrollment.cohort)
        scans, rejected_scans = preprocess_cohort(
            task,
            enrollment.cohort,
            self.state_directory / "cache",
            lambda: cases,
            self.check_interrupt,
        )
        _report_excluded_scans(
            [*enrollment.cohort.excluded_scans, *rejected_scans],
            rejected_scans,
            bool(scans),
            enrollment.site,
            run_directory,
        )
        write_scans_csv(
            run_directory, build_scan_rows(task, scans, enrollment.cohort.patient_aliases)
        )
        partitions = PatientPartitions(
            enrollment,
            merge_aliased_scans(scans, enrollment.cohort),
            self.settings.policy.min_patients,
        )
        return RunSession(task, partitions, run_directory, self.check_interrupt)

    def _read_cohort(
        self, study: Study, frozen_cohort: Cohort | None = None
    ) -> tuple[list[Case], Cohort]:
        """Read the current data, which must match the cohort frozen at the study's first run."""
        if self._get_cohort_path(study).exists():
            frozen_cohort = Cohort.load(self._get_cohort_path(study))
        if not frozen_cohort:
            cases, cohort = self._data_source.read_cohort(study, self.check_interrupt)
            self._last_read_cohorts[study.id] = cohort
            return cases, cohort
        cases = restore_frozen_names(self._data_source.find_cases(study), [frozen_cohort])
        self._last_read_cohorts[study.id] = cohort = Cohort.from_cases(
            cases, self._last_read_cohorts.get(study.id, frozen_cohort), self.check_interrupt
        )
        verify_cohort(cohort, frozen_cohort)
        return cases, frozen_cohort

    def _get_cohort_path(self, study: Study) -> Path:
        return self.state_directory / "cohorts" / f"{study.id}.json"

    def _load_enrollment(self, run_id: str) -> EnrollmentRecord:
        path = self.get_run_directory(run_id) / ENROLLMENT_RECORD_FILE
        if not path.exists():
            raise SiteError(ErrorCode.STATE_LOST, f"This site has not enrolled in run {run_id}.")
        return EnrollmentRecord.load(path)

    def check_interrupt(self) -> None:
        if self.interrupt_event.is_set():
            raise SiteError(ErrorCode.INTERRUPTED, "The request was interrupted.")


def _validate_primary_metric(study: Study) -> None:
    """Validate `scoring.primary`. Only a site has the task's code, and so its metrics."""
    names = [metric.name for metric in get_task_class(study).metrics if metric.better != "zero"]
    if (primary := study.scoring.primary) and normalize_name(primary) not in map(
        normalize_name, names
    ):
        raise SiteError(
            ErrorCode.BAD_REQUEST,
            f"scoring.primary: models cannot be ranked by {primary!r}.",
            hint=suggest_name(primary, names),
        )


def _report_excluded_scans(
    excluded_scans: Sequence[ExcludedScan],
    newly_excluded_scans: Sequence[ExcludedScan],
    has_usable_scans: bool,
    site_name: str,
    run_directory: Path,
) -> None:
    """Write and log the excluded scans, and raise if no scan is usable."""
    path = write_excluded_scans(run_directory, excluded_scans)
    listing = "".join(f"\n  {scan}" for scan in newly_excluded_scans[:MAX_LISTED_SCANS])
    if not has_usable_scans:
        raise SiteError(ErrorCode.BAD_DATA, f"No scan is usable. {path} lists them all.{listing}")
    if newly_excluded_scans:
        log.warning(
            "%s excludes %d scans, listed in %s.%s",
            site_name,
            len(newly_excluded_scans),
            path,
            listing,
        )


def _log_patient_aliases(cohort: Cohort, site_name: str) -> None:
    scanned_ids = cohort.scans_by_patient
    pairs = [
        f"{alias} is {patient}"
        for alias, patient in cohort.patient_aliases.items()
        if alias in scanned_ids
    ]
    if pairs:
        log.warning(
            "By their images, some patient ids at %s are one patient: %s. scans.csv lists all %d.",
            site_name,
            "; ".join(pairs[:MAX_LISTED_SCANS]),
            len(pairs),
        )


def _log_missing_structures(
    cases: list[Case], cohort: Cohort, study: Study, site_name: str
) -> None:
    available_names = sorted({name for case in cases if case.scan for name in case.scan.structures})
    for name in study.structures:
        if not cohort.has_structure(name):
            log.warning(
                "No patient at %s has %s. %s", site_name, name, suggest_name(name, available_names)
            )
