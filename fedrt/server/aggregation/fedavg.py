"""FedAvg: the mean of the sites' weights, weighted by training patient count."""

from concurrent.futures import ThreadPoolExecutor

from numpy.typing import NDArray

from fedrt.shared.errors import FedrtError
from fedrt.shared.model.weights import (
    Weights,
    create_codecs,
    find_weight_mismatch,
    make_update_placeholder,
)

DIVERGENCE_HINT = "If training diverged, lower `learning_rate` and start a new run."
AGGREGATION_THREAD_COUNT = 4  # NumPy's float16 cast is slow, and all sites wait for it


class FedAvgAggregator:
    """An `Aggregator` with a running sum, so that memory does not grow with the site count."""

    def __init__(self, global_weights: Weights) -> None:
        self._codecs = create_codecs(global_weights)
        self._update_template = make_update_placeholder(global_weights)
        self._weighted_sums: Weights = {}
        self._patient_count = 0

    def add_update(self, site: str, update: Weights, patient_count: int) -> None:
        mismatch = (
            find_weight_mismatch(update, expected_weights=self._update_template)
            if patient_count
            else "a patient count of 0"
        )
        if mismatch:
            raise FedrtError(
                f"The update from {site} has {mismatch}, so it was not aggregated.",
                code="invalid-update",
                hint=DIVERGENCE_HINT,
            )
        for name, codec in self._codecs.items():
            term = codec.decode(update, patient_count)
            if name in self._weighted_sums:
                self._weighted_sums[name] += term
            else:
                self._weighted_sums[name] = term
        self._patient_count += patient_count

    def compute_weights(self) -> Weights:
        with ThreadPoolExecutor(AGGREGATION_THREAD_COUNT) as executor:
            tensors = executor.map(self._compute_tensor_mean, self._codecs)
            return dict(zip(self._codecs, tensors, strict=True))

    def _compute_tensor_mean(self, name: str) -> NDArray:
        try:
            return self._codecs[name].restore_tensor(
                self._weighted_sums[name] / self._patient_count
            )
        except OverflowError as error:
            raise FedrtError(str(error), code="weight-overflow", hint=DIVERGENCE_HINT) from error
