import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from fedrt.client.check import html_report
from fedrt.client.check.command import run_data_check
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.volumes.io import write_volume
from fedrt.client.dataset.cohort import Cohort
from fedrt.client.dataset.preprocessing import preprocess_cohort
from tests.client.data.dicom.cone_beams import write_registration
from tests.client.data.dicom.exports import CtSeriesFixture, make_box_contours
from tests.client.tasks.cbct_to_ct.sites import (
    GRID,
    make_cbct_study,
    make_cbct_task,
    make_ct_and_cbct,
)

DATA_DIRECTORY, STUDY_FILE = Path("data"), Path("study.toml")
CBCT_ATTRIBUTES = {"SeriesDescription": "CBCT"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    STUDY_FILE.write_text('task = "cbct-to-ct"')


def run_check(study=STUDY_FILE, **options):
    output = run_data_check(DATA_DIRECTORY, study=study, output_directory=Path("out"), **options)
    report = json.loads(output.json)
    return report, output.text, Path(report["page"]).read_text()


def build_report():
    """Run the check without a cache, and return its `CheckReport`, which has the issue codes."""
    with patch.object(html_report, "write_check_page") as write_page:
        run_data_check(DATA_DIRECTORY, study=STUDY_FILE, output_directory=Path("uncached"))
    return write_page.call_args.args[0]


def get_cbcts_by_patient(report):
    return {case["patient"]: case for case in report["cases"] if case["modality"] == "CBCT"}


def write_images(*names):
    """Write images with one anatomy per patient, and a different one if the name has a 2."""
    for name in names:
        path = DATA_DIRECTORY / f"{name}.nii.gz"
        ct, cbct = make_ct_and_cbct([*name.split("/")[0].encode(), "2" in name])
        write_volume(cbct if path.name.startswith("cbct") else ct, GRID, path)


def test_check_predicts_which_cbcts_a_study_trains_and_scores():
    write_images(
        "deformed/cbct", "deformed/reference", "unpaired/cbct", "planned/cbct", "planned/ct"
    )
    write_images(
        "ambiguous/a/cbct",
        "ambiguous/b/ct",
        "ambiguous/b2/ct",
        "copied/a/cbct",
        "copied/b/ct",
        "copied/c/ct",
    )
    write_images("truncated/cbct", "truncated/ct", "featureless/cbct")
    (path := DATA_DIRECTORY / "truncated/ct.nii.gz").write_bytes(path.read_bytes()[:-300])
    for name in ("blank/cbct", "featureless/ct"):
        write_volume(
            np.full(GRID.shape, -1000 - len(name), "i2"), GRID, DATA_DIRECTORY / f"{name}.nii.gz"
        )
    report, text, page = run_check()
    cbcts = get_cbcts_by_patient(report)

    cases = find_cases(DATA_DIRECTORY)
    task = make_cbct_task(make_cbct_study())
    scans_by_patient, _ = preprocess_cohort(
        task, Cohort.from_cases(cases), Path("cache"), lambda: cases
    )
    slice_indices = {
        patient: scan.preprocessed_case.slice_index
        for patient in scans_by_patient
        for scan in scans_by_patient[patient]
        if scan.preprocessed_case.slice_index.cbct
    }
    trainable_patients = {patient for patient, case in cbcts.items() if case["usable"]}
    scored_patients = {patient for patient, case in cbcts.items() if case["reference"]}
    assert (
        trainable_patients
        == slice_indices.keys()
        == {"deformed", "unpaired", "planned", "copied", "truncated"}
    )
    assert scored_patients == {
        patient for patient in slice_indices if slice_indices[patient].has_reference
    }
    assert scored_patients == {"deformed", "planned", "copied"}
    assert "featureless" not in scans_by_patient
    assert "planning CT" in cbcts["featureless"]["problems"][0]

    issues = {
        case.patient: case.issues[0]
        for case in build_report().cases
        if case.modality == "CBCT" and case.issues
    }
    assert {patient: issue.code for patient, issue in issues.items()} == {
        "unpaired": "unpaired-cbct",
        "truncated": "unpaired-cbct",
        "ambiguous": "ambiguous-planning-ct",
        "blank": "blank-image",
        "featureless": "blank-image",
    }
    assert issues["unpaired"].message != issues["truncated"].message
    assert not (report["problems"] or cbcts["deformed"]["problems"] or cbcts["planned"]["problems"])
    assert "contour" not in text and "deformed CT" in cbcts["deformed"]["reference"]
    assert all(cbcts["deformed"]["reference"] in output for output in (text, page))


def test_initial_alignment_is_reported_and_contours_are_not_read():
    for patient, frame in (("p1", "b"), ("p2", "a"), ("p3", "b")):
        ct = CtSeriesFixture(DATA_DIRECTORY / patient, patient)
        ct.write_structure_set({"Box": make_box_contours(depths_mm=(1.5, 4.5))})
        cbct = CtSeriesFixture(
            DATA_DIRECTORY / patient, patient, "b", frame, attributes=CBCT_ATTRIBUTES
        )
        if patient == "p1":
            shift = np.eye(4) + np.eye(4, k=3)
            write_registration(DATA_DIRECTORY / "reg.dcm", ct.frame_uid, {cbct.frame_uid: [shift]})
    assert any(case["structures"] for case in run_check(study=None)[0]["cases"])
    report = run_check(export_directory=Path("nifti"))[0]
    alignments = [
        case["reference"].split(" from a ")[1] for case in get_cbcts_by_patient(report).values()
    ]
    assert alignments == ["REG object", "shared frame", "search"]
    assert not any(case["problems"] or case["structures"] for case in report["cases"])
    assert len(list(Path("nifti").rglob("*.nii.gz"))) == 6


@pytest.mark.parametrize(
    ("names", "code"),
    [
        (["a/ct"], "missing-cbct"),
        (["a/cbct"], "missing-ct"),
        (["a/cbct", "b/ct"], "no-cbct-pairs"),
    ],
)
def test_site_without_cbct_pairs_gets_a_site_issue(names, code):
    write_images(*names)
    report, text, page = run_check()
    (problem,) = report["problems"]
    (issue,) = build_report().issues
    assert issue.code == code
    assert all(issue.message in output for output in (problem, text, page))


def test_without_a_study_only_an_unpaired_ct_needs_contours():
    write_images("a/cbct", "a/ct", "b/ct")
    report = run_check(study=None)[0]
    assert [case["patient"] for case in report["cases"] if case["problems"]] == ["b"]
    assert not report["problems"]
