"""Treat several loaders badly for a while, and check that nothing goes wrong or piles up.

    python tools/soak.py 600 --busy 0.25 --backend torch

Six loaders are read in turn. Five live for the whole run: one with batches of changing size, one
with a filter, one on a stream, one on an Interleave and one on Streams. The sixth keeps handing
its state to a new loader with another batch size and pool. `--files` adds two that last: one on a
wide Parquet table with nulls and hashed text, and one on sound and video files.

Workers and templates are killed, passes are left early, and batches are kept and written to.

Every byte is checked when it arrives, and again before a kept batch is let go. Memory, descriptors,
mappings, threads and processes must be no higher at the end than after the warm-up.
It needs Linux with glibc, and psutil. `--files` needs the extras arrow, audio and video.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import ctypes
import gc
import json
import logging
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import batchkit as bk
from batchkit._routes import _digests

ROWS = 1009
NOISE = np.random.default_rng(0).integers(1, 256, 1 << 17, np.uint8)
FIELDS = {"bytes": bk.Pad(lengths="length")}
POOLS: list[dict[str, Any]] = [
    {},
    {"num_workers": 2, "pool": bk.Threads()},
    {"num_workers": 1, "pool": bk.Processes(restarts=1000), "prefetch_factor": 16},
    {"num_workers": 3, "pool": bk.Processes(restarts=1000), "prefetch_factor": 1},
    {"num_workers": 2, "pool": bk.Processes(restarts=1000)},
    # The lasting loaders have this one, so that a leak in a worker can grow.
    {"num_workers": 2, "pool": bk.Processes(restarts=1000, persistent=True)},
]
# A loader remembers its last 1,024 steps, so it takes this many rounds to reach its full size.
WARM_UP = 76
# What each measure may gain. Idle buffers and slots are bounded, but they come and go as the
# loaders look more or less far ahead.
SLACK = {
    "private kB": 16384,
    "shared kB": 32768,
    "workers' private kB": 4096,
    "objects": 500,
    "descriptors": 0,
    "workers' descriptors": 64,
    "slots": 64,
    "threads": 0,
    "processes": 0,
}


class Fault(Exception):
    """A promise of the loader was broken."""


def content(row: int) -> Any:
    """Up to 40 kB that no other row has."""
    return NOISE[row * 61 :][: row * 7919 % (40_000 if row % 16 == 0 else 3000)]


def label(row: int) -> dict[str, Any]:
    return {"row": row, "draw": int(bk.rng().integers(1 << 62))}


def sample(row: int) -> dict[str, Any]:
    return {**label(row), "name": f"row {row}", "bytes": content(row)}


class ChangingSizes:
    """A batch sampler with 1 to 96 rows in a batch."""

    def __iter__(self) -> Iterator[list[int]]:
        rows = random.sample(range(ROWS), ROWS)  # The loader seeds this for each epoch.
        while rows:
            size = random.choice([1, 2, 7, 32, 96])
            yield rows[:size]
            del rows[:size]


class Stream:
    """The rows, with no way to ask for one by number."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(ROWS))


def interleaved() -> Any:
    """Three streams whose turns give the rows in order, so that a row's position is its number."""
    return bk.sources.Interleave([range(first, ROWS, 3) for first in range(3)], at_once=3)


def in_lanes() -> Any:
    """Six streams, numbered so that a row's index is its number."""
    streams = [range(first, ROWS, 6) for first in range(6)]
    return bk.sources.Streams(streams, lanes=4, shuffle=True)


def check(batch: Any, labels: Any) -> None:
    """Compare all of a batch with what its rows, given as (row, draw), must hold."""
    rows = labels[:, 0].tolist()
    lengths = [len(content(row)) for row in rows]
    padded = np.zeros((len(rows), max(lengths, default=0)), np.uint8)
    for line, row, length in zip(padded, rows, lengths):
        line[:length] = content(row)
    names = [f"row {row}" for row in rows]
    right = {"row": rows, "draw": labels[:, 1], "name": names, "bytes": padded, "length": lengths}
    compare(batch, right)


def compare(batch: Any, right: dict[str, Any]) -> None:
    found = bk.convert(batch, "numpy")
    wrong = [name for name in right if not np.array_equal(found[name], right[name])]
    if wrong or batch.indices.tolist() != right["row"]:
        raise Fault(f"wrong {wrong or 'indices'} in epoch {batch.epoch}, step {batch.step}")


class Reader:
    """A loader, and what it must deliver next according to one that is left in peace."""

    check = staticmethod(check)

    def __init__(
        self,
        backend: str,
        size: int,
        source: Any = range(ROWS),
        *,
        filtered: bool = False,
        **order: Any,
    ) -> None:
        self.backend, self.source, self.order = backend, source, order
        self.first = [bk.transforms.Filter(lambda row: row % 5 != 0)] * filtered
        self.reference = bk.Loader(source, size, transform=self._chain(label), **order)
        self.loader = self._make(size, POOLS[-1])
        self.epoch, self.has_resumed = -1, False
        self.begin()

    def _chain(self, last: Any) -> Any:
        return self.first[0] + last if self.first else last

    def _make(self, size: int, pool: dict[str, Any]) -> bk.Loader:
        options = {"fields": FIELDS, "backend": self.backend, "timeout": 120 if pool else None}
        transform = self._chain(sample)
        return bk.Loader(self.source, size, transform=transform, **options, **self.order, **pool)

    def begin(self) -> None:
        """Start a pass, wherever the last one was."""
        self.epoch += 1
        if self.has_resumed:  # A break alone does not leave a loaded position.
            self.loader.set_epoch(self.epoch)
        self.due = np.concatenate([np.stack([b["row"], b["draw"]], 1) for b in self.reference])
        self.batches = iter(self.loader)

    def _next(self) -> Any:
        try:
            return next(self.batches, None)
        except bk.WorkerError as error:
            if "forked from was ended" not in str(error):
                raise
        return self._next()  # As the error advises, since the source is unchanged.

    def read(self) -> tuple[Any, Any]:
        if not len(self.due):
            if self._next() is not None:
                raise Fault(f"epoch {self.epoch} has a batch too many")
            self.begin()
        batch = self._next()
        if batch is None or batch.epoch != self.epoch:
            raise Fault(f"epoch {self.epoch} ended {len(self.due)} rows early")
        labels, self.due = self.due[: batch.size].copy(), self.due[batch.size :]
        self.check(batch, labels)
        return batch, labels

    def hand_over(self, size: int, pool: dict[str, Any], *, close: bool) -> None:
        """Go on in a new loader. The old one is closed, or only forgotten."""
        state = json.loads(json.dumps(self.loader.state_dict()))
        if close:
            self.loader.close()
        self.loader = self._make(size, pool)
        self.loader.load_state_dict(state)
        self.has_resumed = True
        self.batches = iter(self.loader)
        if not len(self.due):
            self.begin()


class InFiles(Reader):
    """Shuffled rows from files. ``right`` has each field for all rows, worked out without them."""

    def __init__(
        self, backend: str, size: int, seed: int, right: dict[str, Any], **arguments: Any
    ) -> None:
        self.right, self.arguments = right, arguments
        super().__init__(backend, size, shuffle=True, seed=seed)

    def _make(self, size: int, pool: dict[str, Any]) -> bk.Loader:
        options = {"batch_size": size, "backend": self.backend, "timeout": 120}
        return bk.Loader(**self.arguments, **options, **self.order, **pool)

    def check(self, batch: Any, labels: Any) -> None:
        rows = labels[:, 0].tolist()
        compare(batch, {"row": rows, **{name: every[rows] for name, every in self.right.items()}})


def table(folder: Path) -> dict[str, Any]:
    """44 columns with nulls, as in a log of clicks."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = np.arange(ROWS)
    right = {"bytes": NOISE[rows[:, None] * 61 + np.arange(8)]}
    columns = {"row": rows, "bytes": pa.array(list(right["bytes"]))}
    fields = {"I*": bk.Stack("float32", missing=-1), "C*": bk.Hash(1 << 20)}
    for n in range(2, 24):
        columns[f"I{n}"] = pa.array(rows + n, mask=rows % n == 0)
        right[f"I{n}"] = np.where(rows % n, rows + n, -1)
        words = [f"{n} {row % 300}" if row % n else None for row in range(ROWS)]
        columns[f"C{n}"] = pa.array(words).dictionary_encode() if n % 2 else words
        right[f"C{n}"] = bk.batchify(words, fields={"": fields["C*"]}, backend="numpy")
    pq.write_table(pa.table(columns), folder / "table.parquet", row_group_size=100)
    return {"right": right, "dataset": bk.sources.Arrow(folder / "table.parquet"), "fields": fields}


def media(folder: Path) -> dict[str, Any]:
    """Parts of twelve sounds and twelve videos, which are more than a process keeps open."""
    import av
    import soundfile

    sounds = NOISE[: 12 * 8000].reshape(12, -1).astype(np.int16)
    videos = NOISE[: 12 * 10 * 768].reshape(12, 10, 16, 16, 3)
    for n in range(12):
        soundfile.write(folder / f"{n}.flac", sounds[n], 8000)
        with av.open(folder / f"{n}.mp4", "w") as out:
            lossless = {"qp": "0", "g": "4"}
            stream = out.add_stream(
                "libx264rgb", 10, lossless, width=16, height=16, pix_fmt="rgb24"
            )
            for pixels in videos[n]:
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            out.mux(stream.encode())
    parts = [(row % 12, row % 7) for row in range(ROWS)]
    right = {
        "sound": np.stack([sounds[n, at * 800 :][:800] / 2**15 for n, at in parts]),
        "bytes": np.stack([videos[n, at : at + 2] for n, at in parts]),
    }
    rows = [
        {"row": row, "sound": f"{folder}/{n}.flac", "bytes": f"{folder}/{n}.mp4", "at": at / 10}
        for row, (n, at) in enumerate(parts)
    ]
    decode = bk.audio.Decode("sound", seconds=0.1, start="at")
    decode += bk.video.Decode("bytes", frames=2, start="at")
    return {"right": right, "dataset": rows, "transform": decode}


class Soak:
    def __init__(self, seed: int, backend: str, folder: Path | None) -> None:
        self.random = random.Random(seed)
        self.lasting = [
            Reader(backend, 1, batch_sampler=ChangingSizes(), seed=seed),
            Reader(backend, 24, filtered=True, shuffle_window=100, seed=seed),
            Reader(backend, 20, Stream(), shuffle_window=50, seed=seed),
            Reader(backend, 12, interleaved(), filtered=True, seed=seed),
            Reader(backend, 10, in_lanes(), filtered=True, shuffle_window=40, seed=seed),
        ]
        if folder is not None:
            self.lasting.append(InFiles(backend, 256, seed, **table(folder)))
            self.lasting.append(InFiles(backend, 3, seed, **media(folder)))
        self.changing = Reader(backend, 16, shuffle=True, seed=seed)
        self.kept: list[tuple[Any, Any, Any]] = []
        self.killed: set[int] = set()
        self.counts: collections.Counter[str] = collections.Counter()

    def round(self) -> None:
        """Each kind of trouble at least once, in any order, with batches read in between."""
        troubles = [self.kill_worker, self.break_early, self.hand_over] * 2 + [self.kill_template]
        self.random.shuffle(troubles)
        keep = self.random.choice([0.05, 0.5, 1])
        for trouble in troubles:
            for _ in range(self.random.randrange(40)):
                self.read(self.any_reader(), keep)
            trouble()
            self.let_go(len(self.kept) // 4)
        self.let_go(len(self.kept))

    def any_reader(self) -> Reader:
        return self.random.choice([*self.lasting, self.changing])

    def read(self, reader: Reader, keep: float = 0) -> None:
        batch, labels = reader.read()
        self.counts["batches"] += 1
        self.counts["bytes"] += int(np.prod(batch["bytes"].shape))
        if self.random.random() < keep:
            self.counts["kept"] += 1
            self.kept.append((reader.check, batch, labels))
        elif reader.backend in ("numpy", "torch"):
            batch["bytes"][...] = 255  # It is ours; none of this may show in a later batch.

    def let_go(self, count: int) -> None:
        for _ in range(count):
            check, batch, labels = self.kept.pop(self.random.randrange(len(self.kept)))
            check(batch, labels)

    def kill_worker(self) -> None:
        reader = self.any_reader()
        self.read(reader)
        # The first worker of a lasting loader is spared, so that a leak in it can grow.
        pids = reader.loader.worker_pids[reader is not self.changing :]
        with contextlib.suppress(psutil.NoSuchProcess):
            if pids:
                self._kill(self.random.choice(pids), "workers killed")

    def kill_template(self) -> None:
        self.read(self.changing)
        with contextlib.suppress(psutil.NoSuchProcess):
            for pid in self.changing.loader.worker_pids[:1]:
                self._kill(psutil.Process(pid).ppid(), "templates killed")

    def _kill(self, pid: int, what: str) -> None:
        # A worker that has died since it was listed may have left its number to a stranger.
        process = psutil.Process(pid)
        if psutil.Process() in process.parents():
            process.kill()
            self.killed.add(pid)
            self.counts[what] += 1

    def break_early(self) -> None:
        reader = self.any_reader()
        self.read(reader)
        reader.begin()
        self.counts["early breaks"] += 1

    def hand_over(self) -> None:
        self.read(self.changing)
        size, pool = self.random.choice([1, 5, 16, 64, 150]), self.random.choice(POOLS)
        self.changing.hand_over(size, pool, close=self.random.random() < 0.5)
        self.counts["resumes"] += 1

    def measure(self) -> dict[str, int]:
        """What is in use, with nothing kept and only the lasting loaders at work."""
        self.read(self.changing)
        self.changing.hand_over(16, {}, close=False)
        for reader in self.lasting:
            self.read(reader)
            while self.killed.intersection(reader.loader.worker_pids):
                self.read(reader)
        self.killed.clear()
        workers = [psutil.Process(reader.loader.worker_pids[0]) for reader in self.lasting]
        workers += [psutil.Process(worker.ppid()) for worker in workers]
        gc.collect()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(5)  # Those of a forgotten pool are on their way out.
        ctypes.CDLL(None).malloc_trim(0)  # Else the kept batches' freed pages would count.
        me = psutil.Process()
        return {
            "private kB": status(me, "RssAnon"),
            "shared kB": status(me, "RssShmem") + status(me, "RssFile"),
            "workers' private kB": sum(status(worker, "RssAnon") for worker in workers),
            "objects": len(gc.get_objects()),
            "descriptors": me.num_fds(),
            "workers' descriptors": sum(worker.num_fds() for worker in workers),
            "slots": sum(" rw-s " in line for line in proc(me, "maps")),
            "threads": threading.active_count(),
            "processes": len(me.children(recursive=True)),
        }

    def close(self) -> None:
        for reader in (*self.lasting, self.changing):
            reader.loader.close()


def proc(process: psutil.Process, name: str) -> list[str]:
    return Path(f"/proc/{process.pid}/{name}").read_text().splitlines()


def status(process: psutil.Process, key: str) -> int:
    return next(int(line.split()[1]) for line in proc(process, "status") if line.startswith(key))


def grown(history: dict[str, list[int]]) -> list[str]:
    """Print each measure's least value in four parts of the run, and name those that grew."""
    names = []
    print(f"{'least in quarter':22}" + "".join(f"{n:>10}" for n in (1, 2, 3, 4)))
    for name, values in history.items():
        warm = len(values) >= WARM_UP + 16
        lows = [min(part) for part in np.array_split(values[WARM_UP if warm else 0 :], 4)]
        judged = warm or not SLACK[name]
        note = "" if judged else "  (too short a run to judge)"
        print(f"{name:22}" + "".join(f"{low:>10}" for low in lows) + note)
        if judged and lows[-1] > lows[0] + SLACK[name]:
            names.append(name)
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("seconds", type=float, help="how long to run; at least 4 rounds are run")
    parser.add_argument("--busy", type=float, default=1, help="the share of that time to work")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--files", action="store_true", help="add a table, sound and video")
    options = parser.parse_args()
    if not 0 < options.busy <= 1:
        parser.error("--busy must be above 0 and at most 1")
    logging.getLogger("batchkit").setLevel(logging.ERROR)  # Each kill is a warning.
    # A stream's digests are kept for 1,024 epochs, which would look like a leak in a short run.
    _digests._CYCLES = 8

    folder = tempfile.TemporaryDirectory()
    soak = Soak(options.seed, options.backend, Path(folder.name) if options.files else None)
    history: dict[str, list[int]] = {name: [] for name in SLACK}
    end = time.monotonic() + options.seconds
    try:
        while (start := time.monotonic()) < end or soak.counts["rounds"] < 4:
            soak.round()
            soak.counts["rounds"] += 1
            for name, value in soak.measure().items():
                history[name].append(value)
            time.sleep((time.monotonic() - start) * (1 / options.busy - 1))
    finally:
        soak.close()
        folder.cleanup()
        print(", ".join(f"{count:,} {what}" for what, count in sorted(soak.counts.items())))
    if names := grown(history):
        sys.exit(f"These have grown: {', '.join(names)}.")
    if left := psutil.Process().children(recursive=True):
        sys.exit(f"Processes outlived their loaders: {left}.")
    print("No fault was found.")


if __name__ == "__main__":
    main()
