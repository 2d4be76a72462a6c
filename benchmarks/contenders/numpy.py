from collections.abc import Generator, Sequence
from itertools import count, cycle
from typing import Any

import numpy as np

from .. import by_hand
from ..race import Contender
from ..workloads import Sample


def load(dataset: Sequence[Sample], batch_size: int) -> Generator[Any, None, None]:
    batches = by_hand.Batches(dataset, batch_size)
    for step in count():
        yield batches[step]


def load_columns(
    dataset: Sequence[Sample], batch_size: int, index: str
) -> Generator[Any, None, None]:
    columns, order = by_hand.stack(dataset), by_hand.Order(len(dataset), batch_size)
    for step in count():
        rows = order[step]
        if index == "take":
            yield {name: column.take(rows, axis=0) for name, column in columns.items()}
        else:
            yield {name: column[rows] for name, column in columns.items()}


def copy_images(dataset: Sequence[Sample], batch_size: int) -> Generator[Any, None, None]:
    batches = [
        by_hand.stack(dataset[start : start + batch_size])
        for start in range(0, len(dataset), batch_size)
    ]
    # Two, as for any collate: the consumer still holds one batch while the next is written.
    buffers = [np.empty_like(batches[0]["image"]) for _ in range(2)]
    for batch, memory in zip(cycle(batches), cycle(buffers)):
        np.copyto(memory, batch["image"])
        yield {"image": memory, "label": batch["label"]}


def memcpy() -> Contender:
    return Contender("memcpy", copy_images)


def loop() -> Contender:
    return Contender("bare numpy, no loader", load)


def columns(index: str) -> Contender:
    return Contender("bare numpy, no loader", load_columns, {"index": index})
