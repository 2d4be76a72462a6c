"""Reading a stream a block at a time."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from batchkit._core._dtypes import is_numeric
from batchkit._core._errors import BatchkitError
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array, as_numpy
from batchkit._core._tree import held_values
from batchkit._random._global import OwnGlobals
from batchkit._random._held import Held
from batchkit._random._rng import derive_key

from .._identity._survey import digest
from ._pull import Sink

if TYPE_CHECKING or not has_kernel("sources._streams._pull_kernel"):
    from ._pull import Pull
else:
    from ._pull_kernel import Pull

__all__ = ["Pull", "Sink", "StreamReader"]

_DIGESTED = 256  # About how many values of a field, and how many fields, go into a digest.


class StreamReader(Pull):
    """One pass over a stream, under global generators of its own, with digests of a few rows."""

    def __init__(
        self,
        open_stream: Callable[[], Iterator[Any]],
        key: tuple[int | str, ...],
        suffix: str = "",
        held: Held | None = None,
    ) -> None:
        super().__init__(open_stream, (*key, "stream"), suffix)
        self.setting = OwnGlobals(derive_key(*self._key), resumes=True, held=held)
        self.digests: dict[int, str] = {}

    def read(self, start: int, stop: int, wanted: range) -> list[Any]:
        """Move on to ``stop``, and give copies of the rows from ``start`` that are ``wanted``."""
        samples: list[Any] = []
        self.feed(start, stop, wanted, samples)
        return samples

    def take_digests(self) -> dict[int, str]:
        """The digests of a few of the rows that were read or skipped since the last call."""
        digests, self.digests = self.digests, {}
        return digests

    def _note(self, position: int, sample: Any) -> int:
        fields = held_values(sample) if isinstance(sample, Mapping) else sample
        # Field by field, so that one which has no digest, such as a picture, hides no other.
        parts = fields[:_DIGESTED] if isinstance(fields, (list, tuple)) else [fields]
        self.digests[position] = f"{zlib.crc32(b''.join(map(_excerpt, parts))):08x}"
        return 2 * position or 1


def _excerpt(value: Any) -> bytes:
    """A few bytes that are the same for the same value in any process, and cheap at any size."""
    if value is None or type(value) is float or (type(value) is int and value.bit_length() < 64):
        # As `digest` gives it, whose encoder takes longer to make than a span of rows to read.
        return hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=8).hexdigest().encode()
    if isinstance(value, str):
        value = value[:: len(value) // _DIGESTED or 1].encode(errors="replace")
    if isinstance(value, bytes):
        return value[:: len(value) // _DIGESTED or 1]
    try:
        array = as_numpy(value, "")
    except BatchkitError:
        return b""
    if array is None or not is_numeric(array.dtype) or array.dtype.char in "gG":
        return digest(value).encode()
    excerpt: Array = array.flat[:: array.size // _DIGESTED or 1]
    return excerpt.tobytes()
