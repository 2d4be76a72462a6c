"""Columns collate as their rows would, whatever parts they are taken from."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit._collate._collation import Collation
from batchkit._collate._columns import Taken, samples_of, take_rows
from tests.collate.test_kernel import Dirty, assert_paths_agree, outcome

RULES = [
    None,
    bk.Stack("float32"),
    bk.Pad(-1, mask="m"),
    bk.Pad(0.5, side="left", length=2, truncate=True, lengths="n"),
    bk.Pad(3, dtype="int64", time_major=True),
    bk.Ragged("at"),
    bk.Keep(),
]
DTYPES = st.sampled_from(["?", "i1", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">i4"])


def draw_part(draw, dtype, inner):
    """A part of three rows, and those rows."""
    lengths = draw(st.lists(st.integers(0, 3), min_size=3, max_size=3))
    kind = draw(st.sampled_from(["pair", "pair", "dense", "strided"]))
    shape = (sum(lengths) + 1, *inner) if kind == "pair" else (3, *inner)
    values = (np.arange(np.prod(shape)) - 2).reshape(shape).astype(dtype)
    if kind != "pair":
        values = values[::-1, ...].T.copy().T if kind == "strided" else values
        return values, list(values)
    offsets = np.cumsum([1, *lengths]).astype(draw(st.sampled_from(["i4", "i8", "u2"])))
    return (values, offsets), [values[offsets[row] : offsets[row + 1]] for row in range(3)]


@settings(max_examples=300)
@given(st.data(), st.sampled_from(RULES), st.sampled_from(["numpy", "python"]))
def test_rows_of_parts_collate_as_their_samples_do(data, rule, form):
    draw = data.draw
    layouts = st.tuples(DTYPES, st.sampled_from([(), (), (2,), (0,), (1, 2)]))
    layouts = st.sampled_from(draw(st.lists(layouts, min_size=1, max_size=2)))
    parts, values = zip(*(draw_part(draw, *draw(layouts)) for _ in range(draw(st.integers(1, 3)))))
    places = st.tuples(st.integers(0, len(parts) - 1), st.integers(0, 2))
    which, rows = np.array(draw(st.lists(places, min_size=1, max_size=5))).T.copy()
    picked = [values[part][row] for part, row in zip(which, rows)]
    samples = [{"x": value.tolist() if form == "python" else value} for value in picked]

    def collation():
        return Collation({} if rule is None else {"x": rule}, Dirty(), rows)

    expected = outcome(lambda: collation().of_samples(samples))
    blocks = [{"x": Taken([part], form=form)} for part in parts]
    lazy = [
        {"x": Taken(list(parts), np.full(3, at), np.arange(3), form)} for at in range(len(parts))
    ]
    for columns in (
        {"x": Taken(list(parts), which, rows, form)},
        take_rows(blocks, which, rows),
        take_rows(lazy, which, rows),
    ):
        assert outcome(lambda c=columns: collation().of_columns(c)) == expected
        assert_paths_agree(lambda c=columns: collation().of_columns(c))


@pytest.mark.parametrize("form", ["str", "bytes"])
def test_strings_are_made_from_their_offsets(each_path, form):
    parts = [(np.frombuffer("aé\0".encode(), np.uint8), np.array([0, 0, 3, 4], "i4")), None]
    expected = ["\0", "", "aé"]
    found = samples_of(Taken(parts, np.zeros(3, np.int64), np.array([2, 0, 1]), form))
    assert found == (expected if form == "str" else [text.encode() for text in expected])


@pytest.mark.parametrize("offsets", [[0, 4], [-1, 1], [2, 1], [0], [0, 2**62]])
@pytest.mark.parametrize("form", ["numpy", "bytes"])
@pytest.mark.parametrize("rules", [{}, {"": bk.Pad()}, {"": bk.Ragged()}])
def test_damaged_offsets_are_never_followed(each_path, offsets, form, rules):
    column = Taken([(np.zeros(3, np.uint8), np.array(offsets))], None, np.array([0]), form)
    with pytest.raises(IndexError):
        Collation(rules, Dirty(), [0]).of_columns(column)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize(("part", "row"), [(2, 0), (1, 3), (0, 2**62)])
def test_no_row_is_read_outside_its_part(width, part, row):
    column = Taken([np.zeros((3, width))] * 2, np.array([0, 1, part]), np.array([0, 0, row]))
    with pytest.raises(IndexError):
        Collation({}, Dirty(), range(3)).of_columns(column)


def test_blocks_with_other_fields_give_their_own_samples():
    blocks = [{"a": np.arange(2), "b": ["x", "y"]}, {"b": ["z"]}, (np.ones(1),)]
    columns = take_rows(blocks, np.array([1, 0, 2]), np.array([0, 1, 0]))
    assert samples_of(columns) == [{"b": "z"}, {"a": 1, "b": "y"}, (1.0,)]


def test_only_the_batchs_own_memory_is_adopted_and_only_once():
    collation = Collation({"cast": bk.Stack("int8")}, Dirty(), range(2))
    own, cast, viewed = (collation.empty((2,), np.int64) for _ in range(3))
    own[:], cast[:], viewed[:] = 1, 2, [3, 4]
    columns = {"own": own, "again": own, "cast": cast, "view": viewed[::-1], "other": np.arange(2)}
    batch = collation.of_columns(columns)
    assert batch.pop("own") is own
    assert [value.tolist() for value in batch.values()] == [[1, 1], [2, 2], [4, 3], [0, 1]]
    assert not any(np.shares_memory(batch[name], columns[name]) for name in batch)
