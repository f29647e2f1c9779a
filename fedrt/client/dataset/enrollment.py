"""A site's record of one run: the approved manifest, the cohort and the plan."""

from collections.abc import Set
from typing import Annotated

from fedrt.client.dataset.cohort import Cohort
from fedrt.client.dataset.splits import Split, split_patients
from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.records import AddedKey, VersionedRecord, serialize_as
from fedrt.strategies.core.arm import get_fold_numbers

ENROLLMENT_RECORD_FILE = "membership.json"


class EnrollmentRecord(VersionedRecord):
    run: str
    manifest: Annotated[StudyManifest, serialize_as("charter")]
    site: str
    cohort: Cohort
    plan: Plan | None = None
    # The site's `min_patients` at enrollment, so that a later change of policy changes no role.
    # None: every arm holds out the validation patients, whether or not it uses their scores.
    min_validation_patients: Annotated[int | None, AddedKey(legacy_value=None)] = None
    # 0.2.0 asked for approval of one-site models, instead of requiring `release_own_models`.
    has_one_site_approval: Annotated[bool, AddedKey(legacy_value=True)] = False

    def compute_split(self, fold: int | None) -> Split:
        """Split the patient ids that have a scan. An alias has the role of its patient."""
        study, cohort = self.manifest.study, self.cohort
        split = split_patients(
            map(cohort.resolve_patient, cohort.split_patient_ids),
            fold,
            fold_count=study.folds,
            validation_fraction=study.validation_share,
            seed=study.seed,
        )
        patient_ids = sorted(cohort.scans_by_patient)
        return Split(
            *(
                [patient for patient in patient_ids if cohort.resolve_patient(patient) in role]
                for role in map(set, split)
            )
        )

    def count_training_patients(self, patient_ids: Set[str]) -> dict[int, int]:
        """Count the training patients among `patient_ids` by held-out fold, where 0 is none."""
        return {
            fold or 0: self.cohort.count_patients(
                {*self.compute_split(fold).training} & patient_ids
            )
            for fold in (None, *get_fold_numbers(self.manifest.study))
        }

    def count_min_training_patients(self, subgroup: str) -> int:
        """Count the training patients with scans in `subgroup`, as the minimum over folds."""
        subgroup_patients = {
            scan.patient for scan in self.cohort.scans if subgroup in (scan.modality, scan.position)
        }
        splits = map(self.compute_split, get_fold_numbers(self.manifest.study))
        return min(
            self.cohort.count_patients(subgroup_patients.intersection(split.training))
            for split in splits
        )
