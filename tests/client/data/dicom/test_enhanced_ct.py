"""Enhanced CT, which stores all slices as frames of one file."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from fedrt.client.data.geometry import Mask
from tests.client.data.dicom.codecs import transcode_file
from tests.client.data.dicom.exports import (
    ORIENTATIONS,
    CtSeriesFixture,
    compute_voxel_positions_mm,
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
from tests.client.data.dicom.oracles import list_dciodvfy_errors

SHUFFLED_ORDER = [3, 0, 5, 1, 4, 2]


@pytest.mark.parametrize("position", ["HFS", "FFS", "HFDL"])
def test_shuffled_frames_match_classic_series(tmp_path, position):
    ct = CtSeriesFixture(tmp_path, orientation=ORIENTATIONS[position], pixel_spacing_mm=(0.8, 1.2))
    classic = find_single_case(tmp_path).scan
    hu = classic.read_hu()
    ct.convert_to_enhanced_ct(SHUFFLED_ORDER)
    ct.write_structure_set({"Box": make_box_contours()})
    case = find_single_case(tmp_path)
    assert case.issues == () and len(case.scan.files) == 2
    np.testing.assert_array_equal(case.scan.read_hu(), hu)
    np.testing.assert_array_equal(
        compute_voxel_positions_mm(case.scan.grid), compute_voxel_positions_mm(classic.grid)
    )
    np.testing.assert_array_equal(read_dense_mask(case), make_expected_box_mask(case.scan.grid))


def test_frame_positions_match_gdcm(tmp_path):
    image = sitk.ReadImage(
        CtSeriesFixture(tmp_path, pixel_spacing_mm=(0.8, 1.2)).convert_to_enhanced_ct()
    )
    last_mm = image.TransformIndexToPhysicalPoint([n - 1 for n in image.GetSize()])
    positions_mm = compute_voxel_positions_mm(find_single_case(tmp_path).scan.grid)
    np.testing.assert_allclose(
        [positions_mm[0, 0, 0], positions_mm[-1, -1, -1]], [image.GetOrigin(), last_mm]
    )


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEG2000Lossless])
def test_compressed_frames_decode_exactly(tmp_path, syntax):
    ct = CtSeriesFixture(tmp_path)
    dataset = pydicom.dcmread(path := ct.convert_to_enhanced_ct(SHUFFLED_ORDER))
    # Transcoding also rewrites the functional groups, so keep only the pixel data.
    transcode_file(path, syntax)
    compressed = pydicom.dcmread(path)
    dataset.file_meta, dataset["PixelData"] = compressed.file_meta, compressed["PixelData"]
    dataset.save_as(path)
    np.testing.assert_array_equal(find_single_case(tmp_path).scan.read_hu(), ct.hu)


def test_duplicate_file_is_ignored(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    shutil.copy(ct.convert_to_enhanced_ct(), tmp_path / "copy")
    np.testing.assert_array_equal(find_single_case(tmp_path).scan.read_hu(), ct.hu)


def test_split_slices_with_all_functional_groups_are_read_as_classic(tmp_path):
    enhanced = pydicom.dcmread(CtSeriesFixture(tmp_path / "whole").convert_to_enhanced_ct())
    ct = CtSeriesFixture(tmp_path / "split")
    for path in ct.paths:
        edit_dicom_file(
            path, PerFrameFunctionalGroupsSequence=enhanced.PerFrameFunctionalGroupsSequence
        )
    np.testing.assert_array_equal(find_single_case(ct.directory).scan.read_hu(), ct.hu)


def test_top_level_rescale_applies_to_all_frames(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    dataset = pydicom.dcmread(path := ct.convert_to_enhanced_ct())
    del dataset.PerFrameFunctionalGroupsSequence[0].PixelValueTransformationSequence
    dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
    dataset.save_as(path)
    np.testing.assert_array_equal(find_single_case(tmp_path).scan.read_hu(), ct.hu)


def test_structure_set_selects_phase_by_frame_number(tmp_path):
    ct = CtSeriesFixture(tmp_path, depths_mm=(0, 0, 3, 3, 6, 6))
    dataset = pydicom.dcmread(path := ct.convert_to_enhanced_ct())
    for index, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        group.FrameContentSequence = [make_dataset(TemporalPositionIndex=index % 2 + 1)]
    dataset.save_as(path)
    assert [case.scan.grid.shape[0] for case in find_export_cases(tmp_path)] == [3, 3]

    structure_set = ct.make_structure_set({"Box": make_box_contours((3,))})
    structure_set.ROIContourSequence[0].ContourSequence[0].ContourImageSequence = [
        make_dataset(ReferencedSOPInstanceUID=ct.instance_uids[0], ReferencedFrameNumber=4)
    ]
    write_dataset(structure_set, tmp_path / "rs")
    np.testing.assert_array_equal(find_single_case(tmp_path).scan.read_hu(), ct.hu[1::2])


def test_indistinguishable_phases_in_one_file_are_rejected(tmp_path):
    CtSeriesFixture(tmp_path, depths_mm=(0, 0, 3, 3, 6, 6)).convert_to_enhanced_ct()
    case = find_single_case(tmp_path)
    assert not case.is_usable and list_issue_codes(case) == ["duplicate-slice-position"]


def test_frame_count_mismatch_is_rejected(tmp_path):
    edit_dicom_file(CtSeriesFixture(tmp_path).convert_to_enhanced_ct(), NumberOfFrames=5)
    case = find_single_case(tmp_path)
    assert not case.is_usable and list_issue_codes(case) == ["invalid-dicom"]
    assert "5 frames" in format_issues(case)


def test_predictions_reference_their_source_frames(tmp_path):
    ct = CtSeriesFixture(tmp_path / "ct")
    ct.convert_to_enhanced_ct(SHUFFLED_ORDER)
    scan = find_single_case(ct.directory).scan
    (path,) = scan.write_masks(
        {"Box": Mask.from_dense(make_expected_box_mask(scan.grid))}, ct.directory, model_name="m"
    )
    np.testing.assert_array_equal(
        read_dense_mask(find_single_case(ct.directory)), make_expected_box_mask(scan.grid)
    )
    for contour in pydicom.dcmread(path).ROIContourSequence[0].ContourSequence:
        (image,) = contour.ContourImageSequence
        assert image.ReferencedSOPClassUID == uid.EnhancedCTImageStorage
        assert (
            contour.ContourData[2] == ct.depths_mm[SHUFFLED_ORDER[image.ReferencedFrameNumber - 1]]
        )

    slices = scan.write_synthetic_ct(ct.hu, tmp_path / "synthetic", model_name="m")
    image = sitk.ReadImage(slices)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), ct.hu)
    np.testing.assert_allclose(image.GetOrigin(), ct.points_mm[0, 0, 0])
    assert list_dciodvfy_errors(path) == list_dciodvfy_errors(slices[0]) == []
