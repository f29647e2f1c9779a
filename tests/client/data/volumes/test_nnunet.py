import json

import numpy as np
import pytest

from fedrt.client.data.discovery import find_cases
from fedrt.client.data.volumes import masks as masks_module
from tests.client.data.volumes.builders import (
    SHAPE,
    make_organ_mask,
    write_test_volume,
    write_volume_layout,
)
from tests.errors import raises_code

V2_DATASET_JSON = {
    "channel_names": {"0": "CT"},
    "labels": {"background": 0, "Bladder": 1, "Rectum": 2},
}
V1_DATASET_JSON = {
    "modality": {"0": "CT"},
    "labels": {"0": "background", "1": "Bladder", "2": "Rectum"},
}


def make_label_map(second_label=2):
    values = make_organ_mask()
    values[5, 7:9, 7:9] = second_label
    return values


def write_and_find_cases(
    directory, dataset_json, images="imagesTr/a_0000.nii.gz", name="a", second_label=2
):
    write_volume_layout(directory, images)
    write_test_volume(make_label_map(second_label), directory / "labelsTr" / f"{name}.nii.gz")
    (directory / "dataset.json").write_text(json.dumps(dataset_json), encoding="utf-8-sig")
    return find_cases(directory)


@pytest.mark.parametrize(
    ("dataset_json", "image", "name"),
    [
        (V2_DATASET_JSON, "a_0000", "a"),
        (V1_DATASET_JSON, "a_0000", "a"),
        (V1_DATASET_JSON, "a", "a"),
        (V1_DATASET_JSON, "a_0007", "a_0007"),
    ],
)
def test_label_map_is_split_into_named_masks(tmp_path, dataset_json, image, name):
    [case] = write_and_find_cases(tmp_path, dataset_json, f"imagesTr/{image}.nii.gz", name)
    masks = case.scan.read_masks(case.scan.structures)
    assert (case.patient, list(masks)) == (name, ["Bladder", "Rectum"])
    np.testing.assert_array_equal(masks["Bladder"].to_dense(SHAPE), make_label_map() == 1)
    np.testing.assert_array_equal(masks["Rectum"].to_dense(SHAPE), make_label_map() == 2)


def test_regions_and_absent_labels_come_from_one_read(tmp_path, monkeypatch):
    labels = {"background": 0, "Both": [1, 2], "Core": [2], "Absent": 3, "ignore": 4}
    [case] = write_and_find_cases(tmp_path, V2_DATASET_JSON | {"labels": labels})
    read_headers, read_voxels = [], masks_module.read_volume_layers
    monkeypatch.setattr(
        masks_module,
        "read_volume_layers",
        lambda header: read_headers.append(header) or read_voxels(header),
    )
    masks = case.scan.read_masks(case.scan.structures)
    assert {name: mask.voxel_count for name, mask in masks.items()} == {"Both": 35, "Core": 4}
    assert len(read_headers) == 1


@pytest.mark.parametrize(
    ("value", "code", "quoted_value"),
    [(3, "ignore-label", "a.nii.gz"), (9, "undefined-label", "value 9")],
)
def test_ignored_and_undefined_labels_never_become_background(tmp_path, value, code, quoted_value):
    [case] = write_and_find_cases(
        tmp_path,
        V2_DATASET_JSON | {"labels": V2_DATASET_JSON["labels"] | {"ignore": 3}},
        second_label=value,
    )
    with raises_code(code, match=quoted_value):
        case.scan.read_masks(["Bladder"])


def test_the_ct_channel_is_the_image(tmp_path):
    images = "imagesTr/a_0000.nii.gz imagesTr/a_0001.nii.gz"
    [case] = write_and_find_cases(
        tmp_path, V2_DATASET_JSON | {"channel_names": {"0": "PET", "1": "CT"}}, images
    )
    assert case.scan.files[0].name == "a_0001.nii.gz"


def test_splits_and_multiple_scans_per_patient_are_found(tmp_path):
    write_volume_layout(tmp_path, masks="labelsTs/p2.nrrd labelsTr/p9.nii")
    images = "imagesTr/p1_cbct2_0000.nii imagesTs/p1_0000.nii imagesTs/p2_0000.nrrd"
    cases = write_and_find_cases(tmp_path, V2_DATASET_JSON, images, name="p1_cbct2")
    assert [
        (case.patient, case.label, case.modality, case.scan and len(case.scan.structures))
        for case in cases
    ] == [
        ("p1", "test", "CT", 0),
        ("p1", "train_cbct2", "CBCT", 2),
        ("p2", "test", "CT", 2),
        ("p9", "train", "CT", None),
    ]
    assert [case.patient for case in find_cases(tmp_path / "imagesTs")] == [
        "p1",
        "p2",
    ]


@pytest.mark.parametrize(
    ("text", "code", "quoted_value"),
    [
        ('{"labels": {"a": 1,}}', "invalid-json", "line 1"),
        ("[" * 100_000, "invalid-json", None),
        ("[]", "invalid-dataset-json", None),
        ('{"labels": {"a": "b"}}', "invalid-dataset-json", None),
        ('{"labels": {"a": 1}, "modality": {"0": "T1", "1": "T2"}}', "ambiguous-channel", None),
        (None, "missing-dataset-json", "labelsTr"),
    ],
    ids=range(6),
)
def test_invalid_or_missing_dataset_json_is_rejected(tmp_path, text, code, quoted_value):
    write_volume_layout(tmp_path, "imagesTr/a_0000.nii", "labelsTr/a.nii")
    if text:
        (tmp_path / "dataset.json").write_text(text)
    with raises_code(code, match=quoted_value):
        find_cases(tmp_path)
