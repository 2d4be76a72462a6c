"""The compiled writer and reader, against the walks in Python."""

import dataclasses
import datetime as dt
import enum
import pickle
import zoneinfo

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import batchkit as bk
from batchkit._core._entries import Entries
from batchkit._memory._shared import Slot
from batchkit.serde import _decoder, _encoder, _kernel, dumps, loads
from batchkit.serde._classes import ClassList
from batchkit.serde._wire import WireDecoder, WireEncoder

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
SIZES = [0, 1, 15, 16, 31, 32, 255, 256, 4095, 4096, 16_384, 16_385, 65_535, 65_536]
EDGES = [sign * 2**bits + by for sign in (1, -1) for bits in range(66) for by in (-1, 0)]


@dataclasses.dataclass
class Box:
    value: object


class Colour(enum.Enum):
    RED = 1


class Meddler:
    def __init__(self, change):
        self.change = change


bk.serde.register(Meddler, "tests.Meddler", lambda it: it.change() and None, lambda _: "met")


def both_ways(function, *args):
    def outcome():
        try:
            return exactly(function(*args))
        except bk.SerdeError as error:
            return str(error)

    compiled = outcome()
    with pytest.MonkeyPatch.context() as patch:
        for module in _encoder, _decoder:
            patch.setattr(module, "_COMPILED", False)
        assert compiled == outcome()
    return compiled


def exactly(value):
    if isinstance(value, (list, tuple)):
        return type(value), list(map(exactly, value))
    if isinstance(value, dict):
        return type(value), exactly(list(value.items()))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.shape, exactly(value.tolist())
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, (set, frozenset)):
        return type(value), sorted(map(repr, value))
    return exactly(vars(value)) if type(value) is Box else pickle.dumps(value)


dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes()
zones = st.sampled_from([None, dt.UTC, BERLIN, dt.timezone(-dt.timedelta(0, 5, 7))])
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from(EDGES),
    st.floats(),
    st.text(max_size=40),
    st.binary(),
    st.decimals(allow_nan=False),
    st.dates(),
    st.datetimes(timezones=zones),
    st.frozensets(st.integers()),
    dtypes.flatmap(lambda dtype: arrays.arrays(dtype, 1)).map(lambda array: array[0]),
    arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0)).map(np.transpose),
)


def containers(part):
    lists, fields = st.lists(part, max_size=4), st.dictionaries(st.text(max_size=2), part)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(lambda items: np.fromiter(items, object, len(items))),
        fields,
        fields.map(bk.Batch),
        st.dictionaries(st.integers() | st.tuples(st.text()), part, max_size=2),
    )


values = st.recursive(leaves, containers, max_leaves=8)


@settings(max_examples=300, deadline=None)
@given(values)
def test_the_kernel_writes_and_reads_any_common_value_as_its_twin_does(value):
    both_ways(dumps, value)
    data = dumps(value)
    read = _kernel.read(_decoder.Decoder(), memoryview(data))
    assert exactly(read) == both_ways(loads, data)


@pytest.mark.parametrize("size", SIZES)
def test_each_size_has_msgpacks_own_bytes(size):
    plain = ["a" * size, "é" * size, b"b" * size, [0] * size, dict.fromkeys(map(str, range(size)))]
    plain += [number for number in EDGES if -(2**63) <= number < 2**64]
    assert dumps(plain) == msgpack.packb(plain)
    assert _kernel.read(_decoder.Decoder(), memoryview(dumps(plain))) == plain
    for array in np.arange(size, dtype="u1"), np.arange(2 * size).astype(">M8[s]")[::2]:
        both_ways(dumps, {"a": bk.Batch(b=[array])})
        assert exactly(loads(dumps(array))) == exactly(array)


def test_numpy_numbers_keep_their_types_and_units_in_runs_and_in_turn():
    units = ["M8[s]", "M8[1000ms]", "M8[ms]", "m8[s]", "m8[2s]"]
    kinds = [np.arange(3).astype(dtype) for dtype in [*"?bBhHiIlLqQefdFD", *units]]
    value = [list(map(list, kinds)), list(zip(*kinds)), [np.int8(1), [1, 2, 3], None, np.int8(2)]]
    both_ways(dumps, value)
    data = dumps(value)
    assert dumps(_kernel.read(_decoder.Decoder(), memoryview(data))) == data
    both_ways(loads, data)
    both_ways(loads, data.replace(b"<", b">"))


@pytest.mark.parametrize("levels", range(97, 101))
def test_a_repeated_numpy_number_counts_towards_the_depth(levels):
    number, nested = dumps(np.int8(1)), np.int8(1)
    for _ in range(levels):
        nested = [nested]
    both_ways(dumps, [np.int8(1), nested])
    both_ways(loads, b"\x92" + number + b"\x91" * levels + number)


@pytest.mark.parametrize("count", [1, 7, 8, 1024, 1025])
def test_dicts_with_integer_keys_are_the_same_without_the_kernel(count):
    for last in "a", -(2**63), 2**63, 2**64, True, "\ud800":
        value = {**dict.fromkeys(range(2, count + 1), (1,)), last: [], 0: {5: 6}}
        both_ways(dumps, value)
        assert both_ways(loads, dumps(value)) == exactly(value)


def test_times_keep_their_instants_where_a_zones_offset_changes():
    times = [dt.datetime(2031, 10, 26, 2, tzinfo=BERLIN, fold=fold) for fold in (0, 1, 0)]
    times += [dt.datetime(2031, 1, 1), times[1].astimezone(dt.UTC), times[0]]
    assert exactly(loads(dumps(times))) == exactly(times)
    tag = msgpack.ExtType(66, b"\1datetime")
    for hours in range(4):
        node = [tag, 2031, 10, 26, 2, 0, 0, 0, 0, hours * 3600 * 10**6, "Europe/Berlin"]
        both_ways(loads, msgpack.packb(node))
        assert loads(msgpack.packb(node)).utcoffset() == dt.timedelta(hours=hours)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_damaged_bytes_give_what_they_give_without_the_kernel():
    data = dumps(
        {
            "batch": bk.batchify([{"x": np.float32(1), "name": "a"}] * 2, backend="numpy"),
            (1, 2**70): [np.array([None]), np.int8(1), np.int8(2), {1}, 0.5, -200, b"a", {1: 2}],
            "when": dt.datetime(2031, 2, 3, tzinfo=BERLIN),
        }
    )
    for at, byte in enumerate(data):
        both_ways(loads, data[:at])
        for other in byte ^ 1, byte ^ 0x10, byte ^ 0x80, 0x91, 0xC0, 0xC3, 0xC6, 0xDD:
            both_ways(loads, data[:at] + bytes([other]) + data[at + 1 :])


def test_errors_name_the_same_field():
    error = both_ways(dumps, {"a": [0, (1, {2: {"b": [len]}})]})
    assert "'a.1.1.2.b.0'" in error


@pytest.mark.parametrize("change", ["clear", "grow"])
@pytest.mark.parametrize("kind", [list, dict])
def test_a_container_that_changes_while_it_is_written_gives_a_whole_document(kind, change):
    def meddle():
        if change == "clear":
            value.clear()
        elif len(value) == 3:
            value.append(3) if kind is list else value.update({3: 3})

    items = [Meddler(meddle), "a" * 99, 2]
    value = items if kind is list else dict(zip("abc", items))
    assert len(loads(dumps(value))) == (0 if change == "clear" else 4)


@settings(max_examples=100, deadline=None)
@given(values)
def test_the_wire_is_the_same_without_the_kernel(value):
    def there_and_back():
        encoder, decoder = WireEncoder(classes, allow_pickle=False), WireDecoder(classes)
        slot = encoder.slot = Slot()
        try:
            data = encoder.dumps([Entries([value]), Box(value), Colour.RED, np.arange(999)])
            return data, decoder.read(data, slot._memory, copy=True)
        finally:
            slot.close()

    classes = ClassList()
    both_ways(there_and_back)
