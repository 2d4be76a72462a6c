"""``missing=`` on Stack, Pad and Ragged, and ``Pad(axis=)``."""

import numpy as np
import pytest
import torch

import batchkit as bk
from tests.support import plain

pytestmark = pytest.mark.usefixtures("each_path")


def collate(samples, **fields):
    return bk.batchify(samples, fields=fields, backend="numpy")


@pytest.mark.parametrize(
    ("rule", "value", "some", "none"),
    [
        (bk.Stack(missing=-1), 3, {"x": [-1, 3, -1]}, {"x": [-1, -1]}),
        (bk.Stack(missing=[0, 0]), [1, 2], {"x": [[0, 0], [1, 2], [0, 0]]}, {"x": [[0, 0]] * 2}),
        (
            bk.Pad(9, missing=[], lengths="n"),
            [1],
            {"x": [[9], [1], [9]], "n": [0, 1, 0]},
            {"x": [[], []], "n": [0, 0]},
        ),
        (
            bk.Ragged("at", missing=[7]),
            [1, 2],
            {"x": [7, 1, 2, 7], "at": [0, 1, 3, 4]},
            {"x": [7, 7], "at": [0, 1, 2]},
        ),
    ],
)
def test_missing_stands_for_none_and_for_an_absent_key(rule, value, some, none):
    assert plain(collate([{}, {"x": value}, {"x": None}], x=rule)) == some
    assert plain(collate([{}, {}], x=rule)) == plain(collate([{"x": None}] * 2, x=rule)) == none
    nested = [{"a": None}, {"a": {"x": value}}, {}]
    assert plain(collate(nested, **{"a.x": rule})) == {"a": some}
    assert plain(collate([{}, {}], **{"a.x": rule})) == {"a": none}
    assert plain(collate([{"a.x": None}, {}], **{"a.x": rule}))["a.x"] == none["x"]


@pytest.mark.parametrize(
    ("rule", "value", "dtype"),
    [
        (bk.Stack(missing=-1), np.int8(3), "int8"),
        (bk.Stack(missing=0.1), np.float32(3), "float32"),
        (bk.Stack(missing=[0, 0]), torch.ones(2), "float32"),
        (bk.Pad(missing=[]), np.ones((1, 2), np.uint8), "uint8"),
        (bk.Ragged(missing=[0]), np.ones(2, np.int32), "int32"),
        (bk.Stack(missing=-1), np.uint8(3), "int64"),
        (bk.Stack(missing=np.nan), 3, "float64"),
        (bk.Stack("int16", missing=-1), np.uint8(3), "int16"),
    ],
)
def test_a_gap_keeps_the_dtype_of_the_rows_if_that_holds_its_value(rule, value, dtype):
    assert collate([{"x": None}, {"x": value}], x=rule)["x"].dtype == dtype


def test_nan_is_a_value_and_other_fields_must_still_be_there():
    assert np.isnan(collate([{"x": np.nan}, {}], x=bk.Stack(missing=0))["x"]).tolist() == [
        True,
        False,
    ]
    with pytest.raises(bk.CollateError, match="'y' is in row 0 but not in row 1"):
        collate([{"x": 1, "y": 1}, {}], x=bk.Stack(missing=0))
    with pytest.raises(bk.CollateError, match=r"missing row 1 has shape \(\).\n.*np.full\(\(2,\)"):
        collate([{"x": np.ones(2)}, {}], x=bk.Stack(missing=0))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("transform", [None, bk.transforms.Filter(bool)])
def test_an_integer_key_stays_one_in_a_batch_that_lacks_it(workers, transform):
    samples = [{0: 5, 1: 6, 2: [7]}, {0: 8}]
    fields = {1: bk.Stack(missing=-1), 2: bk.Pad(missing=[0])}
    options = {"fields": fields, "transform": transform, "num_workers": workers}
    with bk.Loader(samples, backend="numpy", **options) as loader:
        batches = [plain(batch) for batch in loader]
    assert batches == [{0: [5], 1: [6], 2: [[7]]}, {0: [8], 1: [-1], 2: [[0]]}]


def test_missing_fills_the_gaps_of_columns():
    import pandas as pd

    frame = pd.DataFrame({"x": pd.array([1, None], "Int16"), "y": [1, 2]})
    fields = {name: bk.Stack(missing=-1) for name in "xyz"}
    (batch,) = bk.Loader(frame, 2, fields=fields, backend="numpy")
    assert plain(batch) == {"x": [1, -1], "y": [1, 2], "z": [-1, -1]}
    assert batch["x"].dtype == np.int16


@pytest.mark.parametrize("axis", [1, -1, (1, 2), (2, 0), (0,), (-3, 1, 2)])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("options", [{}, {"multiple_of": 4}, {"length": 2, "truncate": True}])
def test_any_axes_are_padded_as_numpy_would(axis, side, options):
    axes = [one % 3 for one in np.atleast_1d(axis)]
    sizes = [(1, 3, 2), (3, 1, 0), (2, 2, 3)]
    shapes = [[size if at in axes else 2 for at, size in enumerate(row)] for row in sizes]
    rows = [np.arange(np.prod(shape), dtype="i2").reshape(shape) for shape in shapes]
    rule = bk.Pad(-1, axis=axis, side=side, mask="real", lengths="n", **options)
    batch = collate([{"x": row} for row in rows], x=rule)
    width = options.get("length", options.get("multiple_of", 3))
    assert (batch["x"].dtype, batch["real"].shape) == ("i2", (3, *[width] * len(axes)))
    for at, row in enumerate(rows):
        row = row[(slice(-width, None) if side == "left" else slice(width),) * 3]
        gaps = [width - size if one in axes else 0 for one, size in enumerate(row.shape)]
        gaps = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
        expected = np.pad(row, gaps, constant_values=-1)
        assert np.array_equal(batch["x"][at], expected)
        assert np.array_equal(batch["real"][at], (expected >= 0).any(tuple({0, 1, 2} - {*axes})))
        assert batch["n"][at].tolist() == np.array(row.shape)[np.array(axis)].tolist()


def test_time_major_puts_the_padded_axis_first_and_an_empty_list_has_no_steps():
    rule = bk.Pad(axis=1, time_major=True, mask="real", missing=[])
    batch = collate([{"x": [[1, 2, 3], [4, 5, 6]]}, {}], x=rule)
    assert batch["x"].tolist() == [[[1, 4], [0, 0]], [[2, 5], [0, 0]], [[3, 6], [0, 0]]]
    assert batch["real"].tolist() == [[True, False]] * 3
    assert collate([{}], x=bk.Pad(axis=(0, -1), missing=[]))["x"].shape == (1, 0, 0)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (bk.Pad(axis=2), r"shape \(1, 2\) in row 0, which does not fit axis=2"),
        (bk.Pad(axis=(1, -1)), "each may be named once"),
        (bk.Pad(axis=1), r"\(1, 2\) in row 0 but \(2, 3\) in row 1.\nOnly axis=1"),
        (bk.Pad(axis=(0, 1), length=2), "length 3 in row 1"),
    ],
)
def test_rows_that_do_not_fit_the_axes_are_named(rule, message):
    with pytest.raises(bk.CollateError, match=message):
        collate([{"x": np.ones((1, 2))}, {"x": np.ones((2, 3))}], x=rule)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bk.Pad(axis=()),
        lambda: bk.Pad(axis=(1, 1)),
        lambda: bk.Pad(axis=1.0),
        lambda: bk.Pad(axis=(0, 1), time_major=True),
        lambda: bk.Pad(missing=0),
        lambda: bk.Ragged(missing=0),
        lambda: bk.Stack(missing={}),
    ],
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"axis|missing"):
        make()


@pytest.mark.parametrize(
    ("rule", "shapes"),
    [
        (bk.Pad(axis=-1, mask="m", lengths="n"), [(2, 3, 4, None), (2, None), (2,)]),
        (bk.Pad(axis=(0, 2), mask="m", lengths="n"), [(2, None, 4, None), (2, None, None), (2, 2)]),
        (bk.Pad(axis=1, mask="m", time_major=True), [(None, 2, 3, 5), (None, 2)]),
        (bk.Pad(axis=(1, 2), length=8), [(2, 3, 8, 8)]),
    ],
)
def test_frameworks_are_told_which_axes_vary(rule, shapes):
    from batchkit._loader._handle import Handle
    from batchkit.integrations._layout import columns_of, places

    samples = [{"x": np.ones((3, 4, 5))}] * 2
    loader = bk.Loader(samples, 2, drop_last=True, fields={"x": rule}, backend="numpy")
    (batch,) = loader
    assert [
        column.shape for column in columns_of(places(Handle(loader), batch, 2), batch).values()
    ] == shapes


@pytest.mark.parametrize("axis", [0, 1, (1, 2)])
def test_an_empty_list_stands_for_a_missing_row_on_any_axes(axis):
    rows = [{"x": None}, {"x": np.ones((3, 2, 4), "uint8")}]
    batch = bk.batchify(rows, "numpy", fields={"x": bk.Pad(axis=axis, missing=[], mask="real")})
    assert (batch["x"].dtype, batch["x"].shape) == ("uint8", (2, 3, 2, 4))
    assert batch["x"].sum((1, 2, 3)).tolist() == [0, 24]
    assert batch["real"][1].all() and not batch["real"][0].any()


@pytest.mark.parametrize(
    "values, rule, advice",
    [
        ([np.ones((2, 3)), np.ones((4, 3)), []], None, "Pad()"),
        ([np.ones((2, 3)), np.ones((2, 4))], None, "Pad(axis=1)"),
        ([np.ones((2, 3, 3)), np.ones((4, 3, 3)), np.ones((2, 1, 3))], None, "Pad(axis=(0, 1))"),
        ([np.ones((2, 3)), np.ones((4, 1))], bk.Pad(), "Pad(axis=(0, 1))"),
        ([np.ones((2, 3)), np.ones((4, 1))], bk.Pad(axis=1), "Pad(axis=(0, 1))"),
        ([np.ones((2, 3)), np.ones(2)], None, "Keep()"),
        ([1, None], None, "Stack(missing=0)"),
        ([None, None], bk.Stack(), "Stack(missing=0)"),
        ([[1], None], bk.Pad(), "Pad(missing=[])"),
        ([1, ...], None, "Stack(missing=0)"),
    ],
)
def test_the_error_for_unlike_rows_names_a_rule_that_collates_them(values, rule, advice):
    rows = [{} if value is ... else {"x": value} for value in values]
    with pytest.raises(bk.CollateError) as error:
        bk.batchify(rows, "numpy", fields=rule and {"x": rule})
    assert f"bk.{advice}" in str(error.value)
    assert len(bk.batchify(rows, "numpy", fields={"x": eval(f"bk.{advice}")})["x"]) == len(rows)
