"""Aggregation of the sites' model updates into the next global weights."""

from typing import Protocol

from fedrt.server.aggregation.fedavg import FedAvgAggregator
from fedrt.shared.model.weights import Weights


class Aggregator(Protocol):
    """Combines the updates of one round."""

    def add_update(self, site: str, update: Weights, patient_count: int) -> None:
        """Add one site's update. Call in a fixed site order: rounding depends on it.

        Args:
            site: The site's name, for error messages.
            update: The site's output of `encode_update`. It is untrusted.
            patient_count: The number of patients that the site trained on.

        Raises:
            FedrtError: `update` does not match the model or is not finite, or `patient_count` is 0.
        """

    def compute_weights(self) -> Weights:
        """Compute the next global weights, after at least one `add_update`.

        Returns:
            Weights with the names, shapes and dtypes of the current global weights.

        Raises:
            FedrtError: A result exceeds the range of its dtype.
        """


def create_aggregator(global_weights: Weights) -> Aggregator:
    """Create the aggregator for a round that starts from `global_weights`."""
    return FedAvgAggregator(global_weights)
