"""The check that voxel values are Hounsfield units, and the padding rule, for all formats."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import AIR_HU, MIN_HU
from fedrt.shared.errors import FedrtError

_PADDING_THRESHOLD_HU = -1500  # scanners pad with -2000 or -3024, often without declaring it
_MIN_AIR_HU = -1400  # between noisy air and the highest usual padding value, -1500
_MAX_AIR_HU = -700
_MAX_FAT_HU = -30
_MIN_NOISE_HU = 1.5  # above a z-scored image's 1, below any scanner's noise
_CLIPPED_VOXEL_FRACTION = 0.05  # noise alone never puts this fraction at the lowest values
_MAX_CROP_MEDIAN_HU = 800  # a box around any bone has a lower median
_SAMPLE_VOXELS = 100_000
_INT16_MIN, _INT16_MAX = -(2**15), 2**15 - 1
_MIN_GRAY_LEVELS = 256  # fewer integer levels cannot resolve soft tissue
_MAX_HU = 3071


def validate_hu(voxels: NDArray[Any], path: Path) -> None:
    """Raise unless the `voxels` of the CT at `path`, with their padding, can be HU."""
    if violation := _find_hu_violation(voxels):
        raise FedrtError(
            f"{path} is not in Hounsfield units: {violation}.",
            code="not-hounsfield-units",
            hint="Export the CT with air near -1000 and water near 0.",
        )


def replace_padding(hu: NDArray[np.int16]) -> None:
    """Set values below -1500 to `AIR_HU`, and a value below `MIN_HU` that is in all 8 corners."""
    corners = hu[np.ix_(*[[0, -1]] * 3)]
    has_corner_padding = corners.min() == corners.max() < MIN_HU
    for hu_slice in hu:  # per slice, to avoid a full-size temporary
        if hu_slice.min() < MIN_HU:
            hu_slice[hu_slice < _PADDING_THRESHOLD_HU] = AIR_HU
            if has_corner_padding:
                hu_slice[hu_slice == corners.min()] = AIR_HU


def convert_to_hu(voxels: NDArray[Any], path: Path) -> NDArray[np.int16]:
    """Convert `voxels` to int16 HU, with padding set to `AIR_HU`, or raise if they are not HU."""
    validate_hu(voxels, path)
    return _convert_to_int16(voxels)


def convert_cbct_values(voxels: NDArray[Any]) -> NDArray[np.int16]:
    """Convert CBCT values, HU or not, to int16, rescaling a range that is too wide or narrow."""
    low, high = float(voxels.min()), float(voxels.max())
    is_too_large = high > _INT16_MAX and np.mean(voxels > _INT16_MAX) > 0.001  # more than metal
    if is_too_large or (0 < high - low < _MIN_GRAY_LEVELS and high > AIR_HU / 2):
        voxels = AIR_HU + (voxels.astype(np.float32) - low) * ((_MAX_HU - AIR_HU) / (high - low))
    return _convert_to_int16(voxels)


def _convert_to_int16(voxels: NDArray[Any]) -> NDArray[np.int16]:
    if np.can_cast(voxels.dtype, np.int16):
        hu = voxels.astype(np.int16, order="C")
    else:
        hu = np.empty(voxels.shape, np.int16)
        for hu_slice, values in zip(hu, voxels, strict=True):  # per slice, to avoid a full copy
            rounded_values = np.rint(values) if values.dtype.kind == "f" else values
            hu_slice[:] = rounded_values.clip(_INT16_MIN, _INT16_MAX)
    replace_padding(hu)
    return hu


def _find_hu_violation(voxels: NDArray[Any]) -> str | None:
    """Describe why `voxels` cannot be HU, or return None.

    A crop or a water phantom may lack air and fat, and calibration may be off by 200 HU.
    """
    high = voxels.max()
    sample = voxels.ravel()[:: voxels.size // _SAMPLE_VOXELS | 1]
    has_values_below_air = sample.min() < _MIN_AIR_HU
    sample = sample[sample >= _MIN_AIR_HU] if sample.max() >= _MIN_AIR_HU else np.array([high])
    low = sample.min()
    if low == high == 0:  # a planning system's synthetic water phantom
        return None

    def compute_fraction(lower_hu: float, upper_hu: float = np.inf) -> float:
        return np.count_nonzero((sample > lower_hu) & (sample < upper_hu)) / sample.size

    lacks_air, lacks_fat = low > _MAX_AIR_HU, low > _MAX_FAT_HU
    if lacks_fat and sample.std() < _MIN_NOISE_HU:
        return f"its values run from {low:.4g} to {high:.4g}, as in a normalized image or a mask"
    if lacks_air and np.mean(sample == low) > _CLIPPED_VOXEL_FRACTION:
        return (
            f"its values stop at {low:.4g}, as in a mask, an MR or a parametric map, "
            "or if offset by 1024 or clipped to a display window"
        )
    percentile_99, fat_fraction = np.percentile(sample, 99), compute_fraction(-200, _MAX_FAT_HU)
    has_zero_floor = (
        0 <= low <= percentile_99 / 200
        and np.mean(sample < percentile_99 / 10) > _CLIPPED_VOXEL_FRACTION
    )
    # Interpolation gives an MR some negative values. In CT, few voxels lie between muscle and bone.
    has_zero_mode = (
        lacks_air
        and fat_fraction < 0.02
        and compute_fraction(-15, 15) > 0.4
        and compute_fraction(150, 700) > max(0.02, compute_fraction(15, 150) / 2)
    )
    if has_zero_floor or has_zero_mode:
        return "its background lies near 0, as in an MR or if offset by 1024"
    if lacks_fat and (median := np.median(sample)) > _MAX_CROP_MEDIAN_HU:
        return f"half its values are over {median:.4g}, as if offset by 1024 or scaled"
    # Dense bone occurs with spongy bone or fat. Offset air counts as tissue, hence two fractions.
    dense_values = sample[(sample > 850) & (sample < 1150)]
    # Declared padding is already air. Unlike a phantom's insert, offset tissue varies.
    is_only_padding_negative = (
        compute_fraction(low, _MAX_FAT_HU) == 0 and dense_values.size and dense_values.std() > 25
    )
    min_dense_fraction = 0.01 if lacks_fat or is_only_padding_negative else 0.15
    if dense_values.size / sample.size > max(
        5 * fat_fraction,
        3 * compute_fraction(550, 850),
        min_dense_fraction * compute_fraction(-200),
    ):
        return "its soft tissue lies near 1000, as if offset by 1024"
    if has_values_below_air and compute_fraction(-1180, -1075) > max(
        0.1, 3 * compute_fraction(-300)
    ):
        return "its fat lies near -1100, as if 1024 was subtracted twice"
    # Without fat, or clipped at -1024, such an image looks like air around a tail of shifted bone.
    if compute_fraction(-900) < 0.3 and compute_fraction(-200) < compute_fraction(-800, -400):
        return "it has almost no values near 0, as if 1024 was subtracted twice"
    return None
