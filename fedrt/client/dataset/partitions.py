"""A site's preprocessed scans, and their selection for each arm."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fedrt.client.dataset.cohort import Cohort
from fedrt.client.dataset.enrollment import EnrollmentRecord
from fedrt.client.dataset.splits import Split, partition_patients
from fedrt.shared.filesystem import PRIVATE_FILE_MODE, write_csv
from fedrt.strategies import build_study_arms
from fedrt.strategies.core.arm import POOLED_SITE, Arm, get_fold_numbers
from fedrt.strategies.core.stages import build_trials


@dataclass(frozen=True)
class PreprocessedScan:
    label: str
    subgroups: frozenset[str]
    preprocessed_case: Any  # from `Task.load_preprocessed_case`
    can_validate: bool = True


ScansByPatient = dict[str, list[PreprocessedScan]]


def merge_aliased_scans(scans_by_patient: ScansByPatient, cohort: Cohort) -> ScansByPatient:
    """Move the scans of each alias to its patient, with labels that stay unique."""
    merged_scans: ScansByPatient = {}
    for patient, scans in scans_by_patient.items():
        merged_scans.setdefault(cohort.resolve_patient(patient), []).extend(
            replace(scan, label=f"/{patient}/{scan.label}")
            if patient in cohort.patient_aliases
            else scan
            for scan in scans
        )
    return merged_scans


@dataclass(frozen=True)
class PatientPartitions:
    enrollment: EnrollmentRecord
    scans_by_patient: Mapping[str, list[PreprocessedScan]]
    min_patients: int

    @cached_property
    def _splits_by_fold(self) -> dict[int | None, Split]:
        """Cached, because every round needs them."""
        study = self.enrollment.manifest.study
        return {
            fold: self.enrollment.compute_split(fold) for fold in (*get_fold_numbers(study), None)
        }

    @cached_property
    def _trained_arms(self) -> list[Arm]:
        """The arms that train on this site's patients."""
        manifest, site = self.enrollment.manifest, self.enrollment.site
        trainers = {site, POOLED_SITE} if site in manifest.training_sites else set()
        return [arm for arm in build_study_arms(manifest).values() if trainers & {*arm.trainers}]

    @cached_property
    def _validating_model_ids(self) -> set[str]:
        """The models that hold out validation patients."""
        model_ids = set()
        for arm in filter(self._uses_validation_scores, self._trained_arms):
            model_ids.add(arm.model_id)
            if arm.parent_arm:  # or else fine-tuning would be validated on its training patients
                model_ids.add(arm.parent_arm.model_id)
        return model_ids

    def _uses_validation_scores(self, arm: Arm) -> bool:
        """Return whether this site's scores would select the checkpoint or a trial of `arm`."""
        study = self.enrollment.manifest.study
        has_trials = len(build_trials(arm, study)) > 1
        if has_trials and arm.is_local:  # the site ranks them, and releases no score
            return True
        has_checkpoints = study.training.checkpoint == "best" and arm.schedule.rounds > 1
        patient_count = len(self._select_validation_candidates(arm))
        is_released = patient_count >= (self.enrollment.min_validation_patients or 0)
        return is_released and (has_trials or has_checkpoints)

    def _select_validation_candidates(self, arm: Arm) -> ScansByPatient:
        selected_scans = self._select_scans(self._splits_by_fold[arm.fold].validation, arm)
        return {
            patient: scans
            for patient, scans in selected_scans.items()
            if any(scan.can_validate for scan in scans)
        }

    def select_training_scans(self, arm: Arm) -> ScansByPatient:
        split = self._splits_by_fold[arm.fold]
        held_out_ids = self.select_validation_scans(arm).keys()
        patient_ids = {*split.training, *split.validation} - held_out_ids
        selected_scans = self._select_scans(sorted(patient_ids), arm)
        if arm.variant.specific and len(selected_scans) < self.min_patients:
            return {}  # compared with the full update, this one would identify them
        if not arm.variant.size or self.enrollment.site in arm.full_data_sites:
            return selected_scans
        # One order for all sizes and strategies, so that the subsets are nested. Validation
        # patients are last, because only some strategies train on them.
        (shuffled_patients,) = partition_patients(
            selected_scans, 1, "size", self.enrollment.manifest.study.seed, arm.seed_index
        )
        shuffled_patients.sort(key=set(split.validation).__contains__)
        return {
            patient: selected_scans[patient]
            for patient in sorted(shuffled_patients[: arm.variant.size])
        }

    def select_validation_scans(self, arm: Arm) -> ScansByPatient:
        """Select the patients that `arm` holds out. It trains on those that it has no use for."""
        if self.enrollment.min_validation_patients is None:
            return self._select_scans(self._splits_by_fold[arm.fold].validation, arm)
        if arm.model_id in self._validating_model_ids:
            return self._select_validation_candidates(arm)
        return {}

    def select_test_scans(self, arm: Arm) -> ScansByPatient:
        return self._select_scans(
            self._splits_by_fold[arm.fold].test if arm.fold else self.scans_by_patient, arm
        )

    def write_splits(self, path: Path) -> None:
        """Write splits.csv for operators. `fold` is empty for models that train on all folds."""
        if self.enrollment.min_validation_patients is None:
            rows = (
                (patient, fold, role)
                for fold, split in self._splits_by_fold.items()
                for role, patients in split._asdict().items()
                for patient in patients
            )
            write_csv(path, ("patient", "fold", "role"), rows, mode=PRIVATE_FILE_MODE)
        else:
            header = "patient", "fold", "role", "held_out_by"
            write_csv(path, header, self._iter_split_rows(), mode=PRIVATE_FILE_MODE)

    def _iter_split_rows(self) -> Iterator[tuple[str, int | None, str, str]]:
        strategies: dict[tuple[int | None, str], set[str]] = defaultdict(set)
        for arm in self._trained_arms:
            for patient in self.select_validation_scans(arm):
                strategies[arm.fold, patient].add(arm.strategy)
        for fold, split in self._splits_by_fold.items():
            for patient in (*split.training, *split.validation):
                names = strategies[fold, self.enrollment.cohort.resolve_patient(patient)]
                yield patient, fold, "validation" if names else "training", " ".join(sorted(names))
            yield from ((patient, fold, "test", "") for patient in split.test)

    def _select_scans(self, patient_ids: Iterable[str], arm: Arm) -> ScansByPatient:
        subgroup = arm.variant.subgroup
        selected_scans = {
            patient: [
                scan
                for scan in self.scans_by_patient.get(patient, ())
                if not subgroup or subgroup in scan.subgroups
            ]
            for patient in patient_ids
        }
        return {patient: scans for patient, scans in selected_scans.items() if scans}
