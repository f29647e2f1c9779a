"""The source sites train a model, and all other sites use it unchanged."""

from fedrt.shared.config.registry import StrategyTraits
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import Arm, TrainingSchedule, get_fold_numbers

TRAITS = StrategyTraits(
    priority=3,
    color="#D55E00",
    description="The model of {sources}, used unchanged.",
    is_external=True,
    needs_sources=True,
    is_fine_tune_start=True,
    is_source_reference=True,
)


def build_arms(manifest: StudyManifest) -> list[Arm]:
    return [
        Arm(
            variant=StrategyVariant(base="source"),
            trainers=manifest.source_sites,
            scorers=manifest.sites,
            fold=fold,
            schedule=TrainingSchedule.from_study(manifest.study),
        )
        for fold in get_fold_numbers(manifest.study)
    ]
