"""Adds a strategy module and a task package to a copy of fedrt, and runs a study with them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fedrt
from tests.simulations.hospitals import read_csv_rows, write_tiny_sites

STRATEGY = '''
"""Each site trains together with the next one."""

from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import Arm, TrainingSchedule, get_fold_numbers


def build_arms(manifest):
    sites = manifest.training_sites
    return [
        Arm(
            variant=StrategyVariant(base="with-neighbor"),
            owner=site,
            trainers=(site, neighbor),
            scorers=(site,),
            fold=fold,
            schedule=TrainingSchedule.from_study(manifest.study),
        )
        for fold in get_fold_numbers(manifest.study)
        for site, neighbor in zip(sites, (*sites[1:], sites[0]))
    ]
'''

DEFAULTS = """
has_structures = false
networks = ["filter"]
recipes.fast.training = { rounds = 3, local_steps = 20, optimiser = "adam" }
"""

TASK = '''
"""Removes noise from a scan."""

import numpy as np
import torch

from fedrt.client.training.task import PredictedArrays, Task
from fedrt.shared.config.study import ALL
from fedrt.shared.schema.summaries import MetricSpec


def add_noise(image, rng):
    return image + torch.tensor(rng.normal(0, 0.5, image.shape), dtype=torch.float32)


class NoiseRemoval(Task):
    metrics = (MetricSpec(name="residue", title="Residue", unit="HU", better="lower", step=1),)

    def build_network(self):
        return torch.nn.Conv3d(1, 1, 3, padding=1)

    def preprocess_case(self, case, sibling_cases, output_directory):
        np.save(output_directory / "scan.npy", np.float32(case.scan.read_hu() / 1000))

    def load_preprocessed_case(self, case_directory):
        return torch.from_numpy(np.load(case_directory / "scan.npy"))[None, None]

    def sample_batch(self, patients, batch_size, rng):
        image = patients[rng.integers(len(patients))][0]
        return add_noise(image, rng), image

    def compute_loss(self, network, batch, arm, rng):
        noisy_image, image = batch
        return (network(noisy_image) - image).abs().mean()

    def compute_validation_scores(self, network, case):
        return {ALL: -self.score_case([network], case)[ALL]["residue"]}

    def score_case(self, networks, case):
        output = networks[0](add_noise(case, np.random.default_rng(0)))
        return {ALL: {"residue": 1000 * (output - case).abs().mean().item()}}

    def render_previews(self, networks, case):
        return []

    def predict_case(self, networks, case):
        return PredictedArrays()


TASK = NoiseRemoval
'''

# The coordinator's code runs first, and must import no client module.
SCRIPT = """
import sys
import fedrt, fedrt.server.app
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.strategies import build_study_arms

strategies = ["Multi-Site", "With Neighbor"]
study = Study.model_validate({"task": "NoiseRemoval", "strategies": strategies, "folds": 2})
build_study_arms(StudyManifest.from_study(study, ["a", "b"]))
assert not [name for name in sys.modules if name.startswith(("torch", "fedrt.client"))]
fedrt.simulate(study, {site: site for site in ("north", "south", "west")}, out="run")
"""


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(fedrt.__file__).parent, directory / "fedrt")
    (package / "strategies/with_neighbor.py").write_text(STRATEGY)
    (task_directory := package / "client/tasks/noise_removal").mkdir()
    (task_directory / "task.py").write_text(TASK)
    (task_directory / "defaults.toml").write_text(DEFAULTS)
    write_tiny_sites(directory, north=5, south=5, west=5)
    environment = os.environ | {"PYTHONPATH": str(directory)}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=directory, env=environment, check=True)
    return directory / "run"


def test_strategy_module_is_trained_compared_and_described(run_directory):
    assert (run_directory / "models/with-neighbor/west/fold-2.safetensors").exists()
    comparisons = {
        (row["strategy"], row["reference"], row["family"])
        for row in read_csv_rows(run_directory / "verdicts.csv")
    }
    assert ("with-neighbor", "multi-site", "advice") in comparisons
    assert (
        "Each site trains together with the next one."
        in (run_directory / "report.html").read_text()
    )


def test_task_package_trains_with_its_defaults_and_metric(run_directory):
    totals = [row for row in read_csv_rows(run_directory / "scores.csv") if row["site"] == "all"]
    assert {(row["metric"], row["n_patients"]) for row in totals} == {("residue", "15")}
    assert max(float(row["mean"]) for row in totals) < 200  # of the 400 HU that were added
    assert "3 rounds of 20 steps" in (run_directory / "models/multi-site/model-card.md").read_text()
