from collections import Counter

import numpy as np
import pytest
from pydicom import dcmread

from fedrt.client.config import SITE_FILE, SiteSettings
from fedrt.client.data.discovery import find_cases
from fedrt.simulations.phantoms import writer
from fedrt.simulations.phantoms.patients import ANATOMIES, make_ct_phantom, make_phantom_pair
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES
from fedrt.simulations.phantoms.writer import write_phantom_sites
from tests.errors import raises_code


@pytest.fixture
def small_sites(monkeypatch):
    monkeypatch.setattr(
        writer,
        "SITE_PROFILES",
        [site_profile._replace(patient_count=2) for site_profile in SITE_PROFILES],
    )


def find_site_cases(data_directory, structures):
    file = data_directory / SITE_FILE
    settings = SiteSettings.from_toml_file(file) if file.exists() else SiteSettings()
    return find_cases(
        data_directory, aliases=settings.aliases, dicom_config=settings.dicom, structures=structures
    )


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_sites_have_unequal_cohorts_and_repeat_scans(tmp_path):
    data_directories = write_phantom_sites("female-pelvis", tmp_path)
    scans = {
        site: Counter(
            case.patient for case in find_site_cases(data_directory, ["Uterus"]) if case.is_usable
        )
        for site, data_directory in data_directories.items()
    }
    sizes = {site: len(patients) for site, patients in scans.items()}
    assert sizes == {"clinic-a": 18, "clinic-b": 14, "clinic-c": 12, "clinic-d": 11}
    assert [set(patients.values()) for patients in scans.values()] == [{1}, {1}, {2, 4}, {2, 4}]
    assert sum(patients.total() for patients in scans.values()) <= 90
    for site in ("clinic-c", "clinic-d"):
        modality_counts = Counter(
            case.modality for case in find_site_cases(data_directories[site], ["Uterus"])
        )
        assert modality_counts["CT"] == modality_counts["CBCT"]
    all_patients = set().union(*scans.values())
    assert len(all_patients) == 55
    assert all(patient.startswith("phantom-") for patient in all_patients)
    dicom_sites = [
        site
        for site, data_directory in data_directories.items()
        if any(data_directory.rglob("*.dcm"))
    ]
    assert dicom_sites == ["clinic-d"]


@pytest.mark.parametrize("preset", ANATOMIES)
def test_written_site_matches_generated_phantom(tmp_path, small_sites, preset):
    data_directories = write_phantom_sites(preset, tmp_path, seed=3)
    for site_profile in SITE_PROFILES:
        hu, masks, grid = make_ct_phantom(preset, site_profile, 1, seed=3)
        case = next(
            case
            for case in find_site_cases(data_directories[site_profile.name], list(masks))
            if case.modality == "CT"
        )
        assert case.issues == ()
        assert np.array_equal(case.scan.read_hu(), hu)
        assert case.scan.grid.axis_vectors_mm == pytest.approx(grid.axis_vectors_mm)
        read_masks = case.scan.read_masks(case.structure_name_map.values())
        for name, mask in masks.items():
            assert np.array_equal(
                read_masks[case.structure_name_map[name]].to_dense(grid.shape),
                mask.to_dense(grid.shape),
            )


def test_cbct_sites_have_reference_ct_or_shared_dicom_frame(tmp_path, small_sites):
    data_directories = write_phantom_sites("cbct-to-ct", tmp_path)
    for site_profile in SITE_PROFILES:
        cases = find_site_cases(data_directories[site_profile.name], [])
        assert [case.issues for case in cases] == [()] * 4
        scans = {case.modality: case.scan for case in cases if case.patient.endswith("01")}
        pair = make_phantom_pair(site_profile, 1)
        assert np.array_equal(scans["CT"].read_hu(), pair.ct.hu)
        assert np.array_equal(scans["CBCT"].read_hu(), pair.cbct.hu)
        if site_profile.dicom_roi_names:
            files = [file for scan in scans.values() for file in scan.files]
            assert len({dcmread(file).FrameOfReferenceUID for file in files}) == 1
            assert scans["CBCT"].read_reference() is None
        else:
            assert np.array_equal(scans["CBCT"].read_reference(), pair.reference_hu)


def test_resumed_write_matches_uninterrupted_write(tmp_path, small_sites, monkeypatch):
    def interrupt_at_clinic_b(preset, site_profile, patient_number, **options):
        if (site_profile.name, patient_number) == ("clinic-b", 2):
            raise KeyboardInterrupt
        return make_ct_phantom(preset, site_profile, patient_number, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "make_ct_phantom", interrupt_at_clinic_b)
        write_phantom_sites("breast", tmp_path / "broken")
    [completed_directory] = (tmp_path / "broken").glob("*/clinic-*")
    modification_times = {path: path.stat().st_mtime_ns for path in completed_directory.rglob("*")}

    write_phantom_sites("breast", tmp_path / "broken")
    write_phantom_sites("breast", tmp_path / "unbroken")
    assert read_files(tmp_path / "broken") == read_files(tmp_path / "unbroken")
    assert {
        path: path.stat().st_mtime_ns for path in completed_directory.rglob("*")
    } == modification_times


def test_existing_sites_are_not_reused_for_other_seed_or_preset(tmp_path, small_sites):
    scans = {
        (write_phantom_sites(preset, tmp_path, seed=seed)["clinic-a"] / "phantom-a01/ct.nii.gz")
        for preset, seed in (("breast", 0), ("breast", 1), ("male-pelvis", 0))
    }
    assert len({scan.read_bytes() for scan in scans}) == 3


def test_unknown_preset_error_lists_presets(tmp_path):
    with raises_code("unknown-preset", match=r"'thorax'.*male-pelvis"):
        write_phantom_sites("thorax", tmp_path)


def test_unknown_preset_writes_nothing(tmp_path):
    with raises_code("unknown-preset", match="'lung'"):
        write_phantom_sites("lung", tmp_path)
    assert not any(tmp_path.iterdir())


def test_unknown_preset_error_suggests_nearest(tmp_path):
    with raises_code("unknown-preset", match="`male-pelvis`"):
        write_phantom_sites("mail-pelvis", tmp_path)
