import numpy as np

from fedrt.shared.model.weights import upcast_to_float32


def test_upcast_matches_numpy_for_every_float16_value():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256).T
    assert upcast_to_float32(halves).dtype == np.float32
    np.testing.assert_array_equal(upcast_to_float32(halves), halves.astype(np.float32))
