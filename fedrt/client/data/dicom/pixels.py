"""Decode pixel data and rescale it to Hounsfield units."""

import os
import re
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from threading import Timer
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedrt.client.data.case import AIR_HU
from fedrt.client.data.dicom import decoder_process, tags
from fedrt.client.data.dicom.parser import NOT_HU_CODE, DicomDataset, DicomFile, DicomParseError
from fedrt.shared.errors import FedrtError

DECODE_TIMEOUT_S = 30  # per frame
_TISSUE_RANGE_HU = (-900, 3000)
# Spectral CT and perfusion units. `US` (unspecified) is omitted: GDCM writes it for HU images.
_NON_HU_RESCALE_TYPE_PATTERN = re.compile(
    r"^(OD|ED|EDW|PCT|Z_?EFF|HU_MOD|BQML|S|SEC)$|MG.?(ML|CM3|CC)|ML.?100|%"
)
# ImageType values of perfusion maps, spectral maps and image arithmetic.
_NON_HU_IMAGE_TYPES = frozenset(
    (
        *("RCBF", "RCBV", "CBF", "CBV", "MTT", "TTP", "TTD", "TMAX", "BLOOD_FLOW", "BLOOD_VOLUME"),
        *("MAT_SPECIFIC", "MAT_FRACTIONAL", "MAT_MODIFIED", "MAT_VALUE_BASED"),
        *("EFF_ATOMIC_NUM", "ELECTRON_DENSITY"),
        *("SUBTRACTION", "DIVISION", "MULTIPLICATION", "STD_DEVIATION", "QUANTITY"),
    )
)
_INT16_MIN, _INT16_MAX = -(2**15), 2**15 - 1


class PixelDecoder(ExitStack):
    """Decodes compressed frames in a subprocess, because codecs abort on corrupt data.

    The subprocess starts on the first frame and is killed when the `with` block exits.
    """

    @cached_property
    def _process(self) -> Popen[bytes]:
        command = [sys.executable, "-P", decoder_process.__file__]
        process = self.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL))
        self.callback(process.kill)
        return process

    def decode_frame(self, path: Path, frame_index: int, pixels: NDArray[np.int16]) -> None:
        """Fill `pixels` with the stored values of frame `frame_index` of `path`."""
        process = self._process
        assert process.stdin and process.stdout
        request = f"{pixels.nbytes} {frame_index} {os.fsencode(path).hex()}\n"
        with suppress(BrokenPipeError):  # reported below as a short read
            os.write(process.stdin.fileno(), request.encode())
        watchdog = Timer(DECODE_TIMEOUT_S, process.kill)
        watchdog.start()
        try:
            pixel_bytes = process.stdout.read(pixels.nbytes)
            if len(pixel_bytes) != pixels.nbytes:
                process.wait()
        finally:
            watchdog.cancel()
        if process.returncode == decoder_process.EXIT_GDCM_MISSING:
            raise FedrtError(
                f"{path} cannot be read: its JPEG Lossless or JPEG-LS compression needs "
                "python-gdcm, which is not installed, and has no wheel for Python 3.15.",
                code="missing-codec",
                hint="Install fedrt on Python 3.14, or export the series uncompressed.",
            )
        if len(pixel_bytes) != pixels.nbytes:
            raise DicomParseError(
                "its compressed pixels cannot be decoded: they are corrupt, or use a rare codec "
                "that an uncompressed export avoids",
                code="undecodable-pixels",
            )
        pixels[:] = np.frombuffer(pixel_bytes, np.int16).reshape(pixels.shape)


@lru_cache
def _find_non_hu_quantity(image_type: str, rescale_type: str) -> str | None:
    """Return the RescaleType or ImageType value that declares a quantity other than HU."""
    if _NON_HU_RESCALE_TYPE_PATTERN.search(rescale_type.upper()):
        return rescale_type
    values = {value.strip().replace(" ", "_") for value in image_type.upper().split("\\")}
    return min(values & _NON_HU_IMAGE_TYPES, default=None)


@dataclass(frozen=True)
class PixelFormat:
    shape: tuple[int, int]
    is_signed: bool
    bits_stored: int
    slope: float
    intercept: float
    padding_values: tuple[int, ...]  # stored values: empty, a single value, or range limits

    @classmethod
    def from_frame(cls, file: DicomFile, frame: DicomDataset, frame_count: int) -> Self:
        if quantity := _find_non_hu_quantity(
            file.get_string(tags.IMAGE_TYPE), frame.get_string(tags.RESCALE_TYPE)
        ):
            raise DicomParseError(
                f"its values are not Hounsfield units, but {quantity:.64}", code=NOT_HU_CODE
            )
        rows, columns = file.get_uint16(tags.ROWS), file.get_uint16(tags.COLUMNS)
        if not (file.pixel_data_offset and rows and columns):
            raise DicomParseError("it has no pixel data")
        bits_stored, pixel_representation = (
            file.get_uint16(tags.BITS_STORED) or 16,
            file.get_uint16(tags.PIXEL_REPRESENTATION),
        )
        is_grayscale = file.get_uint16(tags.SAMPLES_PER_PIXEL) in (1, None)
        is_16_bit = file.get_uint16(tags.BITS_ALLOCATED) == 16
        if (
            not (is_grayscale and is_16_bit)
            or bits_stored > 16
            or pixel_representation not in (0, 1)
        ):
            raise DicomParseError(
                "its pixels are not 16-bit grayscale", code="unsupported-pixel-format"
            )
        # HighBit = 16 is accepted, because some writers count from 1.
        if bits_stored <= (file.get_uint16(tags.HIGH_BIT) or 0) < 16:
            raise DicomParseError(f"its HighBit is outside BitsStored={bits_stored}")
        if file.native_pixel_bytes not in (None, 2 * rows * columns * frame_count):
            raise DicomParseError(f"its pixel data does not match {rows} rows x {columns} columns")
        (slope,) = frame.get_numbers(tags.RESCALE_SLOPE, 1, "rescale slope")
        (intercept,) = frame.get_numbers(tags.RESCALE_INTERCEPT, 1, "rescale intercept")
        if not slope:
            raise DicomParseError("its rescale slope is zero")
        padding_limits = (
            file.get_uint16(tags.PIXEL_PADDING_VALUE),
            file.get_uint16(tags.PIXEL_PADDING_RANGE_LIMIT),
        )
        padding_values = tuple(
            limit - (pixel_representation and limit >> 15 << 16)
            for limit in padding_limits
            if limit is not None
        )
        return cls(
            (rows, columns),
            bool(pixel_representation),
            bits_stored,
            slope,
            intercept,
            padding_values,
        )

    def rescale_to_hu(self, pixels: NDArray[np.int16]) -> None:
        """Convert a slice's stored values to HU in place, and set declared padding to air."""
        stored_values = pixels if self.is_signed else pixels.view(np.uint16)
        padding_mask = self._find_padding(stored_values)
        if unused_bit_count := 16 - self.bits_stored:
            stored_values <<= unused_bit_count
            stored_values >>= unused_bit_count
        low_hu, high_hu = (
            int(limit) * self.slope + self.intercept
            for limit in (stored_values.min(), stored_values.max())
        )
        fits_int16 = (
            min(low_hu, self.intercept) >= _INT16_MIN and max(high_hu, self.intercept) <= _INT16_MAX
        )
        if self.slope == 1 and self.intercept.is_integer() and fits_int16:
            pixels += int(self.intercept)
        else:
            pixels[:] = np.rint(stored_values * self.slope + self.intercept).clip(
                _INT16_MIN, _INT16_MAX
            )
        if padding_mask is not None:
            pixels[padding_mask] = AIR_HU

    def _find_padding(self, stored_values: NDArray[np.integer]) -> NDArray[np.bool_] | None:
        if not self.padding_values:
            return None
        padding_mask = (stored_values >= min(self.padding_values)) & (
            stored_values <= max(self.padding_values)
        )
        padding_hu = self.padding_values[0] * self.slope + self.intercept
        if _TISSUE_RANGE_HU[0] < padding_hu < _TISSUE_RANGE_HU[1]:
            # Tissue can have this value, so only runs that touch the image border are padding.
            from_right = np.logical_and.accumulate(padding_mask[:, ::-1], axis=1)[:, ::-1]
            return np.logical_and.accumulate(padding_mask, axis=1) | from_right
        return padding_mask
