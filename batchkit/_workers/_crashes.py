"""What is said when a worker dies."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sized

from batchkit._core._errors import WorkerError, log


def how_it_ended(code: int | None) -> str:
    if code is None:
        return "ended"
    if code >= 0:
        return f"exited with code {code}"
    known = {number.value: number.name for number in signal.Signals}
    return f"was killed by {known.get(-code, f'signal {-code}')}"


def crash_error(what: str, rows: Iterable[int], code: int | None) -> WorkerError:
    number = -code if code is not None and code < 0 else None
    mend = "To see why, run the same rows with num_workers=0."
    if number == signal.SIGKILL:
        mend = "The system may be out of memory: try fewer workers or smaller batches."
    return WorkerError(f"{what}.\n{mend}", rows, number)


def log_restart(what: str, tasks: Sized) -> None:
    log.warning("%s; a new one takes its place and redoes %d task(s)", what, len(tasks))
