"""Script that `pixels.PixelDecoder` runs to decode compressed frames.

Each stdin line holds a byte count, a frame index and a hex-encoded path. The frame's int16 pixels
are written to stdout.
"""

import os
import sys
from functools import lru_cache

EXIT_GDCM_MISSING = 64  # not 3, the exit code of a codec that aborts on Windows


def serve_decode_requests() -> None:
    sys.modules["dl"] = sys.modules["DLFCN"] = None  # type: ignore[assignment]  # see _gdcm_compat
    from pydicom import Dataset, dcmread, uid
    from pydicom.pixels import get_decoder, pixel_array

    @lru_cache(maxsize=1)
    def read_dataset(path: str) -> tuple[Dataset, str]:
        """Return the data set, and the plugin that must decode it or `""`."""
        dataset = dcmread(path, force=True)
        if dataset.file_meta.TransferSyntaxUID not in (
            uid.HTJ2KLossless,
            uid.HTJ2KLosslessRPCL,
            uid.HTJ2K,
        ):
            return dataset, ""
        # Pillow's OpenJPEG decodes HTJ2K, but pydicom offers it only for JPEG 2000.
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000
        return dataset, "pillow"

    with os.fdopen(os.dup(1), "wb") as pixel_stream:
        os.dup2(2, 1)  # keep codec output out of the pixel stream
        for line in sys.stdin:
            byte_count, frame_index, path_hex = line.split()
            dataset, plugin = read_dataset(os.fsdecode(bytes.fromhex(path_hex)))
            decoder = get_decoder(dataset.file_meta.TransferSyntaxUID)
            if not decoder.is_available and "gdcm" in str(decoder.missing_dependencies):
                sys.exit(EXIT_GDCM_MISSING)
            pixels = pixel_array(dataset, index=int(frame_index), decoding_plugin=plugin).astype(
                "i2"
            )
            if pixels.nbytes != int(byte_count):
                return
            pixel_stream.write(pixels.tobytes())
            pixel_stream.flush()


if __name__ == "__main__":
    serve_decode_requests()
