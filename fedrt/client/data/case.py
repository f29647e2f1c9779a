"""The format-independent model of a scan and its data issues."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.shared.errors import FedrtError

AIR_HU = -1000
MIN_HU = -1024
MAX_STRUCTURES_PER_SCAN = 1_000
MAX_MASK_VOXELS = 2**31  # summed over the bounding boxes of the masks read from one scan
AMBIGUOUS_PATIENT_CODE = "ambiguous-patient"  # does not apply to a scan in a frozen cohort

Modality = Literal["CT", "CBCT"]


@dataclass(frozen=True)
class DataIssue:
    """A defect in a site's data, with the same `message`, `hint` and `code` as a `FedrtError`."""

    message: str
    hint: str
    is_fatal: bool = False  # the case cannot be trained on or scored
    # Prediction considers only "image" issues; a study without structures ignores "contours".
    scope: Literal["case", "image", "contours"] = "case"
    code: str = field(kw_only=True)

    def __str__(self) -> str:
        return str(self.to_error())

    @classmethod
    def from_error(cls, error: FedrtError) -> Self:
        return cls(error.message, error.hint, is_fatal=True, code=error.code)

    def to_error(self) -> FedrtError:
        return FedrtError(self.message, code=self.code, hint=self.hint)


MaskInspection = tuple[str, Mask, list[DataIssue]]  # name, mask (may be empty), issues


class Scan(ABC):
    """The files of a case. Construction reads only headers; a failed read raises `FedrtError`."""

    grid: VoxelGrid
    files: tuple[Path, ...]  # every file that is read, in a stable order, the image first
    structures: tuple[str, ...]  # the names used in the files
    registrations: Sequence[Path] = ()  # for a DICOM CBCT, the patient's REG objects

    @property
    def is_prone(self) -> bool:
        return False

    @abstractmethod
    def read_hu(self) -> NDArray[np.int16]:
        """Read the image on `grid`, with padding set to `AIR_HU`."""

    @abstractmethod
    def _iter_masks(self, names: Sequence[str]) -> Iterator[MaskInspection]: ...

    def inspect_masks(self, names: Iterable[str]) -> Iterator[MaskInspection]:
        """Yield the masks in `names` on `grid`. An issue in one does not stop the iteration."""
        voxel_count = 0
        available_names = [name for name in names if name in self.structures]
        for name, mask, issues in self._iter_masks(available_names) if available_names else ():
            if (voxel_count := voxel_count + mask.voxels.size) > MAX_MASK_VOXELS:
                raise FedrtError(
                    f"The structures of {self.files[0]} span over {MAX_MASK_VOXELS:,} voxels.",
                    code="masks-too-large",
                    hint="List fewer structures in the study, or crop the scan.",
                )
            yield name, mask, issues

    def read_masks(self, names: Iterable[str]) -> dict[str, Mask]:
        """Read the masks in `names` on `grid`, omitting empty ones, which were not contoured."""
        masks = {}
        for name, mask, issues in self.inspect_masks(names):
            if fatal_issue := next((issue for issue in issues if issue.is_fatal), None):
                raise fatal_issue.to_error()
            if mask.voxels.size:
                masks[name] = mask
        return masks

    def read_reference(self) -> NDArray[np.int16] | None:
        """Read the site-supplied deformed CT on this CBCT's grid, if there is one."""
        return None

    @abstractmethod
    def write_masks(
        self, masks: Mapping[str, Mask], output_directory: Path, *, model_name: str
    ) -> list[Path]:
        """Write predicted `masks` atomically in this scan's format, never overwriting a file.

        `model_name` identifies the model and its version in at most 64 characters.
        """

    @abstractmethod
    def write_synthetic_ct(
        self, hu: NDArray[np.int16], output_directory: Path, *, model_name: str
    ) -> list[Path]:
        """Write `hu`, which is on `grid`, with the same guarantees as `write_masks`."""

    def find_rigid_transform(self, target: Scan) -> NDArray[np.float64] | None:
        """Return the 4 x 4 matrix from this scan's points to `target`'s, if the files store it."""
        return None


@dataclass(frozen=True)
class Case:
    patient: str
    label: str  # unique among the patient's scans; stable between reads
    modality: Modality
    scan: Scan | None  # None if the image is missing or invalid; `issues` has the cause
    issues: tuple[DataIssue, ...] = ()
    structure_name_map: Mapping[str, str] = field(default_factory=dict)  # study name -> file name
    has_prone_name: bool = False  # set only for formats that do not record the patient position

    @property
    def is_usable(self) -> bool:
        return self.scan is not None and not any(issue.is_fatal for issue in self.issues)

    @property
    def position(self) -> str:
        return "prone" if self.has_prone_name or (self.scan and self.scan.is_prone) else "supine"

    def read_study_masks(self) -> dict[str, Mask]:
        """Read the contoured masks of the study's structures, keyed by the study's names."""
        assert self.scan
        masks = self.scan.read_masks(self.structure_name_map.values())
        return {
            name: masks[name_in_file]
            for name, name_in_file in self.structure_name_map.items()
            if name_in_file in masks
        }
