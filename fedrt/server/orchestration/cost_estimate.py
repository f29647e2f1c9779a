"""Estimation of each site's compute, traffic and disk use for a study, before training."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from heapq import nlargest

from fedrt.server.orchestration.orchestrator import (
    MAX_CONCURRENT_LOCAL_ARMS,
    MAX_CONCURRENT_SHARED_ARMS,
)
from fedrt.shared.config.study import StudyManifest
from fedrt.strategies import build_study_arms
from fedrt.strategies.core.arm import VALIDATION_COUNT
from fedrt.strategies.core.stages import build_trials, count_planned_rounds, count_planned_steps

CHECKPOINT_COPIES = 3  # the weights, and at most two moments of the optimizer
# The download and upload per round, as fractions of the float32 model size.
TRANSFER_SIZE_FRACTIONS = {"float16": (0.5, 0.25), "float32": (1, 1)}


@dataclass(frozen=True)
class UnitCosts:
    """The cost of single operations at one site."""

    step_s: float
    score_s: float  # one scan with one model
    model_bytes: int  # at 32 bits
    scan_bytes: int  # one scan in the cache
    scan_count: int


# For a coordinator, which cannot measure them: approximate values for a GPU and pelvic CT.
DEFAULT_UNIT_COSTS = UnitCosts(
    step_s=0.25, score_s=3, model_bytes=50_000_000, scan_bytes=60_000_000, scan_count=100
)


@dataclass
class SiteWorkload:
    model_count: int = 0  # that the site trains
    step_count: int = 0
    device_s: float = 0
    traffic_bytes: int = 0  # both ways
    disk_bytes: int = 0


def estimate_workloads(
    manifest: StudyManifest, costs_by_site: Mapping[str, UnitCosts]
) -> dict[str, SiteWorkload]:
    """Estimate each site's workload, without recall retraining.

    `costs_by_site` has every site, including `POOLED_SITE` if an arm trains there.
    """
    study = manifest.study
    download_fraction, upload_fraction = TRANSFER_SIZE_FRACTIONS[study.training.transfer]
    workloads = {
        site: SiteWorkload(disk_bytes=costs.scan_count * costs.scan_bytes)
        for site, costs in costs_by_site.items()
    }
    checkpoint_counts: dict[tuple[str, bool], list[int]] = defaultdict(list)  # one count per arm
    for arm in build_study_arms(manifest).values():
        round_count, step_count = count_planned_rounds(arm, study), count_planned_steps(arm, study)
        for site in arm.trainers:
            workload, costs = workloads[site], costs_by_site[site]
            workload.model_count += 1
            workload.step_count += step_count
            workload.device_s += step_count * costs.step_s * arm.schedule.accumulation_steps
            transferred_models = (
                0
                if arm.is_local
                else round_count * (download_fraction + upload_fraction)
                + VALIDATION_COUNT * download_fraction
            )
            workload.traffic_bytes += round(transferred_models * costs.model_bytes)
            checkpoint_counts[site, arm.is_local].append(
                len(build_trials(arm, study)) + VALIDATION_COUNT * arm.is_local
            )
        for site in arm.scorers:
            workload, costs = workloads[site], costs_by_site[site]
            workload.device_s += costs.score_s * costs.scan_count / (study.folds if arm.fold else 1)
            workload.traffic_bytes += (
                0 if arm.is_local else round(costs.model_bytes * download_fraction)
            )
            workload.disk_bytes += costs.model_bytes
    for (site, is_local), counts in checkpoint_counts.items():
        checkpoint_count = sum(
            nlargest(MAX_CONCURRENT_LOCAL_ARMS if is_local else MAX_CONCURRENT_SHARED_ARMS, counts)
        )
        workloads[site].disk_bytes += (
            checkpoint_count * CHECKPOINT_COPIES * costs_by_site[site].model_bytes
        )
    return workloads
