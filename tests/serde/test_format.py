"""Stored bytes must load for ever, so they are pinned here."""

import datetime as dt
import decimal
import pathlib
import uuid
import zlib
import zoneinfo

import msgpack
import numpy as np
import pytest

import batchkit as bk
from batchkit.serde import dumps, loads
from batchkit.serde._encoder import Encoder


def tagged(kind, *parts):
    return [msgpack.ExtType(66, b"\1" + kind.encode()), *parts]


def array(dtype, shape, data):
    return tagged("array", dtype, shape, data, zlib.crc32(msgpack.packb([dtype, shape]) + data))


@pytest.mark.parametrize(
    ("value", "pinned"),
    [
        ({"a": [1, -1, 0.5, None, True, b"b"]}, "81 a161 96 01 ff cb3fe0000000000000 c0 c3 c40162"),
        ((1,), "92 c70642 017475706c65 01"),
        (2**64, "92 d642 01696e74 c409 010000000000000000"),
        (np.array([1, 2], "<i2"), "95 c70642 016172726179 a33c6932 9102 c40401000200 ceb6bee7e7"),
    ],
)
def test_bytes_are_pinned(value, pinned):
    assert dumps(value) == bytes.fromhex(pinned)
    assert repr(loads(bytes.fromhex(pinned))) == repr(value)


def test_each_kind_has_its_documented_parts():
    import ml_dtypes
    import pandas as pd

    berlin = zoneinfo.ZoneInfo("Europe/Berlin")
    record = {"names": ["a"], "formats": [["|u1", [2]]], "offsets": [0], "itemsize": 2}
    for value, parts in [
        (np.array([[1]], ">u2"), array(">u2", [1, 1], b"\0\1")),
        (np.array(1, ml_dtypes.bfloat16), array("bfloat16", [], b"\x80\x3f")),
        (np.ones(1, [("a", "u1", 2)]), array(record, [1], b"\1\1")),
        (np.array([None, 1]), tagged("objects", [2], None, 1)),
        (np.int8(-1), tagged("scalar", "|i1", b"\xff")),
        (np.str_("a"), tagged("np.str", "a")),
        (np.bytes_(b"a"), tagged("np.bytes", b"a")),
        (bk.Batch(a=1), tagged("batch", None, {"a": 1})),
        (bk.batchify([("a",)]), tagged("batch", [[0], 1, None, None], tagged("tuple", ["a"]))),
        ({1: 2, "a": 3}, tagged("dict", 1, 2, "a", 3)),
        ("\ud800", tagged("str", b"\xed\xa0\x80")),
        ({"b", "a"}, tagged("set", "a", "b")),
        (frozenset({1}), tagged("frozenset", 1)),
        (1 + 2j, tagged("complex", 1.0, 2.0)),
        (bytearray(b"a"), tagged("bytearray", b"a")),
        (decimal.Decimal("1.10"), tagged("decimal", "1.10")),
        (uuid.UUID(int=1), tagged("uuid", "00000000-0000-0000-0000-000000000001")),
        (pathlib.Path("a/b"), tagged("path", "a/b")),
        (dt.date(2031, 2, 3), tagged("date", 2031, 2, 3)),
        (dt.time(4, 5, 6, 7), tagged("time", 4, 5, 6, 7, 0, None, None)),
        (
            dt.datetime(2031, 2, 3, 4, tzinfo=berlin),
            tagged("datetime", 2031, 2, 3, 4, 0, 0, 0, 0, 3600 * 10**6, "Europe/Berlin"),
        ),
        (dt.timedelta(1, 2, 3), tagged("timedelta", 1, 2, 3)),
        (pd.Period("1970-02", "M"), tagged("pd.Period", 1, "M")),
        (pd.Timestamp(5), tagged("pd.Timestamp", 5, "ns", None, None)),
        (pd.Timedelta(5), tagged("pd.Timedelta", 5, "ns")),
        (pd.NaT, tagged("pd.NaT")),
        (pd.NA, tagged("pd.NA")),
    ]:
        assert dumps(value) == msgpack.packb(parts), value
        assert dumps(loads(msgpack.packb(parts))) == msgpack.packb(parts), value


def test_another_writer_may_leave_the_checksum_out_and_use_any_keys():
    value = loads(msgpack.packb({7: tagged("array", "|u1", [2], b"\1\2", None)}))
    assert value[7].tolist() == [1, 2]


def test_newer_version_asks_for_an_upgrade():
    with pytest.raises(bk.SerdeError, match=r"format version 2.*\nUpgrade"):
        loads(msgpack.packb([msgpack.ExtType(66, b"\2tuple")]))


@pytest.mark.parametrize(
    "odd", [None, -0.0, float("nan"), -(2**63), 2**64, "\ud800", [b"a"], (1, 2), np.arange(3)]
)
def test_a_block_of_values_has_the_bytes_that_each_has_alone(odd):
    values = [{"ids": [1, 2], "text": "é"}, 7, "x", odd, {"x": odd}]
    assert list(Encoder().dumps_each(values)) == list(map(bk.serde.dumps, values))
