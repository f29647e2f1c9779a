from types import SimpleNamespace

import numpy as np
import pytest

from fedrt.client.data.case import Case
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.nifti_export import (
    export_case,
    open_export_directory,
    plan_export_directories,
)
from tests.client.data.volumes.builders import SHAPE, make_ct_array

NAMES = (
    *("Lung", "LUNG", "lung", "Lung_2", "Lung_seg", "Mask_Body", "Body", "Seg 1", "seg", "mask"),
    *("ct", "CT", "cbct", "image", "reference", "synthetic_ct", "dose", "MR", "GTV_MR", "mask_ct"),
    *("1", "1_Heart", "Heart 1", "pt_1", "pt_1_Heart", "pt_1_reference", "Segment_1", "CT_1_A"),
    *("", " ", "~", ".hidden", "../a/b", "50%", "%41", "a.nii.gz", "<A&B>", "Brain~", "Brain"),
    *("é", "e\N{COMBINING ACUTE ACCENT}", "→" * 64),
)


@pytest.mark.parametrize("scan_directory", ["1", "pt_1", "pt_1/CT_1"])
def test_every_structure_name_round_trips(tmp_path, scan_directory):
    masks = {
        name: Mask(tuple(map(int, np.unravel_index(index, SHAPE))), np.ones((1, 1, 1), bool))
        for index, name in enumerate(NAMES)
    }
    grid = VoxelGrid.from_spacing(SHAPE, (3, 1, 1))
    export_case(make_ct_array(), masks, grid, tmp_path / scan_directory, "CT")

    (case,) = find_cases(tmp_path)
    assert sorted(case.scan.structures) == sorted(NAMES)
    offsets = {name: mask.offset for name, mask in case.scan.read_masks(NAMES).items()}
    assert offsets == {name: mask.offset for name, mask in masks.items()}
    assert len({path.name.casefold() for path in case.scan.files}) == len(NAMES) + 1


@pytest.mark.parametrize(
    "patients",
    [
        ["HN017_1", "HN017_2", "HN018_1", "HN018_1"],
        ["101_01", "101_02", "102_01"],
        ["a/b", "pt_1", "pt_1_ct", "set_1", "set_1", "test", "test"],
        ["CBCT", "CT", "week1"],
        ["pt_1_week1"],
        ["train", "train"],
    ],
)
def test_patient_ids_round_trip(tmp_path, patients):
    grid = VoxelGrid.from_spacing(SHAPE, (3, 1, 1))
    scan = SimpleNamespace(is_prone=False)
    cases = [Case(patient, "scan", "CT", scan) for patient in patients]
    with open_export_directory(tmp_path / "export") as staging_directory:
        for directory in plan_export_directories(cases, staging_directory):
            export_case(make_ct_array(), {}, grid, directory, "CT")
    cases = find_cases(tmp_path / "export")
    assert [case.patient for case in cases if case.is_usable] == patients


def test_renaming_an_exported_mask_renames_the_structure(tmp_path):
    masks = {"Vescica": Mask((0, 0, 0), np.ones((1, 1, 1), bool))}
    export_case(make_ct_array(), masks, VoxelGrid.from_spacing(SHAPE, (3, 1, 1)), tmp_path, "CT")
    (tmp_path / "Vescica.nii.gz").rename(tmp_path / "Bladder.nii.gz")
    assert find_cases(tmp_path)[0].scan.structures == ("Bladder",)
