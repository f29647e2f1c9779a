"""A copy under another name is its patient: in studies, in `evaluate` and in `check`."""

import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from fedrt import __version__
from fedrt.client.config import SiteSettings
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.io import write_volume
from fedrt.client.dataset.cohort import compute_typical_geometry
from fedrt.client.inference.evaluation import evaluate_model
from fedrt.shared.records import compute_digest
from tests.cli.command import invoke_cli
from tests.simulations.hospitals import (
    GRID,
    make_tiny_study,
    read_csv_rows,
    run_simulation,
    write_tiny_patient,
    write_tiny_sites,
)

STUDY = make_tiny_study(
    strategies=["multi-site"], training={"rounds": 1}, plan={"spacing_mm": (2, 2, 3)}
)


def write_cropped_copy(source_directory, output_directory):
    output_directory.mkdir(parents=True)
    for path in source_directory.iterdir():
        image = sitk.ReadImage(path)[:, :, 1:]
        image.SetOrigin((0, 0, 0))
        sitk.WriteImage(image, output_directory / path.name)


def read_patient_ids(path):
    return {row["patient"] for row in read_csv_rows(path)}


def read_test_folds(site_directory):
    rows = read_csv_rows(site_directory / "splits.csv")
    return {row["patient"]: row["fold"] for row in rows if row["role"] == "test"}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A run on `north`, and `copies`: its patients, each cropped and renamed."""
    directory = tmp_path_factory.mktemp("identity")
    run_simulation(STUDY, write_tiny_sites(directory, north=6), directory / "run")
    for index in range(6):
        write_cropped_copy(directory / f"north/north{index}", directory / f"copies/x{index}")
    return directory


@pytest.fixture
def mixed_directory(workspace, tmp_path):
    shutil.copytree(workspace / "north", tmp_path / "mixed")
    return shutil.copytree(workspace / "copies", tmp_path / "mixed", dirs_exist_ok=True)


def test_copies_share_their_patients_folds_and_scores(workspace, mixed_directory, tmp_path):
    results = run_simulation(STUDY, {"north": mixed_directory}, tmp_path / "run")
    site_directory = tmp_path / "run/sites/north"
    expected_folds = read_test_folds(workspace / "run/sites/north")
    assert read_test_folds(site_directory) == expected_folds | {
        f"x{index}": expected_folds[f"north{index}"] for index in range(6)
    }
    assert (results.sites["north"].n_patients, results.sites["north"].n_scans) == (6, 12)
    assert read_patient_ids(site_directory / "cases.csv") == expected_folds.keys()
    scan_rows = read_csv_rows(site_directory / "scans.csv")
    assert {row["patient"]: row["same_patient_as"] for row in scan_rows}["x3"] == "north3"


def test_split_assigns_copies_to_their_patients_sites(mixed_directory, tmp_path):
    run_simulation(STUDY, dict.fromkeys("ab", mixed_directory), tmp_path / "run", split=True)
    for site in "ab":
        folds = read_test_folds(tmp_path / "run/sites" / site)
        assert len(folds) == 6
        assert all(folds[f"north{name[-1]}"] == folds[f"x{name[-1]}"] for name in folds)


def test_patient_of_two_sites_is_used_only_at_the_first(workspace, tmp_path):
    for index in range(3):
        write_tiny_patient(tmp_path / f"south/south{index}", [7, index])
    shutil.copytree(workspace / "copies/x2", tmp_path / "south/cropped")
    shutil.copytree(workspace / "north/north4", tmp_path / "south/identical")
    study = make_tiny_study(strategies=["third-party"], training={"rounds": 1})
    sites = {"north": workspace / "north", "south": tmp_path / "south"}
    for _ in range(2):  # the second call verifies the frozen cohorts
        results = run_simulation(study, sites, tmp_path / "run")
    assert [results.sites[site].n_patients for site in sites] == [6, 3]
    assert [
        counters.n_patients for arm in results.arms for counters in arm.counters_by_site.values()
    ] == [3, 6]
    rows = read_csv_rows(tmp_path / "run/sites/south/left_out.csv")
    assert [row["patient"] for row in rows] == ["cropped", "identical"]
    assert "north2 of site north" in rows[0]["reason"]


def assert_evaluate_scores_only_fold_1(run_directory, data_directory, *, new_patients=True):
    """The last character of a patient id in `data_directory` is its index at `north`."""
    output_directory = run_directory.with_name("out")
    evaluate_model(
        run_directory / "models/multi-site/fold-1.safetensors",
        SiteSettings.from_data_path(data_directory).with_device("cpu", 1),
        output_directory,
        run_directory=None,
        new_patients=new_patients,
        report_progress=lambda *counts: None,
    )
    folds = read_test_folds(run_directory / "sites/north")
    for filename, fold in (("cases.csv", "1"), ("left_out.csv", "2")):
        expected_ids = {f"x{name[-1]}" for name in folds if folds[name] == fold}
        assert read_patient_ids(output_directory / filename) == expected_ids


@pytest.mark.parametrize("legacy_cache_version", [None, "0.1.0", "0.2.0", __version__])
def test_evaluate_scores_no_copy_of_a_training_patient(workspace, tmp_path, legacy_cache_version):
    run_directory = shutil.copytree(workspace / "run", tmp_path / "run")
    if legacy_cache_version:
        downgrade_site_state(run_directory / "sites/north", legacy_cache_version)
    assert_evaluate_scores_only_fold_1(run_directory, workspace / "copies")


def test_evaluate_matches_a_legacy_digest_without_a_cache(workspace, tmp_path):
    run_directory = shutil.copytree(workspace / "run", tmp_path / "run")
    downgrade_site_state(run_directory / "sites/north", "0.2.0")
    shutil.rmtree(run_directory / "sites/north/cache")
    for index in range(6):
        directory = shutil.copytree(workspace / f"north/north{index}", tmp_path / f"data/x{index}")
        image = sitk.ReadImage(directory / "ct.nii.gz")
        image[5, 0, 5] = -1100  # 0.2.0 read this as -1000
        sitk.WriteImage(image, directory / "ct.nii.gz")
    assert_evaluate_scores_only_fold_1(run_directory, tmp_path / "data")


def test_evaluate_matches_the_id_of_an_excluded_duplicate(workspace, tmp_path):
    data_directory = shutil.copytree(workspace / "north", tmp_path / "north")
    for index in range(6):
        shutil.copytree(data_directory / f"north{index}", data_directory / f"x{index}")
        write_tiny_patient(tmp_path / f"follow-up/x{index}", [8, index])
    run_simulation(STUDY, {"north": data_directory}, tmp_path / "run")
    assert_evaluate_scores_only_fold_1(tmp_path / "run", tmp_path / "follow-up", new_patients=False)


def test_geometry_has_no_median_for_many_ids_of_few_patients(tmp_path):
    for index in range(11):
        grid = VoxelGrid.from_spacing(GRID.shape, (2.0 if index else 14.0, 2.0, 2.0))
        write_volume(np.zeros(GRID.shape, np.int16), grid, tmp_path / f"p{index}/ct.nii.gz")
    cases, aliases = find_cases(tmp_path), {f"p{index}": "p5" for index in range(6, 11)}
    assert compute_typical_geometry(cases).spacing_mm[0] == 2
    geometry = compute_typical_geometry(cases, lambda patient: aliases.get(patient, patient))
    assert geometry.spacing_mm[0] == 4  # the mean of six


def downgrade_site_state(site_directory, cache_version):
    """Remove the signatures, and name the cache entries as `cache_version` does."""
    record = json.loads((path := site_directory / "membership.json").read_text())
    for scan in record["cohort"]["members"]:
        del scan["signature"]
        key_parts = (
            STUDY.task,
            STUDY.structures,
            record["plan"]["spacing_mm"],
            [scan["content"]] * 2,
        )
        current_path, legacy_path = (
            site_directory / "cache" / compute_digest(version, *key_parts)[:32]
            for version in (__version__, cache_version)
        )
        current_path.rename(legacy_path)
    path.write_text(json.dumps(record))


def test_check_names_the_other_patient_id(mixed_directory, tmp_path, capsys):
    invoke_cli("check", mixed_directory, "--json", "--out", tmp_path / "check")
    problems = {
        case["patient"]: " ".join(case["problems"])
        for case in json.loads(capsys.readouterr().out)["cases"]
    }
    assert all(f"id x{index}." in problems[f"north{index}"] for index in range(6))
    assert all(f"id north{index}." in problems[f"x{index}"] for index in range(6))
