"""A shuffled Mix, and columns that stay columns through combined sources and transforms."""

import sys

import numpy as np
import pytest
import torch

import batchkit as bk
from batchkit.sources import Concat, Mix, Subset
from batchkit.transforms import Cast, Rename, Select
from tests.collate.test_kernel import outcome
from tests.support import Rows


def epoch_of(mix, epoch):
    return mix.locate(np.arange(len(mix)), epoch)


@pytest.mark.parametrize("length", [None, 37, 79 * 6, 10**17])
@pytest.mark.parametrize("shuffle", [False, True])
def test_many_rows_are_found_where_single_ones_are(length, shuffle):
    parts = [range(7), [], range(100, 105), range(200, 211)]
    mix = Mix(parts, [0.3, 0, 1 / 3, 2], length=length, shuffle=shuffle)
    mix.set_epoch(3)
    rows = np.random.default_rng(0).integers(len(mix), size=50).tolist()
    located = [parts[part][row] for part, row in zip(*mix.locate(rows))]
    assert located == mix.__getitems__(rows) == [mix[row] for row in rows]


@pytest.mark.parametrize("sizes", [(1, 2, 3), (17, 100, 5000)])
def test_each_cycle_of_a_shuffled_source_is_a_new_permutation(sizes):
    mix = Mix([range(size) for size in sizes], [1, 2, 4], length=7000, shuffle=True, seed=1)
    sources, rows = np.concatenate([epoch_of(mix, epoch) for epoch in range(5)], axis=1)
    assert np.bincount(sources).tolist() == [5000, 10000, 20000]
    for number, size in enumerate(sizes):
        own = rows[sources == number]
        cycles = own[: len(own) // size * size].reshape(-1, size)
        assert (np.sort(cycles) == np.arange(size)).all()
        assert len(np.unique(cycles, axis=0)) == {1: 1, 2: 2, 3: 6}.get(size, len(cycles))
    # Neighbours in the source are no neighbours in the order.
    assert sizes[2] < 100 or abs(np.corrcoef(cycles[0, 1:], cycles[0, :-1])[0, 1]) < 0.05


def test_a_shuffled_mix_without_a_length_has_every_row_in_each_epoch_in_a_new_order():
    parts = [range(10), range(10, 17)]
    loader = bk.Loader(Mix(parts, [1, 1], shuffle=True), 100, backend="numpy")
    first, second = (next(iter(list(loader))).tolist() for _ in range(2))
    assert set(first) == set(second) == set(range(17))
    assert first != second
    assert first != list(Mix(parts, [1, 1], shuffle=True, seed=1))


def test_the_order_of_a_shuffled_mix_never_changes():
    mix = Mix([range(5), range(10, 13)], [2, 1], length=9, shuffle=True, seed=7)
    assert list(mix) == [0, 10, 2, 4, 11, 3, 1, 0, 12]
    options = [{"shuffle": False}, {"shuffle": True}, {"shuffle": True, "seed": 1}]
    assert len({Mix([[1]], [1], **more).fingerprint() for more in options}) == 3


@pytest.mark.parametrize(
    ("weights", "ranks"), [([1, 1], 2), ([7, 1], 8), ([1] * 16, 16), ([2, 3], 5)]
)
def test_every_rank_gets_every_source_of_a_shuffled_mix(weights, ranks):
    mix = Mix([[0]] * len(weights), weights, length=400 * ranks, shuffle=True)
    sources = epoch_of(mix, 0)[0]
    for rank in range(ranks):
        assert set(sources[rank::ranks]) == set(range(len(weights)))


def table(start, dtype="int32", wrap=np.asarray):
    x = np.arange(start, start + 400).astype(dtype)
    return {"x": wrap(x), "meta": {"grid": np.ones((400, 2), dtype), "name": list(map(str, x))}}


def combined(last):
    return Subset(Mix([Concat([table(0), table(400)]), last], [3, 1]), range(1000, 0, -1))


CHAINS = [
    None,
    Select("meta.name", "x") + Rename({"meta.name": "id"}),
    Cast({"x": "float32", "meta.grid": "uint8"}),
    Cast(x="uint8"),
    Cast({"meta.name": "int8"}),
    Select("absent"),
    Rename(x="meta"),
]


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("fields", [None, {"x": bk.Keep()}])
def test_columns_give_the_batches_and_errors_of_their_rows(chain, fields):
    def first_batches(source):
        options = {"transform": chain, "fields": fields, "shuffle": True, "backend": "numpy"}
        loader = iter(bk.Loader(source, 9, **options))
        return outcome(lambda: [dict(next(loader)) for _ in range(2)])

    for last in table(0), table(0, "float16"), table(0, wrap=torch.from_numpy), {"x": np.ones(400)}:
        source = combined(last)
        assert first_batches(source) == first_batches(Rows(len(source), source.__getitem__))


@pytest.mark.parametrize("chain", CHAINS[:3])
def test_columns_take_no_python_work_for_each_row(chain, pytestconfig):
    def calls(rows):
        source = Subset(combined(table(0)), range(rows))
        loader, events = bk.Loader(source, rows, transform=chain, backend="numpy"), []
        list(loader)
        sys.setprofile(lambda *event: events.append(None))
        try:
            list(loader)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1000) - calls(100) < 450 or "kernels" in pytestconfig.getoption("--without")


def test_weights_by_key_are_refused_since_the_keys_would_count():
    with pytest.raises(TypeError, match="list of numbers, in the order of the sources"):
        bk.sources.Mix([[1], [2]], {0: 0.7, 1: 0.3})
