import collections
import dataclasses
import datetime as dt
import decimal
import enum
import pathlib
import uuid
import zoneinfo

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit.serde import dumps, loads
from tests.support import plain

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
NESTED = np.dtype([("id", ">i2"), ("at", [("xy", "f4", (2,)), ("day", "M8[D]")])], align=True)


def assert_same(back, value):
    assert type(back) is type(value)
    if isinstance(value, (np.ndarray, np.generic)):
        assert (back.dtype, back.shape) == (value.dtype, value.shape)
        assert repr(back.tolist()) == repr(value.tolist())
    elif isinstance(value, (set, frozenset)):
        assert back == value
    else:
        assert repr(back) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        *[None, True, -0.0, float("nan"), 1 - 2j, "é", "\ud800", b"\0", bytearray(b"a")],
        *[-(2**63), 2**64 - 1, 2**64, -(2**63) - 1, -(10**40)],
        *[(), (1, [2, (3,)]), {1, "a"}, frozenset({(1, 2)}), {"\ud800": ["\udc80"]}],
        {1: "a", None: "b", (2, "c"): "d", 2**70: 1.5, b"e": {}, dt.date(2031, 2, 3): 0},
        *[decimal.Decimal("1.10"), uuid.UUID(int=7), pathlib.Path("a/b.txt")],
        *[dt.time(4, 5, 6, 7), dt.timedelta(-1, 2, 3), dt.datetime.min, dt.datetime.max],
        dt.datetime(2031, 2, 3, tzinfo=dt.timezone(dt.timedelta(hours=-3.5))),
        dt.datetime(2031, 10, 26, 2, 30, tzinfo=BERLIN, fold=1),
        *[
            np.float64(0.1),
            np.uint64(2**64 - 1),
            np.True_,
            np.str_("a"),
            np.str_(""),
            np.bytes_(b"a"),
        ],
        *[np.datetime64("NaT"), np.timedelta64(3, "15m"), np.ones(1, NESTED)[0]],
        *[msgpack.ExtType(5, b"ab"), msgpack.Timestamp(1, 2)],
    ],
    ids=lambda value: type(value).__name__,
)
def test_value_comes_back_with_its_type(value):
    assert_same(loads(dumps(value)), value)


@pytest.mark.parametrize(
    "dtype",
    [*"?bBhHiIlLqQefdgFDG", ">i4", ">f8", "M8[ns]", "m8[2D]", "S3", "U3", "V8", "O", NESTED],
    ids=str,
)
def test_array_of_any_dtype_and_layout_comes_back_writable(dtype):
    whole = np.arange(6).astype(dtype).reshape(2, 3)
    for array in (whole, whole.T, whole[::-1, 1], whole[1, 1, ...], whole[:0], whole[:, :0]):
        back = loads(dumps(array))
        assert_same(back, array)
        assert back.flags.writeable


def test_integers_too_long_to_print_come_back():
    value = {10**5000: [-(10**5000)]}
    assert loads(dumps(value)) == value


def test_decoded_array_does_not_alias_the_bytes():
    data = bytearray(dumps(np.zeros(3)))
    array = loads(data)
    array += 1
    assert loads(memoryview(data)).tolist() == [0, 0, 0]


def test_bfloat16_and_its_kin_come_back():
    import ml_dtypes

    for kind in vars(ml_dtypes).values():
        if isinstance(kind, type) and issubclass(kind, np.generic):
            assert_same(loads(dumps(np.ones(3, kind))), np.ones(3, kind))
            assert_same(loads(dumps(kind(1))), kind(1))


def test_object_array_keeps_its_parts_on_the_host(backend):
    array = np.empty(3, object)
    array[:] = [np.arange(2), (1, 2), None]
    assert_same(loads(dumps(array), backend), array)


@pytest.mark.main_env
def test_strings_of_any_length_come_back():
    array = np.array([["a", "é" * 40]], "T")
    assert_same(loads(dumps(array)), array)


def test_pandas_values_come_back():
    import pandas as pd

    periods = [
        pd.Period("2031-02-03 04:00", freq) for freq in ("15min", "h", "W-TUE", "M", "Q-NOV")
    ]
    stamps = [pd.Timestamp("2031-02-03 04:05:06.000000007"), pd.Timestamp("3000-01-01")]
    for value in (*periods, *stamps, pd.Timedelta(5, "ns"), pd.NaT, pd.NA):
        assert_same(loads(dumps(value)), value)
    assert [period.freq for period in loads(dumps(periods))] == [period.freq for period in periods]
    repeated_hour = pd.Timestamp("2031-10-26 01:30", tz="UTC").tz_convert("Europe/Berlin")
    for value in (repeated_hour, repeated_hour.to_pydatetime()):
        back = loads(dumps(value))
        assert (back.isoformat(), str(back.tzinfo)) == (value.isoformat(), "Europe/Berlin")


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_pandas_times_in_a_column_keep_their_own_units_zones_and_instants(unit):
    import pandas as pd

    hours = pd.date_range("2031-10-25 23:30", periods=4, freq="h", tz="UTC", unit=unit)
    stamps = [*hours.tz_convert("Europe/Berlin"), *hours.tz_convert(None), *hours.as_unit("ms")]
    values = [*stamps, hours[0] - hours[1]]
    assert [(str(it), it.unit) for it in loads(dumps(values))] == [
        (str(it), it.unit) for it in values
    ]
    assert [it.fold for it in loads(dumps(stamps[:4]))] == [0, 0, 1, 0]


def test_subclasses_of_containers_come_back_plain():
    value = collections.OrderedDict(a=collections.Counter("b"))
    assert_same(loads(dumps(value)), {"a": {"b": 1}})


leaves = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.datetimes()


@settings(max_examples=60)
@given(
    st.recursive(
        leaves | st.floats(),
        lambda part: st.lists(part) | st.tuples(part, part) | st.dictionaries(leaves, part),
        max_leaves=12,
    )
)
def test_any_tree_comes_back(value):
    assert_same(loads(dumps(value)), value)


def test_bytes_are_the_same_from_every_framework_and_load_in_any(backend):
    sample = {code: np.arange(3).astype(code) for code in "?bBief"}
    samples = [{**sample, "none": np.zeros(0, "f4"), "name": "a"}] * 2
    data = dumps(bk.batchify(samples))
    assert dumps(bk.batchify(samples, backend)) == data
    with bk.use_backend(backend) as batcher:
        batch = loads(data)
        assert dumps(bk.convert(np.array(1.5, "f4"))) == dumps(np.array(1.5, "f4"))
    assert all(batcher.owns(batch[key]) for key in sample)
    assert (plain(batch["f"] + 1), dumps(batch)) == ([[1, 2, 3]] * 2, data)


@pytest.mark.backend("torch", "tensorflow")
def test_bfloat16_crosses_frameworks():
    import tensorflow as tf
    import torch

    data = dumps(torch.tensor([1.5], dtype=torch.bfloat16))
    assert data == dumps(tf.constant([1.5], tf.bfloat16))
    assert (loads(data, "tf").dtype, loads(data, "torch").dtype) == (tf.bfloat16, torch.bfloat16)


def test_gaps_in_records_do_not_leak_memory_into_the_bytes():
    dirty = np.full(NESTED.itemsize, 255, np.uint8).view(NESTED)
    dirty["id"], dirty["at"]["xy"], dirty["at"]["day"] = 0, 0, 0
    assert dumps(dirty) == dumps(np.zeros(1, NESTED))


@dataclasses.dataclass
class Box:
    inside: object


def test_registered_type_comes_back_and_may_hold_anything():
    bk.serde.register(Box, "tests.Box", lambda box: box.inside, Box)
    value = {"a": Box([Box((1, np.arange(2)))])}
    assert_same(loads(dumps(value)), value)
    with pytest.raises(bk.SerdeError, match=r"'tests.Lid', which is not registered.*\n.*register"):
        loads(dumps(Box(1)).replace(b"Box", b"Lid"))


def test_registration_is_checked_and_its_failures_name_the_field():
    class Odd:
        pass

    bk.serde.register(Odd, "tests.Odd", lambda odd: odd.missing, float)
    with pytest.raises(bk.SerdeError, match=r"field 'a': the encode function of 'tests\.Odd'"):
        dumps({"a": Odd()})
    bk.serde.register(Odd, "tests.Odd", lambda odd: "x", float)
    with pytest.raises(bk.SerdeError, match=r"field 'a': the decode function of 'tests\.Odd'"):
        loads(dumps({"a": Odd()}))
    with pytest.raises(bk.SerdeError, match=r"registered for .*Odd"):
        bk.serde.register(Box, "tests.Odd", vars, Box)
    with pytest.raises(bk.SerdeError, match="fixed"):
        bk.serde.register(dict, "tests.dict", vars, dict)
    with pytest.raises(TypeError, match="a class and a name"):
        bk.serde.register("tests.Odd", Odd, vars, Odd)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), r"holds a object, .*\n.*bk\.serde\.register"),
        (len, "holds a builtin_function_or_method"),
        (enum.IntEnum("Label", "CAT").CAT, r"holds a .*Label"),
        (collections.namedtuple("Pair", "x y")(1, 2), r"holds a .*Pair"),
        (dataclasses.make_dataclass("Empty", [])(), r"holds a .*Empty"),
        (msgpack.ExtType(66, b"\1tuple"), r"holds a .*ExtType"),
        (np.zeros(1, [("a", "O")]), "cannot be encoded: the dtype object"),
        (np.ma.array([1], mask=[1]), "would lose its mask"),
        (np.broadcast_to(np.uint8(0), (2**32,)), r"4294967296 bytes.*\nSplit it"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_is_refused_by_field(value, words):
    with pytest.raises(bk.SerdeError, match=rf"field 'a\.0'.*{words}"):
        dumps({"a": [value]})


def test_intervals_and_keys_that_cannot_be_printed_round_trip():
    import pandas as pd

    value = {(10**5000,): [pd.Interval(0.5, 1, "left")]}
    assert bool(bk.serde.loads(bk.serde.dumps(value)) == value)
