"""Each route to a batch, on one rank and on every one of three, and a record of what it delivers.

stored/draws/routes.jsonl holds what the release c53e81b gave. Never change a line, or what a route
does. After adding a route, `python -m tests.compatibility.routes` adds lines for it.
"""

import json

import numpy as np

import batchkit as bk
from batchkit.sources import Arrow, Interleave, Streams
from batchkit.transforms import Filter, FlatMap
from tests.compatibility import draws
from tests.compatibility.draws import Drawing, DrawingStream, collated, kept, mapped

RECORDS = draws.STORED / "routes.jsonl"


def streams(*lengths):
    return [DrawingStream(length) for length in lengths]


def parquet():
    return Arrow(draws.STORED / "rows.parquet")


def drawn_batch(batch):
    return {**batch, "whole": draws.draws()}


def by_length(rows):
    return {"batch_size": 1, "batch_sampler": bk.ByLength(np.arange(rows) % 11 + 1, max_tokens=60)}


# Three ranks take 27 rows in a step, so of 55 rows the last step has one.
WHOLE_BATCHES = {
    "samples": lambda: {"dataset": Drawing(), "shuffle": True, "transform": mapped},
    "columns": lambda: {"dataset": {"id": np.arange(70)}, "batch_transform": drawn_batch},
    "sampler": lambda: {"dataset": Drawing(), "sampler": draws.DrawingSampler(70)},
    "by-file": lambda: {"dataset": parquet(), "shuffle": bk.ByFile(3, 2), "transform": mapped},
    "by-length": lambda: {"dataset": Drawing(), **by_length(70)},
    "one-row-over": lambda: {"dataset": Drawing(55), "shuffle": True, "collate_fn": collated},
    "one-row-over-padded": lambda: {"dataset": Drawing(55), "pad_last": True},
}
REGROUPED = {
    "blocks": lambda: {"dataset": Drawing(200), "shuffle": True, "transform": Filter(kept)},
    "blocks-by-file": lambda: {
        "dataset": parquet(),
        "shuffle": bk.ByFile(3, 2),
        "transform": FlatMap(draws.multiplied),
    },
    "window": lambda: {"dataset": Drawing(200), "shuffle_window": 20, "collate_fn": collated},
    "stream": lambda: {"dataset": DrawingStream(200)},
    "stream-transformed": lambda: {"dataset": DrawingStream(200), "transform": mapped},
    "interleave": lambda: {"dataset": Interleave(streams(90, 70, 7)), "transform": mapped},
    "lanes": lambda: {"dataset": Streams(streams(*[36] * 6), lanes=6), "transform": mapped},
    "lanes-direct": lambda: {"dataset": Streams(streams(*[36] * 6), lanes=3)},
    "lanes-unequal": lambda: {"dataset": Streams(streams(40, 35, 50, 12), lanes=4, shuffle=True)},
    "lanes-window": lambda: {
        "dataset": Streams(streams(*[36] * 6), lanes=3),
        "shuffle_window": 20,
        "batch_transform": drawn_batch,
    },
    "lanes-weighted": lambda: {
        "dataset": Streams([streams(*[36] * 3), streams(20, 30, 25)], lanes=3, weights=[2, 1])
    },
}
ROUTES = {**WHOLE_BATCHES, **REGROUPED}
RUNS = [
    (route, world, cycled)
    for route in ROUTES
    for world in (1, 3)
    for cycled in (False, True)
    if cycled or route != "lanes-weighted"
]


def make_loader(route, world, cycled, rank, **more):
    import torch  # noqa: F401  A loader seeds torch another way if a task is the first to import it.

    options = {"batch_size": 9, "seed": 11, "backend": "numpy", **ROUTES[route](), **more}
    if world > 1:
        options["shard"] = bk.Shard(rank, world, even=cycled or route in WHOLE_BATCHES)
    return bk.Loader(batches_per_epoch=5 if cycled else None, **options)


def record(run, rank):
    delivered, _, state = draws.two_epochs(make_loader(*run, rank))
    resumed = draws.resumed(make_loader(*run, rank), state)
    return {"run": run, "rank": rank, "delivered": delivered, "state": state, "resumed": resumed}


def stored_records():
    return [json.loads(line) for line in RECORDS.read_text().splitlines()]


def write_missing():
    with RECORDS.open("a") as file:
        known = {tuple(each["run"]) for each in stored_records()}
        for run in RUNS:
            for rank in range(0 if run in known else run[1]):
                file.write(json.dumps(record(run, rank)) + "\n")


if __name__ == "__main__":
    write_missing()
