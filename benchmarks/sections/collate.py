"""Samples to one batch, with no loader around it."""

import runpy
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from importlib import resources
from itertools import cycle
from typing import Any

from .. import by_hand
from ..contenders import batchkit, numpy
from ..race import Contender, race
from ..report import Report
from ..workloads import Sample
from . import Options


def _collate_with(
    dataset: Sequence[Sample], batch_size: int, collate: by_hand.Collate
) -> Generator[Any, None, None]:
    groups = [dataset[start : start + batch_size] for start in range(0, len(dataset), batch_size)]
    yield from map(collate, cycle(groups))


def _batchify(
    dataset: Sequence[Sample], batch_size: int, backend: str
) -> Generator[Any, None, None]:
    import batchkit as bk

    collate = partial(bk.batchify, backend=backend, fields=batchkit.rules(dataset))
    return _collate_with(dataset, batch_size, collate)


def _default_collate(dataset: Sequence[Sample], batch_size: int) -> Generator[Any, None, None]:
    from torch.utils.data import default_collate

    return _collate_with(dataset, batch_size, default_collate)


def _gluonts(dataset: Sequence[Sample], batch_size: int) -> Generator[Any, None, None]:
    # Run as a file, since importing gluonts.torch needs Lightning and this one function does not.
    module = runpy.run_path(str(resources.files("gluonts") / "torch" / "batchify.py"))
    return _collate_with(dataset, batch_size, module["batchify"])


def _hand_written(name: str, collate: by_hand.Collate) -> Contender:
    return Contender(name, partial(_collate_with, collate=collate))


TO_NUMPY = Contender("bk.batchify", _batchify, {"backend": "numpy"}, ("batchkit",))
TO_TORCH = Contender("bk.batchify", _batchify, {"backend": "torch"}, ("batchkit", "torch"))
DEFAULT_COLLATE = Contender("torch default_collate", _default_collate, needs=("torch",))
GLUONTS = Contender("gluonts batchify", _gluonts, needs=("gluonts.dataset.common", "torch"))
MEMCPY = numpy.memcpy()
STACK = _hand_written("numpy by hand", by_hand.stack)
LOOP = _hand_written("numpy loop", by_hand.pad_in_a_loop)
STRUCT = _hand_written("struct.pack_into loop", by_hand.pad_with_struct)

# The peer that the target names, batchkit's entry against it, the target, and the other entries.
LINE_UPS = {
    "image": (MEMCPY, TO_NUMPY, 0.85, [STACK]),
    "series": (DEFAULT_COLLATE, TO_TORCH, 12, [TO_NUMPY, STACK, GLUONTS]),
    "tokens": (LOOP, TO_NUMPY, 5, [STRUCT]),
    "table": (DEFAULT_COLLATE, TO_TORCH, 25, [TO_NUMPY, STACK, GLUONTS]),
}


def run(report: Report, options: Options) -> None:
    report.text("## Collation")
    report.text(
        "Small samples come from four batches in turn, so they are in cache, as samples that were "
        "just read are. Images come from 308 MB, so they are not."
    )
    for workload in options.workloads:
        peer, ours, goal, others = LINE_UPS[workload.name]
        short = replace(workload, steps=32 if workload.name == "image" else 4)
        # A collate has just written every page itself, so there is nothing left to touch.
        results = race(short, [peer, ours, *others], options.pace, consume=len)
        report.text(f"### {workload.name}: {workload.about}")
        report.results(results, baseline=results[0])
        theirs = results[0] if results[0].contender is peer else None
        mine = results[1] if theirs else results[0]
        report.at_least(f"collate {workload.name}: batchify / {peer.name}", goal, mine, theirs)
