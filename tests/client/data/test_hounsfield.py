import numpy as np
import pytest

from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import Cohort
from fedrt.client.dataset.verification import verify_cohort
from tests.client.data.dicom.exports import CtSeriesFixture
from tests.client.data.volumes.builders import write_test_volume
from tests.errors import raises_code

SHAPE = (6, 32, 40)


def make_body_hu():
    """Make a small body of fat and muscle in noisy air."""
    hu = np.full(SHAPE, -1000.0)
    hu[:, 10:20, 14:26] = -100
    hu[:, 12:18, 16:24] = 40
    return (hu + np.random.default_rng(0).normal(0, 5, SHAPE)).round().astype("i2")


def make_lean_body_hu():
    """Make a body of muscle and spongy bone."""
    hu = np.where(make_body_hu() > -500, 40, -1024).astype("i2")
    hu[:, 14:16, 18:22] = 400
    return hu


def add_padding(hu, value):
    hu = hu.copy()
    hu[:, :, [0, -1]] = value
    return hu


def make_interpolated_mr():
    signal = 400 * (make_body_hu() > -500) + np.random.default_rng(0).normal(0, 4, SHAPE)
    return signal.round().astype("i2")


@pytest.fixture(params=["dicom", "nifti"])
def read_hu(request, tmp_path):
    def write_and_read_hu(hu):
        if request.param == "dicom":
            CtSeriesFixture(tmp_path, stored_values=hu + np.int16(1024))
        else:
            write_test_volume(hu, tmp_path / "pt_1/ct.nii.gz")
        return find_cases(tmp_path)[0].scan.read_hu()

    return write_and_read_hu


@pytest.mark.parametrize(
    "values",
    [
        make_body_hu() + 1024,
        add_padding(make_body_hu() + 1024, -1000),
        make_body_hu() - 1024,
        make_lean_body_hu() - 1024,
        (make_lean_body_hu() - 1024).clip(-1024),
        make_interpolated_mr(),
        np.where(make_body_hu() > -500, abs(make_body_hu()), 0),
    ],
    ids=[
        "offset",
        "offset-and-padding",
        "negative-offset",
        "lean",
        "lean-clipped",
        "mr",
        "perfusion",
    ],
)
def test_non_hu_values_are_rejected_in_every_format(read_hu, values):
    with raises_code("not-hounsfield-units"):
        read_hu(values)


@pytest.mark.parametrize("padding_hu", [-3024, -2000, -1500, -1200])
def test_padding_becomes_air_and_noise_is_preserved_in_every_format(read_hu, padding_hu):
    hu = make_body_hu()
    hu[2, 3, 4] = -1100
    np.testing.assert_array_equal(read_hu(add_padding(hu, padding_hu)), add_padding(hu, -1000))


def test_crop_of_inflated_lung_is_hu(read_hu):
    hu = (np.random.default_rng(0).exponential(120, SHAPE) - 1000).astype("i2")
    np.testing.assert_array_equal(read_hu(hu), hu)


def test_noiseless_phantom_with_a_dense_insert_is_hu(read_hu):
    hu = np.where(make_body_hu() > -500, 0, -1000).astype("i2")
    hu[:, 13:16, 18:21] = 1000
    np.testing.assert_array_equal(read_hu(hu), hu)


def test_cohort_frozen_with_the_earlier_padding_rule_still_verifies(tmp_path):
    def freeze_cohort(value_hu, previous_cohort=None):
        hu = make_body_hu().clip(-1024)
        hu[2, 3, 4] = value_hu
        write_test_volume(hu, tmp_path / "pt_1/ct.nii.gz")
        return Cohort.from_cases(find_cases(tmp_path), previous_cohort)

    frozen_cohort = freeze_cohort(-1000)  # how 0.2.0 read -1100
    verify_cohort(freeze_cohort(-1100, frozen_cohort), frozen_cohort)
    with raises_code("cohort-changed"):
        verify_cohort(freeze_cohort(-1010, frozen_cohort), frozen_cohort)
