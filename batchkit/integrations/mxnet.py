"""batchkit's collation, and row indices, in gluon's own ``DataLoader``."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._collate._rules import Fields, rules_by_path
from batchkit._core._batch import Origin, with_origin
from batchkit._core._errors import CollateError
from batchkit._core._tensors import Array
from batchkit._memory._arena import HEAP
from batchkit.backends._mxnet import MXNetBatcher, _mx
from batchkit.sources._recognise import never_a_stream

__all__ = ["Indexed", "batchify_fn"]


class _IndexedSample:
    """Not a tuple, whose first item gluon's ``transform_first`` would take for the data."""

    def __init__(self, number: int, sample: Any) -> None:
        self.number, self.sample = number, sample

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "only batchify_fn can read the samples of Indexed.\nWrap the dataset after its "
            "transforms, and pass batchify_fn=bk.integrations.mxnet.batchify_fn."
        )

    __iter__ = __getitem__ = __array__ = _refuse


class Indexed:
    """A dataset whose batches from ``batchify_fn`` have ``indices``. Wrap it after transforms."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._source = never_a_stream(
            dataset, "Indexed", "For a stream, use bk.Loader(stream, backend='mxnet')."
        )

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, row: int) -> Any:
        row = range(len(self))[row]
        return _IndexedSample(row, self._source[row])


def batchify_fn(samples: Iterable[Any] | None = None, *, fields: Fields | None = None) -> Any:
    """For ``DataLoader(batchify_fn=...)``: pass this function, or ``batchify_fn(fields=...)``.

    The arrays are ``mx.np`` ones after ``npx.set_np()``, as gluon's own are, and else ``mx.nd``.

    gluon pickles this for its worker processes, so a rule cannot be a lambda there. With
    ``pin_memory=True``, gluon turns a tuple batch into a list, which has no ``indices``, and leaves
    a dict batch unpinned.
    """
    mx, rules = _mx(), rules_by_path(fields)
    if samples is None:
        return functools.partial(batchify_fn, fields=rules)
    if isinstance(samples, Mapping):
        raise TypeError(
            "batchify_fn takes a list of samples, not a mapping.\n"
            "For rules, write batchify_fn(fields=...)."
        )
    values = list(samples)
    if not values:
        raise CollateError("there are no samples to collate.\nPass at least one.")
    # Without Indexed the batch has no indices: positions in it would pass for source rows.
    rows, origin = np.arange(len(values), dtype=np.int64), None
    if all(type(value) is _IndexedSample for value in values):
        rows = np.array([value.number for value in values], np.int64)
        values, origin = [value.sample for value in values], Origin(rows, len(rows))
    tree = Collation(rules, HEAP, rows).of_samples(values)
    kind = _WorkerBatcher if _in_gluon_worker() else MXNetBatcher
    return with_origin(kind(api="np" if mx.util.is_np_array() else "nd")._wrap(tree), origin)


def _in_gluon_worker() -> bool:
    # gluon sets this in its worker processes alone.
    return getattr(_mx().gluon.data.dataloader, "_worker_dataset", None) is not None


class _WorkerBatcher(MXNetBatcher):
    def __init__(self, *, api: Literal["nd", "np"]) -> None:
        super().__init__(api=api)
        # gluon sends arrays through this context, and would copy them there otherwise.
        self.device = _mx().Context("cpu_shared", 0)

    def from_numpy(self, array: Array) -> Any:
        if array.size and array.ndim:
            return super().from_numpy(array)
        return _MadeOnArrival(MXNetBatcher(api=self.api), array)


class _MadeOnArrival:
    """MXNet crashes when it sends an empty array through shared memory."""

    def __init__(self, batcher: MXNetBatcher, array: Array) -> None:
        self._recipe = batcher.from_numpy, (array,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe
