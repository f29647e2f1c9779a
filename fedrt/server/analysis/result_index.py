"""An index of the sites, strategies, structures and metrics in a study's results.

Default score limits are looked up by metric name, so that they also apply to stored results.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from fedrt.server.state.results import StudyResults
from fedrt.shared.config.registry import STRATEGY_NAMES, select_strategies
from fedrt.shared.config.study import ALL, ScoringSettings
from fedrt.shared.schema.summaries import MetricSpec, StrategyVariant

MINIMUM_SCORE_BY_METRIC = {"dice": 0.5, "mae": 100.0}
RANGE_BY_METRIC = {
    **dict.fromkeys(("dice", "surface_dice", "body_dice", "bone_dice"), 1.0),
    **dict.fromkeys(("ssim", "ssim_body"), 2.0),
    **dict.fromkeys(("hd95", "msd"), 100.0),
}


class MinimumScore(NamedTuple):
    """The worst mean of `metric` at which a model is still recommended."""

    metric: MetricSpec
    value: float

    @classmethod
    def from_settings(cls, settings: ScoringSettings, metrics: Sequence[MetricSpec]) -> Self | None:
        if settings.minimum_score is not None:
            return cls(metrics[0], settings.minimum_score)
        for metric in metrics:
            if metric.name in MINIMUM_SCORE_BY_METRIC:
                return cls(metric, MINIMUM_SCORE_BY_METRIC[metric.name])
        return None

    def is_met_by(self, mean: float) -> bool:
        return self.metric.to_cost(mean) <= self.metric.to_cost(self.value)


def find_max_difference(settings: ScoringSettings, metric: MetricSpec) -> float | None:
    """Find the most by which two models can differ on one patient, or None if it is unbounded."""
    return settings.max_difference or RANGE_BY_METRIC.get(metric.name)


# The strategies that a site can deploy, by priority. The first that it scored is its default.
CANDIDATE_STRATEGIES = select_strategies(lambda traits: not traits.is_simulation_only)


@dataclass(frozen=True)
class ResultIndex:
    """The dimensions of the results, each in study order with `all` last."""

    sites: tuple[str, ...]
    aggregated_sites: tuple[str, ...]  # the sites in `all`: those at which every strategy is scored
    variants: dict[str, StrategyVariant]  # by name, base strategies first
    structures: tuple[str, ...]
    metrics: tuple[MetricSpec, ...]  # the first is the primary
    candidates_by_site: dict[str, tuple[str, ...]]  # by site, the default first
    margin: float  # of the primary metric; 0 if neither the metric nor the study sets it
    max_difference: float | None  # of the primary metric on one patient; None if unbounded
    minimum_score: MinimumScore | None

    @classmethod
    def from_results(cls, results: StudyResults) -> Self:
        manifest, study = results.manifest, results.manifest.study
        summaries = {
            site: results.summaries[site]
            for site in _sort_by_preference(manifest.sites, results.summaries)
        }
        aggregated_sites = tuple(site for site in manifest.target_sites if site in summaries)
        strategies_by_site = {
            site: {row.strategy for row in summary.scores} for site, summary in summaries.items()
        }
        if aggregated_sites:
            strategies_by_site[ALL] = {
                name for site in aggregated_sites for name in strategies_by_site[site]
            }
        variants_by_name = {
            name: StrategyVariant(base=name)
            for names in strategies_by_site.values()
            for name in names
        }
        variants_by_name |= {
            variant.name: variant for summary in summaries.values() for variant in summary.variants
        }
        base_order = _sort_by_preference(
            study.strategies, (variant.base for variant in variants_by_name.values())
        )
        variants = sorted(
            variants_by_name.values(),
            key=lambda variant: (
                not variant.is_base_strategy,
                base_order.index(variant.base),
                variant.size or 0,
                variant.name,
            ),
        )
        structures = (row.structure for summary in summaries.values() for row in summary.scores)
        metrics = tuple(
            {
                metric.name: metric for summary in summaries.values() for metric in summary.metrics
            }.values()
        )
        return cls(
            sites=tuple(strategies_by_site),
            aggregated_sites=aggregated_sites,
            variants={variant.name: variant for variant in variants},
            structures=_sort_by_preference((*study.structures, ALL), structures),
            metrics=metrics,
            candidates_by_site={
                site: tuple(
                    name for name in CANDIDATE_STRATEGIES if name in strategies_by_site[site]
                )
                for site in strategies_by_site
            },
            margin=study.scoring.margin or metrics[0].margin or 0.0,
            max_difference=find_max_difference(study.scoring, metrics[0]),
            minimum_score=MinimumScore.from_settings(study.scoring, metrics),
        )

    @property
    def individual_sites(self) -> tuple[str, ...]:
        return tuple(site for site in self.sites if site != ALL)

    @property
    def strategies(self) -> tuple[str, ...]:
        """The base strategies, followed by the baselines."""
        return tuple(name for name, variant in self.variants.items() if variant.is_base_strategy)

    @property
    def baselines(self) -> tuple[str, ...]:
        """The task's reference methods, which use no model."""
        return tuple(name for name in self.strategies if name not in STRATEGY_NAMES)

    def get_default_strategy(self, site: str) -> str | None:
        return next(iter(self.candidates_by_site[site]), None)

    def get_comparison_family(self, site: str, strategy_a: str, strategy_b: str) -> str:
        """Return the family within which this comparison is corrected for multiplicity."""
        pair = self.variants[strategy_a], self.variants[strategy_b]
        if any(variant.subgroup for variant in pair):
            return "subgroups"
        if any(variant.origin for variant in pair):
            return "visitors"
        if any(variant.size for variant in pair):
            return "sizes"
        if strategy_a not in STRATEGY_NAMES or strategy_b not in STRATEGY_NAMES:
            return "baselines"
        return (
            "advice"
            if strategy_a in CANDIDATE_STRATEGIES
            and strategy_b in CANDIDATE_STRATEGIES
            and self.get_default_strategy(site) in (strategy_a, strategy_b)
            else "others"
        )


def _sort_by_preference(
    preferred_order: Sequence[str], present_names: Iterable[str]
) -> tuple[str, ...]:
    names = set(present_names)
    return (
        *(name for name in preferred_order if name in names),
        *sorted(names - set(preferred_order)),
    )
