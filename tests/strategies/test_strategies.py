from importlib import import_module

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.shared.config.registry import STRATEGY_NAMES, TRAITS_BY_STRATEGY
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.strategies import build_study_arms
from fedrt.strategies.core import stages
from tests.errors import raises_code


def make_manifest(sites="abc", score_only=(), **study):
    return StudyManifest(
        study=Study(structures=["Heart"], **study), sites=tuple(sites), score_only=score_only
    )


def test_default_study_has_the_published_arms():
    arms = build_study_arms(make_manifest(folds=2))
    assert len(arms) == 2 + 3 + 6 + 6
    assert arms["third-party/without-b/all-patients"].trainers == ("a", "c")
    fine_tuned_arm = arms["fine-tune/b/fold-2"]
    assert (
        fine_tuned_arm.parent_arm.id,
        fine_tuned_arm.schedule.steps,
        fine_tuned_arm.is_local,
    ) == (
        "multi-site/fold-2",
        125,
        True,
    )
    assert fine_tuned_arm.schedule.learning_rate < fine_tuned_arm.parent_arm.schedule.learning_rate


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_registry_reads_the_traits_that_the_module_declares(strategy):
    module = import_module(f"fedrt.strategies.{strategy.replace('-', '_')}")
    assert TRAITS_BY_STRATEGY[strategy] == module.TRAITS


def test_sources_train_for_targets():
    strategies = ["source", "combined", "fine-tune"]
    arms = build_study_arms(make_manifest(sources=["A"], strategies=strategies, folds=2))
    assert (arms["source/fold-1"].trainers, arms["source/fold-1"].scorers) == (("a",), tuple("abc"))
    assert arms["combined/c/fold-1"].trainers == ("a", "c")
    assert arms["fine-tune/b/fold-2"].parent_arm.id == "source/fold-2"
    assert not any(arm.owner == "a" for arm in arms.values())


def test_score_only_site_trains_no_arm():
    arms = build_study_arms(make_manifest(score_only=("c",))).values()
    assert not any("c" in arm.trainers for arm in arms)
    assert {arm.strategy for arm in arms if "c" in arm.scorers} == {"multi-site"}


@given(
    start=st.sampled_from(["multi-site", "third-party", "source"]),
    folds=st.integers(2, 4),
    seeds=st.integers(1, 2),
    repeats=st.integers(1, 3),
    size_strategies=st.sampled_from([[], ["fine-tune"]]),
)
def test_no_arm_descends_from_one_trained_on_its_test_patients(
    start, folds, seeds, repeats, size_strategies
):
    experiments = {
        "seeds": seeds,
        "sizes": [5],
        "repeats": repeats,
        "size_strategies": size_strategies,
    }
    arms = build_study_arms(
        make_manifest(
            strategies=STRATEGY_NAMES,
            sources=["a"],
            folds=folds,
            fine_tune={"start": start},
            experiments=experiments | {"cross_site": True},
        )
    )
    for arm in arms.values():
        ancestor = arm
        while ancestor:
            assert arms[ancestor.id] == ancestor
            if set(arm.scorers) & set(ancestor.trainers):
                assert ancestor.fold == arm.fold is not None
            if arm.variant.size and arm.owner in ancestor.trainers:
                assert ancestor.variant.size == arm.variant.size
            ancestor = ancestor.parent_arm


@given(rounds=st.integers(1, 40), local_steps=st.integers(1, 9))
def test_rounds_cover_each_step_once_and_the_last_is_validated(rounds, local_steps):
    training = {"rounds": rounds, "local_steps": local_steps}
    for arm in build_study_arms(make_manifest("ab", folds=2, training=training)).values():
        schedule = arm.schedule
        steps = [
            step
            for round_index in range(schedule.rounds)
            for step in schedule.get_round_steps(round_index + 1)
        ]
        assert steps == list(range(schedule.steps))
        assert schedule.is_validation_round(schedule.rounds)


def test_learning_rate_search_halves_trials_and_applies_only_to_site_models():
    learning_rates = [9e-3, 2e-3, 9e-4, 2e-4, 9e-5, 2e-5, 9e-6, 2e-6]
    study = (
        manifest := make_manifest(
            training={"rounds": 16}, experiments={"learning_rates": learning_rates}
        )
    ).study
    arms = build_study_arms(manifest)
    local_arm = arms["single-site/a/fold-1"]
    assert [
        trial.schedule.learning_rate for trial in stages.build_trials(local_arm, study)
    ] == learning_rates
    assert stages.count_planned_rounds(local_arm, study) == 8 * 2 + 4 * 2 + 2 * 4 + 8
    assert stages.count_planned_rounds(arms["multi-site/fold-1"], study) == 16


@pytest.mark.parametrize(
    ("manifest", "code"),
    [
        (make_manifest("a"), "too-few-sites"),
        (
            make_manifest(folds=20, experiments={"sizes": range(1, 21), "repeats": 20}),
            "study-too-large",
        ),
    ],
)
def test_infeasible_study_is_rejected(manifest, code):
    with raises_code(code):
        build_study_arms(manifest)
