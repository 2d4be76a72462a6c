"""A Hugging Face ``Dataset``, read from its Arrow table where that gives the same values."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._collate._columns import Columns, Empty, Form, Taken
from batchkit._collate._rules import Rules, see_only_numbers
from batchkit._core._tensors import Array, as_numpy

from .._classes import Classes, classes_in_features
from .._identity._fingerprint import fingerprint
from .._reader import Internal, Reader
from .._renumbered import renumbered
from ._chunked_column import ChunkedColumn, cuts_of
from ._formatted_nulls import with_nulls
from ._frames import take_columns, take_samples
from ._stored_lists import StoredLists, stored_lists

# Under "numpy", the dtype of a row depends on whether it is read alone.
_FORMATS = None, "torch"
# The table, and the makings of `dataset.format`, which is too slow to ask of many for each batch.
_state_of = operator.attrgetter(
    "_data", "_format_type", "_format_kwargs", "_format_columns", "_output_all_columns"
)


class HuggingFace(Internal):
    """The dataset's format can be changed in place, so it is looked at again for each batch."""

    runs_user_code = True  # set_transform may be called at any time.
    columns_run_user_code = False

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.length = dataset, len(dataset)
        self._table: _Table | None = None
        self._lists: dict[tuple[Any, str | None], StoredLists | None] = {}
        self._plain_table()  # Before workers are forked, so that they share the row numbers.

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFace, (self.dataset,)

    def __repr__(self) -> str:
        return repr(self.dataset)

    def row(self, row: int) -> Any:
        return with_nulls(self.dataset, [row], [self.dataset[row]])[0]

    def rows(self, rows: Array) -> list[Any]:
        table = self._plain_table()
        if table is None or table.has_tensors:
            numbers = rows.tolist()
            return with_nulls(self.dataset, numbers, self.dataset.__getitems__(numbers))
        return take_samples(table.columns, table.stored(rows))

    def _plain_table(self) -> _Table | None:
        dataset, table = self.dataset, self._table
        form = dataset.format
        if form["type"] not in _FORMATS or form["format_kwargs"] or form["output_all_columns"]:
            return None
        if table is None or table.data is not dataset.data or table.format != form:
            table = self._table = _Table(dataset)
        return table if table.is_plain else None

    @property
    def gives_columns(self) -> bool:
        return self._plain_table() is not None

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        table = self._plain_table()
        if table is None or (table.has_tensors and not see_only_numbers(rules)):
            raise LookupError("the rows must be in the dataset's format, and are read as samples")
        if not table.has_tensors:
            return take_columns(table.columns, table.stored(rows), rules)
        taken = take_columns(table.columns, table.stored(rows), None)
        return dict(zip(taken, map(_as_numbers, taken.values(), table.forms)))

    def joined(self, readers: list[Reader]) -> Reader | None:
        parts = [one for one in readers if isinstance(one, HuggingFace)]
        tables = [table for part in parts if (table := part._plain_table())]
        if len(tables) < len(readers) or any(
            table.has_tensors or table.schema != tables[0].schema for table in tables
        ):
            return None
        whole = _Joined([part.dataset for part in parts], tables)
        lengths = [table.data.num_rows for table in tables]
        orders = [range(n) if t.order is None else t.order for n, t in zip(lengths, tables)]
        return renumbered(whole, lengths, orders)

    def lists(self, field: Any) -> StoredLists | None:
        dataset, form = self.dataset, self.dataset.format
        kind = form["type"]
        if kind not in (*_FORMATS, "numpy") or form["format_kwargs"]:
            return None
        if field not in form["columns"]:
            return None
        if (field, kind) not in self._lists:
            order = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
            if lists := stored_lists(dataset.data.column(field), order):
                lists.dtype = None if kind else np.dtype(np.int64)
            self._lists[field, kind] = lists
        return self._lists[field, kind]

    @property
    def label_names(self) -> Classes:
        dataset, form = self.dataset, self.dataset.format
        if form["type"] == "custom":  # The transform may well renumber them.
            return {}
        names = dataset.column_names if form["output_all_columns"] else form["columns"]
        return classes_in_features(
            {n: f for n, f in dataset.info.features.to_dict().items() if n in names}
        )

    def identity(self) -> str:
        return fingerprint(self.dataset)

    def made_of(self) -> tuple[list[str], Any] | None:
        return ([], self.dataset) if _holds_its_files(self.dataset) else None


class _Joined(Reader):
    """All stored rows of some datasets that have the same columns, and no format."""

    def __init__(self, datasets: list[Any], tables: list[_Table]) -> None:
        # The path to a transform's generator decides its seed, so there must be no second one.
        self._datasets = list(map(weakref.proxy, datasets))
        self._states = [(data, *copy.deepcopy(form)) for data, *form in map(_state_of, datasets)]
        batches = [batch for table in tables for batch in table.batches]
        self._columns = _columns_of(batches, tables[0].schema)

    def is_outdated(self) -> bool:
        return list(map(_state_of, self._datasets)) != self._states

    def rows(self, rows: Array) -> list[Any]:
        return take_samples(self._columns, rows)

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        return take_columns(self._columns, rows, rules)


def _holds_its_files(dataset: Any) -> bool:
    """Whether no picture or sound of a Hugging Face dataset is only the path of a file."""
    import pyarrow as pa
    from datasets.features.features import require_decoding

    return all(
        pa.types.is_struct(chunk.type)
        and chunk.type.get_field_index("bytes") >= 0
        and not chunk.field("bytes").null_count
        for name, feature in dataset.features.items()
        if require_decoding(feature, ignore_decode_attribute=True)
        for chunk in dataset.data.column(name).chunks
    )


class _Table:
    """A dataset's columns, as one format shows them."""

    def __init__(self, dataset: Any) -> None:
        from datasets.features.features import require_decoding

        self.data, self.format = dataset.data, copy.deepcopy(dataset.format)
        self.has_tensors = self.format["type"] is not None
        names = [name for name in dataset.column_names if name in self.format["columns"]]
        features = dataset.info.features  # `dataset.features` copies them all, each time.
        decoded = any(require_decoding(features[name]) for name in names)
        self.is_plain = bool(names and len(dataset)) and not decoded
        if not self.is_plain:
            return
        table = dataset.data.table.select(names)
        self.forms: list[Form] = []
        if self.has_tensors:
            forms = _forms_of_tensors(dataset, table.schema)
            self.is_plain, self.forms = forms is not None, forms or []
        self.batches = [batch for batch in table.to_batches() if batch.num_rows]
        self.schema, self.columns = table.schema, _columns_of(self.batches, table.schema)
        mapping = dataset._indices  # What shuffle, select and filter leave; it has no public name.
        self.order = None if mapping is None else mapping.column(0).to_numpy()

    def stored(self, rows: Array) -> Array:
        """The numbers of these rows in ``columns``."""
        return rows if self.order is None else self.order[rows].astype(np.int64)


def _columns_of(batches: list[Any], schema: Any) -> dict[str, ChunkedColumn]:
    cuts = cuts_of(batches)
    return {
        name: ChunkedColumn(_InEach(batches, number), kind, cuts, as_python=True)
        for number, (name, kind) in enumerate(zip(schema.names, schema.types))
    }


class _InEach(Sequence[Any]):
    """One column of some record batches. A large dataset has too many to take them all apart."""

    def __init__(self, batches: list[Any], column: int) -> None:
        self._batches, self._column = batches, column

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: Any) -> Any:
        return self._batches[number].column(self._column)


def _forms_of_tensors(dataset: Any, schema: Any) -> list[Form] | None:
    """For each column, the form that collates to the dtype which the format gives it, if all have.

    That dtype has changed between versions of datasets, so the dataset's first row is asked.
    """
    import pyarrow as pa

    forms: list[Form] = []
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    stored = [kind.value_type if isinstance(kind, lists) else kind for kind in schema.types]
    exact = pa.bool_(), pa.float32(), pa.int64()
    if not all(
        kind in exact or (pa.types.is_integer(kind) and kind.bit_width < 64) for kind in stored
    ):
        return None
    first = dataset[0]
    for name, kind in zip(schema.names, stored):
        given = getattr(as_numpy(first[name], name), "dtype", np.dtype(object))
        if given == kind.to_pandas_dtype():
            forms.append("numpy")
        elif given == np.int64 and pa.types.is_integer(kind):
            forms.append("python")
        else:
            return None
    return forms


def _as_numbers(column: Columns, form: Form) -> Taken:
    if type(column) is Taken:
        column.form = form
        first = column.parts[0 if column.which is None else column.which.item(0)]
        if type(first) is not tuple or column.measure() is not None:
            return column
    raise LookupError("what the format makes of gaps and empty lists is its own affair")
