"""Two tiny sites whose patient names and paths all contain a marker, and a tiny study."""

import pydicom

from fedrt.client.config import SitePolicy, SiteSettings
from fedrt.client.data.volumes.io import write_volume
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from fedrt.simulations.phantoms.patients import make_ct_phantom
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES

PATIENT_DATA_MARKER = "Zq7Marker"
SITE_NAMES = ("north", "<b>=1+1 süd")


def write_marked_sites(output_directory):
    """Write the first site as NIfTI and the second as DICOM, and return their settings by name."""
    settings = {}
    for name, profile in zip(SITE_NAMES, SITE_PROFILES, strict=False):
        data_directory = output_directory / f"{PATIENT_DATA_MARKER}-{len(settings)}"
        for patient_index in range(5):
            hu, masks, grid = make_ct_phantom("male-pelvis", profile, patient_index)
            patient = f"{PATIENT_DATA_MARKER}{len(settings)}{patient_index}"
            if settings:
                write_dicom_case(
                    hu,
                    {"Bladder": masks["Bladder"]},
                    grid,
                    data_directory / patient,
                    patient=patient,
                )
            else:
                write_volume(hu, grid, data_directory / patient / "ct.nii.gz")
                bladder = masks["Bladder"].to_dense(grid.shape)
                write_volume(bladder, grid, data_directory / patient / "Bladder.nii.gz")
        for path in data_directory.rglob("*.dcm"):
            dataset = pydicom.dcmread(path)
            dataset.PatientName = f"{PATIENT_DATA_MARKER}^{dataset.PatientID}"
            dataset.save_as(path)
        policy = SitePolicy(release_own_models=False)  # the default only in a deployment
        settings[name] = SiteSettings(data=data_directory, device="cpu", threads=1, policy=policy)
    return settings


def make_tiny_manifest(rounds=3, local_steps=6):
    study = Study(
        structures=["Bladder"],
        folds=2,
        training={"rounds": rounds, "local_steps": local_steps, "learning_rate": 0.02},
        plan={"patch": [16, 16, 16], "channels": [4, 8], "spacing_mm": [8, 8, 8]},
    )
    return StudyManifest(study=study, sites=SITE_NAMES, phantoms=True)
