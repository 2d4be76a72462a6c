"""Noticing when workers no longer hold what the program holds."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from batchkit._pipeline._pipeline import Pipeline

from ._look import Look

# What a worker found: the paths that reading rows changes, and the held generators that it draws
# from. Each of those comes as its path, a hash of its state, and whether the user's code seeds it.
Findings = tuple[list[str], list[tuple[str, object, bool]]]
_SEEDING = frozenset({"seed", "manual_seed"})


class Watch:
    """Compares looks at a pipeline, in the loader's process or in a worker.

    A dataset that fills a cache or opens a file on first use changes by being read. Workers show
    which attributes those are, so that the same change in the loader's process is no news.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.look: Look | None = None  # None while no worker has a copy of the pipeline.
        self._pending: set[str] = set()  # The program's changes that `news` has yet to report.
        self._by_reading: set[str] = set()  # The paths that reading rows changes.
        self._by_epoch: set[str] = set()  # The paths that set_epoch changes.
        self._states_heard: set[tuple[str, object]] = set()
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
        news = sorted(path for path in changed - own if not path.startswith(within))
        if news:
            self._states_heard.clear()  # New workers may be given the same rows.
        return news

    def forget(self) -> None:
        self.look, self._pending, self._states_heard = None, set(), set()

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
        drawn = [
            (path, look.state_of(path), _seems_seeded(path, before, look))
            for path in look.generators
            if f"{path}.state" in changed
        ]
        return (sorted(changed), drawn) if changed else None

    def hear(self, findings: Findings, workers: int) -> None:
        changed, generators = findings
        self._by_reading.update(changed)
        # Two workers that have come to the same state have made the same draws, seeded or not.
        heard = self._states_heard
        drawn = [path for path, state, seeded in generators if not seeded or (path, state) in heard]
        heard.update((path, state) for path, state, _ in generators)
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

    @contextlib.contextmanager
    def initialising(self) -> Iterator[None]:
        """In a worker: generators that ``init`` seeds differ between workers, and need no word."""
        before = self.settle()
        yield
        look = self.settle()
        self._by_reading = {f"{path}.state" for path in look.generators} & look.changes(before)

    def _changes(self) -> set[str]:
        before = self.look
        return set() if before is None else self.settle().changes(before)


def _seems_seeded(path: str, before: Look, after: Look) -> bool:
    """Whether a task replaced the generator, or the user's code names it and seeds something."""
    if before.generators.get(path) is not after.generators[path]:
        return True
    is_named = path.endswith("]") or path.rpartition(".")[2] in after.names
    return is_named and not _SEEDING.isdisjoint(after.names)
