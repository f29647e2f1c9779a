"""Which shared models a site may train. Sites enforce the rule, and the coordinator plans by it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from fedrt.shared.schema.messages import ReleaseTerms
from fedrt.strategies.core.arm import Arm


def find_release_violation(
    site_name: str,
    terms: ReleaseTerms,
    planned_trainers: Collection[str],
    patient_count_by_trainer: Mapping[str, int],
) -> str | None:
    """Return the cause and remedy if `terms` forbid a site's updates to a shared model.

    Args:
        site_name: The site that would send the updates.
        terms: That site's terms.
        planned_trainers: The sites that train the model according to the manifest.
        patient_count_by_trainer: The training patients of those that really train it.
    """
    if terms.can_train_alone or (terms.can_train_alone_if_planned and len(planned_trainers) == 1):
        return None
    remedy = f"unless {site_name} sets `release_own_models` in its site.toml"
    if patient_count_by_trainer.keys() <= {site_name}:
        return f"A model trained at {site_name} alone may not leave that site, {remedy}."
    has_fewer_trainers = len(patient_count_by_trainer) < len(planned_trainers)
    if has_fewer_trainers and sum(patient_count_by_trainer.values()) < terms.min_patients:
        return (
            f"The remaining sites would train a model on fewer than {terms.min_patients} patients, "
            f"which `min_patients` at {site_name} forbids, {remedy}."
        )
    return None


def add_dependent_strategies(
    reason_by_strategy: Mapping[str, str], arms: Iterable[Arm]
) -> dict[str, str]:
    """Extend the omitted strategies with those that start from their models."""
    dependent_reasons = {
        arm.strategy: f"Training would start from {arm.parent_arm.strategy}, which is omitted."
        for arm in arms
        if arm.parent_arm and arm.parent_arm.strategy in reason_by_strategy
    }
    return {**reason_by_strategy, **dependent_reasons}


def format_omissions(reason_by_strategy: Mapping[str, str]) -> list[str]:
    """Format one notice for each distinct reason."""
    strategies_by_reason = defaultdict(list)
    for strategy, reason in reason_by_strategy.items():
        strategies_by_reason[reason].append(strategy)
    return [
        f"Omitted: {', '.join(strategies)}. {reason}"
        for reason, strategies in strategies_by_reason.items()
    ]
