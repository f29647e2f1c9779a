import numpy as np
import pytest
from scipy import stats

from fedrt.shared.config.study import Study
from fedrt.shared.schema.summaries import StrategyVariant
from tests.server.studies import DICE, HD95, make_site_summary


def make_scores(patient_count):
    """Make scores by strategy, seed, structure and patient."""
    return np.random.default_rng(0).uniform(0.5, 1, (2, 1, 2, patient_count))


def summarize_pairs(scores, fold_count, subgroup=None):
    values = {
        StrategyVariant(base=name, subgroup=subgroup): {DICE: array, HD95: array}
        for name, array in zip(("multi-site", "fine-tune"), scores, strict=True)
    }
    return make_site_summary(Study(structures=["X", "Y"], folds=fold_count), values).pairs


def describe_releases(*arguments):
    """Name the fold statistic that each structure releases for the primary metric."""
    return {
        pair.structure: "means"
        if pair.folds.means
        else "error"
        if pair.folds.standard_error
        else ""
        for pair in summarize_pairs(*arguments)
        if pair.metric == "dice"
    }


@pytest.mark.parametrize(
    ("patient_count", "fold_count", "expected"),
    [
        (7, 2, ""),
        (9, 2, ""),
        (10, 2, "means"),
        (9, 5, ""),
        (10, 5, "error"),
        (24, 5, "error"),
        (25, 5, "means"),
    ],
)
def test_fold_means_require_min_patients_in_every_fold(patient_count, fold_count, expected):
    assert set(describe_releases(make_scores(patient_count), fold_count).values()) == {expected}


def test_released_statistics_match_numpy():
    scores = make_scores(20)
    differences = (scores[0] - scores[1])[0, 0]
    means = summarize_pairs(scores, 2)[0].folds.means
    assert means == pytest.approx(differences.reshape(-1, 2).mean(axis=0))
    exact_error = stats.sem(differences.reshape(-1, 5).mean(axis=0))
    assert exact_error < summarize_pairs(scores, 5)[0].folds.standard_error < 1.19 * exact_error


def test_secondary_metrics_and_withheld_cells_have_no_fold_statistics():
    assert not any(pair.folds for pair in summarize_pairs(make_scores(4), 2))
    pairs = summarize_pairs(make_scores(20), 2)
    assert {pair.metric for pair in pairs if pair.folds} == {"dice"}


def test_total_withholds_fold_means_that_would_isolate_a_patient():
    scores = make_scores(40)
    scores[:, :, 1, [0, 1, 3, 5, 7, 9]] = np.nan  # six patients lack Y, but only one in fold 1
    assert describe_releases(scores, 2) == {"X": "means", "Y": "means", "all": ""}


def test_fold_with_one_detected_patient_is_withheld_in_structure_and_total():
    scores = make_scores(20)
    scores[0, :, 1, 2::2] = 0
    assert describe_releases(scores, 2) == {"X": "means", "Y": "", "all": ""}


def test_fold_with_one_nonzero_difference_is_withheld_in_structure_and_total():
    scores = make_scores(20)
    scores[0, :, 1, 2::2] = scores[1, :, 1, 2::2]
    assert describe_releases(scores, 2) == {"X": "means", "Y": "", "all": ""}


def test_rounded_mean_has_no_standard_error():
    scores = make_scores(20)
    scores[:, :, 1, 1:] = 0
    assert describe_releases(scores, 5) == {"X": "error", "Y": "", "all": ""}


def test_subgroup_releases_no_fold_means():
    assert set(describe_releases(make_scores(30), 5, "CT").values()) == {"error"}
