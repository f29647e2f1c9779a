"""Mask boundaries by marching squares and cubes, and the distances between them.

A cell is a block of 2 adjacent voxels per axis. Its code has one bit per voxel, in C order from the
lowest bit. The boundary passes halfway between a foreground and a background voxel.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from fedrt.client.data.geometry import Mask, VoxelGrid

CellCorner = tuple[int, ...]
Vectors = NDArray[np.float64]


def compute_cell_measures(axis_vectors_mm: Vectors) -> NDArray[np.float64]:
    """Compute each code's length in mm (for 2 axis vectors) or area in mm² (for 3)."""
    if len(axis_vectors_mm) == 3:  # the faces of a voxel, as area vectors
        axis_vectors_mm = np.cross(axis_vectors_mm[[1, 2, 0]], axis_vectors_mm[[2, 0, 1]])
    return np.linalg.norm(
        _build_element_table(len(axis_vectors_mm)) @ axis_vectors_mm, axis=-1
    ).sum(axis=-1)


@cache
def _build_element_table(axis_count: int) -> Vectors:
    """Tabulate each code's segments or triangle area vectors (at most 4) in a unit cell."""
    corners = list(product((0, 1), repeat=axis_count))
    table = np.zeros((2 ** len(corners), 4, axis_count))
    for code in range(len(table)):
        inside = {corner for bit, corner in enumerate(corners) if code >> bit & 1}
        minority = min(inside, set(corners) - inside, key=len)
        for row, element in enumerate(
            element
            for group in _group_connected_corners(minority)
            for element in _compute_boundary_elements(group)
        ):
            table[code, row] = element
    return table


def _get_adjacent_corners(corner: CellCorner) -> set[CellCorner]:
    return {(*corner[:i], 1 - corner[i], *corner[i + 1 :]) for i in range(len(corner))}


def _group_connected_corners(corners: set[CellCorner]) -> list[frozenset[CellCorner]]:
    """Group `corners` into the components that the cell's edges connect."""
    groups: list[frozenset[CellCorner]] = []
    for corner in sorted(corners):
        adjacent_groups = [group for group in groups if group & _get_adjacent_corners(corner)]
        groups = [group for group in groups if group not in adjacent_groups]
        groups.append(frozenset({corner}).union(*adjacent_groups))
    return groups


@cache
def _compute_boundary_elements(corner_group: frozenset[CellCorner]) -> list[Vectors]:
    edge_midpoints = [
        np.add(inside, outside) / 2
        for inside in sorted(corner_group)
        for outside in sorted(_get_adjacent_corners(inside) - corner_group)
    ]
    if len(edge_midpoints) == 2:
        return [edge_midpoints[1] - edge_midpoints[0]]
    polygon = [edge_midpoints.pop()]
    while edge_midpoints:
        shares_a_face = [
            ((midpoint == polygon[-1]) & (midpoint != 0.5)).any() for midpoint in edge_midpoints
        ]
        polygon.append(edge_midpoints.pop(shares_a_face.index(True)))
    return _triangulate_polygon(polygon)


def _triangulate_polygon(vertices: list[Vectors]) -> list[Vectors]:
    """Return the area vectors of the triangulation with the largest area, as MONAI does."""
    triangulations = (
        [
            np.cross(vertices[apex] - vertices[0], vertices[-1] - vertices[0]) / 2,
            *_triangulate_polygon(vertices[: apex + 1]),
            *_triangulate_polygon(vertices[apex:]),
        ]
        for apex in range(1, len(vertices) - 1)
    )
    return max(triangulations, key=lambda areas: np.linalg.norm(areas, axis=1).sum(), default=[])


_SLICE_SEPARATION_MM = 1e6  # confines nearest-neighbor searches to one slice
# A distance transform processes this many cells in the time of one k-d tree query.
_EDT_CELLS_PER_TREE_QUERY = 20


@dataclass(frozen=True, eq=False)
class MaskBoundary:
    """A boundary as weighted points: one element for each cell that it crosses."""

    cells: NDArray[np.intp]  # a row of three indices for each element
    axis_vectors_mm: NDArray[np.float64]
    weights: NDArray[np.float64]  # mm² of a surface, mm of contours

    @classmethod
    def from_surface(cls, mask: Mask, grid: VoxelGrid) -> Self:
        return cls._from_mask(mask, grid, (0, 1, 2), grid.axis_vectors_mm)

    @classmethod
    def from_open_surface(cls, mask: Mask, grid: VoxelGrid, axis: int, slices: slice) -> Self:
        """Extract the surface within `slices` along `axis`, with no cap where they cut `mask`.

        `mask` must have no voxel beyond `slices`.
        """
        extent = mask.box[axis]
        padding = np.zeros((3, 2), int)
        padding[axis] = extent.start == slices.start, extent.stop == slices.stop
        # Repeating a cut slice moves its cap out of range, and extends the wall to the cut.
        extended_mask = Mask(
            tuple((mask.offset - padding[:, 0]).tolist()), np.pad(mask.voxels, padding, "edge")
        )
        surface = cls.from_surface(extended_mask, grid)
        # Cell i spans the centers of slices i - 1 and i, so a cut bisects the cells at each end.
        cell_indices = surface.cells[:, axis]
        fractions = np.clip(
            np.minimum(cell_indices - slices.start, slices.stop - cell_indices) + 0.5, 0, 1
        )
        is_in_range = fractions > 0
        weights = surface.weights * fractions
        return cls(surface.cells[is_in_range], surface.axis_vectors_mm, weights[is_in_range])

    @classmethod
    def from_axial_contours(cls, mask: Mask, grid: VoxelGrid) -> Self:
        """Extract the axial contours, with slices separated so that distances are in-plane."""
        # On a sheared grid, the slice normals can select another axis than `grid.axial_axis`.
        normals = np.linalg.inv(grid.axis_vectors_mm).T
        axial_axis = int(np.argmax(abs(normals[:, 2]) / np.linalg.norm(normals, axis=1)))
        axis_vectors_mm = grid.axis_vectors_mm.copy()
        axis_vectors_mm[axial_axis] *= _SLICE_SEPARATION_MM / grid.spacing_mm[axial_axis]
        return cls._from_mask(
            mask, grid, tuple(axis for axis in range(3) if axis != axial_axis), axis_vectors_mm
        )

    @classmethod
    def _from_mask(
        cls,
        mask: Mask,
        grid: VoxelGrid,
        axes: tuple[int, ...],
        axis_vectors_mm: NDArray[np.float64],
    ) -> Self:
        measures = compute_cell_measures(grid.axis_vectors_mm[list(axes)])
        indices, weights = [], []
        for slab in _split_at_empty_slices(mask):
            codes = _compute_cell_codes(slab.voxels, axes)
            crossed = np.flatnonzero((codes != 0) & (codes != len(measures) - 1))
            indices.append(np.column_stack(np.unravel_index(crossed, codes.shape)) + slab.offset)
            weights.append(measures[codes.ravel()[crossed]])
        return cls(np.concatenate(indices), axis_vectors_mm, np.concatenate(weights))

    def compute_distances_mm(
        self, other: Self, *, max_distance_mm: float = np.inf
    ) -> NDArray[np.float64]:
        """Compute each element's distance to `other`, or infinity from `max_distance_mm` on."""
        all_cells = np.concatenate([self.cells, other.cells]).T.copy()
        all_cells -= all_cells.min(axis=1, keepdims=True)
        shape = all_cells.max(axis=1) + 1
        source_cells, target_cells = np.split(all_cells, [len(self.cells)], axis=1)
        gram_matrix = self.axis_vectors_mm @ self.axis_vectors_mm.T
        spacing_mm = np.sqrt(gram_matrix.diagonal())
        is_orthogonal = np.allclose(
            gram_matrix / np.outer(spacing_mm, spacing_mm), np.eye(3), atol=1e-6
        )
        if is_orthogonal and shape.prod() < _EDT_CELLS_PER_TREE_QUERY * all_cells.shape[1]:
            # A distance transform is faster where the boundary fills much of its bounding box.
            background = np.ones(shape, bool)
            background[*target_cells] = False
            nearest = distance_transform_edt(
                background, spacing_mm, return_distances=False, return_indices=True
            )
            distances = np.linalg.norm(
                (nearest[:, *source_cells] - source_cells) * spacing_mm[:, None], axis=0
            )
            return np.where(distances < max_distance_mm, distances, np.inf)
        from scipy.spatial import KDTree  # imported lazily, to shorten the startup of `predict`

        tree = KDTree(target_cells.T @ self.axis_vectors_mm, leafsize=32, balanced_tree=False)
        return tree.query(
            source_cells.T @ self.axis_vectors_mm, distance_upper_bound=max_distance_mm
        )[0]


def _split_at_empty_slices(mask: Mask) -> Iterator[Mask]:
    """Split `mask` at empty slices, to skip the space between distant components."""
    is_nonempty = mask.voxels.any(axis=(1, 2))
    z, y, x = mask.offset
    for start, end in np.flatnonzero(np.diff(is_nonempty, prepend=False, append=False)).reshape(
        -1, 2
    ):
        yield Mask.from_dense(mask.voxels[start:end], (z + int(start), y, x))


def _compute_cell_codes(voxels: NDArray[np.bool_], axes: tuple[int, ...]) -> NDArray[np.uint8]:
    codes = voxels.view(np.uint8)
    for bit_count, axis in zip((1, 2, 4), reversed(axes), strict=False):
        leading_slices = (slice(None),) * axis
        padded_codes = np.zeros(
            [length + (index == axis) for index, length in enumerate(codes.shape)], np.uint8
        )
        np.multiply(codes, 1 << bit_count, out=padded_codes[(*leading_slices, slice(-1))])
        padded_codes[(*leading_slices, slice(1, None))] |= codes
        codes = padded_codes
    return codes
