import shutil

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.data.dicom.rasterization import ScanlineCrossings
from fedrt.client.data.dicom.rtstruct_writer import trace_polygons
from fedrt.client.data.geometry import EMPTY_MASK, Mask, VoxelGrid
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from tests.client.data.dicom.exports import (
    ORIENTATIONS,
    CtSeriesFixture,
    compute_voxel_positions_mm,
    edit_dicom_file,
    find_single_case,
    list_issue_codes,
    make_tilted_orientation,
    read_dense_mask,
)
from tests.client.data.dicom.oracles import iter_plastimatch_masks, list_dciodvfy_errors
from tests.errors import raises_code

MODEL_NAME = "multi-site 1a2b3c"


def make_edge_case_voxels(shape):
    """Make holes, an island in a hole, and isolated, diagonal and border voxels."""
    voxels = np.zeros(shape, bool)
    voxels[:2, 2:20, 3:25] = True
    voxels[:2, 5:15, 6:14] = False
    voxels[0, 9, 9] = True
    voxels[2] = np.random.default_rng(0).random(shape[1:]) < 0.65
    voxels[3, 0, -1] = voxels[3, 7, 7] = voxels[3, 8, 8] = True
    return voxels


def write_prediction(directory, voxels=None, name="Box", **dicom_settings):
    scan = find_single_case(directory / "ct", **dicom_settings).scan
    voxels = make_edge_case_voxels(scan.grid.shape) if voxels is None else voxels
    masks = {name: Mask.from_dense(voxels), "Missed": EMPTY_MASK}
    (path,) = scan.write_masks(masks, directory / "out", model_name=MODEL_NAME)
    return path, voxels


def read_contours(path):
    return pydicom.dcmread(path).ROIContourSequence[0].ContourSequence


@given(seed=st.integers(0, 10**6), density=st.floats(0.2, 0.95), use_keyholes=st.booleans())
def test_tracing_then_filling_reproduces_pixels(seed, density, use_keyholes):
    pixels = np.random.default_rng(seed).random((1, 14, 17)) < density
    polygons = list(trace_polygons(pixels[0], use_keyholes=use_keyholes))
    crossings = ScanlineCrossings.from_polygons(polygons, [0] * len(polygons), pixels.shape)
    assert (crossings.fill_mask().to_dense(pixels.shape) == pixels).all()
    assert min(map(len, polygons)) >= 3 and crossings.count_crossed_slices() == 0


@pytest.mark.parametrize("holes", ["keyhole", "nested"])
@pytest.mark.parametrize("position", ORIENTATIONS)
def test_masks_round_trip_exactly(tmp_path, position, holes):
    ct = CtSeriesFixture(
        tmp_path / "ct", orientation=ORIENTATIONS[position], pixel_spacing_mm=(0.8, 1.171875)
    )
    path, voxels = write_prediction(tmp_path, holes=holes)
    case = find_single_case(tmp_path)
    assert (read_dense_mask(case) == voxels).all()
    assert list(case.scan.read_masks(case.scan.structures)) == ["Box"]

    assert list_dciodvfy_errors(path) == []
    plastimatch_masks = dict(
        iter_plastimatch_masks(path, ct.directory, case.scan.grid, tmp_path / "plastimatch_masks")
    )
    assert (plastimatch_masks["Box"] == voxels).all()


@pytest.mark.parametrize(
    ("holes", "kind", "count"),
    [
        ("keyhole", "CLOSED_PLANAR", 1),
        ("nested", "CLOSED_PLANAR", 2),
        ("xor", "CLOSEDPLANAR_XOR", 2),
    ],
)
def test_holes_setting_selects_hole_encoding(tmp_path, holes, kind, count):
    ring = (
        make_edge_case_voxels(CtSeriesFixture(tmp_path / "ct").hu.shape)
        & (np.arange(6) == 1)[:, None, None]
    )
    path, _ = write_prediction(tmp_path, ring, holes=holes)
    assert [contour.ContourGeometricType for contour in read_contours(path)] == [kind] * count
    assert (read_dense_mask(find_single_case(tmp_path)) == ring).all()


def test_polygon_area_matches_mask_area(tmp_path):
    voxels = np.zeros(CtSeriesFixture(tmp_path / "ct").hu.shape, bool)
    voxels[1, 4:14, 5:25] = True
    (contour,) = read_contours(write_prediction(tmp_path, voxels)[0])
    x, y, _ = np.reshape(contour.ContourData, (-1, 3)).T
    assert abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 == 10 * 20 - 4 / 8  # cut corners


@pytest.mark.parametrize("orientation", [ORIENTATIONS["FFP"], make_tilted_orientation(20)])
def test_contours_lie_on_source_slices(tmp_path, orientation):
    ct = CtSeriesFixture(
        tmp_path / "ct", orientation=orientation, depths_mm=(0, 5, 10, 13, 16, 19, 24, 29)
    )
    scan = find_single_case(ct.directory).scan
    voxels = scan.read_hu() > 20
    path, _ = write_prediction(tmp_path, voxels)
    assert (read_dense_mask(find_single_case(tmp_path)) == voxels).all()

    normal, contoured_slices = np.cross(orientation[:3], orientation[3:]), set()
    for contour in read_contours(path):
        contoured_slices.add(
            z := ct.instance_uids.index(contour.ContourImageSequence[0].ReferencedSOPInstanceUID)
        )
        heights_mm = (np.reshape(contour.ContourData, (-1, 3)) - ct.points_mm[z, 0, 0]) @ normal
        assert np.abs(heights_mm).max() < 1e-3
        assert max(len(number.original_string) for number in contour.ContourData) <= 16
    assert len(contoured_slices) == 8


def test_prediction_has_new_uids_and_is_marked_automatic(tmp_path):
    ct = CtSeriesFixture(tmp_path / "ct")
    path, _ = write_prediction(tmp_path, name="Vescica", roi_types={"vescica": "avoidance"})
    dataset, source = pydicom.dcmread(path), pydicom.dcmread(ct.paths[0])

    assert dataset.file_meta.TransferSyntaxUID.is_implicit_VR
    assert (dataset.PatientID, dataset.StudyInstanceUID) == ("P1", source.StudyInstanceUID)
    assert not {dataset.SOPInstanceUID, dataset.SeriesInstanceUID} & {
        ct.series_uid,
        *ct.instance_uids,
    }
    (frame,) = dataset.ReferencedFrameOfReferenceSequence
    assert frame.FrameOfReferenceUID == ct.frame_uid
    assert (dataset.ApprovalStatus, dataset.StructureSetName) == ("UNAPPROVED", MODEL_NAME)
    assert [
        (roi.ROIName, roi.ROIGenerationAlgorithm, roi.ReferencedFrameOfReferenceUID)
        for roi in dataset.StructureSetROISequence
    ] == [("Vescica", "AUTOMATIC", ct.frame_uid), ("Missed", "AUTOMATIC", ct.frame_uid)]
    assert [
        observation.RTROIInterpretedType for observation in dataset.RTROIObservationsSequence
    ] == [
        "AVOIDANCE",
        "ORGAN",
    ]
    assert "predicted-structures" in list_issue_codes(find_single_case(tmp_path))

    original_bytes = path.read_bytes()
    with raises_code("output-exists"):
        write_prediction(tmp_path)
    assert path.read_bytes() == original_bytes
    shutil.rmtree(path.parent)
    assert pydicom.dcmread(write_prediction(tmp_path)[0]).SOPInstanceUID != dataset.SOPInstanceUID


@pytest.mark.parametrize(
    ("charset", "patient_name", "structure", "expected_charset"),
    [
        ("ISO_IR 101", "Łódź^Żaneta", "Pęcherz", "ISO_IR 101"),
        ("ISO_IR 100", "Müller^Jörg", "Pęcherz", "ISO_IR 192"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "膀胱", ["", "ISO 2022 IR 87"]),
        (None, "Plain^Name", "Hüftkopf", "ISO_IR 192"),
        ("ISO_IR 6", "Plain^Name", "Hüftkopf", "ISO_IR 192"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "Hüftkopf", "ISO_IR 192"),
        ("ISO_IR 100", "Müller^Jörg", "Hüftkopf", "ISO_IR 100"),
    ],
)
def test_character_set_is_kept_if_it_encodes_names(
    tmp_path, charset, patient_name, structure, expected_charset
):
    CtSeriesFixture(
        tmp_path / "ct", attributes={"SpecificCharacterSet": charset, "PatientName": patient_name}
    )
    dataset = pydicom.dcmread(write_prediction(tmp_path, name=structure)[0])
    assert (dataset.SpecificCharacterSet, str(dataset.PatientName)) == (
        expected_charset,
        patient_name,
    )
    assert dataset.StructureSetROISequence[0].ROIName == structure
    assert find_single_case(tmp_path).scan.structures[0] == structure


@pytest.mark.parametrize("name", ["a\\b", "x" * 65])
def test_invalid_roi_name_is_rejected(tmp_path, name):
    CtSeriesFixture(tmp_path / "ct")
    with raises_code("invalid-structure-name"):
        write_prediction(tmp_path, name=name)


def test_missing_frame_of_reference_is_rejected(tmp_path):
    for path in CtSeriesFixture(tmp_path / "ct").paths:
        edit_dicom_file(path, FrameOfReferenceUID=None)
    with raises_code("missing-uid"):
        write_prediction(tmp_path)


@pytest.mark.parametrize("modality", ["CT", "CBCT"])
def test_phantom_case_is_exact_deterministic_and_labeled(tmp_path, modality):
    grid = VoxelGrid.from_spacing((5, 24, 30), (2.5, 0.9765625, 1.1))
    hu = np.random.default_rng(0).integers(-1024, 3000, grid.shape, "i2")
    masks = {"Hüftkopf": Mask.from_dense(make_edge_case_voxels(grid.shape))}
    for name, values in {"a": hu, "b": hu, "other": hu + 1}.items():
        write_dicom_case(values, masks, grid, tmp_path / name, patient="Ø 1", modality=modality)

    case = find_single_case(tmp_path / "a")
    assert (case.patient, case.modality, case.issues) == ("Ø 1", modality, ())
    np.testing.assert_allclose(
        compute_voxel_positions_mm(case.scan.grid), compute_voxel_positions_mm(grid), atol=1e-5
    )
    assert (case.scan.read_hu() == hu).all() and (
        read_dense_mask(case, "Hüftkopf") == make_edge_case_voxels(grid.shape)
    ).all()
    for path in case.scan.files:
        assert path.read_bytes() == (tmp_path / "b" / path.name).read_bytes()
    image, other_image = (
        pydicom.dcmread(tmp_path / name / "CT.0001.dcm") for name in ("a", "other")
    )
    assert image.ImageType[0] == "DERIVED" and "PHANTOM" in str(image.PatientName)
    assert image.SeriesInstanceUID != other_image.SeriesInstanceUID
    assert image.SOPInstanceUID != other_image.SOPInstanceUID
    assert (
        list_dciodvfy_errors(case.scan.files[0]) == list_dciodvfy_errors(case.scan.files[-1]) == []
    )


def test_newest_setting_prefers_manual_structure_set_to_prediction(tmp_path):
    CtSeriesFixture(tmp_path / "ct").write_structure_set({"Drawn": []}, StructureSetDate="20200101")
    write_prediction(tmp_path)
    assert find_single_case(tmp_path, structure_set="newest").scan.structures == ("Drawn",)
