"""Read the segments of a DICOM Segmentation (SEG) as masks, without resampling.

Each frame is located by its own position, so frames may be cropped, omitted or in any order.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import MAX_MASK_VOXELS, DataIssue, MaskInspection
from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.headers import list_frames, parse_image_plane, parse_segment_names
from fedrt.client.data.dicom.parser import (
    DEFLATED_SYNTAX,
    DicomDataset,
    DicomFile,
    DicomParseError,
    read_dicom_file,
    translate_read_errors,
)
from fedrt.client.data.dicom.pixels import PixelDecoder
from fedrt.client.data.dicom.rtstruct_reader import build_duplicate_structure_issue
from fedrt.client.data.dicom.slice_geometry import (
    SLICE_TOLERANCE_FRACTION,
    SliceStack,
    compute_in_plane_vectors_mm,
)
from fedrt.client.data.geometry import EMPTY_MASK, MAX_AXIS_VOXELS, Mask
from fedrt.client.data.volumes.header import GRID_TOLERANCE_VOXELS

_BITS_BY_SEGMENTATION_TYPE = {"BINARY": (1, 8), "FRACTIONAL": (8,), "LABELMAP": (8, 16)}


class _SegmentFrame(NamedTuple):
    """One segment's pixels in one frame, cropped to their bounding box."""

    pixels: NDArray[np.bool_]
    origin_mm: NDArray[np.float64]
    in_plane_vectors_mm: NDArray[np.float64]
    frame_spacing_mm: float  # 0 if the file does not declare it


@dataclass(frozen=True, eq=False)
class SegReader:
    path: Path
    stack: SliceStack

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    def inspect_masks(self, names: Sequence[str]) -> Iterator[MaskInspection]:
        with translate_read_errors(self.path):
            segments_by_name = _read_segments(self.path, names)
        for name in names:
            yield name, *self._assemble_mask(name, segments_by_name[name])

    def _assemble_mask(
        self, name: str, segments: list[list[_SegmentFrame]]
    ) -> tuple[Mask, list[DataIssue]]:
        if not segments:
            return EMPTY_MASK, []
        if len(segments) > 1:
            return EMPTY_MASK, [build_duplicate_structure_issue(name, len(segments))]
        frame_masks = [mask for frame in segments[0] if (mask := self._align_frame(frame))]
        if len(frame_masks) < len(segments[0]):
            issue = DataIssue(
                f"{name} in {self.path} is not on the scan's grid: its pixels lie between or "
                "beyond the scan's, or have another size.",
                "Export the entire series, and the SEG with this series as its reference.",
                is_fatal=True,
                code="grid-mismatch",
            )
            return EMPTY_MASK, [issue]
        start = np.min([mask.offset for mask in frame_masks], axis=0)
        stop = np.max([np.add(mask.offset, mask.voxels.shape) for mask in frame_masks], axis=0)
        voxels = np.zeros(stop - start, bool)
        for mask in frame_masks:
            voxels[Mask(tuple(mask.offset - start), mask.voxels).box] |= mask.voxels
        return self.stack.map_mask_to_grid(Mask(tuple(start.tolist()), voxels)), []

    def _align_frame(self, frame: _SegmentFrame) -> Mask | None:
        """Return `frame` in source slice indices, or None if it is not on the scan's voxels."""
        stack, grid = self.stack, self.stack.grid
        to_index = np.linalg.inv(grid.axis_vectors_mm)
        z = int(np.abs(stack.depths_mm - frame.origin_mm @ stack.normal).argmin())
        origin = (frame.origin_mm - stack.positions_mm[z]) @ to_index
        steps = frame.in_plane_vectors_mm @ to_index
        whole_origin, whole_steps = np.rint(origin), np.rint(steps)
        last_pixel = np.subtract(frame.pixels.shape, 1)
        errors = np.abs(origin - whole_origin) + last_pixel @ np.abs(steps - whole_steps)
        tolerances = (SLICE_TOLERANCE_FRACTION, GRID_TOLERANCE_VOXELS, GRID_TOLERANCE_VOXELS)
        if (errors > tolerances).any() or not np.array_equal(
            whole_steps @ whole_steps.T, np.eye(2)
        ):
            return None
        row_axis, column_axis = np.abs(whole_steps).argmax(axis=1)
        normal_axis = 3 - row_axis - column_axis
        if stack.is_evenly_spaced:
            if frame.frame_spacing_mm > 1.5 * grid.spacing_mm[normal_axis]:
                return None  # each frame would have to fill several slices
        elif normal_axis or whole_origin[0]:
            return None
        whole_origin[0] += z
        corners = np.array([whole_origin, whole_origin + last_pixel @ whole_steps], int)
        if corners.min() < 0 or (corners >= (len(stack.positions_mm), *grid.shape[1:])).any():
            return None
        pixels = np.flip(frame.pixels, tuple(np.flatnonzero(whole_steps.sum(axis=1) < 0)))
        voxels = np.moveaxis(pixels[None], (0, 1, 2), (normal_axis, row_axis, column_axis))
        return Mask(tuple(corners.min(axis=0).tolist()), voxels)


def compute_segment_fingerprints(path: Path, names: Sequence[str]) -> dict[str, frozenset[int]]:
    """Hash the position and pixels of each nonempty frame of `names`."""
    segments_by_name = _read_segments(path, names)
    return {
        name: frozenset(
            hash((*frame.origin_mm.round(2), frame.pixels.shape, frame.pixels.tobytes()))
            for frames in segments_by_name[name]
            for frame in frames
        )
        for name in names
    }


def _read_segments(path: Path, names: Collection[str]) -> dict[str, list[list[_SegmentFrame]]]:
    """Return the frames of each nonempty segment, by name. Names can repeat."""
    file = read_dicom_file(path)
    name_by_number = parse_segment_names(file)
    requested_numbers = {number for number, name in name_by_number.items() if name in names}
    frames_by_number, pixel_count = defaultdict(list), 0
    for number, frame, pixels in _iter_segment_pixels(path, file, requested_numbers):
        if not (crop := Mask.from_dense(pixels[None])).voxels.size:
            continue
        if (pixel_count := pixel_count + crop.voxels.size) > MAX_MASK_VOXELS:
            raise DicomParseError(
                f"its segments span over {MAX_MASK_VOXELS:,} voxels", code="limit-exceeded"
            )
        plane = parse_image_plane(frame, pixels.shape)
        vectors_mm = compute_in_plane_vectors_mm(plane)
        spacing_mm = 0.0
        if frame.get_string(tags.SPACING_BETWEEN_SLICES):
            (spacing_mm,) = frame.get_numbers(tags.SPACING_BETWEEN_SLICES, 1, "slice spacing")
        origin_mm = plane.position_mm + crop.offset[1:] @ vectors_mm
        frames_by_number[number].append(
            _SegmentFrame(crop.voxels[0], origin_mm, vectors_mm, abs(spacing_mm))
        )
    segments_by_name = defaultdict(list)
    for number, frames in frames_by_number.items():
        segments_by_name[name_by_number[number]].append(frames)
    return segments_by_name


def _iter_segment_pixels(
    path: Path, file: DicomFile, requested_numbers: set[int]
) -> Iterator[tuple[int, DicomDataset, NDArray[np.bool_]]]:
    """Yield the segment number, attributes and foreground of each frame of `requested_numbers`."""
    frames, segment_numbers = list_frames(file), parse_segment_names(file).keys()
    segmentation_type = file.get_string(tags.SEGMENTATION_TYPE)
    threshold = 1
    if segmentation_type == "FRACTIONAL":  # half of the maximum, rounded up
        threshold = ((file.get_uint16(tags.MAXIMUM_FRACTIONAL_VALUE) or 255) + 1) // 2
    with _FrameDecoder(path, file, len(frames)) as decoder:
        for index, frame in enumerate(frames):
            if segmentation_type == "LABELMAP":
                values = decoder.read_frame(index)
                for label in requested_numbers.intersection(
                    [0, *np.unique(values[values > 0]).tolist()]
                ):
                    yield label, frame, values == label
            elif (number := frame.get_uint16(tags.REFERENCED_SEGMENT_NUMBER)) in requested_numbers:
                yield number, frame, decoder.read_frame(index) >= threshold
            elif number not in segment_numbers:
                raise DicomParseError(
                    f"its frame {index + 1} belongs to no segment", code="invalid-roi-number"
                )


class _FrameDecoder(PixelDecoder):
    """Adds uncompressed frames of 1, 8 or 16 bits. pydicom misreads one that starts mid-byte."""

    def __init__(self, path: Path, file: DicomFile, frame_count: int) -> None:
        super().__init__()
        self._path, self._file = path, file
        self._shape = (file.get_uint16(tags.ROWS) or 0, file.get_uint16(tags.COLUMNS) or 0)
        self._bit_count = file.get_uint16(tags.BITS_ALLOCATED) or 0
        segmentation_type = file.get_string(tags.SEGMENTATION_TYPE)
        if self._bit_count not in _BITS_BY_SEGMENTATION_TYPE.get(segmentation_type, ()):
            raise DicomParseError(
                f"it has {self._bit_count}-bit pixels of the type {segmentation_type!r:.30}"
            )
        if max(self._shape) > MAX_AXIS_VOXELS:
            raise DicomParseError(
                f"it has over {MAX_AXIS_VOXELS:,} rows or columns", code="limit-exceeded"
            )
        byte_count = ceil(frame_count * prod(self._shape) * self._bit_count / 8)
        if not (byte_count and file.pixel_data_offset) or file.native_pixel_bytes not in (
            None,
            byte_count,
            byte_count + 1,
        ):
            raise DicomParseError(
                f"its pixel data does not match {frame_count} frames of {self._shape}"
            )
        self._inflated_bytes = None
        if file.get_string(tags.TRANSFER_SYNTAX_UID) == DEFLATED_SYNTAX:
            from pydicom import dcmread

            self._inflated_bytes = np.frombuffer(dcmread(path, force=True).PixelData, np.uint8)

    def read_frame(self, index: int) -> NDArray[Any]:
        frame_bit_count = prod(self._shape) * self._bit_count
        first_byte, first_bit = divmod(index * frame_bit_count, 8)
        byte_count = ceil((first_bit + frame_bit_count) / 8)
        if self._inflated_bytes is not None:
            data = self._inflated_bytes[first_byte:][:byte_count]
        elif self._file.native_pixel_bytes:
            offset = self._file.pixel_data_offset + first_byte
            data = np.fromfile(self._path, np.uint8, byte_count, offset=offset)
        else:
            self.decode_frame(self._path, index, values := np.empty(self._shape, np.int16))
            return values.view(np.uint16)
        if len(data) != byte_count:
            raise DicomParseError("it is truncated")
        if self._bit_count == 1:
            data = np.unpackbits(data, bitorder="little")[first_bit:][:frame_bit_count]
        return data.view("<u2" if self._bit_count == 16 else np.uint8).reshape(self._shape)
