"""``dumps`` and ``loads``."""

from __future__ import annotations

from typing import Any

from batchkit._core._tensors import notice_frameworks
from batchkit.backends._batcher import Batcher
from batchkit.backends._choice import resolve

from ._decoder import Decoder
from ._encoder import Encoder


def dumps(value: Any) -> bytes:
    """Encode a value as one msgpack document, the same whichever framework held its arrays.

    A type that is neither [built in](contributing/formats.md#serde) nor registered is a
    ``SerdeError``, and so is a numpy record that holds objects or has titles. Other mappings, and
    subclasses of list and tuple, come back as plain dicts, lists and tuples.

    A value that appears twice is written twice, and one that contains itself is refused. The limits
    are 100 levels of nesting, 8 levels of records within records, 32 axes of an array, and 2**32 -
    1 bytes or items in one array, string, list or dict.
    """
    return Encoder().dumps(value)


def loads(data: bytes | bytearray | memoryview, backend: str | Batcher | None = None) -> Any:
    """Decode what ``dumps`` wrote, with arrays as ``backend``'s tensors.

    It builds only built-in and registered types, and never imports or runs what the bytes name.

    A document that is cut or malformed is a ``SerdeError``, and so is a changed array. Only arrays
    have a checksum, so store a hash beside the document if you need to cover every byte.

    The arrays share no memory with the bytes. pandas and ``ml_dtypes`` are imported when their
    values are met. A known time zone loads as a ``ZoneInfo``, and any other as a fixed offset.
    numpy 1 loads a ``StringDType`` array as objects.

    Every size is checked against the bytes that are there, so the memory needed is proportional to
    the input. That is about twice the input for arrays, and 150 times for nothing but empty dicts,
    so bound the length of what you accept. Python takes quadratic time over keys with equal hashes,
    so a dict or a set may have at most 1,024 of them. For the same reason, an integer in such a key
    may have at most 64 KiB if a ``Decimal`` has the same hash.
    """
    notice_frameworks()
    return Decoder(resolve(backend)).loads(data)
