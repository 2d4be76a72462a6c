"""A collection of time series."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from batchkit._core._checks import whole_number
from batchkit.sources._source import Source, class_names

from ._files import Records, find_files, stated_frequency
from ._frames import pack_frame
from ._frequency import Frequency
from ._packed import Packed
from ._records import pack_records
from ._values import float_type


class Series(Source):
    """Time series of one frequency, copied into memory. ``series[i]`` is a gluonts record.

    Made by ``from_records``, ``from_dataframe`` or ``load``. Values are float32 unless ``dtype`` is
    ``"float64"``. One that is too large for float32 to hold exactly is an error, unless ``dtype``
    is given.
    """

    def __init__(self, packed: Packed, /) -> None:
        if not isinstance(packed, Packed):
            raise TypeError("Make a Series with Series.from_records, from_dataframe or load.")
        self._packed = packed

    @classmethod
    def from_records(
        cls, records: Iterable[Mapping[str, Any]], freq: str, *, dtype: DTypeLike | None = None
    ) -> Series:
        """From mappings with ``start``, ``target`` and any of ``item_id`` and gluonts' features."""
        if isinstance(records, (Mapping, str, os.PathLike)) or "pandas.DataFrame" in class_names(
            records
        ):
            raise TypeError(
                "records must be a list of dicts, one for each series. For a DataFrame use "
                "Series.from_dataframe, and for a path Series.load."
            )
        return cls(pack_records(records, Frequency.parse(freq), float_type(dtype)))

    @classmethod
    def from_dataframe(
        cls,
        dataframe: Any,
        freq: str | None = None,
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
    ) -> Series:
        """From a long frame, whose columns the arguments name, or a wide one: a series a column.

        ``target`` and ``item_id`` are by default the columns of those names. ``target`` and each
        feature may be a list of columns. Times are in the index unless ``timestamp`` names a
        column, and without ``freq`` their step is inferred. Rows may come in any order, and a time
        without a row is unobserved. The last ``future_length`` steps of each series give only the
        features that are known ahead.
        """
        features = {
            "feat_static_cat": feat_static_cat,
            "feat_static_real": feat_static_real,
            "feat_dynamic_real": feat_dynamic_real,
            "feat_dynamic_cat": feat_dynamic_cat,
            "past_feat_dynamic_real": past_feat_dynamic_real,
        }
        step = None if freq is None else Frequency.parse(freq)
        ahead, kind = whole_number("future_length", future_length), float_type(dtype)
        return cls(pack_frame(dataframe, step, target, timestamp, item_id, features, ahead, kind))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        freq: str | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> Series:
        """From a gluonts dataset: its folder (for ``train``), a part's folder, or a file.

        Without ``freq``, the dataset's ``metadata.json`` gives it.
        """
        place = Path(path).expanduser()
        records = Records(find_files(place))
        step = stated_frequency(place) if freq is None else Frequency.parse(freq)
        return cls(pack_records(records, step, float_type(dtype), records.place))

    @property
    def freq(self) -> str:
        """The frequency, as pandas writes that of a period: ``"15min"``, ``"W-SUN"``, ``"M"``."""
        return str(self._packed.freq)

    def __len__(self) -> int:
        return len(self._packed.ids)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self._packed.record(self._position(row))

    def __repr__(self) -> str:
        steps = int(self._packed.lengths.sum())
        return f"Series(freq={self.freq!r}, series={len(self)}, steps={steps})"

    def _fingerprint(self) -> str:
        return self._packed.fingerprint
