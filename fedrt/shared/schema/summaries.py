"""The summary statistics that a site may release. A value that its policy withholds is None."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from fedrt.shared.records import AddedKey, Record

MIN_PATIENTS_FOR_QUARTILES = 11  # with 5 patients, quartiles, mean and SD reveal every score
MAX_FLOAT_MAGNITUDE = 1e39  # exceeds the float32 range, yet its fourth power is finite

BoundedString = Annotated[str, Field(max_length=128)]
BoundedCount = Annotated[int, Field(ge=0, le=10**9)]
BoundedFloat = Annotated[float, Field(ge=-MAX_FLOAT_MAGNITUDE, le=MAX_FLOAT_MAGNITUDE)]
BoundedNonNegativeFloat = Annotated[float, Field(ge=0, le=MAX_FLOAT_MAGNITUDE)]
BoundedPositiveFloat = Annotated[float, Field(ge=1 / MAX_FLOAT_MAGNITUDE, le=MAX_FLOAT_MAGNITUDE)]


class StrategyVariant(Record):
    """A strategy as the tables name it, optionally under one experimental condition."""

    base: str  # the strategy, or a task's baseline
    size: int | None = None  # at most this many training patients at each site
    subgroup: str | None = None  # scored on these scans only
    specific: bool = False  # and trained on them only
    origin: str | None = None  # the site whose local model is scored at the other sites

    @property
    def name(self) -> str:
        if self.subgroup:
            return f"{self.base}@{self.subgroup}" + ("-only" if self.specific else "")
        if self.origin:
            return f"{self.base}@from-{self.origin}"
        return f"{self.base}@{self.size}" if self.size else self.base

    @property
    def is_base_strategy(self) -> bool:
        return self.name == self.base


class MetricSpec(Record):
    """A metric's metadata, sent so that the coordinator needs no task code."""

    name: BoundedString  # in the tables: "hd95"
    title: BoundedString  # for display: "HD95"
    unit: BoundedString  # "mm"; empty for a ratio
    better: Literal["higher", "lower", "zero"]
    step: BoundedPositiveFloat  # medians and quartiles are released as multiples of this
    margin: BoundedPositiveFloat | None = None  # the non-inferiority margin
    geometric: bool = False  # whether to report the geometric mean too

    def to_cost(self, score: float) -> float:
        """Map `score` to a scale on which lower is better."""
        return {"higher": -score, "lower": score, "zero": abs(score)}[self.better]


class Moments(Record):
    n_patients: int = Field(ge=1, le=10**9)
    mean: BoundedFloat
    sd: BoundedNonNegativeFloat  # with n - 1; 0 for one patient
    # With several seeds or repeats: the mean under each. A patient's value is its mean over them.
    by_seed: tuple[BoundedFloat, ...] = Field(default=(), max_length=20)
    rounding: BoundedNonNegativeFloat = 0.0  # the largest rounding error of any of the means


class Quartiles(Record):
    q1: BoundedFloat
    median: BoundedFloat
    q3: BoundedFloat


class SignedRankStatistics(Record):
    """Wilcoxon's test at one site, and the sums that a stratified test needs."""

    n_nonzero: BoundedCount
    signed_sum: BoundedFloat  # of the midranks of the absolute differences
    square_sum: BoundedNonNegativeFloat
    p: float = Field(ge=0, le=1)  # two-tailed


class FoldSummary(Record):
    """The variation of a paired difference between folds: their means, or less for small folds."""

    fold_count: int = Field(ge=1, le=20)  # of the folds that have a scored patient
    patient_counts: tuple[Annotated[int, Field(ge=1, le=10**9)], ...] = Field(
        default=(), max_length=20
    )
    means: tuple[BoundedFloat, ...] = Field(default=(), max_length=20)  # of all folds, or none
    standard_error: BoundedNonNegativeFloat | None = None  # in place of `means`, rounded up


def compute_jackknife_error(patient_counts: Sequence[int], fold_means: Sequence[float]) -> float:
    """Compute the leave-one-fold-out standard error of the mean over all patients."""
    total_count, mean = sum(patient_counts), fmean(fold_means, patient_counts)
    shifts = (
        count * (fold_mean - mean) / (total_count - count)
        for count, fold_mean in zip(patient_counts, fold_means, strict=True)
    )
    return math.hypot(*shifts) * math.sqrt(1 - 1 / len(fold_means))


class ScoreSummary(Record):
    strategy: BoundedString
    structure: BoundedString
    metric: BoundedString
    moments: Moments | None = None
    quartiles: Quartiles | None = None
    logs: Moments | None = None  # of natural logarithms, for a geometric mean


class PairedDifferenceSummary(Record):
    """Per-patient differences: `strategy_a` minus `strategy_b`, in the study's order."""

    strategy_a: BoundedString
    strategy_b: BoundedString
    structure: BoundedString
    metric: BoundedString
    moments: Moments | None = None
    ranks: SignedRankStatistics | None = None
    folds: Annotated[FoldSummary | None, AddedKey(legacy_value=None)] = None  # primary metric only


class SiteSummary(Record):
    metrics: tuple[MetricSpec, ...] = Field(min_length=1, max_length=32)  # the first is the primary
    scores: tuple[ScoreSummary, ...]
    pairs: tuple[PairedDifferenceSummary, ...]
    variants: tuple[StrategyVariant, ...] = ()  # defines each strategy name above
    # Contour volumes, by structure.
    volumes_cm3: dict[BoundedString, Moments | None] = Field(default_factory=dict)
