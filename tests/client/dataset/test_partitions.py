import pytest

from fedrt.client.dataset.cohort import Cohort, CohortScan
from fedrt.client.dataset.enrollment import EnrollmentRecord
from fedrt.client.dataset.partitions import PatientPartitions, PreprocessedScan
from fedrt.shared.config.study import StudyManifest
from fedrt.strategies import build_study_arms
from tests.simulations.hospitals import make_tiny_study, read_csv_rows

FOLD_STRATEGIES = ("multi-site", "single-site", "fine-tune")


def make_partitions(patient_count, min_validation_patients=5, can_validate=True, **study):
    patient_ids = tuple(f"p{index}" for index in range(patient_count))
    scans = tuple(
        CohortScan(
            patient=patient,
            label="",
            file_fingerprint="",
            image_digest=patient,
            content_digest=patient,
            structures=(),
            modality="CT",
            position="supine",
        )
        for patient in patient_ids
    )
    enrollment = EnrollmentRecord(
        run="0" * 16,
        manifest=StudyManifest(study=make_tiny_study(folds=5, **study), sites=("a", "b")),
        site="a",
        cohort=Cohort(split_patient_ids=patient_ids, scans=scans, excluded_scans=()),
        min_validation_patients=min_validation_patients,
    )
    scan = PreprocessedScan("", frozenset(), None, can_validate)
    return PatientPartitions(enrollment, {patient: [scan] for patient in patient_ids}, 5)


@pytest.mark.parametrize(
    ("patient_count", "options", "expected_counts"),
    [
        (20, {}, (0, 0, 0)),  # 2 scores would not be released
        (45, {}, (0, 0, 0)),
        (50, {}, (5, 5, 5)),
        (20, {"min_validation_patients": 2}, (2, 2, 2)),
        (50, {"training": {"checkpoint": "last"}}, (0, 0, 0)),
        (50, {"training": {"rounds": 1}}, (0, 0, 0)),
        (50, {"can_validate": False}, (0, 0, 0)),
        (20, {"experiments": {"starts": 2}}, (0, 2, 0)),
        (20, {"experiments": {"learning_rates": [0.01, 0.02]}}, (2, 2, 2)),  # with the parent
        (20, {"min_validation_patients": None}, (2, 2, 2)),  # a run of 0.2.0
    ],
)
def test_patients_are_held_out_only_for_a_selection(
    patient_count, options, expected_counts, tmp_path
):
    options = options | {"training": {"rounds": 20} | options.get("training", {})}
    partitions = make_partitions(patient_count, **options)
    arms = build_study_arms(partitions.enrollment.manifest)
    partitions.write_splits(tmp_path / "splits.csv")
    rows = [row for row in read_csv_rows(tmp_path / "splits.csv") if row["fold"] == "1"]
    for strategy, expected_count in zip(FOLD_STRATEGIES, expected_counts, strict=True):
        arm = arms.get(f"{strategy}/fold-1") or arms[f"{strategy}/a/fold-1"]
        training = partitions.select_training_scans(arm)
        validation = partitions.select_validation_scans(arm)
        test = partitions.select_test_scans(arm)
        assert (len(validation), len(test)) == (expected_count, patient_count // 5)
        assert sorted([*training, *validation, *test]) == sorted(partitions.scans_by_patient)
        assert validation.keys() == {
            row["patient"]
            for row in rows
            if row["role"] == "validation" and strategy in row.get("held_out_by", strategy).split()
        }


def test_sized_strategies_train_on_the_same_patients_if_only_one_validates():
    partitions = make_partitions(50, training={"rounds": 4}, experiments={"sizes": [30]})
    arms = build_study_arms(partitions.enrollment.manifest).values()
    arm = next(arm for arm in arms if arm.variant.size and arm.parent_arm and arm.owner == "a")
    assert partitions.select_validation_scans(arm.parent_arm)
    assert not partitions.select_validation_scans(arm)
    assert len(partitions.select_training_scans(arm)) == 30
    assert partitions.select_training_scans(arm) == partitions.select_training_scans(arm.parent_arm)
