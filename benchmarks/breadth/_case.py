"""What a case is, and how it is checked and timed."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..same_data import DifferentData

# Ten times the input may take this many times as long, since it fits less well into the caches.
MOST_GROWTH = 16
_SECONDS = 0.1
_SLOW = 0.4  # A case has three rounds, unless they take longer than this.


class Sides(NamedTuple):
    """Two functions that do the same work. If one returns an iterator, running it is the work.

    `summary` turns what either returns into a value, and the two values must be equal.
    """

    ours: Callable[[], Any]
    plain: Callable[[], Any]
    summary: Callable[[Any], Any]


class Setting(NamedTuple):
    rows: int
    seed: int
    folder: Path  # All cases of a run share it.
    stack: ExitStack


@dataclass(frozen=True)
class Case:
    """With `grows`, it is also timed on a tenth of its rows. A case that is `last` imports a
    library that starts threads, after which no worker should be forked."""

    name: str
    make: Callable[[Setting], Sides]
    rows: int
    batch: int | None = None
    workers: int = 0
    grows: bool = False
    last: bool = False


class Result(NamedTuple):
    case: Case
    ours: float
    plain: float
    growth: float | None

    @property
    def ratio(self) -> float:
        return self.plain / self.ours


def run(side: Callable[[], Any]) -> None:
    if isinstance(given := side(), Iterator):
        deque(given, 0)


@contextmanager
def checked(case: Case, rows: int, seed: int, folder: Path) -> Iterator[Sides]:
    with ExitStack() as stack:
        gc.disable()  # Making and checking the data would take twice as long.
        try:
            sides = case.make(Setting(rows, seed, folder, stack))
            ours, plain = (sides.summary(side()) for side in sides[:2])
            if ours != plain:
                raise DifferentData(_difference(ours, plain))
            del ours, plain
            # Else each full collection walks the data, at a cost to the side that allocates most.
            gc.freeze()
        finally:
            gc.enable()
        stack.callback(gc.unfreeze)
        yield sides


def _difference(ours: Any, plain: Any) -> str:
    while type(ours) is type(plain) and type(ours) in (list, tuple) and len(ours) == len(plain):
        ours, plain = next(pair for pair in zip(ours, plain) if pair[0] != pair[1])
    return f"batchkit gives {ours!r:.200}, and the plain side {plain!r:.200}"


def _times(sides: Iterable[Callable[[], Any]], clock: Callable[[], float]) -> list[float]:
    """The shortest of alternating rounds, since a busy machine only ever adds time."""
    rounds: list[list[float]] = []
    while len(rounds) < 30 and sum(map(sum, rounds)) < (_SECONDS if len(rounds) > 2 else _SLOW):
        rounds.append([])
        for side in sides:
            start = clock()
            run(side)
            rounds[-1].append(clock() - start)
    return [min(times) for times in zip(*rounds)]


def measure(case: Case, seed: int, folder: Path) -> Result:
    clock = time.perf_counter if case.workers else time.process_time
    with checked(case, case.rows, seed, folder) as large:
        if not case.grows:
            return Result(case, *_times(large[:2], clock), None)
        with checked(case, case.rows // 10, seed, folder) as small:
            ours, plain, tenth = _times([large.ours, large.plain, small.ours], clock)
    return Result(case, ours, plain, ours / tenth)
