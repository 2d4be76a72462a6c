"""How series are held: each field in one table, the series end to end."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._tensors import Array

from ._cut import Track
from ._frequency import Frequency

STATIC = ("feat_static_cat", "feat_static_real")
KNOWN_AHEAD = ("feat_dynamic_real", "feat_dynamic_cat")
PAST_ONLY = "past_feat_dynamic_real"
FEATURES = (*STATIC, *KNOWN_AHEAD, PAST_ONLY)


def name_series(item_id: Any) -> str:
    return f"series {item_id!r:.80}"


def first_rows(lengths: Array) -> Array:
    firsts: Array = np.cumsum(lengths) - lengths
    return firsts


class Packed:
    """A static table has a row for each series, and any other a row for each step.

    The features that are known ahead go on for ``ahead`` steps after each target. The tables are
    taken over, not copied.
    """

    def __init__(
        self,
        freq: Frequency,
        ids: Sequence[Any],
        starts: Array,
        lengths: Array,
        ahead: int,
        tables: dict[str, Array],
    ) -> None:
        self.freq, self.ids, self.starts = freq, ids, starts
        self.lengths, self.ahead = lengths, ahead
        self.firsts = first_rows(lengths)
        target = tables["target"]
        self.dtype, self.target_shape = target.dtype, target.shape[1:]
        tables = {**tables, "target": target if self.target_shape else target[:, None]}
        self.tables = {name: np.ascontiguousarray(table) for name, table in tables.items()}
        target = self.tables["target"]
        missing = np.isnan(target)
        if missing.any():
            target[missing] = 0
            self.tables["observed_values"] = (~missing).astype(self.dtype)

    def track(self, name: str, holdout: int = 0) -> Track:
        """A field over time. Of one that is not known ahead, ``holdout`` steps are hidden."""
        if name in KNOWN_AHEAD:
            lengths = self.lengths + self.ahead
            return Track(self.tables[name], first_rows(lengths), lengths)
        lengths = np.maximum(self.lengths - holdout, 0)
        if name == "observed_values" and name not in self.tables:
            ones = np.ones((lengths.max(), self.tables["target"].shape[1]), self.dtype)
            return Track(ones, np.zeros_like(lengths), lengths)
        return Track(self.tables[name], self.firsts, lengths)

    def record(self, item: int) -> dict[str, Any]:
        record = {"item_id": self.ids[item], "start": self.freq.period(self.starts[item])}
        for name, table in self.tables.items():
            ahead = self.ahead if name in KNOWN_AHEAD else 0
            first = self.firsts[item] + item * ahead
            steps = slice(first, first + self.lengths[item] + ahead)
            record[name] = table[item if name in STATIC else steps].T.copy()
        if "observed_values" in record:
            record["target"][record.pop("observed_values") == 0] = np.nan
        if not self.target_shape:
            record["target"] = record["target"][0]
        return record

    @functools.cached_property
    def fingerprint(self) -> str:
        ids = [str(item_id) for item_id in self.ids]
        summary = repr((str(self.freq), ids, self.ahead, self.target_shape))
        digest = hashlib.blake2b(summary.encode(), digest_size=8)
        arrays = {"starts": self.starts, "lengths": self.lengths, **self.tables}
        for name, array in sorted(arrays.items()):
            digest.update(repr((name, array.dtype.name, array.shape)).encode())
            digest.update(array.ravel().data)
        return digest.hexdigest()
