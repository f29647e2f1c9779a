"""Derivation of the study's plan from the sites' rounded geometry and the weakest device."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrt.shared.config.plan import (
    WINDOWS_HU,
    GeometrySummary,
    HardwareSummary,
    NetworkSignature,
    Plan,
)
from fedrt.shared.config.registry import TRAITS_BY_TASK
from fedrt.shared.config.study import PlanSettings, Study
from fedrt.shared.errors import FedrtError
from fedrt.shared.schema.messages import EnrolledSite

MIN_CONTEXT_VOLUME_MM3 = 90.0**3  # the smallest patch volume in which an organ is identifiable
MIN_BOTTLENECK_SIZE = 3
CUSTOM_NETWORK_DIVISOR = 16  # unknown to the coordinator; most downsample four times
SLICE_BOTTLENECK_SIZE = 4  # at which a kernel spans the patient
SLICE_WINDOWS_HU = ((-1000.0, 1000.0), (-250.0, 250.0), (-1100.0, -900.0))  # all, tissue, air


@dataclass(frozen=True)
class DeviceCapacity:
    batch_voxels: int
    channels: tuple[int, ...]
    slice_size: int
    slice_channels: tuple[int, ...]

    @classmethod
    def from_hardware(cls, hardware: HardwareSummary) -> DeviceCapacity:
        if hardware.kind == "cpu":
            return cls(8 * 28**3, (16, 32, 64, 128), 128, (32, 32, 48, 48, 48))
        side = 64 if hardware.memory_gb < 8 else 80 if hardware.memory_gb < 15 else 96
        return cls(8 * side**3, (32, 64, 128, 256, 320), 512, (32, 48, 64, 96, 96, 96, 96))


def validate_network_signatures(study: Study, enrollments: Mapping[str, EnrolledSite]) -> None:
    """Reject sites that configure different networks under the study's network name."""
    sites_by_signature: dict[NetworkSignature, list[str]] = {}
    for name, enrollment in enrollments.items():
        if signature := enrollment.network_signature:
            sites_by_signature.setdefault(
                next(filter(signature.is_close_to, sites_by_signature), signature), []
            ).append(name)
    if len(sites_by_signature) > 1:
        site_groups = ", and another at ".join(
            " and ".join(names) for names in sites_by_signature.values()
        )
        raise FedrtError(
            f"plan.network: `{study.plan.network}` is one network at {site_groups}.",
            code="network-differs",
            hint="Install the same version at every site, and run the study again.",
        )


def derive_plan(study: Study, enrollments: Iterable[EnrolledSite]) -> Plan:
    geometries = [(site.geometry, site) for site in enrollments if site.geometry]
    if not geometries:
        raise FedrtError(
            "No training site reported its scan geometry.",
            code="unexpected-reply",
            hint="Check the sites' fedrt versions.",
        )
    capacity = min(
        (DeviceCapacity.from_hardware(site.hardware) for _, site in geometries),
        key=lambda capacity: capacity.batch_voxels,
    )
    patient_counts = [site.n_patients for _, site in geometries]
    typical_mm = _compute_weighted_median(
        [geometry.spacing_mm for geometry, _ in geometries], patient_counts
    )
    extent_mm = _compute_weighted_median(
        [geometry.extent_mm for geometry, _ in geometries], patient_counts
    )
    typical_geometry = GeometrySummary(
        spacing_mm=typical_mm.tolist(),
        extent_mm=extent_mm.tolist(),
        modalities=tuple(
            sorted({modality for geometry, _ in geometries for modality in geometry.modalities})
        ),
    )

    plan_config = study.plan
    if TRAITS_BY_TASK[study.task].on_slices:
        return _derive_slice_plan(plan_config, typical_geometry, capacity)
    # Outputs and labels are at full resolution, so many structures cost as much as features.
    batch_load = study.training.batch_size * max(1, len(study.structures) / 16)
    voxel_count = (
        math.prod(plan_config.patch)
        if plan_config.patch
        else int(capacity.batch_voxels / batch_load)
    )
    spacing_mm = (
        np.array(plan_config.spacing_mm[::-1])
        if plan_config.spacing_mm
        else _compute_target_spacing_mm(
            typical_mm, min(MIN_CONTEXT_VOLUME_MM3, extent_mm.prod()) / voxel_count
        )
    )
    patch = (
        np.array(plan_config.patch[::-1])
        if plan_config.patch
        else _compute_patch_size(spacing_mm, extent_mm, voxel_count)
    )
    channels = plan_config.channels or capacity.channels
    if plan_config.has_custom_network and not plan_config.patch:
        patch = _round_to_multiple(patch, CUSTOM_NETWORK_DIVISOR)
    strides = _compute_strides(
        spacing_mm, patch, len(channels) - 1, must_divide=plan_config.has_custom_network
    )
    rounded_patch = _round_to_multiple(patch, np.prod(strides, axis=0))
    if plan_config.patch and (rounded_patch != patch).any():
        raise FedrtError(
            f"plan.patch: the network's strides do not divide {list(plan_config.patch)}.",
            code="invalid-patch",
            hint=f"Use {rounded_patch[::-1].tolist()}.",
        )
    return Plan(
        spacing_mm=spacing_mm.tolist(),
        patch=rounded_patch.tolist(),
        windows_hu=WINDOWS_HU,
        network=plan_config.network,
        channels=channels,
        strides=strides,
        dropout=plan_config.dropout,
        typical=typical_geometry,
        signature=geometries[0][1].network_signature,
    )


def _derive_slice_plan(
    plan_config: PlanSettings, typical_geometry: GeometrySummary, capacity: DeviceCapacity
) -> Plan:
    """Coarsen pixels until a slice fits the patch, because shading depends on the whole body."""
    typical_mm = np.array(typical_geometry.spacing_mm[1:])
    extent_mm = np.array(typical_geometry.extent_mm[1:])
    max_sides = np.array(
        plan_config.patch[1::-1] if plan_config.patch else [capacity.slice_size] * 2
    )
    pixel_mm = (
        np.array(plan_config.spacing_mm[1::-1])
        if plan_config.spacing_mm
        else np.maximum(typical_mm, extent_mm / max_sides).round(2).clip(max=50)
    )
    sides = max_sides if plan_config.patch else np.minimum(max_sides, np.ceil(extent_mm / pixel_mm))
    level_count = max(2, math.ceil(math.log2(sides.max() / SLICE_BOTTLENECK_SIZE)))
    channels = plan_config.channels or capacity.slice_channels[:level_count]
    stride = 2 ** len(channels)  # the first level halves the slice too
    height, width = (math.ceil(side / stride) * stride for side in sides)
    if plan_config.patch and plan_config.patch != (width, height, 1):
        raise FedrtError(
            f"plan.patch: this network takes one slice, with sides divisible by {stride}.",
            code="invalid-patch",
            hint=f"Use [{width}, {height}, 1].",
        )
    return Plan(
        spacing_mm=(typical_geometry.spacing_mm[0], pixel_mm[0], pixel_mm[1]),
        patch=(1, height, width),
        windows_hu=SLICE_WINDOWS_HU,
        network=plan_config.network,
        channels=channels,
        strides=((1, 2, 2),) * (len(channels) - 1),
        dropout=plan_config.dropout,
        typical=typical_geometry,
    )


def _compute_weighted_median(
    vectors: list[tuple[float, float, float]], weights: list[int]
) -> NDArray:
    return np.quantile(vectors, 0.5, axis=0, weights=weights, method="inverted_cdf")


def _compute_target_spacing_mm(typical_spacing_mm: NDArray, min_voxel_mm3: float) -> NDArray:
    """Coarsen the finest axes of the typical spacing until a voxel has `min_voxel_mm3`."""
    floor_mm = typical_spacing_mm.min()
    while np.maximum(typical_spacing_mm, floor_mm).prod() < min_voxel_mm3:
        floor_mm += 0.05
    return np.maximum(typical_spacing_mm, floor_mm).round(2)


def _compute_patch_size(spacing_mm: NDArray, extent_mm: NDArray, voxel_count: int) -> NDArray:
    """Return the patch closest to a cube in millimeters that the scan extent allows."""
    max_patch = np.clip(np.ceil(extent_mm / spacing_mm), 8, 512).astype(int)
    patch = np.full(3, 8)
    while patch.prod() < voxel_count and (patch < max_patch).any():
        patch[np.where(patch < max_patch, patch * spacing_mm, np.inf).argmin()] += 1
    return patch


def _round_to_multiple(patch: NDArray, divisor: NDArray | int) -> NDArray:
    return np.maximum(np.rint(patch / divisor), 1).astype(int) * divisor


def _compute_strides(
    spacing_mm: NDArray, patch: NDArray, stride_count: int, *, must_divide: bool
) -> Any:
    """Halve the axes at each level, except those at least twice as coarse as the finest."""
    strides: list[NDArray] = []
    while len(strides) < stride_count:
        total_stride = np.prod([np.ones(3, int), *strides], axis=0)
        can_downsample = patch / total_stride >= 2 * MIN_BOTTLENECK_SIZE
        if must_divide:
            can_downsample &= patch % (2 * total_stride) == 0
        voxel_mm = spacing_mm * total_stride
        is_fine = voxel_mm < 2 * voxel_mm.min(where=can_downsample, initial=np.inf)
        strides.append(np.where(can_downsample & is_fine, 2, 1))
    return np.array(strides).tolist()
