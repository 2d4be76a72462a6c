"""Columns in memory, as rows by number that are gathered a batch at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchkit._collate._columns import Empty, samples_of
from batchkit._collate._rules import PartRules, Rules, see_only_numbers
from batchkit._core._errors import SourceError, name_type, require
from batchkit._core._tensors import Array, as_numpy, owner
from batchkit._core._tree import class_names, join
from batchkit._memory._arena import SCRATCH

from .._identity._fingerprint import fingerprint
from .._identity._survey import Survey, digest, surveying
from .._parts import PLAIN, pick
from .._reader import Internal, Reader
from ._frames import (
    arrow_column,
    arrow_columns,
    dataframe_columns,
    joined_column,
    series_column,
    take_columns,
    take_samples,
)
from ._stored_lists import StoredLists

_SPARSE = {"scipy.sparray", "scipy.spmatrix"}


def as_columns(dataset: Any) -> ColumnSource | None:
    names = class_names(dataset)
    tables = {"pandas.DataFrame", "pandas.Series", "pyarrow.Table", "pyarrow.RecordBatch"}
    if names & tables or owner(dataset) is not None:
        return ColumnSource(dataset)
    if "torch.TensorDataset" in names and type(dataset).__name__ == "TensorDataset":
        return ColumnSource(tuple(dataset.tensors), several=True)
    # A dict with numbers for keys holds rows; a mapping with a __getitem__ of its own may, too.
    if isinstance(dataset, Mapping) and all(isinstance(key, str) for key in dataset):
        return ColumnSource(dataset)
    return None


def refuse_sparse(given: Any, what: str) -> None:
    if class_names(given) & _SPARSE:
        raise SourceError(
            f"{what} is a sparse {type(given).__name__}, and a batch is dense.\nIf it fits in "
            "memory, pass matrix.toarray(). If not, make it a CSR matrix, and subclass "
            "bk.sources.Source with a read that returns {'x': matrix[rows].toarray()}."
        )


class _Listed:
    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values

    @property
    def objects(self) -> Sequence[Any] | None:
        return self.values if type(self.values) in PLAIN else None

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> list[Any]:
        return pick([self.values], None, rows) or list(map(self.values.__getitem__, rows.tolist()))


class ColumnSource(Internal):
    """One column, or dicts or a tuple of them."""

    def __init__(self, columns: Any, *, several: bool = False) -> None:
        self._lengths: dict[str, int] = {}
        self._frameworks: dict[str, Any] = {}
        self._user_code = False
        if several:
            self._tree: Any = tuple(self._column(c, str(at)) for at, c in enumerate(columns))
        else:
            self._tree = self._column(columns, "")
        if not self._lengths:
            raise SourceError("the source has no columns.\nGive it at least one.")
        (first, self.length), *others = self._lengths.items()
        for path, length in others:
            if length != self.length:
                raise SourceError(
                    f"column {first!r} has {self.length} rows but column {path!r} has {length}."
                    "\nGive every column one value for each row."
                )

    def _column(self, given: Any, path: str) -> Any:
        names = class_names(given)
        if not names.isdisjoint(_SPARSE):
            refuse_sparse(given, f"column {path!r}")
        if "pandas.DataFrame" in names:
            return self._table(dataframe_columns(given), path)
        if names & {"pyarrow.Table", "pyarrow.RecordBatch"}:
            return self._table(arrow_columns(given), path)
        if isinstance(given, Mapping) and given:
            return {key: self._column(part, join(path, key)) for key, part in given.items()}
        if "pandas.Series" in names:
            column: Any = series_column(given)
        elif names & {"pyarrow.Array", "pyarrow.ChunkedArray"}:
            column = arrow_column(given)
        elif (column := as_numpy(given, path)) is not None:
            if not isinstance(given, np.ndarray):
                self._frameworks[path] = owner(given)
        elif hasattr(given, "__getitem__") and not isinstance(given, (str, bytes, Mapping)):
            column = _Listed(given)
            self._user_code |= type(given) not in PLAIN
        try:
            self._lengths[path] = len(column)
        except TypeError:
            what = f"column {path!r}" if path else "the source"
            raise SourceError(
                f"{what} is a {name_type(type(given))} with no rows.\n"
                "A column is an array or a list, with one value for each row."
            ) from None
        return column

    def _table(self, columns: dict[Any, Any], path: str) -> dict[Any, Any]:
        self._lengths.update({join(path, name): len(column) for name, column in columns.items()})
        return columns

    def __repr__(self) -> str:
        return f"Columns({list(self._lengths)}, rows={self.length})"

    def rows(self, rows: Array) -> list[Any]:
        if type(self._tree) is dict and not self._frameworks:
            return take_samples(self._tree, rows)
        return samples_of(self.columns(rows, SCRATCH.empty, None))

    @property
    def runs_user_code(self) -> bool:
        return self._user_code

    @property
    def gives_columns(self) -> bool:
        return not self._user_code

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Any:
        if self._frameworks and type(rules) is PartRules and not see_only_numbers(rules):
            rules = None
        if type(self._tree) is dict and (rules is not None or not self._frameworks):
            return take_columns(self._tree, rows, rules)

        def take(column: Any, path: str) -> Any:
            if rules is None and path in self._frameworks:
                # A transform gets tensors of the kind that were given.
                return list(self._frameworks[path].from_numpy(column[rows]))
            return take_columns({None: column}, rows, rules)[None]

        return _each(take, self._tree, "")

    def joined(self, readers: list[Reader]) -> Reader | None:
        tables = [one for one in readers if isinstance(one, ColumnSource) and not one._frameworks]
        if len(tables) < len(readers) or any(type(table._tree) is not dict for table in tables):
            return None
        trees = [table._tree for table in tables if table.length]
        if len(set(map(tuple, trees))) != 1:
            return None
        whole, lengths = copy.copy(self), [table.length for table in tables if table.length]
        whole._tree = {key: joined_column([t[key] for t in trees], lengths) for key in trees[0]}
        return None if any(column is None for column in whole._tree.values()) else whole

    def lists(self, field: Any) -> StoredLists | None:
        by_name = self._tree if type(self._tree) is dict else {None: self._tree}
        return None if self._user_code else getattr(by_name.get(field), "lists", None)

    def identity(self) -> str:
        with surveying() as survey:
            return survey.columns(self)

    def made_of(self) -> tuple[list[str], Any] | None:
        return None if self._user_code else ([], (self._tree, list(self._frameworks)))

    def _hash(self, survey: Survey) -> str:
        def hashed(column: Any, path: str) -> str | None:
            if isinstance(column, np.ndarray):
                return survey.sequence(column)
            if not isinstance(column, _Listed):
                return survey.rows(len(column), column.run)
            return survey.sequence(column.values) if type(column.values) in PLAIN else None

        if self._user_code:
            survey.other(self)
        return digest(_each(hashed, self._tree, ""))


class PolarsColumns(ColumnSource):
    def __init__(self, frame: Any) -> None:
        require("pyarrow", "Reading the columns of a polars frame", SourceError)
        super().__init__({column.name: _from_polars(column) for column in frame.get_columns()})
        self._frame = frame

    def identity(self) -> str:
        # As when its rows are read as frames, so that a state serves both ways.
        return fingerprint(self._frame)


def _from_polars(column: Any) -> Any:
    # Arrow has no integers of 128 bits, and would hold the addresses of objects.
    has_arrow_form = str(column.dtype) != "Object" and "Int128" not in str(column.dtype)
    return column.to_arrow() if has_arrow_form else column.to_list()


def _each(function: Callable[[Any, str], Any], tree: Any, path: str) -> Any:
    if type(tree) is dict:
        return {key: _each(function, part, join(path, key)) for key, part in tree.items()}
    if type(tree) is tuple:
        return tuple(function(part, str(at)) for at, part in enumerate(tree))
    return function(tree, path)
