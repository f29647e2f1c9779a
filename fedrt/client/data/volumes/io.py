"""Read and write a volume in the format of its suffix.

nibabel and SimpleITK load slowly, so each is imported only for its formats.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.geometry import VoxelGrid
from fedrt.client.data.volumes.header import (
    VOLUME_SUFFIXES,
    Segment,
    VolumeHeader,
    build_corrupt_file_error,
    build_not_a_volume_error,
    get_volume_suffix,
)
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import write_atomically


def read_volume_header(path: Path) -> VolumeHeader:
    with _translate_read_errors(path):
        return _import_backend(path).read_header(path)


def read_volume_segments(path: Path) -> list[Segment]:
    """Read only the `segments` of the header, which is faster."""
    with _translate_read_errors(path):
        return _import_backend(path).read_segments(path)


def read_volume_voxels(header: VolumeHeader) -> NDArray[Any]:
    """Read the values on `header.grid`, all finite. The array may be read-only."""
    voxels, *other_layers = read_volume_layers(header)
    if other_layers:
        raise build_not_a_volume_error(header.path)
    return voxels


def read_volume_layers(header: VolumeHeader) -> NDArray[Any]:
    """Read a 4D array of layers. Only a Slicer segmentation with overlaps has more than one."""
    path = header.path
    with _translate_read_errors(path):
        voxels = _import_backend(path).read_voxels(path)
    layers = np.moveaxis(voxels, 3, 0) if voxels.ndim == 4 else voxels[np.newaxis]
    if layers.shape[1:] != header.grid.shape:
        raise FedrtError(
            f"{path} changed while it was being read.",
            code="file-changed",
            hint="Run the command again.",
        )
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        raise FedrtError(
            f"{path} has voxels that are NaN or infinite.",
            code="non-finite-voxels",
            hint="Set them to -1000 in an image, or to 0 in a mask.",
        )
    return layers


def write_volume(array: NDArray[Any], grid: VoxelGrid, path: Path) -> None:
    """Write `array` with light compression. The output bytes are deterministic."""
    if array.shape != grid.shape:
        raise ValueError(f"An array of shape {array.shape} is not on a grid of {grid.shape}.")
    if not (suffix := get_volume_suffix(path)):
        raise FedrtError(
            f"{path} has no volume suffix.",
            code="unsupported-format",
            hint=f"Use one of {', '.join(VOLUME_SUFFIXES)}.",
        )
    voxels = array.view(np.uint8) if array.dtype == bool else array
    write_atomically(path, _import_backend(path).encode_volume(voxels, grid, suffix))


def write_named_mask(mask: NDArray[np.bool_], grid: VoxelGrid, path: Path, name: str) -> None:
    """Write a .nii.gz file whose header has the structure's `name`, which overrides the file's."""
    from fedrt.client.data.volumes import nifti

    write_atomically(path, nifti.encode_volume(mask.view(np.uint8), grid, ".nii.gz", name))


class _VolumeBackend(Protocol):
    def read_header(self, path: Path) -> VolumeHeader: ...
    def read_segments(self, path: Path) -> list[Segment]: ...
    def read_voxels(self, path: Path) -> NDArray[Any]: ...
    def encode_volume(self, voxels: NDArray[Any], grid: VoxelGrid, suffix: str) -> bytes: ...


def _import_backend(path: Path) -> _VolumeBackend:
    if get_volume_suffix(path).startswith(".nii"):
        from fedrt.client.data.volumes import nifti

        return nifti
    from fedrt.client.data.volumes import itk

    return itk


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # a corrupt header may contain any number
            yield
    except (RuntimeError, ValueError, EOFError, zlib.error) as error:
        raise build_corrupt_file_error(path) from error
    except OSError as error:
        if error.errno is None:  # raised by gzip or nibabel about the content
            raise build_corrupt_file_error(path) from error
        raise FedrtError(
            f"{path} cannot be read: {error.strerror}.",
            code="unreadable-file",
            hint="Check the file and its permissions.",
        ) from error
