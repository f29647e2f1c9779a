"""A site's request handlers for one planned run: train, validate, score and summarize."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

from fedrt.client.data.rendering import PreviewImage
from fedrt.client.dataset.partitions import PatientPartitions, ScansByPatient
from fedrt.client.privacy import outcomes
from fedrt.client.privacy.disclosure import summarize_scores
from fedrt.client.privacy.policy import validate_update_release
from fedrt.client.runtime.patient_report import write_patient_report
from fedrt.client.runtime.score_store import ScoreStore
from fedrt.client.training.scores import average_by_metric, write_cases_csv
from fedrt.client.training.task import Task
from fedrt.client.training.trainer import PatientCases, Trainer
from fedrt.shared.config.settings import normalize_name
from fedrt.shared.errors import ErrorCode, FedrtError, SiteError
from fedrt.shared.model.card import write_model_cards
from fedrt.shared.model.file import TrainedModel
from fedrt.shared.model.weights import (
    Weights,
    cast_kernels,
    deserialize_weights,
    encode_update,
    find_weight_mismatch,
)
from fedrt.shared.schema import messages
from fedrt.strategies import build_study_arms
from fedrt.strategies.core.arm import Arm, get_fold_numbers
from fedrt.strategies.core.stages import build_stages

log = logging.getLogger(__name__)


class RunSession:
    def __init__(
        self,
        task: Task,
        partitions: PatientPartitions,
        run_directory: Path,
        check_interrupt: Callable[[], None],
    ) -> None:
        """Write models and per-patient scores to `run_directory`."""
        self.task = task
        self.partitions = partitions
        self.enrollment = enrollment = partitions.enrollment
        self._run_directory = run_directory
        self._arms = build_study_arms(enrollment.manifest)
        work_directory = run_directory / "work" / enrollment.run
        self._trainer = Trainer(task, enrollment.site, work_directory, check_interrupt)
        self._score_store = ScoreStore(task, partitions, work_directory, check_interrupt)

    def list_training_cases(self, arm: Arm) -> PatientCases:
        return _list_preprocessed_cases(self.partitions.select_training_scans(arm))

    def initialize_weights(
        self, request: messages.InitializeWeights
    ) -> outcomes.InitialWeightsOutcome:
        weights = self._trainer.create_initial_weights(self._resolve_stage(request.arm, 1))
        return outcomes.InitialWeightsOutcome(
            cast_kernels(weights, self.task.study.training.transfer)
        )

    def train_round(
        self,
        request: messages.TrainRound,
        packed_weights: bytes | None,
        terms: messages.ReleaseTerms,
    ) -> outcomes.TrainingOutcome:
        arm = self._resolve_stage(request.arm, request.round)
        training_cases = self.list_training_cases(arm)
        validation_scans = self.partitions.select_validation_scans(arm)
        if not training_cases and arm.variant.specific:
            return outcomes.TrainingOutcome()
        if not training_cases:
            raise SiteError(
                ErrorCode.TOO_FEW_PATIENTS,
                f"No training patient remains for {arm.id}.",
                hint="Add patients.",
            )
        if not arm.is_local:
            planned_trainers = arm.get_training_sites(self.enrollment.manifest)
            validate_update_release(
                self.enrollment.site, terms, planned_trainers, request, len(training_cases)
            )
        start_weights = (
            self._load_local_start_weights(arm, request.round)
            if arm.is_local
            else self._unpack_weights(packed_weights)
        )
        weights, loss = self._trainer.train_round(arm, request.round, start_weights, training_cases)
        log.info("%s, round %d: loss %s", arm.id, request.round, loss)
        step_count = len(arm.schedule.get_round_steps(request.round))
        return outcomes.TrainingOutcome(
            patient_count=len(training_cases),
            validation_patient_count=len(validation_scans),
            step_count=step_count,
            sample_count=step_count * arm.schedule.samples_per_step,
            loss=loss,
            update=None if arm.is_local or loss is None else encode_update(weights, start_weights),
        )

    def validate_round(
        self, request: messages.ValidateModel, packed_weights: bytes | None
    ) -> outcomes.ValidationOutcome:
        arm = self._resolve_stage(request.arm, request.round)
        return outcomes.ValidationOutcome(
            self._compute_validation_scores(arm, request.round, packed_weights)
        )

    def rank_trials(self, request: messages.RankTrials) -> outcomes.RankingOutcome:
        trials = [self._resolve_stage(trial, request.round) for trial in request.trials]
        if not all(trial.is_local and trial.model_id == trials[0].model_id for trial in trials):
            raise SiteError(ErrorCode.BAD_REQUEST, "`trials` must belong to one local arm.")
        scores = [self._compute_validation_scores(trial, request.round, None) for trial in trials]
        if all(scores):
            return outcomes.RankingOutcome(
                [-fmean(trial_scores) for trial_scores in scores], "validation"
            )
        losses = [self._trainer.load_round_result(trial, request.round)[1] for trial in trials]
        return outcomes.RankingOutcome(losses, "training loss")

    def detect_structures(
        self, request: messages.DetectStructures, packed_weights: bytes | None
    ) -> outcomes.DetectionOutcome:
        arm = self._resolve_stage(request.arm, request.round)
        if not self.task.study.experiments.rescue:
            raise SiteError(ErrorCode.BAD_REQUEST, "This study does not set `experiments.rescue`.")
        weights = self._load_candidate_weights(arm, request.round, packed_weights)
        detected_by_structure: dict[str, bool] = {}
        for scan_scores in self._trainer.compute_validation_scores(
            weights, self.list_training_cases(arm)
        ):
            for structure, score in average_by_metric(scan_scores).items():
                detected_by_structure[structure] = (
                    detected_by_structure.get(structure, False) or score > 0
                )
            if sum(detected_by_structure.values()) == len(self.task.study.structures):
                break
        return outcomes.DetectionOutcome(detected_by_structure)

    def score_model(
        self, request: messages.ScoreModel, packed_weights: bytes | None
    ) -> outcomes.LocalModelOutcome | None:
        """Score an arm only once, so that a second model cannot probe the same patients."""
        arm, enrollment = (
            self._resolve_stage(request.arm, request.round, is_scoring=True),
            self.enrollment,
        )
        if not self._score_store.has_scores(arm.model_id):
            weights = self._load_candidate_weights(arm, request.round, packed_weights)
            absent_trainers = set(request.absent_trainers)
            if self._has_trained(arm):  # `evaluate` relies on this to exclude training patients
                absent_trainers.discard(enrollment.site)
            provenance = arm.build_provenance(
                enrollment.run, enrollment.manifest, self.task.plan, request.round, absent_trainers
            )
            TrainedModel(weights, provenance).save(self._run_directory)
            score_case = partial(self.task.score_case, [self._trainer.load_network(weights)])
            self._score_store.score_patients(
                arm.model_id, self.partitions.select_test_scans(arm), score_case
            )
        self._trainer.delete_checkpoints(arm)
        return outcomes.LocalModelOutcome(self._load_model(arm).weights) if arm.is_local else None

    def summarize_study(self, request: messages.SummarizeScores) -> outcomes.StudyScores:
        arms, scans = self._arms.values(), self.partitions.scans_by_patient
        series = self._score_store.load_series(
            arm
            for arm in arms
            if self.enrollment.site in arm.scorers
            and arm.strategy not in request.omitted_strategies
        )
        for arm in arms:
            self._trainer.delete_checkpoints(arm)
        write_cases_csv(
            self._run_directory / "cases.csv",
            {entry.variant.name: entry.mean_scores_by_patient for entry in series},
        )
        primary_metric = normalize_name(self.task.study.scoring.primary or "")
        volumes = {
            patient: [
                self.task.compute_volumes_cm3(scan.preprocessed_case) for scan in patient_scans
            ]
            for patient, patient_scans in scans.items()
        }
        scores = outcomes.StudyScores(
            study=self.task.study,
            metrics=tuple(
                sorted(
                    self.task.metrics,
                    key=lambda metric: normalize_name(metric.name) != primary_metric,
                )
            ),
            series=series,
            volumes_cm3=[average_by_metric(scan_volumes) for scan_volumes in volumes.values()],
            scan_kinds_by_patient={
                patient: [
                    outcomes.ScanKind(scan.subgroups, scan_volumes)
                    for scan, scan_volumes in zip(patient_scans, volumes[patient], strict=True)
                ]
                for patient, patient_scans in scans.items()
            },
            fold_by_patient={
                patient: fold
                for fold in get_fold_numbers(self.task.study)
                for patient in self.enrollment.compute_split(fold).test
            },
        )
        write_patient_report(
            self._run_directory / "patients.html",
            self.enrollment,
            series,
            scores.metrics[0],
            self._render_previews,
        )
        # A card is distributed with its model, so it contains only what the policy releases.
        write_model_cards(
            self._run_directory,
            {
                self.enrollment.site: summarize_scores(
                    scores, min_patients=self.partitions.min_patients
                )
            },
            has_simulated_cbct=self.enrollment.manifest.simulated_cbct,
        )
        return scores

    def _has_trained(self, arm: Arm) -> bool:
        return any(
            self.enrollment.site in member.trainers and self.list_training_cases(member)
            for member in (arm, arm.parent_arm)
            if member
        )

    def _render_previews(self, strategy: str, patient_id: str) -> list[PreviewImage]:
        for arm in self._arms.values():
            is_scorer = arm.strategy == strategy and self.enrollment.site in arm.scorers
            if is_scorer and (scans := self.partitions.select_test_scans(arm).get(patient_id)):
                networks = [self._trainer.load_network(self._load_model(arm).weights)]
                return next(
                    filter(
                        None,
                        (
                            self.task.render_previews(networks, scan.preprocessed_case)
                            for scan in scans
                        ),
                    ),
                    [],
                )
        return []

    def _resolve_stage(self, stage_id: str, round_number: int, *, is_scoring: bool = False) -> Arm:
        """Return the stage `stage_id`, if the study assigns that round of it to this site."""
        arm = self._arms.get(stage_id) or self._arms.get(stage_id.rpartition("/")[0])
        if arm and self.enrollment.site in (arm.scorers if is_scoring else arm.trainers):
            for stage in build_stages(arm, self.task.study):
                round_count = stage.schedule.rounds
                if stage.id == stage_id and min(1, round_count) <= round_number <= round_count:
                    return stage
        raise SiteError(
            ErrorCode.BAD_REQUEST,
            f"This site is not assigned to round {round_number} of {stage_id!r}.",
        )

    def _load_local_start_weights(self, arm: Arm, round_number: int) -> Weights:
        if round_number > 1:
            return {}
        if arm.previous_stage:
            return self._trainer.load_round_result(
                arm.previous_stage, arm.previous_stage.schedule.rounds
            )[0]
        return self._load_model(arm.parent_arm).weights if arm.parent_arm else {}

    def _compute_validation_scores(
        self, arm: Arm, round_number: int, packed_weights: bytes | None
    ) -> list[float]:
        weights = self._load_candidate_weights(arm, round_number, packed_weights)
        return self._trainer.validate_round(
            arm,
            round_number,
            weights,
            _list_preprocessed_cases(self.partitions.select_validation_scans(arm)),
        )

    def _load_candidate_weights(
        self, arm: Arm, round_number: int, packed_weights: bytes | None
    ) -> Weights:
        """Load the arm's weights after `round_number`, which must be a validation round."""
        if not arm.schedule.is_validation_round(round_number):
            raise SiteError(
                ErrorCode.BAD_REQUEST, f"{arm.id} has no checkpoint at round {round_number}."
            )
        return (
            self._trainer.load_round_result(arm, round_number)[0]
            if arm.is_local
            else self._unpack_weights(packed_weights)
        )

    def _unpack_weights(self, packed_weights: bytes | None) -> Weights:
        try:
            weights = deserialize_weights(packed_weights or b"")
        except FedrtError as error:
            raise SiteError(ErrorCode.BAD_REQUEST, str(error)) from error
        if mismatch := find_weight_mismatch(
            weights, expected_weights=self._trainer.weight_template
        ):
            raise SiteError(ErrorCode.BAD_REQUEST, f"The received weights have {mismatch}.")
        return weights

    def _load_model(self, arm: Arm) -> TrainedModel:
        path = TrainedModel.get_path(self._run_directory, arm.model_id)
        if not (path.exists() and self._score_store.has_scores(arm.model_id)):
            raise SiteError(
                ErrorCode.STATE_LOST, f"{path} is missing.", hint="Restore it from a backup."
            )
        return TrainedModel.load(path)


def _list_preprocessed_cases(scans_by_patient: ScansByPatient) -> PatientCases:
    return [[scan.preprocessed_case for scan in scans] for scans in scans_by_patient.values()]
