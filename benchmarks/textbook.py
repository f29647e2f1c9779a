"""The textbook MONAI recipe for segmentation, in pieces that any training loop can use.

It needs only torch, NumPy and MONAI. It uses float32 unless `autocast_dtype` is given.
"""

from typing import NamedTuple

import fedrt  # noqa: F401  (makes MONAI importable)

# isort: split
import numpy as np
import torch
from monai import data, inferers, losses, transforms
from monai.networks.nets import UNet

PATCH = (64, 48, 48)
BATCH_SIZE = 2
KEYS = ("image", "label")
LOSS = losses.DiceCELoss(to_onehot_y=True, softmax=True, include_background=False, batch=True)


class LabeledScan(NamedTuple):
    hu: np.ndarray  # int16, by z, y, x
    labels: np.ndarray  # uint8: 0 for the background, then 1 for the first structure, and so on


def build_network(structure_count, seed=0):
    torch.manual_seed(seed)
    return UNet(
        3, 1, structure_count + 1, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch"
    )


def build_optimizer(network):
    return torch.optim.AdamW(network.parameters(), 1e-3)


def iter_batches(cases, patch=PATCH, seed=0, **loader_options):
    """Yield images and labels endlessly. `loader_options` are passed to the DataLoader."""
    pipeline = transforms.Compose(
        [
            transforms.FgBgToIndicesd("label", image_key="image", image_threshold=-1),
            transforms.RandCropByPosNegLabeld(
                KEYS,
                "label",
                patch,
                pos=3,
                neg=1,
                fg_indices_key="label_fg_indices",
                bg_indices_key="label_bg_indices",
            ),
            transforms.RandAffined(
                KEYS,
                prob=0.3,
                rotate_range=[0.15] * 3,
                scale_range=[0.1] * 3,
                mode=("bilinear", "nearest"),
            ),
        ]
    ).set_random_state(seed)
    items = [{"image": _normalize_image(case), "label": case.labels[None]} for case in cases]
    dataset = data.CacheDataset(items, pipeline, progress=False, copy_cache=False)
    generator = torch.Generator().manual_seed(seed)
    # Shuffled epochs end to end, so that workers never wait for an epoch to begin.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9, generator=generator)
    loader = data.DataLoader(
        dataset, batch_size=BATCH_SIZE, sampler=sampler, generator=generator, **loader_options
    )
    return ([batch[key].as_tensor() for key in KEYS] for batch in loader)


def train_step(network, optimizer, batch, autocast_dtype=None, scaler=None):
    """Take one optimizer step. float16 requires a `scaler`."""
    device = next(network.parameters()).device
    images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
    scaler = scaler or torch.GradScaler(enabled=False)
    optimizer.zero_grad()
    with torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None):
        loss = LOSS(network.train()(images), labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


@torch.inference_mode()
def predict_labels(network, case, patch=PATCH, autocast_dtype=None):
    device = next(network.parameters()).device
    image = torch.from_numpy(_normalize_image(case)[None]).to(device)
    with torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None):
        logits = inferers.sliding_window_inference(image, patch, 4, network.eval())
    # The same as argmax, which is many times slower along this axis on a CPU.
    return logits[0].max(0).indices.byte().cpu().numpy()


def compute_dice(network, case, patch=PATCH, autocast_dtype=None):
    """Return the mean Dice over the structures contoured in `case`."""
    predicted_labels = predict_labels(network, case, patch, autocast_dtype)
    contoured = np.flatnonzero(np.bincount(case.labels.ravel())[1:]) + 1
    pairs = [(predicted_labels == label, case.labels == label) for label in contoured]
    return float(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))


def _normalize_image(case):
    return case.hu[None].clip(-500, 1000) / np.float32(500)
