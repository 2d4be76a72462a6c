"""JSON parsed by msgspec, wherever that gives the value that ``json`` would."""

from __future__ import annotations

import json
from typing import Any

import msgspec
import numpy as np

from batchkit._collate._columns import Taken
from batchkit._core._kernels import has_kernel

# Without the kernel every row becomes a sample, which gives the same batches.
IS_COMPILED = has_kernel("sources._records._json_kernel")
if IS_COMPILED:
    from . import _json_kernel

loads_short = msgspec.json.Decoder().decode
# What msgspec refuses includes NaN, lone surrogates and byte-order marks, which json reads.
_REFUSALS = (msgspec.DecodeError, ValueError, RecursionError)
# msgspec reads a number as 0 if it has this many zeros after its point, whatever its exponent.
SHORT = 65_000
_MANY_ZEROS = b"0" * SHORT


def quickly(texts: list[bytes]) -> list[Any] | None:
    """The value of each text, or None if one of them must be left to ``json``."""
    if max(map(len, texts), default=0) > SHORT and any(_MANY_ZEROS in t for t in texts):
        return None
    try:
        return list(map(loads_short, texts))
    except _REFUSALS:
        return None


def loads(text: bytes) -> Any:
    if _MANY_ZEROS not in text:
        try:
            return loads_short(text)
        except _REFUSALS:
            pass
    return json.loads(text)


def columns_of(texts: list[bytes]) -> dict[str, Any] | None:
    """Objects as columns, if they have the same keys and some of those hold lists of integers."""
    lifted = _json_kernel.lift_integer_lists(texts)
    if lifted is None:
        return None
    rests, values, offsets, is_list = lifted
    samples = quickly(rests)
    if not samples or set(map(type, samples)) != {dict}:
        return None
    keys, *others = set(map(tuple, samples))
    if others or len(keys) != len(is_list):  # With fewer keys than fields, a key came twice.
        return None
    lists = sum(is_list)
    rows = iter(np.arange(len(texts) * lists, dtype=np.int64).reshape(-1, lists).T.copy())
    return {
        key: Taken([(values, offsets)], None, next(rows), "python")
        if is_lifted
        else [sample[key] for sample in samples]
        for key, is_lifted in zip(keys, is_list)
    }
