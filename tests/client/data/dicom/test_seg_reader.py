"""DICOM SEG, written by highdicom, which is also the reference reader."""

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes

from tests.client.data.dicom.exports import (
    ORIENTATIONS,
    CtSeriesFixture,
    edit_dicom_file,
    find_export_cases,
    find_single_case,
    list_issue_codes,
    make_box_contours,
    make_expected_box_mask,
    make_tilted_orientation,
    read_dense_mask,
)
from tests.errors import raises_code

highdicom = pytest.importorskip("highdicom")

SHAPE = (6, 31, 37)  # a frame of bits does not end on a byte boundary
PATIENT_KEYWORDS = (
    *("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
    "ReferringPhysicianName",
)


def make_ct(directory, **options):
    return CtSeriesFixture(
        directory, shape=SHAPE[1:], attributes=dict.fromkeys(PATIENT_KEYWORDS, ""), **options
    )


def make_segments(*, is_overlapping=True):
    """Return two random masks, stacked on the last axis. Some slices are empty."""
    segments = np.zeros((*SHAPE, 2), bool)
    segments[1:4, 5:20, 3:30] = np.random.default_rng(0).random((3, 15, 27, 2)) < 0.5
    segments[2, ..., 1] = False
    if not is_overlapping:
        segments[..., 1] &= ~segments[..., 0]
    return segments


def write_seg(ct, pixels, segmentation_type="BINARY", names=("A", "B"), file_name="seg", **options):
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Organ, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    seg = highdicom.seg.Segmentation(
        [pydicom.dcmread(path) for path in ct.paths],
        pixels,
        segmentation_type,
        descriptions,
        series_instance_uid=ct.make_uid(file_name),
        series_number=2,
        sop_instance_uid=ct.make_uid(file_name, "instance"),
        instance_number=1,
        manufacturer="Test",
        manufacturer_model_name="Test",
        software_versions="1",
        device_serial_number="1",
        **options,
    )
    seg.save_as(path := ct.directory / f"{file_name}.dcm")
    return path


def read_segments(directory):
    case = find_single_case(directory)
    assert case.is_usable
    return np.stack([read_dense_mask(case, name) for name in "AB"], axis=-1)


@pytest.mark.parametrize(
    ("segmentation_type", "syntax", "omit_empty_frames"),
    [
        ("BINARY", uid.ExplicitVRLittleEndian, True),
        ("BINARY", uid.ImplicitVRLittleEndian, False),
        ("FRACTIONAL", uid.ExplicitVRLittleEndian, True),
        ("FRACTIONAL", uid.JPEGLSLossless, True),
        ("LABELMAP", uid.ExplicitVRLittleEndian, False),
        ("LABELMAP", uid.JPEGLSLossless, True),
    ],
)
def test_segments_match_highdicom(tmp_path, segmentation_type, syntax, omit_empty_frames):
    ct = make_ct(tmp_path)
    segments = make_segments(is_overlapping=segmentation_type != "LABELMAP")
    pixels = np.where(segments, 0.51, 0.49) if segmentation_type == "FRACTIONAL" else segments
    path = write_seg(
        ct,
        pixels,
        segmentation_type,
        transfer_syntax_uid=syntax,
        omit_empty_frames=omit_empty_frames,
    )
    expected = highdicom.seg.segread(path).get_pixels_by_source_instance(
        ct.instance_uids, assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(expected >= 0.5, segments)
    np.testing.assert_array_equal(read_segments(tmp_path), segments)
    assert find_single_case(tmp_path).scan.structures == ("A", "B")


def test_deflated_binary_segments_are_read(tmp_path):
    dataset = pydicom.dcmread(path := write_seg(make_ct(tmp_path), make_segments()))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(path)
    np.testing.assert_array_equal(read_segments(tmp_path), make_segments())


@pytest.mark.parametrize(
    "options",
    [
        {"orientation": ORIENTATIONS["HFP"], "pixel_spacing_mm": (0.8, 1.2)},
        {"orientation": make_tilted_orientation(15)},
        {"depths_mm": (0, 2, 4, 10, 16, 22)},
    ],
)
def test_segments_follow_source_slices(tmp_path, options):
    write_seg(make_ct(tmp_path, **options), make_segments())
    source_indices = find_single_case(tmp_path).scan.stack.source_slice_indices
    np.testing.assert_array_equal(read_segments(tmp_path), make_segments()[source_indices])


def make_volume(ct, segments):
    affine = np.eye(4)
    affine[:3] = np.c_[[0, 0, 3], [0, 1, 0], [1, 0, 0], ct.points_mm[0, 0, 0]]
    return highdicom.Volume(
        segments,
        affine,
        "PATIENT",
        frame_of_reference_uid=ct.frame_uid,
        channels={"SegmentNumber": [1, 2]},
    )


@pytest.mark.parametrize("patient_orientation", ["FPL", "HAL", "FRA", "LHP", "PFR"])
def test_cropped_padded_and_reoriented_frames_are_aligned(tmp_path, patient_orientation):
    ct = make_ct(tmp_path)
    volume = make_volume(ct, make_segments())[1:, 2:, :33].pad([[0, 0], [0, 4], [0, 0]])
    write_seg(ct, volume.to_patient_orientation(patient_orientation))
    np.testing.assert_array_equal(read_segments(tmp_path), make_segments())


@pytest.mark.parametrize("box", [np.s_[1::2], np.s_[:, ::2]])
def test_resampled_segments_are_rejected(tmp_path, box):
    ct = make_ct(tmp_path)
    write_seg(ct, make_volume(ct, make_segments())[box])
    with raises_code("grid-mismatch"):
        read_segments(tmp_path)


def test_truncated_seg_is_reported(tmp_path):
    path = write_seg(make_ct(tmp_path), make_segments())
    path.write_bytes(path.read_bytes()[:-100])
    assert sorted(map(list_issue_codes, find_export_cases(tmp_path))) == [[], ["invalid-dicom"]]


def test_rtstruct_takes_precedence_over_seg(tmp_path):
    ct = make_ct(tmp_path)
    ct.write_structure_set({"Box": make_box_contours()})
    path = write_seg(ct, make_segments(), names=("BOX", "B"))
    case = find_single_case(tmp_path)
    assert case.is_usable and list_issue_codes(case) == ["superseded-structures"]
    assert case.scan.structures == ("Box", "B")
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()
    assert (read_dense_mask(case, "B") == make_segments()[..., 1]).all()

    edit_dicom_file(path, FrameOfReferenceUID="1.2.3")
    case = find_single_case(tmp_path)
    assert case.is_usable and case.scan.structures == ("Box",)


def test_several_segs_are_combined_unless_they_differ(tmp_path):
    ct, segments = make_ct(tmp_path), make_segments()
    write_seg(ct, segments[..., :1], names=("A",), file_name="first")
    write_seg(ct, segments, file_name="second")
    np.testing.assert_array_equal(read_segments(tmp_path), segments)

    write_seg(ct, segments[..., :1], names=("B",), file_name="third")
    case = find_single_case(tmp_path)
    assert not case.is_usable and list_issue_codes(case) == ["ambiguous-structure-set"]
