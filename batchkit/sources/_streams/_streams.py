"""``Streams``: streams that are split between workers and ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._core._checks import mixing_weights, row_numbers, true_or_false, whole_number
from batchkit._core._errors import BatchkitError, SourceError, log
from batchkit._core._tree import class_names
from batchkit._random._row_checksum import checksum

from .._source import Source
from .._tables._columns import as_columns
from ._corpora import Corpora, Corpus, Deal
from ._dataset_shards import check_same_shards, count_shards
from ._interleave import is_one_shot, is_readable, take_turns
from ._lane_rows import Cursor, LaneRows
from ._stream_copies import is_iterable_dataset

_PATTERN = 1 << 20  # The rows after which the pattern of a weighted mix repeats.
_FIRST_ROWS = 4
_FORMS = "a list of streams, a Hugging Face IterableDataset or a torch IterableDataset"


class Streams(Corpora):
    """Streams that are dealt to lanes, so that each rank and each worker reads only its own.

    A lane reads its streams one after another and makes whole batches, and a loader takes batches
    from its lanes in turn. [The page on streams](streams.md) has the details.

    >>> import batchkit as bk
    >>> source = bk.sources.Streams([range(3), range(10, 14)], lanes=2)
    >>> [batch.tolist() for batch in bk.Loader(source, batch_size=2, backend="numpy")]
    [[0, 1], [10, 11], [2], [12, 13]]

    Args:
        streams: A list of iterables or of functions that give one; a Hugging Face
            ``IterableDataset``, whose shards are the streams; or a torch ``IterableDataset``, which
            is run once for each lane, with ``get_worker_info()`` naming the lane.
        lanes: How many streams are read side by side, by all ranks together. The batches depend on
            this number, and never on the workers.
        weights: With these, each entry of ``streams`` is a corpus in one of those forms, and every
            lane mixes their rows in proportion, without end.
        shuffle: Deal the streams to the lanes anew in each epoch.
    """

    def __init__(
        self,
        streams: Iterable[Any],
        *,
        lanes: int = 8,
        weights: Iterable[float] | None = None,
        shuffle: bool = False,
    ) -> None:
        self._shuffle = true_or_false("shuffle", shuffle)
        self._lanes = whole_number("lanes", lanes, 1)
        self._corpora = []
        self._count = 0
        if weights is not None and not isinstance(streams, (list, tuple)):
            raise TypeError(
                f"with weights, Streams takes a list of corpora, not {streams!r:.200}.\n"
                f"Each corpus is {_FORMS}."
            )
        for number, given in enumerate([streams] if weights is None else streams):
            name = "Streams" if weights is None else f"corpus {number} of Streams"
            self._corpora.append(corpus := _corpus(given, name, self._count, self._lanes))
            self._count += corpus.size
        self._shares = None if weights is None else _shares(weights, len(self._corpora))
        for corpus, share in zip(self._corpora, self._shares or ()):
            if share and corpus.size < self._lanes:
                raise SourceError(
                    f"{corpus.name} has {corpus.size} streams, so it cannot be mixed into each of "
                    f"the {self._lanes} lanes.\nSplit it into more streams, or pass "
                    f"lanes={corpus.size}."
                )

    def locate(self, indices: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each of a batch's ``indices``: the number of its stream, and its position there.

        With ``weights``, the streams are numbered on through the corpora.
        """
        positions, streams = np.divmod(row_numbers("indices", indices, 2**63 - 1), self._count)
        return streams, positions

    def __iter__(self) -> Iterator[Any]:
        """One row of each lane in turn, for use outside a loader."""
        lanes = range(min(self._lanes, self._count))
        return take_turns(
            (iter(LaneRows(self, lane, Deal(), self._start(0))) for lane in lanes), len(lanes)
        )

    def __repr__(self) -> str:
        shares = [round(share / _PATTERN, 4) for share in self._shares or ()]
        options = f", weights={shares}" * bool(shares) + ", shuffle=True" * self._shuffle
        return f"Streams(streams={self._count}, lanes={self._lanes}{options})"

    def _start(self, cycle: int) -> tuple[int, ...]:
        """The place of any lane before its first row."""
        return (0, *(cycle, 0, 0, 0) * len(self._corpora))

    def _check_ranks_agree(self) -> None:
        for corpus in self._corpora:
            if corpus.split_by == "shards":
                check_same_shards(corpus.given, corpus.name)

    def _first_rows(self) -> list[int | None]:
        """A checksum of how each corpus begins, or None where two readings differ or fail."""

        def read(corpus: Corpus) -> int | None:
            checks: list[int] = []
            cursor = Cursor(self, corpus, 0, Deal(), (0, 0, 0, 0))
            try:
                cursor.feed(_FIRST_ROWS, lambda row: checks.append(checksum(row, pictures=True)))
            except BatchkitError:
                return None
            return checksum(checks) if len(checks) == _FIRST_ROWS else None

        pairs = ((read(corpus), read(corpus)) for corpus in self._corpora)
        return [first if first == again else None for first, again in pairs]

    def _order_name(self) -> str:
        """All that the dealing and the mixing depend on."""
        sizes = "+".join(str(corpus.size) for corpus in self._corpora)
        mixed = f", mixed {':'.join(map(str, self._shares))}" if self._shares else ""
        return f"{sizes} streams in {self._lanes} lanes{', shuffled' * self._shuffle}{mixed}"


def warn_of_idle_workers(stream: Any) -> None:
    """For a stream that the loader's own process reads, and that leaves its workers no work."""
    if is_iterable_dataset(stream):
        log.warning(
            "the loader's workers will stay idle: it reads the %s in its own process, so that "
            "workers change no batch, and has no transform to give them.\nTo read it in the "
            "workers, as torch's DataLoader does, pass bk.sources.Streams(dataset).",
            type(stream).__name__,
        )


def _corpus(given: Any, name: str, first: int, lanes: int) -> Corpus:
    names = class_names(given)
    if "datasets.IterableDataset" in names:
        return Corpus(given, name, first, count_shards(given, name), "shards")
    if "torch.IterableDataset" in names:
        return Corpus(given, name, first, lanes, "workers")
    if names & {"datasets.IterableDatasetDict", "datasets.DatasetDict"}:
        raise TypeError(
            f"{name} was given the splits {list(given)}.\nPass one, as in dataset['train']."
        )
    if "datasets.Dataset" in names:
        raise TypeError(
            f"{name} was given a Hugging Face Dataset, which has rows by number.\nGive it to the "
            "loader as it is, or pass dataset.to_iterable_dataset(num_shards=64)."
        )
    if isinstance(given, Source) or "torch.Dataset" in names:
        raise TypeError(
            f"{name} was given a {type(given).__name__}, which has rows by number.\nGive it to "
            "the loader as it is, which splits it between workers and ranks."
        )
    if isinstance(given, (set, frozenset)):
        raise TypeError(
            f"{name} was given a set, whose order differs between ranks and runs.\nPass a list."
        )
    if isinstance(given, (str, bytes, Mapping)) or not isinstance(given, Iterable):
        single = "\nPut a single stream in a list of its own." * callable(given)
        raise TypeError(f"{name} must be {_FORMS}, not {given!r:.200}.{single}")
    streams = []
    for number, stream in enumerate(given):
        if not is_readable(stream):
            raise TypeError(
                f"stream {number} of {name} is {stream!r:.200}, not an iterable of rows or a "
                "function that returns one.\nFor files, pass a function for each, as in "
                "[functools.partial(read, path) for path in paths]."
            )
        if isinstance(stream, Mapping) and not _holds_columns(stream):
            raise TypeError(
                f"stream {number} of {name} is {stream!r:.200}, which looks like one row.\n"
                "Each entry is a whole stream of rows. For a single stream, pass [stream]."
            )
        if is_one_shot(stream):
            raise TypeError(
                f"stream {number} of {name} is a one-shot iterator, which could not be read again "
                "for another epoch or a resume.\nPass the function that makes it, as in "
                "functools.partial(read, path) for read(path)."
            )
        streams.append(stream)
    if not streams:
        raise SourceError(f"{name} has no stream.\nCheck what the list is made from.")
    return Corpus(streams, name, first, len(streams), "list")


def _holds_columns(mapping: Mapping[Any, Any]) -> bool:
    try:
        return as_columns(mapping) is not None
    except (SourceError, TypeError):
        return False


def _shares(weights: Iterable[float], corpora: int) -> list[int]:
    """Each corpus's rows in the pattern."""
    given = mixing_weights(weights, corpora, "corpora")
    scaled = [weight / max(given) for weight in given]
    total = math.fsum(scaled)
    return [max(round(weight / total * _PATTERN), int(weight > 0)) for weight in scaled]
