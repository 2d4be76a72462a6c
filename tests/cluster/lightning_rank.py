"""One rank of Lightning, accelerate and Keras under torchrun. It writes <rank>.json."""

import importlib
import json
import os
import sys
from pathlib import Path

import accelerate
import torch

import batchkit as bk
from batchkit.integrations.torch import as_dataloader
from tests.integrations.lightning_model import POINTS, Model, checkpoints, trainer

DDP = {"strategy": "ddp", "devices": 2}


def load(shard="auto"):
    return bk.Loader(POINTS, 5, shuffle=True, shard=shard, backend="torch")


def blocks():
    options = {"shuffle_window": 4, "batches_per_epoch": 2}
    return bk.Loader(POINTS, 2, shard="auto", backend="torch", **options)


def fit(loader, *callbacks, start=None):
    model = Model()
    trainer(*callbacks, max_epochs=2, **DDP).fit(model, loader, load(), ckpt_path=start)
    return {"rows": model.seen, "weights": model.weights()}


class Gathering(Model):
    def on_validation_batch_end(self, _, batch, *__):
        rows, valid = self.all_gather([batch["i"], torch.from_numpy(batch.valid)])
        self.seen += rows[valid].tolist()


def uneven():
    """Loaders whose last steps have unequal shares, filler, and a rank with no row."""
    return [
        bk.Loader(POINTS, size, shard="auto", backend="torch", pad_last=pad_last)
        for size, pad_last in [(4, False), (5, False), (4, True), (5, True), (1, False)]
    ]


def validated(loader):
    model = Gathering()
    (metrics,) = trainer(**DDP).validate(model, loader, verbose=False)
    return metrics, sorted(model.seen), trainer(**DDP).predict(model, loader)


def gathered(loader):
    tensors, objects, losses, own = [], [], [], []
    gather = accelerator.gather_for_metrics
    for batch in accelerator.prepare(as_dataloader(loader)):
        found, loss = gather(({"i": batch["i"]}, batch["x"].mean()))
        tensors += found["i"].tolist()
        losses.append(len(loss))
        objects += gather([str(row) for row in batch["i"].tolist()])
        own += batch["i"][batch.valid].tolist()
    afterwards = gather(torch.tensor(own)).tolist()
    return [sorted(map(int, rows)) for rows in (tensors, objects, afterwards)], losses[-1]


def refusal(run):
    try:
        run()
    except (TypeError, ValueError, bk.BackendError) as error:
        return str(error)


seen = {
    "unbroken": fit(
        load(),
        checkpoints("steps", filename="{step}", every_n_train_steps=1),
        checkpoints("epochs", filename="{step}"),
    ),
    "as_dataloader": fit(as_dataloader(load())),
    "steps": [fit(load(), start=f"steps/step={step}.ckpt") for step in (1, 2, 3)],
    "epoch": fit(load(), start="epochs/step=2.ckpt"),
    "blocks": fit(blocks(), checkpoints("blocks", filename="{step}", every_n_train_steps=3)),
    "blocks resumed": fit(blocks(), start="blocks/step=3.ckpt"),
    "predict": trainer(**DDP).predict(Model(), as_dataloader(load())),
    "validated": list(map(validated, uneven())),
    "no shard": refusal(lambda: fit(load(None))),
}
accelerator = accelerate.Accelerator(cpu=True)
assert accelerator.num_processes == 2
data = accelerator.prepare(as_dataloader(load()))
seen["accelerate"] = [batch.indices[batch.valid].tolist() for batch in data]
seen["gathered"] = list(map(gathered, uneven()))
seen["accelerate, no shard"] = refusal(lambda: list(accelerator.prepare(as_dataloader(load(None)))))
seen["rebuilt"] = refusal(lambda: next(iter(accelerate.data_loader.prepare_data_loader(data))))

os.environ["KERAS_BACKEND"], sys.modules["tensorflow"] = "torch", None
keras = importlib.import_module("keras")
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
single_rows = bk.integrations.keras.as_dataset(uneven()[-1], x="x", y="y")
seen["keras"] = len(model.predict(single_rows)), refusal(lambda: model.evaluate(single_rows))
seen["keras losses"] = [
    model.evaluate(bk.integrations.keras.as_dataset(loader, x="x", y="y"))
    for loader in (load(False), *uneven()[:-1])
]
Path(f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
accelerator.wait_for_everyone()
accelerator.end_training()
