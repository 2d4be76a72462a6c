"""The compiled checksum, against zlib's."""

import random
import zlib

from batchkit._core._kernels import has_kernel
from batchkit.serde import _format


def test_the_checksum_is_zlibs_at_every_length_and_alignment():
    draw = random.Random(0)
    data = memoryview(draw.randbytes(70_000))
    for size in [*range(2100), 65_536, 69_001]:
        part, start = data[size % 61 :][:size], draw.getrandbits(32)
        assert _format._crc32(part, start) == zlib.crc32(part, start)
        if has_kernel("serde._crc_kernel"):
            assert _format._crc32(part, start, wide=False) == zlib.crc32(part, start)
