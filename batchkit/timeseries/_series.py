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
from batchkit.sources._source import Source, class_names

from ._batches import Batches
from ._cells import CellReader
from ._files import Records, find_files, find_frequency
from ._frames import Roles, pack_frame
from ._frequency import Frequency
from ._libraries import FRAMES
from ._mapped import Mapped
from ._packed import Packed, name_series
from ._records import pack_records
from ._values import float_type


class Series(Source):
    """Time series of one frequency, in memory or in files. ``series[i]`` is a gluonts record.

    Made by ``from_records``, ``from_dataframe`` or ``load``. Values are float32 unless ``dtype`` is
    ``"float64"``. One that is too large for float32 to hold exactly is an error, unless ``dtype``
    is given.

    >>> from batchkit.timeseries import Series
    >>> records = [{"item_id": "north", "start": "2031-02-03", "target": [3, 4, 6]}]
    >>> Series.from_records(records, freq="D")
    Series(freq='D', series=1, steps=3)
    """

    def __init__(self, packed: Packed, /) -> None:
        if not isinstance(packed, Packed):
            raise TypeError("Make a Series with Series.from_records, from_dataframe or load.")
        self._packed = packed

    @classmethod
    def from_records(
        cls,
        records: Iterable[Mapping[str, Any]],
        freq: str | int,
        *,
        dtype: DTypeLike | None = None,
    ) -> Series:
        """From mappings with ``start``, ``target`` and any of ``item_id`` and gluonts' features.

        With ``freq=1`` the series have no dates, and ``start`` is an integer, by default 0.

        ``start`` is a timestamp, a ``pd.Period``, or text with the year first or the month by name.
        As in gluonts, business days that start on a weekend start on the Monday after. ``target``
        is (steps,) or (dimensions, steps), where NaN, None and ``"NaN"`` are unobserved. Static
        features are (features,), and the others (features, steps). For prediction,
        ``feat_dynamic_*`` go on after the target, by the same number of steps in all series.

        All series must have the same features, and other fields are ignored. Values are read by
        position. The default ``item_id`` is the record's position.
        """
        if isinstance(records, (Mapping, str, os.PathLike)) or class_names(records) & FRAMES:
            raise TypeError(
                "records must be a list of dicts, one for each series. For a DataFrame use "
                "Series.from_dataframe, and for a path Series.load."
            )
        return cls(pack_records(records, Frequency.parse(freq), float_type(dtype)))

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
    ) -> Series:
        """From a long frame, whose columns the arguments name, or a wide one: a series a column.

        The frame is pandas' or polars', or an Arrow table. ``target`` and ``item_id`` are by
        default the columns of those names. They and each feature may be a list of columns. Times
        are in the index unless ``timestamp`` names a column, and without ``freq`` their step is
        inferred. Rows may come in any order, and a time without a row is unobserved. The last
        ``future_length`` steps of each series give only the features that are known ahead.

        ``fill`` maps a column to the value, or ``"ffill"``, for its missing rows and cells. ``end``
        is the last time of every series, or ``"global"`` for the frame's last. ``categories`` takes
        the ``categories`` of other series, so that labels keep their codes.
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
        reader = CellReader(float_type(dtype), fill, categories)
        return cls(pack_frame(dataframe, roles, step, ahead, end, reader))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        freq: str | int | None = None,
        *,
        dtype: DTypeLike | None = None,
        mmap: bool = False,
    ) -> Series:
        """From a gluonts dataset: its folder (for ``train``), a part's folder, or a file.

        Without ``freq``, the dataset's ``metadata.json`` or the files' column ``freq`` gives it.
        As in Chronos' datasets, a row may have a list ``timestamp`` in place of ``start``; then
        ``id`` is its id, and the times show the frequency.
        With ``mmap``, the values stay in the files, which must be Arrow or Parquet.

        Such files must not change while they are in use. Loading reads float64 and integer values
        once, to check their precision. The fingerprint covers only a few values, and so differs
        from that of the same series in memory.
        """
        place = Path(path).expanduser()
        files = find_files(place)
        rows = Batches(files) if true_or_false("mmap", mmap) else Records(files)
        if freq is None:
            step = find_frequency(place, files, rows.first_times())
        else:
            step = Frequency.parse(freq)
        if isinstance(rows, Batches):
            return cls(Mapped(rows, step, float_type(dtype)))
        return cls(pack_records(rows, step, float_type(dtype), rows.place))

    @property
    def freq(self) -> str:
        """The frequency, as pandas writes that of a period: ``"15min"``, ``"W-SUN"``, ``"M"``."""
        return str(self._packed.freq)

    @property
    def item_ids(self) -> list[Any]:
        """The id of each series, in order. With several id columns, an id is a tuple."""
        return list(self._packed.ids)

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """The labels of each categorical column that has any. A label's place is its code."""
        return {name: list(labels) for name, labels in self._packed.categories.items()}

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
        for item, item_id in enumerate(self._packed.ids):
            if item_id in found:
                found[item_id].append(item)
        if not found:
            raise SourceError("item_ids is empty.\nSelect at least one series.")
        for item_id in (item_id for item_id, items in found.items() if not items):
            raise SourceError(
                f"there is no {name_series(item_id)}.\n"
                f"Give ids from item_ids, such as {self._packed.ids[0]!r}."
            )
        items = np.array([item for items in found.values() for item in items], np.int64)
        return type(self)(self._packed.select(items))

    def __len__(self) -> int:
        return len(self._packed.ids)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self._packed.record(self._position(row))

    def __repr__(self) -> str:
        steps = int(self._packed.lengths.sum())
        return f"Series(freq={self.freq!r}, series={len(self)}, steps={steps})"

    def _fingerprint(self) -> str:
        return self._packed.fingerprint
