"""A loader on each route, and the plain loader that gives the same rows."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler

import batchkit as bk

from ._columns import COLUMNS, Data, Rule
from ._compare import OFFSETS
from ._plain import Order, by_rows, by_stream
from ._sources import SOURCES, UNWRAP

STREAMS = ("stream", "stream-map", "stream-window", "interleave", "lanes", "lanes-map")
# The routes on which no sample need be made.
WHOLE = ("shuffled", "ordered", "by-file", "sampler", "batch_transform")
ROUTES = (*WHOLE, "map", "filter", "flatmap", "window", "collate_fn", *STREAMS)
_IN_PIECES = ("parquet", "feather", "jsonlines", "records", "tar", "hdf5", "zarr")
_SHARDS, _WINDOW = 4, 256


def _mapped(sample: Any) -> Any:
    return {**sample, "id": sample["id"] + 1}


def _is_wanted(sample: Any) -> bool:
    return sample["id"] % 5 != 0


def _twice(sample: Any) -> list[Any]:
    return [sample, sample]


def _windowed(samples: Iterator[Any]) -> Iterator[Any]:
    window, draw = list(islice(samples, _WINDOW)), random.Random(0).random
    for sample in samples:
        place = int(draw() * len(window))
        yield window[place]
        window[place] = sample
    yield from window


class _Sampler:
    def __init__(self, rows: int) -> None:
        self.rows = np.random.default_rng(0).permutation(rows).tolist()

    def __iter__(self) -> Iterator[int]:
        return iter(self.rows)


class Stream:
    def __init__(self, samples: list[Any], start: int = 0, step: int = 1) -> None:
        self.samples, self.rows = samples, range(start, len(samples), step)

    def __iter__(self) -> Iterator[Any]:
        for row in self.rows:
            yield self.samples[row]


def takes(source: str, route: str) -> bool:
    if route in STREAMS:
        return source == "list"
    if route == "by-file":
        return source in _IN_PIECES
    if source == "polars":  # Its rows are frames.
        return route in ("shuffled", "ordered")
    return True


class ByHand(NamedTuple):
    """A batch from each form of rows."""

    names: list[str]
    rule: Rule
    copy: Callable[[Any], Any] | None

    def of_table(self, table: Any) -> dict[str, Any]:
        ids, *columns = table.columns
        return self._batch(ids.to_numpy(), map(self.rule.of_arrow, columns))

    def of_arrays(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return self._batch(arrays["id"], map(self.rule.of_array, map(arrays.get, self.names)))

    def of_lists(self, lists: dict[str, Any]) -> dict[str, Any]:
        columns, copy = map(lists.get, self.names), self.copy
        if copy:
            columns = ([x if x is None else copy(x) for x in cells] for cells in columns)
        return self._batch(np.array(lists["id"]), map(self.rule.of_list, columns))

    def of_samples(self, samples: list[Any]) -> dict[str, Any]:
        names = ["id", *self.names]
        return self.of_lists({name: [sample[name] for sample in samples] for name in names})

    def _batch(self, ids: Any, columns: Iterable[Any]) -> dict[str, Any]:
        batch = {"id": ids}
        for name, column in zip(self.names, columns):
            if type(column) is tuple:
                batch[name], batch[name + OFFSETS] = column
            else:
                batch[name] = column
        return batch


class Pipeline(NamedTuple):
    source: str
    route: str
    data: Data
    rule: Rule
    batch: int

    def ours(self, stored: Any) -> tuple[Any, dict[str, Any]]:
        """The loader's dataset and its options."""
        route, dataset = self.route, SOURCES[self.source].ours(stored)
        ops = [bk.transforms.Map(UNWRAP[self.source])] if self.source in UNWRAP else []
        options: dict[str, Any] = {}
        if route == "collate_fn":
            options["collate_fn"] = self.by_hand.of_samples
        elif self.rule.ours:
            options["fields"] = {name: self.rule.ours(name) for name in self.data.names}
        if route == "batch_transform":
            options["batch_transform"] = _mapped
        elif route == "flatmap":
            ops.append(bk.transforms.FlatMap(_twice))
        elif route.endswith("map"):
            ops.append(bk.transforms.Map(_mapped))
        elif route == "filter":
            ops.append(bk.transforms.Filter(_is_wanted))
        if ops:
            options["transform"] = sum(ops[1:], ops[0])
        if route.startswith("stream"):
            dataset = Stream(stored)
            options["shuffle_window"] = _WINDOW if route == "stream-window" else None
        elif route in STREAMS:
            shards = [Stream(stored, shard, _SHARDS) for shard in range(_SHARDS)]
            dealt = functools.partial(bk.sources.Streams, lanes=_SHARDS)
            dataset = (bk.sources.Interleave if route == "interleave" else dealt)(shards)
        elif route == "window":
            options["shuffle_window"] = _WINDOW
        elif route == "sampler":
            options["sampler"] = _Sampler(self.data.rows)
        else:
            options["shuffle"] = bk.ByFile() if route == "by-file" else route != "ordered"
        return dataset, options

    def plain(self, stored: Any, workers: int = 0, start: int = 0) -> Iterable[Any]:
        route, source, of_samples = self.route, SOURCES[self.source], self.by_hand.of_samples
        if route in STREAMS:
            share = functools.partial(self._share_of_stream, stored, start)
            return by_stream(share, self.batch, of_samples, workers)
        take = source.plain(stored)
        order = Order(self.data.rows, self.batch, route not in ("ordered", "window"), start)
        if route in WHOLE:
            collate = getattr(self.by_hand, f"of_{source.form}")
            if route == "batch_transform":
                return by_rows(lambda rows: _mapped(collate(take(rows))), order, workers)
            if route == "sampler":
                batches = BatchSampler(_Sampler(self.data.rows), self.batch, drop_last=False)
                return by_rows(lambda rows: collate(take(np.array(rows))), batches, workers)
            return by_rows(lambda rows: collate(take(rows)), order, workers)
        samples = functools.partial(_as_samples, take, source.form)
        if route == "collate_fn":
            return by_rows(lambda rows: of_samples(samples(rows)), order, workers)
        if route == "map":
            return by_rows(
                lambda rows: of_samples(list(map(_mapped, samples(rows)))), order, workers
            )

        def share(worker: int, workers: int) -> Iterator[Any]:
            read = chain.from_iterable(map(samples, islice(order, worker, None, workers)))
            if route == "window":
                return _windowed(read)
            if route == "filter":
                return filter(_is_wanted, read)
            return chain.from_iterable(map(_twice, read))

        return by_stream(share, self.batch, of_samples, workers)

    def _share_of_stream(self, stored: Any, start: int, worker: int, workers: int) -> Iterator[Any]:
        samples = iter(Stream(stored, worker, workers))
        if self.route.endswith("map"):
            samples = map(_mapped, samples)
        elif self.route == "stream-window":
            samples = _windowed(samples)
        return islice(samples, start * self.batch, None) if start else samples

    @property
    def by_hand(self) -> ByHand:
        shares = self.rule.keeps and not SOURCES[self.source].fresh
        names = [] if self.rule.drops else self.data.names
        return ByHand(names, self.rule, COLUMNS[self.data.kind].copy if shares else None)


def _as_samples(take: Callable[[np.ndarray], Any], form: str, rows: np.ndarray) -> list[Any]:
    taken = take(rows)
    if form == "samples":
        return taken
    if form == "table":
        return taken.to_pylist()
    return [dict(zip(taken, row)) for row in zip(*taken.values())]
