"""Match structure sets to the image series that they reference."""

from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fedrt.client.data.case import DataIssue
from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.headers import (
    PREDICTED_STRUCTURE_SET_LABEL,
    DicomHeader,
    StructureSetHeader,
    hash_uid,
)
from fedrt.client.data.dicom.parser import DicomParseError, read_dicom_file
from fedrt.client.data.dicom.series import ImageSeries

# Paths to image references, the most specific first: of contours, SEG frames and an RTSTRUCT.
_IMAGE_REFERENCE_PATHS = (
    (tags.ROI_CONTOUR_SEQUENCE, tags.CONTOUR_SEQUENCE, tags.CONTOUR_IMAGE_SEQUENCE),
    (
        tags.PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE,
        tags.DERIVATION_IMAGE_SEQUENCE,
        tags.SOURCE_IMAGE_SEQUENCE,
    ),
    (
        tags.REFERENCED_FRAME_OF_REFERENCE_SEQUENCE,
        tags.RT_REFERENCED_STUDY_SEQUENCE,
        tags.RT_REFERENCED_SERIES_SEQUENCE,
        tags.CONTOUR_IMAGE_SEQUENCE,
    ),
)


class StructureSetFile:
    """An RTSTRUCT or SEG file and its references to images."""

    def __init__(
        self, path: Path, header: DicomHeader, content: StructureSetHeader, patient: str
    ) -> None:
        self.path, self.series, self.patient = path, header.series, patient
        self.instance_uid_hash = header.instance_uid_hash
        self.image_uid_hashes = array("q", sorted(set(content.image_uid_hashes)))
        self.content = content._replace(image_uid_hashes=())
        self.is_prediction = content.label.startswith(PREDICTED_STRUCTURE_SET_LABEL)
        self.frame_of_reference_uids = {frame_uid for _, frame_uid in content.rois if frame_uid}

    def __str__(self) -> str:
        return f'"{self.content.label}" ({self.path.name})'

    def list_roi_names(self, image_series: ImageSeries) -> list[str]:
        """List the ROIs in the frame of reference of `image_series`."""
        frame_uids = ("", image_series.series.frame_of_reference_uid)
        return list(
            dict.fromkeys(name for name, frame_uid in self.content.rois if frame_uid in frame_uids)
        )

    def find_referenced_series(self, candidates: Sequence[ImageSeries]) -> list[ImageSeries]:
        """Match `candidates` by image or series UID or, without these, by frame of reference."""
        referenced_hashes = set(self.image_uid_hashes)
        matches = [
            image_series
            for image_series in candidates
            if not referenced_hashes.isdisjoint(image_series.instance_uid_hashes)
        ]
        if len(matches) > 1:
            matches = self.find_contoured_series(matches) or matches
        matches = matches or [
            image_series
            for image_series in candidates
            if image_series.series.uid in self.content.series_uids
        ]
        if matches or self.content.series_uids:
            return matches
        return [
            image_series
            for image_series in candidates
            if image_series.series.frame_of_reference_uid in self.frame_of_reference_uids
        ]

    def find_contoured_series(self, candidates: Sequence[ImageSeries]) -> list[ImageSeries]:
        """Match `candidates` by the images and frames that individual contours reference."""
        return [
            image_series
            for image_series in candidates
            if any(
                (image_series.table.instance_uid_hashes[index], frame_number)
                in self._contoured_frames
                for index in image_series.indices
                for frame_number in ("", str(image_series.table.frame_indices[index] + 1))
            )
        ]

    @cached_property
    def _contoured_frames(self) -> set[tuple[int, str]]:
        """Each referenced UID hash with a frame number, which is `""` for all frames."""
        with suppress(DicomParseError):  # reported when the structures are read
            file = read_dicom_file(self.path)
            for tag_path in _IMAGE_REFERENCE_PATHS:
                if images := file.get_sequence_items(*tag_path):
                    return {
                        (
                            hash_uid(image.get_string(tags.REFERENCED_SOP_INSTANCE_UID)),
                            number.lstrip(" +0"),
                        )
                        for image in images
                        for number in image.get_string(tags.REFERENCED_FRAME_NUMBER).split("\\")
                    }
        return set()

    def find_mismatch(
        self, image_series: ImageSeries, referenced_series: Sequence[ImageSeries]
    ) -> DataIssue | None:
        """Return the issue that prevents use with `image_series`, one of `referenced_series`."""
        hint = "Export the images and the structure set together, and anonymize them in one run."
        if self.series.patient_id != image_series.series.patient_id:
            code = "patient-id-mismatch"
            message = f"The structure set {self} has a different patient id from its images."
        elif (
            self.frame_of_reference_uids
            and image_series.series.frame_of_reference_uid not in self.frame_of_reference_uids
        ):
            code = "frame-of-reference-mismatch"
            message = (
                f"The structure set {self} has a different frame of reference from its images."
            )
        elif (
            sum(
                candidate.series.frame_of_reference_uid
                == image_series.series.frame_of_reference_uid
                for candidate in referenced_series
            )
            > 1
        ):
            code = "ambiguous-series"
            message = f"The structure set {self} matches several series or acquisitions."
            hint = "Keep only the images that it was drawn on."
        else:
            return None
        return DataIssue(message, hint, is_fatal=True, code=code)

    def build_orphan_issue(
        self, ct_series: Sequence[ImageSeries], non_ct_kinds: Mapping[str, str]
    ) -> DataIssue:
        """Describe why no `ct_series` matches. `non_ct_kinds` maps other series UIDs to kinds."""
        if kinds := [non_ct_kinds[uid] for uid in self.content.series_uids if uid in non_ct_kinds]:
            message = f"The structure set {self} was drawn on {kinds[0]} images, not on a CT."
            return DataIssue(
                message,
                "Copy its structures to the CT, and export again.",
                is_fatal=True,
                code="non-ct-structure-set",
            )
        count_prefix = f"{len(self.image_uid_hashes)} " if len(self.image_uid_hashes) > 1 else ""
        message = (
            f"The {count_prefix}images that the structure set {self} was drawn on are missing."
        )
        if any(
            image_series.series.frame_of_reference_uid in self.frame_of_reference_uids
            for image_series in ct_series
        ):
            message += " The patient's CT in this export is another series."
        elif ct_series:
            message += " The patient's CT in this export has another frame of reference."
        return DataIssue(
            message,
            "Export it together with its images.",
            is_fatal=True,
            code="orphan-structure-set",
        )
