"""All that decides a source's rows, for the sources of which that is known."""

from __future__ import annotations

from typing import Any

from batchkit._core._errors import name_type

from .._combined import Concat, Mix, Subset
from .._tables._columns import ColumnSource
from .._tables._huggingface import HuggingFace
from ._code import NoKey
from ._stamps import stamps


def contents_of(source: Any) -> Any:
    """For a key. Any other source may read anything, so only its rows can tell what they are."""
    kind = type(source)
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    if kind in (list, tuple, range) or name == "polars.DataFrame":
        return source
    if kind is ColumnSource and not source._runs_user_code():
        return name, source._tree, list(source._frameworks)
    if kind is HuggingFace and _holds_its_files(source.dataset):
        return name, source.dataset
    if kind in (Concat, Mix, Subset):
        return name, {**vars(source), "_parts": list(map(contents_of, source._parts))}
    if name == "torch.Subset":
        return name, contents_of(source.dataset), source.indices
    if name == "torch.ConcatDataset":
        return name, list(map(contents_of, source.datasets))
    if name.startswith("batchkit.") and hasattr(kind, "_made_of"):
        files, rest = source._made_of()
        return name, stamps(files), rest
    raise NoKey(f"only reading a {name_type(kind)} tells what its rows are")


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
