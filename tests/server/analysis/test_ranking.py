import pytest

from fedrt.server.analysis.ranking import StrategyRanking
from fedrt.server.analysis.tables import ComparisonRow, ScoreRow
from fedrt.shared.schema.summaries import MetricSpec


def rank_pair(
    better, means, *, statistic="mean", medians=(None, None), counts=(12, 12), p_holm=0.01
):
    """Rank strategies `a` and `b`; return the best and the significantly worse ones."""
    scores = [
        ScoreRow(
            "site", name, "all", "m", n_patients=patient_count, mean=mean, median=median, n_sites=1
        )
        for name, mean, median, patient_count in zip("ab", means, medians, counts, strict=True)
    ]
    comparison = ComparisonRow(
        "site", "all", "m", "a", "b", mean_difference=means[0] - means[1], p_t=0, p_t_holm=p_holm
    )
    metric = MetricSpec(name="m", title="M", unit="", better=better, step=0.1)
    entries = StrategyRanking(metric, ("a", "b"), scores, [comparison]).rank_strategies(
        "site", "all", statistic
    )
    return tuple(
        "".join(name for name, entry in entries.items() if getattr(entry, flag_name))
        for flag_name in ("is_best", "is_significantly_worse")
    )


@pytest.mark.parametrize(
    ("better", "means", "expected"),
    [
        ("higher", (2, 1), ("a", "b")),
        ("higher", (1, 2), ("b", "a")),
        ("lower", (2, 1), ("b", "a")),
        ("zero", (-2, -1), ("b", "a")),
        ("zero", (1, 2), ("a", "b")),
        (
            "zero",
            (-2, 1),
            ("b", ""),
        ),  # significant, but the test cannot show which is closer to zero
        ("zero", (-1, 1), ("ab", "")),
    ],
)
def test_best_strategy_follows_metric_direction(better, means, expected):
    assert rank_pair(better, means) == expected


def test_significantly_worse_requires_adjusted_p():
    assert rank_pair("higher", (2, 1), p_holm=0.06) == ("a", "")


def test_best_median_ignores_opposing_test():
    assert rank_pair("higher", (2, 1), statistic="median", medians=(1, 2)) == ("b", "")


@pytest.mark.parametrize("medians", [(1, 1), (None, 5)])
def test_means_rank_when_medians_tie_or_are_suppressed(medians):
    assert rank_pair("higher", (2, 1), statistic="median", medians=medians) == ("a", "b")


def test_scores_of_different_patients_are_not_ranked():
    assert rank_pair("higher", (2, 1), counts=(12, 30)) == ("", "")
