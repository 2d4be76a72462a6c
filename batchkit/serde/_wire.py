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

from . import _alike, _dtypes
from ._classes import Classes, ClassList, is_importable
from ._decoder import Decoder, extension
from ._encoder import Encoder
from ._format import tag

_IN_SLOT = tag("slot")
_REMEMBERED_LAYOUTS = 256
_TEXT, _BYTES = frozenset({str}), frozenset({bytes})
_MANY_BYTES = 1 << 15
_MANY_VALUES, _COLUMN_DEPTH = 8, 8
# Faster than msgpack's, but it would turn msgpack's timestamps into datetimes.
_unpack = msgspec.msgpack.Decoder(ext_hook=lambda code, data: extension(code, bytes(data))).decode
# A memmap arrives as an array, which computes the same.
_KEEP_THEIR_CLASS = frozenset({dict, list, tuple, Batch, TupleBatch, np.ndarray, np.memmap})
_AS_STORED = ATOMS | {dict, tuple, np.ndarray}
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]


class WireEncoder(Encoder):
    """Leaves arrays in ``slot``, while there is one, and writes their offsets."""

    _checksums = False
    _packs_byte_lists = False

    def __init__(self, classes: Classes | ClassList, *, allow_pickle: bool) -> None:
        super().__init__()
        self.slot: Slot | None = None
        self._classes = classes
        self._allow_pickle = allow_pickle
        # Saved states hold digests of such an encoder's bytes, which nothing decodes.
        self._is_digested = isinstance(classes, ClassList) and not allow_pickle
        self._headers: dict[tuple[Any, ...], bytes] = {}
        self._open: list[int] = []  # The ids of the objects whose state is being written.

    def dumps_batch(self, batch: Any) -> bytes:
        """As ``dumps``. A flat batch whose arrays are laid out as before gets the same bytes."""
        keys = layout = None
        if self.slot is not None and type(batch) is tuple:
            layout = self.slot.layout(batch)
        # Keys other than text can be equal without being the same, as 1 and True are.
        elif self.slot is not None and type(batch) is dict and _TEXT.issuperset(map(type, batch)):
            keys, layout = tuple(batch), self.slot.layout(batch.values())
        if layout is None or subclasses:
            return self.dumps(batch)
        header = self._headers.get((keys, layout))
        if header is None:
            if len(self._headers) >= _REMEMBERED_LAYOUTS:
                self._headers.clear()
            header = self._headers[keys, layout] = self.dumps(batch)
        return header

    def node(self, value: Any, path: str, depth: int) -> Any:
        if type(value) in _AS_STORED:
            return Encoder.node(self, value, path, depth)
        if type(value) is Entries:
            return [tag("entries"), self.node(list(value), path, depth)]
        is_container = self._open and isinstance(value, (Mapping, list, tuple, np.ndarray))
        if is_container and type(value) not in _KEEP_THEIR_CLASS:
            return self.other(value, path, depth)  # The object's methods may rely on that class.
        is_column = self.slot is not None and type(value) is list
        if is_column and _BYTES.issuperset(map(type, value)):
            ends = list(itertools.accumulate(map(len, value), initial=0))
            if ends[-1] >= _MANY_BYTES:
                return self._in_slot(value, ends)
        if type(value) is msgpack.Timestamp and not self._is_digested:
            return [tag("timestamp"), value.seconds, value.nanoseconds]
        # With a ClassList, the bytes are digested or kept.
        is_long = type(value) is list and len(value) >= _MANY_VALUES and depth < _COLUMN_DEPTH
        if is_long and isinstance(self._classes, Classes) and (found := _alike.apart(value)):
            return [tag("alike"), *found[:2], self.node(found[2], path, depth + 1)]
        return super().node(value, path, depth)

    def _in_slot(self, values: list[bytes], ends: list[int]) -> list[Any]:
        """Such as undecoded files. Inside the message, they would be copied several times over."""
        assert self.slot is not None
        array = self.slot.empty((ends[-1],), np.dtype(np.uint8))
        with array.data as memory:
            for value, (start, stop) in zip(values, itertools.pairwise(ends)):
                memory[start:stop] = value
        return [tag("bytes"), self.slot.place(array), ends]

    def array(self, array: Array, path: str, depth: int) -> list[Any]:
        dtype = array.dtype
        if self.slot is None or dtype.hasobject or not array.size:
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
        "bytes": "_bytes",
        "entries": "_entries",
        "alike": "_alike",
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
        return self._built(_unpack(data), base, _always if copy else _never)

    def read_batch(self, header: bytes, base: Array, *, copy: bool) -> Any:
        """As ``read``, but small fields are copied, and a flat batch's header is parsed once."""
        copies = _always if copy else is_small
        layout = self._layouts.get(header)
        if layout is None:
            tree = _unpack(header)
            keys = list(tree) if type(tree) is dict else None
            fields = list(tree.values()) if keys else tree[1:] if _is_a("tuple", tree) else None
            if not fields or not all(_is_a("slot", field) for field in fields):
                return self._built(tree, base, copies)
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            _, descriptions, shapes, offsets = zip(*fields)
            dtypes = [_dtypes.parse(description) for description in descriptions]
            small = small_fields(shapes, dtypes)
            layout = self._layouts[header] = keys, shapes, dtypes, offsets, small
        keys, shapes, dtypes, offsets, small = layout
        arrays = list(map(view, shapes, dtypes, itertools.repeat(base), offsets))
        for at in range(len(arrays)) if copy else small:
            arrays[at] = HEAP.copy(arrays[at])
        return tuple(arrays) if keys is None else dict(zip(keys, arrays))

    def _built(self, tree: Any, base: Array | None, copies: Callable[[int, int], bool]) -> Any:
        self._base, self._copies = base, copies
        try:
            return self.node(tree, "", 0)
        finally:
            self._base = None

    def _slot(self, node: list[Any], path: str, depth: int) -> Array:
        _, description, shape, offset = node
        base = self._base
        assert base is not None
        array = view(shape, _dtypes.parse(description), base, offset)
        return HEAP.copy(array) if self._copies(array.nbytes, base.size) else array

    def _bytes(self, node: list[Any], path: str, depth: int) -> list[bytes]:
        _, offset, ends = node
        assert self._base is not None
        with self._base[offset:].data as memory:
            return [bytes(memory[start:stop]) for start, stop in itertools.pairwise(ends)]

    def _alike(self, node: list[Any], path: str, depth: int) -> list[Any]:
        _, kind, data, values = node
        return _alike.TOGETHER[kind](data, self.node(values, path, depth + 1))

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


def _is_a(kind: str, node: Any) -> bool:
    # A list of strings may start with the same word; its first item is then a plain str.
    return type(node) is list and node[:1] == [kind] and type(node[0]) is not str


def _always(nbytes: int, slot_bytes: int) -> bool:
    return True


def _never(nbytes: int, slot_bytes: int) -> bool:
    return False
