import shutil
import subprocess
import sys

import pytest
from pydicom import uid

from fedrt.client.config import SiteSettings
from fedrt.client.data.dicom import headers, parser
from fedrt.client.data.discovery import find_cases
from tests.client.data.dicom.exports import (
    CtSeriesFixture,
    edit_dicom_file,
    find_export_cases,
    find_single_case,
    format_issues,
    list_issue_codes,
    make_box_contours,
    make_dataset,
    make_expected_box_mask,
    read_dense_mask,
    write_dataset,
)
from tests.errors import raises_code


def get_referenced_series(dataset):
    frame = dataset.ReferencedFrameOfReferenceSequence[0]
    return frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence


def test_cases_are_found_regardless_of_file_layout(tmp_path):
    first, second = (
        CtSeriesFixture(tmp_path / "x" / "y"),
        CtSeriesFixture(tmp_path / "x" / "z", patient="P2"),
    )
    first.write_structure_set({"Box": make_box_contours()}).rename(tmp_path / "1.2.3.4")
    second.write_structure_set({"Other": make_box_contours()}).rename(first.directory / "notes.txt")
    first.paths[2].rename(second.directory / "IM0001")
    modality_by_sop_class = {
        uid.RTDoseStorage: "RTDOSE",
        uid.MRImageStorage: "MR",
        uid.RTPlanStorage: "RTPLAN",
    }
    for sop_class, modality in (
        modality_by_sop_class | {uid.SecondaryCaptureImageStorage: "CT"}
    ).items():
        edit_dicom_file(
            shutil.copy(first.paths[0], tmp_path / modality),
            SOPClassUID=sop_class,
            Modality=modality,
        )
    edit_dicom_file(
        shutil.copy(first.paths[0], tmp_path / "scout"),
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
    )
    for name, content in {"Thumbs.db": b"\xd0\xcf" * 200, "empty": b""}.items():
        (tmp_path / name).write_bytes(content)

    first_case, second_case = find_export_cases(tmp_path)
    assert (first_case.patient, first_case.scan.structures, first_case.issues) == (
        "P1",
        ("Box",),
        (),
    )
    assert (second_case.patient, second_case.scan.structures, second_case.issues) == (
        "P2",
        ("Other",),
        (),
    )
    assert (first_case.scan.read_hu() == first.hu).all() and (
        second_case.scan.read_hu() == second.hu
    ).all()
    assert (
        len(first_case.scan.files) == 7 and first_case.scan.files[2] == second.directory / "IM0001"
    )


def test_structure_sets_link_to_their_series_in_shared_frame(tmp_path):
    CtSeriesFixture(tmp_path).write_structure_set({"Planned": make_box_contours()})
    cbct_attributes = {"ManufacturerModelName": "Patient Verification"}
    CtSeriesFixture(tmp_path, name="b", attributes=cbct_attributes).write_structure_set(
        {"Daily": make_box_contours()}, "rs2"
    )
    cases = find_export_cases(tmp_path)
    assert {case.modality: case.scan.structures for case in cases} == {
        "CT": ("Planned",),
        "CBCT": ("Daily",),
    }
    assert len({case.label for case in cases}) == 2


def test_structure_set_of_missing_series_is_orphaned(tmp_path):
    CtSeriesFixture(tmp_path / "export")
    CtSeriesFixture(tmp_path / "lost", name="b").write_structure_set(
        {"Box": make_box_contours()}
    ).rename(tmp_path / "export" / "rs")
    scan, orphan = sorted(find_export_cases(tmp_path / "export"), key=lambda case: not case.scan)
    assert scan.scan.structures == ()
    assert not orphan.is_usable
    assert list_issue_codes(orphan) == ["orphan-structure-set"]
    assert "6 images" in format_issues(orphan) and "another series" in format_issues(orphan)


@pytest.mark.parametrize("missing_reference", ["images", "series", "everything", "renamed images"])
def test_missing_references_fall_back_to_frame_of_reference(tmp_path, missing_reference):
    dataset = CtSeriesFixture(tmp_path).make_structure_set({"Box": make_box_contours()})
    if missing_reference == "images":
        del get_referenced_series(dataset)[0].ContourImageSequence
    elif missing_reference == "series":
        del dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    elif missing_reference == "everything":
        del dataset.ReferencedFrameOfReferenceSequence
    else:
        get_referenced_series(dataset)[0].ContourImageSequence = [
            make_dataset(ReferencedSOPInstanceUID="1.2")
        ]
    write_dataset(dataset, tmp_path / "rs")
    case = find_single_case(tmp_path)
    assert (
        case.issues == ()
        and (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()
    )


def test_contour_references_disambiguate_multiple_series(tmp_path):
    first, second = (
        CtSeriesFixture(tmp_path),
        CtSeriesFixture(tmp_path, name="b", attributes={"SeriesDescription": "z"}),
    )
    dataset = first.make_structure_set({"Box": make_box_contours()})
    get_referenced_series(dataset).append(make_dataset(SeriesInstanceUID=second.series_uid))
    del get_referenced_series(dataset)[0].ContourImageSequence
    write_dataset(dataset, tmp_path / "rs")
    assert all(
        "ambiguous-series" in list_issue_codes(case) and not case.is_usable
        for case in find_export_cases(tmp_path)
    )

    contour = dataset.ROIContourSequence[0].ContourSequence[0]
    contour.ContourImageSequence = [make_dataset(ReferencedSOPInstanceUID=second.instance_uids[3])]
    write_dataset(dataset, tmp_path / "rs")
    assert [case.scan.structures for case in find_export_cases(tmp_path)] == [(), ("Box",)]


def test_rois_in_other_frame_are_excluded(tmp_path):
    dataset = CtSeriesFixture(tmp_path).make_structure_set(
        {"OnMR": make_box_contours(), "Box": make_box_contours()}
    )
    dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.2.3"
    write_dataset(dataset, tmp_path / "rs")
    assert find_single_case(tmp_path).scan.structures == ("Box",)


@pytest.mark.parametrize("code", ["patient-id-mismatch", "frame-of-reference-mismatch"])
def test_structure_set_mismatch_is_rejected(tmp_path, code):
    dataset = CtSeriesFixture(tmp_path).make_structure_set({"Box": make_box_contours()})
    if code == "patient-id-mismatch":
        dataset.PatientID = "P2"
    else:
        dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.2.3"
    write_dataset(dataset, tmp_path / "rs")
    case = find_single_case(tmp_path)
    assert not case.is_usable and list_issue_codes(case) == [code]
    assert case.scan.read_masks(["Box"]) == {}


@pytest.mark.parametrize(
    ("dicom_settings", "structures"),
    [
        ({}, None),
        ({"structure_set": "Newest"}, ("New", "Box")),
        ({"structure_set": "approved"}, ("Old", "Box")),
        ({"structure_set_label": "dr-2"}, ("New", "Box")),
        ({"structure_set_label": "nobody"}, ()),
    ],
)
def test_multiple_structure_sets_require_selection_setting(tmp_path, dicom_settings, structures):
    ct = CtSeriesFixture(tmp_path)
    ct.write_structure_set(
        {"Old": make_box_contours(), "Box": make_box_contours()},
        "Dr 1",
        StructureSetDate="20200101",
        ApprovalStatus="APPROVED",
    )
    ct.write_structure_set(
        {"New": make_box_contours(), "Box": make_box_contours((1.5,))},
        "Dr 2",
        StructureSetDate="20200102",
    )
    case = find_single_case(tmp_path, **dicom_settings)
    assert case.is_usable == (structures is not None)
    assert case.scan.structures == (structures or ())
    expected_code = "excluded-structure-set" if dicom_settings else "ambiguous-structure-set"
    assert list_issue_codes(case) == [expected_code]
    assert dicom_settings or "2 structure sets" in format_issues(case)


def test_multiple_structure_sets_are_ignored_without_study_structures(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    ct.write_structure_set({"Old": make_box_contours(), "Box": make_box_contours()}, "Dr 1")
    ct.write_structure_set({"New": make_box_contours(), "Box": make_box_contours((1.5,))}, "Dr 2")
    assert not find_cases(tmp_path)[0].is_usable
    assert find_cases(tmp_path, structures=())[0].is_usable


def test_disjoint_structure_sets_are_combined(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    body, box = make_box_contours(ct.depths_mm), make_box_contours()
    ct.write_structure_set({"Body": body, "Box": []}, "organs")
    reversed_body = [contour[::-1] for contour in body[::-1]]
    ct.write_structure_set({"BODY": reversed_body, "Box": box, "Target": box}, "targets")
    case = find_single_case(tmp_path)
    assert case.issues == () and case.scan.structures == ("Body", "Box", "Target")
    assert list(case.scan.read_masks(["Target", "Body", "Box"])) == ["Target", "Body", "Box"]
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()


def test_identical_structure_sets_with_different_uids_count_once(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    for name in ("first", "second"):
        ct.write_structure_set({"Box": make_box_contours()}, name)
    case = find_single_case(tmp_path)
    assert case.issues == () and case.scan.structures == ("Box",)


def test_prediction_is_not_combined_with_another_structure_set(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    ct.write_structure_set({"Box": make_box_contours()})
    ct.write_structure_set({"Other": make_box_contours()}, "fedrt automatic")
    assert list_issue_codes(find_single_case(tmp_path)) == ["ambiguous-structure-set"]


@pytest.mark.parametrize("has_own_set", [False, True])
def test_structure_set_without_references_prefers_ct_to_cbct(tmp_path, has_own_set):
    ct = CtSeriesFixture(tmp_path)
    CtSeriesFixture(tmp_path, name="b", attributes={"SeriesDescription": "CBCT"})
    dataset = ct.make_structure_set({"Box": make_box_contours()})
    del dataset.ReferencedFrameOfReferenceSequence
    write_dataset(dataset, tmp_path / "rs")
    if has_own_set:
        ct.write_structure_set({"Other": make_box_contours()}, "own")
    cases = {case.modality: case for case in find_export_cases(tmp_path)}
    assert cases["CT"].scan.structures == (() if has_own_set else ("Box",))
    assert cases["CT"].is_usable == cases["CBCT"].is_usable == (not has_own_set)


def test_duplicate_structure_set_needs_no_selection_setting(tmp_path):
    shutil.copy(
        CtSeriesFixture(tmp_path).write_structure_set({"Box": make_box_contours()}),
        tmp_path / "rs (copy).dcm",
    )
    assert find_single_case(tmp_path).issues == ()


@pytest.mark.parametrize(
    ("manufacturer", "model", "description", "dicom_settings", "modality"),
    [
        ("SIEMENS", "SOMATOM go.Sim", "Pelvis", {}, "CT"),
        ("Varian Medical Systems", "OBI Cone-beam CT", "", {}, "CBCT"),
        ("Varian Medical Systems", "ARIA RadOnc", "", {}, "CT"),
        ("ELEKTA", "XVI", "", {}, "CBCT"),
        ("Elekta", "Monaco", "", {}, "CT"),
        ("MIM", "", "kV_CBCT_3", {}, "CBCT"),
        ("Philips", "", "ABC BCT", {}, "CT"),
        ("Acme", "Ring 2", "", {"cbct": "ring-2"}, "CBCT"),
        ("ELEKTA", "XVI", "corrected", {"ct": ["Corrected"]}, "CT"),
    ],
)
def test_modality_is_inferred_from_equipment_and_description(
    tmp_path, manufacturer, model, description, dicom_settings, modality
):
    attributes = {
        "Manufacturer": manufacturer,
        "ManufacturerModelName": model,
        "SeriesDescription": description,
    }
    CtSeriesFixture(tmp_path, attributes=attributes)
    assert find_single_case(tmp_path, **dicom_settings).modality == modality


def test_scans_without_patient_id_are_not_merged(tmp_path):
    anonymous_options = {"attributes": {"PatientID": ""}}
    CtSeriesFixture(tmp_path / "ann" / "ct", "A", **anonymous_options).write_structure_set(
        {"Box": make_box_contours()}, PatientID=""
    )
    assert find_single_case(tmp_path).is_usable and find_single_case(tmp_path).scan.structures == (
        "Box",
    )

    CtSeriesFixture(tmp_path / "ann" / "later", "A2", **anonymous_options)
    CtSeriesFixture(tmp_path / "bob", "B", **anonymous_options)
    cases = find_export_cases(tmp_path)
    assert len({case.patient for case in cases}) == 3
    assert all(
        not case.is_usable and "missing-patient-id" in list_issue_codes(case) for case in cases
    )
    cases = find_export_cases(tmp_path, patient_id="folder")
    assert [(case.patient, case.issues) for case in cases] == [
        ("ann", ()),
        ("ann", ()),
        ("bob", ()),
    ]


def test_conflicting_patient_identity_is_reported(tmp_path):
    CtSeriesFixture(tmp_path)
    CtSeriesFixture(tmp_path, name="b", attributes={"PatientBirthDate": "19500101"})
    assert all(
        "conflicting-patient-identity" in list_issue_codes(case)
        for case in find_export_cases(tmp_path)
    )


def test_patients_without_ct_report_their_modality(tmp_path):
    mr_attributes = {"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}
    CtSeriesFixture(tmp_path / "1", attributes=mr_attributes).write_structure_set(
        {"Box": make_box_contours()}
    )
    CtSeriesFixture(tmp_path / "2", "P2", attributes=mr_attributes)
    first_case, second_case = find_export_cases(tmp_path)
    assert not first_case.is_usable and list_issue_codes(first_case) == ["non-ct-structure-set"]
    assert not second_case.is_usable and list_issue_codes(second_case) == ["missing-ct"]
    assert "MR" in format_issues(first_case) and "MR" in format_issues(second_case)


@pytest.mark.parametrize("charset", ["ISO_IR 101", "ISO_IR 192"])
def test_names_are_decoded_with_file_character_set(tmp_path, charset):
    text = {"SpecificCharacterSet": charset}
    CtSeriesFixture(tmp_path, "Łódź 1", attributes=text).write_structure_set(
        {"Pęcherz": make_box_contours()}, **text
    )
    case = find_single_case(tmp_path)
    assert (case.patient, list(case.scan.read_masks(["Pęcherz"]))) == ("Łódź 1", ["Pęcherz"])


@pytest.mark.parametrize(
    ("limit_name", "code"),
    [("MAX_ELEMENTS", "limit-exceeded"), ("MAX_READ_BYTES", "file-too-large")],
)
def test_header_limit_is_reported_with_its_code(tmp_path, monkeypatch, limit_name, code):
    CtSeriesFixture(tmp_path, syntax=uid.DeflatedExplicitVRLittleEndian)
    monkeypatch.setattr(parser, limit_name, 20)
    assert {issue.code for case in find_export_cases(tmp_path) for issue in case.issues} == {code}


def test_header_index_is_reused_until_file_changes(tmp_path, monkeypatch):
    data_directory, cache_directory = tmp_path / "data", tmp_path / "cache"
    ct = CtSeriesFixture(data_directory)
    ct.write_structure_set({"Box": make_box_contours()})
    (first,) = find_export_cases(data_directory, cache_directory)
    with monkeypatch.context() as patch:
        patch.setattr(headers, "read_dicom_header", lambda path: pytest.fail(f"{path} was read"))
        (second,) = find_export_cases(data_directory, cache_directory)
    assert (second.label, second.scan.files) == (first.label, first.scan.files)
    assert (second.scan.read_hu() == ct.hu).all() and (
        read_dense_mask(second) == read_dense_mask(first)
    ).all()
    assert (cache_directory / "headers").stat().st_mode & 0o777 == 0o700

    ct.write_structure_set({"Bax": make_box_contours()})
    assert find_export_cases(data_directory, cache_directory)[0].scan.structures == ("Bax",)
    next(cache_directory.glob("headers/*")).write_text('{"format": 1, "sta')
    assert find_export_cases(data_directory, cache_directory)[0].scan.structures == ("Bax",)


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ('holes = "keyhol"', "`keyhole`"),
        ('cbct = ""', "''"),
        ("interpolat = true", "`interpolate`"),
    ],
)
def test_invalid_dicom_setting_is_rejected(tmp_path, line, expected_text):
    (tmp_path / "site.toml").write_text(f"[dicom]\n{line}")
    with raises_code("invalid-settings", match=expected_text):
        SiteSettings.from_toml_file(tmp_path / "site.toml")


def test_config_module_does_not_import_numpy():
    code = "import sys, fedrt.client.data.dicom.config; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
