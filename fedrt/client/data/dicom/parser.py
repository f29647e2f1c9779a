"""Strict DICOM element parser.

pydicom accepts truncated files, which would drop a structure's last slices without an error. This
parser validates every length against its container and decodes values lazily.
"""

import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path

from fedrt.client.data.case import DataIssue
from fedrt.client.data.dicom import tags
from fedrt.shared.errors import FedrtError

MAX_READ_BYTES = 1 << 29  # per read; the largest structure sets are a tenth of this
MAX_SEQUENCE_DEPTH = 32
MAX_ELEMENTS = 2_000_000  # includes sequence items; one contour uses nine
# Prefix sizes to try: a typical slice header, almost any header, and the entire file.
_READ_SIZES = (1 << 14, 1 << 24, MAX_READ_BYTES)
_MAX_TEXT_BYTES = 1024  # the standard limits the parsed names and codes to 64 characters
_DECIMAL_BYTES = b"0123456789+-.eE \\"
_UNDEFINED_LENGTH = 0xFFFFFFFF
_ITEM_TAG, _ITEM_DELIMITER_TAG, _SEQUENCE_DELIMITER_TAG = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_VRS = _LONG_VRS.union(b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split())
_BIG_ENDIAN_SYNTAX, DEFLATED_SYNTAX = "1.2.840.10008.1.2.2", "1.2.840.10008.1.2.1.99"
_NATIVE_LITTLE_ENDIAN_SYNTAXES = ("", "1.2.840.10008.1.2", "1.2.840.10008.1.2.1")
_PIXEL_DATA_TAG_BYTES = (b"\xe0\x7f\x10\0", b"\x7f\xe0\0\x10")
_UNPACKERS_BY_BYTE_ORDER = {
    order: tuple(struct.Struct(order + layout).unpack_from for layout in ("HHL", "HH2sH", "L"))
    for order in "<>"
}
FILE_CHANGED_MESSAGE = "it has changed since the export was listed"
NOT_DICOM_MESSAGE = "it has no DICOM prefix"
_TRUNCATED_MESSAGE, _MALFORMED_MESSAGE = "it is truncated", "its elements are malformed"
_TOO_LARGE_MESSAGE = f"it is larger than {MAX_READ_BYTES >> 20} MiB"
_TOO_MANY_ELEMENTS_MESSAGE = f"it has over {MAX_ELEMENTS:,} elements"
NOT_HU_CODE = "not-hounsfield-units"
_HINT_BY_CODE = {
    **dict.fromkeys(("file-too-large", "limit-exceeded"), "Export a smaller file."),
    **dict.fromkeys((NOT_HU_CODE, "unsupported-pixel-format"), "Export the original CT, in HU."),
    "unreadable-file": "Check the file and its permissions.",
}


class DicomParseError(FedrtError):
    """A file is invalid. `message` is a clause that follows "PATH cannot be read: "."""

    def __init__(self, message: str, *, code: str = "invalid-dicom") -> None:
        super().__init__(message, code=code)


def parse_decimal_string(value_bytes: bytes) -> Iterator[float]:
    """Parse a DS value. `float` alone would accept a corrupt `1_3` as 13."""
    if value_bytes.translate(None, _DECIMAL_BYTES):
        raise ValueError("The decimal string contains invalid characters.")
    return map(float, value_bytes.split(b"\\") if value_bytes else ())


class DicomDataset:
    """A data set, or one item of a sequence."""

    __slots__ = (
        "_element_budget",
        "_is_explicit_vr",
        "_sequences",
        "_unknown_vr_tags",
        "byte_order",
        "values",
    )

    def __init__(
        self, parent: DicomDataset | None = None, is_explicit_vr: bool = True, byte_order: str = "<"
    ) -> None:
        self.values: dict[int, bytes] = {}
        # Sequences of undefined length, which must be parsed to find their end.
        self._sequences: dict[int, list[DicomDataset]] = {}
        self._unknown_vr_tags: dict[int, bool] = {}  # VR UN, whose content is always implicit VR
        self._is_explicit_vr, self.byte_order = is_explicit_vr, byte_order
        self._element_budget: Iterator[bool] = (
            parent._element_budget if parent else repeat(True, MAX_ELEMENTS)
        )

    def __contains__(self, tag: int) -> bool:
        return tag in self.values or tag in self._sequences

    def get_string(self, tag: int) -> str:
        """Return a UID, date or code string, or `""` if `tag` is absent."""
        return self._get_stripped_bytes(tag).decode("latin-1")

    def get_text(self, tag: int, charset: str) -> str:
        """Decode `tag` with this item's character set, or with `charset` if it has none."""
        value_bytes = self._get_stripped_bytes(tag)
        if value_bytes.isascii() and b"\x1b" not in value_bytes:
            return value_bytes.decode()
        from pydicom.charset import convert_encodings, decode_bytes

        # Delimiters reset the character set. ^ and = are delimiters only in person names.
        delimiters = {*b"^=\\"} if tag == tags.PATIENT_NAME else {*b"\\"}
        with warnings.catch_warnings(action="ignore"):
            try:
                encodings = convert_encodings(
                    (self.get_string(tags.SPECIFIC_CHARACTER_SET) or charset).split("\\")
                )
                return decode_bytes(value_bytes, encodings, delimiters)
            except ValueError, LookupError:
                raise DicomParseError("its character set is unknown") from None

    def get_numbers(self, tag: int, expected_count: int, attribute_name: str) -> tuple[float, ...]:
        try:
            numbers = tuple(parse_decimal_string(self._get_stripped_bytes(tag)))
        except ValueError:
            numbers = ()
        if len(numbers) != expected_count or not math.hypot(*numbers) < 1e10:
            raise DicomParseError(f"its {attribute_name} is missing or unreadable")
        return numbers

    def get_uint16(self, tag: int) -> int | None:
        value_bytes = self.values.get(tag, b"")
        return (
            struct.unpack(self.byte_order + "H", value_bytes)[0] if len(value_bytes) == 2 else None
        )

    def get_sequence_items(self, *tag_path: int) -> list[DicomDataset]:
        """Return the items of the sequence at `tag_path`, flattened over nested sequences."""
        tag, *nested_tags = tag_path
        if (items := self._sequences.get(tag)) is None:
            value_bytes = self.values.get(tag, b"")
            items, _ = self._parse_sequence(
                tag, value_bytes, 0, len(value_bytes), depth=0, is_delimited=False
            )
        return (
            [nested_item for item in items for nested_item in item.get_sequence_items(*nested_tags)]
            if nested_tags
            else items
        )

    def _get_stripped_bytes(self, tag: int) -> bytes:
        return self.values.get(tag, b"")[:_MAX_TEXT_BYTES].strip(b" \0")

    def _parse_elements(
        self,
        data: bytes,
        offset: int,
        end: int,
        depth: int,
        is_delimited: bool = False,
        stop_tag: int = _UNDEFINED_LENGTH,
    ) -> int:
        """Parse up to `end`, an item delimiter or `stop_tag`, and return the new offset."""
        unpack_implicit, unpack_explicit, unpack_length = _UNPACKERS_BY_BYTE_ORDER[self.byte_order]
        values, is_explicit, element_budget, previous_tag = (
            self.values,
            self._is_explicit_vr,
            self._element_budget,
            0,
        )
        while offset + 8 <= end:
            if is_explicit:
                group, element, vr, length = unpack_explicit(data, offset)
            else:
                group, element, length = unpack_implicit(data, offset)
            tag = group << 16 | element
            if tag == _ITEM_DELIMITER_TAG and is_delimited:
                return offset + 8
            if group in (0, 0xFFFE) or (tag < previous_tag and not group & 1):
                raise DicomParseError(_MALFORMED_MESSAGE)
            if tag >= stop_tag:
                return offset
            if not next(element_budget, False):
                raise DicomParseError(_TOO_MANY_ELEMENTS_MESSAGE, code="limit-exceeded")
            if not group & 1:  # vendors write private elements out of order, but not standard ones
                previous_tag = tag
            offset += 8
            if is_explicit:
                if vr in _LONG_VRS:
                    if (offset := offset + 4) > end:
                        break
                    (length,) = unpack_length(data, offset - 4)
                    if vr == b"UN":
                        self._unknown_vr_tags[tag] = True
                elif vr not in _VRS:
                    raise DicomParseError(_MALFORMED_MESSAGE)
            if length == _UNDEFINED_LENGTH:
                self._sequences[tag], offset = self._parse_sequence(
                    tag, data, offset, end, depth, True
                )
            else:
                values[tag] = data[offset : offset + length]
                if (offset := offset + length) > end:
                    del values[tag]
        if offset != end or is_delimited:
            raise DicomParseError(_TRUNCATED_MESSAGE)
        return offset

    def _parse_sequence(
        self, tag: int, data: bytes, offset: int, end: int, depth: int, is_delimited: bool
    ) -> tuple[list[DicomDataset], int]:
        if depth > MAX_SEQUENCE_DEPTH:
            raise DicomParseError(
                f"it nests sequences more than {MAX_SEQUENCE_DEPTH} deep", code="limit-exceeded"
            )
        is_explicit, byte_order = (
            (False, "<")
            if tag in self._unknown_vr_tags
            else (self._is_explicit_vr, self.byte_order)
        )
        is_opaque = tag == tags.PIXEL_DATA or tag >> 16 & 1  # icon fragments or private data
        items: list[DicomDataset] = []
        while offset + 8 <= end:
            group, element, length = _UNPACKERS_BY_BYTE_ORDER[byte_order][0](data, offset)
            offset += 8
            if (item_tag := group << 16 | element) == _SEQUENCE_DELIMITER_TAG and is_delimited:
                return items, offset
            if item_tag != _ITEM_TAG:
                raise DicomParseError(_MALFORMED_MESSAGE)
            if not next(self._element_budget, False):
                raise DicomParseError(_TOO_MANY_ELEMENTS_MESSAGE, code="limit-exceeded")
            # Some vendors write implicit VR items into an explicit VR file.
            items.append(
                item := DicomDataset(
                    self, is_explicit and data[offset + 4 : offset + 6] in _VRS, byte_order
                )
            )
            if length == _UNDEFINED_LENGTH:
                offset = item._parse_elements(data, offset, end, depth + 1, is_delimited=True)
            elif offset + length > end or is_opaque:
                offset += length
            else:
                offset = item._parse_elements(data, offset, offset + length, depth + 1)
        if offset != end or is_delimited:
            raise DicomParseError(_TRUNCATED_MESSAGE)
        return items, offset


class DicomFile(DicomDataset):
    """The elements before a file's pixel data. A parse error sets `error` and stops."""

    __slots__ = ("error", "is_dicom", "native_pixel_bytes", "pixel_data_offset")

    def __init__(self, path: Path) -> None:
        self.error: DicomParseError | None = None
        self.is_dicom = False
        self.pixel_data_offset = 0  # 0 if the file has no pixel data
        self.native_pixel_bytes: int | None = None  # set only if uncompressed and little-endian
        super().__init__()
        try:
            with path.open("rb", buffering=0) as file:
                size = file.seek(0, 2)
                for limit in _READ_SIZES:
                    if size > limit == MAX_READ_BYTES:
                        self.error = DicomParseError(_TOO_LARGE_MESSAGE, code="file-too-large")
                        return
                    file.seek(0)
                    self._parse_file(file.read(min(size, limit)), size)
                    is_complete = self.pixel_data_offset or (
                        self.error and self.error.message != _TRUNCATED_MESSAGE
                    )
                    if size <= limit or is_complete or not self.is_dicom:
                        return
        except OSError as error:
            message = f"it cannot be opened ({error.strerror})"
            self.error, self.is_dicom = DicomParseError(message, code="unreadable-file"), True

    def _parse_file(self, data: bytes, file_size: int) -> None:
        super().__init__()
        has_preamble = data[128:132] == b"DICM"
        self.error = None
        self.is_dicom = has_preamble or (data[:2] in (b"\2\0", b"\x08\0") and data[3:4] == b"\0")
        if not self.is_dicom:
            return
        try:
            offset = 132 if has_preamble else 0
            if data[offset : offset + 2] == b"\2\0":
                self._is_explicit_vr = data[offset + 4 : offset + 6] in _VRS
                offset = self._parse_file_meta(data, offset)
            syntax = self.get_string(tags.TRANSFER_SYNTAX_UID)
            if syntax == DEFLATED_SYNTAX:
                data, offset = _inflate_dataset(data[offset:]), 0
            self.byte_order = ">" if syntax == _BIG_ENDIAN_SYNTAX else "<"
            # Detect the VR encoding from the data: the declared syntax is often wrong.
            self._is_explicit_vr = data[offset + 4 : offset + 6] in _VRS
            offset = self._parse_elements(data, offset, len(data), 0, stop_tag=tags.PIXEL_DATA)
            start = offset + (12 if self._is_explicit_vr else 8)
            if start <= len(data) and data[offset : offset + 4] in _PIXEL_DATA_TAG_BYTES:
                self.pixel_data_offset = start
                if syntax in _NATIVE_LITTLE_ENDIAN_SYNTAXES:
                    self.native_pixel_bytes = int.from_bytes(data[start - 4 : start], "little")
                    if start + self.native_pixel_bytes > file_size:
                        raise DicomParseError(_TRUNCATED_MESSAGE)
        except DicomParseError as error:
            # A new instance has no traceback, which would keep `data` in memory.
            self.error = DicomParseError(error.message, code=error.code)
        except zlib.error:
            self.error = DicomParseError(_MALFORMED_MESSAGE)

    def _parse_file_meta(self, data: bytes, offset: int) -> int:
        # Deflated bytes can resemble any tag, so use the group length to find the end.
        if (
            data[offset + 2 : offset + 4] == b"\0\0"
            and DEFLATED_SYNTAX.encode() in data[offset : offset + 512]
        ):
            end = offset + 12 + int.from_bytes(data[offset + 8 : offset + 12], "little")
            return self._parse_elements(data, offset, min(end, len(data)), 0)
        return self._parse_elements(data, offset, len(data), 0, stop_tag=0x00030000)


def _inflate_dataset(compressed: bytes) -> bytes:
    stream = zlib.decompressobj(-zlib.MAX_WBITS)
    data = stream.decompress(compressed, MAX_READ_BYTES)
    if stream.eof:
        return data
    if len(data) == MAX_READ_BYTES:
        raise DicomParseError(_TOO_LARGE_MESSAGE, code="file-too-large")
    raise DicomParseError(_TRUNCATED_MESSAGE)


def read_dicom_file(path: Path) -> DicomFile:
    """Parse `path`, and raise `DicomParseError` unless it is valid DICOM."""
    file = DicomFile(path)
    if file.error or not file.is_dicom:
        raise file.error or DicomParseError(NOT_DICOM_MESSAGE)
    return file


def build_unreadable_file_issue(path: Path, error_message: str, code: str) -> DataIssue:
    hint = _HINT_BY_CODE.get(code, "Export it again.")
    return DataIssue(f"{path} cannot be read: {error_message}.", hint, is_fatal=True, code=code)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert `DicomParseError` and `OSError` to a `FedrtError` that names `path`."""
    try:
        yield
    except DicomParseError as error:
        raise build_unreadable_file_issue(path, error.message, error.code).to_error() from None
    except OSError as error:
        issue = build_unreadable_file_issue(path, str(error.strerror), "unreadable-file")
        raise issue.to_error() from None
