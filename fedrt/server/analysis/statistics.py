"""Pooled statistics, standard errors and hypothesis tests, computed from per-site summaries."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from fedrt.shared.schema.summaries import (
    FoldSummary,
    Moments,
    Quartiles,
    SignedRankStatistics,
    compute_jackknife_error,
)

ALPHA = 0.05
MIN_P_VALUE = 1e-100  # lower bound of the bisection
QUARTILE_Z = float(ndtri(0.75))


class StandardError(NamedTuple):
    """The sampling error of one sample's mean."""

    value: float
    degrees_of_freedom: float

    @classmethod
    def from_sample(cls, sd: float, sample_size: int) -> StandardError:
        return cls(sd / math.sqrt(sample_size), sample_size - 1)


@dataclass(frozen=True)
class DifferenceEstimate:
    """A mean difference with independent error components. With one, this is Student's t.

    With several, their t intervals add in quadrature (Banerjee's solution of the Behrens-Fisher
    problem), which keeps the nominal level for any number of seeds. Satterthwaite's approximation
    does not: two or three seeds often agree by chance, and their variance is then underestimated.
    """

    mean: float
    standard_errors: tuple[StandardError, ...]
    rounding_error: float = 0.0  # bound on the error of `mean`; widens every interval

    @cached_property
    def p_value(self) -> float:
        """The two-tailed p-value: the level at which a confidence bound equals zero."""
        if (effect_size := abs(self.mean) - self.rounding_error) <= 0:
            return 1.0
        if not (
            combined_error := math.hypot(*(component.value for component in self.standard_errors))
        ):
            return 0.0
        t_statistic = effect_size / combined_error
        p_bounds = [
            float(2 * stdtr(component.degrees_of_freedom, -t_statistic))
            for component in self.standard_errors
            if component.value
        ]
        low, high = max(min(p_bounds), MIN_P_VALUE), max(p_bounds)
        while high > low * (1 + 1e-9):
            middle = math.sqrt(low * high)
            low, high = (
                (middle, high) if self._compute_half_width(middle) > effect_size else (low, middle)
            )
        return high

    def compute_p_value_above(self, threshold: float) -> float:
        """Compute the one-tailed p-value of a mean above `threshold`; 1 if `mean` is not above."""
        if self.mean - self.rounding_error <= threshold:
            return 1.0
        return replace(self, mean=self.mean - threshold).p_value / 2

    def compute_confidence_interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        half_width = self._compute_half_width(alpha) + self.rounding_error
        return self.mean - half_width, self.mean + half_width

    def _compute_half_width(self, alpha: float) -> float:
        return math.hypot(
            *(
                stdtrit(component.degrees_of_freedom, alpha / 2) * component.value
                for component in self.standard_errors
            )
        )


def pool_moments(site_moments: Sequence[Moments]) -> Moments:
    """Compute the exact moments of the union of the sites' patients."""
    if len(site_moments) == 1:
        return site_moments[0]
    patient_counts = [site.n_patients for site in site_moments]
    mean = fmean([site.mean for site in site_moments], patient_counts)
    sum_of_squares = math.fsum(
        (site.n_patients - 1) * site.sd**2 + site.n_patients * (site.mean - mean) ** 2
        for site in site_moments
    )
    # Pool per seed: sites share a federated model, so its seed variance does not average out.
    seed_means = zip(*(site.by_seed for site in site_moments), strict=False)
    return Moments(
        n_patients=sum(patient_counts),
        mean=mean,
        sd=math.sqrt(sum_of_squares / (sum(patient_counts) - 1)),
        by_seed=tuple(fmean(means, patient_counts) for means in seed_means),
        rounding=fmean([site.rounding for site in site_moments], patient_counts),
    )


def estimate_quartiles(
    site_statistics: Sequence[tuple[Moments, Quartiles | None]],
) -> Quartiles | None:
    """Estimate pooled quartiles from a mixture of split normals fitted to each site's quartiles.

    A site without quartiles is modeled as normal. Scores are skewed, so return None if such sites
    hold more than half of the patients.
    """
    patient_counts = np.array([moments.n_patients for moments, _ in site_statistics])
    if (
        2 * patient_counts[[quartiles is not None for _, quartiles in site_statistics]].sum()
        < patient_counts.sum()
    ):
        return None
    q1, median, q3 = np.array([_get_quartile_values(*site) for site in site_statistics]).T
    levels = np.array([0.25, 0.5, 0.75])
    low, high = np.full(3, q1.min()), np.full(3, q3.max())
    for _ in range(40):
        middle = (low + high) / 2
        offset = middle[:, None] - median
        half_iqr = np.maximum(np.where(offset < 0, median - q1, q3 - median), 1e-12)
        is_below = (
            ndtr(QUARTILE_Z * offset / half_iqr) @ patient_counts / patient_counts.sum() < levels
        )
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return Quartiles(q1=float(high[0]), median=float(high[1]), q3=float(high[2]))


def _get_quartile_values(
    moments: Moments, quartiles: Quartiles | None
) -> tuple[float, float, float]:
    if quartiles:
        return quartiles.q1, quartiles.median, quartiles.q3
    half_iqr = QUARTILE_Z * moments.sd
    return moments.mean - half_iqr, moments.mean, moments.mean + half_iqr


def compute_paired_t_test(differences: Moments) -> DifferenceEstimate | None:
    """Test over patients, conditional on the trained models. Return None for one patient."""
    if differences.n_patients < 2:
        return None
    patient_error = StandardError.from_sample(differences.sd, differences.n_patients)
    return DifferenceEstimate(differences.mean, (patient_error,), differences.rounding)


def compute_paired_t_test_with_seeds(differences: Moments) -> DifferenceEstimate | None:
    """Test over patients and seeds. With one seed, this equals `compute_paired_t_test`."""
    patient_estimate, seed_error = (
        compute_paired_t_test(differences),
        estimate_seed_error(differences),
    )
    if patient_estimate is None or seed_error is None:
        return patient_estimate
    return replace(
        patient_estimate, standard_errors=(*patient_estimate.standard_errors, seed_error)
    )


def estimate_seed_error(differences: Moments) -> StandardError | None:
    """Estimate the standard error between seeds. Return None for one seed."""
    if len(seed_means := differences.by_seed) < 2:
        return None
    # Rounding can make the per-seed means equal. Add the largest SD that it can hide.
    sd = compute_sample_sd(seed_means) + differences.rounding * math.sqrt(
        len(seed_means) / (len(seed_means) - 1)
    )
    return StandardError.from_sample(sd, len(seed_means))


def compute_unpaired_t_test(moments_a: Moments, moments_b: Moments) -> DifferenceEstimate | None:
    """Test `moments_a` minus `moments_b` for independent samples with unequal variances."""
    if min(moments_a.n_patients, moments_b.n_patients) < 2:
        return None
    return DifferenceEstimate(
        moments_a.mean - moments_b.mean,
        tuple(
            StandardError.from_sample(moments.sd, moments.n_patients)
            for moments in (moments_a, moments_b)
        ),
    )


def compute_sample_sd(values: Sequence[float]) -> float:
    """Compute the standard deviation with Bessel's correction."""
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def compute_stratified_wilcoxon_p_value(site_ranks: Sequence[SignedRankStatistics]) -> float:
    """Compute the two-tailed p-value of within-site signed ranks; a single site keeps its p."""
    informative_sites = [site for site in site_ranks if site.square_sum]
    if len(informative_sites) < 2:
        return informative_sites[0].p if informative_sites else 1.0
    total = math.fsum(site.signed_sum / (site.n_nonzero + 1) for site in informative_sites)
    variance = math.fsum(site.square_sum / (site.n_nonzero + 1) ** 2 for site in informative_sites)
    return float(2 * ndtr(-abs(total) / math.sqrt(variance)))


def adjust_p_values_holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's correction. None marks an untested hypothesis, excluded from the family."""
    sorted_p_values = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted_p_values: list[float | None] = [None] * len(p_values)
    running_max = 0.0
    for rank, (p, index) in enumerate(sorted_p_values):
        adjusted_p_values[index] = running_max = max(
            running_max, min(1.0, (len(sorted_p_values) - rank) * p)
        )
    return adjusted_p_values


def adjust_p_values_fdr(p_values: Sequence[float]) -> list[float]:
    """Apply Benjamini and Hochberg's correction, without the slow import of `scipy.stats`."""
    adjusted_p_values, running_min = list(p_values), 1.0
    ranked_indices = sorted(range(len(p_values)), key=p_values.__getitem__)
    for rank, index in reversed(list(enumerate(ranked_indices, 1))):
        running_min = min(running_min, p_values[index] * len(p_values) / rank)
        adjusted_p_values[index] = running_min
    return adjusted_p_values


def compute_holm_intervals(estimates: Sequence[DifferenceEstimate]) -> list[tuple[float, float]]:
    """Compute intervals that exclude zero exactly where the adjusted p-value is below `ALPHA`."""
    levels = compute_holm_levels([estimate.p_value for estimate in estimates])
    return [
        estimate.compute_confidence_interval(level)
        for estimate, level in zip(estimates, levels, strict=True)
    ]


def compute_holm_levels(p_values: Sequence[float]) -> list[float]:
    """Compute the level of the Holm step that rejects each hypothesis or ends the procedure."""
    sorted_p_values = sorted(p_values)
    rejected_count = sum(p is not None and p < ALPHA for p in adjust_p_values_holm(sorted_p_values))
    return [
        ALPHA / (len(p_values) - min(bisect_left(sorted_p_values, p), rejected_count))
        for p in p_values
    ]


class FoldError(NamedTuple):
    value: float
    fold_count: int
    is_bound: bool  # `value` is an upper bound rather than an estimate


def estimate_fold_error(
    site_statistics: Sequence[tuple[Moments, FoldSummary | None]], study_fold_count: int
) -> FoldError | None:
    """Estimate the standard error of the pooled mean. Return None if a site has one patient.

    Sites share a federated model, so its fold variance does not average out. Released means are
    therefore pooled fold by fold, and the other sites' errors add as if perfectly correlated.
    """
    if min((moments.n_patients for moments, _ in site_statistics), default=0) < 2:
        return None
    weighted_errors = [
        (moments.n_patients, _bound_fold_error(moments, folds, study_fold_count))
        for moments, folds in site_statistics
        if not (folds and folds.means)
    ]
    if released_folds := [folds for _, folds in site_statistics if folds and folds.means]:
        counts = np.array([folds.patient_counts for folds in released_folds])
        means = np.average([folds.means for folds in released_folds], axis=0, weights=counts)
        value = compute_jackknife_error(counts.sum(axis=0).tolist(), means.tolist())
        weighted_errors.append((int(counts.sum()), FoldError(value, len(means), is_bound=False)))
    weights, errors = zip(*weighted_errors, strict=True)
    return FoldError(
        math.sumprod(weights, (error.value for error in errors)) / sum(weights),
        min(error.fold_count for error in errors),
        is_bound=len(errors) > 1 or errors[0].is_bound,
    )


def _bound_fold_error(
    moments: Moments, folds: FoldSummary | None, study_fold_count: int
) -> FoldError:
    """Return the released standard error or, without one, that of all variance between folds."""
    fold_count = max(2, folds.fold_count if folds else min(study_fold_count, moments.n_patients))
    if folds and folds.standard_error is not None:
        return FoldError(folds.standard_error, fold_count, is_bound=False)
    return FoldError(moments.sd / math.sqrt(fold_count - 1), fold_count, is_bound=True)
