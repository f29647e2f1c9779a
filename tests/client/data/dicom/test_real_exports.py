import csv
import re

import numpy as np
import pytest
import SimpleITK as sitk

from tests.client.data.dicom.exports import (
    find_export_cases,
    format_issues,
    list_issue_codes,
    read_dense_mask,
)
from tests.client.data.dicom.oracles import iter_plastimatch_masks, list_dciodvfy_errors

# The number of structures over 5 cm3 on the supplied slices, by dataset.
STRUCTURE_COUNTS = {
    "pelvis-male-raystation": 16,
    "pancreas-ct-cbct-mim": 9,
    "sarcoma-ct-ibsi": 2,
    "phantom-eclipse-holes": 2,
    "phantom-oncentra": 7,
    "breast-dicompyler": 1,
    "phantom-mim-broken-refs": 3,
}


def iter_large_structures(dataset_directory):
    """Yield each scan with the masks and reference volumes of its structures over 5 cm3."""
    with (dataset_directory / "reference_volumes.csv").open() as file:
        rows = list(csv.DictReader(file))
    dicom_settings = (
        {"structure_set_label": "non_existent"} if "broken-refs" in dataset_directory.name else {}
    )
    for scan in [
        case.scan for case in find_export_cases(dataset_directory, **dicom_settings) if case.scan
    ]:
        volumes_cm3 = {
            row["roi_name"]: volume_cm3
            for row in rows
            if dataset_directory / row["rtstruct"] in scan.structure_files
            and (volume_cm3 := float(row["polygon_volume_on_supplied_slices_cm3"] or 0)) > 5
        }
        if volumes_cm3:
            yield scan, scan.read_masks(volumes_cm3), volumes_cm3


@pytest.mark.parametrize("name", STRUCTURE_COUNTS)
def test_volumes_match_reference_within_two_percent(real_data, name):
    ratios = [
        masks[roi].voxel_count * scan.grid.voxel_volume_cm3 / volume_cm3
        for scan, masks, volumes_cm3 in iter_large_structures(real_data(name))
        for roi, volume_cm3 in volumes_cm3.items()
    ]
    assert ratios == pytest.approx([1] * STRUCTURE_COUNTS[name], rel=0.02)


# plastimatch has no slice spacing for the breast's single slice.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in STRUCTURE_COUNTS if name != "breast-dicompyler"])
def test_masks_match_plastimatch(real_data, name, tmp_path):
    dice = []
    for scan_index, (scan, masks, _) in enumerate(iter_large_structures(real_data(name))):
        (image_directory := tmp_path / f"ct{scan_index}").mkdir()
        for path in scan.slice_paths:
            (image_directory / path.name).symlink_to(path)
        masks_by_name = {re.sub(r"\W", "_", roi): mask for roi, mask in masks.items()}
        for roi, expected_voxels in iter_plastimatch_masks(
            scan.structure_files[0], image_directory, scan.grid, tmp_path / str(scan_index)
        ):
            if mask := masks_by_name.get(re.sub(r"\W", "_", roi)):
                dice.append(
                    2
                    * (expected_voxels[mask.box] & mask.voxels).sum()
                    / (expected_voxels.sum() + mask.voxel_count)
                )
    assert len(dice) == STRUCTURE_COUNTS[name] and min(dice) >= 0.99


def test_images_match_simpleitk_and_masks_match_published_masks(real_data):
    dataset_directory = real_data("sarcoma-ct-ibsi")
    for case in find_export_cases(dataset_directory):
        image_directory = str(dataset_directory / case.patient / "CT" / "image")
        image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(image_directory))
        np.testing.assert_allclose(image.GetOrigin(), case.scan.grid.origin_mm, atol=1e-3)
        assert (sitk.GetArrayFromImage(image) == case.scan.read_hu()).all()
        published_mask = sitk.ReadImage(
            next((dataset_directory / case.patient).rglob("CT_mask.nii.gz"))
        )
        published_mask = sitk.Resample(published_mask, image, interpolator=sitk.sitkNearestNeighbor)
        differences = (sitk.GetArrayFromImage(published_mask) > 0) != read_dense_mask(
            case, "GTV_Mass_CT"
        )
        assert differences.sum() <= 2  # of at least 5,000 voxels


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("breast-dicompyler", [("CT", False, "missing-slices", "97 of the 98")]),
        ("prostate-phantom-eclipse", [("CT", False, "orphan-structure-set", "92 images")]),
        ("rtstruct-no-preamble", [("CT", False, "orphan-structure-set", "")]),
        ("phantom-mim-broken-refs", [("CT", False, "ambiguous-structure-set", "")]),
        ("catphan-varian-cbct", [("CBCT", True, None, "")]),
        (
            "pancreas-ct-cbct-mim",
            [
                ("CT", True, "missing-slices", "55 of the 134"),
                ("CBCT", True, None, ""),
                ("CT", False, "single-slice", ""),
            ],
        ),
    ],
)
def test_real_exports_report_expected_issues(real_data, name, expected):
    for case, (modality, is_usable, code, quoted_value) in zip(
        find_export_cases(real_data(name)), expected, strict=True
    ):
        assert (case.modality, case.is_usable) == (modality, is_usable)
        assert code in list_issue_codes(case) if code else not case.issues
        assert quoted_value in format_issues(case)


def test_real_masks_round_trip(real_data, tmp_path):
    (case,) = find_export_cases(real_data("pelvis-male-raystation"))
    masks = case.scan.read_masks(["Vescica", "Retto", "FemoreDestro"])
    (path,) = case.scan.write_masks(masks, tmp_path, model_name="test")
    for image in case.scan.slice_paths:
        (tmp_path / image.name).symlink_to(image)
    reloaded_masks = find_export_cases(tmp_path)[0].scan.read_masks(masks)
    for name, mask in masks.items():
        assert reloaded_masks[name].offset == mask.offset and np.array_equal(
            reloaded_masks[name].voxels, mask.voxels
        )
    assert list_dciodvfy_errors(path) == []
