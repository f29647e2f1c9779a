import json

import pytest

from fedrt.client.config import SiteSettings
from fedrt.client.data.discovery import find_cases
from tests.client.data.volumes.builders import (
    make_organ_mask,
    write_test_volume,
    write_volume_layout,
)
from tests.errors import raises_code


def write_scan_directories(data_directory, names):
    write_volume_layout(data_directory, " ".join(f"{name}/ct.nii" for name in names.split()))


def write_nnunet_cases(data_directory, names):
    write_volume_layout(data_directory, " ".join(f"imagesTr/{n}_0000.nii" for n in names.split()))
    (data_directory / "dataset.json").write_text('{"labels": {"background": 0, "Heart": 1}}')


def write_flat_images(data_directory, names):
    write_volume_layout(data_directory, " ".join(f"{name}.nii" for name in names.split()))


def list_patients(data_directory, **options):
    cases = find_cases(data_directory, **options)
    assert [case.issues for case in cases] == [()] * len(cases)
    return " ".join(case.patient for case in cases)


def describe_cases(data_directory):
    return [
        " ".join([case.patient, case.modality, *case.scan.structures]) if case.is_usable else case
        for case in find_cases(data_directory)
    ]


@pytest.mark.parametrize(
    "write_cases", [write_scan_directories, write_nnunet_cases, write_flat_images]
)
@pytest.mark.parametrize(
    ("names", "expected_patients"),
    [
        (
            "patient001_frame01 patient001_frame11 patient002_frame01",
            "patient001 " * 2 + "patient002",
        ),
        ("L7_phase00 L7_phase50 L8_phase00", "L7 L7 L8"),
        ("HN01_fx1 HN01_Fraction_12 HN02-week3", "HN01 HN01 HN02"),
        ("1234_20200131 1234_2020-03-01 99_20200131", "1234 1234 99"),
        ("sub-ab_ses-pre sub-ab_ses-post sub-02_ses-1_run-1", "sub-02 sub-ab sub-ab"),
        ("case_01_ED case_01_ES case_02_ED", "case_01 case_01 case_02_ED"),
        ("HN017 HN017_x HN018_a HN018_b", "HN017 HN017 HN018 HN018"),
        ("HN017_1 HN017_2 HN018_1 HN018_2", "HN017 HN017 HN018 HN018"),
        ("smith_week1 smith_week2 jones_prone jones_supine", "jones jones smith smith"),
        ("HN001a HN001b HN002a HN002b", "HN001 HN001 HN002 HN002"),
        ("Case1Pack_T00 Case1Pack_T50 case2_2020 case2_2021", "Case1 Case1 case2 case2"),
        ("lung_001_00 lung_001_50 A02_p0 A02_p50", "A02 A02 lung_001 lung_001"),
        ("week1_pt1 week2_pt1 20200101_1234 20200301_1234", "1234 1234 pt1 pt1"),
        ("CT_001 CBCT_001 CT_002 CBCT_002", "001 001 002 002"),
        ("smith_20200101 smith_20200301 jones_ct jones_cbct", "jones jones smith smith"),
        (
            "20200101_jones 20200101_smith 20200102_lee",
            "20200101_jones 20200101_smith 20200102_lee",
        ),
        ("4711_pre 4711_post 4712_pre", "4711 4711 4712"),
        ("4711_baseline 4712_followup", "4711 4712"),
        ("01_planning 02_planning", "01 02"),
        ("1234567_ct 1234567_cbct 7654321_ct", "1234567 1234567 7654321"),
        ("pre_001 post_001 pre_002 post_002", "001 001 002 002"),
        ("HN01_pre hn01_post HN02_pre", "HN01 HN01 HN02"),
        ("Study1_01 Study1_02 Study2_01", "Study1_01 Study1_02 Study2_01"),
        ("LUNG1-001 LUNG1-002 LUNG2-001", "LUNG1-001 LUNG1-002 LUNG2-001"),
        ("site1_01 site1_02 site2_01", "site1_01 site1_02 site2_01"),
        ("101-01 101-02 102-01", "101-01 101-02 102-01"),
        ("H01_P1 H01_P2 H02_P1", "H01_P1 H01_P2 H02_P1"),
        ("RTOG0617_1 RTOG0617_2", "RTOG0617_1 RTOG0617_2"),
        (
            "lung_scan1 lung_scan2 set1_ct_01 set1_ct_02",
            "lung_scan1 lung_scan2 set1_ct_01 set1_ct_02",
        ),
    ],
)
def test_case_names_are_grouped_by_patient(tmp_path, write_cases, names, expected_patients):
    write_cases(tmp_path, names)
    assert list_patients(tmp_path) == expected_patients


@pytest.mark.parametrize(
    ("directories", "expected_patients"),
    [
        ("set_1/case_01 set_1/case_02", "case_01 case_02"),
        ("batch1/17 batch1/18 batch2/19", "17 18 19"),
        ("north/1234 north/1235 south/2001", "1234 1235 2001"),
        ("2019/HN01 2019/HN02 2020/HN03", "HN01 HN02 HN03"),
        ("eu/north/2020/A01 eu/north/2020/A02 us/west/2021/B01", "A01 A02 B01"),
        ("LUNG1/LUNG1-001 LUNG1/LUNG1-002", "LUNG1-001 LUNG1-002"),
        ("site_a/001 site_a/002 site_b/001", "002 site_a_001 site_b_001"),
        ("week1/1234 week1/1235 week2/1234", "1234 1234 1235"),
        ("train/pt_1 test/pt_1 test/pt_2", "pt_1 pt_1 pt_2"),
        ("set_1/pt_1/a set_1/pt_1/b set_2/pt_2/a", "pt_1 pt_1 pt_2"),
        ("smith/20200131 smith/20200301 jones/20200131", "jones smith smith"),
        ("smith/first smith/second jones/first", "jones smith smith"),
        ("set_1/smith set_1/jones set_2/lee", "jones lee smith"),
        ("HN017/P0 HN017/P10 HN018/P0 HN018/P10", "HN017 HN017 HN018 HN018"),
        ("1234567/88812345 1234567/88812399 7654321/88845678", "1234567 1234567 7654321"),
        ("p1 download_001/p2 download_001/p3", "p1 p2 p3"),
        ("1234 1235 new/1236", "1234 1235 1236"),
        ("HN017/1 HN017/2 HN018/1", "HN017 HN017 HN018"),
        ("HN017/HN017_a HN017/HN017_b HN018/x", "HN017 HN017 HN018"),
        ("patient_1/case_1 patient_1/case_2 patient_2/case_1", "patient_1 patient_1 patient_2"),
        ("test_01/CT_1 test_01/CT_2 test_02", "test_01 test_01 test_02"),
    ],
)
def test_patient_level_is_inferred_from_the_tree(tmp_path, directories, expected_patients):
    write_scan_directories(tmp_path, directories)
    assert list_patients(tmp_path) == expected_patients


@pytest.mark.parametrize(
    ("write_cases", "names", "merged_count", "separate_count"),
    [
        (write_scan_directories, "north/smith north/jones south/lee south/kim", 2, 4),
        (write_scan_directories, "0012/4711 0012/4712 0013/4713 0013/4714", 2, 4),
        (write_scan_directories, "set_1/case_01 set_2/case_01", 1, 2),
        (write_scan_directories, "101_01 101_02 102_01 102_02", 2, 4),
        (write_scan_directories, "UM01_HN01 UM01_HN02 UM02_HN01 UM02_HN02", 2, 4),
        (write_nnunet_cases, "101_01 101_02 102_01 102_02", 2, 4),
        (write_nnunet_cases, "A_101_01 A_101_02 A_102_01 A_102_02", 2, 4),
    ],
)
def test_ambiguous_identity_is_rejected_and_each_hinted_pattern_resolves_it(
    tmp_path, write_cases, names, merged_count, separate_count
):
    write_cases(tmp_path, names)
    cases = find_cases(tmp_path)
    assert {(case.is_usable, case.issues[0].code) for case in cases} == {
        (False, "ambiguous-patient")
    }
    patient_counts = [
        len(set(list_patients(tmp_path, patient_pattern=pattern).split()))
        for pattern in cases[0].issues[0].hint.split("'")[1::2]
    ]
    assert patient_counts == [merged_count, separate_count]


@pytest.mark.parametrize(
    "names", ["1_planning 2_week1", "fraction_001 fraction_002", "20200101_sim 20200301_week1"]
)
def test_numbered_scans_in_the_data_directory_are_one_patient(tmp_path, names):
    write_scan_directories(tmp_path / "smith", names)
    assert list_patients(tmp_path / "smith") == "smith smith"


def test_image_that_the_patient_pattern_misses_is_unusable(tmp_path):
    write_scan_directories(tmp_path, "a1 b")
    matched_case, missed_case = find_cases(tmp_path, patient_pattern=r"(a\d)/")
    assert matched_case.is_usable and not missed_case.is_usable
    assert missed_case.issues[0].code == "patient-pattern-mismatch"


@pytest.mark.parametrize("pattern", ["(", "[^/]+", "(a)(b)"])
def test_patient_pattern_requires_one_group(pattern):
    with raises_code("invalid-settings", match="patient_pattern"):
        SiteSettings.from_dict({"patient_pattern": pattern}, source_description="site.toml")


@pytest.mark.parametrize(
    ("images", "masks", "expected"),
    [
        pytest.param(
            "0000__A/CT_44711900/CT.nii 0000__A/PT_12345678/PT.nii 0001__A/CT_44711901/CT.nii "
            "0002__B/CT_44711902/CT.nii 0002__B/RTDOSE_12345679/RTDOSE.nii",
            "0000__A/RTSTRUCT_88022310/ROI__[Heart].nii 0002__B/SEG_88022311/Lung.nii",
            ["A CT Heart", "A CT", "B CT Lung"],
            id="med-imagetools",
        ),
        pytest.param(
            "HN-017_0000/CT_44711900/CT.nii HN-018_0001/CT_44711901/CT.nii",
            "HN-017_0000/RTSTRUCT_88022310/Heart.nii",
            ["HN-017 CT Heart", "HN-018 CT"],
            id="med-imagetools with a trailing sample number",
        ),
        pytest.param(
            "a.nii b.nii c.nii",
            "labels/final/a.nii labels/original/a.nii labels/original/b.nii",
            ["a CT label", "b CT", "c CT"],
            id="MONAI Label",
        ),
        pytest.param(
            "images/a.nii images/b.nii",
            "labels/a.nii labels/b_seg.nii",
            ["a CT label", "b CT label"],
            id="images and labels",
        ),
        pytest.param(
            "img/img01.nii img/img02.nii",
            "label/label01.nii label/label02.nii",
            ["img01 CT label", "img02 CT label"],
            id="images and labels with role prefixes",
        ),
        pytest.param(
            "images/a.nii images/b.nii",
            "labels/a/Heart.nii labels/a/Lung.nii labels/b/b_Heart.nii",
            ["a CT Heart Lung", "b CT Heart"],
            id="a label directory per image",
        ),
        pytest.param(
            "p1.nrrd p2_ct.nrrd p3.nrrd",
            "p1.seg.nrrd p2_mask.nrrd",
            ["p1 CT label", "p2 CT label", "p3 CT"],
            id="images and labels in one directory",
        ),
        pytest.param(
            "A1/images/20200101.nii A1/images/20200301.nii pt_2/images/a.nii pt_2/images/b.nii",
            "A1/labels/20200101.nii A1/labels/20200301.nii pt_2/labels/a.nii pt_2/labels/b.nii",
            ["A1 CT label"] * 2 + ["pt_2 CT label"] * 2,
            id="images and labels of one patient",
        ),
        pytest.param(
            "Task2/HN/2HNA001/ct.mha Task2/HN/2HNA001/cbct.mha Task2/AB/2ABB002/cbct.mha "
            "Task1/brain/1BA001/ct.nii Task1/brain/1BA001/mr.nii",
            "Task2/HN/2HNA001/mask.mha Task2/AB/2ABB002/mask.mha Task1/brain/1BA001/mask.nii",
            ["1BA001 CT", "2ABB002 CBCT", "2HNA001 CBCT", "2HNA001 CT"],
            id="SynthRAD",
        ),
        pytest.param(
            "sub-01/ses-a/anat/sub-01_ses-a_ct.nii sub-01/ses-a/anat/sub-01_ses-a_T1w.nii "
            "sub-01/ses-b/anat/sub-01_ses-b_ct.nii sub-02/anat/sub-02_ct.nii",
            "derivatives/manual/sub-01/ses-a/anat/sub-01_ses-a_label-Heart_mask.nii",
            ["sub-01 CT Heart", "sub-01 CT", "sub-02 CT"],
            id="BIDS",
        ),
        pytest.param(
            "set_1/case_01/case_01_IMG_CT.nrrd set_1/case_01/case_01_IMG_MR_T1.nrrd "
            "p2_week1/p2_week1_ct.nii",
            "set_1/case_01/case_01_Heart.nrrd p2_week1/p2_week1_Lung.nii",
            ["case_01 CT Heart", "p2 CT Lung"],
            id="file names that repeat the directory",
        ),
    ],
)
def test_tool_layout_gives_patients_and_structures(tmp_path, images, masks, expected):
    write_volume_layout(tmp_path, images, masks)
    assert describe_cases(tmp_path) == expected


def test_monai_label_datastore_names_the_labels(tmp_path):
    write_volume_layout(tmp_path, "a.nii.gz")
    label_map = make_organ_mask()
    label_map[5, 7:9, 7:9] = 2
    write_test_volume(label_map, tmp_path / "labels/final/a.nii.gz")
    label_info = [{"name": "Heart", "idx": 1}, {"name": "Lung", "idx": 2}]
    datastore = {"objects": {"a": {"labels": {"final": {"info": {"label_info": label_info}}}}}}
    (tmp_path / "datastore_v2.json").write_text(json.dumps(datastore))
    [case] = find_cases(tmp_path)
    masks = case.scan.read_masks(case.scan.structures)
    assert {name: mask.voxel_count for name, mask in masks.items()} == {"Heart": 31, "Lung": 4}


@pytest.mark.parametrize("stem", ["ct", "Head_20200131120000_3"])
@pytest.mark.parametrize("suffixes", [["_Tilt_1"], ["_Eq_1"], ["_Tilt_1", "_Tilt_Eq_1"]])
def test_most_corrected_dcm2niix_output_is_the_image(tmp_path, stem, suffixes):
    images = " ".join(f"p1/{stem}{suffix}.nii" for suffix in ("", *suffixes))
    write_volume_layout(tmp_path, images, "p1/Heart.nii")
    [case] = find_cases(tmp_path)
    assert [path.name for path in case.scan.files] == [f"{stem}{suffixes[-1]}.nii", "Heart.nii"]


@pytest.mark.parametrize(
    ("directory", "expected_position"),
    [
        ("Capronetti", "supine"),
        ("p1_prone", "prone"),
        ("Prone07", "prone"),
        ("A7_prone_pad/supine", "supine"),
    ],
)
def test_position_of_a_volume_comes_from_a_whole_word(tmp_path, directory, expected_position):
    write_scan_directories(tmp_path, directory)
    assert [case.position for case in find_cases(tmp_path)] == [expected_position]
