"""The life of the template: the process that forks every worker, and sees to their end.

It takes ["start", key, number, count] and ["kit", 0], each with a descriptor, and ["kill", key].
It answers ["started", key, pid], ["failed", key, why] and ["ended", key, exit code].
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import mmap
import multiprocessing.popen_fork  # Now, since a forked process may inherit a held import lock.
import os
import pickle
import select
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import msgpack

from . import _descriptors, _settings, _signals
from ._channel import Channel
from ._shipping import Kit, unpack
from ._worker import IDLE_SECONDS, Load, hold_to_one_thread, keep_off_the_gpu, serve

_GRACE = 0.2
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def _forking() -> Iterator[None]:
    _flush_streams()
    with warnings.catch_warnings():
        # Python 3.12 warns of any other thread, and numpy's BLAS always has some.
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        yield


def fork() -> int:
    with _forking():
        return os.fork()


def cannot_start(error: OSError) -> str:
    return (
        f"the system refuses to start another worker: {error}.\nLower num_workers, or raise the "
        "limit on processes (ulimit -u, or the container's pids limit) or on memory."
    )


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def run_and_exit(function: Callable[[], object]) -> NoReturn:
    """A forked child must never return into its parent's code, nor run its exit handlers."""
    code = 1
    try:
        function()
        code = 0
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        _flush_streams()
        os._exit(code)


def run_forked(
    descriptor: int, program: int, stacks: int, kit: Kit, positions: dict[int, int], names: set[str]
) -> None:
    positions.pop(stacks, None)
    _descriptors.reopen(positions)
    inherited = _descriptors.inherit(but={descriptor, stacks})
    gc.freeze()  # Collecting would write to every page that holds one of the parent's objects.
    handled = _signals.handled_here()
    _signals.follow_program(program, handled)
    hold_to_one_thread()

    def load(_: int | None) -> Kit:
        keep_off_the_gpu(names)
        _import_torch_for_init(kit, names)
        return kit

    _run(descriptor, program, stacks, handled, inherited, load, None)


def run_fresh() -> None:
    """The arguments are the channel, the loader's pid, the file for stacks, the packed kit, and
    then the length of the loader's ``sys.path``, that path, and its ``sys.argv``.

    The kit is unpickled in each worker, since user code may start threads or CUDA as it loads, and
    no fork may follow that. Large arrays stay in the file, where all workers share them.
    """
    descriptor, program, stacks, file, paths = map(int, sys.argv[1:6])
    del sys.argv[: 6 + paths]
    *_, handled, _ = _opened(file)[1]
    _signals.follow_program(program, handled)
    for library in ("cloudpickle", "numpy.random", "threadpoolctl"):  # Once, for all workers.
        importlib.import_module(library)

    is_set_up = False

    def load(file: int | None) -> Kit:
        nonlocal is_set_up
        assert file is not None
        packed, (spans, settings, _, names) = _opened(file)
        os.close(file)
        keep_off_the_gpu(names)
        if not is_set_up:
            _settings.apply(settings)
            is_set_up = True
        kit = unpack(packed[spans[0]], [packed[span] for span in spans[1:]])
        _import_torch_for_init(kit, names)
        keep_off_the_gpu(names)  # Again, for the libraries that unpickling has imported.
        hold_to_one_thread()
        return kit

    _run(descriptor, program, stacks, handled, {}, load, file)


def _opened(file: int) -> tuple[memoryview, Any]:
    """A shipment's bytes, and the table at their end."""
    packed = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_COPY))
    return packed, pickle.loads(packed[int.from_bytes(packed[-8:], "little") :])


def _import_torch_for_init(kit: Kit, names: set[str]) -> None:
    """``init`` may ask for torch's worker info, which can be set only once torch is loaded."""
    if kit.init is not None and "torch" in names:
        with contextlib.suppress(ImportError):
            import torch.utils.data  # noqa: F401


def _run(
    descriptor: int,
    program: int,
    stacks: int,
    handled: list[int],
    inherited: _descriptors.Inherited,
    load: Load,
    kit_file: int | None,
) -> None:
    positions = _descriptors.read_positions()
    for own in (stacks, kit_file):
        positions.pop(own or stacks, None)
    channel = Channel(descriptor, blocking=True)
    template, workers = os.getpid(), dict[int, BaseProcess]()
    filters = warnings.filters[:]
    wake = os.pipe()

    def let_go() -> None:
        _descriptors.let_go(inherited, program)

    def work(descriptor: int, number: int, count: int) -> None:
        warnings.filters[:] = filters  # type: ignore[index]
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _signals.follow_program(program, handled)
        faulthandler.unregister(_signals.SHOW_STACK)
        faulthandler.register(_signals.SHOW_STACK, stacks)
        for end in wake:
            os.close(end)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            # A worker that is handed a task then does not push the training loop off its core.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        _descriptors.reopen(positions)
        if os.getppid() == template:
            with contextlib.closing(Channel(descriptor, blocking=True)) as own:
                serve(own, number, count, lambda file: load(file or kit_file), let_go)

    def start(key: int, descriptor: int, number: int, count: int) -> None:
        # As a child of multiprocessing, it gets its own end of each of the program's managers,
        # queues and locks.
        worker = multiprocessing.get_context("fork").Process(
            target=work, args=(descriptor, number, count), name=f"batchkit-{number}", daemon=False
        )
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals.sent_to_jobs())
        try:
            with _forking():
                worker.start()
        except OSError as error:
            channel.send(msgpack.packb(["failed", key, cannot_start(error)]))
        else:
            workers[key] = worker
            channel.send(msgpack.packb(["started", key, worker.pid]))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(descriptor)

    def reap() -> None:
        for key, worker in list(workers.items()):
            if worker.exitcode is not None:
                channel.send(msgpack.packb(["ended", key, worker.exitcode]))
                workers.pop(key).close()

    multiprocessing.current_process().daemon = False  # Or it could have no children.
    os.set_blocking(wake[1], False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake[1], warn_on_full_buffer=False)
    poller = select.poll()
    poller.register(channel.descriptor, select.POLLIN)
    poller.register(wake[0], select.POLLIN)
    try:
        # The socket shows the loader's end at once, unless a child of its own holds a copy.
        while not channel.ended and os.getppid() == program:
            for ready, _ in poller.poll(IDLE_SECONDS * 1000):
                if ready == wake[0]:
                    os.read(ready, 4096)
                    reap()
                    continue
                for data, given in channel.receive() or []:
                    verb, key, *rest = msgpack.unpackb(data)
                    if verb == "kit" and kit_file is not None:
                        os.close(kit_file)
                        kit_file = given
                    elif given is not None:
                        start(key, given, *rest)
                    elif verb == "kill" and key in workers:
                        workers[key].kill()
            let_go()
    finally:
        # An idle worker leaves by itself, and flushes what it has printed.
        deadline = time.monotonic() + _GRACE
        poller.unregister(descriptor)
        reap()
        while workers and (left := deadline - time.monotonic()) > 0:
            if poller.poll(left * 1000):
                os.read(wake[0], 4096)
            reap()
        for worker in workers.values():
            worker.kill()
        for worker in workers.values():
            worker.join()
        channel.close()
