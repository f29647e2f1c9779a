"""The results of a site's request handlers, before egress applies the release policy."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedrt.client.training.scores import ScoreSeries
from fedrt.shared.config.study import Study
from fedrt.shared.model.weights import Weights
from fedrt.shared.schema.messages import EnrolledSite, RankingBasis
from fedrt.shared.schema.summaries import MetricSpec


@dataclass(frozen=True)
class EnrollmentOutcome:
    reply: EnrolledSite  # without `subgroups`, which egress selects
    patient_count_by_subgroup: dict[str, int]  # training patients, minimum over folds


@dataclass(frozen=True)
class InitialWeightsOutcome:
    """Weights that derive only from the seed, and so from no patient data."""

    weights: Weights


@dataclass(frozen=True)
class TrainingOutcome:
    """The result of one round. The defaults mean that the site skipped it."""

    patient_count: int = 0
    validation_patient_count: int = 0
    step_count: int = 0
    sample_count: int = 0
    loss: float | None = 0.0  # None if training diverged
    update: Weights | None = None  # None in a local arm


@dataclass(frozen=True)
class ValidationOutcome:
    scores: list[float]  # one for each patient


@dataclass(frozen=True)
class RankingOutcome:
    costs: list[float]  # of each trial; lower is better
    basis: RankingBasis


@dataclass(frozen=True)
class DetectionOutcome:
    detected_by_structure: dict[str, bool]


@dataclass(frozen=True)
class LocalModelOutcome:
    weights: Weights


class ScanKind(NamedTuple):
    subgroups: frozenset[str]
    structures: Collection[str]  # contoured in the scan


@dataclass(frozen=True)
class StudyScores:
    study: Study
    metrics: tuple[MetricSpec, ...]
    series: list[ScoreSeries]
    volumes_cm3: list[dict[str, float]]  # for each patient, by structure
    scan_kinds_by_patient: Mapping[str, Sequence[ScanKind]]
    fold_by_patient: Mapping[str, int] = field(default_factory=dict)  # the test fold, if known


Outcome = (
    EnrollmentOutcome
    | InitialWeightsOutcome
    | TrainingOutcome
    | ValidationOutcome
    | RankingOutcome
    | DetectionOutcome
    | LocalModelOutcome
    | StudyScores
    | None
)
