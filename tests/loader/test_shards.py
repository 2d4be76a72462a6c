import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchkit as bk
from tests.support import Rows, Stream, everything, indices


def ranks(source, world, even=True, **options):
    return [
        bk.Loader(source, shard=bk.Shard(rank, world, even), **options) for rank in range(world)
    ]


def valid_rows(batches):
    return [row for batch in batches for row in batch.indices[batch.valid].tolist()]


def test_a_rank_with_no_row_for_a_step_gets_marked_filler(any_pool):
    loaders = ranks(Rows(4), 3, index_field="row", **any_pool)
    passes = [list(loader) for loader in loaders]
    assert [indices(batches) for batches in passes] == [[[0], [3]], [[1], [3]], [[2], [3]]]
    assert everything(passes[0][1]) == ({"i": [3], "row": [3]}, [3], [True], 0, 1)
    assert everything(passes[2][1]) == ({"i": [3], "row": [-1]}, [3], [False], 0, 1)


def test_the_last_step_borrows_a_row_of_each_rank_in_place_of_filler(any_pool):
    loaders = ranks(Rows(7), 3, batch_size=2, **any_pool)
    assert list(map(indices, loaders)) == [[[0], [3, 6]], [[1], [4]], [[2], [5]]]


@given(
    st.integers(0, 30),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from([None, "drop_last", "pad_last"]),
)
def test_ranks_share_every_row_once_in_equal_steps(length, size, world, even, last):
    options = {"batch_size": size, "shuffle": True, **({last: True} if last else {})}
    loaders = ranks(Rows(length), world, even, **options)
    passes = [list(loader) for loader in loaders]
    assert list(map(len, passes)) == list(map(len, loaders))
    assert len(set(map(len, passes))) == 1 or not even
    order = valid_rows(bk.Loader(Rows(length), shuffle=True))
    kept = order[: length - length % (size * world)] if last == "drop_last" else order
    assert sorted(row for batches in passes for row in valid_rows(batches)) == sorted(kept)
    assert not last or all(batch.size == size for batches in passes for batch in batches)


def test_a_batch_samplers_batches_are_dealt_out():
    one, other = ranks(Rows(9), 2, batch_sampler=[[0, 1], [2], [3, 4, 5]])
    assert (len(one), len(other)) == (2, 2)
    assert indices(one) == [[0, 1], [3, 4, 5]]
    assert [everything(batch)[1:3] for batch in other] == [([2], [True]), ([3], [False])]


def test_auto_asks_the_environment_at_len_and_at_each_pass(monkeypatch):
    loader = bk.Loader(Rows(4), shard="auto")
    assert len(loader) == 4
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="RANK"):
        len(loader)
    monkeypatch.setenv("RANK", "1")
    assert (len(loader), indices(loader)) == (2, [[1], [3]])
    assert len(bk.Loader(Rows(4), shard=False)) == 4


def test_a_stream_needs_batches_per_epoch_or_uneven_shards(any_pool):
    source = Stream([{"i": i} for i in range(101)])
    with pytest.raises(ValueError, match=r"batches_per_epoch=.*\n?.*even=False"):
        ranks(source, 2)
    loaders = ranks(source, 3, even=False, batch_size=4, shuffle_window=9, **any_pool)
    for _ in range(2):
        assert sorted(row for loader in loaders for row in valid_rows(loader)) == list(range(101))
    loaders = ranks(source, 2, batch_size=5, batches_per_epoch=10, **any_pool)
    assert sorted(np.ravel(list(map(indices, loaders)))) == list(range(100))


def test_a_cycled_stream_with_fewer_rows_than_ranks_feeds_them_all():
    for loader in ranks(Stream([{"i": 0}]), 3, batches_per_epoch=2):
        assert indices(loader) == [[0], [0]]


@pytest.mark.parametrize("arguments", [(2, 2), (-1, 2), (0, 0)])
def test_an_impossible_shard_is_refused(arguments):
    with pytest.raises(ValueError, match=r"rank|world_size"):
        bk.Shard(*arguments)


@pytest.mark.parametrize("steps", range(4))
def test_uneven_ranks_resume_from_the_first_ranks_state_into_the_same_epoch(steps):
    def load(rank):
        return bk.Loader(Rows(5), shard=bk.Shard(rank, 2, even=False))

    first = load(0)
    list(itertools.islice(first, steps))
    rest = []
    for loader in (load(0), load(1)):
        loader.load_state_dict(first.state_dict())
        rest += [(batch.epoch, *batch.indices) for batch in loader]
    epoch, start = (1, 0) if steps == 3 else (0, 2 * steps)
    assert sorted(rest) == [(epoch, row) for row in range(start, 5)]
