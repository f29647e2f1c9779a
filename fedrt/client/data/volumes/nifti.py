"""NIfTI-1 I/O with nibabel, plus validation of size, checksum and geometry.

`nibabel.load` is not used: it trusts the suffix, repairs headers, skips the gzip checksum, and
silently prefers the sform to a conflicting qform. ITK also reads NaN and missing data as zeros.
"""

import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BufferedIOBase, BufferedReader
from math import prod
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from nibabel.nifti1 import Nifti1Extension, Nifti1Header, Nifti1Image, data_type_codes
from numpy.typing import NDArray

from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.gzip_reader import GZIP_MAGIC, GzipReader
from fedrt.client.data.volumes.header import (
    Segment,
    VolumeHeader,
    are_grids_close,
    build_corrupt_file_error,
    build_missing_orientation_error,
    build_not_a_volume_error,
)
from fedrt.shared.errors import FedrtError

MAX_HEADER_BYTES = 1 << 26
MAX_TRAILING_BYTES = 1 << 26
MAX_LABEL_TABLE_BYTES = 1 << 20
_SCALAR_TYPE_CODES = {
    data_type_codes.code[np.dtype(name)]
    for name in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8")
}
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # meters, microns
_RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])
_MAX_SHEAR = 1e-3  # cosine between axes; rounded directions stay below it
_MAX_DEFLATE_RATIO = 1032
_W_SQUARED_ERROR = 4e-7  # of 1 - b² - c² - d², from the float32 components of a quaternion
_NON_XML_CHARACTER_PATTERN = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


class _NiftiHeader(Nifti1Header):
    def get_qform_quaternion(self) -> NDArray[np.float64]:
        """Treat w squared as rounding noise below 1e-7, as the reference C library does.

        nibabel's threshold, 3.6e-7, moves the corners of a slightly oblique scan by a voxel.
        """
        vector = np.array([self[f"quatern_{name}"] for name in "bcd"], float)
        w_squared = 1 - vector @ vector
        return np.array([np.sqrt(w_squared) if w_squared > 1e-7 else 0, *vector])


def read_header(path: Path) -> VolumeHeader:
    with _open_nifti(path) as file:
        header = _parse_header(file, path)
        segments = _read_label_table(file, header)
    dtype = header.get_data_dtype()
    grid, aligned_grid, rotation_error_rad = _build_geometry(header, path)
    is_quantized = _is_scaled(header) and dtype.kind != "f"
    return VolumeHeader(
        path,
        grid,
        is_8_bit=dtype.itemsize == 1 and not _is_scaled(header),
        segments=segments,
        quantization_step=abs(float(header["scl_slope"])) if is_quantized else 0,
        aligned_grid=aligned_grid,
        rotation_error_rad=rotation_error_rad,
    )


def read_segments(path: Path) -> list[Segment]:
    with _open_nifti(path) as file:
        if not file.read(_NiftiHeader.single_vox_offset)[_NiftiHeader.sizeof_hdr :].strip(b"\0"):
            return []  # no extensions

    with _open_nifti(path) as file:
        return _read_label_table(file, _parse_header(file, path))


def read_voxels(path: Path) -> NDArray[Any]:
    with _open_nifti(path) as file:
        header = _parse_header(file, path)
        shape, dtype = _get_shape(header), header.get_data_dtype()
        max_ratio = _MAX_DEFLATE_RATIO if isinstance(file.raw, GzipReader) else 1
        if prod(shape) * dtype.itemsize > path.stat().st_size * max_ratio:  # before allocating
            raise build_corrupt_file_error(path)
        offset = max(header.get_data_offset(), header.single_vox_offset)  # some writers store 0
        file.read(offset - header.sizeof_hdr)
        voxels = np.empty(shape, dtype)
        if file.readinto(voxels.data) < voxels.nbytes:
            raise build_corrupt_file_error(path)
        _validate_trailing_bytes(file, voxels, path)
    return voxels * header["scl_slope"] + header["scl_inter"] if _is_scaled(header) else voxels


def encode_volume(
    voxels: NDArray[Any], grid: VoxelGrid, suffix: str, label_name: str | None = None
) -> bytes:
    affine = np.eye(4)
    affine[:3] = (np.vstack([grid.axis_vectors_mm[::-1], grid.origin_mm]) * _RAS_TO_LPS).T
    image = Nifti1Image(voxels.T, affine, dtype=voxels.dtype)
    image.header.set_xyzt_units("mm")
    image.header.set_sform(affine, "scanner")
    if not _is_sheared(grid):  # a qform cannot represent shear
        image.header.set_qform(affine, "scanner")
    if label_name is not None:
        image.header.extensions.append(Nifti1Extension("caret", _format_label_table(label_name)))
    content = image.to_bytes()
    return gzip.compress(content, compresslevel=1, mtime=0) if suffix == ".nii.gz" else content


def _format_label_table(label_name: str) -> bytes:
    extension = ElementTree.Element("CaretExtension")
    information = ElementTree.SubElement(extension, "VolumeInformation", Index="0")
    label = ElementTree.SubElement(
        ElementTree.SubElement(information, "LabelTable"), "Label", Key="1"
    )
    label.text = _NON_XML_CHARACTER_PATTERN.sub("\N{REPLACEMENT CHARACTER}", label_name)
    return ElementTree.tostring(extension)


def _read_label_table(file: BufferedIOBase, header: _NiftiHeader) -> list[Segment]:
    """Read the last label table in Caret's XML format, which TotalSegmentator writes."""
    extensions = file.read(max(0, header.get_data_offset() - header.sizeof_hdr))
    _, start_tag, remainder = extensions.rpartition(b"<LabelTable>")
    content, end_tag, _ = remainder[:MAX_LABEL_TABLE_BYTES].partition(b"</LabelTable>")
    if not start_tag:
        return []
    try:
        table = ElementTree.fromstring(start_tag + content + end_tag)  # a fragment has no DTD
    except ElementTree.ParseError as error:
        raise ValueError("The label table is not well-formed XML.") from error
    return [
        Segment(label.text or "", [value])
        for label in table.iterfind("Label")
        if (value := int(label.get("Key", "")))
    ]


def _validate_trailing_bytes(file: BufferedIOBase, voxels: NDArray[Any], path: Path) -> None:
    """Read to the end, where gzip verifies its checksum. Bytes after the voxels are legal."""
    trailing_bytes = bytearray()
    while len(trailing_bytes) <= MAX_TRAILING_BYTES and (chunk := file.read1(1 << 16)):
        trailing_bytes += chunk
    # Whole planes of nonzero data mean that `dim` or `datatype` is wrong.
    has_extra_planes = trailing_bytes.strip(b"\0") and any(
        len(trailing_bytes) % (voxels.nbytes // size) == 0 for size in voxels.shape
    )
    if has_extra_planes or len(trailing_bytes) > MAX_TRAILING_BYTES:
        raise build_corrupt_file_error(path)


@contextmanager
def _open_nifti(path: Path) -> Iterator[BufferedReader]:
    with path.open("rb") as file:  # a browser may decompress a .nii.gz and keep its name
        is_compressed = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        file.seek(0)
        yield (
            BufferedReader(GzipReader(file), _NiftiHeader.single_vox_offset)
            if is_compressed
            else file
        )


def _parse_header(file: BufferedIOBase, path: Path) -> _NiftiHeader:
    content = file.read(_NiftiHeader.sizeof_hdr)
    if content[4:7] == b"n+2":
        raise FedrtError(
            f"{path} is NIfTI-2.",
            code="unsupported-format",
            hint="Save it as NIfTI-1, NRRD or MHA.",
        )
    if content[344:] != b"n+1\0":
        raise build_corrupt_file_error(path)
    header = _NiftiHeader(content, check=False)
    dimension_count = int(header["dim"][0])
    if not 1 <= dimension_count <= 7 or not 0 <= header["vox_offset"] <= MAX_HEADER_BYTES:
        raise build_corrupt_file_error(path)
    if (
        dimension_count < 3
        or (header["dim"][4 : dimension_count + 1] > 1).any()
        or int(header["datatype"]) not in _SCALAR_TYPE_CODES
    ):
        raise build_not_a_volume_error(path)
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard reads qfac 0 as 1
    return header


def _get_shape(header: _NiftiHeader) -> tuple[int, ...]:
    return tuple(header["dim"][3:0:-1].tolist())


def _is_scaled(header: _NiftiHeader) -> bool:
    slope, intercept = header["scl_slope"], header["scl_inter"]
    return bool(np.isfinite(slope) and slope != 0 and (slope, intercept) != (1, 0))


def _build_geometry(header: _NiftiHeader, path: Path) -> tuple[VoxelGrid, VoxelGrid | None, float]:
    """Return the `grid`, `aligned_grid` and `rotation_error_rad` of a `VolumeHeader`."""
    sform_code, qform_code = int(header["sform_code"]), int(header["qform_code"])
    if max(sform_code, qform_code) <= 0:
        raise build_missing_orientation_error(path, "no qform and no sform")
    if qform_code <= 0:
        return _validate_orthogonal(_build_grid(header.get_sform(), header, path), path), None, 0

    # A negative spacing flips its axis in the standard's formula and in ITK, but not in nibabel.
    signs = np.where(header["pixdim"][1:4] < 0, -1, 1)
    header["pixdim"][1:4] *= signs
    qform, error_rad = header.get_qform(), _compute_rotation_error_rad(header)
    qform_grid = _build_grid(qform * [*signs, 1], header, path)
    if sform_code <= 0:
        return qform_grid, None, error_rad

    sform_grid = _build_grid(header.get_sform(), header, path)
    unsigned_vectors_mm = qform_grid.axis_vectors_mm * signs[::-1, np.newaxis]
    if any(
        are_grids_close(sform_grid, grid, tolerance_voxels=0.5, rotation_error_rad=error_rad)
        for grid in (qform_grid, replace(qform_grid, axis_vectors_mm=unsigned_vectors_mm))
    ):
        return _validate_orthogonal(sform_grid, path), None, 0
    if sform_code == qform_code:
        _validate_orthogonal(sform_grid, path)  # shear explains the difference
    # With different codes, they map to different spaces, but no registration mirrors a patient.
    determinants = np.linalg.det([sform_grid.axis_vectors_mm, qform_grid.axis_vectors_mm])
    is_mirrored = determinants.prod() <= 0
    if sform_code == qform_code or is_mirrored:
        raise FedrtError(
            f"The qform and sform of {path} "
            + ("are mirror images." if is_mirrored else "differ by over half a voxel."),
            code="conflicting-geometry",
            hint="Convert it from DICOM again, or set both to the correct affine.",
        )
    if qform_code < sform_code:  # the scanner's code is the lowest
        return qform_grid, sform_grid, error_rad
    return _validate_orthogonal(sform_grid, path), qform_grid, 0


def _build_grid(affine: NDArray[np.float64], header: _NiftiHeader, path: Path) -> VoxelGrid:
    if not np.isfinite(affine).all():
        raise build_corrupt_file_error(path)
    scale = _RAS_TO_LPS * _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    return VoxelGrid(_get_shape(header), affine[:3, 3] * scale, affine[:3].T[2::-1] * scale)


def _compute_rotation_error_rad(header: _NiftiHeader) -> float:
    """Bound the qform's rounding error, which peaks near a half turn, as in an axial scan."""
    w_squared = header.get_qform_quaternion()[0] ** 2
    min_w, max_w = np.sqrt([max(w_squared - _W_SQUARED_ERROR, 0), w_squared + _W_SQUARED_ERROR])
    return 2 * float(max_w - min_w)


def _validate_orthogonal(grid: VoxelGrid, path: Path) -> VoxelGrid:
    if _is_sheared(grid):
        raise FedrtError(
            f"{path} is sheared, as by gantry tilt, and NIfTI readers disagree on such files.",
            code="sheared-grid",
            hint="Use the DICOM export, or resample the scan and its masks.",
        )
    return grid


def _is_sheared(grid: VoxelGrid) -> bool:
    products = np.triu(grid.axis_vectors_mm @ grid.axis_vectors_mm.T, 1)
    return bool((abs(products) > _MAX_SHEAR * np.outer(grid.spacing_mm, grid.spacing_mm)).any())
