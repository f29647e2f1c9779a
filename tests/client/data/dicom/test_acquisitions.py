"""Several acquisitions, phases or stray images under one SeriesInstanceUID."""

import shutil

import numpy as np
import pytest

from tests.client.data.dicom.exports import (
    DEPTHS_MM,
    CtSeriesFixture,
    edit_dicom_file,
    find_export_cases,
    find_single_case,
    list_issue_codes,
    make_box_contours,
    make_dataset,
    make_expected_box_mask,
    read_dense_mask,
    write_dataset,
)

INTERLEAVED_DEPTHS_MM = tuple(depth_mm + 1.5 for depth_mm in DEPTHS_MM)


def add_acquisition(ct, attributes, name="b", **options):
    """Write more slices into the series of `ct`."""
    attributes = {"SeriesInstanceUID": ct.series_uid} | attributes
    return CtSeriesFixture(ct.directory, name=name, attributes=attributes, **options)


def read_images(directory):
    return {case.scan.read_hu().tobytes() for case in find_export_cases(directory)}


@pytest.mark.parametrize(
    "depths_mm", [DEPTHS_MM, INTERLEAVED_DEPTHS_MM, (-1.4, 1.6, 4.6, 7.6, 10.6), (200, 203, 206)]
)
@pytest.mark.parametrize(
    "attributes",
    [
        {"AcquisitionNumber": 2},
        {"TemporalPositionIdentifier": 2},
        {"ConvolutionKernel": "LUNG"},
        {"SeriesDescription": "50%"},
        {"AcquisitionTime": "101500"},
        {"PixelSpacing": [0.5, 0.5]},
    ],
    ids=lambda attributes: min(attributes),
)
def test_acquisitions_are_separate_scans(tmp_path, attributes, depths_mm):
    first = CtSeriesFixture(tmp_path)
    second = add_acquisition(first, attributes, depths_mm=depths_mm)
    cases = find_export_cases(tmp_path)
    assert [list_issue_codes(case) for case in cases] == [["multiple-acquisitions"]] * 2
    assert len({case.label for case in cases}) == 2
    assert read_images(tmp_path) == {first.hu.tobytes(), second.hu.tobytes()}


def test_phases_are_separated_by_instance_number(tmp_path):
    first = CtSeriesFixture(tmp_path)
    second = add_acquisition(first, {})
    for number, path in enumerate(first.paths + second.paths, 1):
        edit_dicom_file(path, InstanceNumber=number)
    assert read_images(tmp_path) == {first.hu.tobytes(), second.hu.tobytes()}


@pytest.mark.parametrize("depths_mm", [DEPTHS_MM, (0, 2, 4, 6, 12, 18, 24)])
@pytest.mark.parametrize("seed", range(3))
def test_single_acquisition_with_varying_attributes_is_one_scan(tmp_path, depths_mm, seed):
    ct, rng = CtSeriesFixture(tmp_path, depths_mm=depths_mm), np.random.default_rng(seed)
    expected_hu = find_single_case(tmp_path).scan.read_hu()
    for z, path in enumerate(ct.paths):
        edit_dicom_file(
            path,
            AcquisitionNumber=z // (seed + 1),  # an axial scan counts couch positions
            AcquisitionTime=f"1015{rng.integers(60):02}",
            InstanceNumber=int(rng.integers(1000)),
            KVP=100 if z == 2 else 120,
        )
    np.testing.assert_array_equal(find_single_case(tmp_path).scan.read_hu(), expected_hu)


@pytest.mark.parametrize("attributes", [{}, {"AcquisitionNumber": 2}])
@pytest.mark.parametrize("depths_mm", [DEPTHS_MM, tuple(z + 0.5 for z in DEPTHS_MM)])
def test_structure_set_selects_the_images_that_it_lists(tmp_path, attributes, depths_mm):
    ct = CtSeriesFixture(tmp_path, name="z")
    add_acquisition(ct, attributes, depths_mm=depths_mm)
    ct.write_structure_set({"Box": make_box_contours()})
    case = find_single_case(tmp_path)
    assert case.is_usable and list_issue_codes(case) == ["stray-images"]
    assert (case.scan.read_hu() == ct.hu).all()
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()


def test_contour_references_decide_if_structure_set_lists_all_phases(tmp_path):
    first = CtSeriesFixture(tmp_path)
    second = add_acquisition(first, {"AcquisitionNumber": 2})
    first.instance_uids += second.instance_uids
    dataset = first.make_structure_set({"Box": make_box_contours()})
    write_dataset(dataset, tmp_path / "rs")
    assert all("ambiguous-series" in list_issue_codes(case) for case in find_export_cases(tmp_path))

    dataset.ROIContourSequence[0].ContourSequence[0].ContourImageSequence = [
        make_dataset(ReferencedSOPInstanceUID=second.instance_uids[3])
    ]
    write_dataset(dataset, tmp_path / "rs")
    case = find_single_case(tmp_path)
    assert case.is_usable and (case.scan.read_hu() == second.hu).all()


def test_acquisitions_contoured_as_one_volume_stay_one_scan(tmp_path):
    first = CtSeriesFixture(tmp_path)
    second = add_acquisition(first, {"AcquisitionNumber": 2}, depths_mm=INTERLEAVED_DEPTHS_MM)
    first.instance_uids += second.instance_uids
    first.write_structure_set({"Box": make_box_contours((1.5, 3, 4.5))})
    assert find_single_case(tmp_path).scan.grid.shape[0] == 12


@pytest.mark.parametrize(
    ("attributes", "depths_mm"),
    [
        ({"AcquisitionNumber": 2}, (1.5, 1.5, 1.5, 1.5)),  # bolus tracking
        ({"AcquisitionNumber": 2}, (0.4,)),
        ({"AcquisitionNumber": 2}, (-300,)),
        ({"ImageType": ["DERIVED", "SECONDARY", "OTHER"]}, (0, 0)),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, (0,)),
        ({"FrameOfReferenceUID": "1.2.3"}, (1.5,)),
        ({"RescaleType": "MGML"}, (1.5,)),
        ({"Rows": 40, "Columns": 32}, (1.5,)),
    ],
)
def test_stray_images_are_ignored(tmp_path, attributes, depths_mm):
    ct = CtSeriesFixture(tmp_path, name="z")
    label = find_single_case(tmp_path).label
    add_acquisition(ct, attributes, depths_mm=depths_mm)
    case = find_single_case(tmp_path)
    assert case.label == label and list_issue_codes(case) == ["stray-images"]
    assert (case.scan.read_hu() == ct.hu).all()


def test_dose_report_without_geometry_is_ignored(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    report = add_acquisition(ct, {"ImageType": ["DERIVED", "SECONDARY"]}, depths_mm=(0,))
    edit_dicom_file(report.paths[0], ImagePositionPatient=None, ImageOrientationPatient=None)
    case = find_single_case(tmp_path)
    assert case.is_usable and (case.scan.read_hu() == ct.hu).all()


def test_copied_files_stay_with_their_acquisition(tmp_path):
    first = CtSeriesFixture(tmp_path / "export")
    second = add_acquisition(first, {"AcquisitionNumber": 2}, depths_mm=INTERLEAVED_DEPTHS_MM)
    shutil.copytree(first.directory, tmp_path / "copy")
    assert read_images(tmp_path) == {first.hu.tobytes(), second.hu.tobytes()}
