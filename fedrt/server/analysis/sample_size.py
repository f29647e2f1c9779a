"""Learning curves: held-out scores by the actual number of training patients."""

from collections import defaultdict
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

from fedrt.server.analysis.ranking import StrategyRanking
from fedrt.server.analysis.result_index import ResultIndex
from fedrt.server.state.results import StudyResults
from fedrt.shared.config.registry import LOCAL_REFERENCE, select_strategies
from fedrt.shared.config.study import ALL

_FULL_SOURCE_STRATEGIES = select_strategies(lambda traits: traits.has_full_data_sources)


class SampleSizePoint(NamedTuple):
    strategy: str  # the variant's name
    patient_count: float  # the mean over folds and repeats
    mean: float
    sd: float  # between repeats; 0 for a single repeat


class SampleSizeAnalysis(NamedTuple):
    curves: dict[str, list[SampleSizePoint]]  # by base strategy, in ascending size
    target_score: float | None  # the score of the site's default model, with all patients
    single_site_curve: list[SampleSizePoint]  # empty unless comparable with `target_score`
    # The smallest size from which that curve is at most the margin worse than `target_score`.
    parity_point: SampleSizePoint | None


def analyze_sample_sizes(
    results: StudyResults, result_index: ResultIndex, ranking: StrategyRanking
) -> dict[str, SampleSizeAnalysis]:
    """Build the curves of each site that released a score of a subsampled model."""
    subsampled_strategies = {
        variant.base for variant in result_index.variants.values() if variant.size
    }
    patient_counts = _count_training_patients(results, result_index)
    analyses = {}
    for site in result_index.sites:
        points_by_strategy: dict[str, dict[float, SampleSizePoint]] = defaultdict(dict)
        # Base strategies come last, to replace variants whose size exceeds the available patients.
        for name, variant in sorted(
            result_index.variants.items(), key=lambda item: item[1].is_base_strategy
        ):
            is_included = variant.size or (
                variant.is_base_strategy
                and variant.base in {*subsampled_strategies, LOCAL_REFERENCE}
            )
            score, patient_count = (
                ranking.find_score(site, ALL, name),
                patient_counts.get((site, name)),
            )
            if is_included and patient_count and score and score.mean is not None:
                point = SampleSizePoint(name, patient_count, score.mean, score.sd_seeds or 0)
                points_by_strategy[variant.base][patient_count] = point
        if subsampled_strategies & points_by_strategy.keys():
            curves = {
                base: [points[size] for size in sorted(points)]
                for base, points in points_by_strategy.items()
            }
            analyses[site] = _analyze_site_curves(site, curves, result_index, ranking)
    return analyses


def _analyze_site_curves(
    site: str,
    curves: dict[str, list[SampleSizePoint]],
    result_index: ResultIndex,
    ranking: StrategyRanking,
) -> SampleSizeAnalysis:
    default_score = ranking.find_score(site, ALL, result_index.get_default_strategy(site) or "")
    if not default_score or default_score.mean is None:
        return SampleSizeAnalysis(curves, None, [], None)
    single_site_curve = (
        curves.get(LOCAL_REFERENCE, [])
        if site != ALL and default_score.strategy != LOCAL_REFERENCE
        else []
    )
    max_cost = ranking.metric.to_cost(default_score.mean) + result_index.margin
    parity_points = list(
        takewhile(
            lambda point: ranking.metric.to_cost(point.mean) <= max_cost,
            reversed(single_site_curve),
        )
    )
    return SampleSizeAnalysis(
        curves, default_score.mean, single_site_curve, parity_points[-1] if parity_points else None
    )


def _count_training_patients(
    results: StudyResults, result_index: ResultIndex
) -> dict[tuple[str, str], float]:
    """Count mean training patients by (scoring site, strategy).

    For a model of the sources and one target, count only the target's, since only those vary.
    """
    patient_counts = defaultdict(list)
    for arm in results.arms:
        variant = result_index.variants.get(arm.strategy)
        excluded_sites = (
            results.manifest.source_sites
            if variant and variant.base in _FULL_SOURCE_STRATEGIES
            else ()
        )
        patient_count = sum(
            counters.n_patients
            for site, counters in arm.counters_by_site.items()
            if site not in excluded_sites
        )
        is_aggregated = any(site in result_index.aggregated_sites for site in arm.scorers)
        for site in (*arm.scorers, *[ALL] * is_aggregated):
            patient_counts[site, arm.strategy].append(patient_count)
    return {key: max(1, fmean(arm_counts)) for key, arm_counts in patient_counts.items()}
