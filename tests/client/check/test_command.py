import io
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import fedrt
from fedrt.cli.data import app
from fedrt.client.check import html_report, inspection
from fedrt.client.data.discovery import find_cases
from fedrt.client.data.geometry import Mask
from fedrt.client.data.rendering import VIEW_SIZE_PIXELS, render_contour_overlay
from fedrt.client.dataset.cohort import Cohort
from fedrt.simulations.phantoms.import_kit import PHANTOM_INSERTS, SIGN_OFF_FILENAME
from tests.client.data.dicom.exports import (
    ORIENTATIONS,
    CtSeriesFixture,
    compute_voxel_positions_mm,
    find_export_cases,
    find_single_case,
    make_box_contours,
    make_expected_box_mask,
    make_rectangle_contour,
    make_tilted_orientation,
    read_dense_mask,
)
from tests.client.data.volumes import builders
from tests.errors import raises_code

BOX_CM3 = 8 * 6 * 6 / 1000
LEFT, RIGHT = (20, 30, -5, 5), (-30, -20, -5, 5)


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_check(*arguments):
    return json.loads(run_command("check", "--json", *arguments))


def write_study(*structures):
    Path("study.toml").write_text(f"structures = {json.dumps(structures)}")
    return "--study", "study.toml"


def join_problems(report):
    return [" ".join(case["problems"]) for case in report["cases"]]


def list_issue_codes(*arguments):
    """Run `fedrt check` without a cache, and return each case's issue codes."""
    with patch.object(html_report, "write_check_page") as write_page:
        run_check(*arguments, "--out", "uncached")
    return [[issue.code for issue in case.issues] for case in write_page.call_args.args[0].cases]


def list_imported_modules(data_directory):
    """Run `fedrt check` in a subprocess, and return the modules that it imports."""
    command = [sys.executable, "-X", "importtime", "-m", "fedrt", "check", data_directory, "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert json.loads(process.stdout)["cases"] and "typer" in modules
    return modules


def get_volumes_cm3(case):
    return {name: structure["volume_cm3"] for name, structure in case["structures"].items()}


def make_values_with_air(ct_shape=(6, 32, 40)):
    stored_values = np.random.default_rng(0).integers(900, 1100, ct_shape, "i2")
    stored_values[:, :3] = 24
    return stored_values


def test_every_scan_gets_a_verdict(data_directory):
    CtSeriesFixture(data_directory / "1", "A").write_structure_set(
        {"Box": make_box_contours(), "Empty": [], "Iso": [make_rectangle_contour(1.5)[:1]]}
    )
    CtSeriesFixture(data_directory / "2", "B")
    truncated_path = CtSeriesFixture(data_directory / "3", "C").write_structure_set(
        {"Box": make_box_contours()}
    )
    truncated_path.write_bytes(truncated_path.read_bytes()[:-30])
    CtSeriesFixture(
        data_directory / "4",
        "D",
        attributes={"Modality": "MR", "SOPClassUID": "1.2.840.10008.5.1.4.1.1.4"},
    )
    (data_directory / "notes.txt").write_text("planning exports")

    report = run_check(data_directory)
    assert [(case["patient"], case["modality"], case["usable"]) for case in report["cases"]] == [
        ("A", "CT", True),
        ("B", "CT", True),
        ("C", "CT", False),
        ("D", "CT", False),
    ]
    assert get_volumes_cm3(report["cases"][0]) == pytest.approx(
        {"Box": BOX_CM3, "Empty": 0, "Iso": 0}
    )
    assert list_issue_codes(data_directory) == [
        [],
        ["no-structures"],
        ["invalid-dicom"],
        ["missing-ct"],
    ]
    valid, _, truncated, mr_only = join_problems(report)
    assert not valid and truncated_path.name in truncated and "MR" in mr_only
    assert report["unused_files"] == {"MR": 6, "RTSTRUCT": 1, ".txt": 1}
    text = run_command("check", data_directory)
    assert "2 of 4" in text and truncated_path.name in text and report["page"] in text


def test_read_error_in_one_scan_does_not_stop_the_check(data_directory):
    path = CtSeriesFixture(data_directory / "1", "A").write_structure_set(
        {"Box": make_box_contours()}
    )
    path.write_bytes(path.read_bytes().replace(b"10.1", b"10,1"))
    CtSeriesFixture(data_directory / "2", "B").write_structure_set({"Box": make_box_contours()})
    report = run_check(data_directory)
    assert [case["usable"] for case in report["cases"]] == [False, True]
    assert list_issue_codes(data_directory) == [["invalid-contour-data"], []]


def test_sparse_structure_is_fatal_only_if_the_study_requires_it(data_directory):
    CtSeriesFixture(data_directory).write_structure_set(
        {"Box": make_box_contours(), "Sparse": make_box_contours((-7.5, -1.5, 4.5)), "Empty": []}
    )
    report = run_check(data_directory)
    assert report["cases"][0]["usable"] and "Sparse" in join_problems(report)[0]
    assert list_issue_codes(data_directory) == [["skipped-slices"]]
    assert join_problems(run_check(data_directory, *write_study("Box"))) == [""]
    assert not run_check(data_directory, *write_study("Sparse"))["cases"][0]["usable"]
    assert not run_check(data_directory, *write_study("Empty"))["cases"][0]["usable"]
    arguments = data_directory, *write_study("Box", "Empty", "Heart")
    assert "missing-structures" in list_issue_codes(*arguments)[0]
    assert "Empty, Heart." in join_problems(run_check(*arguments))[0]


def test_aliases_are_proposed_ready_to_paste_and_never_applied(data_directory):
    names = ["Vescica", "Retto", "femoreSin", "Prostata", "Prostate_DL", "Corpo"]
    CtSeriesFixture(data_directory / "1", "A").write_structure_set(
        dict.fromkeys(names, make_box_contours())
    )
    CtSeriesFixture(data_directory / "2", "B").write_structure_set(
        {"vescica 2": make_box_contours(), "RECTUM": make_box_contours()}
    )
    Path("site.toml").write_text('[aliases]\nBody = "Corpo"')
    study_options = write_study("Bladder", "Rectum", "Femur_Head_L", "Prostate", "Body")
    arguments = (data_directory, *study_options, "--site", "site.toml")
    assert [list(case["structures"]) for case in run_check(*arguments)["cases"]] == [
        ["Body"],
        ["Rectum"],
    ]

    text = run_command("check", *arguments)
    table = text[text.index("[aliases]\n") :].split("\n\n")[0]
    assert tomllib.loads(table)["aliases"] == {
        "Body": ["Corpo"],
        "Bladder": ["Vescica", "vescica 2"],
        "Rectum": ["Retto"],
        "Femur_Head_L": ["femoreSin"],
    }
    assert '# Prostate = ["Prostate_DL"]' in table

    Path("site.toml").write_text(
        table.replace('# Prostate = ["Prostata"]', 'Prostate = ["Prostata"]')
    )
    report = run_check(*arguments)
    assert report["proposed_aliases"] == {} and join_problems(report)[0] == ""
    assert report["cases"][0]["structures"]["Prostate"]["name_in_file"] == "Prostata"


@pytest.mark.parametrize("position", ["HFS", "FFS", "HFP", "HFDL"])
def test_a_left_organ_on_the_right_is_flagged(data_directory, position):
    boxes = {"Lung_L": RIGHT, "Lung_R": LEFT, "Rt Kidney": LEFT, "femoreSin": LEFT, "Eye_L": LEFT}
    boxes |= {"Eye_R": RIGHT, "Ventricle_R": LEFT, "L5": (-8, 2, 0, 5)}
    ct = CtSeriesFixture(
        data_directory, orientation=ORIENTATIONS[position], pixel_spacing_mm=(2, 2)
    )
    ct.write_structure_set(
        {name: make_box_contours(box_mm=box_mm) for name, box_mm in boxes.items()}
    )
    problems = run_check(data_directory)["cases"][0]["problems"]
    assert [problem.split(" is ")[0] for problem in problems] == ["Lung_L", "Lung_R", "Rt Kidney"]
    assert list_issue_codes(data_directory) == [["wrong-side", "wrong-side", "possibly-wrong-side"]]


@pytest.mark.parametrize(
    ("boxes", "shows_whole_body", "description", "is_trainable"),
    [
        ({"Lung_L": RIGHT, "Lung_R": LEFT}, False, "", False),
        ({"Lung_L": LEFT, "Lung_R": RIGHT}, True, "", True),
        ({"Lung_L": RIGHT}, True, "", False),
        ({"Lung_L": RIGHT}, False, "", True),  # a crop may be off the body's midline
        ({"Lung_L": RIGHT}, True, "CBCT", True),
    ],
)
def test_scan_with_a_certain_laterality_error_is_excluded(
    data_directory, boxes, shows_whole_body, description, is_trainable
):
    stored_values = make_values_with_air()
    if shows_whole_body:
        stored_values[:, :, :4] = stored_values[:, :, -4:] = 24
    ct = CtSeriesFixture(
        data_directory,
        pixel_spacing_mm=(2, 2),
        stored_values=stored_values,
        attributes={"SeriesDescription": description},
    )
    ct.write_structure_set(
        {name: make_box_contours(box_mm=box_mm) for name, box_mm in boxes.items()}
    )
    assert run_check(data_directory)["cases"][0]["usable"]
    assert run_check(data_directory, *write_study(*boxes))["cases"][0]["usable"] == is_trainable
    cohort = Cohort.from_cases(find_cases(data_directory, structures=list(boxes)))
    assert len(cohort.scans) == is_trainable
    assert is_trainable or "Lung_L" in cohort.excluded_scans[0].reason


def test_invalid_mask_is_fatal_only_if_the_study_requires_it(data_directory):
    builders.write_volume_layout(data_directory, "a/ct.nii a/contrast_phase.nii", "a/Heart.nii")
    (case,) = run_check(data_directory)["cases"]
    assert case["usable"] and get_volumes_cm3(case)["Heart"]
    assert list_issue_codes(data_directory) == [["non-binary-mask"]]
    assert join_problems(run_check(data_directory, *write_study("Heart"))) == [""]
    assert not run_check(data_directory, *write_study("Heart", "contrast_phase"))["cases"][0][
        "usable"
    ]


@pytest.mark.parametrize("positions", [["HFP"], ["HFS", "FFP"]])
def test_export_preserves_prone_position(data_directory, positions):
    for name in positions:
        CtSeriesFixture(
            data_directory,
            "A",
            name,
            name,
            orientation=ORIENTATIONS[name],
            stored_values=make_values_with_air(),
        )
    run_check(data_directory, "--export", "out")
    copies = find_cases(Path("out"))
    assert [(case.patient, case.position) for case in copies] == [
        (case.patient, case.position) for case in find_export_cases(data_directory)
    ]
    assert sum(case.position == "prone" for case in copies) == 1


def test_export_preserves_the_reference_ct(data_directory):
    builders.write_volume_layout(data_directory, "p1/cbct.nii p1/reference.nii")
    run_check(data_directory, "--export", "out")
    (copy,) = find_cases(Path("out"))
    np.testing.assert_array_equal(copy.scan.read_reference(), builders.make_ct_array())


def test_outliers_and_duplicates_are_flagged(data_directory):
    for patient, width in zip("ABCDEF", (10, 11, 12, 9, 14, 2), strict=True):
        stored_values = make_values_with_air() if patient in "AC" else None
        CtSeriesFixture(
            data_directory / patient, patient, stored_values=stored_values
        ).write_structure_set({"Box": make_box_contours(box_mm=(0, width, 0, 10))})
    problems = join_problems(report := run_check(data_directory))
    assert list_issue_codes(data_directory) == [
        ["duplicate-image"],
        [],
        ["duplicate-image"],
        [],
        [],
        ["volume-outlier"],
    ]
    assert "id C" in problems[0] and "id A" in problems[2]
    assert all(value in problems[5] for value in ("Box", "0.12 cm3", "0.629"))
    page = Path(report["page"]).read_text()
    assert "Box has 0.12 cm³" in page and "The same image: <b>A</b>" in page


def test_thick_slices_are_flagged(data_directory):
    CtSeriesFixture(data_directory, depths_mm=(0, 75, 150)).write_structure_set(
        {"Box": make_box_contours((75,))}
    )
    assert "thick-slices" in list_issue_codes(data_directory)[0]
    assert "75 mm" in join_problems(run_check(data_directory))[0]


def test_file_content_is_escaped_in_terminal_and_html(data_directory):
    ct = CtSeriesFixture(data_directory, "<b>=1+1", attributes={"SeriesDescription": "[red]x"})
    path = ct.write_structure_set({"<script>@[2J": make_box_contours()})
    path.write_bytes(path.read_bytes().replace(b"@[2J", b"\x9b2J\x07"))
    text = run_command("check", data_directory)
    assert "<b>=1+1" in text and "[red]x" in text and "<script>?2J?" in text
    page = Path(run_check(data_directory)["page"]).read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>=1+1" not in page


def test_the_page_and_cache_are_private_and_outside_the_data(data_directory):
    CtSeriesFixture(data_directory / "1").write_structure_set({"Box": make_box_contours()})
    CtSeriesFixture(data_directory / "2", "P2")
    before = sorted(data_directory.rglob("*"))
    directory = Path(run_check(data_directory, "--out", "results")["page"]).parent
    assert (
        directory.parent == Path("results").absolute() and directory.stat().st_mode & 0o777 == 0o700
    )
    assert sorted(data_directory.rglob("*")) == before
    assert len(list(directory.glob("scans/*.jpg"))) == 2

    shutil.rmtree(data_directory / "2")
    run_check(data_directory, "--out", "results")
    assert not [path for path in directory.rglob("*.json") if '"P2"' in path.read_text()]
    assert len(list(directory.glob("scans/*.jpg"))) == 1
    for option in ("--out", "--export"):
        with raises_code("output-inside-data"):
            run_check(data_directory, option, data_directory / "new")


def test_only_changed_scans_are_read_again(data_directory, monkeypatch):
    CtSeriesFixture(data_directory / "1", "A").write_structure_set({"Box": make_box_contours()})
    path = CtSeriesFixture(data_directory / "2", "B").write_structure_set(
        {"Box": make_box_contours()}
    )
    first, inspected_patients, inspect_case = run_check(data_directory), [], inspection.inspect_case
    monkeypatch.setattr(
        inspection,
        "inspect_case",
        lambda case, **options: (
            inspected_patients.append(case.patient) or inspect_case(case, **options)
        ),
    )
    assert run_check(data_directory) == first and inspected_patients == []

    stat = path.stat()
    path.write_bytes(path.read_bytes().replace(b"10.1", b"18.1"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = run_check(data_directory)
    assert inspected_patients == ["B"] and second["cases"][0] == first["cases"][0]
    assert get_volumes_cm3(second["cases"][1]) == pytest.approx({"Box": 2 * BOX_CM3})


@pytest.mark.parametrize("run_number", [1, 2])
def test_heavy_libraries_are_not_imported(data_directory, run_number):
    CtSeriesFixture(data_directory).write_structure_set({"Box": make_box_contours()})
    heavy_modules = {"torch", "pydicom", "SimpleITK", "nibabel", "scipy", "matplotlib"}
    if run_number == 2:
        run_check(data_directory)
        heavy_modules |= {"numpy", "pydantic"}
    assert not heavy_modules & list_imported_modules(data_directory)


def test_the_data_may_come_from_the_site_file(data_directory):
    CtSeriesFixture(data_directory)
    Path("site.toml").write_text('data = "data"\n[dicom]\ncbct = "acme"\npatient_id = "folder"')
    assert run_check("--site", "site.toml")["cases"][0]["patient"] == "data"
    with raises_code("missing-data-directory"):
        run_check()
    with raises_code("path-not-found"):
        run_check("absent")


def test_an_export_is_a_cohort_that_reads_back_the_same(data_directory):
    structures = {
        "Box": make_box_contours(),
        "CT": make_box_contours((-4.5,)),
        "a/b 50%": make_box_contours((7.5,)),
        "Scan": make_box_contours((-7.5,)),
    }
    feet_first = {
        "orientation": ORIENTATIONS["FFP"],
        "pixel_spacing_mm": (0.8, 1.2),
        "stored_values": make_values_with_air(),
    }
    CtSeriesFixture(data_directory / "1", "../A 1", **feet_first).write_structure_set(structures)
    CtSeriesFixture(
        data_directory / "2", "B", stored_values=make_values_with_air()
    ).write_structure_set(structures)
    CtSeriesFixture(
        data_directory / "3",
        "B",
        "b",
        "b",
        stored_values=make_values_with_air(),
        attributes={"SeriesDescription": "CBCT"},
    ).write_structure_set(structures)
    CtSeriesFixture(data_directory / "4", "C", depths_mm=(0,))
    run_check(data_directory, "--export", "out")

    def index_usable_cases(cases):
        return {(case.patient, case.modality): case for case in cases if case.is_usable}

    sources, copies = (
        index_usable_cases(find_export_cases(data_directory)),
        index_usable_cases(find_cases(Path("out"))),
    )
    assert copies.keys() == sources.keys() == {("../A 1", "CT"), ("B", "CT"), ("B", "CBCT")}
    for key, source in sources.items():
        copy = copies[key]
        np.testing.assert_allclose(
            compute_voxel_positions_mm(copy.scan.grid),
            compute_voxel_positions_mm(source.scan.grid),
            atol=1e-4,
        )
        assert (copy.scan.read_hu() == source.scan.read_hu()).all()
        assert all(
            (read_dense_mask(copy, name) == read_dense_mask(source, name)).all()
            for name in structures
        )
    assert get_volumes_cm3(run_check("out")["cases"][1])["Box"] == pytest.approx(BOX_CM3)
    with raises_code("output-exists"):
        run_check(data_directory, "--export", "out")


def test_a_tilted_scan_is_exported_without_shear(data_directory):
    ct = CtSeriesFixture(
        data_directory,
        orientation=make_tilted_orientation(15),
        stored_values=make_values_with_air(),
    )
    ct.write_structure_set(
        {"Box": [ct.points_mm[z, [5, 5, 12, 12], [7, 20, 20, 7]] for z in (3, 4, 5)]}
    )
    run_check(data_directory, "--export", "out")
    source, (copy,) = find_single_case(data_directory), find_cases(Path("out"))
    assert (copy.scan.read_hu()[read_dense_mask(copy)] == ct.hu[read_dense_mask(source)]).all()
    moved_mm = (
        compute_voxel_positions_mm(copy.scan.grid)[read_dense_mask(copy)]
        - ct.points_mm[read_dense_mask(source)]
    )
    assert np.linalg.norm(moved_mm, axis=1).max() <= 0.5


@pytest.mark.parametrize("position", ["HFS", "FFP", "HFDR"])
def test_overlay_uses_the_radiological_orientation(data_directory, position):
    CtSeriesFixture(
        data_directory,
        orientation=ORIENTATIONS[position],
        shape=(40, 40),
        pixel_spacing_mm=(4, 4),
        depths_mm=range(-76, 80, 8),
    )
    grid = find_single_case(data_directory).scan.grid
    body, organ = (
        make_expected_box_mask(grid, (-70, 70), (-70, 70, -70, 70)),
        make_expected_box_mask(grid, (20, 60), (20, 60, -60, -20)),
    )
    hu = np.where(organ, 500, -1000).astype("i2")
    overlay = np.array(
        Image.open(
            io.BytesIO(
                render_contour_overlay(hu, [Mask.from_dense(body), Mask.from_dense(organ)], grid)
            )
        )
    )
    quadrants = (overlay.min(axis=2) > 240).reshape(
        2, VIEW_SIZE_PIXELS // 2, 6, VIEW_SIZE_PIXELS // 2
    ).sum(axis=(1, 3)) > 100
    assert quadrants.tolist() == [[False, True, False, True, True, False], [False] * 6]


def test_import_kit_matches_its_sign_off_sheet():
    run_command("import-kit", "--out", "kit")
    sheet = Path("kit", SIGN_OFF_FILENAME).read_text()
    expected = {"Body": 4224, "Cube_L": 64, "Bar_R": 36, "Tube": 64, "Islands": 20}
    assert all(f"{name}: {volume:.1f} cm3" in sheet for name, volume in expected.items())
    report = run_check("kit")
    assert [get_volumes_cm3(case) for case in report["cases"]] == [pytest.approx(expected)] * 4
    # The four positions show one phantom, which is the only finding.
    assert [len(case["problems"]) for case in report["cases"]] == [1] * 4
    assert all("same patient" in problems for problems in join_problems(report))
    for case in find_export_cases(Path("kit")):
        grid, hu, cube = case.scan.grid, case.scan.read_hu(), read_dense_mask(case, "Cube_L")
        assert grid.origin_mm + np.argwhere(cube).mean(0) @ grid.axis_vectors_mm == pytest.approx(
            (70, -40, 30)
        )
        assert all(
            ((hu == insert.hu) == read_dense_mask(case, name)).all()
            for name, insert in PHANTOM_INSERTS.items()
            if insert.hu
        )
    with raises_code("output-exists"):
        run_command("import-kit", "--out", "kit")


def test_non_unicode_file_names_are_sanitized(data_directory):
    directory = data_directory / os.fsdecode(b"M\xfcller")
    path = CtSeriesFixture(directory).write_structure_set({"Box": make_box_contours()})
    path.write_bytes(path.read_bytes().replace(b"10.1", b"10,1"))
    run_check(
        CtSeriesFixture(data_directory / "2", "B", stored_values=make_values_with_air())
        .write_structure_set({"Box": make_box_contours()})
        .parent,
        "--export",
        "out",
    )
    Path("out/B/Box.nii.gz").rename(os.fsdecode(b"out/B/H\xfcfte.nii.gz"))
    assert "M?ller" in run_command("check", data_directory)
    assert "H?fte" in run_command("check", "out")


def test_subprocess_discovery_gives_the_same_result(data_directory, monkeypatch):
    CtSeriesFixture(data_directory / "1").write_structure_set({"Box": make_box_contours()})
    expected = run_check(data_directory, "--export", "nifti")["cases"], run_check("nifti")["cases"]
    monkeypatch.setattr(inspection, "SUBPROCESS_FILE_THRESHOLD", 1)
    assert (
        run_check(data_directory, "--out", "a")["cases"],
        run_check("nifti", "--out", "a")["cases"],
    ) == expected
    with raises_code("no-scans"):
        run_check(Path(run_check(data_directory)["page"]).parent, "--out", "a")


def test_swapped_aliases_are_flagged(data_directory):
    CtSeriesFixture(data_directory, pixel_spacing_mm=(2, 2)).write_structure_set(
        {"Hip 1": make_box_contours(box_mm=LEFT), "Hip 2": make_box_contours(box_mm=RIGHT)}
    )
    Path("site.toml").write_text('[aliases]\nFemur_L = "Hip 2"\nFemur_R = "Hip 1"')
    arguments = data_directory, *write_study("Femur_L", "Femur_R"), "--site", "site.toml"
    assert list_issue_codes(*arguments) == [["wrong-side", "wrong-side"]]
    assert join_problems(run_check(*arguments))[0].startswith("Femur_L")


@pytest.mark.parametrize("changed_file", ["fedrt/shared/config/study.py", "libraries/nibabel.py"])
def test_code_change_invalidates_the_cache(data_directory, monkeypatch, changed_file):
    Path("fedrt/shared/config").mkdir(parents=True)
    Path("libraries").mkdir()
    os.utime("libraries", (0, 0))
    monkeypatch.setattr(fedrt, "__file__", str(Path("fedrt/__init__.py").absolute()))
    monkeypatch.setattr("site.getsitepackages", lambda: ["libraries"])
    CtSeriesFixture(data_directory)
    run_check(data_directory)
    with patch.object(inspection, "inspect_case", wraps=inspection.inspect_case) as inspect_case:
        run_check(data_directory)
        assert inspect_case.call_count == 0
        Path(changed_file).touch()
        run_check(data_directory)
        assert inspect_case.call_count == 1


def test_nifti_check_does_not_import_simpleitk(data_directory):
    builders.write_volume_layout(data_directory, "a/ct.nii.gz", "a/Heart.nii.gz")
    modules = list_imported_modules(data_directory)
    assert "nibabel" in modules and not {"SimpleITK", "torch"} & modules
