"""Values to msgpack."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgpack
import msgspec
import numpy as np

from batchkit._core._batch import Batch, Origin, TupleBatch
from batchkit._core._errors import BackendError, SerdeError, name_field, name_type
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array, as_numpy
from batchkit._core._tree import ATOMS, is_json_like, is_namedtuple, join

from . import _dtypes, _registry, _values
from ._format import EXT_CODE, MAX_AXES, MAX_BYTES, MAX_DEPTH, Declined, checksum, tag, too_deep

if _COMPILED := has_kernel("serde._kernel"):
    from ._kernel import Written, write

_TEXT, _CONTAINERS = frozenset({str}), frozenset({dict, list, tuple})
_COPIED = 4096  # Up to so many bytes, a copy of an array is quicker than a view.
_REFUSALS = (OverflowError, msgspec.EncodeError)
_PLAIN = ATOMS | _CONTAINERS
_ARRAY = tag("array")


def _big_integer(number: int) -> list[Any]:
    return [tag("int"), number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)]


class Encoder:
    """Rewrites a value in msgpack's own types, and packs that."""

    _checksums = True
    _allow_pickle = False

    def __init__(self) -> None:
        self._as_is = ATOMS

    @property
    def _inline_bytes(self) -> int:
        """The kernel writes arrays of up to this size itself, and gives the others to ``array``."""
        return MAX_BYTES if type(self).array is Encoder.array else -1

    @functools.cached_property
    def _pack(self) -> Callable[[Any], bytes]:
        # The packer calls `default` only for integers beyond 64 bits: all else is plain by then.
        pack: Callable[[Any], bytes] = msgpack.Packer(default=_big_integer).pack
        return pack

    def dumps(self, value: Any) -> bytes:
        return b"".join(self.pieces(value))

    def pieces(self, value: Any) -> list[bytes | memoryview]:
        """The bytes in parts, of which some may be the memory of the value's arrays."""
        try:
            try:
                if _COMPILED:
                    return write(self, value, "", 0)
                node = self.node(value, "", 0)
                if node is value and type(node) in _PLAIN:
                    # msgspec writes plain values as msgpack does, in less than half the time.
                    with contextlib.suppress(*_REFUSALS):
                        return [msgspec.msgpack.encode(node)]
                return [self._packed(node)]
            except (UnicodeEncodeError, Declined):
                # Rare enough that strings are only looked at once one has failed.
                self._as_is = ATOMS - _TEXT
                return [self._packed(self.node(value, "", 0))]
        except UnicodeEncodeError as error:
            raise SerdeError(
                f"the name {error.object!r}, of a type or a record's field, is not valid Unicode.\n"
                "Choose another."
            ) from None
        except RecursionError:
            raise too_deep() from None
        finally:
            self._as_is = ATOMS

    def dumps_each(self, values: list[Any]) -> Iterator[bytes]:
        """What ``dumps`` gives for each value. An error comes when its value's turn does."""
        if is_json_like(values, MAX_DEPTH):
            with contextlib.suppress(*_REFUSALS, UnicodeEncodeError, RecursionError):
                return iter(list(map(msgspec.msgpack.encode, values)))
        return map(self.dumps, values)

    def _packed(self, node: Any) -> bytes:
        try:
            data: bytes = self._pack(node)
        except UnicodeEncodeError:
            raise
        except ValueError as error:
            raise SerdeError(
                f"a part of the value is over the limit of {MAX_BYTES} bytes or items ({error}).\n"
                "Split it."
            ) from error
        return data

    def node(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return self.array(value, path, depth)
        if kind in self._as_is:
            return value
        if kind in _CONTAINERS and self._as_is is ATOMS:
            if _COMPILED:
                return Written(write(self, value, path, depth))
            if is_json_like(value, MAX_DEPTH - depth):
                return value
        if kind is dict:
            return self._mapping(value, path, depth)
        if kind is list:
            return self.items(value, path, depth)
        if kind is str:
            data = value.encode(errors="surrogatepass")
            return value if data == value.encode(errors="ignore") else [tag("str"), data]
        if kind is Batch or kind is TupleBatch:
            return self._batch(value, path, depth)
        if kind in _registry.by_class:
            return self._registered(value, path, depth)
        if found := _values.splitter(kind):
            return [tag(found[0]), *self.items(found[1](value), path, depth)]
        if isinstance(value, np.generic):
            return [
                tag("scalar"),
                self._describe(value.dtype, path),
                bytes(_raw(np.asarray(value))),
            ]
        try:
            array = as_numpy(value, path)
        except BackendError as error:
            if self._allow_pickle:
                return self.other(value, path, depth)
            raise SerdeError(str(error)) from error.__cause__
        if array is not None:
            return self.tensor(value, self.array(array, path, depth))
        if kind is msgpack.Timestamp or (kind is msgpack.ExtType and value.code != EXT_CODE):
            return value
        if isinstance(value, (Batch, TupleBatch)):
            return self._batch(value, path, depth)
        if isinstance(value, Mapping):
            return self._mapping(value, path, depth)
        if isinstance(value, (list, tuple)) and not is_namedtuple(value):
            return self.node(list(value) if isinstance(value, list) else tuple(value), path, depth)
        return self.other(value, path, depth)

    def items(
        self, items: list[Any], path: str, depth: int, names: Iterable[Any] | None = None
    ) -> list[Any]:
        if depth >= MAX_DEPTH:
            raise too_deep()
        as_is = self._as_is
        if as_is.issuperset(map(type, items)):
            return items
        named = enumerate(items) if names is None else zip(names, items)
        return [
            item if type(item) in as_is else self.node(item, join(path, name), depth + 1)
            for name, item in named
        ]

    def array(self, array: Array, path: str, depth: int) -> list[Any]:
        dtype, shape = array.dtype, list(array.shape)
        if len(shape) > MAX_AXES or array.nbytes > MAX_BYTES:
            raise SerdeError(
                f"{name_field(path)} has {len(shape)} axes and {array.nbytes} bytes; the limits "
                f"of one array are {MAX_AXES} and {MAX_BYTES}.\nSplit it."
            )
        if dtype.kind == "O" or (dtype.kind == "T" and not hasattr(dtype, "na_object")):
            kind = "objects" if dtype.kind == "O" else "strings"
            return [tag(kind), shape, *self.items(array.ravel().tolist(), path, depth)]
        description, data = self._describe(dtype, path), _raw(array)
        check = checksum(description, shape, data) if self._checksums else None
        return [_ARRAY, description, shape, data, check]

    def tensor(self, tensor: Any, encoded: list[Any]) -> list[Any]:
        return encoded

    def other(self, value: Any, path: str, depth: int) -> Any:
        raise self.unknown(value, path, "")

    def unknown(self, value: Any, path: str, other_way: str) -> SerdeError:
        return SerdeError(
            f"{name_field(path)} holds a {name_type(type(value))}, which serde cannot encode.\n"
            f"Teach it the type with bk.serde.register(cls, name, encode, decode){other_way}."
        )

    def _describe(self, dtype: Any, path: str) -> Any:
        try:
            return _dtypes.describe(dtype)
        except ValueError as error:
            raise SerdeError(
                f"{name_field(path)} cannot be encoded: {error}.\nStore its parts as a dict."
            ) from None

    def _mapping(self, mapping: Mapping[Any, Any], path: str, depth: int) -> Any:
        if str in self._as_is and _TEXT.issuperset(map(type, mapping)):
            return dict(zip(mapping, self.items(list(mapping.values()), path, depth, mapping)))
        # Python refuses to print a very large integer.
        names = ["?" if type(key) is int and abs(key) >> 64 else key for key in mapping]
        keys = self.items(list(mapping), path, depth, names)
        values = self.items(list(mapping.values()), path, depth, names)
        if _TEXT.issuperset(map(type, keys)):
            return dict(zip(keys, values))
        return [tag("dict"), *(part for pair in zip(keys, values) for part in pair)]

    def _batch(self, batch: Batch | TupleBatch, path: str, depth: int) -> list[Any]:
        origin: Any = batch._origin if type(batch._origin) is Origin else None
        if origin is not None:
            origin = [origin.indices.tolist(), origin.real, origin.epoch, origin.step]
        fields = dict(batch) if isinstance(batch, dict) else tuple(batch)
        return [tag("batch"), origin, self.node(fields, path, depth)]

    def _registered(self, value: Any, path: str, depth: int) -> list[Any]:
        entry = _registry.by_class[type(value)]
        try:
            encoded = entry.encode(value)
        except Exception as error:
            raise SerdeError(
                f"{name_field(path)}: the encode function of {entry.name!r} raised {error!r}."
            ) from error
        return [tag("registered"), entry.name, *self.items([encoded], path, depth, [entry.name])]


def _raw(array: Array) -> bytes | memoryview:
    if array.nbytes <= _COPIED and array.dtype.kind in "biufc":
        return np.ndarray.tobytes(array)  # A masked array's own would fill its gaps.
    if array.dtype.names:
        # Copying field by field leaves the gaps between them zero, not whatever memory held.
        array = _without_gaps(np.zeros(array.shape, array.dtype), array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _without_gaps(target: Array, source: Array) -> Array:
    if source.dtype.names:
        for name in source.dtype.names:
            _without_gaps(target[name], source[name])
    else:
        target[...] = source
    return target
