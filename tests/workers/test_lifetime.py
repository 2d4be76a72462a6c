"""However a program ends or is interrupted, its workers go and nothing is left."""

import gc
import os
import signal
import subprocess
import time

import psutil
import pytest

import batchkit as bk
from tests.support import Rows, eventually, indices, python_command, python_env, run_python


def gone(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, pids))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_start_at_the_first_next_and_all_have_ended_at_close(persistent):
    pool = bk.Processes(persistent=persistent)
    with bk.Loader(Rows(8, lambda i: os.getpid()), num_workers=2, pool=pool) as loader:
        batches = iter(loader)
        assert loader.worker_pids == []
        first = {batch.item() for batch in batches}
        pids = first | {batch.item() for batch in loader}
        assert pids == first | set(loader.worker_pids)
    assert len(pids) == (2 if persistent else 4)
    assert not any(map(psutil.pid_exists, pids))
    assert loader.worker_pids == []


def test_an_iterator_keeps_its_workers_and_a_dropped_one_ends_them():
    loader = bk.Loader(Rows(9), num_workers=2, batches_per_epoch=5)
    batches = iter(loader)
    next(batches)
    pids = loader.worker_pids
    del loader
    gc.collect()
    assert next(batches).step == 1
    del batches
    assert gone(pids)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_script_with_a_lambda_an_early_break_and_no_close_ends_in_silence(method, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        python_command(f"""
            import atexit, batchkit as bk
            print("once")
            atexit.register(print, "bye")
            pool = bk.Processes({method!r})
            loader = bk.Loader(range(9), 2, transform=lambda i: -i, num_workers=2, pool=pool)
            next(iter(loader))
            print([i for batch in loader for i in batch.tolist()])
            kept = next(unfinished := iter(loader))
            print(*loader.worker_pids)
        """)[-1]
    )
    command = [python_command("")[0], "-X", "dev", script]
    done = subprocess.run(command, env=python_env(), capture_output=True, text=True, check=True)
    once, rows, pids, bye = done.stdout.splitlines()
    assert (once, rows, bye, done.stderr) == ("once", str(list(range(0, -9, -1))), "bye", "")
    assert gone(map(int, pids.split()))


STUCK = """
    import os, signal, time, numpy as np, batchkit as bk

    # A shell starts background jobs with SIGINT ignored, and Python leaves it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def row(i):
        while i > 1 and not os.path.exists({flag!r}):
            time.sleep(0.01)
        return np.full(100_000, i)

    loader = bk.Loader(range(6), transform=row, num_workers=2, pool=bk.Processes({method!r}))
    batches = iter(loader)
    seen = [next(batches), next(batches)]
    try:
        print(flush=True)
        next(batches)
    except KeyboardInterrupt:
        open({flag!r}, "w").close()
        print([int(batch[0, 0]) for batch in [*seen, *batches]])
"""


def start_stuck(method, tmp_path):
    program = subprocess.Popen(
        python_command(STUCK.format(method=method, flag=str(tmp_path / "go"))),
        env=python_env(TMPDIR=str(tmp_path)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    program.stdout.readline()
    family = [child.pid for child in psutil.Process(program.pid).children(recursive=True)]
    assert len(family) == 3
    return program, family


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_killed_parent_leaves_no_worker_and_no_file(method, tmp_path):
    program, family = start_stuck(method, tmp_path)
    with program:
        files = [
            os.readlink(f"/proc/{family[-1]}/fd/{n}") for n in os.listdir(f"/proc/{family[-1]}/fd")
        ]
        program.kill()
        assert eventually(lambda: gone(family), seconds=2)
    assert not any(name.startswith("/dev/shm") for name in files)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ctrl_c_reaches_only_the_program_and_loses_no_row(method, tmp_path):
    program, family = start_stuck(method, tmp_path)
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate(timeout=60) == ("[0, 1, 2, 3, 4, 5]\n", "")
    assert gone(family)


def test_interrupts_at_any_moment_never_give_a_wrong_batch():
    run_python("""
        import random, signal, numpy as np, batchkit as bk

        def interrupt(number, frame):
            while frame is not None and frame.f_code.co_name != "__next__":
                frame = frame.f_back
            if frame is not None:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        random.seed(0)
        row = lambda i: {"x": np.full(999, i)}
        loader = bk.Loader(range(10**6), 4, transform=row, num_workers=2)
        batches, interrupts, step = iter(loader), 0, -1
        while interrupts < 40:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.05))
            try:
                for _ in range(1000):
                    batch = next(batches)
                    assert batch.step > step
                    step = batch.step
                    assert batch["x"][:, -1].tolist() == list(range(4 * step, 4 * step + 4))
            except KeyboardInterrupt:
                interrupts += 1
    """)


@pytest.mark.parametrize("pool", [bk.Processes(), bk.Threads()])
def test_a_row_that_hangs_times_out_with_its_rows(pool):
    source = Rows(9, lambda i: time.sleep(600) if i == 5 else {"i": i})
    loader = bk.Loader(source, 2, num_workers=2, pool=pool, timeout=1)
    batches = iter(loader)
    assert indices([next(batches), next(batches)]) == [[0, 1], [2, 3]]
    pids = loader.worker_pids
    with pytest.raises(bk.WorkerError, match="rows 4, 5 within timeout=1") as caught:
        next(batches)
    loader.close()
    assert caught.value.rows == [4, 5]
    assert gone(pids)


def test_a_task_that_hangs_in_an_abandoned_pass_is_not_held_against_the_next():
    class Source(Rows):
        def set_epoch(self, epoch):
            self.function = lambda i: time.sleep(600) if (epoch, i) == (0, 1) else {"i": i}

    loader = bk.Loader(Source(3), num_workers=1, timeout=1)
    next(iter(loader))
    assert indices(loader) == [[0], [1], [2]]


def test_a_forked_child_gets_workers_of_its_own_and_leaves_the_parents_alone():
    run_python("""
        import os, sys, batchkit as bk
        loader = bk.Loader(range(6), 2, num_workers=1)
        batches = iter(loader)
        next(batches)
        pids = loader.worker_pids
        if not os.fork():
            assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5]]
            assert len(list(loader)) == 3 and loader.worker_pids != pids
            sys.exit(0)
        assert os.wait()[1] == 0
        assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5]]
        assert loader.worker_pids == pids
    """)


def test_a_loader_works_inside_a_daemon_thread_and_inside_another_loaders_worker():
    run_python("""
        import threading, batchkit as bk
        inner = lambda n: sum(batch.item() for batch in bk.Loader(range(n), num_workers=1))
        pool = bk.Processes(persistent=True)
        loader = bk.Loader([3, 4], 2, transform=inner, num_workers=1, pool=pool)
        thread = threading.Thread(target=lambda: next(iter(loader)), daemon=True)
        thread.start(), thread.join()
        pids = loader.worker_pids
        assert [batch.tolist() for batch in loader] == [[3, 6]] and loader.worker_pids == pids
    """)


def test_a_pass_of_any_route_may_be_left_open_until_modules_are_emptied():
    done = run_python("""
        import os, sys, batchkit as bk

        def begun(source, **options):
            batches = iter(bk.Loader(source, 2, **options))
            next(batches)
            return batches

        rows = range(999)
        os.kept = [
            begun(rows),
            begun(rows, shuffle_window=4),
            begun(iter(rows)),
            begun(bk.sources.Interleave([rows, rows])),
            begun(bk.sources.Streams([rows, rows], lanes=2)),
        ]
        sys.kept = list(sys.modules.values())  # Python empties those that it cannot collect.
    """)
    assert done.stderr == ""


@pytest.mark.parametrize("pool", ["Processes", "Threads"])
def test_a_generator_may_close_its_loader_while_python_shuts_down(pool):
    done = run_python(f"""
        import builtins, batchkit as bk
        from batchkit._loader import _runner

        def batches():
            with bk.Loader(range(99), 2, num_workers=2, pool=bk.{pool}()) as loader:
                yield from loader

        builtins.kept, _runner.kept = batches(), batches()
        next(kept), next(_runner.kept)
    """)
    assert done.stderr == ""
