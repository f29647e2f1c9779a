"""Each site tunes all layers of a shared model that has not seen the same test fold."""

from dataclasses import replace

from fedrt.shared.config.registry import StrategyTraits
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies import build_strategy_arms
from fedrt.strategies.core.arm import Arm, TrainingSchedule, get_fold_numbers

TRAITS = StrategyTraits(
    priority=6,
    color="#CC79A7",
    description="The {start} model, trained further on the patients of this site.",
    is_default=True,
    is_fine_tuned=True,
)


def build_arms(manifest: StudyManifest) -> list[Arm]:
    study, base_schedule = manifest.study, TrainingSchedule.from_study(manifest.study)
    schedule = replace(
        base_schedule,
        steps=max(1, round(base_schedule.steps * study.fine_tune.step_share)),
        learning_rate=base_schedule.learning_rate * study.fine_tune.rate_share,
    )
    parent_arms = build_strategy_arms(study.fine_tune.start, manifest)
    return [
        Arm(
            variant=StrategyVariant(base="fine-tune"),
            owner=site,
            trainers=(site,),
            scorers=(site,),
            fold=fold,
            schedule=schedule,
            is_local=True,
            parent_arm=next(
                arm for arm in parent_arms if site in arm.scorers and arm.fold in (fold, None)
            ),
        )
        for fold in get_fold_numbers(study)
        for site in manifest.target_sites
    ]
