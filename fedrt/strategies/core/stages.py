"""The training stages of one arm: hyperparameter trials, then optional recall retraining."""

import itertools
import math
from dataclasses import replace

from fedrt.shared.config.study import Study
from fedrt.strategies.core.arm import Arm

HALVING_ROUND_FRACTIONS = (1 / 8, 1 / 4, 1 / 2)  # of the rounds
RECALL_RETRAINING_STEP_FRACTION = 0.25  # of the steps, in addition to the schedule


def build_trials(arm: Arm, study: Study) -> list[Arm]:
    """Build one trial per initialization and learning rate, or return `[arm]` without a search."""
    experiments = study.experiments
    init_indices = range(1 if arm.parent_arm else experiments.starts)
    learning_rates = experiments.learning_rates if arm.owner in arm.trainers else ()
    configurations = list(
        itertools.product(init_indices, learning_rates or (arm.schedule.learning_rate,))
    )
    if not arm.trainers or (len(configurations) == 1 and not learning_rates):
        return [arm]
    # Initializations can be ranked early; a low learning rate needs more rounds.
    fractions = HALVING_ROUND_FRACTIONS if learning_rates else HALVING_ROUND_FRACTIONS[:1]
    halving_rounds = tuple(
        sorted({math.ceil(fraction * arm.schedule.rounds) for fraction in fractions})
    )
    return [
        replace(
            arm,
            stage=f"trial-{trial_number}",
            init_index=init_index,
            schedule=replace(
                arm.schedule, learning_rate=learning_rate, halving_rounds=halving_rounds
            ),
        )
        for trial_number, (init_index, learning_rate) in enumerate(configurations, 1)
    ]


def count_retained_trials(trial_count: int, halving_rounds: tuple[int, ...]) -> dict[int, int]:
    """Map each halving round to the trial count after it: half, and one after the last."""
    count_by_round = {
        round_number: math.ceil(trial_count / 2**halving_count)
        for halving_count, round_number in enumerate(halving_rounds, 1)
    }
    return count_by_round | dict.fromkeys(halving_rounds[-1:], 1)


def count_planned_rounds(arm: Arm, study: Study) -> int:
    """Count the rounds of all trials, without recall retraining."""
    trials = build_trials(arm, study)
    round_count, completed_rounds, trial_count = 0, 0, len(trials)
    for round_number, retained_count in (
        *count_retained_trials(trial_count, trials[0].schedule.halving_rounds).items(),
        (arm.schedule.rounds, 1),
    ):
        round_count, completed_rounds, trial_count = (
            round_count + trial_count * (round_number - completed_rounds),
            round_number,
            retained_count,
        )
    return round_count


def count_planned_steps(arm: Arm, study: Study) -> int:
    """Count the steps at each training site over the rounds of `count_planned_rounds`."""
    schedule = arm.schedule
    return (
        schedule.steps + (count_planned_rounds(arm, study) - schedule.rounds) * schedule.local_steps
    )


def build_recall_retraining_stage(trial: Arm) -> Arm:
    """Build a stage whose loss weights false negatives four times as much as false positives."""
    steps = math.ceil(RECALL_RETRAINING_STEP_FRACTION * trial.schedule.steps)
    return replace(
        trial,
        stage=f"{trial.stage}-rescue".lstrip("-"),
        previous_stage=trial,
        loss="tversky",
        schedule=replace(trial.schedule, steps=steps, halving_rounds=()),
    )


def build_stages(arm: Arm, study: Study) -> list[Arm]:
    """Build every stage that `study` allows for `arm`."""
    trials = build_trials(arm, study)
    return trials + [
        build_recall_retraining_stage(trial)
        for trial in trials
        if study.experiments.rescue and arm.trainers
    ]
