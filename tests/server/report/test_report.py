import csv
import html
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import gmean

from fedrt.server.report import write_report
from fedrt.server.state.results import StudyResults
from tests.server.studies import (
    DICE,
    MAE,
    STRUCTURES,
    make_single_site_results,
    make_synthetic_study,
)

PATIENT_COUNTS = {"north": 20, "south": 14}
FILES = ("scores.csv", "comparisons.csv", "verdicts.csv", "report.html", "figures/forest.svg")
SYNTHESIS = {"task": "cbct-to-ct", "sources": ["north"], "strategies": ["source", "fine-tune"]}
EXPERIMENTS = {
    "seeds": 3,
    "sizes": [4],
    "subgroups": ["CT"],
    "starts": 2,
    "learning_rates": [0.01, 0.001],
    "rescue": True,
    "cross_site": True,
}


def render_page(results, output_directory):
    write_report(results, output_directory)
    return (output_directory / "report.html").read_text(encoding="utf-8")


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def get_section(page, heading):
    return next(part for part in page.split("<section>") if f"<h2>{heading}" in part)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_csv_files_start_with_documented_columns(tmp_path):
    write_report(make_synthetic_study(PATIENT_COUNTS)[0], tmp_path)
    scores, comparisons = ((tmp_path / name).read_text(encoding="utf-8") for name in FILES[:2])
    assert scores.startswith("site,strategy,structure,metric,n_patients,mean,sd,median,")
    assert comparisons.startswith(
        "site,structure,metric,strategy_a,strategy_b,n_patients,"
        "mean_difference,ci_low,ci_high,p_t,p_wilcoxon,"
    )


def test_stored_results_reproduce_identical_bytes(tmp_path):
    results, _ = make_synthetic_study(PATIENT_COUNTS)
    results.save(tmp_path / "results.json")
    write_report(results, tmp_path / "first")
    write_report(StudyResults.load(tmp_path / "results.json"), tmp_path / "again")
    for name in FILES:
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "again" / name).read_bytes()


@pytest.mark.parametrize("phantoms", [True, False])
def test_every_file_labels_phantom_studies_only(tmp_path, phantoms):
    write_report(make_synthetic_study(PATIENT_COUNTS, phantoms=phantoms)[0], tmp_path)
    for name in FILES:
        assert ("phantom" in (tmp_path / name).read_text(encoding="utf-8").lower()) == phantoms


def test_notices_appear_only_when_applicable(tmp_path):
    notices = ("artificial split", "run: gone", "Scored only: outside", "suppressed at tiny")
    patient_counts = PATIENT_COUNTS | {"gone": 9, "outside": 15, "tiny": 3}
    results_with_notices, _ = make_synthetic_study(
        patient_counts, split=True, dropped=("gone",), score_only=("outside",)
    )
    for results, expected in (
        (results_with_notices, True),
        (make_synthetic_study(PATIENT_COUNTS)[0], False),
    ):
        page = render_page(results, tmp_path)
        assert [notice in page for notice in notices] == [expected] * 4
        assert "One seed" in page
        assert "research use only" in page


def test_median_table_labels_mean_fallback(tmp_path):
    results, scores = make_synthetic_study({"north": 20, "small": 5})
    table = extract_text(render_page(results, tmp_path).split("Median (SD) by")[1])
    north, small = (site_scores["multi-site", "Bladder", "dice"] for site_scores in scores.values())
    assert f"north Bladder 20 {np.median(north):.3f} ({north.std(ddof=1):.3f})" in table
    assert f"small Bladder 5 {small.mean():.3f} ({small.std(ddof=1):.3f}) mean (SD)" in table
    assert "All sites Bladder 25 ≈" in table


def test_coarse_step_rounds_medians_but_not_gains(tmp_path):
    dice = np.linspace(0.7, 0.9, 12).reshape(1, 1, 12)
    scores = {"multi-site": dice, "fine-tune": dice + 0.024}
    coarse = DICE.model_copy(update={"step": 0.01})
    text = extract_text(render_page(make_single_site_results(scores, metric=coarse), tmp_path))
    assert "fine-tune is superior to multi-site: +0.024 (" in text
    assert "Bladder 12 0.80 * (0.066) 0.82 (0.066)" in text


def test_recommendations_match_verdicts_csv(tmp_path):
    results, scores = make_synthetic_study({"north": 40, "south": 18}, outlier_site="south")
    recommendation_text = extract_text(render_page(results, tmp_path).split("<section>")[1])
    assert "north 40 patients multi-site for every structure" in recommendation_text
    assert (
        "south 18 patients fine-tune for Rectum multi-site for Bladder and Prostate"
        in recommendation_text
    )
    assert "More rounds might favor single-site (still improving faster)" in recommendation_text
    assert "At 1 site, it is inferior for at least one structure." in recommendation_text
    assert recommendation_text.count("Still improving when training ended: single-site.") == 1
    assert "may have been too short" not in recommendation_text
    tuned, federated = (
        scores["south"][name, "Rectum", "dice"] for name in ("fine-tune", "multi-site")
    )
    assert (
        f"fine-tune is superior to multi-site: +{np.mean(tuned - federated):.3f} (+0."
        in recommendation_text
    )
    [row] = [
        row
        for row in read_csv(tmp_path / "verdicts.csv")
        if list(row.values())[:5] == ["south", "Rectum", "dice", "fine-tune", "multi-site"]
    ]
    assert (row["model_finding"], row["advised"]) == ("superior", "fine-tune")


@pytest.mark.parametrize(("gain", "direction"), [(0.016, "ahead"), (-0.016, "behind")])
def test_significant_difference_crossing_margin_shows_direction(tmp_path, gain, direction):
    base_scores = np.full((1, 1, 20), 0.7)
    scores = {
        "multi-site": base_scores,
        "fine-tune": base_scores + gain + np.repeat([-0.015, 0.015], 10),
    }
    text = extract_text(render_page(make_single_site_results(scores), tmp_path))
    assert f"{direction.capitalize()}, possibly within the margin fine-tune" in text
    assert f"Strategies: not enough data , but {direction}" in text
    rows = read_csv(tmp_path / "verdicts.csv")
    assert {(row["verdict"], row["direction"]) for row in rows} == {("not enough data", direction)}


def test_recommendation_shows_weakest_structure_and_per_structure_gain(tmp_path):
    base_scores = np.full((1, 3, 18), 0.8) - [[0], [0.2], [0]]
    gains = np.resize([-0.03, 0.03], 18) + np.array([[0.03], [-0.015], [-0.015]])
    page = render_page(
        make_single_site_results({"multi-site": base_scores, "fine-tune": base_scores + gains}),
        tmp_path,
    )
    recommendation_text = extract_text(get_section(page, "Which model"))
    assert (
        "multi-site for every structure Mean Dice 0.733 Weakest: Rectum, 0.600"
        in recommendation_text
    )
    assert "Ahead for some structures fine-tune for Bladder" in recommendation_text


def test_page_reports_all_models_worse_than_baseline(tmp_path):
    errors = np.random.default_rng(0).normal([[[[60]]], [[[40]]]], 2, (2, 1, 1, 12))
    results = make_single_site_results(
        {"multi-site": errors[0], "uncorrected": errors[1]}, metric=MAE
    )
    text = extract_text(render_page(results, tmp_path))
    assert "here 12 patients no model" in text
    assert "Every model is worse than uncorrected" in text


def test_page_recommends_no_model_below_minimum_score(tmp_path):
    dice = np.array([[np.linspace(0.8, 0.9, 8), np.zeros(8), np.linspace(0.8, 0.9, 8)]])
    for scores, expected in (
        (dice, "multi-site for Bladder and Prostate no model for Rectum"),
        (dice / 2, "no model for every structure"),
    ):
        results = make_single_site_results({"multi-site": scores, "third-party": scores})
        text = extract_text(render_page(results, tmp_path))
        assert expected in text
        assert ("Unusable for Rectum: no model reaches" in text) == (scores is dice)
        assert not re.search(r"\b(None|nan)\b", text)


@pytest.mark.parametrize("detected_count", [2, 8])
def test_page_reports_rounded_means(tmp_path, detected_count):
    dice = np.linspace(0.7, 0.9, 8).reshape(1, 1, 8) * (np.arange(8) < detected_count)
    page = render_page(make_single_site_results({"multi-site": dice}), tmp_path)
    assert ("means are rounded at here" in page) == (detected_count == 2)


def test_synthesis_shows_geometric_means_and_improvement(tmp_path):
    results, scores = make_synthetic_study(PATIENT_COUNTS, **SYNTHESIS)
    text = extract_text(render_page(results, tmp_path))
    source, tuned = (gmean(scores["south"][name, "all", "mae"]) for name in ("source", "fine-tune"))
    cell = re.search(rf"Geometric mean .*? south 14 .*? {tuned:.1f} \(.*?\) \+(.*?)%", text)
    assert float(cell[1]) == pytest.approx(100 * (1 - tuned / source), abs=0.15)
    assert "structure" not in text
    assert "do not establish dose accuracy" in text


@pytest.mark.parametrize("structures", [STRUCTURES[:1], ()])
def test_methods_state_partial_length_structures(tmp_path, structures):
    results = make_synthetic_study(PATIENT_COUNTS, partial_length_structures=structures)[0]
    text = extract_text(get_section(render_page(results, tmp_path), "Methods"))
    assert (f"For {STRUCTURES[0]}, the axial slices beyond" in text) == bool(structures)


def test_methods_list_only_enabled_experiments(tmp_path):
    phrases = (
        "3 seeds",
        "best of 2 sets of initial weights",
        "among 0.01 and 0.001",
        "Tversky",
        "nested",
        "CT scans",
    )
    for experiments in (EXPERIMENTS, {}):
        text = extract_text(
            get_section(
                render_page(
                    make_synthetic_study(PATIENT_COUNTS, experiments=experiments)[0], tmp_path
                ),
                "Methods",
            )
        )
        assert [phrase in text for phrase in phrases] == [bool(experiments)] * len(phrases)
        assert ("these models" in text) == (not experiments)
        assert not re.search(r"[a-z]\.[A-Z]", text)


def test_figures_are_standalone_files_and_have_unique_ids_in_page(tmp_path):
    page = render_page(
        make_synthetic_study(PATIENT_COUNTS, experiments=EXPERIMENTS, phantoms=True)[0], tmp_path
    )
    files = list((tmp_path / "figures").iterdir())
    assert len(files) == page.count("<figure>") == 11
    element_ids = re.findall(r' id="([^"]*)"', page)
    assert len(element_ids) == len(set(element_ids))
    assert set(re.findall(r'(?:href="|url\()#(\w+)', page)) == set(element_ids)
    for path in files:
        urls = re.findall(r'https?://[^"]*', path.read_text(encoding="utf-8"))
        assert urls == ["http://www.w3.org/2000/svg"]
        root = ElementTree.parse(path).getroot()
        assert root.tag == "{http://www.w3.org/2000/svg}svg"
        assert root.get("aria-label") in extract_text(page)
        assert "Phantoms, not patients" in "".join(root.itertext())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_renders_page_without_requests_or_errors(tmp_path):
    page = render_page(
        make_synthetic_study({"<b>=1+1": 20, "south": 9}, experiments=EXPERIMENTS)[0], tmp_path
    )
    dom, console_lines = render_in_chromium(tmp_path / "report.html")
    assert not console_lines
    assert "&lt;b&gt;=1+1" in dom
    assert dom.count("<svg") == page.count("<svg") > 15
    # The page's policy turns any request into a console error, which this check would see.
    (tmp_path / "control.html").write_text(page + '<img src="absent.png">', encoding="utf-8")
    assert "absent.png" in render_in_chromium(tmp_path / "control.html")[1][0]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_collapsed_tables_are_printed(tmp_path):
    page = render_page(make_synthetic_study(PATIENT_COUNTS)[0], tmp_path)
    assert "<details>" in page
    (tmp_path / "open.html").write_text(page.replace("<details>", "<details open>"), "utf-8")
    page_counts = []
    for name in ("report", "open"):
        render_in_chromium(tmp_path / f"{name}.html", f"--print-to-pdf={tmp_path / name}.pdf")
        page_counts.append(
            len(re.findall(rb"/Type /Page\b", (tmp_path / f"{name}.pdf").read_bytes()))
        )
    assert page_counts[0] == page_counts[1] > 3


def render_in_chromium(path, action="--dump-dom"):
    """Return Chromium's DOM of the page, and its console lines."""
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--enable-logging=stderr",
        f"--user-data-dir={path.with_suffix('.profile')}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = ["chromium", *flags, action, path.as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    return process.stdout, [line for line in process.stderr.splitlines() if ":CONSOLE" in line]


def test_training_summary_sums_counters_over_sites(tmp_path):
    results, _ = make_synthetic_study(PATIENT_COUNTS | {"west": 15})
    training_text = extract_text(get_section(render_page(results, tmp_path), "Training"))
    assert "multi-site all 3 sites 2 24\N{EN DASH}25 0 500 12,000 20" in training_text
    assert "all but south 1 35 0 500 8,000 20" in training_text
    assert "fine-tune north 2 10 0 125 1,000 5" in training_text


def test_combined_model_is_labeled_by_target_site(tmp_path):
    study = SYNTHESIS | {"strategies": ["source", "combined"]}
    page = render_page(make_synthetic_study(PATIENT_COUNTS | {"west": 15}, **study)[0], tmp_path)
    assert "combined the sources and south 2" in extract_text(get_section(page, "Training"))


@pytest.mark.filterwarnings("error")
def test_names_are_escaped_and_page_loads_no_resource(tmp_path):
    patient_counts = {"<b>=1+1": 20, '=1+1, "x"': 3, "$x^$ 北京": 9}
    page = render_page(
        make_synthetic_study(patient_counts, structures=("<u>{{ 7 * 7 }}",))[0], tmp_path
    )
    assert "<b>=" not in page
    assert "<u>" not in page
    assert all(name in extract_text(page) for name in (*patient_counts, "<u>{{ 7 * 7 }}"))
    assert not re.search(r'<script|src=|url\((?!#)|@import|href="(?!data:|#)', page)
    svg_root = ElementTree.parse(tmp_path / "figures" / "boxes-dice-by-site.svg").getroot()
    assert set(patient_counts) <= set(svg_root.itertext())
    for name in FILES[:3]:
        sites = {row["site"] for row in read_csv(tmp_path / name)}
        assert sites == {"<b>=1+1", '\'=1+1, "x"', "$x^$ 北京", "all"}


@pytest.mark.parametrize(
    ("patient_counts", "settings", "expected"),
    [
        ({"a": 3, "b": 4}, {}, "All sites \N{EN DASH} suppressed"),
        ({"a": 1, "b": 1}, {"min_patients": 1}, "All sites 2 0."),
        ({"a": 15}, {"strategies": ("single-site",)}, "All sites 15 0."),
        ({"a": 9, "b": 9}, {"strategies": ("pooled",)}, "There is no recommendation"),
        ({"a": 3, "b": 4}, {"experiments": EXPERIMENTS}, "statistics are suppressed"),
        ({"north": 9, "b": 9}, SYNTHESIS | {"dropped": ("b",)}, "no other model was scored"),
    ],
)
def test_sparse_results_still_render(tmp_path, patient_counts, settings, expected):
    text = extract_text(render_page(make_synthetic_study(patient_counts, **settings)[0], tmp_path))
    assert expected in text
    assert not re.search(r"\b(None|nan)\b", text)
