"""One rank under torchrun. It writes what it saw to <rank>.json."""

import gzip
import json
from datetime import timedelta
from pathlib import Path

import datasets
import numpy as np
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node

import batchkit as bk
from tests.support import Rows, Stream


def one_pass(loader):
    steps = []
    for batch in loader:
        real = torch.tensor(int(batch.valid.sum()))
        dist.all_reduce(real)
        steps.append(
            {
                "rows": batch["i"].tolist(),
                "valid": batch.valid.tolist(),
                "index_field": batch["row"].tolist(),
                "real on all ranks": real.item(),
                "state": loader.state_dict(),
            }
        )
    return steps


def make(source, batch_size, **options):
    options = {"shard": "auto", "num_workers": 2, **options}
    return bk.Loader(source, batch_size, index_field="row", backend="torch", **options)


def observe(loader):
    with loader:
        return {"length": len(loader), "epochs": [one_pass(loader), one_pass(loader)]}


def refusal(loader):
    try:
        next(iter(loader))
    except ValueError as error:
        return str(error)


class Every:
    """Every ``step``-th number from ``start``, as a stream or as a sampler."""

    def __init__(self, start, step):
        self.numbers = range(start, 200, step)

    def __iter__(self):
        return iter(self.numbers)


def read(source, size, shard=None, **options):
    """All rows of a pass, or why it was refused."""
    shard = bk.Shard(rank, 2, even=False) if shard is None else shard
    try:
        with bk.Loader(source, size, shard=shard, **options) as loader:
            return [row for rows, _ in loader.indexed() for row in rows.tolist()]
    except bk.SourceError as error:
        return str(error)


def on(machine):
    return bk.Shard(rank, 2, even=False, machine=machine)


def in_turn(run):
    """What a rank gets if each runs to its end while the other is idle, twice over."""
    results = []
    for turn in (0, 1, 0, 1):
        if turn == rank:
            results.append(run())
        dist.barrier()
    return results


def alongside_others():
    """Loaders of one kind, which the ranks make and read at different times."""
    uneven = bk.Shard(rank, 2, even=False)
    one, other = (bk.Loader(Every(start, 2), 9, shard=uneven) for start in (0, 1))
    if rank == 0:
        next(iter(bk.Loader(Every(5, 3), 9, shard=uneven)))
        read(Every(7, 3), 9, shard=False)
    dist.barrier()
    waiting = [other, one] if rank else [one, other]
    lengths = in_turn(lambda: len(list(waiting.pop())))
    later = in_turn(lambda: len(read(Every(0, 4), 9)))
    resumed = bk.Loader(Every(0, 2), 9, shard=uneven)
    next(iter(one))
    resumed.load_state_dict(one.state_dict())
    return [lengths, later, len(list(resumed)), len(list(other)) if rank else None]


early = make(Rows(7), 3)
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
rank = dist.get_rank()
table = datasets.Dataset.from_dict({"i": range(40)})
stream = Stream([{"i": i} for i in range(16)])
sampler = torch.utils.data.DistributedSampler(range(8), shuffle=False)
path = Path(f"{rank}.jsonl.gz")
path.write_bytes(gzip.compress(b"1\n" * 200))
lines = bk.sources.JsonLines(path, cache_dir="cache" if rank else None)
cached = bk.sources.JsonLines(path, cache_dir="cache")
by_length = {"shuffle": bk.ByFile(), "batch_sampler": bk.ByLength([1] * 200, batch_size=3)}
seen = {
    **{f"{n} rows": observe(make(Rows(n), 3, shuffle=True)) for n in (1, 7, 12, 20)},
    "made early": observe(early),
    "drop_last": observe(make(Rows(11), 3, drop_last=True)),
    "pad_last": observe(make({"i": np.arange(7)}, 3, pad_last=True)),
    "stream": observe(make(stream, 2, batches_per_epoch=3, transform=dict)),
    "whole": observe(make(Rows(4), 4, shard=False)),
    "sampler": observe(make(Rows(8), 4, shard=None, sampler=sampler)),
    "no shard": refusal(make(Rows(4), 2, shard=None)),
    "sampler and auto": observe(make(Rows(8), 4, sampler=sampler)),
    "plain sampler": refusal(make(Rows(4), 2, shard=None, sampler=[0, 1])),
    "own stream": in_turn(lambda: read(Every(rank, 2), 3)),
    "own generator": in_turn(lambda: read((i for i in Every(rank, 2)), 3)),
    "own Interleave": in_turn(lambda: read(bk.sources.Interleave([Every(rank, 2)]), 3)),
    "own Streams": in_turn(lambda: read(bk.sources.Streams([Every(rank, 2)] * 2), 3)),
    "same Streams": in_turn(lambda: len(read(bk.sources.Streams([Every(0, 2)] * 2), 4))),
    "own sampler": in_turn(lambda: read(range(200), 3, sampler=Every(rank, 2))),
    "own seed": in_turn(lambda: read(range(200), 3, shuffle=True, seed=rank)),
    "own storage": in_turn(lambda: read(lines, 3, shuffle=bk.ByFile())),
    "own machine": in_turn(lambda: read(cached, 3, on(range(rank, 2)), shuffle=bk.ByFile())),
    "own machine by length": in_turn(lambda: read(cached, 1, on(range(rank, 2)), **by_length)),
    "one machine": in_turn(lambda: read(cached, 4, on(range(2)), shuffle=bk.ByFile())),
    "two machines": in_turn(
        lambda: read(cached, 5, on(range(rank, rank + 1)), shuffle=bk.ByFile())
    ),
    "own dataset": in_turn(lambda: read(split_dataset_by_node(table, rank, 2), 3)),
    "same dataset": in_turn(lambda: read(table, 4)),
    "own and whole": read(Every(rank, 2), 3, shard=False),
    "alongside others": alongside_others(),
    "uncounted": refusal(make(stream, 2)),
}
dist.barrier()
Path(f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
