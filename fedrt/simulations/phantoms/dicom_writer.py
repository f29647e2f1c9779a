"""Write a phantom as a DICOM CT series with its structure set."""

import hashlib
import uuid
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom.uid import CTImageStorage

from fedrt.client.data.case import Modality
from fedrt.client.data.dicom.config import DicomConfig
from fedrt.client.data.dicom.rtstruct_writer import (
    UTF8_CHARACTER_SET,
    build_pydicom_dataset,
    build_rtstruct,
    write_new_dicom_file,
)
from fedrt.client.data.dicom.slice_geometry import SliceStack
from fedrt.client.data.geometry import Mask, VoxelGrid
from fedrt.shared.records import compute_digest

_DATE, _TIME = "20000101", "120000"  # constant, for byte-reproducible output
# Keyed by ImageOrientationPatient, rounded to the nearest patient axes.
_POSITION_BY_ORIENTATION = {
    (1, 0, 0, 0, 1, 0): "HFS",
    (-1, 0, 0, 0, -1, 0): "HFP",
    (-1, 0, 0, 0, 1, 0): "FFS",
    (1, 0, 0, 0, -1, 0): "FFP",
    (0, -1, 0, 1, 0, 0): "HFDL",
    (0, 1, 0, -1, 0, 0): "HFDR",
    (0, 1, 0, 1, 0, 0): "FFDL",
    (0, -1, 0, -1, 0, 0): "FFDR",
}


def write_dicom_case(
    hu: NDArray[np.integer],
    masks: Mapping[str, Mask],
    grid: VoxelGrid,
    output_directory: Path,
    *,
    patient: str,
    modality: Modality = "CT",
    dicom_config: DicomConfig | None = None,
    frame_key: str = "",
) -> None:
    """Write `CT.NNNN.dcm` slices and, if there are `masks`, `RS.dcm`, all labeled as a phantom.

    Scans with the same non-empty `frame_key` share a frame of reference.
    """
    stored_values = np.ascontiguousarray(hu, "<i2")
    geometry = [grid.origin_mm.tolist(), grid.axis_vectors_mm.tolist()]
    content_digest = compute_digest(
        patient, modality, geometry, hashlib.sha256(stored_values.data).hexdigest()
    )
    stack = SliceStack(
        grid, grid.origin_mm + np.outer(range(len(stored_values)), grid.axis_vectors_mm[0])
    )
    orientation = (grid.axis_vectors_mm[:0:-1] / np.array(grid.spacing_mm)[:0:-1, None]).ravel()
    image = build_pydicom_dataset(
        SpecificCharacterSet=UTF8_CHARACTER_SET,
        ImageType=["DERIVED", "SECONDARY", "AXIAL"],
        SOPClassUID=CTImageStorage,
        StudyDate=_DATE,
        StudyTime=_TIME,
        AccessionNumber="",
        Modality="CT",
        Manufacturer="fedrt",
        ReferringPhysicianName="",
        StudyDescription="Generated phantom, not a patient",
        SeriesDescription=f"Phantom {modality}",
        ManufacturerModelName="fedrt",
        PatientName="PHANTOM^fedrt",
        PatientID=patient,
        PatientBirthDate="",
        PatientSex="O",
        QualityControlSubject="YES",
        BodyPartExamined="WHOLEBODY",
        SliceThickness=_format_decimal_strings([stack.slice_spacing_mm]),
        KVP="",
        PatientPosition=_POSITION_BY_ORIENTATION.get(
            tuple(orientation.round().astype(int).tolist()), ""
        ),
        StudyInstanceUID=_derive_uid(content_digest, "study"),
        SeriesInstanceUID=_derive_uid(content_digest, "series"),
        StudyID="PHANTOM",
        SeriesNumber=1,
        AcquisitionNumber=1,
        ImageOrientationPatient=_format_decimal_strings(orientation),
        FrameOfReferenceUID=_derive_uid(frame_key or content_digest, "frame"),
        PositionReferenceIndicator="",
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        Rows=grid.shape[1],
        Columns=grid.shape[2],
        PixelSpacing=_format_decimal_strings(grid.spacing_mm[1:]),
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=1,
        WindowCenter="40",
        WindowWidth="400",
        RescaleIntercept="0",
        RescaleSlope="1",
        RescaleType="HU",
    )
    instance_uids = [_derive_uid(content_digest, z) for z in range(len(stored_values))]
    for z, uid in enumerate(instance_uids):
        image.SOPInstanceUID, image.InstanceNumber = uid, z + 1
        image.ImagePositionPatient = _format_decimal_strings(stack.positions_mm[z])
        image.add_new("PixelData", "OW", stored_values[z].tobytes())
        write_new_dicom_file(image, output_directory / f"CT.{z + 1:04}.dcm")
    if not masks:
        return

    dicom_config = dicom_config or DicomConfig()
    image_references = [
        build_pydicom_dataset(ReferencedSOPClassUID=CTImageStorage, ReferencedSOPInstanceUID=uid)
        for uid in instance_uids
    ]
    dataset = build_rtstruct(
        masks, stack, image, image_references, dicom_config, "Generated phantom"
    )
    mask_fingerprints = [
        (name, str(mask.box), zlib.crc32(mask.voxels.tobytes())) for name, mask in masks.items()
    ]
    dataset.SOPInstanceUID = _derive_uid(content_digest, mask_fingerprints, dicom_config, "set")
    dataset.SeriesInstanceUID = _derive_uid(
        content_digest, mask_fingerprints, dicom_config, "set series"
    )
    dataset.StructureSetDate, dataset.StructureSetTime = _DATE, _TIME
    dataset.StructureSetLabel = "Phantom"
    write_new_dicom_file(dataset, output_directory / "RS.dcm")


def _derive_uid(*parts: object) -> str:
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, compute_digest(*parts)).int}"


def _format_decimal_strings(numbers: Iterable[float]) -> list[str]:
    """Format `numbers` within the 16-character limit of DS values."""
    return [f"{number + 0.0:.9g}" for number in numbers]
