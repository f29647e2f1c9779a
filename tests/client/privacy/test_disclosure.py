import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedrt.client.privacy.disclosure import compute_signed_rank_test, summarize_scores
from fedrt.client.privacy.outcomes import ScanKind, StudyScores
from fedrt.client.training.scores import ScoreSeries
from fedrt.shared.config.study import Study
from fedrt.shared.schema.summaries import MetricSpec, StrategyVariant
from tests.server.studies import make_site_summary

DICE = MetricSpec(name="dice", title="Dice", unit="", better="higher", step=0.01)
CT, CBCT = (ScanKind(frozenset([name]), "XY") for name in ("CT", "CBCT"))
FEDERATED, LOCAL = StrategyVariant(base="multi-site"), StrategyVariant(base="single-site")


def make_score_table(values):
    """Convert a (patient, structure) array, with NaN for a structure that is not contoured."""
    return {
        f"p{index}": {
            structure: {"dice": value}
            for structure, value in zip("XY", row, strict=True)
            if not np.isnan(value)
        }
        for index, row in enumerate(values)
        if not np.isnan(row).all()
    }


def summarize_arrays(by_variant, kinds=None, min_patients=5):
    series = [
        ScoreSeries(variant, list(map(make_score_table, seeds)))
        for variant, seeds in by_variant.items()
    ]
    scores = StudyScores(Study(structures=["X", "Y"]), (DICE,), series, [], kinds or {})
    summary = summarize_scores(scores, min_patients=min_patients)
    cells = {(row.strategy, row.structure): row for row in summary.scores}
    return cells, {row.structure: row for row in summary.pairs}


def make_scores(patient_count, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1, (patient_count, 2))


def test_statistics_match_numpy_and_total_averages_within_patients_first():
    scores_a, scores_b = make_scores(16), make_scores(16, 1)
    scores_a[:6, 1] = scores_b[:6, 1] = np.nan
    cells, pairs = summarize_arrays({FEDERATED: [scores_a], LOCAL: [scores_b]})
    total = np.nanmean(scores_a, axis=1)
    moments = cells["multi-site", "all"].moments
    assert (moments.mean, moments.sd) == pytest.approx((total.mean(), total.std(ddof=1)))
    assert cells["multi-site", "all"].quartiles.median == pytest.approx(np.median(total).round(2))
    assert pairs["Y"].moments.n_patients == 10
    assert pairs["X"].ranks.p == pytest.approx(
        stats.wilcoxon(scores_a[:, 0], scores_b[:, 0]).pvalue
    )


@pytest.mark.parametrize(
    ("patient_count", "min_patients", "has_mean", "has_median"),
    [
        (4, 5, False, False),
        (5, 5, True, False),
        (10, 5, True, False),
        (11, 5, True, True),
        (11, 12, False, False),
    ],
)
def test_small_cells_are_withheld(patient_count, min_patients, has_mean, has_median):
    cells, pairs = summarize_arrays(
        {FEDERATED: [make_scores(patient_count)], LOCAL: [make_scores(patient_count, 1)]},
        min_patients=min_patients,
    )
    assert {(bool(cell.moments), bool(cell.quartiles)) for cell in cells.values()} == {
        (has_mean, has_median)
    }
    assert {(bool(pair.moments), bool(pair.ranks)) for pair in pairs.values()} == {
        (has_mean, has_mean)
    }


def test_withheld_structure_affects_no_statistic():
    scores_a = make_scores(12)
    scores_a[2:, 1] = np.nan
    modified_scores = scores_a.copy()
    modified_scores[:2, 1] = 0
    assert summarize_arrays({FEDERATED: [scores_a]}) == summarize_arrays(
        {FEDERATED: [modified_scores]}
    )


def test_total_minus_structure_means_does_not_disclose_a_score():
    errors, shifts = [], []
    for seed in range(100):
        scores_a = make_scores(12, seed)
        scores_a[0, 1] = np.nan
        x, y, total = (
            summarize_arrays({FEDERATED: [scores_a]})[0]["multi-site", structure].moments
            for structure in ("X", "Y", "all")
        )
        errors.append(2 * 12 * total.mean - 12 * x.mean - 11 * y.mean - scores_a[0, 0])
        shifts.append(
            abs(total.mean - np.nanmean(scores_a, axis=1).mean()) / (total.sd / np.sqrt(12))
        )
    assert np.std(errors) > 0.5 * make_scores(1000).std()
    assert max(shifts) < 0.3  # of the standard error


@pytest.mark.parametrize(("prone_count", "is_released"), [(1, False), (4, False), (5, True)])
def test_subgroup_is_withheld_if_it_lacks_only_a_few_patients(prone_count, is_released):
    all_scores, supine = make_scores(15), make_scores(15)
    supine[:prone_count] = np.nan
    kinds = {
        f"p{index}": [ScanKind(frozenset(["supine"] * (index >= prone_count)), "XY")]
        for index in range(15)
    }
    subgroup_variant = StrategyVariant(base="multi-site", subgroup="supine")
    cells, _ = summarize_arrays({FEDERATED: [all_scores], subgroup_variant: [supine]}, kinds)
    assert bool(cells["multi-site@supine", "X"].moments) == is_released
    assert cells["multi-site", "X"].moments


@pytest.mark.parametrize("atypical_scans", [[CT, CBCT._replace(structures="Y")], [CT, CBCT, CBCT]])
def test_subgroup_is_withheld_if_one_patient_has_a_different_scan_mix(atypical_scans):
    kinds = {f"p{index}": [CT, CBCT] if index else atypical_scans for index in range(12)}
    subgroup_variant = StrategyVariant(base="multi-site", subgroup="CT")
    assert not summarize_arrays(
        {FEDERATED: [make_scores(12)], subgroup_variant: [make_scores(12, 1)]}, kinds
    )[0][subgroup_variant.name, "X"].moments


def test_single_nonzero_score_is_not_disclosed():
    statistics = set()
    for score in (0.41, 0.42, 0.43):
        scores_a = make_scores(8)
        scores_a[:, 0] = [score] + [0] * 7
        cells, pairs = summarize_arrays({FEDERATED: [scores_a], LOCAL: [make_scores(8, 1)]})
        moments, total = (cells["multi-site", name].moments for name in ("X", "all"))
        statistics.add((moments.mean, moments.sd, total.mean, pairs["X"].moments.mean))
        assert moments.mean == pytest.approx(score / 8, abs=score / 8)
    assert len(statistics) == 1


def test_seeds_are_averaged_within_patients_and_reported_separately():
    scores_a, scores_b = (
        [make_scores(8, 1), make_scores(8, 2)],
        [make_scores(8, 3), make_scores(8, 4)],
    )
    moments = summarize_arrays({FEDERATED: scores_a, LOCAL: scores_b})[1]["X"].moments
    differences = np.subtract(scores_a, scores_b)[..., 0]
    assert moments.by_seed == pytest.approx(differences.mean(axis=1))
    assert moments.sd == pytest.approx(differences.mean(axis=0).std(ddof=1))


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=9))
def test_wilcoxon_is_exact_with_ties_and_zeros(values):
    nonzero = np.array([value for value in values if value], float)
    ranks = stats.rankdata(np.abs(nonzero))
    sums = [abs(ranks @ signs) for signs in itertools.product((-1, 1), repeat=len(ranks))]
    expected = np.mean(np.array(sums) >= abs(ranks @ np.sign(nonzero)))
    assert compute_signed_rank_test(np.array(values, float)).p == pytest.approx(expected)


@pytest.mark.parametrize(("patient_count", "method"), [(50, "exact"), (300, "asymptotic")])
def test_wilcoxon_matches_scipy_on_larger_sites(patient_count, method):
    values = np.random.default_rng(patient_count).normal(0.1, 1, patient_count)
    assert compute_signed_rank_test(values).p == pytest.approx(
        stats.wilcoxon(values, method=method).pvalue
    )


@pytest.mark.parametrize("is_constant", [False, True])
def test_total_is_rounded_if_constant_scores_cannot_mask_a_patient(is_constant):
    values = np.random.default_rng(0).uniform(0, 0.3, (1, 3, 20))
    values[0, 1, 14:] = values[0, 2, 15:] = np.nan  # of six atypical patients, only one has Z
    if is_constant:  # as in `whole_length_drop`, if only Z has partial length
        values[0, :2] *= 0
    summary = make_site_summary(Study(structures=["X", "Y", "Z"]), {FEDERATED: {DICE: values}})
    total = next(row for row in summary.scores if row.structure == "all")
    assert bool(total.moments.rounding) == is_constant
