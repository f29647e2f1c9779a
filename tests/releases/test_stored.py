"""State stored by a released fedrt loads completely. The release itself writes the state."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import fedrt
from fedrt.client.privacy.audit import AUDIT_FILE, read_audit_log
from fedrt.simulations.local_cluster import LocalCluster
from tests.deployment.fixtures import wait_until
from tests.simulations.hospitals import read_csv_rows

RELEASE_COMMITS = {"0.1.0": "04142ff", "0.2.0": "f6ce2ec"}
RELEASE_LIBRARIES = Path(sys.prefix) / "release-libraries"  # the Flower that the releases need
WRITER_SCRIPT = Path(__file__).with_name("write_state_with_released_api.py")
TASK_NAMES = ("segmentation", "cbct-to-ct")
SCORE_KEY_COLUMNS = ("site", "strategy", "structure", "metric", "n_patients")


@pytest.fixture(scope="module", params=RELEASE_COMMITS)
def state_directory(request, tmp_path_factory):
    """What one release stored, with a subdirectory for each task."""
    assert (RELEASE_LIBRARIES / "flwr").is_dir(), (
        f"{RELEASE_LIBRARIES} lacks flwr. Run `make test`."
    )
    commit = RELEASE_COMMITS[request.param]
    command = ["git", "-C", request.config.rootpath, "archive", commit, "fedrt", "tests"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:  # a source archive or a shallow clone; test_formats.py still runs
        pytest.skip(f"Commit {commit} is missing. Run `git fetch --unshallow`.")
    source_directory, output_directory = map(tmp_path_factory.mktemp, ("release", "state"))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(source_directory, filter="data")
    environment = os.environ | {"PYTHONPATH": f"{source_directory}{os.pathsep}{RELEASE_LIBRARIES}"}
    command = [sys.executable, WRITER_SCRIPT]
    subprocess.run(command, cwd=output_directory, env=environment, check=True, timeout=600)
    return output_directory


@pytest.fixture(params=TASK_NAMES)
def task_directory(request, state_directory):
    return state_directory / request.param


def resume_run(run_directory):
    task_directory = run_directory.parent
    sites = {path.name: path for path in sorted((task_directory / "data").iterdir())}
    study_path = task_directory / "study.toml"
    return fedrt.simulate(study_path, sites, out=run_directory, device="cpu", threads=1)


def read_scores(run_directory):
    """Return the mean and standard deviation of each row in scores.csv, by its key columns."""
    return {
        tuple(row[column] for column in SCORE_KEY_COLUMNS): (row["mean"], row["sd"])
        for row in read_csv_rows(run_directory / "scores.csv")
    }


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def read_files(directory, pattern):
    contents = {path: path.read_bytes() for path in directory.glob(pattern)}
    assert contents, f"Nothing in {directory} matches {pattern}."
    return contents


def list_trained_rounds(site_directory):
    entries = read_audit_log(site_directory / AUDIT_FILE)
    requests = (entry.request for entry in entries if entry.reply["kind"] == "trained")
    return [(request["arm"], request["round"]) for request in requests]


def assert_scores_complete(run_directory, finished_directory):
    """Assert that a resumed run scored the same patients as an uninterrupted one, about as well."""
    scores, expected_scores = read_scores(run_directory), read_scores(finished_directory)
    assert scores.keys() >= expected_scores.keys()
    totals = [key for key in expected_scores if key[1:3] == ("multi-site", "all")]
    primary_totals = [key for key in totals if key[3] == totals[0][3]]
    assert primary_totals
    for key in primary_totals:
        assert float(scores[key][0]) == pytest.approx(float(expected_scores[key][0]), rel=0.2)


def test_a_finished_run_keeps_its_scores_and_models(task_directory):
    run = fedrt.Run(task_directory / "finished")
    expected_scores = read_scores(run.folder)
    expected_models = read_files(run.folder, "models/**/*.safetensors")
    assert expected_scores
    for rebuild_outputs in (fedrt.report, resume_run):
        outputs = (run.scores, run.comparisons, run.verdicts, run.folder / "report.html")
        for path in outputs:
            path.unlink()
        rebuild_outputs(run.folder)
        assert all(path.is_file() for path in outputs)
        assert read_scores(run.folder).items() >= expected_scores.items()
        assert read_files(run.folder, "models/**/*.safetensors") == expected_models


def test_an_interrupted_run_resumes_from_its_rounds(task_directory):
    run_directory = task_directory / "interrupted"
    site_directory = run_directory / "sites/north"
    expected_splits = read_csv_rows(site_directory / "splits.csv")
    expected_cohorts = read_files(site_directory, "cohorts/*.json").keys()
    earlier_rounds = list_trained_rounds(site_directory)
    assert read_files(site_directory, "work/**/round-2.safetensors")
    assert not (run_directory / "scores.csv").exists()

    resume_run(run_directory)

    assert read_csv_rows(site_directory / "splits.csv") == expected_splits
    assert read_files(site_directory, "cohorts/*.json").keys() == expected_cohorts
    later_rounds = list_trained_rounds(site_directory)[len(earlier_rounds) :]
    # Round 2 may be requested again, if the coordinator had not stored it yet.
    resumed_arms = {arm for arm, round_number in earlier_rounds if round_number == 2}
    assert resumed_arms
    for arm in resumed_arms:
        assert (arm, 1) not in later_rounds and (arm, 3) in later_rounds
    assert_scores_complete(run_directory, task_directory / "finished")


def test_a_model_predicts_the_same_images(task_directory, tmp_path):
    model_directory = task_directory / "finished/models/multi-site"
    fedrt.predict(model_directory, task_directory / "data/north", out=tmp_path, device="cpu")
    expected_directory = task_directory / "predicted"
    paths = sorted(expected_directory.rglob("*.nii.gz"))
    assert len({path.parent for path in paths}) == 6
    tolerance = 1 if task_directory.name == "cbct-to-ct" else 0  # HU are rounded to integers
    assert sum(np.ptp(read_voxels(path)) > 0 for path in paths) >= 6
    for path in paths:
        voxels = read_voxels(tmp_path / path.relative_to(expected_directory))
        np.testing.assert_allclose(voxels, read_voxels(path), rtol=0, atol=tolerance)


def test_a_deployed_study_resumes_with_its_keys_and_approvals(state_directory):
    deployment_directory = state_directory / "segmentation/deployed"
    run_directory = deployment_directory / "run"
    expected_cohorts = read_files(deployment_directory, "sites/*/**/cohorts/*.json").keys()
    assert not (run_directory / "scores.csv").exists()
    with LocalCluster(deployment_directory) as cluster:
        cluster.start_server()
        cluster.start_site("north")
        wait_until(
            lambda: cluster.raise_if_process_exited() or (run_directory / "scores.csv").exists(),
            240,
        )
    assert read_files(deployment_directory, "sites/*/**/cohorts/*.json").keys() == expected_cohorts
    mean_dice, _ = read_scores(run_directory)["north", "multi-site", "all", "dice", "6"]
    assert float(mean_dice) > 0.5
