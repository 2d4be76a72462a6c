"""The kernel is there, takes the common cases, and cannot be told from the numpy path."""

import sys
import threading
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit._collate import _compiled
from batchkit._collate._collation import Collation
from batchkit._collate._columns import Gapped, Kept, Taken, samples_of
from batchkit._core._nulls import null_of
from batchkit._memory._arena import Arena
from tests.support import run_python


class Dirty(Arena):
    """Memory that is not zero, so that a byte left unwritten shows."""

    def empty(self, shape, dtype):
        array = super().empty(shape, dtype)
        if not dtype.hasobject:
            array.reshape(-1).view(np.uint8)[:] = 0xA5
        return array


class Subarray(np.ndarray):
    pass


class Sublist(list):
    pass


class Subint(int):
    pass


def exactly(tree):
    if isinstance(tree, np.ndarray):
        assert type(tree) is np.ndarray and tree.flags.writeable and tree.flags.c_contiguous
        return tree.dtype, tree.shape, repr(tree.tolist())
    if isinstance(tree, dict):
        return [(key, exactly(part)) for key, part in tree.items()]
    return (type(tree), *map(exactly, tree)) if isinstance(tree, (list, tuple)) else repr(tree)


def outcome(collate):
    try:
        return exactly(collate())
    except bk.BatchkitError as error:
        return type(error), str(error)


def assert_paths_agree(collate):
    compiled = outcome(collate)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compiled, "kernel", _compiled.NO_KERNEL)
        assert outcome(collate) == compiled


EDGES = [2**31, 2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63), 2**63, 2**70]
small = st.integers(-3, 300)
floats = st.floats() | st.sampled_from([0.0, 1.0, 0.1])
ELEMENTS = [
    small,
    floats,
    st.booleans(),
    small | floats,
    small | st.sampled_from(EDGES),
    floats | st.sampled_from(EDGES),
    small.map(np.float32),
    small.map(np.int16),
    small | st.booleans() | small.map(Subint) | small.map(np.float64) | small.map(np.longlong),
    small | st.none() | st.just("a"),
]
DTYPES = [*"?bBilqQefdD", ">i4", ">f8", "M8[s]", "U2", "O", [("a", "i1"), ("b", ">f4")]]
LAYOUTS = [
    lambda array: array,
    lambda array: array.copy("F"),
    lambda array: np.stack([array, array], -1)[..., 0],
    lambda array: array[::-1] if array.ndim else array,
    lambda array: np.broadcast_to(array, array.shape),
    lambda array: array.view(Subarray),
    lambda array: array if array.dtype.hasobject else unaligned(array),
]


def unaligned(array):
    return np.ndarray(array.shape, array.dtype, bytearray(b"-" + array.tobytes()), 1)


def mostly(draw, usual, others):
    return draw(others) if draw(st.integers(0, 9)) == 9 else usual


def draw_array(draw, shape, dtype):
    values = np.arange(int(np.prod(shape))) + draw(st.integers(0, 90))
    return values.reshape(shape).astype(dtype)


def draw_list(draw, shape, element):
    if not shape:
        return draw(element)
    items = [draw_list(draw, shape[1:], element) for _ in range(shape[0])]
    return mostly(draw, list, st.sampled_from([list, list, Sublist, tuple]))(items)


@st.composite
def rows(draw, uneven):
    """Rows that are mostly alike, so that the kernel starts on them and then meets an odd one."""
    sizes = st.sampled_from([2, 1, 3, 0])
    shapes = st.lists(sizes, max_size=2)
    shape, arrays = draw(shapes), draw(st.booleans())
    dtype, element = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(ELEMENTS))
    made = []
    for _ in range(draw(st.integers(1, 4))):
        own = mostly(draw, [draw(sizes), *shape[1:]] if uneven else shape, shapes)
        if mostly(draw, arrays, st.booleans()):
            array = draw_array(draw, own, mostly(draw, dtype, st.sampled_from(DTYPES)))
            made.append(mostly(draw, LAYOUTS[0], st.sampled_from(LAYOUTS))(array))
        else:
            made.append(draw_list(draw, own, element))
    return made


casts = st.none() | st.sampled_from(["?", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8"])


@st.composite
def pads(draw):
    length = draw(st.none() | st.integers(1, 4))
    return bk.Pad(
        draw(st.sampled_from([0, 0, 1, -1, 258, 0.1, np.nan, True])),
        side=draw(st.sampled_from(["left", "right"])),
        length=length,
        multiple_of=None if length else draw(st.sampled_from([None, 2])),
        truncate=bool(length) and draw(st.booleans()),
        mask="mask",
        lengths="lengths",
        time_major=draw(st.booleans()),
        dtype=draw(st.none() | casts),
    )


def assert_field_agrees(values, rule):
    rules = {} if rule is None else {"v": rule}
    samples = [{"v": value} for value in values]
    assert_paths_agree(lambda: Collation(rules, Dirty(), range(len(values))).of_samples(samples))


@settings(max_examples=400)
@given(rows(uneven=False), st.none() | st.builds(bk.Stack, casts))
def test_stacking_is_the_same_on_both_paths(values, rule):
    assert_field_agrees(values, rule)


@settings(max_examples=500)
@given(rows(uneven=True), pads())
def test_padding_is_the_same_on_both_paths(values, rule):
    assert_field_agrees(values, rule)


@settings(max_examples=200)
@given(rows(uneven=True))
def test_ragged_is_the_same_on_both_paths(values):
    assert_field_agrees(values, bk.Ragged("offsets"))


@settings(max_examples=200)
@given(st.lists(rows(uneven=False), min_size=1, max_size=3), st.integers(0, 30))
def test_dicts_of_several_fields_are_the_same_on_both_paths(fields, reversed_at):
    samples = [
        {f"field {number}": values[row % len(values)] for number, values in enumerate(fields)}
        for row in range(15)
    ]
    if reversed_at < len(samples):
        samples[reversed_at] = dict(reversed(samples[reversed_at].items()))
    assert_paths_agree(lambda: Collation({}, Dirty(), range(15)).of_samples(samples))


@given(st.lists(st.integers(-2, 41), max_size=40))
def test_picking_is_indexing_or_declines(numbers):
    items = list(map(str, range(40)))
    expected = [items[row] for row in numbers] if set(numbers) <= set(range(40)) else None
    assert _compiled.kernel.pick(items, numbers) == expected


keys = st.sampled_from(["ab", 1, 1.0, None]) | st.just("a").map(lambda start: start + "b")


@given(
    st.lists(st.dictionaries(keys, small, min_size=2), min_size=1, max_size=3)
    | st.lists(st.tuples(small) | st.tuples(small, small) | st.just({0: 1}), min_size=1, max_size=3)
)
def test_splitting_is_the_same_on_both_paths(samples):
    assert_paths_agree(lambda: bk.batchify(samples))


@settings(max_examples=200)
@given(st.data(), st.sampled_from(DTYPES), st.sampled_from([*LAYOUTS[:5], LAYOUTS[6]]))
def test_gathering_is_the_same_on_both_paths_and_as_indexing(data, dtype, layout):
    shape = [5, *data.draw(st.lists(st.integers(0, 3), max_size=2))]
    column = layout(draw_array(data.draw, shape, dtype))
    numbers = data.draw(st.lists(st.integers(0, 4), min_size=1))
    picked = np.array(numbers, data.draw(st.sampled_from(["i8", "i8", "i4"])))

    def collate():
        return Collation({}, Dirty(), picked).of_columns(Taken([column], None, picked))

    assert_paths_agree(collate)
    assert np.asarray(collate()).tolist() == column[picked].tolist()


@st.composite
def columns(draw, size):
    """A function that makes a column anew, in any of the forms that readers give."""
    dtype = np.dtype(draw(st.sampled_from([*"?bBiqQefdD", ">i4", "M8[s]", "U2"])))
    odd = [0.5, np.nan, np.inf, 1e300, null_of(dtype)] if dtype.kind == "f" else [2**53 + 1, -1]
    values = draw(st.lists(small | st.sampled_from(odd), min_size=6, max_size=6))
    with np.errstate(all="ignore"):
        stored = np.array([np.array(value).astype(dtype) for value in values], dtype)
    stored = draw(st.sampled_from(LAYOUTS[:5]))(mostly(draw, stored, st.just(stored[:, None])))
    places = sorted(draw(st.sets(st.integers(0, size - 1), min_size=1)))
    places = np.array(places if draw(st.booleans()) else range(size))
    rows = np.array([draw(st.integers(0, 5)) for _ in places])
    text = np.frombuffer("aébcdef".encode(), np.uint8), np.array([0, 1, 3, 3, 5, 7, 8])
    forms = [
        lambda: stored[rows],
        lambda: list(stored[rows]),
        lambda: stored[rows].tolist(),
        lambda: Kept(stored[rows].tolist(), True),
        lambda: Taken([stored], None, rows),
        lambda: Taken([stored, stored[::-1]], rows % 2, rows),
        lambda: Taken([stored], None, rows, "python"),
        lambda: Taken([text], None, rows, "str"),
        lambda: Taken([text], None, rows, "bytes"),
    ]
    present = draw(st.sampled_from(forms))
    if len(places) == size:
        return present
    wrap = draw(st.sampled_from([Gapped, lambda *given: Gapped(*given).values()]))
    return lambda: wrap(present(), places, size)


fillers = st.none() | st.sampled_from([0, -1, 0.5, True, np.nan, 2**60, np.float32(2)])
usual_rules = st.one_of(
    st.none(),
    st.just(bk.Keep()),
    st.builds(bk.Stack, st.none() | st.sampled_from([*"?biqefd"]), missing=fillers),
)


@settings(max_examples=600)
@given(st.lists(st.tuples(columns(4), usual_rules), min_size=1, max_size=2))
def test_columns_are_collated_the_same_on_both_paths(fields):
    rules = {f"f{at}": rule for at, (_, rule) in enumerate(fields) if rule is not None}

    def made():
        return {f"f{at}": column() for at, (column, _) in enumerate(fields)}

    assert_paths_agree(lambda: Collation(rules, Dirty(), range(4)).of_columns(made()))
    assert_paths_agree(lambda: repr(samples_of(made())))


def test_gathering_never_reads_outside_the_column():
    with pytest.raises(IndexError):
        Collation({}, Dirty(), [3]).of_columns(Taken([np.arange(3)], None, np.array([3])))


def test_kernel_is_compiled():
    assert _compiled.kernel.__file__.endswith(tuple(EXTENSION_SUFFIXES))


@pytest.mark.parametrize(
    ("values", "rule"),
    [
        ([np.zeros((3, 4, 4), np.uint8)] * 2, None),
        ([1, 2], None),
        ([1, 2.5], None),
        ([True, False], None),
        ([np.float32(1), np.float32(2)], None),
        ([[[1.0], [2.0]]] * 2, None),
        ([(1, {"a": 2.0})] * 2, None),
        ([[0.1], [0.2]], bk.Stack("float32")),
        ([[], [1], [2, 3]], bk.Pad(-100, mask="m", lengths="n")),
        ([[1], [2, 3, 4]], bk.Pad(side="left", length=2, truncate=True)),
        ([[1], [2, 3]], bk.Pad(dtype="int32", time_major=True)),
        ([np.zeros((1, 2)), np.zeros((3, 2))], bk.Pad(np.nan)),
        ([[1], [2, 3]], bk.Ragged("at")),
        ([np.zeros(1), np.zeros(3)], bk.Ragged()),
        ([[1], [2, 3, 4]], bk.Pad(np.nan, length=2, truncate=True, dtype="float32")),
        ([np.ones(1, "u2"), np.ones(3, "u2")], bk.Pad(-100, dtype="int64")),
        ([(1,), (2, 3)], bk.Pad()),
        ([(1, 0.5), (2, 3)], bk.Stack("float16")),
        ([np.ones(2), np.zeros(2)], bk.Stack("int64")),
        ([np.arange(1), np.arange(3)], bk.Hash(10)),
        ([Path("a"), Path("b")], None),
        ([[np.zeros(2), 1], [np.ones(2), 2]], None),
    ],
)
def test_common_cases_run_no_python_for_each_row(values, rule):
    def calls(samples):
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            Collation(rules, Arena(), np.arange(len(samples))).of_samples(samples)
        finally:
            sys.setprofile(None)
        return len(events)

    samples, rules = [{"v": value} for value in values], {} if rule is None else {"v": rule}
    calls(samples)  # A new type is looked up once.
    assert calls(samples * 200) < calls(samples) + 100


@pytest.mark.parametrize("column", [np.eye(4), np.eye(4)[:, 1], np.eye(4)[::-1, 1:3]])
def test_kernel_gathers_rows_that_are_contiguous_in_themselves(column):
    picked = np.array([3, 1])
    assert np.array_equal(_compiled.kernel.take([column], None, picked, np.empty), column[picked])


def test_kernel_declines_an_empty_list_of_rows():
    kernel = _compiled.kernel
    assert kernel.split([]) is kernel.stack([], np.empty) is kernel.measure([]) is None


CHANGES = [
    (lambda: [1, 2, 3], list.clear),
    (lambda: [1, 2, 3], lambda row: row.extend(range(1000))),
    (lambda: [1, 2, 3], lambda row: row.__setitem__(0, "a")),
    (lambda: [1, 2, 3], lambda row: row.__setitem__(0, 0.5)),
    (lambda: [[1], [2]], lambda row: row[1].clear()),
    (lambda: [[1], [2]], lambda row: row.__setitem__(0, 1)),
    (lambda: np.arange(4096), lambda row: row.resize(1, refcheck=False)),
    (lambda: np.arange(4), lambda row: row.resize((2, 2), refcheck=False)),
]


@pytest.mark.parametrize(("make", "change"), CHANGES)
@pytest.mark.parametrize("rule", [bk.Stack(), bk.Pad(), bk.Ragged()])
@pytest.mark.parametrize("at", [0, 1])
def test_sample_changed_during_the_call_is_read_as_it_then_is(make, change, rule, at):
    values = [make(), make()]
    pending = [values[at]]

    class Meddling(Dirty):
        def empty(self, shape, dtype):
            if pending:
                change(pending.pop())
            return super().empty(shape, dtype)

    def collate(arena):
        return outcome(lambda: Collation({"": rule}, arena, [0, 1]).of_samples(values))

    assert collate(Meddling()) == collate(Dirty())


@pytest.mark.parametrize(
    "change",
    [
        dict.clear,
        lambda sample: sample.update(x=np.zeros(9)),
        lambda sample: sample.update(y="a", z=1),
        lambda sample: sample["x"].resize(1, refcheck=False),
    ],
)
@pytest.mark.parametrize("at", [0, 1])
def test_dict_changed_during_the_call_is_read_as_it_then_is(change, at):
    samples = [{"x": np.arange(4096), "y": row} for row in range(2)]
    pending = [samples[at]]

    class Meddling(Dirty):
        def empty(self, shape, dtype):
            if pending:
                change(pending.pop())
            return super().empty(shape, dtype)

    def collate(arena):
        return outcome(lambda: Collation({}, arena, [0, 1]).of_samples(samples))

    assert collate(Meddling()) == collate(Dirty())


@pytest.mark.parametrize("how", ["stack", "lay", "gather"])
def test_other_threads_run_during_a_large_copy(how):
    column = np.ones((4, 1 << 21), np.uint8)
    values, out, kernel = list(column), np.empty_like(column), _compiled.kernel
    lengths, picked = np.full(4, 1 << 21), np.arange(4)
    copy = {
        "stack": lambda: kernel.stack(values, lambda *_: out),
        "lay": lambda: kernel.lay(values, lengths, out, b"\0", False),
        "gather": lambda: kernel.take([column], None, picked, lambda *_: out),
    }[how]
    gate, ran = threading.Lock(), []
    gate.acquire()
    thread = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    # Python itself now never hands the GIL over, so only the kernel can let the thread run.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        gate.release()
        for _ in range(5000):
            copy()
            if ran:
                break
        ran_meanwhile = bool(ran)
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert ran_meanwhile


def test_collation_works_where_the_kernel_was_not_built():
    run_python("""
        import sys
        sys.modules["batchkit._collate._kernel"] = None
        import batchkit as bk
        assert bk.batchify([[1], [2, 3]], fields={"": bk.Pad()}).tolist() == [[1, 0], [2, 3]]
    """)


@pytest.mark.parametrize("row_bytes", [4096, 4097, 150_001])
def test_a_batch_too_large_for_the_cache_is_copied_whole_at_any_alignment(row_bytes):
    count = (9 << 20) // row_bytes
    data = np.random.default_rng(0).integers(0, 256, (count, row_bytes), np.uint8)
    assert np.array_equal(bk.batchify(list(data)), data)


@pytest.mark.parametrize(("first", "count"), [(0, 32), (-5, 8), (4, 10**6), (9, 3), (2, -1)])
def test_warming_takes_any_samples_and_range_and_changes_nothing(first, count):
    samples = [{"x": np.ones(0), 1: None}, (np.eye(2).T, 1), (), {}, None, tuple(range(99))]
    before = repr(samples)
    _compiled.kernel.warm(samples, first, count)
    assert repr(samples) == before
