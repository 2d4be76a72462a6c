"""The compiled gather of Tokens, against the numpy path."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchkit.sources._tokens import _kernel as _token_kernel
from batchkit.sources._tokens import _segments
from batchkit.sources._tokens._gather import Table, with_numpy
from batchkit.sources._tokens._ids import KINDS

DATA = np.random.default_rng(0).integers(256, size=400, dtype="u1")
PARTS = st.lists(st.tuples(st.integers(0, 80), st.integers(0, 40), st.integers(0, len(KINDS) - 1)))


def gathered(gather, begins, parts, eos, rows, length, shift):
    inputs, targets = np.full((2, len(rows), length), -7)
    gather(begins, parts, eos, rows, inputs, targets if shift else None)
    return inputs.tolist(), targets.tolist()


@settings(max_examples=100)
@given(PARTS, st.integers(1, 20), st.booleans(), st.sampled_from([-1, 0, 2**40]))
def test_the_kernel_equals_numpy_for_every_dtype_and_alignment(parts, length, shift, eos):
    table = Table(DATA, *np.array([*parts, (1, 21, 2)]).T)
    begins = np.cumsum([0, *(table.lengths + (eos >= 0))])
    rows = np.arange((begins[-1] - shift) // length)[::-1].copy()
    expected = gathered(with_numpy, begins, table, eos, rows, length, shift)
    for form in (table, table.__call__):
        assert gathered(_token_kernel.gather, begins, form, eos, rows, length, shift) == expected


@pytest.mark.parametrize("length", [127, 128, 129, 700])
@pytest.mark.parametrize("size", [1, 3000])
def test_long_rows_and_rows_of_many_parts_come_out_whole(length, size):
    tokens = np.arange(3000, dtype="u2")
    begins, parts = np.arange(0, 3001, size), tokens.reshape(-1, size).__getitem__
    rows = np.array([3, 0, 2])
    wanted = rows[:, None] * length + np.arange(length)
    found = gathered(_token_kernel.gather, begins, parts, -1, rows, length, True)
    assert found == (wanted.tolist(), (wanted + 1).tolist())


@pytest.mark.parametrize(
    ("part", "row"),
    [
        *(((0, 8, 0), row) for row in (-1, 2, 2**62)),
        *((part, 1) for part in [(-1, 8, 0), (393, 8, 0), (0, 2**62, 6), (0, 8, 7), (0, 5, 0)]),
    ],
)
def test_the_kernel_reads_nothing_outside_its_data(part, row):
    table = Table(DATA, *np.array([part]).T)
    with pytest.raises(IndexError):
        gathered(_token_kernel.gather, np.array([0, 8]), table, -1, np.array([row]), 4, False)


@given(st.lists(st.lists(st.integers(0, 5), max_size=4), max_size=4))
def test_the_kernel_numbers_segments_as_numpy_does(rows):
    edges, sizes = (
        np.cumsum([0, *map(len, rows)]),
        np.array([size for row in rows for size in row], np.int64),
    )
    found, wanted = np.full((2, 2, len(rows), 20), -7)
    _token_kernel.number_segments(edges, sizes, *found)
    _segments.with_numpy(edges, sizes, *wanted)
    assert found.tolist() == wanted.tolist()


@pytest.mark.parametrize(("edges", "size"), [([0, 2], 1), ([-1, 1], 1), ([0, 1], 5), ([0, 1], -1)])
def test_the_kernel_numbers_no_segment_outside_its_row(edges, size):
    with pytest.raises(IndexError):
        _token_kernel.number_segments(
            np.array(edges), np.array([size]), None, np.empty((1, 4), "i8")
        )
