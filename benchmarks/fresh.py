"""Run a generator in a fresh interpreter, one step at a time.

What a process has imported changes how it forks, allocates and collects garbage, so no two
contenders share one.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

STEP_LIMIT_SECONDS = 300


class Failed(Exception):
    pass


class Fresh:
    """Starts on the first step at once. Each `next()` after the first runs one more step."""

    def __init__(self, name: str, steps: Callable[..., Generator[Any, None, None]], *args: Any):
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                cwd=Path(__file__).parents[1],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        self._pipe.send((steps, args))
        self._asked = True

    def __next__(self) -> Any:
        deadline = time.monotonic() + STEP_LIMIT_SECONDS
        with suppress(EOFError, ConnectionError):
            if not self._asked:
                self._pipe.send(True)
            self._asked = False
            # Forked workers hold the pipe open, so a crash does not show as its end.
            while self._process.poll() is None and time.monotonic() < deadline:
                if self._pipe.poll(1):
                    return self._pipe.recv()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(0)
        raise Failed(f"{self.name} gave no result:\n{self._log.read().decode(errors='replace')}")

    def close(self) -> None:
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        # Some peers take ten seconds to wind down. Python's resource tracker outlives SIGTERM,
        # and removes the shared memory that they leave.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGTERM)
        self._process.wait()
        self._log.close()


def _serve(pipe: Connection) -> None:
    # Until a process has freed a large block, as any training program has, glibc gives freed arrays
    # back to the system. A peer would then pay for new pages at each batch.
    bytes(30 << 20)
    steps, args = pipe.recv()
    with closing(steps(*args)) as results:
        for result in results:
            try:
                pipe.send(result)
                pipe.recv()
            except (EOFError, ConnectionError):
                return


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
