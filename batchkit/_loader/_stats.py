"""Where a loader's time goes."""

from __future__ import annotations

from dataclasses import dataclass

from batchkit._workers._task import Result

_STAGES = ("source", "transform", "collate", "transport")
_ADVICE = {
    "source": "pool=bk.Threads() if it waits on I/O, or bk.sources.Cached(source)",
    "transform": "bk.sources.Cached(source, transform) for the part that is not random",
    "collate": "numpy arrays of one dtype in the samples, or the data as columns",
    "transport": "larger batches, or arrays in place of lists and objects",
}


class Tally:
    """The running sums. ``own`` is work that the loader's process does whatever the pool."""

    def __init__(self) -> None:
        self.batches = self.rows = 0
        self.source = self.transform = self.collate = self.transport = 0.0
        self.waiting = self.consumer = self.own = 0.0

    def add(self, result: Result) -> None:
        self.source += result.source
        self.transform += result.transform
        self.collate += result.collate
        self.transport += result.transport

    def add_own(self, source: float = 0.0, collate: float = 0.0) -> None:
        self.source += source
        self.collate += collate
        self.own += source + collate

    def report(self, num_workers: int) -> Stats:
        return Stats(
            num_workers=num_workers,
            **{f"_{k}" if k == "own" else k: v for k, v in vars(self).items()},
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class Stats:
    """Seconds since the loader was made. Print it for a table that says what to try.

    ``source``, ``transform``, ``collate`` and ``transport`` are summed over all workers.
    ``waiting`` is the time that the loop spent in ``next()``, and ``consumer`` the time between.
    """

    batches: int
    rows: int
    num_workers: int
    source: float
    transform: float
    collate: float
    transport: float
    waiting: float
    consumer: float
    _own: float

    @property
    def bottleneck(self) -> str:
        """The slowest stage, or ``"consumer"`` if the loop hardly waits for the loader."""
        if self.waiting <= 0.1 * self.consumer:
            return "consumer"
        return max(_STAGES, key=lambda stage: getattr(self, stage))

    def __repr__(self) -> str:
        if not self.batches:
            return "No batch has been delivered yet."
        lines = [
            f"{self.batches:,} batches, {self.rows:,} rows, {self.num_workers} workers",
            f"{'':10}{'seconds':>10}{'ms a batch':>12}",
        ]
        for name in (*_STAGES, "waiting", "consumer"):
            seconds = getattr(self, name)
            lines.append(f"{name:10}{seconds:10.3f}{1000 * seconds / self.batches:12.3f}")
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}. {self._advice()}"])

    def _advice(self) -> str:
        stage = self.bottleneck
        if stage == "consumer":
            return "The loader keeps up, so a faster one would not help."
        if stage == "source" and self._own > self.source / 2:
            return "One process reads a stream: try several streams in bk.sources.Interleave."
        if stage == "transport" or (stage == "collate" and self._own):
            return f"Try {_ADVICE[stage]}."
        workers = "more workers" if self.num_workers else "num_workers='auto'"
        return f"Try {workers}, or {_ADVICE[stage]}."
