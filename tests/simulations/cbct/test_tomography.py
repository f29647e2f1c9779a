import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.simulations.cbct import tomography
from fedrt.simulations.cbct.tomography import RadonTransform

SD_MM = 10.0


@given(
    st.tuples(st.integers(40, 50), st.integers(40, 50)),
    st.tuples(st.floats(3, 5), st.floats(3, 5)),
    st.tuples(st.floats(-15, 15), st.floats(-15, 15)),
)
def test_gaussian_matches_analytic_projection_and_reconstruction(shape, spacing_mm, center_mm):
    y, x = (
        (np.arange(size) - (size - 1) / 2) * step - center
        for size, step, center in zip(shape, spacing_mm, center_mm, strict=True)
    )
    gaussian = np.exp(-(y[:, None] ** 2 + x**2) / (2 * SD_MM**2)).astype(np.float32)[None]
    radon_transform = RadonTransform(shape, spacing_mm)
    angles = np.linspace(0, np.pi, radon_transform.projection_count, endpoint=False)[:, None]
    offsets_mm = (
        radon_transform.cell_positions_mm
        - center_mm[0] * np.sin(angles)
        - center_mm[1] * np.cos(angles)
    )
    projections = np.sqrt(2 * np.pi) * SD_MM * np.exp(-(offsets_mm**2) / (2 * SD_MM**2))[None]

    assert (
        np.abs(radon_transform.project_slices(gaussian) - projections).max()
        < 0.002 * projections.max()
    )
    assert (
        np.abs(radon_transform.reconstruct_slices(projections.astype(np.float32)) - gaussian).max()
        < 0.002
    )


def test_projections_are_independent_of_batch_size(monkeypatch):
    slices = np.random.default_rng(0).random((5, 8, 8), np.float32)
    radon_transform = RadonTransform((8, 8), (2, 2))
    expected = radon_transform.project_slices(slices)
    monkeypatch.setattr(tomography, "_BATCH_PIXELS", 2 * 8 * 8)
    assert radon_transform.project_slices(slices) == pytest.approx(expected, abs=1e-4)
