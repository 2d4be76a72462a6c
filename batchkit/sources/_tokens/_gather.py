"""Cutting rows out of parts that lie end to end, by the kernel or else by numpy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

from ._ids import KINDS

NO_EOS = -1


class Table(NamedTuple):
    """Part ``i`` is ``lengths[i]`` tokens of dtype ``KINDS[kinds[i]]``, at byte ``offsets[i]``."""

    data: Array
    offsets: Array
    lengths: Array
    kinds: Array

    def __call__(self, number: int) -> Array:
        offset, length, kind = (column.item(number) for column in self[1:])
        if not (0 <= kind < len(KINDS) and length >= 0 and 0 <= offset <= len(self.data)):
            raise IndexError(f"part {number} lies outside the data")
        dtype = np.dtype(KINDS[kind])
        if length * dtype.itemsize > len(self.data) - offset:
            raise IndexError(f"part {number} lies outside the data")
        return self.data[offset : offset + length * dtype.itemsize].view(dtype)


class Chunks(NamedTuple):
    """Part ``i`` is row ``order[i]`` of lists in chunks, of which ``n`` begins at ``starts[n]``.

    ``pair(n)`` gives a chunk's values and offsets.
    """

    starts: Array
    order: Array | None
    pair: Callable[[int], tuple[Array, Array]]

    def __call__(self, number: int) -> Array:
        row = number if self.order is None else self.order.item(number)
        if not 0 <= row < self.starts.item(-1):
            raise IndexError(f"part {number} lies outside the data")
        chunk = int(self.starts.searchsorted(row, "right")) - 1
        values, offsets = self.pair(chunk)
        start, stop = offsets[row - self.starts.item(chunk) :][:2].tolist()
        if not 0 <= start <= stop <= len(values):
            raise IndexError(f"part {number} lies outside the data")
        return values[start:stop]


class Listed(NamedTuple):
    """``checked`` gives the parts. The kernel asks it only for those that are not plain to see:
    ``samples[i]``, or its ``field``, is an array of the length that was planned."""

    samples: list[Any]
    field: str
    checked: Callable[[int], Array]

    def __call__(self, number: int) -> Array:
        return self.checked(number)


# Gives a part's tokens by its number, as a contiguous array of one of the KINDS.
Parts: TypeAlias = Callable[[int], Array] | Table | Chunks | Listed


def with_numpy(
    begins: Array, parts: Parts, eos: int, rows: Array, inputs: Array, targets: Array | None
) -> None:
    """Fill ``inputs[i]`` from token ``rows[i] * length`` on, and ``targets[i]`` from the next.

    Part ``n`` begins at token ``begins[n]``, and ``eos`` follows it unless that is ``NO_EOS``. It
    may hold more tokens than lie before the next part, so that its last row needs no other part.
    """
    length = inputs.shape[1]

    @functools.cache
    def part(number: int) -> Array:
        tokens = parts(number)
        planned = begins.item(number + 1) - begins.item(number) - (eos != NO_EOS)
        if type(parts) is Chunks and len(tokens) != planned:
            raise IndexError(f"part {number} lies outside the data")
        return tokens

    window = np.empty(length + (targets is not None), np.int64)
    numbers = begins.searchsorted(rows * length, "right") - 1
    for at, (row, number) in enumerate(zip(rows.tolist(), numbers.tolist())):
        done = 0
        while done < len(window):
            local = row * length + done - begins.item(number)
            tokens = part(number)[local : local + len(window) - done]
            window[done : done + len(tokens)] = tokens
            done += len(tokens)
            if eos != NO_EOS and done < len(window):
                window[done] = eos
                done += 1
            number += 1
        inputs[at] = window[:length]
        if targets is not None:
            targets[at] = window[1:]


if has_kernel("sources._tokens._kernel"):
    from . import _kernel as _token_kernel

    gather = _token_kernel.gather
else:
    gather = with_numpy
