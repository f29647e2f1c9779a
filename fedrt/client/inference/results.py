"""The results of `predict` and `evaluate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedrt.shared.schema.summaries import MetricSpec


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The outcome of `predict` for one scan."""

    patient: str
    label: str  # distinguishes the scans of one patient
    files: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()
    error: str | None = None  # the reason that no file was written

    @property
    def name(self) -> str:
        return f"{self.patient} {self.label}".strip()


class EvaluationRow(NamedTuple):
    """A row of an evaluation's scores.csv."""

    strategy: str
    structure: str
    metric: str
    n_patients: int
    mean: float
    sd: float | None
    median: float
    model: str


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The files and the summary that `evaluate` produces."""

    scores: Path  # scores.csv
    cases: Path  # cases.csv, with each patient's scores
    left_out: Path  # left_out.csv
    rows: tuple[EvaluationRow, ...]
    metrics: tuple[MetricSpec, ...]
    n_left_out: int  # scans
    n_known: int  # patients of the model's run, each scored only by the folds that held them out
