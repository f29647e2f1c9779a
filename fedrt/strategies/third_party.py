"""All sites but one train a model, which is scored on every patient of the held-out site."""

from fedrt.shared.config.registry import StrategyTraits
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.errors import FedrtError
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import Arm, TrainingSchedule

TRAITS = StrategyTraits(
    priority=2,
    color="#E69F00",
    description="A model that the other sites trained, without any patient of this site.",
    is_default=True,
    is_external=True,
    holds_out_site=True,
    is_fine_tune_start=True,
)


def build_arms(manifest: StudyManifest) -> list[Arm]:
    if len(manifest.training_sites) < 2:
        raise FedrtError(
            "`third-party` holds out one site, so it needs at least two training sites.",
            code="too-few-sites",
            hint="Add a site, or remove it from `strategies`.",
        )
    return [
        Arm(
            variant=StrategyVariant(base="third-party"),
            owner=f"without-{site}",
            trainers=tuple(trainer for trainer in manifest.training_sites if trainer != site),
            scorers=(site,),
            fold=None,
            schedule=TrainingSchedule.from_study(manifest.study),
        )
        for site in manifest.target_sites
    ]
