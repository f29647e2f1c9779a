"""A corrupt file yields the correct mask or an error: never a crash, a hang or a wrong mask."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from fedrt.client.data.dicom import rasterization
from fedrt.shared.errors import FedrtError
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
    write_dataset,
)
from tests.errors import raises_code

SYNTAXES = [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian]


@pytest.fixture(scope="module", params=["implicit", "explicit", "undefined-length"])
def exported_ct(request, tmp_path_factory):
    ct = CtSeriesFixture(
        tmp_path_factory.mktemp("export"), syntax=SYNTAXES[request.param == "explicit"]
    )
    dataset = ct.make_structure_set({"Box": make_box_contours()})
    for element in dataset.iterall():
        if element.VR == "SQ" and request.param == "undefined-length":
            element.is_undefined_length = True
            for item in element.value:
                item.is_undefined_length_sequence_item = True
    ct.paths.append(write_dataset(dataset, ct.directory / "rs.dcm", ct.syntax))
    assert classify_export(ct.directory) == "correct"
    return ct


def classify_export(directory):
    """Classify what training would read: "correct", "wrong", "unlabeled" or "rejected"."""
    cases = find_export_cases(directory)
    assert cases and all(case.is_usable or format_issues(case) for case in cases)
    for case in [case for case in cases if case.is_usable]:
        try:
            case.scan.read_hu()
            masks = case.scan.read_masks(case.scan.structures)
        except FedrtError as error:
            assert str(directory) in str(error)
            return "rejected"
        for mask in masks.values():
            is_correct = (
                mask.to_dense(case.scan.grid.shape) == make_expected_box_mask(case.scan.grid)
            ).all()
            return "correct" if is_correct else "wrong"
    return "unlabeled" if all(case.is_usable for case in cases) else "rejected"


def classify_modified_export(ct, path, modify_content):
    content = path.read_bytes()
    path.write_bytes(modify_content(content))
    try:
        return classify_export(ct.directory)
    finally:
        path.write_bytes(content)


def test_truncated_structure_set_is_rejected(exported_ct):
    path = exported_ct.paths[-1]
    lengths = range(0, path.stat().st_size, 6)
    assert {
        classify_modified_export(exported_ct, path, lambda content, length=length: content[:length])
        for length in lengths
    } == {"rejected"}


@given(fraction=st.floats(0, 0.999), z=st.integers(1, 4))
def test_truncated_slice_is_rejected(exported_ct, fraction, z):
    truncate_content = lambda content: content[: int(fraction**3 * len(content))]  # noqa: E731
    assert (
        classify_modified_export(exported_ct, exported_ct.paths[z], truncate_content) == "rejected"
    )


@settings(max_examples=150)
@given(
    file_index=st.sampled_from([3, -1, -1]),
    start=st.integers(0, 1900),
    length=st.integers(1, 64),
    corruption=st.sampled_from(["zeroed", "set", "lost", "repeated", "inverted"]),
)
def test_corrupt_byte_range_never_yields_wrong_mask(
    exported_ct, file_index, start, length, corruption
):
    def modify_content(content):
        part = content[start : start + length]
        replacement = {
            "zeroed": bytes(len(part)),
            "set": b"\xff" * len(part),
            "lost": b"",
            "repeated": part * 2,
            "inverted": bytes(byte ^ 0xFF for byte in part),
        }[corruption]
        return content[:start] + replacement + content[start + length :]

    assert (
        classify_modified_export(exported_ct, exported_ct.paths[file_index], modify_content)
        != "wrong"
    )


def test_corrupt_patient_does_not_affect_other_patients(tmp_path):
    for patient in "AB":
        path = CtSeriesFixture(tmp_path, patient, name=patient).write_structure_set(
            {"Box": make_box_contours()}, f"rs{patient}"
        )
    path.write_bytes(path.read_bytes()[:-20])
    (tmp_path / "lost.dcm").write_bytes(b"")
    assert [
        (case.is_usable, list_issue_codes(case).count("invalid-dicom"))
        for case in find_export_cases(tmp_path)
    ] == [
        (True, 0),
        (False, 1),
        (False, 1),
    ]


def test_contour_point_count_mismatch_is_rejected(tmp_path):
    dataset = CtSeriesFixture(tmp_path).make_structure_set({"Box": make_box_contours()})
    dataset.ROIContourSequence[0].ContourSequence[0].NumberOfContourPoints = 5
    write_dataset(dataset, tmp_path / "rs")
    with raises_code("contour-point-count-mismatch"):
        read_dense_mask(find_single_case(tmp_path))


def test_excessive_sequence_nesting_is_rejected(tmp_path):
    nesting_level = struct.pack("<HHLHHL", 8, 0x1140, 2**32 - 1, 0xFFFE, 0xE000, 2**32 - 1)
    (tmp_path / "deep").write_bytes(bytes(128) + b"DICM" + nesting_level * 5000)
    assert "32 deep" in format_issues(find_single_case(tmp_path))


def test_contours_over_crossing_limit_are_rejected(tmp_path, monkeypatch):
    CtSeriesFixture(tmp_path).write_structure_set({"Box": make_box_contours()})
    monkeypatch.setattr(rasterization, "MAX_CROSSINGS", 10)
    with raises_code("limit-exceeded", match="over 10 "):
        read_dense_mask(find_single_case(tmp_path))


@pytest.mark.parametrize("invalid_number", [b"1_01", b"\x0b0.1", b"nan "])
def test_python_only_float_syntax_is_rejected(tmp_path, invalid_number):
    path = CtSeriesFixture(tmp_path).write_structure_set({"Box": make_box_contours()})
    path.write_bytes(path.read_bytes().replace(b"10.1", invalid_number))
    with raises_code("invalid-contour-data"):
        read_dense_mask(find_single_case(tmp_path))


@pytest.mark.parametrize("roi_number", [3, 9], ids=["other-roi", "unknown-roi"])
def test_mismatched_roi_number_is_rejected(tmp_path, roi_number):
    dataset = CtSeriesFixture(tmp_path).make_structure_set(
        {"Empty": [], "Box": make_box_contours()}
    )
    dataset.ROIContourSequence[0].ReferencedROINumber = roi_number
    write_dataset(dataset, tmp_path / "rs")
    with raises_code("invalid-roi-number"):
        read_dense_mask(find_single_case(tmp_path))


@pytest.mark.parametrize("sign", [1, -1])
def test_flipped_coordinate_sign_is_reported_as_spike(tmp_path, sign):
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    circle = np.column_stack([4 * np.cos(angles) - 14, 4 * np.sin(angles), np.full(40, 1.5)])
    circle[20, 0] *= sign
    CtSeriesFixture(tmp_path).write_structure_set({"Ball": [circle]})
    ((_, _, issues),) = find_single_case(tmp_path).scan.inspect_masks(["Ball"])
    assert [issue.code for issue in issues] == ["contour-spike"] * (sign < 0)


def test_high_bit_outside_stored_bits_is_rejected(tmp_path):
    edit_dicom_file(CtSeriesFixture(tmp_path).paths[2], BitsStored=8)
    assert "BitsStored=8" in format_issues(find_single_case(tmp_path))


def test_one_based_high_bit_is_accepted(tmp_path):
    ct = CtSeriesFixture(tmp_path, attributes={"HighBit": 16})
    np.testing.assert_array_equal(find_single_case(tmp_path).scan.read_hu(), ct.hu)


def test_structure_set_emptied_after_discovery_is_rejected(tmp_path):
    path = CtSeriesFixture(tmp_path).write_structure_set({"Box": make_box_contours()})
    case = find_single_case(tmp_path)
    edit_dicom_file(path, ROIContourSequence=None)
    with raises_code("file-changed"):
        read_dense_mask(case)


def test_invalid_slice_thickness_does_not_block_synthetic_ct(tmp_path):
    ct = CtSeriesFixture(tmp_path / "ct")
    ct.paths[0].write_bytes(ct.paths[0].read_bytes().replace(b"DS\x04\x003.0", b"DS\x04\x001e-"))
    assert (
        len(
            find_single_case(ct.directory).scan.write_synthetic_ct(
                ct.hu, tmp_path / "out", model_name="m"
            )
        )
        == 6
    )
