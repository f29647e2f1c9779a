import numpy as np
import pytest
import SimpleITK as sitk

from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.io import write_volume
from tests.errors import raises_code

GRID = VoxelGrid.from_spacing((4, 10, 12), (3, 1.5, 1))
HU = np.random.default_rng(0).integers(-1000, 300, GRID.shape).astype(np.int16)


def write_and_find_cases(directory, *names):
    for name in names:
        is_mask = "mask" in name or "Bladder" in name
        write_volume(HU > 0 if is_mask else HU + ("ref" in name.lower()), GRID, directory / name)
    return find_cases(directory)


@pytest.mark.parametrize("name", ["reference.nii.gz", "Reference.MHA", "p1_reference.nrrd"])
def test_a_reference_is_neither_a_case_nor_a_mask(tmp_path, name):
    names = "ct/ct.nii.gz", "cbct-1/cbct.nii.gz", "cbct-1/Bladder.nii.gz", f"cbct-1/{name}"
    cbct, ct = write_and_find_cases(tmp_path, *(f"p1/{name}" for name in names))
    assert (cbct.patient, cbct.modality, ct.patient, ct.modality) == ("p1", "CBCT", "p1", "CT")
    assert cbct.scan.structures == ("Bladder",) and cbct.scan.files[-1].name == name
    assert np.array_equal(cbct.scan.read_reference(), HU + 1) and ct.scan.read_reference() is None
    assert cbct.scan.read_masks(["Bladder"])["Bladder"].voxel_count == (HU > 0).sum()


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha"])
@pytest.mark.parametrize("subdirectory", ["", "1PA001"])
def test_synthrad_layout_gives_a_cbct_and_a_ct(tmp_path, suffix, subdirectory):
    write_and_find_cases(tmp_path, *(f"1PA001/{name}{suffix}" for name in ("ct", "cbct", "mask")))
    cases = find_cases(tmp_path / subdirectory)
    descriptions = [
        (case.patient, case.modality, case.scan.structures) for case in cases if case.is_usable
    ]
    assert descriptions == [("1PA001", "CBCT", ()), ("1PA001", "CT", ())]


@pytest.mark.parametrize("extra_name", ["cbct_2.nii.gz", "reference.mha"])
def test_ambiguous_reference_is_rejected(tmp_path, extra_name):
    cases = write_and_find_cases(
        tmp_path, "p1/cbct_1.nii.gz", "p1/reference.nii.gz", f"p1/{extra_name}"
    )
    assert cases and all(
        not case.is_usable and case.issues[0].code == "ambiguous-reference" for case in cases
    )


def test_reference_on_another_grid_is_rejected(tmp_path):
    write_volume(
        HU, VoxelGrid.from_spacing(GRID.shape, (2, 2, 2)), tmp_path / "p1/reference.nii.gz"
    )
    (case,) = write_and_find_cases(tmp_path, "p1/cbct.nii.gz")
    with raises_code("grid-mismatch"):
        case.scan.read_reference()


@pytest.mark.parametrize(("scale", "is_kept"), [(1, True), (3, True), (40, False), (1e-5, False)])
def test_only_a_cbct_may_have_other_values_than_hu(tmp_path, scale, is_kept):
    values = (HU + np.float32(1000)) * scale
    for name in ("ct", "cbct"):
        write_volume(values, GRID, tmp_path / f"p1/{name}.nii.gz")
    cbct, ct = find_cases(tmp_path)
    cbct_values = cbct.scan.read_hu()
    assert np.corrcoef(cbct_values.ravel(), HU.ravel())[0, 1] > 0.99999
    assert np.array_equal(cbct_values, values) == is_kept
    with raises_code("not-hounsfield-units"):
        ct.scan.read_hu()


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_synthetic_ct_is_never_overwritten_or_discovered(tmp_path, suffix):
    (case,) = write_and_find_cases(tmp_path, f"p1/cbct{suffix}")
    (path,) = case.scan.write_synthetic_ct(HU - 5, tmp_path / "p1", model_name="m")
    with raises_code("output-exists"):
        case.scan.write_synthetic_ct(HU, tmp_path / "p1", model_name="m")
    image = sitk.ReadImage(path)
    assert path.name == f"synthetic_ct{suffix}" and image.GetSpacing() == (1, 1.5, 3)
    assert np.array_equal(sitk.GetArrayFromImage(image), HU - 5)
    assert [found_case.scan.files for found_case in find_cases(tmp_path)] == [case.scan.files]
