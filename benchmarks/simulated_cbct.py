"""CPU time of a simulated CBCT, against scikit-image's bare projection and reconstruction.

Both take the same number of views. Run with: python benchmarks/simulated_cbct.py
"""

from time import process_time

import numpy as np
from skimage.transform import iradon, radon

from fedrt.client.data.geometry import VoxelGrid
from fedrt.simulations.cbct.scanner import CBCT_PROFILES, simulate_cbct
from fedrt.simulations.cbct.tomography import RadonTransform

SCANS = (((16, 64, 64), 6.0), ((32, 128, 128), 3.9), ((160, 512, 512), 1.0))
PEER_SLICES = 2  # it takes one slice at a time, so its total time is extrapolated


def main():
    for shape, pixel_mm in SCANS:
        grid = VoxelGrid.from_spacing(shape, (3.0, pixel_mm, pixel_mm))
        y_mm, x_mm = (np.indices(shape[1:]) - shape[1] / 2) * pixel_mm
        density = (np.hypot(y_mm / 110, x_mm / 170) < 1).astype(np.float32)
        hu = np.tile(1000 * density - 1000, (shape[0], 1, 1)).astype(np.int16)
        view_count = RadonTransform(shape[1:], grid.spacing_mm[1:]).projection_count
        angles = np.linspace(0, 180, view_count, endpoint=False)

        start = process_time()
        simulate_cbct(hu, grid, CBCT_PROFILES["xvi"], np.random.default_rng(0))
        fedrt_s = process_time() - start
        start = process_time()
        for _ in range(PEER_SLICES):
            iradon(radon(density, angles), angles)
        peer_s = (process_time() - start) * shape[0] / PEER_SLICES
        print(
            f"{shape}: fedrt {fedrt_s:.3f} s, scikit-image {peer_s:.2f} s, {peer_s / fedrt_s:.1f}x"
        )


if __name__ == "__main__":
    main()
