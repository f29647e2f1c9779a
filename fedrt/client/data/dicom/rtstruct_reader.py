"""Read the structures of an RT Structure Set as masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedrt.client.data.case import DataIssue, MaskInspection
from fedrt.client.data.dicom.parser import read_dicom_file, translate_read_errors
from fedrt.client.data.dicom.rasterization import (
    RoiContours,
    group_roi_contours_by_name,
    parse_roi_contours,
    rasterize_roi,
)
from fedrt.client.data.dicom.slice_geometry import SliceStack
from fedrt.client.data.geometry import EMPTY_MASK, Mask


@dataclass(frozen=True, eq=False)
class RtstructReader:
    path: Path
    stack: SliceStack
    interpolate: bool

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    def inspect_masks(self, names: Sequence[str]) -> Iterator[MaskInspection]:
        with translate_read_errors(self.path):
            for name, rois in _iter_rois(self.path, names):
                yield name, *self._rasterize_structure(name, rois)

    def _rasterize_structure(
        self, name: str, rois: list[RoiContours]
    ) -> tuple[Mask, list[DataIssue]]:
        closed_rois = [roi for roi in rois if roi.polygons_mm]
        if len(closed_rois) > 1:
            return EMPTY_MASK, [build_duplicate_structure_issue(name, len(closed_rois))]
        if closed_rois:
            return rasterize_roi(name, closed_rois[0], self.stack, interpolate=self.interpolate)
        if any(roi.open_contour_count for roi in rois):
            message = f"{name} is a point or line, and has no volume."
            return EMPTY_MASK, [
                DataIssue(message, "It counts as not contoured.", code="open-contours")
            ]
        return EMPTY_MASK, []


def build_duplicate_structure_issue(name: str, structure_count: int) -> DataIssue:
    return DataIssue(
        f"{structure_count} structures have the name {name}.",
        "Rename all but one, and export again.",
        is_fatal=True,
        code="duplicate-structure",
    )


def compute_roi_fingerprints(path: Path, names: Sequence[str]) -> dict[str, frozenset[int]]:
    """Hash each polygon of `names`, regardless of its first vertex and its direction."""
    return {
        name: frozenset(
            hash(np.unique(np.rint(100 * polygon_mm).astype(int), axis=0).tobytes())
            for roi in rois
            for polygon_mm in roi.polygons_mm
        )
        for name, rois in _iter_rois(path, names)
    }


def _iter_rois(path: Path, names: Sequence[str]) -> Iterator[tuple[str, list[RoiContours]]]:
    items_by_name = group_roi_contours_by_name(read_dicom_file(path))
    for name in names:
        yield name, [parse_roi_contours(item) for item in items_by_name[name]]
