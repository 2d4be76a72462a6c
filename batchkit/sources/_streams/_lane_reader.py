"""One stream of ``Streams`` in one cycle: the setting in which it is read, and its checksums."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._torch_worker import as_torch_worker
from batchkit._core._tree import UNCHANGING
from batchkit._random._global import OwnGlobals
from batchkit._random._held import Held
from batchkit._random._rng import derive_key
from batchkit._random._row_checksum import checksum

from ._corpora import Corpora, Corpus, Deal
from ._dataset_shards import (
    check_ranks,
    check_splits,
    epoch_for,
    epochs_as_formerly,
    is_dataset,
    one_shard,
    rows_of,
)
from ._interleave import as_rows
from ._stream_copies import own_copy
from ._stream_reader import Pull, Sink

OPENING_ROWS = 17  # By so many rows, lanes that repeat each other are found out.
_CHECKED_EVERY = 128  # Rows. A checksum of each would take as long as reading it.
# A dict whose only field has no checksum cancels that of all earlier rows, and leaves this.
_BLIND = checksum({"": None})
_NO_ROW = object()
_PLAIN = UNCHANGING | {np.ndarray}
_Worker: TypeAlias = tuple[int, int, int, Any, set[str] | None]  # For `as_torch_worker`.


class _Setting(OwnGlobals):
    """A stream's global generators and torch's worker info. Only the outermost ``with`` acts."""

    def __init__(self, key: int, worker: _Worker | None, held: Held | None) -> None:
        super().__init__(key, resumes=True, held=held)
        self.depth, self.worker = 0, worker

    def __enter__(self) -> None:
        if not self.depth:
            self._info = self.worker and as_torch_worker(*self.worker)
            if self._info:
                self._info.__enter__()
            super().__enter__()
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            super().__exit__()
            if self._info:
                self._info.__exit__(None, None, None)


class LaneReader(Pull):
    """One stream in one cycle, with a checksum of some of its rows.

    They are the first, those at the powers of 2, one in ``_CHECKED_EVERY``, and the last.
    """

    def __init__(
        self,
        streams: Corpora,
        corpus: Corpus,
        number: int,
        deal: Deal,
        cycle: int,
        held: Callable[[Any, int], Held | None],
    ) -> None:
        by_workers, seed = corpus.split_by == "workers", deal.seed
        formerly = cycle <= deal.former
        own, datasets = corpus.given, list[Any]()
        if corpus.split_by != "shards":
            own, datasets = own_copy(own if by_workers else own[number])
        for dataset in datasets:
            check_ranks(dataset, corpus.name, deal.rank, deal.world)
            if by_workers and corpus.size > 1:
                check_splits(dataset, corpus.name)
        self._formerly, self._crc = formerly, 0
        self._first_rows: list[int] = []
        self._opening = OPENING_ROWS * by_workers  # So many rows go into those.
        self._last: Any = _NO_ROW
        worker: _Worker | None = None
        self._asked: set[str] | None = None  # Of the worker's info, if the stream must ask.
        # As in torch, the seeds of all lanes differ from one base by their numbers.
        base = derive_key(seed, cycle, corpus.first, "worker") >> 66
        if by_workers:
            self._asked = set() if corpus.size > 1 and not formerly else None
            worker = number, corpus.size, base + number, own, self._asked
        elif any(other.split_by == "workers" for other in streams._corpora):
            worker = 0, 1, base, None, None  # Else it might see what another thread has set.

        def rows() -> Iterator[Any]:
            stream = one_shard(own, corpus.size, number) if corpus.split_by == "shards" else own
            with epochs_as_formerly(formerly):
                opened = _opened(stream, corpus, deal, cycle)
            return iter(opened)

        stream = corpus.first + number
        super().__init__(rows, (seed, cycle, stream, "stream"), f" of stream {stream}")
        self._name, key = type(own).__name__, derive_key(*self._key)
        self.setting = _Setting(key, worker, held(own, key))

    def read(self, start: int, stop: int, add: Sink) -> None:
        """Give ``add`` the rows from ``start`` to ``stop``."""
        self._last = self.feed(start, stop, range(start, stop), add, self._last)
        if self._asked is None or not self.position:
            return
        if self._asked.isdisjoint(("id", "seed")):
            raise SourceError(
                f"{self._name} does not split itself between workers, since it gave a row without "
                "asking get_worker_info() for its id. So each lane of Streams would repeat the "
                "rows of the others.\nIn its __iter__, give only the share that the id and "
                "num_workers name, or pass lanes=1. If each run of it gives new rows, as random "
                "draws do, pass Streams([dataset] * lanes)."
            )
        # Some streams ask for every row, and the plain answer is quicker.
        self._asked = None
        if self.setting is not None:
            self.setting.worker = (*self.setting.worker[:4], None)

    def check(self) -> int:
        check = 0 if self._last is _NO_ROW else checksum(self._last, self._crc)
        return self._crc if check == _BLIND and not self._formerly else check

    def opening(self, cycle: int) -> int | None:
        """None until enough rows have been read, and if lanes could well share them by chance."""
        rows = self._first_rows
        known = self.ended or len(rows) == OPENING_ROWS
        varied = len(set(rows)) > max(len(rows) // 2, 1)
        return zlib.crc32(repr((cycle, rows)).encode()) if known and varied else None

    def _note(self, position: int, sample: Any) -> int:
        opening, formerly = self._opening, self._formerly
        if position < opening:
            self._first_rows.append(checksum(sample, pictures=True))
        # The rows from here to the next of those that are checked at even intervals.
        left = _CHECKED_EVERY - 1 - (position - opening) % _CHECKED_EVERY
        if formerly:
            if not position & (position - 1):
                self._crc = checksum(sample, self._crc)
        elif not position & (position - 1) or (position >= opening and not left):
            self._crc = checksum(_legible(sample), self._crc, pictures=True)
        if position < opening:
            return position + 1
        return min(1 << position.bit_length(), position + (left or _CHECKED_EVERY))


def _legible(value: Any, depth: int = 3) -> Any:
    """A row whose objects are given by their public attributes, so that a checksum sees them."""
    kind = type(value)
    if not depth or kind in _PLAIN:
        return value
    if kind is dict:
        if _PLAIN.issuperset(map(type, value.values())):
            return value
        return {name: _legible(part, depth - 1) for name, part in value.items()}
    if kind in (list, tuple):
        parts = value[:: len(value) // 16 | 1]
        are_plain = _PLAIN.issuperset(map(type, parts))
        return parts if are_plain else [_legible(part, depth - 1) for part in parts]
    fields = getattr(value, "__dict__", None)
    if type(fields) is not dict or checksum(value, pictures=True):
        return value
    return _legible({name: x for name, x in fields.items() if not name.startswith("_")}, depth)


def _opened(stream: Any, corpus: Corpus, deal: Deal, cycle: int) -> Iterable[Any]:
    if callable(stream) and not isinstance(stream, Iterable):
        stream = stream()
        if isinstance(stream, (str, bytes)):
            raise TypeError(f"the function must return an iterable of rows, not {stream!r:.200}")
        if is_dataset(stream):
            check_ranks(stream, corpus.name, deal.rank, deal.world)
    if callable(set_epoch := getattr(stream, "set_epoch", None)):
        # Every lane must come to the same order, if the stream draws one.
        with OwnGlobals(derive_key(deal.seed, cycle, "set_epoch")):
            set_epoch(epoch_for(stream, cycle))
    return rows_of(stream) if is_dataset(stream) else as_rows(stream)
