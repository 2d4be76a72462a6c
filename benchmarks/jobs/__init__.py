"""Whole jobs, as people run them: batchkit with its defaults against each peer at its best.

Each file here whose name has no leading underscore lists its jobs in `JOBS`, and is found by
itself. All are imported to list the jobs, so they import frameworks only inside their functions.
"""

import importlib
import pkgutil

from ._job import Job, Measurement, Peer, Side, ours, torch_loader, torch_sides

__all__ = ["Job", "Measurement", "Peer", "Side", "by_file", "ours", "torch_loader", "torch_sides"]


def by_file() -> dict[str, list[Job | Measurement]]:
    names = [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]
    return {name: importlib.import_module(f".{name}", __name__).JOBS for name in names}
