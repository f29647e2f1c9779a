import pytest

from fedrt.server.orchestration.summary_validation import validate_summaries
from fedrt.shared.schema.messages import EnrolledSite, TrainedRound
from fedrt.shared.schema.summaries import MetricSpec, Moments, SiteSummary
from tests.errors import raises_code
from tests.server.studies import make_synthetic_study

MOMENTS = {"n_patients": 5, "mean": 1, "sd": 1}


@pytest.fixture(scope="module")
def results():
    return make_synthetic_study({"a": 12, "b": 20}, structures=["X"])[0]


@pytest.mark.parametrize(
    ("mutate", "violation"),
    [
        (lambda summary: summary["scores"].append(summary["scores"][0]), "an entry twice"),
        (lambda summary: summary["scores"].pop(0), "other scores"),
        (lambda summary: summary["scores"][0].update(structure="Y"), "other scores"),
        (lambda summary: summary["scores"][0].update(moments=None), "scores that it lacks"),
        (lambda summary: summary["pairs"][0].update(strategy_b="pooled"), "scores that it lacks"),
        (
            lambda summary: summary["scores"][0].update(logs=MOMENTS | {"mean": 1000}),
            "geometric mean",
        ),
        (lambda summary: summary["scores"][0]["moments"].update(n_patients=21), "more patients"),
        (lambda summary: summary["pairs"][0]["folds"].update(fold_count=3), "fold statistics"),
        (lambda summary: summary["pairs"][0]["folds"].update(means=[0.1]), "fold statistics"),
        (
            lambda summary: summary["pairs"][0]["folds"].update(patient_counts=[10, 11]),
            "fold statistics",
        ),
        (lambda summary: summary["metrics"][0].update(better="lower"), "different metrics"),
    ],
)
def test_inconsistent_summary_is_rejected(results, mutate, violation):
    validate_summaries(results)
    mutate(summary := results.summaries["b"].model_dump(mode="json"))
    summaries = results.summaries | {"b": SiteSummary.model_validate(summary)}
    with raises_code("invalid-summary", match=f" b .*{violation}"):
        validate_summaries(results.model_copy(update={"summaries": summaries}))


def test_values_that_would_overflow_are_rejected(results):
    trained = {
        "n_patients": 1,
        "n_validation_patients": 0,
        "steps": 1,
        "samples": 1,
        "finite": True,
    }
    for record_type, valid_fields, field, value in [
        (Moments, MOMENTS, "sd", 1e308),
        (MetricSpec, results.summaries["a"].metrics[0].model_dump(), "step", 5e-324),
        (EnrolledSite, results.sites["a"].model_dump(), "n_patients", 0),
        (TrainedRound, trained | {"loss": 3e38}, "loss", 1e308),
    ]:
        record_type(**valid_fields)
        with pytest.raises(ValueError, match=field):
            record_type(**valid_fields | {field: value})
