"""Each integration and backend against what its library offers without batchkit."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import batchkit as bk

from .. import by_hand
from ._case import Case, Setting, Sides
from ._compare import arrays

BATCH = 32


def _samples(setting: Setting) -> list[dict[str, Any]]:
    values = np.random.default_rng(setting.seed).random((setting.rows, 16), np.float32)
    return [{"x": x, "y": x[:1]} for x in values]


def _stacked(samples: list[Any]) -> Iterator[Any]:
    return (by_hand.stack(samples[at : at + BATCH]) for at in range(0, len(samples), BATCH))


def _torch_loader(samples: list[Any]) -> Any:
    import torch

    def collate(rows: list[Any]) -> Any:
        return {name: torch.from_numpy(array) for name, array in by_hand.stack(rows).items()}

    return torch.utils.data.DataLoader(samples, BATCH, collate_fn=collate)


def _torch(way: str, setting: Setting) -> Sides:
    from torch.utils.data import DataLoader

    from batchkit.integrations.torch import Collate, Indexed, as_dataloader

    samples = _samples(setting)
    ours = {
        "backend": lambda: bk.Loader(samples, BATCH, backend="torch"),
        "as_dataloader": lambda: as_dataloader(bk.Loader(samples, BATCH)),
        "collate": lambda: DataLoader(samples, BATCH, collate_fn=Collate()),
        "indexed": lambda: DataLoader(Indexed(samples), BATCH, collate_fn=Collate()),
    }[way]()
    return Sides(ours.__iter__, _torch_loader(samples).__iter__, arrays)


def _accelerate(setting: Setting) -> Sides:
    import accelerate

    samples, prepare = _samples(setting), accelerate.Accelerator(cpu=True).prepare
    ours = prepare(bk.integrations.torch.as_dataloader(bk.Loader(samples, BATCH)))
    return Sides(ours.__iter__, prepare(_torch_loader(samples)).__iter__, arrays)


def _lightning(setting: Setting) -> Sides:
    import lightning

    class Model(lightning.LightningModule):
        def predict_step(self, batch: Any) -> Any:
            return dict(batch)

    samples = _samples(setting)
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, default_root_dir=setting.folder)
    loaders = bk.integrations.torch.as_dataloader(bk.Loader(samples, BATCH)), _torch_loader(samples)
    return Sides(*(functools.partial(trainer.predict, Model(), each) for each in loaders), arrays)


def _transformers(setting: Setting) -> Sides:
    import torch
    import transformers

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def forward(self, x: Any, y: Any) -> Any:
            self.seen.append(y.numpy().copy())
            return {"loss": (self.weight * x).mean()}

    def side(ours: bool) -> Callable[[], Any]:
        options = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        args = transformers.TrainingArguments(
            setting.folder, per_device_train_batch_size=BATCH, num_train_epochs=1, **options
        )
        trainer = transformers.Trainer(model := Model(), args, train_dataset=samples)
        trainer.remove_callback(transformers.PrinterCallback)
        if ours:
            trainer.train_dataset = None
            bk.integrations.transformers.use_loader(
                trainer, bk.Loader(samples, BATCH, shuffle=True)
            )
        return lambda: (model.seen.clear(), trainer.train(), np.concatenate(model.seen))[-1]

    samples = _samples(setting)
    return Sides(side(True), side(False), lambda seen: np.sort(seen, 0).tobytes())


def _jax(setting: Setting) -> Sides:
    import jax

    samples = _samples(setting)
    ours = bk.Loader(samples, BATCH, backend="jax")
    return Sides(ours.__iter__, lambda: map(jax.device_put, _stacked(samples)), arrays)


def _from_generator(samples: list[Any]) -> Any:
    import tensorflow as tf

    spec = {name: tf.TensorSpec((None, *a.shape), a.dtype) for name, a in samples[0].items()}
    return tf.data.Dataset.from_generator(lambda: _stacked(samples), output_signature=spec)


def _tensorflow(setting: Setting) -> Sides:
    samples = _samples(setting)
    ours = bk.integrations.tensorflow.as_dataset(bk.Loader(samples, BATCH))
    return Sides(ours.__iter__, _from_generator(samples).__iter__, arrays)


def _tfrecord(setting: Setting) -> Sides:
    import tensorflow as tf

    samples, path = _samples(setting), str(setting.folder / f"{setting.rows}.tfrecord")
    with tf.io.TFRecordWriter(path) as writer:
        for sample in samples:
            example = tf.train.Example()
            for name, values in sample.items():
                example.features.feature[name].float_list.value.extend(values.tolist())
            writer.write(example.SerializeToString())
    spec = {name: tf.io.FixedLenFeature(a.shape, a.dtype) for name, a in samples[0].items()}
    plain = tf.data.TFRecordDataset(path).batch(BATCH).map(lambda x: tf.io.parse_example(x, spec))
    return Sides(
        lambda: iter(bk.Loader(bk.sources.TFRecord(path), BATCH, backend="numpy")),
        plain.as_numpy_iterator,
        arrays,
    )


def _keras(setting: Setting) -> Sides:
    import keras

    class Batches(keras.utils.PyDataset):
        def __len__(self) -> int:
            return len(samples) // BATCH

        def __getitem__(self, step: int) -> Any:
            return tuple(by_hand.stack(samples[step * BATCH : (step + 1) * BATCH]).values())

    samples, model = _samples(setting), keras.Sequential([keras.layers.Identity()])
    ours = bk.integrations.keras.as_dataset(bk.Loader(samples, BATCH), x="x", y="y")
    sides = (functools.partial(model.predict, each, verbose=0) for each in (ours, Batches()))
    return Sides(*sides, np.ndarray.tobytes)


def _gluonts(setting: Setting) -> Sides:
    from gluonts.dataset import loader
    from gluonts.dataset.common import ListDataset
    from gluonts.torch.batchify import batchify
    from gluonts.transform import AddObservedValuesIndicator

    data = ListDataset([{"start": "2031-01", "target": s["x"]} for s in _samples(setting)], "D")
    options = {"transform": AddObservedValuesIndicator("target", "seen"), "batch_size": BATCH}
    return Sides(
        bk.integrations.gluonts.InferenceDataLoader(data, backend="torch", **options).__iter__,
        loader.InferenceDataLoader(data, stack_fn=batchify, **options).__iter__,
        lambda batches: arrays({name: b[name] for name in ("target", "seen")} for b in batches),
    )


def _mxnet(setting: Setting) -> Sides:
    from mxnet.gluon.data import DataLoader

    pairs = [tuple(sample.values()) for sample in _samples(setting)]
    return Sides(
        DataLoader(pairs, BATCH, batchify_fn=bk.integrations.mxnet.batchify_fn).__iter__,
        DataLoader(pairs, BATCH).__iter__,
        lambda batches: arrays({"x": x.asnumpy(), "y": y.asnumpy()} for x, y in batches),
    )


def cases() -> Iterator[Case]:
    ways = ("backend", "as_dataloader", "collate", "indexed")
    known = {
        **{f"torch/{way}": functools.partial(_torch, way) for way in ways},
        "accelerate/prepare": _accelerate,
        "lightning/predict": _lightning,
        "transformers/use_loader": _transformers,
        "jax/backend": _jax,
        "tensorflow/as_dataset": _tensorflow,
        "tensorflow/tfrecord": _tfrecord,
        "keras/predict": _keras,
        "gluonts/inference": _gluonts,
        "mxnet/batchify_fn": _mxnet,
    }
    for name, make in known.items():
        if importlib.util.find_spec(library := name.partition("/")[0]):
            yield Case(f"with/{name}", make, 200 * BATCH, grows=True, last=library != "torch")
