"""The sites that really train each arm, and the strategies that their release terms rule out."""

from fedrt.server.state.results import ArmRecord
from fedrt.server.state.run_store import RunStore
from fedrt.shared.schema.messages import EnrolledSite
from fedrt.strategies.core.arm import Arm
from fedrt.strategies.core.release import add_dependent_strategies, find_release_violation


def find_omitted_strategies(store: RunStore) -> dict[str, str]:
    """Map each strategy that cannot run to the reason.

    A strategy is omitted as a whole, so that all strategies are compared on the same patients.
    """
    arms = store.list_active_arms()
    reason_by_strategy = dict(store.run.omitted_strategies)
    for arm in arms:
        if not arm.schedule.steps or arm.is_local or _is_training_complete(arm, store):
            continue
        if reason := _find_omission_reason(arm, store):
            reason_by_strategy.setdefault(arm.strategy, reason)
    return add_dependent_strategies(reason_by_strategy, arms)


def count_remaining_patients(arm: Arm, store: RunStore) -> dict[str, int] | None:
    """Count training patients by remaining trainer, or return None if all trainers remain."""
    patient_count_by_trainer = _count_patients_by_trainer(arm, store)
    is_reduced = len(patient_count_by_trainer) < len(_list_planned_trainers(arm, store))
    return patient_count_by_trainer if is_reduced else None


def list_absent_trainers(arm: Arm, store: RunStore) -> tuple[str, ...]:
    """List the manifest's trainers of `arm` and its parent that trained neither."""
    lineage = [store.manifest_arms[member.model_id] for member in (arm, arm.parent_arm) if member]
    planned_trainers = {site for member in lineage for site in member.trainers}
    contributors = (_list_contributors(store.load_arm_record(member)) for member in lineage)
    return tuple(sorted(planned_trainers.difference(*contributors)))


def _find_omission_reason(arm: Arm, store: RunStore) -> str | None:
    if not (patient_count_by_trainer := _count_patients_by_trainer(arm, store)):
        return "No training site remains for a model. Start a new run with more sites."
    planned_trainers = _list_planned_trainers(arm, store)
    violations = (
        find_release_violation(site, terms, planned_trainers, patient_count_by_trainer)
        for site in patient_count_by_trainer
        if (terms := _get_enrollment(site, store).release_terms)
    )
    return next(filter(None, violations), None)


def _count_patients_by_trainer(arm: Arm, store: RunStore) -> dict[str, int]:
    return {
        site: _get_enrollment(site, store).get_training_patient_count(arm.fold)
        for site in _list_planned_trainers(arm, store)
        if site not in store.run.dropped
        and (
            not arm.variant.specific
            or arm.variant.subgroup in _get_enrollment(site, store).subgroups
        )
    }


def _is_training_complete(arm: Arm, store: RunStore) -> bool:
    """Return whether `arm` needs no further update, and scoring it exposes no site's model."""
    record = store.load_arm_record(arm)
    return record.scored or (bool(record.chosen_round) and len(_list_contributors(record)) > 1)


def _list_contributors(record: ArmRecord) -> list[str]:
    return [site for site, counters in record.counters_by_site.items() if counters.steps]


def _list_planned_trainers(arm: Arm, store: RunStore) -> tuple[str, ...]:
    return store.manifest_arms[arm.model_id].get_training_sites(store.run.manifest)


def _get_enrollment(site: str, store: RunStore) -> EnrolledSite:
    assert store.run.sites
    return store.run.sites[site]
