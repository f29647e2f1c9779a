import numpy as np
import pytest
from scipy import stats

from fedrt.client.privacy.fold_disclosure import summarize_folds
from fedrt.server.analysis.statistics import estimate_fold_error
from tests.server.studies import make_moments


def estimate_error(samples, released_flags):
    """Estimate the error of sites whose samples are indexed by fold and patient."""
    site_statistics = [
        (
            make_moments(sample.ravel()),
            summarize_folds(
                sample.ravel(),
                np.repeat(np.arange(len(sample)), sample.shape[1]),
                min_patients=5,
                can_release_means=is_released,
                is_rounded=False,
            ),
        )
        for sample, is_released in zip(samples, released_flags, strict=True)
    ]
    return estimate_fold_error(site_statistics, len(samples[0]))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("fold_count", [2, 5])
def test_pooled_error_equals_or_bounds_the_error_of_pooled_fold_means(seed, fold_count):
    rng = np.random.default_rng(seed)
    fold_effects = rng.normal(size=(fold_count, 1))
    samples = [fold_effects + rng.normal(size=(fold_count, size)) for size in (8, 3, 1)]
    expected = stats.sem(np.hstack(samples).mean(axis=1))
    assert estimate_error(samples, [True] * 3) == (pytest.approx(expected), fold_count, False)
    bound = estimate_error(samples, [True, False, False])
    assert bound.value >= expected and bound.is_bound


def test_error_of_unequal_folds_matches_leave_one_out_loop():
    values, folds = np.random.default_rng(0).normal(size=21), np.repeat([1, 2, 3], [5, 6, 10])
    summary = summarize_folds(
        values, folds, min_patients=5, can_release_means=True, is_rounded=False
    )
    shifts = np.array([values[folds != fold].mean() - values.mean() for fold in (1, 2, 3)])
    error = estimate_fold_error([(make_moments(values), summary)], 3)
    assert error.value == pytest.approx(np.sqrt(2 / 3 * shifts @ shifts))
