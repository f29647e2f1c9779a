"""Helpers that simulate a CBCT from a CT with a known deformation."""

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from fedrt.client.data.geometry import VoxelGrid
from fedrt.simulations.cbct.scanner import CBCT_PROFILES, simulate_cbct


def compute_grid_points_mm(grid):
    return grid.origin_mm + np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.axis_vectors_mm


def crop_central_slices(grid, slice_count):
    start_index = (grid.shape[0] - slice_count) // 2
    origin_mm = grid.origin_mm + start_index * grid.axis_vectors_mm[0]
    return VoxelGrid((slice_count, *grid.shape[1:]), origin_mm, grid.axis_vectors_mm)


def make_deformed_positions_mm(grid, seed, shift_mm=(6, -5, 4)):
    """Map each voxel to the CT by a shift, a 2 degree rotation and 5 mm sinusoids."""
    rng = np.random.default_rng(seed)
    points_mm = compute_grid_points_mm(grid)
    center_mm = points_mm.mean(axis=(0, 1, 2))
    local_mm = points_mm - center_mm
    directions = Rotation.random(3, rng=rng).apply([1, 0, 0])
    displacements_mm = 5 * np.sin(2 * np.pi * (local_mm @ directions.T / 250 + rng.random(3)))
    rotation = Rotation.from_rotvec(2 * directions[0], degrees=True).as_matrix()
    return center_mm + (local_mm + displacements_mm) @ rotation.T + shift_mm


def interpolate_hu(hu, grid, points_mm):
    indices = (points_mm - grid.origin_mm) @ np.linalg.inv(grid.axis_vectors_mm)
    return map_coordinates(hu, np.moveaxis(indices, -1, 0), order=1, mode="nearest")


def make_simulated_cbct(hu, grid, profile="xvi", **overrides):
    return simulate_cbct(
        hu, grid, CBCT_PROFILES[profile]._replace(**overrides), np.random.default_rng(0)
    )


def compute_registration_errors_mm(transform, cbct, expected_positions_mm):
    """Compute the target registration error at about 2000 voxels of the body."""
    stride = cbct.body_mask.sum() // 2000 | 1
    actual_positions_mm = [
        transform.TransformPoint(point_mm)
        for point_mm in compute_grid_points_mm(cbct.grid)[cbct.body_mask][::stride]
    ]
    return np.linalg.norm(
        actual_positions_mm - expected_positions_mm[cbct.body_mask][::stride], axis=1
    )
