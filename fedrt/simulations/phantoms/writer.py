"""Write phantom sites in the directory layouts of real sites."""

from pathlib import Path

from fedrt.client.config import SITE_FILE
from fedrt.client.data.nifti_export import REFERENCE_FILENAME
from fedrt.client.data.volumes.io import write_volume
from fedrt.client.data.volumes.naming import infer_modality
from fedrt.shared.config.presets import CBCT_TO_CT
from fedrt.shared.config.settings import suggest_name
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import (
    create_directory_atomically,
    lock_directory,
    remove_partial_files,
    write_atomically,
)
from fedrt.simulations.markers import write_phantom_marker
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from fedrt.simulations.phantoms.patients import (
    ANATOMIES,
    PhantomScan,
    PhantomScanPair,
    make_cbct_phantom,
    make_ct_phantom,
    make_phantom_pair,
)
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES, PhantomSiteProfile

REPLAN_PATIENT_INTERVAL = 4  # every fourth patient is replanned


def write_phantom_sites(preset: str, output_directory: Path, *, seed: int = 0) -> dict[str, Path]:
    """Write the sites missing from `output_directory`, and return all data directories by name."""
    if preset not in (presets := (*ANATOMIES, CBCT_TO_CT)):
        raise FedrtError(
            f"There are no phantoms for {preset!r}.",
            code="unknown-preset",
            hint=suggest_name(preset, presets),
        )
    data_directories = {
        site_profile.name: output_directory / f"{preset}-seed-{seed}" / site_profile.name
        for site_profile in SITE_PROFILES
    }
    with lock_directory(output_directory):
        for site_profile in SITE_PROFILES:
            data_directory = data_directories[site_profile.name]
            if not data_directory.exists():
                remove_partial_files(data_directory.parent)
                with create_directory_atomically(data_directory) as partial_directory:
                    _write_phantom_site(preset, site_profile, partial_directory, seed)
                    write_phantom_marker(partial_directory)
    return data_directories


def _write_phantom_site(
    preset: str, site_profile: PhantomSiteProfile, data_directory: Path, seed: int
) -> None:
    for patient_number in range(1, site_profile.patient_count + 1):
        patient = f"phantom-{site_profile.name.removeprefix('clinic-')}{patient_number:02}"
        if preset == CBCT_TO_CT:
            _write_pair(
                make_phantom_pair(site_profile, patient_number, seed=seed),
                site_profile,
                data_directory / patient,
            )
            continue
        for scan_number, label in enumerate(
            _list_scan_labels(preset, site_profile, patient_number), start=1
        ):
            make_phantom = make_cbct_phantom if infer_modality(label) == "CBCT" else make_ct_phantom
            phantom = make_phantom(
                preset, site_profile, patient_number, scan_number=scan_number, seed=seed
            )
            _write_scan(phantom, site_profile, data_directory / patient, label)
    if preset != CBCT_TO_CT and (roi_names := site_profile.dicom_roi_names):
        aliases = "".join(f'{name} = "{roi_names[name]}"\n' for name in phantom.masks)
        write_atomically(data_directory / SITE_FILE, f"[aliases]\n{aliases}")


def _list_scan_labels(
    preset: str, site_profile: PhantomSiteProfile, patient_number: int
) -> tuple[str, ...]:
    """List the directory names of a patient's scans, in chronological order."""
    if not (ANATOMIES[preset].has_rescans and site_profile.adapts_plans):
        return ("",)
    return (
        ("ct-1", "cbct-1")
        if patient_number % REPLAN_PATIENT_INTERVAL
        else ("ct-1", "cbct-1", "ct-2", "cbct-2")
    )


def _write_scan(
    phantom: PhantomScan,
    site_profile: PhantomSiteProfile,
    patient_directory: Path,
    label: str,
    frame_of_reference: str = "",
) -> None:
    hu, masks, grid = phantom
    scan_directory, modality = patient_directory / label, infer_modality(label)
    if roi_names := site_profile.dicom_roi_names:
        renamed_masks = {roi_names[name]: mask for name, mask in masks.items()}
        write_dicom_case(
            hu,
            renamed_masks,
            grid,
            scan_directory,
            patient=patient_directory.name,
            modality=modality,
            frame_key=frame_of_reference,
        )
    else:
        write_volume(hu, grid, scan_directory / f"{modality.lower()}.nii.gz")
        for name, mask in masks.items():
            write_volume(mask.to_dense(grid.shape), grid, scan_directory / f"{name}.nii.gz")


def _write_pair(
    pair: PhantomScanPair, site_profile: PhantomSiteProfile, patient_directory: Path
) -> None:
    """Write a CT and CBCT. DICOM sites get no reference CT, so they must run registration."""
    _write_scan(
        pair.ct, site_profile, patient_directory, "ct", frame_of_reference=patient_directory.name
    )
    _write_scan(
        pair.cbct,
        site_profile,
        patient_directory,
        "cbct-1",
        frame_of_reference=patient_directory.name,
    )
    if not site_profile.dicom_roi_names:
        write_volume(
            pair.reference_hu, pair.cbct.grid, patient_directory / "cbct-1" / REFERENCE_FILENAME
        )
