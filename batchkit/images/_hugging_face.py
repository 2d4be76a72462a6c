"""Hugging Face's ``Image`` columns, whose values are ``{"bytes": ..., "path": ...}``."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from ._picture import BadPicture


def undecoded(dataset: Any, field: Any, mode: str) -> Any:
    """``dataset`` with the files of its ``Image`` column ``field``, if that changes nothing else.

    Otherwise ``datasets`` decodes each whole picture as it reads the row, only to have it shrunk.
    """
    datasets = sys.modules.get("datasets")
    if type(dataset) is not getattr(datasets, "Dataset", None):
        return dataset
    assert datasets is not None
    feature = dataset.features.get(field)
    if (
        not (isinstance(feature, datasets.Image) and feature.decode)
        or feature.mode not in (None, mode)
        or dataset.format["type"] == "custom"  # The user's own function expects Pillow images.
        or any(map(_has_remote_files, dataset.data.column(field).chunks))
    ):
        return dataset
    return dataset.cast_column(field, dataclasses.replace(feature, decode=False))


def _has_remote_files(chunk: Any) -> bool:
    import pyarrow.compute as pc

    paths = chunk.field("path").filter(chunk.field("bytes").is_null())
    return bool(pc.any(pc.match_substring(paths, "://")).as_py())


def file_bytes(value: Mapping[str, Any]) -> Any:
    """The column holds each file's bytes, or only its path."""
    if value["bytes"] is not None or value["path"] is None:
        return value["bytes"]
    if "://" in value["path"]:
        raise BadPicture(
            "is not a local file.\nLet Hugging Face read it: cast the column to datasets.Image()."
        )
    with open(value["path"], "rb") as file:
        return file.read()
