from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.io import write_volume
from fedrt.client.tasks.cbct_to_ct.field_of_view import normalize_cbct
from fedrt.client.tasks.cbct_to_ct.pairing import find_planning_ct
from fedrt.client.tasks.cbct_to_ct.registration.pipeline import (
    build_reference_ct,
    build_reference_from_deformed_ct,
    register_ct_to_cbct,
    validate_reference,
)
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from fedrt.simulations.phantoms.patients import make_phantom_pair
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES
from tests.client.data.dicom.cone_beams import read_frame_of_reference_uid, write_registration
from tests.client.tasks.cbct_to_ct.pairs import (
    compute_grid_points_mm,
    compute_registration_errors_mm,
    crop_central_slices,
    interpolate_hu,
    make_deformed_positions_mm,
    make_simulated_cbct,
)
from tests.errors import raises_code


@pytest.fixture(scope="module")
def pair():
    return make_phantom_pair(SITE_PROFILES[0], 2)


def make_deformed_cbct(hu, grid, slice_count=12, seed=11, **scanner):
    """Simulate a CBCT of a deformed CT, and return it with each voxel's true CT position."""
    cbct_grid = crop_central_slices(grid, slice_count)
    true_mm = make_deformed_positions_mm(cbct_grid, seed)
    return normalize_cbct(
        make_simulated_cbct(interpolate_hu(hu, grid, true_mm), cbct_grid, **scanner), cbct_grid
    ), true_mm


def build_reference_from_directory(data_directory):
    cases = find_cases(data_directory)
    (case,) = [case for case in cases if case.modality == "CBCT"]
    return build_reference_ct(case, cases, normalize_cbct(case.scan.read_hu(), case.scan.grid))


def write_pair(pair, data_directory, ct_names=("ct",)):
    for name in ct_names:
        write_volume(pair.ct.hu, pair.ct.grid, data_directory / "p1" / name / "ct.nii.gz")
    write_volume(pair.cbct.hu, pair.cbct.grid, data_directory / "p1/cbct-1/cbct.nii.gz")


@pytest.mark.parametrize(
    "scanner", [{"profile": "obi"}, {"profile": "xvi"}, {"profile": "obi", "field_mm": 250}]
)
def test_known_deformation_is_recovered_within_2_mm(pair, scanner):
    cbct, true_mm = make_deformed_cbct(pair.ct.hu, pair.ct.grid, **scanner)
    reference, transform = register_ct_to_cbct(pair.ct.hu, pair.ct.grid, cbct, np.eye(4))
    assert (
        compute_registration_errors_mm(transform.GetNthTransform(0), cbct, true_mm).mean() > 3
    )  # rigid registration alone is insufficient
    assert compute_registration_errors_mm(transform, cbct, true_mm).mean() < 2
    quality = validate_reference(reference, cbct).quality
    assert quality.correlation_before < quality.correlation_rigid < quality.correlation_after
    assert quality.folded == 0 and 5 < quality.largest_displacement_mm < 20


@pytest.mark.parametrize("initial_matrix", [None, np.eye(4)])
def test_search_finds_distant_ct_with_other_axis_order(pair, initial_matrix):
    cbct, true_mm = make_deformed_cbct(pair.ct.hu, pair.ct.grid, profile="obi")
    hu, grid, offset_mm = pair.ct.hu, pair.ct.grid, np.array([300, -150, 900])
    origin_mm = grid.origin_mm + (len(hu) - 1) * grid.axis_vectors_mm[0] + offset_mm
    permuted_grid = VoxelGrid(
        hu.T.shape, origin_mm, (grid.axis_vectors_mm * [[-1], [1], [1]])[::-1]
    )
    reference, transform = register_ct_to_cbct(
        hu[::-1].T.copy(), permuted_grid, cbct, initial_matrix
    )
    assert compute_registration_errors_mm(transform, cbct, true_mm + offset_mm).mean() < 2
    assert reference.quality.start == "search"


@pytest.mark.parametrize(
    ("shape", "axis_vectors_mm"),
    [
        pytest.param((12, 56, 80), [[0, 0, -6], [0, -6.5, 0], [5, 0, 0]], id="feet first, prone"),
        pytest.param((12, 70, 56), [[0, 0, 6], [5.5, 0, 0], [0, -6, 0]], id="on the side"),
        pytest.param((11, 60, 64), [[0, 0, 6], [0, 5.94, -0.84], [6, 0, 0]], id="tilted"),
    ],
)
def test_registration_supports_any_cbct_orientation(pair, shape, axis_vectors_mm):
    center_mm, axis_vectors_mm = (
        compute_grid_points_mm(pair.ct.grid).mean(axis=(0, 1, 2)),
        np.array(axis_vectors_mm, float),
    )
    grid = VoxelGrid(
        shape, center_mm - (np.array(shape) - 1) / 2 @ axis_vectors_mm, axis_vectors_mm
    )
    true_mm = make_deformed_positions_mm(grid, 11)
    true_hu = interpolate_hu(pair.ct.hu, pair.ct.grid, true_mm)
    cbct = normalize_cbct(make_simulated_cbct(true_hu, grid, "obi"), grid)
    reference, transform = register_ct_to_cbct(pair.ct.hu, pair.ct.grid, cbct, np.eye(4))
    assert compute_registration_errors_mm(transform, cbct, true_mm).mean() < 2
    assert np.abs(reference.hu - true_hu)[cbct.body_mask & reference.coverage_mask].mean() < 25


def test_short_ct_gives_partial_coverage_reproducibly(pair):
    cbct, true_mm = make_deformed_cbct(pair.ct.hu, pair.ct.grid, profile="obi")
    grid = replace(pair.ct.grid, shape=(10, *pair.ct.grid.shape[1:]))
    reference, repeated_reference = (
        register_ct_to_cbct(pair.ct.hu[:10], grid, cbct, np.eye(4))[0] for _ in range(2)
    )
    expected_coverage = true_mm[..., 2] < grid.origin_mm[2] + 9.5 * grid.spacing_mm[0]
    assert (
        np.mean((reference.coverage_mask == expected_coverage)[cbct.body_mask]) > 0.97
        and reference.quality.covered < 0.7
    )
    assert (reference.hu[~reference.coverage_mask] == -1000).all()
    assert (
        np.array_equal(reference.hu, repeated_reference.hu)
        and reference.quality == repeated_reference.quality
    )


def test_unrelated_or_empty_ct_is_rejected(pair):
    cbct = normalize_cbct(pair.cbct.hu, pair.cbct.grid)
    noise_hu = gaussian_filter(np.random.default_rng(0).normal(0, 2000, pair.ct.hu.shape), 1)
    reference, _ = register_ct_to_cbct(noise_hu.astype(np.int16), pair.ct.grid, cbct)
    with raises_code("registration-failed"):
        validate_reference(reference, cbct)
    with raises_code("no-body-found", match=r"\bCT\b"):
        register_ct_to_cbct(np.full_like(pair.ct.hu, -1000), pair.ct.grid, cbct)


def make_textured_ct(seed):
    """Make a CT whose outline and lungs are the same for every `seed`, but not its bones."""
    grid = VoxelGrid.from_spacing((20, 56, 64), (3.0, 3.0, 3.0))
    _, y, x = np.indices(grid.shape)
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=grid.shape), 1.2)
    hu = np.where(texture > 2 * texture.std(), 700, 30)
    hu[np.hypot(y - 24, np.abs(x - 32) - 12) < 7] = -800
    hu[np.hypot((y - 28) / 21, (x - 32) / 25) > 1] = -1000
    return hu.astype(np.int16), grid


def test_ct_of_another_patient_is_rejected_despite_high_correlation():
    hu, grid = make_textured_ct(0)
    cbct, _ = make_deformed_cbct(hu, grid)
    validate_reference(register_ct_to_cbct(hu, grid, cbct)[0], cbct)
    registered, _ = register_ct_to_cbct(*make_textured_ct(1), cbct)
    for reference in (registered, build_reference_from_deformed_ct(registered.hu, cbct)):
        assert reference.quality.correlation_after > 0.5
        with raises_code("registration-failed", match="another patient"):
            validate_reference(reference, cbct)


def test_hospital_reference_with_residual_error_is_accepted_unchanged():
    hu, grid = make_textured_ct(0)
    cbct = normalize_cbct(make_simulated_cbct(hu, grid), grid)
    shifted_hu = np.roll(hu, (1, 1), axis=(1, 2))  # by 4.2 mm
    reference = validate_reference(build_reference_from_deformed_ct(shifted_hu, cbct), cbct)
    assert np.array_equal(reference.hu, shifted_hu)


def test_reference_without_bone_has_no_bone_correlation():
    hu, grid = make_textured_ct(0)
    hu = hu.clip(max=30)
    cbct = normalize_cbct(make_simulated_cbct(hu, grid), grid)
    reference = validate_reference(build_reference_from_deformed_ct(hu, cbct), cbct)
    assert reference.quality.correlation_bone is None


@pytest.mark.parametrize("slice_count", [1, 5])
def test_too_few_slices_are_rejected(pair, slice_count):
    cbct = normalize_cbct(
        pair.cbct.hu[:slice_count], crop_central_slices(pair.cbct.grid, slice_count)
    )
    with raises_code("too-few-slices"):
        register_ct_to_cbct(pair.ct.hu, pair.ct.grid, cbct)


def test_registration_halves_error_of_planning_ct(pair, tmp_path):
    write_pair(pair, tmp_path)
    reference = build_reference_from_directory(tmp_path)
    initial_error = np.abs(pair.ct.hu[2:-2] - pair.reference_hu).mean()
    assert np.abs(reference.hu - pair.reference_hu).mean() < initial_error / 2


def test_hospital_reference_is_used_and_validated(pair, tmp_path):
    write_pair(pair, tmp_path, ct_names=())
    deformed_hu, path = pair.reference_hu.copy(), tmp_path / "p1/cbct-1/reference.nii.gz"
    deformed_hu[:3] = -1000
    write_volume(deformed_hu, pair.cbct.grid, path)
    reference = build_reference_from_directory(tmp_path)
    assert reference.quality.method == "hospital" and np.array_equal(reference.hu, deformed_hu)
    assert not reference.coverage_mask[:3].any() and reference.coverage_mask[3:].all()
    write_volume(np.roll(deformed_hu, 6, axis=1), pair.cbct.grid, path)
    with raises_code("registration-failed", match="correlate"):
        build_reference_from_directory(tmp_path)


def test_missing_ct_gives_no_reference_and_two_cts_are_ambiguous(pair, tmp_path):
    write_pair(pair, tmp_path, ct_names=())
    assert build_reference_from_directory(tmp_path) is None
    write_pair(pair, tmp_path, ct_names=("ct-1", "ct-2"))
    with raises_code("ambiguous-planning-ct", match="ct-1, ct-2"):
        build_reference_from_directory(tmp_path)


def test_reg_object_selects_ct_and_initial_alignment(pair, tmp_path):
    matrix = np.eye(4)
    matrix[:3, 3] = 200, -90, 400
    grid = replace(pair.ct.grid, origin_mm=pair.ct.grid.origin_mm + matrix[:3, 3])
    write_dicom_case(pair.ct.hu, {}, grid, tmp_path / "plan", patient="p1")
    write_dicom_case(pair.ct.hu, {}, pair.ct.grid, tmp_path / "other", patient="p1")
    write_dicom_case(
        pair.cbct.hu, {}, pair.cbct.grid, tmp_path / "cbct", patient="p1", modality="CBCT"
    )
    write_registration(
        tmp_path / "RE.dcm",
        read_frame_of_reference_uid(tmp_path / "plan"),
        {read_frame_of_reference_uid(tmp_path / "cbct"): [matrix]},
    )
    cases = find_cases(tmp_path)
    cbct = next(case for case in cases if case.modality == "CBCT")
    assert find_planning_ct(cbct, cases).scan.files[0].parent.name == "plan"
    assert build_reference_from_directory(tmp_path).quality.start == "REG object"


@pytest.mark.slow
def test_known_deformation_of_real_ct_is_recovered(real_data):
    (case,) = find_cases(real_data("pelvis-male-raystation"))
    hu, grid = case.scan.read_hu(), case.scan.grid
    cbct, true_mm = make_deformed_cbct(hu, grid, slice_count=40)
    assert (
        compute_registration_errors_mm(register_ct_to_cbct(hu, grid, cbct)[1], cbct, true_mm).mean()
        < 2
    )


@pytest.mark.slow
def test_real_ct_of_another_patient_is_rejected(real_data):
    scan, other_scan = (
        find_cases(real_data("headneck-openkbp") / patient)[0].scan
        for patient in ("pt_100", "pt_10")
    )
    cbct, _ = make_deformed_cbct(scan.read_hu(), scan.grid, slice_count=37, seed=2)
    validate_reference(register_ct_to_cbct(scan.read_hu(), scan.grid, cbct)[0], cbct)
    reference, _ = register_ct_to_cbct(other_scan.read_hu(), other_scan.grid, cbct)
    with raises_code("registration-failed", match="another patient"):
        validate_reference(reference, cbct)


@pytest.mark.slow
def test_real_pair_registers_without_folding(real_data):
    quality = build_reference_from_directory(real_data("pancreas-ct-cbct-mim")).quality
    assert quality.correlation_after > 3 * quality.correlation_before
    assert 0.6 < quality.covered < 0.75 and quality.folded == 0
