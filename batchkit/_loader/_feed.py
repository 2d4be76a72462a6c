"""What a pass draws its batches from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from batchkit._core._errors import BatchkitError
from batchkit._core._tensors import Array
from batchkit._plan._orders import Once, Order, Ordering
from batchkit._plan._sampler import SamplerOrder
from batchkit._plan._shard import Shard
from batchkit._workers._engine import Engine
from batchkit._workers._job import Job

from ._settings import Settings
from ._stats import Tally

_HOPELESS = 1000  # Bad rows in a row, after which no further step is waited for.


class Delivery(NamedTuple):
    """One step. It has no batch if all its rows were skipped, or if it has an error."""

    # Gives the arrays, which a step that is passed over never needs.
    make: Callable[[], Any] | None
    rows: Array
    real: int
    mark: Any  # From which to go on after this step.
    last: bool = False
    failures: Sequence[tuple[int, BatchkitError]] = ()  # Each with its row.
    error: BatchkitError | None = None


Deliveries = Generator[Delivery, None, None]


class Route(NamedTuple):
    """A way into the stream: from ``mark``, ``skip`` steps lead to ``step`` of ``epoch``."""

    epoch: int
    step: int
    mark: Any
    skip: int
    shard: Shard
    engine: Engine
    tally: Tally
    again: bool  # What comes before has been delivered, and a sampler must give it once more.


class Feed(ABC):
    def __init__(self, settings: Settings, job: Job) -> None:
        self.settings = settings
        self.job = job
        self.order = Order(settings.seed, settings.shuffle)
        of_batches = settings.sampler is None
        sampler: Any = settings.batch_sampler if of_batches else settings.sampler
        if isinstance(sampler, Ordering):
            self.order = sampler._order(settings.seed, job.source)
        elif settings.has_sampler:
            self.order = SamplerOrder(settings.seed, sampler, of_batches=of_batches)
        self.once: Once | None = self.order.once

    @property
    def needs_workers(self) -> bool:
        return True

    @property
    def seeks(self) -> bool:
        """Whether starting afresh at a later step is better than running on to it."""
        return self.once is None or not self.once.one_shot

    def is_step(self, delivery: Delivery) -> bool:
        return True

    def pass_over(self, deliveries: Deliveries, steps: int) -> None:
        failed = 0
        while steps and (delivery := next(deliveries, None)) is not None:
            if self.is_step(delivery):
                steps, failed = steps - 1, 0
            elif (failed := failed + len(delivery.failures)) > self.settings.max_errors + _HOPELESS:
                raise delivery.failures[-1][1]

    def recall(self, route: Route) -> Delivery | None:
        """A recent step once more, if that can be had without running the sampler."""
        return None

    def forget(self) -> None:  # noqa: B027
        """Steps are counted anew, so those that ``recall`` knows no longer hold."""

    @abstractmethod
    def count(self, shard: Shard, start: int = 0, epoch: int = 0) -> int | None:
        """The steps from row ``start`` to the end of the source, if that can be known."""

    @abstractmethod
    def deliveries(self, route: Route) -> Deliveries:
        """The steps to the end of the epoch; with ``batches_per_epoch``, on through all epochs."""
