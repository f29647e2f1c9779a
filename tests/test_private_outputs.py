"""Outputs with patient data are readable by their owner only, and none outlives its use."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

import fedrt
from fedrt.client.tasks.segmentation.task import SegmentationTask
from fedrt.shared.filesystem import create_directory_atomically
from tests.client.data.dicom.exports import CtSeriesFixture
from tests.errors import raises_code
from tests.simulations.hospitals import (
    make_tiny_study,
    run_simulation,
    write_tiny_patient,
    write_tiny_sites,
)
from tests.test_interruptions import kill_process, run_concurrently

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    base_directory = tmp_path_factory.mktemp("trained")
    sites = write_tiny_sites(base_directory, north=2)
    run_simulation(make_tiny_study(strategies=["multi-site"]), sites, base_directory / "run")
    return base_directory / "run/models/multi-site"


@pytest.fixture
def data_directory(tmp_path):
    write_tiny_patient(tmp_path / "data/Zq7Marker", 7)
    return tmp_path / "data"


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def run_command(command, model_directory, data_directory, output_directory):
    if command == "export":
        fedrt.check(data_directory, export=output_directory)
    else:
        run = getattr(fedrt, command)
        run(model_directory, data_directory, out=output_directory, device="cpu", threads=1)


def list_modes(directory):
    paths = (path for path in directory.rglob("*") if path.name != ".lock")
    return {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths}


def list_marked_files(directory):
    files = filter(os.path.isfile, directory.rglob("*"))
    return [path for path in files if b"Zq7Marker" in path.read_bytes() or path.suffix == ".jpg"]


@pytest.mark.parametrize("subdirectory", ["", "new/out"])
@pytest.mark.parametrize("command", ["predict", "evaluate", "export"])
def test_output_is_private(command, subdirectory, model_directory, data_directory, tmp_path):
    (existing_directory := tmp_path / "shared").mkdir()
    run_command(command, model_directory, data_directory, existing_directory / subdirectory)
    assert list_modes(existing_directory) - {(True, 0o700)} == {(False, 0o600)}
    assert existing_directory.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize(
    ("command", "target", "name"),
    [
        ("predict", Path, "write_text"),
        ("evaluate", SegmentationTask, "score_case"),
        ("evaluate", Path, "replace"),
    ],
)
def test_next_run_removes_the_files_of_a_killed_one(
    command, target, name, model_directory, data_directory, tmp_path
):
    def run_until_killed():
        setattr(target, name, lambda *_, **__: kill_process())
        run_command(command, model_directory, data_directory, tmp_path / "out")

    def list_leftovers():
        return [*tmp_path.glob("out/**/*.partial*"), *tmp_path.glob("temporary/*")]

    assert run_concurrently(run_until_killed) == [-9]
    assert list_leftovers()
    run_command(command, model_directory, data_directory, tmp_path / "out")
    assert list_leftovers() == []


def test_partial_directory_of_a_running_command_is_kept(model_directory, data_directory, tmp_path):
    with create_directory_atomically(tmp_path / "out/other") as partial_directory:
        (partial_directory / "about.txt").touch()
        run_command("predict", model_directory, data_directory, tmp_path / "out")
    assert (tmp_path / "out/other/about.txt").exists()


@pytest.mark.parametrize("change", ["replaced", "emptied", "deleted"])
def test_check_cache_drops_removed_patients(change, tmp_path):
    CtSeriesFixture(tmp_path / "data/first", "Zq7Marker")
    write_tiny_patient(tmp_path / "other/second", 1)
    fedrt.check(tmp_path / "data")
    marked_files = list_marked_files(tmp_path / "cache")
    assert {"headers", "scans"} <= {path.parent.name for path in marked_files}
    shutil.rmtree(tmp_path / "data/first")
    if change == "replaced":
        write_tiny_patient(tmp_path / "data/second", 1)
        fedrt.check(tmp_path / "data")
    elif change == "emptied":
        with raises_code("no-scans"):
            fedrt.check(tmp_path / "data")
    else:
        (tmp_path / "data").rmdir()
        fedrt.check(tmp_path / "other")
    assert not set(marked_files) & set(list_marked_files(tmp_path / "cache"))


def test_check_keeps_the_cache_of_an_existing_directory(data_directory, tmp_path):
    write_tiny_patient(tmp_path / "other/second", 1)
    page_path = fedrt.check(data_directory).page
    fedrt.check(tmp_path / "other")
    assert page_path.stat().st_mode & 0o777 == 0o600
