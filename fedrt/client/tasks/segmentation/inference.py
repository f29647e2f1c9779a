"""Sliding-window inference, and postprocessing into masks on the scan's native grid."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import Box, Mask, compute_overlap_slices
from fedrt.client.data.resampling import Resampler
from fedrt.client.device import Device, disable_cudnn_benchmark, upload_array
from fedrt.client.tasks.segmentation.dataset import BODY_THRESHOLD_HU, apply_hu_windows

if TYPE_CHECKING:
    from fedrt.shared.config.plan import Plan

PATCHES_PER_WINDOW = 2  # per axis: the built-in networks accept any size, and overlap costs time
MIN_OVERLAP_FRACTION = 0.25  # of a patch
MIN_COMPONENT_FRACTION = 0.1  # of the largest connected component; smaller ones are removed
BODY_MARGIN_VOXELS = 4
MAX_GPU_MEMORY_FRACTION = 0.25  # a larger probability accumulator is allocated on the host


@torch.inference_mode()
def predict_cropped_probabilities(
    networks: Sequence[nn.Module], image: NDArray[np.int16], plan: Plan, device: Device
) -> list[tuple[list[int], NDArray[np.float32]]]:
    """Return an offset in `image` and a cropped probability map for each structure.

    A crop extends one voxel beyond the probabilities above 0.5, and is empty if there are none.
    Only the crops are copied from the device.
    """
    hu = upload_array(image, device.torch_device)
    corner, shape = _compute_body_bounding_box(hu, plan)
    image_slices, crop_slices = compute_overlap_slices(corner, shape, image.shape)
    body_crop = torch.full(shape, float(AIR_HU), device=device.torch_device)
    body_crop[crop_slices] = hu[image_slices]
    crops = []
    for channel in predict_sliding_window(networks, body_crop, plan, device):
        box = _compute_bounding_box(channel[crop_slices] > 0.5, margin=1)
        start = [outer.start + inner.start for outer, inner in zip(image_slices, box, strict=True)]
        crops.append((start, channel[crop_slices][box].cpu().numpy()))
    return crops


@torch.inference_mode()
@disable_cudnn_benchmark()
def predict_sliding_window(
    networks: Sequence[nn.Module], hu: torch.Tensor, plan: Plan, device: Device
) -> torch.Tensor:
    """Compute the mean probabilities of `networks` (structure, z, y, x).

    The shape of `hu` must be divisible by `plan.total_stride`.
    """
    axes = [
        _compute_sliding_windows(length, axis, plan, device) for axis, length in enumerate(hu.shape)
    ]
    accumulator = None
    for (z, z_weights), (y, y_weights), (x, x_weights) in itertools.product(*axes):
        images = apply_hu_windows(hu[None, z, y, x], plan)
        with device.autocast():
            probabilities = [network(images)[0].float().sigmoid() for network in networks]
        blend_weights = z_weights[:, None, None] * y_weights[:, None] * x_weights / len(networks)
        if accumulator is None:
            fits_device = (
                len(probabilities[0]) * hu.nbytes < MAX_GPU_MEMORY_FRACTION * device.memory_bytes
            )
            accumulator = torch.zeros(
                len(probabilities[0]), *hu.shape, device=hu.device if fits_device else "cpu"
            )
        accumulator[:, z, y, x].addcmul_(
            sum(probabilities[1:], probabilities[0]).to(accumulator), blend_weights.to(accumulator)
        )
    assert accumulator is not None
    return accumulator


def _compute_sliding_windows(
    axis_length: int, axis: int, plan: Plan, device: Device
) -> list[tuple[slice, torch.Tensor]]:
    """Compute the windows along `axis`, with tapered blending weights that sum to 1."""
    patch_size, stride = plan.patch[axis], plan.total_stride[axis]
    min_overlap = MIN_OVERLAP_FRACTION * patch_size
    if plan.has_custom_network:  # it may support only the patch size
        window_count, window_size = (
            math.ceil((axis_length - min_overlap) / (patch_size - min_overlap)),
            patch_size,
        )
    else:
        window_count = max(
            1,
            math.ceil(
                (axis_length - min_overlap) / (PATCHES_PER_WINDOW * patch_size - min_overlap)
            ),
        )
        window_size = min(
            axis_length,
            math.ceil((min_overlap + (axis_length - min_overlap) / window_count) / stride) * stride,
        )
    spans = [
        slice(start, start + window_size)
        for start in np.linspace(0, axis_length - window_size, window_count).round().astype(int)
    ]
    ramp = torch.arange(1.0, window_size + 1, device=device.torch_device)
    weights = torch.minimum(ramp, ramp.flip(0)) ** 2
    weight_sum = weights.new_zeros(axis_length)
    for span in spans:
        weight_sum[span] += weights
    return [(span, weights / weight_sum[span]) for span in spans]


def _compute_body_bounding_box(hu: torch.Tensor, plan: Plan) -> tuple[list[int], list[int]]:
    """Compute the offset and shape of a box around the body, divisible by the total stride."""
    box = _compute_bounding_box(
        hu >= hu.max().clamp(max=BODY_THRESHOLD_HU), margin=BODY_MARGIN_VOXELS
    )
    corner, shape = [], []
    for span, side, stride in zip(box, plan.patch, plan.total_stride, strict=True):
        shape.append(max(side, math.ceil((span.stop - span.start) / stride) * stride))
        corner.append((span.start + span.stop - shape[-1]) // 2)
    return corner, shape


def _compute_bounding_box(mask: torch.Tensor, *, margin: int) -> Box:
    values = mask.view(torch.uint8)  # `amax` on uint8 is vectorized, unlike `any`
    plane = values.amax(0)
    box = []
    for profile in (values.amax((1, 2)), plane.amax(1), plane.amax(0)):
        if not (nonzero_indices := np.flatnonzero(profile.cpu()).tolist()):
            return (slice(0, 0),) * 3
        box.append(
            slice(
                max(nonzero_indices[0] - margin, 0),
                min(nonzero_indices[-1] + 1 + margin, len(profile)),
            )
        )
    return tuple(box)


def segment_image(
    networks: Sequence[nn.Module],
    image: NDArray[np.int16],
    resampler: Resampler,
    plan: Plan,
    device: Device,
) -> list[Mask]:
    """Predict one mask per structure from the mean probability of `networks`."""
    crops = predict_cropped_probabilities(networks, image, plan, device)
    return [_postprocess_probability(probability, start, resampler) for start, probability in crops]


def _postprocess_probability(
    probability: NDArray[np.float32], offset: list[int], resampler: Resampler
) -> Mask:
    mask = Mask.from_dense(probability > 0.5)
    if not mask.voxels.size:
        return mask
    # Imported lazily: benchmarks/gpu.py runs this module with only torch and NumPy.
    from scipy import ndimage

    component_labels, _ = ndimage.label(mask.voxels, np.ones((3, 3, 3)))
    component_sizes = np.bincount(component_labels.ravel())
    component_sizes[0] = 0
    is_kept = component_sizes >= MIN_COMPONENT_FRACTION * component_sizes.max()
    probability[mask.box][mask.voxels & ~is_kept[component_labels]] = 0
    filtered_mask = Mask.from_dense(is_kept[component_labels], mask.offset)
    # Pad by one voxel, since the boundary is interpolated between inside and outside.
    box, _ = compute_overlap_slices(
        np.subtract(filtered_mask.offset, 1),
        np.add(filtered_mask.voxels.shape, 2),
        probability.shape,
    )
    plan_box: Box = tuple(
        slice(span.start + start, span.stop + start)
        for span, start in zip(box, offset, strict=True)
    )
    return resampler.resample_mask_to_scan(plan_box, np.ascontiguousarray(probability[box]))
