"""The `Scan` implementation for a DICOM CT series and its structures."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.archives import ArchiveMember
from fedrt.client.data.case import AIR_HU, DataIssue, MaskInspection, Modality, Scan
from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.config import DicomConfig
from fedrt.client.data.dicom.headers import DicomSlice, SeriesHeader, list_frames
from fedrt.client.data.dicom.parser import (
    FILE_CHANGED_MESSAGE,
    DicomDataset,
    DicomFile,
    DicomParseError,
    read_dicom_file,
    translate_read_errors,
)
from fedrt.client.data.dicom.pixels import PixelDecoder, PixelFormat
from fedrt.client.data.dicom.registration import find_registration_matrix
from fedrt.client.data.dicom.slice_geometry import SliceStack
from fedrt.client.data.geometry import Mask
from fedrt.client.data.hounsfield import replace_padding, validate_hu
from fedrt.shared.config.settings import normalize_structure_name


def _find_common_prefix(texts: Sequence[str]) -> str:
    prefix, last_text = min(texts), max(texts)
    while not last_text.startswith(prefix):
        prefix = prefix[:-1]
    return prefix


class StructureReader(Protocol):
    """Reads masks on a scan's grid from an RTSTRUCT, a SEG or volume files."""

    @property
    def files(self) -> tuple[Path, ...]: ...

    def inspect_masks(self, names: Sequence[str]) -> Iterator[MaskInspection]:
        """Yield one inspection for each of `names`, in order."""


class DicomScan(Scan):
    def __init__(
        self,
        stack: SliceStack,
        slices: Sequence[tuple[Path, int]],
        dicom_config: DicomConfig,
        series: SeriesHeader,
        modality: Modality,
    ) -> None:
        self._modality = modality
        self.stack, self.grid = stack, stack.grid
        self.structures = ()
        self._names_by_reader: dict[StructureReader, frozenset[str]] = {}
        self.frame_of_reference_uid = series.frame_of_reference_uid
        self._dicom_config, self._patient_position = dicom_config, series.patient_position
        self.reference: Scan | None = None
        # A cohort can have a million slices; Path objects would use ten times this memory.
        paths = [str(path) for path, _ in slices]
        self._path_prefix = _find_common_prefix(paths)
        self._path_suffixes = "\0".join(path.removeprefix(self._path_prefix) for path in paths)
        self._archive_members = {
            str(path): path for path, _ in slices if isinstance(path, ArchiveMember)
        }
        self._frame_indices = array("I", (index for _, index in slices))

    @property
    def slice_paths(self) -> list[Path]:
        """The path of each source slice, in stack order."""
        paths = (self._path_prefix + suffix for suffix in self._path_suffixes.split("\0"))
        return [self._archive_members.get(path) or Path(path) for path in paths]

    @property
    def files(self) -> tuple[Path, ...]:  # type: ignore[override]
        linked_files = (*self.registrations, *(self.reference.files if self.reference else ()))
        return (*dict.fromkeys((*self.slice_paths, *self.structure_files)), *linked_files)

    @property
    def structure_files(self) -> tuple[Path, ...]:
        return tuple(path for reader in self._names_by_reader for path in reader.files)

    @property
    def is_prone(self) -> bool:
        if self._patient_position:
            return self._patient_position.endswith("FP")
        # The row index usually increases towards the couch, which is anterior when prone.
        return bool(self.grid.axis_vectors_mm[1, 1] < -self.grid.spacing_mm[1] / 2)

    def read_hu(self) -> NDArray[np.int16]:
        hu = np.empty((len(self.stack.positions_mm), *self.grid.shape[1:]), np.int16)
        with PixelDecoder() as decoder:
            for source_slice, pixels in zip(self._iter_slices(), hu, strict=True):
                with translate_read_errors(source_slice.path):
                    pixel_format = PixelFormat.from_frame(
                        source_slice.file, source_slice.frame, source_slice.frame_count
                    )
                    if pixel_format.shape != pixels.shape:
                        raise DicomParseError(FILE_CHANGED_MESSAGE, code="file-changed")
                    if source_slice.file.native_pixel_bytes:
                        start = (
                            source_slice.file.pixel_data_offset
                            + source_slice.frame_index * pixels.nbytes
                        )
                        _read_native_pixels(source_slice.path, start, pixels)
                    else:
                        decoder.decode_frame(source_slice.path, source_slice.frame_index, pixels)
                    pixel_format.rescale_to_hu(pixels)
        if self._modality == "CT":  # many CBCTs are uncalibrated
            validate_hu(hu, self.slice_paths[0])
        replace_padding(hu)
        return hu if self.stack.is_evenly_spaced else hu[self.stack.source_slice_indices]

    def _iter_slices(self) -> Iterator[DicomSlice]:
        @cache
        def read_frames(path: Path) -> tuple[DicomFile, list[DicomDataset]]:
            return (file := read_dicom_file(path)), list_frames(file)

        slice_locations = zip(
            self.slice_paths, self._frame_indices, self.stack.positions_mm.tolist(), strict=True
        )
        for path, index, position_mm in slice_locations:
            with translate_read_errors(path):
                file, frames = read_frames(path)
                current_positions_mm = [
                    frame.get_numbers(tags.IMAGE_POSITION_PATIENT, 3, "position")
                    for frame in frames[index : index + 1]
                ]
                if current_positions_mm != [tuple(position_mm)]:
                    raise DicomParseError(FILE_CHANGED_MESSAGE, code="file-changed")
            yield DicomSlice(path, file, frames[index], index, len(frames))

    def add_structures(self, reader: StructureReader, names: Sequence[str]) -> list[DataIssue]:
        """Read `names` with `reader`. Names that the scan has already are ignored and reported."""
        existing_keys = set(map(normalize_structure_name, self.structures))
        ignored_names = [name for name in names if normalize_structure_name(name) in existing_keys]
        if new_names := tuple(name for name in names if name not in ignored_names):
            self._names_by_reader[reader] = frozenset(new_names)
            self.structures += new_names
        if not ignored_names:
            return []
        return [
            DataIssue(
                f"A second version of {', '.join(ignored_names):.500}, in "
                f"{reader.files[-1].parent}, is ignored.",
                "An RTSTRUCT takes precedence over a SEG, and both over volume masks.",
                scope="contours",
                code="superseded-structures",
            )
        ]

    def _iter_masks(self, names: Sequence[str]) -> Iterator[MaskInspection]:
        inspections_by_name: dict[str, Iterator[MaskInspection]] = {}
        for reader, reader_names in self._names_by_reader.items():
            requested_names = [name for name in names if name in reader_names]
            inspections_by_name |= dict.fromkeys(
                requested_names, reader.inspect_masks(requested_names)
            )
        for name in names:
            yield next(inspections_by_name[name])

    def write_masks(
        self, masks: Mapping[str, Mask], output_directory: Path, *, model_name: str
    ) -> list[Path]:
        from fedrt.client.data.dicom.rtstruct_writer import write_predicted_rtstruct

        slices = list(self._iter_slices())
        return [
            write_predicted_rtstruct(
                masks, self.stack, slices, output_directory, self._dicom_config, model_name
            )
        ]

    def write_synthetic_ct(
        self, hu: NDArray[np.int16], output_directory: Path, *, model_name: str
    ) -> list[Path]:
        from fedrt.client.data.dicom.series_writer import write_synthetic_ct_series

        return write_synthetic_ct_series(
            hu, self.stack, list(self._iter_slices()), output_directory, model_name
        )

    def read_reference(self) -> NDArray[np.int16] | None:
        if not self.reference:
            return None
        from fedrt.client.data.volumes.itk import resample_volume

        hu = resample_volume(
            self.reference.read_hu(), self.reference.grid, self.grid, fill_value=AIR_HU
        )
        return np.rint(hu).astype(np.int16)

    def find_rigid_transform(self, target: Scan) -> NDArray[np.float64] | None:
        if not isinstance(target, DicomScan):
            return None
        return find_registration_matrix(
            self.frame_of_reference_uid,
            target.frame_of_reference_uid,
            [*self.registrations, *target.registrations],
        )


def _read_native_pixels(path: Path, offset: int, pixels: NDArray[np.int16]) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(pixels.data) != pixels.nbytes:
            raise DicomParseError(FILE_CHANGED_MESSAGE, code="file-changed")
