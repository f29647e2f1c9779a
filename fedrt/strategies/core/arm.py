"""An arm, which is one model to train, and its training schedule."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from fedrt import __version__
from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import ALL, Study, StudyManifest
from fedrt.shared.filesystem import encode_file_name
from fedrt.shared.model.file import ModelProvenance
from fedrt.shared.schema.summaries import StrategyVariant

POOLED_SITE = ALL  # the trainer that holds every site's patients; no real site may take this name
VALIDATION_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class TrainingSchedule:
    """The steps, batch size and learning rate of each training site in an arm."""

    steps: int
    local_steps: int
    batch_size: int
    learning_rate: float
    accumulation_steps: int = 1  # batches per optimizer step
    halving_rounds: tuple[int, ...] = ()  # rounds after which trials are compared

    @classmethod
    def from_study(cls, study: Study) -> Self:
        """Build the schedule that all sites and from-scratch arms share, for a fair comparison."""
        training = study.training
        return cls(
            steps=training.rounds * training.local_steps,
            local_steps=training.local_steps,
            batch_size=training.batch_size,
            learning_rate=training.learning_rate,
        )

    @property
    def rounds(self) -> int:
        return math.ceil(self.steps / self.local_steps)

    @property
    def samples_per_step(self) -> int:
        return self.accumulation_steps * self.batch_size

    def get_round_steps(self, round_number: int) -> range:
        start = (round_number - 1) * self.local_steps
        return range(start, min(start + self.local_steps, self.steps))

    def is_validation_round(self, round_number: int) -> bool:
        interval = max(1, math.ceil(self.rounds / VALIDATION_COUNT))
        return round_number in self.halving_rounds or (self.rounds - round_number) % interval == 0


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One model to train: by which sites, from which weights, and where it is scored."""

    variant: StrategyVariant
    owner: str = ""  # distinguishes a strategy's models for different sites
    fold: int | None  # the fold held out and scored; None: trainers use all, scorers score all
    trainers: tuple[str, ...]
    scorers: tuple[str, ...]
    schedule: TrainingSchedule
    is_local: bool = False  # the weights stay at the one site that trains them
    parent_arm: Arm | None = None  # None: from seeded initial weights
    full_data_sites: tuple[str, ...] = ()  # trainers that `experiments.sizes` does not reduce
    seed_index: int = 1  # which seed, or which repeat of a size

    # An arm is trained in one or more stages, each of them an Arm again: see stages.py.
    stage: str = ""
    init_index: int = 0  # which of several initializations
    previous_stage: Arm | None = None  # the stage whose final weights this one continues from
    loss: str | None = None  # overrides `training.loss`

    def __post_init__(self) -> None:
        if self.parent_arm and self.schedule.steps and not self.is_local:
            raise ValueError(f"{self.id}: only a local arm can train from `parent_arm`.")

    @property
    def strategy(self) -> str:
        """The strategy's name in the result tables."""
        return self.variant.name

    @property
    def model_id(self) -> str:
        """The model's path under models/. The models in one directory form an ensemble."""
        name = f"fold-{self.fold}" if self.fold else "all-patients"
        seed = f"-seed-{self.seed_index}" if self.seed_index > 1 else ""
        return "/".join(
            encode_file_name(part) for part in (self.strategy, self.owner, name + seed) if part
        )

    @property
    def id(self) -> str:
        return f"{self.model_id}/{self.stage}" if self.stage else self.model_id

    def get_training_sites(self, manifest: StudyManifest) -> tuple[str, ...]:
        """Return the sites whose patients train the arm, which differ from a pooled trainer."""
        return manifest.training_sites if self.trainers == (POOLED_SITE,) else self.trainers

    def build_provenance(
        self,
        run_id: str,
        manifest: StudyManifest,
        plan: Plan,
        round_number: int,
        absent_trainers: Collection[str],
    ) -> ModelProvenance:
        return ModelProvenance(
            version=__version__,
            run=run_id,
            study=manifest.study,
            plan=plan,
            arm=self.model_id,
            strategy=self.strategy,
            stage=self.stage,
            round=round_number,
            held_out_fold_by_site={
                site: fold
                for site, fold in self._get_held_out_fold_by_site(manifest).items()
                if site not in absent_trainers
            },
            scorers=self.scorers,
            phantoms=manifest.phantoms,
        )

    def _get_held_out_fold_by_site(self, manifest: StudyManifest) -> dict[str, int | None]:
        inherited = self.parent_arm._get_held_out_fold_by_site(manifest) if self.parent_arm else {}
        return dict.fromkeys(self.get_training_sites(manifest), self.fold) | inherited


def get_fold_numbers(study: Study) -> range:
    return range(1, study.folds + 1)
