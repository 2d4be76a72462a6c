"""The constants of the format. docs/contributing/formats.md describes it."""

from __future__ import annotations

import functools

import msgpack
import msgspec

from batchkit._core._errors import SerdeError

try:
    from zlib_ng.zlib_ng import crc32  # zlib's checksum, about as fast as a copy of the bytes.
except ImportError:  # It is required only on the processors for which it has wheels.
    from zlib import crc32

EXT_CODE = 66
VERSION = 1
MAX_DEPTH = 100
MAX_AXES = 32
MAX_EQUAL_HASHES = 1024  # Among the keys of one dict or set, each costs a step for every other.
MAX_COMPARED_BYTES = 2**16  # Of an integer key that has to be compared with a Decimal key.
MAX_BYTES = 2**32 - 1  # Of one array, string or bytes value: msgpack's own limit.


class Declined(Exception):
    """The kernel leaves the whole value to its twin."""


class _Built(str):
    """Its own type makes it another object than any path."""


BUILT = _Built()  # In place of a path: the kernel has built these parts already.


@functools.cache
def tag(kind: str) -> object:
    """What stands first in the msgpack array of a value that msgpack has no type for."""
    return msgpack.ExtType(EXT_CODE, bytes([VERSION]) + kind.encode())


def checksum(description: object, shape: object, data: bytes | memoryview) -> int:
    found: int = crc32(data, crc32(msgspec.msgpack.encode([description, shape])))
    return found


def too_deep() -> SerdeError:
    return SerdeError(
        f"the value is nested more than {MAX_DEPTH} levels deep, or contains itself.\n"
        "That is the format's limit: flatten it."
    )
