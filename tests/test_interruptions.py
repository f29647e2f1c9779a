"""Concurrent processes, killed processes and a full disk leave no partial output."""

import errno
import os
import resource
import signal
import time
from multiprocessing import get_context

import numpy as np
import pytest

from fedrt.client.check import inspection
from fedrt.client.check.command import run_data_check
from fedrt.client.data.dicom import series_writer
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask
from fedrt.client.data.listing import iter_files
from fedrt.client.data.volumes import scan as image_scan
from fedrt.client.dataset.preprocessing import ensure_cache_directory
from fedrt.shared.config.study import Study
from fedrt.shared.filesystem import create_directory_atomically
from fedrt.shared.model.file import TrainedModel
from tests.client.data.dicom.exports import CtSeriesFixture, find_single_case, make_box_contours
from tests.client.data.volumes import builders
from tests.errors import raises_code
from tests.shared.models import make_trained_model

FORK_CONTEXT = get_context("fork")  # so that a child need not import everything again
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def run_concurrently(*jobs):
    """Run each job in a separate process, and return the exit codes."""
    processes = [FORK_CONTEXT.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def patch_to_kill_after_call(module, name):
    original = getattr(module, name)
    setattr(module, name, lambda *arguments: kill_process(original(*arguments)))


def list_relative_paths(directory):
    return sorted(os.path.relpath(path, directory) for path in iter_files(directory))


@pytest.fixture
def data_directory(tmp_path):
    for patient in "AB":
        CtSeriesFixture(tmp_path / "data" / patient, patient).write_structure_set(
            {"Box": make_box_contours(), "Other": make_box_contours()}
        )
    return tmp_path / "data"


def test_killed_export_leaves_no_patient_and_can_be_repeated(data_directory, tmp_path):
    export_directory = tmp_path / "export"
    assert run_concurrently(
        lambda: run_data_check(
            data_directory,
            output_directory=tmp_path,
            export_directory=export_directory,
            report_progress=kill_process,
        )
    ) == [-9]
    assert list_relative_paths(export_directory) == [] and any(
        export_directory.glob(".*/A/ct.nii.gz")
    )
    (export_directory / ".DS_Store").touch()
    run_data_check(data_directory, output_directory=tmp_path, export_directory=export_directory)
    assert len(list_relative_paths(export_directory)) == 6 and not any(
        export_directory.glob("*.partial")
    )


def test_concurrent_checks_leave_one_complete_page(data_directory, tmp_path):
    def make_check_job(name):
        study = Study(structures=[name])
        return lambda: run_data_check(
            data_directory,
            study=study,
            output_directory=tmp_path,
            report_progress=lambda *_: time.sleep(0.2),
        )

    assert run_concurrently(make_check_job("Box"), make_check_job("Other")) == [0, 0]
    (page,) = tmp_path.glob("check-*/check.html")
    thumbnails = list(page.parent.glob("scans/*.jpg"))
    assert len(thumbnails) == 2 and all(
        thumbnail.name in page.read_text() for thumbnail in thumbnails
    )


def test_killed_check_releases_its_cache_lock(data_directory, tmp_path):
    def run_check():
        inspection.SUBPROCESS_FILE_THRESHOLD, inspection.find_cases = 1, _kill_parent
        run_data_check(data_directory, output_directory=tmp_path)

    assert run_concurrently(run_check) == [-9]
    assert run_concurrently(lambda: run_data_check(data_directory, output_directory=tmp_path)) == [
        0
    ]


def _kill_parent(*_, **__):
    os.kill(os.getppid(), signal.SIGKILL)


def test_cache_is_shared_and_survives_a_killed_process(tmp_path):
    def populate_entry(directory):
        (directory / "first").touch()
        time.sleep(0.1)
        (directory / "second").touch()
        with (tmp_path / "fills").open("a") as log:
            log.write("+")

    def read_entries():
        for key in "abc":
            assert list_relative_paths(
                ensure_cache_directory(tmp_path / "cache" / key, populate_entry)
            ) == [
                "first",
                "second",
            ]

    assert run_concurrently(lambda: ensure_cache_directory(tmp_path / "cache/a", kill_process)) == [
        -9
    ]
    assert run_concurrently(read_entries, read_entries, read_entries) == [0, 0, 0]
    assert (tmp_path / "fills").read_text() == "+++" and not any(tmp_path.glob("cache/*.partial"))


def test_killed_prediction_leaves_no_partial_scan(data_directory, tmp_path):
    builders.write_volume_layout(tmp_path / "volumes", "pt1/ct.nii")
    dicom, volume = (
        find_single_case(data_directory / "A").scan,
        find_cases(tmp_path / "volumes")[0].scan,
    )
    masks, output_directory = (
        dict.fromkeys(("Box", "Other"), Mask.from_dense(builders.make_organ_mask(bool))),
        tmp_path / "out",
    )

    def write_series():
        patch_to_kill_after_call(series_writer, "write_new_dicom_file")
        dicom.write_synthetic_ct(dicom.read_hu(), output_directory / "A", model_name="m")

    def write_masks():
        patch_to_kill_after_call(image_scan, "write_volume")
        volume.write_masks(masks, output_directory / "pt1", model_name="m")

    assert run_concurrently(write_series, write_masks) == [-9, -9]
    assert list_relative_paths(output_directory) == []
    assert all(
        path.exists()
        for path in volume.write_masks(masks, output_directory / "pt1", model_name="m")
    )


def test_first_concurrent_directory_writer_wins(tmp_path):
    with (
        raises_code("output-exists"),
        create_directory_atomically(tmp_path / "out") as outer_directory,
    ):
        (outer_directory / "Bladder").touch()
        with create_directory_atomically(tmp_path / "out") as inner_directory:
            (inner_directory / "Rectum").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "Rectum"]


def test_full_disk_keeps_the_old_model_and_reports_its_path(tmp_path):
    make_trained_model().save(tmp_path)
    path = TrainedModel.get_path(tmp_path, "multi-site/fold-1")

    def save_large_model():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(OSError) as exc_info:
            TrainedModel({"large": np.zeros(10_000)}, make_trained_model().provenance).save(
                tmp_path
            )
        assert (exc_info.value.errno, exc_info.value.filename) == (errno.EFBIG, str(path))

    assert run_concurrently(save_large_model) == [0]
    assert list(path.parent.iterdir()) == [path] and "kernel" in TrainedModel.load(path).weights
    (reference_path := tmp_path / "plain").touch()
    assert path.stat().st_mode == reference_path.stat().st_mode
