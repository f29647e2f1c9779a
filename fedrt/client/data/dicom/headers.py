"""Parse, classify and cache the headers of CT, RTSTRUCT and SEG files."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

from fedrt import __version__
from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.parser import (
    NOT_DICOM_MESSAGE,
    DicomDataset,
    DicomFile,
    DicomParseError,
)
from fedrt.client.data.dicom.pixels import PixelFormat
from fedrt.client.data.listing import compute_file_fingerprint
from fedrt.shared.errors import FedrtError
from fedrt.shared.records import VersionedRecord

PREDICTED_STRUCTURE_SET_LABEL = "fedrt automatic"
SYNTHETIC_CT_DESCRIPTION = "fedrt synthetic CT"  # SeriesDescription prefix of a predicted series
CT, RTSTRUCT, SEG, REG = "CT", "RTSTRUCT", "SEG", "REG"
NOT_DICOM, UNKNOWN_DICOM = "not DICOM", "unknown DICOM"
_STORAGE_UID_PREFIX = "1.2.840.10008.5.1.4.1.1."
_KIND_BY_SOP_CLASS = {
    _STORAGE_UID_PREFIX + "2": CT,
    _STORAGE_UID_PREFIX + "481.3": RTSTRUCT,
    _STORAGE_UID_PREFIX + "66.4": SEG,
    _STORAGE_UID_PREFIX + "66.7": SEG,  # label map
    _STORAGE_UID_PREFIX + "66.5": "surface segmentation",
    _STORAGE_UID_PREFIX + "4": "MR",
    _STORAGE_UID_PREFIX + "128": "PT",
    _STORAGE_UID_PREFIX + "30": "parametric map",
    _STORAGE_UID_PREFIX + "7": "screen capture",
    _STORAGE_UID_PREFIX + "66.1": REG,
    _STORAGE_UID_PREFIX + "66": "raw data",
    "1.3.12.2.1107.5.9.1": "raw data",
    "1.2.840.10008.1.3.10": "DICOMDIR",
}
_NON_CT_MODALITIES = ("MR", "PT", "NM", "US", "RTDOSE", "RTIMAGE")
_JPEG_SYNTAX_PREFIX = "1.2.840.10008.1.2.4."
_LOSSY_SYNTAXES = {_JPEG_SYNTAX_PREFIX + suffix for suffix in ("50", "51")}
_POSSIBLY_LOSSY_SYNTAXES = {_JPEG_SYNTAX_PREFIX + suffix for suffix in ("81", "91", "203")}
# Attributes whose values distinguish the phases or reconstructions within a series.
_ACQUISITION_TAGS = (
    tags.TEMPORAL_POSITION_IDENTIFIER,
    tags.TEMPORAL_POSITION_INDEX,
    tags.NOMINAL_PERCENTAGE_OF_RESPIRATORY_PHASE,
    tags.NOMINAL_PERCENTAGE_OF_CARDIAC_PHASE,
    tags.SERIES_DESCRIPTION,
    tags.IMAGE_TYPE,
    tags.CONVOLUTION_KERNEL,
    tags.KVP,
    tags.SLICE_THICKNESS,
    tags.STACK_ID,
    tags.FRAME_ACQUISITION_NUMBER,
)
_COUNTER_TAGS = (tags.ACQUISITION_NUMBER, tags.ACQUISITION_TIME, tags.INSTANCE_NUMBER)
_FILES_PER_INDEX = 512
_INDEX_REVISION = 2  # increment when `read_dicom_header` returns something else for a file
# Functional groups of multi-frame objects, and the attributes that are read from each.
_FUNCTIONAL_GROUP_TAGS = {
    tags.PLANE_POSITION_SEQUENCE: (tags.IMAGE_POSITION_PATIENT,),
    tags.PLANE_ORIENTATION_SEQUENCE: (tags.IMAGE_ORIENTATION_PATIENT,),
    tags.PIXEL_MEASURES_SEQUENCE: (
        tags.PIXEL_SPACING,
        tags.SLICE_THICKNESS,
        tags.SPACING_BETWEEN_SLICES,
    ),
    tags.PIXEL_VALUE_TRANSFORMATION_SEQUENCE: (
        tags.RESCALE_INTERCEPT,
        tags.RESCALE_SLOPE,
        tags.RESCALE_TYPE,
    ),
    tags.FRAME_CONTENT_SEQUENCE: (
        tags.TEMPORAL_POSITION_INDEX,
        tags.STACK_ID,
        tags.FRAME_ACQUISITION_NUMBER,
    ),
    tags.RESPIRATORY_SYNCHRONIZATION_SEQUENCE: (tags.NOMINAL_PERCENTAGE_OF_RESPIRATORY_PHASE,),
    tags.CARDIAC_SYNCHRONIZATION_SEQUENCE: (tags.NOMINAL_PERCENTAGE_OF_CARDIAC_PHASE,),
    tags.SEGMENT_IDENTIFICATION_SEQUENCE: (tags.REFERENCED_SEGMENT_NUMBER,),
}


class DicomSlice(NamedTuple):
    path: Path
    file: DicomFile
    frame: DicomDataset
    frame_index: int
    frame_count: int


def list_frames(file: DicomFile) -> list[DicomDataset]:
    """Return each frame's attributes: per-frame ones override shared, and shared top-level."""
    frame_count = file.get_string(tags.NUMBER_OF_FRAMES).lstrip("+0") or "1"
    # A slice split from an enhanced CT may retain the functional groups of all frames.
    if frame_count == "1" and (
        tags.IMAGE_POSITION_PATIENT in file or tags.PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE not in file
    ):
        return [file]
    groups = file.get_sequence_items(tags.PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE)
    if str(len(groups)) != frame_count:
        raise DicomParseError(
            f"it has {frame_count:.20} frames, but {len(groups)} per-frame functional groups"
        )
    shared_groups = file.get_sequence_items(tags.SHARED_FUNCTIONAL_GROUPS_SEQUENCE)
    top_level_tags = chain(_ACQUISITION_TAGS, _COUNTER_TAGS, *_FUNCTIONAL_GROUP_TAGS.values())
    shared_values = {tag: file.values[tag] for tag in top_level_tags if tag in file.values}
    shared_values |= _collect_functional_group_values(shared_groups)
    frames = []
    for group in groups:
        frames.append(frame := DicomDataset(byte_order=file.byte_order))
        frame.values = shared_values | _collect_functional_group_values([group])
    return frames


def _collect_functional_group_values(groups: Iterable[DicomDataset]) -> dict[int, bytes]:
    return {
        tag: item.values[tag]
        for group in groups
        for sequence, attribute_tags in _FUNCTIONAL_GROUP_TAGS.items()
        if sequence in group
        for item in group.get_sequence_items(sequence)
        for tag in attribute_tags
        if tag in item.values
    }


class SeriesHeader(NamedTuple):
    """Attributes shared by the files of a series."""

    kind: str  # CT, RTSTRUCT, SEG, REG, or a display name for any other object
    uid: str = ""
    patient_id: str = ""
    name_and_birth_date: str = ""
    study_uid: str = ""
    frame_of_reference_uid: str = ""
    date: str = ""
    description: str = ""
    equipment: str = ""
    patient_position: str = ""  # such as HFS


class ImagePlane(NamedTuple):
    position_mm: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing_mm: tuple[float, ...]  # between rows, then between columns
    shape: tuple[int, int]
    thickness_mm: float
    acquisition: str  # the values of `_ACQUISITION_TAGS`, joined by `|`
    counters: tuple[float, ...]  # the values of `_COUNTER_TAGS`; 0 where absent


class StructureSetHeader(NamedTuple):
    """The header of an RTSTRUCT or a SEG."""

    label: str
    timestamp: str  # date and time, as sortable text
    is_approved: bool
    rois: tuple[tuple[str, str], ...]  # name and frame of reference
    series_uids: tuple[str, ...]
    image_uid_hashes: tuple[int, ...]  # from `hash_uid`


class DicomHeader(NamedTuple):
    series: SeriesHeader
    instance_uid_hash: int = 0  # from `hash_uid`
    planes: tuple[ImagePlane, ...] = ()  # one for each frame of a CT
    structure_set: StructureSetHeader | None = None
    is_lossy: bool = False
    error_message: str = ""
    error_code: str = "invalid-dicom"


class _HeaderIndex(VersionedRecord):
    headers: list[DicomHeader]


def hash_uid(uid: str) -> int:
    """Hash `uid` to 8 bytes to save memory: a large export has a million UIDs."""
    return int.from_bytes(hashlib.blake2b(uid.encode(), digest_size=8).digest(), signed=True)


def read_dicom_headers(
    files: Sequence[Path], cache_directory: Path | None
) -> Iterator[tuple[Path, DicomHeader]]:
    """Yield each file with its header. Unchanged batches are loaded from `cache_directory`."""
    stale_index_paths = set(cache_directory.glob("headers/*.json")) if cache_directory else set()
    for _, sibling_files in groupby(files, key=lambda path: str(path).rpartition(os.sep)[0]):
        while batch := list(islice(sibling_files, _FILES_PER_INDEX)):
            if cache_directory:
                index_path = (
                    cache_directory
                    / "headers"
                    / f"{__version__}-{_INDEX_REVISION}-{compute_file_fingerprint(batch)[:32]}.json"
                )
                stale_index_paths.discard(index_path)
            headers = (
                _load_or_build_index(batch, index_path)
                if cache_directory
                else map(read_dicom_header, batch)
            )
            yield from zip(batch, headers, strict=True)
    for path in stale_index_paths:  # may identify patients that were removed from the export
        path.unlink(missing_ok=True)


def _load_or_build_index(files: list[Path], index_path: Path) -> list[DicomHeader]:
    with suppress(OSError, FedrtError):
        return _HeaderIndex.load(index_path).headers
    headers = [read_dicom_header(file) for file in files]
    # Do not cache errors: they may be transient network failures.
    if not any(header.error_message for header in headers):
        with suppress(OSError):
            index_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # No fsync: it would slow the first check, and truncated JSON fails to parse.
            index_path.write_text(
                _HeaderIndex.model_construct(headers=headers).model_dump_json(), "utf-8"
            )
    return headers


def read_dicom_header(path: Path) -> DicomHeader:
    file = DicomFile(path)
    if not file.is_dicom:
        if path.suffix.lower() == ".dcm":
            return DicomHeader(SeriesHeader(UNKNOWN_DICOM), error_message=NOT_DICOM_MESSAGE)
        return DicomHeader(SeriesHeader(NOT_DICOM))
    series = SeriesHeader(_classify_file(file))
    try:
        series = _parse_series_header(file, series.kind)
        if file.error:
            raise file.error
        if series.kind == UNKNOWN_DICOM:
            raise DicomParseError("it has neither a known SOP class nor a modality")
        parse_structures = _STRUCTURE_PARSER_BY_KIND.get(series.kind)
        return DicomHeader(
            series,
            hash_uid(file.get_string(tags.SOP_INSTANCE_UID)),
            _parse_image_planes(file) if series.kind == CT else (),
            parse_structures(file) if parse_structures else None,
            is_lossy_compressed(file),
        )
    except DicomParseError as error:
        return DicomHeader(series, error_message=error.message, error_code=error.code)


def is_lossy_compressed(file: DicomFile) -> bool:
    """Return whether the pixels are, or once were, compressed with loss."""
    flag, syntax = map(file.get_string, (tags.LOSSY_IMAGE_COMPRESSION, tags.TRANSFER_SYNTAX_UID))
    return (
        flag == "01"
        or syntax in _LOSSY_SYNTAXES
        or (not flag and syntax in _POSSIBLY_LOSSY_SYNTAXES)
    )


def _classify_file(file: DicomFile) -> str:
    if "LOCALIZER" in file.get_string(tags.IMAGE_TYPE):
        return "localizer"
    if file.get_string(tags.SERIES_DESCRIPTION).startswith(SYNTHETIC_CT_DESCRIPTION):
        return SYNTHETIC_CT_DESCRIPTION
    sop_class = file.get_string(tags.SOP_CLASS_UID) or file.get_string(
        tags.MEDIA_STORAGE_SOP_CLASS_UID
    )
    if sop_class.startswith(_STORAGE_UID_PREFIX + "7."):  # multi-frame secondary captures
        sop_class = _STORAGE_UID_PREFIX + "7"
    kind, modality = _KIND_BY_SOP_CLASS.get(sop_class), file.get_string(tags.MODALITY)
    if kind == CT and modality in _NON_CT_MODALITIES:  # converters write any image as CT storage
        return modality
    if kind == CT and _is_screen_capture(file):
        return "screen capture"
    return kind or modality or UNKNOWN_DICOM


def _is_screen_capture(file: DicomFile) -> bool:
    """Accept a dose report stored as CT: a complete secondary image that has no geometry."""
    return (
        tags.IMAGE_POSITION_PATIENT not in file
        and tags.IMAGE_ORIENTATION_PATIENT not in file
        and tags.ROWS in file  # follows both, so the file is not truncated before them
        and "SECONDARY" in file.get_string(tags.IMAGE_TYPE)
        and not file.error
    )


def _parse_series_header(file: DicomFile, kind: str) -> SeriesHeader:
    charset = file.get_string(tags.SPECIFIC_CHARACTER_SET)
    equipment = (
        file.get_text(tag, charset)
        for tag in (tags.MANUFACTURER, tags.MANUFACTURER_MODEL_NAME, tags.STATION_NAME)
    )
    patient_name = file.get_text(tags.PATIENT_NAME, charset)
    return SeriesHeader(
        kind,
        uid=file.get_string(tags.SERIES_INSTANCE_UID),
        patient_id=file.get_text(tags.PATIENT_ID, charset),
        name_and_birth_date=f"{patient_name} {file.get_string(tags.PATIENT_BIRTH_DATE)}",
        study_uid=file.get_string(tags.STUDY_INSTANCE_UID),
        frame_of_reference_uid=file.get_string(tags.FRAME_OF_REFERENCE_UID),
        date=file.get_string(tags.SERIES_DATE) or file.get_string(tags.STUDY_DATE),
        description=file.get_text(tags.SERIES_DESCRIPTION, charset),
        equipment=" ".join(equipment),
        patient_position=file.get_string(tags.PATIENT_POSITION),
    )


def _parse_image_planes(file: DicomFile) -> tuple[ImagePlane, ...]:
    frames = list_frames(file)
    return tuple(
        parse_image_plane(frame, PixelFormat.from_frame(file, frame, len(frames)).shape)
        for frame in frames
    )


def parse_image_plane(frame: DicomDataset, shape: tuple[int, int]) -> ImagePlane:
    thickness_mm = 0.0
    with suppress(DicomParseError):  # optional; used only for a single-slice series
        (thickness_mm,) = frame.get_numbers(tags.SLICE_THICKNESS, 1, "thickness")
    return ImagePlane(
        frame.get_numbers(tags.IMAGE_POSITION_PATIENT, 3, "image position"),
        frame.get_numbers(tags.IMAGE_ORIENTATION_PATIENT, 6, "image orientation"),
        frame.get_numbers(tags.PIXEL_SPACING, 2, "pixel spacing"),
        shape,
        thickness_mm,
        "|".join(
            [frame.get_string(tag) if tag in frame.values else "" for tag in _ACQUISITION_TAGS]
        ),
        tuple([_parse_counter(frame.get_string(tag)) for tag in _COUNTER_TAGS]),
    )


def _parse_counter(text: str) -> float:
    try:
        value = float(text or 0)
    except ValueError:
        return 0
    return value if math.isfinite(value) else 0


def _parse_rtstruct_header(file: DicomFile) -> StructureSetHeader:
    rois = file.get_sequence_items(tags.STRUCTURE_SET_ROI_SEQUENCE)
    if rois and tags.ROI_CONTOUR_SEQUENCE not in file:
        raise DicomParseError("it has no ROIContourSequence")
    if tags.STRUCTURE_SET_ROI_SEQUENCE not in file:
        raise DicomParseError("it has no StructureSetROISequence")
    charset = file.get_string(tags.SPECIFIC_CHARACTER_SET)
    frame_uids = [
        frame.get_string(tags.FRAME_OF_REFERENCE_UID)
        for frame in file.get_sequence_items(tags.REFERENCED_FRAME_OF_REFERENCE_SEQUENCE)
    ]
    default_frame_uid = (
        frame_uids[0] if len(frame_uids) == 1 else file.get_string(tags.FRAME_OF_REFERENCE_UID)
    )
    series_items = file.get_sequence_items(
        tags.REFERENCED_FRAME_OF_REFERENCE_SEQUENCE,
        tags.RT_REFERENCED_STUDY_SEQUENCE,
        tags.RT_REFERENCED_SERIES_SEQUENCE,
    )
    images = [
        image
        for series_item in series_items
        for image in series_item.get_sequence_items(tags.CONTOUR_IMAGE_SEQUENCE)
    ]
    if len(series_items) != 1:  # only per-contour references identify the series
        images = (
            file.get_sequence_items(
                tags.ROI_CONTOUR_SEQUENCE, tags.CONTOUR_SEQUENCE, tags.CONTOUR_IMAGE_SEQUENCE
            )
            or images
        )
    labels = dict.fromkeys(
        file.get_text(tag, charset) for tag in (tags.STRUCTURE_SET_LABEL, tags.STRUCTURE_SET_NAME)
    )
    date, time = map(file.get_string, (tags.STRUCTURE_SET_DATE, tags.STRUCTURE_SET_TIME))
    return StructureSetHeader(
        label=" ".join(labels).strip(),
        timestamp=f"{date} {time}".strip(),
        is_approved=file.get_string(tags.APPROVAL_STATUS) == "APPROVED",
        rois=tuple(
            (
                roi.get_text(tags.ROI_NAME, charset),
                roi.get_string(tags.REFERENCED_FRAME_OF_REFERENCE_UID) or default_frame_uid,
            )
            for roi in rois
        ),
        series_uids=_list_series_uids(series_items),
        image_uid_hashes=_hash_image_references(images),
    )


def parse_segment_names(file: DicomFile) -> dict[int, str]:
    """Return the label of each segment of a SEG by its number, without a label map's background."""
    charset = file.get_string(tags.SPECIFIC_CHARACTER_SET)
    segments = file.get_sequence_items(tags.SEGMENT_SEQUENCE)
    name_by_number = {
        number: segment.get_text(tags.SEGMENT_LABEL, charset) or f"Segment {number}"
        for segment in segments
        if (number := segment.get_uint16(tags.SEGMENT_NUMBER)) is not None
    }
    if not segments or len(name_by_number) < len(segments):
        raise DicomParseError(
            "its SegmentNumbers are missing or repeated", code="invalid-roi-number"
        )
    if file.get_string(tags.SEGMENTATION_TYPE) == "LABELMAP":
        name_by_number.pop(file.get_uint16(tags.PIXEL_PADDING_VALUE) or 0, None)
    return name_by_number


def _parse_seg_header(file: DicomFile) -> StructureSetHeader:
    charset = file.get_string(tags.SPECIFIC_CHARACTER_SET)
    frame_uid = file.get_string(tags.FRAME_OF_REFERENCE_UID)
    series_items = file.get_sequence_items(tags.REFERENCED_SERIES_SEQUENCE)
    images = file.get_sequence_items(
        tags.REFERENCED_SERIES_SEQUENCE, tags.REFERENCED_INSTANCE_SEQUENCE
    )
    labels = (file.get_text(tag, charset) for tag in (tags.SERIES_DESCRIPTION, tags.CONTENT_LABEL))
    return StructureSetHeader(
        label=" ".join(dict.fromkeys(labels)).strip(),
        timestamp=" ".join(map(file.get_string, (tags.CONTENT_DATE, tags.CONTENT_TIME))).strip(),
        is_approved=False,
        rois=tuple((name, frame_uid) for name in parse_segment_names(file).values()),
        series_uids=_list_series_uids(series_items),
        image_uid_hashes=_hash_image_references(images),
    )


def _list_series_uids(series_items: Iterable[DicomDataset]) -> tuple[str, ...]:
    return tuple(uid for item in series_items if (uid := item.get_string(tags.SERIES_INSTANCE_UID)))


def _hash_image_references(images: Iterable[DicomDataset]) -> tuple[int, ...]:
    return tuple(hash_uid(image.get_string(tags.REFERENCED_SOP_INSTANCE_UID)) for image in images)


_STRUCTURE_PARSER_BY_KIND = {RTSTRUCT: _parse_rtstruct_header, SEG: _parse_seg_header}
