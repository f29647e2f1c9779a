"""Builds a CBCT's reference CT by registering the planning CT, and checks its quality."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from fedrt.client.data.case import AIR_HU, Case
from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.itk import resample_volume
from fedrt.client.tasks.cbct_to_ct.field_of_view import CbctImage
from fedrt.client.tasks.cbct_to_ct.metrics import compute_covered_slice_mask
from fedrt.client.tasks.cbct_to_ct.pairing import (
    InitialAlignment,
    classify_initial_alignment,
    find_planning_ct,
)
from fedrt.client.tasks.cbct_to_ct.registration import rigid as alignment
from fedrt.client.tasks.cbct_to_ct.registration.bone_detail import compute_bone_correlation
from fedrt.client.tasks.cbct_to_ct.registration.deformable import (
    compose_transforms,
    compute_deformation_statistics,
    register_deformable,
)
from fedrt.client.tasks.cbct_to_ct.registration.pyramid import RegistrationImage
from fedrt.shared.errors import FedrtError
from fedrt.shared.records import Record

# The deformable method optimizes this measure, so its threshold is higher.
MIN_CORRELATION = {"deformable": 0.35, "hospital": 0.15}
# Calibrated on true and wrong-patient pairs; see benchmarks/wrong_patient.py.
MIN_BONE_CORRELATION = 0.5
_MIN_REFINED_BONE_CORRELATION = 0.6  # a second deformation adds up to 0.1 for a wrong patient
MIN_COVERED_FRACTION = 0.2
MAX_DISPLACEMENT_MM = 40
MAX_FOLDED_FRACTION = 0.01
_MIN_SLICE_COUNT = 6
# The translation search overrides the headers' alignment only if it correlates this much better.
_MIN_SEARCH_CORRELATION_RATIO = 1.25

_HINTS_BY_METHOD = {
    "deformable": "Check that both show the same patient and body region, or add a deformed CT.",
    "hospital": "Check that your deformed CT belongs to this CBCT, or remove it.",
}


class RegistrationQuality(Record):
    """The method and fit of a reference CT. It never leaves the site."""

    method: Literal["hospital", "deformable"]
    start: InitialAlignment | None = None
    correlation_before: float  # of the local contrast, at the initial alignment
    correlation_rigid: float
    correlation_after: float
    correlation_bone: float | None = None  # of fine detail around bone; low for another patient
    covered: float  # the fraction of the CBCT's body that the CT covers
    largest_displacement_mm: float | None = None  # in the body, excluding the rigid transform
    folded: float | None = None  # the fraction of the body with a non-positive Jacobian


@dataclass(frozen=True, eq=False)
class ReferenceCt:
    hu: NDArray[np.int16]  # on the CBCT's grid; air where it is not covered
    coverage_mask: NDArray[np.bool_]
    quality: RegistrationQuality


class _RigidResult(NamedTuple):
    initial_alignment: InitialAlignment
    transform: sitk.Transform
    correlation_before: float
    correlation_after: float


def build_reference_ct(
    case: Case, sibling_cases: Sequence[Case], cbct: CbctImage
) -> ReferenceCt | None:
    """Use the hospital's deformed CT if present, or else register a CT of `sibling_cases`.

    Raises:
        FedrtError: The reference fails `validate_reference`, or no CT can be registered.
    """
    assert case.scan
    if (deformed_hu := case.scan.read_reference()) is not None:
        return validate_reference(build_reference_from_deformed_ct(deformed_hu, cbct), cbct)
    if not (ct := find_planning_ct(case, sibling_cases)):
        return None
    assert ct.scan
    reference, _ = register_ct_to_cbct(
        ct.scan.read_hu(), ct.scan.grid, cbct, case.scan.find_rigid_transform(ct.scan)
    )
    return validate_reference(reference, cbct)


def register_ct_to_cbct(
    hu: NDArray[np.int16],
    grid: VoxelGrid,
    cbct: CbctImage,
    initial_matrix: NDArray[np.float64] | None = None,
) -> tuple[ReferenceCt, sitk.Transform]:
    """Return the CT deformed to `cbct`, and the transform from CBCT points to CT points."""
    fixed, moving = RegistrationImage.from_cbct(cbct), RegistrationImage.from_ct(hu, grid)
    if min(*fixed.grid.shape, *moving.grid.shape) < _MIN_SLICE_COUNT:
        raise FedrtError(
            "The CT or the CBCT is too short to register.",
            code="too-few-slices",
            hint="Export the whole series.",
        )
    rigid_result = _run_rigid_registration(
        fixed, moving, "search", alignment.search_translation(fixed, moving)
    )
    if initial_matrix is not None:
        header_result = _run_rigid_registration(
            fixed, moving, classify_initial_alignment(initial_matrix), initial_matrix
        )
        rigid_result = (
            rigid_result
            if rigid_result.correlation_after
            > _MIN_SEARCH_CORRELATION_RATIO * header_result.correlation_after
            else header_result
        )
    field = register_deformable(fixed, moving, rigid_result.transform, cbct.grid)
    transform = compose_transforms(rigid_result.transform, field)
    deformed = resample_volume(hu.astype(np.float32), grid, cbct.grid, transform, fill_value=np.nan)
    coverage_mask = ~np.isnan(deformed)
    deformed[~coverage_mask] = AIR_HU
    max_displacement_mm, folded_fraction = compute_deformation_statistics(field, fixed)
    quality = RegistrationQuality(
        method="deformable",
        start=rigid_result.initial_alignment,
        correlation_before=rigid_result.correlation_before,
        correlation_rigid=rigid_result.correlation_after,
        correlation_after=alignment.compute_correlation(fixed, moving, transform),
        correlation_bone=compute_bone_correlation(
            fixed, moving.apply_transform(fixed.grid, transform)
        ),
        covered=coverage_mask[cbct.body_mask].mean(),
        largest_displacement_mm=max_displacement_mm,
        folded=folded_fraction,
    )
    return ReferenceCt(np.rint(deformed).astype(np.int16), coverage_mask, quality), transform


def build_reference_from_deformed_ct(hu: NDArray[np.int16], cbct: CbctImage) -> ReferenceCt:
    """Wrap a deformed CT. Slices without tissue count as not covered."""
    in_plane_axes = tuple(axis for axis in range(3) if axis != cbct.grid.axial_axis)
    has_tissue = hu.max(axis=in_plane_axes, keepdims=True) > AIR_HU / 2
    coverage_mask = np.broadcast_to(has_tissue, hu.shape).copy()
    images = RegistrationImage.from_cbct(cbct), RegistrationImage.from_ct(hu, cbct.grid)
    correlation = alignment.compute_correlation(*images, sitk.Transform())
    quality = RegistrationQuality(
        method="hospital",
        correlation_before=correlation,
        correlation_rigid=correlation,
        correlation_after=correlation,
        correlation_bone=_compute_refined_bone_correlation(*images),
        covered=coverage_mask[cbct.body_mask].mean(),
    )
    return ReferenceCt(hu, coverage_mask, quality)


def _compute_refined_bone_correlation(
    cbct: RegistrationImage, ct: RegistrationImage
) -> float | None:
    """Compute the bone correlation of a deformed CT, after registering it again if that is low.

    A residual error of a few mm decorrelates fine detail as much as another patient does.
    """
    identity = sitk.Transform()
    correlation = compute_bone_correlation(cbct, ct.apply_transform(cbct.grid, identity))
    if not _is_bone_mismatch(correlation) or min(cbct.grid.shape) < _MIN_SLICE_COUNT:
        return correlation
    transform = compose_transforms(identity, register_deformable(cbct, ct, identity, cbct.grid))
    refined = compute_bone_correlation(cbct, ct.apply_transform(cbct.grid, transform))
    return refined if (refined or 0) >= _MIN_REFINED_BONE_CORRELATION else correlation


def _is_bone_mismatch(bone_correlation: float | None) -> bool:
    return bone_correlation is not None and bone_correlation < MIN_BONE_CORRELATION


def _run_rigid_registration(
    cbct: RegistrationImage,
    ct: RegistrationImage,
    initial_alignment: InitialAlignment,
    initial_matrix: NDArray[np.float64],
) -> _RigidResult:
    initial_transform = alignment.to_rigid_transform(initial_matrix, cbct)
    initial_correlation = alignment.compute_correlation(cbct, ct, initial_transform)
    overlap = ct.apply_transform(cbct.grid, initial_transform).valid_mask[cbct.valid_mask].mean()
    if overlap < MIN_COVERED_FRACTION / 2:  # too small to optimize or evaluate
        return _RigidResult(initial_alignment, initial_transform, initial_correlation, 0)
    rigid = alignment.register_rigid(cbct, ct, initial_transform)
    return _RigidResult(
        initial_alignment,
        rigid,
        initial_correlation,
        alignment.compute_correlation(cbct, ct, rigid),
    )


def validate_reference(reference: ReferenceCt, cbct: CbctImage) -> ReferenceCt:
    """Return `reference`, or raise `FedrtError` if its quality is outside a limit."""
    quality = reference.quality
    if (
        quality.covered < MIN_COVERED_FRACTION
        or not compute_covered_slice_mask(cbct, reference.coverage_mask).any()
    ):
        violation = f"the CT covers only {quality.covered:.0%} of the CBCT"
    elif quality.correlation_after < MIN_CORRELATION[quality.method]:
        violation = f"the images correlate at only {quality.correlation_after:.2f}"
    elif _is_bone_mismatch(quality.correlation_bone):
        violation = (
            f"bone detail correlates at only {quality.correlation_bone:.2f} "
            f"(minimum {MIN_BONE_CORRELATION}), so the CT is probably of another patient"
        )
    elif (quality.largest_displacement_mm or 0) > MAX_DISPLACEMENT_MM:
        violation = f"tissue would move by {quality.largest_displacement_mm:.0f} mm"
    elif (quality.folded or 0) > MAX_FOLDED_FRACTION:
        violation = f"{quality.folded:.1%} of the body would fold over"
    else:
        return reference
    raise FedrtError(
        f"The CT does not fit the CBCT: {violation}.",
        code="registration-failed",
        hint=_HINTS_BY_METHOD[quality.method],
    )
