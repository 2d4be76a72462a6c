"""Frames of polars and Arrow, to pandas and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batchkit._core._errors import SourceError, name_type, require
from batchkit._core._tree import class_names

from ._frequency import pandas

_POLARS, _ARROW = {"polars.DataFrame"}, {"pyarrow.Table", "pyarrow.RecordBatch"}
FRAMES = {"pandas.DataFrame", *_POLARS, *_ARROW}


class Library(NamedTuple):
    """Whose frame came in, and the types that it gave its columns."""

    name: str
    types: Mapping[Any, Any]

    def frame(self, frame: Any, like: Mapping[Any, Any]) -> Any:
        """A pandas frame as this library's. ``like`` names source columns whose types to take."""
        if self.name == "pandas":
            return frame
        pa = require("pyarrow", "to_dataframe", SourceError)
        table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
        types = {name: self.types[source] for name, source in like.items() if source in self.types}
        if self.name == "polars":
            return require("polars", "to_dataframe", SourceError).from_arrow(table).cast(types)
        for name, wanted in types.items():
            column = table[name]
            if pa.types.is_dictionary(wanted) and not wanted.ordered:
                column = column.cast(wanted.value_type).dictionary_encode()
            table = table.set_column(table.column_names.index(name), name, column.cast(wanted))
        return table


def to_pandas(frame: Any, needed: Sequence[Any] | None) -> tuple[Any, Library]:
    """Of another library's frame, only the ``needed`` columns are converted, if it has them all."""
    names = class_names(frame)
    with pandas() as pd:
        if isinstance(frame, (pd.Series, pd.DataFrame)):
            return frame.to_frame() if frame.ndim == 1 else frame, Library("pandas", {})
    if not names & FRAMES:
        advice = " Call collect() first." if "polars.LazyFrame" in names else ""
        raise TypeError(
            "Expected a DataFrame of pandas or polars, or an Arrow table, not a "
            f"{name_type(type(frame))}.{advice}"
        )
    pa = require("pyarrow", "Series.from_dataframe, for a polars frame,", SourceError)
    if names & _POLARS:
        library, frame = Library("polars", dict(frame.schema)), frame.to_arrow()
    else:
        library = Library("arrow", {field.name: field.type for field in frame.schema})
    if needed is not None and set(needed) <= set(library.types):
        frame = frame.select(list(dict.fromkeys(needed)))
    columns = []
    for column in frame.columns:
        # Unless it is ordered, as polars' Enum is, a dictionary has its values in the order in
        # which they were met, so its codes mean nothing.
        if pa.types.is_dictionary(column.type) and not column.type.ordered:
            column = column.cast(column.type.value_type)
        columns.append(column)
    return pa.table(columns, frame.schema.names).to_pandas(date_as_object=False), library
