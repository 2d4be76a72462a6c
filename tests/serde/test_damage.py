"""Bad bytes give a SerdeError: no other exception, no crash and no large allocation."""

import contextlib
import datetime as dt
import decimal
import pickle
import sys
import tracemalloc
import zoneinfo

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit.serde import dumps, loads
from batchkit.serde._decoder import Decoder
from batchkit.serde._values import BUILDERS


def tagged(kind, *parts):
    return [msgpack.ExtType(66, b"\1" + kind.encode()), *parts]


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def document():
    import pandas as pd

    data = dumps(
        {
            "batch": bk.batchify([{"x": np.float32(1), "name": "a"}] * 2),
            (1, 2**70): [np.zeros(1, [("a", "i2", 2)]), np.array([None]), np.int8(1), {1}],
            "when": dt.datetime(2031, 2, 3, tzinfo=zoneinfo.ZoneInfo("UTC")),
            "more": [pd.Period("2031-02", "M"), pd.Timestamp(5), decimal.Decimal(1), "\ud800"],
        }
    )
    loads(data)  # Imports and caches are not what is measured.
    return data


def test_truncation_at_every_length_is_found(document):
    with little_memory():
        for length in range(len(document)):
            with pytest.raises(bk.SerdeError, match="cut short"):
                loads(document[:length])


def test_trailing_bytes_are_found(document):
    with pytest.raises(bk.SerdeError, match="1 bytes follow"):
        loads(document + b"\0")


@pytest.mark.filterwarnings("ignore::FutureWarning")  # pandas, on old names of frequencies.
def test_changed_byte_anywhere_gives_a_value_or_a_serde_error(document):
    with little_memory():
        for at, byte in enumerate(document):
            for other in (byte ^ 1, byte ^ 0x20, byte ^ 0x80, 0xC6, 0xDD, 0xDF):
                with contextlib.suppress(bk.SerdeError):
                    loads(document[:at] + bytes([other]) + document[at + 1 :])


def test_any_flipped_bit_in_an_array_is_found():
    data = dumps(np.arange(6, dtype="f4").reshape(2, 3))
    # Before this, a flip can make the tag some other valid value, and so the array a list.
    start = data.index(b"\1array")
    for at, byte in enumerate(data[start:], start):
        for bit in range(8):
            with pytest.raises(bk.SerdeError):
                loads(data[:at] + bytes([byte ^ 1 << bit]) + data[at + 1 :])


def test_damage_is_reported_with_its_field():
    data = dumps({"a": {"b": np.frombuffer(b"good", "u1")}}).replace(b"good", b"evil")
    with pytest.raises(bk.SerdeError, match=r"field 'a.b' .* checksum is wrong.\n.*damaged"):
        loads(data)


RECORD = {"names": ["a"], "formats": ["|u1"], "offsets": [0], "itemsize": 1}


@pytest.mark.parametrize(
    "data",
    [
        *[bytes([head]) + b"\x7f\xff\xff\xff" + bytes(9) for head in b"\xc6\xc9\xdb\xdd\xdf"],
        b"\xdc\xff\xff" * 1000 + bytes(70_000),
        b"\x91" * 100_000 + b"\0",
        b"\x81\0" * 101 + b"\0",
        b"\xc1",
        b"\xa1\xff",
        b"\x81\x90\0",
        pickle.dumps([1]),
        *map(
            msgpack.packb,
            [
                tagged("array", "<f8", [2**40], b"", None),
                tagged("array", "<f8", [2**32, 2**32], b"", None),
                tagged("array", "<f8", [0, 2**63], b"", None),
                tagged("array", "|u1", [-1], b"a", None),
                tagged("array", "|u1", [1] * 33, b"a", None),
                tagged("array", "|V0", [2**40], b"", None),
                tagged("array", "|O", [1], bytes(8), None),
                tagged("array", {**RECORD, "formats": ["|O8"], "itemsize": 8}, [], bytes(8), None),
                tagged("array", {**RECORD, "offsets": [99]}, [1], b"a", None),
                tagged("array", {**RECORD, "itemsize": 2**30}, [1], b"a", None),
                tagged("scalar", "|S999999999", b"a"),
                tagged("objects", [2**40], 1),
                tagged("bytearray", 2**40),
                tagged("np.bytes", 2**40),
                tagged("int", 2**40),
                tagged("dict", 1),
                tagged("set", []),
                tagged("batch", [[1], 2**40, None, None], {}),
                tagged("batch", None, ["tuple"]),
                tagged("pickle", pickle.dumps(1), []),
                tagged("slot", "|u1", [1], 0),
                tagged("tuple")[0],
                [1, *tagged("tuple")],
            ],
        ),
    ],
    ids=lambda data: data[:24].hex(),
)
def test_lying_or_malformed_input_is_refused_in_little_memory(data):
    with little_memory(), pytest.raises(bk.SerdeError):
        loads(data)


def test_input_that_would_take_quadratic_time_is_refused():
    keys = [tagged("int", (sys.hash_info.modulus * n).to_bytes(12, "big")) for n in range(1025)]
    pairs = [part for key in keys for part in (key, None)]
    for node in (tagged("set", *keys), tagged("frozenset", *keys), tagged("dict", *pairs)):
        with pytest.raises(bk.SerdeError, match="keys have one hash"):
            loads(msgpack.packb(node))
    with pytest.raises(bk.SerdeError, match="frequency is malformed"):
        loads(msgpack.packb(tagged("pd.Period", 1, "1" * 30_000)))


def with_the_hash_of_5(size, number=0):
    big = (1 << 8 * size) + sys.hash_info.modulus * number
    return big - (1 << 8 * size) % sys.hash_info.modulus + 5


@pytest.mark.parametrize("wrap", [lambda key: key, lambda key: (1, frozenset([key]))])
@pytest.mark.parametrize(("size", "count"), [(200_000, 1), (1000, 100)])
def test_long_integers_that_would_be_compared_with_decimals_are_refused(wrap, size, count):
    keys = [with_the_hash_of_5(size, n) for n in range(count)]
    keys += [decimal.Decimal(5 + sys.hash_info.modulus * n) for n in range(count)]
    keys = [msgpack.unpackb(dumps(wrap(key))) for key in keys]
    pairs = [part for key in keys for part in (key, None)]
    for node in (tagged("set", *keys), tagged("frozenset", *keys), tagged("dict", *pairs)):
        with pytest.raises(bk.SerdeError, match=r"(?s)'tags'.*Decimals.*65536 bytes"):
            loads(msgpack.packb({"tags": node}))


def test_long_integers_load_beside_decimals_wherever_that_is_quick():
    long = with_the_hash_of_5(200_000)
    for keys in ({long, decimal.Decimal(6), (long,)}, {long, 5}):
        assert loads(dumps(keys)) == keys
    keys = {with_the_hash_of_5(5000), decimal.Decimal(5)}
    assert loads(dumps(keys)) == keys


def test_names_in_the_bytes_are_never_imported():
    for node in (tagged("registered", "this", 1), tagged("this"), tagged("scalar", "this", b"")):
        with pytest.raises(bk.SerdeError):
            loads(msgpack.packb(node))
    assert loads(msgpack.packb(tagged("time", 1, 0, 0, 0, 0, None, "../this"))) == dt.time(1)
    assert "this" not in sys.modules


def in_object_array(value):
    array = np.empty(1, object)
    array[0] = value
    return array


@pytest.mark.parametrize(
    "wrap",
    [lambda v: [v], lambda v: (v,), lambda v: {1: v}, lambda v: bk.Batch({1: v}), in_object_array],
)
def test_whatever_is_shallow_enough_to_write_can_be_read(wrap):
    value = 0
    for _ in range(100):
        value = wrap(value)
    data = dumps(value)
    assert dumps(loads(data)) == data
    for too_deep in (lambda: dumps(wrap(value)), lambda: loads(b"\x91" + data)):
        with pytest.raises(bk.SerdeError, match="more than 100 levels deep"):
            too_deep()


def test_value_that_contains_itself_is_refused():
    value = {}
    value["self"] = [value]
    with pytest.raises(bk.SerdeError, match="contains itself"):
        dumps(value)


def test_text_is_not_taken_for_bytes():
    with pytest.raises(TypeError, match="takes bytes, not str"):
        loads("batch.msgpack")


atoms = st.sampled_from([None, True, 0, 1, -1, 2**63, 0.5, "", "D", "ns", "|u1", b"", b"a", RECORD])
kinds = st.sampled_from([*Decoder.kinds, *BUILDERS])


def containers(part):
    parts = st.lists(part, max_size=4)
    return parts | st.builds(lambda kind, parts: tagged(kind, *parts), kinds, parts)


@settings(max_examples=400)
@given(containers(st.recursive(atoms, containers, max_leaves=4)))
def test_any_parts_under_any_tag_give_a_value_or_a_serde_error(node):
    with contextlib.suppress(bk.SerdeError):
        loads(msgpack.packb(node))


@pytest.mark.parametrize("seconds", [2**40, -(2**40), 253_402_300_799])
def test_a_timestamp_beyond_its_zones_rules_keeps_its_instant_and_offset(seconds):
    stamp = loads(msgpack.packb(tagged("pd.Timestamp", seconds, "s", 3600 * 10**6, "Europe/Paris")))
    assert stamp.asm8 == np.datetime64(seconds, "s")
    assert stamp.tzinfo == dt.timezone(dt.timedelta(hours=1))
