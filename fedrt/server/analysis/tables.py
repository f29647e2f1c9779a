"""The rows of scores.csv and comparisons.csv.

Totals over sites use released values only, so they reveal nothing about a suppressed cell.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.analysis.statistics import (
    DifferenceEstimate,
    adjust_p_values_holm,
    compute_holm_intervals,
    compute_paired_t_test,
    compute_paired_t_test_with_seeds,
    compute_sample_sd,
    compute_stratified_wilcoxon_p_value,
    estimate_fold_error,
    estimate_quartiles,
    estimate_seed_error,
    pool_moments,
)
from fedrt.server.state.results import StudyResults
from fedrt.shared.config.registry import SOURCE_REFERENCE
from fedrt.shared.config.study import ALL
from fedrt.shared.schema.summaries import MetricSpec, PairedDifferenceSummary, ScoreSummary

RowKey = tuple[str, ...]


class ScoreRow(NamedTuple):
    """Summary statistics of one strategy. A suppressed statistic is None."""

    site: str
    strategy: str
    structure: str
    metric: str
    n_patients: int | None = None
    mean: float | None = None
    sd: float | None = None
    median: float | None = None
    q1: float | None = None
    q3: float | None = None
    geometric_mean: float | None = None
    geometric_sd: float | None = None  # multiplicative
    improvement_percent: float | None = None  # over `source`; positive is better
    sd_seeds: float | None = None  # of the mean, between seeds or repeats
    rounding: float | None = None  # bound on the rounding error of the mean
    unit: str = ""
    suppressed: bool = False  # no statistic was released
    median_estimated: bool = False  # also applies to q1 and q3
    n_sites: int = 0  # that contribute to the row
    data: str = ""  # "phantoms" or "patients"


class ComparisonRow(NamedTuple):
    """`strategy_a` minus `strategy_b`, on the patients that both scored."""

    site: str
    structure: str
    metric: str
    strategy_a: str
    strategy_b: str
    n_patients: int | None = None
    mean_difference: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    p_t: float | None = None
    p_wilcoxon: float | None = None
    p_t_seeds: float | None = None  # includes the variance between seeds, if there are several
    p_t_holm: float | None = None  # p_t_seeds, adjusted
    p_wilcoxon_holm: float | None = None
    ci_low_holm: float | None = None  # the interval that agrees with p_t_holm
    ci_high_holm: float | None = None
    family: str = ""
    family_size: int = 0  # number of t-tests adjusted together
    n_seeds: int | None = None
    rounding: float | None = None  # of the difference; tests and intervals allow for it
    unit: str = ""
    suppressed: bool = False
    n_sites: int = 0
    data: str = ""
    sd_difference: float | None = None  # between patients
    se_seeds: float | None = None  # the standard error of `mean_difference` between seeds
    se_folds: float | None = None  # likewise between folds; primary metric only
    n_folds: int | None = None
    se_folds_is_bound: bool = False  # an upper bound, since sites withheld their folds' means


def build_score_rows(results: StudyResults) -> list[ScoreRow]:
    """Build a row for each scored site, strategy, structure and metric."""
    result_index = ResultIndex.from_results(results)
    metrics = {metric.name: metric for metric in result_index.metrics}
    cells = _group_cells_by_row(
        result_index,
        (
            (site, (cell.strategy, cell.structure, cell.metric), cell)
            for site in result_index.individual_sites
            for cell in results.summaries[site].scores
        ),
    )
    rows = {}
    for key in _sort_row_keys(
        cells, result_index.sites, result_index.variants, result_index.structures, metrics
    ):
        site, strategy, structure, name = key
        row = ScoreRow(
            site, strategy, structure, name, unit=metrics[name].unit, data=_get_data_kind(results)
        )
        rows[key] = _with_score_statistics(row, cells[key], step=metrics[name].step)
    return [
        _with_improvement(row, source_row, metrics[row.metric])
        if (source_row := rows.get((row.site, SOURCE_REFERENCE, row.structure, row.metric)))
        and not result_index.variants[row.strategy].subgroup
        else row
        for row in rows.values()
    ]


def build_comparison_rows(results: StudyResults) -> list[ComparisonRow]:
    """Build a row for each compared site, structure, metric and pair of strategies."""
    result_index = ResultIndex.from_results(results)
    units, variants = (
        {metric.name: metric.unit for metric in result_index.metrics},
        result_index.variants,
    )
    cells = _group_cells_by_row(
        result_index,
        (
            (site, (cell.structure, cell.metric, cell.strategy_a, cell.strategy_b), cell)
            for site in result_index.individual_sites
            for cell in _orient_pairs(results.summaries[site].pairs, list(variants))
        ),
    )
    keys = _sort_row_keys(
        cells, result_index.sites, result_index.structures, units, variants, variants
    )
    families = defaultdict(list)
    for key in keys:
        site, structure, metric, strategy_a, strategy_b = key
        family = result_index.get_comparison_family(site, strategy_a, strategy_b)
        row = ComparisonRow(
            site,
            structure,
            metric,
            strategy_a,
            strategy_b,
            family=family,
            unit=units[metric],
            data=_get_data_kind(results),
        )
        if metric == result_index.metrics[0].name:
            row = _with_fold_error(row, cells[key], results.manifest.study.folds)
        families[site, metric, family].append(_with_test_results(row, cells[key]))
    rows: dict[RowKey, ComparisonRow] = {
        row[:5]: row for family in families.values() for row in _apply_holm_correction(family)
    }
    return [rows[key] for key in keys]


def _get_data_kind(results: StudyResults) -> str:
    return "phantoms" if results.manifest.phantoms else "patients"


def _group_cells_by_row[Cell: ScoreSummary | PairedDifferenceSummary](
    result_index: ResultIndex, cells: Iterable[tuple[str, RowKey, Cell]]
) -> dict[RowKey, list[Cell]]:
    """Group cells under their site's row and, for target sites, also under the `all` row."""
    cells_by_row: dict[RowKey, list[Cell]] = defaultdict(list)
    for site, key, cell in cells:
        cells_by_row[site, *key].append(cell)
        if site in result_index.aggregated_sites:
            cells_by_row[ALL, *key].append(cell)
    return cells_by_row


def _sort_row_keys(keys: Iterable[RowKey], *orders: Iterable[str]) -> list[RowKey]:
    """Sort `keys` by each part's index in `orders`, dropping keys with an undeclared part."""
    index_maps = [{name: index for index, name in enumerate(order)} for order in orders]
    ranked = (
        ([indices.get(part) for indices, part in zip(index_maps, key, strict=False)], key)
        for key in keys
    )
    return [key for _, key in sorted(entry for entry in ranked if None not in entry[0])]


def _orient_pairs(
    pairs: Iterable[PairedDifferenceSummary], strategy_order: Sequence[str]
) -> Iterator[PairedDifferenceSummary]:
    """Orient each pair by `strategy_order`, since sites can list variants in different orders."""
    index_by_strategy = {name: index for index, name in enumerate(strategy_order)}
    for pair in pairs:
        is_reversed = index_by_strategy.get(pair.strategy_a, 0) > index_by_strategy.get(
            pair.strategy_b, 0
        )
        yield _reverse_pair(pair) if is_reversed else pair


def _reverse_pair(pair: PairedDifferenceSummary) -> PairedDifferenceSummary:
    moments, ranks, folds = pair.moments, pair.ranks, pair.folds
    if moments:
        by_seed = tuple(-mean for mean in moments.by_seed)
        moments = moments.model_copy(update={"mean": 0 - moments.mean, "by_seed": by_seed})
    if ranks:
        ranks = ranks.model_copy(update={"signed_sum": -ranks.signed_sum})
    if folds:
        folds = folds.model_copy(update={"means": tuple(-mean for mean in folds.means)})
    names = {"strategy_a": pair.strategy_b, "strategy_b": pair.strategy_a}
    return pair.model_copy(update=names | {"moments": moments, "ranks": ranks, "folds": folds})


def _with_score_statistics(row: ScoreRow, cells: list[ScoreSummary], *, step: float) -> ScoreRow:
    released_cells = [(cell.moments, cell.quartiles) for cell in cells if cell.moments]
    if not released_cells:
        return row._replace(suppressed=True)
    pooled_moments = pool_moments([moments for moments, _ in released_cells])
    has_sd = pooled_moments.n_patients > 1
    row = row._replace(
        n_patients=pooled_moments.n_patients,
        mean=pooled_moments.mean,
        sd=pooled_moments.sd if has_sd else None,
        sd_seeds=compute_sample_sd(pooled_moments.by_seed) if pooled_moments.by_seed[1:] else None,
        rounding=pooled_moments.rounding,
        n_sites=len(released_cells),
    )
    # All statistics of a row must cover the same patients.
    if len(logs := [cell.logs for cell in cells if cell.moments and cell.logs]) == len(
        released_cells
    ):
        pooled_logs = pool_moments(logs)
        geometric_sd = math.exp(pooled_logs.sd) if has_sd else None
        row = row._replace(geometric_mean=math.exp(pooled_logs.mean), geometric_sd=geometric_sd)
    is_pooled = len(released_cells) > 1
    quartiles = estimate_quartiles(released_cells) if is_pooled else released_cells[0][1]
    if quartiles is None:
        return row
    q1, median, q3 = (
        round(round(q / step) * step, 12) for q in (quartiles.q1, quartiles.median, quartiles.q3)
    )
    return row._replace(median=median, q1=q1, q3=q3, median_estimated=is_pooled)


def _with_improvement(row: ScoreRow, source_row: ScoreRow, metric: MetricSpec) -> ScoreRow:
    """Add the improvement in geometric means (as in Liang et al.) or, without them, in means."""
    value, source_value = row.mean, source_row.mean
    if row.geometric_mean and source_row.geometric_mean:
        value, source_value = row.geometric_mean, source_row.geometric_mean
    is_comparable = row is not source_row and row.n_patients == source_row.n_patients
    if (
        not is_comparable
        or metric.better == "zero"
        or value is None
        or not source_value
        or source_value < 0
    ):
        return row
    gain = value - source_value if metric.better == "higher" else source_value - value
    return row._replace(improvement_percent=100 * gain / source_value)


def _with_fold_error(
    row: ComparisonRow, cells: list[PairedDifferenceSummary], study_fold_count: int
) -> ComparisonRow:
    site_statistics = [(cell.moments, cell.folds) for cell in cells if cell.moments]
    if not (fold_error := estimate_fold_error(site_statistics, study_fold_count)):
        return row
    return row._replace(
        se_folds=fold_error.value,
        n_folds=fold_error.fold_count,
        se_folds_is_bound=fold_error.is_bound,
    )


def _with_test_results(
    row: ComparisonRow, cells: list[PairedDifferenceSummary]
) -> tuple[ComparisonRow, DifferenceEstimate | None]:
    """Return `row` with its unadjusted tests, and the estimate over patients and seeds."""
    released_cells = [cell.moments for cell in cells if cell.moments]
    if not released_cells:
        return row._replace(suppressed=True), None
    pooled_moments = pool_moments(released_cells)
    patient_estimate, seed_estimate = (
        compute_paired_t_test(pooled_moments),
        compute_paired_t_test_with_seeds(pooled_moments),
    )
    ci_low, ci_high = (
        patient_estimate.compute_confidence_interval() if patient_estimate else (None, None)
    )
    seed_error = estimate_seed_error(pooled_moments)
    ranks = [cell.ranks for cell in cells if cell.moments and cell.ranks]
    row = row._replace(
        n_patients=pooled_moments.n_patients,
        mean_difference=pooled_moments.mean,
        ci_low=ci_low,
        ci_high=ci_high,
        p_t=patient_estimate.p_value if patient_estimate else None,
        p_wilcoxon=compute_stratified_wilcoxon_p_value(ranks)
        if len(ranks) == len(released_cells)
        else None,
        p_t_seeds=seed_estimate.p_value if seed_estimate else None,
        sd_difference=pooled_moments.sd if patient_estimate else None,
        se_seeds=seed_error.value if seed_error else None,
        n_seeds=len(pooled_moments.by_seed) or 1,
        rounding=pooled_moments.rounding,
        n_sites=len(released_cells),
    )
    return row, seed_estimate


def _apply_holm_correction(
    family: list[tuple[ComparisonRow, DifferenceEstimate | None]],
) -> Iterator[ComparisonRow]:
    estimates = [estimate for _, estimate in family if estimate]
    intervals = iter(compute_holm_intervals(estimates))
    t_p_values = adjust_p_values_holm([row.p_t_seeds for row, _ in family])
    wilcoxon_p_values = adjust_p_values_holm([row.p_wilcoxon for row, _ in family])
    for (row, estimate), p_t, p_wilcoxon in zip(family, t_p_values, wilcoxon_p_values, strict=True):
        low, high = next(intervals) if estimate else (None, None)
        yield row._replace(
            p_t_holm=p_t,
            p_wilcoxon_holm=p_wilcoxon,
            ci_low_holm=low,
            ci_high_holm=high,
            family_size=len(estimates),
        )
