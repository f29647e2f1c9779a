import pytest

from fedrt.server.analysis.convergence import compute_trend, compute_trends
from fedrt.server.analysis.verdicts import recommend_models
from fedrt.server.state.results import ArmRecord
from tests.server.studies import make_synthetic_study


def make_arm_record(validation=(), losses=()):
    curves = {"validation": dict(enumerate(validation, 1)), "losses": dict(enumerate(losses, 1))}
    return ArmRecord(
        id="a", strategy="multi-site", fold=1, rounds_done=len(validation or losses), **curves
    )


@pytest.mark.parametrize(
    ("curves", "expected"),
    [
        ({"validation": (0.4, 0.6, 0.7, 0.76, 0.761)}, ("validation", True)),  # flat at the end
        ({"validation": (0.4, 0.8, 0.85, 0.85, 0.855)}, ("validation", False)),
        ({"validation": (-90, -60, -40, -33, -32)}, ("validation", True)),
        (
            {"validation": (-90, -40, -30, -33, -36), "losses": (5, 4, 3, 2, 1)},
            ("validation", False),
        ),
        ({"validation": (0, 0, 0, 0, 0)}, ("validation", False)),
        ({"losses": (8, 7, 6, 5, 4, 3, 2, 1)}, ("training loss", True)),
        ({"losses": (5, 2, 1.2, 1, 0.98, 0.97, 0.96, 0.95)}, ("training loss", False)),
        ({"losses": (0.12, 0.19, 0.12)}, None),  # too few rounds to exceed the noise
        ({}, None),
    ],
)
def test_trend_compares_final_rounds_with_middle_rounds(curves, expected):
    trend = compute_trend([make_arm_record(**curves)])
    assert (trend and (trend.basis, trend.is_improving)) == expected


def test_trend_is_assigned_to_scoring_sites():
    results, _ = make_synthetic_study({"a": 9, "b": 9})
    improving = {key for key, trend in compute_trends(results).items() if trend.is_improving}
    assert improving == {("a", "single-site"), ("b", "single-site")}
    assert {
        recommendation.faster_improving_strategies for recommendation in recommend_models(results)
    } == {("single-site",)}


def test_equal_trends_flag_no_strategy():
    results, _ = make_synthetic_study({"a": 9, "b": 9})
    decreasing_loss = {
        "validation": {},
        "losses": {n: 1 / n for n in range(1, 21)},
        "rounds_done": 20,
    }
    arms = tuple(arm.model_copy(update=decreasing_loss) for arm in results.arms)
    results = results.model_copy(update={"arms": arms})
    assert {trend.is_improving for trend in compute_trends(results).values()} == {True}
    assert {
        recommendation.faster_improving_strategies for recommendation in recommend_models(results)
    } == {()}
