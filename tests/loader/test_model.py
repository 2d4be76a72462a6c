"""Random pipelines, pools, save points, kills and edits, against a single-process reference."""

import contextlib
import io
import itertools
import json
import os
import random
import signal

import numpy as np
import pytest

import batchkit as bk
from batchkit._random import _mixing
from batchkit._random._permutation import Permutation
from batchkit.transforms import Filter, FlatMap, Map
from tests.plan.pieces import InPieces
from tests.shards import tar_bytes
from tests.support import Rows, Stream, everything, run_python

EPOCHS = 3
FUNCTIONS = {
    Map: lambda value: value * 3 + 1,
    Filter: lambda value: value % 5 != 1,
    FlatMap: lambda value: [value + 1000 * i for i in range((value + 1) % 3)],
}


def parquet_bytes(rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"data": rows}), file := io.BytesIO(), row_group_size=4)
    return file.getvalue()


# For each source of files: a file's extension, and its bytes given its rows.
FILES = {
    "JsonLines": ("jsonl", lambda rows: b"".join(b'{"data": %d, "x": [1]}\n' % n for n in rows)),
    "Tar": ("tar", lambda rows: tar_bytes((f"{row}.data", b"%d" % row) for row in rows)),
    "Arrow": ("parquet", parquet_bytes),
    "Folder": ("txt", lambda rows: b"%d" % rows[0]),
}


def written(kind, length, folder, draw, shuffled):
    """Writes local or remote files, and gives what makes their source.

    Its cache is too small for all of them, unless the loader would refuse that.
    """
    import fsspec

    extension, to_bytes = FILES[kind]
    is_packed = kind in ("JsonLines", "Tar") and draw.random() < 0.5
    path = f"{draw.choice(['', 'memory:/'])}{folder}/data"
    for rows in chunks(range(length), 1 if kind == "Folder" else draw.randint(8, 30)):
        name = f"{path}/{rows[0]:03}.{extension}{'.gz' * is_packed}"
        with fsspec.open(name, "wb", compression="infer") as file:
            file.write(to_bytes(rows))
    limit = {"JsonLines": 3000, "Tar": 100_000, "Arrow": 20_000, "Folder": 100}[kind]
    limit *= 20 if shuffled and kind != "Folder" else 1
    cached = "://" in path or draw.random() < 0.5
    where = {"cache_dir": f"{folder}/cache", "cache_limit": limit} if cached else {}
    return lambda: getattr(bk.sources, kind)(path, **where)


class Habits:
    """A transform with the habits of real ones: it holds a generator, and reads changing labels."""

    def __init__(self, labels):
        self.labels, self.generator = labels, np.random.default_rng()
        self.buffer = np.zeros(1)

    def __call__(self, sample):
        self.buffer[0] = self.generator.random()
        label = self.labels[sample["value"] % len(self.labels)]
        return {**sample, "label": label, "held": self.buffer}


def with_noise(value):
    return {"value": value, "noise": bk.rng().random()}


def worked_in_place(row):
    row["count"][:1] += 1
    return row["row"] * int(row["count"][0])


class Pipeline:
    def __init__(self, draw, folder=None):
        kinds = ["rows", "list", "list", "columns", "pieces", "pieces", "stream", "interleave"]
        self.kind = draw.choice(list(FILES) if folder else kinds)
        self.length = draw.choice([draw.randint(12, 20), draw.randint(60, 150)])
        self.steps = draw.sample(list(FUNCTIONS), draw.choice([0, 0, 1, 2]))
        numbered = self.kind not in ("stream", "interleave")
        self.shuffle = numbered and draw.random() < 0.7
        if self.kind == "pieces" or (folder and draw.random() < 0.5):
            self.shuffle = bk.ByFile(draw.randint(1, 9), draw.randint(1, 8))
        self.window = draw.choice([None, None, draw.randint(1, 50)])
        self.blocks = not numbered or bool(self.window) or bool({Filter, FlatMap} & set(self.steps))
        self.size = draw.randint(2, 11)
        self.per_epoch = draw.choice([None, None, draw.randint(1, 12)])
        self.drop_last = draw.random() < 0.3
        self.world = 1 if self.kind == "interleave" else draw.choice([1, 1, 2, 3])
        self.rank = draw.randrange(self.world)
        self.seed = draw.randrange(100)
        self.files = folder and written(self.kind, self.length, folder, draw, self.shuffle)
        self.mixes = isinstance(self.shuffle, bk.ByFile) and self.shuffle.lanes > 1
        self.mixes &= self.world > 1 and self.kind in FILES and self.kind != "Folder"
        if self.mixes:
            stored = self.source().__reader__.piece_map().stores[0][1]
            self.mixes = stored.limit is None
        self.carries = self.per_epoch and (self.window or not numbered)
        self.labels = np.zeros(7, int)
        # The first rows' arrays are too large to be copied unless the transform writes to them.
        sizes = [draw.choice([1, 300_000]) if row < 3 else 1 for row in range(self.length)]
        self.list = [{"row": row, "count": np.zeros(size)} for row, size in enumerate(sizes)]

    def source(self):
        values = range(self.length)
        if self.files:
            return self.files()
        return {
            "pieces": InPieces([len(rows) for rows in chunks(values, 7)]),
            "rows": Rows(self.length, int),
            "list": self.list,
            "columns": np.arange(self.length),
            "stream": Stream(values),
            "interleave": bk.sources.Interleave([values[start::3] for start in range(3)]),
        }[self.kind]

    def loader(self, **pool):
        field = "data" if self.files else "row"
        transform = Map(lambda row: int(row[field] if isinstance(row, dict) else row))
        if self.kind == "list":
            transform = Map(worked_in_place)
        for step in self.steps:
            transform += step(FUNCTIONS[step])
        return bk.Loader(
            self.source(),
            self.size,
            transform=transform + with_noise + Habits(self.labels),
            shuffle=self.shuffle,
            shuffle_window=self.window,
            seed=self.seed,
            drop_last=self.drop_last,
            batches_per_epoch=self.per_epoch,
            shard=bk.Shard(self.rank, self.world, even=False),
            **pool,
        )

    def order(self, cycle):
        """Each row of a cycle, with its lane and its position in the run."""
        rows, lanes = np.arange(self.length), 1
        if isinstance(self.shuffle, bk.ByFile):
            # tests/plan checks the order itself. Here it is the dealing of it that counts.
            order, lanes = self.shuffle._order(self.seed, self.source()), self.shuffle.lanes
            rows = np.concatenate(list(order.runs(self.length, cycle, 0)))
        elif self.shuffle:
            rows = Permutation(self.length, self.seed, cycle)(rows)
        first = cycle * self.length if self.per_epoch and not self.blocks else 0
        return [(row, at % lanes, first + at) for at, row in enumerate(rows.tolist())]

    def share(self, step, rank):
        if not isinstance(self.shuffle, bk.ByFile):
            return [row for row, *_ in step[rank :: self.world]]
        rows = [row for row, *_ in sorted(step, key=lambda entry: entry[1])]
        if self.mixes:
            turn = _mixing.hashed(np.array([step[0][2]], np.uint64)).item() % len(step)
            rows = [row for row, *_ in step[turn:] + step[:turn]]
        return np.array_split(rows, self.world)[rank].tolist()

    def samples(self, rows):
        pairs = [(row, row) for row in rows]
        for step in self.steps:
            function = FUNCTIONS[step]
            if step is Map:
                pairs = [(row, function(value)) for row, value in pairs]
            elif step is Filter:
                pairs = [(row, value) for row, value in pairs if function(value)]
            else:
                pairs = [(row, one) for row, value in pairs for one in function(value)]
        return pairs

    def cycle_of_blocks(self, cycle):
        rank, steps = (self.rank + cycle) % self.world, chunks(self.order(cycle), 32 * self.world)
        pairs = self.samples([row for step in steps for row in self.share(step, rank)])
        for number, window in enumerate(chunks(pairs, self.window or 1)):
            order = Permutation(len(window), self.seed, cycle, self.rank, number, "window")
            yield from (window[at] for at in order(np.arange(len(window))))

    def batches(self, cycles):
        if self.blocks:
            steps = chunks(
                itertools.chain.from_iterable(map(self.cycle_of_blocks, cycles)), self.size
            )
            return (step for step in steps if len(step) == self.size or not self.drop_last)
        width = self.size * self.world
        steps = chunks(itertools.chain.from_iterable(map(self.order, cycles)), width)
        own = (self.share(s, self.rank) for s in steps if len(s) == width or not self.drop_last)
        return (self.samples(rows) for rows in own if rows)

    def reference(self):
        endless = self.batches(itertools.count())
        for epoch in range(EPOCHS):
            steps = (
                itertools.islice(endless, self.per_epoch)
                if self.per_epoch
                else self.batches([epoch])
            )
            for step, pairs in enumerate(steps):
                yield epoch, step, [row for row, _ in pairs], [value for _, value in pairs]


def chunks(items, size):
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def any_pool(draw, threads):
    count = draw.choice([0, 1, 2, 3, "auto"] if threads else [0, 1, 2, 3])
    if not count:
        return {}
    pool = bk.Threads() if threads and draw.random() < 0.5 else bk.Processes("fork", restarts=20)
    return {"num_workers": count, "pool": pool, "prefetch_factor": draw.choice([1, 2, 8])}


def run(seed, folder=None):
    draw = random.Random(seed)
    pipeline = Pipeline(draw, folder)
    expected = list(pipeline.reference())
    threads = draw.random() < 0.4  # They would share the held generator and its buffer.
    drawn = ["noise"] if threads else ["noise", "held"]
    unbroken = pipeline.loader()
    noise = [[b[name].tolist() for name in drawn] for _ in range(EPOCHS) for b in unbroken]
    loader = pipeline.loader(**any_pool(draw, threads))
    seen = []
    while len(seen) < len(expected):
        if draw.random() < 0.7:
            pipeline.labels[draw.randrange(7)] += 1
        for batch in loader:
            seen.append(batch)
            # An endless stream or window holds samples that were made in an earlier pass.
            now = pipeline.labels[batch["value"] % 7]
            assert (batch["label"] <= now if pipeline.carries else batch["label"] == now).all()
            luck = draw.random()
            if luck < 0.06 and loader.worker_pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(draw.choice(loader.worker_pids), signal.SIGKILL)
            elif luck < 0.1:
                old = draw.choice(seen)
                again = loader.replay(old.epoch, old.step)
                for name in ("value", *drawn):
                    assert again[name].tolist() == old[name].tolist()
                assert everything(again)[1:] == everything(old)[1:]
            elif luck < 0.16:
                state = json.dumps(loader.state_dict())
                loader.close()
                loader = pipeline.loader(**any_pool(draw, threads))
                loader.load_state_dict(json.loads(state))
                break
    loader.close()
    assert [(b.epoch, b.step, b.indices.tolist(), b["value"].tolist()) for b in seen] == expected
    assert [[batch[name].tolist() for name in drawn] for batch in seen] == noise
    held = [value for batch in seen for value in batch["held"].ravel().tolist()]
    assert threads or len(set(held)) == len(held)


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_any_run_equals_the_reference(first):
    # A process that has loaded no framework forks quickly and safely.
    run_python(f"""
        from tests.loader.test_model import run
        for seed in range({first}, {first + 30}):
            print("seed", seed, flush=True)
            run(seed)
    """)


@pytest.mark.main_env
def test_any_run_on_files_equals_the_reference(tmp_path):
    run_python(f"""
        from tests.loader.test_model import run
        for seed in range(16):
            print("seed", seed, flush=True)
            run(seed, f"{tmp_path}/{{seed}}")
    """)
