"""A tiny Lightning model that notes the rows it sees, and a quiet trainer."""

import lightning
import numpy as np
import torch

POINTS = [{"x": np.float32([i, i % 3]) / 10, "y": np.float32([i % 2]), "i": i} for i in range(11)]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(2, 1)
        self.seen = []

    def training_step(self, batch):
        assert batch["i"].tolist() == batch.indices.tolist()
        self.seen.append(batch.indices[batch.valid].tolist())
        return (self.linear(batch["x"]) - batch["y"]).square().mean()

    def validation_step(self, batch):
        self.log("mean row", batch["i"].float().mean())

    def predict_step(self, batch):
        return batch.indices[batch.valid].tolist()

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
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
