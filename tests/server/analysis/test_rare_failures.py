import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedrt.server.analysis.claims import bound_failure_rate, compute_bounded_p_value

gain_samples = st.lists(st.floats(-1, 1) | st.just(-1.0), min_size=2, max_size=40).map(np.array)


@pytest.mark.parametrize("patient_count", [5, 20, 100, 170, 200, 500, 2000])
@pytest.mark.parametrize(("loss", "typical_gain"), [(1, 0), (0.8, 0), (1, 0.1), (0.1, 0.3)])
def test_bounded_test_holds_its_level_exactly_at_the_margin(patient_count, loss, typical_gain):
    failure_rate = (typical_gain + 0.02) / (typical_gain + loss)  # the mean gain is -0.02
    counts = np.arange(patient_count + 1)
    fractions = counts / patient_count
    means = typical_gain - fractions * (typical_gain + loss)
    sds = (typical_gain + loss) * np.sqrt(counts * (1 - fractions) / (patient_count - 1))
    p_values = np.array(
        [
            compute_bounded_p_value(mean, sd, patient_count, threshold=-0.02, max_loss=1)
            for mean, sd in zip(means, sds, strict=True)
        ]
    )
    probabilities = stats.binom.pmf(counts, patient_count, failure_rate)
    for level in (0.05, 0.004):
        assert probabilities[p_values < level].sum() <= level


def test_bounded_test_needs_few_more_patients_than_any_valid_test():
    # With fewer patients, a model that misses 2% of them shows no miss in over 5% of studies.
    min_count = int(np.ceil(np.log(0.05) / np.log(0.98)))
    counts = [min_count - 1, round(1.3 * min_count)]
    p_values = compute_bounded_p_value(0, 0.005, counts, threshold=-0.02, max_loss=1)
    assert p_values[0] > 0.05 > p_values[1]


@given(gain_samples)
def test_failure_bound_covers_the_clopper_pearson_bound_of_the_true_count(gains):
    test = stats.binomtest(int((gains <= -0.2).sum()), len(gains), alternative="less")
    bound = bound_failure_rate(gains.mean(), gains.std(ddof=1), len(gains), failure_loss=0.2)
    assert bound >= test.proportion_ci().high - 1e-9
