from collections.abc import Generator, Sequence
from itertools import count
from typing import Any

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


def loop() -> Contender:
    return Contender("bare numpy, no loader", load)


def columns(index: str) -> Contender:
    return Contender("bare numpy, no loader", load_columns, {"index": index})
