"""Helpers for CBCT exports: REG objects and frames of reference."""

from pydicom import dcmread
from pydicom.uid import SpatialRegistrationStorage, generate_uid

from fedrt.client.data.dicom.rtstruct_writer import build_pydicom_dataset, write_new_dicom_file


def read_frame_of_reference_uid(directory):
    return dcmread(min(directory.iterdir())).FrameOfReferenceUID


def edit_series_files(directory, **attributes):
    for path in directory.iterdir():
        image = dcmread(path)
        image.update(build_pydicom_dataset(**attributes))
        image.save_as(path)


def write_registration(path, frame_uid, matrices, date="20200101"):
    """Write a REG object. `matrices` maps each source frame UID to its steps into `frame_uid`."""
    registrations = [
        build_pydicom_dataset(
            FrameOfReferenceUID=source_frame_uid,
            MatrixRegistrationSequence=[
                build_pydicom_dataset(MatrixSequence=[_make_matrix_item(step) for step in steps])
            ],
        )
        for source_frame_uid, steps in matrices.items()
    ]
    dataset = build_pydicom_dataset(
        SOPClassUID=SpatialRegistrationStorage,
        SOPInstanceUID=generate_uid(),
        ContentDate=date,
        Modality="REG",
        PatientID="p1",
        FrameOfReferenceUID=frame_uid,
        RegistrationSequence=registrations,
    )
    write_new_dicom_file(dataset, path)


def _make_matrix_item(matrix):
    return build_pydicom_dataset(
        FrameOfReferenceTransformationMatrix=[f"{value:.8g}" for value in matrix.ravel()]
    )
