"""Timed single-site training with the production trainer."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from timing import read_clock_s

from fedrt.client.dataset.cohort import compute_typical_geometry
from fedrt.client.tasks import create_task
from fedrt.client.training.trainer import Trainer
from fedrt.server.orchestration.planning import derive_plan
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.schema.messages import EnrolledSite
from fedrt.strategies import build_study_arms

ROUND_STEPS = 100  # each round ends with a checkpoint, which is timed
TIME_RESERVE_FRACTION = 0.02  # of a time limit


class SingleSiteBenchmark:
    def __init__(self, study, training_cases, test_cases, device, directory):
        """Preprocess the cases, one per patient, under `directory`."""
        geometry = compute_typical_geometry(training_cases)
        site = EnrolledSite(n_patients=1, n_scans=1, geometry=geometry, hardware=device.hardware)
        self.task = create_task(study, derive_plan(study, [site]), device)
        self._directory = directory
        self._arm = next(
            iter(build_study_arms(StudyManifest(study=study, sites=["site"])).values())
        )
        self._patients = [[self._preprocess_case(case)] for case in training_cases]
        self.test_cases = [self._preprocess_case(case) for case in test_cases]

    def train_and_score(self, steps, *, time_limit_s=None):
        """Return the duration of a complete training in seconds, and its scores."""
        *_, (elapsed_s, network) = self.iter_rounds(steps, time_limit_s=time_limit_s)
        return elapsed_s, self.score_networks([network])

    def iter_rounds(self, steps, *, time_limit_s=None):
        """Yield the elapsed training seconds and the network after each round.

        With `time_limit_s`, adapt the schedule length so that training ends within the limit.
        """
        torch_device, elapsed_s = self.task.device.torch_device, 0
        trainer = Trainer(
            self.task, "site", Path(tempfile.mkdtemp(dir=self._directory)), lambda: None
        )
        for round_number in itertools.count(1):
            schedule = replace(self._arm.schedule, steps=steps, local_steps=ROUND_STEPS)
            start_s = read_clock_s(torch_device)
            weights, _ = trainer.train_round(
                replace(self._arm, schedule=schedule), round_number, {}, self._patients
            )
            elapsed_s += read_clock_s(torch_device) - start_s
            yield elapsed_s, trainer.load_network(weights)
            completed_steps = round_number * ROUND_STEPS
            if time_limit_s and completed_steps < steps:
                steps = int(
                    completed_steps / elapsed_s * time_limit_s * (1 - TIME_RESERVE_FRACTION)
                )
            if completed_steps >= steps:
                return

    def score_networks(self, networks):
        """Return each metric, averaged over structures and then over test patients."""
        return _average_metrics(
            [
                _average_metrics(self.task.score_case(networks, case).values())
                for case in self.test_cases
            ]
        )

    def _preprocess_case(self, case):
        case_directory = self._directory / str(self.task.plan.spacing_mm) / case.patient
        if not case_directory.exists():
            case_directory.mkdir(parents=True)
            self.task.preprocess_case(case, [], case_directory)
        return self.task.load_preprocessed_case(case_directory)


def _average_metrics(rows):
    """Average the metrics that every row has."""
    return {name: fmean(row[name] for row in rows) for name in set.intersection(*map(set, rows))}
