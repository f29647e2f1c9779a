"""Scores a model on a site's patients, using only the folds that did not train on each."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

from torch import nn

from fedrt.client.config import SiteSettings
from fedrt.client.data.discovery import find_cases
from fedrt.client.dataset.cohort import Cohort, ExcludedScan, write_excluded_scans
from fedrt.client.dataset.enrollment import ENROLLMENT_RECORD_FILE, EnrollmentRecord
from fedrt.client.dataset.identity import (
    PatientKey,
    group_patients,
    recover_signatures,
    restore_legacy_digests,
)
from fedrt.client.dataset.preprocessing import build_scan_rows, preprocess_cohort, write_scans_csv
from fedrt.client.inference.predictor import Predictor
from fedrt.client.inference.results import Evaluation, EvaluationRow
from fedrt.client.training.scores import (
    PatientScores,
    average_by_metric,
    average_scores,
    write_cases_csv,
)
from fedrt.client.training.task import Task
from fedrt.shared.config.study import ALL
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import (
    PRIVATE_DIRECTORY_MODE,
    PRIVATE_FILE_MODE,
    create_directories,
    create_scratch_directory,
    lock_directory,
    remove_partial_files,
    write_csv,
)
from fedrt.shared.model.file import ModelProvenance


class _PatientMatch(NamedTuple):
    patient_ids: list[str]  # of one person, in the evaluated data
    enrolled_patients: list[tuple[EnrollmentRecord, str]]  # the same person, in the model's run


def evaluate_model(
    model_path: Path,
    settings: SiteSettings,
    output_directory: Path,
    *,
    run_directory: Path | None,
    new_patients: bool,
    report_progress: Callable[[int, int], object],
) -> Evaluation:
    """Score the model on `settings.data`, and write the CSV files to `output_directory`."""
    assert settings.data
    _validate_output_directory(output_directory)
    predictor = Predictor(model_path, settings)
    task, provenance = predictor.task, predictor.provenances[0]
    records = _find_enrollment_records(
        [run_directory] if run_directory else model_path.resolve().parents, provenance.run
    )
    if not (records or new_patients):
        location = f"in {run_directory}" if run_directory else "next to the model"
        raise FedrtError(
            f"No run record {location} lists the patients that trained {model_path}.",
            code="training-patients-unknown",
            hint="Pass its run directory as --run, or --new-patients if none of these "
            "patients took part.",
        )
    cases = find_cases(
        settings.data,
        aliases=settings.aliases,
        dicom_config=settings.dicom,
        patient_pattern=settings.patient_pattern,
        structures=task.study.structures,
    )
    cohort = restore_legacy_digests(Cohort.from_cases(cases), cases, records)

    scores_by_strategy: dict[str, PatientScores] = {
        name: {} for name in (provenance.strategy, *task.baselines)
    }
    scores, scan_rows = scores_by_strategy[provenance.strategy], []
    excluded_scans, known_count, patients = list(cohort.excluded_scans), 0, cohort.scans_by_patient
    matches = _match_patients(cohort, records, match_by_id=not new_patients)
    for patient_index, ((patient, *aliases), enrolled_patients) in enumerate(matches):
        report_progress(patient_index, len(matches))
        patient_scans = [scan for name in (patient, *aliases) for scan in patients[name]]
        networks = _select_held_out_networks(predictor, enrolled_patients)
        if not networks:
            reason = "The model trained on a patient with this image or id."
            excluded_scans += [
                ExcludedScan(patient=scan.patient, label=scan.label, reason=reason)
                for scan in patient_scans
            ]
            continue
        known_count += len(networks) < len(predictor.networks)
        with create_scratch_directory() as cache_directory:
            patient_cohort = cohort.model_copy(update={"scans": tuple(patient_scans)})
            scans, failed_scans = preprocess_cohort(
                task, patient_cohort, cache_directory, lambda: cases
            )
            excluded_scans += failed_scans
            scan_rows += build_scan_rows(task, scans, dict.fromkeys(aliases, patient))
            preprocessed_cases = [
                entry.preprocessed_case for entries in scans.values() for entry in entries
            ]
            if patient_scores := average_scores(
                task.score_case(networks, scan) for scan in preprocessed_cases
            ):
                scores[patient] = patient_scores
                for name in task.baselines:
                    scores_by_strategy[name][patient] = average_scores(
                        task.score_baseline(name, scan) for scan in preprocessed_cases
                    )

    rows = [
        row
        for item in scores_by_strategy.items()
        for row in _iter_evaluation_rows(*item, task, predictor.label)
    ]
    create_directories(output_directory, PRIVATE_DIRECTORY_MODE)
    with lock_directory(output_directory):
        remove_partial_files(output_directory)
        _validate_output_directory(output_directory)  # a concurrent run may have written to it
        excluded_scans_path = write_excluded_scans(output_directory, excluded_scans)
        if not scores:
            raise FedrtError(
                f"No patient could be scored. {' '.join(map(str, excluded_scans[:1]))}",
                code="no-scorable-patient",
                hint=f"{excluded_scans_path} lists the excluded scans. If new patients only "
                "share ids with the run's, add --new-patients.",
            )
        write_scans_csv(output_directory, scan_rows)
        write_cases_csv(output_directory / "cases.csv", scores_by_strategy)
        write_csv(
            output_directory / "scores.csv", EvaluationRow._fields, rows, mode=PRIVATE_FILE_MODE
        )
    return Evaluation(
        scores=output_directory / "scores.csv",
        cases=output_directory / "cases.csv",
        left_out=excluded_scans_path,
        rows=tuple(rows),
        metrics=task.metrics,
        n_left_out=len(excluded_scans),
        n_known=known_count,
    )


def _validate_output_directory(output_directory: Path) -> None:
    """Refuse to overwrite results. Site and run directories use the same file names."""
    names = "cases.csv", "scores.csv", "scans.csv"
    if existing_names := [name for name in names if (output_directory / name).exists()]:
        raise FedrtError(
            f"{output_directory} already contains {existing_names[0]}.",
            code="output-exists",
            hint="Remove it, or choose another --out.",
        )


def _find_enrollment_records(directories: Sequence[Path], run_id: str) -> list[EnrollmentRecord]:
    """Find the enrollment records of `run_id` in simulation or site state directories."""
    paths_and_records: dict[str, tuple[Path, EnrollmentRecord]] = {}  # by site
    for directory in directories:
        candidates = (directory, directory / "runs" / run_id, *sorted(directory.glob("sites/*/")))
        for candidate in candidates:
            path = candidate / ENROLLMENT_RECORD_FILE
            if path.is_file() and (record := EnrollmentRecord.load(path)).run == run_id:
                paths_and_records[record.site] = candidate, record
    return [_with_signatures(record, directory) for directory, record in paths_and_records.values()]


def _with_signatures(record: EnrollmentRecord, run_directory: Path) -> EnrollmentRecord:
    run_directory = run_directory.resolve()
    state_directory = (
        run_directory.parents[1] if run_directory.name == record.run else run_directory
    )
    cohort = recover_signatures(record, state_directory / "cache")
    return record.model_copy(update={"cohort": cohort})


def _match_patients(
    cohort: Cohort, records: Sequence[EnrollmentRecord], *, match_by_id: bool
) -> list[_PatientMatch]:
    """Match each person to the run's patients, preferably by image content: ids can collide."""
    groups = group_patients([cohort, *(record.cohort for record in records)])
    enrolled_by_group = defaultdict(list)
    groups_by_id = defaultdict(list)
    for (index, patient), group in groups.items():
        if index:  # includes the ids whose scans the run excluded as copies
            groups_by_id[patient].append(group)
    for index, record in enumerate(records, 1):
        for patient in record.cohort.scans_by_patient:
            enrolled_by_group[groups[index, patient]].append((record, patient))
    ids_by_group: dict[PatientKey, list[str]] = defaultdict(list)
    for patient in cohort.scans_by_patient:
        ids_by_group[groups[0, patient]].append(patient)
    matches = []
    for group, patient_ids in ids_by_group.items():
        same_id_patients = [
            enrolled_patient
            for patient in patient_ids
            for same_id_group in groups_by_id[patient]
            for enrolled_patient in enrolled_by_group[same_id_group]
            if match_by_id
        ]
        matches.append(_PatientMatch(patient_ids, enrolled_by_group[group] or same_id_patients))
    return matches


def _select_held_out_networks(
    predictor: Predictor, matches: Sequence[tuple[EnrollmentRecord, str]]
) -> list[nn.Module]:
    """Select the folds that trained on none of the patients in `matches`."""
    return [
        network
        for network, provenance in zip(predictor.networks, predictor.provenances, strict=True)
        if not any(_is_training_patient(provenance, *match) for match in matches)
    ]


def _is_training_patient(
    provenance: ModelProvenance, record: EnrollmentRecord, patient_id: str
) -> bool:
    """Return whether the patient trained the model, or validated it and so chose its weights."""
    if record.site not in provenance.held_out_fold_by_site:
        return False
    return (
        patient_id not in record.compute_split(provenance.held_out_fold_by_site[record.site]).test
    )


def _iter_evaluation_rows(
    strategy: str, scores: PatientScores, task: Task, model_label: str
) -> Iterator[EvaluationRow]:
    patients = [
        patient_scores | {ALL: average_by_metric(list(patient_scores.values()))}
        for patient_scores in scores.values()
    ]
    for structure, metric in itertools.product((*task.study.structures, ALL), task.metrics):
        rows = (patient.get(structure, {}) for patient in patients)
        if values := [row[metric.name] for row in rows if metric.name in row]:
            sd = stdev(values) if len(values) > 1 else None
            yield EvaluationRow(
                strategy,
                structure,
                metric.name,
                len(values),
                fmean(values),
                sd,
                median(values),
                model_label,
            )
