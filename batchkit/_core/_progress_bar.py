"""The progress bar of a long build."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    shown: bool, what: str, unit: str, total: int | None, done: int = 0
) -> Iterator[Callable[[int], object]]:
    """Gives the function that counts more as done."""
    if not shown:
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # No thread of tqdm's may hold a lock when workers are forked.

    with Bar(desc=what, unit=f" {unit}", total=total, initial=done) as bar:
        yield bar.update
