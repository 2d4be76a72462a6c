"""Positions in a loader's stream of batches, and reading them from a saved state."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchkit._core._errors import StateError

LARGEST = 2**62


class Point(NamedTuple):
    """The moment before step ``step`` of an epoch.

    ``mark`` is what the route needs to go on from there, in a form of its own. None is the very
    start.
    """

    epoch: int
    step: int = 0
    mark: Any = None
    finished: bool = False  # The epoch is known to have no further step.
    skipped: int = 0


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
