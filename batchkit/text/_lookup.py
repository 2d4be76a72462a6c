"""From ASCII text to words, and from words to ids, by the kernel or else by Python."""

from __future__ import annotations

import itertools
import re

import numpy as np
from numpy.typing import NDArray

from batchkit._core._kernels import has_kernel

ASCII_WORD = re.compile(r"\w+(?:'\w+)*|\S")


def look_up_in_python(ids: dict[str, int], pieces: list[str], unknown: int) -> NDArray[np.int64]:
    return np.fromiter(map(ids.get, pieces, itertools.repeat(unknown)), np.int64, len(pieces))


if has_kernel("text._kernel"):
    from ._kernel import ascii_words, look_up
else:
    ascii_words, look_up = ASCII_WORD.findall, look_up_in_python  # type: ignore[assignment]

__all__ = ["ASCII_WORD", "ascii_words", "look_up"]
