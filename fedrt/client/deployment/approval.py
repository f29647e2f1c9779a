"""`fedrt client approve`: describes what a study would use and release, and records approvals."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fedrt.client.check.alias_suggestions import build_alias_proposals
from fedrt.client.config import SITE_FILE, SitePolicy, SiteSettings
from fedrt.client.data.case import Case
from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import MAX_LISTED_SCANS, ExcludedScan
from fedrt.client.deployment.state import (
    APPROVALS_FILE,
    ClientStatus,
    StudyApprovals,
    clear_approvals,
    find_pending_study,
    load_site_invitation,
)
from fedrt.client.networks.loader import iter_custom_network_lines
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.errors import FedrtError
from fedrt.shared.schema.messages import ReleaseTerms
from fedrt.shared.schema.summaries import MIN_PATIENTS_FOR_QUARTILES
from fedrt.strategies import build_study_arms
from fedrt.strategies.core.arm import Arm
from fedrt.strategies.core.release import (
    add_dependent_strategies,
    find_release_violation,
    format_omissions,
)
from fedrt.strategies.core.stages import build_stages, count_planned_steps


def require_pending_study(state_directory: Path) -> StudyManifest:
    load_site_invitation(state_directory)
    if manifest := find_pending_study(state_directory):
        return manifest
    status = ClientStatus.load_or_default(state_directory)
    if not status.is_running or status.connection_error:
        hint = "None can arrive until the site is connected. See `fedrt client status`."
    elif status.run:
        hint = "The current study is approved, or still arriving. If so, retry in a minute."
    else:
        hint = "A study arrives when the coordinator runs `fedrt run`."
    raise FedrtError("No study awaits approval.", code="no-pending-study", hint=hint)


def approve_study(state_directory: Path, manifest: StudyManifest) -> None:
    manifests = StudyApprovals.from_directory(state_directory).manifests
    StudyApprovals(manifests=(*manifests, manifest)).save(state_directory / APPROVALS_FILE)


def withdraw_from_studies(state_directory: Path) -> None:
    load_site_invitation(state_directory)
    clear_approvals(state_directory)
    if SiteSettings.from_toml_file(state_directory / SITE_FILE).policy.accept_any_study:
        raise FedrtError(
            f"The site still participates, since {state_directory / SITE_FILE} accepts any study.",
            code="accepts-any-study",
            hint="Set `accept_any_study = false`, and restart the site.",
        )


def format_approval_request(state_directory: Path, manifest: StudyManifest) -> str:
    invitation = load_site_invitation(state_directory)
    settings = SiteSettings.from_toml_file(state_directory / SITE_FILE)
    study, site = manifest.study, invitation.site
    arms = list(build_study_arms(manifest).values())
    refused_strategies = _find_refused_strategies(arms, site, settings.policy)
    arms = [arm for arm in arms if arm.strategy not in refused_strategies]
    trained_arms = [arm for arm in arms if site in arm.trainers]
    step_count = sum(count_planned_steps(arm, study) for arm in trained_arms)
    roles = (
        f"{name} (only scored)" if name in manifest.score_only else name for name in manifest.sites
    )
    sections: dict[str, Iterable[str]] = {
        f"{invitation.coordinator.url} asks {site} to take part in study {study.id}": [
            f"Task: {study.task}",
            f"Sites: {', '.join(roles)}",
            f"Strategies: {', '.join(study.strategies)}, in {study.folds} folds",
            *format_omissions(refused_strategies),
            f"Work here: about {step_count:,} training steps for {len(trained_arms)} models, "
            f"and the scoring of {sum(site in arm.scorers for arm in arms)} models",
        ],
        "Its settings": _iter_settings_lines(study),
        "It would use": _iter_data_usage_lines(state_directory, settings, study),
        "It would release": _iter_disclosure_lines(
            settings.policy, study, trained_arms, is_training_site=site in manifest.training_sites
        ),
    }
    return "\n".join(
        f"{title}:\n" + "".join(f"  {line}\n" for line in lines)
        for title, lines in sections.items()
    )


def _find_refused_strategies(arms: list[Arm], site_name: str, policy: SitePolicy) -> dict[str, str]:
    """Map each strategy that `policy` rules out from the start to the reason."""
    terms = ReleaseTerms(
        can_train_alone=policy.release_own_models, min_patients=policy.min_patients
    )
    violations = (
        (
            arm,
            find_release_violation(site_name, terms, arm.trainers, dict.fromkeys(arm.trainers, 0)),
        )
        for arm in arms
        if site_name in arm.trainers and not arm.is_local
    )
    return add_dependent_strategies(
        {arm.strategy: violation for arm, violation in violations if violation}, arms
    )


def _iter_settings_lines(study: Study) -> Iterator[str]:
    for name, value in study.model_dump(mode="json", exclude_none=True).items():
        if isinstance(value, dict):
            value = ", ".join(f"{key}={setting}" for key, setting in value.items())
        if name not in ("task", "strategies", "structures", "folds") and value not in ([], ""):
            yield f"{name}: {value}"


def _iter_data_usage_lines(
    state_directory: Path, settings: SiteSettings, study: Study
) -> Iterator[str]:
    if settings.data is None:
        raise FedrtError(
            f"{state_directory / SITE_FILE} does not set `data`.",
            code="missing-data-directory",
            hint="Set it to the directory of the scans.",
        )
    structures, index_directory = study.structures, state_directory / "cache" / "index"
    cases = find_cases(
        settings.data,
        aliases=settings.aliases,
        dicom_config=settings.dicom,
        patient_pattern=settings.patient_pattern,
        structures=structures,
        cache_directory=index_directory,
    )
    usable_cases = [case for case in cases if case.is_usable]
    patients = {case.patient for case in usable_cases}
    yield (
        f"{len(usable_cases)} of the {len(cases)} scans in {settings.data}, "
        f"of {len(patients)} patients"
    )
    yield from _iter_excluded_scan_lines([case for case in cases if not case.is_usable])
    for name in structures:
        contoured_cases = [case for case in usable_cases if name in case.structure_name_map]
        local_names = ", ".join(sorted({case.structure_name_map[name] for case in contoured_cases}))
        yield f"{name}: {len({case.patient for case in contoured_cases})} patients" + (
            local_names and f", as {local_names}"
        )
    yield from iter_custom_network_lines(study, settings)
    if len(patients) < settings.policy.min_patients:
        yield "TOO FEW PATIENTS to train, or to release a score."
    if aliases := build_alias_proposals(cases, structures, settings.aliases)[1]:
        yield "Other local names may refer to these structures. If so, replace [aliases] in"
        yield f"{state_directory / SITE_FILE} with this, and run this command again:"
        yield from (f"  {line}" for line in aliases.splitlines())


def _iter_excluded_scan_lines(cases: list[Case]) -> Iterator[str]:
    """List why `cases` are excluded. Without a study file, `fedrt check` misses some reasons."""
    for case in cases[:MAX_LISTED_SCANS]:
        reasons = " ".join(str(issue) for issue in case.issues if issue.is_fatal)
        yield f"  Excluded: {ExcludedScan(patient=case.patient, label=case.label, reason=reasons)}"
    if len(cases) > MAX_LISTED_SCANS:
        yield f"  and {len(cases) - MAX_LISTED_SCANS} more"


def _iter_disclosure_lines(
    policy: SitePolicy, study: Study, trained_arms: list[Arm], *, is_training_site: bool
) -> Iterator[str]:
    min_patients = policy.min_patients
    minimum = f"at least {min_patients} patients"
    shared_arms = [arm for arm in trained_arms if not arm.is_local]
    yield "Patient and scan counts, also by fold; which structures exist here; the device type"
    yield "The values of `min_patients` and `release_own_models`"
    if study.plan.has_custom_network:
        yield "The signature of this site's network, computed without any scan"
        if shared_arms:
            yield "That network's initial weights, also if they come from a file"
    if is_training_site:
        yield "The typical voxel size and field of view, rounded, and whether scans are CT or CBCT"
    if trained_arms:
        yield f"Training losses and validation scores, each over {minimum}"
    if any(len(build_stages(arm, study)) > 1 for arm in trained_arms):
        yield "Which trial of a model ranked best, and which structures it detects"
    if shared_arms:
        yield "Weights trained here, after every round. Weights can leak their training data"
    if single_site_strategies := [arm.strategy for arm in shared_arms if len(arm.trainers) == 1]:
        strategy_names = ", ".join(sorted({*single_site_strategies}))
        yield f"Models trained at this site ALONE, for others to use: {strategy_names}"
    if policy.release_own_models and shared_arms:
        yield "Any shared model, even if other sites leave and this site trains it ALONE"
    if policy.release_own_models and len(shared_arms) < len(trained_arms):
        yield "This site's local models, since site.toml sets `release_own_models`"
    volumes_clause = ", and mean contour volumes" if study.structures else ""
    yield f"Means, SDs and paired tests of scores{volumes_clause}, each over {minimum}"
    yield f"Mean score differences by fold, each over {minimum}, or else their standard error"
    min_quartile_patients = max(min_patients, MIN_PATIENTS_FOR_QUARTILES)
    yield f"Rounded medians and quartiles, over at least {min_quartile_patients} patients"
    yield "No image, contour, identifier, path or single patient's score"
