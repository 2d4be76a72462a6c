"""Sharing the examples of a batch among threads.

OpenMP is no choice: it hangs in a forked child once the parent has used it.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from batchkit._random._global import this_thread
from batchkit._workers._auto import cpu_quota

# With less of one array than this, a thread takes longer to wake than it saves.
_BYTES_A_THREAD = 1 << 22
# With less than a page of each step, threads prefetch each other's memory.
_BYTES_A_STEP = 1 << 12

_cpus = functools.cache(cpu_quota)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_cpus(), "batchkit-ops")


if hasattr(os, "register_at_fork"):  # The child has none of the parent's threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def threads_for(nbytes: int, steps: int) -> int:
    """How many threads pay for an array of this size, and are allowed here."""
    paying = nbytes // max(_BYTES_A_THREAD, steps * _BYTES_A_STEP)
    if paying < 2 or this_thread.in_pool:
        return 1
    # Worker processes set this variable.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(asked) if asked.isdecimal() else 0
    return min(paying, _cpus(), limit or _cpus())


def share(work: Callable[[int, int], None], rows: int, threads: int) -> None:
    """Call ``work(start, stop)`` on ranges that cover the rows, side by side."""
    threads = max(1, min(threads, rows))
    first, *others = [(rows * n // threads, rows * (n + 1) // threads) for n in range(threads)]
    try:
        futures = [_pool().submit(work, *span) for span in others]
    except RuntimeError:  # Python is exiting, or can start no thread.
        if others:
            _pool().shutdown(cancel_futures=True)
            _pool.cache_clear()
        return work(0, rows)
    work(*first)
    for span, future in zip(others, futures):
        # On a busy machine, do not wait for a thread that has not even begun.
        if future.cancel():
            work(*span)
        else:
            future.result()
