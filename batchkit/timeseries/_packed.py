"""What windows need of a collection of series, and how one is held in memory."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._offsets import first_rows, ranges
from batchkit._core._tensors import Array
from batchkit.sources._identity._survey import digest, surveying

from ._cut import StoredTrack, Track
from ._frequency import Frequency

if TYPE_CHECKING:
    from ._frame_style import FrameStyle

STATIC = ("feat_static_cat", "feat_static_real")
KNOWN_AHEAD = ("feat_dynamic_real", "feat_dynamic_cat")
PAST_ONLY = "past_feat_dynamic_real"
FEATURES = (*STATIC, *KNOWN_AHEAD, PAST_ONLY)
CARRIED = ("feat_dynamic_real", PAST_ONLY)
# What the fingerprints in states of versions 1 and 2 saw in a gap of a feature.
WAS_ZERO, WAS_NAN = 1, 2


class Packed:
    """Series in memory: each field in one table, the series end to end.

    A static table has a row for each series, and any other a row for each step. The features that
    are known ahead go on for ``ahead`` steps after each target. The tables are taken over, not
    copied.
    """

    # For series from a DataFrame: how it wrote ids and times, and its categories' labels.
    style: FrameStyle | None = None
    categories: Mapping[Any, list[Any]] = {}
    # The columns whose codes depend on which labels the frame happened to have.
    numbered: Sequence[Any] = ()
    # For tables with gaps, `WAS_ZERO` or `WAS_NAN` in each: the fingerprints in old states need it.
    gaps: Mapping[str, Array] = {}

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
        self.dtype: DType = target.dtype
        self.target_shape: tuple[int, ...] = target.shape[1:]
        tables = {**tables, "target": target if self.target_shape else target[:, None]}
        self.tables = {name: np.ascontiguousarray(table) for name, table in tables.items()}
        target = self.tables["target"]
        missing = np.isnan(target)
        if missing.any():
            target[missing] = 0
            self.tables["observed_values"] = (~missing).astype(self.dtype)

    def has(self, name: str) -> bool:
        return name in self.tables

    def track(self, name: str, holdout: int | Array = 0) -> Track | StoredTrack:
        """A field over time. Unless it is known ahead, it lacks the last ``holdout`` steps."""
        if name in KNOWN_AHEAD:
            lengths = self.lengths + self.ahead
            return Track(self.tables[name], first_rows(lengths), lengths)
        lengths = np.maximum(self.lengths - holdout, 0)
        if name == "observed_values" and name not in self.tables:
            ones = np.ones((lengths.max(), self.tables["target"].shape[1]), self.dtype)
            return Track(ones, np.zeros_like(lengths), lengths)
        return Track(self.tables[name], self.firsts, lengths)

    def check(self, items: Array) -> None:
        """Raise if these series can no longer be read."""

    def new_table(self, rows: int, width: int) -> Array:
        """Memory for a table that grows with the time that the series span."""
        return np.empty((rows, width), self.dtype)

    def select(self, items: Array) -> Packed:
        tables, gaps = {}, {}
        for name, table in self.tables.items():
            lengths = self.lengths + (self.ahead if name in KNOWN_AHEAD else 0)
            rows = items if name in STATIC else ranges(first_rows(lengths)[items], lengths[items])
            tables[name] = table[rows]
            if name in self.gaps:
                gaps[name] = self.gaps[name][rows]
        if "observed_values" in tables:
            tables["target"][tables.pop("observed_values") == 0] = np.nan
        tables["target"] = tables["target"].reshape(-1, *self.target_shape)
        ids = [self.ids[item] for item in items.tolist()]
        chosen = Packed(self.freq, ids, self.starts[items], self.lengths[items], self.ahead, tables)
        chosen.style = None if self.style is None else self.style.select(items)
        chosen.categories, chosen.numbered, chosen.gaps = self.categories, self.numbered, gaps
        return chosen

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

    def fingerprint(self) -> str:
        with surveying() as survey:
            if survey.edition < 3:
                return self._digest(list(map(str, self.ids)), self._former_tables())
            ids = survey.rows(len(self.ids), lambda a, b: list(map(str, self.ids[a:b])))
            arrays = {"starts": self.starts, "lengths": self.lengths, **self.tables}
            hashes = {name: survey.sequence(array) for name, array in arrays.items()}
            return digest([str(self.freq), self.ahead, self.target_shape, ids, hashes])

    def _former_tables(self) -> dict[str, Array]:
        """The tables as states of versions 1 and 2 knew them, with their gaps left open."""
        tables = dict(self.tables)
        for name, marks in self.gaps.items():
            tables[name] = table = tables[name].copy()
            table[marks == WAS_ZERO] = 0
            if name in CARRIED:
                table[marks == WAS_NAN] = np.nan
        return tables

    def _digest(self, ids: list[str], tables: Mapping[str, Array]) -> str:
        summary = repr((str(self.freq), ids, self.ahead, self.target_shape))
        hashed = hashlib.blake2b(summary.encode(), digest_size=8)
        arrays = {"starts": self.starts, "lengths": self.lengths, **tables}
        for name, array in sorted(arrays.items()):
            hashed.update(repr((name, array.dtype.name, array.shape)).encode())
            hashed.update(array.ravel().data)
        return hashed.hexdigest()
