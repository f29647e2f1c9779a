"""The report's plots: forest plot, box plots, score matrix, learning and training curves.

Axes dominate matplotlib's cost, so sites share a panel where possible, and marks are collections.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from fedrt.server.analysis.ranking import StrategyRanking
from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.analysis.sample_size import SampleSizeAnalysis
from fedrt.server.analysis.statistics import ALPHA
from fedrt.server.analysis.tables import ScoreRow
from fedrt.server.analysis.verdict_rows import ModelFinding, VerdictRow
from fedrt.server.analysis.verdicts import VerdictAnalyzer
from fedrt.server.report.formatting import (
    MISSING_VALUE_TEXT,
    format_gain_label,
    format_metric_label,
    format_p_value,
    format_score,
    format_site_label,
    format_structure_label,
)
from fedrt.server.report.svg import (
    BAND_COLOR,
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    Margins,
    ReportFigure,
    add_label,
    get_strategy_color,
    measure_max_width,
)
from fedrt.server.state.results import ArmRecord
from fedrt.shared.config.study import ALL

CellKey = tuple[str, str]  # site, structure

# Forest intervals are clipped at this multiple of the largest gain or margin, to keep the scale.
MAX_INTERVAL_FACTOR = 3
MAX_BOX_GROUPS = 6  # per panel
MIN_BOX_GROUP_FRACTION = 0.15  # of the axis that each group of boxes must span
MAX_MATRIX_COLUMNS = 20  # per panel
MAX_CURVES, MAX_CURVE_POINTS = 40, 100  # per panel, per curve
_MARKER_AREA = 32
_SUPPRESSED_SYMBOL = "\N{MULTIPLICATION SIGN}"


def plot_forest(verdict_analyzer: VerdictAnalyzer, result_index: ResultIndex) -> ReportFigure:
    """Plot each site's alternatives against its default model, with the margin."""
    groups_by_site, strategies = {}, set()
    for site in result_index.sites:
        groups = {
            format_structure_label(name): verdict_analyzer.compare_with_default(site, name)
            for name in result_index.structures
        }
        rows = [row for group in groups.values() for row in group]
        if result_index.structures == (ALL,):
            groups = {row.strategy: (row,) for row in rows}
        if any(row.gain is not None for row in rows):
            groups_by_site[site] = groups
            strategies |= {row.strategy for row in rows}
    figure = ReportFigure(
        "forest",
        f"{format_gain_label(result_index.metrics[0])} over the default model",
        (
            "Dot: mean paired gain, hollow if the finding is inconclusive. Right is better.",
            "Thick line: adjusted interval of these models. Thin line: of the strategies.",
            "Arrow: the interval is clipped. Band: the margin.",
        ),
        [name for name in result_index.strategies if name in strategies],
    )
    for site, groups in groups_by_site.items():
        _add_forest_panel(figure, site, groups, result_index)
    return figure


def _add_forest_panel(
    figure: ReportFigure,
    site: str,
    groups: Mapping[str, Sequence[VerdictRow]],
    result_index: ResultIndex,
) -> None:
    metric, margin = result_index.metrics[0], result_index.margin
    group_height = max(map(len, groups.values())) + 1
    row_count, left = group_height * len(groups), measure_max_width(groups) + 12
    axes = figure.add_panel(
        format_site_label(site),
        (210, 11 * row_count),
        Margins(left, 20),
        x_label=f"{format_gain_label(metric)} over {result_index.get_default_strategy(site)}",
    )
    axes.set_ylim(row_count, 0)
    axes.axvspan(-margin, margin, color=BAND_COLOR, linewidth=0, zorder=0)
    axes.axvline(0, color=TEXT_COLOR, linewidth=0.8)
    points = []
    for index, (label, rows) in enumerate(groups.items()):
        top = group_height * index
        add_label(axes, label, top + group_height / 2, offset=-left)
        if rows and all(row.suppressed for row in rows):
            _add_suppressed_label(axes, top + group_height / 2)
        points += [
            (row.gain, y, row) for y, row in enumerate(rows, top + 1) if row.gain is not None
        ]
    _add_separators(axes, range(group_height, row_count, group_height))
    gains, ys, plotted_rows = zip(*points, strict=True)
    _add_markers(
        axes,
        gains,
        ys,
        [get_strategy_color(row.strategy) for row in plotted_rows],
        [row.model_finding == ModelFinding.INCONCLUSIVE for row in plotted_rows],
    )
    # With few folds, the strategies' intervals are wide: the models' intervals set the scale.
    scale = max(margin, metric.step, *map(abs, gains))
    bounds = (bound for row in plotted_rows for bound in (row.model_gain_low, row.model_gain_high))
    limit = min(MAX_INTERVAL_FACTOR * scale, 1.2 * max(scale, *(abs(b or 0) for b in bounds)))
    _add_intervals(axes, list(zip(ys, plotted_rows, strict=True)), limit)


def _add_intervals(
    axes: Axes, positioned_rows: Sequence[tuple[int, VerdictRow]], limit: float
) -> None:
    """Draw the intervals of the strategies and of the models, clipped at `limit`."""
    segments, colors, widths = [], [], []
    arrows: dict[str, list[tuple[float, int, str]]] = {"<": [], ">": []}
    for y, row in positioned_rows:
        color = get_strategy_color(row.strategy)
        for low, high, width in (
            (row.gain_low, row.gain_high, 0.7),
            (row.model_gain_low, row.model_gain_high, 2.6),
        ):
            if low is not None and high is not None:
                segments.append([(max(low, -limit), y), (min(high, limit), y)])
                colors.append(color)
                widths.append(width)
        for bound, marker in ((row.gain_low, "<"), (row.gain_high, ">")):
            if bound is not None and abs(bound) > limit:
                arrows[marker].append((math.copysign(limit, bound), y, color))
    axes.add_collection(LineCollection(segments, colors=colors, linewidths=widths))
    for marker, points in arrows.items():
        if points:
            xs, ys, arrow_colors = zip(*points, strict=True)
            axes.scatter(xs, ys, _MARKER_AREA / 2, arrow_colors, marker=marker, linewidths=0)


def plot_boxes(
    ranking: StrategyRanking, result_index: ResultIndex, dimension: Literal["site", "structure"]
) -> ReportFigure:
    """Plot a box per strategy for each site or structure, with pairwise Wilcoxon p-values."""
    if dimension == "site":
        cells = {format_site_label(site): (site, ALL) for site in result_index.sites}
    else:
        cells = {name: (ALL, name) for name in result_index.structures if name != ALL}
    cells = {label: cell for label, cell in cells.items() if ranking.list_scores(*cell)}
    figure = ReportFigure(
        f"boxes-{ranking.metric.name}-by-{dimension}",
        f"{format_metric_label(ranking.metric)} of held-out patients, by {dimension}",
        (
            "Box: quartiles and median, dashed if estimated from site summaries. Circle: mean.",
            "Line: mean ± SD, if quartiles are suppressed. No whiskers: sites release no extremes.",
            "Scales differ by panel. Right: unadjusted two-tailed Wilcoxon p, bold below 0.05.",
        ),
    )
    label_width = measure_max_width(cells, is_title=True) + 10
    for panel_cells in _partition_cells(ranking, cells):
        _add_box_panel(figure, ranking, panel_cells, result_index.strategies, label_width)
    return figure


def _partition_cells(
    ranking: StrategyRanking, cells: Mapping[str, CellKey]
) -> Iterator[dict[str, CellKey]]:
    """Split `cells` into panels, so that no group of boxes is compressed by another's range."""
    panel_cells: dict[str, CellKey] = {}
    ranges: list[tuple[float, float]] = []
    for label, cell in cells.items():
        values = [x for score in ranking.list_scores(*cell) for x in _get_box_extent(score)]
        cell_range = [(min(values), max(values))] if values else []
        ranges += cell_range
        spans = [high - low for low, high in ranges if high > low]
        is_compressed = bool(spans) and min(spans) < MIN_BOX_GROUP_FRACTION * (
            max(high for _, high in ranges) - min(low for low, _ in ranges)
        )
        if is_compressed or len(panel_cells) == MAX_BOX_GROUPS:
            yield panel_cells
            panel_cells, ranges = {}, cell_range
        panel_cells[label] = cell
    if panel_cells:
        yield panel_cells


def _get_box_extent(score: ScoreRow) -> tuple[float, ...]:
    """Return (q1, mean, q3) or, without quartiles, (mean - SD, mean, mean + SD)."""
    if score.mean is None:
        return ()
    if score.q1 is not None and score.q3 is not None:
        return score.q1, score.mean, score.q3
    return score.mean - (score.sd or 0), score.mean, score.mean + (score.sd or 0)


def _add_box_panel(
    figure: ReportFigure,
    ranking: StrategyRanking,
    cells: Mapping[str, CellKey],
    strategies: Sequence[str],
    label_width: float,
) -> None:
    column_width = measure_max_width([*strategies, "<0.001"]) + 12
    margins = Margins(label_width + column_width, 14 + column_width * (len(strategies) - 1), 38)
    row_count = sum(len(ranking.list_scores(*cell)) + 0.5 for cell in cells.values())
    axes = figure.add_panel(
        "",
        (max(240, 900 - margins.left - margins.right), 18 * row_count),
        margins,
        x_label=format_metric_label(ranking.metric),
    )
    axes.set_ylim(row_count, 0)

    def add_table_cell(text: str, strategy: str, y: float, **style: str) -> None:
        offset = 10 + column_width * (strategies.index(strategy) + 1)
        add_label(axes, text, y, offset=offset, x_fraction=1, ha="right", **style)

    for strategy in strategies[:-1]:
        add_table_cell(f"p against\n{strategy}", strategy, -1.2, color=MUTED_COLOR)
    positioned_scores, group_tops = [], [0.0]
    for label, cell in cells.items():
        scores, top = ranking.list_scores(*cell), group_tops[-1]
        ys = {score.strategy: top + 0.75 + index for index, score in enumerate(scores)}
        add_label(axes, label, top + 0.75, offset=-margins.left, weight="bold")
        for score in scores:
            add_label(axes, score.strategy, ys[score.strategy], offset=-column_width)
            positioned_scores.append((ys[score.strategy], score))
        for comparison in ranking.list_comparisons(*cell):
            if (p_value := comparison.p_wilcoxon) is not None:
                style = {"weight": "bold"} if p_value < ALPHA else {"color": MUTED_COLOR}
                y = ys[comparison.strategy_b]
                add_table_cell(format_p_value(p_value), comparison.strategy_a, y, **style)
        group_tops.append(top + len(scores) + 0.5)
    _add_separators(axes, group_tops[:-1])
    _add_boxes(axes, positioned_scores)


def _add_boxes(axes: Axes, positioned_scores: Iterable[tuple[float, ScoreRow]]) -> None:
    boxes, lines, means = [], [], []
    for y, score in positioned_scores:
        if score.suppressed:
            _add_suppressed_label(axes, y)
            continue
        (low, mean, high), color = _get_box_extent(score), get_strategy_color(score.strategy)
        means.append((mean, y))
        if score.median is None:
            lines.append(([(low, y), (high, y)], color))
            continue
        lines.append(([(score.median, y - 0.35), (score.median, y + 0.35)], TEXT_COLOR))
        opacity, line_style = (0.14, "dashed") if score.median_estimated else (0.45, "solid")
        corners = _build_rectangle(low, high, y - 0.35, y + 0.35)
        boxes.append((corners, color, to_rgba(color, opacity), line_style))
    if boxes:
        vertices, edges, faces, styles = map(list, zip(*boxes, strict=True))
        axes.add_collection(
            PolyCollection(vertices, edgecolors=edges, facecolors=faces, linestyles=styles)
        )
    if means:
        segments, colors = zip(*lines, strict=True)
        axes.add_collection(LineCollection(segments, colors=colors, linewidths=2))
        xs, ys = zip(*means, strict=True)
        axes.plot(xs, ys, "o", markersize=5, markerfacecolor="white", color=TEXT_COLOR)
    else:
        axes.set_xticks([])


def plot_score_matrix(
    ranking: StrategyRanking, result_index: ResultIndex, trained_pairs: set[tuple[str, str]]
) -> ReportFigure:
    """Plot each model's mean score by site. `trained_pairs` (site, strategy) are outlined."""
    sites, metric = result_index.individual_sites, ranking.metric
    strategy_rows = {name: dict.fromkeys(sites, name) for name in result_index.strategies}
    variants_by_origin = {variant.origin: variant for variant in result_index.variants.values()}
    for site in sites:
        if variant := variants_by_origin.get(site):
            strategy_rows[f"from {site}"] = dict.fromkeys(sites, variant.name) | {
                site: variant.base
            }
    figure = ReportFigure(
        "matrix",
        f"Mean {format_metric_label(metric)} of each model at each site",
        (
            "Darker is better. Outlined: the model was trained on other patients of that site.",
            f"{MISSING_VALUE_TEXT}: not scored at that site. {_SUPPRESSED_SYMBOL}: suppressed.",
            "A local model is scored elsewhere only with cross_site, if its site releases it.",
        ),
    )
    scores = {
        (label, site): score
        for label, row in strategy_rows.items()
        for site, strategy in row.items()
        if (score := ranking.find_score(site, ALL, strategy))
    }
    costs = {key: metric.to_cost(s.mean) for key, s in scores.items() if s.mean is not None}
    worst_cost, best_cost = max(costs.values(), default=0), min(costs.values(), default=0)
    left, site_width = measure_max_width(strategy_rows) + 10, measure_max_width(sites)
    slant = 0.72 * site_width if site_width > 44 else 0
    for panel_sites in batched(sites, MAX_MATRIX_COLUMNS, strict=False):
        size = 48 * len(panel_sites), 22 * len(strategy_rows)
        axes = figure.add_panel("", size, Margins(left, slant + 2, slant + 22, 2))
        axes.set(xlim=(-0.5, len(panel_sites) - 0.5), ylim=(len(strategy_rows) - 0.5, -0.5))
        for x, site in enumerate(panel_sites):
            rotation, alignment = (45, "left") if slant else (0, "center")
            axes.text(x, -0.75, site, rotation=rotation, ha=alignment, rotation_mode="anchor")
        vertices, faces, edges = [], [], []
        for y, label in enumerate(strategy_rows):
            add_label(axes, label, y, offset=-left)
            for x, site in enumerate(panel_sites):
                score = scores.get((label, site))
                text = _SUPPRESSED_SYMBOL if score else MISSING_VALUE_TEXT
                if score and score.mean is not None:
                    text = format_score(score.mean, metric)
                    level = (worst_cost - costs[label, site]) / (worst_cost - best_cost or 1)
                    vertices.append(_build_rectangle(x - 0.47, x + 0.47, y - 0.43, y + 0.43))
                    faces.append(to_rgba("#0072B2", 0.04 + 0.5 * level))
                    edges.append(TEXT_COLOR if (site, score.strategy) in trained_pairs else "none")
                axes.text(x, y, text, ha="center", va="center_baseline")
        axes.add_collection(PolyCollection(vertices, facecolors=faces, edgecolors=edges))
    return figure


def plot_learning_curves(
    analyses: Mapping[str, SampleSizeAnalysis], result_index: ResultIndex
) -> ReportFigure:
    """Plot each site's held-out score against the number of training patients."""
    metric_label, margin = format_metric_label(result_index.metrics[0]), result_index.margin
    strategies = {name for analysis in analyses.values() for name in analysis.curves}
    figure = ReportFigure(
        "sizes",
        f"{metric_label} by the number of training patients",
        (
            "Held-out mean ± SD between repeats or seeds. Hollow: trained on all patients.",
            "Dashed line and band: the default model with all patients, and the margin.",
            "Ring: from this size on, the single-site model is at most the margin worse.",
        ),
        [name for name in result_index.strategies if name in strategies],
    )
    for site, analysis in analyses.items():
        axes = figure.add_panel(
            format_site_label(site),
            (240, 145),
            Margins(58, 14),
            x_label="Training patients",
            y_label=metric_label,
        )
        if (target := analysis.target_score) is not None:
            color = get_strategy_color(result_index.get_default_strategy(site) or "")
            axes.axhspan(target - margin, target + margin, color=BAND_COLOR, zorder=0)
            axes.axhline(target, color=color, linestyle="dashed", linewidth=1)
        for strategy, curve in analysis.curves.items():
            color = get_strategy_color(strategy)
            names, counts, means, sds = zip(*curve, strict=True)
            axes.errorbar(counts, means, sds, color=color, elinewidth=1)
            _add_markers(axes, counts, means, [color] * len(curve), [n == strategy for n in names])
        if point := analysis.parity_point:
            position = point.patient_count, point.mean
            axes.plot(*position, "o", markersize=14, fillstyle="none", color=TEXT_COLOR)
        sizes = [point.patient_count for curve in analysis.curves.values() for point in curve]
        axes.set(xscale="log", xlim=(min(sizes) / 1.6, max(sizes) * 1.6))
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    return figure


def plot_training_curves(
    arm_records: Sequence[ArmRecord],
    result_index: ResultIndex,
    field_name: Literal["losses", "validation"],
) -> ReportFigure:
    """Plot `field_name` by round, with a panel per base strategy on common scales."""
    label = "Training loss" if field_name == "losses" else "Validation score"
    notes = [f"One line per model, up to {MAX_CURVES}, from the sites that released the values."]
    if field_name == "validation":
        notes.append("Higher is better, so error metrics are negated.")
    figure = ReportFigure(label.lower().replace(" ", "-"), f"{label} by round", notes)
    for strategy in result_index.strategies:
        curves = [
            points[: -1 : math.ceil(len(points) / MAX_CURVE_POINTS)] + points[-1:]
            for arm in arm_records
            if arm.strategy == strategy and (points := sorted(getattr(arm, field_name).items()))
        ]
        if not curves:
            continue
        curves, color = curves[:: math.ceil(len(curves) / MAX_CURVES)], get_strategy_color(strategy)
        axes = figure.add_panel(
            strategy, (165, 105), Margins(58, 12), x_label="Round", y_label=label
        )
        axes.add_collection(LineCollection(curves, colors=color, linewidths=1.2, alpha=0.7))
        if single_points := [curve[0] for curve in curves if len(curve) == 1]:
            axes.plot(*zip(*single_points, strict=True), "o", color=color, markersize=5)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    corners = [corner for panel in figure.panels for corner in panel.axes.dataLim.get_points()]
    for panel in figure.panels:
        panel.axes.update_datalim([*corners, (0, corners[0][1])])
        panel.axes.autoscale_view()
    return figure


def _add_markers(
    axes: Axes,
    xs: Sequence[float],
    ys: Sequence[float],
    colors: Sequence[str],
    hollow_flags: Sequence[bool],
) -> None:
    faces = ["white" if flag else color for color, flag in zip(colors, hollow_flags, strict=True)]
    axes.scatter(xs, ys, _MARKER_AREA, facecolors=faces, edgecolors=colors, zorder=3)


def _add_separators(axes: Axes, ys: Iterable[float]) -> None:
    segments = [[(0, y), (1, y)] for y in ys]
    lines = LineCollection(
        segments, colors=GRID_COLOR, linewidths=0.8, transform=axes.get_yaxis_transform()
    )
    axes.add_collection(lines, autolim=False)


def _add_suppressed_label(axes: Axes, y: float) -> None:
    add_label(axes, "suppressed", y, offset=6, style="italic", color=MUTED_COLOR)


def _build_rectangle(
    left: float, right: float, top: float, bottom: float
) -> list[tuple[float, float]]:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]
