"""The embedding that needs no model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._tensors import Array

from ._corpus import code_points, token_ids
from ._embedding import listed

# Saved indexes hold vectors made with these, so a change needs a new version of their format.
_LONGEST = 3
_ODD = np.uint64(0x9E3779B97F4A7C15)
_ONE, _HALF = np.uint64(1), np.uint64(32)


@dataclass(frozen=True)
class NgramEncoder:
    """Embeds a chunk by its runs of one to three characters or token ids, hashed to ``dim``.

    Chunks are near each other when they share wording, whatever they mean. The vectors have unit
    length, and are the same on every machine.
    """

    dim: int = 128

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", whole_number("dim", self.dim, 1))

    def __call__(self, chunks: Sequence[Any]) -> Array:
        """A float32 row for each chunk, which is a string or a row of token ids."""
        chunks = listed(chunks)
        if all(isinstance(chunk, str) for chunk in chunks):
            items = code_points("".join(chunks)).astype(np.uint64)
        else:
            items = _joined(chunks).astype(np.uint64)
        rows = np.repeat(np.arange(len(chunks)), list(map(len, chunks)))
        sums = np.zeros(len(chunks) * self.dim)
        hashes = np.zeros_like(items)
        for extra in range(min(_LONGEST, len(items))):
            count = len(items) - extra
            hashes = _mixed(hashes[:count] + items[extra:] + _ONE)
            inside = rows[:count] == rows[extra:]
            found = hashes[inside]
            columns = ((found >> _HALF) % np.uint64(self.dim)).astype(np.int64)
            # With signs, runs that share a column cancel on average instead of adding up.
            np.add.at(sums, rows[:count][inside] * self.dim + columns, 1.0 - 2.0 * (found & _ONE))
        vectors = sums.astype(np.float32).reshape(len(chunks), self.dim)
        vectors /= np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1)[:, None]
        return vectors


def _joined(chunks: list[Any]) -> Array:
    if any(isinstance(chunk, str) or np.ndim(chunk) != 1 for chunk in chunks):
        raise TypeError("chunks must be a list of strings, or a list of rows of token ids.")
    joined = np.concatenate(chunks)
    if joined.dtype.kind == "f":  # Also what an empty list, or int64 beside uint64, gives.
        joined = np.concatenate([token_ids("a chunk", chunk).astype(np.int64) for chunk in chunks])
    return token_ids("a chunk", joined)


def _mixed(values: Array) -> Array:
    for _ in range(2):
        values = values * _ODD
        values ^= values >> _HALF
    return values
