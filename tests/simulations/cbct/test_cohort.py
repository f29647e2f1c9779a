import numpy as np
import pytest
from typer.testing import CliRunner

from fedrt.cli.data import app
from fedrt.client.config import SiteSettings
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.volumes.io import write_volume
from fedrt.client.dataset.splits import split_patients
from fedrt.simulations.cbct import cohort
from fedrt.simulations.cbct.cohort import write_pseudo_cbct
from fedrt.simulations.markers import (
    SIMULATED_CBCT_MARKER_FILE,
    has_phantom_marker,
    write_phantom_marker,
)
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case
from tests.errors import raises_code

GRID = VoxelGrid.from_spacing((4, 24, 24), (3.0, 8.0, 8.0))
CT = np.full(GRID.shape, -1000, np.int16)
CT[:, 4:20, 4:20] = -90
CT[:, 9:15, 9:15] = 40
ORGAN = CT == 40


@pytest.fixture
def data_directory(tmp_path):
    for scan in ("pt_1", "pt_2", "pt_3/planning", "pt_3/replan", "pt_4"):
        write_volume(CT, GRID, tmp_path / "data" / scan / "ct.nii.gz")
        write_volume(ORGAN, GRID, tmp_path / "data" / scan / "Bladder.nii.gz")
    return tmp_path / "data"


def generate_cohort(data_directory, name="out", **options):
    output_directory, messages = data_directory.with_name(name), []
    write_pseudo_cbct(
        SiteSettings.from_data_path(data_directory),
        output_directory,
        report_progress=messages.append,
        **{"profile": "xvi"} | options,
    )
    return output_directory, "\n".join(messages)


def find_bladder_cases(directory):
    return find_cases(
        directory,
        aliases=SiteSettings.from_data_path(directory).aliases,
        dicom_config=SiteSettings.from_data_path(directory).dicom,
        structures=["Bladder"],
    )


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_each_ct_gets_marked_cbct_with_masks_and_reference(data_directory):
    output_directory, _ = generate_cohort(data_directory)
    cases = find_bladder_cases(output_directory)
    assert sorted(case.modality for case in cases) == ["CBCT"] * 5 + ["CT"] * 5
    for case in cases:
        is_ct = case.modality == "CT"
        assert (case.issues, case.scan.structures) == ((), ("Bladder",))
        assert np.array_equal(case.read_study_masks()["Bladder"].to_dense(GRID.shape), ORGAN)
        assert np.array_equal(case.scan.read_hu(), CT) == is_ct
        assert case.scan.files[0].with_name(SIMULATED_CBCT_MARKER_FILE).exists() != is_ct
        assert is_ct or np.array_equal(case.scan.read_reference(), CT)
    assert not has_phantom_marker(output_directory)


def test_simulated_scan_stays_in_patient_fold(data_directory):
    for index, patient in enumerate(("../up", "Müller 7", "<b>=1+1", "50%20")):
        masks = {"Bladder": Mask.from_dense(ORGAN)}
        write_dicom_case(CT, masks, GRID, data_directory / f"export{index}", patient=patient)
    before, after = (
        find_bladder_cases(data_directory),
        find_bladder_cases(generate_cohort(data_directory)[0]),
    )

    def list_test_scans(cases, fold):
        test_patients = split_patients(
            (case.patient for case in cases), fold, fold_count=3, validation_fraction=0.2, seed=0
        ).test
        return [(case.patient, case.modality) for case in cases if case.patient in test_patients]

    assert len(before) == 9
    for fold in (1, 2, 3):
        expected = [
            (patient, modality)
            for patient, _ in list_test_scans(before, fold)
            for modality in ("CT", "CBCT")
        ]
        assert sorted(list_test_scans(after, fold)) == sorted(expected)


@pytest.mark.parametrize("patient", ["pt_1_ct", "test"])
def test_patient_id_that_resembles_a_scan_or_a_group_is_preserved(data_directory, patient):
    write_dicom_case(CT, {}, GRID, data_directory / "export", patient=patient)
    output_directory = generate_cohort(data_directory)[0]
    assert [case.patient for case in find_cases(output_directory)].count(patient) == 2


def test_output_is_seeded_with_distinct_noise_per_scan(data_directory):
    first, repeated = (
        read_files(generate_cohort(data_directory, name)[0]) for name in ("first", "again")
    )
    reseeded = read_files(generate_cohort(data_directory, "other", seed=1)[0])
    assert first == repeated
    assert (
        len(
            {
                files[path]
                for files in (first, reseeded)
                for path in files
                if path.stem == "cbct.nii"
            }
        )
        == 10
    )


def test_aliases_policy_and_phantom_marker_are_copied(data_directory):
    text = '[aliases]\nRectum = ["Rétto \\"x\\"", "R"]\n[policy]\nmin_patients = 9\n'
    (data_directory / "site.toml").write_text(text, encoding="utf-8")
    write_phantom_marker(data_directory)
    output_directory, _ = generate_cohort(data_directory)
    before, after = (
        SiteSettings.from_data_path(data_directory),
        SiteSettings.from_data_path(output_directory),
    )
    assert (after.aliases, after.policy.min_patients) == (before.aliases, 9)
    assert after.policy.model_fields_set == {"min_patients"}  # a simulation releases local models
    assert has_phantom_marker(output_directory)


def test_structure_named_reference_does_not_replace_reference_ct(tmp_path):
    write_dicom_case(
        CT, {"reference": Mask.from_dense(ORGAN)}, GRID, tmp_path / "data", patient="p1"
    )
    output_directory, _ = generate_cohort(tmp_path / "data")
    assert [case.scan.structures for case in find_cases(output_directory)] == [("reference",)] * 2


def test_unusable_scans_and_structures_are_excluded_and_reported(data_directory):
    (data_directory / "pt_1/ct.nii.gz").write_bytes(b"cut")
    (data_directory / "pt_2/ct.nii.gz").rename(data_directory / "pt_2/cbct.nii.gz")
    write_volume(
        np.arange(CT.size, dtype=np.uint8).reshape(CT.shape), GRID, data_directory / "pt_4/Gut.nii"
    )
    output_directory, messages = generate_cohort(data_directory)
    assert {case.patient for case in find_bladder_cases(output_directory)} == {"pt_3", "pt_4"}
    for text in ("pt_1, ct: excluded", "pt_2, cbct: excluded", "Gut is excluded"):
        assert text in messages


@pytest.mark.parametrize(
    ("name", "options", "code", "quoted_value"),
    [
        ("taken", {}, "output-exists", "taken"),
        ("data", {}, "output-inside-data", "data"),
        ("out", {"profile": "xvii"}, "unknown-profile", "`xvi`"),
    ],
)
def test_rejected_arguments_modify_no_files(data_directory, name, options, code, quoted_value):
    write_volume(CT, GRID, data_directory.parent / "taken/ct.nii")
    before = read_files(data_directory.parent)
    with raises_code(code, match=quoted_value):
        generate_cohort(data_directory, name, **options)
    assert read_files(data_directory.parent) == before


def test_cohort_without_ct_is_rejected(tmp_path):
    write_volume(CT, GRID, tmp_path / "data/pt_1/cbct.nii")
    with raises_code("no-usable-scans"):
        generate_cohort(tmp_path / "data")


def test_interruption_leaves_no_partial_cohort(data_directory, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cohort, "simulate_cbct", interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate_cohort(data_directory)
    assert list(data_directory.parent.iterdir()) == [data_directory]


def test_command_writes_into_empty_directory(data_directory):
    (output_directory := data_directory.with_name("out")).mkdir()
    result = CliRunner().invoke(
        app,
        ["pseudo-cbct", str(data_directory), "--out", str(output_directory), "--profile", "OBI"],
    )
    assert "generated: 5" in result.output
    assert "profile obi and seed 0" in (output_directory / SIMULATED_CBCT_MARKER_FILE).read_text()


def test_prone_position_is_preserved(data_directory):
    (data_directory / "pt_3/replan").rename(data_directory / "pt_3/replan prone")
    prone = [
        case
        for case in find_bladder_cases(generate_cohort(data_directory)[0])
        if case.position == "prone"
    ]
    assert [(case.patient, case.modality) for case in prone] == [("pt_3", "CBCT"), ("pt_3", "CT")]
