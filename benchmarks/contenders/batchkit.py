from collections.abc import Generator, Mapping, Sequence
from typing import Any

from .. import by_hand
from ..race import Contender
from ..workloads import Sample


def rules(dataset: Sequence[Sample]) -> dict[str, Any] | None:
    import batchkit as bk

    return {"tokens": bk.Pad(0)} if "tokens" in dataset[0] else None


def persistent(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with workers that persist, as torch's do in these benchmarks."""
    import batchkit as bk

    pool = bk.Processes(persistent=True) if settings.get("num_workers") else None
    return {**settings, "pool": pool}


def load(
    dataset: Sequence[Sample],
    batch_size: int,
    columns: bool = False,
    threads: bool = False,
    **settings: Any,
) -> Generator[Any, None, None]:
    import batchkit as bk

    source = by_hand.stack(dataset) if columns else dataset
    settings = {**settings, "pool": bk.Threads()} if threads else persistent(settings)
    with bk.Loader(source, batch_size, shuffle=True, fields=rules(dataset), **settings) as loader:
        yield from by_hand.epochs(loader)


def loader(name: str, **settings: Any) -> Contender:
    workers = settings.get("num_workers", 0)
    ahead = settings.get("prefetch_factor", 2) * (4 if workers == "auto" else workers)
    return Contender(name, load, settings, ("batchkit", settings.get("backend", "numpy")), ahead)
