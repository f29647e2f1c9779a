"""The recommended model for each site, and the verdicts behind it."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from fedrt.server.analysis.convergence import compute_trends
from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.analysis.tables import (
    ComparisonRow,
    ScoreRow,
    build_comparison_rows,
    build_score_rows,
)
from fedrt.server.analysis.verdict_rows import VerdictRow, VerdictTable
from fedrt.server.state.results import StudyResults
from fedrt.shared.config.registry import select_strategies

EXTERNAL_STRATEGIES = select_strategies(lambda traits: traits.is_external)


class RecommendationReason(StrEnum):
    DEFAULT = "no other model is shown better by the margin"
    BETTER = "it is shown better than the default by the margin"
    ONLY = "no other model was scored here"
    WITHHELD = "the site withheld its figures"
    DEFAULT_HARMS = "the default is worse than no model"
    ALL_HARM = "every model is worse than no model"
    DEFAULT_BELOW_MINIMUM = "the default is below the minimum score"
    ALL_BELOW_MINIMUM = "every model is below the minimum score"


class ExternalAdequacy(StrEnum):
    """Whether a model trained without the site is at most the margin behind the recommended one."""

    NON_INFERIOR = "yes"
    TYPICALLY_NON_INFERIOR = "for typical patients"
    INFERIOR = "no"
    UNKNOWN = "not enough data"


class ModelRecommendation(NamedTuple):
    site: str
    structure: str  # `all`: a single model for all structures
    # The recommended model, the baseline that outperforms every model, or None if none is usable.
    strategy: str | None
    reason: RecommendationReason
    mean: float | None  # of `strategy`, in the primary metric
    evidence: VerdictRow | None  # the comparison that overrode the default
    alternatives: tuple[VerdictRow, ...]  # the other candidates against the default
    external_strategy: str | None  # trained without this site; None except at target sites
    external_adequacy: ExternalAdequacy  # of `external_strategy`, against `strategy`
    unbeaten_baselines: tuple[str, ...]  # baselines that `strategy` is not shown to outperform
    faster_improving_strategies: tuple[str, ...]  # candidates further from convergence


def recommend_models(results: StudyResults) -> list[ModelRecommendation]:
    """Recommend a model for each site and structure, including `all`, in study order."""
    return VerdictAnalyzer(
        results, build_score_rows(results), build_comparison_rows(results)
    ).recommendations


class VerdictAnalyzer:
    """Verdicts on the primary metric, for either order of two strategies."""

    def __init__(
        self,
        results: StudyResults,
        scores: Sequence[ScoreRow],
        comparisons: Sequence[ComparisonRow],
    ) -> None:
        self._result_index = result_index = ResultIndex.from_results(results)
        self._sources = results.manifest.source_sites
        self.trends = compute_trends(results)
        self.improving_models = {key for key, trend in self.trends.items() if trend.is_improving}
        self._table = VerdictTable(result_index, scores, comparisons)
        self.recommendations = [
            self._build_recommendation(site, structure)
            for site in result_index.individual_sites
            for structure in result_index.structures
            if result_index.get_default_strategy(site)
        ]

    def build_rows(self) -> list[VerdictRow]:
        """Build the rows of verdicts.csv."""
        recommended_strategies = {
            (recommendation.site, recommendation.structure): recommendation.strategy
            for recommendation in self.recommendations
        }
        return [
            self._with_trend(row)._replace(
                advised=recommended_strategies.get((row.site, row.structure)) or ""
            )
            for row in self._table.iter_rows()
        ]

    def find_verdict(
        self, site: str, structure: str, strategy: str, reference: str
    ) -> VerdictRow | None:
        row = self._table.find_row(site, structure, strategy, reference)
        return self._with_trend(row) if row else None

    def compare_with_default(self, site: str, structure: str) -> tuple[VerdictRow, ...]:
        default, *alternative_names = self._result_index.candidates_by_site[site] or ("",)
        ordered_names = (name for name in self._result_index.variants if name in alternative_names)
        return tuple(
            row
            for name in ordered_names
            if (row := self.find_verdict(site, structure, name, default))
        )

    def _with_trend(self, row: VerdictRow) -> VerdictRow:
        names = row.strategy, row.reference
        return row._replace(
            still_improving=any((row.site, name) in self.improving_models for name in names)
        )

    def _build_recommendation(self, site: str, structure: str) -> ModelRecommendation:
        candidates = self._result_index.candidates_by_site[site]
        alternatives = self.compare_with_default(site, structure)
        strategy, reason, evidence = self._select_strategy(site, structure, alternatives)
        is_target = bool(alternatives and strategy) and site not in self._sources
        external_strategy = next(
            (name for name in EXTERNAL_STRATEGIES if name in candidates and is_target), None
        )
        return ModelRecommendation(
            site=site,
            structure=structure,
            strategy=strategy,
            reason=reason,
            mean=self._table.find_mean(site, structure, strategy or ""),
            evidence=evidence,
            alternatives=alternatives,
            external_strategy=external_strategy,
            external_adequacy=(
                self._classify_external_model(site, structure, external_strategy, strategy)
                if external_strategy and strategy
                else ExternalAdequacy.UNKNOWN
            ),
            unbeaten_baselines=tuple(
                row.reference
                for row in self._compare_with_baselines(site, structure, strategy or "")
                if not row.is_model_better and strategy in candidates
            ),
            faster_improving_strategies=self._list_faster_improving_strategies(
                site, strategy or ""
            ),
        )

    def _list_faster_improving_strategies(
        self, site: str, recommended_strategy: str
    ) -> tuple[str, ...]:
        recommended_trend = self.trends.get((site, recommended_strategy))
        candidate_trends = {
            name: self.trends.get((site, name))
            for name in self._result_index.candidates_by_site[site]
        }
        return tuple(
            name
            for name, trend in candidate_trends.items()
            if recommended_trend and trend and trend.is_improving_faster_than(recommended_trend)
        )

    def _select_strategy(
        self, site: str, structure: str, alternatives: tuple[VerdictRow, ...]
    ) -> tuple[str | None, RecommendationReason, VerdictRow | None]:
        candidates = self._result_index.candidates_by_site[site]
        default = candidates[0]
        baseline_losses = {
            name: row
            for name in candidates
            for row in self._compare_with_baselines(site, structure, name)
            if row.is_model_worse
        }
        eligible_names = {
            name
            for name in candidates
            if name not in baseline_losses
            and not self._table.is_below_minimum(site, structure, name)
        }
        eligible_rows = [row for row in alternatives if row.strategy in eligible_names]
        if superior_rows := [row for row in eligible_rows if row.is_model_superior]:
            best_row = max(superior_rows, key=_get_gain)
            return best_row.strategy, RecommendationReason.BETTER, best_row
        if default not in eligible_names:
            return self._replace_default(default, eligible_rows, baseline_losses)
        if not alternatives:
            return default, RecommendationReason.ONLY, None
        is_suppressed = all(row.suppressed for row in alternatives)
        return (
            default,
            RecommendationReason.WITHHELD if is_suppressed else RecommendationReason.DEFAULT,
            None,
        )

    def _replace_default(
        self, default: str, eligible_rows: list[VerdictRow], baseline_losses: dict[str, VerdictRow]
    ) -> tuple[str | None, RecommendationReason, VerdictRow | None]:
        """Select the best eligible alternative, else a usable baseline, else nothing."""
        if eligible_rows:
            best_row = max(eligible_rows, key=_get_gain)
            if loss := baseline_losses.get(default):
                return best_row.strategy, RecommendationReason.DEFAULT_HARMS, loss
            return best_row.strategy, RecommendationReason.DEFAULT_BELOW_MINIMUM, best_row
        loss = max(baseline_losses.values(), key=_get_gain, default=None)
        if loss and not self._table.is_below_minimum(loss.site, loss.structure, loss.reference):
            return loss.reference, RecommendationReason.ALL_HARM, loss
        return None, RecommendationReason.ALL_BELOW_MINIMUM, None

    def _compare_with_baselines(self, site: str, structure: str, strategy: str) -> list[VerdictRow]:
        rows = (
            self.find_verdict(site, structure, strategy, name)
            for name in self._result_index.baselines
        )
        return [row for row in rows if row]

    def _classify_external_model(
        self, site: str, structure: str, external_strategy: str, recommended_strategy: str
    ) -> ExternalAdequacy:
        row = self.find_verdict(site, structure, external_strategy, recommended_strategy)
        if external_strategy == recommended_strategy or (row and row.non_inferior):
            return ExternalAdequacy.NON_INFERIOR
        if row and row.typically_non_inferior:
            return ExternalAdequacy.TYPICALLY_NON_INFERIOR
        if row and (row.is_model_worse or row.below_minimum):
            return ExternalAdequacy.INFERIOR
        return ExternalAdequacy.UNKNOWN


def _get_gain(row: VerdictRow) -> float:
    return row.gain or 0.0
