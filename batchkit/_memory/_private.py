"""Reused buffers for batches that are collated in the process that consumes them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._tensors import Array

from ._arena import Arena, aligned, round_up, view
from ._lease import Leases

# malloc reuses smaller blocks by itself; larger ones it maps anew, at a page fault for each 4 kB.
_WORTH_REUSING = 1 << 16
_MAX_IDLE = 32
# After this many fields in a row that are far smaller than the largest buffer, all buffers go.
_PATIENCE = 512


class Buffers(Arena):
    """Lends each large field a buffer of its own, and takes it back when the field has gone."""

    def __init__(self) -> None:
        self._leases = Leases()
        self._idle: dict[int, list[memoryview]] = {}
        self._largest = self._unneeded = 0

    def release(self) -> None:
        self._idle, self._largest, self._unneeded = {}, 0, 0

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < self._largest >> 3:
            self._unneeded += 1
            if self._unneeded > _PATIENCE:
                self.release()
        else:
            self._unneeded = 0
        if nbytes < _WORTH_REUSING or dtype.hasobject or self._leases.exhausted():
            return super().empty(shape, dtype)
        # Four sizes to each doubling, so that padded batches of like length share buffers.
        size = round_up(nbytes, 1 << (nbytes.bit_length() - 3))
        if size not in self._idle and len(self._idle) >= _MAX_IDLE:
            self._idle = {}
        self._largest = max(self._largest, size)
        idle = self._idle.setdefault(size, [])
        try:
            buffer = idle.pop()
        except IndexError:
            buffer = aligned((size,), np.dtype(np.uint8)).data
        base = self._leases.lend(buffer, lambda forked: idle.append(buffer))
        return view(shape, dtype, base, 0)
