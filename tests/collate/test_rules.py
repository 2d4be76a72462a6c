import collections
import dataclasses

import numpy as np
import pytest

import batchkit as bk
from tests.support import plain

pytestmark = pytest.mark.usefixtures("each_path")

Pair = collections.namedtuple("Pair", "x y")
ROWS = [[7, 0], [7, 8, 0], []]


def ruled(rule, values=ROWS):
    return bk.batchify([{"v": value} for value in values], fields={"v": rule})


@pytest.mark.parametrize("kind", [list, tuple, lambda row: np.array(row, np.int16)])
@pytest.mark.parametrize(
    ("options", "padded"),
    [
        ({}, [[7, 0, -1], [7, 8, 0], [-1, -1, -1]]),
        ({"side": "left"}, [[-1, 7, 0], [7, 8, 0], [-1, -1, -1]]),
        ({"length": 4}, [[7, 0, -1, -1], [7, 8, 0, -1], [-1] * 4]),
        ({"multiple_of": 2}, [[7, 0, -1, -1], [7, 8, 0, -1], [-1] * 4]),
        ({"multiple_of": 3}, [[7, 0, -1], [7, 8, 0], [-1] * 3]),
        ({"length": 2, "truncate": True}, [[7, 0], [7, 8], [-1, -1]]),
        ({"length": 2, "truncate": True, "side": "left"}, [[7, 0], [8, 0], [-1, -1]]),
    ],
)
@pytest.mark.parametrize("time_major", [False, True])
def test_pad_gives_values_mask_and_lengths(kind, options, padded, time_major):
    rule = bk.Pad(-1, mask="m", lengths="n", time_major=time_major, **options)
    batch = ruled(rule, map(kind, ROWS))
    rows = np.array(padded)
    expected = rows.T if time_major else rows
    assert plain(batch) == {
        "v": expected.tolist(),
        "m": (expected != -1).tolist(),
        "n": (rows != -1).sum(1).tolist(),
    }
    assert (batch["m"].dtype, batch["n"].dtype) == (bool, np.int64)
    assert all(array.flags.c_contiguous and array.flags.writeable for array in batch.values())


def test_mask_comes_from_lengths_not_values():
    assert ruled(bk.Pad(0, mask="m"), ROWS[:2])["m"].tolist() == [[1, 1, 0], [1, 1, 1]]


def test_pad_extends_the_first_axis_only():
    batch = ruled(bk.Pad(9, mask="m"), [np.ones((1, 2), np.uint8), [], np.zeros((2, 2), np.uint8)])
    assert batch["v"].tolist() == [[[1, 1], [9, 9]], [[9, 9], [9, 9]], [[0, 0], [0, 0]]]
    assert (batch["v"].dtype, batch["m"].shape) == (np.uint8, (3, 2))


def test_empty_lists_take_no_part_in_the_dtype():
    assert ruled(bk.Pad(), [[], [1]])["v"].dtype == np.int64
    assert ruled(bk.Pad(), [[], [True]])["v"].dtype == bool
    assert ruled(bk.Ragged(), [[], np.ones(1, np.float16)])["v"].dtype == np.float16


def test_rows_that_are_all_empty_take_the_padding_values_dtype():
    batch = ruled(bk.Pad(mask="m", lengths="n"), [[], []])
    assert (batch["v"].shape, batch["v"].dtype, batch["m"].shape) == ((2, 0), np.int64, (2, 0))
    assert ruled(bk.Pad(0.5, length=1), [[]])["v"].tolist() == [[0.5]]


def test_pad_takes_nan_text_and_dates():
    padded = ruled(bk.Pad(np.nan, dtype="float32"), [[1], [2, 3]])["v"]
    np.testing.assert_array_equal(padded, np.array([[1, np.nan], [2, 3]], "f4"))
    assert padded.dtype == np.float32
    words = [np.array(["ab"]), np.array(["c", "d"])]
    assert ruled(bk.Pad("-"), words)["v"].tolist() == [["ab", "-"], ["c", "d"]]
    days = [np.array([1], "M8[D]"), np.array([2, 3], "M8[D]")]
    assert np.isnat(ruled(bk.Pad(np.datetime64("NaT")), days)["v"]).tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("float32", [0.1, 1], np.array([0.1, 1], "f4")),
        (">f4", [0.5], np.array([0.5], "f4")),
        (np.uint8, [[1, 255]], np.array([[1, 255]], "u1")),
        (int, [1.0, 2], np.array([1, 2])),
        (bool, [0, 1], np.array([False, True])),
        ("uint64", [2**64 - 1, 1], np.array([2**64 - 1, 1], "u8")),
        ("float64", [10**30, 2**53 + 1], np.array([1e30, 2.0**53])),
        (None, [(1, 2), (3, 4)], np.array([[1, 2], [3, 4]])),
        (None, [[np.ones(1)], [np.zeros(1)]], np.array([[[1.0]], [[0.0]]])),
        (str, [np.array(["a"]), np.array(["abc"])], np.array([["a"], ["abc"]])),
        ("M8", [np.datetime64(0, "D"), np.datetime64(5, "s")], np.array([0, 5], "M8[s]")),
    ],
)
def test_stack_casts(dtype, values, expected):
    stacked = ruled(bk.Stack(dtype), values)["v"]
    assert (stacked.dtype, stacked.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.backend("torch", "tensorflow")
def test_rules_take_any_frameworks_dtype():
    import tensorflow as tf
    import torch

    for dtype in (torch.bfloat16, tf.bfloat16, "bfloat16"):
        assert ruled(bk.Pad(dtype=dtype))["v"].dtype.name == "bfloat16"
    assert ruled(bk.Stack(torch.int16), [1])["v"].dtype == np.int16


def test_ragged_lays_rows_end_to_end():
    assert plain(ruled(bk.Ragged("at"))) == {"v": [7, 0, 7, 8, 0], "at": [0, 2, 5, 5]}
    assert plain(ruled(bk.Ragged(), [np.ones((1, 2)), [], [[2, 3]]])) == {"v": [[1, 1], [2, 3]]}
    assert plain(ruled(bk.Ragged("at"), [[], []])) == {"v": [], "at": [0, 0, 0]}


def test_keep_lists_whatever_the_rows_hold():
    kept = ruled(bk.Keep(), [1, None, [2, 3], {"a": np.arange(2)}])["v"]
    assert kept[:3] == [1, None, [2, 3]]
    assert kept[3]["a"].tolist() == [0, 1]


def test_kept_dataclass_has_all_its_attributes():
    @dataclasses.dataclass
    class Box:
        side: int

        def __post_init__(self):
            self.area = self.side**2

    assert [box.area for box in ruled(bk.Keep(), [Box(2), Box(3)])["v"]] == [4, 9]


def test_drop_leaves_out_a_field_that_only_some_rows_have():
    for samples in ([{"a": 1}, {"a": 2, "b": object()}], [{"a": 1, "b": []}, {"a": 2}]):
        assert plain(bk.batchify(samples, fields={"b": bk.Drop()})) == {"a": [1, 2]}


def test_drop_shortens_a_tuple_and_empties_a_named_field():
    assert plain(bk.batchify([(1, 2, 3)], fields={1: bk.Drop()})) == [[1], [3]]
    assert plain(bk.batchify([Pair(1, 2)], fields={"x": bk.Drop()})) == [None, [2]]


def test_paths_reach_nested_fields_and_added_fields_stand_beside_them():
    samples = [({"meta": {"ids": row}}, row) for row in ([1], [2, 3])]
    batch = bk.batchify(samples, fields={"0.meta.ids": bk.Pad(lengths="n"), 1: bk.Ragged("at")})
    assert plain(batch) == [{"meta": {"ids": [[1, 0], [2, 3]], "n": [1, 2]}}, [1, 2, 3], [0, 1, 3]]


def test_empty_path_is_the_whole_sample():
    assert bk.batchify([[1], [2, 3]], fields={"": bk.Pad()}).tolist() == [[1, 0], [2, 3]]


def test_added_field_may_replace_a_dropped_one():
    samples = [{"v": [5], "m": [1]}, {"v": [5, 6], "m": [1, 1]}]
    batch = bk.batchify(samples, fields={"v": bk.Pad(mask="m"), "m": bk.Drop()})
    assert batch["m"].tolist() == [[True, False], [True, True]]


def test_function_gets_the_list_of_values_and_cannot_change_the_samples():
    def longest(rows):
        rows[0].append(99)
        return {"length": np.array(max(map(len, rows))), "note": "x"}

    assert plain(ruled(longest)) == {"v": {"length": 3, "note": "x"}}
    assert ROWS[0] == [7, 0]


@pytest.mark.backend("torch")
def test_function_takes_values_that_collation_cannot():
    import torch

    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError("frozen")

    rows = [Frozen(x=torch.eye(2).to_sparse())]
    assert plain(ruled(lambda rows: rows[0]["x"].to_dense(), rows)) == {"v": [[1, 0], [0, 1]]}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: bk.Pad(side="top"), "'left' or 'right', not 'top'"),
        (lambda: bk.Pad(truncate=True), "pass length="),
        (lambda: bk.Pad(length=0), "length must be at least 1"),
        (lambda: bk.Pad(multiple_of=1.5), "multiple_of must be an integer"),
        (lambda: bk.Pad(length=5, multiple_of=2), "not a multiple of 2"),
        (lambda: bk.Pad(mask=True), "mask is the name of a field"),
        (lambda: bk.Pad(mask="m", lengths="m"), "two names"),
        (lambda: bk.Pad([0]), "a single number"),
        (lambda: bk.Ragged(True), "offsets is the name of a field"),
        (lambda: bk.Stack("floaty"), "such as 'float32', not 'floaty'"),
        (lambda: bk.Stack("(2,)f4"), "with no shape"),
        (lambda: ruled(bk.Pad), r"Write bk.Pad\(\)"),
        (lambda: ruled("pad"), "must be Stack, Pad, .* or a function"),
        (lambda: ruled(np.zeros(2)), "must be Stack, Pad, .* or a function"),
        (lambda: bk.batchify([1], fields=bk.Pad()), "must map paths to rules"),
        (lambda: bk.batchify([1], fields={"": bk.Drop()}), "the whole sample"),
        (lambda: bk.batchify([(1,)], fields={0: bk.Keep(), "0": bk.Drop()}), "two rules"),
        (lambda: bk.batchify({"a": 1}), r"pass \[sample\]"),
    ],
)
def test_bad_argument_is_refused_with_the_way_out(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_table_is_not_taken_for_a_list_of_its_column_names():
    import pandas as pd

    with pytest.raises(TypeError, match=r"not one DataFrame.*\n.*bk\.Loader"):
        bk.batchify(pd.DataFrame({"a": [1]}))


@pytest.mark.backend("torch")
def test_values_with_no_numpy_form_can_be_kept_or_made_by_a_function():
    import torch

    graph = torch.eye(2).to_sparse()
    batch = bk.batchify([(graph, graph)], "torch", fields={0: bk.Keep(), 1: torch.stack})
    assert batch[0][0].to_dense().tolist() == batch[1].to_dense()[0].tolist() == [[1, 0], [0, 1]]
    pool = bk.Processes(allow_pickle=True)
    (crossed,) = bk.Loader([graph], collate_fn=torch.stack, num_workers=1, pool=pool)
    assert crossed.is_sparse


@pytest.mark.parametrize("rule", [bk.Stack(), bk.Pad(), bk.Ragged(), bk.Keep()])
def test_an_array_of_objects_shares_nothing_with_the_sample(rule):
    row = np.empty(1, object)
    row[0] = np.zeros(2)
    np.asarray(bk.batchify([row], fields={"": rule}), object).flat[0][0] = 5
    assert row[0].tolist() == [0, 0]


def test_ragged_rows_that_are_all_empty_are_integers():
    assert bk.batchify([[], []], fields={"": bk.Ragged()}).dtype == np.int64


@pytest.mark.main_env
@pytest.mark.parametrize(("value", "dtype"), [(np.inf, "float8_e4m3fn"), (100.0, "float4_e2m1fn")])
def test_a_small_float_type_neither_saturates_nor_makes_nan(value, dtype):
    assert bk.batchify([1.0], fields={"": bk.Stack(dtype)}).tolist() == [1]
    with pytest.raises(bk.CollateError, match="cannot hold"):
        bk.batchify([1.0, value], fields={"": bk.Stack(dtype)})


def test_a_rule_takes_ranges_series_and_objects_that_are_numbers():
    import pandas as pd

    rows = [range(1), pd.Series([0.5, 2]), np.array([0.1, 2], object)]
    padded = bk.batchify(rows, fields={"": bk.Pad(dtype="float32")})
    assert padded.tolist() == np.float32([[0, 0], [0.5, 2], [0.1, 2]]).tolist()
