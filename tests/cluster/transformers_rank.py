"""One of two ranks under torchrun: runs each case, tracked and not, and writes what it saw."""

import gc
import json
import os
from pathlib import Path

import torch
import transformers

import batchkit as bk
from batchkit.integrations.torch import as_dataloader
from batchkit.integrations.transformers import ToParquet, track_rows, use_loader
from batchkit.transforms import Filter
from tests.integrations.transformers_tiny import (
    Noted,
    causal_model,
    collate,
    make_loader,
    make_trainer,
    samples,
    trl_trainer,
    watch,
    weights,
)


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
    read, records = [], []
    source = Noted(13, read)
    options = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
    trainer = make_trainer(case, None, ddp_backend="gloo", num_train_epochs=3, **options)
    use_loader(trainer, make_loader(source, shuffle=True, shard="auto", **LOADERS[case]))
    track_rows(trainer, records.append)
    trainer.train(checkpoint)
    steps = [
        {"step": r.step, "rows": r.indices.tolist(), "valid": r.valid.tolist()} for r in records
    ]
    return {"read": read, "records": steps, "weights": weights(trainer)}


def run_unevenly(count, by_mean, **options):
    """One step on all rows, and the loss and weights that one process would reach by it."""
    sizes = [3 if by_mean else 2 + row for row in range(count)]
    rows = [{"input_ids": [row + 3] * n, "labels": [9] * n} for row, n in enumerate(sizes)]
    fields = {"input_ids": bk.Pad(), "labels": bk.Pad(-100)}
    alone, model = causal_model(), causal_model()
    loss = alone(**bk.batchify(rows, fields=fields, backend="torch")).loss
    loss.backward()
    torch.optim.SGD(alone.parameters(), 0.01).step()
    model.accepts_loss_kwargs = not by_mean
    one_step = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 1, "logging_steps": 1}
    one_step["gradient_accumulation_steps"] = 1 + count // 7
    trainer = make_trainer("out", None, model=model, ddp_backend="gloo", **one_step)
    use_loader(trainer, bk.Loader(rows, fields=fields, shard="auto", **options))
    found = [trainer.train().training_loss, *weights(trainer)]
    trainer.model = alone
    return found, [loss.item(), *weights(trainer)]


class OnLoader(transformers.Trainer):
    def get_test_dataloader(self, loader):
        return loader


def predict_on_loader(count, wrap, **options):
    """The loss and the logits, and those of all rows in one batch."""
    rows = [{"input_ids": row["input_ids"], "labels": row["label"]} for row in samples(count)]
    trainer = make_trainer("out", None, cls=OnLoader, ddp_backend="gloo")
    trainer.model_accepts_loss_kwargs = False
    use_loader(trainer, make_loader(rows, shard="auto"))
    output = trainer.predict(wrap(make_loader(rows, shard="auto", **options)))
    alone = trainer.model(**make_loader(rows, count, backend="torch", shard=bk.Shard(0, 1)).peek())
    return (
        [output.metrics["test_loss"], *sorted(output.predictions[:, 0].tolist())],
        [alone.loss.item(), *sorted(alone.logits[:, 0].tolist())],
    )


def run_trl(kind):
    trainer = trl_trainer(kind, "out", 7, ddp_backend="gloo", logging_steps=1)
    rows = trainer.train_dataset
    trainer.eval_dataset, trainer.args.eval_strategy, trainer.args.eval_steps = rows, "steps", 1
    use_loader(trainer, bk.Loader(rows, 3, collate_fn=trainer.data_collator, shard="auto"))
    records = []
    trainer.model.register_forward_pre_hook(
        lambda model, args, kwargs: records.extend(
            sorted(set(kwargs["input_ids"][:, 0].tolist())) * model.training
        ),
        with_kwargs=True,
    )
    trainer.train()
    return {"first tokens": records, "weights": weights(trainer)}


if __name__ == "__main__":
    gc.freeze()  # Each Trainer collects garbage, which is slow among all the imports.
    results = {case: {"plain": run(case, False)["weights"], **run(case, True)} for case in CASES}
    loaders = {
        case: [run_on_loader(case, checkpoint) for checkpoint in (None, f"{case}/checkpoint-3")]
        for case in LOADERS
    }
    loaders["uneven"] = {
        "one row": run_unevenly(1, False, batch_size=3),
        "one row, by the mean": run_unevenly(1, True, batch_size=3),
        "short": run_unevenly(5, False, batch_size=3),
        "short, by the mean": run_unevenly(4, True, batch_size=3, pad_last=True),
        "pad_last": run_unevenly(7, False, batch_size=3, pad_last=True),
        "whole batches": run_unevenly(7, False, batch_sampler=[[0, 1, 2], [3], [4, 5, 6]]),
        "predicting one row": predict_on_loader(1, lambda loader: loader),
        "predicting": predict_on_loader(7, as_dataloader),
        "predicting with pad_last": predict_on_loader(10, lambda loader: loader, pad_last=True),
    }
    loaders.update({kind: run_trl(kind) for kind in ("SFT", "DPO")})
    trainer = make_trainer("out", None, ddp_backend="gloo")
    track_rows(trainer, ToParquet("rows"))
    trainer.predict(samples(5))
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps([results, loaders]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
