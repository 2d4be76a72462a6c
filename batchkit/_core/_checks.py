"""Checks of the arguments that users pass."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._batch import Batch
from ._errors import SourceError


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """``value`` as a Python int, or an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def true_or_false(name: str, value: Any) -> bool:
    """``value`` as a Python bool. Text such as "no" is refused, since it would count as True."""
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def mixing_weights(weights: Iterable[float], count: int, what: str) -> list[float]:
    """One weight for each of ``count`` things, whose plural is ``what``."""
    if isinstance(weights, (str, Mapping)) or not isinstance(weights, Iterable):
        raise TypeError(
            f"weights must be a list of numbers, in the order of the {what}: {weights!r}."
        )
    given = [float(weight) for weight in weights]
    if len(given) != count:
        raise ValueError(f"there are {count} {what} but {len(given)} weights.")
    if not (all(0 <= weight < math.inf for weight in given) and any(given)):
        raise ValueError(f"weights must be finite, not negative and not all 0: {given}.")
    return given


def row_numbers(name: str, values: Any, length: int) -> NDArray[np.int64]:
    """A copy of ``values`` as int64, each a row of a source of ``length`` rows."""
    if isinstance(values, Batch):
        raise SourceError(f"{name} must be row numbers, not a batch.\nPass batch.indices.")
    rows = np.asarray(values)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise SourceError(f"{name} must be row numbers, not {values!r:.200}.")
    numbers = rows.astype(np.int64)
    unsigned = numbers.view(np.uint64)  # One quick search then finds the negative rows too.
    if rows.size and unsigned.item(unsigned.argmax()) >= length:
        wrong = rows[(rows < 0) | (rows >= length)][0]
        raise SourceError(
            f"row {wrong} is among {name}, but the source has {length} rows.\n"
            "Rows are numbered from 0."
        )
    return numbers
