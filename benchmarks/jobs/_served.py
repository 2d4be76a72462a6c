"""The measurements of shards.py that need a server. This runs under tools/loopback-only."""

import gc
import importlib.util
import itertools
import json
import os
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from tests.servers import Server

from ..fresh import Fresh
from ..same_data import DifferentData
from . import Side, shards, torch_loader
from ._race import ratio
from ._rows import consume
from .shards import BATCH, LATENCY, our_shards, our_tables, their_shards

Sides = dict[str, list[Side]]  # By group; the first is ours.
Result = dict[str, Any]


def their_tables(root: str, num_workers: int) -> Any:
    import datasets

    files = shards.names(root, "parquet")
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    batches = rows.shuffle(seed=0).with_format("arrow").batch(BATCH)
    return torch_loader(batches, None, num_workers, collate_fn=from_arrow)


def from_arrow(table: Any) -> dict[str, np.ndarray]:
    labels, tokens = (table[name].combine_chunks().flatten() for name in ("cls", "tokens"))
    return {
        "cls": labels.to_numpy(),
        "tokens": tokens.flatten().to_numpy().reshape(len(labels), -1),
    }


def litdata() -> Any:
    import litdata.helpers

    litdata.helpers._get_newer_version = lambda version: None  # It would ask PyPI.
    return litdata


def their_chunks(root: str, num_workers: int, **where: Any) -> Any:
    rows = litdata().StreamingDataset(root, shuffle=True, drop_last=False, **where)
    options = {"num_workers": num_workers, "persistent_workers": bool(num_workers)}
    return litdata().StreamingDataLoader(
        rows, batch_size=BATCH, collate_fn=shards.collate, **options
    )


def epoch(loader: Any) -> tuple[int, int]:
    """The rows, and a sum of their labels that shows any that is lost or comes twice."""
    rows = check = 0
    for batch in loader:
        rows += consume(batch)
        check += int((np.asarray(batch["cls"]) ** 2).sum())
    return rows, check


def first_epochs(side: Side) -> Generator[Any, None, None]:
    """From making the source to its last batch, with nothing in the cache but tar's indexes."""
    for module in side.needs:
        importlib.import_module(module)
    # An earlier round's cache is left alone, since the threads of a peer may still be using it.
    with tempfile.TemporaryDirectory() as caches:
        for number in itertools.count():
            os.mkdir(cache := f"{caches}/{number}")
            if number and side.start is our_shards:
                shutil.copytree(f"{caches}/0/indexes", f"{cache}/indexes")
            settings = {k: cache if k == "cache_dir" else v for k, v in side.settings.items()}
            start = time.perf_counter()
            loader = side.start(**settings)
            making = time.perf_counter() - start
            delivered = epoch(loader)
            seconds = time.perf_counter() - start
            del loader
            gc.collect()  # Ends its workers.
            yield delivered, seconds, making


def later_epochs(side: Side) -> Generator[Any, None, None]:
    with tempfile.TemporaryDirectory() as cache:
        loader = side.start(
            **{k: cache if k == "cache_dir" else v for k, v in side.settings.items()}
        )
        while True:
            start = time.perf_counter()
            delivered = [epoch(loader) for _ in range(3)]
            yield delivered[-1], (time.perf_counter() - start) / 3, 0


_MOST_ROUNDS = {first_epochs: 3, later_epochs: 15}


def race(name: str, groups: Sides, timer: Callable[..., Any], goal: float | None, rounds: int):
    """In interleaved rounds, each side in a process of its own. The first round is not counted."""
    entered = [
        (group, side) for group, sides in groups.items() for side in sides if side.installed()
    ]
    with ExitStack() as stack:
        runs, delivered = [], set()
        for _, side in entered:
            runs.append(stack.enter_context(closing(Fresh(side.name, timer, side))))
            delivered.add(next(runs[-1])[0])
        timed = [[next(run) for run in runs] for _ in range(min(rounds, _MOST_ROUNDS[timer]))]
    if len(delivered.union(rows for results in timed for rows, *_ in results)) != 1:
        raise DifferentData(f"the sides of {name} deliver different rows.")
    best: dict[str, list[float]] = {}
    table = []
    for (group, side), results in zip(entered, zip(*timed)):
        own = [rows / seconds for (rows, _), seconds, _ in results]
        making = statistics.median(making / seconds for _, seconds, making in results)
        best[group] = max(best.get(group, own), own, key=statistics.median)
        spread = f"{min(own):,.0f} to {max(own):,.0f}"
        rate = f"{statistics.median(own):,.0f}"
        table.append([group, side.settings["num_workers"], rate, spread, f"{making:.0%}"])
    ours, peer = groups
    ratios = [[peer, goal, ratio(best[ours], best[peer])]] if peer in best else []
    header = ["", "workers", "rows/s", "range", "time spent making the source"]
    return {"header": header, "rows": table, "ratios": ratios}


def sides(start: Any, needs: tuple[str, ...], root: object, workers=(0, 2), **more) -> list[Side]:
    each = [{"root": str(root), "num_workers": count, **more} for count in workers]
    return [Side(start.__name__, start, settings, needs) for settings in each]


def remote(name: str, folder: Path, rounds: int) -> Result:
    is_tar = name.startswith("tar")
    ours, needs = (our_shards if is_tar else our_tables), ("batchkit.sources", "aiohttp", "fsspec")
    with Server(folder, latency=LATENCY) as server:
        groups = {"batchkit": sides(ours, needs, server.url(), cache_dir=None)}
        if name.endswith("warm"):
            groups["local files"] = sides(ours, needs, folder)
            return race(name, groups, later_epochs, 0.9, rounds)
        peer, start = ("webdataset", their_shards) if is_tar else ("datasets", their_tables)
        groups[peer] = sides(start, ("torch", peer), server.url(), workers=(2, 8))
        return race(name, groups, first_epochs, 1.5 if is_tar else 3, rounds)


def against_litdata(name: str, folder: Path, rounds: int) -> Result:
    if not importlib.util.find_spec("litdata"):
        return {"header": [""], "rows": [["litdata is not installed"]]}
    if not (folder / "chunks/index.json").exists():
        writer = litdata().streaming.Cache(str(folder / "chunks"), chunk_size=shards.SAMPLES)
        for number, sample in enumerate(shards.samples()):
            writer[number] = sample
        writer.done()
        writer.merge()
    groups = {
        "batchkit on a disk": sides(our_shards, (), folder),
        "litdata on a disk": sides(their_chunks, (), folder / "chunks"),
    }
    local = race(name, groups, later_epochs, None, rounds)
    with Server(folder, s3=True, latency=LATENCY) as server:
        where = server.where("")
        options = where["storage_options"]
        keys = {"aws_access_key_id": options["key"], "aws_secret_access_key": options["secret"]}
        keys |= {"endpoint_url": options["endpoint_url"], **options["client_kwargs"]}
        theirs = {"storage_options": keys, "cache_dir": None}
        groups = {
            "batchkit, first epoch on S3": sides(our_shards, ("s3fs",), server.url(), **where),
            "litdata, first epoch on S3": sides(
                their_chunks, ("litdata",), server.url("chunks"), workers=(2, 8), **theirs
            ),
        }
        far = race(name, groups, first_epochs, None, rounds)
    return {**local, **{part: local[part] + far[part] for part in ("rows", "ratios")}}


def ten_columns(name: str, folder: Path, rounds: int) -> Result:
    import batchkit as bk

    size = (folder / "wide/0.parquet").stat().st_size
    with Server(folder) as server, tempfile.TemporaryDirectory() as cache:
        columns = [f"c{number}" for number in range(5, 100, 10)]
        source = bk.sources.Arrow(server.url("wide/0.parquet"), columns=columns, cache_dir=cache)
        assert sum(map(consume, bk.Loader(source, 1000, shuffle=True))) == len(source)
        share = server.counts()["bytes"] / size
    return {
        "header": ["bytes in the file", "downloaded"],
        "rows": [[f"{size:,}", f"{share:.1%}"]],
        "targets": [[f"{name}: bytes downloaded", "<= 15%", f"{share:.1%}", share <= 0.15]],
    }


def main(name: str, folder: str, rounds: str) -> None:
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this under tools/loopback-only.")
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", DISABLE_S5CMD="1")
    measure = {"tar-litdata": against_litdata, "parquet-10-of-100": ten_columns}.get(name, remote)
    print(json.dumps(measure(name, Path(folder), int(rounds))))


if __name__ == "__main__":
    # The sides' processes must find these functions under the module's own name.
    importlib.import_module(f"{__package__}._served").main(*sys.argv[1:])
