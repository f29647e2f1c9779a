"""Formatting of numbers and labels for the report, its figures and terminal tables."""

import math
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

from fedrt.server.analysis.result_index import MinimumScore
from fedrt.server.analysis.verdict_rows import ModelFinding, VerdictRow
from fedrt.shared.config.study import ALL
from fedrt.shared.schema.summaries import MetricSpec

MISSING_VALUE_TEXT = "\N{EN DASH}"


def format_score(value: float | None, metric: MetricSpec, sign_option: str = "") -> str:
    """Format `value` with enough decimals to resolve a tenth of the metric's margin."""
    margin_decimals = 1 - math.floor(math.log10(metric.margin)) if metric.margin else 0
    return format_number(
        value, f"{sign_option}z.{max(_count_decimal_places(metric.step), margin_decimals)}f"
    )


def format_median(value: float, metric: MetricSpec) -> str:
    """Format `value` at the resolution at which sites release medians."""
    return format_number(value, f"z.{_count_decimal_places(metric.step)}f")


def _count_decimal_places(step: float) -> int:
    return max(0, -int(Decimal(str(step)).normalize().as_tuple().exponent))


def format_number(value: float | None, format_spec: str = "z.8g") -> str:
    return (
        MISSING_VALUE_TEXT
        if value is None
        else format(value, format_spec).replace("-", "\N{MINUS SIGN}")
    )


def format_p_value(p_value: float | None) -> str:
    return "<0.001" if p_value is not None and p_value < 0.001 else format_number(p_value, ".3f")


def format_range(counts: Iterable[int]) -> str:
    """Format the minimum and maximum of `counts`, or one number if they are equal."""
    sorted_counts = sorted(counts) or [0]
    low, high = sorted_counts[0], sorted_counts[-1]
    return f"{low:,}" if low == high else f"{low:,}\N{EN DASH}{high:,}"


def format_list(names: Iterable[object]) -> str:
    *leading_names, last_name = list(map(str, names)) or [""]
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def format_minimum_score(minimum_score: MinimumScore | None) -> str:
    if not minimum_score:
        return MISSING_VALUE_TEXT
    metric = minimum_score.metric
    return f"{metric.title} {format_number(minimum_score.value)} {metric.unit}".rstrip()


def format_failure_rate(rate: float) -> str:
    """Format an upper bound as a percentage, rounded up."""
    return f"{math.ceil(100 * rate)}%"


def format_finding(row: VerdictRow) -> str:
    """Describe the finding on the trained models in a few words."""
    if row.model_finding in (ModelFinding.AHEAD, ModelFinding.BEHIND) and not row.is_model_worse:
        return f"{row.model_finding}, possibly within the margin"
    return row.model_finding


def group_by_finding(rows: Iterable[VerdictRow]) -> dict[str, list[VerdictRow]]:
    """Group the alternatives to the default model by their finding."""
    rows_by_label = defaultdict(list)
    for row in rows:
        label = "below the minimum score" if row.below_minimum else format_finding(row)
        rows_by_label[label.capitalize()].append(row)
    return rows_by_label


def format_site_label(site: str) -> str:
    return "All sites" if site == ALL else site


def format_structure_label(structure: str) -> str:
    return "All structures" if structure == ALL else structure


def format_metric_label(metric: MetricSpec) -> str:
    return f"{metric.title} ({metric.unit})" if metric.unit else metric.title


def format_gain_label(metric: MetricSpec) -> str:
    return (
        f"{'Gain' if metric.better == 'higher' else 'Reduction'} in {format_metric_label(metric)}"
    )
