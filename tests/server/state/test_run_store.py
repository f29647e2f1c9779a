import json
from typing import Annotated

import pytest

from fedrt.server.deployment import jobs
from fedrt.server.deployment.state import JOB_FILE, RunJob
from fedrt.server.orchestration.planning import derive_plan
from fedrt.server.state import run_store
from fedrt.server.state.run_store import RUN_FILE, RunRecord, RunStore
from fedrt.shared.config.plan import GeometrySummary, HardwareSummary
from fedrt.shared.config.registry import TRAITS_BY_TASK
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.records import AddedKey, serialize_as
from fedrt.shared.schema.messages import EnrolledSite
from fedrt.simulations.local_cluster import LocalCluster
from tests.errors import raises_code

SITES = ("a", "b")
STUDY_TABLE = {"structures": ["Heart"], "Training": {"Local steps": 7}}


def make_manifest(**overrides):
    return StudyManifest.from_study(Study.model_validate(STUDY_TABLE | overrides), SITES)


@pytest.fixture
def stored_run(tmp_path):
    """A planned run in `tmp_path`, from a release whose default for `folds` was 3."""
    store = RunStore.open(tmp_path, make_manifest(folds=3))
    geometry = GeometrySummary(spacing_mm=(3, 1, 1), extent_mm=(480, 500, 500))
    hardware = HardwareSummary(kind="cpu")
    enrollment = EnrolledSite(n_patients=9, n_scans=9, geometry=geometry, hardware=hardware)
    store.update_run(plan=derive_plan(store.run.manifest.study, [enrollment]))
    return store.run


def test_omitted_key_takes_the_stored_value(stored_run, tmp_path):
    assert RunStore.open(tmp_path, make_manifest()).run == stored_run


def test_changed_recipe_default_does_not_prevent_resuming(stored_run, tmp_path, monkeypatch):
    recipe = {"training": {"rounds": 77}, "scoring": {"tolerance_mm": 9}}
    monkeypatch.setitem(TRAITS_BY_TASK["segmentation"].recipes, "fast", recipe)
    manifest = make_manifest(folds=3)
    assert manifest.study.training.rounds == 77
    assert RunStore.open(tmp_path, manifest).run == stored_run


def test_added_key_takes_its_legacy_value(stored_run, tmp_path, monkeypatch):
    class NextStudy(Study):
        warmup: Annotated[int, AddedKey(legacy_value=0)] = 10

    class NextManifest(StudyManifest):
        study: NextStudy

    class NextRunRecord(RunRecord):
        manifest: Annotated[NextManifest, serialize_as("charter")]

    monkeypatch.setattr(run_store, "RunRecord", NextRunRecord)
    manifest = NextManifest(study=STUDY_TABLE, sites=SITES)
    study = RunStore.open(tmp_path, manifest).run.manifest.study
    assert (study.warmup, study.id) == (0, stored_run.manifest.study.id)


def test_explicit_key_that_differs_is_rejected_even_at_its_default(stored_run, tmp_path):
    with raises_code("study-changed", match="folds was 3 and is now 5"):
        RunStore.open(tmp_path, make_manifest(folds=5))


def test_run_without_a_plan_contributes_no_values(tmp_path):
    RunStore.open(tmp_path, make_manifest(folds=3))
    RunStore.open(tmp_path, make_manifest())
    assert json.loads((tmp_path / RUN_FILE).read_text())["charter"]["study"]["folds"] == 5


def test_deployed_job_takes_the_stored_values(stored_run, tmp_path):
    cluster = LocalCluster(tmp_path)
    cluster.set_up_server()
    RunJob(
        id="0" * 16,
        state_directory=cluster.server_directory,
        run_directory=tmp_path,
        manifest=stored_run.manifest,
    ).save(tmp_path / JOB_FILE)
    manifest = jobs.build_manifest(cluster.server_directory, make_manifest().study, tmp_path)
    assert manifest == stored_run.manifest
