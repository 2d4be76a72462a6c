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

    A type that is neither [built in](serde.md#the-format) nor registered is a ``SerdeError``.
    """
    return Encoder().dumps(value)


def loads(data: bytes | bytearray | memoryview, backend: str | Batcher | None = None) -> Any:
    """Decode what ``dumps`` wrote, with arrays as ``backend``'s tensors.

    It builds only built-in and registered types, and never imports or runs what the bytes name.
    """
    notice_frameworks()
    return Decoder(resolve(backend)).loads(data)
