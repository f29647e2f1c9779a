"""A run's progress and estimated remaining time."""

import time
from collections.abc import Callable
from typing import Literal

from fedrt.shared.records import Record, VersionedRecord

RunPhase = Literal["enrolling", "preparing", "training", "reporting", "finished"]


class ArmStatus(Record):
    id: str
    strategy: str
    rounds_done: int
    rounds: int
    round_cost: int  # samples in one round, over all sites
    scored: bool


class RunStatus(VersionedRecord):
    phase: RunPhase
    arms: tuple[ArmStatus, ...]
    awaited: tuple[str, ...]  # sites with pending replies
    seconds_left: float | None  # None until throughput is known


StatusCallback = Callable[[RunStatus], None]


class EtaEstimator:
    """Extrapolates the remaining time from the throughput since this process began training."""

    def __init__(self) -> None:
        self._baseline: tuple[float, int] | None = None

    def estimate_remaining_s(self, arm_statuses: tuple[ArmStatus, ...]) -> float | None:
        remaining_cost = sum(
            (arm.rounds - arm.rounds_done) * arm.round_cost for arm in arm_statuses
        )
        self._baseline = self._baseline or (time.monotonic(), remaining_cost)
        start_time, initial_cost = self._baseline
        if remaining_cost >= initial_cost:
            return None
        return (time.monotonic() - start_time) * remaining_cost / (initial_cost - remaining_cost)
