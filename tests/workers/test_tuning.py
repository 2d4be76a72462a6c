"""Threads, num_workers="auto" and stats."""

import itertools
import os
import threading
import time

import pytest

import batchkit as bk
from batchkit._workers._auto import cpu_quota
from tests.support import Rows, Stream, indices


def test_threads_wait_side_by_side():
    together = threading.Barrier(4, timeout=60)
    source = Rows(8, lambda i: {"turn": together.wait()})
    loader = bk.Loader(source, num_workers=4, pool=bk.Threads())
    assert indices(loader) == [[row] for row in range(8)]
    assert loader.worker_pids == []


def waiting(row):
    time.sleep(0.02)
    return {"pid": os.getpid()}


def test_auto_takes_workers_for_slow_rows_within_the_quota():
    loader = bk.Loader(Rows(120, waiting), num_workers="auto")
    batches = list(loader)
    assert indices(batches) == [[row] for row in range(120)]
    assert batches[0]["pid"] == os.getpid()
    count = loader.stats().num_workers
    assert len(loader.worker_pids) == count <= cpu_quota()
    assert (count > 0) == (cpu_quota() > 1)


def settled(source, caplog):
    """A loader that has been read until "auto" has chosen, and a little further."""
    caplog.set_level("INFO", "batchkit")
    loader = bk.Loader(source, num_workers="auto")
    steps = enumerate(loader)
    until_chosen = itertools.takewhile(lambda _: "settles" not in caplog.text, steps)
    for step, batch in itertools.chain(until_chosen, itertools.islice(steps, 10)):
        assert batch["i"] == step
    return loader


def test_auto_goes_back_inline_where_workers_are_slower(caplog):
    here = os.getpid()
    source = Rows(10**9, lambda i: {"i": i} if os.getpid() == here else waiting(i) and {"i": i})
    loader = settled(source, caplog)
    assert (loader.stats().num_workers, loader.worker_pids) == (0, [])


def test_auto_gives_workers_a_second_chance_after_a_bad_moment(caplog):
    here = os.getpid()

    def row(i):
        # The workers are first judged by row 8.
        time.sleep(0.1 if i < 8 and os.getpid() != here else 0.03)
        return {"i": i}

    assert settled(Rows(10**9, row), caplog).stats().num_workers >= min(cpu_quota() - 1, 2)


def workers_at_each_step(monkeypatch, loop_seconds, row_seconds=0.1):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr("batchkit._workers._auto._text", lambda _: "")
    source = Rows(len(loop_seconds), lambda i: time.sleep(row_seconds) or i)
    with bk.Loader(source, num_workers="auto", pool=bk.Threads()) as loader:
        counts = []
        for step, batch in enumerate(loader):
            assert batch.tolist() == [step]
            counts.append(loader.stats().num_workers)
            time.sleep(loop_seconds[step])
    return counts


def test_auto_goes_to_its_number_at_once(monkeypatch):
    assert workers_at_each_step(monkeypatch, [0] * 4)[2] > 4


def test_auto_adds_workers_when_the_loop_gathers_speed(monkeypatch):
    counts = workers_at_each_step(monkeypatch, [0.25] * 6 + [0] * 12)
    assert 0 < counts[5] <= 2 and counts[-1] > 4


def test_auto_keeps_up_with_a_loop_that_takes_batches_in_bursts(monkeypatch):
    # On the mean, four workers keep up, but they would hold only half a burst in stock.
    assert workers_at_each_step(monkeypatch, ([0] * 15 + [0.1]) * 8, 0.02)[-1] > 4


def test_auto_does_without_workers_in_passes_too_short_to_repay_their_start(monkeypatch):
    here, fork = os.getpid(), os.fork
    monkeypatch.setattr(os, "fork", lambda: time.sleep(0.1) or fork())

    def row(i):
        time.sleep(0.01)
        return {"i": i, "pid": os.getpid()}

    def pids(count):
        batches = list(itertools.islice(loader, count))
        assert indices(batches) == [[row] for row in range(count)]
        return {batch["pid"].item() for batch in batches}

    with bk.Loader(Rows(10**6, row), num_workers="auto") as loader:
        assert [pids(6) for _ in range(4)][2:] == [{here}] * 2
        steps = (batch["pid"].item() for batch in itertools.islice(loader, 1000))
        assert any(pid != here for pid in steps)


def test_auto_hands_the_waiting_tasks_of_interleaved_streams_to_its_workers():
    def stream(first):
        return Stream(Rows(2, lambda i: {"i": first + i, **waiting(i)}))

    streams = bk.sources.Interleave([stream(first) for first in range(0, 16, 2)], at_once=8)
    with bk.Loader(streams, 16, num_workers="auto") as loader:
        (batch,) = loader
    assert batch["i"].tolist() == [*range(0, 16, 2), *range(1, 16, 2)]
    assert batch["pid"].tolist().count(os.getpid()) <= 4


@pytest.mark.parametrize("wrap", [list, Stream])
def test_auto_stays_inline_if_samples_cannot_be_encoded(wrap):
    def slow(sample):
        time.sleep(0.001)
        return sample

    lock = threading.Lock()
    loader = bk.Loader(wrap([{"lock": lock}] * 800), 8, transform=slow, num_workers="auto")
    assert [batch["lock"] for batch in loader] == [[lock] * 8] * 100
    assert (loader.stats().num_workers, loader.worker_pids) == (0, [])


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
         "sys/fs/cgroup/a/cpu.max": "50000 100000\n"},
        {"proc/self/cgroup": "3:cpu,cpuacct:/docker/1\n",
         "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
         "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
    ],
)  # fmt: skip
def test_the_quota_follows_cgroups_of_both_versions(files, tmp_path):
    assert cpu_quota(tmp_path) == len(os.sched_getaffinity(0))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == 1


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize(
    ("stage", "source", "options", "advice"),
    [
        ("source", Rows(20, waiting), {}, "I/O, or bk.sources.Cached(source) if it is not random"),
        ("source", Stream(Rows(20, waiting)), {}, "Interleave"),
        ("transform", range(20), {"transform": waiting}, "Cached"),
        ("collate", range(20), {"collate_fn": waiting}, "columns"),
    ],
)
def test_stats_name_the_slow_stage_and_what_to_try(stage, source, options, advice, count):
    loader = bk.Loader(source, num_workers=count, **options)
    assert "No batch" in str(loader.stats())
    list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.rows, stats.bottleneck) == (20, 20, stage)
    assert getattr(stats, stage) >= 0.4
    assert all(word in str(stats) for word in (f"Bottleneck: {stage}", advice, "transport"))


def test_stats_say_when_the_loader_keeps_up():
    loader = bk.Loader(range(3))
    for _ in loader:
        time.sleep(0.3)
    assert loader.stats().bottleneck == "consumer"


def test_auto_runs_no_row_without_the_pools_init():
    pool = bk.Processes(init=lambda number: os.environ.update(READY="1"))
    loader = bk.Loader(Rows(3, lambda i: os.environ["READY"]), 3, num_workers="auto", pool=pool)
    assert list(loader) == [["1"] * 3]


def test_workers_run_on_into_the_next_cycle_of_a_tiny_source():
    together = threading.Barrier(2, timeout=60)
    both = bk.transforms.FlatMap(lambda row: [{"turn": together.wait()}])
    loader = bk.Loader(
        [0], 2, transform=both, batches_per_epoch=1, num_workers=2, pool=bk.Threads()
    )
    assert sorted(next(iter(loader))["turn"]) == [0, 1]
    together.abort()
