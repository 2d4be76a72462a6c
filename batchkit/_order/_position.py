"""Positions in a loader's stream of batches, and reading them from a saved state."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from batchkit._core._errors import StateError

LARGEST = 2**62


class Mark(NamedTuple):
    """A position among the blocks of one pass over the source.

    ``start`` is where a block of 32 rows starts in the order. Shuffle window number ``window``
    begins ``offset`` entries into that block, and ``taken`` of its entries have been used. Without
    shuffle windows, ``taken`` counts the entries of the block.
    """

    cycle: int
    start: int = 0
    offset: int = 0
    window: int = 0
    taken: int = 0


LaneMark: TypeAlias = tuple[int, ...]
LanesMark: TypeAlias = tuple[int, tuple[LaneMark, ...]]
# Each kind of plan has its own: a count of rows, a `Mark`, or what `_lane_plan.py` describes.
AnyMark: TypeAlias = int | Mark | LanesMark


class Point(NamedTuple):
    """The moment before step ``step`` of an epoch.

    ``mark`` is what the plan needs to go on from there. None is the very start.
    """

    epoch: int
    step: int = 0
    mark: AnyMark | None = None
    finished: bool = False  # The epoch is known to have no further step.
    skipped: int = 0


def rows_before(mark: AnyMark | None) -> int:
    """The mark of a plan whose tasks are batches, as the number that it is."""
    assert not isinstance(mark, tuple)
    return mark or 0


def plain(value: Any) -> Any:
    """A value as JSON gives it back."""
    return list(map(plain, value)) if isinstance(value, tuple) else value


def shown(value: Any) -> str:
    try:
        return f"{value!r:.100}"
    except (ValueError, RecursionError):  # Python prints no integer of thousands of digits.
        return f"a huge {type(value).__name__}"


def count_in(key: str, value: Any) -> int:
    """A number that a state holds under ``key``."""
    if type(value) is not int or not 0 <= value < LARGEST:
        raise malformed(f"in {key!r}, {shown(value)} is not a count from 0 to 2**62 - 1")
    return value


def malformed(why: str) -> StateError:
    return StateError(
        f"this is not a loader's state: {why}.\nPass what loader.state_dict() gave, unchanged."
    )
