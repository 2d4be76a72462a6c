"""Samples that were packed as columns, in any blocks, collate as the samples themselves do."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit._collate._collation import Collation
from batchkit._collate._columns import samples_of, take_rows
from batchkit._memory._arena import HEAP
from batchkit._pipeline._packing import assembled, packed, sliced, stream_packer
from tests.support import Stream

VALUES = [
    lambda i: i,
    lambda i: i + 0.5,
    lambda i: i % 2 == 0,
    lambda i: 2**63 + i,
    lambda i: 2**53 + 1,
    np.float32,
    np.uint8,
    lambda i: np.array(i),
    lambda i: np.full(2, i, np.int16),
    lambda i: np.full(2, i, ">i2"),
    lambda i: np.arange(i, i + 4.0)[::-2],
    lambda i: np.arange(i % 3),
    lambda i: np.zeros((2, 3)).T + i,
    lambda i: [i] * (i % 3),
    lambda i: [i] * (i % 3 + 1),
    lambda i: [0.5, i],
    lambda i: np.array(["a", str(i)]),
    lambda i: {"inner": i},
    str,
    lambda i: None,
]
SHAPES = [
    lambda a, b: {"0": a, "1": b},
    lambda a, b: (a, b),
    lambda a, b: {"1": b, "0": a},
    lambda a, b: a,
]
RULES = [None, bk.Pad(-1, mask="m"), bk.Ragged("o"), bk.Stack("float32"), bk.Keep(), bk.Drop()]


@st.composite
def runs(draw):
    """Samples that are alike for a while, and then perhaps change."""
    samples, shape = [], draw(st.sampled_from(SHAPES))
    value = draw(st.sampled_from(VALUES))
    for _ in range(draw(st.integers(1, 3))):
        samples += [shape(value(i), i) for i in range(draw(st.integers(1, 4)))]
        value = draw(st.just(value) | st.sampled_from(VALUES))
        shape = draw(st.just(shape) | st.just(shape) | st.sampled_from(SHAPES))
    return samples


def described(value):
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return [(key, described(part)) for key, part in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), list(map(described, value))
    return type(value), value


def outcome(rules, columns, count):
    try:
        return described(Collation(rules, HEAP, range(count)).of_columns(columns))
    except bk.CollateError as error:
        return str(error)


def streamed(samples, rules, **options):
    packer = stream_packer(len(samples) + 1, HEAP.empty, rules, **options)
    packer.extend(samples)
    return assembled(*packer.finish())


@settings(max_examples=250)
@given(runs(), st.sampled_from(RULES), st.integers(1, 5), st.booleans(), st.randoms())
def test_any_rows_of_packed_blocks_collate_as_their_samples(samples, rule, size, copied, draw):
    rules = {} if rule is None else {"0": rule}
    parts = [samples[at : at + size] for at in range(0, len(samples), size)]
    blocks = [streamed(p, rules) if copied else packed(p, HEAP.empty, rules) for p in parts]
    order = np.array(draw.sample(range(len(samples)), len(samples)), np.int64)
    window = take_rows(blocks, *divmod(order, size))
    count = draw.randint(1, len(samples))
    wanted = [samples[at] for at in order[:count]]
    assert outcome(rules, sliced(window, 0, count), count) == outcome(rules, wanted, count)


@settings(max_examples=100)
@given(runs())
def test_samples_that_go_on_to_a_transform_are_restored_exactly(samples):
    assert described(samples_of(streamed(samples, None, exact=True))) == described(samples)


def test_a_stream_may_refill_its_buffers(backend):
    def rows():
        values, row = np.zeros(3, np.float32), {"names": []}
        for i in range(70):
            values[:], row["names"][:] = i, [str(i)]
            row["x"], row["tensor"] = values, bk.convert(values, backend)
            yield row

    for batch in bk.Loader(rows(), 16, backend="numpy"):
        assert (batch.indices == batch["x"].T).all() and (batch["tensor"] == batch["x"]).all()
        assert batch["names"] == [[str(i)] for i in batch.indices]


@pytest.mark.parametrize("size", [10**9, 2**62])
def test_a_batch_size_beyond_a_streams_length_sets_no_such_memory_aside(size):
    (batch,) = bk.Loader(Stream([np.ones(100_000)] * 3), size)
    assert batch.shape == (3, 100_000)


@pytest.mark.parametrize(
    ("value", "rule"),
    [
        (1, bk.Stack(missing=0.0)),
        (True, bk.Stack(missing=0)),
        (np.int8(1), bk.Stack(missing=0.0)),
        ([1, 2], bk.Pad(0, missing=[0.0])),
        ([1, 2], bk.Ragged("o", missing=[0.0])),
        (np.arange(2), bk.Pad(0, missing=[0.0])),
    ],
)
def test_the_dtype_beside_a_gap_does_not_depend_on_where_a_worker_cut_its_blocks(value, rule):
    samples, rules = [{"x": value}] * 3 + [{"x": None}], {"x": rule}
    blocks = [packed(part, HEAP.empty, rules) for part in (samples[:2], samples[2:])]
    joined = take_rows(blocks, *divmod(np.arange(4), 2))
    assert outcome(rules, joined, 4) == outcome(rules, samples, 4)


@pytest.mark.parametrize("pattern", ["text", "t*"])
def test_a_dropped_field_is_gone_from_every_batch_of_a_stream(pattern):
    rows = ({"id": row, "text": [{"word": "a"}] * row} for row in range(5))
    loader = bk.Loader(rows, 3, fields={pattern: bk.Drop()})
    assert [{key: batch[key].tolist() for key in batch} for batch in loader] == [
        {"id": [0, 1, 2]},
        {"id": [3, 4]},
    ]
