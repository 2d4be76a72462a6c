"""Ops that prefer columns, as Decode does, get them on every route and change no batch by that."""

import functools

import numpy as np
import pytest

import batchkit as bk
from batchkit.transforms._chain import Op

COUNT = 90
ROWS = [{"x": np.full(3, row, np.int64), "row": row} for row in range(COUNT)]


class Noisy(Op):
    """Adds a draw, and remembers the arrays that it has written columns into."""

    def __init__(self, *, on_columns, bad=None):
        self._prefers_columns, self.bad, self.written = on_columns, bad, []

    def _noisy(self, x, rng):
        noise = rng.integers(1000)
        if x[0] == self.bad:
            raise ValueError("a bad row")
        return x + noise

    def _apply(self, sample):
        return {**sample, "x": self._noisy(sample["x"], bk.rng()), "whole": False}

    def _on_columns(self, columns, rows):
        out = rows.empty((len(columns["x"]), 3), np.dtype(np.int64))
        for at, x in enumerate(columns["x"]):
            out[at] = self._noisy(x, rows.rng(at))
        self.written.append(out)
        return {**columns, "x": out, "whole": [True] * len(out)}


def part(first):
    return iter(ROWS[first::3])


PARTS = [functools.partial(part, first) for first in range(3)]
SOURCES = {
    "blocks": lambda: ROWS,
    "stream": lambda: iter(ROWS),
    "interleave": lambda: bk.sources.Interleave(PARTS),
    "lanes": lambda: bk.sources.Streams(PARTS, lanes=2),
}
FILTER = bk.transforms.Filter(lambda sample: sample["row"] == 40 or bk.rng().random() < 0.7)
TWICE = bk.transforms.FlatMap(lambda sample: [sample, sample])


def loader(route, transform, **options):
    return bk.Loader(SOURCES[route](), 7, transform=transform, backend="numpy", **options)


def seen(batches):
    return [(batch["x"].tolist(), batch.indices.tolist()) for batch in batches]


@pytest.mark.parametrize("route", SOURCES)
def test_after_a_filter_an_op_writes_straight_into_the_batch(route):
    op = Noisy(on_columns=True)
    batches = list(loader(route, FILTER + op))
    by_row = loader(route, FILTER + Noisy(on_columns=False))
    assert seen(batches) == seen(by_row)
    assert [batch["x"].ctypes.data for batch in batches] == [x.ctypes.data for x in op.written]


@pytest.mark.parametrize("route", SOURCES)
def test_workers_run_it_on_columns_and_give_the_same_batches(route):
    with loader(route, FILTER + Noisy(on_columns=True), num_workers=2) as on_workers:
        batches = list(on_workers)
    assert seen(batches) == seen(loader(route, FILTER + Noisy(on_columns=False)))
    assert all(batch["whole"].all() for batch in batches)


@pytest.mark.parametrize(
    "options", [{}, {"max_errors": 2}, {"pad_last": True}, {"shuffle_window": 20}], ids=str
)
@pytest.mark.parametrize("first", [FILTER, TWICE], ids=["filter", "flat-map"])
@pytest.mark.parametrize("route", SOURCES)
def test_draws_and_bad_rows_are_those_of_single_samples(route, first, options):
    def outcome(on_columns):
        op, batches = Noisy(on_columns=on_columns, bad=None if "pad_last" in options else 40), []
        try:
            batches += loader(route, first + op, **options)
        except bk.SampleError as error:
            return seen(batches), error.index, str(error).replace(repr(op), "")
        return seen(batches)

    assert outcome(True) == outcome(False)


@pytest.mark.main_env
def test_decode_gives_the_same_pictures_after_a_filter():
    pixels = np.random.default_rng(0).integers(0, 256, (COUNT, 20, 24, 3), np.uint8)
    rows = [{"image": image, "row": row} for row, image in enumerate(pixels)]
    chain = FILTER + bk.images.Decode("image", 8, crop="random", flip=True)
    whole, by_row = (
        [batch["image"].tobytes() for batch in bk.Loader(rows, 7, transform=ops, backend="numpy")]
        for ops in (chain, chain + dict)
    )
    assert whole == by_row
