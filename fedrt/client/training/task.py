"""The interface that a learning task implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedrt.client.data.case import Case
from fedrt.client.data.geometry import Mask
from fedrt.client.data.rendering import PreviewImage
from fedrt.client.device import Device
from fedrt.client.networks.spec import NetworkFactory
from fedrt.client.networks.torch_utils import build_seeded_network, load_weights, to_numpy_weights
from fedrt.client.training.optimizer import OptimizerConfig
from fedrt.client.training.scores import Scores
from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import Study
from fedrt.shared.model.weights import Weights
from fedrt.shared.schema.summaries import MetricSpec
from fedrt.strategies.core.arm import Arm


@dataclass(frozen=True, kw_only=True, eq=False)
class PredictedArrays:
    """A prediction on the native grid of its scan."""

    masks: Mapping[str, Mask] = field(default_factory=dict)  # by structure name
    synthetic_hu: NDArray[np.int16] | None = None
    warnings: tuple[str, ...] = ()


class Task[CachedCase, Batch](ABC):
    """A learning problem: its preprocessing, network, loss, metrics and prediction.

    `CachedCase` is the type of a preprocessed case, and `Batch` that of a training batch.

    Attributes:
        metrics: The first is the primary metric, unless the study names another. Define them on
            the class; an instance may append metrics that depend on the study.
        baselines: Names of the strategies that need no model, for `score_baseline`.
        optimizer_config: The optimizer's hyperparameters.
    """

    metrics: tuple[MetricSpec, ...]
    baselines: ClassVar[tuple[str, ...]] = ()
    optimizer_config: ClassVar[OptimizerConfig] = OptimizerConfig()

    def __init__(
        self,
        study: Study,
        plan: Plan,
        device: Device,
        network_factory: NetworkFactory | None = None,
    ) -> None:
        """Store the arguments. `network_factory` is None unless the network is custom."""
        self.study = study
        self.plan = plan
        self.device = device
        self.network_factory = network_factory

    def create_network(self, weights: Weights | None = None, *, seed: int = 0) -> nn.Module:
        """Create a network on the device, in evaluation mode.

        Args:
            weights: A model's weights. Local tensors that it lacks keep their initial values.
            seed: The seed of the initial weights.
        """
        network = build_seeded_network(self.build_network, seed, self.device.torch_device).eval()
        if weights is None:
            return network
        initial_weights = to_numpy_weights(network.state_dict())
        return load_weights(
            network,
            {name: array for name, array in initial_weights.items() if self.is_local_tensor(name)}
            | weights,
        )

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Build one module that contains all trainable weights."""

    def is_local_tensor(self, tensor_name: str) -> bool:
        """Return whether a tensor stays at its site: it is never averaged or stored in a model."""
        return False

    @abstractmethod
    def preprocess_case(
        self, case: Case, sibling_cases: Sequence[Case], output_directory: Path
    ) -> None:
        """Do the work on `case` that all arms share, and cache the result.

        Args:
            case: The case to preprocess.
            sibling_cases: The same patient's other cases.
            output_directory: An empty directory for the cached files.

        Raises:
            FedrtError: The case is unusable. It is excluded, with this error as the reason.
        """

    @abstractmethod
    def load_preprocessed_case(self, case_directory: Path) -> CachedCase:
        """Open the files that `preprocess_case` wrote to `case_directory`."""

    @abstractmethod
    def sample_batch(
        self, patients: Sequence[Sequence[CachedCase]], batch_size: int, rng: np.random.Generator
    ) -> Batch:
        """Sample and augment a training batch.

        Args:
            patients: The cases of each training patient.
            batch_size: The number of samples.
            rng: The only permitted source of randomness.

        Returns:
            The batch, on the task's device.

        Raises:
            SiteError: `patients` lacks data that the task requires.
        """

    @abstractmethod
    def compute_loss(
        self, network: nn.Module, batch: Batch, arm: Arm, rng: np.random.Generator
    ) -> torch.Tensor:
        """Compute the training loss on `batch`.

        Args:
            network: The module from `create_network`, in training mode.
            batch: The result of `sample_batch`.
            arm: The arm in training, which may override the study's loss.
            rng: The only permitted source of randomness.

        Returns:
            One term per sample, whose sum is the batch loss; or a scalar if the loss does not
                decompose by sample, as with batch Dice. With batch normalization, each term also
                depends on the other samples.
        """

    @abstractmethod
    def compute_validation_scores(self, network: nn.Module, case: CachedCase) -> dict[str, float]:
        """Compute inexpensive scores for checkpoint selection.

        Returns:
            A score by structure, where higher is better. Empty if `case` cannot be scored.
        """

    def can_validate(self, case: CachedCase) -> bool:
        """Return whether `compute_validation_scores` gives a score for `case`."""
        return True

    @abstractmethod
    def score_case(self, networks: Sequence[nn.Module], case: CachedCase) -> Scores:
        """Score the ensemble `networks` on `case`.

        Returns:
            Values by structure and metric, or an empty dict if `case` cannot be scored. A task
                without structures uses the key `ALL`.
        """

    def score_baseline(self, baseline: str, case: CachedCase) -> Scores:
        """Score `case` as `score_case` does, with a member of `baselines` instead of a model.

        Raises:
            KeyError: The task has no such `baseline`.
        """
        raise KeyError(baseline)

    def compute_volumes_cm3(self, case: CachedCase) -> dict[str, float]:
        """Compute the volume of each reference contour, for the cohort table."""
        return {}

    def get_scan_metadata(self, case: CachedCase) -> dict[str, object]:
        """Return the preprocessing metadata of `case`, as columns of the site's scans.csv."""
        return {}

    @abstractmethod
    def render_previews(
        self, networks: Sequence[nn.Module], case: CachedCase
    ) -> list[PreviewImage]:
        """Render images of the prediction, or none if `case` cannot be scored."""

    @staticmethod
    def is_model_input(case: Case) -> bool:
        """Return whether `predict_case` applies to `case`."""
        return True

    @abstractmethod
    def predict_case(self, networks: Sequence[nn.Module], case: Case) -> PredictedArrays:
        """Predict for the scan of `case` with the ensemble `networks`, and write no file.

        Returns:
            Masks by study structure name, or a synthetic CT.

        Raises:
            FedrtError: The scan is unusable.
        """
