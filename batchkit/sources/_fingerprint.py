"""Telling one source from another, so that a saved state is not applied to the wrong rows."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

from batchkit._core._errors import BatchkitError
from batchkit.serde._classes import ClassList
from batchkit.serde._wire import WireEncoder

from ._source import Source, class_names, own_fingerprint

_PROBES = 8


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
        return digest(source.with_format("arrow")[list(probes(len(source)))].to_pylist())
    if "torch.Subset" in names:
        rows = [int(source.indices[at]) for at in probes(len(source))]
        return digest([fingerprint(source.dataset), rows])
    if "torch.ConcatDataset" in names:
        return digest([[fingerprint(part), len(part)] for part in source.datasets])
    return type(source).__name__
