from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

from fedrt.client.data.dicom.config import DicomConfig
from fedrt.client.data.dicom.registration import find_registration_matrix
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.dataset.cohort import Cohort
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from tests.client.data.dicom.cone_beams import (
    edit_series_files,
    read_frame_of_reference_uid,
    write_registration,
)
from tests.client.data.dicom.exports import (
    ORIENTATIONS,
    CtSeriesFixture,
    find_single_case,
    make_tilted_orientation,
)
from tests.client.data.dicom.oracles import list_dciodvfy_errors
from tests.errors import raises_code

GRID = VoxelGrid.from_spacing((6, 10, 12), (3, 1.5, 1))
HU = np.random.default_rng(0).integers(-1024, 3000, GRID.shape).astype(np.int16)
ROTATION = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
TRANSLATION = np.array([[1, 0, 0, 10], [0, 1, 0, 20], [0, 0, 1, 30], [0, 0, 0, 1.0]])


@pytest.fixture
def export_directory(tmp_path):
    write_dicom_case(HU, {}, GRID, tmp_path / "ct", patient="p1")
    write_dicom_case(HU // 2, {}, GRID, tmp_path / "cbct", patient="p1", modality="CBCT")
    return tmp_path


def find_usable_scans(directory, **dicom_settings):
    cases = find_cases(directory, dicom_config=DicomConfig(**dicom_settings))
    return [case.scan for case in sorted(cases, key=lambda case: case.modality) if case.is_usable]


def test_rigid_transform_is_identity_only_in_shared_frame(export_directory):
    cbct, ct = find_usable_scans(export_directory)
    assert cbct.find_rigid_transform(ct) is None
    edit_series_files(
        export_directory / "cbct",
        FrameOfReferenceUID=read_frame_of_reference_uid(export_directory / "ct"),
    )
    cbct, ct = find_usable_scans(export_directory)
    assert np.array_equal(cbct.find_rigid_transform(ct), np.eye(4))


@pytest.mark.parametrize("reg_frame", ["ct", "cbct", "neither"])
def test_rigid_transform_is_read_from_reg_object_in_any_frame(export_directory, reg_frame):
    ct, cbct = (
        read_frame_of_reference_uid(export_directory / "ct"),
        read_frame_of_reference_uid(export_directory / "cbct"),
    )
    frame, matrices = {
        "ct": (ct, {ct: [np.eye(4)], cbct: [ROTATION, TRANSLATION]}),
        "cbct": (cbct, {ct: [np.linalg.inv(TRANSLATION), ROTATION.T]}),
        "neither": ("1.2.3", {cbct: [ROTATION], ct: [np.linalg.inv(TRANSLATION)]}),
    }[reg_frame]
    write_registration(export_directory / "a.dcm", frame, matrices, date="20200202")
    write_registration(export_directory / "older.dcm", ct, {cbct: [ROTATION]})
    write_registration(export_directory / "other.dcm", ct, {"1.2.4": [ROTATION]}, date="20210101")
    write_registration(
        export_directory / "mirror.dcm", ct, {cbct: [np.diag([-1, 1, 1, 1])]}, date="20210101"
    )
    cbct, ct = find_usable_scans(export_directory)
    assert cbct.find_rigid_transform(ct) @ [1, 0, 0, 1] == pytest.approx([10, 21, 30, 1])
    assert ct.find_rigid_transform(cbct) @ [10, 21, 30, 1] == pytest.approx([1, 0, 0, 1])
    assert export_directory / "a.dcm" in cbct.files


def test_new_reg_object_changes_cohort(export_directory):
    before = Cohort.from_cases(find_cases(export_directory))
    write_registration(
        export_directory / "a.dcm",
        read_frame_of_reference_uid(export_directory / "ct"),
        {read_frame_of_reference_uid(export_directory / "cbct"): [TRANSLATION]},
    )
    after = Cohort.from_cases(find_cases(export_directory), before)
    changed_scans = [
        new
        for old, new in zip(before.scans, after.scans, strict=True)
        if old.content_digest != new.content_digest
    ]
    assert [scan.modality for scan in changed_scans] == ["CBCT"]


def test_synthetic_ct_keeps_all_slices_of_long_scan_with_gap(tmp_path):
    source = CtSeriesFixture(
        tmp_path, depths_mm=tuple(np.delete(np.arange(220.0), 20)), shape=(4, 4)
    )
    scan = find_single_case(tmp_path).scan
    paths = scan.write_synthetic_ct(scan.read_hu(), tmp_path / "out", model_name="m")
    assert np.array_equal([dcmread(path).pixel_array for path in paths], source.stored_values)


def test_real_reg_object_yields_matrix(real_data):
    (path,) = real_data("phantom-eclipse-holes").glob("RE*")
    frames = [
        registration.FrameOfReferenceUID for registration in dcmread(path).RegistrationSequence
    ]
    assert len(set(frames)) == 2 and find_registration_matrix(*frames, [path]).shape == (4, 4)


def test_deformed_ct_is_selected_by_setting_and_linked_by_frame(export_directory):
    shorter_grid = replace(
        GRID, shape=(4, 10, 12), origin_mm=GRID.origin_mm + 2 * GRID.axis_vectors_mm[0]
    )
    write_dicom_case(HU[2:], {}, shorter_grid, export_directory / "dct", patient="p1")
    edit_series_files(export_directory / "dct", SeriesDescription="CT DEFORMED to CBCT")
    cases = find_cases(export_directory, dicom_config=DicomConfig(reference="deformed"))
    (unused_case,) = [case for case in cases if not case.is_usable]
    (issue,) = unused_case.issues
    assert issue.code == "unmatched-reference" and "0 CBCT" in issue.message

    edit_series_files(
        export_directory / "dct",
        FrameOfReferenceUID=read_frame_of_reference_uid(export_directory / "cbct"),
    )
    cbct, ct = find_usable_scans(export_directory, reference="deformed")
    reference = cbct.read_reference()
    assert np.array_equal(reference[2:], HU[2:]) and (reference[:2] == -1000).all()
    assert ct.read_reference() is None and set((export_directory / "dct").iterdir()) < set(
        cbct.files
    )


@pytest.mark.parametrize("model_name", ["pelvis 1", "骨盤 1"])
def test_synthetic_ct_is_new_series_of_same_patient(export_directory, model_name):
    edit_series_files(
        export_directory / "cbct", SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë"
    )
    cbct, _ = find_usable_scans(export_directory)
    paths = cbct.write_synthetic_ct(HU, export_directory / "out", model_name=model_name)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(paths)), HU)
    images, sources = ([dcmread(path) for path in files] for files in (paths, cbct.files))
    for image, source in zip(images, sources, strict=True):
        for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
            assert image[keyword].value == source[keyword].value
        assert image.ImageType[0] == "DERIVED" and model_name in image.DerivationDescription
        assert image.SpecificCharacterSet == (
            "ISO_IR 100" if model_name.isascii() else "ISO_IR 192"
        )
    assert len({image.SeriesInstanceUID for image in images + sources}) == 2
    assert len({image.SOPInstanceUID for image in images + sources}) == 12
    assert len(find_cases(export_directory)) == 2
    assert not list_dciodvfy_errors(paths[0])


def test_synthetic_ct_preserves_uneven_slice_positions(export_directory):
    (export_directory / "cbct/CT.0003.dcm").unlink()
    cbct, _ = find_usable_scans(export_directory)
    images = [
        dcmread(path)
        for path in cbct.write_synthetic_ct(
            cbct.read_hu(), export_directory / "out", model_name="m"
        )
    ]
    assert [image.ImagePositionPatient[2] for image in images] == [-7.5, -4.5, 1.5, 4.5, 7.5]
    assert np.array_equal([image.pixel_array for image in images], np.delete(HU // 2, 2, 0) + 1024)


@pytest.mark.parametrize(
    "orientation", [ORIENTATIONS["FFP"], ORIENTATIONS["HFDL"], make_tilted_orientation(12)]
)
def test_synthetic_ct_preserves_pixel_positions(tmp_path, orientation):
    rescale = {"RescaleSlope": 2, "RescaleIntercept": -2000}
    source = CtSeriesFixture(
        tmp_path, orientation=orientation, pixel_spacing_mm=(0.8, 1.2), attributes=rescale
    )
    scan = find_single_case(tmp_path).scan
    paths = scan.write_synthetic_ct(scan.read_hu(), tmp_path / "out", model_name="m")
    images = {image.ImagePositionPatient[2]: image for image in map(dcmread, paths)}
    for before in map(dcmread, source.paths):
        after = images[before.ImagePositionPatient[2]]
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
            assert after[keyword].value == before[keyword].value
        hu = after.pixel_array * after.RescaleSlope + after.RescaleIntercept
        assert np.array_equal(hu, before.pixel_array * 2 - 2000)


def test_synthetic_ct_keeps_lossy_compression_attributes(tmp_path):
    attributes = {"LossyImageCompression": "01", "LossyImageCompressionRatio": 8}
    CtSeriesFixture(tmp_path, attributes=attributes)
    scan = find_single_case(tmp_path).scan
    for image in map(
        dcmread, scan.write_synthetic_ct(scan.read_hu(), tmp_path / "out", model_name="m")
    ):
        assert {keyword: image.get(keyword) for keyword in attributes} == attributes


def test_synthetic_ct_is_written_atomically_without_overwriting(export_directory):
    cbct, _ = find_usable_scans(export_directory)
    *other_paths, last_path = cbct.write_synthetic_ct(HU, export_directory / "out", model_name="m")
    for path in other_paths:
        path.unlink()
    with raises_code("output-exists"):
        cbct.write_synthetic_ct(HU, export_directory / "out", model_name="m")
    assert list(last_path.parent.iterdir()) == [last_path]
    image = dcmread(cbct.files[3])
    del image.StudyInstanceUID
    image.save_as(cbct.files[3])
    with raises_code("missing-uid"):
        cbct.write_synthetic_ct(HU, export_directory / "new", model_name="m")
    cbct.files[3].unlink()
    with raises_code("unreadable-file", match=cbct.files[3].name):
        cbct.write_synthetic_ct(HU, export_directory / "new", model_name="m")
    assert not list(export_directory.glob("new/*"))


@pytest.mark.parametrize("name", ["pancreas-ct-cbct-mim", "catphan-varian-cbct"])
def test_synthetic_ct_of_real_cbct_is_valid(real_data, tmp_path, name):
    cbct = find_usable_scans(real_data(name))[0]
    paths = cbct.write_synthetic_ct(hu := cbct.read_hu(), tmp_path, model_name="m")
    image = sitk.ReadImage(paths)
    assert np.array_equal(sitk.GetArrayFromImage(image), hu)
    assert image.GetOrigin() == pytest.approx(cbct.grid.origin_mm)
    assert not list_dciodvfy_errors(paths[0])
