"""Deformable registration of a CT to a CBCT: fedrt against elastix, in CPU time on one thread.

Run with: python benchmarks/registration.py DATA [--seeds COUNT]

DATA is a Pancreatic-CT-CBCT-SEG patient. The real pair is scored by the Dice of the contours on
both scans, and simulated CBCTs of its CT by the target registration error (TRE).
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import peers
import SimpleITK as sitk
from registration_pairs import simulate_treatment_cbct

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.volumes.itk import resample_volume, to_itk_image
from fedrt.client.tasks.cbct_to_ct.field_of_view import CbctImage, normalize_cbct
from fedrt.client.tasks.cbct_to_ct.pairing import find_planning_ct
from fedrt.client.tasks.cbct_to_ct.registration.pipeline import register_ct_to_cbct
from fedrt.client.tasks.cbct_to_ct.registration.pyramid import (
    RegistrationImage,
    compute_axis_aligned_grid,
)
from fedrt.client.tasks.cbct_to_ct.registration.rigid import compute_correlation

STRUCTURES = ("LUNG_L", "LUNG_R", "Stomach_duo", "Bowel_sm")
PEER_WINDOW_HU = (AIR_HU, 1200)  # metal would otherwise take most of the histogram bins
PEER_SPACING_MM = 2  # fedrt also downsamples, to 3 mm, but within its measured time


def crop_to_fov(cbct):
    """Remove the padding, on which elastix would spend time."""
    mask = Mask.from_dense(cbct.fov_mask)
    origin_mm = cbct.grid.origin_mm + np.array(mask.offset) @ cbct.grid.axis_vectors_mm
    grid = VoxelGrid(mask.voxels.shape, origin_mm, cbct.grid.axis_vectors_mm)
    return CbctImage(cbct.hu[mask.box], mask.voxels, cbct.offset_hu, grid)


def write_peer_inputs(hu, grid, cbct, directory):
    directory.mkdir()
    for name, voxels, voxel_grid, fill_value in (
        ("ct", hu.clip(*PEER_WINDOW_HU), grid, AIR_HU),
        ("cbct", cbct.hu.clip(*PEER_WINDOW_HU), cbct.grid, AIR_HU),
        ("mask", cbct.fov_mask.astype(np.uint8), cbct.grid, 0),
    ):
        peer_grid = compute_axis_aligned_grid(voxel_grid, PEER_SPACING_MM)
        resampled = resample_volume(voxels, voxel_grid, peer_grid, fill_value=fill_value)
        image = to_itk_image(resampled.round().astype(voxels.dtype), peer_grid)
        sitk.WriteImage(image, directory / f"{name}.mha")


def iter_registrations(hu, grid, cbct, peer_directory):
    """Yield each method's name and its transform from CBCT points to CT points."""
    yield "unregistered", sitk.Transform()
    start_s = time.process_time()
    _, transform = register_ct_to_cbct(hu, grid, cbct, np.eye(4))
    yield f"fedrt, {time.process_time() - start_s:.1f} s", transform
    field = sitk.ReadImage(peer_directory / "field.mha", sitk.sitkVectorFloat64)
    cpu_s = float((peer_directory / "cpu_s.txt").read_text())
    yield f"elastix, {cpu_s:.1f} s", sitk.DisplacementFieldTransform(field)


def compute_displacement_field(transform, cbct):
    converter = sitk.TransformToDisplacementFieldFilter()
    converter.SetReferenceImage(to_itk_image(cbct.hu, cbct.grid))
    return converter.Execute(transform)


def read_structure_labels(scan, suffix):
    """Read a volume in which bit `i` is set inside `STRUCTURES[i]`."""
    names = [name if name in scan.structures else name + suffix for name in STRUCTURES]
    labels = np.zeros(scan.grid.shape, np.uint8)
    for name, mask in scan.read_masks(names).items():
        labels[mask.box] |= mask.voxels.astype(np.uint8) << names.index(name)
    return to_itk_image(labels, scan.grid)


def compare_on_real_pair(cbct_scan, ct_scan, cbct, peer_directory):
    hu, grid = ct_scan.read_hu(), ct_scan.grid
    images = RegistrationImage.from_cbct(cbct), RegistrationImage.from_ct(hu, grid)

    def resample_labels(labels, transform):
        template = to_itk_image(cbct.hu, cbct.grid)
        image = sitk.Resample(labels, template, transform, sitk.sitkNearestNeighbor)
        return sitk.GetArrayFromImage(image)

    expected_labels = resample_labels(read_structure_labels(cbct_scan, "_CBCT"), sitk.Transform())
    ct_labels = read_structure_labels(ct_scan, "_planCT")
    print(f"Real pair: Dice of {', '.join(STRUCTURES)} inside both scans")
    for name, transform in iter_registrations(hu, grid, cbct, peer_directory):
        deformed_hu = resample_volume(hu, grid, cbct.grid, transform, fill_value=np.nan)
        valid_mask = cbct.fov_mask & ~np.isnan(deformed_hu)
        actual, expected = (
            np.unpackbits(labels[valid_mask][None], axis=0, count=4, bitorder="little")
            for labels in (resample_labels(ct_labels, transform), expected_labels)
        )
        dice = 2 * (actual & expected).sum(axis=1) / (actual + expected).sum(axis=1)
        mae_hu = np.abs(deformed_hu - cbct.hu)[valid_mask & cbct.body_mask].mean()
        print(
            f"  {name:21} Dice {dice.round(3)}, body MAE {mae_hu:.0f} HU, "
            f"correlation {compute_correlation(*images, transform):.2f}",
            flush=True,
        )


def compare_on_known_deformation(hu, grid, cbct, true_transform, peer_directory):
    expected_mm = sitk.GetArrayFromImage(compute_displacement_field(true_transform, cbct))
    print("Known deformation: TRE in the body")
    for name, transform in iter_registrations(hu, grid, cbct, peer_directory):
        actual_mm = sitk.GetArrayFromImage(compute_displacement_field(transform, cbct))
        errors_mm = np.linalg.norm((actual_mm - expected_mm)[cbct.body_mask], axis=1)
        print(
            f"  {name:21} mean {errors_mm.mean():.2f} mm, "
            f"95th percentile {np.percentile(errors_mm, 95):.2f} mm",
            flush=True,
        )


def main(data_directory, seed_count, scratch_directory):
    cases = find_cases(data_directory)
    (cbct_case,) = [case for case in cases if case.modality == "CBCT"]
    cbct_scan, ct_scan = cbct_case.scan, find_planning_ct(cbct_case, cases).scan
    hu, grid = ct_scan.read_hu(), ct_scan.grid
    real_cbct = crop_to_fov(normalize_cbct(cbct_scan.read_hu(), cbct_scan.grid))
    simulations = [simulate_treatment_cbct(hu, grid, seed) for seed in range(seed_count)]
    cbcts = [real_cbct, *(cbct for cbct, _ in simulations)]
    directories = [scratch_directory / f"pair-{index}" for index in range(len(cbcts))]
    for cbct, directory in zip(cbcts, directories, strict=True):
        write_peer_inputs(hu, grid, cbct, directory)
    peers.run_peer_script(
        "elastix", "registration_peer.py", *directories, directory=scratch_directory
    )
    compare_on_real_pair(cbct_scan, ct_scan, real_cbct, directories[0])
    for (cbct, true_transform), directory in zip(simulations, directories[1:], strict=True):
        compare_on_known_deformation(hu, grid, cbct, true_transform, directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(options.data, options.seeds, Path(scratch))
