import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from scipy import stats

from fedrt.client.config import SiteSettings
from fedrt.client.privacy.audit import AUDIT_FILE
from fedrt.client.runtime.site import Site
from fedrt.client.tasks.segmentation.task import SegmentationTask
from fedrt.client.training.scores import ArmScores
from fedrt.server.orchestration import rpc
from fedrt.shared.errors import FedrtError
from fedrt.shared.model.file import TrainedModel
from fedrt.simulations.grid import InProcessGrid
from fedrt.simulations.sites import SimulatedSite
from fedrt.strategies import build_study_arms
from tests.errors import raises_code
from tests.simulations.hospitals import (
    make_tiny_study,
    read_csv_rows,
    run_simulation,
    write_tiny_patient,
    write_tiny_sites,
)

STRATEGIES = ["multi-site", "third-party", "single-site", "fine-tune", "pooled"]
STUDY = make_tiny_study(strategies=STRATEGIES, validation_share=0.3, plan={"dropout": 0.2})
SHARED_ONLY = make_tiny_study(strategies=["multi-site"])


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_tiny_sites(tmp_path_factory.mktemp("data"), north=9, south=7)


@pytest.fixture(scope="module")
def reference_run(sites, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("reference")
    run_simulation(STUDY, sites, run_directory)
    return run_directory


def read_model_bytes(run_directory):
    paths = sorted((run_directory / "models").rglob("*.safetensors"))
    return {
        model.provenance.arm: b"".join(
            model.weights[name].tobytes() for name in sorted(model.weights)
        )
        for model in map(TrainedModel.load, paths)
    }


def test_arms_have_equal_training_budgets(sites, reference_run):
    arms = run_simulation(STUDY, sites, reference_run).arms
    budgets = {
        (arm.strategy, counters.steps, counters.samples)
        for arm in arms
        for counters in arm.counters_by_site.values()
    }
    from_scratch = {(strategy, 4, 8) for strategy in STRATEGIES[:3]}
    assert budgets == from_scratch | {("fine-tune", 1, 2), ("pooled", 4, 16)}
    patients = {
        arm.id: sum(counters.n_patients for counters in arm.counters_by_site.values())
        for arm in arms
    }
    assert patients["pooled/fold-1"] == patients["multi-site/fold-1"] == 4 + 3


def test_every_strategy_scores_every_patient_once(reference_run):
    cases = read_csv_rows(reference_run / "sites" / "south" / "cases.csv")
    assert list(cases[0]) == ["patient", "strategy", "structure", "metric", "value"]
    scored = [
        (row["strategy"], row["patient"])
        for row in cases
        if (row["structure"], row["metric"]) == ("Rod", "dice")
    ]
    assert sorted(scored) == sorted(
        (strategy, f"south{index}") for strategy in STRATEGIES for index in range(7)
    )


def test_coordinator_files_contain_no_patient_id_or_path(sites, reference_run):
    coordinator_files = [
        path
        for path in reference_run.rglob("*")
        if path.is_file() and path.relative_to(reference_run).parts[0] != "sites"
    ]
    coordinator_files += reference_run.glob(f"sites/*/{AUDIT_FILE}")
    assert len(coordinator_files) > 30
    for path in coordinator_files:
        assert b"south3" not in path.read_bytes()
        assert str(sites["south"]).encode() not in path.read_bytes()


def test_fedavg_equals_a_reference_loop(sites, tmp_path):
    training = {"rounds": 3, "transfer": "float32", "optimiser": "adam", "checkpoint": "last"}
    study = make_tiny_study(strategies=["multi-site"], training=training)
    results = run_simulation(study, sites, tmp_path)
    arm, model = (
        build_study_arms(results.manifest)["multi-site/fold-2"],
        TrainedModel.load(tmp_path / "models/multi-site/fold-2.safetensors"),
    )

    # Each site keeps one network and one optimizer in memory. Nothing is stored or sent.
    clients = []
    for name, data_directory in sites.items():
        site = SimulatedSite(
            SiteSettings.from_data_path(data_directory).with_device("cpu", 1),
            tmp_path / "sites" / name,
        )
        session = site.get_session(model.provenance.run)
        network = session.task.create_network(session._trainer.create_initial_weights(arm)).train()
        adam = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
        clients.append((name, session, network, adam, session.list_training_cases(arm)))
    counts = [len(patients) for *_, patients in clients]
    assert len(set(counts)) > 1
    for round_number in (1, 2, 3):
        for name, session, network, adam, patients in clients:
            rng = np.random.default_rng(
                session._trainer._derive_seed(arm.model_id, False, name, round_number)
            )
            rng.integers(2**62)  # the seed of dropout
            for step in (2 * round_number - 2, 2 * round_number - 1):
                adam.param_groups[0]["lr"] = 0.02 * min(1, (6 - step) / (0.6 * 6))
                adam.zero_grad()
                batch = session.task.sample_batch(patients, arm.schedule.batch_size, rng)
                session.task.compute_loss(network, batch, arm, rng).backward()
                adam.step()
        states = [client[2].state_dict() for client in clients]
        mean = {
            key: (
                sum(
                    count * state[key].double() for count, state in zip(counts, states, strict=True)
                )
                / sum(counts)
            ).to(value.dtype)
            for key, value in states[0].items()
        }
        for client in clients:
            client[2].load_state_dict(mean)
    for key, value in mean.items():
        np.testing.assert_array_equal(model.weights[key], value.numpy(), strict=True)


def test_held_out_patient_does_not_influence_the_models_that_score_it(
    sites, reference_run, tmp_path
):
    # A training patient of fold 2 is a test patient of fold 1.
    splits = read_csv_rows(reference_run / "sites/south/splits.csv")
    patient = next(
        row["patient"] for row in splits if (row["fold"], row["role"]) == ("2", "training")
    )
    modified_directory = shutil.copytree(sites["south"], tmp_path / "south")
    shutil.rmtree(modified_directory / patient)
    write_tiny_patient(modified_directory / patient, 1234, structures=["Rod"])
    run_simulation(STUDY, sites | {"south": modified_directory}, tmp_path / "run")
    before, after = read_model_bytes(reference_run), read_model_bytes(tmp_path / "run")
    unchanged_arms = {arm for arm in before if before[arm] == after[arm]}
    scoring_arms = {"multi-site/fold-1", "pooled/fold-1", "third-party/without-south/all-patients"}
    assert unchanged_arms >= scoring_arms | {"single-site/south/fold-1", "fine-tune/south/fold-1"}
    assert "single-site/south/fold-2" not in unchanged_arms  # which trains on that patient


def test_repeatedly_failing_run_matches_an_uninterrupted_run(
    sites, reference_run, tmp_path, monkeypatch
):
    # The site has stored its work, and the coordinator has not.
    dispatch_request, calls = Site._dispatch_request, iter(range(1, 10**6))

    def dispatch_then_fail(site, request, packed):
        outcome = dispatch_request(site, request, packed)
        if next(calls) % 29 == 0:
            raise OSError("power cut")
        return outcome

    monkeypatch.setattr(Site, "_dispatch_request", dispatch_then_fail)
    for attempt in range(20):
        try:
            run_simulation(STUDY, sites, tmp_path)
            break
        except FedrtError:
            assert attempt < 19
    assert attempt >= 2
    assert read_model_bytes(tmp_path) == read_model_bytes(reference_run)
    assert (tmp_path / "scores.csv").read_text() == (reference_run / "scores.csv").read_text()


def test_run_resumes_after_sigkill(sites, reference_run, tmp_path, request):
    script = (
        "import sys; from pathlib import Path; from fedrt.shared.config.study import Study\n"
        "from tests.simulations.hospitals import run_simulation as run\n"
        "study, out, *sites = sys.argv[1:]\n"
        "run(Study.model_validate_json(study), {Path(s).name: Path(s) for s in sites}, Path(out))"
    )
    arguments = [STUDY.model_dump_json(), tmp_path, *sites.values()]
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments], cwd=request.config.rootpath
    ) as process:
        while process.poll() is None and len(list(tmp_path.glob("arms/**/record.json"))) < 4:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    assert not (tmp_path / "results.json").exists()
    run_simulation(STUDY, sites, tmp_path)
    assert read_model_bytes(tmp_path) == read_model_bytes(reference_run)


def test_lost_replies_are_requested_again(sites, reference_run, tmp_path, monkeypatch):
    deliver, calls = InProcessGrid._deliver_message, iter(range(10**6))

    def deliver_or_drop(grid, message):
        reply = deliver(grid, message)
        return reply if next(calls) % 3 else Message(Error(5, "node unavailable"), reply_to=message)

    monkeypatch.setattr(InProcessGrid, "_deliver_message", deliver_or_drop)
    monkeypatch.setattr(rpc, "RESEND_DELAY_S", 0)
    run_simulation(STUDY, sites, tmp_path)
    assert read_model_bytes(tmp_path) == read_model_bytes(reference_run)


def test_divergence_stops_the_run_and_names_the_site(sites, tmp_path, monkeypatch):
    sample_batch = SegmentationTask.sample_batch

    def sample_nan_batch(task, patients, *arguments):
        batch = sample_batch(task, patients, *arguments)
        batch.images.mul_(np.nan if len(patients) == 3 else 1)
        return batch

    monkeypatch.setattr(SegmentationTask, "sample_batch", sample_nan_batch)
    with raises_code("training-diverged", match="at south, in round 1"):
        run_simulation(SHARED_ONLY, sites, tmp_path)
    assert not (tmp_path / "models/multi-site/fold-1.safetensors").exists()


def test_changed_study_is_rejected_with_the_changed_key(sites, reference_run):
    changed = STUDY.model_copy(update={"training": STUDY.training.model_copy(update={"rounds": 5})})
    with raises_code("study-changed", match=r"training.rounds was 2 and is now 5"):
        run_simulation(changed, sites, reference_run)


def test_run_resumes_with_stored_values_for_omitted_keys(sites, reference_run, tmp_path):
    run_directory = shutil.copytree(reference_run, tmp_path / "run")
    study = make_tiny_study(strategies=STRATEGIES)
    assert study != STUDY
    assert run_simulation(study, sites, run_directory).manifest.study == STUDY
    assert read_model_bytes(run_directory) == read_model_bytes(reference_run)


def test_copied_cohort_resumes_and_changed_cohort_is_rejected(sites, reference_run, tmp_path):
    copy = shutil.copytree(sites["south"], tmp_path / "south", copy_function=shutil.copy)
    run_simulation(STUDY, sites | {"south": copy}, reference_run)
    write_tiny_patient(copy / "south2", 77)
    shutil.rmtree(copy / "south4")
    with raises_code("cohort-changed", match=r"south2.* different.*south4.* missing"):
        run_simulation(STUDY, sites | {"south": copy}, reference_run)


def test_mistyped_structure_is_rejected_and_can_be_fixed_in_the_same_run(sites, tmp_path, caplog):
    with raises_code("missing-structure", match="Rood"):
        run_simulation(
            make_tiny_study(strategies=["multi-site"], structures=["Ball", "Rood"]), sites, tmp_path
        )
    assert "`Rod`" in caplog.text
    assert len(run_simulation(SHARED_ONLY, sites, tmp_path).arms) == 2


def test_corrupt_and_duplicate_scans_are_excluded_with_reasons(sites, tmp_path, caplog):
    data_directory = shutil.copytree(sites["south"], tmp_path / "south")
    shutil.copytree(data_directory / "south1", data_directory / "twin")
    image = data_directory / "south2" / "ct.nii.gz"
    image.write_bytes(image.read_bytes()[:2000])
    assert (
        run_simulation(SHARED_ONLY, {"south": data_directory}, tmp_path / "run")
        .sites["south"]
        .n_patients
        == 6
    )
    reasons = {
        row["patient"]: row["reason"]
        for row in read_csv_rows(tmp_path / "run/sites/south/left_out.csv")
    }
    assert reasons.keys() == {"south2", "twin"}
    assert "same image as patient south1" in reasons["twin"]
    assert "2 scans" in caplog.text


def test_transient_read_error_excludes_no_patient(sites, tmp_path, monkeypatch):
    data_directory, preprocess_case = (
        shutil.copytree(sites["south"], tmp_path / "south"),
        SegmentationTask.preprocess_case,
    )

    def preprocess_without_data(*arguments):
        data_directory.rename(tmp_path / "away")
        preprocess_case(*arguments)

    with monkeypatch.context() as patch, pytest.raises(FedrtError):
        patch.setattr(SegmentationTask, "preprocess_case", preprocess_without_data)
        run_simulation(SHARED_ONLY, {"south": data_directory}, tmp_path / "run")
    (tmp_path / "away").rename(data_directory)
    run_simulation(SHARED_ONLY, {"south": data_directory}, tmp_path / "run")
    assert (
        len({row["patient"] for row in read_csv_rows(tmp_path / "run/sites/south/cases.csv")}) == 7
    )


@pytest.mark.parametrize(("is_finished", "expected_count"), [(True, 7), (False, 6)])
def test_scan_rejected_after_an_upgrade_keeps_its_scores_only_if_all_strategies_have_them(
    sites, reference_run, tmp_path, monkeypatch, is_finished, expected_count
):
    run_directory = shutil.copytree(reference_run, tmp_path / "run")
    site_directory = run_directory / "sites/south"
    shutil.rmtree(site_directory / "cache")
    if not is_finished:
        (path,) = site_directory.glob("work/*/third-party/**/scores.json")
        scans = ArmScores.load(path).scans
        ArmScores(scans={name: scans[name] for name in scans if name != "south3"}).save(path)
    preprocess_case = SegmentationTask.preprocess_case

    def reject_one_patient(task, case, *arguments):
        if case.patient == "south3":
            raise FedrtError("The scan is rejected.", code="unusable-scan")
        preprocess_case(task, case, *arguments)

    monkeypatch.setattr(SegmentationTask, "preprocess_case", reject_one_patient)
    summary = run_simulation(STUDY, sites, run_directory).summaries["south"]
    assert {row.moments.n_patients for row in summary.scores if row.metric == "dice"} == {
        expected_count
    }


def test_site_whose_patients_all_belong_to_another_is_rejected(sites, tmp_path):
    with raises_code("bad-data", match="south0 of site a"):
        run_simulation(SHARED_ONLY, {"a": sites["south"], "b": sites["south"]}, tmp_path)


def test_split_assigns_each_patient_to_one_site_and_rejects_an_added_patient(sites, tmp_path):
    data_directory = shutil.copytree(sites["north"], tmp_path / "data")
    run_simulation(
        SHARED_ONLY, {"a": data_directory, "b": data_directory}, tmp_path / "run", split=True
    )
    patients_a, patients_b = (
        {row["patient"] for row in read_csv_rows(tmp_path / "run/sites" / site / "cases.csv")}
        for site in "ab"
    )
    assert (len(patients_a), len(patients_b), len(patients_a | patients_b)) == (5, 4, 9)
    write_tiny_patient(data_directory / "late", 5)
    with raises_code("cohort-changed", match=r"began: patient late[^;]* is new\. "):
        run_simulation(
            SHARED_ONLY, {"a": data_directory, "b": data_directory}, tmp_path / "run", split=True
        )


def test_study_learns_and_tables_match_per_patient_rows(sites, tmp_path):
    study = make_tiny_study(
        strategies=["multi-site", "third-party"], training={"rounds": 5, "local_steps": 12}
    )
    run_simulation(study, sites, tmp_path)
    dice = {strategy: [] for strategy in study.strategies}
    for row in (
        row for site in sites for row in read_csv_rows(tmp_path / "sites" / site / "cases.csv")
    ):
        if row["metric"] == "dice":
            dice[row["strategy"]].append(float(row["value"]))
    federated_dice, external_dice = (
        np.reshape(values, (16, 2)).mean(axis=1) for values in dice.values()
    )
    assert federated_dice.mean() > 0.7

    def read_total_row(name):
        return next(
            row
            for row in read_csv_rows(tmp_path / name)
            if (row["site"], row["structure"], row["metric"]) == ("all", "all", "dice")
        )

    assert float(read_total_row("scores.csv")["mean"]) == pytest.approx(federated_dice.mean())
    assert float(read_total_row("comparisons.csv")["p_t"]) == pytest.approx(
        stats.ttest_rel(federated_dice, external_dice).pvalue
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_deterministic_study_is_reproducible_on_a_gpu(sites, tmp_path):
    study = make_tiny_study(training={"deterministic": True}, plan={"dropout": 0.2})
    for name in ("first", "second"):
        run_simulation(study, sites, tmp_path / name, device="cuda")
    assert read_model_bytes(tmp_path / "first") == read_model_bytes(tmp_path / "second")
