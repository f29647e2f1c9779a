"""Ranking of strategies: the best of each table row, and those significantly worse."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from fedrt.server.analysis.statistics import ALPHA
from fedrt.server.analysis.tables import ComparisonRow, ScoreRow
from fedrt.server.analysis.verdict_rows import get_improvement_sign
from fedrt.shared.schema.summaries import MetricSpec


class RankingEntry(NamedTuple):
    score: ScoreRow
    is_best: bool
    is_significantly_worse: bool  # than a best strategy, by the adjusted t-test


class StrategyRanking:
    """One metric's scores and tests, by site and structure. Only `strategies` are ranked."""

    def __init__(
        self,
        metric: MetricSpec,
        strategies: Sequence[str],
        scores: Iterable[ScoreRow],
        comparisons: Iterable[ComparisonRow],
    ) -> None:
        self.metric, self._strategies = metric, strategies
        self._scores = {
            (score.site, score.structure, score.strategy): score
            for score in scores
            if score.metric == metric.name
        }
        self._comparisons: dict[tuple[str, str], list[ComparisonRow]] = defaultdict(list)
        for comparison in comparisons:
            if comparison.metric == metric.name:
                self._comparisons[comparison.site, comparison.structure].append(comparison)

    def find_score(self, site: str, structure: str, strategy: str) -> ScoreRow | None:
        return self._scores.get((site, structure, strategy))

    def list_scores(self, site: str, structure: str) -> list[ScoreRow]:
        return [row for name in self._strategies if (row := self.find_score(site, structure, name))]

    def list_comparisons(
        self, site: str, structure: str, strategies: Sequence[str] = ()
    ) -> list[ComparisonRow]:
        names = strategies or self._strategies
        comparisons = self._comparisons[site, structure]
        return [
            comparison
            for comparison in comparisons
            if comparison.strategy_a in names and comparison.strategy_b in names
        ]

    def rank_strategies(
        self, site: str, structure: str, statistic: Literal["mean", "median", "geometric_mean"]
    ) -> dict[str, RankingEntry]:
        """Rank the strategies of one table row by `statistic`."""
        scores = self.list_scores(site, structure)
        best_strategies = self._select_best_strategies(
            [score for score in scores if not score.suppressed], statistic
        )
        worse_strategies = {
            strategy
            for comparison in self.list_comparisons(site, structure)
            if self.find_better_strategy(comparison) in best_strategies
            for strategy in (comparison.strategy_a, comparison.strategy_b)
        } - best_strategies
        return {
            score.strategy: RankingEntry(
                score, score.strategy in best_strategies, score.strategy in worse_strategies
            )
            for score in scores
        }

    def find_better_strategy(self, comparison: ComparisonRow) -> str | None:
        """Return the better strategy of `comparison` if the adjusted t-test is significant."""
        if comparison.p_t_holm is None or comparison.p_t_holm >= ALPHA:
            return None
        names = comparison.strategy_a, comparison.strategy_b
        scores = (self.find_score(comparison.site, comparison.structure, name) for name in names)
        sign = get_improvement_sign(self.metric, (score.mean for score in scores if score))
        return names[sign * (comparison.mean_difference or 0) < 0] if sign else None

    def _select_best_strategies(self, scores: list[ScoreRow], statistic: str) -> set[str]:
        """Select the best strategies; none if only one is scored or the patients differ."""
        if len(scores) < 2 or len({(score.n_sites, score.n_patients) for score in scores}) > 1:
            return set()
        statistic = (
            statistic if all(getattr(score, statistic) is not None for score in scores) else "mean"
        )
        costs = {
            score.strategy: (
                self.metric.to_cost(getattr(score, statistic)),
                self.metric.to_cost(score.mean or 0),
            )
            for score in scores
        }
        return {strategy for strategy, cost in costs.items() if cost == min(costs.values())}
