"""Building a RETRO dataset, and loading it beside the JSON dataset of labml's tutorial.

The text is the UTF-8 file that BATCHKIT_BENCH_TEXT names, and without one a made-up text.
"""

import importlib.util
import json
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import by_hand
from ..contenders.batchkit import persistent
from ..fresh import Fresh
from ..race import Contender, race
from ..report import Report
from ..workloads import Sample, Workload, named_text
from . import Options

BATCH_SIZE = 32
COMPARED_CHARACTERS = 140_000  # Exact search for all of a text would take most of the run.

Batches = Generator[Any, None, None]


class Stopwatch:
    """An `embed`, which tells its share of the time that a step takes."""

    def __init__(self, embed: Callable[[list[Any]], Any]) -> None:
        self._embed, self._embedding = embed, 0.0

    def __call__(self, chunks: list[Any]) -> Any:
        start = time.perf_counter()
        vectors = self._embed(chunks)
        self._embedding += time.perf_counter() - start
        return vectors

    def time(
        self, step: Callable[..., Any], *args: Any, **options: Any
    ) -> tuple[Any, float, float]:
        """The step's result, its seconds in `embed`, and the rest of its seconds."""
        self._embedding, start = 0.0, time.perf_counter()
        result = step(*args, progress=False, **options)
        return result, self._embedding, time.perf_counter() - start - self._embedding


def recall(exact: np.ndarray, found: np.ndarray) -> float:
    """The share of the exact neighbours that were found. An equally near one is a miss."""
    hits = (exact[..., :, None] == found[..., None, :]).any(-1)
    return float(hits[exact >= 0].mean())


def write_json(dataset: Any, path: Path) -> None:
    rows = (dataset[row] for row in range(len(dataset) // BATCH_SIZE * BATCH_SIZE))
    fields = ("src", "tgt", "neighbors")
    path.write_text(json.dumps([[dataset.decode(row[name]) for name in fields] for row in rows]))


def _build(text: str, folder: Path) -> Generator[dict[str, Any], None, None]:
    from batchkit.retrieval import ChunkIndex, NgramEncoder, build_dataset

    ChunkIndex.build(text[:100], progress=False)  # So that no import is timed.
    watch, figures, neighbors = Stopwatch(NgramEncoder()), {}, {}
    for kind in ("exact", "ivfpq"):
        index, *indexing = watch.time(ChunkIndex.build, text, embed=watch, kind=kind)
        part = text[:COMPARED_CHARACTERS]
        dataset, _, searching = watch.time(build_dataset, index, folder / kind, corpus=part)
        neighbors[kind] = dataset.neighbor_offsets
        figures[kind] = indexing[1], searching
    dataset, *building = watch.time(build_dataset, index, folder / "dataset")
    write_json(dataset, folder / "dataset.json")
    yield {
        "kinds": figures,
        "recall": recall(neighbors["exact"], neighbors["ivfpq"]),
        "queries": neighbors["exact"][..., 0].size,
        "chunks": len(index),
        "samples": len(dataset),
        "indexing": indexing,
        "building": building,
        "alphabet": dataset.alphabet,
    }


class JsonSamples:
    """As in labml's tutorial: strings in memory, whose characters are numbered at each access."""

    def __init__(self, path: Path, alphabet: str) -> None:
        self.samples = json.loads(path.read_text())
        self.ids = {character: number for number, character in enumerate(alphabet)}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> Sample:
        import torch

        ids = self.ids

        def numbered(text: str) -> Any:
            return torch.tensor([ids[character] for character in text], dtype=torch.long)

        src, tgt, chunks = self.samples[row]
        neighbors = torch.stack([torch.stack(list(map(numbered, found))) for found in chunks])
        return {"src": numbered(src), "tgt": numbered(tgt), "neighbors": neighbors}


def from_json(folder: Path, alphabet: str, _: Any, batch_size: int, **settings: Any) -> Batches:
    import torch
    from torch.utils.data import DataLoader

    torch.set_num_threads(1)  # More only slow its small copies down.
    samples = JsonSamples(folder / "dataset.json", alphabet)
    stay = bool(settings.get("num_workers"))
    yield from by_hand.epochs(
        DataLoader(samples, batch_size, shuffle=True, persistent_workers=stay, **settings)
    )


def native(folder: Path, rows: Sequence[Sample], batch_size: int, **settings: Any) -> Batches:
    import batchkit as bk

    whole_batches = bk.sources.Subset(
        bk.retrieval.RetroDataset(folder / "dataset"), range(len(rows))
    )
    fields = {"neighbor_mask": bk.Drop()}
    settings = persistent(settings)
    with bk.Loader(
        whole_batches, batch_size, shuffle=True, fields=fields, backend="torch", **settings
    ) as loader:
        yield from by_hand.epochs(loader)


def _rows(folder: Path, count: int) -> list[Sample]:
    from batchkit.retrieval import RetroDataset

    rows = RetroDataset(folder / "dataset").__getitems__(range(count))
    return [{name: row[name] for name in ("src", "tgt", "neighbors")} for row in rows]


def _report_build(report: Report, figures: dict[str, Any]) -> None:
    report.text(
        f"### Search: two neighbours for {figures['queries']:,} chunks, among {figures['chunks']:,}"
    )
    exact_seconds = figures["kinds"]["exact"][1]
    shares = {"exact": 1.0, "ivfpq": figures["recall"]}
    report.table(
        ["kind", "training s", "search s", "speed", "exact neighbours found"],
        [
            [
                kind,
                f"{training:.2f}",
                f"{search:.2f}",
                f"{exact_seconds / search:.1f}x",
                f"{shares[kind]:.3f}",
            ]
            for kind, (training, search) in figures["kinds"].items()
        ],
    )
    what = "RETRO neighbours: share of the exact two that ivfpq finds"
    report.target(what, ">= 0.9", f"{figures['recall']:.3f}", figures["recall"] >= 0.9)

    report.text(f"### Build: {figures['samples']:,} samples, with ivfpq and NgramEncoder")
    steps = {
        "embedding the index's chunks": figures["indexing"][0],
        "training and filling the index": figures["indexing"][1],
        "embedding the samples' chunks": figures["building"][0],
        "searching and writing": figures["building"][1],
    }
    total = sum(steps.values())
    rows = [[step, f"{seconds:.2f}", f"{seconds / total:.0%}"] for step, seconds in steps.items()]
    report.table(["", "seconds", "share"], rows)


def run(report: Report, options: Options) -> None:
    report.text("## Retrieval")
    if not all(map(importlib.util.find_spec, ("faiss", "torch"))):
        report.text("This section needs faiss-cpu and torch.")
        return
    name, text = named_text()
    report.text(f"On {name}, of {len(text):,} characters.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with closing(Fresh("the build", _build, text, folder)) as build:
            figures = next(build)
        _report_build(report, figures)

        about = f"{BATCH_SIZE} samples of 32 chunks of 16 characters, 2 neighbours to a chunk"
        steps = figures["samples"] // BATCH_SIZE
        workload = Workload("RETRO", about, partial(_rows, folder), BATCH_SIZE, steps)
        ours, theirs = partial(native, folder), partial(from_json, folder, figures["alphabet"])
        contenders = [
            Contender("batchkit RetroDataset", ours, {}, ("batchkit.retrieval", "torch")),
            Contender("torch, JSON samples", theirs, {"num_workers": 0}, ("torch",)),
            Contender("torch, JSON samples", theirs, {"num_workers": 2}, ("torch",), ahead=4),
        ]
        inline, *peers = results = race(workload, contenders, options.pace)
    best = max(peers, key=lambda result: result.rate)
    report.text(f"### Loading: {about}")
    report.text("Every loader delivers the same torch tensors. Ratios are to torch at its best.")
    report.results(results, baseline=best)
    report.at_least("RETRO batches: RetroDataset / torch on JSON samples", 60, inline, best)
