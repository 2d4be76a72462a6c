"""What a job consists of."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..contenders.batchkit import persistent
from ..race import Pace
from ..report import Report
from ._rows import digest


@dataclass(frozen=True)
class Side:
    """One way to do a job. `start(folder, **settings)` gives a loader, and each pass is an epoch.

    It runs in a process of its own, so `start` must be a function of a module. The modules in
    `needs` are imported first, and a side that lacks one is left out.
    """

    name: str
    start: Callable[..., Iterable[Any]]
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()

    def installed(self) -> bool:
        return all(importlib.util.find_spec(module.partition(".")[0]) for module in self.needs)

    def __str__(self) -> str:
        return ", ".join([self.name, *(f"{key}={value}" for key, value in self.settings.items())])


@dataclass(frozen=True)
class Peer:
    """The fastest of `sides`. Ours is to reach `goal` times its speed, unless that is None."""

    name: str
    goal: float | None
    sides: Sequence[Side]


@dataclass(frozen=True)
class Job:
    """A race in rows a second, over whole epochs. An epoch should be short, but have enough batches
    for its start and end not to count.

    `write(folder)` makes the job's files, once for all jobs that name the same function.
    `check(batches)` sums up an epoch, and must give the same for every side. By default it
    covers every byte of every row, in any order.
    """

    name: str
    about: str
    ours: Sequence[Side]
    peers: Sequence[Peer]
    write: Callable[[Path], object] | None = None
    check: Callable[[Iterable[Any]], object] = digest
    most_rounds: int = 15


@dataclass(frozen=True)
class Measurement:
    """Something other than a race of epochs. `run(report, folder, pace)` prints its own result."""

    name: str
    about: str
    run: Callable[[Report, Path, Pace], object]
    write: Callable[[Path], object] | None = None


def ours(
    start: Callable[..., Iterable[Any]],
    *needs: str,
    workers: Sequence[int] = (0, 2),
    **settings: Any,
) -> list[Side]:
    """batchkit with each number of workers, which `start` is given as `num_workers`."""
    each = [{**settings, "num_workers": count} for count in workers]
    return [Side("batchkit", start, one, ("batchkit", *needs)) for one in each]


def torch_sides(
    start: Callable[..., Iterable[Any]],
    *needs: str,
    workers: Sequence[int] = (0, 2),
    **settings: Any,
) -> list[Side]:
    """The same for torch's DataLoader."""
    each = [{**settings, "num_workers": count} for count in workers]
    return [Side("torch", start, one, ("torch", *needs)) for one in each]


def our_loader(source: Any, batch_size: int, **options: Any) -> Any:
    """A batchkit loader whose workers persist, as those of `torch_loader` do."""
    import batchkit as bk

    return bk.Loader(source, batch_size, **persistent(options))


def torch_loader(dataset: Any, batch_size: int | None, num_workers: int, **options: Any) -> Any:
    """A DataLoader whose workers, if it has any, persist and look well ahead."""
    from torch.utils.data import DataLoader

    if num_workers:
        options = {"persistent_workers": True, "prefetch_factor": 8, **options}
    return DataLoader(dataset, batch_size, num_workers=num_workers, **options)
