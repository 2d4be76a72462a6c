"""What kind of source an object is."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from batchkit._core._errors import SourceError, name_type
from batchkit._core._tree import class_names

from ._chunked import holds_zarr
from ._parts import PLAIN
from ._reader import is_built_in
from ._streams._stream_copies import is_iterable_dataset
from ._tables._columns import PolarsColumns, as_columns, refuse_sparse
from ._tables._huggingface import HuggingFace


def by_number(dataset: Any, *, only_collated: bool = False) -> Any:
    """``dataset`` as something to read by row number, or None if it is a stream.

    ``only_collated`` says that no code of the user's will see its rows.
    """
    if type(dataset) in PLAIN or is_built_in(dataset):
        return dataset
    if isinstance(dataset, (str, bytes, os.PathLike)):
        raise SourceError(
            f"{dataset!r:.200} is a path or a text, not a source of rows.\n"
            "To read files, pass bk.sources.JsonLines(path), or Arrow, Tar or Folder likewise."
        )
    if is_iterable_dataset(dataset):
        return None
    names = class_names(dataset)
    if names & {"datasets.DatasetDict", "datasets.IterableDatasetDict"}:
        raise SourceError(
            f"the source has the splits {list(dataset)}.\nPass one, as in dataset['train']."
        )
    if type(dataset).__name__ == "Dataset" and type(dataset).__module__ == "datasets.arrow_dataset":
        return HuggingFace(dataset)
    if "polars.LazyFrame" in names:
        raise SourceError("a polars LazyFrame has no rows yet.\nPass frame.collect().")
    if only_collated and "polars.DataFrame" in names:
        return PolarsColumns(dataset)
    if type(dataset).__name__ == "Group" and type(dataset).__module__ == "zarr.core.group":
        raise SourceError(
            "a zarr group is not a source of rows.\n"
            "Pass its arrays by name, as in {'x': group['x'], 'y': group['train/y']}."
        )
    if holds_zarr(dataset):
        from ._chunked._bare import zarr_source

        return zarr_source(dataset)
    refuse_sparse(dataset, "the source")
    columns = as_columns(dataset)
    if columns is not None:
        return columns
    if hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__"):
        return dataset
    if isinstance(dataset, Iterable):
        return None
    raise SourceError(
        f"a {name_type(type(dataset))} is not a source of rows.\nPass columns, an object with "
        "__len__ and __getitem__, or an iterable."
    )


def never_a_stream(dataset: Any, who: str, mend: str) -> Any:
    """``dataset`` by row number, for ``who``, which cannot read a stream."""
    source = by_number(dataset)
    if source is None:
        raise SourceError(
            f"{who} needs rows by number, and a {name_type(type(dataset))} is a stream.\n{mend}"
        )
    return source
