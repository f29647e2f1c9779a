"""The memory-mapped cache of segmentation cases, and patch sampling with augmentation."""

import mmap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import grid_sample

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.geometry import AxisIndices, Mask, VoxelGrid, compute_overlap_slices
from fedrt.client.data.resampling import Resampler
from fedrt.client.device import upload_array
from fedrt.client.tasks.segmentation.partial_length import (
    ContouredRange,
    PatchPosition,
    UnknownRegion,
    mask_unknown_labels,
)

if TYPE_CHECKING:
    from fedrt.shared.config.plan import Plan

PATCH_CENTER_COUNT = 64  # candidate patch centers per structure
BODY_THRESHOLD_HU = -500
MAX_LABEL_VALUE = 255  # the label of a voxel that is entirely inside a structure


def preprocess_segmentation_case(
    hu: NDArray[np.int16],
    masks: Sequence[Mask | None],
    grid: VoxelGrid,
    spacing_mm: tuple[float, ...],
    output_directory: Path,
) -> None:
    """Cache a case. `masks` has one entry per study structure: None if it is not contoured."""
    resampler = Resampler(grid, spacing_mm)
    image = resampler.resample_image_to_plan(hu)
    rng = np.random.default_rng(0)
    annotated_indices = [index for index, mask in enumerate(masks) if mask]
    labels, centers, corners = [], [], []
    reference: dict[str, NDArray] = {}
    for index, mask in enumerate(masks):
        if not mask:
            continue
        box, fractions = resampler.resample_mask_to_plan(mask)
        # Labels keep partial volumes, so that a coarse spacing preserves the boundary position.
        labels.append(np.rint(fractions * MAX_LABEL_VALUE).astype(np.uint8))
        corners.append([side.start for side in box])
        centers.append(_sample_voxel_indices(fractions >= fractions.max() / 2, rng) + corners[-1])
        reference |= {f"corner-{index}": np.array(mask.offset), f"voxels-{index}": mask.voxels}
    centers.append(_sample_voxel_indices(image >= min(BODY_THRESHOLD_HU, float(image.max())), rng))
    # Use one file, since mapping a file costs as much as reading a patch.
    arrays: list[NDArray] = [image, *labels]
    (output_directory / "voxels").write_bytes(b"".join(array.tobytes() for array in arrays))
    shapes = [array.shape for array in arrays]
    np.savez(
        output_directory / "index.npz",
        known=annotated_indices,
        shapes=shapes,
        corners=corners,
        centres=centers,
    )
    np.savez_compressed(
        output_directory / "reference.npz",
        allow_pickle=False,
        shape=grid.shape,
        origin_mm=grid.origin_mm,
        steps_mm=grid.axis_vectors_mm,
        **reference,
    )


def _sample_voxel_indices(mask: NDArray[np.bool_], rng: np.random.Generator) -> NDArray[np.intp]:
    flat_indices = rng.choice(np.flatnonzero(mask), PATCH_CENTER_COUNT)
    return np.stack(np.unravel_index(flat_indices, mask.shape), axis=1)


class SoftLabel(NamedTuple):
    structure_index: int
    offset: NDArray[np.intp]
    voxel_fractions: NDArray[np.uint8]  # in the bounding box, scaled to MAX_LABEL_VALUE


class PreprocessedSegmentationCase:
    """A cached case. Arrays are mapped on each access, so a large cohort keeps no files open."""

    def __init__(self, case_directory: Path) -> None:
        self._case_directory = case_directory
        self._contoured_ranges: dict[int, ContouredRange] = {}

    @cached_property
    def _index(self) -> Mapping[str, NDArray]:
        with np.load(self._case_directory / "index.npz") as file:
            return dict(file)

    @property
    def annotated_indices(self) -> list[int]:
        """Indices of the study's structures that are contoured in this case."""
        return self._index["known"].tolist()

    @property
    def patch_centers(self) -> NDArray[np.intp]:
        """Voxel indices: a row for each annotated structure, and a last row for the body."""
        return self._index["centres"]

    def load_image_and_labels(self) -> tuple[NDArray[np.int16], list[SoftLabel]]:
        """Map the image and the label of each annotated structure."""
        with (self._case_directory / "voxels").open("rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        image_shape, *label_shapes = self._index["shapes"].tolist()
        image: NDArray[np.int16] = np.ndarray(image_shape, np.int16, buffer)
        labels, offset = [], image.nbytes
        for index, corner, shape in zip(
            self.annotated_indices, self._index["corners"], label_shapes, strict=True
        ):
            labels.append(SoftLabel(index, corner, np.ndarray(shape, np.uint8, buffer, offset)))
            offset += labels[-1].voxel_fractions.nbytes
        return image, labels

    def load_image(self) -> NDArray[np.int16]:
        return self.load_image_and_labels()[0]

    def load_reference_masks(self) -> tuple[VoxelGrid, dict[int, Mask]]:
        """Load the reference masks on the scan's native grid, by structure index."""
        with np.load(self._case_directory / "reference.npz") as file:
            grid = VoxelGrid(tuple(file["shape"].tolist()), file["origin_mm"], file["steps_mm"])
            return grid, {
                index: Mask(tuple(file[f"corner-{index}"].tolist()), file[f"voxels-{index}"])
                for index in self.annotated_indices
            }

    def load_contoured_ranges(
        self, structure_indices: Collection[int], spacing_mm: tuple[float, ...]
    ) -> dict[int, ContouredRange]:
        """Load the ranges of the annotated `structure_indices`. `spacing_mm` is the cache's."""
        indices = [index for index in self.annotated_indices if index in structure_indices]
        if missing_indices := set(indices) - self._contoured_ranges.keys():
            grid, masks = self.load_reference_masks()
            for index, offset, fractions in self.load_image_and_labels()[1]:
                if index in missing_indices:
                    box = tuple(map(slice, offset, offset + fractions.shape, strict=True))
                    self._contoured_ranges[index] = ContouredRange.from_masks(
                        index, box, masks, grid, spacing_mm
                    )
        return {index: self._contoured_ranges[index] for index in indices}


FOREGROUND_PROBABILITY = 0.8  # other patches are centered anywhere in the body
MAX_SHIFT_FRACTION = 0.25  # of the patch size, so that a structure is not always centered
AFFINE_PROBABILITY = 0.4  # per patch: interpolation blurs, and inference inputs are sharp
# No mirroring and only small rotations: left and right must remain distinguishable.
MAX_ROTATION_DEGREES = 10  # about the longitudinal axis
MAX_SCALE_DELTA = 0.12
MAX_OFFSET_HU = 15
MAX_GAIN_DELTA = 0.08


@dataclass(frozen=True)
class PatchBatch:
    images: torch.Tensor  # sample, window, z, y, x
    labels: torch.Tensor  # sample, structure, z, y, x: the fraction of each voxel
    is_annotated: torch.Tensor  # sample, structure: 0 if it is not contoured
    unknown_region: UnknownRegion | None  # None if the study has no partial-length structure


def apply_hu_windows(hu: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Convert `hu` (sample, z, y, x) to one channel per HU window, scaled to [-1, 1]."""
    windows = [
        ((hu - (low + high) / 2) * (2 / (high - low))).clamp_(-1, 1)
        for low, high in plan.windows_hu
    ]
    return torch.stack(windows, dim=-1).movedim(-1, 1)  # channels-last in memory


def _copy_into_crop(values: NDArray, crop: torch.Tensor, offset: AxisIndices) -> None:
    """Copy the part of `values` that overlaps `crop`. `values` starts at `offset` in `crop`."""
    crop_slices, value_slices = compute_overlap_slices(offset, values.shape, crop.shape)
    if values[value_slices].size:
        crop[crop_slices] = upload_array(values[value_slices], crop.device)


class PatchSampler:
    """Samples patch positions on the host, and augments each batch on the device."""

    def __init__(
        self,
        plan: Plan,
        structure_count: int,
        device: torch.device,
        partial_length_indices: Collection[int] = (),
    ) -> None:
        self._plan = plan
        self._structure_count = structure_count
        self._device = device
        self._partial_length_indices = partial_length_indices
        self._patch_size = np.array(plan.patch)
        # For each axis, the offsets from the patch center.
        self._voxel_offsets = [np.arange(side) - (side - 1) / 2 for side in plan.patch]

    def sample_batch(
        self,
        patients: Sequence[Sequence[PreprocessedSegmentationCase]],
        batch_size: int,
        rng: np.random.Generator,
    ) -> PatchBatch:
        """Sample augmented patches. Patients are equally likely, regardless of scan count."""
        cases, centers = [], []
        for patient_index in rng.integers(len(patients), size=batch_size).tolist():
            case = patients[patient_index][int(rng.integers(len(patients[patient_index])))]
            center_row = (
                rng.integers(len(case.annotated_indices))
                if rng.random() < FOREGROUND_PROBABILITY
                else -1
            )
            shift = rng.uniform(-MAX_SHIFT_FRACTION, MAX_SHIFT_FRACTION, 3) * self._patch_size
            cases.append(case)
            centers.append(rng.choice(case.patch_centers[center_row]) + shift)
        warped_count = rng.binomial(batch_size, AFFINE_PROBABILITY)
        patch_groups = []
        positions: list[PatchPosition] = []
        if warped_count:
            affine_matrices = self._sample_affine_matrices(warped_count, rng)
            patch_groups.append(
                self._extract_warped_patches(
                    cases[:warped_count], np.array(centers[:warped_count]), affine_matrices
                )
            )
            positions += map(PatchPosition, centers[:warped_count], affine_matrices, strict=True)
        if warped_count < batch_size:
            positions += map(self._align_to_grid, centers[warped_count:])
            patch_groups.append(
                self._extract_patches(cases[warped_count:], np.array(centers[warped_count:]))
            )
        patches = torch.cat(patch_groups)
        gain = self._to_per_sample_tensor(
            rng.uniform(1 - MAX_GAIN_DELTA, 1 + MAX_GAIN_DELTA, batch_size)
        )
        offset_hu = self._to_per_sample_tensor(
            rng.uniform(-MAX_OFFSET_HU, MAX_OFFSET_HU, batch_size)
        )
        patches[:, 0].mul_(gain).add_(offset_hu)
        return self._build_batch(cases, patches, positions)

    def extract_centered_patch(
        self, case: PreprocessedSegmentationCase, label_index: int
    ) -> PatchBatch:
        """Extract the unaugmented patch at the center of annotated structure `label_index`."""
        center = case.patch_centers[label_index].mean(axis=0)
        patches = self._extract_patches([case], center[None])
        return self._build_batch([case], patches, [self._align_to_grid(center)])

    def _build_batch(
        self,
        cases: list[PreprocessedSegmentationCase],
        patches: torch.Tensor,
        positions: list[PatchPosition],
    ) -> PatchBatch:
        is_annotated = np.zeros((len(cases), self._structure_count))
        for row, case in zip(is_annotated, cases, strict=True):
            row[case.annotated_indices] = 1
        images = apply_hu_windows(patches[:, 0], self._plan)
        labels, unknown_region = patches[:, 1:].div_(MAX_LABEL_VALUE), None
        if indices := self._partial_length_indices:
            spacing_mm = self._plan.spacing_mm
            ranges_by_sample = [case.load_contoured_ranges(indices, spacing_mm) for case in cases]
            unknown_region = mask_unknown_labels(labels, ranges_by_sample, positions, spacing_mm)
        return PatchBatch(images, labels, self._to_device(is_annotated), unknown_region)

    def _compute_patch_offsets(self, centers: NDArray) -> NDArray:
        return np.rint(centers - self._patch_size / 2).astype(int)

    def _align_to_grid(self, center: NDArray) -> PatchPosition:
        """Return the position of the patch that `_extract_patches` extracts for `center`."""
        return PatchPosition(
            self._compute_patch_offsets(center) + (self._patch_size - 1) / 2, np.eye(3)
        )

    def _sample_affine_matrices(self, count: int, rng: np.random.Generator) -> NDArray:
        """Sample rotations and scalings in mm, and convert them to matrices on voxel offsets."""
        angle = np.radians(rng.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES, count))
        rotation = np.tile(np.eye(3), (count, 1, 1))
        rotation[:, 1, 1] = rotation[:, 2, 2] = np.cos(angle)
        rotation[:, 1, 2], rotation[:, 2, 1] = -np.sin(angle), np.sin(angle)
        scale = rng.uniform(1 - MAX_SCALE_DELTA, 1 + MAX_SCALE_DELTA, (count, 1, 3))
        spacing_mm = np.array(self._plan.spacing_mm)
        return rotation * scale * spacing_mm / spacing_mm[:, None]

    def _extract_patches(
        self, cases: list[PreprocessedSegmentationCase], centers: NDArray
    ) -> torch.Tensor:
        return self._extract_crops(cases, self._compute_patch_offsets(centers), self._patch_size)

    def _extract_warped_patches(
        self, cases: list[PreprocessedSegmentationCase], centers: NDArray, affine_matrices: NDArray
    ) -> torch.Tensor:
        half_extent = (np.abs(affine_matrices) @ (self._patch_size - 1) / 2).max(axis=0)
        corners = np.floor(centers - half_extent).astype(int)
        crops = self._extract_crops(cases, corners, np.ceil(2 * half_extent).astype(int) + 2)
        return self._resample_crops(crops, centers - corners, affine_matrices)

    def _extract_crops(
        self, cases: list[PreprocessedSegmentationCase], offsets: NDArray, shape: NDArray
    ) -> torch.Tensor:
        """Extract crops (sample, channel, z, y, x). The channels are HU, then each label."""
        # Assemble on the device: labels are mostly zeros, which need no transfer.
        crops = torch.zeros(len(cases), 1 + self._structure_count, *shape, device=self._device)
        crops[:, 0] = AIR_HU
        for crop, case, corner in zip(crops, cases, offsets, strict=True):
            image, labels = case.load_image_and_labels()
            _copy_into_crop(image, crop[0], -corner)
            for index, label_corner, label in labels:
                _copy_into_crop(label, crop[1 + index], label_corner - corner)
        return crops

    def _resample_crops(
        self, crops: torch.Tensor, centers: NDArray, affine_matrices: NDArray
    ) -> torch.Tensor:
        """Interpolate trilinearly: a matrix product along z, then a 2D `grid_sample`.

        Torch's 3D `grid_sample` is slow on a CPU.
        """
        sample_count, _, depth, height, width = crops.shape
        z = centers[:, :1] + affine_matrices[:, 0, :1] * self._voxel_offsets[0]
        slice_weights = np.maximum(0, 1 - np.abs(z[..., None] - np.arange(depth)))
        slices = self._to_device(slice_weights)[:, None] @ crops.flatten(3)

        in_plane_offsets = np.stack(np.meshgrid(*self._voxel_offsets[1:], indexing="ij"), axis=-1)
        yx = centers[:, None, None, 1:] + in_plane_offsets @ affine_matrices[
            :, None, 1:, 1:
        ].swapaxes(2, 3)
        xy = (2 * yx / (height - 1, width - 1) - 1)[..., ::-1]
        warped = grid_sample(
            slices.view(sample_count, -1, height, width), self._to_device(xy), align_corners=True
        )
        return warped.view(sample_count, -1, *self._plan.patch)

    def _to_per_sample_tensor(self, values: NDArray) -> torch.Tensor:
        return self._to_device(values).view(-1, 1, 1, 1)

    def _to_device(self, array: NDArray) -> torch.Tensor:
        return upload_array(array.astype(np.float32), self._device)
