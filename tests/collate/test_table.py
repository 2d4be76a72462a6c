"""What each kind of value becomes when no rule is given."""

import collections
import dataclasses
import datetime as dt
import enum
import types

import numpy as np
import pytest

import batchkit as bk
from tests.support import plain

pytestmark = pytest.mark.usefixtures("each_path")

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Point:
    x: object
    name: str

    def __post_init__(self):
        assert isinstance(self.name, str)
        object.__setattr__(self, "initial", self.name[0])


class Label(enum.IntEnum):
    CAT = 3


def field(*values):
    return bk.batchify([{"v": value} for value in values])["v"]


@pytest.mark.parametrize(
    "dtype", [*"?bBhHiIlLqQefdgFD", "M8[s]", "m8[ms]", "U3", "S3", "O", [("a", "i2"), ("b", "f4")]]
)
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3)])
def test_arrays_are_stacked_on_a_new_first_axis(dtype, shape):
    whole = np.arange(2 * int(np.prod(shape))).reshape(2, *shape).astype(dtype)
    stacked = field(whole[0, ...], whole[1, ...])
    assert (stacked.dtype, stacked.shape) == (whole.dtype, whole.shape)
    assert stacked.tolist() == whole.tolist()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([True, False], "bool"),
        ([-(2**63), 2**63 - 1], "int64"),
        ([0.1, float("inf")], "float64"),
        ([1j, 2j], "complex128"),
        ([Label.CAT, 4], "int64"),
        ([np.float16(0.5), np.float16(2)], "float16"),
        ([np.uint64(2**64 - 1), np.uint64(0)], "uint64"),
        ([np.True_, np.False_], "bool"),
        ([np.datetime64("2031-02-03"), np.datetime64("2031-02-04")], "M8[D]"),
    ],
)
def test_scalars_get_their_own_dtype(values, dtype):
    assert field(*values).dtype == dtype
    assert list(field(*values)) == values


def test_lists_of_numbers_are_never_transposed():
    assert field([1, 2, 3], [4, 5, 6]).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert field([[1], [2]], [[3], [4]]).tolist() == [[[1], [2]], [[3], [4]]]
    assert field([(1, 2)], [(3, 4)]).tolist() == [[[1, 2]], [[3, 4]]]
    assert field([1, 2], np.array([3, 4])).tolist() == [[1, 2], [3, 4]]
    assert field([], []).shape == (2, 0)
    assert field([[]], [[]]).shape == (2, 1, 0)


@pytest.mark.parametrize(
    "values",
    [
        ["a", "bc"],
        [b"a", b"bc"],
        [None, None],
        ["a", None],
        [np.str_("a"), np.str_("bc")],
        [["a"], ["b", "c"]],
        [[], ["b", "c"]],
        [[[], []], [["b"], ["c"]]],
        [["a", 1], ["b", 2]],
        [dt.date(2031, 1, 2), dt.date(2031, 1, 3)],
        [{1}, {2, 3}],
    ],
)
def test_other_values_are_listed_with_nothing_cut(values):
    assert type(field(*values)) is list
    assert field(*values) == values


@pytest.mark.parametrize(
    "kind", [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType, bk.Batch]
)
def test_any_mapping_is_collated_by_key_in_the_first_rows_order(kind):
    batch = bk.batchify([kind({"b": 1, 7: {"c": 2}}), kind({7: {"c": 4}, "b": 3})])
    assert type(batch) is bk.Batch
    assert type(batch[7]) is dict
    assert list(plain(batch).items()) == [("b", [1, 3]), (7, {"c": [2, 4]})]


def test_tuples_and_namedtuples_keep_their_type():
    batch = bk.batchify([(1, Pair(2, ("a",))), (3, Pair(4, ("b",)))])
    assert [type(part) for part in (batch, batch[1], batch[1].y)] == [bk.TupleBatch, Pair, tuple]
    assert plain(batch) == [[1, 3], [[2, 4], [["a", "b"]]]]
    assert type(bk.batchify([Pair(1, 2)])) is Pair


def test_dataclass_is_collated_by_field_without_running_its_checks_again():
    batch = bk.batchify([Point(1, "a"), Point(2, "b")])
    assert (type(batch), batch.x.tolist(), batch.name) == (Point, [1, 2], ["a", "b"])
    assert not hasattr(batch, "initial")


def test_list_that_holds_arrays_or_mappings_is_collated_by_position():
    batch = field([np.zeros(2), {"a": 1}, "x"], [np.ones(2), {"a": 2}, "y"])
    assert type(batch) is list
    assert plain(batch) == [[[0, 0], [1, 1]], {"a": [1, 2]}, ["x", "y"]]


def test_bare_samples_give_a_bare_batch():
    assert bk.batchify(range(3)).tolist() == [0, 1, 2]
    assert bk.batchify(np.eye(2)).tolist() == [[1, 0], [0, 1]]
    assert bk.batchify(word for word in ("a", "b")) == ["a", "b"]
    assert bk.batchify([{}, {}]).size == 2


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 2.5], "float64"),
        ([True, 2], "int64"),
        ([2**53, 0.5], "float64"),
        ([[1, 2], [3, 4.5]], "float64"),
        ([np.int8(-1), np.uint8(200)], "int16"),
        ([np.float16(1), np.float32(2.5)], "float32"),
        ([np.float32(0.5), 0.1], "float64"),
        ([np.int64(-1), np.uint64(2**53)], "float64"),
        ([np.array(["a"]), np.array(["abc"])], "U3"),
        ([np.array([1], ">i4"), np.array([2], "<i4")], "int32"),
        ([np.datetime64("2031-02-03"), np.datetime64("2031-02-03T04:05")], "M8[m]"),
    ],
)
def test_mixed_dtypes_promote_whichever_row_comes_first(values, dtype):
    for rows in (values, values[::-1]):
        assert field(*rows).dtype == dtype
        assert np.array_equal(field(*rows), np.array(rows, dtype))


def test_batch_is_writable_and_never_aliases_a_sample():
    array, record = np.arange(3.0), np.zeros(1, [("a", "i4")])
    frozen = np.broadcast_to(array, (2, 3))
    sample = {"a": array, "f": frozen, "s": ["x"], "k": [array], "p": array, "r": array}
    rules = {"k": bk.Keep(), "p": bk.Pad(), "r": bk.Ragged(), "u": lambda rows: rows[0]}
    batch = bk.batchify(
        [{**sample, "u": frozen, "void": record[0]}], fields={**rules, "void": bk.Keep()}
    )
    for made in (*(batch[key] for key in "afpru"), batch["k"][0][0]):
        made += 1
    batch["s"][0].append("y")
    batch["void"][0]["a"] = 1
    assert (array.tolist(), sample["s"], record["a"][0]) == ([0, 1, 2], ["x"], 0)


def test_kept_batches_are_unchanged_by_later_ones():
    kept = [bk.batchify([np.full(20_000, i)])[0, 5:] for i in range(40)]
    assert [set(batch.tolist()) for batch in kept] == [{i} for i in range(40)]
