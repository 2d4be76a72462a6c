"""The life of the template: the process that forks every worker, and sees to their end."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import select
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import msgpack

from batchkit._memory._shared import SharedFile

from . import _shipping
from ._channel import Channel
from ._files import read_positions, reopen
from ._shipping import Kit
from ._worker import hold_to_one_thread, serve

# A process that has loaded one of these cannot safely fork.
FORK_UNSAFE = ("jax", "tensorflow", "mxnet")
_GRACE = 0.2
_PR_SET_PDEATHSIG = 1


def fork() -> int:
    flush_streams()
    with warnings.catch_warnings():
        # Python 3.12 warns of any other thread, and numpy's BLAS always has some.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def flush_streams() -> None:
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
        flush_streams()
        os._exit(code)


def run_forked(descriptor: int, parent: int, kit: Kit, positions: dict[int, int]) -> None:
    reopen(positions)
    gc.freeze()  # Collecting would write to every page that holds one of the parent's objects.
    _reset_signals()
    hold_to_one_thread()
    _Template(descriptor, parent, lambda: kit).run()


def run_fresh() -> None:
    """The arguments are the channel, the loader's pid, the packed kit, "early" or "late", and
    then the length of the loader's ``sys.path``, that path, and its ``sys.argv``.
    """
    descriptor, parent, file = map(int, sys.argv[1:4])
    late = sys.argv[4] == "late"
    guard = _StartOver()
    del sys.argv[: 6 + int(sys.argv[5])]
    _reset_signals()

    def load() -> Kit:
        kit = _shipping.unpack(packed.view())
        hold_to_one_thread()
        return kit

    packed = SharedFile(file)
    if late:
        _Template(descriptor, parent, load).run()
        return
    # Unpickled here, the data is shared by all workers. If that would load a framework that does
    # not survive a fork, or fails, start over and leave it to each worker.
    sys.meta_path.insert(0, guard)
    try:
        kit = load()
    except Exception:
        guard.start_over()
    sys.meta_path.remove(guard)
    gc.freeze()
    _Template(descriptor, parent, lambda: kit).run()


class _StartOver:
    def __init__(self) -> None:
        at = len(sys.orig_argv) - len(sys.argv) + 4
        self._command = [sys.executable, *sys.orig_argv[1:at], "late", *sys.orig_argv[at + 1 :]]

    def find_spec(self, name: str, *rest: Any) -> None:
        if name in FORK_UNSAFE:
            self.start_over()

    def start_over(self) -> NoReturn:
        os.execv(sys.executable, self._command)


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # Ctrl-C reaches the whole process group, and is for the loader's process to deal with.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


class _Template:
    """Takes ["start", key, number] with a descriptor, and ["kill", key].

    Answers ["started", key, pid] and ["ended", key, exit code].
    """

    def __init__(self, descriptor: int, parent: int, get_kit: Callable[[], Kit]) -> None:
        self._channel = Channel(descriptor, blocking=True)
        self._parent = parent
        self._get_kit = get_kit
        self._keys: dict[int, int] = {}
        self._wake = os.pipe()
        self._positions = read_positions()

    def run(self) -> None:
        os.set_blocking(self._wake[1], False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake[1], warn_on_full_buffer=False)
        poller = select.poll()
        poller.register(self._channel.descriptor, select.POLLIN)
        poller.register(self._wake[0], select.POLLIN)
        try:
            # The socket shows the loader's end at once, unless a child of its own holds a copy.
            while not self._channel.ended and os.getppid() == self._parent:
                for descriptor, _ in poller.poll(250):
                    if descriptor == self._wake[0]:
                        os.read(descriptor, 4096)
                        self._reap()
                    else:
                        self._obey()
        finally:
            self._end_workers()
            self._channel.close()

    def _obey(self) -> None:
        for data, descriptor in self._channel.receive() or []:
            verb, key, *rest = msgpack.unpackb(data)
            if verb == "start":
                assert descriptor is not None
                self._start(key, rest[0], descriptor)
            else:
                for pid in [pid for pid, known in self._keys.items() if known == key]:
                    os.kill(pid, signal.SIGKILL)

    def _start(self, key: int, number: int, descriptor: int) -> None:
        template = os.getpid()
        pid = fork()
        if not pid:
            run_and_exit(lambda: self._work(template, number, descriptor))
        os.close(descriptor)
        self._keys[pid] = key
        self._channel.send(msgpack.packb(["started", key, pid]))

    def _work(self, template: int, number: int, descriptor: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for end in self._wake:
            os.close(end)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            # A worker that is handed a task then does not push the training loop off its core.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        reopen(self._positions)
        if os.getppid() == template:
            with contextlib.closing(Channel(descriptor, blocking=True)) as channel:
                serve(channel, number, self._get_kit)

    def _reap(self) -> None:
        for pid in list(self._keys):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                self._channel.send(msgpack.packb(["ended", self._keys.pop(pid), code]))

    def _end_workers(self) -> None:
        # An idle worker leaves by itself, and flushes what it has printed.
        deadline = time.monotonic() + _GRACE
        while self._keys and time.monotonic() < deadline:
            time.sleep(0.001)
            self._reap()
        for pid in self._keys:
            os.kill(pid, signal.SIGKILL)
        for pid in self._keys:
            os.waitpid(pid, 0)
