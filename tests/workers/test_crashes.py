import ctypes
import faulthandler
import os
import signal
import time

import psutil
import pytest

import batchkit as bk
from tests.support import Rows, Stream, everything, run_python

DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: (faulthandler.disable(), ctypes.string_at(0)),
    "code 3": lambda: os._exit(3),
}


def noisy(row):
    return {"i": row, "r": bk.rng().random()}


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize(
    "source", [range(99), Stream(range(99)), bk.sources.Interleave([range(70), range(70, 99)])]
)
def test_a_dead_worker_is_replaced_with_a_warning_and_the_same_stream(
    death, source, tmp_path, caplog
):
    die = DEATHS[death]

    def dying_once(row):
        if row == 40 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return noisy(row)

    loader = bk.Loader(source, 4, transform=dying_once, num_workers=2)
    expected = list(map(everything, bk.Loader(source, 4, transform=noisy)))
    assert list(map(everything, loader)) == expected
    assert [(r.levelname, death in r.getMessage()) for r in caplog.records] == [("WARNING", True)]
    assert len(loader.worker_pids) == 2


@pytest.mark.parametrize("restarts", [0, 2])
def test_a_task_that_keeps_killing_workers_is_named_at_its_step(restarts, tmp_path):
    def read(row):
        if row == 5:
            (tmp_path / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    pool = bk.Processes(restarts=restarts)
    batches = iter(bk.Loader(Rows(20, read), 2, num_workers=2, pool=pool))
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1], [2, 3]]
    with pytest.raises(bk.WorkerError, match="rows 4, 5 was killed by SIGKILL") as caught:
        next(batches)
    assert (caught.value.rows, caught.value.signal) == ([4, 5], signal.SIGKILL)
    assert len(list(tmp_path.iterdir())) == restarts + 1


def test_a_killed_template_is_replaced_where_nothing_can_have_changed():
    loader = bk.Loader(range(400), 2, num_workers=2)
    batches = iter(loader)
    first = next(batches)
    psutil.Process(loader.worker_pids[0]).parent().kill()
    assert [row for batch in (first, *batches) for row in batch] == list(range(400))


@pytest.mark.parametrize(
    ("init", "words"),
    [(lambda number: 1 / 0, "ZeroDivisionError"), (lambda number: os._exit(7), "code 7")],
)
def test_workers_that_cannot_start_are_an_error(init, words):
    with pytest.raises(bk.WorkerError, match=words):
        list(bk.Loader([1], num_workers=2, pool=bk.Processes(init=init)))


def test_a_hundred_kills_change_nothing_and_leave_nothing():
    run_python("""
        import logging, os, random, signal, threading, time
        import numpy as np, psutil, batchkit as bk

        class Deaths(logging.Handler):
            count = 0
            def emit(self, record):
                self.count += 1

        deaths = Deaths()
        logging.getLogger("batchkit").addHandler(deaths)
        me = psutil.Process()
        slots = lambda: open("/proc/self/maps").read().count(" rw-s ")

        def make(**options):
            row = lambda i: {"x": bk.rng().integers(0, 99, 5000), "g": np.random.rand()}
            return bk.Loader(range(10**6), 8, shuffle=True, transform=row, **options)

        def kill():
            draw = random.Random(0)
            while deaths.count < 100:
                time.sleep(draw.uniform(0, 0.04))
                try:
                    draw.choice(template.children()).kill()
                except (psutil.NoSuchProcess, IndexError):
                    pass

        reference = iter(make())
        descriptors = me.num_fds()
        with make(num_workers=2, pool=bk.Processes(restarts=200)) as loader:
            for batch, wanted in zip(loader, reference):
                assert all(np.array_equal(batch[key], wanted[key]) for key in wanted)
                assert (batch.indices == wanted.indices).all()
                assert slots() < 200
                if batch.step == 20:
                    (template,), memory = me.children(), me.memory_info().rss
                    killer = threading.Thread(target=kill, daemon=True)
                    killer.start()
                elif batch.step > 20 and not killer.is_alive():
                    break
        del batch
        assert (me.children(recursive=True), me.num_fds(), slots()) == ([], descriptors, 0)
        assert me.memory_info().rss < memory + 10e6
    """)


def test_the_way_back_to_its_place_in_a_stream_is_not_held_against_a_new_worker():
    def slow():
        for row in range(300):
            time.sleep(0.005)
            yield row

    with bk.Loader(bk.sources.Interleave([slow]), 10, num_workers=1, timeout=1) as loader:
        seen = []
        for batch in loader:
            seen += batch.tolist()
            if len(seen) == 220:
                os.kill(loader.worker_pids[0], signal.SIGKILL)
    assert seen == list(range(300))
