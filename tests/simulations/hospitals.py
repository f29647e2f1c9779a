"""Tiny sites and studies that run in seconds."""

import csv

import numpy as np

from fedrt.client.config import SiteSettings
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.io import write_volume
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.simulations.in_process import run_in_process

GRID = VoxelGrid.from_spacing((16, 20, 24), (3.0, 2.0, 2.0))
STRUCTURES = ("Ball", "Rod")


def write_tiny_patient(patient_directory, seed, *, image_stem="ct", structures=STRUCTURES):
    """Write a noisy image with a bright ball and a dark rod at random offsets, and their masks."""
    rng = np.random.default_rng(seed)
    z, y, x = np.indices(GRID.shape)
    offset_z, offset_y, offset_x = rng.uniform(-2, 2, 3)
    masks = {
        "Ball": (z - 8 - offset_z) ** 2 + (y - 10 - offset_y) ** 2 + (x - 8 - offset_x) ** 2 < 16,
        "Rod": ((y - 10 + offset_y) ** 2 + (x - 17 + offset_z / 2) ** 2 < 7) & (abs(z - 8) < 6),
    }
    hu = rng.normal(20, 15, GRID.shape) + 150 * masks["Ball"] - 120 * masks["Rod"]
    hu[:, :2] = -1000
    write_volume(hu.astype(np.int16), GRID, patient_directory / f"{image_stem}.nii.gz")
    for name in structures:
        write_volume(masks[name], GRID, patient_directory / f"{name}.nii.gz")


def write_tiny_sites(output_directory, patient_writer=write_tiny_patient, **patient_counts):
    for site_index, (site, patient_count) in enumerate(patient_counts.items()):
        for patient in range(patient_count):
            patient_writer(output_directory / site / f"{site}{patient}", [site_index, patient])
    return {site: output_directory / site for site in patient_counts}


def make_tiny_study(**overrides):
    table = {
        "structures": STRUCTURES,
        "folds": 2,
        "training": {"rounds": 2, "local_steps": 2, "batch_size": 2},
        "plan": {"patch": (12, 12, 12), "channels": (4, 8)},
    }
    for key, value in overrides.items():
        table[key] = table.get(key, {}) | value if isinstance(value, dict) else value
    return Study.model_validate(table)


def run_simulation(
    study, data_directories, run_directory, *, device="cpu", score_only=(), **options
):
    manifest = StudyManifest(study=study, sites=tuple(data_directories), score_only=score_only)
    settings = {
        name: SiteSettings.from_data_path(directory).with_device(device, 1)
        for name, directory in data_directories.items()
    }
    return run_in_process(manifest, settings, run_directory, **options)


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))
