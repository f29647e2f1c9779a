"""Paint signed distance fields into a phantom scan.

A shape is a signed distance in mm per voxel, negative inside; adding a constant shrinks it. Points
are (x, y, z) atlas coordinates towards left, posterior and superior.
"""

from functools import reduce
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import VoxelGrid, compute_voxel_centers_mm

ScalarField = NDArray[np.float32]

FAT_HU = -100
MUSCLE_HU = 48
BLOOD_HU = 42
FLUID_HU = 14
CORTEX_HU = 750
MARROW_HU = 220


def unite_shapes(*shapes: ScalarField) -> ScalarField:
    return reduce(np.minimum, shapes)


def intersect_shapes(*shapes: ScalarField) -> ScalarField:
    return reduce(np.maximum, shapes)


def subtract_shapes(
    shape: ScalarField, *subtracted_shapes: ScalarField, gap_mm: float = 0.0
) -> ScalarField:
    return np.maximum(shape, gap_mm - unite_shapes(*subtracted_shapes))


class PhantomCanvas:
    """A scan with per-voxel coordinates in a smoothly deformed atlas.

    `patient_rng` samples features that are constant across scans; `scan_rng` samples daily
    variation.
    """

    def __init__(
        self, grid: VoxelGrid, patient_rng: np.random.Generator, scan_rng: np.random.Generator
    ) -> None:
        self.grid = grid
        self.patient_rng = patient_rng
        self.scan_rng = scan_rng
        self.hu = np.full(grid.shape, AIR_HU, np.float32)
        self._edge_width_mm = min(grid.spacing_mm)
        self._axes_mm = list(
            map(compute_voxel_centers_mm, grid.shape, grid.spacing_mm, strict=True)
        )
        self.z, self.y, self.x = (
            (axis / patient_rng.uniform(0.95, 1.05) + scan_rng.uniform(-6, 6)).astype(np.float32)
            + 2.5 * self.sample_noise_field(patient_rng, 50)
            + 0.6 * self.sample_noise_field(scan_rng, 50)
            for axis in np.meshgrid(*self._axes_mm, indexing="ij", sparse=True)
        )

    def sample_noise_field(self, rng: np.random.Generator, scale_mm: float) -> ScalarField:
        """Sample a smooth field with mean 0, SD 1 and a correlation length of `scale_mm`."""
        kernels = []
        for axis_mm in self._axes_mm:
            knots_mm = np.arange(axis_mm[0] - scale_mm, axis_mm[-1] + 2 * scale_mm, scale_mm)
            kernel = np.exp(-(((axis_mm[:, None] - knots_mm) / scale_mm) ** 2))
            kernels.append(kernel / np.linalg.norm(kernel, axis=1, keepdims=True))
        field = rng.standard_normal([kernel.shape[1] for kernel in kernels])
        for kernel in kernels:
            field = np.einsum("kab,nk->abn", field, kernel)
        return np.ascontiguousarray(field, np.float32)

    def create_ellipsoid(
        self, center: ArrayLike, radii: ArrayLike, *, mirrored: bool = False
    ) -> ScalarField:
        """Create an ellipsoid and, if `mirrored`, its contralateral copy."""
        offsets = self._compute_offsets(center, mirrored)
        squared_radii = np.square(np.asarray(radii, np.float32))
        terms = [
            offset**2 / squared_radius
            for offset, squared_radius in zip(offsets, squared_radii, strict=True)
        ]
        level = np.sqrt(sum(terms))
        slope = np.sqrt(
            sum(
                term / squared_radius
                for term, squared_radius in zip(terms, squared_radii, strict=True)
            )
        )
        return cast(
            ScalarField,
            (level - 1) * (level + 1e-6) / (slope + 1e-6 / np.sqrt(squared_radii.min())),
        )

    def create_capsule(
        self, start: ArrayLike, end: ArrayLike, radius: float, *, mirrored: bool = False
    ) -> ScalarField:
        """Create a cylinder with hemispherical ends."""
        offsets = self._compute_offsets(start, mirrored)
        axis = np.asarray(end, np.float32) - np.asarray(start, np.float32)
        pairs = list(zip(offsets, axis, strict=True))
        axis_fraction = np.clip(sum(offset * step for offset, step in pairs) / (axis @ axis), 0, 1)
        distance_mm = np.sqrt(sum((offset - axis_fraction * step) ** 2 for offset, step in pairs))
        return cast(ScalarField, distance_mm - float(radius))

    def create_loft(
        self, cross_sections: ArrayLike, *, superellipse_exponent: float = 2.0
    ) -> ScalarField:
        """Interpolate a shape from rows of (z, center x, center y, half width, half depth)."""
        z, *profiles = np.transpose(cross_sections)
        x, y, width, depth = (np.interp(self.z, z, p).astype(np.float32) for p in profiles)
        normalized_x, normalized_y = np.abs(self.x - x) / width, np.abs(self.y - y) / depth
        level = (normalized_x**superellipse_exponent + normalized_y**superellipse_exponent) ** (
            1 / superellipse_exponent
        )
        return (level - 1) * np.minimum(width, depth)

    def paint_shape(self, shape: ScalarField, hu: float | ScalarField) -> None:
        """Fill `shape` with `hu`, with partial volume at its border."""
        self.hu += np.clip(0.5 - shape / self._edge_width_mm, 0, 1) * (hu - self.hu)

    def paint_organ(self, shape: ScalarField, hu: float | ScalarField) -> None:
        """Fill `shape` with `hu`, and surround it with a fat plane."""
        self.paint_shape(shape - 4, FAT_HU)
        self.paint_shape(shape, hu)

    def paint_bone(self, shape: ScalarField) -> None:
        self.paint_shape(shape, CORTEX_HU)
        self.paint_shape(shape + 3.5, MARROW_HU)

    def _compute_offsets(
        self, point: ArrayLike, mirrored: bool
    ) -> tuple[ScalarField, ScalarField, ScalarField]:
        x, y, z = np.asarray(point, np.float32)
        return (np.abs(self.x) if mirrored else self.x) - x, self.y - y, self.z - z
