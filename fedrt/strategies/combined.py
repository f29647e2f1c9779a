"""The source sites and one target site train a model from scratch, for that target."""

from fedrt.shared.config.registry import StrategyTraits
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import Arm, TrainingSchedule, get_fold_numbers

TRAITS = StrategyTraits(
    priority=4,
    color="#56B4E9",
    description="A model that {sources} trained together with this site.",
    needs_sources=True,
    has_full_data_sources=True,
)


def build_arms(manifest: StudyManifest) -> list[Arm]:
    return [
        Arm(
            variant=StrategyVariant(base="combined"),
            owner=site,
            trainers=(*manifest.source_sites, site),
            full_data_sites=manifest.source_sites,
            scorers=(site,),
            fold=fold,
            schedule=TrainingSchedule.from_study(manifest.study),
        )
        for fold in get_fold_numbers(manifest.study)
        for site in manifest.target_sites
    ]
