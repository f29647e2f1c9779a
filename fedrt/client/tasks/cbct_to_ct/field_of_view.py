"""Detection of a CBCT's field of view, and normalization of its values to HU."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.spatial import ConvexHull

from fedrt.client.data.case import AIR_HU, MIN_HU
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.tasks.cbct_to_ct.tissue import compute_body_mask, subsample_values
from fedrt.shared.errors import FedrtError

_MAX_AIR_HU = -500  # scatter keeps air below this value, and a stored offset does not
_MAX_TISSUE_HU = 300  # poor calibration keeps tissue below this value
_MIN_CONTRAST_HU = 400  # between air and tissue; fat and muscle differ by less
_MIN_AIR_FRACTION = 0.03
_ANGLE_BIN_COUNT = 72
_MIN_CIRCULAR_FRACTION = 0.3  # of all angles; no body outline follows a circle for as long


@dataclass(frozen=True, eq=False)
class CbctImage:
    hu: NDArray[np.int16]  # air outside the field of view
    fov_mask: NDArray[np.bool_]
    offset_hu: int  # added to the file's values; 0 if they were HU already
    grid: VoxelGrid

    @cached_property
    def body_mask(self) -> NDArray[np.bool_]:
        return compute_body_mask(self.hu, self.grid)

    @cached_property
    def is_truncated(self) -> bool:
        """Whether the body touches the image border or the edge of a circular field of view."""
        axis = self.grid.axial_axis
        body, fov_mask = self.body_mask.max(axis), self.fov_mask.max(axis)
        if body[[0, -1]].any() or body[:, [0, -1]].any():
            return True
        return _is_touching_fov_edge(body, fov_mask, np.delete(self.grid.spacing_mm, axis))


def normalize_cbct(hu: NDArray[np.int16], grid: VoxelGrid) -> CbctImage:
    """Set padding to air, and remove an offset from HU. Shading and scale are unchanged."""
    fov_mask = np.zeros(hu.shape, bool)
    axis = grid.axial_axis
    for plane, plane_mask in zip(
        np.moveaxis(hu, axis, 0), np.moveaxis(fov_mask, axis, 0), strict=True
    ):
        plane_mask[:] = _compute_convex_hull_mask(_compute_non_padding_mask(plane))
    if not fov_mask.any():
        raise FedrtError(
            "The CBCT is blank: every slice has a single value.",
            code="blank-image",
            hint="Export it again.",
        )
    values = hu[fov_mask]
    offset_hu = _estimate_hu_offset(subsample_values(values), min_value=int(hu.min()))
    normalized_hu = np.full(hu.shape, AIR_HU, np.int16)
    normalized_hu[fov_mask] = (values + np.int32(offset_hu)).clip(MIN_HU, np.iinfo(np.int16).max)
    return CbctImage(normalized_hu, fov_mask, offset_hu, grid)


def _compute_non_padding_mask(plane: NDArray[np.int16]) -> NDArray[np.bool_]:
    """Mask out the padding: a value that two corners share. Clipped air is masked too."""
    corners = plane[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()
    padding = max(corners, key=corners.count)
    if corners.count(padding) < 2:
        return np.ones(plane.shape, bool)
    return (plane != padding) & (plane != AIR_HU) & (plane != MIN_HU)


def _compute_convex_hull_mask(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Fill the convex hull of `mask`, since a field of view is convex."""
    rows = np.flatnonzero(mask.any(axis=1))
    hull = np.zeros_like(mask)
    if len(rows) < 2:
        return hull
    first_columns, last_columns = (
        mask[rows].argmax(axis=1),
        mask.shape[1] - 1 - mask[rows, ::-1].argmax(axis=1),
    )
    endpoints = np.column_stack(
        [np.tile(rows, 2), np.concatenate([first_columns - 0.01, last_columns + 0.01])]
    )
    facets = ConvexHull(endpoints).equations
    row_normals, column_normals, offset = facets[np.abs(facets[:, 1]) > 1e-9].T
    span = np.arange(rows[0], rows[-1] + 1)
    limits = -(np.outer(span, row_normals) + offset) / column_normals
    left, right = (
        limits[:, column_normals < 0].max(axis=1),
        limits[:, column_normals > 0].min(axis=1),
    )
    columns = np.arange(mask.shape[1])
    hull[span] = (columns >= left[:, None]) & (columns <= right[:, None])
    return hull


def _estimate_hu_offset(values: NDArray[np.float64], *, min_value: int) -> int:
    low_value, high_value = np.percentile(values, 0.5), np.median(values[values >= values.mean()])
    tissue = np.median(values[values >= (low_value + high_value) / 2])
    air = float(np.median(values[values <= low_value + 0.15 * max(tissue - low_value, 0)]))
    if air < _MAX_AIR_HU or tissue < _MAX_TISSUE_HU:
        return 0
    if tissue - air < _MIN_CONTRAST_HU or np.mean(values <= air) < _MIN_AIR_FRACTION:
        # Air is absent or equal to the padding. Padding declared by a file is at -1000 HU.
        air = min_value if min_value > _MAX_AIR_HU else 0
    return round(AIR_HU - air)


def _is_touching_fov_edge(
    body_mask: NDArray[np.bool_], fov_mask: NDArray[np.bool_], pixel_spacing_mm: NDArray[np.float64]
) -> bool:
    """Return whether the field of view is circular and the body touches its edge.

    If air equals the padding value, the edge of `fov_mask` may be the skin instead.
    """
    edge = fov_mask & ~(np.roll(fov_mask, 1, 0) & np.roll(fov_mask, -1, 0))
    edge |= fov_mask & ~(np.roll(fov_mask, 1, 1) & np.roll(fov_mask, -1, 1))
    if not (edge.any() and body_mask.any()):
        return False
    edge_mm = np.argwhere(edge) * pixel_spacing_mm @ [1, 1j]
    fit = minimize(
        lambda center: np.abs(edge_mm - complex(*center)).max(),
        [edge_mm.real.mean(), edge_mm.imag.mean()],
        method="Nelder-Mead",
        options={"xatol": 0.1, "fatol": 0.1},
    )
    radial_offsets_mm = edge_mm - complex(*fit.x)
    edge_radius_mm = fit.fun - max(pixel_spacing_mm.max(), 0.015 * fit.fun)
    angle_fractions = (
        np.angle(radial_offsets_mm[np.abs(radial_offsets_mm) > edge_radius_mm]) / (2 * np.pi) % 1
    )
    is_round = (
        len(np.unique((angle_fractions * _ANGLE_BIN_COUNT).astype(int)))
        > _MIN_CIRCULAR_FRACTION * _ANGLE_BIN_COUNT
    )
    body_radius_mm = np.abs(
        np.argwhere(body_mask) * pixel_spacing_mm @ [1, 1j] - complex(*fit.x)
    ).max()
    return bool(is_round and body_radius_mm > edge_radius_mm)
