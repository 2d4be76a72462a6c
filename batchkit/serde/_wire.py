"""The codec between a loader and its own workers, which trust each other.

It extends the public format with kinds that are never stored: arrays as offsets into a slot, and
classes by reference. Saved states hold digests of these bytes, so existing kinds must not change.
"""

from __future__ import annotations

import copyreg
import enum
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import msgpack
import msgspec
import numpy as np

from batchkit._core._batch import Batch, TupleBatch
from batchkit._core._entries import Entries
from batchkit._core._errors import SerdeError, name_field, name_type
from batchkit._core._subclasses import Subclass, remember, subclass_of, subclasses
from batchkit._core._tensors import Array, framework_of_class, owner
from batchkit._core._tree import ATOMS, children, is_dataclass, is_namedtuple, make_dataclass
from batchkit._memory._arena import HEAP, is_small, small_fields, view
from batchkit._memory._shared import Slot

from . import _dtypes
from ._classes import Classes, ClassList, is_importable
from ._decoder import Decoder, extension
from ._encoder import Encoder
from ._format import MAX_BYTES, tag

_IN_SLOT = tag("slot")
_REMEMBERED_LAYOUTS = 256
_TEXT = frozenset({str})
_SMALL = 2048  # Bytes. Only larger arrays are worth a place of their own in a slot.
# Faster than msgpack's, but it would turn msgpack's timestamps into datetimes.
_unpack = msgspec.msgpack.Decoder(ext_hook=lambda code, data: extension(code, bytes(data))).decode
# A memmap arrives as an array, which computes the same.
_KEEP_THEIR_CLASS = frozenset({dict, list, tuple, Batch, TupleBatch, np.ndarray, np.memmap})
_AS_STORED = ATOMS | {dict, list, tuple, np.ndarray}
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]


class WireEncoder(Encoder):
    """Leaves large arrays in ``slot``, while there is one, and writes their offsets."""

    _checksums = False

    def __init__(self, classes: Classes | ClassList, *, allow_pickle: bool) -> None:
        super().__init__()
        self.slot: Slot | None = None
        self._classes = classes
        self._allow_pickle = allow_pickle
        # Saved states hold digests of such an encoder's bytes, which nothing decodes.
        self._is_digested = isinstance(classes, ClassList) and not allow_pickle
        self._headers: dict[tuple[Any, ...], bytes] = {}
        self._open: list[int] = []  # The ids of the objects whose state is being written.

    @property
    def _inline_bytes(self) -> int:
        return MAX_BYTES if self.slot is None else _SMALL

    def layout(self, batch: Any) -> bytes | None:
        """Where a flat batch lies, if all its arrays were made in the slot."""
        keys = layout = None
        if self.slot is not None and type(batch) is tuple:
            layout = self.slot.layout(batch)
        # Keys other than text can be equal without being the same, as 1 and True are.
        elif self.slot is not None and type(batch) is dict and _TEXT.issuperset(map(type, batch)):
            keys, layout = tuple(batch), self.slot.layout(batch.values())
        if not layout or subclasses:
            return None
        header = self._headers.get((keys, layout))
        if header is None:
            offsets, dtypes, shapes = zip(*layout)
            if len(set(offsets)) < len(offsets):  # Each field must have memory of its own.
                return None
            if len(self._headers) >= _REMEMBERED_LAYOUTS:
                self._headers.clear()
            described = list(map(self._describe, dtypes, keys or map(str, itertools.count())))
            header = self._headers[keys, layout] = self.dumps([keys, shapes, described, offsets])
        return header

    def node(self, value: Any, path: str, depth: int) -> Any:
        if type(value) in _AS_STORED:
            return Encoder.node(self, value, path, depth)
        if type(value) is Entries:
            return [tag("entries"), self.node(list(value), path, depth)]
        is_container = self._open and isinstance(value, (Mapping, list, tuple, np.ndarray))
        if is_container and type(value) not in _KEEP_THEIR_CLASS:
            return self.other(value, path, depth)  # The object's methods may rely on that class.
        if type(value) is msgpack.Timestamp and not self._is_digested:
            return [tag("timestamp"), value.seconds, value.nanoseconds]
        return super().node(value, path, depth)

    def array(self, array: Array, path: str, depth: int) -> list[Any]:
        dtype = array.dtype
        if self.slot is None or dtype.hasobject or array.nbytes <= _SMALL:
            encoded = super().array(array, path, depth)
        else:
            encoded = [_IN_SLOT, self._describe(dtype, path), array.shape, self.slot.place(array)]
        if id(array) not in subclasses:
            return encoded
        return self._with_subclass(subclasses[id(array)], encoded, path)

    def _with_subclass(self, subclass: Subclass, encoded: list[Any], path: str) -> list[Any]:
        attributes = self.node(subclass.attributes, path, 0)
        return [tag("subclass"), self._classes.refer(subclass.cls), attributes, encoded]

    def tensor(self, tensor: Any, encoded: list[Any]) -> list[Any]:
        # User code at the other end must get what it would get without workers.
        framework: Any = owner(tensor)
        if isinstance(tensor, np.ndarray):
            return encoded
        if not self._is_digested and (subclass := subclass_of(tensor)) is not None:
            encoded = self._with_subclass(subclass, encoded, "")
        return [tag("tensor"), self._classes.refer(type(framework)), encoded]

    def other(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, enum.Enum):
            parts = self.items([value.value], path, depth)
            return [tag("enum"), self._classes.refer(type(value)), *parts]
        if is_namedtuple(value) or is_dataclass(value):
            # A dataclass may have attributes beyond its fields.
            state = {**getattr(value, "__dict__", {}), **(children(value) or {})}
            return [tag("record"), self._classes.refer(type(value)), self.node(state, path, depth)]
        if not self._allow_pickle:
            # Digests in saved states leave such objects out.
            if isinstance(self._classes, Classes) and (node := self._object(value, path, depth)):
                return node
            other_way = (
                ", or for workers on this machine, pass pool=bk.Processes(allow_pickle=True)"
            )
            raise self.unknown(value, path, other_way)
        try:
            return [tag("pickle"), *self._pickled(value)]
        except Exception as error:
            raise SerdeError(
                f"{name_field(path)} holds a {name_type(type(value))}, which cannot be pickled "
                f"({error}).\nLeave it out with bk.Drop(), or use bk.serde.register."
            ) from error

    def _object(self, value: Any, path: str, depth: int) -> list[Any] | None:
        """An object as its class and its state, if that is all that ``copy`` would take of it."""
        value = _with_alpha_in_info(value)
        cls = type(value)
        # A bare object() is a marker, of which a copy would be another one.
        if cls is object or id(value) in self._open or cls in copyreg.dispatch_table:
            return None
        try:
            reduced: Any = value.__reduce_ex__(2)
            make, arguments, *rest = reduced
        except Exception:
            return None
        state, *items = rest or [None]
        is_new = make is _NEW and arguments[0] is cls
        if not (is_new or make is cls) or any(part is not None for part in items):
            return None
        self._open.append(id(value))
        try:
            parts = [self.node(part, path, depth + 1) for part in (arguments[is_new:], state)]
        finally:
            self._open.pop()
        return [tag("object"), self._classes.refer(cls), is_new, *parts]

    def _pickled(self, value: Any) -> tuple[bytes, list[Any]]:
        import cloudpickle

        references: list[Any] = []
        classes = self._classes

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, type) or is_importable(part):
                    return None
                references.append(classes.refer(part))
                return len(references) - 1

        file = io.BytesIO()
        Pickler(file).dump(value)
        return file.getvalue(), references


class WireDecoder(Decoder):
    """Reads what ``WireEncoder`` wrote."""

    kinds: ClassVar[dict[str, str]] = {
        **Decoder.kinds,
        "slot": "_slot",
        "entries": "_entries",
        "tensor": "_tensor",
        "subclass": "_subclass",
        "enum": "_enum",
        "timestamp": "_timestamp",
        "record": "_record",
        "object": "_object",
        "pickle": "_pickle",
    }

    def __init__(self, classes: Classes | ClassList) -> None:
        super().__init__()
        self._classes = classes
        self._base: Array | None = None
        self._copies: Callable[[int, int], bool] = _never
        self._layouts: dict[bytes, tuple[Any, ...]] = {}

    def read(self, data: Any, base: Array | None = None, *, copy: bool = False) -> Any:
        """The value, with its arrays over ``base``, the used part of a slot, or copied from it."""
        return self._read(data, base, _always if copy else _never)

    def read_batch(self, data: Any, base: Array | None, *, copy: bool) -> Any:
        """As ``read``, but small fields are copied."""
        return self._read(data, base, _always if copy else is_small)

    def read_layout(self, header: bytes, base: Array, *, copy: bool) -> Any:
        """As ``read_batch``, for what ``WireEncoder.layout`` gave. Each is parsed once."""
        layout = self._layouts.get(header)
        if layout is None:
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            keys, shapes, descriptions, offsets = self.read(header)
            dtypes = list(map(_dtypes.parse, descriptions))
            small = small_fields(shapes, dtypes)
            layout = self._layouts[header] = keys, shapes, dtypes, offsets, small
        keys, shapes, dtypes, offsets, small = layout
        arrays = list(map(view, shapes, dtypes, itertools.repeat(base), offsets))
        for at in range(len(arrays)) if copy else small:
            arrays[at] = HEAP.copy(arrays[at])
        return tuple(arrays) if keys is None else dict(zip(keys, arrays))

    def _read(self, data: Any, base: Array | None, copies: Callable[[int, int], bool]) -> Any:
        self._base, self._copies = base, copies
        try:
            return self.decode(memoryview(data))
        finally:
            self._base = None

    def _unpack(self, view: memoryview) -> Any:
        return _unpack(view)

    def _slot(self, node: list[Any], path: str, depth: int) -> Array:
        _, description, shape, offset = node
        base = self._base
        assert base is not None
        array = view(shape, _dtypes.parse(description), base, offset)
        return HEAP.copy(array) if self._copies(array.nbytes, base.size) else array

    def _entries(self, node: list[Any], path: str, depth: int) -> Entries:
        return Entries(self.node(node[1], path, depth))

    def _tensor(self, node: list[Any], path: str, depth: int) -> Any:
        batcher = framework_of_class(self._classes.find(node[1]))
        return batcher._wrap_leaf(self.node(node[2], path, depth), path)

    def _subclass(self, node: list[Any], path: str, depth: int) -> Array:
        _, cls, attributes, array = node
        subclass = Subclass(self._classes.find(cls), self.node(attributes, path, depth))
        return remember(self.node(array, path, depth), subclass)

    def _enum(self, node: list[Any], path: str, depth: int) -> Any:
        return self._classes.find(node[1])(*self.items(node[2:], path, depth))

    def _timestamp(self, node: list[Any], path: str, depth: int) -> Any:
        return msgpack.Timestamp(*node[1:])

    def _record(self, node: list[Any], path: str, depth: int) -> Any:
        cls: Any = self._classes.find(node[1])
        state = self.node(node[2], path, depth)
        if issubclass(cls, tuple):
            return tuple.__new__(cls, [state[name] for name in cls._fields])
        return make_dataclass(cls, state.items())

    def _object(self, node: list[Any], path: str, depth: int) -> Any:
        cls: Any = self._classes.find(node[1])
        arguments, state = (self.node(part, path, depth) for part in node[3:])
        made = _NEW(cls, *arguments) if node[2] else cls(*arguments)
        if state is not None and hasattr(cls, "__setstate__"):
            made.__setstate__(state)
        elif state is not None:
            attributes, slots = state if type(state) is tuple else (state, {})
            if attributes:
                vars(made).update(attributes)
            for name, value in slots.items():
                setattr(made, name, value)
        return made

    def _pickle(self, node: list[Any], path: str, depth: int) -> Any:
        classes = [self._classes.find(reference) for reference in node[2]]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> type:
                return classes[number]

        return Unpickler(io.BytesIO(node[1])).load()


def _with_alpha_in_info(value: Any) -> Any:
    """A PIL image's state lacks the alpha of its palette, so that goes where a PNG file has it."""
    picture = getattr(sys.modules.get("PIL.Image"), "Image", ())
    if not isinstance(value, picture) or getattr(value.palette, "mode", None) != "RGBA":
        return value
    twin = value.copy()
    twin.info.setdefault("transparency", bytes(value.getpalette("RGBA")[3::4]))
    return twin


def _always(nbytes: int, slot_bytes: int) -> bool:
    return True


def _never(nbytes: int, slot_bytes: int) -> bool:
    return False
