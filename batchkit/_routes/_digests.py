"""Noticing that a stream gives other rows when it is read again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchkit._core._errors import StateError
from batchkit._order._position import count_in, malformed

from ._marks import Mark

_SAVED_STREAMS = 4
_SAVED = 8
_CYCLES = 1024


class Digests:
    """The digests of a few rows of each stream, by cycle, stream and position."""

    def __init__(self) -> None:
        self._known: dict[int, dict[int, dict[int, str]]] = {}

    def begin(self, cycle: int, *, skips: bool) -> None:
        """A stream is opened. Unless rows are skipped in it, it may differ from the last time."""
        if not skips:
            self._known.pop(cycle, None)

    def note(self, cycle: int, stream: int, found: Mapping[int, str], name: str) -> None:
        """Remember digests that were just taken, and raise if they are not what they were."""
        if cycle not in self._known and len(self._known) >= _CYCLES:
            del self._known[next(iter(self._known))]
        known = self._known.setdefault(cycle, {}).setdefault(stream, {})
        changed = [row for row, digest in found.items() if known.get(row, digest) != digest]
        if changed:
            raise StateError(
                f"row {min(changed)} of {name} is not what it was when it was first read. The "
                "loader finds its place in a stream by counting rows, so rows would be lost or "
                "repeated.\nLet the stream draw from bk.rng(), or from a generator that it keeps "
                "as an attribute; the loader seeds both. If its rows are in the same order and "
                "only noise in them differs, set state['source'] = None before load_state_dict."
            )
        known.update(found)

    def ended(self, cycle: int, stream: int) -> None:
        if stream >= _SAVED_STREAMS:
            self._known.get(cycle, {}).pop(stream, None)

    def before(self, mark: Mark, at_once: int) -> list[list[Any]]:
        """The digests for a state. Only rows before ``mark`` count, so workers cannot change it."""
        streams = self._known.get(mark.cycle, {})
        found = [
            [stream, row, digest]
            for stream in range(min(at_once, _SAVED_STREAMS))
            for row, digest in streams.get(stream, {}).items()
            if row * at_once + stream <= mark.start
        ]
        found.sort(key=lambda entry: entry[1::-1])
        half = _SAVED // 2
        return found if len(found) <= _SAVED else found[:half] + found[-half:]

    def load(self, cycle: int, saved: Any) -> None:
        streams: dict[int, dict[int, str]] = {}
        for entry in saved if isinstance(saved, (list, tuple)) else [saved] * (saved is not None):
            if not (isinstance(entry, (list, tuple)) and len(entry) == 3 and type(entry[2]) is str):
                raise malformed("its digest is malformed")
            stream, row = (count_in("digest", number) for number in entry[:2])
            streams.setdefault(stream, {})[row] = entry[2]
        self._known = {cycle: streams}
