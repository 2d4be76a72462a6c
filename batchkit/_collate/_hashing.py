"""``Hash``: strings, bytes and integers to buckets, by XXH64 with the seed 0.

Models are trained on these buckets, so they must never change.
"""

from __future__ import annotations

import itertools
from typing import Any, Literal

import numpy as np

from batchkit._core._errors import name_type
from batchkit._core._nulls import is_null
from batchkit._core._offsets import edges_of
from batchkit._core._tensors import Array, as_numpy
from batchkit._memory._arena import SCRATCH, Arena

from . import _compiled
from ._arrays import end_to_end, pad
from ._columns import Columns, Damaged, Gapped, Taken, samples_of
from ._field import Field
from ._rules import Pad

_INT64 = np.dtype(np.int64)
_WITH_ZEROS = Pad(0)
_P1, _P2, _P3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
_P4, _P5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
_ALL = 2**64 - 1


def hashed(column: Columns, buckets: int, field: Field, arena: Arena) -> Array:
    if type(column) is Gapped:
        is_text = type(column.present) is Taken and column.present.form in ("str", "bytes")
        inner = field if is_text else field.among(column.places)  # No error names a row of text.
        present = hashed(column.present, buckets, inner, SCRATCH)
        return column.around(present, 0, arena.empty)
    out = _of_taken(column, buckets, field, arena) if type(column) is Taken else None
    if out is not None:
        return out
    values = samples_of(column)
    out = _compiled.kernel.hash_values(values, buckets, arena.empty, _as_bytes)
    if out is not None:
        return out
    whole = end_to_end(values, SCRATCH.empty)
    if whole is not None and whole[0].size and whole[0].dtype.kind in "biu":
        return _padded(Taken([whole[0]]), whole[1], buckets, field, arena)
    texts = list(map(_as_bytes, values))
    if False in texts:
        return _of_lists(values, texts, buckets, field, arena)
    numbers = [1 + xxh64(text) % (buckets - 1) if type(text) is bytes else 0 for text in texts]
    return arena.copy(np.array(numbers, _INT64))


def _of_taken(column: Taken, buckets: int, field: Field, arena: Arena) -> Array | None:
    kernel = _compiled.kernel
    if column.form in ("str", "bytes"):
        spans = column.parts, column.which, column.rows, column.form == "str"
        try:
            out = kernel.hash_spans(*spans, buckets, arena.empty)
            return hashed(column.values(), buckets, field, arena) if out is None else out
        except (UnicodeDecodeError, IndexError) as cause:
            what = f"field {field.path!r} cannot be read ({cause}).\nWrite the data again."
            raise Damaged(what) from cause
    numbers = column.stacked(SCRATCH.empty)
    if numbers is None:
        pair = column.end_to_end(SCRATCH.empty)
        if pair is None or not pair[0].size:
            return None
        return _padded(Taken([pair[0]]), np.diff(pair[1]), buckets, field, arena)
    if not numbers.size or numbers.dtype.kind not in "biuf":
        return None
    kind, gaps = numbers.dtype.kind, None
    if kind == "f":
        gaps = np.isnan(numbers)
        numbers[gaps] = 0
        if numbers.dtype.char not in "efd" or not _is_whole(numbers).all():
            return None
    whole = numbers.astype(_INT64, copy=False).ravel()
    out = kernel.hash_integers(whole, kind != "u", buckets, arena.empty)
    if out is not None and gaps is not None:
        out[gaps.ravel()] = 0
    return out if out is None or numbers.ndim == 1 else arena.copy(out.reshape(numbers.shape))


def _is_whole(floats: Any) -> Any:
    """Whether they can only stand for integers, as in a pandas column of integers with gaps."""
    return (np.trunc(floats) == floats) & (abs(floats) < 2 << np.finfo(floats.dtype).nmant)


def _as_bytes(value: Any) -> bytes | Literal[False] | None:
    """What is hashed of one value; None if it is missing, and False if it is no such value."""
    if type(value) is list:
        return False
    if isinstance(value, str):
        return str.encode(value, "utf-8", "surrogatepass")
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, (int, np.integer, np.bool_)) and not isinstance(value, np.timedelta64):
        return b"%d" % int(value)
    if isinstance(value, (float, np.floating)):
        number = value if isinstance(value, np.floating) else np.float64(value)
        return None if value != value else bool(_is_whole(number)) and b"%d" % int(value)
    if is_null(value):
        return None
    array = as_numpy(value, "")
    return array is not None and not array.ndim and _as_bytes(array[()])


def _of_lists(
    values: list[Any], texts: list[Any], buckets: int, field: Field, arena: Arena
) -> Array:
    rows: list[Any] = []
    for at, (value, text) in enumerate(zip(values, texts)):
        row = () if text is None else value
        if not isinstance(row, (list, tuple)):
            row = as_numpy(value, field.path)
            if row is None or not row.ndim:
                if text is False:
                    raise _unfit(value, field, at)
                continue
        rows.append(row)
    if len(rows) < len(values):
        single = next(at for at, text in enumerate(texts) if type(text) is bytes)
        what = field.unequal("holds", "a list", texts.index(False), "a single value", single)
        raise field.error(what, "Give every row a list, for example with transform=.")
    lengths = np.fromiter(map(len, rows), _INT64, len(rows))
    return _padded(list(itertools.chain.from_iterable(rows)), lengths, buckets, field, arena)


def _padded(items: Columns, lengths: Array, buckets: int, field: Field, arena: Arena) -> Array:
    owners = np.arange(len(lengths)).repeat(lengths)
    flat = hashed(items, buckets, field.among(owners), SCRATCH)
    return pad(Taken([(flat, edges_of(lengths))]), field, arena, _WITH_ZEROS)[0]


def _unfit(value: Any, field: Field, at: int) -> Exception:
    if (array := as_numpy(value, field.path)) is not None:
        value = array[()]
    is_float = isinstance(value, (float, np.floating))
    return field.error(
        f"holds {f'the float {value}' if is_float else f'a {name_type(type(value))}'} in "
        f"{field.row(at)}, but Hash takes strings, bytes and integers",
        "Store the ids as integers or as text. pandas holds integers with gaps as 'Int64'."
        if is_float
        else "Make it a string in a transform.",
    )


def xxh64(data: bytes) -> int:
    size, at, state = len(data), 0, _P5
    if size >= 32:
        lanes = [_P1 + _P2, _P2, 0, -_P1]
        while at + 32 <= size:
            lanes = [_round(lane, _word(data, at + 8 * i, 8)) for i, lane in enumerate(lanes)]
            at += 32
        state = sum(map(_turned, lanes, (1, 7, 12, 18)))
        for lane in lanes:
            state = (state ^ _round(0, lane)) * _P1 + _P4
    state += size
    while at + 8 <= size:
        state = _turned(state ^ _round(0, _word(data, at, 8)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= size:
        state = _turned(state ^ _word(data, at, 4) * _P1, 23) * _P2 + _P3
        at += 4
    for byte in data[at:]:
        state = _turned(state ^ byte * _P5, 11) * _P1
    state &= _ALL
    state = (state ^ state >> 33) * _P2 & _ALL
    state = (state ^ state >> 29) * _P3 & _ALL
    return state ^ state >> 32


def _word(data: bytes, at: int, size: int) -> int:
    return int.from_bytes(data[at : at + size], "little")


def _round(state: int, word: int) -> int:
    return _turned(state + word * _P2, 31) * _P1 & _ALL


def _turned(state: int, by: int) -> int:
    state &= _ALL
    return (state << by | state >> 64 - by) & _ALL
