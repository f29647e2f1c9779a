import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.signature import (
    compute_signature,
    find_matching_pairs,
    group_linked_items,
    iter_similarities,
)
from fedrt.simulations.phantoms.patients import ANATOMIES, make_ct_phantom
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES


def resample_volume(hu, spacing_mm, factor, angle_degrees=0):
    image = sitk.GetImageFromArray(hu)
    image.SetSpacing(spacing_mm[::-1])
    center_mm = np.multiply(image.GetSize(), image.GetSpacing()) / 2
    resampled = sitk.Resample(
        image,
        [round(size / factor) for size in image.GetSize()],
        sitk.Euler3DTransform(center_mm.tolist(), 0, 0, np.radians(angle_degrees)),
        sitk.sitkLinear,
        (1.0, 1.0, 1.0),
        [factor * step_mm for step_mm in image.GetSpacing()],
        defaultPixelValue=-1000,
    )
    return sitk.GetArrayFromImage(resampled), tuple(factor * step_mm for step_mm in spacing_mm)


def crop_in_plane(hu, spacing_mm):
    row_margin, column_margin = hu.shape[1] // 5, hu.shape[2] // 5
    return hu[:, row_margin:-row_margin, column_margin + 1 : -column_margin], spacing_mm


COPY_OPERATIONS = {
    "one slice cropped": lambda hu, spacing_mm: (hu[1:], spacing_mm),
    "half cropped": lambda hu, spacing_mm: (hu[len(hu) // 2 :], spacing_mm),
    "cropped in plane": crop_in_plane,
    "padded": lambda hu, spacing_mm: (np.pad(hu, 3, constant_values=-1024), spacing_mm),
    "mirrored and transposed": lambda hu, spacing_mm: (hu[::-1].T, spacing_mm[::-1]),
    "clipped and rounded": lambda hu, spacing_mm: (hu.clip(-160, 240) // 10 * 10, spacing_mm),
    "upsampled": lambda hu, spacing_mm: resample_volume(hu, spacing_mm, 0.8),
    "downsampled": lambda hu, spacing_mm: resample_volume(hu, spacing_mm, 1.3),
    "rotated": lambda hu, spacing_mm: resample_volume(hu, spacing_mm, 1, angle_degrees=10),
}


def compute_test_signature(hu, spacing_mm):
    return compute_signature(hu, VoxelGrid.from_spacing(hu.shape, spacing_mm))


def make_phantom_volumes(preset, patient_count):
    scans = (make_ct_phantom(preset, SITE_PROFILES[0], number) for number in range(patient_count))
    return [(scan.hu, scan.grid.spacing_mm) for scan in scans]


@pytest.fixture(scope="module")
def pelvis_volumes():
    return make_phantom_volumes("female-pelvis", 4)


@pytest.mark.parametrize("operation", COPY_OPERATIONS)
def test_copy_matches_only_its_original(pelvis_volumes, operation):
    volumes = [*pelvis_volumes, COPY_OPERATIONS[operation](*pelvis_volumes[2])]
    assert find_matching_pairs([compute_test_signature(*volume) for volume in volumes]) == [(2, 4)]


@pytest.mark.parametrize("preset", ANATOMIES)
def test_phantom_patients_do_not_match(preset):
    signatures = [compute_test_signature(*volume) for volume in make_phantom_volumes(preset, 12)]
    assert all(signatures) and find_matching_pairs(signatures) == []


@pytest.mark.parametrize("dataset", ["thorax-lctsc", "headneck-openkbp"])
def test_real_copies_match_and_real_patients_do_not(real_data, dataset):
    scans = [case.scan for case in find_cases(real_data(dataset))]
    signatures = [compute_signature(scan.read_hu(), scan.grid) for scan in scans]
    assert find_matching_pairs(signatures) == []
    volume = scans[5].read_hu(), scans[5].grid.spacing_mm
    for name, operation in COPY_OPERATIONS.items():
        pair = [signatures[5], compute_test_signature(*operation(*volume))]
        assert find_matching_pairs(pair) == [(0, 1)], name


def test_shared_couch_does_not_match_patients(pelvis_volumes):
    couch = np.where(np.random.default_rng(0).random((32, 40, 56)) < 0.02, 800, -1000)
    signatures = [
        compute_test_signature(np.hstack([hu, couch.astype(np.int16)]), spacing_mm)
        for hu, spacing_mm in pelvis_volumes
    ]
    assert find_matching_pairs(signatures) == []


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 40, 40), (2, 3, 50), (30, 30, 30)])
@pytest.mark.parametrize("value_hu", [-1000, 40])
def test_uniform_volume_has_no_signature(shape, value_hu):
    signature = compute_test_signature(np.full(shape, value_hu, np.int16), (3.0, 2.0, 2.0))
    assert signature == "" and find_matching_pairs([signature, signature]) == []


def test_many_copies_are_connected_by_linearly_many_comparisons(pelvis_volumes):
    signatures = [compute_test_signature(*pelvis_volumes[0])] * 40
    pairs = [pair for pair, _ in iter_similarities(signatures)]
    assert set(group_linked_items(range(40), pairs).values()) == {0}
    assert len(pairs) <= 8 * 40


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=12))
def test_groups_equal_scipy_components(links):
    edges = np.array(links, int).reshape(-1, 2).T
    _, labels = connected_components(coo_array((np.ones(len(links)), edges), (12, 12)), False)
    expected = {item: labels.tolist().index(labels[item]) for item in range(12)}
    assert group_linked_items(range(12), links) == expected
