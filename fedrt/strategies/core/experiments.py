"""The arms that a study's [experiments] add to those of its strategies."""

from collections.abc import Iterator
from dataclasses import replace

from fedrt.shared.config.registry import FEDERATED_REFERENCE, LOCAL_REFERENCE
from fedrt.shared.config.study import ExperimentSettings, StudyManifest
from fedrt.shared.schema.summaries import StrategyVariant
from fedrt.strategies.core.arm import Arm


def iter_experiment_arms(arm: Arm, manifest: StudyManifest) -> Iterator[Arm]:
    """Yield `arm` for each seed, and under each experimental condition that applies to it."""
    experiments, base = manifest.study.experiments, arm.strategy
    for seed in range(1, experiments.seeds + 1):
        yield (seeded_arm := _with_seed_index(arm, seed))
        if base == FEDERATED_REFERENCE:
            for subgroup in experiments.subgroups:
                yield replace(
                    seeded_arm, variant=StrategyVariant(base=base, subgroup=subgroup, specific=True)
                )
        if base == LOCAL_REFERENCE and experiments.cross_site and len(manifest.sites) > 1:
            yield _build_cross_site_arm(seeded_arm, manifest)
    if base in (experiments.size_strategies or manifest.study.strategies):
        for size in experiments.sizes:
            for repeat in range(1, experiments.repeats + 1):
                sized_arm = _with_sample_size(arm, size, repeat, experiments)
                yield from filter(None, (sized_arm.parent_arm, sized_arm))


def _with_seed_index(arm: Arm, seed_index: int) -> Arm:
    return replace(
        arm,
        seed_index=seed_index,
        parent_arm=_with_seed_index(arm.parent_arm, seed_index) if arm.parent_arm else None,
    )


def _with_sample_size(
    arm: Arm, sample_size: int, repeat_index: int, experiments: ExperimentSettings
) -> Arm:
    parent_arm = arm.parent_arm
    if parent_arm and arm.owner in parent_arm.trainers:
        # Otherwise the site's remaining patients would reach the model through `parent_arm`.
        parent_arm = _with_sample_size(parent_arm, sample_size, repeat_index, experiments)
    elif parent_arm:
        parent_arm = _with_seed_index(parent_arm, (repeat_index - 1) % experiments.seeds + 1)
    return replace(
        arm,
        variant=StrategyVariant(base=arm.strategy, size=sample_size),
        seed_index=repeat_index,
        parent_arm=parent_arm,
    )


def _build_cross_site_arm(arm: Arm, manifest: StudyManifest) -> Arm:
    """Build the arm that scores a site's local model, if released, at the other sites."""
    return replace(
        arm,
        variant=StrategyVariant(base=arm.strategy, origin=arm.owner),
        owner="",
        trainers=(),
        scorers=tuple(site for site in manifest.sites if site != arm.owner),
        schedule=replace(arm.schedule, steps=0),
        is_local=False,
        parent_arm=arm,
    )
