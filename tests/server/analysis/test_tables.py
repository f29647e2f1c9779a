import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from fedrt.server.analysis.tables import build_comparison_rows, build_score_rows
from tests.server.studies import DICE, HD95, VOLUME, make_single_site_results, make_synthetic_study

SIZES = {"large": 30, "medium": 14, "small": 5, "tiny": 3, "outside": 15, "gone": 9}
AGGREGATED_SITES = ("large", "medium", "small")


@pytest.fixture(scope="module")
def study():
    return make_synthetic_study(SIZES, score_only=("outside",), dropped=("gone",))


def pool_patient_values(scores, row, strategy):
    """Return the per-patient values of `row`, and the number of sites that they come from."""
    sites = AGGREGATED_SITES if row.site == "all" else [row.site]
    cell = (row.structure, row.metric)
    return np.concatenate([scores[site][strategy, *cell] for site in sites]), len(sites)


def test_score_rows_match_released_patient_scores(study):
    results, scores = study
    rows = [row for row in build_score_rows(results) if row.site != "tiny"]
    assert len({row[:4] for row in rows}) == len(rows) == (4 * 4 + 1) * 4 * 3
    for row in rows:
        values, site_count = pool_patient_values(scores, row, row.strategy)
        assert (row.n_patients, row.n_sites, row.suppressed) == (len(values), site_count, False)
        assert (row.mean, row.sd) == pytest.approx((values.mean(), values.std(ddof=1)))
        assert row.median_estimated == (row.site == "all")
        if row.site == "small":
            assert row.median is row.q1 is row.q3 is None
        else:
            assert row.q1 <= row.median <= row.q3
            step = next(metric.step for metric in (DICE, HD95, VOLUME) if metric.name == row.metric)
            tolerance = step / 2 + (0.3 * values.std() if row.median_estimated else 1e-9)
            assert row.median == pytest.approx(np.median(values), abs=tolerance)


def test_comparison_rows_match_scipy(study):
    results, scores = study
    rows = [row for row in build_comparison_rows(results) if row.site != "tiny"]
    assert len(rows) == 4 * 6 * 4 * 3
    for row in rows:
        (a, _), (b, site_count) = (
            pool_patient_values(scores, row, strategy)
            for strategy in (row.strategy_a, row.strategy_b)
        )
        expected = stats.ttest_rel(a, b)
        assert (row.n_patients, row.n_sites) == (len(a), site_count)
        assert (row.mean_difference, row.ci_low, row.ci_high, row.p_t) == pytest.approx(
            (np.mean(a - b), *expected.confidence_interval(), expected.pvalue)
        )
        if row.site != "all":
            assert row.p_wilcoxon == pytest.approx(stats.wilcoxon(a, b).pvalue)


@pytest.mark.parametrize("name", ["advice", "others"])
def test_holm_correction_matches_statsmodels(study, name):
    family = [
        row
        for row in build_comparison_rows(study[0])
        if (row.site, row.metric, row.family) == ("medium", "dice", name)
    ]
    assert [row.family_size for row in family] == [12] * 12
    assert {row.strategy_a == "multi-site" for row in family} == {name == "advice"}
    for test in ("p_t", "p_wilcoxon"):
        expected = multipletests([getattr(row, test) for row in family], method="holm")[1]
        assert [getattr(row, f"{test}_holm") for row in family] == pytest.approx(expected)
    for row in family:
        assert (row.ci_low_holm > 0 or row.ci_high_holm < 0) == (row.p_t_holm < 0.05)


@pytest.fixture(scope="module")
def experiments():
    experiment_settings = {"seeds": 3, "sizes": [2, 4], "subgroups": ["CT"], "cross_site": True}
    strategies = ("multi-site", "single-site", "fine-tune", "pooled")
    return make_synthetic_study(
        {"a": 12, "b": 9, "c": 7}, strategies=strategies, experiments=experiment_settings
    )


def test_advice_family_excludes_experiments_and_pooled(experiments):
    rows = [row for row in build_comparison_rows(experiments[0]) if row.metric == "dice"]
    assert {row.family for row in rows} == {"advice", "others", "sizes", "subgroups", "visitors"}
    assert {
        (row.strategy_a, row.strategy_b, row.family_size) for row in rows if row.family == "advice"
    } == {
        ("multi-site", "single-site", 8),
        ("multi-site", "fine-tune", 8),
    }


def test_pair_reported_in_both_orders_has_one_total(experiments):
    results, scores = experiments
    pair = ("single-site", "single-site@from-b")
    reported_pairs = {
        (p.strategy_a, p.strategy_b) for s in "ac" for p in results.summaries[s].pairs
    }
    assert {pair, pair[::-1]} <= reported_pairs
    [row] = [
        row
        for row in build_comparison_rows(results)
        if row[:3] == ("all", "all", "dice") and {*row[3:5]} == {*pair}
    ]
    a, b = (np.concatenate([scores[s][name, "all", "dice"] for s in "ac"]) for name in row[3:5])
    assert (row.mean_difference, row.p_t) == pytest.approx(
        (np.mean(a - b), stats.ttest_rel(a, b).pvalue)
    )


def test_seeds_widen_only_adjusted_interval():
    rng = np.random.default_rng(0)
    a, b = rng.normal(0.8, 0.02, (2, 3, 1, 30))
    a += np.reshape([0.08, 0, -0.02], (3, 1, 1))
    row = build_comparison_rows(make_single_site_results({"multi-site": a, "single-site": b}))[0]
    assert row.p_t == pytest.approx(stats.ttest_rel(a.mean(0)[0], b.mean(0)[0]).pvalue)
    assert row.p_t < 0.001 < 0.05 < row.p_t_seeds <= row.p_t_holm
    assert (row.n_seeds, row.ci_low > 0, row.ci_low_holm > 0) == (3, True, False)


@pytest.mark.parametrize("shift", [0, 0.125])
def test_wilcoxon_with_ties_and_zeros_matches_permutation_test(shift):
    differences = np.array([0, 0, 1, 1, -1, 2, 2, 2, -3, 4]) / 8 + shift
    base_scores = np.full((1, 1, 10), 0.25)
    row = build_comparison_rows(
        make_single_site_results(
            {"multi-site": base_scores + differences, "single-site": base_scores}
        )
    )[0]
    exact = stats.wilcoxon(differences[differences != 0], method=stats.PermutationMethod())
    assert row.p_wilcoxon == pytest.approx(exact.pvalue)


def test_geometric_means_and_improvements_cover_only_targets():
    sizes = {"origin": 25, "east": 12, "west": 7}
    strategies = ("source", "fine-tune")
    results, scores = make_synthetic_study(
        sizes, task="cbct-to-ct", sources=["origin"], strategies=strategies
    )
    rows = {
        (row.strategy, row.metric): row for row in build_score_rows(results) if row.site == "all"
    }
    for metric, sign in (("mae", -1), ("ssim", 1)):
        source, tuned = (
            np.concatenate([scores[site][name, "all", metric] for site in ("east", "west")])
            for name in strategies
        )
        row = rows["fine-tune", metric]
        assert (row.n_patients, rows["source", metric].n_patients) == (19, 19)
        assert row.geometric_mean == pytest.approx(stats.gmean(tuned), rel=0.001)
        assert row.geometric_sd == pytest.approx(stats.gstd(tuned), rel=0.01)
        gain = sign * 100 * (stats.gmean(tuned) / stats.gmean(source) - 1)
        assert row.improvement_percent == pytest.approx(gain, abs=0.15) and gain > 5
        assert rows["source", metric].improvement_percent is None


def test_rows_are_independent_of_suppressed_structure():
    def build_rows_with(suppressed_values):
        scores = np.random.default_rng(0).uniform(0.6, 0.9, (2, 1, 2, 12))
        scores[:, :, 1, 3:] = np.nan
        scores[0, :, 1, :3] = suppressed_values
        results = make_single_site_results({"multi-site": scores[0], "single-site": scores[1]})
        return build_score_rows(results) + build_comparison_rows(results)

    assert build_rows_with(0.1) == build_rows_with(0.9)
    assert {row.suppressed for row in build_rows_with(0.1) if row.structure == "Rectum"} == {True}
    assert {row.n_patients for row in build_rows_with(0.1) if row.structure == "all"} == {12}


@pytest.mark.parametrize("seed_count", [1, 3])
@pytest.mark.parametrize("gain", [0.01, 0.04, 0.06])
def test_interval_covers_true_difference_under_coarse_rounding(gain, seed_count):
    rng = np.random.default_rng(0)
    federated = rng.normal(0.8, 0.02, (seed_count, 3, 8))
    tuned = federated + rng.normal(gain, 0.005, federated.shape)
    federated[:, 2] = tuned[:, 2] = [0, 0, 0, 0, 0, 0, 0.8, 0.7]  # a mostly missed organ
    row = build_comparison_rows(
        make_single_site_results({"multi-site": federated, "fine-tune": tuned})
    )[-1]
    exact = stats.ttest_rel(federated.mean((0, 1)), tuned.mean((0, 1))).confidence_interval()
    assert 0.005 < abs(row.mean_difference - np.mean(federated - tuned)) <= row.rounding
    assert row.ci_low_holm <= row.ci_low <= exact.low < exact.high <= row.ci_high
    assert (row.ci_high_holm < 0) == (row.p_t_holm < 0.05)


def test_suppressed_site_has_empty_rows_and_is_excluded_from_totals(study):
    results, _ = study
    summaries = {
        site: site_values for site, site_values in results.summaries.items() if site != "tiny"
    }
    results_without_site = results.model_copy(update={"summaries": summaries})
    for build_rows in (build_score_rows, build_comparison_rows):
        suppressed_values = [row for row in build_rows(results) if row.site == "tiny"]
        assert suppressed_values
        assert all(row.suppressed and row.n_patients is None for row in suppressed_values)
        assert not any(isinstance(cell, float) for row in suppressed_values for cell in row)
        assert [row for row in build_rows(results) if row.site != "tiny"] == build_rows(
            results_without_site
        )


def test_row_order_is_independent_of_reply_order(study):
    results, _ = study
    reversed_results = results.model_copy(
        update={"summaries": dict(reversed(results.summaries.items()))}
    )
    assert build_score_rows(reversed_results) == build_score_rows(results)
    sites = list(dict.fromkeys(row.site for row in build_score_rows(reversed_results)))
    assert sites == ["large", "medium", "small", "tiny", "outside", "all"]


def test_total_of_single_site_equals_site_rows():
    results, _ = make_synthetic_study({"only": 20}, strategies=("multi-site", "single-site"))
    rows = build_score_rows(results)
    site_values, total = ([row[1:] for row in rows if row.site == site] for site in ("only", "all"))
    assert site_values == total != []


def test_single_patient_has_mean_but_no_sd_or_t_test():
    results, _ = make_synthetic_study({"a": 1, "b": 1}, min_patients=1)
    score, comparison = build_score_rows(results)[0], build_comparison_rows(results)[0]
    assert (score.n_patients, score.sd, score.suppressed) == (1, None, False)
    assert (comparison.ci_low, comparison.p_t, comparison.p_t_holm) == (None, None, None)


def test_verdicts_import_no_heavy_library():
    code = "import sys, fedrt.server.analysis.verdicts; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "pandas", "scipy.stats", "jinja2"} & set(loaded)
