"""Measure a study's unit costs on this machine, by timing a few steps on one patient."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fedrt.client.config import SiteSettings
from fedrt.client.data.case import Case
from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import Cohort, compute_typical_geometry
from fedrt.client.dataset.partitions import PreprocessedScan
from fedrt.client.dataset.preprocessing import preprocess_cohort
from fedrt.client.device import Device
from fedrt.client.tasks.validation import (
    create_validated_task,
    smoke_test_network,
    validate_network,
)
from fedrt.client.training.task import Task
from fedrt.client.training.trainer import Trainer
from fedrt.server.orchestration.cost_estimate import UnitCosts, estimate_workloads
from fedrt.server.orchestration.planning import derive_plan
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import create_scratch_directory
from fedrt.shared.schema.messages import EnrolledSite
from fedrt.simulations.in_process import assign_devices, count_cpu_workers
from fedrt.strategies import build_study_arms
from fedrt.strategies.core.arm import POOLED_SITE, TrainingSchedule

TIMED_STEP_COUNT = 10


def measure_site_costs(
    manifest: StudyManifest, settings_by_site: Mapping[str, SiteSettings], *, split: bool
) -> dict[str, UnitCosts]:
    """Return the unit costs by site, assuming that all sites are as fast as the first."""
    settings_by_site = assign_devices(settings_by_site)
    devices = {
        name: Device.from_name(site.device, site.threads) for name, site in settings_by_site.items()
    }
    study, first_site = manifest.study, manifest.sites[0]
    settings, device = settings_by_site[first_site], devices[first_site]
    device.activate(deterministic=study.training.deterministic)
    signature = validate_network(study, settings, device)
    cohorts = {
        name: _find_usable_cases(settings_by_site[name], manifest)
        for name in manifest.sites[: 1 if split else None]
    }
    plan = derive_plan(
        study,
        [
            EnrolledSite(
                n_patients=len({case.patient for case in cases}),
                n_scans=len(cases),
                geometry=compute_typical_geometry(cases),
                hardware=device.hardware,
                network_signature=signature,
            )
            for cases in cohorts.values()
        ],
    )
    task = create_validated_task(study, plan, settings, device)
    smoke_test_network(task, settings)
    cases = cohorts[first_site]
    short_schedule = replace(
        TrainingSchedule.from_study(study), steps=2 * TIMED_STEP_COUNT, local_steps=TIMED_STEP_COUNT
    )
    arms = list(build_study_arms(manifest).values())
    arm = replace(arms[0], schedule=short_schedule)

    with create_scratch_directory() as scratch_directory:
        cache_directory = scratch_directory / "cache"
        preprocessed_cases = [
            scan.preprocessed_case
            for scan in _preprocess_first_patient(task, cases, cache_directory)
        ]
        trainer = Trainer(task, first_site, scratch_directory / "work", lambda: None)
        # Warm up: kernel selection slows the first steps.
        trainer.train_round(arm, 1, {}, [preprocessed_cases])
        start_time = time.perf_counter()
        trainer.train_round(arm, 2, {}, [preprocessed_cases])
        trained_time = time.perf_counter()
        for scan in preprocessed_cases:
            task.score_case([trainer.load_network(trainer.create_initial_weights(arm))], scan)
        costs = UnitCosts(
            step_s=(trained_time - start_time) / TIMED_STEP_COUNT,
            score_s=(time.perf_counter() - trained_time) / len(preprocessed_cases),
            model_bytes=sum(array.nbytes for array in trainer.weight_template.values()),
            scan_bytes=sum(file.stat().st_size for file in cache_directory.glob("*/*"))
            // len(preprocessed_cases),
            scan_count=len(cases) // len(manifest.sites),
        )
    costs_by_site = {
        site: costs if split else replace(costs, scan_count=len(cohorts[site]))
        for site in manifest.sites
    }
    if any(POOLED_SITE in arm.trainers for arm in arms):
        costs_by_site[POOLED_SITE] = replace(costs, scan_count=0)
    return costs_by_site


def estimate_wall_time_s(
    manifest: StudyManifest,
    settings_by_site: Mapping[str, SiteSettings],
    costs_by_site: Mapping[str, UnitCosts],
) -> float:
    """Estimate wall time: sites are sequential on a GPU, and concurrent up to the CPU's cores."""
    settings = assign_devices(settings_by_site)
    settings[POOLED_SITE] = settings[manifest.training_sites[0]]
    times_s = defaultdict(list)
    for site, workload in estimate_workloads(manifest, costs_by_site).items():
        times_s[settings[site].device].append(workload.device_s)
    worker_count = count_cpu_workers(settings.values())
    return max(
        max(*site_times_s, sum(site_times_s) / (worker_count if device == "cpu" else 1))
        for device, site_times_s in times_s.items()
    )


def _preprocess_first_patient(
    task: Task, cases: list[Case], cache_directory: Path
) -> list[PreprocessedScan]:
    """Preprocess the scans of the first patient that a run would not exclude."""
    excluded_scans = []
    for patient in dict.fromkeys(case.patient for case in cases):
        cohort = Cohort.from_cases([case for case in cases if case.patient == patient])
        scans, rejected_scans = preprocess_cohort(task, cohort, cache_directory, lambda: cases)
        if scans:
            return scans[patient]
        excluded_scans += [*cohort.excluded_scans, *rejected_scans]
    raise FedrtError(
        f"Every scan would be excluded. The first is {excluded_scans[0]}", code="no-usable-scans"
    )


def _find_usable_cases(settings: SiteSettings, manifest: StudyManifest) -> list[Case]:
    assert settings.data
    cases = find_cases(
        settings.data,
        aliases=settings.aliases,
        dicom_config=settings.dicom,
        patient_pattern=settings.patient_pattern,
        structures=manifest.study.structures,
    )
    if not (usable_cases := [case for case in cases if case.is_usable]):
        raise FedrtError(
            f"No scan in {settings.data} is usable.",
            code="no-usable-scans",
            hint="Run `fedrt check` for the causes.",
        )
    return usable_cases
