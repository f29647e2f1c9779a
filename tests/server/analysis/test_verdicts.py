import json

import numpy as np
import pytest

import fedrt
from fedrt.cli.tables import print_study_summary
from fedrt.client.training.scores import average_scores
from fedrt.server.analysis.tables import build_comparison_rows, build_score_rows
from fedrt.server.analysis.verdict_rows import ModelFinding, Verdict
from fedrt.server.analysis.verdicts import (
    ExternalAdequacy,
    RecommendationReason,
    VerdictAnalyzer,
    recommend_models,
)
from fedrt.server.state.results import StudyResults
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from tests.server.studies import (
    DICE,
    HD95,
    MAE,
    VOLUME,
    make_single_site_results,
    make_site_summary,
    make_study_results,
    make_synthetic_study,
)

STRATEGIES = ("multi-site", "third-party", "single-site", "fine-tune")


def make_noisy_scores(rng, means, *, patient_count=18, structure_count=3, sd=0.035):
    """Make scores by strategy, with more variance between patients than between models."""
    patient_effects = rng.normal(0, 2 * sd, (1, structure_count, patient_count))
    return {
        name: np.reshape(mean, (1, -1, 1))
        + patient_effects
        + rng.normal(0, sd, patient_effects.shape)
        for name, mean in means.items()
    }


def make_verdict_analyzer(results):
    return VerdictAnalyzer(results, build_score_rows(results), build_comparison_rows(results))


def recommend_overall_model(means, *, sd=0.002, **settings):
    scores = make_noisy_scores(np.random.default_rng(0), means, structure_count=1, sd=sd)
    return recommend_models(make_single_site_results(scores, **settings))[-1]


def judge_gains(gains, *, base_score=0.8, **settings):
    """Return the verdict row of one site at which `fine-tune` gains `gains` on its patients."""
    base_scores = np.reshape(base_score + np.linspace(-0.01, 0.01, len(gains)), (1, 1, -1))
    scores = {"multi-site": base_scores, "fine-tune": base_scores + gains}
    return make_verdict_analyzer(make_single_site_results(scores, **settings)).build_rows()[0]


def draw_gains(mean, sd, patient_count):
    noise = np.random.default_rng(0).normal(size=patient_count)
    return mean + sd * (noise - noise.mean()) / noise.std(ddof=1)


@pytest.mark.parametrize(
    ("mean", "patient_count", "verdict", "direction", "finding", "claims"),
    [
        (0.06, 30, Verdict.BETTER, "ahead", ModelFinding.SUPERIOR, (True, False)),
        (0.021, 30, Verdict.BETTER, "ahead", ModelFinding.AHEAD, (False, False)),
        (0.019, 30, Verdict.UNKNOWN, "ahead", ModelFinding.AHEAD, (False, False)),
        (0, 30, Verdict.UNKNOWN, "", ModelFinding.SIMILAR, (False, False)),
        (0, 250, Verdict.EQUIVALENT, "", ModelFinding.SIMILAR, (False, True)),
        (0.06, 100, Verdict.BETTER, "ahead", ModelFinding.SUPERIOR, (True, True)),
        (-0.06, 7, Verdict.WORSE, "behind", ModelFinding.BEHIND, (False, False)),
    ],
)
def test_claims_follow_gain_and_patient_count(
    mean, patient_count, verdict, direction, finding, claims
):
    row = judge_gains(draw_gains(mean, 0.01, patient_count))
    assert (row.verdict, row.direction, row.model_finding) == (verdict, direction, finding)
    assert (row.better_by_margin, row.non_inferior) == claims
    assert bool(direction) == (row.p_folds_holm < 0.05) == (not row.gain_low <= 0 <= row.gain_high)
    assert row.gain_low <= row.model_gain_low < row.model_gain_high <= row.gain_high


def test_failure_rate_without_failures_is_the_binomial_bound():
    row = judge_gains(draw_gains(0, 0.01, 20))
    assert row.failure_rate_high == pytest.approx(1 - 0.05 ** (1 / 20))


def test_gain_of_one_fold_decides_advice_but_no_verdict():
    row = judge_gains(draw_gains(0, 0.005, 40) + np.resize([0.15, 0.01], 40), folds=2)
    assert (row.verdict, row.direction, row.better_by_margin) == (Verdict.UNKNOWN, "", False)
    assert (row.model_finding, row.advised) == (ModelFinding.SUPERIOR, "fine-tune")
    assert row.p_t_holm < 0.001 and row.patients_needed is None


@pytest.mark.parametrize(("patient_count", "fold_count"), [(7, 2), (7, 5), (20, 2)])
def test_small_site_and_two_folds_can_reach_a_verdict(patient_count, fold_count):
    row = judge_gains(draw_gains(0.15, 0.005, patient_count), folds=fold_count)
    assert row.verdict == Verdict.BETTER


def test_summaries_without_fold_statistics_give_a_wider_interval():
    base_scores = np.linspace(0.7, 0.8, 30).reshape(1, 1, 30)
    results = make_single_site_results(
        {"multi-site": base_scores, "fine-tune": base_scores + draw_gains(0.03, 0.02, 30)}
    )
    fields = results.model_dump(mode="json")
    for pair in fields["summaries"]["here"]["pairs"]:
        del pair["folds"]
    legacy_results = StudyResults.from_json(json.dumps(fields), source_path=None)
    row, legacy_row = (
        make_verdict_analyzer(entry).build_rows()[0] for entry in (results, legacy_results)
    )
    assert (row.verdict, legacy_row.verdict) == (Verdict.BETTER, Verdict.UNKNOWN)
    assert legacy_row.gain_low < row.gain_low
    assert legacy_row.model_gain_low == row.model_gain_low


def test_unbounded_metric_is_equivalent_only_with_max_difference():
    settings = {"gains": draw_gains(0, 0.5, 100), "base_score": 30, "metric": MAE}
    row, bounded_row = (
        judge_gains(**settings),
        judge_gains(**settings, scoring={"max_difference": 20}),
    )
    assert (row.verdict, row.non_inferior, row.patients_needed) == (Verdict.UNKNOWN, False, None)
    assert row.model_finding == ModelFinding.SIMILAR
    assert bounded_row.verdict == Verdict.EQUIVALENT


@pytest.mark.parametrize(
    ("mean", "sd", "column", "count_column", "undecided"),
    [
        (0, 0.01, "verdict", "patients_needed", Verdict.UNKNOWN),
        (0.03, 0.04, "verdict", "patients_needed", Verdict.UNKNOWN),
        (0, 0.04, "model_finding", "model_patients_needed", ModelFinding.INCONCLUSIVE),
    ],
)
def test_needed_patients_decide_most_studies(mean, sd, column, count_column, undecided):
    patient_count = getattr(judge_gains(draw_gains(mean, sd, 7)), count_column)
    rng = np.random.default_rng(0)

    def compute_decided_fraction(count):
        rows = [judge_gains(rng.normal(mean, sd, count)) for _ in range(30)]
        return np.mean([getattr(row, column) != undecided for row in rows])

    assert (
        compute_decided_fraction(patient_count) > 0.6 > compute_decided_fraction(patient_count // 3)
    )


@pytest.mark.parametrize("patient_count", [5, 300])
def test_models_that_miss_every_patient_are_neither_equivalent_nor_advised(
    patient_count, capsys, tmp_path
):
    scores = dict.fromkeys(("multi-site", "third-party"), np.zeros((1, 1, patient_count)))
    results = make_single_site_results(scores)
    assert {
        (row.verdict, row.non_inferior, row.typically_non_inferior, row.gain_low, row.advised)
        for row in make_verdict_analyzer(results).build_rows()
    } == {(Verdict.UNUSABLE, False, False, None, "")}
    results.save(tmp_path / "results.json")
    assert fedrt.Run(tmp_path).advice == {"here": None}
    print_study_summary(results, tmp_path)
    output = " ".join(capsys.readouterr().out.split())
    assert "0.000 no model" in output
    assert "No model is advised for Bladder at here" in output


@pytest.mark.parametrize(
    ("means", "settings", "expected"),
    [
        ((0.3, 0.45), {}, (None, RecommendationReason.ALL_BELOW_MINIMUM)),
        ((0.495, 0.505), {}, ("fine-tune", RecommendationReason.DEFAULT_BELOW_MINIMUM)),
        (
            (0.3, 0.3),
            {"scoring": {"minimum_score": 0}},
            ("multi-site", RecommendationReason.DEFAULT),
        ),
        (
            (0.7, 0.75),
            {"scoring": {"minimum_score": 0.8}},
            (None, RecommendationReason.ALL_BELOW_MINIMUM),
        ),
        ((150, 120), {"metric": MAE}, (None, RecommendationReason.ALL_BELOW_MINIMUM)),
        ((150, 90), {"metric": MAE}, ("fine-tune", RecommendationReason.BETTER)),
    ],
)
def test_model_below_minimum_score_is_never_recommended(means, settings, expected):
    recommendation = recommend_overall_model(
        dict(zip(("multi-site", "fine-tune"), means, strict=True)), **settings
    )
    assert (recommendation.strategy, recommendation.reason) == expected


def test_default_minimum_applies_to_other_primary_metric_and_to_suppressed_site():
    study = Study(structures=["Bladder"], scoring={"primary": "hd95"})
    patient_counts = {"large": 12, "tiny": 3}
    summaries = {
        site: make_site_summary(
            study,
            {
                StrategyVariant(base="multi-site"): {
                    HD95: np.full((1, 1, count), 100),
                    DICE: np.zeros((1, 1, count)),
                }
            },
        )
        for site, count in patient_counts.items()
    }
    manifest = StudyManifest(study=study, sites=tuple(patient_counts))
    recommendations = recommend_models(make_study_results(manifest, summaries, patient_counts))
    assert {(entry.site, entry.strategy) for entry in recommendations} == {
        ("large", None),
        ("tiny", None),
    }


@pytest.mark.parametrize(
    ("metric", "means", "expected"),
    [
        (DICE, (0.7, 0.8), Verdict.BETTER),
        (HD95, (7, 8), Verdict.WORSE),
        (VOLUME, (-8, -7), Verdict.BETTER),
        (VOLUME, (7, 8), Verdict.WORSE),
        (VOLUME, (-7, 7), Verdict.UNKNOWN),
    ],
)
def test_verdict_follows_metric_direction(metric, means, expected):
    recommendation = recommend_overall_model(
        dict(zip(("multi-site", "fine-tune"), means, strict=True)), metric=metric
    )
    assert [row.verdict for row in recommendation.alternatives] == [expected]
    assert recommendation.strategy == ("fine-tune" if expected == Verdict.BETTER else "multi-site")


def test_best_superior_model_is_recommended_but_never_pooled():
    means = {"multi-site": 0.7, "single-site": 0.75, "fine-tune": 0.8, "pooled": 0.9}
    recommendation = recommend_overall_model(means)
    assert (recommendation.strategy, recommendation.reason) == (
        "fine-tune",
        RecommendationReason.BETTER,
    )
    assert (recommendation.mean, recommendation.evidence.gain) == pytest.approx(
        (0.8, 0.1), abs=0.003
    )
    assert recommend_overall_model(means, scoring={"margin": 0.15}).strategy == "multi-site"
    assert (
        recommend_models(
            make_single_site_results(make_noisy_scores(np.random.default_rng(0), {"pooled": 0.9}))
        )
        == []
    )


def test_recommendation_requires_gain_shown_above_margin():
    base_scores = np.full((1, 1, 18), 0.7)
    gains = 0.03 + np.resize([-0.03, 0.03], 18)  # an interval of about 0.012 to 0.048
    recommendation = recommend_models(
        make_single_site_results({"multi-site": base_scores, "fine-tune": base_scores + gains})
    )[-1]
    assert (recommendation.strategy, recommendation.alternatives[0].verdict) == (
        "multi-site",
        Verdict.BETTER,
    )


@pytest.mark.parametrize(
    ("names", "default"),
    [
        (("single-site", "third-party"), "third-party"),
        (("fine-tune", "combined", "source"), "source"),
        (("single-site",), "single-site"),
    ],
)
def test_default_without_multi_site_follows_priority(names, default):
    assert recommend_overall_model(dict.fromkeys(names, 0.8)).strategy == default


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ((60, 55, 40), ("uncorrected", RecommendationReason.ALL_HARM, ())),
        ((42.4, 41, 40), ("fine-tune", RecommendationReason.DEFAULT_HARMS, ("uncorrected",))),
        ((39.5, 39, 40), ("multi-site", RecommendationReason.DEFAULT, ("uncorrected",))),
        ((20, 21, 40), ("multi-site", RecommendationReason.DEFAULT, ())),
    ],
)
def test_model_worse_than_baseline_is_never_recommended(errors, expected):
    recommendation = recommend_overall_model(
        dict(zip(("multi-site", "fine-tune", "uncorrected"), errors, strict=True)), metric=MAE
    )
    assert (
        recommendation.strategy,
        recommendation.reason,
        recommendation.unbeaten_baselines,
    ) == expected


@pytest.mark.parametrize(
    ("third_party", "fine_tune", "sd", "expected"),
    [
        (0.79, 0.8, 0.002, ExternalAdequacy.TYPICALLY_NON_INFERIOR),
        (0.7, 0.8, 0.002, ExternalAdequacy.INFERIOR),
        (0.8, 0.9, 0.002, ExternalAdequacy.INFERIOR),
        (0.75, 0.8, 0.1, ExternalAdequacy.UNKNOWN),
    ],
)
def test_third_party_non_inferiority_is_relative_to_recommended_model(
    third_party, fine_tune, sd, expected
):
    recommendation = recommend_overall_model(
        {"multi-site": 0.8, "third-party": third_party, "fine-tune": fine_tune}, sd=sd
    )
    assert (recommendation.external_strategy, recommendation.external_adequacy) == (
        "third-party",
        expected,
    )


def test_source_model_is_not_external_at_source_site():
    results, _ = make_synthetic_study(
        {"a": 9, "b": 9}, sources=["a"], strategies=["source", "multi-site"]
    )
    assert {
        recommendation.site: recommendation.external_strategy
        for recommendation in recommend_models(results)
    } == {
        "a": None,
        "b": "source",
    }


def test_sites_without_evidence_get_default_and_reason():
    sizes = {"large": 40, "odd": 18, "tiny": 3, "outside": 12}
    results, _ = make_synthetic_study(sizes, outlier_site="odd", score_only=("outside",))
    recommendations = {
        recommendation.site: (recommendation.strategy, recommendation.reason)
        for recommendation in recommend_models(results)
        if recommendation.structure == "Rectum"
    }
    assert recommendations == {
        "large": ("multi-site", RecommendationReason.DEFAULT),
        "odd": ("fine-tune", RecommendationReason.BETTER),
        "tiny": ("multi-site", RecommendationReason.WITHHELD),
        "outside": ("multi-site", RecommendationReason.ONLY),
    }
    suppressed_rows = [
        row for row in make_verdict_analyzer(results).build_rows() if row.site == "tiny"
    ]
    assert {(row.verdict, row.gain, row.suppressed) for row in suppressed_rows} == {
        (Verdict.UNKNOWN, None, True)
    }


def test_gain_of_a_tenth_on_one_structure_is_detected_with_18_patients():
    rng = np.random.default_rng(0)
    means = dict.fromkeys(STRATEGIES, 0.8) | {"fine-tune": (0.8, 0.9, 0.8)}
    runs = [
        [
            recommendation.strategy
            for recommendation in recommend_models(
                make_single_site_results(make_noisy_scores(rng, means))
            )[:3]
        ]
        for _ in range(60)
    ]
    assert np.mean([run == ["multi-site", "fine-tune", "multi-site"] for run in runs]) > 0.95


def test_false_recommendation_rate_is_controlled_at_margin():
    rng = np.random.default_rng(0)
    means = dict.fromkeys(STRATEGIES, 0.82) | {"multi-site": 0.8}
    runs = [
        recommend_models(make_single_site_results(make_noisy_scores(rng, means, sd=0.01)))
        for _ in range(300)
    ]
    assert (
        np.mean(
            [any(recommendation.strategy != "multi-site" for recommendation in run) for run in runs]
        )
        < 0.07
    )


def test_false_finding_rate_is_five_percent_with_repeated_scans():
    rng = np.random.default_rng(0)
    no_margin = DICE.model_copy(update={"margin": None})

    def make_patient_score():
        scans = rng.normal(0.8, 0.03) + rng.normal(0, 0.03, 9)
        return average_scores({"Bladder": {"dice": scan}} for scan in scans)["Bladder"]["dice"]

    def has_false_finding():
        scores = {
            name: np.array([[[make_patient_score() for _ in range(8)] for _ in "ab"]])
            for name in STRATEGIES
        }
        rows = make_verdict_analyzer(
            make_single_site_results(scores, metric=no_margin)
        ).build_rows()
        return any(
            row.model_finding != ModelFinding.INCONCLUSIVE
            for row in rows
            if (row.site, row.family) == ("here", "advice")
        )

    assert 0.02 < np.mean([has_false_finding() for _ in range(400)]) < 0.07
