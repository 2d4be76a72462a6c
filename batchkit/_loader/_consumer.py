"""``Consumer``: a library's loop, which takes a pass's batches in the user's place."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchkit._order._position import Point


class Step(NamedTuple):
    """A batch that a pass has given."""

    size: int
    real: int  # How many of its rows are not filler.
    before: Point


class Consumer:
    """The loader keeps the latest one, so it must not hold the loader."""

    takes_filler = True  # False switches pad_last off for its passes.

    def took(self, step: Step) -> None:
        """Called with each batch, on the thread that reads the pass."""

    def reached(self) -> Point | None:
        """The position to save if it has read ahead of the training, and else None.

        It raises ``StateError`` if that cannot be known.
        """
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Consumer, ()  # No loop reads a copy of the loader.
