"""A collection of time series."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from batchkit._core._checks import true_or_false, whole_number
from batchkit._core._errors import SourceError
from batchkit._core._tree import class_names
from batchkit.sources._reader import BuiltIn, Reader

from ._batches import Batches
from ._cells import CellReader
from ._files import Records, find_files, find_frequency
from ._frames import Roles, pack_frame
from ._frequency import Frequency
from ._ids import id_fields, name_series
from ._leaks import History
from ._libraries import FRAMES
from ._mapped import Mapped
from ._packed import Packed
from ._records import Reading, pack_records
from ._values import float_type


class Series(BuiltIn):
    """Time series of one frequency, in memory or in files. ``series[i]`` is a gluonts record.

    Made by ``from_records``, ``from_dataframe`` or ``load``. Values are float32 unless ``dtype`` is
    ``"float64"``. Beyond 2**24, a value that float32 would change is an error, unless ``dtype`` is
    given.

    A time stands for the period that holds it, and pandas' older and newer names of frequencies
    both work. Times with a zone are read as local times. At a frequency below a day, a change of
    the clocks is an error, so convert to UTC. Before its first value, a real feature is 0.

    >>> from batchkit.timeseries import Series
    >>> records = [{"item_id": "north", "start": "2031-02-03", "target": [3, 4, 6]}]
    >>> Series.from_records(records, freq="D")
    Series(freq='D', series=1, steps=3)
    """

    __reader__: _Items

    def __init__(self, packed: Packed, /) -> None:
        if not isinstance(packed, Packed):
            raise TypeError("Make a Series with Series.from_records, from_dataframe or load.")
        self.__reader__ = _Items(packed)

    @classmethod
    def from_records(
        cls,
        records: Iterable[Mapping[str, Any]],
        freq: str | int,
        *,
        dtype: DTypeLike | None = None,
        item_id: str | Sequence[str] | None = None,
        by_position: bool = False,
    ) -> Series:
        """From mappings with ``start``, ``target`` and any of ``item_id`` and gluonts' features.

        With ``freq=1`` the series have no dates, and ``start`` is an integer, by default 0.

        ``start`` is a timestamp, a ``pd.Period``, or text with the year first or the month by name.
        As in gluonts, business days that start on a weekend start on the Monday after. ``target``
        is (steps,) or (dimensions, steps), where NaN, None and ``"NaN"`` are unobserved. Static
        features are (features,), and the others (features, steps). For prediction,
        ``feat_dynamic_*`` go on after the target, by the same number of steps in all series.

        A real feature over time keeps its last value where it is NaN. All series must have the same
        features, and other fields are ignored. ``item_id`` names another field that holds the ids.
        With ``item_id=[]``, or if the records have no ids, a record's position is its id.

        As in Chronos' datasets, a record may have a list ``timestamp`` in place of ``start``, and
        then ``id`` is its id. The times must be consecutive steps, unless ``by_position`` says that
        only the first counts, which is also faster. Categorical features are codes, without gaps.
        """
        if isinstance(records, (Mapping, str, os.PathLike)) or class_names(records) & FRAMES:
            raise TypeError(
                "records must be a list of dicts, one for each series. For a DataFrame use "
                "Series.from_dataframe, and for a path Series.load."
            )
        reading = _reading(Frequency.parse(freq), dtype, item_id, by_position)
        return cls(pack_records(records, reading))

    @classmethod
    def from_dataframe(
        cls,
        dataframe: Any,
        freq: str | int | None = None,
        *,
        target: Any = None,
        timestamp: Any = None,
        item_id: Any = None,
        feat_static_cat: Any = None,
        feat_static_real: Any = None,
        feat_dynamic_cat: Any = None,
        feat_dynamic_real: Any = None,
        past_feat_dynamic_real: Any = None,
        future_length: int = 0,
        dtype: DTypeLike | None = None,
        fill: Mapping[Any, Any] | None = None,
        end: Any = None,
        categories: Mapping[Any, Sequence[Any]] | None = None,
        max_gap: int | None = None,
    ) -> Series:
        """From a long frame, whose columns the arguments name, or a wide one: a series a column.

        The frame is pandas' or polars', or an Arrow table. ``target`` and ``item_id`` are by
        default the columns of those names. They and each feature may be a list of columns. Times
        are in the index unless ``timestamp`` names a column, and without ``freq`` their step is
        inferred. Rows may come in any order, and a time without a row is unobserved. The last
        ``future_length`` steps of each series give only the features that are known ahead.

        In a gap, a real feature keeps its last value, and a categorical one has a code of its own.
        ``fill`` maps a column to the value, or ``"ffill"``, for its missing rows and cells instead.
        ``end`` is the last time of every series, ``"global"`` for the frame's last, or ``"each"``
        for its own. ``categories`` takes the ``categories`` of other series, so that labels keep
        their codes.

        Rows that suggest a mistyped time or too fine a ``freq`` are an error, unless ``max_gap``
        says how many steps apart rows may be. ``item_id=[]`` says that no column holds ids.

        - The series are sorted by id. A polars frame needs pyarrow.
        - Rows after ``end`` are left out, and ``future_length`` counts back from it. If
          ``future_length`` would take targets from a series that lacks its future rows, that is an
          error: ``end="global"`` adds the rows, and ``end="each"`` gives up the targets.
        - Two rows of a series in one period are an error. So is a row between the steps of a
          multiple such as ``"2h"``, or on a weekend with ``"B"``.
        - Times as text must be ISO 8601. Integers that look like dates of several months, such as
          20310131 and 20310201, are an error unless ``freq=1``. In a frame with no times, the rows
          of a series are its steps.
        - Integer labels keep their codes also if they are written as text. Windows that do not
          train refuse a label that has another code in the training windows of this process, as
          after ``astype("category")`` on each frame.
        """
        features = {
            "feat_static_cat": feat_static_cat,
            "feat_static_real": feat_static_real,
            "feat_dynamic_real": feat_dynamic_real,
            "feat_dynamic_cat": feat_dynamic_cat,
            "past_feat_dynamic_real": past_feat_dynamic_real,
        }
        step = None if freq is None else Frequency.parse(freq)
        roles = Roles(target, timestamp, item_id, features)
        ahead = whole_number("future_length", future_length)
        max_gap = None if max_gap is None else whole_number("max_gap", max_gap, 1)
        reader = CellReader(float_type(dtype), fill, categories)
        series = cls(pack_frame(dataframe, roles, step, ahead, end, max_gap, reader))
        series.__reader__.history.chose_codes = categories is not None
        return series

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        freq: str | int | None = None,
        *,
        dtype: DTypeLike | None = None,
        mmap: bool = False,
        item_id: str | Sequence[str] | None = None,
        by_position: bool = False,
    ) -> Series:
        """From a gluonts dataset: its folder (for ``train``), a part's folder, or a file.

        The rows are read as by ``from_records``. Without ``freq``, the dataset's ``metadata.json``,
        the files' column ``freq`` or their lists of times give it.

        With ``mmap``, the values stay in the files, which must be Arrow or Parquet and must not
        change while they are in use. Loading reads lists of times once, and float64 and integer
        values too, to check their precision. The fingerprint differs from that of the same series
        in memory.

        Private memory then depends only on the number of series. Parquet and compressed files are
        first decoded into the user's cache folder, which needs room for all their data.
        ``XDG_CACHE_HOME`` moves that folder.
        """
        place = Path(path).expanduser()
        files = find_files(place)
        rows = Batches(files, id_fields(item_id)) if true_or_false("mmap", mmap) else Records(files)
        if freq is None:
            step = find_frequency(place, files, rows.first_times())
        else:
            step = Frequency.parse(freq)
        reading = _reading(step, dtype, item_id, by_position)
        if isinstance(rows, Batches):
            return cls(Mapped(rows, reading))
        return cls(pack_records(rows, reading, rows.place))

    @property
    def freq(self) -> str:
        """The frequency, as pandas writes that of a period: ``"15min"``, ``"W-SUN"``, ``"M"``."""
        return str(self.__reader__.packed.freq)

    @property
    def item_ids(self) -> list[Any]:
        """The id of each series, in order. With several id columns, an id is a tuple."""
        return list(self.__reader__.packed.ids)

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """The labels of each categorical column that has any. A label's place is its code.

        A gap has the label None. A column of integers is listed only if it has gaps.
        """
        return {name: list(labels) for name, labels in self.__reader__.packed.categories.items()}

    def select(self, item_ids: Iterable[Any]) -> Series:
        """The series with these ids, in this order."""
        if isinstance(item_ids, str) or not isinstance(item_ids, Iterable):
            raise TypeError(f"item_ids must be a list of ids. Write select([{item_ids!r}]).")
        # Several records may have the same id, and then all of them are selected.
        found: dict[Any, list[int]] = {
            # JSON gives back a tuple of several id columns as a list.
            tuple(item_id) if isinstance(item_id, list) else item_id: []
            for item_id in item_ids
        }
        for item, item_id in enumerate(self.__reader__.packed.ids):
            if item_id in found:
                found[item_id].append(item)
        if not found:
            raise SourceError("item_ids is empty.\nSelect at least one series.")
        for item_id in (item_id for item_id, items in found.items() if not items):
            raise SourceError(
                f"there is no {name_series(item_id)}.\n"
                f"Give ids from item_ids, such as {self.__reader__.packed.ids[0]!r}."
            )
        items = np.array([item for items in found.values() for item in items], np.int64)
        chosen = type(self)(self.__reader__.packed.select(items))
        chosen.__reader__.history = self.__reader__.history
        return chosen


class _Items(Reader):
    is_fixed = True  # What is in memory is a copy, to which the user has no access.

    def __init__(self, packed: Packed) -> None:
        self.packed, self.history, self.length = packed, History(packed.categories), len(packed.ids)

    def row(self, row: int) -> dict[str, Any]:
        return self.packed.record(row)

    def describe(self) -> str:
        steps = int(self.packed.lengths.sum())
        return f"freq={str(self.packed.freq)!r}, series={self.length}, steps={steps}"

    def identity(self) -> str:
        return self.packed.fingerprint()


def _reading(freq: Frequency, dtype: Any, item_id: Any, by_position: Any) -> Reading:
    by_position = true_or_false("by_position", by_position)
    return Reading(freq, float_type(dtype), id_fields(item_id), by_position)
