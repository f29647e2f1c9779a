"""Execution of one arm: trials, training, checkpoint selection and scoring."""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace

from fedrt.server.orchestration.participation import list_absent_trainers
from fedrt.server.orchestration.rounds import (
    StageRunner,
    TrainingDivergedError,
    unpack_site_weights,
)
from fedrt.server.orchestration.rpc import VERSION_HINT, SiteRpcClient
from fedrt.server.state.results import ArmRecord, TrialRecord
from fedrt.server.state.run_store import RunStore
from fedrt.server.state.status import ArmStatus
from fedrt.shared.errors import FedrtError
from fedrt.shared.model.file import TrainedModel
from fedrt.shared.model.weights import serialize_weights
from fedrt.shared.schema.messages import (
    DetectedStructures,
    DetectStructures,
    DoneReply,
    RankedTrials,
    RankingBasis,
    RankTrials,
    ScoreModel,
)
from fedrt.strategies.core import stages
from fedrt.strategies.core.arm import Arm


class ArmRunner:
    """Every decision depends only on stored values, so a resumed arm repeats its decisions."""

    def __init__(self, arm: Arm, store: RunStore, rpc_client: SiteRpcClient) -> None:
        self.arm = arm
        self.record = store.load_arm_record(arm)
        self._store, self._rpc_client = store, rpc_client
        self._study = store.run.manifest.study
        self._trial_runners = [
            StageRunner(trial, store, rpc_client) for trial in stages.build_trials(arm, self._study)
        ]
        self._planned_round_count = stages.count_planned_rounds(arm, self._study)

    def get_status(self) -> ArmStatus:
        schedule = self.arm.schedule
        completed_rounds = sum(trial.record.rounds_done for trial in self._trial_runners)
        return ArmStatus(
            id=self.arm.id,
            strategy=self.arm.strategy,
            rounds_done=self._planned_round_count
            if self.record.scored
            else min(completed_rounds, self._planned_round_count),
            rounds=self._planned_round_count,
            round_cost=schedule.local_steps * schedule.samples_per_step * len(self.arm.trainers),
            scored=self.record.scored,
        )

    async def train_and_score(self) -> None:
        if self.record.scored:
            return
        if not self.arm.schedule.steps:
            await self._score_cross_site()
        else:
            # Commit before scoring, after which the sites delete the trials' checkpoints.
            if self.record.chosen_round is None:
                self._commit_record(await self._train_stages())
            await self._score_and_save_model()
        self._commit_record(self.record.model_copy(update={"scored": True}))

    def _commit_record(self, record: ArmRecord) -> None:
        self._store.commit_record(record)
        self.record = record

    async def _train_stages(self) -> ArmRecord:
        final_stage, basis = await self._run_successive_halving()
        await final_stage.train_until_round(final_stage.arm.schedule.rounds)
        record = final_stage.record.model_copy(
            update={"trials": self._build_trial_records(final_stage), "chosen_on": basis}
        )
        if self._study.experiments.rescue and (
            collapsed := await self._find_collapsed_structures(final_stage)
        ):
            final_stage = StageRunner(
                stages.build_recall_retraining_stage(final_stage.arm), self._store, self._rpc_client
            )
            await final_stage.train_until_round(final_stage.arm.schedule.rounds)
            retraining_counters = final_stage.record.counters_by_site
            counters_by_site = {
                site: counters.accumulate(retraining_counters.get(site))
                for site, counters in record.counters_by_site.items()
            }
            record = record.model_copy(
                update={"collapsed": collapsed, "counters_by_site": counters_by_site}
            )
        selects_best = self._study.training.checkpoint == "best"
        selected_round = (
            final_stage.record.best_round if selects_best else final_stage.record.rounds_done
        )
        selection = {
            "id": self.arm.id,
            "stage": final_stage.arm.stage,
            "chosen_round": selected_round,
        }
        return record.model_copy(update=selection)

    async def _score_and_save_model(self) -> None:
        """Have the sites score the selected checkpoint, and save it as a model."""
        run, selected_round = self._store.run, self.record.chosen_round
        assert run.plan and selected_round
        # Use the manifest's arm, because a dropped site may have trained early rounds.
        stage = replace(self._store.manifest_arms[self.arm.id], stage=self.record.stage)
        weights = None if stage.is_local else self._store.read_checkpoint(stage, selected_round)
        site_weights = await self._request_scoring(stage, selected_round, weights)
        # A local model is returned only if the site's policy releases it.
        if model_weights := weights or site_weights:
            provenance = stage.build_provenance(
                run.id,
                run.manifest,
                run.plan,
                selected_round,
                list_absent_trainers(stage, self._store),
            )
            TrainedModel(unpack_site_weights(stage.trainers[0], model_weights), provenance).save(
                self._store.run_directory
            )

    async def _score_cross_site(self) -> None:
        assert self.arm.parent_arm
        path = TrainedModel.get_path(self._store.run_directory, self.arm.parent_arm.model_id)
        if path.exists():
            await self._request_scoring(
                self.arm, 0, serialize_weights(TrainedModel.load(path).weights)
            )

    async def _run_successive_halving(self) -> tuple[StageRunner, RankingBasis | None]:
        retained_trials, basis = self._trial_runners, None
        for halving_round, retained_count in stages.count_retained_trials(
            len(retained_trials), retained_trials[0].arm.schedule.halving_rounds
        ).items():
            for trial in retained_trials:
                with suppress(TrainingDivergedError):  # a diverged trial is only eliminated
                    await trial.train_until_round(halving_round)
            if not (
                retained_trials := [
                    trial for trial in retained_trials if trial.record.rounds_done >= halving_round
                ]
            ):
                raise FedrtError(
                    f"Every trial of {self.arm.id} diverged.",
                    code="training-diverged",
                    hint="Use lower learning rates.",
                )
            ranked_trials, basis = await self._rank_trials(retained_trials, halving_round)
            retained_trials = ranked_trials[:retained_count]
        return retained_trials[0], basis

    async def _rank_trials(
        self, trials: list[StageRunner], round_number: int
    ) -> tuple[list[StageRunner], RankingBasis]:
        if self.arm.is_local:
            site, trial_ids = self.arm.trainers[0], tuple(trial.arm.id for trial in trials)
            request = RankTrials(run=self._store.run.id, trials=trial_ids, round=round_number)
            reply, _ = await self._rpc_client.send_request(site, request, RankedTrials)
            if sorted(reply.order) != list(range(len(trials))):
                raise FedrtError(
                    f"Site {site} returned the order {reply.order} for {len(trials)} trials.",
                    code="unexpected-reply",
                    hint=VERSION_HINT,
                )
            return [trials[index] for index in reply.order], reply.basis
        if round_number in trials[0].record.validation:
            return sorted(
                trials, key=lambda trial: -trial.record.validation.get(round_number, -math.inf)
            ), "validation"
        if round_number in trials[0].record.losses:
            return sorted(
                trials, key=lambda trial: trial.record.losses.get(round_number, math.inf)
            ), "training loss"
        return trials, "order"

    def _build_trial_records(self, best_trial: StageRunner) -> tuple[TrialRecord, ...]:
        return tuple(
            TrialRecord(
                init_index=trial.arm.init_index,
                learning_rate=trial.arm.schedule.learning_rate,
                rounds_done=trial.record.rounds_done,
                won=trial is best_trial,
            )
            for trial in self._trial_runners
            if trial.arm.stage
        )

    async def _find_collapsed_structures(self, stage_runner: StageRunner) -> tuple[str, ...]:
        """Return the structures that the model detects in no patient of any site."""
        last_round = stage_runner.arm.schedule.rounds
        request = DetectStructures(
            run=self._store.run.id, arm=stage_runner.arm.id, round=last_round
        )
        weights = stage_runner.load_weights(last_round)
        responses = await asyncio.gather(
            *(
                self._rpc_client.send_request(site, request, DetectedStructures, weights)
                for site in self.arm.trainers
            )
        )
        return tuple(
            name
            for name in self._study.structures
            if {
                reply.detected_by_structure[name]
                for reply, _ in responses
                if name in reply.detected_by_structure
            }
            == {False}
        )

    async def _request_scoring(
        self, stage: Arm, round_number: int, weights: bytes | None
    ) -> bytes | None:
        request = ScoreModel(
            run=self._store.run.id,
            arm=stage.id,
            round=round_number,
            absent_trainers=list_absent_trainers(stage, self._store),
        )
        responses = await asyncio.gather(
            *(
                self._rpc_client.send_request(site, request, DoneReply, weights)
                for site in self.arm.scorers
            )
        )
        return responses[0][1]
