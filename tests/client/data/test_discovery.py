import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedrt.client.check.command import run_data_check
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.listing import MAX_DEPTH
from tests.client.data.dicom.exports import CtSeriesFixture
from tests.client.data.volumes.builders import (
    make_organ_mask,
    write_test_volume,
    write_volume_layout,
)
from tests.errors import raises_code


def describe_usable_cases(path):
    return [
        " ".join([case.patient, case.label, case.modality, *case.scan.structures])
        for case in find_cases(path)
        if case.is_usable
    ]


@pytest.mark.parametrize(
    ("images", "masks", "expected"),
    [
        ("a/ct.nii b/CT.NRRD", "a/Heart.nii b/Heart.MHA", ["a ct CT Heart", "b CT CT Heart"]),
        ("a/image.nii", "a/Structures/Heart.nii a/mask_Lung.nii", ["a image CT Heart Lung"]),
        ("a/whatever.nii", "a/GTV_CT.nii a/GTV_PET.nii", ["a whatever CT GTV_CT GTV_PET"]),
        ("p1/p1_ct.nii", "p1/p1_Heart_mask.nii", ["p1 p1_ct CT Heart"]),
        ("a/ct.nii a/RTDOSE.nii a/pet_ct.nii a/MR/image.nii dose/a.nii", "", ["a ct CT"]),
        ("a/PET_CT/ct.nii a/PET_CT/pet.nii", "", ["a PET_CT CT"]),
        ("12%2F34/ct.nii", "", ["12/34 ct CT"]),
        ("MR01/MR01.nii MR02/ct.nii", "", ["MR01 MR01 CT", "MR02 ct CT"]),
        ("a/ct.nii a/cbct_1.nii", "", ["a cbct_1 CBCT", "a ct CT"]),
        (
            "a/plan/ct.nii a/CBCT1/image.nii b/x/ct.nii",
            "a/CBCT1/masks/Heart.nii",
            ["a CBCT1 CBCT Heart", "a plan CT", "b x CT"],
        ),
        ("p1_ct/ct.nii p1_cbct2/img.nii", "", ["p1 cbct2 CBCT", "p1 ct CT"]),
        ("p1/2020/ct.nii p1/2021/ct.nii", "", ["p1 2020 CT", "p1 2021 CT"]),
        ("unzipped/a/ct.nii unzipped/b/ct.nii", "", ["a ct CT", "b ct CT"]),
        ("train/a/ct.nii test/b/ct.nii", "", ["a train CT", "b test CT"]),
        ("CT_1/ct.nii CT_2/ct.nii", "", ["CT_1 ct CT", "CT_2 ct CT"]),
        ("a/ct.nii template.nii", "a/Heart.nii", ["a ct CT Heart"]),
        ("ct.nii dose.nii", "Heart.nii", ["data ct CT Heart"]),
        ("week1/ct.nii week2/ct.nii", "", ["data week1 CT", "data week2 CT"]),
        ("ct.nii cbct.nii", "", ["data cbct CBCT", "data ct CT"]),
        ("x.nii MR7.mha p1_cbct.nii x_dose.nii", "", ["MR7 scan CT", "p1 cbct CBCT", "x scan CT"]),
        ("ct_1.nii ct_2.nii", "", ["ct_1 scan CT", "ct_2 scan CT"]),
        ("p1_prone/ct.nii p1_supine/ct.nii", "", ["p1 prone CT", "p1 supine CT"]),
        ("LowDose3/image.nii a/ct_low_dose.nii", "", ["LowDose3 image CT", "a ct_low_dose CT"]),
        ("a/CT/image.nii a/MR/image.nii b/ct.nii", "a/masks/Lung.nii", ["a CT CT Lung", "b ct CT"]),
        ("p1/IMAGES/p1_CT.nii", "p1/STRUCTURES/p1_Lung.nii", ["p1 IMAGES CT Lung"]),
        ("p1/week1/ct.nii p1/week2/ct.nii", "p1/masks/Lung.nii", ["p1 week1 CT", "p1 week2 CT"]),
        ("north/pt_1/ct.nii south/Case2/ct.nii", "", ["Case2 south CT", "pt_1 north CT"]),
        (
            "smith/visit1/ct.nii smith/visit2/ct.nii x/ct.nii",
            "",
            ["smith visit1 CT", "smith visit2 CT", "x ct CT"],
        ),
    ],
)
def test_layout_determines_patient_label_modality_and_structures(tmp_path, images, masks, expected):
    write_volume_layout(tmp_path / "data", images, masks)
    assert describe_usable_cases(tmp_path / "data") == expected


def test_data_path_may_be_a_file_or_the_working_directory(tmp_path, monkeypatch):
    write_volume_layout(tmp_path, "p1/ct.nii.gz p2.nrrd", "p1/Heart.nii")
    assert describe_usable_cases(tmp_path / "p1/ct.nii.gz") == ["p1 ct CT"]
    assert describe_usable_cases(tmp_path / "p2.nrrd") == ["p2 scan CT"]
    monkeypatch.chdir(tmp_path / "p1")
    assert describe_usable_cases(Path()) == ["p1 ct CT Heart"]


@pytest.mark.parametrize(
    ("images", "masks", "code"),
    [
        ("a/ct.nii a/cbct.nii", "a/Heart.nii", "ambiguous-image"),
        ("a/ct_contrast.nii a/plain.nii", "", "ambiguous-image"),
        ("a/ct.nii a/ct.nrrd", "", "duplicate-scan-name"),
        ("a/dose.nii", "a/Heart.nii", "missing-image"),
        ("a/mr.nii", "", "missing-image"),
        ("a/MR/image.nii", "", "missing-image"),
    ],
)
def test_ambiguous_patient_gets_an_issue_and_others_stay_usable(tmp_path, images, masks, code):
    write_volume_layout(tmp_path, f"{images} b/ct.nii", masks)
    assert describe_usable_cases(tmp_path) == ["b ct CT"]
    issue = find_cases(tmp_path)[0].issues[0]
    assert issue.code == code
    if code == "ambiguous-image":
        assert ", ".join(sorted(Path(image).name for image in images.split())) in issue.message


@pytest.mark.parametrize(
    ("name", "hint_keyword"),
    [("c.7z", "Extract"), ("c/1.dcm.gz", "Extract"), ("c/x/ct.MHD", ".nii.gz")],
)
def test_patient_in_unsupported_files_is_listed_as_unusable(tmp_path, name, hint_keyword):
    write_volume_layout(tmp_path, "a/ct.nii b/ct.nii")
    for path in (tmp_path / name, tmp_path / "a.tar.gz", tmp_path / "b/ct.mhd"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")
    case_a, case_b, case_c = find_cases(tmp_path)
    assert (case_a.is_usable, case_b.is_usable, case_c.is_usable, case_c.patient) == (
        True,
        True,
        False,
        "c",
    )
    assert case_c.issues[0].code == "unsupported-format" and hint_keyword in case_c.issues[0].hint


def test_system_files_and_symlink_cycles_are_ignored(tmp_path):
    write_volume_layout(tmp_path, "data/a/ct.nii elsewhere/ct.nii other/ct.nii", "data/a/Heart.nii")
    data_directory = tmp_path / "data"
    for name in [".DS_Store", "._ct.nii", "Thumbs.db", "notes.txt", "ct.json"]:
        (data_directory / "a" / name).write_bytes(b"\0\5\26\7metadata" * 40)
    os.mkfifo(data_directory / "a/pipe")
    for name, target in {"b": "../elsewhere", "a/back": "..", "up": ".."}.items():
        (data_directory / name).symlink_to(target)
    assert describe_usable_cases(data_directory) == ["a ct CT Heart", "b ct CT"]
    assert len(find_cases(data_directory)) == 2


def test_discovery_reads_only_headers_and_defers_mask_errors(tmp_path):
    write_volume_layout(tmp_path, "a/ct.nii b/ct.nii", "a/Heart.nii")
    (tmp_path / "a/ct.nii").write_bytes((tmp_path / "a/ct.nii").read_bytes()[:352])
    (tmp_path / "a/Lung.nii").symlink_to("gone")
    (tmp_path / "b/ct.nii").write_text("version https://git-lfs")
    case_a, case_b = find_cases(tmp_path)
    assert case_a.is_usable
    assert case_a.scan.read_masks(["Heart"])["Heart"].voxel_count == 31
    with raises_code("unreadable-file", match=r"Lung\.nii"):
        case_a.scan.read_masks(["Lung"])
    assert case_b.issues[0].code == "corrupt-file"


def test_structures_are_matched_and_a_case_without_any_is_unusable(tmp_path):
    write_volume_layout(tmp_path, "a/ct.nii b/ct.nii", "a/HEART.nii b/Cuore.nii")
    case_a, case_b = find_cases(tmp_path, structures=["Heart", "Breast_L"])
    assert (case_a.is_usable, case_a.structure_name_map, case_b.is_usable) == (
        True,
        {"Heart": "HEART"},
        False,
    )


def test_missing_empty_or_too_deep_directory_is_rejected(tmp_path):
    with raises_code("path-not-found"):
        find_cases(tmp_path / "typo")
    with raises_code("no-scans"):
        find_cases(tmp_path)
    tmp_path.joinpath(*"d" * (MAX_DEPTH + 1)).mkdir(parents=True)
    with raises_code("directory-too-deep"):
        find_cases(tmp_path)


def test_real_head_and_neck_cohort_is_fully_usable(real_data):
    cases = find_cases(
        real_data("headneck-openkbp"), structures=["Mandible", "Parotid_L", "SpinalCord"]
    )
    assert len(cases) == sum(case.is_usable for case in cases) == 66
    assert sum("Mandible" in case.structure_name_map for case in cases) == 44
    assert sum("Parotid_L" in case.structure_name_map for case in cases) == 65
    assert {int(case.scan.read_hu().min()) for case in cases} == {-1024}


def test_volumes_inside_a_dicom_export_are_not_patients(real_data, tmp_path):
    export_directory = shutil.copytree(real_data("sarcoma-ct-ibsi"), tmp_path / "export")
    assert [case.scan.structures for case in find_cases(export_directory)] == [("GTV_Mass_CT",)] * 2
    write_test_volume(make_organ_mask(np.int16), export_directory / "STS_019/tumour.nii")
    write_volume_layout(export_directory, "STS_019/dose.nii")
    assert [case.is_usable for case in find_cases(export_directory)] == [True, True, False]


@pytest.mark.parametrize("patient", ["prone_07", "Capronetti"])
def test_patient_id_does_not_override_the_dicom_position_or_its_export(tmp_path, patient):
    CtSeriesFixture(tmp_path / "data", patient, attributes={"PatientPosition": "HFS"})
    run_data_check(tmp_path / "data", output_directory=tmp_path, export_directory=tmp_path / "copy")
    cases = [*find_cases(tmp_path / "data"), *find_cases(tmp_path / "copy")]
    assert [(case.patient, case.position) for case in cases] == [(patient, "supine")] * 2
