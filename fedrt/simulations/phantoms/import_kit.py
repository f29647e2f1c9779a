"""Write a phantom with known volumes, to test a planning system's contour import."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.dicom.config import DicomConfig
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.client.data.listing import is_empty_or_absent
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import create_directory_atomically
from fedrt.simulations.phantoms.dicom_writer import write_dicom_case

SIGN_OFF_FILENAME = "sign-off.txt"
_SHAPE, _SPACING_MM = (64, 192, 256), (2.0, 1.0, 1.0)
# Direction of the slice, row and column axes relative to head-first supine.
_AXIS_SIGNS_BY_POSITION = {
    "HFS": (1, 1, 1),
    "HFP": (1, -1, -1),
    "FFS": (-1, 1, -1),
    "FFP": (-1, -1, 1),
}

IntTriple = tuple[int, int, int]


class PhantomBlock(NamedTuple):
    """A box whose faces lie between voxels. Triples are (left, posterior, superior)."""

    center_mm: IntTriple
    size_mm: IntTriple

    @property
    def volume_cm3(self) -> float:
        return float(np.prod(self.size_mm)) / 1000


class PhantomInsert(NamedTuple):
    hu: int
    description: str
    blocks: tuple[PhantomBlock, ...]
    holes: tuple[PhantomBlock, ...] = ()

    @property
    def volume_cm3(self) -> float:
        return sum(block.volume_cm3 for block in self.blocks) - sum(
            block.volume_cm3 for block in self.holes
        )


PHANTOM_INSERTS = {
    "Body": PhantomInsert(
        0, "The outline of the water block.", (PhantomBlock((0, 0, 0), (220, 160, 120)),)
    ),
    "Cube_L": PhantomInsert(
        800,
        "On the patient's left, at the front, towards the head.",
        (PhantomBlock((70, -40, 30), (40, 40, 40)),),
    ),
    "Bar_R": PhantomInsert(
        -500,
        "On the patient's right, at the back, towards the feet.",
        (PhantomBlock((-75, 45, -20), (20, 30, 60)),),
    ),
    "Tube": PhantomInsert(
        300,
        "Hollow from end to end. A volume of 100 cm3 means that the hole was filled.",
        (PhantomBlock((10, 30, 0), (50, 50, 40)),),
        holes=(PhantomBlock((10, 30, 0), (30, 30, 40)),),
    ),
    "Islands": PhantomInsert(
        1200,
        "Two separate pieces on the same slices, at the front.",
        (PhantomBlock((-60, -45, 10), (30, 20, 20)), PhantomBlock((-15, -45, 10), (20, 20, 20))),
    ),
}

_INSTRUCTIONS = """\
Import test for contours from fedrt

Each directory contains a generated CT and its structure set, in one patient position. None
is a patient. Import each directory. Every contour must lie on the edge of its object in the
image, to within half a pixel (0.5 mm), on every slice.

Volumes count each contoured slice in full. A planning system that rounds off the end slices
shows up to one slice (2 mm) less. Centers are DICOM patient coordinates.

If the hole in Tube is filled or refused, set `holes` under [dicom] in site.toml to "nested" or
"xor", and write the kit again with --site. This kit was written with "{holes}".
"""


def write_import_kit(output_directory: Path, dicom_config: DicomConfig) -> None:
    if not is_empty_or_absent(output_directory):
        raise FedrtError(
            f"{output_directory} is not an empty directory.",
            code="output-exists",
            hint="Choose a new directory.",
        )
    with create_directory_atomically(output_directory) as partial_directory:
        _write_phantoms(partial_directory, dicom_config)
        (partial_directory / SIGN_OFF_FILENAME).write_text(
            _render_sign_off_sheet(dicom_config), encoding="utf-8"
        )


def _write_phantoms(output_directory: Path, dicom_config: DicomConfig) -> None:
    supine_grid = VoxelGrid.from_spacing(_SHAPE, _SPACING_MM)
    for position, signs in _AXIS_SIGNS_BY_POSITION.items():
        axis_vectors_mm = supine_grid.axis_vectors_mm * np.array(signs)[:, None]
        grid = VoxelGrid(_SHAPE, -(np.array(_SHAPE) - 1) / 2 @ axis_vectors_mm, axis_vectors_mm)
        hu, masks = np.full(_SHAPE, AIR_HU, np.int16), {}
        for name, insert in PHANTOM_INSERTS.items():
            voxels = _rasterize_blocks(insert.blocks, grid) & ~_rasterize_blocks(insert.holes, grid)
            hu[voxels], masks[name] = insert.hu, Mask.from_dense(voxels)
        write_dicom_case(
            hu,
            masks,
            grid,
            output_directory / position,
            patient=f"FEDRT-KIT-{position}",
            dicom_config=dicom_config,
        )


def _rasterize_blocks(blocks: tuple[PhantomBlock, ...], grid: VoxelGrid) -> NDArray[np.bool_]:
    voxels = np.zeros(grid.shape, bool)
    for block in blocks:
        faces_mm = block.center_mm + np.outer((-0.5, 0.5), block.size_mm)
        face_indices = np.ceil(
            (faces_mm - grid.origin_mm) @ np.linalg.inv(grid.axis_vectors_mm)
        ).astype(int)
        voxels[
            tuple(slice(axis_indices.min(), axis_indices.max()) for axis_indices in face_indices.T)
        ] = True
    return voxels


def _render_sign_off_sheet(dicom_config: DicomConfig) -> str:
    checkboxes = "   ".join(f"{position} [ ]" for position in _AXIS_SIGNS_BY_POSITION)
    paragraphs = [_INSTRUCTIONS.format(holes=dicom_config.holes)]
    for name, insert in PHANTOM_INSERTS.items():
        centers = " and ".join(str(block.center_mm) for block in insert.blocks)
        paragraphs.append(
            f"{name}: {insert.volume_cm3:.1f} cm3, {insert.hu} HU, centered at {centers} mm\n"
            f"  {insert.description}\n  {checkboxes}\n"
        )
    paragraphs.append("Planning system and version:\n\nChecked by:\n\nDate:\n")
    return "\n".join(paragraphs)
