"""Hive partitions: columns whose values are in the names of folders, such as ``year=2031``."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def partitions_of(path: str) -> dict[str, str | None]:
    """The values in folder names such as ``year=2031``."""
    folders = path.split("/")[:-1]
    if path.lower().startswith(("http://", "https://")):
        folders = list(map(unquote, folders))  # A URL escapes the folder's name once more.
    pairs = (folder.partition("=") for folder in folders)
    return {
        unquote(key): None if value == _NO_VALUE else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def partition_column(name: str, paths: Sequence[str]) -> Array:
    """Each file's value: int64 if all are plain integers, else text. A missing one is None."""
    values: list[Any] = []
    for path in paths:
        found = partitions_of(path)
        if name not in found:
            raise SourceError(
                f"{path} has no column {name!r}, and is in no folder named {name}=<value>, as "
                "other files are.\nMove it into such a folder, or name the other columns in "
                "columns=."
            )
        values.append(found[name])
    texts = {value for value in values if value is not None}
    if all(_PLAIN_INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 for text in texts):
        values = [None if value is None else np.int64(value) for value in values]
        if None not in values:
            return np.array(values, np.int64)
    return np.fromiter(values, object, len(values))


def partition_names(given: Sequence[str], paths: Sequence[str]) -> list[str]:
    """``given`` are the absolute paths that the user wrote.

    A folder that they spell is no column if all of them do, or if some files have none of its kind.
    """
    spelled = [partitions_of(f"{entry}/").items() for entry in given]
    shared = set(spelled[0]).intersection(*spelled[1:])
    folders = [partitions_of(f"{one}/") for one in dict.fromkeys(map(os.path.dirname, paths))]
    in_all = set(folders[0]).intersection(*folders[1:])
    shared |= {pair for some in spelled for pair in some if pair[0] not in in_all}
    pairs = (pair for folder in folders for pair in folder.items())
    return list(dict.fromkeys(name for name, value in pairs if (name, value) not in shared))
