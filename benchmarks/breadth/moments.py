"""From nothing to a loader, its first batch, a state, a resumed batch, and the end of an epoch.

Each time includes the steps before it, since the two sides put off different work. A plain state is
a step and a checksum of the data, or a file's size and time.
"""

import functools
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import batchkit as bk

from ._case import Case, Setting, Sides
from ._columns import data_of, rules
from ._compare import by_id
from ._routes import STREAMS, Pipeline, takes
from ._sources import SOURCES

BATCH = 32
MOMENTS = ("make", "first", "state", "resume", "epoch")
COLUMNS = {"float": "default", "text": "default", "ids": "pad", "turns": "keep"}


def _sides(moment: str, source: str, kind: str, route: str, setting: Setting) -> Sides:
    data = data_of(kind, False, setting.rows, setting.seed)
    stored, digest = SOURCES[source].store(data, setting.folder), SOURCES[source].digest
    pipeline = Pipeline(source, route, data, dict(rules(kind, False))[COLUMNS[kind]], BATCH)
    half = data.rows // BATCH // 2

    def loader() -> bk.Loader:
        dataset, options = pipeline.ours(stored)
        return bk.Loader(dataset, BATCH, backend="numpy", **options)

    if moment == "make":
        return Sides(loader, lambda: pipeline.plain(stored), lambda made: by_id(iter(made)))
    if moment == "epoch":
        return Sides(lambda: iter(loader()), lambda: iter(pipeline.plain(stored)), by_id)
    state = None
    if moment == "resume":
        with loader() as earlier:
            batches = iter(earlier)
            for _ in islice(batches, half):
                pass
            state = earlier.state_dict()

    def ours() -> Any:
        with loader() as made:
            if state:
                made.load_state_dict(state)
            batches = iter(made)
            batch = next(batches)
            if moment == "state":
                made.state_dict()
            return batch

    def plain() -> Any:
        if moment != "first" and route not in STREAMS:
            digest(stored)
        return next(iter(pipeline.plain(stored, start=half if state else 0)))

    # The two sides shuffle in different ways, so each batch is held against the whole epoch.
    kinds, *columns = by_id(iter(pipeline.plain(stored)))
    rows = dict(zip(columns[-1], zip(*columns)))

    def summary(batch: Any) -> Any:
        found, *values = by_id([batch])
        return found == kinds, [rows[row[-1]] == row for row in zip(*values)]

    return Sides(ours, plain, summary)


def cases() -> Iterator[Case]:
    routes = ("shuffled", "filter", "stream", "stream-window", "interleave", "lanes")
    for moment, source, kind, route in product(MOMENTS, SOURCES, COLUMNS, routes):
        if not (SOURCES[source].takes(kind, False) and takes(source, route)):
            continue
        if route == "filter" and source not in ("list", "parquet"):
            continue
        name = f"{moment}/{'stream' if route in STREAMS else source}/{kind}/{route}"
        make = functools.partial(_sides, moment, source, kind, route)
        yield Case(name, make, min(20_000, SOURCES[source].most_rows // 20 * 20), grows=True)
