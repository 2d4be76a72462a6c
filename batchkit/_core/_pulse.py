"""A sign of life from work that has no result to show yet, which ``timeout`` must not count."""

from __future__ import annotations

from collections.abc import Callable

count = 0
listener: Callable[[], None] | None = None  # In a worker process, this tells the loader.


def beat() -> None:
    global count
    count += 1
    if listener is not None:
        listener()
