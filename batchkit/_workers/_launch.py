"""Starting and ending the template, from the loader's process."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import time
from typing import Any

from batchkit._core._errors import WorkerError
from batchkit._memory._shared import SharedFile

from . import _settings, _signals, _template
from ._channel import Channel
from ._descriptors import read_positions
from ._shipment import Shipment
from ._shipping import Kit
from ._worker import ONE_THREAD, thread_pools

_BOOT = """\
import sys
sys.path[:] = sys.argv[6 : 6 + int(sys.argv[5])]
from batchkit._workers import _template
_template.run_and_exit(_template.run_fresh)
"""
_PATIENCE = 1.0
# Once one of these is loaded, its threads make its operations hang in a forked child.
_FORK_UNSAFE = ("jax", "tensorflow", "mxnet")
# The same holds for these, but many programs use them only to prepare their data.
_FORK_UNSAFE_IF_USED = ("polars",)


def why_fresh(start_method: str | None, names: set[str]) -> str | None:
    """Why workers should not be forked. ``names`` are the libraries that the pipeline uses."""
    if start_method is not None:
        return None if start_method == "fork" else f"start_method is {start_method!r}"
    if sys.platform != "linux":
        return "only Linux forks safely"
    for name in (*_FORK_UNSAFE, *names.intersection(_FORK_UNSAFE_IF_USED)):
        if name in sys.modules:
            return f"{name} is loaded, which does not survive a fork"
    return None


class Template:
    """The loader's end of a new template, which is forked for a kit and fresh for a shipment.

    Its workers write their stacks to ``stacks`` when they are asked to.
    """

    def __init__(self, what: Kit | Shipment, names: set[str]) -> None:
        self.stacks = SharedFile()
        self._fresh: Any = None
        if isinstance(what, Kit):
            thread_pools()  # Here, so that the next template finds them known.
        self.channel, theirs = Channel.pair()
        program, positions, stacks = os.getpid(), read_positions(), self.stacks.descriptor
        # The child inherits the mask, and so cannot be ended before it has handlers of its own.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals.sent_to_jobs())
        try:
            if isinstance(what, Shipment):
                self._fresh = _spawn(theirs, stacks, what.file, what.descriptors)
                self._pid: int = self._fresh.pid
            elif pid := _template.fork():
                self._pid = pid
            else:
                arguments = theirs, program, stacks, what, positions, names
                _template.run_and_exit(functools.partial(_template.run_forked, *arguments))
        except BaseException as error:
            self.channel.close()
            if isinstance(error, OSError):
                raise WorkerError(_template.cannot_start(error)) from error
            raise
        finally:
            os.close(theirs)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def hang_up(self) -> None:
        """Tell it to end its workers, and then itself."""
        self.channel.hang_up()

    def wait_for_workers(self) -> None:
        """After ``hang_up``, wait until its workers have ended, and let go of all they held."""
        self.channel.wait_for_end(_PATIENCE)

    def end(self) -> int | None:
        """Wait until it has ended too, and give its exit code."""
        self.channel.close()
        deadline = time.monotonic() + _PATIENCE
        code = None
        # Someone else may have reaped it, for one by ignoring SIGCHLD.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            while not (found := os.waitpid(self._pid, os.WNOHANG))[0]:
                if time.monotonic() > deadline:
                    os.kill(self._pid, signal.SIGKILL)
                time.sleep(0.0002)
            code = os.waitstatus_to_exitcode(found[1])
        if self._fresh is not None:
            self._fresh.returncode = code or 0
        return code


def _spawn(theirs: int, stacks: int, file: SharedFile, descriptors: list[int]) -> Any:
    import subprocess

    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [entry for entry in sys.path if isinstance(entry, str)]
    arguments = [theirs, os.getpid(), stacks, file.descriptor, len(path), *path, *sys.argv]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOT, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        pass_fds=[theirs, stacks, file.descriptor, *descriptors],
        env={**os.environ, **_settings.environment(), **ONE_THREAD},
    )
