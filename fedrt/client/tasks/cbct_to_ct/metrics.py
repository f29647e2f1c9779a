"""Image similarity and anatomy preservation metrics of a synthetic CT."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from fedrt.client.data.case import AIR_HU, MIN_HU
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.tasks.cbct_to_ct.field_of_view import CbctImage
from fedrt.client.tasks.cbct_to_ct.tissue import (
    compute_body_mask,
    compute_in_plane_kernel_size,
    select_densest_voxels,
)
from fedrt.shared.errors import FedrtError
from fedrt.shared.schema.summaries import MetricSpec

OFFSET_HU = -MIN_HU  # added before SSIM and SNR, so that values run from 0 to 4095
_SLICE_RANGE_HU = 4095
_SLICE_MARGIN = 5  # of Wang's window of 11 x 11
_BODY_MAX_HU = 3000
_BODY_RANGE_HU = _BODY_MAX_HU - MIN_HU
_BODY_MARGIN = 3  # of SynthRAD's window of 7 x 7 x 7
_MIN_MSE = 1 / 12  # the variance of rounding to integer HU; it keeps a perfect SNR finite
_BODY_EROSION_MM = 12  # excludes the skin and field edge, where a CBCT can be as bright as bone
_MIN_TISSUE_VOLUME_CM3 = 1.0  # smaller tissue classes are not scored
_TISSUE_RANGES_HU = {
    "air": (-np.inf, -900),
    "fat": (-150, -30),
    "soft": (-30, 100),
    "bone": (200, np.inf),
}

SYNTHETIC_CT_METRICS = (
    MetricSpec(
        name="mae", title="MAE", unit="HU", better="lower", step=0.1, margin=2, geometric=True
    ),
    MetricSpec(
        name="rmse", title="RMSE", unit="HU", better="lower", step=0.1, margin=5, geometric=True
    ),
    MetricSpec(
        name="ssim", title="SSIM", unit="", better="higher", step=0.001, margin=0.01, geometric=True
    ),
    MetricSpec(
        name="snr", title="SNR", unit="dB", better="higher", step=0.1, margin=0.5, geometric=True
    ),
    MetricSpec(
        name="mae_body", title="MAE in the body", unit="HU", better="lower", step=0.1, margin=5
    ),
    MetricSpec(
        name="psnr_body", title="PSNR in the body", unit="dB", better="higher", step=0.1, margin=0.5
    ),
    MetricSpec(
        name="ssim_body",
        title="SSIM in the body",
        unit="",
        better="higher",
        step=0.001,
        margin=0.01,
    ),
    MetricSpec(name="bias_air", title="Bias in air", unit="HU", better="zero", step=0.1),
    MetricSpec(name="bias_fat", title="Bias in fat", unit="HU", better="zero", step=0.1),
    MetricSpec(name="bias_soft", title="Bias in soft tissue", unit="HU", better="zero", step=0.1),
    MetricSpec(name="bias_bone", title="Bias in bone", unit="HU", better="zero", step=0.1),
    MetricSpec(
        name="body_dice",
        title="Body outline kept",
        unit="",
        better="higher",
        step=0.001,
        margin=0.01,
    ),
    MetricSpec(
        name="bone_dice",
        title="Bone outline kept",
        unit="",
        better="higher",
        step=0.001,
        margin=0.02,
    ),
)


def compute_covered_slice_mask(
    cbct: CbctImage, coverage_mask: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Flag the axial slices where `coverage_mask` covers most of the field of view."""
    fov_areas, covered_areas = (
        np.array([np.count_nonzero(plane) for plane in np.moveaxis(mask, cbct.grid.axial_axis, 0)])
        for mask in (cbct.fov_mask, cbct.fov_mask & coverage_mask)
    )
    return 2 * covered_areas > fov_areas


def score_synthetic_ct(
    synthetic: NDArray[Any],
    reference: NDArray[Any],
    cbct: CbctImage,
    coverage_mask: NDArray[np.bool_],
) -> dict[str, float]:
    """Compute a finite value for each of SYNTHETIC_CT_METRICS that is defined for the scan.

    Which metrics are defined does not depend on `synthetic`.
    """
    if not np.isfinite(synthetic).all():
        raise FedrtError(
            "The synthetic CT contains NaN or infinity.",
            code="non-finite-prediction",
            hint="Train the model again.",
        )
    grid = cbct.grid
    axis, is_covered = grid.axial_axis, compute_covered_slice_mask(cbct, coverage_mask)
    if not is_covered.any():
        raise FedrtError(
            "The reference CT covers no slice of the CBCT.",
            code="insufficient-coverage",
            hint="Export the whole CT.",
        )
    valid_mask = cbct.fov_mask & coverage_mask
    np.moveaxis(valid_mask, axis, 0)[~is_covered] = False
    synthetic = np.where(cbct.fov_mask, synthetic, AIR_HU)
    scores = _compute_dice_metric("body_dice", compute_body_mask(synthetic, grid), cbct.body_mask)
    scores |= _compute_bone_metrics(synthetic, reference, cbct, valid_mask)

    synthetic[~valid_mask] = AIR_HU
    reference = np.where(valid_mask, reference, AIR_HU)
    synthetic_slices, reference_slices = (
        np.moveaxis(image, axis, 0) for image in (synthetic, reference)
    )
    slice_scores = [
        _compute_slice_metrics(synthetic_slices[z], reference_slices[z])
        for z in np.flatnonzero(is_covered)
    ]
    scores |= {name: fmean(row[name] for row in slice_scores) for name in slice_scores[0]}
    scores |= _compute_body_metrics(
        synthetic, reference, compute_body_mask(reference, grid) & valid_mask
    )
    scores |= _compute_tissue_biases(synthetic[valid_mask], reference[valid_mask], grid)
    return {
        metric.name: float(scores[metric.name])
        for metric in SYNTHETIC_CT_METRICS
        if metric.name in scores
    }


def _compute_slice_metrics(synthetic: NDArray[Any], reference: NDArray[Any]) -> dict[str, float]:
    synthetic_values, reference_values = (
        image.astype(np.float32) + OFFSET_HU for image in (synthetic, reference)
    )
    errors = np.abs(synthetic_values - reference_values)
    mse = float(np.mean(errors**2))
    blur = partial(ndimage.gaussian_filter, sigma=1.5, radius=_SLICE_MARGIN, axes=(1, 2))
    similarity = np.ones_like(synthetic_values)  # SSIM is 1 where a window contains no error
    box = _compute_padded_bounding_box(errors[None] > 0, 2 * _SLICE_MARGIN)[1:]
    similarity[box] = _compute_ssim_map(
        synthetic_values[box], reference_values[box], blur, _SLICE_RANGE_HU
    )
    return {
        "mae": float(errors.mean()),
        "rmse": mse**0.5,
        "ssim": float(
            similarity[_compute_interior_slices(synthetic_values.shape, _SLICE_MARGIN)].mean()
        ),
        "snr": _compute_snr_db(max(float(np.mean(reference_values**2)), _MIN_MSE), mse),
    }


def _compute_body_metrics(
    synthetic: NDArray[Any], reference: NDArray[Any], body_mask: NDArray[np.bool_]
) -> dict[str, float]:
    if not body_mask.any():
        return {}
    box = _compute_padded_bounding_box(body_mask, _BODY_MARGIN)
    synthetic, reference, body_mask = synthetic[box], reference[box], body_mask[box]
    synthetic_values, reference_values = (
        np.where(body_mask, image.clip(MIN_HU, _BODY_MAX_HU) + np.float32(OFFSET_HU), 0)
        for image in (synthetic, reference)
    )
    scores = {
        "mae_body": float(
            np.abs(synthetic[body_mask].astype(np.float32) - reference[body_mask]).mean()
        ),
        "psnr_body": _compute_snr_db(
            _BODY_RANGE_HU**2, float(np.mean((synthetic_values - reference_values)[body_mask] ** 2))
        ),
    }
    interior, width = _compute_interior_slices(body_mask.shape, _BODY_MARGIN), 2 * _BODY_MARGIN + 1
    if body_mask[interior].any():
        blur = partial(ndimage.uniform_filter, size=width, axes=(1, 2, 3))
        similarity = _compute_ssim_map(
            synthetic_values, reference_values, blur, _BODY_RANGE_HU, width**3 / (width**3 - 1)
        )
        scores["ssim_body"] = float(similarity[interior][body_mask[interior]].mean())
    return scores


def _compute_ssim_map(
    a: NDArray[np.float32],
    b: NDArray[np.float32],
    blur: Callable[..., NDArray[np.float32]],
    data_range_hu: float,
    variance_factor: float = 1,
) -> NDArray[np.float32]:
    """Compute Wang's SSIM from the sum and the difference, with 4 filter passes, not 5."""
    moments = np.empty((4, *a.shape), np.float32)
    moments[0], moments[1] = a + b, a - b
    np.square(moments[:2], out=moments[2:])
    blur(moments, output=moments)
    moments[:2] **= 2
    moments[2:] -= moments[:2]
    moments[0] += 2 * (0.01 * data_range_hu) ** 2
    moments[2] += 2 * (0.03 * data_range_hu) ** 2 / variance_factor
    mean_sum, mean_difference, variance_sum, variance_difference = moments
    luminance = (mean_sum - mean_difference) / (mean_sum + mean_difference)
    return luminance * (variance_sum - variance_difference) / (variance_sum + variance_difference)


def _compute_tissue_biases(
    synthetic: NDArray[Any], reference: NDArray[Any], grid: VoxelGrid
) -> dict[str, float]:
    errors, biases = synthetic.astype(np.float32) - reference, {}
    for name, (low, high) in _TISSUE_RANGES_HU.items():
        tissue = (reference >= low) & (reference < high)
        if np.count_nonzero(tissue) * grid.voxel_volume_cm3 >= _MIN_TISSUE_VOLUME_CM3:
            biases[f"bias_{name}"] = float(errors[tissue].mean())
    return biases


def _compute_bone_metrics(
    synthetic: NDArray[Any], reference: NDArray[Any], cbct: CbctImage, valid_mask: NDArray[np.bool_]
) -> dict[str, float]:
    """Compute bone Dice against the CBCT, with the bone volume taken from `reference`."""
    box, grid = _compute_padded_bounding_box(cbct.body_mask, 1), cbct.grid
    interior_mask = (
        ndimage.minimum_filter(
            cbct.body_mask[box], compute_in_plane_kernel_size(grid, 2 * _BODY_EROSION_MM)
        )
        & valid_mask[box]
    )
    bone_voxel_count = int(
        np.count_nonzero(interior_mask & (reference[box] >= _TISSUE_RANGES_HU["bone"][0]))
    )
    if bone_voxel_count * grid.voxel_volume_cm3 < _MIN_TISSUE_VOLUME_CM3:
        return {}
    synthetic_bone, cbct_bone = (
        select_densest_voxels(hu[box], interior_mask, bone_voxel_count, grid)
        for hu in (synthetic, cbct.hu)
    )
    return _compute_dice_metric("bone_dice", synthetic_bone, cbct_bone)


def _compute_dice_metric(
    metric_name: str, predicted: NDArray[np.bool_], reference: NDArray[np.bool_]
) -> dict[str, float]:
    predicted_count, reference_count, intersection_count = map(
        np.count_nonzero, (predicted, reference, predicted & reference)
    )
    return (
        {metric_name: float(2 * intersection_count / (predicted_count + reference_count))}
        if reference_count
        else {}
    )


def _compute_snr_db(signal_power: float, mse: float) -> float:
    return float(10 * np.log10(signal_power / max(mse, _MIN_MSE)))


def _compute_padded_bounding_box(mask: NDArray[np.bool_], margin: int) -> tuple[slice, ...]:
    return tuple(
        slice(max(span.start - margin, 0), span.stop + margin) for span in Mask.from_dense(mask).box
    )


def _compute_interior_slices(shape: tuple[int, ...], margin: int) -> tuple[slice, ...]:
    """Slice off `margin` at both ends of each axis that is long enough."""
    return tuple(slice(margin, -margin) if length > 2 * margin else slice(None) for length in shape)
