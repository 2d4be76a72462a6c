"""A quick checksum of a stream's row. Saved states hold these, so they must never change."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchkit._core._errors import BackendError
from batchkit._core._tensors import as_numpy

_VALUES = 1024  # Of an array or a text, about so many count.
_PARTS = 16  # Of a list.
_DEPTH = 4


def checksum(value: Any, crc: int = 0, depth: int = _DEPTH) -> int:
    """Values that have no form that is the same in every run, such as pictures, do not count."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biufcmMSU":
            return crc
        if value.size > _VALUES:
            value = value.flat[:: value.size // _VALUES | 1]
        return zlib.crc32(value.tobytes(), crc)
    if isinstance(value, (int, float)):
        return zlib.crc32((hex(value) if isinstance(value, int) else value.hex()).encode(), crc)
    if isinstance(value, (str, bytes)):
        text = value[:: len(value) // _VALUES | 1]
        return zlib.crc32(text.encode(errors="replace") if isinstance(text, str) else text, crc)
    if isinstance(value, (dict, tuple, list, Mapping)):
        parts = value.values() if isinstance(value, Mapping) else value
        if isinstance(value, list):
            parts = value[:: len(value) // _PARTS | 1]
        for part in itertools.islice(parts, _VALUES if depth else 0):
            crc = checksum(part, crc, depth - 1)
        return crc
    try:
        array = np.asarray(value) if isinstance(value, np.generic) else as_numpy(value, "")
    except BackendError:
        return crc
    return crc if array is None else checksum(array, crc)
