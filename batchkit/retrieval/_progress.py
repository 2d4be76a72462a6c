"""The progress bar of a long build."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from batchkit._core._errors import require


@contextlib.contextmanager
def progress_bar(
    shown: bool, what: str, unit: str, total: int, done: int = 0
) -> Iterator[Callable[[int], object]]:
    """Gives the function that counts more as done."""
    if not shown:
        yield lambda count: None
        return
    tqdm = require("tqdm.auto", "progress=True").tqdm
    with tqdm(desc=what, unit=f" {unit}", total=total, initial=done) as bar:
        yield bar.update
