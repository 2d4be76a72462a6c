"""Hashing data in memory: all of it up to a limit, and evenly spread runs of rows beyond that.

Saved states hold these hashes, so they must never change. They depend on the values alone, and not
on the process, the machine, or the chunks in which a library keeps them.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import hashlib
import os
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import msgspec
import numpy as np

from batchkit._core._errors import BatchkitError
from batchkit._core._own_code import attributes_of
from batchkit._core._tensors import Array, as_numpy, owner
from batchkit._core._tree import ATOMS, children, is_dataclass, is_json_like
from batchkit.serde._classes import ClassList
from batchkit.serde._wire import WireEncoder

from ._arrow_content import arrow_content, arrow_runs

LIMIT = 64 << 20  # Bytes of arrays. Other things count as the bytes that would take as long.
_PACKED, _OBJECT, _ENCODED = 4, 256, 4096  # A byte of msgpack, an object, and one through serde.
_RUN, _RUN_ROWS = 64 << 10, 4096
_LEAST_RUNS = 8
_FEW_CHUNKS = 256  # Of more, most are never hashed, and it does not pay to list them.
# The dtypes whose bytes are hashed as they are stored, with their names.
_AS_STORED = {np.dtype(f"<{code}"): np.dtype(f"<{code}").str for code in "?bBhHiIlLqQefd"}

_current: contextvars.ContextVar[Survey] = contextvars.ContextVar("survey")


def encoded(value: Any) -> bytes:
    """Nothing, for objects that serde does not know: no form of them is the same in every run."""
    try:
        return WireEncoder(ClassList(), allow_pickle=False).dumps(value)
    except BatchkitError:
        return b""


def digest(parts: Any) -> str:
    return hashlib.blake2b(encoded(parts), digest_size=8).hexdigest()


class surveying:
    """The survey that is under way, or a new one. The sources within a source share it."""

    def __init__(self, survey: Survey | None = None) -> None:
        self._survey = survey or _current.get(None) or Survey()

    def __enter__(self) -> Survey:
        self._token = _current.set(self._survey)
        return self._survey

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)


class _ArrowRun:
    """It stands for a slice of Arrow data, and counts as the one object that the slice is."""

    __slots__ = ("runs", "start", "stop")

    def __init__(self, runs: Callable[[int, int], Any], start: int, stop: int) -> None:
        self.runs, self.start, self.stop = runs, start, stop


def _sliced(data: Any) -> Callable[[int, int], _ArrowRun]:
    return functools.partial(_ArrowRun, arrow_runs(data))


class Survey:
    """The taking of one fingerprint."""

    edition = 3  # Of the rules; see `_former.py`.
    with_changes = True  # Whether the later phases of a Mix count.

    def __init__(self) -> None:
        self.left = LIMIT
        self.unread: list[Any] = []  # Sources whose rows only user code can tell.
        self._only_counts = False  # Whether no more is wanted of a value than what it costs.

    def value(self, value: Any) -> str:
        return hashlib.sha256(self._packed(value)).hexdigest()[:16]

    def rows(self, length: int, run: Callable[[int, int], Any]) -> str:
        """The hash of a column, of which ``run(start, stop)`` gives some rows."""
        hashed = hashlib.sha256(b"%d" % length)
        if length:
            allowed = self.left
            if type(run(0, 1)).__name__ == "ChunkedArray":  # Arrow gives all rows without a copy.
                run = _sliced(run(0, length))
            size = self._run_length(length, run)
            self.left, count = allowed, -(-length // size)
            for done, number in enumerate(_spread(count)):
                spent = allowed - self.left
                # A column that cannot fit leaves room for the smaller ones after it.
                hopeless = spent > allowed / 4 and spent * count > 2 * allowed * done
                if done >= _LEAST_RUNS and (hopeless or self.left < 0):
                    break
                hashed.update(self._packed(run(number * size, min(number * size + size, length))))
        return hashed.hexdigest()[:16]

    def _run_length(self, length: int, run: Callable[[int, int], Any]) -> int:
        size, self._only_counts = 1, True
        try:
            while size < min(length, _RUN_ROWS):
                self.left = LIMIT  # The length must not depend on what is left.
                self._packed(run(0, min(4 * size, length)))
                if LIMIT - self.left > 2 * _RUN:
                    break
                size *= 4
        finally:
            self._only_counts = False
        return size

    def sequence(self, values: Any) -> str:
        """Of a list, a tuple, a range, an array or a tensor."""
        is_plain = type(values) is np.ndarray and values.dtype in _AS_STORED
        if is_plain and 0 < len(values) <= _RUN_ROWS and values.nbytes <= _RUN:
            # It is one run, and `rows` would take longer to find that out than to hash it.
            return hashlib.sha256(b"%d" % len(values) + self._packed(values)).hexdigest()[:16]
        if isinstance(values, range):
            return self.rows(len(values), lambda start, stop: list(values[start:stop]))
        return self.rows(len(values), lambda start, stop: values[start:stop])

    def indices(self, rows: Array) -> Any:
        return self.sequence(rows)

    def torch_indices(self, rows: Any) -> Any:
        return self.rows(len(rows), lambda start, stop: np.asarray(rows[start:stop], np.int64))

    def tokens(self, tokens: Array) -> str:
        return self.sequence(tokens)

    def tensors(self, source: Any) -> str:
        """Of an array, or of torch's ``TensorDataset``."""
        return digest(list(map(self.sequence, getattr(source, "tensors", [source]))))

    def columns(self, source: Any) -> str:
        text: str = source._hash(self)
        return text

    def frame(self, frame: Any) -> str:
        """Of a polars frame, whether or not pyarrow is there to read it as columns."""

        def column(series: Any) -> str:
            def run(start: int, stop: int) -> Any:
                part = stored.slice(start, stop - start)
                return part.to_numpy() if is_array else part.to_list()

            dtype = series.dtype
            is_wide = "128" in str(dtype) or dtype.is_decimal()  # numpy has no such.
            is_array = not is_wide and (dtype.is_numeric() or dtype.is_temporal())
            stored = series.to_physical() if is_array and dtype.is_temporal() else series
            return self.rows(len(series), run)

        return digest([[series.name, column(series)] for series in frame.get_columns()])

    def dataset(self, dataset: Any) -> str:
        """Of a Hugging Face dataset. Nothing is decoded, and no transform runs."""
        data, order = dataset.data, dataset._indices  # The order has no public name.
        if order is None:
            if len(dataset) and data.table.column(0).num_chunks <= _FEW_CHUNKS:
                return self.rows(len(dataset), _sliced(data.table))
            return self.rows(len(dataset), lambda start, stop: data.fast_slice(start, stop - start))
        rows = order.column(0).to_numpy()
        if data.num_rows <= LIMIT and data.table.nbytes <= LIMIT:
            table = data.table.combine_chunks()
            return self.rows(len(rows), lambda start, stop: table.take(rows[start:stop]))

        def gathered(start: int, stop: int) -> Any:
            self.left -= _RUN * (stop - start)  # Each row may be on another page of a file.
            return data.fast_gather(rows[start:stop].astype(np.int64))

        return self.rows(len(rows), gathered)

    def other(self, source: Any) -> str:
        """Of a source that only its own code can read."""
        self.unread.append(source)
        return type(source).__name__

    def _packed(self, value: Any) -> bytes:
        try:
            if type(value) is np.ndarray:
                value = self._plain(value)
            data: bytes = _packed_quickly(value) or msgpack.packb(
                value, default=self._plain, unicode_errors="surrogatepass"
            )
        except Exception:  # Such as a list that holds itself, or a tensor that numpy cannot.
            data = b""
        self.left -= _PACKED * len(data)
        return data

    def _plain(self, value: Any) -> Any:
        """What stands for a value that msgpack does not know."""
        self.left -= _OBJECT
        if type(value) is np.ndarray:
            return self._array(value)
        if type(value) is _ArrowRun:
            return value.runs(value.start, value.stop)
        if type(value).__module__ == "pyarrow.lib" and hasattr(value, "slice"):
            return arrow_content(value)
        if isinstance(value, np.generic) and value.dtype.kind in "biu":
            return value.item()
        array = np.asarray(value) if isinstance(value, np.generic) else as_numpy(value, "")
        if array is not None:
            return self._array(array)
        if isinstance(value, enum.Enum):
            return [value.value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, UserDict):
            return value.data
        if is_dataclass(value):
            return dict(children(value) or {})
        self.left -= _ENCODED
        if (parts := attributes_of(value)) is not None:
            return {name: part for name, part in parts.items() if _is_data(part)}
        return encoded(value)

    def _array(self, array: Array) -> Any:
        dtype, size = array.dtype, array.nbytes
        if dtype.names:
            return {name: array[name] for name in dtype.names}
        if dtype.kind in "OT":
            return [array.tolist()]
        if size > _RUN and size > self.left:  # One huge row.
            array = array.flat[:: size // _RUN | 1]
        elif dtype.kind in "biuf" and (name := _AS_STORED.get(dtype)):
            self.left -= size
            return [name, [*array.shape], self._hash(np.ascontiguousarray(array))]
        if dtype.char in "gG":  # These have padding, and another width on each kind of machine.
            array = array.astype(np.complex128)
        self.left -= array.nbytes
        little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        return [little.dtype.str, array.shape, self._hash(little.reshape(-1).view(np.uint8))]

    def _hash(self, array: Any) -> bytes:
        return bytes(32) if self._only_counts else hashlib.sha256(array).digest()


def _packed_quickly(value: Any) -> bytes | None:
    """For plain values, msgspec writes the bytes that msgpack does, in a fraction of the time."""
    try:
        return msgspec.msgpack.encode(value) if is_json_like(value) else None
    except (OverflowError, UnicodeEncodeError):
        return None


def _spread(count: int) -> Iterator[int]:
    """The numbers below ``count``, in an order of which every beginning is evenly spread."""
    yield count - 1
    if count > 1:
        yield 0
    step = 1 << count.bit_length()
    while step > 1:
        yield from range(step // 2, count - 1, step)
        step //= 2


def _is_data(part: Any) -> bool:
    """Other parts of a plain object may lead to anything, and back to itself."""
    return type(part) in ATOMS or isinstance(part, np.generic) or owner(part) is not None
