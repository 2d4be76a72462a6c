"""The constants of the format. docs/contributing/formats.md describes it."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable

import msgpack

from batchkit._core._errors import SerdeError
from batchkit._core._kernels import has_kernel

EXT_CODE = 66
VERSION = 1
MAX_DEPTH = 100
MAX_AXES = 32
MAX_EQUAL_HASHES = 1024  # Among the keys of one dict or set, each costs a step for every other.
MAX_COMPARED_BYTES = 2**16  # Of an integer key that has to be compared with a Decimal key.
MAX_BYTES = 2**32 - 1  # Of one array, string or bytes value: msgpack's own limit.

_crc32: Callable[[bytes | memoryview, int], int] = zlib.crc32
if has_kernel("serde._crc_kernel"):
    from ._crc_kernel import crc32

    _crc32 = crc32


@functools.cache
def tag(kind: str) -> object:
    """What stands first in the msgpack array of a value that msgpack has no type for."""
    return msgpack.ExtType(EXT_CODE, bytes([VERSION]) + kind.encode())


def checksum(description: object, shape: object, data: bytes | memoryview) -> int:
    return _crc32(data, zlib.crc32(msgpack.packb([description, shape])))


def too_deep() -> SerdeError:
    return SerdeError(
        f"the value is nested more than {MAX_DEPTH} levels deep, or contains itself.\n"
        "That is the format's limit: flatten it."
    )
