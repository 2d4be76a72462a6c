"""Where a loader's time goes."""

from __future__ import annotations

from dataclasses import dataclass

from batchkit._core._kernels import absent_kernels
from batchkit._pipeline._block import Block

_STAGES = ("source", "transform", "collate", "transport")
_TIMES = (*_STAGES, "waiting", "consumer")
_ADVICE = {
    "source": (
        "pool=bk.Threads() if it waits on I/O, or bk.sources.Cached(source) if it is not random"
    ),
    "transform": "bk.sources.Cached(source, transform) for the part that is not random",
    "collate": "numpy arrays of one dtype in the samples, or the data as columns",
    "transport": "larger batches, or arrays in place of lists and objects",
}


class Tally:
    """The running sums. ``own`` is work that the loader's process does whatever the pool."""

    def __init__(self, transforms: list[str]) -> None:
        self.batches = self.rows = 0
        self.source = self.transform = self.collate = self.transport = 0.0
        self.waiting = self.consumer = self.own = 0.0
        self._names = transforms
        self._each, self._has_several = [0.0] * len(transforms), len(transforms) > 1

    def add(self, block: Block) -> None:
        self.source += block.source
        self.transform += block.transform
        self.collate += block.collate
        self.transport += block.transport
        if self._has_several:
            for number, seconds in enumerate(block.op_seconds or [block.transform]):
                self._each[number] += seconds

    def add_own(self, seconds: float, *, source: bool = True) -> None:
        self.source += seconds * source
        self.own += seconds

    def report(self, num_workers: int) -> Stats:
        sums = {name: getattr(self, name) for name in ("batches", "rows", *_TIMES)}
        each = list(zip(self._names, self._each))
        return Stats(num_workers=num_workers, _own=self.own, _transforms=each, **sums)


@dataclass(frozen=True, repr=False, kw_only=True)
class Stats:
    """Seconds since the loader was made. ``Loader.stats`` describes the fields."""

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
    _transforms: list[tuple[str, float]]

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
        for name in _TIMES:
            seconds = getattr(self, name)
            lines.append(f"{name:10}{seconds:10.3f}{1000 * seconds / self.batches:12.3f}")
        total = sum(seconds for _, seconds in self._transforms)
        if total:
            at, (name, seconds) = max(enumerate(self._transforms, 1), key=lambda pair: pair[1][1])
            lines.append(
                f"Slowest transform: {name}, number {at} of {len(self._transforms)}, with "
                f"{seconds / total:.0%} of their time."
            )
        if absence := absent_kernels():
            lines.append(f"Compiled kernels: {absence}")
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}. {self._advice()}"])

    def _advice(self) -> str:
        stage = self.bottleneck
        if stage == "consumer":
            return "The loader keeps up, so a faster one would not help."
        if stage == "source" and self._own > self.source / 2:
            return "One process reads a stream: try bk.sources.Streams, or Interleave."
        if stage == "transport" or (stage == "collate" and self._own):
            return f"Try {_ADVICE[stage]}."
        workers = "more workers" if self.num_workers else "num_workers='auto'"
        return f"Try {workers}, or {_ADVICE[stage]}."
