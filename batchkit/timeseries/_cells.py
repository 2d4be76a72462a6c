"""From the cells of a DataFrame's columns to values for every step: labels coded, gaps filled."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._carry import last_known
from ._codes import taken
from ._frequency import is_integer, pandas
from ._packed import CARRIED, STATIC, WAS_NAN, WAS_ZERO
from ._values import NameAt, categories, reals

# Up to here, integer codes can be listed as labels, to note which code a gap has.
_MOST_CODES = 1 << 20


class Grid(NamedTuple):
    """The places of a table: the frame's ``rows`` go to ``places``, and series begin at ``firsts``.

    ``name`` names the series of a row of the frame, and ``name_at`` that of a place. A slice
    stands for all.
    """

    rows: Array | slice
    places: Array | slice
    firsts: Array
    size: int
    name: NameAt
    name_at: NameAt

    def of(self, column: Array) -> Array:
        return column[self.rows] if isinstance(self.rows, slice) else taken(column, self.rows)


class CellReader:
    """Reads the columns of one frame. ``labels`` collects those of its categorical columns.

    A gap has the label None. ``numbered`` are the columns whose codes another frame may not share.
    """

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
        self.numbered: list[Any] = []

    def fills(self, names: Collection[Any]) -> bool:
        return all(name in self._fill for name in names)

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

    def values(self, column: Any, field: str, grid: Grid) -> tuple[Array, Array | None]:
        """The value at each place, and if there are gaps, their marks for ``Packed.gaps``.

        The values may be the column's own memory.
        """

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
        is_full = isinstance(grid.places, slice)
        if is_full and ((fill is None and field == "target") or present.all()):
            return grid.of(cells), None
        values = np.full(grid.size, np.nan if field == "target" else 0, cells.dtype)
        values[grid.places] = grid.of(cells)
        if fill is None and field == "target":
            return values, None
        known = np.zeros(grid.size, bool)
        known[grid.places] = grid.of(present)
        if constant is not None:
            values[~known] = constant
            return values, None
        marks = None
        if fill is None and field in CARRIED:
            marks = ~known * np.int8(WAS_ZERO)
            marks[np.isnan(values)] = WAS_NAN
            carries = True
        if carries:
            if field != "target":
                values[~known] = 0
            sources = last_known(known, grid.firsts)
            values, known = values[sources], known[sources]
        elif field in STATIC:
            # Any row of a series may give its one value.
            ends = np.append(grid.firsts[1:], grid.size)
            sources = last_known(known, grid.firsts)[ends - 1].repeat(ends - grid.firsts)
            values, known = np.where(known, values, values[sources]), known[sources]
        if is_category and not known.all():
            values[~known] = self._gap_code(column.name, cells, grid.name_at(int(known.argmin())))
            marks = ~known * np.int8(WAS_ZERO)
        return values, marks

    def _gap_code(self, name: Any, codes: Array, who: str) -> int:
        labels = self.labels.get(name)
        if labels is not None and None in labels:
            return labels.index(None)
        problem = f"column {name!r} of {who} has a gap"
        advice = f"Say what it stands for, as in fill={{{name!r}: ...}}"
        if self._known is not None:
            more = ", or append None to its labels if the model has room for another code"
            raise SourceError(
                f"{problem}, for which categories has no code.\n{advice}{more * bool(labels)}."
            )
        if labels is None:
            if not 0 <= codes.min() <= codes.max() < _MOST_CODES:
                raise SourceError(f"{problem}, and its codes do not count from 0.\n{advice}.")
            labels = list(range(codes.max() + 1))
        self.labels[name] = [*labels, None]
        self.numbered.append(name)
        return len(labels)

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

        table: Array | None = None
        known = (self._known or {}).get(name)
        is_text = bool(found) and all(isinstance(label, str) for label in found)
        if column.dtype.name != "category" and (known is None or (is_text and _are_codes(known))):
            # Numbers are their own codes, also as text, unless "07" and "7" would become one.
            with contextlib.suppress(*[SourceError] if is_text else []):
                table = categories(distinct.to_numpy(), where_first)
            if table is not None and is_text and len(np.unique(table)) < len(table):
                table = None
        if table is not None and known is not None:
            found, table = table.tolist(), None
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
            labels = list(found)
            if column.dtype.name != "category":
                labels.sort()
                self.numbered.append(name)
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


def _are_codes(labels: Sequence[Any]) -> bool:
    return all(label is None or is_integer(label) for label in labels)


def _unknown(place: str, label: Any, name: Any) -> SourceError:
    return SourceError(
        f"{place} holds {label!r:.80}, which is not in categories[{name!r}].\nReplace it with a "
        "known label, or append it to that list if the model has room for another code."
    )
