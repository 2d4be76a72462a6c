import dataclasses
import pickle
import threading

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Cached
from batchkit.transforms import FlatMap
from tests.support import Rows, plain, run_python


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "pool": bk.Processes("spawn")}]
)
def test_each_row_is_computed_once_for_all_epochs_and_workers(options, tmp_path):
    @dataclasses.dataclass
    class Sample:
        x: np.ndarray

    def compute(row):
        (tmp_path / str(row)).touch(exist_ok=False)
        return Sample(np.full(2, row, "i2"))

    loader = bk.Loader(Cached(range(5), compute), 5, **options)
    for (batch,) in (loader, loader):
        assert (type(batch), batch.x.dtype, batch.x[:, 0].tolist()) == (
            Sample,
            "i2",
            [0, 1, 2, 3, 4],
        )


def test_a_stream_becomes_rows_by_number_that_know_their_source_rows():
    cached = Cached(iter(range(600)), FlatMap(lambda row: [{"row": row}] * (row % 3)))
    assert len(cached) == 600
    for batch in bk.Loader(cached, 64, shuffle=True):
        assert (cached.locate(batch.indices) == batch["row"]).all()


def test_changing_a_row_does_not_change_the_cache():
    cached = Cached([{"x": np.zeros(2), "tags": ["a"]}])
    cached[0]["x"] += 1
    cached[0]["tags"].clear()
    assert (
        plain(cached[-1])
        == plain(pickle.loads(pickle.dumps(cached))[0])
        == {"x": [0, 0], "tags": ["a"]}
    )
    assert list(Cached([])) == []


def test_every_rank_caches_the_same_random_values():
    source = Rows(3, lambda i: [bk.rng().random(), np.random.rand()])
    assert list(Cached(source)) == list(Cached(source))
    assert len(np.unique(list(Cached(source)))) == 6


def test_a_bad_row_is_named():
    with pytest.raises(bk.SampleError, match="row 2"):
        Cached([1, 2, 0], lambda value: 1 / value)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_private_memory_stays_flat(method):
    run_python(f"""
        import os, psutil, batchkit as bk

        def dirtied(pid):
            is_shared = lambda path: path.startswith("/") and not os.path.exists(path)
            mapped = psutil.Process(pid).memory_maps()
            return sum(m.private_dirty for m in mapped if not is_shared(m.path))

        rows = [{{"text": f"row {{i}} " * 12, "label": i}} for i in range(200_000)]
        pool = bk.Processes({method!r})
        loader = bk.Loader(bk.sources.Cached(rows), 500, shuffle=True, num_workers=2, pool=pool)
        for batch in loader:
            assert (batch["label"] == batch.indices).all()
            if batch.step == 20:
                before = list(map(dirtied, loader.worker_pids))
        assert max(dirtied(pid) - was for pid, was in zip(loader.worker_pids, before)) < 2e6
    """)


def test_the_most_deeply_nested_samples_are_read_together():
    sample = 1
    for _ in range(100):
        sample = [sample]
    assert bk.sources.Cached([sample, (2,)]).__getitems__([1, 0]) == [(2,), sample]


@pytest.mark.parametrize("bad", [0, 256, 299])
def test_a_sample_that_cannot_be_cached_is_named_by_its_row_in_the_source(bad):
    def twice(row):
        return [row, threading.Lock() if row == bad else row]

    with pytest.raises(bk.SerdeError, match=f"row {bad} cannot be cached"):
        Cached(range(300), FlatMap(twice))
