"""Ranks split one order, and split it once."""

import random
import threading

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows, indices


@pytest.fixture
def each_rank(monkeypatch):
    """The rows that two ranks get, which only the environment tells apart."""

    def rows(make, field="i"):
        seen = []
        for rank in range(2):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", "2")
            seen += [value for batch in make(rank) for value in batch[field].tolist()]
        return sorted(seen)

    return rows


def shard_of(name, rank):
    return {"auto": "auto", "none": None, "named": bk.Shard(rank, 2)}[name]


@pytest.mark.parametrize("options", [{}, {"sampler": [0, 1]}, {"batch_sampler": [[0]]}])
def test_a_loader_names_its_shard_where_the_environment_has_several_ranks(options, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = bk.Loader(Rows(4), **options)
    assert "Loader" in repr(loader)
    with pytest.raises(ValueError, match=r"2 ranks, as WORLD_SIZE says(.|\n)*shard=False"):
        list(loader)
    assert list(bk.Loader(Rows(4), shard=False, **options))
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert list(loader)


def test_a_cached_folder_is_built_whole_on_one_of_several_ranks(monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(bk.sources.Cached(Rows(99), path=tmp_path / "rows", num_workers=1)) == 99


@pytest.mark.main_env
@pytest.mark.parametrize("shard", ["auto", "none", "named"])
@pytest.mark.parametrize("kind", ["plain", "subclass", "batches", "accelerate"])
def test_a_sampler_that_is_split_is_not_split_again(each_rank, kind, shard):
    from accelerate.data_loader import BatchSamplerShard
    from torch.utils.data import BatchSampler, DistributedSampler

    class Mine(DistributedSampler):
        pass

    def loader(rank):
        sampler = (Mine if kind == "subclass" else DistributedSampler)(range(40), 2, rank)
        options = {"batch_size": 4, "sampler": sampler}
        if kind == "batches":
            options = {"batch_sampler": BatchSampler(sampler, 4, False)}
        elif kind == "accelerate":
            options = {
                "batch_sampler": BatchSamplerShard(BatchSampler(range(40), 4, False), 2, rank)
            }
        return bk.Loader(Rows(40), shard=shard_of(shard, rank), **options)

    assert each_rank(loader) == list(range(40))


@pytest.mark.main_env
@pytest.mark.parametrize("shard", ["auto", "none", "named"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_stream_that_is_split_is_not_split_again(each_rank, shard, interleaved):
    import datasets
    from datasets.distributed import split_dataset_by_node

    whole = datasets.Dataset.from_dict({"i": range(40)}).to_iterable_dataset(num_shards=4)

    def loader(rank):
        part = split_dataset_by_node(whole, rank, 2).map(dict)
        part = bk.sources.Interleave([part]) if interleaved else part
        return bk.Loader(part, 3, shard=shard_of(shard, rank))

    assert each_rank(loader) == list(range(40))
    with pytest.raises(ValueError, match="not all split"):
        bk.Loader(bk.sources.Interleave([split_dataset_by_node(whole, 0, 2), whole]))


@pytest.mark.backend("torch")
def test_a_shard_that_contradicts_the_sampler_is_refused(monkeypatch):
    from torch.utils.data import DistributedSampler

    sampler = DistributedSampler(range(8), 2, 1, shuffle=False)
    for shard in (bk.Shard(0, 2), bk.Shard(1, 4)):
        with pytest.raises(
            ValueError, match=r"DistributedSampler .* rank 1 of 2(.|\n)*shard=False"
        ):
            bk.Loader(Rows(8), 4, sampler=sampler, shard=shard)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="names rank 1 of 4"):
        len(bk.Loader(Rows(8), 4, sampler=sampler, shard="auto"))
    for shard in (False, None):
        assert indices(bk.Loader(Rows(8), 4, sampler=sampler, shard=shard)) == [[1, 3, 5, 7]]


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(100).tolist())


class Batched:
    def __iter__(self):
        return ([row] for row in Unseeded())


class Keeping:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        return iter(self.generator.permutation(100).tolist())


class InPlace:
    def __init__(self):
        self.rows = list(range(100))

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


class Counting:
    def __init__(self):
        self.passes = bk.ByLength([1] * 100, batch_size=10)

    def __iter__(self):
        return (row for batch in self.passes for row in batch)


class Locked(Counting):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def reading(role, order, shard):
    source, options = (order, {}) if role == "stream" else (range(100), {role: order})
    return bk.Loader(source, shard=shard, **options)


@pytest.mark.parametrize(
    ("role", "order"), [("sampler", Unseeded), ("stream", Unseeded), ("batch_sampler", Batched)]
)
def test_an_order_that_differs_each_time_is_not_split(role, order):
    loader = reading(role, order(), bk.Shard(0, 2, even=False))
    for _ in range(2):
        with pytest.raises(bk.SourceError, match=rf"the {role} gives other rows(.|\n)*shard=False"):
            next(iter(loader))
    assert len(list(reading(role, order(), False))) == 100


@pytest.mark.parametrize("role", ["sampler", "stream"])
@pytest.mark.parametrize("order", [Keeping, InPlace, Counting, Locked])
def test_an_order_that_moves_on_alike_everywhere_is_split_as_it_is(role, order):
    whole, *ranks = (
        reading(role, order(), shard)
        for shard in (False, bk.Shard(0, 2, even=False), bk.Shard(1, 2, even=False))
    )
    for _ in range(2):
        rows = np.concatenate(list(whole)).tolist()
        shares = [np.concatenate(list(rank)).tolist() for rank in ranks]
        assert sorted(shares) == sorted([rows[::2], rows[1::2]])


@pytest.mark.main_env
def test_a_state_of_an_order_that_was_split_twice_goes_on_with_all_its_rows():
    import datasets
    from datasets.distributed import split_dataset_by_node
    from torch.utils.data import DistributedSampler

    def rest(loader, **old):
        state = {**loader.state_dict(), "version": 1, "source": None, **old}
        loader.load_state_dict(state)
        return [row for rows in indices(loader) for row in rows]

    shard, sampler = bk.Shard(1, 2, even=False), DistributedSampler(range(30), 2, 1, shuffle=False)
    loader = bk.Loader(Rows(30), 5, sampler=sampler, shard=shard)
    old = {"step": 1, "steps": [5, 2, None]}
    assert rest(loader, position=10, sampler_ranks=None, **old) == [21, 23, 25, 27, 29]
    whole = datasets.Dataset.from_dict({"i": range(400)}).to_iterable_dataset(num_shards=4)
    loader = bk.Loader(split_dataset_by_node(whole, 1, 2), 5, shard=shard)
    assert rest(loader, position=[0, 64, 0, 0, 28], shard=[1, 2], **old) == list(range(120, 200))
