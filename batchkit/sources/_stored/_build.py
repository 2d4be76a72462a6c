"""Opening a folder of cached samples, after building or finishing it if that is needed."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from batchkit._core._errors import SourceError, name_type
from batchkit._core._progress_bar import progress_bar
from batchkit._core._stored_folder import StoredFolder
from batchkit.transforms._chain import Op

from .._fingerprint import fingerprint
from .._stream_reader import StreamReader
from ._maker import KEY, EncodedRows, Maker
from ._samples import FORMAT, StoredSamples
from ._writer import Writer

_CHECKED_ROWS = 32
_TASK_ROWS = 64
# A loader puts 32 items of a stream in a task, and each item holds this many of our rows.
_ITEM_ROWS = 4
_AFTER_A_BAD_ROW = (
    "Cached has no max_errors. The rows before this one are kept, and a later call with the same "
    "source goes on from it."
)


def open_or_build(
    path: str | os.PathLike[str], source: Any, numbered: Any, ops: Sequence[Op], workers: int
) -> StoredSamples:
    """``numbered`` is ``source`` by row number, or None. With no source, nothing is checked."""
    folder = StoredFolder(path, FORMAT)
    if source is None:
        return StoredSamples(folder, folder.complete_manifest())
    rows = _Rows(source, numbered, ops)
    manifest = folder.manifest()
    # A complete folder is never written again, so it needs no lock and may be read-only.
    if manifest is None or not manifest["complete"]:
        with folder.writing() as manifest:
            if manifest is None or not manifest["complete"]:
                return _build(folder, manifest, rows, workers)
    stored = StoredSamples(folder, manifest)
    _check(stored, rows)
    return stored


def _build(
    folder: StoredFolder, manifest: dict[str, Any] | None, rows: _Rows, workers: int
) -> StoredSamples:
    if manifest is None or not manifest["source_rows"]:
        counts = {"rows": 0, "bytes": 0, "source_rows": 0, "sequences": []}
        manifest = {"complete": False, "checks": {}, "source": rows.identity(), **counts}
        folder.write(manifest)
    else:
        _check(StoredSamples(folder, manifest), rows)
    done = manifest["source_rows"]
    with (
        Writer(folder, manifest) as writer,
        progress_bar(True, "Caching", "rows", rows.length, done) as advance,
        contextlib.closing(rows.records_from(done, workers)) as made,
    ):
        for records in made:
            writer.add(records)
            advance(records.stop - done)
            done = records.stop
            if records.error is not None:
                records.error.args = (f"{records.error}\n{_AFTER_A_BAD_ROW}",)
                raise records.error
        writer.finish()
    return StoredSamples(folder, writer.manifest)


def _check(stored: StoredSamples, rows: _Rows) -> None:
    """Refuse samples that this source and transform would not have made."""

    def refusal(difference: str) -> SourceError:
        path, complete = stored.folder.path, stored.manifest["complete"]
        as_it_is = " To use it as it is, pass None as the source." if complete else ""
        return SourceError(
            f"{path} was made from another source or with another transform: {difference}.\n"
            f"Remove the folder to build it again, or give another path.{as_it_is}"
        )

    then, now = stored.manifest["source"], rows.identity()
    if None not in (then.get("length"), now["length"]) and then["length"] != now["length"]:
        raise refusal(f"the source had {then['length']} rows, and has {now['length']}")
    # After a filter, the first samples may come from later rows than the source's first.
    first = range(min(_CHECKED_ROWS, stored.manifest["source_rows"]))
    for row in sorted({*first, *stored.source_rows[:_CHECKED_ROWS].tolist()}):
        records = rows.records_of(row)
        if records is None:
            raise refusal(f"the stream now ends before row {row}")
        if records.error is not None:
            raise records.error
        if records.data.tobytes() != stored.records_of(row):
            raise refusal(f"row {row} of the source now gives another result")
    if then.get("type") == now["type"] and then.get("fingerprint") != now["fingerprint"]:
        raise refusal("the source's content has changed")


class _Rows:
    """The rows to be cached. A stream is read once, so rows must be asked for in rising order."""

    def __init__(self, source: Any, numbered: Any, ops: Sequence[Op]) -> None:
        self._numbered = numbered
        self._maker = Maker(numbered, ops)
        self._reader = StreamReader(lambda: iter(source), KEY)
        self._source = source
        self.length = None if numbered is None else len(numbered)

    def identity(self) -> dict[str, Any]:
        source = self._source if self._numbered is None else self._numbered
        name = name_type(type(self._source))
        return {"type": name, "length": self.length, "fingerprint": fingerprint(source)}

    def records_of(self, row: int) -> EncodedRows | None:
        if self.length is not None:
            return self._maker.of_rows([row]) if row < self.length else None
        samples = self._reader.read(row, row + 1, range(row, row + 1))
        if self._reader.error is not None:
            raise self._reader.error
        return self._maker.of_samples((row, samples)) if samples else None

    def records_from(self, start: int, workers: int) -> Generator[EncodedRows, None, None]:
        if self.length is None:
            yield from self._of_stream(start, workers)
        elif not workers:
            rows = range(start, self.length)
            for at in range(0, len(rows), _TASK_ROWS):
                yield self._maker.of_rows(rows[at : at + _TASK_ROWS])
        elif start < self.length:
            # Few rows may still be slow ones, so each worker gets several tasks.
            size = min(_TASK_ROWS, max(1, (self.length - start) // (8 * workers)))
            options = {"sampler": range(start, self.length), "collate_fn": self._maker.of_rows}
            yield from _on_workers(range(self.length), workers, batch_size=size, **options)

    def _of_stream(self, start: int, workers: int) -> Iterator[EncodedRows]:
        items = self._items(start, _ITEM_ROWS if workers else _TASK_ROWS)
        if not workers:
            yield from map(self._maker.of_samples, items)
        elif (first := next(items, None)) is not None:
            options = {"transform": self._maker.of_samples, "collate_fn": list}
            for (records,) in _on_workers(itertools.chain([first], items), workers, **options):
                yield records
        if self._reader.error is not None:
            raise self._reader.error
        if self._reader.position < start:
            raise SourceError(
                f"the stream ends after {self._reader.position} rows, but {start} were cached "
                "before.\nGive the same stream, or remove the folder to build it again."
            )

    def _items(self, start: int, size: int) -> Iterator[tuple[int, list[Any]]]:
        while not self._reader.ended:
            rows = range(start, start + _TASK_ROWS)
            samples = self._reader.read(start, rows.stop, rows)
            for at in range(0, len(samples), size):
                yield start + at, samples[at : at + size]
            start = rows.stop


def _on_workers(dataset: Any, workers: int, **options: Any) -> Iterator[Any]:
    # The one import from a higher layer: a build is a pass of a loader, with its crash handling.
    from batchkit import Loader, Processes

    # Pickles carry a stream's samples and errors between our own processes; none is stored.
    pool = Processes(allow_pickle=True)
    with Loader(
        dataset, num_workers=workers, pool=pool, shard=False, backend="numpy", **options
    ) as loader:
        yield from loader
