"""The segmentation task."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedrt.client.data.case import Case
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.rendering import PreviewImage, render_contour_overlay
from fedrt.client.data.resampling import Resampler, compute_patient_axis_order
from fedrt.client.device import Device
from fedrt.client.networks.spec import NetworkFactory
from fedrt.client.tasks.segmentation.dataset import (
    PatchBatch,
    PatchSampler,
    PreprocessedSegmentationCase,
    preprocess_segmentation_case,
)
from fedrt.client.tasks.segmentation.inference import segment_image
from fedrt.client.tasks.segmentation.losses import compute_segmentation_loss
from fedrt.client.tasks.segmentation.metrics import (
    SEGMENTATION_METRICS,
    WHOLE_LENGTH_DROP,
    compute_dice,
    score_structure,
)
from fedrt.client.tasks.segmentation.networks import build_segmentation_network
from fedrt.client.tasks.segmentation.overlap import crop_to_reference_slices
from fedrt.client.training.scores import Scores
from fedrt.client.training.task import PredictedArrays, Task
from fedrt.shared.config.plan import Plan
from fedrt.shared.config.study import Study
from fedrt.strategies.core.arm import Arm


class SegmentationTask(Task[PreprocessedSegmentationCase, PatchBatch]):
    metrics = SEGMENTATION_METRICS

    def __init__(
        self,
        study: Study,
        plan: Plan,
        device: Device,
        network_factory: NetworkFactory | None = None,
    ) -> None:
        super().__init__(study, plan, device, network_factory)
        self._partial_length_indices = [
            study.structures.index(name) for name in study.partial_length_structures
        ]
        if self._partial_length_indices:
            self.metrics = (*self.metrics, WHOLE_LENGTH_DROP)

    @cached_property
    def _sampler(self) -> PatchSampler:
        return PatchSampler(
            self.plan,
            len(self.study.structures),
            self.device.torch_device,
            self._partial_length_indices,
        )

    def build_network(self) -> nn.Module:
        return build_segmentation_network(
            self.plan, len(self.study.structures), self.network_factory
        )

    def preprocess_case(
        self, case: Case, sibling_cases: Sequence[Case], output_directory: Path
    ) -> None:
        assert case.scan
        masks = case.read_study_masks()
        ordered_masks = [masks.get(name) for name in self.study.structures]
        preprocess_segmentation_case(
            case.scan.read_hu(),
            ordered_masks,
            case.scan.grid,
            self.plan.spacing_mm,
            output_directory,
        )

    def load_preprocessed_case(self, case_directory: Path) -> PreprocessedSegmentationCase:
        return PreprocessedSegmentationCase(case_directory)

    def sample_batch(
        self,
        patients: Sequence[Sequence[PreprocessedSegmentationCase]],
        batch_size: int,
        rng: np.random.Generator,
    ) -> PatchBatch:
        return self._sampler.sample_batch(patients, batch_size, rng)

    def compute_loss(
        self, network: nn.Module, batch: PatchBatch, arm: Arm, rng: np.random.Generator
    ) -> torch.Tensor:
        """Compute a scalar: batch Dice and batch normalization both couple the samples."""
        with self.device.autocast():
            logits = network(batch.images)
        loss_name = arm.loss or self.study.training.loss
        is_unknown = batch.unknown_region.is_unknown if batch.unknown_region else None
        return compute_segmentation_loss(
            loss_name, logits, batch.labels, batch.is_annotated, is_unknown
        )

    @torch.inference_mode()
    def compute_validation_scores(
        self, network: nn.Module, case: PreprocessedSegmentationCase
    ) -> dict[str, float]:
        """Compute Dice on one patch per structure, which is much cheaper than a full scan."""
        scores = {}
        for label_index, index in enumerate(case.annotated_indices):
            batch = self._sampler.extract_centered_patch(case, label_index)
            with self.device.autocast():
                predicted = network(batch.images)[0, index] > 0
            if batch.unknown_region:
                predicted &= ~batch.unknown_region.is_uncontoured_slice[0, index, :, None, None]
            label = batch.labels[0, index]
            overlap, size = (predicted * label).sum(), predicted.sum() + label.sum()
            scores[self.study.structures[index]] = float(2 * overlap / size.clamp(1))
        return scores

    def score_case(
        self, networks: Sequence[nn.Module], case: PreprocessedSegmentationCase
    ) -> Scores:
        grid, reference = case.load_reference_masks()
        resampler = Resampler(grid, self.plan.spacing_mm)
        predicted_masks = segment_image(
            networks, case.load_image(), resampler, self.plan, self.device
        )
        return {
            self.study.structures[index]: self._score_mask(
                index, predicted_masks[index], mask, grid
            )
            for index, mask in reference.items()
        }

    def _score_mask(
        self, structure_index: int, predicted: Mask, reference: Mask, grid: VoxelGrid
    ) -> dict[str, float]:
        is_partial_length = structure_index in self._partial_length_indices
        scores = score_structure(
            predicted,
            reference,
            grid,
            tolerance_mm=self.study.scoring.tolerance_mm,
            cut_axis=compute_patient_axis_order(grid)[0] if is_partial_length else None,
        )
        if self._partial_length_indices:  # a summary has every metric for every structure
            scores[WHOLE_LENGTH_DROP.name] = scores["dice"] - compute_dice(predicted, reference)
        return scores

    def compute_volumes_cm3(self, case: PreprocessedSegmentationCase) -> dict[str, float]:
        grid, masks = case.load_reference_masks()
        return {
            self.study.structures[index]: mask.voxel_count * grid.voxel_volume_cm3
            for index, mask in masks.items()
        }

    def get_scan_metadata(self, case: PreprocessedSegmentationCase) -> dict[str, object]:
        return {
            f"{name}_cm3": round(volume_cm3, 2)
            for name, volume_cm3 in self.compute_volumes_cm3(case).items()
        }

    def render_previews(
        self, networks: Sequence[nn.Module], case: PreprocessedSegmentationCase
    ) -> list[PreviewImage]:
        """Render three views of the structure with the lowest Dice, on the plan's grid."""
        image, labels = case.load_image_and_labels()
        grid = VoxelGrid.from_spacing(image.shape, self.plan.spacing_mm)
        predicted_masks = segment_image(
            networks, image, Resampler(grid, grid.spacing_mm), self.plan, self.device
        )
        reference = {
            index: Mask.from_dense(label > label.max() // 2, tuple(corner.tolist()))
            for index, corner, label in labels
        }
        scored_masks = {
            index: crop_to_reference_slices(predicted_masks[index], mask, axis=0)
            if index in self._partial_length_indices
            else predicted_masks[index]
            for index, mask in reference.items()
        }
        worst_index = min(
            reference, key=lambda index: compute_dice(scored_masks[index], reference[index])
        )
        masks = [
            mask
            for mask in (reference[worst_index], predicted_masks[worst_index])
            if mask.voxel_count
        ]
        title = (
            f"{self.study.structures[worst_index]}: the reference in orange, the model's in blue"
        )
        return [PreviewImage(title, render_contour_overlay(image, masks, grid))]

    def predict_case(self, networks: Sequence[nn.Module], case: Case) -> PredictedArrays:
        assert case.scan
        resampler = Resampler(case.scan.grid, self.plan.spacing_mm)
        image = resampler.resample_image_to_plan(case.scan.read_hu())
        predicted_masks = segment_image(networks, image, resampler, self.plan, self.device)
        return PredictedArrays(masks=dict(zip(self.study.structures, predicted_masks, strict=True)))


TASK = SegmentationTask
