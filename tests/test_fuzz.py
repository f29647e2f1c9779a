"""Mutated files give a result or a FedrtError. Set FEDRT_FUZZ_CASES to fuzz for longer."""

import os
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from tests.fuzzing import FUZZ_TARGET_FACTORIES, iter_fuzz_outcomes

CASE_COUNT = int(os.environ.get("FEDRT_FUZZ_CASES", 100))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", FUZZ_TARGET_FACTORIES)
def test_mutated_file_raises_only_fedrt_error(tmp_path, name):
    outcomes = iter_fuzz_outcomes(
        FUZZ_TARGET_FACTORIES[name](tmp_path), np.random.default_rng(CASE_COUNT)
    )
    counts = Counter(outcome for _, outcome in islice(outcomes, CASE_COUNT))
    assert counts["rejected"]
    assert not (name == "model" and counts["changed"])  # its checksum covers all content
