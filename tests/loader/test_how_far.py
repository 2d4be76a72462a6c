"""Without workers, user code runs on whole blocks of 32 rows, and only on those that are needed.

A generator that the code holds shows any row that was made early, in all its later draws.
"""

import itertools

import numpy as np
import pytest

import batchkit as bk
from batchkit.transforms import Filter, FlatMap, Map

ROWS = 500
# For each: the transform, and how many samples it makes of a row.
TRANSFORMS = {
    "none": (None, lambda row: 1),
    "map": (Map(abs), lambda row: 1),
    "filter": (Filter(lambda row: row % 5), lambda row: row % 5 > 0),
    "flat-map": (FlatMap(lambda row: [row] * (row % 7)), lambda row: row % 7),
}


class Noted:
    def __init__(self, make=int):
        self.count, self.make = 0, make

    def note(self, row):
        self.count += 1
        return self.make(row)

    def __iter__(self):
        return map(self.note, range(ROWS))


def needed(samples, size, window, step):
    """The rows up to the end of the block that completes a batch, or the window of its last row."""
    wanted = -(-(step + 1) * size // (window or 1)) * (window or 1)
    totals = np.cumsum([samples(row) for row in range(ROWS)])
    return min(int(totals.searchsorted(wanted)) // 32 * 32 + 32, ROWS)


@pytest.mark.parametrize("size", [3, 16, 20, 64, 100])
@pytest.mark.parametrize("window", [None, 7, 75])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_only_the_blocks_that_a_batch_needs_are_made(name, window, size):
    transform, samples = TRANSFORMS[name]
    stream, by_number = Noted(), Noted()
    loaders = {stream: bk.Loader(stream, size, transform=transform, shuffle_window=window)}
    if name in ("filter", "flat-map"):
        chain = by_number.note + transform
        loaders[by_number] = bk.Loader(range(ROWS), size, transform=chain, shuffle_window=window)
    for noted, loader in loaders.items():
        counts = [noted.count for _ in itertools.islice(loader, 12)]
        assert counts == [needed(samples, size, window, step) for step in range(len(counts))]


@pytest.mark.parametrize("size", [5, 16, 20])
def test_large_samples_of_a_stream_are_read_in_the_same_blocks(size):
    stream = Noted(lambda row: np.full(4096, row, "f4"))
    for step, batch in enumerate(bk.Loader(stream, size)):
        assert stream.count == needed(lambda row: 1, size, None, step)
        assert batch[:, -1].tolist() == list(range(step * size, min((step + 1) * size, ROWS)))


def test_a_stream_and_its_transform_take_turns_block_by_block():
    calls = []
    stream = Noted(lambda row: calls.append("read") or row)
    list(bk.Loader(stream, 128, transform=lambda row: calls.append("transform") or row))
    assert calls[:256] == (["read"] * 32 + ["transform"] * 32) * 4
