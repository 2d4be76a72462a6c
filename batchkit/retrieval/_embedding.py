"""Calling the function that embeds chunks, and checking what it gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from batchkit._core._errors import name_type
from batchkit._core._tensors import Array, as_numpy

Embed = Callable[[list[Any]], Any]

CHUNKS_PER_CALL = 1024


def listed(chunks: Iterable[Any]) -> list[Any]:
    if isinstance(chunks, str):
        raise TypeError("chunks must be a list, not one string. For one chunk, pass [chunk].")
    array = as_numpy(chunks, "chunks")
    return list(chunks if array is None else array)


def check_function(embed: Any) -> None:
    if isinstance(embed, type) or not callable(embed):
        raise TypeError(
            f"embed must be a function of a list of chunks, not {embed!r:.200}. "
            "For a Hugging Face model, pass bk.retrieval.HuggingFaceEncoder(name)."
        )


def embedded(embed: Embed, chunks: list[Any], dim: int | None) -> Array:
    """A float32 row for each chunk, ``dim`` wide if that is known. There is at least one chunk."""
    parts = []
    for at in range(0, len(chunks), CHUNKS_PER_CALL):
        # Copied at once, in case the function refills one buffer.
        parts.append(_one_call(embed, chunks[at : at + CHUNKS_PER_CALL], dim).copy())
        dim = parts[0].shape[1]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _one_call(embed: Embed, chunks: list[Any], dim: int | None) -> Array:
    given = embed(list(chunks))
    vectors = _as_float32(given)
    if (
        vectors is None
        or vectors.ndim != 2
        or not vectors.size
        or vectors.shape != (len(chunks), dim or vectors.shape[1])
    ):
        found = f"a {name_type(type(given))}" if vectors is None else f"shape {vectors.shape}"
        raise ValueError(
            f"embed gave {found} for {len(chunks)} chunks. It must give a row of numbers for "
            f"each: an array of shape ({len(chunks)}, {dim or 'dim'})."
        )
    # faiss finds nothing for a vector whose distances are not finite, and does not say so.
    bad = np.flatnonzero(~(np.einsum("ij,ij->i", vectors, vectors) < 1e37))
    if bad.size:
        raise ValueError(
            f"embed gave NaN, infinite or huge values for the chunk {chunks[bad[0]]!r:.200}. "
            "If it divides by a count or a norm, keep that above 0: whitespace may have no tokens."
        )
    return vectors


def _as_float32(given: Any) -> Array | None:
    array = as_numpy(given, "")
    if array is None and isinstance(given, (list, tuple)):
        given = [row if (found := as_numpy(row, "")) is None else found for row in given]
    try:
        array = np.asarray(given) if array is None else array
        if array.dtype.kind in "OSUc":
            return None
        with np.errstate(over="ignore"):
            return array.astype(np.float32, copy=False)
    except (TypeError, ValueError):
        return None
