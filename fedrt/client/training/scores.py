"""Per-patient scores, which never leave the site."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from fedrt.shared.filesystem import PRIVATE_FILE_MODE, write_csv
from fedrt.shared.records import VersionedRecord
from fedrt.shared.schema.summaries import StrategyVariant

Scores = dict[str, dict[str, float]]  # by structure, then metric
PatientScores = dict[str, Scores]


class ArmScores(VersionedRecord):
    scans: dict[str, dict[str, Scores]]  # by patient, then scan


@dataclass(frozen=True)
class ScoreSeries:
    """One strategy variant's per-patient scores, for each seed."""

    variant: StrategyVariant
    scores_by_seed: list[PatientScores]

    @property
    def mean_scores_by_patient(self) -> PatientScores:
        return {
            patient: average_scores(seed_scores[patient] for seed_scores in self.scores_by_seed)
            for patient in self.scores_by_seed[0]
        }


def average_scores(repeated_scores: Iterable[Scores]) -> Scores:
    """Average each score over the scans or seeds that have it."""
    rows: dict[str, list[dict[str, float]]] = {}
    for scores in repeated_scores:
        for structure, values in scores.items():
            rows.setdefault(structure, []).append(values)
    return {structure: average_by_metric(values) for structure, values in rows.items()}


def average_by_metric(rows: list[dict[str, float]]) -> dict[str, float]:
    metrics = dict.fromkeys(metric for row in rows for metric in row)
    return {metric: fmean([row[metric] for row in rows if metric in row]) for metric in metrics}


def write_cases_csv(path: Path, scores_by_strategy: Mapping[str, PatientScores]) -> None:
    write_csv(
        path,
        ("patient", "strategy", "structure", "metric", "value"),
        (
            (patient, strategy, structure, metric, value)
            for strategy, patients in scores_by_strategy.items()
            for patient in sorted(patients)
            for structure, values in patients[patient].items()
            for metric, value in values.items()
        ),
        mode=PRIVATE_FILE_MODE,
    )
