"""The checksum does not depend on the library that computes it."""

import random
import zlib

import msgpack

from batchkit.serde._format import checksum


def test_the_checksum_is_zlibs_at_every_length_and_alignment():
    data = memoryview(random.Random(0).randbytes(70_000))
    for size in [*range(2100), 65_536, 69_001]:
        part = data[size % 61 :][:size]
        assert checksum("|u1", [size], part) == zlib.crc32(msgpack.packb(["|u1", [size]]) + part)
