"""Telling one source from another, so that a saved state is not applied to the wrong rows."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

from batchkit._core._errors import BatchkitError
from batchkit.serde import dumps

from ._source import Source

_PROBES = 8


def digest(parts: Any) -> str:
    try:
        data = dumps(parts)
    except BatchkitError:
        data = b""
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def probes(length: int) -> Iterable[int]:
    return sorted({i * (length - 1) // (_PROBES - 1) for i in range(_PROBES)}) if length else ()


def fingerprint(source: Any) -> str:
    """By content where that can be had without running user code, and else by class."""
    if isinstance(source, Source):
        return source._fingerprint()
    if type(source) in (list, tuple, range):
        return digest([source[row] for row in probes(len(source))])
    return type(source).__name__
