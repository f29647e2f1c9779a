from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.server.aggregation.fedavg import FedAvgAggregator
from fedrt.shared.model.weights import (
    SCALE_SUFFIX,
    cast_kernels,
    deserialize_weights,
    encode_update,
    serialize_weights,
)
from tests.errors import raises_code


def aggregate_updates(updates, counts, global_weights=None):
    aggregator = FedAvgAggregator(global_weights or updates[0])
    for site_index, (update, count) in enumerate(zip(updates, counts, strict=True)):
        aggregator.add_update(f"site-{site_index}", update, count)
    return aggregator.compute_weights()


@given(st.lists(st.integers(1, 500), min_size=1, max_size=8))
def test_mean_equals_the_exact_mean_rounded_once(counts):
    rng = np.random.default_rng(counts)
    updates = [
        {"w": (rng.normal(size=6) * 10.0 ** rng.integers(-3, 3)).astype("f4")} for _ in counts
    ]
    exact = [
        sum(
            Fraction(float(update["w"][i])) * count
            for update, count in zip(updates, counts, strict=True)
        )
        / sum(counts)
        for i in range(6)
    ]
    np.testing.assert_array_equal(
        aggregate_updates(updates, counts)["w"], np.float32([*map(float, exact)])
    )


def test_identical_updates_are_unchanged_including_integers():
    update = {
        "kernel": np.random.default_rng(0).normal(size=(9, 9)).astype(np.float16),
        "counts": np.array([*range(1, 101), 2**62 + 1]),
        "steps": np.array(25),
        "flags": np.array([True, False]),
    }
    global_weights = update | {"steps": np.array(0)}
    result = deserialize_weights(
        serialize_weights(
            aggregate_updates(
                [encode_update(update, global_weights)] * 6, [3, 7, 11, 13, 17, 19], global_weights
            )
        )
    )
    for name, array in update.items():
        np.testing.assert_array_equal(result[name], array, strict=True)


@pytest.mark.parametrize(
    ("invalid_update", "count"),
    [
        ({"w": np.float32([1, np.nan])}, 1),
        ({"w": np.float32([1, np.inf])}, 1),
        ({"w": np.float32([1])}, 1),  # would broadcast
        ({"w": np.int64([1, 1])}, 1),
        ({"v": np.float32([1, 1])}, 1),
        ({"w": np.float32([1, 1])}, 0),
    ],
)
def test_invalid_update_is_rejected_with_the_site_name(invalid_update, count):
    with raises_code("invalid-update", match="site-1"):
        aggregate_updates([{"w": np.float32([1, 2])}, invalid_update], [1, count])


def test_only_kernels_are_cast_to_float16():
    weights = {"kernel": np.ones((100, 100), np.float32), "variance": np.float32([1e6])}
    packed = serialize_weights(cast_kernels(weights, "float16"))
    assert len(packed) < 0.51 * weights["kernel"].nbytes
    assert deserialize_weights(packed)["variance"] == 1e6


@given(st.lists(st.integers(1, 500), min_size=1, max_size=8), st.floats(-6, 1))
def test_int8_deltas_give_the_mean_within_half_a_step(counts, log_delta):
    rng = np.random.default_rng(counts)
    global_weights = {"w": rng.normal(size=(7, 5)).astype("f2")}
    site_weights = [
        global_weights["w"] + rng.normal(0, 10**log_delta, (7, 5)).astype("f4") for _ in counts
    ]
    updates = [
        deserialize_weights(serialize_weights(encode_update({"w": kernel}, global_weights)))
        for kernel in site_weights
    ]
    exact = np.average(site_weights, axis=0, weights=counts)
    half_step = max(np.abs(kernel - global_weights["w"]).max() for kernel in site_weights) / 254
    float16_rounding = np.abs(exact) / 2**11 + 2**-25
    error = np.abs(aggregate_updates(updates, counts, global_weights)["w"] - exact)
    assert (error <= 1.001 * (half_step + float16_rounding)).all()


def test_int8_delta_takes_a_quarter_of_the_bytes():
    weights = {"kernel": np.ones((100, 100), np.float32)}
    update = encode_update(weights, cast_kernels(weights, "float16"))
    assert len(serialize_weights(update)) < 0.26 * weights["kernel"].nbytes


@pytest.mark.parametrize(
    ("invalid_update", "code", "cause"),
    [
        ({"w": np.float16([[1, 1]])}, "invalid-update", "tensor names"),
        (
            {"w": np.int8([[1, 1]]), "w" + SCALE_SUFFIX: np.float32([1, 1])},
            "invalid-update",
            "shape",
        ),
        (
            {"w": np.int8([[1, 1]]), "w" + SCALE_SUFFIX: np.array(np.nan, "f4")},
            "invalid-update",
            "NaN",
        ),
        (
            {"w": np.int8([[0, -99]]), "w" + SCALE_SUFFIX: np.array(1e3, "f4")},
            "weight-overflow",
            "float16",
        ),
    ],
)
def test_invalid_int8_delta_is_rejected(invalid_update, code, cause):
    with raises_code(code, match=cause):
        aggregate_updates([invalid_update], [1], global_weights={"w": np.float16([[1, 2]])})


def test_non_contiguous_array_is_serialized_by_value():
    transposed = np.arange(6.0).reshape(2, 3).T
    np.testing.assert_array_equal(
        deserialize_weights(serialize_weights({"w": transposed}))["w"], transposed
    )
