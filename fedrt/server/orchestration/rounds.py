"""The rounds of one stage of an arm."""

import asyncio
import os
import tempfile
from statistics import fmean

from fedrt.server.aggregation import create_aggregator
from fedrt.server.orchestration.participation import count_remaining_patients
from fedrt.server.orchestration.rpc import VERSION_HINT, SiteRpcClient
from fedrt.server.state.results import ArmRecord, TrainingCounters
from fedrt.server.state.run_store import RunStore
from fedrt.shared.errors import FedrtError
from fedrt.shared.model.weights import Weights, deserialize_weights, serialize_weights
from fedrt.shared.schema.messages import (
    DoneReply,
    InitializeWeights,
    TrainedRound,
    TrainRound,
    ValidatedModel,
    ValidateModel,
)
from fedrt.strategies.core.arm import Arm


class TrainingDivergedError(FedrtError):
    """A site's loss or weights became NaN or infinite."""


class StageRunner:
    """Commits each round before starting the next, so an interruption loses at most one."""

    def __init__(self, arm: Arm, store: RunStore, rpc_client: SiteRpcClient) -> None:
        self.arm = arm
        self.record = store.load_arm_record(arm)
        self._store, self._send_request = store, rpc_client.send_request

    async def train_until_round(self, last_round: int) -> None:
        while (completed_rounds := self.record.rounds_done) < last_round:
            global_weights = (
                self.load_weights(completed_rounds)
                if completed_rounds
                else await self._fetch_initial_weights()
            )
            record, weights = await self._train_round(completed_rounds + 1, global_weights)
            if self.arm.schedule.is_validation_round(record.rounds_done):
                record = await self._validate_round(record, weights)
            self._store.commit_record(record, weights)
            self.record = record

    def load_weights(self, round_number: int) -> bytes | None:
        """Return the serialized weights, or None in a local arm, whose site stores them."""
        return None if self.arm.is_local else self._store.read_checkpoint(self.arm, round_number)

    async def _fetch_initial_weights(self) -> bytes | None:
        if self.arm.is_local:
            return None
        if previous_stage := self.arm.previous_stage:
            return self._store.read_checkpoint(previous_stage, previous_stage.schedule.rounds)
        site = self.arm.trainers[0]
        request = InitializeWeights(run=self._store.run.id, arm=self.arm.id)
        _, weights = await self._send_request(site, request, DoneReply)
        unpack_site_weights(site, weights)
        return weights

    async def _train_round(
        self, round_number: int, global_weights: bytes | None
    ) -> tuple[ArmRecord, bytes | None]:
        request = TrainRound(
            run=self._store.run.id,
            arm=self.arm.id,
            round=round_number,
            patient_count_by_trainer=count_remaining_patients(self.arm, self._store),
        )
        aggregator = (
            create_aggregator(deserialize_weights(global_weights)) if global_weights else None
        )
        replies: dict[str, TrainedRound] = {}
        # Spool updates to disk and aggregate them in site order, so a slow site costs no memory.
        with tempfile.TemporaryFile(dir=self._store.run_directory) as spool:

            async def fetch_update(site: str) -> tuple[int, int]:
                replies[site], update = await self._send_request(
                    site, request, TrainedRound, global_weights
                )
                return spool.seek(0, os.SEEK_END), spool.write(update or b"")

            async with asyncio.TaskGroup() as group:
                tasks_by_site = {
                    site: group.create_task(fetch_update(site)) for site in self.arm.trainers
                }
                for site, task in tasks_by_site.items():
                    offset, size = await task
                    reply = replies[site]
                    is_skipped = self.arm.variant.specific and not reply.n_patients
                    if aggregator and reply.is_finite and not is_skipped:
                        spool.seek(offset)
                        aggregator.add_update(
                            site, unpack_site_weights(site, spool.read(size)), reply.n_patients
                        )
        replies = {site: replies[site] for site in self.arm.trainers}  # not in order of arrival
        if diverged_sites := [site for site, reply in replies.items() if not reply.is_finite]:
            raise TrainingDivergedError(
                f"Training produced NaN or infinity at {', '.join(diverged_sites)}, "
                f"in round {round_number} of {self.arm.id}.",
                code="training-diverged",
                hint="Lower `learning_rate`, and start a new run.",
            )
        if not any(reply.n_patients for reply in replies.values()):
            raise FedrtError(
                f"No site has enough patients to train {self.arm.id}.",
                code="too-few-patients",
                hint="Remove it from the study.",
            )
        weights = serialize_weights(aggregator.compute_weights()) if aggregator else None
        return _with_round_results(self.record, round_number, replies), weights

    async def _validate_round(self, record: ArmRecord, weights: bytes | None) -> ArmRecord:
        request = ValidateModel(run=self._store.run.id, arm=self.arm.id, round=record.rounds_done)
        responses = await asyncio.gather(
            *(
                self._send_request(site, request, ValidatedModel, weights)
                for site in self.arm.trainers
                if record.counters_by_site[site].n_validation_patients
            )
        )
        score_by_round = _aggregate_round_metric(
            request.round, [(reply.score, reply.n_patients) for reply, _ in responses]
        )
        return record.model_copy(update={"validation": record.validation | score_by_round})


def unpack_site_weights(site: str, packed_weights: bytes | None) -> Weights:
    try:
        return deserialize_weights(packed_weights or b"")
    except FedrtError as error:
        raise FedrtError(
            f"Site {site} sent unreadable weights.", code="invalid-weights", hint=VERSION_HINT
        ) from error


def _with_round_results(
    record: ArmRecord, round_number: int, replies: dict[str, TrainedRound]
) -> ArmRecord:
    counters_by_site = record.counters_by_site | {
        site: record.counters_by_site.get(site, TrainingCounters()).accumulate(reply)
        for site, reply in replies.items()
    }
    loss = _aggregate_round_metric(
        round_number, [(reply.loss, reply.n_patients) for reply in replies.values()]
    )
    return record.model_copy(
        update={
            "rounds_done": round_number,
            "counters_by_site": counters_by_site,
            "losses": record.losses | loss,
        }
    )


def _aggregate_round_metric(
    round_number: int, values_and_counts: list[tuple[float | None, int]]
) -> dict[int, float]:
    """Map `round_number` to the patient-weighted mean of the released values, if any."""
    released = [(value, count) for value, count in values_and_counts if value is not None and count]
    if not released:
        return {}
    return {round_number: fmean([value for value, _ in released], [count for _, count in released])}
