"""The requests that a coordinator sends, and the replies of a site.

A request names its run and arm. The site derives the rest from the manifest that it approved, so a
request cannot select patients. Weights accompany a message as one packed array. Every request is
idempotent.
"""

from typing import Annotated, Literal

from pydantic import Field

from fedrt.shared.config.plan import GeometrySummary, HardwareSummary, NetworkSignature, Plan
from fedrt.shared.config.study import MAX_SITES, MAX_STRUCTURES, StudyManifest
from fedrt.shared.errors import ErrorCode
from fedrt.shared.records import AddedKey, Record, serialize_as
from fedrt.shared.schema.summaries import BoundedCount, BoundedFloat, BoundedString, SiteSummary

RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
ArmId = Annotated[str, Field(max_length=2048)]
RankingBasis = Literal["validation", "training loss", "order"]  # in order of preference
SiteName = Annotated[str, Field(max_length=64)]
VersionString = Annotated[str, Field(max_length=32)]


class EnrollSite(Record):
    """Join the run, and freeze the cohort."""

    kind: Literal["enrol"] = "enrol"
    run: RunId
    version: VersionString
    manifest: Annotated[StudyManifest, serialize_as("charter")]
    site: SiteName  # the receiver's name in the manifest


class PrepareCohort(Record):
    """Preprocess the cohort onto the plan's grid."""

    kind: Literal["prepare"] = "prepare"
    run: RunId
    plan: Plan


class InitializeWeights(Record):
    """Return the seeded initial weights."""

    kind: Literal["initialise"] = "initialise"
    run: RunId
    arm: ArmId


class TrainRound(Record):
    """Train one round from the attached weights or, in a local arm, the site's checkpoint."""

    kind: Literal["train"] = "train"
    run: RunId
    arm: ArmId
    round: BoundedCount  # from 1
    # Set if fewer sites train than the manifest lists. It can only make a site refuse.
    patient_count_by_trainer: dict[SiteName, BoundedCount] | None = Field(
        default=None, max_length=MAX_SITES
    )


class ValidateModel(Record):
    """Score the model of `round` on the validation patients."""

    kind: Literal["validate"] = "validate"
    run: RunId
    arm: ArmId
    round: BoundedCount


class RankTrials(Record):
    """Rank the trials of a local arm by validation score after `round`. No score leaves."""

    kind: Literal["rank"] = "rank"
    run: RunId
    trials: tuple[ArmId, ...] = Field(min_length=1, max_length=1024)
    round: BoundedCount


class DetectStructures(Record):
    """Report which structures the last round's model detects in any training patient."""

    kind: Literal["inspect"] = "inspect"
    run: RunId
    arm: ArmId
    round: BoundedCount


class ScoreModel(Record):
    """Store the model of `round` as the arm's result, and score it on the test patients."""

    kind: Literal["score"] = "score"
    run: RunId
    arm: ArmId
    round: BoundedCount
    # Sites that the manifest lists as trainers of the model, but that contributed no update.
    absent_trainers: tuple[SiteName, ...] = Field(default=(), max_length=MAX_SITES)


class SummarizeScores(Record):
    """Return the summary statistics, once every arm outside `omitted_strategies` is scored."""

    kind: Literal["summarise"] = "summarise"
    run: RunId
    omitted_strategies: tuple[BoundedString, ...] = Field(default=(), max_length=2048)


class ReleaseTerms(Record):
    """The part of a site's policy that decides which shared models it trains."""

    can_train_alone: bool
    # Limited to the models for which the manifest lists no other trainer.
    can_train_alone_if_planned: bool = False
    min_patients: BoundedCount


class EnrolledSite(Record):
    kind: Literal["enrolled"] = "enrolled"
    n_patients: int = Field(ge=1, le=10**9)
    n_scans: BoundedCount
    # The study's structures that are contoured at this site.
    structures: tuple[BoundedString, ...] = Field(default=(), max_length=MAX_STRUCTURES)
    subgroups: tuple[BoundedString, ...] = Field(default=(), max_length=4)
    geometry: GeometrySummary | None  # None from a site that is only scored
    hardware: HardwareSummary
    # Set if the study names a custom network.
    network_signature: Annotated[NetworkSignature | None, serialize_as("network")] = None
    release_terms: Annotated[ReleaseTerms | None, AddedKey(legacy_value=None)] = None
    # By held-out fold, where 0 is none. Validation patients are not counted.
    training_patient_counts: Annotated[dict[int, BoundedCount], AddedKey(legacy_value={})] = Field(
        default_factory=dict, max_length=64
    )

    def get_training_patient_count(self, fold: int | None) -> int:
        return self.training_patient_counts.get(fold or 0, 0)


class DoneReply(Record):
    """An acknowledgement, optionally with weights."""

    kind: Literal["done"] = "done"


class TrainedRound(Record):
    kind: Literal["trained"] = "trained"
    n_patients: BoundedCount  # the site's aggregation weight; 0 if its subgroup is too small
    n_validation_patients: BoundedCount
    steps: BoundedCount
    samples: BoundedCount
    is_finite: Annotated[bool, serialize_as("finite")]  # whether the loss and all weights are
    loss: BoundedFloat | None


class ValidatedModel(Record):
    kind: Literal["validated"] = "validated"
    n_patients: BoundedCount
    score: BoundedFloat | None  # higher is better


class RankedTrials(Record):
    kind: Literal["ranked"] = "ranked"
    order: tuple[BoundedCount, ...] = Field(max_length=1024)  # indices into `trials`, best first
    basis: RankingBasis


class DetectedStructures(Record):
    kind: Literal["inspected"] = "inspected"
    detected_by_structure: Annotated[dict[BoundedString, bool], serialize_as("found")] = Field(
        max_length=MAX_STRUCTURES
    )


class SummarizedScores(Record):
    kind: Literal["summarised"] = "summarised"
    summary: SiteSummary


class ErrorReply(Record):
    kind: Literal["failed"] = "failed"
    code: ErrorCode


Request = (
    EnrollSite
    | PrepareCohort
    | InitializeWeights
    | TrainRound
    | ValidateModel
    | RankTrials
    | DetectStructures
    | ScoreModel
    | SummarizeScores
)
Reply = (
    EnrolledSite
    | DoneReply
    | TrainedRound
    | ValidatedModel
    | RankedTrials
    | DetectedStructures
    | SummarizedScores
    | ErrorReply
)
