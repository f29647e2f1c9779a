"""Read rigid transforms between frames of reference from Spatial Registration (REG) objects."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.dicom import tags
from fedrt.client.data.dicom.parser import DicomDataset, DicomParseError, read_dicom_file


def find_registration_matrix(
    source_frame_uid: str, target_frame_uid: str, files: Iterable[Path]
) -> NDArray[np.float64] | None:
    """Return the source-to-target matrix from the newest REG object that has both frames."""
    if not (source_frame_uid and target_frame_uid):
        return None
    if source_frame_uid == target_frame_uid:
        return np.eye(4)
    matrix_by_timestamp = {}
    for path in files:
        try:
            file = read_dicom_file(path)
            matrices = _parse_registration_matrices(file)
        except DicomParseError:
            continue  # the matrix only initializes registration, which can search without it
        if source_frame_uid in matrices and target_frame_uid in matrices:
            timestamp = file.get_string(tags.CONTENT_DATE), file.get_string(tags.CONTENT_TIME)
            matrix_by_timestamp[timestamp] = (
                np.linalg.inv(matrices[target_frame_uid]) @ matrices[source_frame_uid]
            )
    return matrix_by_timestamp[max(matrix_by_timestamp)] if matrix_by_timestamp else None


def _parse_registration_matrices(file: DicomDataset) -> dict[str, NDArray[np.float64]]:
    """Return, by frame UID, the matrix from that frame to the REG object's frame."""
    matrices = {file.get_string(tags.FRAME_OF_REFERENCE_UID): np.eye(4)}
    for registration in file.get_sequence_items(tags.REGISTRATION_SEQUENCE):
        matrix_items = registration.get_sequence_items(
            tags.MATRIX_REGISTRATION_SEQUENCE, tags.MATRIX_SEQUENCE
        )
        if not matrix_items:
            raise DicomParseError("its matrix is missing")
        matrix = np.eye(4)
        for matrix_item in matrix_items:
            values = matrix_item.get_numbers(
                tags.FRAME_OF_REFERENCE_TRANSFORMATION_MATRIX, 16, "matrix"
            )
            matrix = np.reshape(values, (4, 4)) @ matrix
            if not _is_rigid(matrix):
                raise DicomParseError("its matrix is not rigid")
        matrices[registration.get_string(tags.FRAME_OF_REFERENCE_UID)] = matrix
    return matrices


def _is_rigid(matrix: NDArray[np.float64]) -> bool:
    rotation = matrix[:3, :3]
    is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01)
    is_affine = np.allclose(matrix[3], np.eye(4)[3])
    return bool(is_rotation and np.linalg.det(rotation) > 0 and is_affine)
