"""CPU time to score four organs: fedrt's six metrics against MONAI's calls for four of them.

Run with: python benchmarks/scoring.py
"""

from time import process_time

import fedrt  # noqa: F401  (makes MONAI importable)

# isort: split
import numpy as np
import torch
from monai import metrics as monai

from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.tasks.segmentation.metrics import score_structure

TOLERANCE_MM = 2.0
ORGANS = (  # center and radii in mm: bladder, rectum, prostate, seminal vesicles
    ((20, -30, 0), (35, 35, 42)),
    ((0, 45, 0), (55, 17, 16)),
    ((-30, 0, 0), (21, 19, 23)),
    ((0, 20, 0), (9, 8, 24)),
)
SCANS = {
    "512 x 512 x 150": (VoxelGrid.from_spacing((150, 512, 512), (2.5, 1, 1)), False),
    "512 x 512 x 150, far island": (VoxelGrid.from_spacing((150, 512, 512), (2.5, 1, 1)), True),
    "64 x 64 x 40": (VoxelGrid.from_spacing((40, 64, 64), (5, 4, 4)), False),
}


def make_ellipsoid(grid, center_mm, radii_mm):
    axes = np.ogrid[tuple(slice(n) for n in grid.shape)]
    terms = zip(axes, grid.shape, grid.spacing_mm, center_mm, radii_mm, strict=True)
    return sum((((i - n / 2) * mm - c) / r).astype("f4") ** 2 for i, n, mm, c, r in terms) <= 1


def score_with_fedrt(predicted, reference, grid):
    masks = Mask.from_dense(predicted), Mask.from_dense(reference)
    return score_structure(*masks, grid, tolerance_mm=TOLERANCE_MM)["surface_dice"]


def score_with_monai(predicted, reference, grid):
    pair = [torch.from_numpy(mask)[None, None] for mask in (predicted, reference)]
    options = {"include_background": True, "spacing": grid.spacing_mm}
    monai.compute_dice(*pair)
    monai.compute_hausdorff_distance(*pair, percentile=95, **options)
    monai.compute_average_surface_distance(*pair, symmetric=True, **options)
    return monai.compute_surface_dice(*pair, [TOLERANCE_MM], use_subvoxels=True, **options).item()


def main():
    torch.set_num_threads(1)
    scorers = score_with_fedrt, score_with_monai
    for scorer in scorers:  # warm up
        scorer(*np.ones((2, 4, 4, 4), bool), VoxelGrid.from_spacing((4, 4, 4), (1, 1, 1)))
    for name, (grid, has_island) in SCANS.items():
        durations_s, values = np.zeros(2), np.zeros(2)
        for center_mm, radii_mm in ORGANS:
            reference = make_ellipsoid(grid, center_mm, radii_mm)
            predicted = make_ellipsoid(
                grid, np.add(center_mm, (2, -1, 2)), np.multiply(radii_mm, 1.05)
            )
            predicted[1:3, 2:6, 2:6] = has_island
            for i, scorer in enumerate(scorers):
                start = process_time()
                values[i] = scorer(predicted, reference, grid)
                durations_s[i] += process_time() - start
            np.testing.assert_allclose(*values, atol=1e-4)
        fedrt_s, monai_s = durations_s
        print(
            f"{name}: fedrt {fedrt_s:.3f} s, MONAI {monai_s:.3f} s, "
            f"{monai_s / fedrt_s:.1f} times faster"
        )


if __name__ == "__main__":
    main()
