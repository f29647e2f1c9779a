"""The error rate and power of each claim in verdicts.csv, on seeded synthetic Dice scores.

    python benchmarks/false_verdicts.py [--studies 400]

Every study passes through a site's disclosure control and the coordinator's verdicts. The exit
status is 1 if an error rate exceeds its nominal level beyond sampling error.
"""

import argparse
import itertools
import sys
import time
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from fedrt.client.privacy.disclosure import summarize_scores
from fedrt.client.privacy.outcomes import StudyScores
from fedrt.client.training.scores import ScoreSeries
from fedrt.server.analysis.tables import build_comparison_rows, build_score_rows
from fedrt.server.analysis.verdict_rows import ModelFinding, Verdict
from fedrt.server.analysis.verdicts import VerdictAnalyzer
from fedrt.server.state.results import StudyResults
from fedrt.shared.config.study import ALL, MAX_SITES, Study, StudyManifest
from fedrt.shared.schema.summaries import MetricSpec, StrategyVariant

MARGIN, LARGE_GAIN, MISS_LOSS = 0.02, 0.06, 0.8
DICE = MetricSpec(name="dice", title="Dice", unit="", better="higher", step=0.005, margin=MARGIN)
STRATEGIES = ("multi-site", "fine-tune", "single-site", "third-party")
PATIENT_COUNTS = (5, 10, 20, 50, 100)
NULL_GAINS = (-MARGIN, 0, MARGIN)  # the boundaries of the claims, where errors are most frequent
NOMINAL_LEVELS = {
    "direction": 0.05,
    "better, worse": 0.05,
    "better_by_margin": 0.025,
    "non_inferior": 0.05,
    "equivalent": 0.05,
    "advice": 0.05,
    "typically similar": 0.05,
    "typically_non_inferior": 0.05,
    "failure_rate_high": 0.05,
}
# The true gain at which each claim's power is reported.
POWER_GAINS = dict.fromkeys(("better, worse", "better_by_margin", "advice"), LARGE_GAIN)
POWER_GAINS |= dict.fromkeys(("typically similar", "non_inferior", "equivalent"), 0)


class Scenario(NamedTuple):
    """The distribution of paired differences. All sites and structures share the fold effects."""

    patient_sd: float = 0.02
    is_heavy_tailed: bool = False  # Student's t with 3 degrees of freedom
    miss_rate: float = 0  # of the alternative, which then loses `MISS_LOSS`
    fold_sd: float = 0
    fold_count: int = 5
    has_fold_statistics: bool = True  # false for the summaries of earlier releases
    alternative_count: int = 1
    structures: tuple[str, ...] = ()
    pooled_site_count: int = 0  # if set, the total over this many sites is judged
    study_fraction: float = 1  # of `--studies`, for the slower scenarios


SCENARIOS = {
    "Normal": Scenario(),
    "Student's t, 3 df": Scenario(is_heavy_tailed=True),
    "5% misses": Scenario(patient_sd=0.005, miss_rate=0.05),
    "2.5% misses, fold SD 0.005": Scenario(patient_sd=0.005, miss_rate=0.025, fold_sd=0.005),
    "Fold SD 0.01": Scenario(fold_sd=0.01),
    "Fold SD 0.03, 2 folds": Scenario(fold_sd=0.03, fold_count=2),
    "Fold SD 0.03, no fold statistics": Scenario(
        fold_sd=0.03, has_fold_statistics=False, study_fraction=0.5
    ),
    "Fold SD 0.01, 3 sites pooled": Scenario(
        fold_sd=0.01, pooled_site_count=3, study_fraction=0.25
    ),
    "Fold SD 0.01, family of 6": Scenario(
        fold_sd=0.01, alternative_count=2, structures=("X", "Y"), study_fraction=0.25
    ),
}


class ClaimCounts(NamedTuple):
    """Counts of studies, by claim. Any false claim in its family makes a study an error."""

    study_count: int
    errors: Counter
    claims: Counter  # the fraction of a family's rows that make the claim, summed over studies


def draw_differences(rng, scenario, gain, fold_effects, patient_count):
    """Draw one site's differences, by alternative, structure and patient."""
    shape = scenario.alternative_count, len(scenario.structures) or 1, patient_count
    noise = (
        rng.standard_t(3, shape) / 3**0.5 if scenario.is_heavy_tailed else rng.normal(size=shape)
    )
    fold_indices = np.arange(patient_count) % scenario.fold_count
    differences = gain + fold_effects[:, None, fold_indices] + scenario.patient_sd * noise
    return np.where(rng.random(shape) < scenario.miss_rate, -MISS_LOSS, differences)


def summarize_site(rng, study, scenario, differences):
    default_scores = rng.uniform(0.8, 0.85, differences.shape[1:])
    series = []
    for name, scores in zip(
        STRATEGIES, [default_scores, *(default_scores + differences)], strict=False
    ):
        table = {
            f"p{index:03}": {
                structure: {"dice": score}
                for structure, score in zip(study.structures or (ALL,), row, strict=True)
            }
            for index, row in enumerate(scores.clip(0, 1).T.tolist())
        }
        series.append(ScoreSeries(StrategyVariant(base=name), [table]))
    folds = {patient: index % study.folds + 1 for index, patient in enumerate(table)}
    scores = StudyScores(
        study, (DICE,), series, [], {}, folds if scenario.has_fold_statistics else {}
    )
    return summarize_scores(scores, min_patients=5)


def build_verdict_rows(study, summaries):
    manifest = StudyManifest(study=study, sites=tuple(summaries))
    results = StudyResults.model_construct(manifest=manifest, summaries=summaries, arms=())
    analyzer = VerdictAnalyzer(results, build_score_rows(results), build_comparison_rows(results))
    return [row for row in analyzer.build_rows() if row.family == "advice"]


def iter_studies(rng, scenario, gain, patient_count, study_count):
    """Yield each study's rows, with the fold effects by alternative and fold."""
    structures = (
        {"structures": scenario.structures} if scenario.structures else {"task": "cbct-to-ct"}
    )
    study = Study(folds=scenario.fold_count, **structures)
    shape = study_count, scenario.alternative_count, scenario.fold_count

    def summarize_sites(effects_by_site):
        return {
            f"s{index}": summarize_site(
                rng, study, scenario, draw_differences(rng, scenario, gain, effects, patient_count)
            )
            for index, effects in enumerate(effects_by_site)
        }

    effects_by_study = rng.normal(0, scenario.fold_sd, shape)
    if scenario.pooled_site_count:
        for effects in effects_by_study:
            rows = build_verdict_rows(
                study, summarize_sites([effects] * scenario.pooled_site_count)
            )
            yield [row for row in rows if row.site == ALL], effects
        return
    # Sites are judged independently, so each site of a batch is one study.
    for batch in itertools.batched(effects_by_study, MAX_SITES, strict=False):
        rows = build_verdict_rows(study, summarize_sites(batch))
        for index, effects in enumerate(batch):
            yield [row for row in rows if row.site == f"s{index}"], effects


def check_claims(row, scenario, typical_gain, typical_model_gain):
    """Return {claim: (is made, is false)} for one row."""

    def add_misses(gain):
        return gain - scenario.miss_rate * (gain + MISS_LOSS)

    mean_gain, mean_model_gain = add_misses(typical_gain), add_misses(typical_model_gain)
    is_wrong_direction = typical_gain <= 0 if row.direction == "ahead" else mean_gain >= 0
    is_advised = row.is_model_superior or row.advised == row.strategy  # one of several is advised
    return {
        "direction": (bool(row.direction), is_wrong_direction),
        "better, worse": (row.verdict in (Verdict.BETTER, Verdict.WORSE), is_wrong_direction),
        "better_by_margin": (row.better_by_margin, typical_gain <= MARGIN),
        "non_inferior": (row.non_inferior, mean_gain <= -MARGIN),
        "equivalent": (row.verdict == Verdict.EQUIVALENT, abs(mean_gain) >= MARGIN),
        "advice": (is_advised, typical_model_gain <= MARGIN),
        "typically similar": (
            row.model_finding == ModelFinding.SIMILAR,
            min(abs(typical_model_gain), abs(mean_model_gain)) >= MARGIN,
        ),
        "typically_non_inferior": (row.typically_non_inferior, typical_model_gain <= -MARGIN),
        "failure_rate_high": (True, row.failure_rate_high < scenario.miss_rate),
    }


def count_claims(scenario, gain, patient_count, study_count, seed=0):
    """Simulate studies in which each alternative's typical gain is `gain`."""
    rng = np.random.default_rng(seed)
    counts = ClaimCounts(study_count, Counter(), Counter())
    fold_indices = np.arange(patient_count) % scenario.fold_count
    for rows, effects in iter_studies(rng, scenario, gain, patient_count, study_count):
        model_gains = dict(
            zip(STRATEGIES[1:], gain + effects[:, fold_indices].mean(1), strict=False)
        )
        outcomes = [check_claims(row, scenario, gain, model_gains[row.strategy]) for row in rows]
        for claim in NOMINAL_LEVELS:
            counts.errors[claim] += any(all(outcome[claim]) for outcome in outcomes)
            counts.claims[claim] += np.mean([outcome[claim][0] for outcome in outcomes])
    return counts


def exceeds_level(error_count, study_count, claim, test_count=1):
    """Test the count against the nominal level, at 1% over `test_count` such tests."""
    return binom.sf(error_count - 1, study_count, NOMINAL_LEVELS[claim]) < 0.01 / test_count


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|")


def main(study_count):
    cells = list(itertools.product(SCENARIOS, (*NULL_GAINS, LARGE_GAIN), PATIENT_COUNTS))
    cells += [(name, gain, 300) for name in list(SCENARIOS)[:4:3] for gain in (0, LARGE_GAIN)]
    counts = {}
    for seed, (name, gain, patient_count) in enumerate(cells):
        fraction = SCENARIOS[name].study_fraction / (1 if gain in NULL_GAINS else 4)
        counts[name, gain, patient_count] = count_claims(
            SCENARIOS[name], gain, patient_count, max(1, round(study_count * fraction)), seed
        )
    groups = {cell: [entry] for cell, entry in counts.items()}
    for name, gain in itertools.product(SCENARIOS, NULL_GAINS):
        groups[name, gain] = [counts[name, gain, count] for count in PATIENT_COUNTS]
    totals = {
        (claim, *key): (
            sum(entry.errors[claim] for entry in group),
            sum(entry.study_count for entry in group),
        )
        for key, group in groups.items()
        for claim in NOMINAL_LEVELS
    }

    def format_error_rate(claim, name, *patient_count):
        """Format the rate at the least favorable true gain."""
        fractions = (totals[claim, name, gain, *patient_count] for gain in NULL_GAINS)
        return f"{100 * max(errors / studies for errors, studies in fractions):.1f}"

    for claim, level in NOMINAL_LEVELS.items():
        print_table(
            f"Error rate of {claim} (%, nominal {100 * level:g}), by patients",
            ["Scores", *PATIENT_COUNTS, "All"],
            [
                [
                    name,
                    *(format_error_rate(claim, name, count) for count in PATIENT_COUNTS),
                    format_error_rate(claim, name),
                ]
                for name in SCENARIOS
            ],
        )
    for claim, gain in POWER_GAINS.items():
        patient_counts = (*PATIENT_COUNTS, 300)
        rows = [
            [name]
            + [
                f"{100 * entry.claims[claim] / entry.study_count:.0f}" if entry else ""
                for entry in (counts.get((name, gain, count)) for count in patient_counts)
            ]
            for name in SCENARIOS
        ]
        title = f"Rate of {claim} (%) at a typical gain of {gain}, by patients"
        print_table(title, ["Scores", *patient_counts], rows)
    excesses = [key for key, total in totals.items() if exceeds_level(*total, key[0], len(totals))]
    total_count = sum(entry.study_count for entry in counts.values())
    print(f"\n{total_count} studies in {time.process_time():.0f} s of CPU time.")
    print(f"Above the nominal level beyond sampling error: {excesses or 'none'}")
    return bool(excesses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400, help="for each gain and patient count")
    sys.exit(main(parser.parse_args().studies))
