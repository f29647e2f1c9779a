"""Resample images and masks between a scan's grid and the plan's grid."""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from fedrt.client.data.geometry import Box, Mask, VoxelGrid, compute_voxel_centers_mm
from fedrt.shared.errors import ErrorCode, SiteError

if TYPE_CHECKING:
    from fedrt.shared.config.plan import Plan

MAX_RESAMPLED_VOXELS = 2**29
SLAB_SLICES = 8


def validate_resampled_size(grid: VoxelGrid, plan: Plan) -> None:
    voxel_count = math.prod(grid.shape) * math.prod(grid.spacing_mm) / math.prod(plan.spacing_mm)
    if voxel_count > MAX_RESAMPLED_VOXELS:
        raise SiteError(
            ErrorCode.PLAN_TOO_LARGE,
            f"At the plan's spacing, a scan would have {voxel_count:,.0f} voxels; "
            f"the limit is {MAX_RESAMPLED_VOXELS:,}.",
            hint="Use a coarser `spacing_mm`, and check that the scan's spacing is in millimeters.",
        )


def compute_patient_axis_order(grid: VoxelGrid) -> list[int]:
    """Return the array axes closest to the superior, posterior and left directions, in order."""
    cosines = np.abs(grid.axis_vectors_mm[:, ::-1].T) / grid.spacing_mm
    return list(max(itertools.permutations(range(3)), key=lambda order: cosines[:, order].trace()))


class Resampler:
    """Reorient a scan to superior, posterior and left axes, and rescale it to `spacing_mm`.

    Each array axis is treated as the nearest patient axis. A small tilt therefore remains in the
    image, and results map back to exactly their source voxels.
    """

    def __init__(self, grid: VoxelGrid, spacing_mm: tuple[float, ...]) -> None:
        self._axis_order = compute_patient_axis_order(grid)
        self._inverse_axis_order: list[int] = np.argsort(self._axis_order).tolist()
        self._to_plan_weights, self._to_scan_weights = [], []
        for plan_axis, axis in enumerate(self._axis_order):
            voxel_count, scan_step_mm, plan_step_mm = (
                grid.shape[axis],
                grid.spacing_mm[axis],
                spacing_mm[plan_axis],
            )
            scan_centers_mm = compute_voxel_centers_mm(voxel_count, scan_step_mm) * np.sign(
                grid.axis_vectors_mm[axis, 2 - plan_axis]
            )
            plan_centers_mm = compute_voxel_centers_mm(
                max(1, round(voxel_count * scan_step_mm / plan_step_mm)), plan_step_mm
            )
            # The kernel is as wide as the coarser voxel, so that downsampling does not alias.
            self._to_plan_weights.append(
                _compute_tent_weights(
                    scan_centers_mm, plan_centers_mm, max(scan_step_mm, plan_step_mm)
                )
            )
            self._to_scan_weights.append(
                _compute_tent_weights(plan_centers_mm, scan_centers_mm, plan_step_mm)
            )
        self.shape = tuple(len(weights) for weights in self._to_plan_weights)

    def resample_image_to_plan(self, hu: NDArray) -> NDArray[np.int16]:
        values = torch.from_numpy(np.require(hu, requirements=["C", "W"])).permute(self._axis_order)
        return (
            _apply_weights(self._to_plan_weights, values)
            .round()
            .to(torch.int16)
            .contiguous()
            .numpy()
        )

    def resample_image_to_scan(self, values: NDArray) -> NDArray[np.float32]:
        plan_values = torch.from_numpy(np.ascontiguousarray(values, np.float32))
        return (
            _apply_weights(self._to_scan_weights, plan_values)
            .permute(self._inverse_axis_order)
            .contiguous()
            .numpy()
        )

    def resample_mask_to_plan(self, mask: Mask) -> tuple[Box, NDArray[np.float32]]:
        """Return a box on the plan's grid, and the fraction of each voxel that `mask` fills."""
        values = torch.from_numpy(np.ascontiguousarray(mask.voxels, np.float32))
        box = tuple(mask.box[axis] for axis in self._axis_order)
        box, fractions = _apply_weights_to_box(
            self._to_plan_weights, box, values.permute(self._axis_order)
        )
        return box, fractions.numpy()

    def resample_mask_to_scan(self, box: Box, probability: NDArray[np.float32]) -> Mask:
        """Interpolate `probability`, which is zero outside `box`, and threshold it at 0.5."""
        box, values = _apply_weights_to_box(
            self._to_scan_weights, box, torch.from_numpy(probability)
        )
        offset = tuple(box[axis].start for axis in self._inverse_axis_order)
        return Mask.from_dense((values > 0.5).permute(self._inverse_axis_order).numpy(), offset)


def _compute_tent_weights(source_mm: NDArray, target_mm: NDArray, width_mm: float) -> torch.Tensor:
    weights = np.maximum(0, 1 - np.abs(target_mm[:, None] - source_mm) / width_mm)
    return torch.from_numpy(weights / weights.sum(axis=1, keepdims=True)).float()


def _apply_weights(weights: list[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    z_weights, y_weights, x_weights = weights
    # Process slabs, so that the full scan is never held in memory as floats.
    slabs = [y_weights @ (slab.float() @ x_weights.T) for slab in values.split(SLAB_SLICES)]
    return torch.tensordot(z_weights, torch.cat(slabs), dims=1)


def _apply_weights_to_box(
    weights: list[torch.Tensor], box: Box, values: torch.Tensor
) -> tuple[Box, torch.Tensor]:
    target_box = []
    for matrix, extent in zip(weights, box, strict=True):
        rows = matrix[:, extent].any(dim=1).nonzero()
        target_box.append(slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0, 0))
    cropped_weights = [
        matrix[rows, extent] for matrix, rows, extent in zip(weights, target_box, box, strict=True)
    ]
    return tuple(target_box), _apply_weights(cropped_weights, values)
