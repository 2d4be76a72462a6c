"""JSON parsed by msgspec, wherever that gives the value that ``json`` would."""

from __future__ import annotations

import json
from typing import Any

import msgspec

_decode = msgspec.json.Decoder().decode
# What msgspec refuses includes NaN, lone surrogates and byte-order marks, which json reads.
_REFUSALS = (msgspec.DecodeError, ValueError, RecursionError)
# msgspec reads a number as 0 if it has this many zeros after its point, whatever its exponent.
_MANY_ZEROS = b"0" * 65_000


def quickly(texts: list[bytes]) -> list[Any] | None:
    """The value of each text, or None if one of them must be left to ``json``."""
    if max(map(len, texts), default=0) > len(_MANY_ZEROS) and any(_MANY_ZEROS in t for t in texts):
        return None
    try:
        return list(map(_decode, texts))
    except _REFUSALS:
        return None


def loads(text: bytes) -> Any:
    return (quickly([text]) or [json.loads(text)])[0]
