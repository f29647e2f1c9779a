"""Parallel-beam projection and filtered back-projection, slice by slice.

By the Fourier slice theorem, a projection's spectrum is a line through the slice's spectrum.
Interpolating those lines from an oversampled FFT is O(n² log n) per slice; ray tracing is O(n³).
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import fft, sparse, special

Float32Array = NDArray[np.float32]

MAX_PROJECTION_COUNT = 360  # per 180 degrees, similar to a linac
MIN_DETECTOR_PITCH_MM = 1.0

_KERNEL_TAP_COUNT = 4  # of the Kaiser-Bessel kernel
_KAISER_BESSEL_BETA = 9.0  # optimal for 2x oversampling (Beatty et al., IEEE TMI 2005)
_BATCH_PIXELS = 2**21


class RadonTransform:
    """Maps slices (z, y, x) to projections (z, angle, cell) and back, about the slice center."""

    def __init__(self, shape: tuple[int, ...], spacing_mm: tuple[float, ...]) -> None:
        self._shape = shape
        self._padded_shape = tuple(fft.next_fast_len(2 * size) for size in shape)
        self._pixel_area_mm2 = math.prod(spacing_mm)
        # A pitch finer than the pixels preserves the corners of the slice spectrum.
        self.detector_pitch_mm = max(min(spacing_mm) / math.sqrt(2), MIN_DETECTOR_PITCH_MM)
        half_cell_count = math.ceil(
            math.hypot(*np.multiply(shape, spacing_mm)) / 2 / self.detector_pitch_mm
        )
        self.cell_positions_mm = (
            np.arange(-half_cell_count, half_cell_count + 1) * self.detector_pitch_mm
        )
        self.projection_count = min(2 * max(shape), MAX_PROJECTION_COUNT)
        # Zero-pad so that the ramp filter does not wrap around.
        self._fft_length = 2 * fft.next_fast_len(len(self.cell_positions_mm))

        angles = np.arange(self.projection_count)[:, None] * np.pi / self.projection_count
        frequencies_per_mm = fft.rfftfreq(self._fft_length, self.detector_pitch_mm)
        frequencies_per_pixel = [
            np.sin(angles) * frequencies_per_mm * spacing_mm[0],
            np.cos(angles) * frequencies_per_mm * spacing_mm[1],
        ]
        self._interpolation_matrix = _build_interpolation_matrix(
            frequencies_per_pixel, self._padded_shape
        )
        # Pixel n // 2 is the FFT origin; the first cell is `half_cell_count` cells off-axis.
        phase_cycles = sum(
            frequency * (size // 2 - (size - 1) / 2)
            for frequency, size in zip(frequencies_per_pixel, shape, strict=True)
        )
        phase_cycles = phase_cycles - frequencies_per_mm * self.cell_positions_mm[0]
        is_sampled = np.abs(frequencies_per_pixel).max(axis=0) <= 0.5
        self._phase_shift = (is_sampled * np.exp(-2j * np.pi * phase_cycles)).astype(np.complex64)
        rows, columns = (np.arange(size) - size // 2 for size in shape)
        self._pixel_indices = (rows[:, None], columns)
        self._rolloff = np.outer(
            _compute_rolloff(rows / self._padded_shape[0]),
            _compute_rolloff(columns / self._padded_shape[1]),
        )

    def project_slices(self, slices: Float32Array) -> Float32Array:
        """Return the line integrals, in the unit of `slices` times mm."""
        return self._apply_in_batches(self._project_batch, slices)

    def reconstruct_slices(self, projections: Float32Array) -> Float32Array:
        return self._apply_in_batches(self._reconstruct_batch, projections)

    def _apply_in_batches(
        self, transform: Callable[[Float32Array], Float32Array], stack: Float32Array
    ) -> Float32Array:
        batch_size = max(_BATCH_PIXELS // math.prod(self._shape), 1)
        return np.concatenate(
            [transform(stack[z : z + batch_size]) for z in range(0, len(stack), batch_size)]
        )

    def _project_batch(self, slices: Float32Array) -> Float32Array:
        padded = np.zeros((*self._padded_shape, len(slices)), np.float32)
        padded[self._pixel_indices] = np.moveaxis(slices / self._rolloff, 0, -1)
        spectral_lines = _multiply_real_by_complex(
            self._interpolation_matrix, fft.fft2(padded, axes=(0, 1)).reshape(-1, len(slices))
        )
        projections = fft.irfft(
            spectral_lines.T.reshape(-1, *self._phase_shift.shape) * self._phase_shift
        )
        return projections[..., : len(self.cell_positions_mm)] * (
            self._pixel_area_mm2 / self.detector_pitch_mm
        )

    def _reconstruct_batch(self, projections: Float32Array) -> Float32Array:
        spectral_lines = fft.rfft(projections, self._fft_length) * (
            self._phase_shift.conj() * _build_ramp_filter(self._fft_length)
        )
        spectra = _multiply_real_by_complex(
            self._interpolation_matrix.T, spectral_lines.reshape(len(projections), -1).T
        )
        padded = fft.ifft2(spectra.reshape(*self._padded_shape, -1), axes=(0, 1), norm="forward")
        scale = np.pi / (self.projection_count * self._fft_length * self.detector_pitch_mm)
        return np.moveaxis(padded.real[self._pixel_indices], -1, 0) * (scale / self._rolloff)


def _build_interpolation_matrix(
    frequencies_per_pixel: list[NDArray[np.float64]], shape: tuple[int, ...]
) -> sparse.csr_array:
    """Build the matrix that samples a flattened FFT of `shape` at `frequencies_per_pixel`."""
    taps, weights = [], []
    for frequency, size in zip(frequencies_per_pixel, shape, strict=True):
        sample_indices = frequency.reshape(-1, 1) * size
        tap_indices = np.ceil(sample_indices - _KERNEL_TAP_COUNT / 2) + np.arange(_KERNEL_TAP_COUNT)
        taps.append(tap_indices.astype(np.int32) % size)
        radius_term = (1 - (2 * (tap_indices - sample_indices) / _KERNEL_TAP_COUNT) ** 2).clip(0)
        weights.append(special.i0(_KAISER_BESSEL_BETA * np.sqrt(radius_term)).astype(np.float32))
    values = (weights[0][:, :, None] * weights[1][:, None]).ravel()
    columns = (taps[0][:, :, None] * shape[1] + taps[1][:, None]).ravel()
    row_offsets = np.arange(0, len(values) + 1, _KERNEL_TAP_COUNT**2, dtype=np.int32)
    return sparse.csr_array(
        (values, columns, row_offsets), shape=(len(row_offsets) - 1, math.prod(shape))
    )


def _compute_rolloff(position: NDArray[np.float64]) -> Float32Array:
    """Return the kernel's Fourier transform, by which interpolation attenuates slice edges."""
    root = np.sqrt(_KAISER_BESSEL_BETA**2 - (np.pi * _KERNEL_TAP_COUNT * position) ** 2)
    return (_KERNEL_TAP_COUNT * np.sinh(root) / root).astype(np.float32)


def _build_ramp_filter(length: int) -> Float32Array:
    """Build the one-sided Ram-Lak filter from its spatial kernel, which preserves the mean."""
    kernel = np.zeros(length, np.float32)
    kernel[0] = 1 / 4
    kernel[1::2] = -1 / (np.pi * fft.fftfreq(length, 1 / length)[1::2]) ** 2
    ramp = fft.rfft(kernel).real
    ramp[1:-1] *= 2
    return ramp


def _multiply_real_by_complex(
    matrix: sparse.sparray, columns: NDArray[np.complex64]
) -> NDArray[np.complex64]:
    """Return `matrix @ columns` for a real `matrix`, at half the cost of a complex product."""
    return (matrix @ np.ascontiguousarray(columns).view(np.float32)).view(np.complex64)
