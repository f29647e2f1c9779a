"""The claims about a paired gain: each one's test, multiplicity correction and sample size.

A claim about two *strategies* includes the variance between folds, and so extends to models trained
again. A claim about two *models* is conditional on their training: a site deploys those models.
Equivalence and non-inferiority also allow for failures too rare to appear in the sample.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, ndtri, stdtrit

from fedrt.server.analysis.statistics import (
    ALPHA,
    DifferenceEstimate,
    StandardError,
    adjust_p_values_fdr,
    adjust_p_values_holm,
    compute_holm_levels,
)
from fedrt.server.analysis.tables import ComparisonRow

FAILURE_MARGINS = 10  # a failure is a loss of at least this many margins on one patient
# The mixture of the e-value. Large fractions suit a small SD, and small ones observed failures.
_BET_FRACTIONS = np.array([0.95, 0.8, 0.5, 0.25, 0.1, 0.02])
_BET_WEIGHTS = np.array([0.45, 0.25, 0.12, 0.08, 0.06, 0.04])
_VARIANCE_PENALTIES = -np.log1p(-_BET_FRACTIONS) - _BET_FRACTIONS


def compute_bounded_p_value(
    mean: ArrayLike, sd: float, patient_count: ArrayLike, *, threshold: float, max_loss: float
) -> NDArray:
    """Test for a mean above `threshold`, assuming only that no value is below `-max_loss`.

    With y = (value - threshold) / (max_loss + threshold) >= -1 and a fixed b in (0, 1), the product
    of (1 + b y) over independent patients has an expectation of at most 1 under the null
    hypothesis. As log(1 + b y) >= b y + (log(1 - b) + b) y^2, the first two moments bound it from
    below, and Markov's inequality makes the reciprocal a p-value at any sample size.
    `mean` and `patient_count` broadcast.
    """
    excess = np.asarray(mean)[..., None] - threshold
    count = np.asarray(patient_count)[..., None]
    if (scale := max_loss + threshold) <= 0:  # no mean can be below `threshold`
        return np.zeros(np.broadcast(excess, count).shape[:-1])
    total = count * excess / scale
    square_total = ((count - 1) * sd**2 + count * excess**2) / scale**2
    log_e_values = _BET_FRACTIONS * total - _VARIANCE_PENALTIES * square_total
    log_mixture = np.logaddexp.reduce(log_e_values + np.log(_BET_WEIGHTS), axis=-1)
    return np.exp(-np.maximum(log_mixture, 0))


def bound_failure_rate(mean: float, sd: float, patient_count: int, *, failure_loss: float) -> float:
    """Compute an upper confidence bound on the rate of gains at or below `-failure_loss`.

    Sites release no count of failures. Cantelli's inequality gives the largest count that `mean`
    and `sd` admit, and the bound is Clopper and Pearson's for that count.
    """
    if (distance := mean + failure_loss) <= 0:
        return 1.0
    variance = sd**2 * (1 - 1 / patient_count)
    failure_count = math.floor(patient_count * variance / (variance + distance**2) + 1e-9)
    if failure_count >= patient_count:
        return 1.0
    return float(betaincinv(failure_count + 1, patient_count - failure_count, 1 - ALPHA))


@dataclass(frozen=True)
class GainSample:
    """The statistics of one comparison, signed so that a positive `mean` is a gain."""

    mean: float
    sd: float
    patient_count: int
    rounding_error: float
    fold_error: StandardError
    is_fold_error_bound: bool
    seed_errors: tuple[StandardError, ...]  # empty for one seed

    @classmethod
    def from_comparison(cls, row: ComparisonRow, sign: int) -> Self | None:
        """Return None if `row` is suppressed or has one patient."""
        if row.mean_difference is None or row.sd_difference is None or not row.n_patients:
            return None
        has_seeds = row.n_seeds and row.se_seeds is not None
        return cls(
            mean=sign * row.mean_difference + 0.0,  # normalizes -0.0
            sd=row.sd_difference,
            patient_count=row.n_patients,
            rounding_error=row.rounding or 0.0,
            # Sites of one patient leave no fold error: assume the worst case, two uniform folds.
            fold_error=StandardError(
                row.sd_difference if row.se_folds is None else row.se_folds, (row.n_folds or 2) - 1
            ),
            is_fold_error_bound=row.se_folds_is_bound or row.se_folds is None,
            seed_errors=(StandardError(row.se_seeds or 0, (row.n_seeds or 0) - 1),)
            if has_seeds
            else (),
        )

    @cached_property
    def model_estimate(self) -> DifferenceEstimate:
        return self._build_estimate(StandardError.from_sample(self.sd, self.patient_count))

    @cached_property
    def strategy_estimates(self) -> tuple[DifferenceEstimate, DifferenceEstimate]:
        """The tests over patients and over folds. A claim must pass both."""
        return self.model_estimate, self._build_estimate(self.fold_error)

    def compute_two_tailed_p_value(self) -> float:
        return max(estimate.p_value for estimate in self.strategy_estimates)

    def compute_strategy_interval(self, alpha: float) -> tuple[float, float]:
        # The intervals are concentric, so the lowest bound selects the widest.
        return min(
            estimate.compute_confidence_interval(alpha) for estimate in self.strategy_estimates
        )

    def compute_strategy_p_value(self, threshold: float) -> float:
        """Test for a gain above `threshold`, apart from failures too rare to be observed."""
        return max(
            estimate.compute_p_value_above(threshold) for estimate in self.strategy_estimates
        )

    def compute_non_inferiority_p_value(self, margin: float, max_loss: float | None) -> float:
        """Test for a mean gain above `-margin`, with every unobserved failure counted."""
        if not (margin and max_loss) or self.mean <= -margin:
            return 1.0
        means = [self.mean - self.rounding_error, self.mean + self.rounding_error]
        bounded_p_values = compute_bounded_p_value(
            means, self.sd, self.patient_count, threshold=-margin, max_loss=max_loss
        )
        return max(float(bounded_p_values.max()), self.compute_strategy_p_value(-margin))

    def _build_estimate(self, sampling_error: StandardError) -> DifferenceEstimate:
        errors = (sampling_error, *self.seed_errors)
        return DifferenceEstimate(self.mean, errors, self.rounding_error)


class GainClaims(NamedTuple):
    """The claims that one comparison supports, after correction within its family."""

    sample: GainSample
    p_value: float  # two-tailed, of the strategies' gain against zero
    interval: tuple[float, float]  # excludes zero exactly where `p_value` is below `ALPHA`
    is_better_by_margin: bool
    is_non_inferior: bool
    is_equivalent: bool
    model_superiority_p_value: float
    is_typically_non_inferior: bool  # of the models
    is_typically_similar: bool  # likewise


def evaluate_family(
    samples: Sequence[GainSample], margin: float, max_loss: float | None
) -> list[GainClaims]:
    """Test each kind of claim on `samples`, and correct it for their number."""
    zero_p_values = [sample.compute_two_tailed_p_value() for sample in samples]
    # Doubled, like each tail of the test against zero, which this claim therefore implies.
    margin_p_values = [2 * sample.compute_strategy_p_value(margin) for sample in samples]
    # Equivalence takes two one-sided tests, each at the full level.
    strategy_p_pairs, model_p_pairs = [], []
    for sample in samples:
        sides = sample, replace(sample, mean=-sample.mean)
        strategy_p_pairs.append(
            [side.compute_non_inferiority_p_value(margin, max_loss) for side in sides]
        )
        model_p_pairs.append(
            [side.model_estimate.compute_p_value_above(-margin) if margin else 1 for side in sides]
        )
    columns = (
        samples,
        _adjust_holm(zero_p_values),
        [
            sample.compute_strategy_interval(level)
            for sample, level in zip(samples, compute_holm_levels(zero_p_values), strict=True)
        ],
        _list_rejections(_adjust_holm(margin_p_values)),
        _list_rejections(_adjust_holm([pair[0] for pair in strategy_p_pairs])),
        _list_rejections(_adjust_holm([max(pair) for pair in strategy_p_pairs])),
        _adjust_holm([sample.model_estimate.compute_p_value_above(margin) for sample in samples]),
        _list_rejections(adjust_p_values_fdr([pair[0] for pair in model_p_pairs])),
        _list_rejections(adjust_p_values_fdr([max(pair) for pair in model_p_pairs])),
    )
    return [GainClaims(*fields) for fields in zip(*columns, strict=True)]


def _adjust_holm(p_values: Sequence[float]) -> list[float]:
    return [p for p in adjust_p_values_holm(p_values) if p is not None]


def _list_rejections(p_values: Sequence[float]) -> list[bool]:
    return [p < ALPHA for p in p_values]


POWER = 0.8
MAX_PATIENT_COUNT = 10_000
_POWER_Z = float(ndtri(POWER))
_PATIENT_COUNTS = np.unique(
    [int(float(f"{count:.2g}")) for count in np.geomspace(3, MAX_PATIENT_COUNT, 120)]
)


def estimate_patients_for_verdict(
    sample: GainSample, family_size: int, margin: float, max_loss: float | None
) -> int | None:
    """Estimate the patients for a verdict on the strategies, at the same folds and seeds."""
    alpha, size = ALPHA / family_size, abs(sample.mean)
    # More patients do not reduce the variance between the folds' models.
    fold_variance = sample.fold_error.value**2 - sample.sd**2 / sample.patient_count
    fold_variance = 0 if sample.is_fold_error_bound else max(0, fold_variance)
    errors = np.sqrt(sample.sd**2 / _PATIENT_COUNTS + fold_variance)

    def compute_reach(tail_probability: float) -> NDArray:
        quantile = -stdtrit(sample.fold_error.degrees_of_freedom, tail_probability)
        quantiles = np.maximum(quantile, _compute_patient_quantiles(tail_probability))
        # With few folds, the estimated error varies more than the mean does.
        spread = np.sqrt(1 + quantiles**2 / (2 * sample.fold_error.degrees_of_freedom))
        return _add_seed_reach(sample, (quantiles + _POWER_Z * spread) * errors, tail_probability)

    if size >= margin:
        return _find_first_count(sample, compute_reach(alpha / 2) < size)
    if not max_loss:
        return None
    p_values = compute_bounded_p_value(
        -size - _POWER_Z * errors, sample.sd, _PATIENT_COUNTS, threshold=-margin, max_loss=max_loss
    )
    return _find_first_count(sample, (p_values < alpha) & (size + compute_reach(alpha) < margin))


def estimate_patients_for_finding(
    sample: GainSample, family_size: int, margin: float
) -> int | None:
    """Estimate the patients that would show one model ahead, or both typically similar."""
    alpha, size = ALPHA / family_size, abs(sample.mean)

    def compute_reach(tail_probability: float) -> NDArray:
        quantiles = _compute_patient_quantiles(tail_probability) + _POWER_Z
        reach = quantiles * sample.sd / np.sqrt(_PATIENT_COUNTS)
        return _add_seed_reach(sample, reach, tail_probability)

    is_decided = (compute_reach(alpha / 2) < size) | (size + compute_reach(alpha) < margin)
    return _find_first_count(sample, is_decided)


@lru_cache(maxsize=256)
def _compute_patient_quantiles(tail_probability: float) -> NDArray:
    return -stdtrit(_PATIENT_COUNTS - 1, tail_probability)


def _add_seed_reach(sample: GainSample, reach: NDArray, tail_probability: float) -> NDArray:
    for error in sample.seed_errors:
        reach = np.hypot(reach, stdtrit(error.degrees_of_freedom, tail_probability) * error.value)
    return reach


def _find_first_count(sample: GainSample, is_decided: NDArray) -> int | None:
    counts = _PATIENT_COUNTS[is_decided & (sample.patient_count < _PATIENT_COUNTS)]
    return int(counts[0]) if len(counts) else None
