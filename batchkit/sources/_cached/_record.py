"""One sample as bytes: a serde document, followed by the raw bytes of its numeric arrays.

The arrays lie outside the document so that they can be read without being parsed or copied.
"""

from __future__ import annotations

import contextlib
import struct
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from batchkit._core._batch import Batch
from batchkit._core._tensors import Array
from batchkit._memory._arena import HEAP, round_up
from batchkit.serde import _dtypes, _registry
from batchkit.serde._decoder import Decoder, unpack
from batchkit.serde._encoder import Encoder
from batchkit.serde._format import tag

from .._tokens._ids import KINDS

_HEADER = struct.Struct("<QI")  # The document's size, and its CRC-32.
_UNIT = 8
_VIEW_BYTES = 1 << 12
_INTEGERS = frozenset({int})


class Place(NamedTuple):
    """Where a sequence of integers lies. ``kind`` is the number of its dtype in ``KINDS``."""

    offset: int
    length: int
    kind: int


class _IntegerList(NamedTuple):
    values: Array


class RecordEncoder(Encoder):
    _checksums = False

    def record(self, sample: Any) -> tuple[bytes, dict[str, Place]]:
        """The sample's bytes, and where in them its top-level sequences of integers are."""
        self._arrays: list[bytes | memoryview] = []
        self._size = 0
        self._places: dict[int, Place] = {}
        fields = {}
        if isinstance(sample, Mapping) and _is_written_as_dict(sample):
            sample = fields = {name: _compact(value) for name, value in sample.items()}
        document = self.dumps(sample)
        head = _HEADER.pack(len(document), zlib.crc32(document)) + document
        head += bytes(-len(head) % _UNIT)
        places = {}
        for name, value in fields.items():
            if type(name) is str and (place := self._places.get(id(value))):
                places[name] = place._replace(offset=len(head) + place.offset)
        return b"".join([head, *self._arrays]), places

    def node(self, value: Any, path: str, depth: int) -> Any:
        if type(value) is _IntegerList:
            return self._outside("raw list", value.values, value)
        return super().node(value, path, depth)

    def array(self, array: Array, path: str, depth: int) -> list[Any]:
        if array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc":
            return self._outside("raw", array, array)
        return super().array(array, path, depth)

    def tensor(self, tensor: Any, encoded: list[Any]) -> list[Any]:
        if encoded[0] == tag("raw"):
            self._note(tensor, *encoded[1:])
        return encoded

    def _outside(self, kind: str, array: Array, original: Any) -> list[Any]:
        offset, size = self._size, array.nbytes
        self._arrays += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data]
        self._arrays += [bytes(-size % _UNIT)]
        self._size += round_up(size, _UNIT)
        self._note(original, array.dtype.str, array.shape, offset)
        return [tag(kind), array.dtype.str, array.shape, offset]

    def _note(self, value: Any, dtype: str, shape: tuple[int, ...], offset: int) -> None:
        # Only the sample's own values are looked up, and these live as long as the sample does.
        if len(shape) == 1 and dtype in KINDS:
            self._places[id(value)] = Place(offset, shape[0], KINDS.index(dtype))


def _is_written_as_dict(mapping: Mapping[Any, Any]) -> bool:
    return not isinstance(mapping, Batch) and type(mapping) not in _registry.by_class


def _compact(value: Any) -> Any:
    """A list of integers as an array of the narrowest dtype, which is what tokenizers give."""
    if type(value) is list and _INTEGERS.issuperset(map(type, value)):
        with contextlib.suppress(OverflowError):
            values = np.array(value, np.int64)
            if values.min(initial=0) >= 0 and (largest := values.max(initial=0)) < 2**32:
                values = values.astype(np.min_scalar_type(int(largest)))
            return _IntegerList(values)
    return value


class RecordDecoder(Decoder):
    """Reads the record at ``start``. With ``views``, large top-level arrays are not copied."""

    kinds: ClassVar[dict[str, str]] = {**Decoder.kinds, "raw": "_raw", "raw list": "_raw"}

    def __init__(self, data: memoryview, start: int, *, views: bool) -> None:
        super().__init__()
        size, check = _HEADER.unpack_from(data, start)
        self._document = data[start + _HEADER.size : start + _HEADER.size + size]
        if not size or zlib.crc32(self._document) != check:
            raise ValueError("its checksum is wrong")
        self._arrays = data[start + round_up(_HEADER.size + size, _UNIT) :]
        self._views = views

    def sample(self) -> Any:
        return self.node(unpack(self._document), "", 0)

    def _raw(self, node: list[Any], path: str, depth: int) -> Any:
        kind, description, shape, offset = node
        if offset < 0:
            raise ValueError("its offset is negative")
        array: Array = np.ndarray(shape, _dtypes.parse(description), self._arrays, offset)
        if kind == "raw list":
            return array.tolist()
        stays = self._views and depth == 1 and array.nbytes >= _VIEW_BYTES
        return array if stays else HEAP.copy(array)
