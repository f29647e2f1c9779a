import re
import tomllib
from pathlib import Path

import pytest

from fedrt.shared.config.study import Study, StudyManifest
from fedrt.strategies import build_study_arms
from tests.client.tasks.cbct_to_ct.sites import write_cbct_sites as write_cbct_sites
from tests.simulations.hospitals import (
    STRUCTURES,
    read_csv_rows,
    run_simulation,
    write_tiny_patient,
)

REPOSITORY_ROOT = Path(__file__).parent.parent
EXAMPLE_PATHS = sorted((REPOSITORY_ROOT / "examples").glob("*.toml"))


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_example_builds_arms_for_every_experiment(path):
    study = Study.from_toml_file(path)
    arms = build_study_arms(
        StudyManifest.from_study(study, [*study.sources, "A", "B", "C", "D"])
    ).values()
    assert {arm.strategy for arm in arms if arm.variant.is_base_strategy} == set(study.strategies)
    assert {arm.variant.size for arm in arms} == {None, *study.experiments.sizes}
    assert {arm.variant.subgroup for arm in arms} == {None, *study.experiments.subgroups}


def test_docs_list_exactly_the_examples():
    documented_names = re.findall(
        r"examples/([\w-]+\.toml)", (REPOSITORY_ROOT / "docs/papers.md").read_text("utf-8")
    )
    assert set(documented_names) == {path.name for path in EXAMPLE_PATHS} != set()


def load_minimal_study(path):
    """Load an example with each experiment at its minimum size, for the tiny sites."""
    table = tomllib.loads(path.read_text("utf-8"))
    experiments = Study.from_toml_file(path).experiments
    reduced_counts = {
        count: min(getattr(experiments, count), 2) for count in ("seeds", "repeats", "starts")
    }
    table["experiments"] |= reduced_counts | {"sizes": [2] * bool(experiments.sizes)}
    table |= {"folds": 2, "training": {"rounds": 2, "local_steps": 1}}
    if "structures" in table:
        table |= {"structures": STRUCTURES, "plan": {"patch": (12, 12, 12), "channels": (4, 8)}}
    else:
        table["plan"] = {"patch": (32, 32, 1), "channels": (4, 4)}
    return Study.model_validate(table)


def write_minimal_sites(study, directory):
    if study.sources:
        return write_cbct_sites(directory, **dict.fromkeys(study.sources, 5), target=6)
    # Ten patients leave the five in each fold that a subgroup model requires.
    mixed_patients = (
        [{"ct": "ct", "cbct-prone": "cbct"}] * 10 if study.experiments.subgroups else []
    )
    for site, patients in {"A": mixed_patients or [{"": "ct"}] * 6, "B": [{"": "ct"}] * 5}.items():
        for index, scans in enumerate(patients):
            for name, image in scans.items():
                seed = [ord(site), index, len(name)]
                write_tiny_patient(
                    directory / site / f"{site}{index}" / name, seed, image_stem=image
                )
    return {site: directory / site for site in "AB"}


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_example_trains_and_reports_its_experiments(path, tmp_path):
    study = load_minimal_study(path)
    run_simulation(study, write_minimal_sites(study, tmp_path), run_directory := tmp_path / "run")
    page, experiments = (run_directory / "report.html").read_text("utf-8"), study.experiments
    expected_sections = {
        "How many patients does a site need?": experiments.sizes,
        "Does a subgroup need a model of its own?": experiments.subgroups,
        "Hyperparameter trials and recall retraining": experiments.starts > 1
        or experiments.learning_rates,
        ">from A<": experiments.cross_site,
    }
    assert {section: section in page for section in expected_sections} == {
        k: bool(v) for k, v in expected_sections.items()
    }
    judged_strategies = {
        row["strategy"] for row in read_csv_rows(run_directory / "verdicts.csv") if row["gain"]
    }
    assert {
        f"multi-site@{subgroup}-only" for subgroup in experiments.subgroups
    } <= judged_strategies
    assert {f"{name}@2" for name in experiments.size_strategies} <= judged_strategies
