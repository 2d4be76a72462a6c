"""When an epoch is fixed, and which backend a pass has."""

import importlib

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
