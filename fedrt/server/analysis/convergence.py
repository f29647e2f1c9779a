"""Detection of models that had not converged when training ended.

The learning rate decays to zero, so every curve ends flat and its last rounds are uninformative.
The test therefore compares the final rounds with the middle ones, where the rate was still high.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Literal, NamedTuple

from fedrt.server.state.results import ArmRecord, StudyResults

MIDDLE_ROUND_FRACTIONS, FINAL_ROUND_FRACTIONS = (0.4, 0.7), (0.8, 1.0)
# Relative, because a curve has no unit. Learning rate decay alone lowers the loss slightly.
MIN_RELATIVE_GAINS = {"validation": 0.02, "training loss": 0.10}
MIN_LOSS_ROUNDS = 8  # below this, batch sampling noise dominates the loss


class ConvergenceTrend(NamedTuple):
    basis: Literal["validation", "training loss"]
    gain: float  # relative change from the middle to the final rounds; positive is better

    @property
    def normalized_gain(self) -> float:
        """The gain as a multiple of the threshold in `MIN_RELATIVE_GAINS`."""
        return max(0.0, self.gain / MIN_RELATIVE_GAINS[self.basis])

    @property
    def is_improving(self) -> bool:
        return self.normalized_gain > 1

    def is_improving_faster_than(self, other: ConvergenceTrend) -> bool:
        """Return whether more rounds would favor this model over `other`.

        After short training every model is still improving, so only the difference is informative.
        """
        return self.normalized_gain > other.normalized_gain + 1


def compute_trend(arm_records: Iterable[ArmRecord]) -> ConvergenceTrend | None:
    """Compute one model's trend over its folds and seeds, or None without a usable curve."""
    arm_records = list(arm_records)
    if (
        gain := _compute_relative_increase((arm.validation, arm.rounds_done) for arm in arm_records)
    ) is not None:
        return ConvergenceTrend("validation", gain)
    loss_increase = _compute_relative_increase(
        (arm.losses, arm.rounds_done) for arm in arm_records if arm.rounds_done >= MIN_LOSS_ROUNDS
    )
    return None if loss_increase is None else ConvergenceTrend("training loss", -loss_increase)


def compute_trends(results: StudyResults) -> dict[tuple[str, str], ConvergenceTrend]:
    """Compute the trend of each (scoring site, strategy) that has a usable curve."""
    arms_by_key = defaultdict(list)
    for arm in results.arms:
        arms_by_key[arm.scorers, arm.strategy].append(arm)
    return {
        (site, strategy): trend
        for (sites, strategy), site_arms in arms_by_key.items()
        if (trend := compute_trend(site_arms))
        for site in sites
    }


def _compute_relative_increase(curves: Iterable[tuple[Mapping[int, float], int]]) -> float | None:
    window_means = []
    for curve, round_count in curves:
        middle_values, final_values = (
            [
                value
                for round_number, value in curve.items()
                if low < round_number / round_count <= high
            ]
            for low, high in (MIDDLE_ROUND_FRACTIONS, FINAL_ROUND_FRACTIONS)
        )
        if middle_values and final_values:
            window_means.append((fmean(middle_values), fmean(final_values)))
    if not window_means:
        return None
    middle_mean, final_mean = map(fmean, zip(*window_means, strict=True))
    return (final_mean - middle_mean) / (max(abs(middle_mean), abs(final_mean)) or 1)
