"""msgpack, which may be damaged or hostile, to values."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterable
from typing import Any, ClassVar

import msgpack
import msgspec
import numpy as np

from batchkit._core._batch import Origin, with_origin
from batchkit._core._errors import BatchkitError, SerdeError, name_field
from batchkit._core._heap import keep_heap
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array
from batchkit._core._tree import ATOMS, is_json_like, join, with_real_tuples
from batchkit._memory._arena import HEAP
from batchkit.backends._batcher import Batcher

from . import _dtypes, _registry, _values
from ._format import BUILT, EXT_CODE, MAX_DEPTH, VERSION, checksum, too_deep

if _COMPILED := has_kernel("serde._kernel"):
    from ._kernel import read

_DAMAGED = "The bytes are damaged, or were not written by bk.serde.dumps."
_SAFE_RECURSION = 5000
_BYTE = np.dtype(np.uint8)
_skip = msgspec.msgpack.Decoder(msgspec.Raw).decode


class _Tag(str):
    """A value's kind, told apart from ordinary text by its type."""


_TUPLE, _TUPLE_PAYLOAD = _Tag("tuple"), bytes([VERSION]) + b"tuple"


def extension(code: int, payload: bytes) -> Any:
    return _tag(payload) if code == EXT_CODE else msgpack.ExtType(code, payload)


@functools.lru_cache(maxsize=64)
def _tag(payload: bytes) -> _Tag:
    if payload == _TUPLE_PAYLOAD:
        return _TUPLE  # The kernel knows it by its identity.
    if not 1 < len(payload) < 32 or not payload[0]:
        raise ValueError("a type tag is malformed")
    if payload[0] > VERSION:
        raise SerdeError(
            f"the bytes hold a value of format version {payload[0]}, and this batchkit reads up "
            f"to {VERSION}.\nUpgrade batchkit; if they are not from a newer one, they are damaged."
        )
    return _Tag(payload[1:].decode())


def unpack(data: Any) -> Any:
    return msgpack.unpackb(data, ext_hook=extension, strict_map_key=False)


def _check_sizes(view: memoryview) -> None:
    """Skipping builds nothing, so a size that lies is found before memory is set aside."""
    # msgspec nests as deeply as Python may, so under a raised limit it could overflow the stack.
    if sys.getrecursionlimit() <= _SAFE_RECURSION:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            _skip(view)
            return
    # msgpack tells the kinds of damage apart, but first copies the bytes.
    scan = msgpack.Unpacker(max_buffer_size=max(len(view), 1))
    scan.feed(view)
    scan.skip()
    if extra := len(view) - scan.tell():
        raise ValueError(f"{extra} bytes follow the end of the value")


class Decoder:
    """Unpacks a document, and builds the values that its tagged arrays stand for."""

    # A kind, and the method that takes its tagged array, path and depth.
    kinds: ClassVar[dict[str, str]] = {
        "array": "_array",
        "objects": "_objects",
        "strings": "_objects",
        "scalar": "_scalar",
        "int": "_int",
        "str": "_str",
        "dict": "_dict",
        "batch": "_batch",
        "registered": "_registered",
    }

    def __init__(self, batcher: Batcher | None = None) -> None:
        self._batcher = batcher

    def loads(self, data: Any) -> Any:
        try:
            view = memoryview(data)
        except TypeError:
            raise TypeError(f"loads takes bytes, not {type(data).__name__}.") from None
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        try:
            return self.decode(view)
        except msgpack.OutOfData:
            raise SerdeError(
                f"the value goes on beyond the {len(view)} bytes given.\n"
                "They are cut short, or a size in them is wrong."
            ) from None
        except (msgpack.StackError, RecursionError):
            raise too_deep() from None
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            reason = str(error) or "it is not msgpack"
            raise SerdeError(f"the value cannot be decoded: {reason}.\n{_DAMAGED}") from error

    def decode(self, view: memoryview) -> Any:
        keep_heap(len(view))
        if _COMPILED:
            try:
                return read(self, view)
            except Exception:
                pass
        return self.node(self._unpack(view), "", 0)

    def _unpack(self, view: memoryview) -> Any:
        _check_sizes(view)
        return unpack(view)

    def node(self, node: Any, path: str, depth: int) -> Any:
        if path is BUILT:
            return node
        kind = type(node)
        is_tagged = kind is list and node and type(node[0]) is _Tag
        if is_tagged and node[0] is not _TUPLE:
            return self._tagged(node, path, depth)
        if is_json_like(node, MAX_DEPTH - depth):
            return node
        if (built := with_real_tuples(node, _TUPLE, MAX_DEPTH - depth)) is not None:
            return built
        if kind is list:
            return self._tagged(node, path, depth) if is_tagged else self.items(node, path, depth)
        if kind is dict:
            if _Tag in map(type, node):
                raise ValueError("a type tag is out of place")
            return dict(zip(node, self.items(list(node.values()), path, depth, node)))
        if kind is _Tag:
            raise ValueError("a type tag is out of place")
        return node

    def items(
        self, items: list[Any], path: str, depth: int, names: Iterable[Any] | None = None
    ) -> list[Any]:
        if depth >= MAX_DEPTH:
            raise too_deep()
        if path is BUILT or ATOMS.issuperset(map(type, items)):
            return items
        named = enumerate(items) if names is None else zip(names, items)
        # Paths are kept short, or a long key above many values would be copied for each.
        return [
            item if type(item) in ATOMS else self.node(item, join(path, name)[-200:], depth + 1)
            for name, item in named
        ]

    def _tagged(self, node: list[Any], path: str, depth: int) -> Any:
        kind = node[0]
        try:
            if kind in self.kinds:
                return getattr(self, self.kinds[kind])(node, path, depth)
            if kind not in _values.BUILDERS:
                raise ValueError("this batchkit has no such kind of value; a newer one may")
            return _values.BUILDERS[kind](*self.items(node[1:], path, depth))
        except (BatchkitError, MemoryError, Warning):  # A filter may make a warning an error.
            raise
        except Exception as error:
            raise SerdeError(
                f"{name_field(path)} cannot be decoded as {kind}: {str(error)[:200]}.\n{_DAMAGED}"
            ) from error

    def _array(self, node: list[Any], path: str, depth: int) -> Any:
        _, description, shape, data, check = node
        array = _over(data, description, shape)
        if check is not None and check != checksum(description, shape, data):
            raise ValueError("its checksum is wrong")
        # As bytes, which also carries the gaps in a record.
        copy = HEAP.empty(array.shape, array.dtype)
        copy.ravel().view(_BYTE).data[:] = data
        return copy if self._batcher is None else self._batcher._wrap_leaf(copy, path)

    def _objects(self, node: list[Any], path: str, depth: int) -> Array:
        shape = _dtypes.checked_shape(node[1])
        if math.prod(shape) != len(node) - 2:
            raise ValueError(f"its shape is {shape}, but it holds {len(node) - 2} values")
        # What an object array holds stays on the host with it.
        batcher, self._batcher = self._batcher, None
        try:
            items = self.items(node[2:], path, depth)
        finally:
            self._batcher = batcher
        if node[0] == "objects":
            return np.fromiter(items, object, len(items)).reshape(shape)
        if not all(type(item) is str for item in items):
            raise ValueError("it holds more than strings")
        # numpy 1 has no dtype for strings of any length.
        return np.array(items, "T" if hasattr(np, "strings") else object).reshape(shape)

    def _scalar(self, node: list[Any], path: str, depth: int) -> Any:
        _, description, data = node
        return _over(data, description, []).copy()[()]

    def _int(self, node: list[Any], path: str, depth: int) -> int:
        _, data = node
        return int.from_bytes(_values.exactly(bytes, data), "big", signed=True)

    def _str(self, node: list[Any], path: str, depth: int) -> str:
        _, data = node
        return bytes.decode(_values.exactly(bytes, data), errors="surrogatepass")

    def _dict(self, node: list[Any], path: str, depth: int) -> dict[Any, Any]:
        keys = _values.checked_keys(self.items(node[1::2], path, depth))
        names = (key if type(key) in (str, int) else "?" for key in node[1::2])
        return dict(zip(keys, self.items(node[2::2], path, depth, names), strict=True))

    def _batch(self, node: list[Any], path: str, depth: int) -> Any:
        _, origin, fields = node
        if origin is not None:
            indices, real, *when = origin
            whole = set(map(type, [*indices, real, *(n for n in when if n is not None)])) == {int}
            if type(indices) is not list or not whole or not 0 <= real <= len(indices):
                raise ValueError("its rows are malformed")
            origin = Origin(np.array(indices, np.int64), real, *when)
        fields = self.node(fields, path, depth)
        if type(fields) not in (dict, tuple):
            raise ValueError("its fields are malformed")
        return with_origin(fields, origin)

    def _registered(self, node: list[Any], path: str, depth: int) -> Any:
        _, name, encoded = node
        if name not in _registry.by_name:
            raise SerdeError(
                f"{name_field(path)} is of the type {name!r:.200}, which is not registered here.\n"
                "Call bk.serde.register for it first."
            )
        (value,) = self.items([encoded], path, depth, [name])
        try:
            return _registry.by_name[name].decode(value)
        except Exception as error:
            raise SerdeError(
                f"{name_field(path)}: the decode function of {name!r} raised {error!r}."
            ) from error


def _over(data: Any, description: Any, shape: Any) -> Array:
    dtype, sizes = _dtypes.parse(description), _dtypes.checked_shape(shape)
    if type(data) is not bytes or math.prod(sizes) * dtype.itemsize != len(data):
        raise ValueError(f"its data does not have the size of {dtype} in the shape {sizes}")
    return np.frombuffer(data, dtype).reshape(sizes)
