import gzip
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel import Nifti1Header
from scipy.spatial.transform import Rotation

from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.header import VOLUME_SUFFIXES, VolumeHeader, align_to_grid
from fedrt.client.data.volumes.io import read_volume_header, read_volume_voxels, write_volume
from fedrt.shared.errors import FedrtError
from tests.client.data.volumes.builders import (
    SHAPE,
    make_ct_array,
    make_itk_image,
    write_test_volume,
)
from tests.errors import raises_code


def read_voxels(path):
    return read_volume_voxels(read_volume_header(path))


def write_edited_nifti(path, **changes):
    """Write a CT, then set each header field in `changes` to a value or to `value(old_value)`."""
    content = bytearray(write_test_volume(make_ct_array(), path).read_bytes())
    fields = np.frombuffer(content, Nifti1Header.template_dtype, count=1)
    for name, value in changes.items():
        fields[name] = value(fields[name][0]) if callable(value) else value
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
@given(
    degrees=st.tuples(*[st.sampled_from([0, 0.3, 17, 90, 180, 179.94, 179.99, -90])] * 3),
    handedness=st.sampled_from([1, -1]),
)
def test_geometry_agrees_with_simpleitk_both_ways(tmp_path_factory, suffix, degrees, handedness):
    directory = tmp_path_factory.mktemp("io")
    image = make_itk_image(make_ct_array())
    axes = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * [1, 1, handedness]
    image.SetDirection(axes.ravel().tolist())
    header = read_volume_header(write_test_volume(image, directory / f"simpleitk{suffix}"))
    write_volume(read_volume_voxels(header), header.grid, directory / f"fedrt{suffix}")
    round_trip = sitk.ReadImage(directory / f"fedrt{suffix}")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(round_trip), make_ct_array())
    for index in [(0, 0, 0), (5, 2, 11), (1, 9, 4)]:
        point = image.TransformIndexToPhysicalPoint(index[::-1])
        assert header.grid.origin_mm + index @ header.grid.axis_vectors_mm == pytest.approx(
            point, abs=0.02
        )
        assert round_trip.TransformIndexToPhysicalPoint(index[::-1]) == pytest.approx(
            point, abs=0.02
        )


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
def test_written_bytes_are_deterministic(tmp_path, suffix):
    for name in "ab":
        write_volume(
            make_ct_array() > 0,
            VoxelGrid.from_spacing(SHAPE, (3, 1, 1)),
            tmp_path / f"{name}{suffix}",
        )
    assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()
    np.testing.assert_array_equal(read_voxels(tmp_path / f"a{suffix}"), make_ct_array() > 0)


@pytest.mark.parametrize("suffix", [".NII.GZ", ".Nii.gz", ".NII", ".NRRD", ".MHA"])
def test_suffix_is_case_insensitive(tmp_path, suffix):
    np.testing.assert_array_equal(
        read_voxels(write_test_volume(make_ct_array(), tmp_path / f"größe{suffix}")),
        make_ct_array(),
    )


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
@given(kept_fraction=st.floats(0, 0.999), is_compressed=st.booleans())
def test_truncated_file_is_rejected(tmp_path_factory, suffix, kept_fraction, is_compressed):
    path = tmp_path_factory.mktemp("io") / f"ct{suffix}"
    sitk.WriteImage(make_itk_image(make_ct_array()), path, useCompression=is_compressed)
    np.testing.assert_array_equal(read_voxels(path), make_ct_array())
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with raises_code("corrupt-file"):
        read_voxels(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
@settings(max_examples=100)
@given(offset_from_end=st.integers(1, 600), bit=st.integers(0, 7))
def test_corrupt_compressed_voxels_are_never_misread(
    tmp_path_factory, suffix, offset_from_end, bit
):
    path = write_test_volume(make_ct_array(), tmp_path_factory.mktemp("io") / f"ct{suffix}")
    content = bytearray(path.read_bytes())
    content[-offset_from_end] ^= 1 << bit
    path.write_bytes(content)
    try:
        np.testing.assert_array_equal(read_voxels(path), make_ct_array())
    except FedrtError as error:
        assert error.code == "corrupt-file"


@settings(max_examples=300)
@given(byte_index=st.integers(0, 347), value=st.sampled_from([0, 1, 127, 128, 255]))
@pytest.mark.filterwarnings("error")
def test_corrupt_nifti_header_is_read_or_rejected_cleanly(tmp_path_factory, byte_index, value):
    path = write_test_volume(make_ct_array(), tmp_path_factory.mktemp("io") / "ct.nii")
    content = bytearray(path.read_bytes())
    content[byte_index] = value
    path.write_bytes(content)
    try:
        assert read_voxels(path).shape == SHAPE
    except FedrtError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
def test_nan_is_rejected(tmp_path, suffix):
    hu = make_ct_array().astype(np.float32)
    hu[2, 2, 2] = np.nan
    with raises_code("non-finite-voxels"):
        read_voxels(write_test_volume(hu, tmp_path / f"ct{suffix}"))


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
@pytest.mark.parametrize("kind", ["2D", "4D", "vector"])
def test_only_scalar_volumes_are_read(tmp_path, suffix, kind):
    image = make_itk_image(make_ct_array())
    image = {"2D": image[..., 0], "4D": sitk.JoinSeries(image, image)}.get(
        kind, sitk.Compose(image, image)
    )
    with raises_code("not-a-volume"):
        read_volume_header(write_test_volume(image, tmp_path / f"ct{suffix}"))


SHEAR = np.array([0, 0, 0.5, 0])
SROW_NAMES = ("srow_x", "srow_y", "srow_z")


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"qoffset_y": lambda offset_mm: offset_mm + 5}, "conflicting-geometry"),
        ({"srow_x": lambda row: row * [-1, 1, 1, 1]}, "conflicting-geometry"),
        ({"srow_y": lambda row: row + SHEAR, "qform_code": 0}, "sheared-grid"),
        ({"qform_code": 0, "sform_code": 0}, "missing-orientation"),
        ({"dim": (3, 2000, 2000, 2000, 1, 1, 1, 1)}, "grid-too-large"),
        ({"srow_x": lambda row: row * [-1, 1, 1, 1], "sform_code": 2}, "conflicting-geometry"),
    ],
)
def test_invalid_nifti_geometry_is_rejected_from_the_header(tmp_path, changes, code):
    with raises_code(code):
        read_volume_header(write_edited_nifti(tmp_path / "ct.nii", **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"qform_code": 0},
        {"sform_code": 0},
        {"srow_y": lambda row: row + SHEAR / 1000},
        {"pixdim": (0, 0.9, 1.1, 2.5, 0, 0, 0, 0), "sform_code": 0},
        {"pixdim": (1, -0.9, 1.1, 2.5, 0, 0, 0, 0)},
        {"srow_y": lambda row: row * 1.1 + SHEAR, "sform_code": 2, "qform_code": 1},
        {"qoffset_y": 500, "sform_code": 1, "qform_code": 2},
        {"dim": (4, 12, 10, 6, 1, 1, 1, 1)},
        dict.fromkeys(SROW_NAMES, lambda row: row / 1000) | {"qform_code": 0, "xyzt_units": 1},
    ],
)
def test_equivalent_nifti_headers_give_the_same_grid(tmp_path, changes):
    grid = read_volume_header(write_edited_nifti(tmp_path / "ct.nii", **changes)).grid
    np.testing.assert_allclose(grid.origin_mm, (-210.3, 33.7, -1402.5), atol=1e-3)
    np.testing.assert_allclose(grid.axis_vectors_mm, np.diag([2.5, 1.1, 0.9])[:, ::-1], atol=1e-3)


def test_nifti_scaling_and_byte_order_are_applied(tmp_path):
    content = write_edited_nifti(tmp_path / "ct.nii", scl_slope=2, scl_inter=-24).read_bytes()
    header = Nifti1Header(content[:348]).as_byteswapped(">")
    swapped = header.binaryblock + bytes(4) + make_ct_array().astype(">i2").tobytes()
    (tmp_path / "big.nii.gz").write_bytes(gzip.compress(swapped))
    np.testing.assert_array_equal(read_voxels(tmp_path / "big.nii.gz"), make_ct_array() * 2 - 24)


def test_qform_near_a_half_turn_keeps_its_rotation(tmp_path):
    image = make_itk_image(make_ct_array())
    axes = Rotation.from_euler("z", 0.06, degrees=True).as_matrix()  # 180.06 degrees in RAS
    image.SetDirection(axes.ravel().tolist())
    path = write_test_volume(image, tmp_path / "ct.nii")
    content = path.read_bytes()
    header = Nifti1Header(content[:348])
    header["sform_code"] = 0
    path.write_bytes(header.binaryblock + content[348:])
    x_axis_mm = read_volume_header(path).grid.axis_vectors_mm[2]
    assert np.degrees(x_axis_mm[1] / x_axis_mm[0]) == pytest.approx(0.06, abs=0.02)


def test_nifti_with_a_wrong_gzip_checksum_is_rejected(tmp_path):
    path = write_test_volume(make_ct_array(), tmp_path / "ct.nii.gz")
    content = bytearray(path.read_bytes())
    content[-8] ^= 1  # the trailer is the CRC-32, then the length
    path.write_bytes(content)
    with raises_code("corrupt-file"):
        read_voxels(path)


@settings(max_examples=100)
@given(
    size=st.sampled_from([512, 1024]),
    log_degrees=st.tuples(*[st.floats(-3, 0.5)] * 3),
    has_sform=st.booleans(),
)
def test_quaternion_rounding_is_not_a_geometry_error(
    tmp_path_factory, size, log_degrees, has_sform
):
    rotation = Rotation.from_euler("xyz", np.power(10, log_degrees), degrees=True).as_matrix()
    axis_vectors_mm = np.diag([2.5, 0.6, 0.6])[:, ::-1] @ rotation
    grid = VoxelGrid((2, size, size), np.array([-250.0, -250, 80]), axis_vectors_mm)
    path = tmp_path_factory.mktemp("io") / "ct.nii"
    write_volume(np.zeros((1, 1, 1), "u1"), replace(grid, shape=(1, 1, 1)), path)
    fields = Nifti1Header(path.read_bytes()[:348])
    fields["dim"][1:4], fields["sform_code"] = grid.shape[::-1], has_sform
    path.write_bytes(fields.binaryblock)  # only the header is read
    header = read_volume_header(path)
    np.testing.assert_allclose(
        header.grid.axis_vectors_mm, axis_vectors_mm, atol=1e-6 if has_sform else 5e-3
    )
    voxels = np.broadcast_to(False, grid.shape)
    assert align_to_grid(voxels, header, VolumeHeader(path, grid, False))[1] == (0, 0, 0)


@pytest.mark.parametrize("trailing_bytes", [b"\n", bytes(240), b"trailing text" * 100])
@pytest.mark.parametrize("position", ["uncompressed", "inside-gzip", "after-gzip"])
def test_bytes_after_nifti_voxels_are_ignored(tmp_path, trailing_bytes, position):
    content = write_test_volume(make_ct_array(), tmp_path / "ct.nii").read_bytes()
    (tmp_path / "ct.nii").write_bytes(
        {
            "uncompressed": content + trailing_bytes,
            "inside-gzip": gzip.compress(content + trailing_bytes),
            "after-gzip": gzip.compress(content) + trailing_bytes,
        }[position]
    )
    np.testing.assert_array_equal(read_voxels(tmp_path / "ct.nii"), make_ct_array())


def test_nifti_with_more_planes_than_declared_is_rejected(tmp_path):
    with raises_code("corrupt-file"):
        read_voxels(write_edited_nifti(tmp_path / "ct.nii", dim=(3, 11, 10, 6, 1, 1, 1, 1)))


@pytest.mark.parametrize("signs", [(-1, 1, 1), (1, -1, 1), (1, 1, -1), (-1, -1, 1)])
def test_negative_qform_spacing_flips_its_axis_as_in_simpleitk(tmp_path, signs):
    path = write_edited_nifti(
        tmp_path / "ct.nii", pixdim=lambda pixdim: pixdim * [1, *signs, 1, 1, 1, 1], sform_code=0
    )
    grid = read_volume_header(path).grid
    assert grid.origin_mm + (1, 2, 3) @ grid.axis_vectors_mm == pytest.approx(
        sitk.ReadImage(path).TransformIndexToPhysicalPoint((3, 2, 1)), abs=1e-3
    )
