"""Workers that start afresh behave as forked ones would, and say what they are."""

import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import batchkit as bk
from tests.support import Rows, python_command, python_env, run_python

FRESH = {"num_workers": 1, "pool": bk.Processes("spawn")}


def test_the_interpreters_flags_and_common_settings_reach_fresh_workers():
    program = python_command("""
        import decimal, os, sys, warnings, numpy as np, batchkit as bk
        sys.setrecursionlimit(4321), np.seterr(divide="raise")
        decimal.getcontext().prec = 5
        warnings.filterwarnings("error", "mine")

        def settings(row):
            try:
                warnings.warn("mine")
            except UserWarning:
                found = sys.getrecursionlimit(), np.geterr(), decimal.Decimal(1) / 3
                return repr((__debug__, sys.flags.utf8_mode, *found))

        (batch,) = bk.Loader([0], transform=settings, num_workers=1, pool=bk.Processes("spawn"))
        print(batch[0]), print(settings(0))
    """)
    command = [sys.executable, "-O", "-X", "utf8", *program[1:]]
    fresh, own = subprocess.check_output(command, env=python_env(), text=True).splitlines()
    assert fresh == own and own.startswith("(False, 1, 4321")


def test_an_error_in_a_fresh_worker_says_that_it_is_fresh_and_why():
    with pytest.raises(bk.SampleError, match=r"(?s)ZeroDivision.*fresh process, since start_m"):
        list(bk.Loader(Rows(1, lambda row: 1 / row), **FRESH))


def test_no_fork_follows_the_unpickling_of_a_source():
    class Threaded(Rows):
        def __setstate__(self, state):
            vars(self).update(state)
            self.thread = threading.Thread(target=threading.Event().wait, daemon=True)
            self.thread.start()

        def __getitem__(self, row):
            return self.thread.is_alive()

    assert [batch.item() for batch in bk.Loader(Threaded(1), **FRESH)] == [True]


def test_fresh_workers_share_large_arrays_until_they_write_to_them():
    data = np.ones(128 << 20, "u1")  # Well above what an interpreter takes by itself.

    def read(row):
        data[row] = 2
        return int(data.sum(dtype="i8"))

    with bk.Loader(Rows(1, read), **FRESH) as loader:
        (total,) = loader
        (worker,) = map(psutil.Process, loader.worker_pids)
        assert total == data.size + 1 and data[0] == 1
        assert sum(part.anonymous for part in worker.memory_maps()) < data.size


def test_small_arrays_of_every_layout_reach_a_fresh_worker_as_they_are():
    table = np.arange(12, dtype="i2").reshape(3, 4)
    locked = np.ones(2)
    locked.flags.writeable = False
    arrays = [table, table[1], table.T, table[:, 1], table[:0], np.array(True), locked]
    arrays.append(table.astype(">i2"))

    def look(row):
        return repr([(one, one.dtype.str, one.flags.writeable) for one in arrays])

    assert list(bk.Loader([0], transform=look, **FRESH)) == [[look(0)]]


@pytest.mark.backend("jax")
@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_jax_that_was_imported_before_the_fork_is_kept_off_the_gpu_too():
    import jax

    with bk.Loader(
        Rows(1, lambda row: jax.config.jax_platforms), num_workers=1, pool=bk.Processes("fork")
    ) as loader:
        assert list(loader) == [["cpu"]]


def test_jax_and_tensorflow_are_kept_off_the_gpu_unless_init_says_otherwise():
    run_python("""
        import os, batchkit as bk
        os.environ["JAX_PLATFORMS"] = "cuda"
        asked = lambda row: os.environ["JAX_PLATFORMS"] + os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]
        undo = lambda number: os.environ.update(JAX_PLATFORMS="cuda")
        pools = {"cputrue": bk.Processes("spawn"), "cudatrue": bk.Processes(init=undo)}
        for wanted, pool in pools.items():
            assert list(bk.Loader([0], transform=asked, num_workers=1, pool=pool)) == [[wanted]]
    """)
