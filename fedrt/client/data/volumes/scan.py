"""Scans that consist of an image file and mask files or a label map."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import AIR_HU, MaskInspection, Modality, Scan
from fedrt.client.data.geometry import Mask
from fedrt.client.data.hounsfield import convert_cbct_values, convert_to_hu
from fedrt.client.data.volumes.header import Segment, VolumeHeader, align_to_grid, get_volume_suffix
from fedrt.client.data.volumes.io import read_volume_header, read_volume_voxels, write_volume
from fedrt.client.data.volumes.masks import MaskFile, describe_mask_files, iter_file_masks
from fedrt.client.data.volumes.naming import SYNTHETIC_CT_STEM
from fedrt.shared.filesystem import create_directory_atomically, encode_file_name


class VolumeScan(Scan):
    """An image with zero or more mask files, each with one or more structures."""

    def __init__(
        self,
        image_header: VolumeHeader,
        modality: Modality,
        masks: Sequence[tuple[str, Path]] = (),
        reference_path: Path | None = None,
    ) -> None:
        self.grid = image_header.grid
        self.files = (
            image_header.path,
            *(path for _, path in masks),
            *filter(None, [reference_path]),
        )
        self._mask_files = describe_mask_files(masks)
        self.structures = tuple(
            segment.name for file in self._mask_files for segment in file.segments
        )
        self._image_header = image_header
        self._modality = modality
        self._reference_path = reference_path

    def read_hu(self) -> NDArray[np.int16]:
        voxels = read_volume_voxels(self._image_header)
        return (
            convert_cbct_values(voxels)
            if self._modality == "CBCT"
            else convert_to_hu(voxels, self.files[0])
        )

    def read_reference(self) -> NDArray[np.int16] | None:
        if not self._reference_path:
            return None
        header = read_volume_header(self._reference_path)
        cropped_hu, offset = align_to_grid(
            convert_to_hu(read_volume_voxels(header), header.path), header, self._image_header
        )
        hu = np.full(self.grid.shape, AIR_HU, np.int16)
        hu[Mask(offset, cropped_hu).box] = cropped_hu
        return hu

    def write_masks(
        self, masks: Mapping[str, Mask], output_directory: Path, *, model_name: str
    ) -> list[Path]:
        names = [
            encode_file_name(name) + get_volume_suffix(self._image_header.path) for name in masks
        ]
        with create_directory_atomically(output_directory) as staging_directory:
            for name, mask in zip(names, masks.values(), strict=True):
                write_volume(mask.to_dense(self.grid.shape), self.grid, staging_directory / name)
        return [output_directory / name for name in names]

    def write_synthetic_ct(
        self, hu: NDArray[np.int16], output_directory: Path, *, model_name: str
    ) -> list[Path]:
        name = SYNTHETIC_CT_STEM + get_volume_suffix(self._image_header.path)
        with create_directory_atomically(output_directory) as staging_directory:
            write_volume(hu, self.grid, staging_directory / name)
        return [output_directory / name]

    def _iter_masks(self, names: Sequence[str]) -> Iterator[MaskInspection]:
        return iter_file_masks(self._mask_files, names, self._image_header)


@dataclass(frozen=True)
class LabelDefinitions:
    """The mapping from structures to label values."""

    values_by_structure: Mapping[str, Sequence[int]]  # a region has several values
    ignore_label: int | None = None


class LabelMapScan(VolumeScan):
    """An image whose structures are stored in a single label map."""

    def __init__(
        self,
        image_header: VolumeHeader,
        modality: Modality,
        label_map_path: Path,
        labels: LabelDefinitions,
    ) -> None:
        super().__init__(image_header, modality)
        self.files = (image_header.path, label_map_path)
        self.structures = tuple(labels.values_by_structure)
        segments = [Segment(*item) for item in labels.values_by_structure.items()]
        self._mask_files = [MaskFile(label_map_path, segments, labels.ignore_label)]
