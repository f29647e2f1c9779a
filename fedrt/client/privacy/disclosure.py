"""Statistical disclosure control: reduce per-patient scores to the summaries a site releases."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from fedrt.client.privacy.fold_disclosure import summarize_folds
from fedrt.client.privacy.outcomes import StudyScores
from fedrt.client.training.scores import ScoreSeries
from fedrt.shared.config.study import ALL
from fedrt.shared.schema.summaries import (
    MIN_PATIENTS_FOR_QUARTILES,
    FoldSummary,
    MetricSpec,
    Moments,
    PairedDifferenceSummary,
    Quartiles,
    ScoreSummary,
    SignedRankStatistics,
    SiteSummary,
    StrategyVariant,
)

MAX_PAIRS_FOR_EXACT_TEST = 200


def compute_signed_rank_test(differences: NDArray) -> SignedRankStatistics:
    """Compute Wilcoxon's signed-rank test, with zeros dropped and midranks for ties.

    The p-value is exact up to `MAX_PAIRS_FOR_EXACT_TEST` pairs. SciPy's is not exact with ties,
    and SciPy does not return the rank sums that the stratified test needs.
    """
    nonzero = differences[differences != 0]
    _, tie_indices, tie_counts = np.unique(np.abs(nonzero), return_inverse=True, return_counts=True)
    ranks = (tie_counts.cumsum() - (tie_counts - 1) / 2)[tie_indices]
    signed_sum, square_sum = float(np.sign(nonzero) @ ranks), float(ranks @ ranks)
    if len(ranks) > MAX_PAIRS_FOR_EXACT_TEST:
        tail_probability = math.erfc(abs(signed_sum) / math.sqrt(2 * square_sum)) / 2
    else:
        # The null distribution of the positive rank sum, doubled so that midranks are integers.
        probabilities = np.zeros(round(2 * ranks.sum()) + 1)
        probabilities[0] = 0.5 ** len(ranks)
        for doubled_rank in (2 * ranks).astype(int):
            probabilities[doubled_rank:] += probabilities[:-doubled_rank]
        tail_probability = probabilities[round(ranks.sum() + abs(signed_sum)) :].sum()
    return SignedRankStatistics(
        n_nonzero=len(ranks),
        signed_sum=signed_sum,
        square_sum=square_sum,
        p=min(1.0, 2 * tail_probability),
    )


@dataclass(frozen=True)
class _ScoreCell:
    """One structure and metric, for strategies that scored the same patients."""

    structure: str
    metric: MetricSpec
    values: dict[StrategyVariant, NDArray]  # by seed, then patient
    is_released: bool
    # The step to which a mean, and every statistic that implies it, must be rounded.
    rounding_steps: dict[StrategyVariant, float]
    fold_numbers: NDArray | None  # of each patient
    can_release_fold_means: bool
    # The structure count of a total from which subtraction would identify a few patients.
    identifying_part_count: int = 0
    parts: Sequence[_ScoreCell] = ()  # the structures of a total

    def compute_differences(
        self, variant_a: StrategyVariant, variant_b: StrategyVariant
    ) -> NDArray:
        values_a, values_b = self.values[variant_a], self.values[variant_b]
        if len(values_a) != len(values_b):  # unpaired seeds: average the side with fewer
            values_a, values_b = (
                values if len(values) == max(len(values_a), len(values_b)) else values.mean(axis=0)
                for values in (values_a, values_b)
            )
        return values_a - values_b

    def compute_moments(self, values: NDArray, *variants: StrategyVariant) -> Moments:
        step = max(self.rounding_steps[variant] for variant in variants)
        if self.identifying_part_count and values.shape[1] > 1:
            # Small relative to the standard error, but a score recovered by subtraction is
            # then uncertain by at least one SD, which the summary releases anyway.
            sd = float(values.mean(axis=0).std(ddof=1))
            step = max(step, 2 * sd / (values.shape[1] * self.identifying_part_count))
        return _compute_moments(values, step)

    def has_safe_fold_means(self, *variants: StrategyVariant) -> bool:
        """Check a total's parts too, since subtraction would recover a withheld one's means."""
        assert self.fold_numbers is not None
        return (
            self.can_release_fold_means
            and not _has_ties_in_any_fold(self.compute_differences(*variants), self.fold_numbers)
            and all(part.has_safe_fold_means(*variants) for part in self.parts)
        )

    def summarize_folds(
        self, differences: NDArray, min_patients: int, *variants: StrategyVariant
    ) -> FoldSummary | None:
        if self.fold_numbers is None:
            return None
        return summarize_folds(
            differences.mean(axis=0),
            self.fold_numbers,
            min_patients=min_patients,
            can_release_means=self.has_safe_fold_means(*variants),
            is_rounded=any(self.rounding_steps[variant] for variant in variants)
            or bool(_compute_tie_rounding_step(differences)),
        )


def summarize_scores(scores: StudyScores, *, min_patients: int) -> SiteSummary:
    metrics = scores.metrics
    rows: list[ScoreSummary] = []
    pairs: list[PairedDifferenceSummary] = []
    for subgroup in dict.fromkeys(series.variant.subgroup for series in scores.series):
        subgroup_series = [
            series for series in scores.series if series.variant.subgroup == subgroup
        ]
        for metric in metrics:
            for cell in _iter_score_cells(scores, subgroup_series, metric, min_patients):
                rows += _iter_score_summaries(cell, min_patients)
                pairs += _iter_pair_summaries(cell, min_patients, is_primary=metric is metrics[0])
    volumes_by_structure = {
        name: np.array(
            [
                [
                    patient_volumes[name]
                    for patient_volumes in scores.volumes_cm3
                    if name in patient_volumes
                ]
            ]
        )
        for name in scores.study.structures
    }
    return SiteSummary(
        metrics=metrics,
        scores=tuple(rows),
        pairs=tuple(pairs),
        variants=tuple(series.variant for series in scores.series),
        volumes_cm3={
            name: _compute_moments(values) if values.size >= min_patients else None
            for name, values in volumes_by_structure.items()
        },
    )


def _iter_score_cells(
    scores: StudyScores,
    subgroup_series: Sequence[ScoreSeries],
    metric: MetricSpec,
    min_patients: int,
) -> Iterator[_ScoreCell]:
    tables = [table for series in subgroup_series for table in series.scores_by_seed]

    def build_cell(
        name: str,
        structures_by_patient: dict[str, list[str]],
        constant_sets: Collection[frozenset[str]] = (),
    ) -> _ScoreCell:
        """Build the cell of each patient's mean over that patient's structures."""
        values = {
            series.variant: np.array(
                [
                    [
                        math.fsum(
                            table[patient][structure][metric.name] for structure in structures
                        )
                        / len(structures)
                        for patient, structures in structures_by_patient.items()
                    ]
                    for table in series.scores_by_seed
                ]
            )
            for series in subgroup_series
        }
        is_identifying = subgroup_series[0].variant.subgroup and _has_rare_scan_kind(
            scores, name, min_patients
        )
        steps = {variant: _compute_tie_rounding_step(array) for variant, array in values.items()}
        fold_numbers, can_release_fold_means = None, False
        if scores.fold_by_patient and metric is scores.metrics[0]:
            fold_numbers = np.array([scores.fold_by_patient[p] for p in structures_by_patient])
            can_release_fold_means = (
                # Within one fold, a subgroup may lack only a few of the site's patients.
                not subgroup_series[0].variant.subgroup
                and _has_safe_folds(scores, structures_by_patient, min_patients, constant_sets)
                and not any(_has_ties_in_any_fold(array, fold_numbers) for array in values.values())
            )
        return _ScoreCell(
            name,
            metric,
            values,
            len(structures_by_patient) >= min_patients and not is_identifying,
            steps,
            fold_numbers,
            can_release_fold_means,
        )

    released_structures_by_patient: dict[str, list[str]] = {}
    released_cells = []
    for name in scores.study.structures or (ALL,):
        # A patient whom only some strategies could score would be exposed by their difference.
        scored_patients = (
            patient
            for patient in tables[0]
            if all(metric.name in table.get(patient, {}).get(name, ()) for table in tables)
        )
        structures_by_patient = {patient: [name] for patient in sorted(scored_patients)}
        yield (structure_cell := build_cell(name, structures_by_patient))
        # A total that included a withheld structure would disclose it.
        if structure_cell.is_released:
            released_cells.append(structure_cell)
            for patient in structures_by_patient:
                released_structures_by_patient.setdefault(patient, []).append(name)
    if scores.study.structures:
        constant_sets = {
            frozenset(
                cell.structure for cell in released_cells if not np.ptp(cell.values[series.variant])
            )
            for series in subgroup_series
        }
        is_differencing_risk = _is_differencing_risk(
            list(released_structures_by_patient.values()), min_patients, constant_sets
        )
        total_cell = build_cell(
            ALL, dict(sorted(released_structures_by_patient.items())), constant_sets
        )
        steps = {
            variant: max(
                [
                    step,
                    *(
                        cell.rounding_steps[variant] / len(released_cells)
                        for cell in released_cells
                    ),
                ]
            )
            for variant, step in total_cell.rounding_steps.items()
        }
        yield replace(
            total_cell,
            rounding_steps=steps,
            identifying_part_count=len(released_cells) * is_differencing_risk,
            can_release_fold_means=total_cell.can_release_fold_means and not is_differencing_risk,
            parts=released_cells,
        )


def _iter_score_summaries(cell: _ScoreCell, min_patients: int) -> Iterator[ScoreSummary]:
    for variant, values in cell.values.items():
        row = ScoreSummary(strategy=variant.name, structure=cell.structure, metric=cell.metric.name)
        if cell.is_released:
            means = values.mean(axis=0)
            has_quartiles = len(means) >= max(MIN_PATIENTS_FOR_QUARTILES, min_patients)
            has_logs = cell.metric.geometric and means.min() > 0
            row = row.model_copy(
                update={
                    "moments": cell.compute_moments(values, variant),
                    "quartiles": _compute_quartiles(means, cell.metric.step)
                    if has_quartiles
                    else None,
                    "logs": _compute_log_moments(means) if has_logs else None,
                }
            )
        yield row


def _iter_pair_summaries(
    cell: _ScoreCell, min_patients: int, *, is_primary: bool
) -> Iterator[PairedDifferenceSummary]:
    for variant_a, variant_b in _iter_variant_pairs(cell.values, is_primary=is_primary):
        row = PairedDifferenceSummary(
            strategy_a=variant_a.name,
            strategy_b=variant_b.name,
            structure=cell.structure,
            metric=cell.metric.name,
        )
        if cell.is_released:
            differences = cell.compute_differences(variant_a, variant_b)
            ranks = compute_signed_rank_test(differences.mean(axis=0))
            row = row.model_copy(
                update={
                    "moments": cell.compute_moments(differences, variant_a, variant_b),
                    "ranks": ranks,
                    "folds": cell.summarize_folds(differences, min_patients, variant_a, variant_b),
                }
            )
        yield row


def _iter_variant_pairs(
    variants: Iterable[StrategyVariant], *, is_primary: bool
) -> Iterator[tuple[StrategyVariant, StrategyVariant]]:
    """Yield all pairs of strategies, but fewer for the numerous size and cross-site variants."""
    for first, second in itertools.combinations(variants, 2):
        is_experiment = first.size or second.size or first.origin or second.origin
        if not is_experiment or (
            is_primary
            and (
                first.is_base_strategy
                or second.is_base_strategy
                or (first.size and first.size == second.size)
            )
        ):
            yield first, second


def _has_rare_scan_kind(scores: StudyScores, structure: str, min_patients: int) -> bool:
    """Check whether a few patients differ from the majority in their kinds or mix of scans.

    Subtracting the subgroup statistics from the overall one would then isolate those patients.
    """
    patient_counts_by_kinds: Counter[frozenset] = Counter()
    patient_counts_by_mix: Counter[frozenset] = Counter()
    for scans in scores.scan_kinds_by_patient.values():
        scan_counts = Counter(
            scan.subgroups for scan in scans if structure in (ALL, *scan.structures)
        )
        if scan_counts:
            patient_counts_by_kinds[frozenset(scan_counts)] += 1
            patient_counts_by_mix[
                frozenset(
                    (kind, count / scan_counts.total()) for kind, count in scan_counts.items()
                )
            ] += 1
    atypical_count = patient_counts_by_mix.total() - max(patient_counts_by_mix.values(), default=0)
    return 0 < atypical_count < min_patients or any(
        count < min_patients for count in patient_counts_by_kinds.values()
    )


def _is_differencing_risk(
    structures_per_patient: list[list[str]],
    min_patients: int,
    constant_sets: Collection[frozenset[str]],
) -> bool:
    """Check whether the total minus the per-structure means would isolate too few patients.

    In the total, a structure's weight is the inverse of its patient's structure count. If all but
    a few patients have the modal count, subtraction isolates those few.

    `constant_sets` has, for each strategy, the structures with one score for all patients, as in
    `whole_length_drop`. Those scores are known, and so mask no other.
    """
    names = {name for structures in structures_per_patient for name in structures}
    modal_counts = {
        name: mode(
            sorted(len(structures) for structures in structures_per_patient if name in structures)
        )
        for name in names
    }
    atypical_sets = [
        {name for name in structures if modal_counts[name] != len(structures)}
        for structures in structures_per_patient
    ]
    return any(
        0 < sum(not atypical <= constant for atypical in atypical_sets) < min_patients
        for constant in (frozenset(), *constant_sets)
    )


def _has_safe_folds(
    scores: StudyScores,
    structures_by_patient: dict[str, list[str]],
    min_patients: int,
    constant_sets: Collection[frozenset[str]],
) -> bool:
    """Check that every fold has `min_patients`, and that differencing isolates none of them."""
    patients_by_fold: dict[int, list[list[str]]] = {}
    for patient, structures in structures_by_patient.items():
        patients_by_fold.setdefault(scores.fold_by_patient[patient], []).append(structures)
    return len(patients_by_fold) == scores.study.folds and all(
        len(patients) >= min_patients
        and not _is_differencing_risk(patients, min_patients, constant_sets)
        for patients in patients_by_fold.values()
    )


def _has_ties_in_any_fold(values: NDArray, fold_numbers: NDArray) -> bool:
    """Check whether all but one or two patients of a fold tie, so that its mean discloses them."""
    return any(
        _compute_tie_rounding_step(values[:, fold_numbers == fold])
        for fold in set(fold_numbers.tolist())
    )


def _compute_tie_rounding_step(values: NDArray) -> float:
    """Return the rounding step if all but one or two patients tie, as on a mostly missed organ.

    An exact mean and SD would be two equations for those two patients' scores.
    """
    patient_means = values.mean(axis=0)
    untied_count = len(patient_means) - max(Counter(patient_means.tolist()).values(), default=0)
    if untied_count not in (1, 2) or 2 * untied_count >= len(patient_means):
        return 0.0
    return float(patient_means.std(ddof=1)) / math.sqrt(len(patient_means))


def _compute_moments(values: NDArray, rounding_step: float = 0.0) -> Moments:
    """Summarize `values` (seed, patient), rounding the means to at least `rounding_step`."""
    patient_means = values.mean(axis=0)
    sd = float(patient_means.std(ddof=1)) if len(patient_means) > 1 else 0.0
    means = np.append(values.mean(axis=1), patient_means.mean())
    if tie_step := _compute_tie_rounding_step(values):
        sd_step = _ceil_to_power_of_two(sd) / 4
        sd = math.ceil(sd / sd_step) * sd_step
    if rounding_step := max(rounding_step, tie_step):
        rounding_step = _ceil_to_power_of_two(rounding_step)
        means = np.rint(means / rounding_step) * rounding_step
    *by_seed, mean = means.tolist()
    return Moments(
        n_patients=len(patient_means),
        mean=mean,
        sd=sd,
        by_seed=tuple(by_seed) if by_seed[1:] else (),
        rounding=rounding_step / 2,
    )


def _ceil_to_power_of_two(value: float) -> float:
    """Round `value` up, so that a step does not disclose the statistic that it derives from."""
    return 2.0 ** math.ceil(math.log2(value))


def _compute_log_moments(values: NDArray) -> Moments:
    """Return rounded moments of logarithms. Exact ones would be two more equations in scores."""
    exact_moments = _compute_moments(np.log(values)[None])
    return exact_moments.model_copy(
        update={"mean": round(exact_moments.mean, 3), "sd": round(exact_moments.sd, 2)}
    )


def _compute_quartiles(values: NDArray, rounding_step: float) -> Quartiles:
    q1, median, q3 = (
        np.rint(np.quantile(values, (0.25, 0.5, 0.75)) / rounding_step) * rounding_step
    ).round(10)
    return Quartiles(q1=q1, median=median, q3=q3)
