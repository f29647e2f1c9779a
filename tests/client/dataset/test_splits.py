from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.dataset.splits import split_patients


@given(st.integers(2, 60), st.integers(2, 6), st.floats(0, 0.5), st.integers(0, 9))
def test_folds_partition_patients_evenly_in_any_input_order(
    patient_count, fold_count, validation_fraction, seed
):
    patients = [f"p{index}" for index in range(patient_count)]
    options = {"fold_count": fold_count, "validation_fraction": validation_fraction, "seed": seed}
    splits = [split_patients(patients, fold, **options) for fold in range(1, fold_count + 1)]
    assert sorted(patient for split in splits for patient in split.test) == sorted(patients)
    assert max(len(split.test) for split in splits) - min(len(split.test) for split in splits) <= 1
    for split in splits:
        assert sorted(split.training + split.validation + split.test) == sorted(patients)
        assert split.training
    assert split_patients(patients[::-1] * 2, 1, **options) == splits[0]


def test_split_is_stable_across_releases():
    # Stored runs contain no folds: `evaluate` recomputes them to find a model's training patients.
    split = split_patients("abcdefgh", 1, fold_count=3, validation_fraction=0.25, seed=0)
    assert ["".join(role) for role in split] == ["degh", "a", "bcf"]
