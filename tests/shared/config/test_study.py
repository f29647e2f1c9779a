import json
import re
from typing import Annotated

import pytest

from fedrt.shared.config.presets import STRUCTURES_BY_PRESET, render_preset_study
from fedrt.shared.config.registry import TRAITS_BY_TASK
from fedrt.shared.config.study import Study, StudyManifest, TrainingSettings
from fedrt.shared.records import AddedKey, VersionedRecord
from tests.errors import raises_code

STUDY_TOML = (
    'structures = ["Heart", "Lung_L"]\nstrategies = ["multi-site"]\n[training]\nlocal_steps = 7\n'
)


def load_study_file(tmp_path, content):
    path = tmp_path / "study.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Study.from_toml_file(path)


@pytest.mark.parametrize(
    "content",
    [
        STUDY_TOML.replace("\n", "\r\n"),
        STUDY_TOML.encode("utf-8-sig"),
        STUDY_TOML.replace("[training]", "\n\n[Training]").replace("structures", "STRUCTURES"),
        STUDY_TOML.replace("local_steps", "Local-Steps").replace("multi-site", "Multi_Site"),
        STUDY_TOML.replace('"Heart"', '" Heart "').replace("7", '"7"'),
    ],
)
def test_study_file_variants_load_identically(tmp_path, content):
    assert load_study_file(tmp_path, content) == load_study_file(tmp_path, STUDY_TOML)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (STUDY_TOML.replace("local_steps", "local_step"), r"training.local_step: .* `local_steps`"),
        (STUDY_TOML.replace("multi-site", "multisight"), r"strategies: .* `multi-site`"),
        (STUDY_TOML + "folds = 3", r"`folds`, at the top of the file"),
        ("rounds = 3\n" + STUDY_TOML, r"`rounds`, under \[training\]"),
        (
            STUDY_TOML.replace("7", "0"),
            r"training.local_steps: expected at least 1, got 0",
        ),
        (STUDY_TOML.replace("7", "true"), r"training: local_steps: .*true"),
        (STUDY_TOML.replace("Lung_L", "heart"), "structures: 'Heart'"),
        (STUDY_TOML.replace("Lung_L", "All"), "structures: 'All'"),
        (STUDY_TOML.replace("multi-site", "fine-tune"), "starts from `multi-site`"),
        (STUDY_TOML.replace("multi-site", "source"), "sources"),
        (STUDY_TOML + "Local_Steps = 8", "training: `local_steps`"),
        ('structures = "Heart"', "square brackets"),
        ("folds = 3", "structures: "),
        (
            'partial_length_structures = ["Hart"]\n' + STUDY_TOML,
            "partial_length_structures: 'Hart' is not in `structures`.* Did you mean `Heart`",
        ),
        ('partial_length_structures = ["Heart", "heart"]\n' + STUDY_TOML, "listed twice"),
        ('task = "cbct-to-ct"\npartial_length_structures = ["A"]', "has no `structures`"),
        (STUDY_TOML + "rounds = 200000", "training.rounds: expected at most 100,000, got 200000"),
        (STUDY_TOML + "learning_rate = 0", "expected more than 0, got 0"),
        (STUDY_TOML + "rounds = 2.5", "expected an integer, got 2.5"),
        (f"structures = {[f'S{index}' for index in range(65)]}", "64 or fewer, got 65"),
        (STUDY_TOML + "[scoring]\nqqq = 1", r"Choose from: tolerance_mm, primary, margin"),
        ("qqq = 1\n" + STUDY_TOML, r"Choose from: task, (?!.*local_steps).*training"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_invalid_setting_is_reported_by_key(tmp_path, content, message):
    with raises_code("invalid-settings", match=message):
        load_study_file(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "code", "quoted_value"),
    [
        ("My study\n" + STUDY_TOML, "invalid-toml", r"line 1[\s\S]*My study"),
        (STUDY_TOML.encode("utf-16"), "invalid-encoding", "study.toml"),
        ("structures = " + "[" * 5000, "nesting-too-deep", "study.toml"),
        ("#" * (2 << 20), "file-too-large", "1 MiB"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_unparsable_study_file_is_rejected(tmp_path, content, code, quoted_value):
    with raises_code(code, match=quoted_value):
        load_study_file(tmp_path, content)


@pytest.mark.parametrize("preset", STRUCTURES_BY_PRESET)
def test_preset_shows_the_actual_defaults(tmp_path, preset):
    study = load_study_file(tmp_path, render_preset_study(preset))
    assert study.structures == STRUCTURES_BY_PRESET[preset]
    assert study.training == Study(task=study.task, structures=study.structures).training
    assert set(study.partial_length_structures) == {"Esophagus", "SpinalCord", "Rectum"} & set(
        study.structures
    )


def test_preset_accepts_replaced_structures(tmp_path):
    text = re.sub(r"(?m)^structures = .*", 'structures = ["Liver"]', render_preset_study("thorax"))
    assert load_study_file(tmp_path, text).id == Study(structures=["Liver"]).id


def test_partial_length_structures_take_the_spelling_and_order_of_structures():
    structures = ("Esophagus", "Heart", "SpinalCord")
    study = Study(structures=structures, partial_length_structures=["spinal cord", "ESOPHAGUS"])
    assert study.partial_length_structures == ("Esophagus", "SpinalCord")
    assert study.id != Study(structures=structures).id
    assert Study(structures=structures).partial_length_structures == ()


@pytest.mark.parametrize(
    ("structure", "patch", "steps"),
    [("Breast_L", (256, 256, 32), 40_000), ("Bladder", (192, 192, 32), 25_000)],
)
def test_paper_recipe_has_the_published_settings(structure, patch, steps):
    study = Study(structures=[structure], recipe="Paper")
    assert (study.plan.network, study.plan.patch, study.plan.dropout) == ("bibnet", patch, 0.5)
    assert study.training.rounds * study.training.local_steps == steps
    assert (study.training.loss, study.experiments.starts) == ("jaccard", 8)


def test_file_overrides_the_recipe_and_round_trips():
    study = Study(structures=["Heart"], recipe="paper", training={"Rounds": 3})
    assert (study.training.rounds, study.training.loss) == (3, "jaccard")
    assert Study.model_validate_json(study.model_dump_json()) == study


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        (["north", "North"], "sites: 'north'"),
        (["all"], "sites: 'all'"),
        (["nort", "b"], "Did you mean `nort`"),
    ],
)
def test_invalid_site_names_are_rejected(sites, message):
    with raises_code("invalid-settings", match=message):
        StudyManifest.from_study(Study(structures=["Heart"], sources=["north"]), sites)


def test_added_key_changes_the_id_only_if_it_changes_behavior(tmp_path, monkeypatch):
    class LaterTraining(TrainingSettings):
        added_steps: Annotated[int, AddedKey(legacy_value=0)] = 10

    class LaterStudy(Study):
        training: LaterTraining = LaterTraining()

    class LaterRun(VersionedRecord):
        study: LaterStudy

    settings = {"structures": ["Heart"], "recipe": "paper"}
    study = Study(**settings)
    text = json.dumps({"format": 1, "study": study.model_dump(mode="json")})
    monkeypatch.setitem(
        TRAITS_BY_TASK["segmentation"].recipes["paper"]["training"], "added_steps", 20
    )

    stored_study = LaterRun.from_json(text, source_path=tmp_path).study
    assert (stored_study.training.added_steps, stored_study.id) == (0, study.id)
    assert LaterStudy(**settings, training={"added_steps": 0}) == stored_study
    assert LaterStudy(**settings).training.added_steps == 20
    assert LaterStudy(**settings).id != study.id
