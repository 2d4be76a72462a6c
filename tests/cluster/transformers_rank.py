"""One of two ranks under torchrun: runs each case, tracked and not, and writes what it saw."""

import json
import os
from pathlib import Path

import torch
import transformers

from batchkit.integrations.transformers import ToParquet, track_rows, use_loader
from batchkit.transforms import Filter
from tests.integrations.transformers_tiny import (
    collate,
    make_loader,
    make_trainer,
    samples,
    watch,
    weights,
)
from tests.support import Rows


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        rows = [{key: row[key] for key in ("input_ids", "label")} for row in self.train_dataset]
        sampler = torch.utils.data.DistributedSampler(rows)
        return torch.utils.data.DataLoader(rows, 3, sampler=sampler, collate_fn=collate)


SPLIT = {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 4}
CASES = {
    "short last batch": (10, {}),
    "no last batch": (9, {}),
    "one row": (1, {}),
    "workers": (13, {"dataloader_num_workers": 1, "gradient_accumulation_steps": 2}),
    "length grouping": (13, {"train_sampling_strategy": "group_by_length"}),
    "rebalancing": (13, {"train_sampling_strategy": "batch_rebalance"}),
    "split batches": (13, SPLIT),
    "own loader": (13, {"cls": OwnLoader}),
    "checkpoints": (13, {"save_strategy": "steps", "save_steps": 4}),
    "resumed": (13, {}),
}
LOADERS = {
    "by number": {},
    "filtered": {"transform": Filter(lambda row: row["label"]), "batches_per_epoch": 3},
}


def run(case, track):
    count, options = CASES[case]
    trainer = make_trainer("out", samples(count), ddp_backend="gloo", **options)
    if case == "length grouping":
        # Its sampler draws from torch's global generator, which dropout moves apart on the ranks.
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    seen, records = watch(trainer), []
    if track:
        track_rows(trainer, records.append, "bert.pooler")
    trainer.train(resume_from_checkpoint="out/checkpoint-4" if case == "resumed" else None)
    trainer.evaluate(samples(count))
    trainer.predict(samples(count))
    return {
        "count": count,
        "seen": seen,
        "weights": weights(trainer),
        "records": [
            {
                "phase": r.phase,
                "step": r.step,
                "rows": r.indices.tolist(),
                "valid": r.valid.tolist(),
            }
            for r in records
        ],
    }


def run_on_loader(case, checkpoint):
    read, records, data = [], [], samples(13)
    source = Rows(13, lambda row: read.append(row) or data[row])
    options = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
    trainer = make_trainer(case, None, ddp_backend="gloo", num_train_epochs=3, **options)
    use_loader(trainer, make_loader(source, shuffle=True, shard="auto", **LOADERS[case]))
    track_rows(trainer, records.append)
    trainer.train(checkpoint)
    steps = [
        {"step": r.step, "rows": r.indices.tolist(), "valid": r.valid.tolist()} for r in records
    ]
    return {"read": read, "records": steps, "weights": weights(trainer)}


if __name__ == "__main__":
    results = {case: {"plain": run(case, False)["weights"], **run(case, True)} for case in CASES}
    loaders = {
        case: [run_on_loader(case, checkpoint) for checkpoint in (None, f"{case}/checkpoint-3")]
        for case in LOADERS
    }
    trainer = make_trainer("out", None, ddp_backend="gloo")
    track_rows(trainer, ToParquet("rows"))
    trainer.predict(samples(5))
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps([results, loaders]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
