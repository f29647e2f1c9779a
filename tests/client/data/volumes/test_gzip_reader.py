import gzip
from io import BufferedReader, BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.data.volumes.gzip_reader import GzipReader


def decompress(content, buffer_size=4096):
    return BufferedReader(GzipReader(BytesIO(content)), buffer_size).read()


@given(
    sizes=st.lists(st.integers(0, 300_000), min_size=1, max_size=3),
    value_count=st.sampled_from([1, 4, 256]),
    trailing_bytes=st.sampled_from([b"", b"\n", b"\0" * 9, b"\x1f"]),
)
def test_members_are_concatenated(sizes, value_count, trailing_bytes):
    rng = np.random.default_rng(0)
    members = [rng.integers(value_count, size=size, dtype=np.uint8).tobytes() for size in sizes]
    content = b"".join(gzip.compress(member, 1) for member in members)
    assert decompress(content + trailing_bytes) == b"".join(members)


def test_every_truncation_raises():
    content = gzip.compress(bytes(range(200)) * 3)
    for size in range(len(content)):
        with pytest.raises((EOFError, ValueError)):
            decompress(content[:size])


def test_wrong_checksum_raises():
    content = bytearray(gzip.compress(b"voxels"))
    content[-6] ^= 1
    with pytest.raises(ValueError, match="corrupt"):
        decompress(content)
