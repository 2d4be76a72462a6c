"""Work on many files side by side. Waiting for a server and unpacking both release the GIL."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from batchkit._core._progress_bar import progress_bar

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 16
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

    crew = [threading.Thread(target=work, daemon=True) for _ in range(min(threads, len(items)))]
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
