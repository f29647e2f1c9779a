import gc
import io
import os
import pickle
import shutil
import stat
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from fedrt.client.check.command import run_data_check
from fedrt.client.data import archives
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask
from fedrt.client.data.listing import compute_file_fingerprint
from fedrt.client.dataset.cohort import Cohort
from tests.client.data.dicom.codecs import transcode_file
from tests.client.data.dicom.exports import CtSeriesFixture, make_box_contours
from tests.client.data.volumes.builders import make_ct_array, write_volume_layout
from tests.errors import raises_code


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def make_zip_bytes(content_by_name, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in content_by_name.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def replace_by_archive(directory, prefix=""):
    files = [path for path in directory.rglob("*") if path.is_file()]
    content = {f"{prefix}{path.relative_to(directory)}": path.read_bytes() for path in files}
    shutil.rmtree(directory)
    (archive := directory.with_suffix(".zip")).write_bytes(make_zip_bytes(content))
    return archive


def describe_cohort(data_path):
    cohort = Cohort.from_cases(find_cases(data_path, structures=["Box"]))
    assert not cohort.excluded_scans
    return [(scan.patient, scan.label, scan.content_digest) for scan in cohort.scans]


@pytest.fixture
def data_directory(tmp_path):
    """A cohort of one DICOM patient, P1, and one volume patient, p2."""
    series = CtSeriesFixture(tmp_path / "data/P1")
    series.write_structure_set({"Box": make_box_contours()})
    write_volume_layout(tmp_path / "data", "p2/ct.nrrd", "p2/Box.nii.gz")
    return tmp_path / "data"


@pytest.mark.parametrize("has_top_directory", [False, True])
@pytest.mark.parametrize("archived_names", [["P1", "p2"], [""], ["P1", "p2", ""]])
def test_archives_give_the_same_cohort_as_directories(
    data_directory, archived_names, has_top_directory
):
    expected = describe_cohort(data_directory)
    for directory in (data_directory / name for name in archived_names):
        archive = replace_by_archive(directory, f"{directory.name}/" * has_top_directory)
    assert describe_cohort(data_directory if data_directory.exists() else archive) == expected
    assert len(expected) == 2


@pytest.mark.parametrize(
    ("archive_name", "name"), [("p1.zip", "p1.nii"), ("p1.nii.zip", "p1.nii"), ("p1.zip", "ct.nii")]
)
@pytest.mark.parametrize("is_data_path", [False, True])
def test_archive_of_one_image_is_one_patient(tmp_path, archive_name, name, is_data_path):
    write_volume_layout(tmp_path, name)
    (tmp_path / "data").mkdir()
    archive = tmp_path / "data" / archive_name
    archive.write_bytes(make_zip_bytes({name: (tmp_path / name).read_bytes()}))
    [case] = find_cases(archive if is_data_path else archive.parent)
    assert case.patient == "p1"
    np.testing.assert_array_equal(case.scan.read_hu(), make_ct_array())


def test_compressed_dicom_is_decoded_and_predictions_are_written(tmp_path):
    series = CtSeriesFixture(tmp_path / "P1")
    for path in series.paths:
        transcode_file(path, uid.JPEGLSLossless)
    [case] = find_cases(replace_by_archive(tmp_path / "P1"))
    np.testing.assert_array_equal(case.scan.read_hu(), series.hu)
    mask = Mask.from_dense(np.ones(case.scan.grid.shape, bool))
    [path] = case.scan.write_masks({"Box": mask}, tmp_path / "output", model_name="m")
    assert path.is_file()


def test_fingerprints_are_stable_until_the_archive_changes(data_directory):
    archive = replace_by_archive(data_directory)

    def compute_fingerprints():
        cases = find_cases(archive)
        return {
            *(compute_file_fingerprint(case.scan.files) for case in cases),
            *(scan.file_fingerprint for scan in Cohort.from_cases(cases).scans),
        }

    fingerprints = compute_fingerprints()
    assert len(fingerprints) == 4 and compute_fingerprints() == fingerprints
    os.utime(archive, ns=(0, 0))
    assert compute_fingerprints().isdisjoint(fingerprints)


def test_extracted_files_are_private_and_deleted_after_use(data_directory, temporary_directory):
    archive = replace_by_archive(data_directory / "p2")
    _, case = pickle.loads(pickle.dumps(find_cases(data_directory)))
    assert not list(temporary_directory.iterdir())
    np.testing.assert_array_equal(case.scan.read_hu(), make_ct_array())
    [directory] = temporary_directory.iterdir()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    del case
    gc.collect()
    assert not list(temporary_directory.iterdir())
    assert set(data_directory.iterdir()) == {data_directory / "P1", archive}


def test_directory_of_a_killed_process_is_deleted_but_not_one_in_use(
    data_directory, temporary_directory
):
    archive = replace_by_archive(data_directory / "p2")
    [case] = find_cases(archive)
    extracted_path = Path(os.fspath(case.scan.files[0]))
    (stale_directory := temporary_directory / "fedrt-unzip-stale").mkdir()
    (stale_directory / "0.dcm").touch()
    find_cases(archive)
    assert extracted_path.exists() and not stale_directory.exists()


def test_disk_use_is_bounded(tmp_path, temporary_directory, monkeypatch):
    monkeypatch.setattr(archives, "MAX_EXTRACTED_BYTES", 1)
    series = CtSeriesFixture(tmp_path / "P1", depths_mm=tuple(range(30)))
    [case] = find_cases(replace_by_archive(tmp_path / "P1"))
    np.testing.assert_array_equal(case.scan.read_hu(), series.hu)
    assert len(list(temporary_directory.glob("*/*.dcm"))) == 8


@pytest.mark.parametrize("archive_name", ["p2.zip", "download.zip"])
def test_archive_that_is_already_extracted_is_ignored(data_directory, archive_name):
    expected = describe_cohort(data_directory)
    content = {f"p2/{path.name}": path.read_bytes() for path in data_directory.glob("p2/*")}
    (data_directory / archive_name).write_bytes(make_zip_bytes(content))
    assert describe_cohort(data_directory) == expected


def make_nested_zip_bytes(level_count):
    return make_zip_bytes({"a.zip": make_nested_zip_bytes(level_count - 1)} if level_count else {})


def make_encrypted_zip_bytes():
    content = bytearray(make_zip_bytes({"ct.nii": "content"}))
    content[content.index(b"PK\1\2") + 8] |= 1  # the flags in the central directory
    return content


@pytest.mark.parametrize(
    ("content", "code"),
    [
        pytest.param(b"content", "corrupt-archive", id="not a zip"),
        pytest.param(make_zip_bytes({"../ct.nii": ""}), "unsupported-archive", id="parent"),
        pytest.param(
            make_zip_bytes({"a\\..\\..\\ct.nii": ""}), "unsupported-archive", id="backslash"
        ),
        pytest.param(make_zip_bytes({"/ct.nii": ""}), "unsupported-archive", id="absolute"),
        pytest.param(make_zip_bytes({"a": "", "./a": ""}), "unsupported-archive", id="duplicate"),
        pytest.param(
            make_zip_bytes({"a": ""}, zipfile.ZIP_BZIP2), "unsupported-archive", id="bzip2"
        ),
        pytest.param(make_encrypted_zip_bytes(), "unsupported-archive", id="encrypted"),
        pytest.param(make_nested_zip_bytes(3), "archive-too-large", id="nesting"),
        pytest.param(make_zip_bytes({"a/" * 40 + "b": ""}), "archive-too-large", id="depth"),
        pytest.param(make_zip_bytes({"a": bytes(200_000)}), "archive-too-large", id="ratio"),
        pytest.param(make_zip_bytes({"a": bytes(400_000)}, 0), "archive-too-large", id="size"),
        pytest.param(
            make_zip_bytes(dict.fromkeys("abcdef", "")), "archive-too-large", id="entries"
        ),
    ],
)
def test_invalid_archive_is_rejected_and_other_patients_stay_usable(
    tmp_path, monkeypatch, content, code
):
    monkeypatch.setattr(archives, "MAX_UNCHECKED_BYTES", 1000)
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 300_000)
    monkeypatch.setattr(archives, "MAX_ARCHIVE_ENTRIES", 5)
    write_volume_layout(tmp_path / "data", "p1/ct.nii")
    (archive := tmp_path / "data/p2.zip").write_bytes(content)
    valid_case, rejected_case = find_cases(tmp_path / "data")
    assert valid_case.is_usable and not rejected_case.is_usable
    assert (rejected_case.patient, rejected_case.issues[0].code) == ("p2", code)
    with raises_code(code):
        find_cases(archive)


def test_checksum_error_names_the_member_and_the_archive(tmp_path):
    write_volume_layout(tmp_path, "source/ct.nii")
    content = bytearray(make_zip_bytes({"ct.nii": (tmp_path / "source/ct.nii").read_bytes()}, 0))
    content[600] ^= 1
    (tmp_path / "p1.zip").write_bytes(content)
    [case] = find_cases(tmp_path / "p1.zip")
    assert not case.is_usable
    assert "p1.zip/ct.nii" in case.issues[0].message
    assert "p1.zip is corrupt" in case.issues[0].message


def test_check_does_not_count_a_used_archive_as_unused(data_directory, tmp_path):
    replace_by_archive(data_directory / "P1")
    result = run_data_check(data_directory, output_directory=tmp_path / "output").result
    assert [case["usable"] for case in result["cases"]] == [True, True]
    assert result["unused_files"] == {}
