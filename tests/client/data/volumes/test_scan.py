import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask
from fedrt.client.data.volumes.header import VOLUME_SUFFIXES
from tests.client.data.volumes.builders import (
    SHAPE,
    make_ct_array,
    make_itk_image,
    make_organ_mask,
    write_test_volume,
)
from tests.errors import raises_code


def write_scan(directory, mask=None, image=None, suffix=".nii.gz"):
    write_test_volume(make_ct_array() if image is None else image, directory / f"ct{suffix}")
    write_test_volume(make_organ_mask() if mask is None else mask, directory / f"Heart{suffix}")
    return find_cases(directory)[0].scan


def round_trip_mask(directory, mask):
    return write_scan(directory, mask).read_masks(["Heart"])["Heart"].to_dense(SHAPE)


@given(st.permutations(range(3)), st.tuples(*[st.booleans()] * 3), st.booleans())
def test_a_mask_may_be_cropped_or_in_any_axis_order(tmp_path_factory, order, flips, is_cropped):
    mask = (
        make_itk_image(make_organ_mask())[2:9, 1:6, 1:5]
        if is_cropped
        else make_itk_image(make_organ_mask())
    )
    mask = sitk.Flip(sitk.PermuteAxes(mask, order), flips)
    np.testing.assert_array_equal(
        round_trip_mask(tmp_path_factory.mktemp("scan"), mask), make_organ_mask()
    )


def test_rounding_noise_is_not_a_grid_mismatch(tmp_path):
    mask = make_itk_image(make_organ_mask())
    mask.SetOrigin((-210.304, 33.71, -1402.49))
    mask.SetSpacing((0.9001, 1.1, 2.4999))
    np.testing.assert_array_equal(round_trip_mask(tmp_path, mask), make_organ_mask())


@pytest.mark.parametrize(
    ("setter", "value"),
    [
        ("SetOrigin", (-209.85, 33.7, -1402.5)),  # half a voxel
        ("SetOrigin", (-210.3, 33.7, -1400)),  # one whole slice
        ("SetOrigin", (0, 0, 0)),
        ("SetSpacing", (0.9, 1.1, 2.6)),
        ("SetSpacing", (0.9, 1.1, 5)),
        ("SetDirection", (-1, 0, 0, 0, 1, 0, 0, 0, 1)),
    ],
)
def test_grid_mismatch_is_rejected(tmp_path, setter, value):
    mask = make_itk_image(make_organ_mask())
    getattr(mask, setter)(value)
    with raises_code("grid-mismatch"):
        round_trip_mask(tmp_path, mask)


@pytest.mark.parametrize(("dtype", "value"), [("u1", 255), ("i2", 7), ("f4", 1), ("f8", 1)])
def test_any_single_nonzero_value_is_foreground(tmp_path, dtype, value):
    np.testing.assert_array_equal(
        round_trip_mask(tmp_path, make_organ_mask(dtype, value)), make_organ_mask()
    )


@pytest.mark.parametrize(("dtype", "second_value"), [("u1", 2), ("f4", 0.4)])
def test_label_maps_and_probabilities_are_rejected_as_masks(tmp_path, dtype, second_value):
    mask = make_organ_mask(dtype)
    mask[5, 5, 5] = second_value
    with raises_code("non-binary-mask"):
        round_trip_mask(tmp_path, mask)


def test_empty_mask_is_omitted(tmp_path):
    assert write_scan(tmp_path, make_organ_mask(value=0)).read_masks(["Heart"]) == {}


def make_noise(mean, sd, shape=SHAPE):
    return np.random.default_rng(1).normal(mean, sd, shape).round()


def add_padding(hu, value):
    hu = hu.copy()
    hu[:, 0] = value
    return hu


@pytest.mark.parametrize(
    "image",
    [
        make_ct_array() + 1024,
        (make_ct_array() + 1024).astype(np.uint16),
        add_padding(make_ct_array() + 1024, -1000),
        add_padding(
            np.pad(make_ct_array()[2:3], [(2, 3), (0, 0), (0, 0)], constant_values=-1000) + 1024,
            -2000,
        ),
        (make_ct_array() - make_ct_array().mean()) / make_ct_array().std(),
        make_ct_array().clip(-160, 240),
        make_organ_mask(np.int16),
        make_organ_mask(np.int16, 255),
        (make_ct_array() + 1000) / 2000,
        abs(make_noise(0, 12) + 400 * (make_ct_array() > -900)),  # an MR
        make_ct_array()[:, 1:9, 1:11] + 1024,
        np.pad(make_ct_array(), 4, constant_values=-1000) + make_noise(1024, 3, np.add(SHAPE, 8)),
    ],
)
def test_non_hu_values_are_rejected(tmp_path, image):
    with raises_code("not-hounsfield-units"):
        write_scan(tmp_path, image=image).read_hu()


@pytest.mark.parametrize(
    "image",
    [
        *(
            make_ct_array()[:, 1:9, 1:11],
            make_ct_array() + 200,
            make_ct_array() - 20,
            make_ct_array() + 0.3,
        ),
        *(
            make_noise(0, 0),
            make_noise(0, 4),
            make_noise(35, 5),
            make_noise(110, 15),
        ),  # water, brain, liver
        np.linspace(20, 1400, make_ct_array().size).reshape(SHAPE),  # bone
    ],
)
def test_crops_phantoms_and_poorly_calibrated_scans_are_hu(tmp_path, image):
    hu = write_scan(tmp_path, image=image).read_hu()
    assert hu.dtype == np.int16
    np.testing.assert_array_equal(hu, np.rint(image))


def test_padding_is_air_and_metal_does_not_wrap(tmp_path):
    image = add_padding(make_ct_array().astype(np.int32), -3024)
    image[3, 3, 3] = 40000
    hu = write_scan(tmp_path, image=image).read_hu()
    assert (hu.min(), hu[3, 3, 3]) == (-1000, 32767)


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
def test_masks_are_written_in_the_input_format_and_never_overwrite(tmp_path, suffix):
    scan = write_scan(tmp_path / "in", suffix=suffix)
    masks = {
        "../A/B": Mask.from_dense(make_organ_mask(bool)),
        "Missed": Mask.from_dense(make_organ_mask(bool, False)),
    }
    paths = scan.write_masks(masks, tmp_path / "out", model_name="m")
    assert sorted((tmp_path / "out").iterdir()) == sorted(paths)
    written, source = sitk.ReadImage(paths[0]), sitk.ReadImage(scan.files[0])
    assert paths[0].name.endswith(suffix)
    assert written.IsSameImageGeometryAs(source)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), make_organ_mask())

    with raises_code("output-exists"):
        scan.write_masks({"New": masks["Missed"], **masks}, tmp_path / "out", model_name="m")
    assert len(list((tmp_path / "out").iterdir())) == 2

    write_test_volume(make_ct_array(), tmp_path / "out" / "ct.nii")
    assert find_cases(tmp_path / "out")[0].scan.structures == ("../A/B", "Missed")
