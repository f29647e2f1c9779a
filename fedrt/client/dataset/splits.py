"""Training, validation and test splits, determined only by patient ids and the study's seed."""

from collections.abc import Iterable
from typing import NamedTuple

from fedrt.shared.records import compute_digest


def partition_patients(
    patient_ids: Iterable[str], partition_count: int, *salt: object
) -> list[list[str]]:
    """Sort `patient_ids` by salted SHA-256 and split them round-robin."""
    shuffled = sorted(set(patient_ids), key=lambda patient: compute_digest(*salt, patient))
    return [shuffled[index::partition_count] for index in range(partition_count)]


class Split(NamedTuple):
    training: list[str]
    validation: list[str]
    test: list[str]


def split_patients(
    patient_ids: Iterable[str],
    fold: int | None,
    *,
    fold_count: int,
    validation_fraction: float,
    seed: int,
) -> Split:
    """Return the split for the one-based `fold`. With `fold=None`, the test set is empty."""
    patient_ids = set(patient_ids)
    test = partition_patients(patient_ids, fold_count, "folds", seed)[fold - 1] if fold else []
    (remaining,) = partition_patients(patient_ids.difference(test), 1, "validation", seed, fold)
    # Rounded down: a very small site needs every patient for training.
    validation_count = int(validation_fraction * len(remaining))
    return Split(
        sorted(remaining[validation_count:]), sorted(remaining[:validation_count]), sorted(test)
    )
