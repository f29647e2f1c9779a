"""Each site trains a local model for each fold."""

from fedrt.shared.config.registry import StrategyTraits
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import Arm, TrainingSchedule, get_fold_numbers

TRAITS = StrategyTraits(
    priority=5,
    color="#009E73",
    description="A local model, trained only on the patients of this site.",
    is_default=True,
    is_local_reference=True,
)


def build_arms(manifest: StudyManifest) -> list[Arm]:
    return [
        Arm(
            variant=StrategyVariant(base="single-site"),
            owner=site,
            trainers=(site,),
            scorers=(site,),
            fold=fold,
            schedule=TrainingSchedule.from_study(manifest.study),
            is_local=True,
        )
        for fold in get_fold_numbers(manifest.study)
        for site in manifest.target_sites
    ]
