"""Several streams as one."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from batchkit._core._checks import whole_number

from .._epochs import pass_epoch
from .._tables._columns import as_columns

_T = TypeVar("_T")


def take_turns(streams: Iterator[Iterator[_T]], at_once: int) -> Iterator[_T]:
    """One item of each open stream in turn. The next stream takes the turn of one that ends."""
    turns = collections.deque(itertools.islice(streams, at_once))
    while turns:
        try:
            item = next(turns[0])
        except StopIteration:
            turns.popleft()
            turns.extendleft(itertools.islice(streams, 1))
        else:
            turns.rotate(-1)
            yield item


class Interleave:
    """One row of each stream in turn, until all have ended.

    A stream is an iterable, or a function that returns one. A loader reads them in its workers,
    each stream in one worker, and the order does not depend on those. With ``at_once``, only that
    many are open at a time, and one that ends is replaced by the next in the list.

    >>> import batchkit as bk
    >>> list(bk.sources.Interleave([range(3), lambda: iter([10, 11])]))
    [0, 10, 1, 11, 2]
    """

    def __init__(
        self,
        streams: Iterable[Iterable[Any] | Callable[[], Iterable[Any]]],
        *,
        at_once: int | None = None,
    ) -> None:
        self._streams = list(streams)
        for number, stream in enumerate(self._streams):
            if not is_readable(stream):
                raise TypeError(
                    f"stream {number} of Interleave is {stream!r:.200}, not an iterable of rows or "
                    "a function that returns one.\nTo read a file, use bk.sources.JsonLines(path)."
                )
        count = len(self._streams)
        self._at_once = (
            count if at_once is None else min(whole_number("at_once", at_once, 1), count)
        )

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the streams that take one."""
        for stream in self._streams:
            pass_epoch(stream, epoch)

    def __iter__(self) -> Iterator[Any]:
        return take_turns(map(self._open, range(len(self._streams))), self._at_once)

    def __repr__(self) -> str:
        return f"Interleave(streams={len(self._streams)}, at_once={self._at_once})"

    def _open(self, number: int) -> Iterator[Any]:
        stream: Any = self._streams[number]
        if callable(stream) and not isinstance(stream, Iterable):
            stream = stream()
        return iter(as_rows(stream))


def is_readable(stream: Any) -> bool:
    gives_rows = callable(stream) or hasattr(stream, "__getitem__") or isinstance(stream, Iterable)
    return gives_rows and not isinstance(stream, (str, bytes))


def as_rows(stream: Any) -> Iterable[Any]:
    """Iterating over columns would give their names."""
    columns = as_columns(stream)
    rows: Iterable[Any] = stream if columns is None else columns
    return rows


def is_one_shot(stream: Any) -> bool:
    """Whether reading a stream uses it up, as it does a generator."""
    if isinstance(stream, Interleave):
        return any(map(is_one_shot, stream._streams))
    if not isinstance(stream, Iterator):
        return False
    # An __iter__ that does more than return self is taken to start the stream over.
    code = getattr(type(stream).__iter__, "__code__", None)
    return code is None or code.co_code == Iterator.__iter__.__code__.co_code
