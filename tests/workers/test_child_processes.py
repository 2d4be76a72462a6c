"""A worker is a proper child: what works in multiprocessing's children works in it."""

import fcntl
import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest

import batchkit as bk
from batchkit._workers import _engine
from tests.support import Rows, eventually, python_command, python_env, run_python

FORKED = {"num_workers": 2, "pool": bk.Processes("fork")}
# Other tests load JAX, which warns of any fork.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


def rows_of(loader):
    return np.concatenate(list(loader)).tolist()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessings_objects_are_shared_with_workers(method):
    run_python(f"""
        import multiprocessing, numpy as np, batchkit as bk
        from multiprocessing import shared_memory

        context = multiprocessing.get_context({method!r})
        with multiprocessing.Manager() as manager:
            rows, count, queue = manager.list(range(400)), context.Value("i"), context.Queue()
            ours, theirs = context.Pipe()
            memory = shared_memory.SharedMemory(create=True, size=400)
            queue.put("first")  # Starts a thread, which a child must start anew.

            def note(row):
                assert multiprocessing.parent_process() is not None
                with count.get_lock():
                    count.value += 1
                memory.buf[row] = 1
                if row == 7:
                    queue.put(row), theirs.send(row)
                return row

            pool = bk.Processes({method!r})
            with bk.Loader(rows, 4, transform=note, num_workers=2, pool=pool) as loader:
                assert np.concatenate(list(loader)).tolist() == list(range(400))
                assert {{queue.get(), queue.get()}} == {{"first", ours.recv()}}
            assert count.value == sum(memory.buf[:400]) == 400 and rows[5] == 5
            memory.close(), memory.unlink()
    """)


def test_a_worker_may_have_children_even_if_the_program_may_not():
    def read(row):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(abs, [-row])

    def program(sink):
        sink.send(rows_of(bk.Loader(Rows(2, read), **FORKED)))

    source, sink = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=program, args=[sink], daemon=True)
    child.start()
    assert source.poll(60) and source.recv() == [0, 1]
    child.join()


@pytest.mark.parametrize("mode", ["w+b", "a+b", "unnamed"])
def test_each_worker_has_its_own_position_in_a_file_that_is_also_written(mode, tmp_path):
    opened = (
        tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if mode == "unnamed"
        else open(tmp_path / "rows", mode, buffering=0)  # noqa: SIM115
    )
    with opened as file:
        file.write(bytes(range(100)))

        def read(row):
            file.seek(row)
            time.sleep(0.001)
            return file.read(1)[0]

        assert rows_of(bk.Loader(Rows(100, read), 5, **FORKED)) == list(range(100))


def test_workers_that_write_to_one_log_do_not_overwrite_each_other(tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as log:
        list(bk.Loader(Rows(100, lambda row: log.write(bytes([row]))), **FORKED))
    assert sorted((tmp_path / "log").read_bytes()) == list(range(100))


def test_what_the_program_has_buffered_is_written_once(tmp_path):
    with open(tmp_path / "rows", "a+b") as file:
        file.write(bytes(range(20)))
        source = Rows(20, lambda row: file.seek(row) * 0 + file.read(1)[0])
        assert rows_of(bk.Loader(source, 5, **FORKED)) == list(range(20))
    assert (tmp_path / "rows").read_bytes() == bytes(range(20))


def test_an_idle_loader_holds_nothing_that_the_program_has_closed(tmp_path):
    def can_lock():
        with open(tmp_path / "lock") as again:
            try:
                return fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
            except BlockingIOError:
                return False

    counter = subprocess.Popen(["wc", "-c"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with bk.Loader(np.zeros(64, "u1"), 8, **FORKED) as loader:
        with open(tmp_path / "lock", "w") as lock, socket.create_server(("127.0.0.1", 0)) as server:
            fcntl.flock(lock, fcntl.LOCK_EX)
            address = server.getsockname()
            for batch in loader:
                counter.stdin.write(batch.tobytes())
        socket.create_server(address).close()
        assert int(counter.communicate(timeout=60)[0]) == 64
        assert eventually(can_lock)
        assert len(list(loader)) == 8


def test_a_worker_keeps_a_file_that_the_programs_copy_of_the_source_has_swapped(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(20)))
    with open(tmp_path / "rows", "rb") as file:
        number = file.fileno()
        batches = iter(bk.Loader(Rows(20, lambda row: os.pread(number, 1, row)[0]), **FORKED))
        next(batches)
    time.sleep(0.6)
    assert rows_of(batches) == list(range(1, 20))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_outlive_the_signals_that_the_program_handles(method):
    done = run_python(
        f"""
        import os, signal, time, numpy as np, batchkit as bk
        signal.signal(signal.SIGUSR1, lambda *_: print("saving"))
        signal.signal(signal.SIGHUP, lambda number, _: signal.signal(number, signal.SIG_DFL))
        rows = list(range(1000))
        loader = bk.Loader(rows, 10, num_workers=2, pool=bk.Processes({method!r}))
        batches = iter(loader)
        seen, pids = [next(batches), next(batches)], loader.worker_pids
        signal.signal(signal.SIGTERM, lambda *_: print("ending soon"))
        rows.reverse()
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP):
            os.killpg(0, number)
            time.sleep(0.1)
        assert np.concatenate([*seen, *batches]).tolist() == list(range(1000))
        assert loader.worker_pids == pids
        """,
        start_new_session=True,
    )
    assert (done.stdout, done.stderr) == ("saving\nending soon\n", "")


def test_a_worker_ends_on_a_signal_that_would_end_the_program(caplog):
    with bk.Loader(range(300), **FORKED) as loader:
        list(loader)
        victim = loader.worker_pids[0]
        os.kill(victim, signal.SIGUSR2)
        assert eventually(lambda: not psutil.pid_exists(victim))
        assert rows_of(loader) == list(range(300))
    assert "was killed by SIGUSR2" in caplog.text


def test_a_limit_on_processes_is_an_error_at_once():
    run_python("""
        import os, resource, batchkit as bk
        list(bk.Loader([0], num_workers=1))  # Another user may not be able to import the rest.
        if os.getuid() == 0:
            os.setuid(54321)  # No limit holds for root.
        resource.setrlimit(resource.RLIMIT_NPROC, (4, 4))
        try:
            list(bk.Loader(range(9999), num_workers=4))
        except bk.WorkerError as error:
            assert "Lower num_workers" in str(error), error
        else:
            raise AssertionError("six processes ran")
    """)


def test_time_in_which_the_job_is_stopped_does_not_count_as_a_timeout():
    code = """
        import time, batchkit as bk

        def row(i):
            if i == 1:
                print(flush=True)
                for _ in range(6):
                    time.sleep(0.05)
            return i

        print(len(list(bk.Loader(range(3), transform=row, num_workers=1, timeout=2))))
    """
    options = {"env": python_env(), "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(python_command(code), **options) as program:
        program.stdout.readline()
        time.sleep(0.05)
        os.killpg(program.pid, signal.SIGSTOP)
        time.sleep(2.3)
        os.killpg(program.pid, signal.SIGCONT)
        assert program.communicate(timeout=60)[0] == b"3\n"


@pytest.mark.parametrize("pool", [FORKED["pool"], bk.Threads()], ids=["processes", "threads"])
def test_a_stall_is_explained_with_the_workers_stack(pool, monkeypatch, caplog, tmp_path):
    def waits_for_a_lock(row):
        return row == 0 or eventually((tmp_path / "go").exists)

    def let_go_once_warned():
        eventually(lambda: "goes on waiting" in caplog.text)
        (tmp_path / "go").touch()

    with bk.Loader(Rows(2, waits_for_a_lock), num_workers=1, pool=pool) as loader:
        batches = iter(loader)
        next(batches)  # The worker has started, however long that took.
        monkeypatch.setattr(_engine, "_STALL_SECONDS", 0.3)
        threading.Thread(target=let_go_once_warned).start()
        assert rows_of(batches) == [True]
    (text,) = [record.getMessage() for record in caplog.records]
    assert "row 1" in text and "waits_for_a_lock" in text and "pytest" not in text
    assert ("Processes('spawn')" in text) == isinstance(pool, bk.Processes)


def test_a_lock_that_another_thread_held_at_the_fork_shows_in_the_timeout():
    lock = threading.Lock()

    def takes_the_lock(row):
        with lock:
            return row

    with lock, pytest.raises(bk.WorkerError, match=r"(?s)takes_the_lock.*Processes\('spawn'\)"):
        list(bk.Loader(Rows(1, takes_the_lock), timeout=0.5, **FORKED))
