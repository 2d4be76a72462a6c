"""One stream of ``Streams`` in one cycle: the setting in which it is read, and its checksums."""

from __future__ import annotations

import collections
import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._torch_worker import as_torch_worker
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
from ._stream_reader import Sink, StreamReader

OPENING_ROWS = 17  # By so many rows, lanes that repeat each other are found out.
_CHECKED_EVERY = 128  # Rows. A checksum of each would take as long as reading it.
# A dict whose only field has no checksum cancels that of all earlier rows, and leaves this.
_BLIND = checksum({"": None})
_PLAIN = frozenset((int, float, str, bytes, np.ndarray))
_Worker: TypeAlias = tuple[int, int, int, Any, set[str] | None]  # For `as_torch_worker`.


class _Setting(OwnGlobals):
    """A stream's global generators and torch's worker info. Only the outermost ``with`` acts."""

    def __init__(self, key: int, worker: _Worker | None, held: Held | None) -> None:
        super().__init__(key, resumes=True, held=held)
        self.depth, self.worker = 0, worker

    def __enter__(self) -> None:
        if not self.depth:
            worker = self.worker
            self._info = as_torch_worker(*worker) if worker else contextlib.nullcontext()
            self._info.__enter__()
            super().__enter__()
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            super().__exit__()
            self._info.__exit__(None, None, None)


class LaneReader(StreamReader):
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
        self._last = last = collections.deque[Any](maxlen=1)
        self._noted = noted = _Noted(formerly)
        first_rows: list[int] = []
        self._first_rows = first_rows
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
            seen = itertools.filterfalse(last.append, opened)
            rest = itertools.islice(seen, None)  # Once it has ended, it asks the stream no more.
            return itertools.chain.from_iterable(
                _runs(rest, noted, first_rows if by_workers else None)
            )

        stream = corpus.first + number
        super().__init__(rows, (seed, cycle, stream), f" of stream {stream}")
        self._name, self._worker, key = type(own).__name__, worker, derive_key(*self._key)
        self._globals = self.setting = _Setting(key, worker, held(own, key))

    def feed(self, start: int, stop: int, wanted: range, add: Sink) -> None:
        super().feed(start, stop, wanted, add)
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
        assert self._worker is not None
        self._asked, self.setting.worker = None, (*self._worker[:4], None)

    def check(self) -> int:
        check = checksum(self._last[0], self._noted.crc) if self._last else 0
        return self._noted.crc if check == _BLIND and not self._noted.formerly else check

    def opening(self, cycle: int) -> int | None:
        """None until enough rows have been read, and if lanes could well share them by chance."""
        rows = self._first_rows
        known = self.ended or len(rows) == OPENING_ROWS
        varied = len(set(rows)) > max(len(rows) // 2, 1)
        return zlib.crc32(repr((cycle, rows)).encode()) if known and varied else None

    def _note(self, position: int, sample: Any) -> None:
        self._noted.add(sample)


class _Noted:
    """It is apart from the reader, since a cycle of references would keep the stream open."""

    def __init__(self, formerly: bool) -> None:
        self.crc, self.formerly = 0, formerly

    def add(self, row: Any) -> None:
        if self.formerly:
            self.crc = checksum(row, self.crc)
        else:
            self.crc = checksum(_legible(row), self.crc, pictures=True)


def _runs(rows: Iterator[Any], noted: _Noted, opening: list[int] | None) -> Iterator[Iterable[Any]]:
    """The rows in runs, so that Python code runs only for those that get a checksum."""
    if opening is not None:
        yield _noting(rows, opening)
    if noted.formerly:
        yield rows
    while True:
        yield itertools.islice(rows, _CHECKED_EVERY - 1)
        if not (checked := list(itertools.islice(rows, 1))):
            return
        noted.add(checked[0])
        yield checked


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
        return [_legible(part, depth - 1) for part in value[:: len(value) // 16 | 1]]
    fields = getattr(value, "__dict__", None)
    if type(fields) is not dict or checksum(value, pictures=True):
        return value
    return _legible({name: x for name, x in fields.items() if not name.startswith("_")}, depth)


def _noting(rows: Iterator[Any], checksums: list[int]) -> Iterator[Any]:
    for row in itertools.islice(rows, OPENING_ROWS):
        checksums.append(checksum(row, pictures=True))
        yield row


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
