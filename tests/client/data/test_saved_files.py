"""Directories and volumes as file managers, browsers and other programs save them."""

import gzip
import json
import os
import struct
import unicodedata

import numpy as np
import pytest

from fedrt.client.check.command import run_data_check
from fedrt.client.config import SiteSettings
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.structure_names import parse_side
from fedrt.client.data.volumes.io import read_volume_header, read_volume_voxels
from fedrt.client.dataset.cohort import Cohort
from tests.client.data.dicom.exports import CtSeriesFixture, make_box_contours
from tests.client.data.volumes.builders import make_ct_array, write_test_volume, write_volume_layout
from tests.errors import raises_code

APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X        "


def write_nnunet_dataset(directory, text=None):
    write_volume_layout(directory, "imagesTr/pt1_0000.nii.gz", "labelsTr/pt1.nii.gz")
    (directory / "dataset.json").write_text(text or json.dumps({"labels": {"Box": 1}}), "utf-8")


LAYOUTS = {
    "DICOM": lambda directory: CtSeriesFixture(directory / "pt1").write_structure_set(
        {"Box": make_box_contours()}
    ),
    "nnU-Net": write_nnunet_dataset,
    "directories": lambda directory: write_volume_layout(
        directory, "pt1/ct.nii.gz", "pt1/masks/Box.nrrd"
    ),
    "flat": lambda directory: write_volume_layout(directory, "pt1.mha"),
}


def list_content_digests(directory, structures=("Box",)):
    cases = find_cases(directory, structures=structures)
    assert all(case.is_usable for case in cases)
    return [(scan.patient, scan.content_digest) for scan in Cohort.from_cases(cases).scans]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_system_files_and_uppercase_suffixes_change_nothing(tmp_path, layout):
    LAYOUTS[layout](tmp_path)
    structures = () if layout == "flat" else ("Box",)
    (expected,) = list_content_digests(tmp_path, structures)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        stem, _, extension = path.name.partition(".")
        for directory_name in ("__MACOSX", "#recycle", "$RECYCLE.BIN"):
            (copy := tmp_path / directory_name / path.relative_to(tmp_path)).parent.mkdir(
                0o777, True, True
            )
            copy.write_bytes(path.read_bytes())
        for system_file_name in (
            ".DS_Store",
            "Thumbs.db",
            "Desktop.ini",
            f"._{path.name}",
            "Icon\r",
        ):
            path.with_name(system_file_name).write_bytes(APPLE_DOUBLE)
        path.rename(path.with_name(f"{stem}.{extension.upper()}"))
    assert list_content_digests(tmp_path, structures) == [expected]


def test_nfd_mask_name_matches_nfc_alias(tmp_path):
    name = unicodedata.normalize("NFD", "Région fémorale")
    write_test_volume(np.ones_like(make_ct_array(), np.uint8), tmp_path / "pt1" / f"{name}.nii")
    write_volume_layout(tmp_path, "pt1/ct.nii")
    settings = SiteSettings(aliases={"Box": "Région fémorale"})
    assert find_cases(
        tmp_path, aliases=settings.aliases, dicom_config=settings.dicom, structures=["Box"]
    )[0].structure_name_map == {"Box": name}
    assert parse_side(name) is None  # its first letters are not the German `re`


def test_a_cohort_with_names_that_are_not_utf_8_can_be_stored(tmp_path):
    write_volume_layout(tmp_path / "data", "a/ct.nii b/ct.nrrd")
    for old_name, new_name in {"a": b"M\xfcller", "b": b"M\xf6ller"}.items():
        (tmp_path / "data" / old_name).rename(tmp_path / "data" / os.fsdecode(new_name))
    Cohort.from_cases(find_cases(tmp_path / "data")).save(tmp_path / "cohort.json")
    cohort = Cohort.load(tmp_path / "cohort.json")
    assert (
        list(cohort.scans_by_patient) == [r"M\xfcller"]
        and "UTF-8" in cohort.excluded_scans[0].reason
    )


def test_letter_case_mismatch_is_reported_and_a_fifo_is_not_opened(tmp_path):
    write_volume_layout(tmp_path, "Export/pt1/ct.nii")
    with raises_code("path-not-found", match="Export"):
        find_cases(tmp_path / "export/pt1")
    os.mkfifo(tmp_path / "ct.nii")
    with raises_code("path-not-found"):
        find_cases(tmp_path / "ct.nii")


def test_check_accepts_a_site_file_as_its_data_path(tmp_path):
    write_volume_layout(tmp_path, "export/pt1/ct.nii")
    (tmp_path / "site.toml").write_text(r"data = '.\export'")
    assert json.loads(
        run_data_check(tmp_path / "site.toml", output_directory=tmp_path / "out").json
    )["cases"]


def test_lowercase_site_file_takes_precedence(tmp_path):
    (tmp_path / "Site.toml").write_text("threads = 1")
    (tmp_path / "site.toml").write_text("threads = 2")
    assert SiteSettings.from_data_path(tmp_path).threads == 2


def test_check_rejects_an_invalid_study_before_creating_its_cache(tmp_path):
    write_volume_layout(tmp_path, "export/pt1/ct.nii")
    (study := tmp_path / "study.toml").write_text("structures = Box")
    with raises_code("invalid-toml"):
        run_data_check(tmp_path / "export", study=study, output_directory=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_directory_may_contain_only_system_files(tmp_path):
    write_volume_layout(tmp_path, "data/pt1/ct.nii")
    (patient_directory := tmp_path / "export/pt1").mkdir(parents=True)
    (tmp_path / "export/Thumbs.db").touch()
    with raises_code("output-exists"):
        run_data_check(
            tmp_path / "data",
            output_directory=tmp_path / "out",
            export_directory=patient_directory.parent,
        )
    patient_directory.rmdir()
    run_data_check(
        tmp_path / "data",
        output_directory=tmp_path / "out",
        export_directory=patient_directory.parent,
    )
    assert (patient_directory / "ct.nii.gz").exists()


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("ct.nii.gz", lambda content: content),
        ("ct.nii", gzip.compress),
        ("ct.nii", lambda content: content[:108] + struct.pack("<f", 0) + content[112:]),
    ],
    ids=["decompressed by a browser", "compressed without renaming", "with no offset"],
)
def test_nifti_compression_and_offset_come_from_the_content(tmp_path, name, transform):
    content = write_test_volume(make_ct_array(), tmp_path / "plain.nii").read_bytes()
    (tmp_path / name).write_bytes(transform(content))
    np.testing.assert_array_equal(find_cases(tmp_path / name)[0].scan.read_hu(), make_ct_array())


@pytest.mark.parametrize(
    ("suffix", "old", "new", "code"),
    [
        (".mha", b"NDims = 3", b"NDims = 65536", "not-a-volume"),
        (".mha", b"Offset", b"NDims = -1\nOffset", "not-a-volume"),
        (".mha", b"ElementSpacing", b"ElementSpaking", "missing-orientation"),
        (".mha", b"DimSize = 12 10 6", b"DimSize = 12 10 5", "corrupt-file"),
        (".nrrd", b"sizes: 12 10 6", b"sizes: 11 10 6", "corrupt-file"),
        (".nrrd", b"space directions", b"# space directions", "missing-orientation"),
    ],
)
def test_header_that_itk_would_misread_or_crash_on_is_rejected(tmp_path, suffix, old, new, code):
    path = write_test_volume(make_ct_array(), tmp_path / f"pt1/ct{suffix}")
    path.write_bytes(path.read_bytes().replace(old, new))
    with raises_code(code):
        read_volume_voxels(read_volume_header(path))
    assert len(Cohort.from_cases(find_cases(tmp_path)).excluded_scans) == 1


def test_nrrd_key_value_pair_is_not_parsed_as_a_field(tmp_path):
    path = write_test_volume(make_ct_array(), tmp_path / "ct.nrrd")
    path.write_bytes(path.read_bytes().replace(b"sizes:", b"ndims:=3\nsizes:"))
    np.testing.assert_array_equal(find_cases(path)[0].scan.read_hu(), make_ct_array())


def test_unused_dataset_json_keys_may_repeat(tmp_path):
    write_nnunet_dataset(
        tmp_path, '{"_note": "a", "labels": {"Box": 1}, "_note": "b", "Note": {"c": 1, "c": 2}}'
    )
    assert find_cases(tmp_path)[0].scan.structures == ("Box",)


def test_the_keys_of_a_dataset_json_may_have_any_letter_case(tmp_path):
    write_nnunet_dataset(
        tmp_path, '\ufeff{"Labels": {"Box": 1},\r\n"Channel_Names": {"0": "MR", "1": "ct"}}'
    )
    write_test_volume(make_ct_array(), tmp_path / "imagesTr/pt1_0001.nii.gz")
    assert find_cases(tmp_path)[0].scan.files[0].name == "pt1_0001.nii.gz"


@pytest.mark.parametrize(
    ("text", "code", "quoted_value"),
    [
        ('{"labels": {"1": "Bladder", "1": "Rectum"}}', "duplicate-key", "'1'"),
        ("{\u201clabels\u201d: {}}", "invalid-json", "straight quotes"),
        (r'{"labels": {"Box": 1}, "image": ".\imagesTr"}', "invalid-json", "/ in paths"),
        ('{"labels": {"A": 1}, "Labels": {"B": 1}}', "duplicate-key", "'labels'"),
        ('{"labels": ["background", "Box"]}', "invalid-dataset-json", "dataset.json"),
        ("[]", "invalid-dataset-json", "dataset.json"),
    ],
)
def test_invalid_dataset_json_reports_the_cause(tmp_path, text, code, quoted_value):
    write_nnunet_dataset(tmp_path, text)
    with raises_code(code, match=quoted_value):
        find_cases(tmp_path)
