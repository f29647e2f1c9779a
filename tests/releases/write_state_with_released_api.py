"""Write runs, models and deployment state to the working directory, with a released fedrt.

PYTHONPATH holds 0.1.0 or 0.2.0, so every `fedrt` and `tests` name below is that release's
internal name. Never rename one to follow the current tree, and import nothing from that tree.
"""

import contextlib
import os
from pathlib import Path
from unittest.mock import patch

from fedrt.client.learning.trainer import Trainer
from fedrt.client.settings import SiteSettings
from fedrt.shared.study import Charter
from fedrt.simulations.rehearsal import await_results
from fedrt.simulations.stage import Stage, write_settings
from typer.testing import CliRunner

import fedrt
from fedrt.cli.app import app
from fedrt.shared.errors import FedrtError
from tests.client.tasks.cbct_to_ct import sites as cbct_sites
from tests.simulations import hospitals


def run_command(*arguments):
    """Run a CLI command in this process, which saves an interpreter's start-up time."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def write_simulated_runs(directory, study, sites):
    """Write a finished run, its predictions, and a run that fails in round 3 of one arm."""
    write_settings(directory / "study.toml", study)
    hospitals.run(study, sites, directory / "finished")
    model = directory / "finished/models/multi-site"
    options = ("--out", directory / "predicted", "--device", "cpu")
    run_command("predict", model, sites["north"], *options)
    train = Trainer.train

    def train_until_round_3(trainer, arm, round_number, *arguments):
        if round_number == 3:
            raise RuntimeError("The run is interrupted on purpose.")
        return train(trainer, arm, round_number, *arguments)

    with patch.object(Trainer, "train", train_until_round_3), contextlib.suppress(FedrtError):
        hospitals.run(study, sites, directory / "interrupted")


def interrupt_after_first_round(status):
    if any(arm.rounds_done for arm in status.arms):
        raise InterruptedError


def write_deployment(directory, study, sites):
    """Write a coordinator and its sites, stopped during an approved study."""
    with Stage(directory) as stage, contextlib.suppress(InterruptedError):
        stage.fedrt = run_command
        stage.set_up_server()
        stage.start_server()
        for site_name, data_directory in sites.items():
            stage.set_up_site(site_name, SiteSettings.of(data_directory).on("cpu", 1))
            stage.start_site(site_name)
        order = stage.start_study(Charter(study=study, sites=list(sites)), stage.root / "run")
        await_results(stage, order, interrupt_after_first_round)


def main():
    assert fedrt.__file__.startswith(os.environ["PYTHONPATH"].split(os.pathsep)[0])
    segmentation, synthesis = Path("segmentation"), Path("cbct-to-ct")

    study = hospitals.tiny_study(training={"rounds": 3, "local_steps": 12})
    sites = hospitals.write_sites(segmentation / "data", north=6, south=6)
    write_simulated_runs(segmentation, study, sites)

    # One site, because each site process imports torch. The study outlasts the status polling.
    training = {"rounds": 10, "local_steps": 8}
    study = hospitals.tiny_study(strategies=["multi-site"], training=training)
    write_deployment(segmentation / "deployed", study, {"north": sites["north"]})

    training = {"rounds": 3, "local_steps": 2, "batch_size": 2}
    study = cbct_sites.tiny_study(strategies=["multi-site"], training=training)
    write_simulated_runs(synthesis, study, cbct_sites.write_sites(synthesis / "data", north=6))


if __name__ == "__main__":
    main()
