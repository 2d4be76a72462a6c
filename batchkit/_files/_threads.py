"""Work on many files side by side. Waiting for a server and unpacking both release the GIL."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from batchkit._core._progress_bar import progress_bar

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 16
FETCHER = "batchkit-fetch"  # The name of a thread that fetches ahead.
_CREW = "batchkit-each"
_QUIET = 2.0  # Seconds before a progress bar appears.


def each(
    function: Callable[[T], R], items: Sequence[T], title: str = "", threads: int = AT_ONCE
) -> list[R]:
    """``function`` of each item. Of several errors, that of the earliest item is raised.

    With a ``title``, slow work shows a progress bar. The threads are daemons, unlike those of
    ``concurrent.futures``, so that Ctrl-C does not wait for a download.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    todo = list(reversed(range(len(items))))

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                number = todo.pop()
                try:
                    results[number] = function(items[number])
                except BaseException as error:
                    errors[number] = error
                    todo.clear()

    size = min(threads, len(items))
    crew = [threading.Thread(target=work, name=_CREW, daemon=True) for _ in range(size)]
    start, count, counted = time.monotonic(), None, 0
    with contextlib.ExitStack() as stack:
        stack.callback(todo.clear)
        for thread in crew:
            thread.start()
        for thread in crew:
            while thread.is_alive():
                thread.join(0.2)
                if title and not count and time.monotonic() - start > _QUIET:
                    count = stack.enter_context(progress_bar(True, title, "files", len(items)))
                if count:
                    count((done := len(results)) - counted)
                    counted = done
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]


def is_one_of_many() -> bool:
    """Whether this thread works for ``each``, beside others."""
    return threading.current_thread().name == _CREW


# Fetchers run unasked, so the program may fork or end while one is deep in a compiled library. A
# child would inherit that library's locks as held, and the end of Python would abort the process.
_quiet = threading.Condition()
_inside = 0
_paused = 0


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """While a fetcher is in here, a fork or the end of the program waits for it. Do not nest it."""
    global _inside
    if threading.current_thread().name != FETCHER:
        yield
        return
    with _quiet:
        _quiet.wait_for(lambda: not _paused)
        _inside += 1
    try:
        yield
    finally:
        with _quiet:
            _inside -= 1
            _quiet.notify_all()
            # Going on would free the library's objects, which runs its code too.
            _quiet.wait_for(lambda: not _paused)


def _pause() -> None:
    global _paused
    with _quiet:
        _paused += 1
        _quiet.wait_for(lambda: not _inside, 30)


def _go_on() -> None:
    global _paused
    with _quiet:
        _paused -= 1
        _quiet.notify_all()


def _start_over() -> None:
    global _quiet, _inside, _paused
    _quiet, _inside, _paused = threading.Condition(), 0, 0


atexit.register(_pause)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_go_on, after_in_child=_start_over)
