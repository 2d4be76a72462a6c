"""Rows that lie in parts, end to end: chunks, files or whole sources."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

PLAIN = frozenset({list, tuple, range})  # These run no code of the user's when they are read.


def locate_with_numpy(starts: Array, rows: Array) -> tuple[Array, Array]:
    """Each row's part, and its place there. ``starts`` has each part's first row, and the end."""
    which = starts.searchsorted(rows, "right").astype(np.int64, copy=False) - 1
    return which, rows - starts[which]


def pick_by_python(parts: list[Any], which: Array | None, rows: Array) -> list[Any] | None:
    """``parts[which[i]][rows[i]]``, or None unless those parts are ``PLAIN``.

    ``which=None`` stands for the first part.
    """
    holders = parts[:1] * len(rows) if which is None else [parts[n] for n in which.tolist()]
    if not PLAIN.issuperset(map(type, holders)):
        return None
    return list(map(operator.getitem, holders, rows.tolist()))


def existing_with_numpy(rows: Sequence[int] | Array, length: int) -> Array | None:
    """``rows`` as int64, if they are plainly numbers from 0 to ``length - 1``."""
    numbers = np.asarray(rows)
    if numbers.dtype != np.int64 or numbers.ndim != 1 or not len(numbers):
        return None
    # Without a sign, a negative number is larger than any other. argmax is quicker than max.
    return numbers if 0 <= numbers.item(numbers.view(np.uint64).argmax()) < length else None


locate, pick, existing = locate_with_numpy, pick_by_python, existing_with_numpy
if has_kernel("sources._parts_kernel"):
    # The check for circles would take an import statement for one of the package `sources`.
    _kernel = importlib.import_module("batchkit.sources._parts_kernel")
    locate, pick, existing = _kernel.locate, _kernel.pick, _kernel.existing
