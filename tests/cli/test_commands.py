import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from fedrt.client.config import SiteSettings
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.volumes.io import write_volume
from fedrt.server.orchestration.cost_estimate import DEFAULT_UNIT_COSTS
from fedrt.shared.config.study import StudyManifest
from fedrt.simulations import dry_run
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from tests.cli.command import invoke_cli
from tests.simulations.hospitals import (
    GRID,
    make_tiny_study,
    read_csv_rows,
    write_tiny_patient,
    write_tiny_sites,
)

STUDY_TOML = """
structures = ["Ball", "Rod"]
strategies = ["multi-site", "single-site"]
folds = 2
[training]
rounds = 4
local_steps = 15
batch_size = 2
[plan]
patch = [12, 12, 12]
spacing_mm = [2, 2, 3]
channels = [4, 8]
"""
MARKUP_SITE_NAME = "<b>=1+1"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("workspace")
    write_tiny_sites(workspace, north=6, south=5)
    (workspace / "study.toml").write_text(STUDY_TOML)
    sites = (
        "--site",
        f"{MARKUP_SITE_NAME}={workspace / 'north'}",
        "--site",
        f"south={workspace / 'south'}",
    )
    assert invoke_cli("simulate", workspace / "study.toml", *sites, "--out", workspace / "run") == 0
    return workspace


def read_mask(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path)) > 0


def compute_dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def test_report_regenerates_identical_files(workspace, capsys):
    before = (workspace / "run/report.html").read_bytes()
    (workspace / "run/report.html").unlink()
    assert invoke_cli("report", workspace / "run") == 0
    assert (workspace / "run/report.html").read_bytes() == before
    assert MARKUP_SITE_NAME in capsys.readouterr().out


def test_run_writes_patient_page_with_worst_first_and_model_cards(workspace):
    (directory,) = (path.parent for path in workspace.glob("run/sites/%3C*/patients.html"))
    totals = {}
    for row in read_csv_rows(directory / "cases.csv"):
        if (row["strategy"], row["metric"]) == ("multi-site", "dice"):
            totals[row["patient"]] = totals.get(row["patient"], 0) + float(row["value"])
    page = (directory / "patients.html").read_text()
    assert page.split("<h3>")[1].startswith(min(totals, key=totals.get))
    assert page.count("data:image/jpeg") == 4 + page.count("the best here")
    assert MARKUP_SITE_NAME not in page
    card = (workspace / "run/models/multi-site/model-card.md").read_text()
    assert "| south | Rod | Dice | 5 |" in card
    assert MARKUP_SITE_NAME not in card


def test_predict_needs_only_the_model_and_never_overwrites(workspace, tmp_path):
    model = shutil.copytree(workspace / "run/models/multi-site", tmp_path / "model")
    write_tiny_patient(tmp_path / "new", 99)
    assert invoke_cli("predict", model, tmp_path / "new", "--out", tmp_path / "out") == 0
    (mask_path,) = tmp_path.glob("out/**/Ball.nii.gz")
    assert compute_dice(read_mask(mask_path), read_mask(tmp_path / "new/Ball.nii.gz")) > 0.7
    assert "no prediction" in invoke_cli(
        "predict", model, tmp_path / "new", "--out", tmp_path / "out"
    )


def test_predict_uses_site_aliases_and_warns_of_an_atypical_scan(workspace, tmp_path, capsys):
    (case,) = find_cases(workspace / "north/north0")
    write_dicom_case(
        case.scan.read_hu(), {}, GRID, tmp_path / "export", patient="p", modality="CBCT"
    )
    (tmp_path / "export/site.toml").write_text('[aliases]\nball = "Palla"')
    for structure_set_path in tmp_path.glob("export/**/RS*"):
        structure_set_path.unlink()
    output_directory = tmp_path / "export/out"
    assert (
        invoke_cli(
            "predict",
            workspace / "run/models/multi-site",
            tmp_path / "export",
            "--out",
            output_directory,
        )
        == 0
    )
    assert "unlike the training data: it is a CBCT" in capsys.readouterr().err
    (reloaded_case,) = find_cases(tmp_path / "export")
    predicted_mask = reloaded_case.scan.read_masks(["Palla"])["Palla"].to_dense(GRID.shape)
    assert compute_dice(predicted_mask, read_mask(workspace / "north/north0/Ball.nii.gz")) > 0.7


@pytest.mark.parametrize("run_path", ["run", "run/sites/%3Cb%3E%3D1%2B1"])
def test_evaluate_scores_a_renamed_patient_with_the_held_out_fold(workspace, tmp_path, run_path):
    data = shutil.copytree(workspace / "south", tmp_path / "data")
    (data / "south0").rename(data / "renamed")
    assert (
        invoke_cli(
            "evaluate", workspace / run_path / "models/multi-site", data, "--out", tmp_path / "out"
        )
        == 0
    )
    evaluated_scores, run_scores = (
        {
            (row["patient"].replace("renamed", "south0"), row["structure"], row["metric"]): row[
                "value"
            ]
            for row in read_csv_rows(directory / "cases.csv")
            if row["strategy"] == "multi-site"
        }
        for directory in (tmp_path / "out", workspace / "run/sites/south")
    )
    assert evaluated_scores == run_scores


def test_evaluate_excludes_training_patients(workspace, tmp_path):
    model = workspace / "run/models/multi-site/fold-1.safetensors"
    assert invoke_cli("evaluate", model, workspace / "south", "--out", tmp_path) == 0
    splits = [
        row for row in read_csv_rows(workspace / "run/sites/south/splits.csv") if row["fold"] == "1"
    ]
    for name, is_test in (("cases.csv", True), ("left_out.csv", False)):
        expected = {row["patient"] for row in splits if (row["role"] == "test") == is_test}
        assert {row["patient"] for row in read_csv_rows(tmp_path / name)} == expected


def test_evaluate_requires_provenance_for_a_moved_model(workspace, tmp_path):
    model = shutil.copytree(workspace / "run/models/multi-site", tmp_path / "model")
    write_tiny_patient(tmp_path / "data/new", 99)
    command = ("evaluate", model, tmp_path / "data", "--out")
    assert "--new-patients" in invoke_cli(*command, tmp_path / "a")
    assert f"in {tmp_path} " in invoke_cli(*command, tmp_path / "a", "--run", tmp_path)
    assert invoke_cli(*command, tmp_path / "b", "--new-patients") == 0
    assert invoke_cli(*command, tmp_path / "c", "--run", workspace / "run") == 0


@pytest.mark.parametrize("name", ["cases.csv", "scores.csv", "scans.csv"])
def test_evaluate_never_overwrites_a_table(workspace, tmp_path, name):
    (tmp_path / name).write_text("existing")
    command = (
        "evaluate",
        workspace / "run/models/multi-site",
        workspace / "south",
        "--out",
        tmp_path,
    )
    assert f"already contains {name}" in invoke_cli(*command)


@pytest.mark.parametrize("command_name", ["predict", "evaluate"])
def test_threads_option_sets_the_thread_count(workspace, tmp_path, monkeypatch, command_name):
    thread_counts = []
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    model, data = workspace / "run/models/multi-site", workspace / "south/south0"
    assert invoke_cli(command_name, model, data, "--out", tmp_path, "--threads", 77) == 0
    assert thread_counts[0] == 77


def test_unexpanded_tilde_resolves_to_the_home_directory(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(workspace))
    assert invoke_cli("init", "breast", "--out=~/breast.toml") == 0
    assert (workspace / "breast.toml").exists()
    assert (
        invoke_cli(
            "simulate",
            "~/study.toml",
            f"--site={MARKUP_SITE_NAME}=~/north",
            "--site",
            "south=~/south",
            "--out=~/run",
        )
        == 0
    )
    assert not list(tmp_path.iterdir())


def test_study_on_simulated_cbct_is_labeled(workspace, tmp_path, capsys):
    assert invoke_cli("pseudo-cbct", workspace / "south", "--out", tmp_path / "data") == 0
    (tmp_path / "study.toml").write_text(STUDY_TOML.replace("local_steps = 15", "local_steps = 1"))
    options = ("--site", f"south={tmp_path / 'data'}", "--out", tmp_path / "run")
    assert invoke_cli("simulate", tmp_path / "study.toml", *options) == 0
    assert "CBCT is simulated" in capsys.readouterr().out
    assert "CBCT is simulated" in (tmp_path / "run/report.html").read_text()


def test_dry_run_counts_steps_without_training(workspace, tmp_path, capsys):
    options = ("--split", workspace / "north", "--sites", 2, "--out", tmp_path / "run", "--dry-run")
    assert invoke_cli("simulate", workspace / "study.toml", *options) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["single-site/site-2/fold-1", "site-2", "site-2", "1", "4"] in lines
    assert ["site-1", "4", "240"] in [line[:3] for line in lines]
    assert lines[-1][:5] == ["Training", "and", "scoring", "will", "take"]
    assert not (tmp_path / "run").exists()


def test_dry_run_skips_an_excluded_patient(workspace, tmp_path):
    write_tiny_patient(tmp_path / "a", 1, structures=())
    write_volume(np.zeros(GRID.shape, bool), GRID, tmp_path / "a/Ball.nii.gz")
    command = ("simulate", workspace / "study.toml", "--site", f"a={tmp_path}", "--dry-run")
    assert "are empty" in invoke_cli(*command)
    write_tiny_patient(tmp_path / "b", 2)
    assert invoke_cli(*command) == 0


@pytest.mark.parametrize(
    ("devices", "core_count", "serial_factor"),
    [("cpu cpu cpu", 8, 1), ("cpu cpu cpu", 2, 1.5), ("cuda:0 cuda:1 cuda:0", 8, 2)],
)
def test_dry_run_sums_the_time_of_sites_on_one_device(
    monkeypatch, devices, core_count, serial_factor
):
    monkeypatch.setattr("fedrt.simulations.in_process.count_available_cores", lambda: core_count)
    sites = {f"s{n}": SiteSettings(device=d, threads=1) for n, d in enumerate(devices.split())}
    manifest = StudyManifest(study=make_tiny_study(strategies=["multi-site"]), sites=tuple(sites))
    costs = dict.fromkeys(sites, replace(DEFAULT_UNIT_COSTS, step_s=1, score_s=0))
    assert (
        dry_run.estimate_wall_time_s(manifest, sites, costs) == 8 * serial_factor
    )  # 2 folds of 4 steps


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("init male-pelvic", "Did you mean `male-pelvis`"),
        ("init breast", "study.toml already exists"),
        ("simulate nothing.toml --site a=north --out new", "nothing.toml"),
        ("simulate study.toml --out new", "--site NAME=DATA"),
        ("simulate study.toml --site north --out new", "--site north"),
        ("simulate study.toml --site a=nowhere --out new", "nowhere"),
        ("simulate study.toml --site a=north --site A=south --out new", "twice"),
        ("simulate study.toml --site a=north --out new --device tpu", "'tpu'"),
        ("simulate study.toml --split north --sites 5000 --out new", "at most 100"),
        ("simulate study.toml --site a=north --out study.toml", "File exists"),
        ("report north", "no finished run"),
        ("predict run/models/single-site north --out new", "different models"),
        ("predict study.toml north --out new", "not written by fedrt"),
        ("predict run/models/multi-site study.toml --out new", "cannot be used"),
    ],
)
def test_invalid_command_fails_before_any_output(workspace, monkeypatch, command, message):
    monkeypatch.chdir(workspace)
    assert message in invoke_cli(*command.split())
    assert not (workspace / "new").exists()


def test_report_imports_no_imaging_library(workspace):
    script = (
        "import sys; from fedrt.cli.app import app\n"
        "app(['report', sys.argv[1]], standalone_mode=False)\n"
        "assert not {'torch', 'SimpleITK', 'monai', 'pydicom', 'flwr'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, workspace / "run"], check=True, capture_output=True
    )


def test_out_of_memory_prints_an_error(workspace, monkeypatch):
    monkeypatch.setattr("fedrt.server.report.build_score_rows", lambda _: bytearray(2**62))
    assert "out of memory" in invoke_cli("report", workspace / "run")


def test_short_study_warns_of_undertraining(workspace, capsys):
    assert invoke_cli("report", workspace / "run") == 0
    assert "may have been too short" in capsys.readouterr().out
    assert "may have been too short" in (workspace / "run/report.html").read_text("utf-8")
