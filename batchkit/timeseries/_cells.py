"""From the cells of a DataFrame's columns to values for every step: labels coded, gaps filled."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._frequency import pandas
from ._values import NameAt, categories, reals


class Grid(NamedTuple):
    """The places of a table: the frame's ``rows`` go to ``places``, and series begin at ``firsts``.

    ``name`` names the series of a row of the frame, and ``name_at`` that of a place.
    """

    rows: Array
    places: Array
    firsts: Array
    size: int
    name: NameAt
    name_at: NameAt


class CellReader:
    """Reads the columns of one frame. ``labels`` collects those of its categorical columns."""

    def __init__(
        self,
        dtype: DType | None,
        fill: Mapping[Any, Any] | None,
        known: Mapping[Any, Sequence[Any]] | None,
    ) -> None:
        if not isinstance(fill, Mapping | None):
            raise TypeError(
                f"fill must map columns to values, not {fill!r}.\n"
                "Write, for example, fill={'sold': 0, 'price': 'ffill'}."
            )
        if not isinstance(known, Mapping | None):
            raise TypeError(f"categories must map columns to their labels, not {known!r:.80}.")
        self._dtype, self._fill, self._known = dtype, dict(fill or {}), known
        self.labels: dict[Any, list[Any]] = {}

    def check_fill(self, used: Collection[Any]) -> None:
        for name, value in self._fill.items():
            if name not in used:
                raise SourceError(
                    f"fill names {name!r}, which is neither a target nor a feature.\n"
                    f"Name one of {list(used)!r:.200}."
                )
            with pandas() as pd:
                if np.ndim(value) or pd.isna(value):
                    raise ValueError(f"fill[{name!r}] must be one value or 'ffill', not {value!r}.")

    def values(self, column: Any, field: str, grid: Grid) -> Array:
        def where(row: int) -> str:
            return f"column {column.name!r} of {grid.name(row)}, in row {row},"

        fill = self._fill.get(column.name)
        carries = isinstance(fill, str) and fill == "ffill"
        constant = None if carries else fill
        is_category = field.endswith("_cat")
        if is_category:
            cells, present, constant = self._codes(column, constant, where)
        else:
            cells = reals(column.to_numpy(), self._dtype, where)
            present = ~np.isnan(cells)
            if isinstance(constant, str):
                raise ValueError(
                    f"fill[{column.name!r}] must be a number or 'ffill', not {constant!r}."
                )
            if constant is not None:
                [constant] = reals([constant], self._dtype, lambda _: f"fill[{column.name!r}]")
        # A feature's gap is zero, like padding: a NaN would pass through a model into its loss.
        gap = np.nan if field == "target" else 0
        values = np.full(grid.size, gap, cells.dtype)
        values[grid.places] = cells[grid.rows]
        if fill is None and not is_category:
            return values
        known = np.zeros(grid.size, bool)
        known[grid.places] = present[grid.rows]
        values[~known] = gap if constant is None else constant
        if carries:
            sources = np.arange(grid.size) * known
            firsts = grid.firsts[grid.firsts < grid.size]
            sources[firsts] = firsts
            sources = np.maximum.accumulate(sources)
            values, known = values[sources], known[sources]
        if is_category and constant is None and not known.all():
            self._warn_of_gaps(column.name, known, grid.name_at)
        return values

    def _warn_of_gaps(self, name: Any, known: Array, name_at: Callable[[int], str]) -> None:
        labels = self.labels.get(name)
        meaning = f", which is that of {labels[0]!r}" if labels else ""
        advice = f"fill={{{name!r}: 'missing'}}"
        if labels is None:
            advice = f"fill={{{name!r}: n}} with an integer n that the column does not use"
        warnings.warn(
            f"column {name!r} has no value at {(~known).sum():,} of its steps, the first in "
            f"{name_at(int(known.argmin()))}. They get the code 0{meaning}.\nTo give them a code "
            f"of their own, pass {advice}.",
            stacklevel=5,
        )

    def _codes(self, column: Any, filler: Any, where: NameAt) -> tuple[Array, Array, int | None]:
        """The code of each row, whether it has one, and the code of ``filler``."""
        name = column.name
        if column.dtype.name == "category":
            codes, distinct = column.cat.codes.to_numpy(np.int64), column.cat.categories
        else:
            codes, distinct = column.factorize()
        found, present = distinct.tolist(), codes >= 0

        def where_first(code: int) -> str:
            return where(int((codes == code).argmax()))

        table = None
        if column.dtype.name != "category" and name not in (self._known or {}):
            is_text = bool(found) and all(isinstance(label, str) for label in found)
            # Numbers are their own codes, also where they are written as text.
            with contextlib.suppress(*[SourceError] if is_text else []):
                table = categories(distinct.to_numpy(), where_first)
        if table is not None and (found or not isinstance(filler, str)):
            if filler is not None:
                [filler] = categories([filler], lambda _: f"fill[{name!r}], for a column of codes,")
            return np.append(table, 0)[codes], present, filler
        labels = self._labels(column, found, filler)
        numbers = {label: code for code, label in enumerate(labels)}
        table = np.array([*(numbers.get(label, -1) for label in found), 0], np.int64)
        if (unknown := table[codes] < 0).any():
            row = int(unknown.argmax())
            raise _unknown(where(row), found[codes[row]], name)
        if filler is not None and filler not in numbers:
            raise _unknown(f"fill[{name!r}]", filler, name)
        return table[codes], present, None if filler is None else numbers[filler]

    def _labels(self, column: Any, found: list[Any], filler: Any) -> list[Any]:
        name = column.name
        if self._known is None:
            labels = list(found) if column.dtype.name == "category" else sorted(found)
            if filler is not None and filler not in labels:
                labels.append(filler)
        elif name in self._known:
            labels = list(self._known[name])
            if len(set(labels)) < len(labels):
                raise ValueError(f"categories[{name!r}] has a label twice.")
        else:
            raise SourceError(
                f"column {name!r} holds labels, but categories has none for it.\n"
                "Give the column the type that it had in training, or add its labels to categories."
            )
        self.labels[name] = labels
        return labels


def _unknown(place: str, label: Any, name: Any) -> SourceError:
    return SourceError(
        f"{place} holds {label!r:.80}, which is not in categories[{name!r}].\nReplace it with a "
        "known label, or append it to that list if the model has room for another code."
    )
