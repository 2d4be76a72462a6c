import datetime
import decimal
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

from batchkit._core._errors import SourceError
from batchkit.sources._tables._frames import arrow_columns, dataframe_columns, series_column

BIG = 2**63 + 1
NOON = datetime.datetime(2031, 2, 3, 12)


@pytest.fixture
def pa():
    import pyarrow

    return pyarrow


def values(column):
    """Every value, read backwards from a pickled copy so that order and pickling count too."""
    column = pickle.loads(pickle.dumps(column))
    rows = np.arange(len(column))[::-1]
    return list(column[rows] if isinstance(column, np.ndarray) else column.take(rows))[::-1]


def assert_same(actual, expected):
    # A repr shows the types of nested values and takes NaN as equal to NaN.
    assert [type(value) for value in actual] == [type(value) for value in expected]
    assert repr(actual) == repr(expected)


def i2(*numbers):
    return np.array(numbers, np.int16)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "complex64", "M8[s]"])
def test_numpy_columns_keep_their_dtype_and_are_not_copied(dtype):
    frame = pd.DataFrame({"x": np.arange(3).astype(dtype)})
    column = dataframe_columns(frame)["x"]
    assert column.dtype == dtype
    assert np.shares_memory(column, frame["x"].to_numpy())


def test_rows_are_by_position_whatever_the_index():
    columns = dataframe_columns(pd.DataFrame({0: [5, 6, 7], "s": list("abc")}, index=[2, 2, 0]))
    assert {name: values(c) for name, c in columns.items()} == {0: [5, 6, 7], "s": list("abc")}


@pytest.mark.parametrize(
    "series, expected",
    [
        (pd.Series([1, 2], dtype="Int16"), i2(1, 2)),
        (pd.Series([True, False], dtype="boolean"), np.array([True, False])),
        (pd.Series([1.5, None], dtype="Float32"), np.array([1.5, np.nan], "f4")),
        (pd.Series(i2(7, 3, 7), dtype="category"), i2(7, 3, 7)),
        (pd.Series([0.5, None], dtype="category"), np.array([0.5, np.nan])),
        (
            pd.Series([NOON, None], dtype="M8[s]").astype("category"),
            np.array([NOON, None], "M8[s]"),
        ),
        (pd.Series(pd.arrays.SparseArray(i2(0, 4))), i2(0, 4)),
    ],
)
def test_pandas_types_that_numpy_can_hold_become_arrays(series, expected):
    column = series_column(series)
    assert column.dtype == expected.dtype
    np.testing.assert_array_equal(column, expected)


@pytest.mark.parametrize(
    "expected, dtype",
    [
        ([np.uint64(BIG), None], "UInt64"),
        ([np.True_, None], "boolean"),
        (["a", None], "string"),
        (["b", None, "a"], "category"),
        ([None, None], pd.CategoricalDtype(["a"])),
        ([np.int64(2**60 + 1), None], pd.CategoricalDtype([2**60 + 1])),
        ([pd.Timestamp("2031-02-03 04:05:06.000000007", tz="Asia/Tokyo"), None], None),
        ([pd.Period("2031-02-03 04:00", "15min"), None], None),
        ([[1, 2], {"a": 1}, "x", None], object),
    ],
)
def test_other_pandas_types_give_their_values_and_none(expected, dtype):
    assert_same(values(series_column(pd.Series(expected, dtype=dtype))), expected)


def test_duplicate_dataframe_columns_are_refused():
    with pytest.raises(SourceError, match="2 columns named 'a'"):
        dataframe_columns(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def arrow_cases(pa):
    nan, one, two = np.float32("nan"), np.int16(1), np.int16(2)
    aware = NOON.replace(tzinfo=datetime.timezone.utc)
    record = pa.struct({"n": pa.int16(), "v": pa.list_(pa.int16())})
    ragged = [[1, 2], None, [], [1, None]], [i2(1, 2), None, i2(), [one, None]]
    return [
        (pa.uint64(), [BIG, None], [np.uint64(BIG), None]),
        (pa.float32(), [1.5, None], [np.float32(1.5), nan]),
        (pa.bool_(), [True, False, True], [np.True_, np.False_, np.True_]),
        (pa.bool_(), [True, None, False], [np.True_, None, np.False_]),
        (pa.string(), ["é", None], ["é", None]),
        (pa.string_view(), ["é" * 20, None], ["é" * 20, None]),
        (pa.binary(), [b"a\0", None], [b"a\0", None]),
        (pa.null(), [None], [None]),
        (pa.decimal128(3, 2), [decimal.Decimal("1.10")], [decimal.Decimal("1.10")]),
        (pa.timestamp("ns"), [7, None], list(np.array([7, "NaT"], "M8[ns]"))),
        (pa.date32(), [-1, None], list(np.array(["1969-12-31", "NaT"], "M8[D]"))),
        (pa.time64("ns"), [7], [np.timedelta64(7, "ns")]),
        (
            pa.timestamp("s", "+00:00"),
            [aware],
            pa.array([aware], pa.timestamp("s", "+00:00")).tolist(),
        ),
        (pa.dictionary(pa.int8(), pa.string()), ["b", None, "a"], ["b", None, "a"]),
        (pa.dictionary(pa.int8(), pa.int16()), [2, None, 1], [two, None, one]),
        (pa.dictionary(pa.int8(), pa.float32()), [2, None], [np.float32(2), nan]),
        (pa.run_end_encoded(pa.int32(), pa.int16()), [2, 2, 1], [two, two, one]),
        (pa.list_(pa.int16()), *ragged),
        (pa.large_list(pa.int16()), *ragged),
        (pa.list_view(pa.int16()), *ragged),
        (pa.list_(pa.float32()), [[1, None]], [np.array([1, nan], "f4")]),
        (pa.list_(pa.bool_()), [[True, False]], [np.array([True, False])]),
        (pa.list_(pa.string()), [["a"], []], [["a"], []]),
        (pa.list_(pa.int16(), 2), [[1, 2], [3, 4]], [i2(1, 2), i2(3, 4)]),
        (pa.list_(pa.int16(), 2), [[1, 2], None, [1, None]], [i2(1, 2), None, [one, None]]),
        (pa.list_(pa.list_(pa.int16())), [[[1], [2]], [[1], []]], [i2([1], [2]), [i2(1), i2()]]),
        (record, [{"n": 1, "v": [2]}, None], [{"n": one, "v": i2(2)}, None]),
        (pa.list_(record), [[{"v": [2]}]], [[{"n": None, "v": i2(2)}]]),
        (pa.map_(pa.string(), pa.int8()), [[("a", 1)]], [[("a", 1)]]),
    ]


@pytest.mark.main_env("pyarrow")
@pytest.mark.parametrize("cuts", [[0, 20], [3, 20], [1, 2, 2, 11, 20], [4, 4]])
def test_arrow_values_are_the_same_however_the_array_is_sliced_and_chunked(pa, cuts):
    for kind, given, expected in arrow_cases(pa):
        array = pa.array(given * 20, kind)
        chunks = pa.chunked_array([array[start:stop] for start, stop in itertools.pairwise(cuts)])
        column = arrow_columns(pa.table({"x": chunks}))["x"]
        assert_same(values(column), (expected * 20)[cuts[0] : cuts[-1]])


@pytest.mark.main_env("pyarrow")
def test_arrow_numbers_and_tensors_are_arrays_and_are_not_copied(pa):
    images = np.arange(48, dtype=np.uint8).reshape(4, 3, 4)
    lists = pa.FixedSizeListArray.from_arrays(images.ravel(), 4)
    batch = pa.record_batch(
        {
            "flat": images.ravel()[:4],
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "lists": pa.FixedSizeListArray.from_arrays(lists, 3),
        }
    )
    columns = arrow_columns(batch.slice(1))
    assert columns["flat"].tolist() == [1, 2, 3]
    assert columns["tensor"].tolist() == columns["lists"].tolist() == images[1:].tolist()
    assert all(c.dtype == np.uint8 and np.shares_memory(c, images) for c in columns.values())


@pytest.mark.main_env("pyarrow")
@pytest.mark.parametrize("gap", [[], [None]])
def test_permuted_tensors_have_their_logical_shape(pa, gap):
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=[2, 0, 1])
    storage = pa.array([list(range(24)), *gap], kind.storage_type)
    array = pa.ExtensionArray.from_storage(kind, storage)
    # As the format defines it. pyarrow's to_numpy_ndarray scrambles this permutation.
    expected = np.arange(24, dtype=np.int16).reshape(2, 3, 4).transpose(2, 0, 1)
    assert_same(values(arrow_columns(pa.table({"x": array}))["x"]), [expected, *gap])


@pytest.mark.main_env("pyarrow")
def test_a_frame_gives_the_same_values_through_arrow(pa):
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], "int16[pyarrow]"),
            "s": pd.array(["a", None, "c"], "string[pyarrow]"),
            "p": [pd.Period("2031-02", "M"), None, pd.Period("2031-04", "M")],
        },
        index=[9, 4, 7],
    )
    expected = {
        "n": [1, None, 3],
        "s": ["a", None, "c"],
        "p": [pd.Period("2031-02", "M"), None, pd.Period("2031-04", "M")],
    }
    for columns in dataframe_columns(frame), arrow_columns(pa.Table.from_pandas(frame)):
        assert {name: values(column) for name, column in columns.items()} == expected


@pytest.mark.main_env("pyarrow")
def test_duplicate_arrow_columns_are_refused(pa):
    with pytest.raises(SourceError, match="2 columns named 'a'"):
        arrow_columns(pa.table([[1], [2]], names=["a", "a"]))
