import io
import subprocess
import sys

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from tests.client.data.dicom.codecs import CODECS, transcode_file
from tests.client.data.dicom.exports import (
    CtSeriesFixture,
    edit_dicom_file,
    find_single_case,
    make_box_contours,
    make_dataset,
    make_expected_box_mask,
    read_dense_mask,
    write_dataset,
)
from tests.errors import raises_code

HTJ2K_VALUES = np.arange(-200, 3000, 200, "i2").reshape(4, 4)
# HTJ2K_VALUES, encoded losslessly by OpenJPH.
HTJ2K_CODESTREAM = bytes.fromhex(
    "ff4fff5100294000000000040000000400000000000000000000000400000004000000000000000000018f0101ff"
    "50000800020000000aff52000c00020001000504044001ff5c00132088909090909090909090909090888888ff64"
    "001700014f70656e4a50482056657220302e33332e302eff90000a00000000003e0001ff93c00025380287740000"
    "0000c00012c000130082020774000efe03077400c0002680004e8e8e018274003ef6f100a35400ffd9"
)


def make_stored_values(*values, dtype="i2"):
    """Make slices in which every row starts with `values`, and ends in air."""
    return np.tile(np.array([*values, *[1000] * (39 - len(values)), 24], dtype), (6, 32, 1))


def test_lossless_codecs_decode_exactly(tmp_path):
    ct = CtSeriesFixture(
        tmp_path, stored_values=np.random.default_rng(0).integers(-200, 3000, (6, 32, 40), "i2")
    )
    for path, syntax in zip(ct.paths, CODECS, strict=False):
        transcode_file(path, syntax)
    assert (find_single_case(tmp_path).scan.read_hu() == ct.hu).all()


@pytest.mark.parametrize("syntax", list(CODECS)[:4])
def test_corrupt_compressed_pixels_are_rejected(tmp_path, syntax):
    path = CtSeriesFixture(tmp_path).paths[0]
    transcode_file(path, syntax)
    content = path.read_bytes()
    start = content.rindex(b"\xfe\xff\x00\xe0") + 10
    for corrupt_content in (content[:-300], content[:start] + b"\xff" * 40 + content[start + 40 :]):
        path.write_bytes(corrupt_content)
        with raises_code("undecodable-pixels", match=r"a0\.dcm"):
            find_single_case(tmp_path).scan.read_hu()


@pytest.fixture
def no_gdcm(tmp_path_factory, monkeypatch):
    """Make the optional codecs fail to import in the decoder process."""
    stub_directory = tmp_path_factory.mktemp("stubs")
    for module_name in ("gdcm", "jpeg_ls", "libjpeg", "openjpeg"):
        (stub_directory / f"{module_name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(stub_directory))


def write_encoded_frame(path, syntax, frame):
    dataset = pydicom.dcmread(path)
    dataset.PixelData = encapsulate([frame])
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    write_dataset(dataset, path, syntax)


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless])
def test_missing_gdcm_is_reported(tmp_path, no_gdcm, syntax):
    write_encoded_frame(CtSeriesFixture(tmp_path).paths[0], syntax, b"\xff\xd8\xff\xd9")
    with raises_code("missing-codec", match=r"a0\.dcm .*python-gdcm.*Python 3\.14"):
        find_single_case(tmp_path).scan.read_hu()


def test_rle_and_jpeg_2000_decode_without_gdcm(tmp_path, no_gdcm):
    values = np.random.default_rng(0).integers(0, 3000, (6, 32, 40), "u2")
    ct = CtSeriesFixture(tmp_path, stored_values=values)
    dataset = pydicom.dcmread(ct.paths[0])
    dataset.compress(uid.RLELossless, generate_instance_uid=False)
    dataset.save_as(ct.paths[0])
    Image.fromarray(values[1]).save(codestream := io.BytesIO(), "JPEG2000", no_jp2=True)
    write_encoded_frame(ct.paths[1], uid.JPEG2000Lossless, codestream.getvalue())
    assert (find_single_case(tmp_path).scan.read_hu() == values.astype(int) - 1024).all()


def test_htj2k_decodes_exactly(tmp_path, no_gdcm):
    ct = CtSeriesFixture(
        tmp_path, depths_mm=(0, 3, 6), shape=(4, 4), stored_values=np.stack([HTJ2K_VALUES] * 3)
    )
    for path, syntax in zip(
        ct.paths, (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), strict=True
    ):
        write_encoded_frame(path, syntax, HTJ2K_CODESTREAM)
    case = find_single_case(tmp_path)
    assert (case.scan.read_hu() == ct.hu).all()
    # The third syntax allows loss, and no attribute says that there was none.
    assert [issue.code for issue in case.issues] == ["lossy-compression"]


def test_gdcm_does_not_import_directory_named_dl(tmp_path, monkeypatch):
    ct = CtSeriesFixture(tmp_path / "ct")
    transcode_file(ct.paths[0], uid.JPEGLosslessSV1)
    (tmp_path / "dl").mkdir()
    code = "import fedrt, pydicom, gdcm, dl; gdcm.Reader()"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))  # reaches the decoder process
    assert (find_single_case(ct.directory).scan.read_hu() == ct.hu).all()


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_implicit_and_deflated_exports_are_read(tmp_path, syntax):
    ct = CtSeriesFixture(tmp_path, syntax=syntax)
    ct.write_structure_set({"Box": make_box_contours()})
    case = find_single_case(tmp_path)
    assert (case.scan.read_hu() == ct.hu).all()
    assert (read_dense_mask(case) == make_expected_box_mask(case.scan.grid)).all()


def test_long_header_with_icon_and_undefined_lengths_is_read(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    dataset = pydicom.dcmread(ct.paths[1])
    dataset.private_block(0x0019, "maker", create=True).add_new(1, "OB", bytes(50_000))
    dataset.IconImageSequence = [
        make_dataset(Rows=2, Columns=2, BitsAllocated=8, PixelData=b"icon")
    ]
    dataset["IconImageSequence"].is_undefined_length = True
    dataset.IconImageSequence[0].is_undefined_length_sequence_item = True
    write_dataset(dataset, ct.paths[1])
    assert (find_single_case(tmp_path).scan.read_hu() == ct.hu).all()


def test_rescale_is_applied_per_slice(tmp_path):
    ct = CtSeriesFixture(tmp_path, stored_values=make_stored_values(0, 2000))
    edit_dicom_file(ct.paths[1], RescaleSlope=0.5, RescaleIntercept=-999.8)
    assert find_single_case(tmp_path).scan.read_hu()[:2, 0, :2].tolist() == [
        [-1024, 976],
        [-1000, 0],
    ]


@pytest.mark.parametrize(
    ("values", "dtype", "attributes", "hu"),
    [
        ((-2000, 0), "i2", {}, [-1000, -1024]),  # undeclared padding
        ((-30, 5), "i2", {"PixelPaddingValue": -30}, [-1000, -1019]),
        ((63536, 5), "u2", {"PixelPaddingValue": 63536}, [-1000, -1019]),
        (
            (3, 9, 10),
            "u2",
            {"PixelPaddingValue": 0, "PixelPaddingRangeLimit": 9},
            [-1000, -1000, -1014],
        ),
        (
            (1024, 1100, 1024),
            "i2",
            {"PixelPaddingValue": 1024},
            [-1000, 76, 0],
        ),  # water inside the image is preserved
        ((33000, 65535), "u2", {}, [31976, 32767]),  # metal does not wrap around
        ((0xF400, 0x0400), "u2", {"BitsStored": 12, "HighBit": 11}, [0, 0]),
        ((0x0FFF, 1), "i2", {"BitsStored": 12, "HighBit": 11}, [-1025, -1023]),
    ],
)
def test_padding_and_extreme_values_convert_to_hu(tmp_path, values, dtype, attributes, hu):
    CtSeriesFixture(
        tmp_path, stored_values=make_stored_values(*values, dtype=dtype), attributes=attributes
    )
    assert find_single_case(tmp_path).scan.read_hu()[0, 0, : len(hu)].tolist() == hu


def test_file_changed_after_discovery_is_rejected(tmp_path):
    ct = CtSeriesFixture(tmp_path)
    scan = find_single_case(tmp_path).scan
    ct.paths[1].replace(ct.paths[0])
    with raises_code("file-changed"):
        scan.read_hu()
