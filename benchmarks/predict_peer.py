"""Contours by pydicom, MONAI's sliding window and rt-utils. This runs in the peer's environment."""

import sys
from pathlib import Path
from types import SimpleNamespace

import fedrt  # noqa: F401  (makes MONAI importable)

# isort: split
import numpy as np
import torch
from monai.inferers import sliding_window_inference
from rt_utils import RTStructBuilder
from torch.nn.functional import interpolate

sys.path.append(str(Path(__file__).parents[1]))  # for the network's classes, which need only torch


@torch.inference_mode()
def main(network_file, series):
    network, fields, structures = torch.load(
        network_file, weights_only=False
    )  # written by predict.py
    plan = SimpleNamespace(**fields)
    contours = RTStructBuilder.create_new(series)
    slices = contours.series_data
    hu = np.stack(
        [
            dataset.pixel_array * np.float32(dataset.RescaleSlope)
            + np.float32(dataset.RescaleIntercept)
            for dataset in slices
        ]
    )
    step_mm = slices[1].ImagePositionPatient[2] - slices[0].ImagePositionPatient[2]
    spacing_mm = np.array([step_mm, *slices[0].PixelSpacing], float)
    shape = np.rint(hu.shape * spacing_mm / plan.spacing_mm).astype(int).tolist()
    image = interpolate(torch.from_numpy(hu)[None, None], shape, mode="trilinear")
    windows = [(2 * (image - low) / (high - low) - 1).clamp(-1, 1) for low, high in plan.windows_hu]
    logits = sliding_window_inference(torch.cat(windows, 1), plan.patch, 4, network)
    for name, structure_logits in zip(structures, logits[0], strict=True):
        mask = interpolate(structure_logits[None, None], hu.shape, mode="trilinear")[0, 0] > 0
        contours.add_roi(mask.permute(1, 2, 0).numpy(), name=name)
    contours.save("contours.dcm")


if __name__ == "__main__":
    main(*sys.argv[1:])
