"""The documented limits match the code, and input beyond them is rejected cheaply."""

import gzip
import json
import os
import re
import resource
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from nibabel import Nifti1Header
from pydicom import uid

from fedrt import strategies
from fedrt.client.config import SitePolicy
from fedrt.client.data import archives, case, geometry, listing, resampling
from fedrt.client.data.dicom import parser, pixels, rasterization
from fedrt.client.data.volumes import itk, nifti, nnunet
from fedrt.client.deployment import agent
from fedrt.shared.config import settings, study
from fedrt.shared.model import file as model_file
from fedrt.shared.schema import serialization
from fedrt.shared.transport import fleet_server, protocol
from tests.client.data.dicom.exports import (
    CtSeriesFixture,
    edit_dicom_file,
    find_single_case,
    make_box_contours,
    write_dataset,
)
from tests.client.data.volumes import builders
from tests.docs.pages import REPOSITORY_ROOT
from tests.errors import raises_code

LIMITS = {
    "Files and directories": listing.MAX_FILES,
    "Levels of directories": listing.MAX_DEPTH,
    "Voxels": geometry.MAX_VOXELS,
    "Voxels at the plan's spacing": resampling.MAX_RESAMPLED_VOXELS,
    "Voxels along one axis": geometry.MAX_AXIS_VOXELS,
    "Voxel spacing, whose minimum is 0.001 mm": geometry.SPACING_RANGE_MM[1],
    "Extent along one axis": geometry.MAX_EXTENT_MM,
    "Structures in its files": case.MAX_STRUCTURES_PER_SCAN,
    "Voxels in the bounding boxes of the structures that are read": case.MAX_MASK_VOXELS,
    "A structure set, or a deflated file once unpacked": parser.MAX_READ_BYTES,
    "Elements and items in a file": parser.MAX_ELEMENTS,
    "Levels of sequences": parser.MAX_SEQUENCE_DEPTH,
    "Contour points in a structure": rasterization.MAX_CONTOUR_POINTS,
    "Crossings of a structure's contours with rows of pixels": rasterization.MAX_CROSSINGS,
    "Time to decode a compressed slice": pixels.DECODE_TIMEOUT_S,
    "A NIfTI header with its extensions": nifti.MAX_HEADER_BYTES,
    "An NRRD or MHA header": itk.MAX_HEADER_BYTES,
    "A NIfTI label table": nifti.MAX_LABEL_TABLE_BYTES,
    "Bytes after the voxels of a NIfTI": nifti.MAX_TRAILING_BYTES,
    "Voxels in all layers of a `.seg.nrrd`": case.MAX_MASK_VOXELS,
    "Entries, including those of nested archives": archives.MAX_ARCHIVE_ENTRIES,
    "Levels of archives": archives.MAX_ARCHIVE_LEVELS,
    "A file once extracted": archives.MAX_MEMBER_BYTES,
    "Extracted size over archive size, if the former exceeds 1 GiB": archives.MAX_EXPANSION_RATIO,
    "`dataset.json` or `datastore_v2.json`": nnunet.MAX_DATASET_JSON_BYTES,
    "A study file, site file, invitation or request": settings.MAX_SETTINGS_FILE_BYTES,
    "Parts of a dotted key": settings.MAX_KEY_PARTS,
    "Sites": study.MAX_SITES,
    "Structures": study.MAX_STRUCTURES,
    "Models to train": strategies.MAX_ARMS,
    "Pairs of a strategy and a structure": strategies.MAX_SUMMARY_CELLS,
    "A model file": model_file.MAX_MODEL_BYTES,
    "Parameters, unless a site sets `max_parameters`": SitePolicy().max_parameters,
    "Voxels in a batch, unless a site sets `max_batch_voxels`": SitePolicy().max_batch_voxels,
    "Weights in a message": serialization.MAX_WEIGHT_BYTES,
    "JSON in a message": serialization.MAX_JSON_CHARACTERS,
    "An HTTP body": protocol.MAX_BODY_BYTES,
    "Time for a new connection to complete TLS and send its headers": fleet_server.HEADER_TIMEOUT_S,
    "Time for a body to arrive": fleet_server.BODY_TIMEOUT_S,
    "Concurrent calls from a site": fleet_server.MAX_CONCURRENT_REQUESTS_PER_SITE,
    "Queued requests at a site": agent.MAX_BACKLOG,
    "Clock skew between a site and the coordinator": protocol.MAX_CLOCK_SKEW_S,
}
UNITS = {"": 1, "mm": 1, "s": 1, "MiB": 2**20, "GiB": 2**30}
SUPERSCRIPT_DIGITS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")
MEMORY_BYTES, CPU_S = 1400 << 20, 30
MIB = 1 << 20


def parse_limit(cell):
    digits, power, unit = re.fullmatch(r"([0-9,]+)(\S*) ?(\w*)", cell).groups()
    return (
        int(digits.replace(",", "")) ** int(power.translate(SUPERSCRIPT_DIGITS) or 1) * UNITS[unit]
    )


def test_documented_limits_match_the_code():
    page = (REPOSITORY_ROOT / "docs/limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| [\w ]+ \| (.+) \| (\d.*) \|$", page)
    assert {name: parse_limit(cell) for name, cell in rows} == LIMITS


def run_check_with_rlimits(directory, *options):
    """Return the output of `fedrt check`, asserting that it stays within the resource limits."""

    def set_rlimits():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))

    result = subprocess.run(
        [sys.executable, "-m", "fedrt", "check", directory / "data", "--out", directory, *options],
        capture_output=True,
        text=True,
        preexec_fn=set_rlimits,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        timeout=20 * CPU_S,
    )
    assert result.returncode in (0, 1) and "Traceback" not in result.stderr, result.stderr
    return result.stdout + result.stderr


def make_deflate_bomb(size_mib, start=b""):
    """Return a deflate stream of `size_mib` MiB of zeros, by repeating one compressed block."""
    stream = zlib.compressobj(wbits=-15)
    head, block = (
        stream.compress(b) + stream.flush(zlib.Z_FULL_FLUSH) for b in (start, bytes(MIB))
    )
    return head + block * size_mib + stream.flush()


def pack_element_header(tag, length):
    return struct.pack("<HHL", tag >> 16, tag & 0xFFFF, length)


def make_raw_dicom_writer(content):
    return lambda directory: (directory / "rs.dcm").write_bytes(bytes(128) + b"DICM" + content())


def write_deflate_bomb(directory):
    path = write_dataset(
        CtSeriesFixture(directory / "ct").make_structure_set({}),
        directory / "rs",
        uid.DeflatedExplicitVRLittleEndian,
    )
    content = path.read_bytes()
    path.write_bytes(
        content[: 144 + int.from_bytes(content[140:144], "little")] + make_deflate_bomb(4000)
    )


def write_oversized_structure_set(directory):
    with (directory / "rs.dcm").open("wb") as file:
        file.write(bytes(128) + b"DICM" + pack_element_header(0x0008_0001, 600 * MIB))
        file.truncate(600 * MIB + 140)


def make_contour_writer(points, **scan):
    """Return a writer of a structure set whose only contour has the text `points()`."""

    def write_scan(directory):
        ct = CtSeriesFixture(directory, syntax=uid.ImplicitVRLittleEndian, **scan)
        dataset = ct.make_structure_set({"Box": make_box_contours((1.5,))})
        contour = dataset.ROIContourSequence[0].ContourSequence[0]
        del contour.NumberOfContourPoints
        contour.add_new("ContourData", "OB", points()[:-1] + b" ")
        write_dataset(dataset, directory / "rs.dcm", ct.syntax)

    return write_scan


def make_nifti_writer(shape, datatype=64, after=b"", **header_fields):
    def write_scan(directory):
        content = builders.write_test_volume(
            builders.make_ct_array(), directory / "ct.nii"
        ).read_bytes()
        (directory / "ct.nii").unlink()
        fields = np.frombuffer(content[:348], Nifti1Header.template_dtype).copy()
        fields["dim"][0, 1:4], fields["datatype"] = shape, datatype
        for name, value in header_fields.items():
            fields[name] = value
        (directory / "ct.nii.gz").write_bytes(
            gzip.compress(fields.tobytes() + content[348:]) + after
        )

    return write_scan


def make_nrrd_writer(sizes, field, content):
    header = (
        f"NRRD0004\ntype: double\ndimension: 3\nsizes: {sizes}\nspace: LPS\nendian: little\n"
        f"space directions: (1,0,0) (0,1,0) (0,0,1)\n{field}\n\n"
    )
    return lambda directory: (directory / "ct.nrrd").write_bytes(header.encode() + content)


def make_mha_writer(*fields):
    lines = ["NDims = 3", "ElementSpacing = 1 1 1", "ElementType = MET_DOUBLE", *fields, "\0" * 63]
    return lambda directory: (directory / "ct.mha").write_text("\n".join(lines) + "\0")


def write_fifos_and_symlink_loops(directory):
    builders.write_volume_layout(directory, "ct.nii", "Box.nii")
    for name in ("Bladder.nii.gz", "slice.dcm", "dataset.json"):
        os.mkfifo(directory / name)
    (directory / "up").symlink_to("..")
    (directory / "endless.dcm").symlink_to("/dev/zero")
    (directory / "Rectum.nii").symlink_to("Rectum.nii")


GZIP_START = gzip.compress(b"", mtime=0)[:10]
UNDEFINED_LENGTH = 0xFFFFFFFF
WRITERS_BY_MESSAGE = {
    "is truncated": make_raw_dicom_writer(lambda: pack_element_header(0x0008_0001, 2**32 - 2)),
    "more than 32 deep": make_raw_dicom_writer(
        lambda: (
            (
                pack_element_header(0x0008_1140, UNDEFINED_LENGTH)
                + pack_element_header(0xFFFE_E000, UNDEFINED_LENGTH)
            )
            * 100_000
        )
    ),
    "over 2,000,000 elements": make_raw_dicom_writer(
        lambda: (
            pack_element_header(0x0008_1140, UNDEFINED_LENGTH)
            + pack_element_header(0xFFFE_E000, UNDEFINED_LENGTH)
            + pack_element_header(0x0009_0001, 0) * 3_000_000
        )
    ),
    "rs cannot be read: it is larger than 512 MiB": write_deflate_bomb,
    "rs.dcm cannot be read: it is larger than 512 MiB": write_oversized_structure_set,
    "pixel data does not match": lambda directory: edit_dicom_file(
        CtSeriesFixture(directory).paths[0], Rows=60_000, Columns=60_000
    ),
    "over 5,000,000 contour points": make_contour_writer(lambda: b"0\\0\\0\\" * 5_000_001),
    "too intricate": make_contour_writer(
        lambda: b"0\\-999\\1.5\\9\\999\\1.5\\" * 6000, shape=(2000, 4)
    ),
    "over 1,000 structures": lambda directory: CtSeriesFixture(directory).write_structure_set(
        {f"S{n}": [] for n in range(1001)}
    ),
    "2 voxels of 1e+03 mm": lambda directory: CtSeriesFixture(directory, depths_mm=(0, 1000)),
    "the limit is 1,073,741,824": make_nifti_writer((30_000, 30_000, 30_000)),
    "voxels of 2.5e+03 mm": make_nifti_writer(builders.SHAPE[::-1], 4, xyzt_units=1),
    "lie/ct.nii.gz is corrupt": make_nifti_writer((1024, 1024, 1024)),
    "bomb/ct.nii.gz is corrupt": make_nifti_writer(
        builders.SHAPE[::-1], 4, GZIP_START + make_deflate_bomb(4000)
    ),
    "1,000,000,000 voxels along": make_nrrd_writer("1 1 1000000000", "encoding: gzip", GZIP_START),
    "lie/ct.nrrd is corrupt": make_nrrd_writer("1024 1024 1024", "encoding: raw", bytes(64)),
    "bomb/ct.nrrd is corrupt": make_nrrd_writer(
        "2 2 2", "encoding: gzip", GZIP_START + make_deflate_bomb(4000)
    ),
    "ct.nrrd stores its voxels in another": make_nrrd_writer(
        "2 2 2", "encoding: raw\ndata file: a", b""
    ),
    "lie/ct.mha is corrupt": make_mha_writer("DimSize = 1024 1024 1024", "ElementDataFile = LOCAL"),
    "ct.mha stores its voxels in another": make_mha_writer(
        "DimSize = 2 2 2", "ElementDataFile = a.raw"
    ),
    "Rectum.nii cannot be read": write_fifos_and_symlink_loops,
}


def test_oversized_scans_are_rejected_without_blocking_others(tmp_path):
    for index, (message, write_scan) in enumerate(WRITERS_BY_MESSAGE.items()):
        directory = tmp_path / f"data/pt{index}" / (message.split("/")[0] if "/" in message else "")
        directory.mkdir(parents=True)
        write_scan(directory)
    (tmp_path / "site.toml").write_text('[dicom]\npatient_id = "folder"')
    report = json.loads(
        run_check_with_rlimits(tmp_path, "--json", "--site", tmp_path / "site.toml")
    )
    for index, message in enumerate(WRITERS_BY_MESSAGE):
        patient_cases = [entry for entry in report["cases"] if entry["patient"] == f"pt{index}"]
        assert message in str(patient_cases)
    assert any(entry["structures"].get("Box") for entry in report["cases"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("study.toml", "#" * (MIB + 1), "over 1 MiB"),
        ("study.toml", "a" + ".a" * 400_000 + " = 1", "too deeply"),
        ("study.toml", "a = " + "{a = " * 100_000, "too deeply"),
        (
            "study.toml",
            f"structures = {[f'S{n}' for n in range(80_000)]}",
            "64 or fewer, got 80,000",
        ),
        ("data/dataset.json", " " * (16 * MIB + 1), "over 16 MiB"),
        ("data/dataset.json", "[" * MIB, "cannot be read as JSON"),
        ("data/dataset.json", json.dumps({"labels": {n: n for n in range(1002)}}), "1,000 labels"),
        ("data/" + "a/" * 33 + "b", "", "over 32 directories deep"),
    ],
    ids=lambda value: value[:12],
)
def test_oversized_settings_and_directories_are_rejected(tmp_path, name, content, message):
    builders.write_volume_layout(tmp_path / "data", "imagesTr/pt1_0000.nii")
    (tmp_path / "study.toml").write_text('structures = ["Box"]')
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(content)
    assert message in run_check_with_rlimits(tmp_path, "--study", tmp_path / "study.toml")


def test_oversized_model_file_is_not_opened(tmp_path):
    (path := tmp_path / "large.safetensors").touch()
    os.truncate(path, model_file.MAX_MODEL_BYTES + 1)
    with raises_code("file-too-large", match="4,096 MiB"):
        model_file.load_ensemble(path)


def test_file_and_mask_limits_apply_to_totals(tmp_path, monkeypatch):
    CtSeriesFixture(tmp_path / "ct").write_structure_set(
        {"A": make_box_contours(), "B": make_box_contours()}
    )
    monkeypatch.setattr(case, "MAX_MASK_VOXELS", 100)
    assert find_single_case(tmp_path).scan.read_masks("A")["A"].voxel_count == 96
    with raises_code("masks-too-large", match="100 voxels"):
        find_single_case(tmp_path).scan.read_masks("AB")
    monkeypatch.setattr(listing, "MAX_FILES", 8)
    assert len(list(listing.iter_files(tmp_path))) == 7
    (tmp_path / "one more").touch()
    with raises_code("too-many-files", match="over 8 "):
        list(listing.iter_files(tmp_path))
