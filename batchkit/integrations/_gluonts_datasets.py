"""Taking gluonts' nested datasets apart, into the rows and what is done to them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchkit._core._errors import SourceError, require


def gluonts(module: str) -> Any:
    return require(f"gluonts.{module}", "batchkit.integrations.gluonts", SourceError)


class Stage(NamedTuple):
    transformation: Any
    is_train: bool


@dataclass
class Pipeline:
    rows: Any
    stages: list[Stage] = field(default_factory=list)
    cyclic: bool = False
    shuffle: int = 0


def links(transformation: Any) -> list[Any]:
    """The members of a chain, or else the transformation alone."""
    if type(transformation) is not gluonts("transform").Chain:
        return [transformation]
    return [link for member in transformation.transformations for link in links(member)]


def take_apart(dataset: Any) -> Pipeline:
    """Peel off the wrappers whose work a loader can do itself, and so share among workers."""
    tools, transformed = gluonts("itertools"), gluonts("transform").TransformedDataset
    found = Pipeline(dataset)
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


def is_one_shot(dataset: Any) -> bool:
    """Whether reading uses it up, because it is an iterator or one of gluonts' wrappers of one."""
    while type(dataset).__module__.startswith("gluonts."):
        if type(dataset) is gluonts("itertools").Cached:
            return False
        dataset = getattr(dataset, "base_dataset", getattr(dataset, "iterable", None))
    return isinstance(dataset, Iterator)


def can_be_previewed(dataset: Any) -> bool:
    # What has no length may be a queue or a socket, whatever its type looks like.
    return isinstance(dataset, Sized) and not is_one_shot(dataset)
