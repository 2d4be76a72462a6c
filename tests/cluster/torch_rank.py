"""One rank under torchrun. It writes what it saw to <rank>.json."""

import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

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


early = make(Rows(7), 3)
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
stream = Stream([{"i": i} for i in range(16)])
sampler = torch.utils.data.DistributedSampler(range(8), shuffle=False)
seen = {
    **{f"{n} rows": observe(make(Rows(n), 3, shuffle=True)) for n in (1, 7, 12, 20)},
    "made early": observe(early),
    "drop_last": observe(make(Rows(11), 3, drop_last=True)),
    "pad_last": observe(make({"i": np.arange(7)}, 3, pad_last=True)),
    "stream": observe(make(stream, 2, batches_per_epoch=3, transform=dict)),
    "whole": observe(make(Rows(4), 4, shard=False)),
    "sampler": observe(make(Rows(8), 4, shard=None, sampler=sampler)),
    "no shard": refusal(make(Rows(4), 2, shard=None)),
    "uncounted": refusal(make(stream, 2)),
}
Path(f"{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
