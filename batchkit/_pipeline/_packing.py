"""Packing samples as columns, which travel and are cut into batches with no work for each row."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from batchkit._collate import _compiled
from batchkit._collate._columns import Columns, Empty, Taken
from batchkit._collate._rules import Pad, Ragged, Rules, packed_forms
from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import BackendError
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array, as_numpy
from batchkit.sources._streams._stream_reader import Sink

# What a packer gives: the keys of dict samples, the length of tuples or else None; the values of
# each field; and for each field whether its array stands for Python's own numbers.
PackerOutput: TypeAlias = tuple[list[str] | int | None, list[Any], list[bool]]

_INT64 = np.dtype(np.int64)
_ARRAY = frozenset({np.ndarray})
_NO_RULES = packed_forms({})


class _Listing:
    """Stands in for the kernel's packer: the samples stay a list."""

    def __init__(
        self,
        room: int,
        empty: Empty,
        form_of: Callable[[str], str],
        copy: Callable[[Any], Any] | None,
        to_array: Callable[[Any], Any] | None,
    ) -> None:
        self._samples: list[Any] = []
        self._copy = copy
        self.sink: Sink = self._samples if copy is snapshot else self.add

    def add(self, sample: Any) -> None:
        self._samples.append(sample if self._copy is None else self._copy(sample))

    def extend(self, samples: list[Any]) -> None:
        for sample in samples:
            self.add(sample)

    def finish(self) -> PackerOutput:
        return listed(self._samples)


if TYPE_CHECKING or has_kernel("_pipeline._packer"):
    from ._packer import Packer
else:
    Packer = _Listing


def listed(samples: list[Any]) -> PackerOutput:
    return None, [samples], [False]


def _as_array(value: Any) -> Array | None:
    try:
        return None if isinstance(value, np.ndarray) else as_numpy(value, "")
    except BackendError:  # Collation reports it, and names the row.
        return None


def stream_packer(
    room: int, empty: Empty, rules: Rules | None, *, exact: bool = False
) -> Packer | _Listing:
    """Takes copies of a stream's samples. With no ``rules``, they must stay as they are.

    ``exact`` packs only what ``samples_of`` restores, for samples that go on to a transform.
    """
    if exact:
        return Packer(room, empty, _NO_RULES, snapshot, None)
    if rules is None:
        return _Listing(room, empty, _NO_RULES, snapshot, None)
    return Packer(room, empty, packed_forms(rules), snapshot, _as_array)


def packed(samples: list[Any], empty: Empty, rules: Rules) -> Columns:
    """Columns that these rules collate as they would the samples."""
    packer = Packer(len(samples), empty, packed_forms(rules), None, _as_array)
    packer.extend(samples)
    keys, parts, as_python = packer.finish()
    if rules and keys is not None:
        for at, key in enumerate(range(keys) if isinstance(keys, int) else keys):
            rule = rules.get(str(key))
            if isinstance(rule, (Pad, Ragged)):
                parts[at] = _end_to_end(parts[at], empty)
            if getattr(rule, "missing", None) is not None and type(parts[at]) is not list:
                # Beside a gap in another block, numpy's numbers would impose their dtype.
                as_python[at] = type(samples[0][key]) in (bool, int, float, list)
    return assembled(keys, parts, as_python)


def _end_to_end(values: list[Any], empty: Empty) -> Any:
    """Sequences as ``(values, offsets)``, or else as they are."""
    measured = _compiled.kernel.measure(values)
    if measured is None:
        return values
    lengths, step_shape, dtype = measured
    are_lists = type(values[0]) is list
    # The kernel takes integers among floats for floats, and an empty list has no dtype.
    if dtype.kind not in "biufc" or (are_lists and (dtype != _INT64 or not lengths.all())):
        return values
    offsets = empty((len(values) + 1,), _INT64)
    offsets[0] = 0
    np.cumsum(lengths, out=offsets[1:])
    flat = empty((offsets.item(-1), *step_shape), dtype)
    if not _compiled.kernel.lay(values, lengths, flat, None, False):
        return values
    return flat, offsets


def assembled(keys: list[str] | int | None, parts: list[Any], as_python: list[bool]) -> Columns:
    """The columns for what a packer's ``finish`` gives."""
    leaves = parts
    if True in as_python or tuple in map(type, parts):
        leaves = [
            Taken([part], form="python" if python else "numpy")
            if python or type(part) is tuple
            else part
            for part, python in zip(parts, as_python)
        ]
    if keys is None:
        leaf: Columns = leaves[0]
        return leaf
    return tuple(leaves) if isinstance(keys, int) else dict(zip(keys, leaves))


def taken_apart(columns: Columns) -> PackerOutput:
    """What ``assembled`` was given, which serde can send."""
    leaves = _leaves(columns)
    keys = list(columns) if type(columns) is dict else len(leaves) if leaves is columns else None
    parts = [leaf.parts[0] if type(leaf) is Taken else leaf for leaf in leaves]
    return keys, parts, [type(leaf) is Taken and leaf.form == "python" for leaf in leaves]


def _leaves(columns: Columns) -> Collection[Any]:
    if isinstance(columns, dict):
        return columns.values()
    return columns if type(columns) is tuple else [columns]


def arrays_of(columns: Columns) -> list[Array]:
    return [leaf for leaf in _leaves(columns) if type(leaf) is np.ndarray]


def are_arrays(columns: Columns) -> bool:
    return _ARRAY.issuperset(map(type, _leaves(columns)))


def sliced(columns: Any, start: int, stop: int) -> Any:
    """The entries from ``start`` to ``stop``. No array is copied."""
    kind = type(columns)
    if kind is dict:
        return {key: sliced(part, start, stop) for key, part in columns.items()}
    if kind is tuple:
        return tuple([sliced(part, start, stop) for part in columns])
    if kind is Taken:
        which = None if columns.which is None else columns.which[start:stop]
        return Taken(columns.parts, which, columns.rows[start:stop], columns.form)
    return columns[start:stop]
