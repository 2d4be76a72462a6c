"""Time contenders in short interleaved rounds, so that a noisy moment does not pick the winner."""

import gc
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice
from mmap import PAGESIZE
from typing import Any, NamedTuple

import numpy as np

from . import same_data
from .fresh import Fresh
from .usage import Tree
from .workloads import Workload


@dataclass(frozen=True)
class Contender:
    """`start(dataset, batch_size, **settings)` yields batches without end.

    `ahead` is the most batches that it prepares before they are asked for.
    """

    name: str
    start: Callable[..., Generator[Any, None, None]]
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    ahead: int = 0

    def installed(self) -> bool:
        return all(importlib.util.find_spec(module.partition(".")[0]) for module in self.needs)


@dataclass(frozen=True)
class Pace:
    rounds: int = 5
    seconds: float = 0.25
    warm_up: float = 0.1


class Round(NamedTuple):
    batches: int
    seconds: float
    cpu_seconds: float


@dataclass(frozen=True)
class Result:
    contender: Contender
    rounds: list[Round]
    megabytes: float

    @property
    def rates(self) -> list[float]:
        return [each.batches / each.seconds for each in self.rounds]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def cpu_per_batch(self) -> float:
        return sum(r.cpu_seconds for r in self.rounds) / sum(r.batches for r in self.rounds)


def touch(batch: Mapping[str, Any]) -> None:
    """Read from every page, since memory that was only mapped has not been paid for yet."""
    for value in batch.values():
        flat = as_array(value).ravel()
        flat[:: PAGESIZE // flat.itemsize].tobytes()
        flat.item(-1)


def as_array(value: Any) -> np.ndarray:
    # Neither way copies. TensorFlow's own `numpy()` would, and torch's `__array__` is slow.
    return value.numpy() if type(value).__module__ == "torch" else np.asarray(value)


def race(
    workload: Workload,
    contenders: Sequence[Contender],
    pace: Pace,
    consume: Callable[[Any], object] = touch,
) -> list[Result]:
    """Check and time those of the contenders whose libraries are installed."""
    contenders = [contender for contender in contenders if contender.installed()]
    with ExitStack() as stack:
        runs = [
            stack.enter_context(closing(Fresh(each.name, _run, each, workload, pace, consume)))
            for each in contenders
        ]
        wanted = same_data.expected(workload)
        for run in runs:
            next(run)
        memory = []
        for run in runs:
            delivered, megabytes = next(run)
            same_data.require(run.name, delivered, wanted)
            memory.append(megabytes)
        rounds = [[next(run) for run in runs] for _ in range(pace.rounds)]
    return [
        Result(contender, list(own), megabytes)
        for contender, own, megabytes in zip(contenders, zip(*rounds), memory)
    ]


def fastest(results: Iterable[Result], among: Sequence[Contender]) -> Result | None:
    chosen = [result for result in results if result.contender in among]
    return max(chosen, key=lambda result: result.rate, default=None)


def _run(
    contender: Contender, workload: Workload, pace: Pace, consume: Callable[[Any], object]
) -> Generator[Any, None, None]:
    for module in contender.needs:
        importlib.import_module(module)
    dataset = workload.dataset()
    # Otherwise each full collection walks the dataset, at a cost to those who allocate most.
    gc.freeze()
    yield None

    before = Tree().megabytes()
    with closing(contender.start(dataset, workload.batch_size, **contender.settings)) as batches:
        delivered = same_data.digest(islice(batches, workload.steps))
        _drain(batches, consume, pace.warm_up)
        _wait_for_quiet(contender)
        yield delivered, Tree().megabytes() - before

        while True:
            tree = Tree()
            # Batches that were prepared during the pause must not count as free ones.
            for batch in islice(batches, 2 * contender.ahead + 1):
                consume(batch)
            del batch
            cpu = tree.cpu_seconds()
            count, seconds = _drain(batches, consume, pace.seconds)
            result = Round(count, seconds, tree.cpu_seconds() - cpu)
            _wait_for_quiet(contender)
            yield result


def _drain(
    batches: Iterator[Any], consume: Callable[[Any], object], seconds: float
) -> tuple[int, float]:
    start = time.perf_counter()
    for count, batch in enumerate(batches, 1):
        consume(batch)
        if (elapsed := time.perf_counter() - start) >= seconds:
            return count, elapsed
    raise RuntimeError("the batches ran out")


def _wait_for_quiet(contender: Contender) -> None:
    """Let workers fill their queues now, and not during the next contender's round."""
    if not contender.ahead:
        return
    tree = Tree()
    for _ in range(40):
        cpu = tree.cpu_seconds()
        time.sleep(0.025)
        if tree.cpu_seconds() == cpu:
            return
