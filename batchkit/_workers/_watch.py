"""Noticing when workers no longer hold what the program holds."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from batchkit._pipeline._pipeline import Pipeline

from ._look import Look

# What a worker found: the paths that reading rows changes, and the held generators it draws from.
Findings = tuple[list[str], list[str]]
_SEEDING = frozenset({"seed", "manual_seed"})


class Watch:
    """Compares looks at a pipeline, in the loader's process or in a worker.

    A dataset that fills a cache or opens a file on first use changes by being read. Workers show
    which attributes those are, so that the same change in the loader's process is no news.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.look: Look | None = None  # None while no worker has a copy of the pipeline.
        self._pending: set[str] = set()
        self._by_reading: set[str] = set()
        self._by_epoch: set[str] = set()
        self._warned = False
        self._tasks = 0

    def settle(self) -> Look:
        """Take the pipeline as it is now for what the workers have."""
        pipeline = self._pipeline
        roots = {
            "source": pipeline.source,
            "transform": pipeline.ops,
            "fields": pipeline.rules,
            "collate_fn": pipeline.collate_fn,
            "batch_transform": pipeline.batch_transform,
        }
        self.look = Look({name: root for name, root in roots.items() if root is not None})
        return self.look

    def news(self) -> list[str]:
        """What the program has changed since this was last asked."""
        changed, self._pending = self._pending | self._changes(), set()
        own = self._by_reading - self._by_epoch
        if self._pipeline.takes_epoch and any(path.endswith("epoch") for path in changed):
            # The program has called set_epoch itself, as workers will.
            own |= self._by_epoch | {path for path in changed if path.endswith("epoch")}
        within = tuple(path + mark for path in own for mark in ".[")
        return sorted(path for path in changed - own if not path.startswith(within))

    def forget(self) -> None:
        self.look, self._pending = None, set()

    @contextlib.contextmanager
    def ours(self) -> Iterator[None]:
        """What changes inside ``with`` is the loader's doing: set_epoch, or reading rows."""
        self._pending |= self._changes()
        epoch = self._pipeline.epoch
        try:
            yield
        finally:
            known = self._by_reading if epoch == self._pipeline.epoch else self._by_epoch
            known |= self._changes()

    def after_task(self) -> Findings | None:
        """In a worker: what its tasks have changed. It looks ever more rarely."""
        self._tasks += 1
        before = self.look
        if self._tasks & (self._tasks - 1) or before is None:
            return None
        changed = self._changes() - self._by_reading
        self._by_reading |= changed
        look = self.look or before
        # Code that seeds its generator, or replaces it, has taken care of its draws.
        drawn = [
            path
            for path, generator in look.generators.items()
            if f"{path}.state" in changed
            and before.generators.get(path) is generator
            and _SEEDING.isdisjoint(look.names)
        ]
        return (sorted(changed), drawn) if changed else None

    def hear(self, findings: Findings, workers: int) -> None:
        changed, drawn = findings
        self._by_reading.update(changed)
        if drawn and workers > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"{' and '.join(drawn[:2])}: each worker draws from its own copy of this random "
                "generator, so rows get the same draws, and a resume gets other ones.\n"
                "Draw from bk.rng(), or seed the generator from it for each row, as in "
                "`self.rng = random.Random(int(bk.rng().integers(2**32)))`, or with "
                "albumentations `compose.set_random_seed(int(bk.rng().integers(2**32)))`.",
                stacklevel=2,
            )

    def _changes(self) -> set[str]:
        before = self.look
        return set() if before is None else self.settle().changes(before)

    @contextlib.contextmanager
    def initialising(self) -> Iterator[None]:
        """In a worker: generators that ``init`` seeds differ between workers, and need no word."""
        before = self.settle()
        yield
        look = self.settle()
        self._by_reading = {f"{path}.state" for path in look.generators} & look.changes(before)
