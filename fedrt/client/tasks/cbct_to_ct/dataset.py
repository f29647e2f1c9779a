"""The cache of CT and CBCT slices at the plan's pixel spacing."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedrt.client.data.case import AIR_HU, Case
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.resampling import Resampler, compute_patient_axis_order
from fedrt.client.tasks.cbct_to_ct.field_of_view import CbctImage, normalize_cbct
from fedrt.shared.config.plan import Plan
from fedrt.shared.errors import FedrtError
from fedrt.shared.records import VersionedRecord

MAX_UNCOVERED_FRACTION = 0.01  # of the body on a slice, for the paired loss to use that slice


class SliceIndex(VersionedRecord):
    """The indices of a scan's slices that may be sampled, and its preprocessing metadata."""

    cbct: Sequence[int] = ()
    ct: Sequence[int] = ()  # of a planning CT, or of a CBCT's reference
    has_reference: bool = False
    notes: dict[str, bool | int | float | str | None] = Field(default_factory=dict)


class CbctReferencePair(NamedTuple):
    """A CBCT and its reference CT, on the CBCT's native grid."""

    cbct: CbctImage
    reference: NDArray[np.int16]
    coverage_mask: NDArray[np.bool_]


def create_in_plane_resampler(grid: VoxelGrid, plan: Plan) -> Resampler:
    """Create a resampler to the plan's pixel spacing that keeps the slice spacing."""
    return Resampler(
        grid, (grid.spacing_mm[compute_patient_axis_order(grid)[0]], *plan.spacing_mm[1:])
    )


def preprocess_synthesis_case(
    case: Case, sibling_cases: Sequence[Case], plan: Plan, output_directory: Path
) -> None:
    assert case.scan
    hu, grid = case.scan.read_hu(), case.scan.grid
    if case.modality == "CBCT":
        slice_index = _preprocess_cbct(
            case, sibling_cases, normalize_cbct(hu, grid), plan, output_directory
        )
    elif hu.min() == hu.max():
        raise FedrtError(
            "The CT is blank: all voxels have the same value.",
            code="blank-image",
            hint="Export it again.",
        )
    else:
        np.save(
            output_directory / "ct.npy",
            slices := create_in_plane_resampler(grid, plan).resample_image_to_plan(hu),
        )
        slice_index = SliceIndex(ct=tuple(range(len(slices))))
    slice_index.save(output_directory / "contents.json")


def _preprocess_cbct(
    case: Case, sibling_cases: Sequence[Case], cbct: CbctImage, plan: Plan, output_directory: Path
) -> SliceIndex:
    # Imported lazily, so that training needs no SimpleITK.
    from fedrt.client.tasks.cbct_to_ct.registration.pipeline import build_reference_ct

    grid, resampler = cbct.grid, create_in_plane_resampler(cbct.grid, plan)
    fov_mask = resampler.resample_image_to_plan(cbct.fov_mask * np.int8(100)) > 0
    visible_slices = np.flatnonzero(fov_mask.any(axis=(1, 2)))
    np.save(output_directory / "cbct.npy", resampler.resample_image_to_plan(cbct.hu))
    np.save(output_directory / "seen.npy", fov_mask)
    metadata = {"offset_hu": cbct.offset_hu, "truncated": cbct.is_truncated}
    if not (reference := build_reference_ct(case, sibling_cases, cbct)):
        return SliceIndex(cbct=visible_slices.tolist(), notes=metadata | {"method": "none"})

    np.save(
        output_directory / "ct.npy",
        resampler.resample_image_to_plan(np.where(cbct.fov_mask, reference.hu, AIR_HU)),
    )
    np.savez_compressed(
        output_directory / "pair.npz",
        allow_pickle=False,
        hu=cbct.hu,
        field_of_view=cbct.fov_mask,
        offset_hu=cbct.offset_hu,
        origin_mm=grid.origin_mm,
        steps_mm=grid.axis_vectors_mm,
        reference=reference.hu,
        covered=reference.coverage_mask,
    )
    body_areas, uncovered_areas = (
        resampler.resample_image_to_plan(mask).sum(axis=(1, 2))
        for mask in (cbct.body_mask, cbct.body_mask & ~reference.coverage_mask)
    )
    return SliceIndex(
        cbct=visible_slices.tolist(),
        ct=visible_slices[
            (uncovered_areas <= MAX_UNCOVERED_FRACTION * body_areas)[visible_slices]
        ].tolist(),
        has_reference=True,
        notes=metadata | reference.quality.model_dump(),
    )


class PreprocessedSynthesisCase:
    """A cached case. Arrays are mapped on each access, so a large cohort keeps no files open."""

    def __init__(self, case_directory: Path) -> None:
        self._case_directory = case_directory

    @cached_property
    def slice_index(self) -> SliceIndex:
        return SliceIndex.load(self._case_directory / "contents.json")

    def load_slices(self, name: Literal["cbct", "seen", "ct"]) -> NDArray:
        return np.load(self._case_directory / f"{name}.npy", mmap_mode="r")

    def load_reference_pair(self) -> CbctReferencePair:
        with np.load(self._case_directory / "pair.npz") as file:
            hu = file["hu"]
            grid = VoxelGrid(hu.shape, file["origin_mm"], file["steps_mm"])
            cbct = CbctImage(hu, file["field_of_view"], int(file["offset_hu"]), grid)
            return CbctReferencePair(cbct, file["reference"], file["covered"])
