"""NRRD and MHA I/O and resampling with SimpleITK.

Files are validated before ITK reads them: it opens any other file that a header names, allocates
as much memory as the header declares, crashes on a wrong `NDims`, and accepts corrupt streams.
"""

import os
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from fedrt.client.data.case import MAX_MASK_VOXELS
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.header import (
    Segment,
    VolumeHeader,
    build_corrupt_file_error,
    build_missing_orientation_error,
    build_not_a_volume_error,
    get_volume_suffix,
)
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import escape_surrogates

MAX_HEADER_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 14
_HEADER_END_PATTERNS = {
    ".nrrd": re.compile(rb"\n\r?\n|\Z"),
    ".mha": re.compile(rb"ElementDataFile[^\n]*+\n?"),
}
_HEADER_FIELD_PATTERN = re.compile(r"(?m)^([\w ]++)(?::(?!=)|=)(.*)")
_SEGMENT_FIELD_PATTERN = re.compile(r"Segment(\d{1,9})_(Name|Layer|LabelValue)")
_NON_3D_PATTERN = re.compile(r"ndims(?![ \t]*=[ \t]*3[ \t]*\n)")
_SKIP_FIELDS = ("byteskip", "lineskip", "headersize")  # declare padding before the voxels
_IMAGE_IO_BY_SUFFIX = {".nrrd": "NrrdImageIO", ".mha": "MetaImageIO"}


@dataclass(frozen=True)
class VoxelPayload:
    """The location and encoding of the voxel bytes in a file."""

    path: Path
    offset: int
    encoding: Literal["raw", "compressed", "text"]
    max_extra_bytes: int  # tolerated beyond the voxels, such as a trailing newline

    @classmethod
    def from_file(cls, path: Path) -> Self:
        with path.open("rb") as file:
            content = file.read(MAX_HEADER_BYTES)
        if not (header_end := _HEADER_END_PATTERNS[get_volume_suffix(path)].search(content)):
            raise build_corrupt_file_error(path)
        text = content[: header_end.end()].decode("latin-1").lower().replace("\r", "\n")
        if get_volume_suffix(path) == ".mha" and _NON_3D_PATTERN.search(text):
            raise build_not_a_volume_error(path)
        fields = {
            key.replace(" ", ""): value.strip()
            for key, value in _HEADER_FIELD_PATTERN.findall(text)
        }
        if "datafile" in fields or fields.get("elementdatafile", "local") != "local":
            raise FedrtError(
                f"{path} stores its voxels in another file.",
                code="unsupported-format",
                hint="Save it as a single file.",
            )
        if header_end.end() == len(content):
            raise build_corrupt_file_error(path)
        if fields.keys().isdisjoint(("spacedirections", "elementspacing", "elementsize")):
            raise build_missing_orientation_error(
                path, "no `space directions` (NRRD) or `ElementSpacing` (MHA)"
            )
        has_skip = any(fields.get(skip, "0") != "0" for skip in _SKIP_FIELDS)
        return cls(
            path, header_end.end(), _detect_encoding(fields), MAX_HEADER_BYTES if has_skip else 1
        )

    def validate_size(self, voxel_count: int, bytes_per_voxel: int) -> None:
        """Raise unless the payload contains exactly `voxel_count` voxels."""
        byte_count, expected_bytes = (
            self.path.stat().st_size - self.offset,
            voxel_count * bytes_per_voxel,
        )
        if self.encoding == "compressed":
            byte_count = self._count_decompressed_bytes(
                max_bytes=expected_bytes + self.max_extra_bytes
            )
        has_expected_size = expected_bytes <= byte_count <= expected_bytes + self.max_extra_bytes
        if not (byte_count >= voxel_count if self.encoding == "text" else has_expected_size):
            raise build_corrupt_file_error(self.path)

    def _count_decompressed_bytes(self, max_bytes: int) -> int:
        stream, byte_count = zlib.decompressobj(wbits=zlib.MAX_WBITS + 32), 0  # either zlib or gzip
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while not stream.eof and byte_count <= max_bytes and (chunk := file.read(_CHUNK_BYTES)):
                byte_count += len(stream.decompress(chunk))
        if not stream.eof:
            raise build_corrupt_file_error(self.path)
        return byte_count


def _detect_encoding(fields: dict[str, str]) -> Literal["raw", "compressed", "text"]:
    encoding = fields.get("encoding", "raw")
    if encoding in ("gz", "gzip") or fields.get("compresseddata", "").startswith(("t", "1")):
        return "compressed"
    is_binary = encoding == "raw" and fields.get("binarydata", "t").startswith(("t", "1"))
    return "raw" if is_binary else "text"


def read_header(path: Path) -> VolumeHeader:
    VoxelPayload.from_file(path)
    reader = _create_reader(path)
    axis_vectors_mm = (np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()).T[::-1]
    grid = VoxelGrid(reader.GetSize()[::-1], np.array(reader.GetOrigin()), axis_vectors_mm)
    if (voxel_count := prod(grid.shape) * reader.GetNumberOfComponents()) > MAX_MASK_VOXELS and (
        not grid.limit_violation
    ):
        raise FedrtError(
            f"The layers of {path} have {voxel_count:,} voxels, and the limit is "
            f"{MAX_MASK_VOXELS:,}.",
            code="masks-too-large",
            hint="Save fewer overlapping segments in one file.",
        )
    segments = _read_slicer_segments(reader)
    return VolumeHeader(
        path,
        grid,
        _get_dtype(reader).itemsize == 1,
        segments,
        is_slicer_segmentation=bool(segments),
    )


def read_segments(path: Path) -> list[Segment]:
    return list(read_header(path).segments) if get_volume_suffix(path) == ".nrrd" else []


def _read_slicer_segments(reader: sitk.ImageFileReader) -> list[Segment]:
    fields_by_index: dict[int, dict[str, str]] = defaultdict(dict)
    for key in reader.GetMetaDataKeys():
        if match := _SEGMENT_FIELD_PATTERN.fullmatch(key):
            fields_by_index[int(match[1])][match[2]] = reader.GetMetaData(key).strip()
    # Before Slicer 4.11, each segment was a binary mask in a separate layer.
    segments = [
        Segment(
            escape_surrogates(fields.get("Name") or f"Segment_{index + 1}"),
            [int(fields["LabelValue"])] if "LabelValue" in fields else None,
            int(fields.get("Layer", 0 if "LabelValue" in fields else index)),
        )
        for index, fields in sorted(fields_by_index.items())
    ]
    if any(segment.layer < 0 for segment in segments):
        raise ValueError("A segment has a negative layer index.")
    return segments


def read_voxels(path: Path) -> NDArray[Any]:
    payload, reader = VoxelPayload.from_file(path), _create_reader(path)
    value_count = prod(reader.GetSize()) * reader.GetNumberOfComponents()
    payload.validate_size(value_count, _get_dtype(reader).itemsize)
    return sitk.GetArrayFromImage(reader.Execute())


def to_itk_image(voxels: NDArray[Any], grid: VoxelGrid) -> sitk.Image:
    image = sitk.GetImageFromArray(voxels)
    image.SetOrigin(grid.origin_mm.tolist())
    image.SetSpacing(grid.spacing_mm[::-1])
    image.SetDirection(_compute_direction_cosines(grid))
    return image


def resample_volume(
    voxels: NDArray[Any],
    source_grid: VoxelGrid,
    target_grid: VoxelGrid,
    transform: sitk.Transform | None = None,
    *,
    fill_value: float | None,
) -> NDArray[np.float32]:
    """Interpolate linearly. Points outside get `fill_value`, or the nearest value if it is None."""
    image = sitk.Resample(
        to_itk_image(voxels, source_grid),
        target_grid.shape[::-1],
        transform or sitk.Transform(),
        sitk.sitkLinear,
        target_grid.origin_mm.tolist(),
        target_grid.spacing_mm[::-1],
        _compute_direction_cosines(target_grid),
        fill_value or 0,
        sitk.sitkFloat32,
        fill_value is None,
    )
    return sitk.GetArrayFromImage(image)


def _compute_direction_cosines(grid: VoxelGrid) -> list[float]:
    return (grid.axis_vectors_mm[::-1].T / grid.spacing_mm[::-1]).ravel().tolist()


def encode_volume(voxels: NDArray[Any], grid: VoxelGrid, suffix: str) -> bytes:
    with TemporaryDirectory() as directory:
        path = Path(directory, "image" + suffix)
        sitk.WriteImage(to_itk_image(voxels, grid), path, useCompression=True, compressionLevel=1)
        return path.read_bytes()


def _create_reader(path: Path) -> sitk.ImageFileReader:
    if escape_surrogates(os.fspath(path)) != os.fspath(path):
        raise FedrtError(
            f"The path {path} is not UTF-8, so ITK cannot open it.",
            code="non-utf8-path",
            hint="Rename it.",
        )
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_IMAGE_IO_BY_SUFFIX[get_volume_suffix(path)])
    reader.SetFileName(os.fspath(path))
    reader.ReadImageInformation()
    is_scalar_or_layered = reader.GetNumberOfComponents() == 1 or _read_slicer_segments(reader)
    if (
        reader.GetDimension() != 3
        or not is_scalar_or_layered
        or _get_dtype(reader).kind not in "iuf"
    ):
        raise build_not_a_volume_error(path)
    return reader


def _get_dtype(reader: sitk.ImageFileReader) -> np.dtype[Any]:
    return sitk.GetArrayFromImage(sitk.Image(1, 1, reader.GetPixelID())).dtype
