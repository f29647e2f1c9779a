import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.resampling import Resampler

SUPINE_GRID = VoxelGrid.from_spacing((20, 40, 50), (3.0, 1.2, 1.0))


def compute_voxel_positions_mm(grid):
    return grid.origin_mm + np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.axis_vectors_mm


def make_reoriented_grid(order, signs):
    """Return `SUPINE_GRID` with its axes permuted by `order` and flipped by `signs`."""
    axis_vectors_mm = SUPINE_GRID.axis_vectors_mm[list(order)] * np.array(signs)[:, None]
    shape = tuple(SUPINE_GRID.shape[axis] for axis in order)
    return VoxelGrid(shape, -(np.array(shape) - 1) / 2 @ axis_vectors_mm, axis_vectors_mm)


grids = st.builds(
    make_reoriented_grid, st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3)
)
spacings = st.tuples(*[st.sampled_from([0.8, 2.0, 3.0])] * 3)


@given(grids, spacings)
def test_linear_ramp_is_preserved_in_any_orientation(grid, spacing_mm):
    slope = np.array([7, -11, 3])
    resampler = Resampler(grid, spacing_mm)
    image = resampler.resample_image_to_plan(compute_voxel_positions_mm(grid) @ slope)
    expected = (
        compute_voxel_positions_mm(VoxelGrid.from_spacing(resampler.shape, spacing_mm)) @ slope
    )
    assert np.abs(image - expected)[3:-3, 3:-3, 3:-3].max() < 3


@given(grids, spacings)
def test_off_center_sphere_survives_a_round_trip(grid, spacing_mm):
    sphere = np.linalg.norm(compute_voxel_positions_mm(grid) - (9, -6, 8), axis=-1) < 13
    resampler = Resampler(grid, spacing_mm)
    box, fractions = resampler.resample_mask_to_plan(Mask.from_dense(sphere))
    volume_mm3 = fractions.sum() * np.prod(spacing_mm)
    assert abs(volume_mm3 / (4 / 3 * np.pi * 13**3) - 1) < 0.03
    round_trip = resampler.resample_mask_to_scan(box, fractions).to_dense(grid.shape)
    assert 2 * (round_trip & sphere).sum() / (round_trip.sum() + sphere.sum()) > 0.97


def test_downsampling_does_not_alias():
    stripes = np.broadcast_to(np.arange(50) % 2 * 1000, SUPINE_GRID.shape)
    image = Resampler(SUPINE_GRID, (3.0, 1.2, 4.0)).resample_image_to_plan(stripes)
    assert np.abs(image[..., 1:-1] - 500).max() < 20
