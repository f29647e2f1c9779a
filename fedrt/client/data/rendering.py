"""Render JPEG images for the site's local pages: contour overlays and slice previews."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedrt.client.data.geometry import Mask, VoxelGrid

CONTOUR_COLORS = (
    *("#ffb000", "#56b4e9", "#00d08a", "#f0e442", "#ff6fb5", "#ff5533", "#a98bff", "#7fffd4"),
    *("#b5e61d", "#3d7bff", "#ffc9a3", "#d62fd6", "#00a5a5", "#b07a2a", "#c9e4ff", "#6a9a3a"),
)
VIEW_SIZE_PIXELS = 320
PREVIEW_WIDTH_PX = 320
_OVERLAY_WINDOW_HU = (-300, 500)
_OVERLAY_MARGIN_MM = 40
# Axial, coronal and sagittal: the patient directions of a step down and a step to the right.
_VIEW_DIRECTIONS = np.array(
    [[[0, 1, 0], [1, 0, 0]], [[0, 0, -1], [1, 0, 0]], [[0, 0, -1], [0, 1, 0]]], np.float32
)


def render_contour_overlay(hu: NDArray[np.int16], masks: Sequence[Mask], grid: VoxelGrid) -> bytes:
    """Render the three views side by side, with `masks` outlined in `CONTOUR_COLORS`."""
    index = _compute_view_indices(masks, grid)
    gray = (
        _sample_voxels(hu, index, (0, 0, 0), _OVERLAY_WINDOW_HU[0]).clip(*_OVERLAY_WINDOW_HU)
        - _OVERLAY_WINDOW_HU[0]
    ) * (255 / (_OVERLAY_WINDOW_HU[1] - _OVERLAY_WINDOW_HU[0]))
    views = np.repeat(gray.astype(np.uint8)[..., None], 3, axis=-1)
    for mask, color in zip(masks, cycle(CONTOUR_COLORS)):
        is_inside = _sample_voxels(mask.voxels, index, mask.offset, False)
        is_edge = np.zeros_like(is_inside)
        is_edge[:, 1:] = is_inside[:, 1:] != is_inside[:, :-1]
        is_edge[:, :, 1:] |= is_inside[:, :, 1:] != is_inside[:, :, :-1]
        views.reshape(-1, 3)[np.flatnonzero(is_edge)] = list(bytes.fromhex(color[1:]))
    Image.fromarray(np.hstack(list(views))).save(
        file := io.BytesIO(), "JPEG", quality=88, subsampling=0
    )
    return file.getvalue()


def _compute_view_indices(masks: Sequence[Mask], grid: VoxelGrid) -> NDArray[np.int32]:
    """Compute each pixel's voxel index, as [axis, view, row, column]."""
    boxes = [(mask.offset, mask.voxels.shape) for mask in masks] or [((0, 0, 0), grid.shape)]
    unit_corners = np.array(list(product((0, 1), repeat=3)))
    corners_mm = np.array(
        [(offset + unit_corners * shape - 0.5) @ grid.axis_vectors_mm for offset, shape in boxes]
    )
    lows_mm, highs_mm = corners_mm.min(axis=1), corners_mm.max(axis=1)
    low_mm, high_mm = lows_mm.min(axis=0), highs_mm.max(axis=0)
    pixel_offsets_mm = np.linspace(-0.5, 0.5, VIEW_SIZE_PIXELS, dtype=np.float32) * (
        (high_mm - low_mm).max() + 2 * _OVERLAY_MARGIN_MM
    )
    to_index = np.linalg.inv(grid.axis_vectors_mm)
    index = np.empty((3, len(_VIEW_DIRECTIONS), VIEW_SIZE_PIXELS, VIEW_SIZE_PIXELS), np.int32)
    for view, (down, right) in enumerate(_VIEW_DIRECTIONS):
        center_mm, normal_axis = (low_mm + high_mm) / 2, np.abs(np.cross(down, right)).argmax()
        center_mm[normal_axis] = _select_plane_position_mm(
            lows_mm[:, normal_axis], highs_mm[:, normal_axis]
        )
        for axis, axis_gradient in enumerate(to_index.T):
            rows = center_mm @ axis_gradient + pixel_offsets_mm * (down @ axis_gradient)
            index[axis, view] = np.rint(
                np.add.outer(rows, pixel_offsets_mm * (right @ axis_gradient))
            )
    return index


def _select_plane_position_mm(lows_mm: NDArray[np.float64], highs_mm: NDArray[np.float64]) -> float:
    """Select the plane that intersects the most structures, closest to their centers."""
    candidates_mm = np.linspace(lows_mm.min(), highs_mm.max(), 101)[:, None]
    fractions = ((candidates_mm - lows_mm) / (highs_mm - lows_mm)).clip(0, 1)
    return float(candidates_mm[np.sqrt(fractions * (1 - fractions)).sum(axis=1).argmax(), 0])


def _sample_voxels(
    voxels: NDArray, index: NDArray[np.int32], offset: tuple[int, ...], fill_value: int
) -> NDArray:
    local_index = index - np.array(offset, np.int32).reshape(3, 1, 1, 1)
    # As unsigned values, negative indices exceed every size.
    is_in_range = local_index.view(np.uint32) < np.array(voxels.shape, np.uint32).reshape(
        3, 1, 1, 1
    )
    pixels = np.flatnonzero(is_in_range[0] & is_in_range[1] & is_in_range[2])
    values = np.full(index.shape[1:], fill_value, voxels.dtype)
    values.ravel()[pixels] = voxels[tuple(local_index.reshape(3, -1).take(pixels, axis=1))]
    return values


@dataclass(frozen=True)
class PreviewImage:
    title: str
    jpeg: bytes

    @classmethod
    def from_slice(
        cls, title: str, values: NDArray, window: tuple[float, float], *, aspect_ratio: float = 1.0
    ) -> Self:
        """Render 2D `values` in grayscale. `aspect_ratio` is pixel height over pixel width."""
        gray = np.interp(values, window, (0, 255)).astype(np.uint8)
        height = max(1, round(PREVIEW_WIDTH_PX * aspect_ratio * gray.shape[0] / gray.shape[1]))
        Image.fromarray(gray).resize((PREVIEW_WIDTH_PX, height)).save(
            file := io.BytesIO(), "JPEG", quality=88
        )
        return cls(title, file.getvalue())
