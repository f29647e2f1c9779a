import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path

import pytest

import fedrt
from tests.docs.pages import REPOSITORY_ROOT, list_code_blocks
from tests.errors import raises_code
from tests.simulations.hospitals import read_csv_rows, write_tiny_patient, write_tiny_sites

STUDY_TOML = """
structures = ["Ball", "Rod"]
strategies = ["multi-site", "single-site"]
folds = 2
training = {rounds = 2, local_steps = 4, batch_size = 2}
"""
TINY_PLAN = "plan = {patch = [12, 12, 12], channels = [4, 8], dropout = 0.1}"
SITES = {"north": "data/north", "south": "data/south"}

# In a new process, to include the side effects of imports.
NOTEBOOK_SCRIPT = """
import asyncio, logging, random, signal, threading
import numpy as np, torch
import fedrt

def get_global_state():
    loggers = [logging.getLogger(name) for name in (None, "fedrt")]
    return {
        "logging": [(log.level, log.handlers[:], log.propagate) for log in loggers],
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "loop": asyncio.get_event_loop(),
    }

async def run_notebook():
    torch.set_num_threads(3)
    before, sites = get_global_state(), {"north": "data/north", "south": "odd"}
    for out in ("runs/a", "runs/b"):
        run = fedrt.simulate("study.toml", sites, out=out, threads=1)
        assert {"south", "1"} <= set(run.warnings[0].replace(":", " ").split())
    fedrt.report(run.folder)
    fedrt.check("odd", out="checked")
    fedrt.predict(run.models / "multi-site", "data/south/south0", out="contours")
    fedrt.evaluate(run.models / "multi-site", "odd", out="scores")
    after = get_global_state()
    assert not (changed := [key for key in before if before[key] != after[key]]), changed

asyncio.run(run_notebook())
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_sites(tmp_path / "data", north=10, south=5)
    Path("study.toml").write_text(STUDY_TOML + TINY_PLAN)
    return tmp_path


def run_python(script):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_calls_in_an_event_loop_are_silent_stateless_and_reproducible(workspace):
    for index in range(6):
        write_tiny_patient(workspace / f"odd/odd{index}", [9, index % 5])  # the last is a duplicate
    assert run_python(NOTEBOOK_SCRIPT) == ""
    assert Path("runs/a/scores.csv").read_text() == Path("runs/b/scores.csv").read_text()


def test_documented_pandas_example_runs(workspace, capsys):
    (example,) = list_code_blocks(
        "docs/python.md", "python", under_heading="A study, and its scores in pandas"
    )
    exec(example.text, {})
    table = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    expected = {
        row["strategy"]: float(row["mean"])
        for row in read_csv_rows(workspace / "runs/python/scores.csv")
        if (row["site"], row["structure"], row["metric"]) == ("south", "all", "dice")
    }
    printed_means = dict(zip(table["strategy"], map(float, table["south"]), strict=True))
    assert printed_means == pytest.approx(expected, abs=1e-5)


def test_documented_custom_network_example_runs(workspace, monkeypatch):
    module, plan, program, site = list_code_blocks(
        "docs/python.md", under_heading="Custom networks"
    )
    Path("my_nets.py").write_text(module.text)
    Path("study.toml").write_text(f"{STUDY_TOML}{plan.text}patch = [16, 16, 16]")
    Path("site.toml").write_text(site.text)
    monkeypatch.syspath_prepend(workspace)
    exec(program.text, {})
    assert len(list(workspace.glob("own-contours/*/ct/Ball.nii.gz"))) == 5
    evaluation = fedrt.evaluate(
        "runs/own/models/multi-site", "data/north", out="e", site="site.toml"
    )
    assert (evaluation.n_known, evaluation.n_left_out) == (10, 0)


def test_results_describe_their_outputs(workspace, monkeypatch):
    study = fedrt.load_study("study.toml").model_dump() | {"strategies": ["multi-site"]}
    study["scoring"]["minimum_score"] = 0  # the model is barely trained
    run = fedrt.simulate(study, {name: Path(data) for name, data in SITES.items()}, out="run")
    assert run.advice == {"north": "multi-site", "south": "multi-site"}
    assert all(path.exists() for path in (run.report, run.scores, run.comparisons, run.verdicts))
    assert fedrt.report(Path("run")) == run

    check_result = fedrt.check("data/south", study={"structures": ["Rod"]}, out="checked")
    assert [(scan.patient, scan.usable) for scan in check_result.scans][1] == ("south1", True)
    assert check_result.scans[0].volumes_cm3.keys() == {"Rod"}
    assert check_result.page.is_file()

    model, reported_predictions = run.models / "multi-site", []
    with monkeypatch.context() as patch, pytest.raises(fedrt.FedrtError):
        patch.setattr("fedrt.client.inference.writer.PREDICTION_INFO_FILE", "cannot/be/written")
        fedrt.predict(model, "data/south/south1", out="contours")
    assert not list(Path("contours").rglob("*.nii.gz"))  # no masks without their metadata
    (first_prediction,) = fedrt.predict(model, "data/south/south1", out="contours")
    assert first_prediction.files[0] == Path("contours/south1/ct/Ball.nii.gz")
    with pytest.raises(fedrt.FedrtError, match=r"1 of .*5 scans .* south1 ct: .* already"):
        fedrt.predict(model, "data/south", out="contours", on_scan=reported_predictions.append)
    assert [bool(prediction.files) for prediction in reported_predictions] == [
        True,
        False,
        True,
        True,
        True,
    ]

    evaluation = fedrt.evaluate(model, "data/south", out="scores")
    assert [row.mean for row in evaluation.rows] == [
        float(row["mean"]) for row in read_csv_rows(evaluation.scores)
    ]


def test_interrupted_simulation_stops_and_resumes(workspace):
    def interrupt_training(status, pending_signals=[signal.SIGINT]):  # noqa: B006
        if status.phase == "training" and pending_signals:
            signal.pthread_kill(threading.get_ident(), pending_signals.pop())  # not the main thread

    async def run_cell():
        with pytest.raises(KeyboardInterrupt):
            fedrt.simulate("study.toml", SITES, out="run", watch=interrupt_training)

    thread_count, loop = threading.active_count(), asyncio.new_event_loop()
    loop.run_until_complete(run_cell())
    loop.close()
    assert threading.active_count() <= thread_count
    assert not Path("run/report.html").exists()
    assert fedrt.simulate("study.toml", SITES, out="run").report.exists()


@pytest.mark.parametrize(
    ("call", "code", "quoted_value"),
    [
        (lambda: fedrt.load_study({"structures": ["A"], "fold": 2}), "invalid-settings", "`folds`"),
        (lambda: fedrt.simulate("study.toml", 2, out="new"), "invalid-arguments", "`split`"),
        (
            lambda: fedrt.simulate("study.toml", ["data/north"], out="new"),
            "invalid-arguments",
            "`sites`",
        ),
        (
            lambda: fedrt.simulate("study.toml", 0, split="data/north", out="new"),
            "invalid-settings",
            "at least 1",
        ),
        (
            lambda: fedrt.simulate("study.toml", SITES, out="new", threads=-1),
            "invalid-settings",
            "threads",
        ),
        (
            lambda: fedrt.simulate("study.toml", SITES, out="new", networks={"a.b": dict}),
            "invalid-settings",
            "a.b",
        ),
        (lambda: fedrt.simulate("study.toml", SITES, out="study.toml"), "os-error", "study.toml"),
        (lambda: fedrt.demo("pelvis-male", out="new"), "unknown-preset", "pelvis-male"),
        (lambda: fedrt.demo(out="new", device="tpu"), "invalid-settings", "tpu"),
        (lambda: fedrt.report("data"), "run-not-finished", "data"),
    ],
)
def test_invalid_argument_raises_before_any_output(workspace, call, code, quoted_value):
    with raises_code(code, match=quoted_value):
        call()
    assert not Path("new").exists()


def test_base_installation_exports_every_name_and_suggests_the_extra(workspace):
    script = """
import sys, fedrt
assert not {"pydantic", "numpy", "torch"} & set(sys.modules)
sys.modules.update(dict.fromkeys(["torch", "monai", "SimpleITK", "pydicom", "PIL"]))
from fedrt import *
load_study("study.toml")
for call in (
    lambda: simulate("study.toml", 2, split="data", out="new"),
    lambda: demo(out="new"),
    lambda: check("data/north", out="checked"),
    lambda: predict("model", "data", out="new"),
    lambda: evaluate("model", "data", out="new"),
):
    try:
        call()
    except FedrtError as error:
        print(error)
"""
    assert run_python(script).count("[client]") == 5


def test_manual_mentions_every_export():
    words = set(re.findall(r"\w+", (REPOSITORY_ROOT / "docs/python.md").read_text("utf-8")))
    assert set(fedrt.__all__) <= words
    assert not hasattr(fedrt, "set_up_demo")


def test_every_export_resolves_to_the_object_of_that_name():
    import_module("fedrt.api.check")  # a submodule with the name of an export
    assert [getattr(fedrt, name).__name__ for name in fedrt.__all__] == fedrt.__all__
