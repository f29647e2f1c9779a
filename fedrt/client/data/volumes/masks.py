"""Read structures from binary masks and label maps."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import DataIssue, MaskInspection
from fedrt.client.data.geometry import EMPTY_MASK, Mask, VoxelGrid
from fedrt.client.data.volumes.header import (
    Segment,
    VolumeHeader,
    align_to_grid,
    build_corrupt_file_error,
)
from fedrt.client.data.volumes.io import (
    read_volume_header,
    read_volume_layers,
    read_volume_segments,
)
from fedrt.client.data.volumes.naming import is_mask_name
from fedrt.shared.config.settings import normalize_structure_name
from fedrt.shared.errors import FedrtError

_DEFAULT_SLICER_NAME_PATTERN = re.compile(r"Segment_\d+")
_MIN_LABEL_TOLERANCE = 0.01  # for rescaled labels that were then saved as floats
_MAX_LABEL_TOLERANCE = 0.4
_MAX_LABEL_COUNT = 1 << 16  # a file with more distinct values has unnamed ones


@dataclass(frozen=True, eq=False)
class MaskFile:
    path: Path
    segments: Sequence[Segment]
    ignore_label: int | None = None


def describe_mask_files(named_paths: Sequence[tuple[str, Path]]) -> list[MaskFile]:
    """Name each file's structures from its header, or else by the name derived from its path."""
    files = [MaskFile(path, _list_segments(name, path)) for name, path in named_paths]
    name_counts = Counter(segment.name for file in files for segment in file.segments)
    # `Lung_L.seg.nrrd` and `Lung_R.seg.nrrd` may each have one segment named `Lung`.
    return [
        replace(file, segments=[file.segments[0]._replace(name=name)])
        if len(file.segments) == 1 and name_counts[file.segments[0].name] > 1
        else file
        for file, (name, _) in zip(files, named_paths, strict=True)
    ]


def _list_segments(name_in_path: str, path: Path) -> Sequence[Segment]:
    with suppress(FedrtError):  # reported when the mask is read
        if not (segments := read_volume_segments(path)) or is_mask_name(name_in_path):
            return segments or [Segment(name_in_path)]
        header = read_volume_header(path)
        if len(header.segments) > 1:
            if not _is_extracted_mask(header, name_in_path):
                return header.segments
        elif header.is_slicer_segmentation and _DEFAULT_SLICER_NAME_PATTERN.fullmatch(
            header.segments[0].name
        ):
            return [header.segments[0]._replace(name=name_in_path)]
        else:
            return header.segments
    return [Segment(name_in_path)]


def _is_extracted_mask(header: VolumeHeader, name_in_path: str) -> bool:
    """Return whether this is a binary mask that was saved with a copy of a label map's header."""
    if header.is_slicer_segmentation:
        return False
    keys = {normalize_structure_name(segment.name) for segment in header.segments}
    values = _read_layers(header)[0].slice_ranges.keys()
    return values <= {1} or (len(values) == 1 and normalize_structure_name(name_in_path) in keys)


def is_on_image_grid(path: Path, image_header: VolumeHeader) -> bool:
    try:
        header = read_volume_header(path)
        if header.is_slicer_segmentation:  # only its foreground must be on the grid
            _read_layers(header, image_header)
        else:
            align_to_grid(np.broadcast_to(False, header.grid.shape), header, image_header)
    except FedrtError:
        return False
    return True


def iter_file_masks(
    files: Sequence[MaskFile], names: Sequence[str], image_header: VolumeHeader
) -> Iterator[MaskInspection]:
    """Yield the masks of `names` on the image's grid, in order, reading each file once."""
    sources = defaultdict(list)
    for file in files:
        for segment in file.segments:
            sources[segment.name].append((file, segment))
    last_index_by_file = {sources[name][0][0]: index for index, name in enumerate(names)}
    contents: dict[MaskFile, list[_Layer] | DataIssue] = {}
    for index, name in enumerate(names):
        (file, segment), *duplicates = sources[name]
        if duplicates:
            issue = DataIssue(
                f"Two masks of {image_header.path} are named {name}.",
                "Rename or remove one of them.",
                is_fatal=True,
                code="duplicate-structure",
            )
            yield name, EMPTY_MASK, [issue]
            continue
        if file not in contents:
            try:
                contents[file] = _read_mask_file(file, image_header)
            except FedrtError as error:
                contents[file] = DataIssue.from_error(error)
        content = contents.pop(file) if index == last_index_by_file[file] else contents[file]
        if isinstance(content, DataIssue):
            yield name, EMPTY_MASK, [content]
        else:
            yield name, content[segment.layer].extract_mask(segment.values), []


class _Layer:
    """The bounding box of the nonzero labels of a 3D array."""

    def __init__(self, values: NDArray[Any], offset: tuple[int, ...] = (0, 0, 0)) -> None:
        self.foreground = Mask.from_dense(values != 0)
        self.values = values[self.foreground.box]
        self.offset = tuple(np.add(offset, self.foreground.offset).tolist())

    @cached_property
    def slice_ranges(self) -> dict[float, tuple[int, int]]:
        """The start and stop of the slices that contain each nonzero value."""
        ranges: dict[float, tuple[int, int]] = {}
        for z, plane in enumerate(self.values):
            for value in np.unique(plane[plane != 0]).tolist():
                ranges[value] = ranges.get(value, (z,))[0], z + 1
            if len(ranges) > _MAX_LABEL_COUNT:
                break
        return ranges

    def extract_mask(self, label_values: Sequence[int] | None) -> Mask:
        if label_values is None:
            return Mask(self.offset, self.foreground.voxels) if self.values.size else EMPTY_MASK
        if not (present_values := self.slice_ranges.keys() & set(label_values)):
            return EMPTY_MASK
        starts, stops = zip(*(self.slice_ranges[value] for value in present_values), strict=True)
        slices = self.values[min(starts) : max(stops)]
        foreground = reduce(np.logical_or, (slices == value for value in present_values))
        return Mask.from_dense(foreground, (self.offset[0] + min(starts), *self.offset[1:]))


def _read_mask_file(file: MaskFile, image_header: VolumeHeader) -> list[_Layer]:
    header = read_volume_header(file.path)
    layers = _read_layers(header, image_header)
    if any(segment.layer >= len(layers) for segment in file.segments):
        raise build_corrupt_file_error(file.path)
    for index, layer in enumerate(layers):
        segments = [segment for segment in file.segments if segment.layer == index]
        if any(segment.values is None for segment in segments):
            _validate_binary_values(layer, file.path)
        else:
            _validate_label_values(layer, file, segments)
    return layers


def _read_layers(header: VolumeHeader, image_header: VolumeHeader | None = None) -> list[_Layer]:
    """Read each layer, on the grid of `image_header` if it is given."""
    layers = []
    for values in read_volume_layers(header):
        offset: tuple[int, ...] = (0, 0, 0)
        if image_header and header.is_slicer_segmentation:
            values, offset = _align_foreground(values, header, image_header)
        elif image_header:
            values, offset = align_to_grid(values, header, image_header)
        layers.append(_round_labels(_Layer(values, offset), header.quantization_step))
    return layers


def _align_foreground(
    values: NDArray[Any], header: VolumeHeader, image_header: VolumeHeader
) -> tuple[NDArray[Any], tuple[int, ...]]:
    """Ignore the background: Slicer's extent may exceed the image's, and is arbitrary if empty."""
    layer, grid = _Layer(values), header.grid
    if not layer.values.size:
        return layer.values, layer.offset
    origin_mm = grid.origin_mm + np.array(layer.offset) @ grid.axis_vectors_mm
    cropped_grid = VoxelGrid(layer.values.shape, origin_mm, grid.axis_vectors_mm)
    return align_to_grid(layer.values, replace(header, grid=cropped_grid), image_header)


def _round_labels(layer: _Layer, quantization_step: float) -> _Layer:
    """Undo the error of storing integer labels with a slope: 1.00002 is label 1."""
    if layer.values.dtype.kind != "f" or not layer.values.size:
        return layer
    labels = np.rint(layer.values)
    tolerance = min(_MIN_LABEL_TOLERANCE + quantization_step / 2, _MAX_LABEL_TOLERANCE)
    has_rounding_error = 0 < abs(layer.values - labels).max() <= tolerance
    return _Layer(labels, layer.offset) if has_rounding_error and labels.any() else layer


def _validate_binary_values(layer: _Layer, path: Path) -> None:
    values = layer.values[layer.foreground.voxels]
    if values.size and values.min() != values.max():
        raise FedrtError(
            f"{path} is not a binary mask: its nonzero values range from "
            f"{values.min():.4g} to {values.max():.4g}.",
            code="non-binary-mask",
            hint="Save one binary file per structure, or name the labels in a .seg.nrrd header "
            "or an nnU-Net dataset.json.",
        )


def _validate_label_values(layer: _Layer, file: MaskFile, segments: Sequence[Segment]) -> None:
    present_values = set(layer.slice_ranges)
    if file.ignore_label in present_values:
        raise FedrtError(
            f"{file.path} uses the ignore label, so its structures may be incomplete.",
            code="ignore-label",
            hint="Complete the contours, or exclude the case.",
        )
    if undefined := present_values.difference(*(segment.values or () for segment in segments)):
        raise FedrtError(
            f"{file.path} has the value {min(undefined):g}, which is not a named label.",
            code="undefined-label",
            hint="Name it where the other labels are named, in dataset.json or the file's header, "
            "or correct the file.",
        )
