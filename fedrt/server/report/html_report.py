"""report.html: a self-contained page without scripts or network requests."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fedrt.server.analysis.claims import FAILURE_MARGINS
from fedrt.server.analysis.ranking import StrategyRanking
from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.analysis.sample_size import analyze_sample_sizes
from fedrt.server.analysis.statistics import pool_moments
from fedrt.server.analysis.tables import ComparisonRow, ScoreRow
from fedrt.server.analysis.verdict_rows import ModelFinding, Verdict
from fedrt.server.analysis.verdicts import (
    ExternalAdequacy,
    ModelRecommendation,
    RecommendationReason,
    VerdictAnalyzer,
)
from fedrt.server.analysis.volume_outliers import find_volume_outliers, get_site_volumes_cm3
from fedrt.server.report import formatting
from fedrt.server.report.figures import (
    plot_boxes,
    plot_forest,
    plot_learning_curves,
    plot_score_matrix,
    plot_training_curves,
)
from fedrt.server.report.svg import (
    RenderedFigure,
    ReportFigure,
    get_strategy_color,
    use_report_style,
)
from fedrt.server.report.training_summary import build_training_summary
from fedrt.server.state.results import StudyResults
from fedrt.shared.config.registry import FEDERATED_REFERENCE, SOURCE_REFERENCE, TRAITS_BY_STRATEGY
from fedrt.shared.config.study import ALL, StudyManifest
from fedrt.shared.schema.summaries import Moments, StrategyVariant
from fedrt.shared.templating import load_template
from fedrt.strategies import get_strategy_description
from fedrt.strategies.core.release import format_omissions

_TEMPLATE_PATH = Path(__file__).parent / "templates" / "report.html"
_TEMPLATE_FILTERS: dict[str, Callable[..., str]] = {
    "format_score": formatting.format_score,
    "format_median": formatting.format_median,
    "format_number": formatting.format_number,
    "format_p_value": formatting.format_p_value,
    "format_failure_rate": formatting.format_failure_rate,
    "format_list": formatting.format_list,
}
_TEMPLATE_GLOBALS = {
    "format_count": formatting.format_count,
    "format_gain_label": formatting.format_gain_label,
    "format_metric_label": formatting.format_metric_label,
    "format_site_label": formatting.format_site_label,
    "format_structure_label": formatting.format_structure_label,
    "format_finding": formatting.format_finding,
    "format_minimum_score": formatting.format_minimum_score,
    "group_by_finding": formatting.group_by_finding,
    "get_strategy_color": get_strategy_color,
    "ExternalAdequacy": ExternalAdequacy,
    "ModelFinding": ModelFinding,
    "FAILURE_MARGINS": FAILURE_MARGINS,
    "RecommendationReason": RecommendationReason,
    "StrategyVariant": StrategyVariant,
    "Verdict": Verdict,
    "ALL": ALL,
    "FEDERATED_REFERENCE": FEDERATED_REFERENCE,
    "SOURCE_REFERENCE": SOURCE_REFERENCE,
}


class StudyReportPage:
    """The figures and template variables of one study's report."""

    def __init__(
        self,
        results: StudyResults,
        scores: list[ScoreRow],
        comparisons: list[ComparisonRow],
        verdict_analyzer: VerdictAnalyzer,
    ) -> None:
        self._results, self._verdict_analyzer = results, verdict_analyzer
        self._result_index = result_index = ResultIndex.from_results(results)
        self._rankings = [
            StrategyRanking(metric, result_index.strategies, scores, comparisons)
            for metric in result_index.metrics
        ]
        self._sites_with_suppression = {
            row.site for rows in (scores, comparisons) for row in rows if row.suppressed
        }
        primary_metric = result_index.metrics[0]
        self._sites_with_rounding = {
            row.site
            for row in scores
            if row.metric == primary_metric.name and (row.rounding or 0) > primary_metric.step / 2
        }
        self._sample_size_analyses = analyze_sample_sizes(results, result_index, self._rankings[0])

    def iter_figures(self) -> Iterator[ReportFigure]:
        results, result_index = self._results, self._result_index
        yield plot_forest(self._verdict_analyzer, result_index)
        for ranking in self._rankings:
            yield plot_boxes(ranking, result_index, "site")
            yield plot_boxes(ranking, result_index, "structure")
        yield plot_score_matrix(self._rankings[0], result_index, _find_trained_pairs(results))
        yield plot_learning_curves(self._sample_size_analyses, result_index)
        yield plot_training_curves(results.arms, result_index, "losses")
        yield plot_training_curves(results.arms, result_index, "validation")

    def render_figures(self) -> dict[str, RenderedFigure]:
        """Render each figure that has data, by name."""
        footer = "For research use only."
        if self._results.manifest.phantoms:
            footer = f"Phantoms, not patients. {footer}"
        with use_report_style():
            return {
                figure.name: figure.render(footer)
                for figure in self.iter_figures()
                if figure.panels
            }

    def render_html(self, figures: Mapping[str, RenderedFigure]) -> str:
        results, result_index, manifest = self._results, self._result_index, self._results.manifest
        recommendations: dict[str, dict[str, ModelRecommendation]] = defaultdict(dict)
        for recommendation in self._verdict_analyzer.recommendations:
            recommendations[recommendation.site][recommendation.structure] = recommendation
        improving = {strategy for _, strategy in self._verdict_analyzer.improving_models}
        template = load_template(
            _TEMPLATE_PATH,
            _TEMPLATE_FILTERS,
            **_TEMPLATE_GLOBALS,
            result_index=result_index,
            structures=[name for name in result_index.structures if name != ALL],
            figures=figures,
        )
        return template.render(
            results=results,
            manifest=manifest,
            study=manifest.study,
            strategy_traits=[
                TRAITS_BY_STRATEGY[name]
                for name in manifest.study.strategies
                if name not in results.omitted_strategies
            ],
            omission_notices=format_omissions(results.omitted_strategies),
            descriptions={
                name: _describe_strategy(name, manifest) for name in result_index.strategies
            },
            metric=result_index.metrics[0],
            primary_ranking=self._rankings[0],
            secondary_rankings=self._rankings[1:],
            verdict_analyzer=self._verdict_analyzer,
            recommendations_by_site=recommendations,
            improving_strategies=[name for name in result_index.strategies if name in improving],
            suppressed_sites=[s for s in manifest.sites if s in self._sites_with_suppression],
            rounded_sites=[s for s in manifest.sites if s in self._sites_with_rounding],
            volumes={name: _collect_volumes(results, name) for name in manifest.study.structures},
            outliers=find_volume_outliers(results),
            sample_size_analyses=self._sample_size_analyses,
            training_summary=build_training_summary(results),
        )


def _describe_strategy(strategy: str, manifest: StudyManifest) -> str:
    if strategy not in TRAITS_BY_STRATEGY:
        return "The baseline without a model, which a model must outperform."
    return TRAITS_BY_STRATEGY[strategy].description.format(
        start=manifest.study.fine_tune.start, sources=formatting.format_list(manifest.source_sites)
    ) or get_strategy_description(strategy)


def _collect_volumes(results: StudyResults, structure: str) -> dict[str, Moments]:
    """Collect the released volumes of `structure` by site, with their total under `ALL`."""
    volumes = get_site_volumes_cm3(results, structure)
    return volumes | {ALL: pool_moments(list(volumes.values()))} if volumes else {}


def _find_trained_pairs(results: StudyResults) -> set[tuple[str, str]]:
    """Find each (site, strategy) whose model was both trained and scored at that site."""
    return {
        (site, arm.strategy)
        for arm in results.arms
        for site in arm.scorers
        if site in arm.counters_by_site
        or (ALL in arm.counters_by_site and site in results.manifest.training_sites)
    }
