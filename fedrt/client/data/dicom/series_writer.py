"""Write a synthetic CT as a new DICOM series with the geometry of its source CBCT."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.uid import CTImageStorage, generate_uid

from fedrt import __version__
from fedrt.client.data.case import MIN_HU
from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.headers import (
    SYNTHETIC_CT_DESCRIPTION,
    DicomSlice,
    is_lossy_compressed,
)
from fedrt.client.data.dicom.rtstruct_writer import (
    build_image_reference,
    build_pydicom_dataset,
    copy_patient_attributes,
    read_source_dataset,
    write_new_dicom_file,
)
from fedrt.client.data.dicom.slice_geometry import SliceStack
from fedrt.shared.filesystem import create_directory_atomically

_FRAME_GEOMETRY_TAGS = (
    tags.IMAGE_POSITION_PATIENT,
    tags.IMAGE_ORIENTATION_PATIENT,
    tags.PIXEL_SPACING,
    tags.SLICE_THICKNESS,
)
_TYPE_2_KEYWORDS = ("SliceThickness", "PatientPosition", "KVP", "AcquisitionNumber")
_OPTIONAL_KEYWORDS = (
    *("SliceLocation", "BodyPartExamined", "Laterality"),
    *("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod"),
)


def write_synthetic_ct_series(
    hu: NDArray[np.int16],
    stack: SliceStack,
    slices: Sequence[DicomSlice],
    output_directory: Path,
    model_name: str,
) -> list[Path]:
    """Write one file per source slice. `hu` is on the grid of `stack`."""
    file_names = [f"CT.fedrt.{z + 1:04}.dcm" for z in range(len(slices))]
    series_attributes = _build_series_attributes(model_name)
    is_lossy = any(is_lossy_compressed(source_slice.file) for source_slice in slices)
    read_source = lru_cache(maxsize=1)(read_source_dataset)
    grid_indices = stack.grid_slice_indices
    # Source values are copied verbatim, even if pydicom warns that they are invalid.
    with (
        warnings.catch_warnings(action="ignore"),
        create_directory_atomically(output_directory) as partial_directory,
    ):
        for z, source_slice in enumerate(slices):
            image = _build_slice_dataset(
                series_attributes,
                source_slice,
                read_source(source_slice.path),
                hu[grid_indices[z]],
                model_name,
            )
            image.InstanceNumber = z + 1
            if is_lossy:  # the network mixes neighboring slices
                image.LossyImageCompression = "01"
            write_new_dicom_file(image, partial_directory / file_names[z])
    return [output_directory / file_name for file_name in file_names]


def _build_series_attributes(model_name: str) -> dict[str, object]:
    now = datetime.now()
    return {
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "SOPClassUID": CTImageStorage,
        "Modality": "CT",
        "Manufacturer": "fedrt",
        "ManufacturerModelName": "fedrt",
        "SoftwareVersions": __version__,
        "SeriesInstanceUID": generate_uid(None),
        "SeriesNumber": 901,
        "SeriesDescription": f"{SYNTHETIC_CT_DESCRIPTION}, not reviewed",
        "DerivationDescription": f"Made from a CBCT by the model {model_name}. For research use.",
        **dict.fromkeys(("SeriesDate", "ContentDate"), f"{now:%Y%m%d}"),
        **dict.fromkeys(("SeriesTime", "ContentTime"), f"{now:%H%M%S}"),
        **dict.fromkeys(_TYPE_2_KEYWORDS, ""),
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "WindowCenter": "40",
        "WindowWidth": "400",
        "RescaleIntercept": str(MIN_HU),
        "RescaleSlope": "1",
        "RescaleType": "HU",
    }


def _build_slice_dataset(
    series_attributes: dict[str, object],
    source_slice: DicomSlice,
    source_dataset: Dataset,
    hu: NDArray[np.int16],
    model_name: str,
) -> Dataset:
    image = build_pydicom_dataset(**series_attributes, SOPInstanceUID=generate_uid(None))
    copy_patient_attributes(image, source_dataset, text=model_name)
    for keyword in ("Rows", "Columns", *_TYPE_2_KEYWORDS, *_OPTIONAL_KEYWORDS):
        if source_dataset.get(keyword) not in (None, ""):
            image.add(copy(source_dataset[keyword]))
    for tag in _FRAME_GEOMETRY_TAGS:
        with suppress(ValueError):  # only SliceThickness has not been validated
            image.add_new(tag, "DS", source_slice.frame.get_string(tag))
    if not source_dataset.get("BodyPartExamined"):  # an unknown body part may be paired
        image.setdefault("Laterality", "")
    image.SourceImageSequence = [build_image_reference(source_slice)]
    stored_values = np.maximum(hu, MIN_HU).astype(np.int32) - MIN_HU
    image.add_new("PixelData", "OW", stored_values.astype("<u2").tobytes())
    return image
