"""Vendor-specific encodings that the strict parser must accept."""

import struct

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.fileset import FileSet

from tests.client.data.dicom.exports import (
    CtSeriesFixture,
    edit_dicom_file,
    find_export_cases,
    find_single_case,
    format_issues,
    list_issue_codes,
    make_box_contours,
    make_expected_box_mask,
    read_dense_mask,
)

SYNTAXES = [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian]
UNDEFINED_LENGTH = 0xFFFFFFFF
ITEM_END, SEQUENCE_END = b"\xfe\xff\x0d\xe0\0\0\0\0", b"\xfe\xff\xdd\xe0\0\0\0\0"


def encode_item(content, length=None):
    return struct.pack("<HHL", 0xFFFE, 0xE000, length or len(content)) + content


def assert_exact_read(directory, ct):
    case = find_single_case(directory)
    assert case.issues == ()
    np.testing.assert_array_equal(case.scan.read_hu(), ct.hu)
    np.testing.assert_array_equal(read_dense_mask(case), make_expected_box_mask(case.scan.grid))


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    ("vr", "content"),
    [
        (
            b"UN",
            encode_item(
                struct.pack("<HHL", 0x0009, 0x1002, 2) + b"ab" + ITEM_END, UNDEFINED_LENGTH
            ),
        ),
        (b"SQ", encode_item(b"") + encode_item(ITEM_END, UNDEFINED_LENGTH)),
        (b"SQ", b""),
        (b"OB", encode_item(b"") + encode_item(b"\xff\xd8\xff\xe0 a thumbnail")),
    ],
    ids=["unknown", "empty items", "no items", "fragments"],
)
def test_private_element_of_undefined_length_is_accepted(tmp_path, syntax, vr, content):
    ct = CtSeriesFixture(tmp_path, syntax=syntax)
    vr_bytes = b"" if syntax.is_implicit_VR else vr + b"\0\0"
    private_element = (
        b"\x09\0\x01\x10" + vr_bytes + struct.pack("<L", UNDEFINED_LENGTH) + content + SEQUENCE_END
    )
    name_tag = b"\x10\0\x10\0"
    for path in (*ct.paths, ct.write_structure_set({"Box": make_box_contours()})):
        path.write_bytes(path.read_bytes().replace(name_tag, private_element + name_tag, 1))
    assert_exact_read(tmp_path, ct)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_value_and_file_padding_is_accepted(tmp_path, syntax):
    trailing = {"DataSetTrailingPadding": bytes(126)}
    ct = CtSeriesFixture(tmp_path, syntax=syntax, attributes=trailing | {"NumberOfFrames": "01"})
    path = ct.write_structure_set({"Box": make_box_contours()}, **trailing)
    path.write_bytes(path.read_bytes().replace(b"Box ", b"Box\0").replace(b"NAR ", b"NAR\0"))
    assert_exact_read(tmp_path, ct)


@pytest.mark.filterwarnings("ignore:The value length")
def test_interpolated_planar_contours_are_read(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    ct.write_structure_set({"Box": make_box_contours()}, kind="INTERPOLATED_PLANAR")
    assert_exact_read(tmp_path, ct)


def test_dicomdir_file_set_is_read(tmp_path):
    required_attributes = {
        "StudyDate": "20200101",
        "StudyTime": "1200",
        "StudyID": "1",
        "SeriesNumber": 1,
    }
    ct = CtSeriesFixture(tmp_path / "loose", attributes=required_attributes)
    file_set = FileSet()
    for path in (
        *ct.paths,
        ct.write_structure_set(
            {"Box": make_box_contours()}, InstanceNumber=1, **required_attributes
        ),
    ):
        file_set.add(pydicom.dcmread(path))
    file_set.write(tmp_path / "disc")
    assert_exact_read(tmp_path / "disc", ct)


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"SOPClassUID": uid.MultiFrameTrueColorSecondaryCaptureImageStorage},
    ],
)
def test_localizer_and_secondary_capture_in_series_are_ignored(tmp_path, attributes):
    ct = CtSeriesFixture(tmp_path)
    ct.write_structure_set({"Box": make_box_contours()})
    extra = CtSeriesFixture(
        tmp_path / "extra", depths_mm=(0,), orientation=(1, 0, 0, 0, 0, -1), shape=(8, 8)
    )
    edit_dicom_file(extra.paths[0], SOPInstanceUID=ct.make_uid("extra"), **attributes)
    assert_exact_read(tmp_path, ct)


@pytest.mark.parametrize(
    ("rescale_type", "is_usable"),
    [("HU", True), ("US", True), ("MGML", False), ("HU_MOD", False), ("mg/cm3", False)],
)
def test_non_hu_rescale_type_is_rejected(tmp_path, rescale_type, is_usable):
    CtSeriesFixture(tmp_path, attributes={"RescaleType": rescale_type})
    case = find_single_case(tmp_path)
    assert case.is_usable == is_usable == (rescale_type not in format_issues(case))


@pytest.mark.parametrize(
    ("attributes", "codes"),
    [
        ({"ImageType": ["DERIVED", "PRIMARY", "PERFUSION", "RCBF"]}, ["not-hounsfield-units"]),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "SUBTRACTION"]}, ["not-hounsfield-units"]),
        (
            {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "EFF_ATOMIC_NUM"]},
            ["not-hounsfield-units"],
        ),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "PERFUSION", "NONE"]}, []),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "VMI"]}, []),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MEAN"]}, []),
        ({"Modality": "MR"}, ["missing-ct"]),
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.4"}, ["missing-ct"]),
        ({"LossyImageCompression": "01"}, ["lossy-compression"]),
        ({"LossyImageCompression": "00"}, []),
    ],
)
def test_header_declares_what_the_values_are(tmp_path, attributes, codes):
    CtSeriesFixture(tmp_path, attributes=attributes)
    assert list_issue_codes(find_single_case(tmp_path)) == codes


@pytest.mark.parametrize(("patient_position", "position"), [("FFP", "prone"), ("HFS", "supine")])
def test_patient_position_overrides_image_orientation(tmp_path_factory, patient_position, position):
    ct = CtSeriesFixture(
        tmp_path_factory.mktemp("scan"), attributes={"PatientPosition": patient_position}
    )
    assert find_single_case(ct.directory).position == position


def test_caret_in_korean_roi_name_does_not_reset_character_set(tmp_path):
    name = "방광^왼쪽"
    CtSeriesFixture(tmp_path).write_structure_set(
        {name: make_box_contours()}, SpecificCharacterSet=["", "ISO 2022 IR 149"]
    )
    assert find_single_case(tmp_path).scan.structures == (name,)


def test_directory_patient_without_ct_is_listed(tmp_path):
    CtSeriesFixture(tmp_path / "A", attributes={"PatientID": ""})
    mr_attributes = {"PatientID": "", "Modality": "MR", "SOPClassUID": uid.MRImageStorage}
    CtSeriesFixture(tmp_path / "B", "B", attributes=mr_attributes)
    assert [
        (case.patient, case.is_usable) for case in find_export_cases(tmp_path, patient_id="folder")
    ] == [
        ("A", True),
        ("B", False),
    ]
