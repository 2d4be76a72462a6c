"""The base of readers that cut all the fields of a batch out of a few long arrays."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from batchkit._collate._columns import Columns, Empty
from batchkit._collate._rules import Drop, Rules
from batchkit._core._checks import row_numbers
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH, Arena

from ._reader import Reader


class CutReader(Reader):
    """A subclass names its ``_fields`` and gives ``_cut``, which serves rows and batches alike."""

    gives_columns = True
    _fields: Collection[str]

    def _cut(self, rows: Array, arena: Arena, without: Collection[str] = ()) -> dict[str, Array]:
        """The fields of these rows, which exist, stacked in ``arena``."""
        raise NotImplementedError

    def row(self, row: int) -> dict[str, Array]:
        batch = self._cut(np.array([row], np.int64), SCRATCH)
        return {name: values[0] for name, values in batch.items()}

    def rows(self, rows: Array) -> list[dict[str, Array]]:
        batch = self._cut(rows, SCRATCH)
        return [dict(zip(batch, values)) for values in zip(*batch.values())]

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        if not 0 <= rows.item(rows.view(np.uint64).argmax()) < self.length:
            row_numbers("the rows", rows, self.length)
        if not rules:
            return {**self._cut(rows, Lent(empty))}
        if not all(name in self._fields and isinstance(r, Drop) for name, r in rules.items()):
            return {**self._cut(rows, SCRATCH)}
        # A field that is dropped is not cut, but its rule must find a column of that name.
        return {**self._cut(rows, Lent(empty), without=rules), **dict.fromkeys(rules, ())}


class Lent(Arena):
    def __init__(self, empty: Empty) -> None:
        self.empty = empty  # type: ignore[assignment]
