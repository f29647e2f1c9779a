"""Trace masks into contours and write them as an RT Structure Set.

Polygons run between pixel centers, so rasterizing them reproduces the mask exactly.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from datetime import datetime
from itertools import cycle
from pathlib import Path

import numpy as np
from contourpy import FillType, contour_generator
from numpy.typing import NDArray
from pydicom import Dataset, dcmread
from pydicom.charset import convert_encodings, decode_bytes, default_encoding, encode_string
from pydicom.dataelem import RawDataElement
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import CTImageStorage, ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from fedrt import __version__
from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.config import DicomConfig
from fedrt.client.data.dicom.headers import PREDICTED_STRUCTURE_SET_LABEL, DicomSlice
from fedrt.client.data.dicom.slice_geometry import SliceStack
from fedrt.client.data.geometry import Mask
from fedrt.shared.config.settings import normalize_structure_name
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import create_directory_atomically

Ring = NDArray[np.float64]  # (column, row) vertices, implicitly closed


def trace_polygons(
    pixels: NDArray[np.bool_], *, use_keyholes: bool
) -> Iterator[NDArray[np.float64]]:
    """Yield (row, column) polygons. Holes are separate polygons unless `use_keyholes`."""
    padded = np.pad(pixels, 1).astype(float)
    components = contour_generator(z=padded, fill_type=FillType.OuterOffset).filled(0.5, 2)
    for points, offsets in zip(*components, strict=True):
        rings = [ring[:-1] for ring in np.split(np.asarray(points), np.asarray(offsets)[1:-1])]
        for ring in [_join_with_keyholes(rings)] if use_keyholes and len(rings) > 1 else rings:
            yield _remove_collinear_points(ring)[:, ::-1] - 1


def _join_with_keyholes(rings: list[Ring]) -> Ring:
    """Join the holes to the outline with channels that run left between two pixel rows."""
    outline, *holes = map(_insert_midpoints, rings)
    for hole in sorted(map(_roll_to_leftmost_point, holes), key=lambda hole: hole[0, 0]):
        x, y = hole[0]
        join_index = np.where(
            (outline[:, 1] == y) & (outline[:, 0] < x), outline[:, 0], -1
        ).argmax()
        outline = np.concatenate([outline[: join_index + 1], hole, hole[:1], outline[join_index:]])
    return outline


def _insert_midpoints(ring: Ring) -> Ring:
    """Insert edge midpoints, so that `ring` has a vertex wherever it passes between rows."""
    return np.stack([ring, (ring + np.roll(ring, -1, axis=0)) / 2], axis=1).reshape(-1, 2)


def _roll_to_leftmost_point(ring: Ring) -> Ring:
    return np.roll(ring, -np.where(ring[:, 1] % 1 == 0.5, ring[:, 0], np.inf).argmin(), axis=0)


def _remove_collinear_points(ring: Ring) -> Ring:
    directions = np.sign(ring - np.roll(ring, 1, axis=0))
    return ring[(directions != np.roll(directions, -1, axis=0)).any(axis=1)]


UTF8_CHARACTER_SET = "ISO_IR 192"
_RTSTRUCT_FILENAME = "RS.fedrt.dcm"
_DETACHED_STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"
_REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
    *("FrameOfReferenceUID", "PositionReferenceIndicator"),
)
_OPTIONAL_KEYWORDS = ("SpecificCharacterSet", "IssuerOfPatientID", "StudyDescription")
_DEFAULT_ROI_TYPES = {"Body": "EXTERNAL", "External": "EXTERNAL"}
_ROI_COLORS = (
    *([230, 159, 0], [86, 180, 233], [0, 158, 115], [240, 228, 66]),
    *([0, 114, 178], [213, 94, 0], [204, 121, 167]),
)


def build_pydicom_dataset(**attributes: object) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def write_new_dicom_file(dataset: Dataset, path: Path) -> None:
    """Write `dataset` without overwriting. Implicit VR allows contours longer than 64 KiB."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True, overwrite=False)


def build_image_reference(source_slice: DicomSlice) -> Dataset:
    reference = build_pydicom_dataset(
        ReferencedSOPClassUID=source_slice.file.get_string(tags.SOP_CLASS_UID) or CTImageStorage,
        ReferencedSOPInstanceUID=source_slice.file.get_string(tags.SOP_INSTANCE_UID),
    )
    if source_slice.frame_count > 1:
        reference.ReferencedFrameNumber = source_slice.frame_index + 1
    return reference


def read_source_dataset(path: Path) -> Dataset:
    """Read the header of a source slice, and require the UIDs that a prediction refers to."""
    source = dcmread(path, stop_before_pixels=True, force=True)
    if not (source.get("FrameOfReferenceUID") and source.get("StudyInstanceUID")):
        raise FedrtError(
            f"{path} has no StudyInstanceUID or FrameOfReferenceUID, so a planning system "
            "cannot link a prediction to it.",
            code="missing-uid",
            hint="Export it with its UIDs.",
        )
    return source


def copy_patient_attributes(dataset: Dataset, source: Dataset, *, text: str) -> None:
    """Copy patient, study and frame attributes, and the character set if it encodes `text`."""
    dataset.update(build_pydicom_dataset(**dict.fromkeys(_REQUIRED_KEYWORDS, "")))
    for keyword in _REQUIRED_KEYWORDS + _OPTIONAL_KEYWORDS:
        if keyword in source:
            dataset.add(copy(source[keyword]))
    if not _can_encode(text, source):
        dataset.SpecificCharacterSet = UTF8_CHARACTER_SET


def write_predicted_rtstruct(
    masks: Mapping[str, Mask],
    stack: SliceStack,
    slices: Sequence[DicomSlice],
    output_directory: Path,
    dicom_config: DicomConfig,
    model_name: str,
) -> Path:
    # Source values are copied verbatim, even if pydicom warns that they are invalid.
    with (
        warnings.catch_warnings(action="ignore"),
        create_directory_atomically(output_directory) as partial_directory,
    ):
        source, image_references = (
            read_source_dataset(slices[0].path),
            list(map(build_image_reference, slices)),
        )
        dataset = build_rtstruct(masks, stack, source, image_references, dicom_config, model_name)
        now = datetime.now()
        dataset.SOPInstanceUID, dataset.SeriesInstanceUID = generate_uid(None), generate_uid(None)
        dataset.StructureSetDate = dataset.InstanceCreationDate = f"{now:%Y%m%d}"
        dataset.StructureSetTime = dataset.InstanceCreationTime = f"{now:%H%M%S}"
        dataset.StructureSetLabel = PREDICTED_STRUCTURE_SET_LABEL
        dataset.SeriesDescription = "Automatic contours, not reviewed"
        dataset.StructureSetDescription = f"Made by the model {model_name}. For research use."
        write_new_dicom_file(dataset, partial_directory / _RTSTRUCT_FILENAME)
    return output_directory / _RTSTRUCT_FILENAME


def build_rtstruct(
    masks: Mapping[str, Mask],
    stack: SliceStack,
    source: Dataset,
    image_references: list[Dataset],
    dicom_config: DicomConfig,
    generator_name: str,
) -> Dataset:
    """Build an RTSTRUCT without UIDs, label and date. `source` is any referenced slice."""
    dataset = build_pydicom_dataset(
        SOPClassUID=RTStructureSetStorage,
        Modality="RTSTRUCT",
        Manufacturer="fedrt",
        ManufacturerModelName="fedrt",
        SoftwareVersions=__version__,
        SeriesNumber=900,
        InstanceNumber=1,
        OperatorsName="",
        StructureSetName=generator_name,
        ApprovalStatus="UNAPPROVED",
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    copy_patient_attributes(dataset, source, text="".join([*masks, generator_name]))

    series = build_pydicom_dataset(
        SeriesInstanceUID=source.get("SeriesInstanceUID"), ContourImageSequence=image_references
    )
    study = build_pydicom_dataset(
        ReferencedSOPClassUID=_DETACHED_STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame_uid = source.FrameOfReferenceUID
    dataset.ReferencedFrameOfReferenceSequence = [
        build_pydicom_dataset(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study])
    ]

    roi_types = {
        normalize_structure_name(name): roi_type
        for name, roi_type in (_DEFAULT_ROI_TYPES | dicom_config.roi_types).items()
    }
    for roi_number, ((name, mask), color) in enumerate(zip(masks.items(), cycle(_ROI_COLORS)), 1):
        if not 0 < len(name) <= 64 or "\\" in name or not name.isprintable():
            raise FedrtError(
                f"The structure name {name!r} is not a valid DICOM ROIName.",
                code="invalid-structure-name",
                hint="Give it an alias of at most 64 characters, without a backslash.",
            )
        dataset.StructureSetROISequence.append(
            build_pydicom_dataset(
                ROINumber=roi_number,
                ReferencedFrameOfReferenceUID=frame_uid,
                ROIName=name,
                ROIGenerationAlgorithm="AUTOMATIC",
                ROIGenerationDescription=generator_name,
            )
        )
        roi_contour = build_pydicom_dataset(ROIDisplayColor=color, ReferencedROINumber=roi_number)
        if contours := [
            _build_contour_item(points_mm, image_references[z], dicom_config)
            for z, points_mm in _iter_contour_polygons(mask, stack, dicom_config)
        ]:
            roi_contour.ContourSequence = contours
        dataset.ROIContourSequence.append(roi_contour)
        dataset.RTROIObservationsSequence.append(
            build_pydicom_dataset(
                ObservationNumber=roi_number,
                ReferencedROINumber=roi_number,
                RTROIInterpretedType=roi_types.get(normalize_structure_name(name), "ORGAN"),
                ROIInterpreter="",
            )
        )
    return dataset


def _can_encode(text: str, source: Dataset) -> bool:
    if text.isascii() or not (charset := source.get("SpecificCharacterSet")):
        return text.isascii()
    encodings = convert_encodings(charset)
    # pydicom encodes the default repertoire, which is ASCII, as Latin-1.
    if encodings[0] == default_encoding and any(
        "\x80" <= character <= "\xff" for character in text
    ):
        return False
    return decode_bytes(encode_string(text, encodings), encodings, set()) == text


def _iter_contour_polygons(
    mask: Mask, stack: SliceStack, dicom_config: DicomConfig
) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """Yield each polygon's source slice index and its vertices in patient coordinates."""
    for z, mask_index in enumerate(stack.grid_slice_indices - mask.offset[0]):
        if 0 <= mask_index < len(mask.voxels):
            for polygon in trace_polygons(
                mask.voxels[mask_index], use_keyholes=dicom_config.holes == "keyhole"
            ):
                pixels = polygon + mask.offset[1:]
                yield z, stack.positions_mm[z] + pixels @ stack.grid.axis_vectors_mm[1:]


def _build_contour_item(
    points_mm: NDArray[np.float64], image_reference: Dataset, dicom_config: DicomConfig
) -> Dataset:
    contour = build_pydicom_dataset(
        ContourImageSequence=[image_reference],
        ContourGeometricType="CLOSEDPLANAR_XOR" if dicom_config.holes == "xor" else "CLOSED_PLANAR",
        NumberOfContourPoints=len(points_mm),
    )
    # Use raw bytes: pydicom would otherwise create an object for every number.
    text = "\\".join(map(str, points_mm.round(4).ravel().tolist())).encode()
    text += b" " * (len(text) % 2)
    contour[tags.CONTOUR_DATA] = RawDataElement(
        Tag(tags.CONTOUR_DATA), "DS", len(text), text, 0, True, True
    )
    contour.set_original_encoding(True, True, "iso8859")
    return contour
