"""Parse RTSTRUCT contours and rasterize them onto a scan's slices.

A pixel is inside a structure if its center is, by the even-odd rule. This rule handles all three
encodings of a hole: nested contours, keyholes and XOR.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import DataIssue
from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.parser import (
    FILE_CHANGED_MESSAGE,
    DicomDataset,
    DicomFile,
    DicomParseError,
    parse_decimal_string,
)
from fedrt.client.data.dicom.slice_geometry import (
    SLICE_TOLERANCE_FRACTION,
    SliceStack,
    find_nearest_indices,
)
from fedrt.client.data.geometry import EMPTY_MASK, MAX_EXTENT_MM, Mask

_XOR_CONTOUR_TYPE = "CLOSEDPLANAR_XOR"
# INTERPOLATED_PLANAR is non-standard.
_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", _XOR_CONTOUR_TYPE, "INTERPOLATED_PLANAR")
_OPEN_CONTOUR_TYPES = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")
MAX_CONTOUR_POINTS = 5_000_000  # per structure
MAX_CROSSINGS = 10_000_000  # a body contour has a fiftieth of this
_PLANARITY_TOLERANCE_MM = 0.25  # out-of-plane error allowed for rounding
_COPLANAR_TOLERANCE_MM = 0.06
_MIN_SPIKE_LENGTH_MM = 20
_MAX_PLANE_SPACING_MM = 10  # planes further apart are separate components, not coarser sampling
_MAX_CONTOUR_GAP_MM = 20  # runs of contoured slices further apart are separate components


@dataclass
class RoiContours:
    polygons_mm: list[NDArray[np.float64]] = field(default_factory=list)
    open_contour_count: int = 0  # points and lines, which enclose nothing
    is_xor: bool = False


def group_roi_contours_by_name(file: DicomFile) -> dict[str, list[DicomDataset]]:
    """Group ROIContourSequence items by ROI name, joined on ROI number. Names can repeat."""
    charset = file.get_string(tags.SPECIFIC_CHARACTER_SET)
    if (
        not (rois := file.get_sequence_items(tags.STRUCTURE_SET_ROI_SEQUENCE))
        or tags.ROI_CONTOUR_SEQUENCE not in file
    ):
        raise DicomParseError(FILE_CHANGED_MESSAGE, code="file-changed")
    name_by_number = {
        roi.get_numbers(tags.ROI_NUMBER, 1, "structure number"): roi.get_text(
            tags.ROI_NAME, charset
        )
        for roi in rois
    }
    if len(name_by_number) < len(rois):
        raise DicomParseError(
            "two of its structures have the same ROINumber", code="invalid-roi-number"
        )
    items = file.get_sequence_items(tags.ROI_CONTOUR_SEQUENCE)
    referenced_numbers = [
        item.get_numbers(tags.REFERENCED_ROI_NUMBER, 1, "structure number") for item in items
    ]
    # An empty ROI may lack an item, or a deleted ROI may leave one, but not both in one file.
    if len(name_by_number.keys() & referenced_numbers) < min(len(name_by_number), len(items)):
        raise DicomParseError(
            "its contours and its structures have different ROI numbers", code="invalid-roi-number"
        )
    items_by_name = defaultdict(list)
    for roi_number, item in zip(referenced_numbers, items, strict=True):
        if roi_number in name_by_number:
            items_by_name[name_by_number[roi_number]].append(item)
    return items_by_name


def parse_roi_contours(roi_contour: DicomDataset) -> RoiContours:
    contours = roi_contour.get_sequence_items(tags.CONTOUR_SEQUENCE)
    contour_values = [contour.values.get(tags.CONTOUR_DATA, b"") for contour in contours]
    if (
        sum(contour_data.count(b"\\") + 1 for contour_data in contour_values)
        > 3 * MAX_CONTOUR_POINTS
    ):
        raise DicomParseError(
            f"a structure has over {MAX_CONTOUR_POINTS:,} contour points", code="limit-exceeded"
        )
    roi, seen_values = RoiContours(), set()
    for contour, contour_data in zip(contours, contour_values, strict=True):
        contour_type = contour.get_string(tags.CONTOUR_GEOMETRIC_TYPE)
        if contour_type not in _CLOSED_CONTOUR_TYPES + _OPEN_CONTOUR_TYPES:
            raise DicomParseError(f"a contour has the unknown type {contour_type!r:.30}")
        if (
            contour_type in _OPEN_CONTOUR_TYPES
            or len(points_mm := _parse_contour_points_mm(contour, contour_data)) < 3
        ):
            roi.open_contour_count += 1
        elif contour_type == _XOR_CONTOUR_TYPE or contour_data not in seen_values:
            # Duplicates are skipped: they would cancel under the even-odd rule.
            seen_values.add(contour_data)
            roi.is_xor |= contour_type == _XOR_CONTOUR_TYPE
            roi.polygons_mm.append(points_mm)
    return roi


def _parse_contour_points_mm(contour: DicomDataset, contour_data: bytes) -> NDArray[np.float64]:
    try:
        points_mm = np.fromiter(
            parse_decimal_string(contour_data.removesuffix(b"\0")), float
        ).reshape(-1, 3)
    except ValueError:
        raise DicomParseError(
            "a contour's coordinates are unreadable", code="invalid-contour-data"
        ) from None
    has_point_count = tags.NUMBER_OF_CONTOUR_POINTS in contour
    if has_point_count and contour.get_numbers(tags.NUMBER_OF_CONTOUR_POINTS, 1, "point count") != (
        len(points_mm),
    ):
        raise DicomParseError(
            f"a contour has {len(points_mm)} points, which differs from its NumberOfContourPoints",
            code="contour-point-count-mismatch",
        )
    if not np.abs(points_mm).max(initial=0) < MAX_EXTENT_MM:
        raise DicomParseError(
            f"a contour has coordinates beyond {MAX_EXTENT_MM:,} mm", code="invalid-contour-data"
        )
    return points_mm


def compute_next_vertex_indices(polygons: Sequence[NDArray[np.float64]]) -> NDArray[np.intp]:
    """Return the index of each vertex's successor in the concatenated `polygons`."""
    sizes = np.array([len(polygon) for polygon in polygons])
    next_indices = np.arange(1, sizes.sum() + 1)
    next_indices[sizes.cumsum() - 1] -= sizes
    return next_indices


class ScanlineCrossings(NamedTuple):
    """Intersections of polygon edges with rows of pixel centers."""

    polygon_indices: NDArray[np.intp]
    flat_indices: NDArray[np.intp]  # of the first pixel right of each crossing, in `shape`
    shape: tuple[int, ...]  # the scan shape plus one column

    @classmethod
    def from_polygons(
        cls,
        polygons: Sequence[NDArray[np.float64]],
        slice_indices: Sequence[int],
        shape: tuple[int, ...],
    ) -> Self:
        """Intersect (row, column) `polygons`, on `slice_indices` of a scan with `shape`."""
        sizes = [len(polygon) for polygon in polygons]
        starts = np.concatenate(polygons).round(4)  # snap vertices that lie on pixel centers
        ends = starts[compute_next_vertex_indices(polygons)]
        # Orient all edges alike, so that both sides of a keyhole give identical crossings.
        is_rising = (starts[:, 0] < ends[:, 0])[:, None]
        (y0, x0), (y1, x1) = (
            np.where(is_rising, starts, ends).T,
            np.where(is_rising, ends, starts).T,
        )

        first_rows, stop_rows = (np.ceil(y).clip(0, shape[1]).astype(np.intp) for y in (y0, y1))
        row_counts = stop_rows - first_rows
        if row_counts.sum() > MAX_CROSSINGS:
            raise DicomParseError(
                f"a structure is too intricate, with over {MAX_CROSSINGS:,} edge pixels",
                code="limit-exceeded",
            )
        edge_indices = np.repeat(np.arange(len(row_counts)), row_counts)
        y = np.arange(len(edge_indices)) - np.repeat(row_counts.cumsum() - stop_rows, row_counts)
        x = (
            x0[edge_indices]
            + (y - y0[edge_indices]) * (x1 - x0)[edge_indices] / (y1 - y0)[edge_indices]
        )
        x = np.ceil(x).clip(0, shape[2]).astype(np.intp)
        polygon_indices = np.repeat(np.arange(len(sizes)), sizes)[edge_indices]
        padded_shape = (*shape[:2], shape[2] + 1)
        return cls(
            polygon_indices,
            np.ravel_multi_index((np.take(slice_indices, polygon_indices), y, x), padded_shape),
            padded_shape,
        )

    def fill_mask(self) -> Mask:
        # Coincident crossings cancel in pairs; the remainder spans the bounding box.
        flat_indices, counts = np.unique(self.flat_indices, return_counts=True)
        if not (flat_indices := flat_indices[counts % 2 == 1]).size:
            return EMPTY_MASK
        transitions = np.array(np.unravel_index(flat_indices, self.shape))
        offset = transitions.min(axis=1)
        z, y, x = transitions - offset[:, None]
        box_shape = (z.max() + 1, y.max() + 1, x.max())
        run_lengths = np.diff(
            (z * box_shape[1] + y) * box_shape[2] + x, prepend=0, append=np.prod(box_shape)
        )
        voxels = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(box_shape)
        return Mask(tuple(offset.tolist()), voxels)

    def count_crossed_slices(self) -> int:
        """Count the slices on which two polygons overlap and neither contains the other."""
        entries, exits = (
            self.flat_indices[np.lexsort((self.flat_indices, self.polygon_indices))]
            .reshape(-1, 2)
            .T
        )
        order = np.lexsort((-exits, entries))
        entries, exits = entries[order], exits[order]
        # The next span starts inside this span and ends beyond it, by more than rounding.
        is_crossed = (entries[1:] < exits[:-1] - 1) & (exits[1:] > exits[:-1] + 1)
        return len(np.unique(entries[1:][is_crossed] // (self.shape[1] * self.shape[2])))


def rasterize_roi(
    name: str, roi: RoiContours, stack: SliceStack, *, interpolate: bool
) -> tuple[Mask, list[DataIssue]]:
    """Return the mask of `roi` on the grid of `stack`, and the issues of its contours."""
    if not roi.polygons_mm:
        return EMPTY_MASK, []
    normal, slice_depths_mm = stack.normal, stack.depths_mm
    contour_depths_mm = [polygon @ normal for polygon in roi.polygons_mm]
    if max(map(np.ptp, contour_depths_mm)) > _PLANARITY_TOLERANCE_MM:
        message = f"{name} has contours that are not parallel to the slices."
        hint = "Export it on this scan's slices."
        return EMPTY_MASK, [DataIssue(message, hint, is_fatal=True, code="non-parallel-contours")]
    plane_depths_mm, contours_by_plane = _group_contours_by_plane(
        np.array([depths_mm.mean() for depths_mm in contour_depths_mm])
    )
    plane_by_slice, issues = _assign_planes_to_slices(name, plane_depths_mm, stack)
    if not plane_by_slice:
        return EMPTY_MASK, issues

    to_pixels = np.linalg.pinv(stack.grid.axis_vectors_mm[1:])
    slice_polygons = [
        (z, roi.polygons_mm[i])
        for z, plane in plane_by_slice.items()
        for i in contours_by_plane[plane]
    ]
    polygons = [(points_mm - stack.positions_mm[z]) @ to_pixels for z, points_mm in slice_polygons]
    shape = (len(slice_depths_mm), *stack.grid.shape[1:])
    crossings = ScanlineCrossings.from_polygons(polygons, [z for z, _ in slice_polygons], shape)
    if not (mask := crossings.fill_mask()).voxels.size:
        message = f"{name} is contoured, but covers no voxel of this scan."
        return EMPTY_MASK, [DataIssue(message, "It counts as not contoured.", code="empty-mask")]

    if not roi.is_xor and (slice_count := crossings.count_crossed_slices()):
        message = f"{name} has contours that intersect each other, on {slice_count} of its slices."
        issues.append(
            DataIssue(
                message,
                "The overlap counts as a hole. Review the contours.",
                code="intersecting-contours",
            )
        )
    if _has_spike(roi.polygons_mm):
        message = f"{name} has a contour with one point far from its neighbors."
        issues.append(
            DataIssue(
                message, "Review it for a drawing error or file corruption.", code="contour-spike"
            )
        )
    gaps = list(_iter_slice_gaps(mask, set(plane_by_slice), slice_depths_mm))
    if gaps and interpolate:
        _interpolate_gaps(mask, gaps, slice_depths_mm, stack.grid.spacing_mm[1:])
    elif gaps:
        issues.append(_build_gap_issue(name, gaps))
    return stack.map_mask_to_grid(mask), issues


def _has_spike(polygons_mm: list[NDArray[np.float64]]) -> bool:
    """Return whether a polygon jumps to one distant vertex and returns immediately."""
    points_mm, next_indices = np.concatenate(polygons_mm), compute_next_vertex_indices(polygons_mm)
    edges_mm = points_mm[next_indices] - points_mm
    squared_lengths = np.einsum("ij,ij->i", edges_mm, edges_mm)
    long_edges = np.flatnonzero(squared_lengths > _MIN_SPIKE_LENGTH_MM**2)
    bases_mm = np.linalg.norm(edges_mm[long_edges] + edges_mm[next_indices[long_edges]], axis=1)
    return bool((10 * bases_mm < np.sqrt(squared_lengths[long_edges])).any())


def _group_contours_by_plane(
    depths_mm: NDArray[np.float64],
) -> tuple[NDArray[np.float64], list[NDArray[np.intp]]]:
    """Return the ascending plane depths, and the contour indices in each plane."""
    order = np.argsort(depths_mm)
    contours_by_plane = np.split(
        order, np.flatnonzero(np.diff(depths_mm[order]) > _COPLANAR_TOLERANCE_MM) + 1
    )
    return np.array([depths_mm[plane[0]] for plane in contours_by_plane]), contours_by_plane


def _assign_planes_to_slices(
    name: str, plane_depths_mm: NDArray[np.float64], stack: SliceStack
) -> tuple[dict[int, int], list[DataIssue]]:
    """Map source slice index to plane index. Two planes on one slice would cancel out."""
    slice_depths_mm, step_mm, issues = stack.depths_mm, stack.slice_spacing_mm, []
    low_mm, high_mm = slice_depths_mm[0] - step_mm / 2, slice_depths_mm[-1] + step_mm / 2
    planes_in_scan = np.flatnonzero((plane_depths_mm >= low_mm) & (plane_depths_mm <= high_mm))
    if outside_count := len(plane_depths_mm) - len(planes_in_scan):
        plane_count = len(plane_depths_mm)
        message = f"{name} has no image for {outside_count} of its {plane_count} contour planes."
        issues.append(DataIssue(message, "Export the entire series.", code="contours-outside-scan"))
    nearest_slices = find_nearest_indices(slice_depths_mm, plane_depths_mm[planes_in_scan])
    plane_by_slice = dict(zip(nearest_slices.tolist(), planes_in_scan.tolist(), strict=True))
    offsets_mm = np.abs(slice_depths_mm[nearest_slices] - plane_depths_mm[planes_in_scan])
    if (
        len(plane_by_slice) == len(planes_in_scan)
        and (offsets_mm <= SLICE_TOLERANCE_FRACTION * step_mm).all()
    ):
        return plane_by_slice, issues

    message = f"{name} has contours between the slices, so each slice takes the nearest."
    issues.append(
        DataIssue(
            message,
            "Review it, or export it on this scan's slices.",
            code="contours-between-slices",
        )
    )
    steps_mm = np.diff(plane_depths_mm)
    steps_mm = steps_mm[steps_mm <= _MAX_PLANE_SPACING_MM]
    if not steps_mm.size:
        return plane_by_slice, issues
    # A plane extends halfway to a connected neighbor, and otherwise by half the pitch.
    pitch_mm = float(np.median(steps_mm))
    is_connected = np.diff(plane_depths_mm) <= max(1.5 * pitch_mm, step_mm)
    below_mm, above_mm = np.where(
        [[False, *is_connected], [*is_connected, False]], np.inf, pitch_mm / 2
    )
    nearest_planes = find_nearest_indices(plane_depths_mm, slice_depths_mm)
    offsets_mm = slice_depths_mm - plane_depths_mm[nearest_planes] - 1e-3
    covered_slices = np.flatnonzero(
        (offsets_mm > -below_mm[nearest_planes]) & (offsets_mm <= above_mm[nearest_planes])
    )
    return dict(
        zip(covered_slices.tolist(), nearest_planes[covered_slices].tolist(), strict=True)
    ) or plane_by_slice, issues


def _iter_slice_gaps(
    mask: Mask, contoured_slices: set[int], slice_depths_mm: NDArray[np.float64]
) -> Iterator[tuple[int, int]]:
    """Yield pairs of overlapping contoured slices separated only by uncontoured slices."""
    z0 = mask.offset[0]
    for low_index, high_index in pairwise(
        sorted(contoured_slices.intersection(range(z0, z0 + len(mask.voxels))))
    ):
        are_isolated = contoured_slices.isdisjoint((low_index - 1, high_index + 1))
        is_gap = high_index - low_index > 1 and (
            are_isolated
            or slice_depths_mm[high_index] - slice_depths_mm[low_index] <= _MAX_CONTOUR_GAP_MM
        )
        if is_gap and (mask.voxels[low_index - z0] & mask.voxels[high_index - z0]).any():
            yield low_index, high_index


def _build_gap_issue(name: str, gaps: list[tuple[int, int]]) -> DataIssue:
    # An isolated slice between two gaps indicates contouring of every second or third slice.
    is_sparse = any(lower_gap[1] == upper_gap[0] for lower_gap, upper_gap in pairwise(gaps))
    skipped_count = sum(high_index - low_index - 1 for low_index, high_index in gaps)
    return DataIssue(
        f"{name} skips {skipped_count} of the slices inside it"
        + (", so its mask would be far too small." if is_sparse else "."),
        "Interpolate it in the planning system, or set `interpolate = true` under [dicom].",
        is_fatal=is_sparse,
        code="skipped-slices",
    )


def _interpolate_gaps(
    mask: Mask,
    gaps: list[tuple[int, int]],
    slice_depths_mm: NDArray[np.float64],
    pixel_spacing_mm: tuple[float, ...],
) -> None:
    """Fill `gaps` in place by interpolating the signed distance maps of the bounding slices."""
    from scipy.ndimage import distance_transform_edt

    def compute_signed_distance_mm(z: int) -> NDArray[np.float64]:
        padded_mask = np.pad(mask.voxels[z - mask.offset[0]], 1)
        distances_mm = distance_transform_edt(
            padded_mask, pixel_spacing_mm
        ) - distance_transform_edt(~padded_mask, pixel_spacing_mm)
        return distances_mm[1:-1, 1:-1]

    for low_index, high_index in gaps:
        below_mm, above_mm = (
            compute_signed_distance_mm(low_index),
            compute_signed_distance_mm(high_index),
        )
        for z in range(low_index + 1, high_index):
            fraction = (slice_depths_mm[z] - slice_depths_mm[low_index]) / (
                slice_depths_mm[high_index] - slice_depths_mm[low_index]
            )
            mask.voxels[z - mask.offset[0]] = (1 - fraction) * below_mm + fraction * above_mm > 0
