import json

import numpy as np
import pytest

from fedrt.client.privacy.audit import AUDIT_FILE, read_audit_log
from fedrt.client.tasks.segmentation.task import SegmentationTask
from fedrt.client.training.trainer import Trainer
from fedrt.shared.model.file import TrainedModel
from tests.errors import raises_code
from tests.simulations.hospitals import (
    make_tiny_study,
    read_csv_rows,
    run_simulation,
    write_tiny_patient,
    write_tiny_sites,
)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_tiny_sites(tmp_path_factory.mktemp("data"), big=20, small=6)


@pytest.fixture
def training_scans(monkeypatch):
    """The cache directories of the scans on which each stage trained."""
    scans_by_stage, train_round = {}, Trainer.train_round

    def record_and_train(trainer, arm, round_number, weights, patients):
        scans_by_stage.setdefault(arm.id, set()).update(
            scan._case_directory for scans in patients for scan in scans
        )
        return train_round(trainer, arm, round_number, weights, patients)

    monkeypatch.setattr(Trainer, "train_round", record_and_train)
    return scans_by_stage


def test_sizes_are_nested_repeats_differ_and_test_patients_are_equal(
    sites, tmp_path, training_scans
):
    study = make_tiny_study(strategies=["single-site"], experiments={"sizes": [5, 2], "repeats": 2})
    results = run_simulation(study, {"big": sites["big"]}, tmp_path)
    size_2, size_5, full_size = (
        training_scans[f"single-site{size}/big/fold-1"] for size in ("@2", "@5", "")
    )
    assert (len(size_2), len(size_5)) == (2, 5)
    assert size_2 < size_5 < full_size
    assert size_5 != training_scans["single-site@5/big/fold-1-seed-2"]
    moments = {row.strategy: row.moments for row in results.summaries["big"].scores}
    assert {site_moments.n_patients for site_moments in moments.values()} == {20}
    assert len(moments["single-site@2"].by_seed) == 2


def test_seeds_give_different_models_on_the_same_patients(sites, tmp_path, training_scans):
    run_simulation(
        make_tiny_study(strategies=["multi-site"], experiments={"seeds": 2}), sites, tmp_path
    )
    assert training_scans["multi-site/fold-1"] == training_scans["multi-site/fold-1-seed-2"]
    first_model, second_model = (
        TrainedModel.load(tmp_path / f"models/multi-site/fold-1{suffix}.safetensors")
        for suffix in ("", "-seed-2")
    )
    assert not np.array_equal(
        first_model.weights["body.head.weight"], second_model.weights["body.head.weight"]
    )


def test_initialization_and_checkpoint_with_best_validation_are_selected(
    sites, tmp_path, monkeypatch
):
    def fake_validation(trainer, arm, round_number, weights, patients):
        return [0.5 + 0.1 * (arm.init_index == 1) + 0.1 * (round_number == 3)] * len(patients)

    monkeypatch.setattr(Trainer, "validate_round", fake_validation)
    study = make_tiny_study(
        strategies=["multi-site", "single-site"],
        validation_share=0.5,
        training={"rounds": 4, "local_steps": 1},
        experiments={"starts": 3},
    )
    arms = {arm.id: arm for arm in run_simulation(study, sites, tmp_path).arms}
    for arm in arms.values():
        assert [(trial.rounds_done, trial.won) for trial in arm.trials] == [
            (1, False),
            (4, True),
            (1, False),
        ]
        assert arm.chosen_on == "validation"
    # The small site's one validation patient ranks its trials, but no score is released.
    assert (
        arms["multi-site/fold-1"].chosen_round,
        arms["single-site/big/fold-1"].chosen_round,
    ) == (3, 3)
    assert (
        arms["single-site/small/fold-1"].chosen_round,
        arms["single-site/small/fold-1"].validation,
    ) == (4, {})
    replies = [entry.reply for entry in read_audit_log(tmp_path / "sites/small" / AUDIT_FILE)]
    assert {reply["score"] for reply in replies if reply["kind"] == "validated"} == {None}
    assert not list(tmp_path.glob("arms/**/*.safetensors"))


def test_learning_rate_search_eliminates_slow_and_diverging_trials(sites, tmp_path, monkeypatch):
    compute_loss = SegmentationTask.compute_loss
    monkeypatch.setattr(
        SegmentationTask,
        "compute_loss",
        lambda *args: compute_loss(*args) * (np.nan if args[3].schedule.learning_rate == 1 else 1),
    )
    study = make_tiny_study(
        strategies=["single-site"],
        validation_share=0,
        training={"rounds": 4, "local_steps": 8},
        experiments={"learning_rates": [1e-7, 1, 0.02]},
    )
    for arm in run_simulation(study, {"small": sites["small"]}, tmp_path).arms:
        assert [(trial.rounds_done, trial.won) for trial in arm.trials] == [
            (2, False),
            (0, False),
            (4, True),
        ]
        assert arm.chosen_on == "training loss"


def test_collapsed_structure_triggers_recorded_tversky_retraining(sites, tmp_path, monkeypatch):
    losses, compute_loss = set(), SegmentationTask.compute_loss
    monkeypatch.setattr(
        SegmentationTask,
        "compute_loss",
        lambda *args: losses.add((args[3].stage, args[3].loss)) or compute_loss(*args),
    )
    # Only the small site's local models never detect the rod.
    compute_scores = Trainer.compute_validation_scores
    monkeypatch.setattr(
        Trainer,
        "compute_validation_scores",
        lambda trainer, *args: [
            [{"Ball": 0.5, "Rod": 0.5 * (trainer._site_name == "big")}]
            for _ in compute_scores(trainer, *args)
        ],
    )
    study = make_tiny_study(strategies=["multi-site", "single-site"], experiments={"rescue": True})
    arms = run_simulation(study, sites, tmp_path).arms
    assert losses == {("", None), ("rescue", "tversky")}
    retrained = {
        arm.id: (arm.collapsed, arm.counters_by_site["small"].steps)
        for arm in arms
        if arm.collapsed
    }
    assert retrained == {f"single-site/small/fold-{fold}": (("Rod",), 5) for fold in (1, 2)}
    model = TrainedModel.load(tmp_path / "models/single-site/small/fold-1.safetensors")
    assert model.provenance.stage == "rescue"


def test_subgroup_trains_and_scores_only_on_its_scans(sites, tmp_path, training_scans):
    for patient_index in range(12):
        write_tiny_patient(
            tmp_path / "mixed" / f"m{patient_index}" / "planning", [8, patient_index]
        )
        write_tiny_patient(
            tmp_path / "mixed" / f"m{patient_index}" / "cbct-1",
            [9, patient_index],
            image_stem="cbct",
        )
    data_directories = {"mixed": tmp_path / "mixed", "small": sites["small"]}
    study = make_tiny_study(strategies=["multi-site"], experiments={"subgroups": ["CBCT"]})
    results = run_simulation(study, data_directories, tmp_path / "run")
    assert (
        len(training_scans["multi-site@CBCT-only/fold-1"]),
        len(training_scans["multi-site/fold-1"]),
    ) == (6, 15)
    pairs = {
        (pair.strategy_a, pair.strategy_b, pair.moments.n_patients)
        for pair in results.summaries["mixed"].pairs
    }
    assert pairs == {("multi-site@CBCT", "multi-site@CBCT-only", 12)}
    with raises_code("missing-subgroup", match="prone"):
        run_simulation(
            make_tiny_study(experiments={"subgroups": ["prone"]}),
            data_directories,
            tmp_path / "prone",
        )


def test_only_released_models_are_scored_cross_site(sites, tmp_path):
    (tmp_path / "site.toml").write_text(
        f"data = {json.dumps(str(sites['small']))}\n[policy]\nrelease_own_models = false"
    )
    study = make_tiny_study(strategies=["single-site"], experiments={"cross_site": True})
    run_simulation(
        study, sites | {"small": tmp_path / "site.toml"}, run_directory := tmp_path / "run"
    )
    cross_site_rows = {
        (row["site"], row["strategy"])
        for row in read_csv_rows(run_directory / "scores.csv")
        if "@" in row["strategy"]
    }
    assert cross_site_rows - {("all", "single-site@from-big")} == {
        ("small", "single-site@from-big")
    }
    assert [path.name for path in (run_directory / "models/single-site").iterdir()] == ["big"]
