"""The compiled gather of Tokens and ways to the starts of rows, against those in Python."""

import functools
import io
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchkit.sources._records import _cursor, _cursor_kernel, _json_kernel, _text_file
from batchkit.sources._tokens import _kernel as _token_kernel
from batchkit.sources._tokens import _segments
from batchkit.sources._tokens._gather import Chunks, Listed, Table, with_numpy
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


@given(
    st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1, max_size=4),
    st.sampled_from([-1, 7]),
    st.booleans(),
    st.data(),
)
def test_lists_in_chunks_and_in_samples_give_the_same_rows(lengths, eos, shift, data):
    pairs = [
        (np.arange(n, n + sum(own), dtype="i4"), np.cumsum([0, *own]))
        for n, own in enumerate(lengths)
    ]
    stored = [values[a:b] for values, ends in pairs for a, b in itertools.pairwise(ends)]
    order = data.draw(st.none() | st.permutations(range(len(stored))))
    documents = [stored[at] for at in order or range(len(stored))]
    begins = np.cumsum([0, *(len(ids) + (eos >= 0) for ids in documents)])
    rows = np.arange((begins[-1] - shift) // 3)[::-1].copy()
    if len(rows):
        expected = gathered(with_numpy, begins, documents.__getitem__, eos, rows, 3, shift)
        starts = np.cumsum([0, *map(len, lengths)])
        chunks = Chunks(starts, order and np.array(order), pairs.__getitem__)
        forms = [{"ids": ids} for ids in documents], documents, [ids.tolist() for ids in documents]
        samples = [forms[at % 3][at] for at in range(len(documents))]
        for parts in chunks, Listed(samples, "ids", documents.__getitem__):
            for gather in with_numpy, _token_kernel.gather:
                assert gathered(gather, begins, parts, eos, rows, 3, shift) == expected


@pytest.mark.parametrize("gather", [with_numpy, _token_kernel.gather])
@pytest.mark.parametrize(
    ("offsets", "order"),
    [([0, 4, 9], 1), ([-1, 3, 8], 0), ([0, 3, 8], 0), ([0, 4, 8], 2), ([0, 4, 8], -1)],
)
def test_lists_outside_their_chunk_are_refused(gather, offsets, order):
    pair = np.arange(8), np.array(offsets)
    chunks = Chunks(np.array([0, 2]), np.array([order]), lambda chunk: pair)
    with pytest.raises(IndexError, match="outside the data"):
        gathered(gather, np.array([0, 4]), chunks, -1, np.array([0]), 4, False)


SIGNS = [b"\n", b"\r", b" ", b"\t", b"\xef\xbb\xbf", b"\xef\xbb", b"1", b"\0", b"\x0b"]
SIZES = st.integers(-1, 12) | st.sampled_from([None, 2**40])
CALLS = st.tuples(st.sampled_from(["read", "readline"]), SIZES) | st.one_of(
    st.tuples(st.just("seek"), st.integers(-2, 12) | st.just(2**62), st.sampled_from([0, 1, 1, 2])),
    st.tuples(st.just("peek"), st.integers(0, 12)),
)


@given(st.lists(st.sampled_from(SIGNS), min_size=1).map(b"".join))
def test_the_same_lines_are_found(block):
    expected = _text_file.line_starts_with_numpy(block, 7, 2**33)
    assert _json_kernel.line_starts(block, 7, 2**33).tolist() == expected.tolist()


def refuse(at, goal):
    raise EOFError("back" if goal < at else "beyond")


@pytest.mark.parametrize("cursor", [_cursor, _cursor_kernel])
@given(st.lists(st.text("ab\n", min_size=1, max_size=7).map(str.encode)), st.lists(CALLS))
def test_blocks_are_read_as_one_file(cursor, blocks, calls):
    ours = cursor.methods(functools.partial(next, iter(blocks), b""), refuse)
    file = io.BytesIO(data := b"".join(blocks))
    for name, *arguments in calls:
        at = file.tell()
        if name == "peek":
            seen = ours[name](*arguments)
            assert data[at:].startswith(seen) and seen.startswith(data[at:][: arguments[0] or 1])
        elif name != "seek":
            assert ours[name](*arguments) == getattr(file, name)(*arguments)
        else:
            least, goal = (at, at, len(data))[arguments[1]], (0, at, len(data))[arguments[1]]
            if not least <= (goal := goal + arguments[0]) <= len(data):
                with pytest.raises(EOFError, match="back" if goal < least else "beyond"):
                    ours[name](*arguments)
                return
            assert ours[name](*arguments) == file.seek(goal)
        assert ours["tell"]() == file.tell()
