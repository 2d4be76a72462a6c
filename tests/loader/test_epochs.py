"""When an epoch is fixed, and which backend a pass has."""

import importlib
import json

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows, everything, indices, plain


def shuffled(**options):
    return bk.Loader(Rows(12, lambda i: {"r": bk.rng().random()}), 4, shuffle=True, **options)


def epoch_of(number):
    loader = shuffled()
    loader.set_epoch(number)
    return [everything(batch) for batch in loader]


def test_a_pass_counts_once_it_has_delivered_a_batch(any_pool):
    loader = shuffled(**any_pool)
    iter(loader)
    assert next(iter(loader)).epoch == 0
    assert [everything(batch) for batch in loader] == epoch_of(1)


def test_the_epoch_is_fixed_at_the_first_next(any_pool):
    loader = shuffled(**any_pool)
    list(loader)
    batches = iter(loader)
    loader.sampler.set_epoch(5)
    first = next(batches)
    loader.set_epoch(1)
    assert [everything(batch) for batch in (first, *batches)] == epoch_of(5)
    assert [everything(batch) for batch in loader] == epoch_of(1)


def test_two_passes_can_run_side_by_side(any_pool):
    loader = shuffled(**any_pool)
    pairs = [(everything(one), everything(other)) for one, other in zip(loader, loader)]
    assert pairs == list(zip(epoch_of(0), epoch_of(1)))


def test_a_closed_loader_can_go_on(any_pool):
    loader = shuffled(**any_pool)
    batches = iter(loader)
    first = next(batches)
    loader.close()
    assert [everything(batch) for batch in (first, *batches)] == epoch_of(0)


class Dated(Rows):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        return {"epoch": self.epoch}


def test_sources_and_samplers_are_told_the_epoch(any_pool):
    class Sampler:
        def set_epoch(self, epoch):
            self.row = epoch

        def __iter__(self):
            return iter([self.row] * 9)

    loader = bk.Loader(Dated(9), 3, sampler=Sampler(), **any_pool)
    loader.set_epoch(4)
    next(iter(loader))
    assert [everything(b)[:2] for b in loader] == [({"epoch": [5] * 3}, [5] * 3)] * 3


def test_replaying_another_epoch_does_not_disturb_the_source(any_pool):
    loader = bk.Loader(Dated(40), 1, **any_pool)
    for batch in loader:
        assert plain(batch) == {"epoch": [0]}
        assert plain(loader.replay(3, 0)) == {"epoch": [3]}


def test_batches_per_epoch_cuts_one_endless_stream_into_epochs(any_pool):
    loader = bk.Loader(Rows(5), 2, batches_per_epoch=2, **any_pool)
    assert len(loader) == 2
    assert [indices(loader), indices(loader)] == [[[0, 1], [2, 3]], [[4, 0], [1, 2]]]
    next(iter(loader))
    assert indices(loader) == [[2, 3], [4, 0]]
    loader.set_epoch(1)
    assert indices(loader) == [[4, 0], [1, 2]]


def test_each_cycle_is_shuffled_anew_and_has_every_row():
    loader = bk.Loader(Rows(20), 5, shuffle=True, batches_per_epoch=3)
    cycles = np.concatenate([indices(loader) for _ in range(4)]).reshape(3, 20)
    assert (np.sort(cycles) == np.arange(20)).all()
    assert len({tuple(cycle) for cycle in cycles}) == 3


class Reordering:
    """Shuffles in place, with a generator that it holds."""

    def __init__(self):
        self.order, self.generator = np.arange(10)[:, None], np.random.RandomState(0)

    def set_epoch(self, epoch):
        self.order[:, 0] = np.random.default_rng(epoch).permutation(10)

    def __len__(self):
        return 10

    def __getitem__(self, row):
        return self.order[row]


def cycles_of(*loaders):
    batches = [batch for _ in range(5) for step in zip(*loaders) for batch in step]
    rows = np.stack(batches).reshape(-1, len(loaders), len(batches[0])).transpose(0, 2, 1)
    return rows.reshape(-1, 10).tolist()


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": range(9, -1, -1)}], ids=str)
def test_a_source_that_reorders_itself_gives_every_row_once_in_a_cycle(order, any_pool):
    def make(size, **more):
        source = bk.sources.Concat([Reordering()])
        return bk.Loader(source, size, batches_per_epoch=2, **order, **more)

    with make(4, **any_pool) as loader:
        cycles = cycles_of(loader)
    assert [sorted(cycle) for cycle in cycles] == [list(range(10))] * 4
    assert cycles == cycles_of(*(make(2, shard=bk.Shard(rank, 2)) for rank in range(2)))
    assert make(4).replay(1, 0).ravel().tolist() == [*cycles[0][8:], *cycles[1][:2]]


def test_an_order_that_a_held_generator_draws_is_the_same_wherever_a_cycle_starts():
    class Drawing(Reordering):
        def set_epoch(self, epoch):
            self.order[:, 0] = self.generator.permutation(10)

    within = cycles_of(bk.Loader(Drawing(), 4, batches_per_epoch=2))
    assert within == cycles_of(bk.Loader(Drawing(), 2, batches_per_epoch=4))


def test_an_old_state_finishes_its_cycle_by_epochs_and_so_do_the_states_after_it():
    def make(state):
        loader = bk.Loader(Reordering(), 2, batches_per_epoch=2)
        loader.load_state_dict(state)
        return loader

    def order(epoch):
        return np.random.default_rng(epoch).permutation(10).tolist()

    running = bk.Loader(Reordering(), 2, batches_per_epoch=2)
    next(iter(running))
    first = make({**running.state_dict(), "version": 1, "source": "Reordering"})
    assert plain(list(first)) == [[[row] for row in order(0)[2:4]]]
    second = make(json.loads(json.dumps(first.state_dict())))
    rows = [row for _ in range(3) for batch in second for row in batch.ravel().tolist()]
    assert rows == [*order(1)[4:8], *order(2)[8:], *order(1)[:6]]


def test_a_source_whose_length_changes_with_the_cycle_is_refused():
    class Growing(Rows):
        def set_epoch(self, epoch):
            self.length = 5 + epoch

    with pytest.raises(bk.SourceError, match=r"has 6 after set_epoch\(1\)"):
        list(bk.Loader(Growing(5), 2, batches_per_epoch=9))


def test_an_endless_generator_as_sampler_goes_on_from_epoch_to_epoch(workers):
    sampler = (row % 50 for row in range(10**9))
    loader = bk.Loader(Rows(50), 2, sampler=sampler, batches_per_epoch=2, **workers)
    assert indices(loader) == [[0, 1], [2, 3]]
    next(iter(loader))
    assert indices(loader) == [[8, 9], [10, 11]]


@pytest.mark.parametrize("options", [{}, {"sampler": []}, {"shuffle_window": 2}])
def test_cycling_an_empty_source_is_an_error(options, workers):
    with pytest.raises(bk.SourceError, match="is empty"):
        list(bk.Loader([], batches_per_epoch=1, **options, **workers))


def test_every_backend_gets_the_same_stream(backend, workers):
    source = Rows(5, lambda i: {"x": np.full(3, i, "f4"), "y": i, "s": "a", "t": [1] * i})
    options = {"shuffle": True, "fields": {"t": bk.Pad(mask="m")}, "index_field": "row"}
    batches = list(bk.Loader(source, 2, backend=backend, **options, **workers))
    assert list(map(everything, batches)) == list(map(everything, bk.Loader(source, 2, **options)))
    with bk.use_backend(backend) as batcher:
        assert all(batcher.owns(batches[0][name]) for name in ("x", "y", "t", "m", "row"))


@pytest.mark.backend("torch")
def test_the_backend_is_the_argument_then_the_context_at_iter_then_the_one_at_creation():
    tensor = importlib.import_module("torch").Tensor
    outside = bk.Loader([1, 2])
    with bk.use_backend("torch"):
        inside = bk.Loader([1, 2])
        begun = iter(outside)
        assert type(next(iter(bk.Loader([1], backend="numpy")))) is np.ndarray
    assert [type(batch) for batch in begun] == [tensor, tensor]
    assert type(next(iter(outside))) is np.ndarray
    assert type(next(iter(inside))) is tensor
    with bk.use_backend("numpy"):
        assert type(next(iter(inside))) is np.ndarray


@pytest.mark.backend("torch")
def test_an_epoch_set_on_the_sampler_itself_is_the_loaders():
    from torch.utils.data import DistributedSampler

    sampler = DistributedSampler(range(20), 1, 0)
    loader = bk.Loader(Rows(20), 20, sampler=sampler)
    for epoch in (7, 8, 3):
        sampler.set_epoch(epoch)
        expected = list(sampler)
        assert [(batch.epoch, batch.indices.tolist()) for batch in loader] == [(epoch, expected)]
    assert next(iter(bk.Loader(Rows(20), sampler=sampler))).epoch == 0
