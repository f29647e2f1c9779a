"""The workloads of gpu.py: training steps and inference, of fedrt and of the textbook recipe.

Settings are plain values here, since a Study needs pydantic. A test compares them with a Study.
"""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import torch

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.networks.torch_utils import build_seeded_network
from fedrt.client.tasks.cbct_to_ct.cyclegan import CYCLEGAN_OPTIMIZER_CONFIG, CycleGan
from fedrt.client.tasks.cbct_to_ct.inference import translate_slices
from fedrt.client.tasks.cbct_to_ct.sampling import sample_slice_batch
from fedrt.client.tasks.segmentation.dataset import (
    PatchSampler,
    PreprocessedSegmentationCase,
    preprocess_segmentation_case,
)
from fedrt.client.tasks.segmentation.inference import predict_cropped_probabilities
from fedrt.client.tasks.segmentation.losses import compute_segmentation_loss
from fedrt.client.tasks.segmentation.networks import build_segmentation_network
from fedrt.client.training.optimizer import Optimizer, OptimizerConfig

SPACING_MM = (2.5, 1.0, 1.0)
ORGANS_HU = (-700, -100, 120, 250, 900)
TEXTBOOK_CHANNELS = (16, 32, 64, 128)
GPU_CHANNELS = (32, 64, 128, 256, 320)
SCHEDULE_STEPS = 500  # the length of the schedule


def build_volume_recipe(name, side, channels=GPU_CHANNELS):
    """Return settings with the papers' patch size, and the textbook's batch size of 2."""
    strides = ((1, 2, 2),) + ((2, 2, 2),) * (len(channels) - 2)
    plan = SimpleNamespace(
        spacing_mm=SPACING_MM,
        patch=(32, side, side),
        windows_hu=((-160, 240), (-1000, 1500)),
        network="bibnet",
        has_custom_network=False,
        channels=channels,
        strides=strides,
        total_stride=tuple(map(math.prod, zip(*strides, strict=True))),
        dropout={"fast": 0, "paper": 0.5}[name],
    )
    training = {
        "fast": SimpleNamespace(batch_size=2, optimiser="muon", learning_rate=0.02, loss="dice-ce"),
        "paper": SimpleNamespace(
            batch_size=2, optimiser="adam", learning_rate=1e-3, loss="jaccard"
        ),
    }
    return SimpleNamespace(plan=plan, training=training[name])


def build_slice_recipe(name, side):
    plan = {
        "patch": (1, side, side),
        "windows_hu": ((-1000.0, 1000.0), (-250.0, 250.0), (-1100.0, -900.0)),
        "dropout": 0,
    }
    if name == "paper":
        return SimpleNamespace(
            plan=SimpleNamespace(**plan, network="cyclegan", channels=(32, 64, 128, 256, 512)),
            training=SimpleNamespace(batch_size=1, optimiser="adam", learning_rate=2e-4),
            synthesis=SimpleNamespace(
                cycle_weight=10, identity_weight=5, paired_weight=0, pool_size=50
            ),
        )
    channels = (32, 48, 64, 96, 96, 96, 96)[: math.ceil(math.log2(side / 4))]
    return SimpleNamespace(
        plan=SimpleNamespace(**plan, network="residual-cyclegan", channels=channels),
        training=SimpleNamespace(batch_size=4, optimiser="muon", learning_rate=0.02),
        synthesis=SimpleNamespace(
            cycle_weight=2, identity_weight=0, paired_weight=100, pool_size=16
        ),
    )


class SyntheticPatient:
    """An elliptic body with a row of spherical organs, preprocessed for both tasks."""

    def __init__(self, shape, directory):
        z, y, x = np.ix_(*(np.linspace(-1, 1, count, dtype=np.float32) for count in shape))
        self.hu = np.random.default_rng(0).integers(-20, 20, shape, np.int16)
        self.hu += np.where((y / 0.5) ** 2 + (x / 0.75) ** 2 < 1, 30, AIR_HU).astype(np.int16)
        self.labels, masks = np.zeros(shape, np.uint8), []
        for index, organ_hu in enumerate(ORGANS_HU):
            organ = (z / 2) ** 2 + y**2 + (x + 0.5 - index / 4) ** 2 < 0.12**2
            self.hu[organ], self.labels[organ] = organ_hu, index + 1
            masks.append(Mask.from_dense(organ))
        preprocess_segmentation_case(
            self.hu, masks, VoxelGrid.from_spacing(shape, SPACING_MM), SPACING_MM, directory
        )
        self.volume = PreprocessedSegmentationCase(directory)

        self.cbct = (0.9 * self.hu).astype(np.int16)
        stacks = {"cbct": self.cbct, "seen": np.ones(shape, bool), "ct": self.hu}
        contents = SimpleNamespace(cbct=range(shape[0]), ct=range(shape[0]), has_reference=True)
        self.slices = SimpleNamespace(slice_index=contents, load_slices=stacks.get)


class FedrtWorkload:
    """A fedrt network and optimizer. Subclasses define `compute_loss` and `predict_scan`."""

    def __init__(self, build_network, optimizer_config, recipe, patient, device):
        self.plan, self.training = recipe.plan, recipe.training
        self.patient, self.device = patient, device
        self.batch_size = recipe.training.batch_size
        self.network = build_seeded_network(build_network, 0, device.torch_device)
        self.rng = np.random.default_rng(0)
        self._steps = itertools.cycle(range(SCHEDULE_STEPS))
        self._optimizer = Optimizer(
            recipe.training.optimiser,
            self.network,
            config=optimizer_config,
            schedule=SimpleNamespace(
                steps=SCHEDULE_STEPS, learning_rate=recipe.training.learning_rate
            ),
            device=device,
            state={},
        )

    def train_step(self):
        self._optimizer.accumulate_gradients(self.compute_loss())
        self._optimizer.step(next(self._steps))


class SegmentationWorkload(FedrtWorkload):
    def __init__(self, recipe, patient, device):
        plan, count = recipe.plan, len(ORGANS_HU)
        super().__init__(
            lambda: build_segmentation_network(plan, count),
            OptimizerConfig(),
            recipe,
            patient,
            device,
        )
        self._sampler = PatchSampler(plan, count, device.torch_device)

    def compute_loss(self):
        batch = self._sampler.sample_batch([[self.patient.volume]], self.batch_size, self.rng)
        with self.device.autocast():
            logits = self.network(batch.images)
        return compute_segmentation_loss(
            self.training.loss, logits, batch.labels, batch.is_annotated
        )

    def predict_scan(self):
        return predict_cropped_probabilities(
            [self.network.eval()], self.patient.hu, self.plan, self.device
        )


class CycleGanWorkload(FedrtWorkload):
    def __init__(self, recipe, patient, device):
        super().__init__(
            lambda: CycleGan(recipe.plan, recipe.synthesis),
            CYCLEGAN_OPTIMIZER_CONFIG,
            recipe,
            patient,
            device,
        )

    def compute_loss(self):
        patients, patch = [[self.patient.slices]], self.plan.patch[1:]
        batch = sample_slice_batch(
            patients, self.batch_size, patch, self.rng, self.device.torch_device
        )
        with self.device.autocast():
            return self.network.compute_loss(batch, self.rng).sum()

    def predict_scan(self):
        return translate_slices([self.network.eval()], self.patient.cbct, self.device)


class TextbookWorkload:
    """The textbook recipe, with mixed precision and data loader workers."""

    def __init__(self, side, patient, device, worker_count):
        import textbook  # only here, since MONAI may be missing

        self._textbook, self._patch, self._autocast_dtype = (
            textbook,
            (32, side, side),
            device.autocast_dtype,
        )
        self._case = textbook.LabeledScan(patient.hu, patient.labels)
        self.batch_size = textbook.BATCH_SIZE
        self._batches = textbook.iter_batches(
            [self._case],
            self._patch,
            num_workers=worker_count,
            pin_memory=device.torch_device.type == "cuda",
        )
        self._network = textbook.build_network(len(ORGANS_HU)).to(device.torch_device)
        self._optimizer = textbook.build_optimizer(self._network)
        self._scaler = torch.GradScaler(enabled=device.autocast_dtype == torch.float16)

    def train_step(self):
        batch = next(self._batches)
        self._textbook.train_step(
            self._network, self._optimizer, batch, self._autocast_dtype, self._scaler
        )

    def predict_scan(self):
        return self._textbook.predict_labels(
            self._network, self._case, self._patch, self._autocast_dtype
        )
