"""The report's training table: one row per model, aggregated over folds and seeds."""

from collections import Counter, defaultdict
from typing import NamedTuple

from fedrt.server.analysis.convergence import ConvergenceTrend, compute_trend
from fedrt.server.report.formatting import format_range
from fedrt.server.state.results import ArmRecord, StudyResults
from fedrt.shared.config.study import ALL


class TrainingSummaryRow(NamedTuple):
    """One row of the table. Text fields hold a count, or its range over folds."""

    strategy: str
    trainers: str
    model_count: int
    training_patients: str
    validation_patients: str
    steps: str  # at each site
    samples: str
    chosen_round: str
    trend: ConvergenceTrend | None
    trial_count: int  # for each model
    # The number of models with each value:
    learning_rate_counts: Counter[float]
    initialization_counts: Counter[int]
    selection_basis_counts: Counter[str]
    recall_retraining_counts: Counter[str]


def build_training_summary(results: StudyResults) -> dict[str, list[TrainingSummaryRow]]:
    """Build the rows of each strategy."""
    arms_by_row: dict[tuple[str, str], list[ArmRecord]] = defaultdict(list)
    for arm in results.arms:
        if arm.counters_by_site:  # a cross-site arm only scores another arm's model
            arms_by_row[arm.strategy, _format_training_sites(arm, results)].append(arm)
    rows = defaultdict(list)
    for (strategy, trainers), arms in arms_by_row.items():
        rows[strategy].append(_build_summary_row(strategy, trainers, arms))
    return dict(rows)


def _build_summary_row(
    strategy: str, trainers: str, arm_records: list[ArmRecord]
) -> TrainingSummaryRow:
    selected_trials = [trial for arm in arm_records for trial in arm.trials if trial.won]
    return TrainingSummaryRow(
        strategy=strategy,
        trainers=trainers,
        model_count=len(arm_records),
        training_patients=_format_counter_total(arm_records, "n_patients"),
        validation_patients=_format_counter_total(arm_records, "n_validation_patients"),
        steps=format_range(
            counters.steps
            for arm in arm_records
            for counters in arm.counters_by_site.values()
            if counters.steps
        ),
        samples=_format_counter_total(arm_records, "samples"),
        chosen_round=format_range(arm.chosen_round or arm.rounds_done for arm in arm_records),
        trend=compute_trend(arm_records),
        trial_count=max(len(arm.trials) for arm in arm_records),
        learning_rate_counts=Counter(trial.learning_rate for trial in selected_trials),
        initialization_counts=Counter(trial.init_index + 1 for trial in selected_trials),
        selection_basis_counts=Counter(arm.chosen_on for arm in arm_records if arm.chosen_on),
        recall_retraining_counts=Counter(
            structure for arm in arm_records for structure in arm.collapsed
        ),
    )


def _format_training_sites(arm_record: ArmRecord, results: StudyResults) -> str:
    if ALL in arm_record.counters_by_site:
        return "pooled data"
    active_sites = [
        site for site, counters in arm_record.counters_by_site.items() if counters.steps
    ]
    held_out_sites = [site for site in results.manifest.training_sites if site not in active_sites]
    target_sites = [site for site in active_sites if site not in results.manifest.source_sites]
    if held_out_sites and len(target_sites) == 1 < len(active_sites):
        return f"the sources and {target_sites[0]}"
    if len(active_sites) == 1 or len(held_out_sites) >= len(active_sites):
        return ", ".join(active_sites)
    return (
        f"all but {', '.join(held_out_sites)}"
        if held_out_sites
        else f"all {len(active_sites)} sites"
    )


def _format_counter_total(arm_records: list[ArmRecord], counter_name: str) -> str:
    return format_range(
        sum(getattr(counters, counter_name) for counters in arm.counters_by_site.values())
        for arm in arm_records
    )
