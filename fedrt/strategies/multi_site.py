"""All sites train one model for each fold, by FedAvg."""

from fedrt.shared.config.registry import StrategyTraits
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import Arm, TrainingSchedule, get_fold_numbers

TRAITS = StrategyTraits(
    priority=1,
    color="#0072B2",
    description="One model that all sites trained together, each on its own patients.",
    is_default=True,
    is_fine_tune_start=True,
    is_federated_reference=True,
)


def build_arms(manifest: StudyManifest) -> list[Arm]:
    return [
        Arm(
            variant=StrategyVariant(base="multi-site"),
            trainers=manifest.training_sites,
            scorers=manifest.sites,
            fold=fold,
            schedule=TrainingSchedule.from_study(manifest.study),
        )
        for fold in get_fold_numbers(manifest.study)
    ]
