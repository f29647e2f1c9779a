"""The stored results of a finished run, from which its tables and report are generated."""

from typing import Annotated

from pydantic import Field

from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.records import AddedKey, Record, VersionedRecord, serialize_as
from fedrt.shared.schema.messages import EnrolledSite, RankingBasis, TrainedRound
from fedrt.shared.schema.summaries import SiteSummary

RESULTS_FILE = "results.json"


class TrainingCounters(Record):
    """One site's cumulative training work in one arm."""

    n_patients: int = 0
    n_validation_patients: int = 0
    steps: int = 0
    samples: int = 0

    def accumulate(self, increment: TrainingCounters | TrainedRound | None) -> TrainingCounters:
        """Return a copy with the steps and samples of `increment` added."""
        if increment is None:
            return self
        return TrainingCounters(
            n_patients=increment.n_patients,
            n_validation_patients=increment.n_validation_patients,
            steps=self.steps + increment.steps,
            samples=self.samples + increment.samples,
        )


class TrialRecord(Record):
    """One hyperparameter trial of an arm."""

    init_index: Annotated[int, serialize_as("draw")]
    learning_rate: float
    rounds_done: int
    won: bool


class ArmRecord(VersionedRecord):
    id: str  # also the model's path under models/
    strategy: str
    fold: int | None  # from 1; None where the model trained on every fold
    rounds_done: int = 0
    counters_by_site: Annotated[dict[str, TrainingCounters], serialize_as("efforts")] = Field(
        default_factory=dict
    )
    losses: dict[int, float] = Field(default_factory=dict)  # by round, where any was released
    validation: dict[int, float] = Field(default_factory=dict)  # likewise
    chosen_round: int | None = None  # set once training is over
    scored: bool = False
    seed_index: Annotated[int, serialize_as("replicate")] = 1
    scorers: tuple[str, ...] = ()
    trials: tuple[TrialRecord, ...] = ()  # where several ran; the fields above are the best one's
    stage: str = ""  # of the chosen model
    chosen_on: RankingBasis | None = None
    collapsed: tuple[str, ...] = ()  # structures that caused recall retraining; counters include it

    @property
    def best_round(self) -> int:
        """The latest round with the best validation score, or the last round if there is none."""
        rounds_by_score = sorted(
            self.validation, key=lambda round_number: (self.validation[round_number], round_number)
        )
        return rounds_by_score[-1] if rounds_by_score else self.rounds_done


class StudyResults(VersionedRecord):
    version: str
    manifest: Annotated[StudyManifest, serialize_as("charter")]
    split: bool  # the sites are one cohort, partitioned by patient
    dropped: tuple[str, ...]  # sites that the coordinator removed from the run
    plan: Plan
    sites: dict[str, EnrolledSite]
    arms: tuple[ArmRecord, ...]
    summaries: dict[str, SiteSummary]  # by site; none for a dropped one
    # The reason for each strategy that was not run.
    omitted_strategies: Annotated[dict[str, str], AddedKey(legacy_value={})] = Field(
        default_factory=dict
    )
