"""Terminal tables: the study summary, evaluation scores and the `--dry-run` estimate."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from fedrt.cli.progress import format_duration, stdout_console
from fedrt.client.inference.results import Evaluation, EvaluationRow
from fedrt.server.analysis.convergence import compute_trends
from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.analysis.tables import build_score_rows
from fedrt.server.analysis.verdicts import ModelRecommendation, recommend_models
from fedrt.server.report.formatting import (
    format_count,
    format_list,
    format_metric_label,
    format_minimum_score,
)
from fedrt.server.state.results import StudyResults
from fedrt.shared.config.study import ALL, StudyManifest
from fedrt.strategies import build_study_arms
from fedrt.strategies.core.arm import POOLED_SITE
from fedrt.strategies.core.release import format_omissions
from fedrt.strategies.core.stages import build_trials, count_planned_rounds

if TYPE_CHECKING:
    from fedrt.server.orchestration.cost_estimate import UnitCosts


def print_study_summary(results: StudyResults, run_directory: Path) -> None:
    result_index = ResultIndex.from_results(results)
    metric = result_index.metrics[0]
    rows = {
        (row.site, row.strategy): row
        for row in build_score_rows(results)
        if (row.structure, row.metric) == (ALL, metric.name)
    }
    strategies = result_index.strategies
    recommendations = recommend_models(results)
    recommended_strategies = {
        recommendation.site: recommendation.strategy or "no model"
        for recommendation in recommendations
        if recommendation.structure == ALL
    }
    table = Table("site", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("n", *strategies, "use"):
        wrapped_heading = heading.replace("-", "-\n") if len(strategies) > 4 else heading
        table.add_column(wrapped_heading, justify="right", overflow="fold")
    for site in result_index.sites:
        cells = [rows.get((site, strategy)) for strategy in strategies]
        table.add_row(
            site,
            str(max((cell.n_patients or 0 for cell in cells if cell), default=0) or ""),
            *(
                "" if not cell else "suppressed" if cell.mean is None else _format_mean(cell.mean)
                for cell in cells
            ),
            recommended_strategies.get(site),
            style="bold" if site == ALL else None,
        )
    stdout_console.print(f"\nMean {format_metric_label(metric)} on held-out patients", style="bold")
    stdout_console.print(table)
    _print_unusable_structures(recommendations, result_index)
    if any(row.mean is None for row in rows.values() if row.strategy in strategies):
        stdout_console.print(
            "Statistics of too few patients are suppressed. Each site's cases.csv has its scores."
        )
    trends = compute_trends(results).values()
    if not trends or any(trend.is_improving for trend in trends):
        stdout_console.print(
            "Training may have been too short: more `rounds` might raise the scores."
        )
    if results.manifest.phantoms:
        stdout_console.print("These are phantoms, not patients.")
    if results.manifest.simulated_cbct:
        stdout_console.print("Some or all of the CBCT is simulated.")
    if results.split:
        stdout_console.print("These sites are an artificial split of one cohort.")
    if results.dropped:
        stdout_console.print(f"Dropped sites: {', '.join(results.dropped)}.")
    for notice in format_omissions(results.omitted_strategies):
        stdout_console.print(notice)
    stdout_console.print(f"Report: {run_directory / 'report.html'}")


def _print_unusable_structures(
    recommendations: Sequence[ModelRecommendation], result_index: ResultIndex
) -> None:
    """Name the sites and structures for which every model is below the minimum score."""
    sites_by_structure: dict[str, list[str]] = {}
    for recommendation in recommendations:
        if not recommendation.strategy:
            sites_by_structure.setdefault(recommendation.structure, []).append(recommendation.site)
    for structure, sites in sites_by_structure.items():
        scope = "" if structure == ALL else f" for {structure}"
        stdout_console.print(
            f"No model is advised{scope} at {format_list(sites)}: "
            f"none reaches the minimum score, {format_minimum_score(result_index.minimum_score)}."
        )


def print_evaluation(evaluation: Evaluation) -> None:
    # One column per structure or, in a task without structures, per model and baseline.
    has_structures = any(row.structure != ALL for row in evaluation.rows)
    columns: dict[str, dict[str, EvaluationRow]] = {}
    for row in evaluation.rows:
        columns.setdefault(row.structure if has_structures else row.strategy, {})[row.metric] = row
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(overflow="fold")
    for heading in columns:
        table.add_column(heading, justify="right", overflow="fold")
    counts = (max(row.n_patients for row in rows.values()) for rows in columns.values())
    table.add_row("patients", *map(str, counts))
    for metric in evaluation.metrics:
        cells = (rows.get(metric.name) for rows in columns.values())
        table.add_row(
            format_metric_label(metric),
            *(_format_mean(cell.mean) if cell else "" for cell in cells),
        )
    stdout_console.print(f"\nMean scores of {evaluation.rows[0].model}", style="bold")
    stdout_console.print(table)
    if evaluation.n_known:
        stdout_console.print(
            f"In the model's run: {format_count(evaluation.n_known, 'patient')}, "
            "each scored by the fold that held them out."
        )
    if evaluation.n_left_out:
        stdout_console.print(
            f"Excluded: {format_count(evaluation.n_left_out, 'scan')}. See {evaluation.left_out}"
        )
    stdout_console.print(f"Scores: {evaluation.scores}")


def _format_mean(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}"


def print_dry_run(
    manifest: StudyManifest, measured_costs: Mapping[str, UnitCosts] | None = None
) -> None:
    # Imported lazily: it imports Flower, which `fedrt report` does not need.
    from fedrt.server.orchestration.cost_estimate import DEFAULT_UNIT_COSTS, estimate_workloads

    def format_sites(names: tuple[str, ...]) -> str:
        if len(names) == len(manifest.sites) > 1:
            return "every site"
        return ", ".join(map(_format_site, names))

    arm_table = _create_table(("model", "trained at", "scored at"), ("trials", "rounds"))
    for arm in build_study_arms(manifest).values():
        counts = len(build_trials(arm, manifest.study)), count_planned_rounds(arm, manifest.study)
        arm_table.add_row(
            arm.model_id, format_sites(arm.trainers), format_sites(arm.scorers), *map(str, counts)
        )
    costs = measured_costs or dict.fromkeys(manifest.sites, DEFAULT_UNIT_COSTS)
    workload_table = _create_table(("site",), ("models", "steps", "device time", "traffic", "disk"))
    for name, workload in estimate_workloads(manifest, costs).items():
        workload_table.add_row(
            _format_site(name),
            str(workload.model_count),
            f"{workload.step_count:,}",
            format_duration(workload.device_s),
            decimal(workload.traffic_bytes),
            decimal(workload.disk_bytes),
        )
    unit_costs = costs[manifest.sites[0]]
    stdout_console.print(arm_table, workload_table)
    stdout_console.print(
        f"{'Measured here' if measured_costs else 'Assumed'}: {unit_costs.step_s:.2g} s per step, "
        f"{unit_costs.score_s:.2g} s to score a scan, "
        f"and a model of {decimal(unit_costs.model_bytes)}."
    )
    if not measured_costs:
        stdout_console.print(
            f"Also assumed: {unit_costs.scan_count} scans per site. "
            "`fedrt simulate --dry-run` measures these values on a site's data and device."
        )


def _format_site(name: str) -> str:
    return "pooled data" if name == POOLED_SITE else name


def _create_table(text_headers: tuple[str, ...], numeric_headers: tuple[str, ...]) -> Table:
    return Table(
        *(Column(heading, overflow="fold") for heading in text_headers),
        *(Column(heading, justify="right") for heading in numeric_headers),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
