"""The base of sources that cut all the fields of a batch out of a few long arrays."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from batchkit._collate._columns import Columns, Empty
from batchkit._collate._rules import Drop, Rules
from batchkit._core._checks import row_numbers
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH, Arena

from ._source import Source


class CutSource(Source):
    """A subclass names its ``_fields`` and gives ``_cut``, which serves rows and batches alike."""

    _fields: Collection[str]

    def _cut(self, rows: Array, arena: Arena, without: Collection[str] = ()) -> dict[str, Array]:
        """The fields of these rows, which exist, stacked in ``arena``."""
        raise NotImplementedError

    def __getitem__(self, row: int) -> dict[str, Array]:
        batch = self._cut(np.array([self._position(row)], np.int64), SCRATCH)
        return {name: values[0] for name, values in batch.items()}

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Array]]:
        batch = self._cut(np.array([self._position(row) for row in rows], np.int64), SCRATCH)
        return [dict(zip(batch, values)) for values in zip(*batch.values())]

    def _gives_columns(self) -> bool:
        return True

    def _lazy_columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        if not 0 <= rows.item(rows.view(np.uint64).argmax()) < len(self):
            row_numbers("the rows", rows, len(self))
        if not rules:
            return {**self._cut(rows, _Lent(empty))}
        if not all(name in self._fields and isinstance(r, Drop) for name, r in rules.items()):
            return {**self._cut(rows, SCRATCH)}
        # A field that is dropped is not cut, but its rule must find a column of that name.
        return {**self._cut(rows, _Lent(empty), without=rules), **dict.fromkeys(rules, ())}


class _Lent(Arena):
    def __init__(self, empty: Empty) -> None:
        self.empty = empty  # type: ignore[assignment]
