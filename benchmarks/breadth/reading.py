"""An epoch of each type of column, by each source, rule and route that takes it."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ._case import Case, Setting, Sides
from ._columns import COLUMNS, Rule, data_of, rules
from ._compare import by_id
from ._plain import our_loader
from ._routes import ROUTES, STREAMS, WHOLE, Pipeline, takes
from ._sources import SOURCES

ROWS = {1: 256, 32: 3200, 4096: 16_384}


def _sides(
    source: str,
    kind: str,
    nulls: bool,
    rule: Rule,
    route: str,
    batch: int,
    workers: int,
    setting: Setting,
) -> Sides:
    data = data_of(kind, nulls, setting.rows, setting.seed)
    stored = SOURCES[source].store(data, setting.folder)
    pipeline = Pipeline(source, route, data, rule, batch)
    dataset, options = pipeline.ours(stored)
    ours = our_loader(setting, dataset, batch, workers, **options)
    if rule.drops and route in WHOLE and SOURCES[source].form != "samples":
        # No function sees these columns, so by hand they would never be read.
        stored = SOURCES[source].store(replace(data, only_ids=True), setting.folder)
    return Sides(ours.__iter__, pipeline.plain(stored, workers).__iter__, by_id)


def cases() -> Iterator[Case]:
    for kind, nulls in product(COLUMNS, (False, True)):
        for (rule_name, rule), source, route in product(rules(kind, nulls), SOURCES, ROUTES):
            if not (SOURCES[source].takes(kind, nulls) and takes(source, route)):
                continue
            # With a collate_fn, both sides run the same function, and one rule stands for all.
            if route == "collate_fn" and rule_name != "keep":
                continue
            if (source, rule_name) == ("polars", "function"):  # Its rows are then frames.
                continue
            origin = "stream" if route in STREAMS else source
            name = f"read/{origin}/{kind}{'-nulls' * nulls}/{rule_name}/{route}"
            for (batch, rows), workers in product(ROWS.items(), (0, 2)):
                make = functools.partial(_sides, source, kind, nulls, rule, route, batch, workers)
                rows = min(rows, SOURCES[source].most_rows)
                yield Case(f"{name}/b{batch}/w{workers}", make, rows, batch, workers)
