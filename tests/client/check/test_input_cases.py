"""Run `fedrt check` on each input that expected.tsv in the input-cases data set describes."""

import csv

import pytest

from fedrt.client.check.command import run_data_check
from fedrt.client.data.discovery import find_cases

PELVIS_CM3 = {"Bladder": 19.2, "Rectum": 6.144}
ONE_PELVIS_CT = [("CT", PELVIS_CM3)]
# For each input: the number of patients, and each usable scan's modality and volumes in cm3.
EXPECTED_RESULTS = {
    "phase-suffixes": (2, ONE_PELVIS_CT * 4),
    "numbered-parent-directory": (3, ONE_PELVIS_CT * 3),
    "dicom-offset-1024": (1, []),
    "perfusion-map": (1, []),
    "slicer-one-segment": (1, [("CT", {"Bladder": 19.2})]),
    "slicer-two-segments": (1, ONE_PELVIS_CT),
    "multilabel-with-names": (1, ONE_PELVIS_CT),
    "dicom-seg": (1, ONE_PELVIS_CT),
    "dicom-with-nifti-masks": (1, ONE_PELVIS_CT),
    "scaled-label-map": (1, ONE_PELVIS_CT),
    "complementary-structure-sets": (1, ONE_PELVIS_CT),
    "imagetools-layout": (2, ONE_PELVIS_CT * 2),
    "monai-label-layout": (2, [("CT", {"label": 19.2})] * 2),
    "unreferenced-set-with-cbct": (1, [("CBCT", {}), *ONE_PELVIS_CT]),
    "phases-in-one-series": (1, ONE_PELVIS_CT),
    "dcm2niix-tilt-pair": (1, ONE_PELVIS_CT),
    "zipped-export": (1, ONE_PELVIS_CT),
}
EXPECTED_GEOMETRIES = {  # each usable scan's slice count and slice spacing in mm
    "interleaved-acquisitions": [(12, 3), (12, 3)],
    "enhanced-top-level-rescale": [(12, 3)],
}
EXPECTED_PATIENTS = {
    "phase-suffixes": ["patient001", "patient001", "patient002", "patient002"],
    "numbered-parent-directory": ["case_01", "case_02", "case_03"],
    "imagetools-layout": ["HN-017", "HN-018"],
    "monai-label-layout": ["pt_1", "pt_2"],
}


@pytest.fixture
def input_directory(real_data):
    return real_data("input-cases")


def read_commands(input_directory):
    with (input_directory / "expected.tsv").open(encoding="utf-8") as file:
        return {row["name"]: row["command"] for row in csv.DictReader(file, delimiter="\t")}


def check_cases(data_path, output_directory, **options):
    return run_data_check(data_path, output_directory=output_directory, **options).result["cases"]


def list_usable_scans(cases):
    scans = [
        (
            case["modality"],
            {name: round(value["volume_cm3"], 3) for name, value in case["structures"].items()},
        )
        for case in cases
        if case["usable"]
    ]
    return sorted(scans, key=lambda scan: scan[0])


def test_every_row_has_a_test(input_directory):
    dedicated_tests = {"export-renames-structures", "near-duplicate-positions"}
    assert set(read_commands(input_directory)) == {
        *EXPECTED_RESULTS,
        *EXPECTED_GEOMETRIES,
        *dedicated_tests,
    }


@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_patients_and_volumes_match(input_directory, tmp_path, name):
    has_study = "--study" in read_commands(input_directory)[name]
    study_path = input_directory / "study.toml" if has_study else None
    cases = check_cases(input_directory / name, tmp_path, study=study_path)
    patients = [case["patient"] for case in cases]
    assert (len(set(patients)), list_usable_scans(cases)) == EXPECTED_RESULTS[name]
    if name in EXPECTED_PATIENTS:
        assert patients == EXPECTED_PATIENTS[name]


@pytest.mark.parametrize("name", EXPECTED_GEOMETRIES)
def test_geometries_match(input_directory, name):
    grids = [case.scan.grid for case in find_cases(input_directory / name) if case.is_usable]
    assert [(grid.shape[0], grid.spacing_mm[0]) for grid in grids] == EXPECTED_GEOMETRIES[name]


def test_export_preserves_structure_names(input_directory, tmp_path):
    export_directory = tmp_path / "export"
    data_path = input_directory / "export-renames-structures"
    check_cases(data_path, tmp_path, export_directory=export_directory)
    assert list_usable_scans(check_cases(export_directory, tmp_path)) == [
        ("CT", {"Lung": 19.2, "Lung_seg": 6.144, "Mask_Body": 6.144, "Seg 1": 6.144})
    ]


def test_volume_on_nearly_duplicate_positions_is_within_one_slice(input_directory):
    [case] = find_cases(input_directory / "near-duplicate-positions")
    voxels = case.scan.read_masks(["Target"])["Target"].voxels
    voxel_volume_cm3 = case.scan.grid.voxel_volume_cm3
    slice_volume_cm3 = voxels.sum(axis=(1, 2)).max() * voxel_volume_cm3
    assert case.is_usable
    assert voxels.sum() * voxel_volume_cm3 == pytest.approx(3.84, abs=slice_volume_cm3)
