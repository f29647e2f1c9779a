import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import DescrStatsW

from fedrt.server.analysis.statistics import (
    DifferenceEstimate,
    StandardError,
    adjust_p_values_fdr,
    adjust_p_values_holm,
    compute_holm_intervals,
    compute_paired_t_test,
    compute_paired_t_test_with_seeds,
    compute_stratified_wilcoxon_p_value,
    compute_unpaired_t_test,
    estimate_quartiles,
    pool_moments,
)
from tests.server.studies import make_moments, make_quartiles, make_signed_ranks

# Eighths, so that ties and zeros are common.
site_samples = st.lists(st.integers(-40, 40), min_size=1, max_size=20).map(
    lambda v: np.array(v) / 8
)
multi_site_samples = st.lists(site_samples, min_size=1, max_size=6)


@given(multi_site_samples, st.sampled_from([0, 1e6]))
def test_pooled_moments_match_pooled_samples(samples, offset):
    pooled = pool_moments([make_moments(sample + offset) for sample in samples])
    expected = make_moments(np.concatenate(samples) + offset)
    assert pooled.n_patients == expected.n_patients
    assert (pooled.mean, pooled.sd) == pytest.approx((expected.mean, expected.sd), 1e-8, 1e-9)


@given(multi_site_samples)
def test_pooled_t_test_matches_scipy_and_statsmodels(samples):
    rows = np.concatenate(samples)
    assume(np.ptp(rows) > 0)
    expected = stats.ttest_1samp(rows, 0)
    estimate = compute_paired_t_test(pool_moments([make_moments(sample) for sample in samples]))
    assert estimate.p_value == pytest.approx(expected.pvalue, abs=1e-9)
    assert estimate.compute_confidence_interval() == pytest.approx(
        tuple(expected.confidence_interval()), abs=1e-9
    )
    assert estimate.compute_confidence_interval(0.01) == pytest.approx(
        DescrStatsW(rows).tconfint_mean(0.01), abs=1e-9
    )


@pytest.mark.parametrize(
    ("differences", "expected"),
    [([0.5], None), ([0, 0, 0], (0, 0, 1)), ([-0.5, -0.5, -0.5], (-0.5, -0.5, 0))],
)
def test_t_test_handles_zero_variance(differences, expected):
    for method in (compute_paired_t_test, compute_paired_t_test_with_seeds):
        estimate = method(make_moments(differences, by_seed=differences[:1] * 2))
        assert (
            estimate and (*estimate.compute_confidence_interval(), estimate.p_value)
        ) == expected


@given(site_samples, site_samples)
def test_unpaired_p_lies_between_welch_and_smaller_sample_bound(a, b):
    assume(np.ptp(a) > 0 and np.ptp(b) > 0)
    t, welch_p, _ = DescrStatsW(a).get_compare(b).ttest_ind(usevar="unequal")
    conservative_p = 2 * stats.t.sf(abs(t), min(len(a), len(b)) - 1)
    assert (
        welch_p - 1e-8
        <= compute_unpaired_t_test(make_moments(a), make_moments(b)).p_value
        <= conservative_p + 1e-8
    )


@given(st.floats(0.01, 1e3), st.floats(1e-3, 10), st.integers(1, 19))
def test_interval_at_level_p_has_zero_bound(mean, seed_error, degrees_of_freedom):
    estimate = DifferenceEstimate(
        mean, (StandardError(1, 20), StandardError(seed_error, degrees_of_freedom))
    )
    assert estimate.compute_confidence_interval(estimate.p_value)[0] == pytest.approx(
        0, abs=1e-6 * mean
    )


def make_seed_moments(values):
    """Make the moments of `values`, indexed by seed and patient."""
    return make_moments(values.mean(axis=0), by_seed=values.mean(axis=1))


def test_pooling_preserves_per_seed_means():
    rng = np.random.default_rng(0)
    samples = [rng.normal(size=(4, n)) for n in (5, 30, 11)]
    pooled = pool_moments([make_seed_moments(sample) for sample in samples])
    assert pooled.by_seed == pytest.approx(np.hstack(samples).mean(axis=1))


def test_seed_test_reduces_to_t_test_for_one_error_component():
    means = np.array([0.1, 0.4, 0.2, 0.35])
    expected = stats.ttest_1samp(means, 0).pvalue
    only_seeds, only_patients = np.tile(means[:, None], 9), np.tile(means, (3, 1))
    assert compute_paired_t_test_with_seeds(make_seed_moments(only_seeds)).p_value == pytest.approx(
        expected
    )
    assert compute_paired_t_test_with_seeds(
        make_seed_moments(only_patients)
    ).p_value == pytest.approx(expected)
    assert compute_paired_t_test_with_seeds(make_moments(means)) == compute_paired_t_test(
        make_moments(means)
    )


@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize("seed_sd", [0.01, 0.04, 0.4])  # the error over patients is 0.01
def test_holm_controls_familywise_error_with_seed_variance(seed_count, seed_sd):
    rng = np.random.default_rng(seed_count)
    seed_effects = rng.normal(0, seed_sd, (12_000, seed_count, 1))
    moments_list = [
        make_seed_moments(values) for values in seed_effects + rng.normal(0, 0.04, (12_000, 1, 16))
    ]

    def compute_familywise_error_rate(method):
        """Use families of 12 tests: Holm rejects any of them if and only if Bonferroni does."""
        bounds = np.array(
            [method(estimate).compute_confidence_interval(0.05 / 12) for estimate in moments_list]
        )
        return (bounds.prod(axis=1) > 0).reshape(-1, 12).any(axis=1).mean()

    assert (
        compute_familywise_error_rate(compute_paired_t_test_with_seeds)
        < 0.065
        < compute_familywise_error_rate(compute_paired_t_test)
    )


def test_five_seeds_detect_gain_of_a_tenth():
    rng = np.random.default_rng(0)
    gains = 0.1 + rng.normal(0, 0.015, (200, 5, 1)) + rng.normal(0, 0.05, (200, 1, 18))
    assert (
        np.mean(
            [
                compute_paired_t_test_with_seeds(make_seed_moments(site_values)).p_value < 0.05 / 12
                for site_values in gains
            ]
        )
        > 0.95
    )


@given(site_samples)
def test_single_informative_site_keeps_its_wilcoxon_p(sample):
    site_values = make_signed_ranks(sample, method="asymptotic").model_copy(update={"p": 0.123})
    expected = 0.123 if sample.any() else 1
    assert (
        compute_stratified_wilcoxon_p_value([site_values, make_signed_ranks(np.zeros(6))])
        == expected
    )


@given(site_samples, st.integers(2, 5))
def test_duplicated_site_scales_z_by_square_root_of_count(sample, copy_count):
    assume(sample.any())
    z = stats.wilcoxon(sample, method="asymptotic").zstatistic * np.sqrt(copy_count)
    ranks = [make_signed_ranks(sample, method="asymptotic")] * copy_count
    assert compute_stratified_wilcoxon_p_value(ranks) == pytest.approx(2 * stats.norm.sf(abs(z)))


def test_stratified_wilcoxon_matches_random_sign_flips():
    rng = np.random.default_rng(0)
    samples = [rng.normal(0.3, 1, n).round(1) for n in (6, 15, 40)]
    nonzero = [sample[sample != 0] for sample in samples]
    terms = np.concatenate([np.sign(d) * stats.rankdata(abs(d)) / (len(d) + 1) for d in nonzero])
    flipped = rng.choice([-1, 1], (50_000, len(terms))) @ terms
    expected = np.mean(abs(flipped) >= abs(terms.sum()))
    assert 0.001 < expected < 0.5
    assert compute_stratified_wilcoxon_p_value(
        [make_signed_ranks(s) for s in samples]
    ) == pytest.approx(expected, abs=0.003)


def test_holm_matches_worked_example():
    adjusted = adjust_p_values_holm([0.01, None, 0.04, 0.03, 0.005])
    assert adjusted == pytest.approx([0.03, None, 0.06, 0.06, 0.02])


@given(st.lists(st.floats(0, 1) | st.sampled_from([0, 0.01, 1]), min_size=1, max_size=12))
def test_holm_matches_statsmodels(family):
    assert adjust_p_values_holm(family) == pytest.approx(multipletests(family, method="holm")[1])


@given(st.lists(st.floats(0, 1) | st.sampled_from([0.0, 0.01, 1.0]), min_size=1, max_size=12))
def test_fdr_correction_matches_scipy(family):
    assert adjust_p_values_fdr(family) == pytest.approx(stats.false_discovery_control(family))


def test_one_tailed_p_matches_scipy():
    values = np.random.default_rng(0).normal(0.05, 0.03, 12)
    expected = stats.ttest_1samp(values, 0.02, alternative="greater").pvalue
    estimate = compute_paired_t_test(make_moments(values))
    assert estimate.compute_p_value_above(0.02) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(-16, 16), st.sampled_from([0, 3, 4])), min_size=1))
def test_holm_interval_excludes_zero_iff_rejected(cells):
    family = [
        DifferenceEstimate(mean, (StandardError(error, 17), StandardError(error / 9, 2)))
        for mean, error in cells
    ]
    adjusted = adjust_p_values_holm([estimate.p_value for estimate in family])
    for estimate, p, (low, high) in zip(
        family, adjusted, compute_holm_intervals(family), strict=True
    ):
        assert (not low <= 0 <= high) == (p < 0.05)
        assert (
            estimate.compute_confidence_interval(0.05 / len(family))[1]
            >= high
            >= estimate.compute_confidence_interval()[1]
        )


def test_estimated_quartiles_approximate_skewed_pooled_samples():
    rng = np.random.default_rng(0)
    samples = [rng.beta(a, 2, n) for a, n in ((20, 300), (12, 200), (6, 150))]
    estimate = estimate_quartiles([(make_moments(s), make_quartiles(s)) for s in samples])
    expected = make_quartiles(np.concatenate(samples))
    assert estimate.model_dump() == pytest.approx(expected.model_dump(), abs=0.01)


@given(site_samples, st.integers(1, 4))
def test_identical_sites_keep_their_quartiles(sample, copy_count):
    quartiles = make_quartiles(sample)
    estimate = estimate_quartiles([(make_moments(sample), quartiles)] * copy_count)
    assert estimate.model_dump() == pytest.approx(quartiles.model_dump(), abs=1e-6)


def test_quartile_estimate_requires_quartiles_for_most_patients():
    large, small = np.linspace(0.8, 0.9, 12), np.linspace(0.5, 0.6, 7)
    with_quartiles, without_quartiles = (
        (make_moments(large), make_quartiles(large)),
        (make_moments(small), None),
    )
    expected = make_quartiles(np.r_[large, small]).model_dump()
    assert estimate_quartiles([with_quartiles, without_quartiles]).model_dump() == pytest.approx(
        expected, abs=0.01
    )
    assert estimate_quartiles([with_quartiles, without_quartiles, without_quartiles]) is None
