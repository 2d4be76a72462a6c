"""Series whose values stay in their Arrow files. Memory holds a few numbers for each series."""

from __future__ import annotations

import bisect
import copy
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._files import table_on_disk
from batchkit.sources._identity._fingerprint import probes

from ._batches import Batches, has, has_times
from ._chronos import TIMES, first_misfit, wrong_count
from ._cut import AS_STORED, OBSERVED, ZEROED, StoredTrack
from ._files import SHAPE
from ._frequency import pandas
from ._ids import check_unnamed_record, name_series
from ._lists import Lists, is_list, leaves, lists, offsets_of, plain, unlike
from ._packed import CARRIED, FEATURES, KNOWN_AHEAD, PAST_ONLY, STATIC, Packed
from ._records import Reading, check_names, refuse_change_of_clocks
from ._values import WHOLE_IN_FLOAT32, categories, reals

_VALUES_AT_ONCE = 1 << 20
_TIMES_AT_ONCE = 1 << 17
_LARGE_TABLE = 1 << 24
_PROBED_STEPS = 256


class Ids(Sequence[Any]):
    """The ids of ``rows``, read when asked for: as Python objects they would outweigh the rest."""

    def __init__(self, batches: Batches, rows: Array) -> None:
        self._batches, self.rows = batches, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, item: Any) -> Any:
        row, starts = int(self.rows[item]), self._batches.starts
        self._batches.check_pieces(np.array([row]))
        number = bisect.bisect_right(starts, row) - 1
        batch = self._batches.all[number]
        has_ids = "item_id" in batch.schema.names
        item_id = batch["item_id"][int(row - starts[number])].as_py() if has_ids else None
        return row if item_id is None else item_id

    def __iter__(self) -> Iterator[Any]:
        if not np.array_equal(self.rows, np.arange(self._batches.starts[-1])):
            yield from map(self.__getitem__, range(len(self)))
            return
        self._batches.check_pieces()
        for first, batch in zip(self._batches.starts.tolist(), self._batches.all):
            has_ids = "item_id" in batch.schema.names
            found = batch["item_id"].to_pylist() if has_ids else [None] * batch.num_rows
            yield from (row if each is None else each for row, each in enumerate(found, first))


class Mapped(Packed):
    """``tables`` holds only the static features. The fields over time have ``StoredTrack``s."""

    ids: Ids

    def __init__(self, batches: Batches, reading: Reading) -> None:
        self._batches, dtype = batches, reading.dtype
        self.freq, self.ids = reading.freq, Ids(batches, np.arange(batches.starts[-1]))
        self.dtype = np.dtype(np.float32) if dtype is None else dtype
        self._check_names(reading.id_fields)
        self._places: dict[str, Array] = {}
        self._widths: dict[str, int | None] = {}
        for name in ("target", *KNOWN_AHEAD, PAST_ONLY):
            self._find(name)
        if "target" not in self._places:
            raise self._refusal(0, 0, "has a target of no dimensions.\nGive it at least one.")
        self.lengths = self._places["target"][:, 2].copy()
        width = self._widths["target"]
        self.target_shape = () if width is None else (width,)
        self.ahead = self._steps_ahead()
        self.starts = np.concatenate(
            [self._starts(number, reading.by_position) for number in range(len(batches.all))]
        )
        self.tables = {}
        for name in STATIC:
            self._read_static(name, dtype)
        for name in self._places:
            self._check_values(name, dtype)

    def has(self, name: str) -> bool:
        return name in self._places or name in self.tables

    def track(self, name: str, holdout: int | Array = 0) -> StoredTrack:
        self._batches.check_pieces()
        return self._track(name, holdout)

    def _track(self, name: str, holdout: int | Array = 0) -> StoredTrack:
        form = {"target": ZEROED, "observed_values": OBSERVED}.get(name, AS_STORED)
        name = "target" if form == OBSERVED else name
        places = self._places[name]
        if name not in KNOWN_AHEAD and np.any(holdout):
            places = places.copy()
            places[:, 3] = np.maximum(self.lengths - holdout, 0)
        pieces = functools.partial(self._batches.pieces, name)
        return StoredTrack(pieces, places, self._widths[name] or 1, form, name in CARRIED)

    def check(self, items: Array) -> None:
        self._batches.check(self.ids.rows[items])

    def new_table(self, rows: int, width: int) -> Array:
        if rows * width * self.dtype.itemsize < _LARGE_TABLE:
            return super().new_table(rows, width)
        return table_on_disk((rows, width), self.dtype)

    def select(self, items: Array) -> Mapped:
        chosen = copy.copy(self)
        vars(chosen).pop("_probed", None)
        chosen.ids = Ids(self._batches, self.ids.rows[items])
        chosen.starts, chosen.lengths = self.starts[items], self.lengths[items]
        chosen.tables = {name: table[items] for name, table in self.tables.items()}
        chosen._places = {name: places[items] for name, places in self._places.items()}
        return chosen

    def record(self, item: int) -> dict[str, Any]:
        record = {"item_id": self.ids[item], "start": self.freq.period(self.starts[item])}
        for name in filter(self.has, ("target", *FEATURES)):
            if name in STATIC:
                record[name] = self.tables[name][item].copy()
            else:
                steps = self._places[name][item, 2]
                record[name] = self._read(name, item, 0, steps, name in CARRIED).T.copy()
        if not self.target_shape:
            record["target"] = record["target"][0]
        return record

    def fingerprint(self) -> str:
        return self._probed

    @functools.cached_property
    def _probed(self) -> str:
        """It covers the last values of only a few series, so that the files need not be read."""
        ids = hashlib.blake2b()
        for item_id in self.ids:
            ids.update(f"{str(item_id)!r}".encode())
        ends = {
            f"{name} {item}": np.nan_to_num(
                self._read(name, item, places[item, 2] - _PROBED_STEPS, _PROBED_STEPS)
            )
            for name, places in self._places.items()
            for item in probes(len(places))
        }
        return self._digest([ids.hexdigest()], {**self.tables, **ends})

    def _read(self, name: str, item: int, first: int, steps: int, carries: bool = False) -> Array:
        items = np.array([item], np.int64)
        self.check(items)
        track = self._track(name)._replace(form=AS_STORED, carries=carries)
        out = np.empty((1, steps, track.width), np.int64 if name.endswith("_cat") else self.dtype)
        track.fill(items, np.array([first], np.int64), 0, out)
        values: Array = out[0]
        return values

    def _who(self, number: int, at: int) -> str:
        """Names a row of a record batch."""
        row = int(self._batches.starts[number] + at)
        return f"{self._batches.place(row)}: {name_series(self.ids[row])}"

    def _refusal(self, number: int, at: int, problem: str) -> SourceError:
        return SourceError(f"{self._who(number, at)} {problem}")

    def _check_names(self, id_fields: tuple[str, ...] | None) -> None:
        named, unnamed = False, []
        for number, batch in enumerate(self._batches.all):
            names = [name for name in batch.schema.names if not name.endswith(SHAPE)]
            given = [name for name in names if has(batch, name)] + ["start"] * has_times(batch)
            check_names(names, given, self.freq, self._who(number, 0))
            named |= has(batch, "item_id")
            if not has(batch, "item_id") or batch["item_id"].null_count:
                unnamed.append((number, names))
        for number, names in unnamed[:1]:
            rows = range(*self._batches.starts[number : number + 2])
            row = next(row for row in rows if self.ids[row] == row)
            check_unnamed_record(row, names, id_fields, named)

    def _find(self, name: str) -> None:
        """Note where each series has this field, in the form of a ``StoredTrack``'s ``places``."""
        places = np.empty((len(self.ids), 4), np.int64)
        for number, batch in enumerate(self._batches.all):
            found = Lists(places[:0, 0], places[:0, 0], 0)
            if has(batch, name):
                found = lists(batch, name, functools.partial(self._refusal, number))
            if name != "target" and found.width is None:
                # As in a record, a feature with one axis is one feature, and an empty one none.
                found = found._replace(width=int(found.steps.any()))
            if self._widths.setdefault(name, found.width) != found.width:
                raise self._refusal(number, 0, unlike(name))
            if found.width != 0:
                part = places[slice(*self._batches.starts[number : number + 2])]
                part[:, 0], part[:, 1], part[:, 2:] = number, found.firsts, found.steps[:, None]
        if self._widths[name] != 0:
            self._places[name] = places

    def _steps_ahead(self) -> int:
        known = [name for name in KNOWN_AHEAD if name in self._places]
        ahead = max(int(self._places[known[0]][0, 2] - self.lengths[0]), 0) if known else 0
        for name, places in self._places.items():
            wanted = self.lengths + (ahead if name in known else 0)
            if (wrong := places[:, 2] != wanted).any():
                row = int(wrong.argmax())
                raise self._refusal(
                    0,
                    row,
                    f"has {places[row, 2]} steps of {name} but its target has {self.lengths[row]}."
                    "\nMake the features as long as the target. Those that are known ahead may be "
                    "longer, by the same number in all series.",
                )
        return ahead

    def _starts(self, number: int, by_position: bool) -> Array:
        batch = self._batches.all[number]
        lengths = self.lengths[self._batches.starts[number] :][: batch.num_rows]
        if has(batch, "start"):
            return self._ordinals(number, batch["start"], lengths + self.ahead)
        if not has_times(batch):
            return np.zeros(batch.num_rows, np.int64)
        refusal = functools.partial(self._refusal, number)
        offsets = offsets_of(batch[TIMES], TIMES, refusal)
        counts = np.diff(offsets)
        if (wrong := (counts != lengths) | (counts == 0)).any():
            at = int(wrong.argmax())
            raise refusal(at, wrong_count(counts[at], lengths[at]))
        times = batch[TIMES].values
        starts = self._ordinals(number, times.take(offsets[:-1]), lengths + self.ahead)
        first = batch.num_rows if by_position else 0
        while first < batch.num_rows:
            stop = min(int(offsets.searchsorted(offsets[first] + _TIMES_AT_ONCE)), batch.num_rows)
            part = times[offsets[first] : offsets[stop]]
            # numpy has no time zones.
            has_zone = getattr(part.type, "tz", None)
            part = part.to_pandas() if has_zone else part.to_numpy(zero_copy_only=False)
            if misfit := first_misfit(part, starts[first:stop], counts[first:stop], self.freq):
                raise refusal(first + misfit[0], misfit[1])
            first = stop
        return starts

    def _ordinals(self, number: int, times: Any, steps: Array) -> Array:
        """Of a time for each row of a record batch. The clocks must not change for ``steps``."""
        freq = self.freq
        if times.type.num_fields:
            problem = f"has a time of type {times.type}.\nGive a single timestamp."
            raise self._refusal(number, 0, problem)
        with pandas() as pd:
            given = pd.Index(times.to_pandas())
            is_plain = isinstance(given, pd.DatetimeIndex) and given.tz is None
            if is_plain and not given.hasnans and freq.unit not in ("B", ""):
                return np.array(given.to_period(freq.base).asi8)
            codes, distinct = given.factorize(use_na_sentinel=False)
            longest = pd.Series(steps).groupby(codes).idxmax()
        ordinals = []
        for time, at in zip(distinct, longest):
            who = self._who(number, at)
            ordinals.append(freq.ordinal(time, who))
            refuse_change_of_clocks(time, steps[at], freq, who)
        found: Array = np.array(ordinals, np.int64)[codes]
        return found

    def _read_static(self, name: str, dtype: DType | None) -> None:
        parts: list[Array] = []
        for number, batch in enumerate(self._batches.all):
            values, widths = np.empty(0), np.zeros(batch.num_rows, np.int64)
            if has(batch, name):
                column, widths = plain(batch[name]), widths + 1
                if is_list(column):
                    found = lists(batch, name, functools.partial(self._refusal, number))
                    if found.width is not None:
                        problem = f"has {name} with two axes.\nGive it the shape (features,)."
                        raise self._refusal(number, 0, problem)
                    column, widths = column.flatten(), found.steps
                values = column.to_numpy(zero_copy_only=False)
            width = parts[0].shape[1] if parts else int(widths[0])
            if (wrong := widths != width).any():
                raise self._refusal(number, int(wrong.argmax()), unlike(name))

            def where(at: int, number: int = number, width: int = width) -> str:
                return f"{self._who(number, at // width)}, in {name},"

            values = (
                categories(values, where) if name.endswith("_cat") else reals(values, dtype, where)
            )
            parts.append(values.reshape(len(widths), width))
        if parts[0].shape[1]:
            self.tables[name] = np.concatenate(parts)

    def _check_values(self, name: str, dtype: DType | None) -> None:
        """Refuse what would be refused in memory. Only a column that is narrowed has to be read."""
        is_category, places = name.endswith("_cat"), self._places[name]
        for number, (values, valid, _) in enumerate(self._batches.pieces(name)):
            if np.can_cast(values.dtype, np.int64 if is_category else self.dtype) and not (
                is_category and valid is not None
            ):
                continue
            own = places[slice(*self._batches.starts[number : number + 2])]
            stop = own[-1, 1] + own[-1, 2] * (self._widths[name] or 1)
            for first in range(own[0, 1], stop, _VALUES_AT_ONCE):
                part = leaves(self._batches.all[number][name])[first:stop][:_VALUES_AT_ONCE]
                part = part.to_numpy(zero_copy_only=False)

                def where(
                    at: int, first: int = first, number: int = number, own: Array = own
                ) -> str:
                    row = int(own[:, 1].searchsorted(first + at, "right")) - 1
                    return f"{self._who(number, row)}, in {name},"

                if is_category:
                    categories(part, where)
                elif (
                    np.fmax.reduce(part) >= WHOLE_IN_FLOAT32
                    or np.fmin.reduce(part) <= -WHOLE_IN_FLOAT32
                ):
                    reals(part, dtype, where)
