"""Gzip decompression with ISA-L, which is faster than zlib."""

from collections.abc import Buffer
from io import BufferedIOBase, RawIOBase

from isal import isal_zlib

GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 16


class GzipReader(RawIOBase):
    """Reads the gzip members of `file` and verifies their checksums.

    Unlike `isal.igzip`, it ignores bytes after the last member, as the gzip program does.
    """

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        self._member = isal_zlib.decompressobj(wbits=31)
        self._input = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        while True:
            if len(self._input) < len(GZIP_MAGIC):
                self._input += self._file.read(_CHUNK_BYTES)
            if self._member.eof:
                if not self._input.startswith(GZIP_MAGIC):
                    return 0
                self._member = isal_zlib.decompressobj(wbits=31)
            had_input = bool(self._input)
            try:
                output = self._member.decompress(self._input, min(len(view), 16 * _CHUNK_BYTES))
            except isal_zlib.error as error:  # type: ignore[misc]  # the stub declares an instance
                raise ValueError(f"The gzip stream is corrupt: {error}") from error
            is_complete = self._member.eof
            self._input = self._member.unused_data if is_complete else self._member.unconsumed_tail
            if output:
                view[: len(output)] = output
                return len(output)
            if not (had_input or is_complete):
                raise EOFError("The gzip stream is truncated.")
