"""Taking gluonts' nested datasets apart, into the rows and what is done to them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchkit._core._errors import SourceError, require

# The attributes in which gluonts' wrappers hold their data.
_WRAPS_ONE = ("base_dataset", "dataset", "iterable", "test_data")
_WRAPS_MANY = ("datasets", "iterables")


@functools.cache
def gluonts(module: str) -> Any:
    return require(f"gluonts.{module}", "batchkit.integrations.gluonts", SourceError)


class Stage(NamedTuple):
    transformation: Any
    is_train: bool


@dataclass
class Recipe:
    """A gluonts dataset taken apart: its rows, and what its wrappers did to them."""

    rows: Any
    stages: list[Stage] = field(default_factory=list)
    cyclic: bool = False
    shuffle: int = 0


def links(transformation: Any) -> list[Any]:
    """The members of a chain, or else the transformation alone."""
    if type(transformation) is not gluonts("transform").Chain:
        return [transformation]
    return [link for member in transformation.transformations for link in links(member)]


def take_apart(dataset: Any) -> Recipe:
    """Peel off the wrappers whose work a loader can do itself, and so share among workers."""
    tools, transformed = gluonts("itertools"), gluonts("transform").TransformedDataset
    found = Recipe(dataset)
    while True:
        rows = found.rows
        if type(rows) is transformed:
            found.stages[:0] = [Stage(link, rows.is_train) for link in links(rows.transformation)]
            found.rows = rows.base_dataset
        elif type(rows) is tools.Cyclic:
            found.rows, found.cyclic = rows.iterable, True
        elif type(rows) is tools.PseudoShuffled:
            found.rows = rows.iterable
            found.shuffle = max(found.shuffle, rows.shuffle_buffer_length)
        elif _is_unstarted(rows, tools.Cyclic, transformed):
            found.rows = inspect.getgeneratorlocals(rows)["self"]
        else:
            return found


def _is_unstarted(rows: Any, *classes: Any) -> bool:
    """Whether this is ``iter()`` of one of ``classes``, as ``Cyclic.stream()`` is, and unread."""
    return (
        inspect.isgenerator(rows)
        and inspect.getgeneratorstate(rows) == inspect.GEN_CREATED
        and any(rows.gi_code is cls.__iter__.__code__ for cls in classes)
    )


def _innermost(dataset: Any, *whole: type) -> Iterator[Any]:
    """What gluonts' wrappers read from. Those of the classes ``whole`` are not looked into."""
    if type(dataset).__module__.startswith("gluonts.") and not isinstance(dataset, whole):
        parts = [getattr(dataset, name) for name in _WRAPS_ONE if hasattr(dataset, name)]
        parts += [part for name in _WRAPS_MANY for part in getattr(dataset, name, ())]
        if parts:
            for part in parts:
                yield from _innermost(part, *whole)
            return
    yield dataset


def is_one_shot(dataset: Any) -> bool:
    """Whether one pass uses it up, because it is an iterator or gluonts' wrapper of such."""
    tools = gluonts("itertools")
    # A cache has the rows again, and each pass over a slice takes further ones.
    parts = _innermost(dataset, tools.Cached, tools.PickleCached, tools.IterableSlice)
    return all(isinstance(part, Iterator) for part in parts)


def can_be_previewed(dataset: Any) -> bool:
    # What has no length may be a queue or a socket, whatever its type looks like. A wrapper's
    # __len__ tells nothing, since it has one whatever it wraps. RandomYield's draws go on.
    tools = gluonts("itertools")
    parts = _innermost(dataset, tools.Cached, tools.RandomYield)
    return all(isinstance(part, Sized) and not isinstance(part, Iterator) for part in parts)
