"""Separate the acquisitions, phases and stray images that share a SeriesInstanceUID.

A differing attribute alone separates nothing: an axial scan numbers each couch position as an
acquisition. Groups of slices are separate scans only if they do not continue one another.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.dicom.references import StructureSetFile
from fedrt.client.data.dicom.series import ImageSeries, SliceAttributes, SliceTable
from fedrt.client.data.dicom.slice_geometry import (
    SAME_SLICE_TOLERANCE_MM,
    SliceGeometryError,
    are_evenly_spaced,
    compute_max_gap_mm,
)

_MIN_POSITIONS = 3  # a group with fewer consists of stray images
_MIN_INTERLEAVED_SLICES = 6  # fewer can alternate by chance, if their numbers are shuffled
_MAX_DISTANT_ACQUISITIONS = 4  # among more values, a wide gap means missing slices
_MAX_GEOMETRIES = 64  # per series; bounds the time to group them

SliceGroup = list[int]  # ascending indices into a `SliceTable`


def split_acquisitions(
    table: SliceTable, structure_sets: Sequence[StructureSetFile]
) -> list[ImageSeries]:
    """Return a series per acquisition, or only for those that `structure_sets` reference.

    If the acquisitions cannot be separated, return all slices as one series.
    """
    all_indices = list(range(len(table.paths)))
    groups = []
    if all_indices and not table.read_issues:
        with suppress(SliceGeometryError):  # `ImageSeries.build_stack` reports it
            for indices in _group_by_geometry(table):
                groups += _AcquisitionSplitter(table, indices).list_acquisitions(structure_sets)
    if len(groups) > 1:
        groups = _select_referenced_groups(table, groups, structure_sets) or groups
    groups = groups or [all_indices]
    ignored_count = len(all_indices) - sum(map(len, groups)) + len(table.non_hu_issues)
    return [
        ImageSeries(
            table,
            indices,
            acquisition_number=number if len(groups) > 1 else 0,
            ignored_count=ignored_count,
        )
        for number, indices in enumerate(groups, 1)
    ]


def _select_referenced_groups(
    table: SliceTable, groups: list[SliceGroup], structure_sets: Sequence[StructureSetFile]
) -> list[SliceGroup]:
    candidates = [ImageSeries(table, group) for group in groups]
    referenced_series = {
        image_series
        for structure_set in structure_sets
        for image_series in structure_set.find_referenced_series(candidates)
    }
    return [
        list(image_series.indices)
        for image_series in candidates
        if image_series in referenced_series
    ]


def _group_by_geometry(table: SliceTable) -> list[SliceGroup]:
    """Group by size, spacing, orientation and frame of reference, without the smallest groups."""
    groups: dict[SliceAttributes, SliceGroup] = {}
    previous_attributes = None
    for index, attributes in enumerate(table.attributes):
        if attributes is not previous_attributes:
            geometry = next(filter(attributes.has_geometry_of, groups), attributes)
            group, previous_attributes = groups.setdefault(geometry, []), attributes
            if len(groups) > _MAX_GEOMETRIES:
                return []
        group.append(index)
    large_groups = [group for group in groups.values() if len(group) >= _MIN_POSITIONS]
    if len(groups) > 1:
        for group in large_groups:
            depths_mm = table.compute_depths_mm(group[0])
            if are_evenly_spaced(np.sort(depths_mm)) and not are_evenly_spaced(
                np.sort(depths_mm[group])
            ):
                return []  # the differing slices fill its gaps, so they are part of it
    return large_groups


class _AcquisitionSplitter:
    """Splits slices that have the same geometry."""

    def __init__(self, table: SliceTable, indices: SliceGroup) -> None:
        self._table, self._indices = table, indices
        self._depths_mm: list[float] = table.compute_depths_mm(indices[0]).tolist()

    def list_acquisitions(self, structure_sets: Sequence[StructureSetFile]) -> list[SliceGroup]:
        groups = list(filter(self._is_volume, self._split_by_attributes(self._indices)))
        for structure_set in structure_sets:
            groups = self._merge_contoured_groups(groups, structure_set)
            groups = [
                subgroup
                for group in groups
                for subgroup in self._split_by_references(group, structure_set)
                if self._is_volume(subgroup)
            ]
        return groups

    def _split_by_attributes(self, indices: SliceGroup) -> list[SliceGroup]:
        original_by_copy, has_conflict = {}, False
        for index, first_index in self._table.iter_coincident_slices(indices, self._depths_mm):
            if has_conflict := not self._table.are_identical(index, first_index):
                break
            original_by_copy[index] = first_index
        if original_by_copy and not has_conflict:  # each copy stays with its original
            groups = self._split_by_attributes(
                [index for index in indices if index not in original_by_copy]
            )
            group_by_index = {index: group for group in groups for index in group}
            for index, original_index in original_by_copy.items():
                group_by_index[original_index].append(index)
            return list(map(sorted, groups))
        for values, is_reliable in self._iter_attribute_values(indices):
            groups = self._chain_groups(indices, values)
            if len(groups) > 1 and self._is_valid_split(indices, groups, is_reliable, has_conflict):
                return list(chain.from_iterable(map(self._split_by_attributes, groups)))
        return [indices]

    def _iter_attribute_values(
        self, indices: SliceGroup
    ) -> Iterator[tuple[Sequence[str | float], bool]]:
        """Yield each attribute's values, and whether it is meant to identify an acquisition."""
        acquisitions = [self._table.attributes[index].plane.acquisition for index in indices]
        if len(set(acquisitions)) > 1:
            for values in zip(*(text.split("|") for text in acquisitions), strict=False):
                yield values, True
        # Columns: acquisition number, acquisition time, instance number and frame index.
        counters = np.c_[
            np.reshape(self._table.counters, (len(self._table.paths), -1)),
            self._table.frame_indices,
        ][indices]
        depths_mm = np.take(self._depths_mm, indices)
        order = np.argsort(depths_mm)
        has_distinct_depths = (np.diff(depths_mm[order]) > SAME_SLICE_TOLERANCE_MM).all()
        for column, steps in enumerate(np.diff(counters[order], axis=0).T):
            # In the usual series, each counter is constant or follows the depth: skip it.
            is_single_pass = has_distinct_depths and ((steps >= 0).all() or (steps <= 0).all())
            if steps.any() and not (
                is_single_pass and np.count_nonzero(steps) >= _MAX_DISTANT_ACQUISITIONS
            ):
                yield counters[:, column].tolist(), column == 0

    def _chain_groups(self, indices: SliceGroup, values: Sequence[str | float]) -> list[SliceGroup]:
        """Group `indices` by ascending value, and join each group that continues the previous."""
        indices_by_value = defaultdict(list)
        for index, value in zip(indices, values, strict=True):
            indices_by_value[value].append(index)
        if len(indices_by_value) == 1 or not self._is_volume(indices):
            return [indices]
        max_gap_mm = np.inf
        if len(indices_by_value) <= _MAX_DISTANT_ACQUISITIONS:
            max_gap_mm = compute_max_gap_mm(self._list_distinct_depths_mm(indices))
        groups: list[SliceGroup] = []
        low_mm = high_mm = 0.0
        for _, members in sorted(indices_by_value.items()):
            depths_mm = [self._depths_mm[index] for index in members]
            start_mm, end_mm = min(depths_mm), max(depths_mm)
            # Consecutive couch positions may overlap by one slice.
            inside_count = sum(
                low_mm - SAME_SLICE_TOLERANCE_MM <= depth_mm <= high_mm + SAME_SLICE_TOLERANCE_MM
                for depth_mm in depths_mm
            )
            is_overlapping = (
                inside_count >= min(2, len(members)) or start_mm <= low_mm <= high_mm <= end_mm
            )
            if (
                not groups
                or is_overlapping
                or max(start_mm - high_mm, low_mm - end_mm) > max_gap_mm
            ):
                groups.append(members)
                low_mm, high_mm = start_mm, end_mm
            else:
                groups[-1] += members
                low_mm, high_mm = min(low_mm, start_mm), max(high_mm, end_mm)
        return list(map(sorted, groups))

    def _is_valid_split(
        self, indices: SliceGroup, groups: list[SliceGroup], is_reliable: bool, has_conflict: bool
    ) -> bool:
        volumes = list(filter(self._is_volume, groups))
        stray_indices = sorted(set(indices).difference(*volumes))
        if not volumes or (stray_indices and not is_reliable):
            return False
        if not (is_reliable or has_conflict) and self._is_even(indices):
            return min(map(len, volumes)) >= _MIN_INTERLEAVED_SLICES and all(
                map(self._is_even, volumes)
            )
        if stray_indices and (
            2 * len(self._list_distinct_depths_mm(stray_indices)) > max(map(len, volumes))
            or (not has_conflict and self._is_even(indices))
        ):
            return False
        return (is_reliable and has_conflict) or all(map(self._is_even, volumes))

    def _merge_contoured_groups(
        self, groups: list[SliceGroup], structure_set: StructureSetFile
    ) -> list[SliceGroup]:
        """Join the groups that `structure_set` was drawn on as one volume."""
        if len(groups) < 2:
            return groups
        candidates = {ImageSeries(self._table, group): group for group in groups}
        contoured_groups = [
            candidates[series] for series in structure_set.find_contoured_series(list(candidates))
        ]
        merged_group = sorted(chain.from_iterable(contoured_groups))
        if len(contoured_groups) < 2 or not self._can_stack(merged_group):
            return groups
        return [merged_group, *(group for group in groups if group not in contoured_groups)]

    def _split_by_references(
        self, indices: SliceGroup, structure_set: StructureSetFile
    ) -> list[SliceGroup]:
        """Separate the images that `structure_set` lists, if the others disturb the stack."""
        listed_hashes = set(structure_set.image_uid_hashes)
        listed = [
            index for index in indices if self._table.instance_uid_hashes[index] in listed_hashes
        ]
        if (
            len(listed) == len(indices)
            or not self._is_volume(listed)
            or not self._can_stack(listed)
        ):
            return [indices]
        # Some structure sets list only the contoured images, so first keep those beyond them.
        low_mm, *_, high_mm = self._list_distinct_depths_mm(listed)
        margin_mm = (high_mm - low_mm) / len(listed) / 2
        extended = sorted(
            {*listed}.union(
                index
                for index in indices
                if not low_mm - margin_mm <= self._depths_mm[index] <= high_mm + margin_mm
            )
        )
        if not self._can_stack(indices):
            selected = extended if self._can_stack(extended) else listed
        elif self._is_even(extended) and not self._is_even(indices):
            selected = extended
        else:
            return [indices]
        return [selected, sorted(set(indices).difference(selected))]

    def _list_distinct_depths_mm(self, indices: SliceGroup) -> NDArray[np.float64]:
        depths_mm = np.sort([self._depths_mm[index] for index in indices])
        return depths_mm[np.diff(depths_mm, prepend=-np.inf) > SAME_SLICE_TOLERANCE_MM]

    def _is_volume(self, indices: SliceGroup) -> bool:
        return (
            len(indices) >= _MIN_POSITIONS
            and len(self._list_distinct_depths_mm(indices)) >= _MIN_POSITIONS
        )

    def _is_even(self, indices: SliceGroup) -> bool:
        return are_evenly_spaced(self._list_distinct_depths_mm(indices))

    def _can_stack(self, indices: SliceGroup) -> bool:
        try:
            ImageSeries(self._table, indices).build_stack()
        except SliceGeometryError:
            return False
        return True
