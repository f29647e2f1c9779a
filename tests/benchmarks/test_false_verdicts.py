"""A quick subset of the simulation in benchmarks/false_verdicts.py."""

import pytest

from benchmarks.false_verdicts import (
    LARGE_GAIN,
    MARGIN,
    NOMINAL_LEVELS,
    SCENARIOS,
    count_claims,
    exceeds_level,
)


@pytest.mark.parametrize(
    ("scenario_name", "gain", "patient_count"),
    [
        ("5% misses", 0, 5),
        ("5% misses", 0, 20),
        ("Fold SD 0.01", 0, 50),
        ("Fold SD 0.03, 2 folds", MARGIN, 7),
        ("Fold SD 0.03, no fold statistics", 0, 20),
        ("Normal", MARGIN, 10),
    ],
)
def test_no_claim_exceeds_its_nominal_level(scenario_name, gain, patient_count):
    counts = count_claims(SCENARIOS[scenario_name], gain, patient_count, study_count=150)
    assert [
        claim for claim in NOMINAL_LEVELS if exceeds_level(counts.errors[claim], 150, claim)
    ] == []


@pytest.mark.parametrize(
    ("gain", "claims"),
    [(LARGE_GAIN, ("better, worse", "better_by_margin", "advice")), (0, ("typically similar",))],
)
def test_twenty_patients_decide_clear_cases(gain, claims):
    counts = count_claims(SCENARIOS["Normal"], gain, patient_count=20, study_count=50)
    assert min(counts.claims[claim] for claim in claims) >= 45
