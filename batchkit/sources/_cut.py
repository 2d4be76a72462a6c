"""The base of sources that cut all the fields of a batch out of a few long arrays."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from batchkit._collate._collation import Collation, Picked
from batchkit._collate._rules import Drop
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

    def _can_gather(self) -> bool:
        return True

    def _gather(self, rows: Array, collation: Collation) -> Any:
        if rows.min() < 0 or rows.max() >= len(self):
            row_numbers("the rows", rows, len(self))
        rules = collation._rules
        if all(name in self._fields and isinstance(rule, Drop) for name, rule in rules.items()):
            return self._cut(rows, collation.arena, without=rules)
        in_order = np.arange(len(rows), dtype=np.int64)
        batch = self._cut(rows, SCRATCH)
        return collation.of_columns({name: Picked(batch[name], in_order) for name in batch})
