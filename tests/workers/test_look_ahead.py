"""With prefetch_factor left alone, the loader looks as far ahead as it needs and can afford."""

import collections
import os
import time

import numpy as np
import pytest

import batchkit as bk
from batchkit._workers import _engine, _processes
from tests.support import Rows, Stream, eventually

POOLS = pytest.mark.parametrize(
    "pool", [bk.Processes(), bk.Threads()], ids=["processes", "threads"]
)


def noting(folder, function=lambda row: row):
    """A row's function that leaves a file for each row that was read."""

    def read(row):
        (folder / str(row)).touch()
        return function(row)

    return read


def read_in(folder):
    return len(os.listdir(folder))


@POOLS
def test_idle_workers_get_further_tasks_while_the_first_is_slow(pool, tmp_path):
    def row(i):
        return i or eventually(lambda: read_in(tmp_path) > 30) - 1

    with bk.Loader(Rows(60, noting(tmp_path, row)), num_workers=2, pool=pool) as loader:
        assert [batch.item() for batch in loader] == list(range(60))


@pytest.mark.parametrize("options", [{"prefetch_factor": 2}, {"sampler": iter(range(60))}])
def test_a_number_or_a_sampler_that_may_be_steered_holds_the_loader_back(options, tmp_path):
    source = Rows(60, noting(tmp_path, lambda i: i or time.sleep(0.3) or read_in(tmp_path)))
    with bk.Loader(source, num_workers=2, **options) as loader:
        assert next(iter(loader)).item() <= 4


def test_a_slow_loop_is_not_read_far_ahead(tmp_path):
    with bk.Loader(Rows(999, noting(tmp_path)), num_workers=1) as loader:
        for step, _ in zip(range(20), loader):
            time.sleep(0.012)
            assert read_in(tmp_path) <= step + 3


@POOLS
def test_large_results_are_not_read_far_ahead(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(_engine, "_BUDGET", 6 << 20)
    monkeypatch.setattr(_engine, "BUDGET_PER_WORKER", 0)

    def row(i):
        time.sleep(0.3 * (i == 40))
        return {"x": np.zeros(1 << 20, "u1"), "read": read_in(tmp_path)}

    with bk.Loader(Rows(80, noting(tmp_path, row)), num_workers=2, pool=pool) as loader:
        assert [batch["read"].item() for batch in loader][40] <= 40 + 6


def test_a_worker_holds_back_when_results_suddenly_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(_processes, "BUDGET_PER_WORKER", 2 << 20)
    monkeypatch.setattr(_engine, "_FEW", 16)
    source = Rows(16, noting(tmp_path, lambda i: np.full(1 << 20, i, "u1")))
    with bk.Loader(source, num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.3)
        assert read_in(tmp_path) < 16
        assert [batch[0, 0] for batch in batches] == list(range(1, 16))


@POOLS
def test_a_streams_large_samples_count_against_the_budget(pool, monkeypatch):
    monkeypatch.setattr(_engine, "_BUDGET", 1 << 20)
    monkeypatch.setattr(_engine, "BUDGET_PER_WORKER", 0)
    read = []
    stream = Stream(Rows(640, lambda i: read.append(i) or np.zeros(1 << 15, "u1")))
    with bk.Loader(stream, 2, transform=abs, num_workers=4, pool=pool) as loader:
        assert max(len(read) - 2 * step for step, _ in enumerate(loader)) <= (4 + 2) * 32


def test_a_stream_that_the_loop_feeds_is_read_only_a_few_batches_ahead():
    waiting = collections.deque(range(400))

    class Fed:
        def __iter__(self):
            while waiting:
                yield waiting.popleft()

    with bk.Loader(Fed(), 32, transform=abs, num_workers=2, prefetch_factor=2) as loader:
        batches = iter(loader)
        for _ in range(200):
            waiting.extend(next(batches).tolist())
        assert len(waiting) >= 400 - 6 * 32
