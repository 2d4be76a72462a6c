"""Starting and ending the template, from the loader's process."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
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


class TemplateProcess:
    def __init__(self, kit: Kit, start_method: str | None) -> None:
        if start_method is None:
            unsafe = any(name in sys.modules for name in _template.FORK_UNSAFE)
            start_method = "fork" if sys.platform == "linux" and not unsafe else "spawn"
        packed = None if start_method == "fork" else _shipping.pack(kit, same_machine=True)
        self.channel, theirs = Channel.pair()
        self._fresh: Any = None
        parent, positions = os.getpid(), read_positions()
        # The child inherits the mask, and so cannot be interrupted before it ignores Ctrl-C.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            if packed is not None:
                self.pid = self._spawn(theirs, *packed)
            elif pid := _template.fork():
                self.pid = pid
            else:
                _template.run_and_exit(lambda: _template.run_forked(theirs, parent, kit, positions))
        except BaseException:
            self.channel.close()
            raise
        finally:
            os.close(theirs)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _spawn(self, theirs: int, data: bytes, descriptors: list[int]) -> int:
        import subprocess

        file = SharedFile()
        with file.writing() as sink:
            sink.write(data)
        path = [entry for entry in sys.path if isinstance(entry, str)]
        arguments = [theirs, os.getpid(), file.descriptor, "early", len(path), *path, *sys.argv]
        self._fresh = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs, file.descriptor, *descriptors],
            env={**os.environ, **ONE_THREAD},
        )
        return int(self._fresh.pid)

    def end(self) -> int | None:
        """Hang up, wait for the template to end its workers, and give its exit code."""
        self.channel.close()
        deadline = time.monotonic() + _PATIENCE
        code = None
        # Someone else may have reaped it, for one by ignoring SIGCHLD.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            while not (found := os.waitpid(self.pid, os.WNOHANG))[0]:
                if time.monotonic() > deadline:
                    os.kill(self.pid, signal.SIGKILL)
                time.sleep(0.001)
            code = os.waitstatus_to_exitcode(found[1])
        if self._fresh is not None:
            self._fresh.returncode = code or 0
        return code
