"""A quick checksum of a stream's row. Saved states hold these, so they must never change."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchkit._core._errors import BackendError
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import as_numpy
from batchkit._core._tree import UNCHANGING, children, class_names, held_values, is_dataclass

_VALUES = 1024  # Of an array or a text, about so many count.
_PARTS = 16  # Of a list or a tuple.
_DEPTH = 4


def _plain_checksum(
    value: Any, crc: int = 0, depth: int = _DEPTH, *, pictures: bool = False
) -> int:
    """Values that have no form that is the same in every run do not count.

    Pillow's pictures count only on request, since looking at one decodes it.
    """
    if type(value) is dict:
        return _of_fields(list(value.values()), crc, depth, pictures)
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
    if isinstance(value, (list, tuple)):
        for part in value[:: len(value) // _PARTS | 1] if depth else ():
            crc = _plain_checksum(part, crc, depth - 1, pictures=pictures)
        return crc
    if type(value) in UNCHANGING and not isinstance(value, np.generic):  # Times and decimals.
        return crc
    if isinstance(value, Mapping) or is_dataclass(value):
        fields: Any = children(value)
        return _of_fields(held_values(fields), crc, depth, pictures)
    try:
        if isinstance(value, np.generic) or (pictures and "PIL.Image" in class_names(value)):
            return _plain_checksum(np.asarray(value), crc)
        array = as_numpy(value, "")
    except (BackendError, OSError, ValueError):  # A damaged picture is its transform's to report.
        return crc
    return crc if array is None else _plain_checksum(array, crc)


def _of_fields(parts: list[Any], crc: int, depth: int, pictures: bool) -> int:
    total = 0  # A sum, since keys that come from a set have another order in each run.
    for part in parts[:_VALUES] if depth else ():
        total += _plain_checksum(part, crc, depth - 1, pictures=pictures)
    return zlib.crc32(total.to_bytes(8, "little"), crc)


checksum: Callable[..., int] = _plain_checksum
if has_kernel("_random._checksum_kernel"):
    from . import _checksum_kernel

    checksum = functools.partial(_checksum_kernel.checksum, _plain_checksum)
