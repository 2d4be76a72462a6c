"""Telling one source from another, so that a saved state is not applied to the wrong rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from batchkit._core._tensors import owner
from batchkit._core._tree import class_names

from .._reader import reader_of
from .._source import Source
from ._survey import Survey, digest, surveying

PROBED_TOKENS = 16
_PROBES = 8
_OF_LIBRARIES = {"datasets.Dataset", "torch.Subset", "torch.ConcatDataset", "torch.TensorDataset"}


def probes(length: int) -> Iterable[int]:
    return sorted({i * (length - 1) // (_PROBES - 1) for i in range(_PROBES)}) if length else ()


def fingerprint(source: Any, survey: Survey | None = None) -> str:
    """By content where that can be had without running user code, and else by class.

    The survey is left knowing which sources can be told apart only by reading rows.
    """
    with surveying(survey) as survey:
        if isinstance(source, Source):
            return reader_of(source).identity()
        if type(source) in (list, tuple, range):
            return survey.sequence(source)
        names = class_names(source)
        library = type(source).__module__.partition(".")[0]
        if names & _OF_LIBRARIES and library not in ("datasets", "torch"):
            survey.other(source)  # A subclass may give other rows than those that it holds.
        if "datasets.Dataset" in names:
            return survey.dataset(source)
        if "polars.DataFrame" in names:
            return survey.frame(source)
        if "torch.Subset" in names:
            return digest([fingerprint(source.dataset), survey.torch_indices(source.indices)])
        if "torch.ConcatDataset" in names:
            return of_parts(source.datasets)
        if ("torch.TensorDataset" in names and library == "torch") or owner(source) is not None:
            return survey.tensors(source)
        return survey.other(source)


def of_parts(parts: Iterable[Any]) -> str:
    return digest([[fingerprint(part), len(part)] for part in parts])
