"""Reading a stream a block at a time."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from batchkit._core import _pulse
from batchkit._core._dtypes import is_numeric
from batchkit._core._errors import BatchkitError
from batchkit._core._tensors import Array, as_numpy
from batchkit._core._tree import held_values
from batchkit._random._global import OwnGlobals, this_thread
from batchkit._random._held import Held
from batchkit._random._rng import derive_key

from .._identity._survey import digest
from .._rows._row_context import RowContext, loops, row_failure

_SKIPPED_AT_ONCE = 4096
_DIGESTED = 256  # About how many values of a field, and how many fields, go into a digest.
_POSITIONS = range(2**62)
Sink: TypeAlias = loops.Sink


class StreamReader:
    """One pass over a stream, under global generators of its own.

    Once ``ended``, ``error`` is what ended it, if anything did.
    """

    def __init__(
        self,
        open_stream: Callable[[], Iterator[Any]],
        key: tuple[int | str, ...],
        suffix: str = "",
        held: Held | None = None,
    ) -> None:
        self.position, self.ended = 0, False
        self.error: BatchkitError | None = None
        self._open = open_stream
        self._key = (*key, "stream")
        self._suffix = suffix
        self._context = RowContext(self._key, _POSITIONS, _POSITIONS)
        self._iterator: Iterator[Any] | None = None
        self._globals: OwnGlobals | None = OwnGlobals(
            derive_key(*self._key), resumes=True, held=held
        )
        self.digests: dict[int, str] = {}

    def read(self, start: int, stop: int, wanted: range) -> list[Any]:
        """Move on to ``stop``, and give copies of the rows from ``start`` that are ``wanted``."""
        samples: list[Any] = []
        self.feed(start, stop, wanted, samples)
        return samples

    def feed(self, start: int, stop: int, wanted: range, add: Sink) -> None:
        """As ``read``, but each row goes to ``add``."""
        while self.position < start and not self.ended:
            skipped = range(self.position, min(start, self.position + _SKIPPED_AT_ONCE))
            is_timed = _pulse.listener is not None or this_thread.in_pool  # Only a worker is.
            self._advance(skipped.stop, skipped if is_timed else range(0), lambda _: _pulse.beat())
        if not self.ended:
            self._advance(stop, wanted, add)

    def take_digests(self) -> dict[int, str]:
        """The digests of a few of the rows that were read or skipped since the last call."""
        digests, self.digests = self.digests, {}
        return digests

    def _advance(self, stop: int, wanted: range, add: Sink) -> None:
        assert self._globals is not None
        with self._globals, self._context as context:
            context.generators.clear()
            context.at = self.position
            try:
                if self._iterator is None:
                    self._iterator = self._open()
                ended = context.pull(self._iterator, stop, wanted, add, self._note)
            except Exception as error:
                doing = f"reading row {context.at}{self._suffix or ' of the stream'}"
                ended, self.error = True, row_failure(error, doing, context.at)
        self.position = context.at
        if ended:
            self.ended, self._iterator, self._globals = True, None, None

    def _note(self, position: int, sample: Any) -> None:
        fields = held_values(sample) if isinstance(sample, Mapping) else sample
        # Field by field, so that one which has no digest, such as a picture, hides no other.
        parts = fields[:_DIGESTED] if isinstance(fields, (list, tuple)) else [fields]
        self.digests[position] = f"{zlib.crc32(b''.join(map(_excerpt, parts))):08x}"


def _excerpt(value: Any) -> bytes:
    """A few bytes that are the same for the same value in any process, and cheap at any size."""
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
