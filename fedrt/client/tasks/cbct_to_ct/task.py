"""The CBCT-to-CT task."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedrt.client.data.case import AIR_HU, Case
from fedrt.client.data.rendering import PreviewImage
from fedrt.client.data.resampling import compute_patient_axis_order
from fedrt.client.tasks.cbct_to_ct.cyclegan import CYCLEGAN_OPTIMIZER_CONFIG, CycleGan
from fedrt.client.tasks.cbct_to_ct.dataset import (
    PreprocessedSynthesisCase,
    preprocess_synthesis_case,
)
from fedrt.client.tasks.cbct_to_ct.field_of_view import normalize_cbct
from fedrt.client.tasks.cbct_to_ct.inference import synthesize_ct, translate_slices
from fedrt.client.tasks.cbct_to_ct.metrics import SYNTHETIC_CT_METRICS, score_synthetic_ct
from fedrt.client.tasks.cbct_to_ct.sampling import SliceBatch, sample_slice_batch
from fedrt.client.training.scores import Scores
from fedrt.client.training.task import PredictedArrays, Task
from fedrt.shared.config.study import ALL
from fedrt.shared.errors import FedrtError
from fedrt.strategies.core.arm import Arm

VALIDATION_SLICE_COUNT = 8
PREVIEW_WINDOW_HU = (-500, 500)
MAX_PREVIEW_DIFFERENCE_HU = 200


class CbctToCtTask(Task[PreprocessedSynthesisCase, SliceBatch]):
    metrics = SYNTHETIC_CT_METRICS
    baselines = ("uncorrected",)
    optimizer_config = CYCLEGAN_OPTIMIZER_CONFIG

    def build_network(self) -> nn.Module:
        return CycleGan(self.plan, self.study.synthesis)

    def is_local_tensor(self, tensor_name: str) -> bool:
        module_name = tensor_name.split(".")[1]
        return module_name == "pool" or (
            module_name == "discriminator" and not self.study.synthesis.average_discriminators
        )

    def preprocess_case(
        self, case: Case, sibling_cases: Sequence[Case], output_directory: Path
    ) -> None:
        preprocess_synthesis_case(case, sibling_cases, self.plan, output_directory)

    def load_preprocessed_case(self, case_directory: Path) -> PreprocessedSynthesisCase:
        return PreprocessedSynthesisCase(case_directory)

    def get_scan_metadata(self, case: PreprocessedSynthesisCase) -> dict[str, object]:
        metadata = case.slice_index.notes.items()
        return {
            name: round(value, 3) if isinstance(value, float) else value for name, value in metadata
        }

    def sample_batch(
        self,
        patients: Sequence[Sequence[PreprocessedSynthesisCase]],
        batch_size: int,
        rng: np.random.Generator,
    ) -> SliceBatch:
        return sample_slice_batch(
            patients, batch_size, self.plan.patch[1:], rng, self.device.torch_device
        )

    def compute_loss(
        self, network: nn.Module, batch: SliceBatch, arm: Arm, rng: np.random.Generator
    ) -> torch.Tensor:
        """Compute one term per sample. An image pool may substitute an earlier sample's fake."""
        assert isinstance(network, CycleGan)
        with self.device.autocast():
            return network.compute_loss(batch, rng)

    def can_validate(self, case: PreprocessedSynthesisCase) -> bool:
        return bool(case.slice_index.cbct and case.slice_index.ct)

    def compute_validation_scores(
        self, network: nn.Module, case: PreprocessedSynthesisCase
    ) -> dict[str, float]:
        """Compute the negative MAE of a few slices at the plan's pixel spacing."""
        if not self.can_validate(case):
            return {}
        paired_slices = case.slice_index.ct
        slice_indices = list(paired_slices[:: -(-len(paired_slices) // VALIDATION_SLICE_COUNT)])
        translated = translate_slices(
            [network], case.load_slices("cbct")[slice_indices], self.device
        )
        errors = (
            np.abs(translated - case.load_slices("ct")[slice_indices])
            * case.load_slices("seen")[slice_indices]
        )
        return {ALL: -float(errors.mean())}

    def score_case(self, networks: Sequence[nn.Module], case: PreprocessedSynthesisCase) -> Scores:
        """Score the synthetic CT, or the uncorrected CBCT if `networks` is empty."""
        if not case.slice_index.has_reference:
            return {}
        cbct, reference, coverage_mask = case.load_reference_pair()
        hu = synthesize_ct(networks, cbct, self.plan, self.device) if networks else cbct.hu
        return {ALL: score_synthetic_ct(hu, reference, cbct, coverage_mask)}

    def score_baseline(self, baseline: str, case: PreprocessedSynthesisCase) -> Scores:
        return self.score_case((), case)

    def render_previews(
        self, networks: Sequence[nn.Module], case: PreprocessedSynthesisCase
    ) -> list[PreviewImage]:
        if not case.slice_index.has_reference:
            return []
        cbct, reference, coverage_mask = case.load_reference_pair()
        hu, grid = synthesize_ct(networks, cbct, self.plan, self.device), cbct.grid
        valid_mask, axis_order = cbct.fov_mask & coverage_mask, compute_patient_axis_order(grid)
        tissue_areas = (
            (valid_mask & (reference > AIR_HU / 2)).transpose(axis_order).sum(axis=(1, 2))
        )
        median_slice = np.searchsorted(tissue_areas.cumsum(), tissue_areas.sum() / 2)
        row_step, column_step = (
            int(np.sign(grid.axis_vectors_mm[axis_order[axis], 2 - axis])) for axis in (1, 2)
        )
        difference = np.where(valid_mask, hu.astype(np.int32) - reference, 0)
        return [
            PreviewImage.from_slice(
                title,
                image.transpose(axis_order)[median_slice, ::row_step, ::column_step],
                window,
                aspect_ratio=grid.spacing_mm[axis_order[1]] / grid.spacing_mm[axis_order[2]],
            )
            for title, image, window in (
                ("CBCT", cbct.hu, PREVIEW_WINDOW_HU),
                ("Synthetic CT", hu, PREVIEW_WINDOW_HU),
                ("Reference CT", reference, PREVIEW_WINDOW_HU),
                (
                    f"Synthetic - reference, ±{MAX_PREVIEW_DIFFERENCE_HU} HU",
                    difference,
                    (-MAX_PREVIEW_DIFFERENCE_HU, MAX_PREVIEW_DIFFERENCE_HU),
                ),
            )
        ]

    @staticmethod
    def is_model_input(case: Case) -> bool:
        return case.modality == "CBCT"

    def predict_case(self, networks: Sequence[nn.Module], case: Case) -> PredictedArrays:
        assert case.scan
        cbct = normalize_cbct(case.scan.read_hu(), case.scan.grid)
        if not cbct.body_mask.any():
            raise FedrtError(
                "The CBCT shows no patient.", code="no-body-found", hint="Export it again."
            )
        hu = synthesize_ct(networks, cbct, self.plan, self.device)
        warnings = []
        if cbct.is_truncated:
            warnings.append(
                "The patient is wider than the field of view. Voxels outside it are air."
            )
        if cbct.offset_hu:
            warnings.append(f"The CBCT's values are not HU, and were shifted by {cbct.offset_hu}.")
        return PredictedArrays(synthetic_hu=hu, warnings=tuple(warnings))


TASK = CbctToCtTask
