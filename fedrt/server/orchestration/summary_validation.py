"""Rejection of site summaries that are well formed but inconsistent with the study."""

import math
from collections.abc import Iterator

from fedrt.server.orchestration.rpc import VERSION_HINT
from fedrt.server.state.results import StudyResults
from fedrt.shared.config.study import ALL, Study
from fedrt.shared.errors import FedrtError
from fedrt.shared.schema.summaries import PairedDifferenceSummary, SiteSummary

MAX_LOG_MAGNITUDE = 100  # of a geometric mean or SD


def validate_summaries(results: StudyResults) -> None:
    """Raise if a summary would make the result tables wrong or impossible to build."""
    first_site, first_summary = next(iter(results.summaries.items()))
    for site, summary in results.summaries.items():
        patient_count = results.sites[site].n_patients
        for violation in _iter_violations(summary, results.manifest.study, patient_count):
            raise FedrtError(
                f"Site {site} sent a summary with {violation}.",
                code="invalid-summary",
                hint=VERSION_HINT,
            )
        if summary.metrics != first_summary.metrics:
            raise FedrtError(
                f"Sites {first_site} and {site} reported different metrics.",
                code="invalid-summary",
                hint="Check their fedrt versions.",
            )


def _iter_violations(summary: SiteSummary, study: Study, patient_count: int) -> Iterator[str]:
    metrics = {metric.name for metric in summary.metrics}
    strategies = {variant.name for variant in summary.variants}
    scores = {(cell.strategy, cell.structure, cell.metric): cell for cell in summary.scores}
    pairs = {
        (frozenset((pair.strategy_a, pair.strategy_b)), pair.structure, pair.metric)
        for pair in summary.pairs
    }
    entries = (summary.metrics, summary.variants, summary.scores, summary.pairs)
    if [*map(len, entries)] != [*map(len, (metrics, strategies, scores, pairs))]:
        yield "an entry twice"
    expected_names = (strategies, {*study.structures, ALL}, metrics)
    if len(scores) != math.prod(map(len, expected_names)) or any(
        name not in names for key in scores for name, names in zip(key, expected_names, strict=True)
    ):
        yield "other scores than the study has"
    for pair in summary.pairs:
        score_a, score_b = (
            scores.get((strategy, pair.structure, pair.metric))
            for strategy in (pair.strategy_a, pair.strategy_b)
        )
        if (
            not (score_a and score_b)
            or score_a is score_b
            or (pair.moments and not (score_a.moments and score_b.moments))
        ):
            yield "a comparison of scores that it lacks"
        if not _has_consistent_folds(pair, study.folds):
            yield "fold statistics that do not match its patients or the study's folds"
    logs = [cell.logs for cell in summary.scores if cell.logs]
    if any(max(abs(log.mean), log.sd, log.rounding) > MAX_LOG_MAGNITUDE for log in logs):
        yield "an impossible geometric mean"
    all_moments = [cell.moments for cells in (summary.scores, summary.pairs) for cell in cells]
    all_moments += [*logs, *summary.volumes_cm3.values()]
    if any(moments and moments.n_patients > patient_count for moments in all_moments):
        yield "more patients than the site has"


def _has_consistent_folds(pair: PairedDifferenceSummary, study_fold_count: int) -> bool:
    folds, moments = pair.folds, pair.moments
    if not folds:
        return True
    if not moments or folds.fold_count > min(study_fold_count, moments.n_patients):
        return False
    return not (folds.means or folds.patient_counts) or (
        len(folds.means) == len(folds.patient_counts) == folds.fold_count == study_fold_count
        and sum(folds.patient_counts) == moments.n_patients
    )
