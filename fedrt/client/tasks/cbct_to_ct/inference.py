"""Slice-wise generator inference, and synthesis of a CT on the CBCT's native grid."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedrt.client.data.case import AIR_HU, MIN_HU
from fedrt.client.device import Device, disable_cudnn_benchmark, upload_array

if TYPE_CHECKING:
    from fedrt.client.tasks.cbct_to_ct.field_of_view import CbctImage
    from fedrt.shared.config.plan import Plan

GUIDED_FILTER_EPSILON_HU = 30  # below this local standard deviation, the gain tends to 1
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**21}  # to fit a CPU's cache, and to fill a GPU


@torch.inference_mode()
@disable_cudnn_benchmark()
def translate_slices(
    networks: Sequence[nn.Module], slices: NDArray[np.int16], device: Device
) -> NDArray[np.float32]:
    """Compute the mean output of `networks` for each slice."""
    hu = upload_array(slices, device.torch_device)[:, None].to(torch.float32, copy=True)
    for batch in hu.split(max(1, BATCH_PIXELS[device.torch_device.type] // slices[0].size)):
        with device.autocast():
            batch.copy_(torch.stack([network(batch) for network in networks]).mean(0))
    return hu[:, 0].cpu().numpy()


def synthesize_ct(
    networks: Sequence[nn.Module], cbct: CbctImage, plan: Plan, device: Device
) -> NDArray[np.int16]:
    """Translate `cbct` at the plan's spacing, then add its finer detail at the new contrast."""
    # Imported lazily: benchmarks/gpu.py runs this module with only torch and NumPy.
    from fedrt.client.tasks.cbct_to_ct.dataset import create_in_plane_resampler

    resampler = create_in_plane_resampler(cbct.grid, plan)
    slices = resampler.resample_image_to_plan(cbct.hu)
    translated = translate_slices(networks, slices, device)
    hu = cbct.hu - resampler.resample_image_to_scan(slices)
    hu *= resampler.resample_image_to_scan(
        _compute_contrast_gain(slices.astype(np.float32), translated)
    )
    hu += resampler.resample_image_to_scan(translated)
    hu[~cbct.fov_mask] = AIR_HU
    return hu.round().clip(MIN_HU, np.iinfo(np.int16).max).astype(np.int16)


def _compute_contrast_gain(
    source: NDArray[np.float32], target: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Compute the local regression slope of `target` on `source`, as in a guided filter."""
    from scipy.ndimage import uniform_filter

    x, y, xx, xy = (
        uniform_filter(values, 3, axes=(1, 2))
        for values in (source, target, source * source, source * target)
    )
    return (xy - x * y + GUIDED_FILTER_EPSILON_HU**2) / (xx - x * x + GUIDED_FILTER_EPSILON_HU**2)
