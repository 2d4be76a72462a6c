"""``Indexed`` and ``Collate``, for torch's own ``DataLoader``."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._collate._rules import Fields, rules_by_path
from batchkit._core._batch import Batch, Origin, TupleBatch, with_origin
from batchkit._core._dtypes import DType
from batchkit._core._errors import CollateError, SourceError, name_type, require
from batchkit._core._tensors import Array
from batchkit._core._tree import map_leaves
from batchkit._memory._arena import Arena
from batchkit.backends._batcher import _BUFFERS, COMMON_DTYPES
from batchkit.backends._choice import resolve
from batchkit.sources._recognise import never_a_stream
from batchkit.sources._source import reads_many

_torch: Any = require("torch", "batchkit.integrations.torch")


class Numbered(NamedTuple):
    row: int
    sample: Any


class Indexed(_torch.utils.data.Dataset):  # type: ignore[misc]
    """A dataset of ``(row, sample)`` pairs, from which ``Collate`` makes ``batch.indices``.

    ``dataset`` is any source of rows by number, and is kept under that name. Its samples must be
    mappings or plain tuples.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._source = never_a_stream(
            dataset,
            "Indexed",
            "Use as_dataloader(bk.Loader(stream)), whose indices are positions in it.",
        )

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, row: int) -> Numbered:
        row = self._number(row)
        return Numbered(row, self._source[row])

    def __getitems__(self, rows: Iterable[int]) -> list[Numbered]:
        source, numbers = self._source, [self._number(row) for row in rows]
        many = reads_many(type(source))
        samples = source.__getitems__(numbers) if many else [source[row] for row in numbers]
        if not isinstance(samples, (list, tuple)) or len(samples) != len(numbers):
            raise SourceError(
                f"{name_type(type(source))}.__getitems__ did not give a list of {len(numbers)} "
                "samples, so their rows cannot be told.\nMake it return one sample for each row."
            )
        return list(map(Numbered, numbers, samples))

    def _number(self, row: int) -> int:
        row = operator.index(row)
        if row < 0 and row < -len(self):
            raise IndexError(f"row {row} is not among the dataset's {len(self)} rows.")
        return row + len(self) if row < 0 else row


class Collate:
    """A ``collate_fn`` that makes torch tensors by the rules in ``fields``.

    Over an ``Indexed`` dataset its batches have ``indices``. It works with torch's samplers,
    workers and ``pin_memory``. It adds no filler, and is not told which rows a sampler has drawn
    twice, so ``valid`` is True throughout.
    """

    def __init__(self, fields: Fields | None = None) -> None:
        self._rules = rules_by_path(fields)

    def __call__(self, samples: Sequence[Any]) -> Any:
        rows, values = _split(samples)
        batcher = resolve("torch")
        shared = _Shared() if _torch.utils.data.get_worker_info() else None
        collation = Collation(self._rules, shared or _BUFFERS, rows or range(len(values)))
        tree = collation.of_samples(values)
        tree = batcher._wrap(map_leaves(shared.tensor_of, tree) if shared else tree)
        # Positions in the batch would pass for source rows, so without Indexed there are none.
        origin = Origin(np.array(rows, np.int64), len(rows)) if rows else None
        batch = with_origin(tree, origin)
        if rows and not isinstance(batch, (Batch, TupleBatch)):
            raise CollateError(
                f"a batch of {name_type(type(values[0]))} samples cannot carry indices.\n"
                "Make the dataset give dicts or plain tuples, or leave Indexed out."
            )
        return batch


def _split(samples: Sequence[Any]) -> tuple[list[int], list[Any]]:
    if isinstance(samples, Numbered) or not isinstance(samples, (list, tuple)):
        raise TypeError(
            "Collate takes a list of samples, and got a single one.\n"
            "Give the DataLoader a batch_size or a batch_sampler."
        )
    if not samples:
        raise CollateError("there are no samples to collate.\nPass at least one.")
    rows = [each.row for each in samples if type(each) is Numbered]
    if not rows:
        return rows, list(samples)
    if len(rows) < len(samples):
        raise CollateError(
            f"only {len(rows)} of {len(samples)} samples come from an Indexed dataset.\n"
            "Wrap the whole, as in Indexed(ConcatDataset(parts))."
        )
    return rows, [each.sample for each in samples]


class _Shared(Arena):
    """torch's shared memory. From any other, its workers copy a tensor again to send it."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Array, Any]] = {}

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        new_shared = getattr(_torch.UntypedStorage, "_new_shared", None)
        if not (new_shared and nbytes and dtype.num in COMMON_DTYPES and dtype.isnative):
            return super().empty(shape, dtype)
        tensor = _torch.from_numpy(np.empty(0, dtype)).set_(new_shared(nbytes)).view(tuple(shape))
        array: Array = tensor.numpy()
        self._tensors[id(array)] = array, tensor  # Holding the array keeps its id its own.
        return array

    def tensor_of(self, value: Any, path: str) -> Any:
        return self._tensors.get(id(value), (None, value))[1]
