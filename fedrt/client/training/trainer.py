"""Local training of an arm. Each round starts from a checkpoint, so resuming is exact."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from fedrt.client.networks.torch_utils import load_weights, set_dropout_generator, to_numpy_weights
from fedrt.client.training.optimizer import Optimizer
from fedrt.client.training.task import Task
from fedrt.shared.errors import ErrorCode, SiteError
from fedrt.shared.model.file import MODEL_FILE_SUFFIX, read_tensors, write_tensors
from fedrt.shared.model.weights import Weights, find_weight_mismatch, make_placeholder
from fedrt.shared.records import VersionedRecord, compute_digest
from fedrt.strategies.core.arm import Arm

PatientCases = Sequence[Sequence[Any]]  # each patient's preprocessed cases
OPTIMIZER_KEY_PREFIX = "optimiser/"


class CheckpointMetadata(VersionedRecord):
    loss: float


class ValidationScores(VersionedRecord):
    """A validation score for each patient."""

    scores: list[float]


class Trainer:
    """Trains at one site. Weights that it takes or returns exclude the task's local tensors."""

    def __init__(
        self,
        task: Task,
        site_name: str,
        checkpoint_directory: Path,
        check_interrupt: Callable[[], None],
    ) -> None:
        self._task = task
        self._site_name = site_name
        self._checkpoint_directory = checkpoint_directory
        self._check_interrupt = check_interrupt
        self._network = task.create_network()
        initial_weights = to_numpy_weights(self._network.state_dict())
        self._local_weights = {
            name: array for name, array in initial_weights.items() if task.is_local_tensor(name)
        }
        self._placeholder_weights = {
            name: make_placeholder(array.shape, array.dtype)
            for name, array in initial_weights.items()
        }
        self.weight_template = self._exclude_local_tensors(self._placeholder_weights)

    def create_initial_weights(self, arm: Arm) -> Weights:
        return self._exclude_local_tensors(self._initialize_weights(arm))

    def load_network(self, weights: Weights) -> nn.Module:
        """Load `weights` into the site's single network, and return it in evaluation mode."""
        return load_weights(self._network, self._local_weights | weights).eval()

    def train_round(
        self, arm: Arm, round_number: int, start_weights: Weights, patients: PatientCases
    ) -> tuple[Weights, float | None]:
        """Train one round, and return the weights and the mean loss (None if it diverged).

        Tensors that `start_weights` lacks come from this site's previous round.
        """
        if self._get_checkpoint_path(arm, round_number).exists():
            return self.load_round_result(arm, round_number)
        previous_weights, state, _ = (
            self._load_checkpoint(arm, round_number - 1)
            if round_number > 1
            else (self._initialize_weights(arm), {}, 0)
        )
        network, task = self.load_network(previous_weights | start_weights).train(), self._task
        optimizer = Optimizer(
            task.study.training.optimiser,
            network,
            config=task.optimizer_config,
            schedule=arm.schedule,
            device=task.device,
            state=state,
        )
        # Hyperparameter trials share a seed, so that sampling noise does not rank them.
        rng = np.random.default_rng(
            self._derive_seed(arm.model_id, bool(arm.previous_stage), self._site_name, round_number)
        )
        set_dropout_generator(
            network, torch.Generator(task.device.torch_device).manual_seed(int(rng.integers(2**62)))
        )

        losses = []
        for step in arm.schedule.get_round_steps(round_number):
            for _ in range(arm.schedule.accumulation_steps):
                self._check_interrupt()
                batch = task.sample_batch(patients, arm.schedule.batch_size, rng)
                batch_loss = task.compute_loss(network, batch, arm, rng).sum()
                optimizer.accumulate_gradients(batch_loss / arm.schedule.accumulation_steps)
                losses.append(batch_loss.detach())  # read once at the end, to avoid GPU syncs
            optimizer.step(step)
        loss, weights = float(torch.stack(losses).mean()), to_numpy_weights(network.state_dict())
        if not np.isfinite(loss) or find_weight_mismatch(
            weights, expected_weights=self._placeholder_weights
        ):
            return {}, None

        state = optimizer.state_dict() if round_number < arm.schedule.rounds else {}
        tensors = weights | {OPTIMIZER_KEY_PREFIX + name: array for name, array in state.items()}
        write_tensors(
            self._get_checkpoint_path(arm, round_number), tensors, CheckpointMetadata(loss=loss)
        )
        # A local arm keeps each validated checkpoint, since it may be selected as the best.
        if not (arm.is_local and arm.schedule.is_validation_round(round_number - 1)):
            self._get_checkpoint_path(arm, round_number - 1).unlink(missing_ok=True)
        return self._exclude_local_tensors(weights), loss

    def load_round_result(self, arm: Arm, round_number: int) -> tuple[Weights, float]:
        """Load the weights and the loss of a round that this site has trained."""
        weights, _, loss = self._load_checkpoint(arm, round_number)
        return self._exclude_local_tensors(weights), loss

    def compute_validation_scores(
        self, weights: Weights, patients: PatientCases
    ) -> Iterator[list[dict[str, float]]]:
        """Yield each patient's scores by scan and structure, skipping unscorable scans."""
        network = self.load_network(weights)
        for scans in patients:
            self._check_interrupt()
            if scores := list(
                filter(
                    None, (self._task.compute_validation_scores(network, scan) for scan in scans)
                )
            ):
                yield scores

    def validate_round(
        self, arm: Arm, round_number: int, weights: Weights, patients: PatientCases
    ) -> list[float]:
        path = self._get_checkpoint_path(arm, round_number).with_suffix(".json")
        if not path.exists():
            scores = self.compute_validation_scores(weights, patients)
            ValidationScores(
                scores=[
                    fmean(fmean(scan.values()) for scan in scan_scores) for scan_scores in scores
                ]
            ).save(path)
        return ValidationScores.load(path).scores

    def delete_checkpoints(self, arm: Arm) -> None:
        """Delete the checkpoints of all stages of a finished `arm`."""
        for path in (self._checkpoint_directory / arm.model_id).rglob(f"*{MODEL_FILE_SUFFIX}"):
            path.unlink()

    def _initialize_weights(self, arm: Arm) -> Weights:
        """Create the initial weights, which are equal for all sites and strategies."""
        return to_numpy_weights(
            self._task.create_network(
                seed=self._derive_seed(arm.seed_index, arm.init_index)
            ).state_dict()
        )

    def _derive_seed(self, *parts: object) -> int:
        return int(compute_digest(self._task.study.seed, *parts)[:15], 16)

    def _exclude_local_tensors(self, weights: Weights) -> Weights:
        return {
            name: array for name, array in weights.items() if not self._task.is_local_tensor(name)
        }

    def _load_checkpoint(self, arm: Arm, round_number: int) -> tuple[Weights, Weights, float]:
        path = self._get_checkpoint_path(arm, round_number)
        if not path.exists():
            raise SiteError(
                ErrorCode.STATE_LOST,
                f"The checkpoint {path} is missing.",
                hint="Restore it, or start a new run.",
            )
        tensors, checkpoint = read_tensors(path, CheckpointMetadata)
        weights = {name: tensors.pop(name) for name in self._placeholder_weights}
        state = {name.removeprefix(OPTIMIZER_KEY_PREFIX): array for name, array in tensors.items()}
        return weights, state, checkpoint.loss

    def _get_checkpoint_path(self, arm: Arm, round_number: int) -> Path:
        return self._checkpoint_directory / arm.id / f"round-{round_number}{MODEL_FILE_SUFFIX}"
