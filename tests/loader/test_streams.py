"""Streams, one-to-many transforms and shuffle windows."""

import itertools
import threading

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources._identity._survey import digest
from batchkit.sources._streams._stream_reader import _excerpt
from batchkit.transforms import Filter, FlatMap, Map
from tests.support import Rows, Stream, everything, indices, plain


def named(value):
    return {"v": value}


@pytest.mark.parametrize("count", [0, 3])
def test_a_stream_comes_once_in_full_batches(count):
    loader = bk.Loader(Stream(range(10, 17)), 3, transform=named, num_workers=count)
    batches = list(loader)
    assert indices(batches) == [[0, 1, 2], [3, 4, 5], [6]]
    assert plain(batches[1]) == {"v": [13, 14, 15]}
    with pytest.raises(TypeError, match="batches_per_epoch"):
        len(loader)


@pytest.mark.parametrize("wrap", [Stream, lambda rows: bk.sources.Interleave([rows])])
def test_a_sample_that_cannot_be_sent_holds_back_no_batch_before_it(wrap):
    rows = [{"v": threading.Lock() if row == 3000 else row} for row in range(3100)]
    seen = []
    with pytest.raises(bk.SerdeError, match="in row 3000"):
        for batch in bk.Loader(wrap(rows), 32, transform=dict, num_workers=1):
            seen += batch["v"].tolist()
    assert seen == list(range(3000 // 32 * 32))


@pytest.mark.parametrize("bits", [0, 5, 7, 8, 15, 16, 31, 32, 63, 64, 80])
def test_the_digests_of_plain_numbers_are_those_that_states_hold(bits):
    edges = [sign * 2**bits + step for sign in (1, -1) for step in (-1, 0, 1)]
    for value in (*edges, *map(float, edges), -0.0, float("nan"), float("inf"), None):
        assert _excerpt(value) == digest(value).encode()


def test_shuffling_a_stream_names_shuffle_window():
    with pytest.raises(ValueError, match="shuffle_window"):
        bk.Loader(Stream([]), shuffle=True)


def refilled(count):
    buffer = {"x": np.zeros(2), "tags": ["a"]}
    for i in range(count):
        buffer["x"][:] = i
        buffer["tags"][0] = str(i)
        yield buffer


def test_a_refilled_buffer_gives_each_row_as_it_was_yielded(any_pool):
    expected = [{"x": [[0, 0], [1, 1], [2, 2]], "tags": [["0"], ["1"], ["2"]]}]
    assert plain(list(bk.Loader(refilled(3), 3, **any_pool))) == expected
    assert plain(list(bk.Loader([3], 3, transform=FlatMap(refilled), **any_pool))) == expected
    source = bk.sources.Interleave([lambda: refilled(3)])
    assert plain(list(bk.Loader(source, 3, **any_pool))) == expected


def test_samples_keep_their_source_row_through_a_chain(any_pool):
    chain = Filter(lambda i: i % 2) + FlatMap(lambda i: [i] * (i % 4)) + Map(named)
    batches = list(bk.Loader(range(100), 7, shuffle=True, transform=chain, **any_pool))
    assert [batch.size for batch in batches] == [7] * 14 + [2]
    rows = np.concatenate(indices(batches))
    assert rows.tolist() == np.concatenate([batch["v"] for batch in batches]).tolist()
    assert sorted(rows) == [i for i in range(1, 100, 2) for _ in range(i % 4)]


def test_without_workers_few_rows_are_made_before_they_are_needed():
    made = []
    many = FlatMap(lambda i: made.append(i) or [i] * 100)
    assert len(list(itertools.islice(bk.Loader(range(10_000), 1000, transform=many), 6))) == 6
    assert made == list(range(64))


def test_shuffle_window_permutes_windows_that_do_not_overlap(any_pool):
    loader = bk.Loader(Stream(range(95)), 7, shuffle_window=20, transform=named, **any_pool)
    first, second = (np.concatenate(indices(loader)).tolist() for _ in range(2))
    for start in range(0, 95, 20):
        window = list(range(start, min(start + 20, 95)))
        assert sorted(first[start : start + 20]) == window != first[start : start + 20]
    assert first != second
    assert [row % 20 for row in first[:20]] != [row % 20 for row in first[20:40]]


def test_rows_by_number_in_shuffle_windows_have_a_length():
    assert len(bk.Loader(Rows(9), 2, shuffle_window=4)) == 5


def test_a_cycled_stream_goes_on_from_epoch_to_epoch(any_pool):
    loader = bk.Loader(Stream(range(5)), 2, transform=named, batches_per_epoch=2, **any_pool)
    assert [indices(loader), indices(loader)] == [[[0, 1], [2, 3]], [[4, 0], [1, 2]]]
    loader.set_epoch(3)
    assert indices(loader) == [[2, 3], [4, 0]]
    loader.set_epoch(0)
    assert indices(loader) == [[0, 1], [2, 3]]


def test_an_endless_generator_serves_many_epochs_and_early_breaks(workers):
    loader = bk.Loader(itertools.count(), 2, transform=named, batches_per_epoch=2, **workers)
    assert indices(loader) == [[0, 1], [2, 3]]
    next(iter(loader))
    assert indices(loader) == [[8, 9], [10, 11]]


class Spent:
    def __init__(self):
        self.rows = iter(range(3))

    def __iter__(self):
        yield from self.rows


class Counting:
    at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at > 3:
            raise StopIteration
        return self.at


@pytest.mark.parametrize("make", [lambda: iter(range(3)), Spent, Counting])
def test_a_one_shot_stream_says_so_when_it_is_needed_again(make, workers):
    with pytest.raises(bk.SourceError, match="one-shot"):
        list(bk.Loader(make(), 2, transform=named, batches_per_epoch=5, **workers))
    loader = bk.Loader(make(), 3, transform=named, **workers)
    assert indices(loader) == [[0, 1, 2]]
    with pytest.raises(bk.SourceError, match="one-shot"):
        list(loader)


def test_a_one_shot_stream_cannot_replay_and_is_not_used_up_by_trying():
    loader = bk.Loader(iter([named(1)]))
    with pytest.raises(bk.StateError, match="one-shot"):
        loader.replay(0, 0)
    assert indices(loader) == [[0]]


@pytest.mark.parametrize("per_epoch", [None, 3])
def test_a_chain_that_yields_nothing_names_the_transform(per_epoch, workers):
    def never(sample):
        return False

    chain = Filter(lambda i: i % 2) + Filter(never) + Map(named)
    with pytest.raises(bk.SourceError, match=r"Filter\(never\) left no sample"):
        list(bk.Loader(range(9), transform=chain, batches_per_epoch=per_epoch, **workers))


def test_a_long_run_of_dropped_rows_is_logged(caplog):
    loader = bk.Loader(itertools.count(), transform=Filter(lambda i: i > 150_000) + named)
    assert next(iter(loader)).indices.tolist() == [150_001]
    assert ["Filter(<lambda>) has left no sample" in r.getMessage() for r in caplog.records] == [
        True
    ]


def test_a_random_filter_that_passes_nothing_for_a_while_is_no_error():
    chain = Filter(lambda i: bk.rng().random() < 0.1) + named
    assert indices(bk.Loader([7], 4, transform=chain, batches_per_epoch=5)) == [[0] * 4] * 5


@pytest.mark.backend("torch")
def test_torchs_iterable_dataset_is_a_stream_and_its_transform_gets_tensors(workers):
    import torch

    class Tensors(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(torch.arange(3))

    loader = bk.Loader(Tensors(), 3, transform=lambda t: {"v": t.unsqueeze(0)}, **workers)
    assert list(map(everything, loader)) == [({"v": [[0], [1], [2]]}, [0, 1, 2], [True] * 3, 0, 0)]


def test_a_wrapped_generator_is_not_read_on_as_if_it_were_a_new_epoch():
    loader = bk.Loader(Stream(map(named, range(100))), shard=bk.Shard(0, 2, even=False))
    next(iter(loader))
    with pytest.raises(bk.SourceError, match="one-shot"):
        list(loader)
