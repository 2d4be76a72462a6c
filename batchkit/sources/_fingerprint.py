"""Telling one source from another, so that a saved state is not applied to the wrong rows."""

from __future__ import annotations

import contextvars
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from batchkit._core._errors import BatchkitError
from batchkit.serde._classes import ClassList
from batchkit.serde._wire import WireEncoder

from ._source import Source, class_names, own_fingerprint

_PROBES = 8
with_folders = contextvars.ContextVar("with_folders", default=False)


def digest(parts: Any) -> str:
    try:
        data = WireEncoder(ClassList(), allow_pickle=False).dumps(parts)
    except BatchkitError:
        data = b""  # Objects that serde does not know have no form that is the same in every run.
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def probes(length: int) -> Iterable[int]:
    return sorted({i * (length - 1) // (_PROBES - 1) for i in range(_PROBES)}) if length else ()


def fingerprint(source: Any) -> str:
    """By content where that can be had without running user code, and else by class."""
    if isinstance(source, Source):
        return own_fingerprint(source)
    if type(source) in (list, tuple, range):
        return digest([source[row] for row in probes(len(source))])
    names = class_names(source)
    if "datasets.Dataset" in names and len(source):
        # In this format nothing is decoded, and no transform runs.
        probed = source.with_format("arrow")[list(probes(len(source)))].to_pylist()
        return digest(probed if with_folders.get() else _without_folder(probed))
    if "torch.Subset" in names:
        rows = [int(source.indices[at]) for at in probes(len(source))]
        return digest([fingerprint(source.dataset), rows])
    if "torch.ConcatDataset" in names:
        return digest([[fingerprint(part), len(part)] for part in source.datasets])
    return type(source).__name__


def _without_folder(rows: list[Any]) -> list[Any]:
    """Rows whose pictures, sounds and the like are named from the folder that they share."""
    files = [file for file in _files_in(rows) if os.path.isabs(file["path"])]
    if files:
        folder = os.path.commonpath([os.path.dirname(file["path"]) for file in files])
        for file in files:
            file["path"] = os.path.relpath(file["path"], folder)
    return rows


def _files_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        if isinstance(value["path"], str):
            yield value
    elif isinstance(value, (dict, list)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _files_in(part)
