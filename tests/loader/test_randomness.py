import random
import sys
import time

import numpy as np
import pytest

import batchkit as bk
from batchkit.transforms import FlatMap
from tests.support import Rows, Stream, plain, run_python


def draws_without_torch(row):
    return [random.random(), np.random.rand(), np.random.randn(), random.gauss(0, 1)]


def global_draws(row):
    import torch

    return [random.random(), np.random.rand(), np.random.randn(), torch.rand(()).item()]


@pytest.fixture(
    params=[draws_without_torch, pytest.param(global_draws, marks=pytest.mark.backend("torch"))]
)
def draws(request):
    request.param(0)  # Any import happens now.
    return request.param


def two_epochs(source, batch_size=3, **options):
    loader = bk.Loader(source, batch_size, **options)
    return np.concatenate([batch for _ in range(2) for batch in loader]).tolist()


@pytest.mark.parametrize("options", [{}, {"shuffle_window": 4}])
def test_global_generators_give_new_values_that_repeat_at_any_worker_count(options, draws):
    source = Rows(8, draws)
    drawn = two_epochs(source, **options)
    assert len(np.unique(drawn)) == 2 * 8 * 4
    np.random.seed(1)
    assert two_epochs(source, **options) == drawn
    for count in (1, 3):
        assert two_epochs(source, num_workers=count, **options) == drawn
    assert two_epochs(source, seed=1, **options) != drawn


@pytest.mark.backend("torch")
def test_torch_is_seeded_even_if_a_row_is_the_first_to_import_it():
    run_python("""
        import sys
        import batchkit as bk
        from tests.loader.test_randomness import Rows, global_draws, two_epochs

        source = Rows(4, global_draws)
        in_workers = two_epochs(source, num_workers=1)
        assert "torch" not in sys.modules
        assert two_epochs(source) == in_workers == two_epochs(source)
    """)


@pytest.mark.parametrize("normals_before", [0, 1])
def test_the_programs_own_global_draws_are_undisturbed(normals_before, draws):
    def program(loaders):
        random.seed(1), np.random.seed(1)
        if draws is global_draws:
            sys.modules["torch"].manual_seed(1)
        np.random.randn(normals_before), [random.gauss(0, 1) for _ in range(normals_before)]
        for loader in loaders:
            list(loader)
        return random.gauss(0, 1), np.random.randn(), draws(0)

    class Drawing:
        def __iter__(self):
            return (int(draws(0)[0] * 3) for _ in range(3))

    loaders = [bk.Loader(Rows(3, draws), sampler=Drawing()), bk.Loader(Drawing())]
    assert program(loaders) == program([])


def test_a_stream_draws_from_global_generators_of_its_own(workers):
    class Noise:
        def __iter__(self):
            return (np.random.randn() for _ in range(70))

    def drawing(value):
        np.random.randn()
        return value

    drawn = two_epochs(Noise())
    assert len(set(drawn)) == 140
    assert two_epochs(Noise(), 7, transform=drawing, **workers) == drawn


def by_row(loaders):
    return {
        row: value
        for loader in loaders
        for batch in loader
        for row, value in zip(batch.indices.tolist(), batch["r"].tolist())
    }


def test_rng_depends_on_no_pool_batch_size_or_world_size(any_pool):
    source = Rows(20, lambda i: bk.rng().random())
    options = {"shuffle": True, "transform": lambda first: {"r": [first, bk.rng().random()]}}
    drawn = by_row([bk.Loader(source, 4, **options)])
    assert len(np.unique(list(drawn.values()))) == 40
    ranks = [bk.Loader(source, 3, shard=bk.Shard(r, 3), **options, **any_pool) for r in range(3)]
    assert by_row(ranks) == drawn
    assert by_row(ranks).keys() == drawn.keys()
    assert not np.isin(list(by_row(ranks).values()), list(drawn.values())).any()


def test_rng_in_a_stream_and_its_transform_depends_on_no_world_size(any_pool):
    class Noise:
        def __iter__(self):
            return (bk.rng().random() for _ in range(80))

    options = {"transform": FlatMap(lambda first: [{"r": [first, bk.rng().random()]}])}
    for source in (Noise(), bk.sources.Interleave([Noise(), Noise()])):
        drawn = by_row([bk.Loader(source, 4, **options)])
        assert len(np.unique(list(drawn.values()))) == 2 * len(drawn)
        shards = [bk.Shard(rank, 2, even=False) for rank in range(2)]
        assert by_row(bk.Loader(source, 3, shard=s, **options, **any_pool) for s in shards) == drawn


@pytest.mark.backend("torch")
def test_rng_belongs_to_the_row_also_inside_getitems():
    from torch.utils.data import Subset

    source = Rows(6, lambda i: bk.rng().random())
    assert two_epochs(Subset(source, range(6)), 4) == two_epochs(source, 1)


@pytest.mark.parametrize("source", [Rows(6), Stream(range(6))])
def test_collate_fn_draws_the_same_with_and_without_workers(source):
    def collate(samples):
        return np.array([bk.rng().random(), np.random.rand()])

    drawn = two_epochs(source, collate_fn=collate)
    assert len(set(drawn)) == 8
    assert two_epochs(source, collate_fn=collate, num_workers=2) == drawn


def test_a_row_that_a_sampler_repeats_draws_anew():
    source = Rows(1, lambda i: bk.rng().random())
    assert len(set(plain(next(iter(bk.Loader(source, 5, sampler=[0] * 5)))))) == 5


def test_rng_works_outside_a_loader():
    assert bk.rng().random() != bk.rng().random()


def test_threads_leave_the_programs_own_draws_alone():
    source = bk.sources.Interleave([Rows(999, lambda i: time.sleep(0) or i)] * 2)
    np.random.seed(1)
    drawn = [np.random.rand() for _ in bk.Loader(source, 9, num_workers=2, pool=bk.Threads())]
    assert drawn == np.random.RandomState(1).rand(222).tolist()


@pytest.mark.main_env("datasets")
def test_a_datasets_transform_that_is_set_later_is_seeded_like_one_set_before():
    import datasets

    held = np.random.default_rng(1)

    def draws(late):
        def noisy(rows):
            return {"x": [np.random.random() + held.random() for _ in rows["x"]]}

        dataset = datasets.Dataset.from_dict({"x": range(8)})
        if not late:
            dataset.set_transform(noisy)
        loader = bk.Loader(dataset, 4, backend="numpy")
        dataset.set_transform(noisy)
        return [batch["x"].tolist() for batch in loader]

    assert draws(late=True) == draws(late=False)
