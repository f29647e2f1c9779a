"""Overlap, surface and volume metrics of a predicted mask against its reference."""

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.tasks.segmentation.overlap import (
    count_intersection_voxels,
    crop_to_reference_slices,
)
from fedrt.client.tasks.segmentation.surface import MaskBoundary
from fedrt.shared.schema.summaries import MetricSpec

MISS_DISTANCE_MM = 100.0  # HD95 and MSD of an empty prediction, and their upper bound
_TOLERANCE_EPSILON_MM = 1e-4  # a spacing stored as 2.0000002 is within a tolerance of 2

SEGMENTATION_METRICS: tuple[MetricSpec, ...] = (
    MetricSpec(name="dice", title="Dice", unit="", better="higher", step=0.005, margin=0.02),
    MetricSpec(name="hd95", title="HD95", unit="mm", better="lower", step=0.5, margin=2),
    MetricSpec(
        name="msd", title="Mean surface distance", unit="mm", better="lower", step=0.1, margin=0.5
    ),
    MetricSpec(
        name="surface_dice", title="Surface Dice", unit="", better="higher", step=0.01, margin=0.04
    ),
    MetricSpec(
        name="apl", title="Added path length", unit="mm", better="lower", step=10, margin=100
    ),
    MetricSpec(
        name="volume_difference", title="Volume difference", unit="cm³", better="zero", step=0.1
    ),
)
# Sites release the difference, not the whole-length Dice: if that equaled `dice` for all patients
# but one, the two means and SDs would disclose that patient's scores. As zeros, the equal values
# are ties, which the release policy rounds.
WHOLE_LENGTH_DROP = MetricSpec(
    name="whole_length_drop", title="Dice drop at whole length", unit="", better="lower", step=0.005
)


def score_structure(
    predicted: Mask,
    reference: Mask,
    grid: VoxelGrid,
    *,
    tolerance_mm: float,
    cut_axis: int | None = None,
) -> dict[str, float]:
    """Compute a finite value for each of SEGMENTATION_METRICS, even if `predicted` is empty.

    With `cut_axis`, only the slices from the first to the last of `reference` along it are scored.
    """
    if not (reference_count := reference.voxel_count):
        raise ValueError("Cannot score against an empty reference mask.")
    if cut_axis is not None:
        predicted = crop_to_reference_slices(predicted, reference, cut_axis)
    predicted_count = predicted.voxel_count
    max_distance_mm = tolerance_mm + _TOLERANCE_EPSILON_MM
    reference_contours = MaskBoundary.from_axial_contours(reference, grid)
    if predicted_count:
        predicted_surface, reference_surface = (
            MaskBoundary.from_surface(mask, grid)
            if cut_axis is None
            else MaskBoundary.from_open_surface(mask, grid, cut_axis, reference.box[cut_axis])
            for mask in (predicted, reference)
        )
        hd95, msd, surface_dice = _compute_surface_metrics(
            predicted_surface, reference_surface, max_distance_mm
        )
        distances = reference_contours.compute_distances_mm(
            MaskBoundary.from_axial_contours(predicted, grid), max_distance_mm=max_distance_mm
        )
        added_lengths_mm = reference_contours.weights[np.isinf(distances)]
    else:
        hd95, msd, surface_dice, added_lengths_mm = np.inf, np.inf, 0.0, reference_contours.weights
    return {
        "dice": compute_dice(predicted, reference),
        "hd95": min(hd95, MISS_DISTANCE_MM),
        "msd": min(msd, MISS_DISTANCE_MM),
        "surface_dice": surface_dice,
        "apl": float(added_lengths_mm.sum()),
        "volume_difference": (predicted_count - reference_count) * grid.voxel_volume_cm3,
    }


def compute_dice(predicted: Mask, reference: Mask) -> float:
    return (
        2
        * count_intersection_voxels(predicted, reference)
        / max(1, predicted.voxel_count + reference.voxel_count)
    )


def _compute_surface_metrics(
    predicted_surface: MaskBoundary, reference_surface: MaskBoundary, tolerance_mm: float
) -> tuple[float, float, float]:
    """Compute HD95, mean surface distance and surface Dice."""
    forward_mm, backward_mm = (
        predicted_surface.compute_distances_mm(reference_surface),
        reference_surface.compute_distances_mm(predicted_surface),
    )
    distances, areas = (
        np.concatenate([forward_mm, backward_mm]),
        np.concatenate([predicted_surface.weights, reference_surface.weights]),
    )
    return (
        max(
            _compute_weighted_percentile_95(forward_mm, predicted_surface.weights),
            _compute_weighted_percentile_95(backward_mm, reference_surface.weights),
        ),
        float(np.average(distances, weights=areas)),
        float(np.average(distances < tolerance_mm, weights=areas)),
    )


def _compute_weighted_percentile_95(
    distances: NDArray[np.float64], areas: NDArray[np.float64]
) -> float:
    return float(np.quantile(distances, 0.95, weights=areas, method="inverted_cdf"))
