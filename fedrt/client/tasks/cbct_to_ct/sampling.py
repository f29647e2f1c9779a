"""Sampling of training batches from cached slices. It requires only torch and NumPy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import compute_overlap_slices
from fedrt.client.device import upload_array
from fedrt.shared.errors import ErrorCode, SiteError

if TYPE_CHECKING:
    from fedrt.client.tasks.cbct_to_ct.dataset import PreprocessedSynthesisCase

JITTER_FRACTION = 0.06  # of the patch size


class SliceBatch(NamedTuple):
    cbct: torch.Tensor
    ct: torch.Tensor  # unpaired; masked by `fov_mask`, so real and fake slices share an outline
    reference: torch.Tensor  # the CT registered to `cbct`, where `is_paired`
    fov_mask: torch.Tensor
    is_paired: torch.Tensor  # one for each slice


def sample_slice_batch(
    patients: Sequence[Sequence[PreprocessedSynthesisCase]],
    batch_size: int,
    patch_size: tuple[int, ...],
    rng: np.random.Generator,
    device: torch.device,
) -> SliceBatch:
    """Sample slices. Patients are equally likely, regardless of scan and slice counts."""
    cbcts_by_patient = [
        patient_scans
        for scans in patients
        if (patient_scans := [scan for scan in scans if scan.slice_index.cbct])
    ]
    cts_by_patient = [
        patient_scans for scans in patients if (patient_scans := _select_ct_scans(scans))
    ]
    if not (cbcts_by_patient and cts_by_patient):
        raise SiteError(
            ErrorCode.BAD_DATA,
            f"No training patient of this fold has a usable {'CT' if cbcts_by_patient else 'CBCT'},"
            " and `cbct-to-ct` requires both modalities.",
            hint="See left_out.csv and `fedrt check`, and add scans.",
        )
    images = np.full((3, batch_size, 1, *patch_size), AIR_HU, np.float32)
    fov_mask, is_paired = np.zeros(images.shape[1:], bool), np.zeros(batch_size, bool)
    for row, (cbct, ct, reference) in enumerate(images[:, :, 0].swapaxes(0, 1)):
        scan = _choose_random_item(_choose_random_item(cbcts_by_patient, rng), rng)
        ct_scan = _choose_random_item(_choose_random_item(cts_by_patient, rng), rng)
        z, cbct_slices = _choose_random_item(scan.slice_index.cbct, rng), scan.load_slices("cbct")
        excess_size = np.maximum(np.subtract(cbct_slices.shape[1:], patch_size), 0)
        max_shift = excess_size / 2 + JITTER_FRACTION * np.array(patch_size)
        augmentation = (
            np.rint(rng.uniform(-max_shift, max_shift)).astype(int),
            bool(rng.integers(2)),
        )
        _copy_into_patch(cbct_slices[z], cbct, *augmentation)
        _copy_into_patch(scan.load_slices("seen")[z], fov_mask[row, 0], *augmentation)
        ct_z = _choose_random_item(ct_scan.slice_index.ct, rng)
        _copy_into_patch(
            ct_scan.load_slices("ct")[ct_z],
            ct,
            *augmentation,
        )
        ct[~fov_mask[row, 0]] = AIR_HU
        if z in scan.slice_index.ct:
            _copy_into_patch(scan.load_slices("ct")[z], reference, *augmentation)
            is_paired[row] = True
    return SliceBatch(*(upload_array(array, device) for array in (*images, fov_mask, is_paired)))


def _select_ct_scans(scans: Sequence[PreprocessedSynthesisCase]) -> list[PreprocessedSynthesisCase]:
    """Select the reference CTs, if any: a planning CT also shows anatomy outside the CBCT."""
    cts = [scan for scan in scans if scan.slice_index.ct]
    return [scan for scan in cts if scan.slice_index.has_reference] or cts


def _choose_random_item[T](items: Sequence[T], rng: np.random.Generator) -> T:
    return items[int(rng.integers(len(items)))]


def _copy_into_patch(
    plane: NDArray, patch: NDArray, shift: NDArray[np.intp], is_flipped: bool
) -> None:
    """Fill `patch` from `plane`. The patch center is `shift` pixels from the plane's."""
    corner = np.subtract(plane.shape, patch.shape) // 2 + shift
    plane_slices, patch_slices = compute_overlap_slices(corner, patch.shape, plane.shape)
    patch[patch_slices] = (plane[:, ::-1] if is_flipped else plane)[plane_slices]
