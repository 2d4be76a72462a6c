"""``blocks``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchkit._core._checks import whole_number
from batchkit.sources._tokens._ids import token_ids


def blocks(
    sequences: Iterable[Any], length: int, *, eos: int | None = None
) -> Iterator[NDArray[np.int64]]:
    """Join sequences of token ids, with ``eos`` after each, and cut them into arrays of ``length``.

    It is a generator for use inside a stream. An incomplete last array is left out.

    >>> from batchkit.text import blocks
    >>> [block.tolist() for block in blocks([[1, 2, 3], [4], [5, 6]], 3, eos=0)]
    [[1, 2, 3], [0, 4, 0], [5, 6, 0]]
    """
    # Outside the generator, so that a wrong argument fails at the call.
    ending = [] if eos is None else [np.array([whole_number("eos", eos)], np.int64)]
    return _cut(iter(sequences), whole_number("length", length, 1), ending)


def _cut(
    sequences: Iterator[Any], length: int, ending: list[NDArray[np.int64]]
) -> Iterator[NDArray[np.int64]]:
    block, filled = np.empty(length, np.int64), 0
    for number, sequence in enumerate(sequences):
        for ids in (token_ids(sequence, f"sequence {number}"), *ending):
            while len(ids) >= length - filled:
                block[filled:], ids = ids[: length - filled], ids[length - filled :]
                yield block
                block, filled = np.empty(length, np.int64), 0
            block[filled : filled + len(ids)] = ids
            filled += len(ids)
