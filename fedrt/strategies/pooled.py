"""Centralized training on all patients: the upper bound for `multi-site`. Simulation only."""

from dataclasses import replace

from fedrt.shared.config.registry import StrategyTraits
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import POOLED_SITE, Arm, TrainingSchedule, get_fold_numbers

TRAITS = StrategyTraits(
    color="#333333",
    description="One model trained on pooled patients. Simulation only, so never recommended.",
    is_simulation_only=True,
)


def build_arms(manifest: StudyManifest) -> list[Arm]:
    # As many steps as one site, and as many samples as all of them.
    schedule = replace(
        TrainingSchedule.from_study(manifest.study), accumulation_steps=len(manifest.training_sites)
    )
    return [
        Arm(
            variant=StrategyVariant(base="pooled"),
            trainers=(POOLED_SITE,),
            scorers=manifest.sites,
            fold=fold,
            schedule=schedule,
        )
        for fold in get_fold_numbers(manifest.study)
    ]
