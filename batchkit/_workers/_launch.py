"""Starting and ending the template, from the loader's process."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from batchkit._memory._shared import SharedFile

from . import _shipping, _template
from ._channel import Channel
from ._files import read_positions
from ._shipping import Kit
from ._worker import ONE_THREAD

_BOOT = """\
import sys
sys.path[:] = sys.argv[6 : 6 + int(sys.argv[5])]
from batchkit._workers import _template
_template.run_and_exit(_template.run_fresh)
"""
_PATIENCE = 1.0


def launch_template(kit: Kit, start_method: str | None) -> tuple[Channel, Callable[[], int | None]]:
    """The channel to a new template, and a function that ends it and gives its exit code."""
    if start_method is None:
        unsafe = any(name in sys.modules for name in _template.FORK_UNSAFE)
        start_method = "fork" if sys.platform == "linux" and not unsafe else "spawn"
    packed = None if start_method == "fork" else _shipping.pack(kit, same_machine=True)
    channel, theirs = Channel.pair()
    parent, positions = os.getpid(), read_positions()
    fresh = None
    # The child inherits the mask, and so cannot be interrupted before it ignores Ctrl-C.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        if packed is not None:
            fresh = _spawn(theirs, *packed)
            pid = fresh.pid
        elif not (pid := _template.fork()):
            _template.run_and_exit(lambda: _template.run_forked(theirs, parent, kit, positions))
    except BaseException:
        channel.close()
        raise
    finally:
        os.close(theirs)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return channel, functools.partial(_end, channel, pid, fresh)


def _spawn(theirs: int, data: bytes, descriptors: list[int]) -> Any:
    import subprocess

    file = SharedFile()
    with file.writing() as sink:
        sink.write(data)
    path = [entry for entry in sys.path if isinstance(entry, str)]
    arguments = [theirs, os.getpid(), file.descriptor, "early", len(path), *path, *sys.argv]
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        pass_fds=[theirs, file.descriptor, *descriptors],
        env={**os.environ, **ONE_THREAD},
    )


def _end(channel: Channel, pid: int, fresh: Any) -> int | None:
    """Hang up, and wait for the template to end its workers."""
    channel.close()
    deadline = time.monotonic() + _PATIENCE
    code = None
    # Someone else may have reaped it, for one by ignoring SIGCHLD.
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        while not (found := os.waitpid(pid, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)
        code = os.waitstatus_to_exitcode(found[1])
    if fresh is not None:
        fresh.returncode = code or 0
    return code
