"""NIfTI, NRRD and MHA masks beside a DICOM CT."""

import numpy as np
import pytest
import SimpleITK as sitk

from fedrt.client.data.discovery import find_cases
from tests.client.data.dicom.exports import (
    CtSeriesFixture,
    list_issue_codes,
    make_box_contours,
    make_expected_box_mask,
    read_dense_mask,
)
from tests.errors import raises_code

VOXELS = np.random.default_rng(0).random((6, 32, 40)) < 0.1


def write_image(ct, path, voxels=VOXELS, dtype="u1", orientation="LPS"):
    image = sitk.GetImageFromArray(voxels.astype(dtype))
    image.CopyInformation(sitk.ReadImage(ct.paths))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), path)


@pytest.mark.parametrize(
    ("path", "dtype", "orientation"),
    [
        ("P1/segmentations/Box.nii.gz", "u1", "RAS"),
        ("P1/Box.nrrd", "i2", "SPL"),
        ("P1/dicom/mask_Box.nii", "f4", "LPS"),
        ("labels/P1/Box.mha", "u1", "AIR"),
    ],
)
def test_mask_is_attached_on_any_axis_order(tmp_path, path, dtype, orientation):
    ct = CtSeriesFixture(tmp_path / "P1" / "dicom")
    CtSeriesFixture(tmp_path / "P2" / "dicom", "P2")
    write_image(ct, tmp_path / path, dtype=dtype, orientation=orientation)
    first, second = find_cases(tmp_path)
    assert (first.scan.structures, first.issues, second.scan.structures) == (("Box",), (), ())
    assert (read_dense_mask(first) == VOXELS).all() and tmp_path / path in first.scan.files


def test_masks_of_a_volume_image_are_not_attached(tmp_path):
    ct = CtSeriesFixture(tmp_path / "P1")
    write_image(ct, tmp_path / "P2" / "ct.nii.gz", ct.hu, "i2")
    write_image(ct, tmp_path / "P2" / "masks" / "Box.nii.gz")
    assert [case.scan.structures for case in find_cases(tmp_path)] == [(), ("Box",)]


def test_dose_and_converted_image_are_not_masks(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    write_image(ct, tmp_path / "dose.nii.gz", dtype="f4")
    write_image(ct, tmp_path / "2_pelvis_3mm.nii.gz", ct.hu, "i2")
    assert [case.scan.structures for case in find_cases(tmp_path) if case.scan] == [()]


def test_rtstruct_takes_precedence_over_mask(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    ct.write_structure_set({"Box": make_box_contours()})
    write_image(ct, tmp_path / "box.nii.gz")
    write_image(ct, tmp_path / "Other.nii.gz")
    (case,) = find_cases(tmp_path)
    assert case.is_usable and case.scan.structures == ("Box", "Other")
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()


def test_grid_selects_among_scans(tmp_path):
    CtSeriesFixture(tmp_path, depths_mm=(0, 2, 4))
    write_image(CtSeriesFixture(tmp_path, name="b"), tmp_path / "Box.nii.gz")
    structures = {case.scan.grid.shape[0]: case.scan.structures for case in find_cases(tmp_path)}
    assert structures == {3: (), 6: ("Box",)}

    CtSeriesFixture(tmp_path, name="c")
    codes = sorted(map(list_issue_codes, find_cases(tmp_path)))
    assert codes == [[], ["ambiguous-series"], ["ambiguous-series"]]


def test_mask_on_another_grid_is_rejected(tmp_path):
    other = CtSeriesFixture(tmp_path / "other", pixel_spacing_mm=(2, 2))
    write_image(other, CtSeriesFixture(tmp_path / "data").directory / "Box.nii.gz")
    with raises_code("grid-mismatch"):
        read_dense_mask(find_cases(tmp_path / "data")[0])


def test_mask_of_patient_with_unreadable_ct_is_not_attached_to_another(tmp_path):
    CtSeriesFixture(tmp_path / "P1")
    ct = CtSeriesFixture(tmp_path / "P2", "P2")
    write_image(ct, tmp_path / "P2" / "Box.nii.gz")
    ct.paths[0].write_bytes(ct.paths[0].read_bytes()[:-100])
    assert [case.scan.structures for case in find_cases(tmp_path) if case.scan] == [()]
