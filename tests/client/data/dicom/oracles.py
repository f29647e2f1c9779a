"""Independent DICOM readers and validators, used as test oracles."""

import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk


def _run_command(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)


def list_dciodvfy_errors(path):
    lines = _run_command("dciodvfy", path).stderr.splitlines()
    assert {"RTStructureSet", "CTImage"} & set(lines), lines
    return [line for line in lines if line.startswith("Error")]


def iter_plastimatch_masks(structure_set_path, image_directory, grid, scratch_directory):
    """Yield each structure's name and its voxels on `grid`."""
    options = ("--output-prefix", scratch_directory, "--prefix-format", "nrrd", "--xor-contours")
    process = _run_command(
        "plastimatch",
        "convert",
        "--input",
        structure_set_path,
        "--referenced-ct",
        image_directory,
        *options,
    )
    assert process.returncode == 0, process.stdout
    for path in scratch_directory.glob("*.nrrd"):
        image = sitk.ReadImage(path)
        axis_vectors_mm = (np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()).T[::-1]
        yield (
            path.stem,
            _align_to_grid(
                sitk.GetArrayFromImage(image) > 0, image.GetOrigin(), axis_vectors_mm, grid
            ),
        )


def _align_to_grid(voxels, origin_mm, axis_vectors_mm, grid):
    if np.dot(axis_vectors_mm[0], grid.axis_vectors_mm[0]) < 0:
        voxels, origin_mm = voxels[::-1], origin_mm + axis_vectors_mm[0] * (len(voxels) - 1)
        axis_vectors_mm = axis_vectors_mm * [[-1], [1], [1]]
    np.testing.assert_allclose(origin_mm, grid.origin_mm, atol=0.01)
    np.testing.assert_allclose(axis_vectors_mm, grid.axis_vectors_mm, atol=0.01)
    return voxels
