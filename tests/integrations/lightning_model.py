"""A tiny Lightning model that notes the rows it sees, and a quiet trainer."""

import lightning
import numpy as np
import pytest
import torch
import torchmetrics

POINTS = [{"x": np.float32([i, i % 3]) / 10, "y": np.float32([i % 2]), "i": i} for i in range(11)]
TRUE_METRICS = pytest.approx({"mean row": 5, "rows": 11, "metric": 5})


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(2, 1)
        self.metric = torchmetrics.MeanMetric()
        self.seen = []

    def training_step(self, batch):
        assert batch["i"].tolist() == batch.indices.tolist()
        self.seen.append(batch.indices[batch.valid].tolist())
        self.log(
            "trained row", batch["i"].float().mean(), on_step=False, on_epoch=True, sync_dist=True
        )
        return (self.linear(batch["x"]) - batch["y"]).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean row", batch["i"].float().mean(), sync_dist=True)
        self.log("rows", float(len(batch["i"])), reduce_fx="sum", sync_dist=True)
        self.metric.update(batch["i"])
        self.log("metric", self.metric)

    test_step = validation_step

    def predict_step(self, batch):
        return batch["i"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def weights(self):
        return [parameter.tolist() for parameter in self.parameters()]


def checkpoints(folder, **when):
    return lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=-1, **when)


def trainer(*callbacks, **options):
    return lightning.Trainer(
        accelerator="cpu",
        logger=False,
        callbacks=list(callbacks),
        enable_checkpointing=any(hasattr(it, "best_model_path") for it in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
