"""Collect the images of one CT series, and build a slice stack from them."""

import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import DataIssue, Modality
from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.config import DicomConfig, contains_any_phrase
from fedrt.client.data.dicom.headers import DicomHeader, ImagePlane, SeriesHeader, list_frames
from fedrt.client.data.dicom.parser import (
    NOT_HU_CODE,
    DicomParseError,
    build_unreadable_file_issue,
    read_dicom_file,
)
from fedrt.client.data.dicom.slice_geometry import (
    SAME_SLICE_TOLERANCE_MM,
    SliceGeometryError,
    SliceStack,
    compute_in_plane_vectors_mm,
    compute_slice_normal,
    find_near_duplicate_slices,
)
from fedrt.shared.records import compute_digest

# A CBCT also has the modality `CT`; only equipment and description identify it.
_CBCT_PATTERN = re.compile(r"cbct|cone.?beam", re.I)
_LINAC_PATTERN = re.compile(
    r"patient verification|on-board imager|truebeam|halcyon|ethos|hypersight|\b(obi|xvi|rds)\b"
    r"|elekta(?!.*(monaco|oncentra|focal|gammaplan))",  # Elekta planning systems re-export true CTs
    re.I,
)


class SliceAttributes(NamedTuple):
    """The attributes that the slices of an acquisition usually share."""

    series: SeriesHeader
    plane: ImagePlane  # without position and counters
    is_lossy: bool

    def has_geometry_of(self, other: SliceAttributes) -> bool:
        value_pairs = zip(
            self.plane.orientation + self.plane.pixel_spacing_mm,
            other.plane.orientation + other.plane.pixel_spacing_mm,
            strict=True,
        )
        return (
            self.series.frame_of_reference_uid == other.series.frame_of_reference_uid
            and self.plane.shape == other.plane.shape
            and all(abs(value - other_value) < 2e-4 for value, other_value in value_pairs)
        )


class SliceTable:
    """The slices with one SeriesInstanceUID, in compact arrays: an export can have a million."""

    def __init__(self, series: SeriesHeader, patient: str) -> None:
        self.series, self.patient = series, patient
        self.paths: list[Path] = []
        self.frame_indices = array("I")  # each slice's frame index within its file
        self.instance_uid_hashes = array("q")
        self.attributes: list[SliceAttributes] = []  # equal values share one object
        self.counters = array("d")  # each slice's `ImagePlane.counters`, concatenated
        self.read_issues: list[DataIssue] = []
        self.non_hu_issues: list[DataIssue] = []
        self._positions_mm = array("d")
        self._interned_attributes: dict[SliceAttributes, SliceAttributes] = {}
        self._fingerprints_by_path: dict[Path, list[tuple[object, ...]]] = {}

    def add_file(self, path: Path, header: DicomHeader) -> None:
        if not header.planes:
            issues = self.non_hu_issues if header.error_code == NOT_HU_CODE else self.read_issues
            issues.append(
                build_unreadable_file_issue(path, header.error_message, header.error_code)
            )
        for index, plane in enumerate(header.planes):
            attributes = SliceAttributes(
                header.series, plane._replace(position_mm=(), counters=()), header.is_lossy
            )
            self.attributes.append(self._interned_attributes.setdefault(attributes, attributes))
            self.paths.append(path)
            self.frame_indices.append(index)
            self.instance_uid_hashes.append(header.instance_uid_hash)
            self.counters.extend(plane.counters)
            self._positions_mm.extend(plane.position_mm)

    @property
    def positions_mm(self) -> NDArray[np.float64]:
        return np.reshape(self._positions_mm, (-1, 3))

    def compute_depths_mm(self, reference_index: int) -> NDArray[np.float64]:
        """Project every position onto the normal of slice `reference_index`."""
        plane = self.attributes[reference_index].plane
        return self.positions_mm @ compute_slice_normal(compute_in_plane_vectors_mm(plane))

    def iter_coincident_slices(
        self, indices: Sequence[int], depths_mm: Sequence[float]
    ) -> Iterator[tuple[int, int]]:
        """Yield each slice of `indices` that repeats a position, with the first slice there."""
        first_index, *other_indices = sorted(indices, key=depths_mm.__getitem__)
        for index in other_indices:
            if depths_mm[index] - depths_mm[first_index] > SAME_SLICE_TOLERANCE_MM:
                first_index = index
            else:
                yield index, first_index

    def are_identical(self, index: int, other_index: int) -> bool:
        """Return whether two slices have the same pixels and position, regardless of UIDs."""
        return self._read_fingerprint(index) == self._read_fingerprint(other_index)

    def _read_fingerprint(self, index: int) -> tuple[object, ...]:
        if (path := self.paths[index]) not in self._fingerprints_by_path:
            self._fingerprints_by_path[path] = _compute_frame_fingerprints(path)
        return self._fingerprints_by_path[path][self.frame_indices[index]]


class ImageSeries:
    """The slices of `table` that form one scan: all of them, or one of several acquisitions."""

    def __init__(
        self,
        table: SliceTable,
        indices: Sequence[int],
        *,
        acquisition_number: int = 0,
        ignored_count: int = 0,
    ) -> None:
        self.table, self.patient, self.indices = table, table.patient, array("I", indices)
        self.series = table.attributes[indices[0]].series if indices else table.series
        self.acquisition_number = acquisition_number  # from 1, or 0 if it is the only one
        self.ignored_count = ignored_count  # the table's images that belong to no scan

    @property
    def instance_uid_hashes(self) -> Iterator[int]:
        return map(self.table.instance_uid_hashes.__getitem__, self.indices)

    @property
    def read_issues(self) -> list[DataIssue]:
        return self.table.read_issues + ([] if self.indices else self.table.non_hu_issues[:1])

    @property
    def is_lossy(self) -> bool:
        return any(self.table.attributes[index].is_lossy for index in self.indices)

    @property
    def label(self) -> str:
        series = self.series
        suffix = [f"#{self.acquisition_number}"] if self.acquisition_number else []
        return build_scan_label(
            series.date,
            series.description,
            *suffix,
            identity=(series.uid, series.frame_of_reference_uid, *suffix),
        )

    def infer_modality(self, dicom_config: DicomConfig) -> Modality:
        text = f"{self.series.equipment} {self.series.description}"
        if contains_any_phrase(text, dicom_config.ct):
            return "CT"
        is_cbct = _CBCT_PATTERN.search(text) or _LINAC_PATTERN.search(self.series.equipment)
        return "CBCT" if is_cbct or contains_any_phrase(text, dicom_config.cbct) else "CT"

    def build_stack(self) -> tuple[SliceStack, list[tuple[Path, int]]]:
        """Return the stack and each slice's (path, frame index), without duplicate slices."""
        table, first_attributes = self.table, self.table.attributes[self.indices[0]]
        if not all(
            table.attributes[index] is table.attributes[previous]
            or table.attributes[index].has_geometry_of(first_attributes)
            for previous, index in pairwise(self.indices)
        ):
            raise SliceGeometryError(
                "The slices differ in size, spacing, orientation or frame of reference.",
                code="mixed-slice-geometry",
            )
        depths_mm = table.compute_depths_mm(self.indices[0])
        indices = self._sort_unique_slices(depths_mm.tolist())
        try:
            stack = SliceStack.from_positions(first_attributes.plane, table.positions_mm[indices])
        except SliceGeometryError as error:
            if error.code != "irregular-slice-spacing":
                raise
            near_duplicates = find_near_duplicate_slices(depths_mm[indices])
            indices = [index for z, index in enumerate(indices) if z not in near_duplicates]
            stack = SliceStack.from_positions(first_attributes.plane, table.positions_mm[indices])
        return stack, [(table.paths[index], table.frame_indices[index]) for index in indices]

    def _sort_unique_slices(self, depths_mm: list[float]) -> list[int]:
        copy_indices = set()
        for index, first_index in self.table.iter_coincident_slices(self.indices, depths_mm):
            if not self.table.are_identical(index, first_index):
                file_names = dict.fromkeys(self.table.paths[i].name for i in (first_index, index))
                raise SliceGeometryError(
                    f"There are different images at one position in {' and '.join(file_names)}, "
                    "and no attribute or structure set separates them into acquisitions.",
                    code="duplicate-slice-position",
                )
            copy_indices.add(index)
        return sorted(set(self.indices) - copy_indices, key=depths_mm.__getitem__)


def build_scan_label(*words: str, identity: Iterable[str]) -> str:
    """Join `words` into a readable label, with a unique suffix hashed from `identity`."""
    text = "".join(character if character.isprintable() else " " for character in " ".join(words))
    return " ".join([*text[:48].split(), compute_digest(*identity)[:6]])


def _compute_frame_fingerprints(path: Path) -> list[tuple[object, ...]]:
    """Return a fingerprint for each frame that is equal for duplicates, regardless of UIDs."""
    try:
        file = read_dicom_file(path)
        frames = list_frames(file)
        with path.open("rb") as content:
            content.seek(file.pixel_data_offset)
            pixels = hashlib.file_digest(content, "sha256").digest()
    except (DicomParseError, OSError) as error:
        raise SliceGeometryError(
            f"{path} cannot be read: {error}.", code="unreadable-file"
        ) from None
    compared_tags = (tags.IMAGE_POSITION_PATIENT, tags.RESCALE_SLOPE, tags.RESCALE_INTERCEPT)
    return [
        (pixels, index, *map(frame.get_string, compared_tags)) for index, frame in enumerate(frames)
    ]
