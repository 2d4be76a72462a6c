"""In a fresh worker: laying the program's values over the modules that it has imported."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from batchkit._core._errors import WorkerError
from batchkit._core._tree import ATOMS

# A class or a module's name, the steps from there to a place, and the value for that place. A step
# says whether it is an item or else an attribute, and gives the key.
Step = tuple[bool, Any]
Entry = tuple[Any, tuple[Step, ...], Any]

DATA = ATOMS | {tuple, list, dict, set, frozenset}
_ABSENT = object()


class Left(NamedTuple):
    """Stands for a value that cannot be pickled, by the name of its class."""

    kind: str


# The places that were last laid over, with what they had held.
_covered: list[tuple[Any, Step, Any]] = []
_left: list[Entry] = []


def uncover() -> None:
    """Put the modules back as they were, since the program may have deleted what it had set."""
    _left.clear()
    while _covered:
        _put(*_covered.pop())


def lay_over(entries: Iterable[Entry]) -> None:
    for root, steps, value in entries:
        if type(value) is Left:
            _left.append((root, steps, value))
        elif (owner := _found(root, steps[:-1])) is not _ABSENT:
            _covered.append((owner, steps[-1], _get(owner, steps[-1])))
            _put(owner, steps[-1], value)


def check_what_was_left() -> None:
    """Refuse a value that is plainly not the program's, unless it stands for "not opened yet"."""
    for root, steps, left in _left:
        found = _found(root, steps)
        is_blank = type(found) is object or (type(found) in DATA and not found)
        if not is_blank and type(found).__qualname__ != left.kind:
            path = "".join(f"[{key!r}]" if is_item else f".{key}" for is_item, key in steps)
            name = (root if isinstance(root, str) else root.__name__) + path
            raise WorkerError(
                f"the program has set {name} to a value of type {left.kind}, which cannot be "
                f"pickled, and its import makes one of type {type(found).__qualname__}.\n"
                "Set it in pool=bk.Processes(init=...) too, or pass pool=bk.Threads()."
            )


def _found(root: Any, steps: Iterable[Step]) -> Any:
    start = importlib.import_module(root) if isinstance(root, str) else root
    return functools.reduce(_get, steps, start)


def _get(owner: Any, step: Step) -> Any:
    is_item, key = step
    try:
        return owner[key] if is_item else vars(owner)[key]
    except (LookupError, TypeError):
        return _ABSENT


def _put(owner: Any, step: Step, value: Any) -> None:
    is_item, key = step
    with contextlib.suppress(AttributeError, LookupError, TypeError):  # It cannot be changed.
        if isinstance(owner, type):  # A metaclass may take setting an attribute for more.
            if value is _ABSENT:
                type.__delattr__(owner, key)
            else:
                type.__setattr__(owner, key, value)
        elif value is _ABSENT:
            del (owner if is_item else vars(owner))[key]
        else:
            (owner if is_item else vars(owner))[key] = value
