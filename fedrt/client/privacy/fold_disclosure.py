"""What a site may release about the variance between its folds' models."""

import math

import numpy as np
from numpy.typing import NDArray

from fedrt.shared.schema.summaries import FoldSummary, compute_jackknife_error

ROUNDING_STEPS_PER_OCTAVE = 4  # of a released standard error


def summarize_folds(
    differences: NDArray,
    fold_numbers: NDArray,
    *,
    min_patients: int,
    can_release_means: bool,
    is_rounded: bool,
) -> FoldSummary:
    """Summarize per-patient `differences` by fold, in as much detail as the policy allows.

    Args:
        differences: One value for each patient.
        fold_numbers: The test fold of each patient.
        min_patients: The fewest patients behind any released statistic.
        can_release_means: Whether each fold's mean is safe, from small cells and from differencing.
        is_rounded: Whether the overall mean is rounded, which a further statistic would undo.
    """
    _, fold_indices, patient_counts = np.unique(
        fold_numbers, return_inverse=True, return_counts=True
    )
    fold_count = len(patient_counts)
    means = np.bincount(fold_indices, differences) / patient_counts
    if can_release_means and not is_rounded:
        return FoldSummary(
            fold_count=fold_count,
            patient_counts=tuple(patient_counts.tolist()),
            means=tuple(means.tolist()),
        )
    # With two folds, the standard error and the overall mean determine both folds' means. With few
    # patients beyond one per fold, the variance within folds would describe only those patients.
    if is_rounded or fold_count < 3 or len(differences) - fold_count < min_patients:
        return FoldSummary(fold_count=fold_count)
    standard_error = compute_jackknife_error(patient_counts.tolist(), means.tolist())
    return FoldSummary(fold_count=fold_count, standard_error=_round_up(standard_error))


def _round_up(value: float) -> float:
    """Round `value` up on a geometric grid, so that it is no exact equation in the scores."""
    if not value:
        return 0.0
    exponent = math.ceil(ROUNDING_STEPS_PER_OCTAVE * math.log2(value))
    return 2 ** (exponent / ROUNDING_STEPS_PER_OCTAVE)
