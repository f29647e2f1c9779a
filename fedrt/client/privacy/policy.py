"""Validation of a study against a site's release policy."""

import math
from collections.abc import Collection

from fedrt.client.config import SitePolicy
from fedrt.shared.config.registry import SOURCE_REFERENCE
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.errors import ErrorCode, SiteError
from fedrt.shared.schema.messages import ReleaseTerms, TrainRound
from fedrt.strategies.core.release import find_release_violation


def validate_release_policy(
    manifest: StudyManifest, site_name: str, patient_count: int, policy: SitePolicy
) -> None:
    """Reject a study whose weights would derive from too few patients."""
    if site_name not in manifest.training_sites:
        return
    if patient_count < policy.min_patients:
        raise SiteError(
            ErrorCode.TOO_FEW_PATIENTS,
            f"{patient_count} patients have a scan for this task, but `min_patients` is "
            f"{policy.min_patients}.",
            hint="Add patients, or join as a score-only site.",
        )
    if (size := min(manifest.study.experiments.sizes, default=math.inf)) < policy.min_patients:
        raise SiteError(
            ErrorCode.AGAINST_POLICY,
            f"`experiments.sizes` trains on {size} patients, but `min_patients` is "
            f"{policy.min_patients}.",
            hint="Use such sizes only in a simulation.",
        )


def build_release_terms(
    manifest: StudyManifest, site_name: str, policy: SitePolicy, *, has_one_site_approval: bool
) -> ReleaseTerms:
    """Build the terms of `policy`. A run that 0.2.0 began keeps the approval that it got."""
    # For this case, 0.2.0 required `release_own_models` too.
    is_only_source = (
        manifest.source_sites == (site_name,) and SOURCE_REFERENCE in manifest.study.strategies
    )
    return ReleaseTerms(
        can_train_alone=policy.release_own_models,
        can_train_alone_if_planned=has_one_site_approval and not is_only_source,
        min_patients=policy.min_patients,
    )


def validate_update_release(
    site_name: str,
    terms: ReleaseTerms,
    planned_trainers: Collection[str],
    request: TrainRound,
    patient_count: int,
) -> None:
    """Reject a round of a shared model that would derive from this site alone, or few patients.

    The approved manifest gives `planned_trainers`. The request can remove some, but add none.
    """
    reported_counts = request.patient_count_by_trainer
    patient_count_by_trainer = (
        dict.fromkeys(planned_trainers, 0)
        if reported_counts is None
        else {site: count for site, count in reported_counts.items() if site in planned_trainers}
    )
    patient_count_by_trainer[site_name] = patient_count
    if violation := find_release_violation(
        site_name, terms, planned_trainers, patient_count_by_trainer
    ):
        raise SiteError(ErrorCode.AGAINST_POLICY, f"{request.arm} is refused. {violation}")
