"""Report the irregularities of a slice stack."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedrt.client.data.case import DataIssue
from fedrt.client.data.dicom.references import StructureSetFile
from fedrt.client.data.dicom.series import ImageSeries
from fedrt.client.data.dicom.slice_geometry import SliceStack

_EXPORT_SERIES_HINT = "Export the entire series."


def iter_stack_issues(
    stack: SliceStack, image_series: ImageSeries, structure_sets: Sequence[StructureSetFile]
) -> Iterator[DataIssue]:
    referenced_hashes = {
        uid_hash
        for structure_set in structure_sets
        if structure_set.series.kind == structure_sets[0].series.kind
        and len(structure_set.content.series_uids) < 2
        for uid_hash in structure_set.image_uid_hashes
    }
    missing_hashes = referenced_hashes.difference(image_series.table.instance_uid_hashes)
    is_single_slice = len(stack.positions_mm) == 1
    # If no UID matches, an anonymizer replaced them all.
    if missing_hashes and missing_hashes != referenced_hashes:
        message = (
            f"{len(missing_hashes)} of the {len(referenced_hashes)} images that the structure set "
            "lists are missing."
        )
        yield DataIssue(
            message,
            _EXPORT_SERIES_HINT,
            is_fatal=is_single_slice or not stack.is_evenly_spaced,
            code="missing-slices",
        )
    elif is_single_slice:
        yield DataIssue(
            "The series has one image: the others are missing.",
            _EXPORT_SERIES_HINT,
            is_fatal=True,
            code="single-slice",
        )
    if not stack.is_evenly_spaced:
        gaps_mm = np.diff(stack.depths_mm)
        yield DataIssue(
            f"The slices are unevenly spaced, {gaps_mm.min():.3g} to {gaps_mm.max():.3g} mm apart.",
            "Slice positions are preserved. If images are missing, export the entire series.",
            code="uneven-slice-spacing",
        )
    tilt_cosine = min(stack.slice_spacing_mm / stack.grid.spacing_mm[0], 1)
    if (tilt_degrees := np.degrees(np.arccos(tilt_cosine))) > 0.5:
        yield DataIssue(
            f"The gantry was tilted by {tilt_degrees:.1f} degrees.",
            "Slice positions are preserved.",
            code="gantry-tilt",
        )
    if duplicate_count := len(image_series.indices) - len(stack.positions_mm):
        yield DataIssue(
            f"{duplicate_count} of the images are copies or near-duplicates of others.",
            "They are ignored.",
            code="duplicate-slices",
        )
    if image_series.ignored_count:
        yield DataIssue(
            f"{image_series.ignored_count} images of the series are stray, or belong to "
            "an acquisition that no structure set references.",
            "They are ignored.",
            code="stray-images",
        )
    if image_series.acquisition_number:
        yield DataIssue(
            "The series contains several acquisitions or phases.",
            "Each is a separate scan.",
            code="multiple-acquisitions",
        )
    if image_series.is_lossy:
        yield DataIssue(
            "The images have undergone lossy compression, which alters their HU values.",
            "Export the original images, if they still exist.",
            code="lossy-compression",
        )
