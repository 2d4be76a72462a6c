"""``peek`` shows the next pass's first batch, and changes nothing."""

import itertools
import json
import os
import pickle

import numpy as np
import pytest

import batchkit as bk
from batchkit.transforms import Filter
from tests.support import Rows, Stream, everything, indices


def noisy(i):
    return {"i": i, "noise": bk.rng().random() + np.random.random()}


def generator(count=75):
    return ({"i": i, "x": np.full(2, np.random.random())} for i in range(count))


class Wrapper:
    """Looks as if it could be read again, and cannot."""

    def __init__(self):
        self.rows = generator()

    def __iter__(self):
        yield from self.rows


LOADERS = {
    "rows": lambda **more: bk.Loader(Rows(75, noisy), 8, shuffle=True, **more),
    "filter": lambda **more: bk.Loader(
        Rows(75, noisy), 8, transform=Filter(lambda row: row["i"] % 3), **more
    ),
    "bad rows": lambda **more: bk.Loader(
        Rows(9, lambda i: {"i": 1 / (i > 2)}), 2, max_errors=3, **more
    ),
    "stream": lambda **more: bk.Loader(Stream(range(75)), 8, transform=noisy, **more),
    "generator": lambda **more: bk.Loader(generator(), 8, shuffle_window=20, **more),
    "wrapped generator": lambda **more: bk.Loader(Wrapper(), 8, **more),
    "one-shot sampler": lambda **more: bk.Loader(Rows(75), 8, sampler=iter(range(70)), **more),
    "interleave": lambda **more: bk.Loader(
        bk.sources.Interleave([range(40), range(9)]), 8, transform=noisy, **more
    ),
    "endless": lambda **more: bk.Loader(generator(10**6), 8, batches_per_epoch=3, **more),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_loader_that_was_peeked_at_gives_what_it_would_have_given(make, workers):
    with make(**workers) as peeked, make() as untouched:
        for _ in range(3 if peeked.state_dict()["cycles"] else 1):
            before = peeked.state_dict(), peeked.skipped, peeked.stats().batches
            looks = [everything(peeked.peek()) for _ in range(2)]
            assert (peeked.state_dict(), peeked.skipped, peeked.stats().batches) == before
            batches = list(map(everything, peeked))
            assert batches == list(map(everything, untouched))
            assert looks == [batches[0]] * 2
            assert peeked.skipped == untouched.skipped


def test_changing_a_peeked_batch_does_not_change_the_pass():
    loader = bk.Loader(({"x": np.ones(2), "tags": ["a"]} for _ in range(4)), 2)
    batch = loader.peek()
    batch["x"] *= 0
    batch["tags"][0].clear()
    batch.indices[:] = 9
    first = next(iter(loader))
    assert everything(first)[:2] == ({"x": [[1, 1]] * 2, "tags": [["a"]] * 2}, [0, 1])


@pytest.mark.parametrize("then", [lambda it: it.set_epoch(4), lambda it: it.close()])
@pytest.mark.parametrize("kind", ["generator", "one-shot sampler"])
def test_rows_of_a_generator_outlast_whatever_follows_the_look(kind, then, workers):
    with LOADERS[kind](**workers) as loader:
        loader.peek()
        then(loader)
        rows = np.concatenate([batch["i"] for batch in loader])
    assert sorted(rows) == list(range(len(rows))) and len(rows) >= 70


def test_a_state_can_be_loaded_after_a_look_at_a_generator():
    first = bk.Loader(iter(range(100)), 10)
    batches = iter(first)
    for _ in range(5):
        next(batches)
    resumed = bk.Loader(iter(range(100)), 10)
    assert resumed.peek().tolist() == list(range(10))
    resumed.load_state_dict(first.state_dict())
    assert resumed.peek().tolist() == list(range(50, 60))
    assert np.concatenate(list(resumed)).tolist() == list(range(50, 100))


def test_a_generator_that_fails_under_the_look_fails_in_the_pass_too():
    def broken():
        yield 1
        raise OSError("gone")

    loader = bk.Loader(broken(), 4)
    for read in (loader.peek, lambda: list(loader)):
        with pytest.raises(bk.SampleError, match="gone"):
            read()


def test_a_generator_that_ctrl_c_ended_under_the_look_does_not_give_a_short_pass():
    def interrupted():
        yield from range(3)
        raise KeyboardInterrupt

    loader = bk.Loader(interrupted(), 4)
    with pytest.raises(KeyboardInterrupt):
        loader.peek()
    with pytest.raises(bk.SourceError, match="one-shot"):
        list(loader)


def test_the_rows_that_a_look_kept_are_not_given_again_as_a_second_cycle():
    loader = bk.Loader(iter(range(3)), 4, batches_per_epoch=1)
    for read in (loader.peek, lambda: list(loader)):
        with pytest.raises(bk.SourceError, match="one-shot"):
            read()


@pytest.mark.parametrize("is_sampler", [False, True])
def test_a_loader_that_is_pickled_after_a_look_has_all_its_rows(is_sampler):
    rows = iter(range(100))
    loader = bk.Loader(range(100), 10, sampler=rows) if is_sampler else bk.Loader(rows, 10)
    loader.peek()
    for each in (pickle.loads(pickle.dumps(loader)), loader):
        assert np.concatenate(list(each)).tolist() == list(range(100))


def test_a_look_in_the_middle_of_a_pass_shows_the_next_epoch_and_leaves_the_pass_whole():
    class Restarting:
        def __iter__(self):
            self.at = -1
            return self

        def __next__(self):
            self.at += 1
            if self.at == 100:
                raise StopIteration
            return {"i": self.at}

    loader, rows = bk.Loader(Restarting(), 10), []
    for batch in loader:
        rows += batch["i"].tolist()
        assert (loader.peek().epoch, loader.peek().step) == (1, 0)
    assert rows == list(range(100))


def test_the_look_uses_the_workers_and_the_pass_sees_the_source_as_it_is_by_then():
    with bk.Loader(Rows(8, lambda i: os.getpid()), 4, num_workers=1) as loader:
        assert set(loader.peek().tolist()) == set(loader.worker_pids)
    for more in ({}, {"batches_per_epoch": 2}):
        rows = [1, 2]
        loader = bk.Loader(rows, 2, **more)
        loader.peek()
        rows[0] = 5
        assert next(iter(loader)).tolist() == [5, 2]


def test_an_empty_pass_has_nothing_to_look_at_and_does_not_move_the_epoch():
    loader = bk.Loader(Rows(3), 4, drop_last=True)
    with pytest.raises(bk.SourceError, match="no batch to look at"):
        loader.peek()
    assert loader.state_dict()["epoch"] == 0


def resumed_at_row_2(source, **options):
    first, resumed = (bk.Loader(source(), 2, transform=noisy, **options) for _ in range(2))
    next(iter(first))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return resumed


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 5}], ids=str)
@pytest.mark.parametrize("source", [lambda: range(10), lambda: Stream(range(10))])
def test_a_loaded_position_stands_after_a_look(source, options):
    loader = resumed_at_row_2(source, **options)
    assert indices([loader.peek(), next(iter(loader))]) == [[2, 3]] * 2
    assert indices(loader) == [[2, 3], [4, 5], [6, 7], [8, 9]]
    assert [batch.epoch for batch in loader] == [1] * 5


def test_passes_that_are_left_early_get_through_a_loaded_epoch():
    loader = resumed_at_row_2(lambda: Stream(range(10)))
    passes = [[(b.epoch, b.step) for b in itertools.islice(loader, 2)] for _ in range(4)]
    assert passes == [[(0, 1), (0, 2)], [(0, 3), (0, 4)], [(1, 0), (1, 1)], [(2, 0), (2, 1)]]
    loader = resumed_at_row_2(lambda: range(8))
    assert [next(iter(loader)).step for _ in range(5)] == [1, 1, 2, 3, 0]
    loader = resumed_at_row_2(itertools.count, batches_per_epoch=3)
    assert indices(next(iter(loader)) for _ in range(2)) == [[2, 3], [4, 5]]


def test_the_iterator_offers_no_way_to_move_the_loader_but_next():
    loader = bk.Loader(range(4), 2)
    for batches in (iter(loader), loader.indexed()):
        assert not [name for name in dir(batches) if not name.startswith("_")]
