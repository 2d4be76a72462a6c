"""What it costs to hand a loader to a framework as one of its own."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import by_hand
from ..contenders import batchkit, tensorflow
from ..contenders.batchkit import persistent
from ..race import Contender, race
from ..report import Report
from ..workloads import IMAGE, SERIES, Sample
from . import Options


def _as_dataloader(
    dataset: Sequence[Sample], batch_size: int, **settings: Any
) -> Generator[Any, None, None]:
    import batchkit as bk

    settings = persistent(settings)
    with bk.Loader(dataset, batch_size, shuffle=True, **settings) as loader:
        yield from by_hand.epochs(bk.integrations.torch.as_dataloader(loader))


def _as_dataset(
    dataset: Sequence[Sample], batch_size: int, **settings: Any
) -> Generator[Any, None, None]:
    import batchkit as bk

    settings = persistent(settings)
    with bk.Loader(dataset, batch_size, shuffle=True, **settings) as loader:
        yield from bk.integrations.tensorflow.as_dataset(loader).repeat().as_numpy_iterator()


def _from_generator(
    dataset: Sequence[Sample], batch_size: int, prefetch: int
) -> Generator[Any, None, None]:
    import tensorflow as tf

    rng = np.random.default_rng(0)
    first = {name: np.asarray(value) for name, value in dataset[0].items()}
    rows = tf.data.Dataset.from_generator(
        lambda: (dataset[row] for row in rng.permutation(len(dataset)).tolist()),
        output_signature={name: tf.TensorSpec(a.shape, a.dtype) for name, a in first.items()},
    )
    yield from rows.repeat().batch(batch_size).prefetch(prefetch).as_numpy_iterator()


_TWO = {"num_workers": 2}
BARE = batchkit.loader("bare loader", backend="torch", **_TWO)
TORCH = [BARE, Contender("as_dataloader", _as_dataloader, _TWO, BARE.needs, BARE.ahead)]
TENSORFLOW = [
    Contender("as_dataset", _as_dataset, _TWO, ("batchkit", "tensorflow"), BARE.ahead + 2),
    Contender("from_generator, rows", _from_generator, {"prefetch": 4}, ("tensorflow",), 6),
    replace(tensorflow.data("from_generator", 4), name="from_generator, whole batches"),
]
# Fewer steps than elsewhere, since checking an epoch of each contender takes most of the time.
IMAGES = replace(IMAGE, steps=32)


def run(report: Report, options: Options) -> None:
    report.text("## Training loops")
    report.text(
        'Ratios are to the bare loader, and to a generator of rows that tf.data batches. "Whole '
        'batches" means that the generator stacks them with one hand-written function.'
    )
    # The series' small batches show a cost for each step, which an image's copy would hide.
    for workload in (IMAGES, SERIES):
        if results := race(workload, TORCH, options.pace):
            bare, wrapped = results
            report.text(f"### torch, {workload.name}: {workload.about}")
            report.results(results, baseline=bare)
            report.at_least(f"{workload.name}: as_dataloader / bare loader", 0.9, wrapped, bare)
    if results := race(IMAGES, TENSORFLOW, options.pace):
        ours, *peers = results
        report.text(f"### TensorFlow, {IMAGES.name}: {IMAGES.about}")
        report.results(results, baseline=peers[0])
        for peer in peers:
            report.at_least(f"{IMAGES.name}: as_dataset / {peer.contender.name}", 2, ours, peer)
