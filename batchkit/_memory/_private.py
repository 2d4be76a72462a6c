"""Reused buffers for batches that are collated in the process that consumes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, is_numeric
from batchkit._core._tensors import Array

from ._arena import Arena, aligned, round_up, view
from ._lease import Leases
from ._pins import WORTH_PINNING
from ._shared import anonymous_file
from ._slots import map_slot

# malloc reuses smaller blocks by itself; larger ones it maps anew, at a page fault for each 4 kB.
_WORTH_REUSING = 1 << 16
_MAX_IDLE = 32
_MAX_SLOTS = 256  # The user keeps no batch that goes to a device, but threads may be far ahead.
# After this many fields in a row that are far smaller than the largest buffer, all buffers go.
_PATIENCE = 512


class Buffers(Arena):
    """Lends each large field a buffer of its own, and takes it back when the field has gone."""

    def __init__(self) -> None:
        self._leases = Leases()
        self._slot_leases = Leases(_MAX_SLOTS)
        self._idle: dict[tuple[int, bool], list[Any]] = {}  # By size, and whether they are slots.
        self._largest = self._unneeded = 0

    def release(self) -> None:
        before, self._idle, self._largest, self._unneeded = self._idle, {}, 0, 0
        for idle in list(before.values()):
            idle.clear()  # A lease that is still out refers to its list.

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < self._largest >> 3:
            self._unneeded += 1
            if self._unneeded > _PATIENCE:
                self.release()
        else:
            self._unneeded = 0
        if dtype.hasobject or not nbytes:
            return super().empty(shape, dtype)
        if nbytes < _WORTH_REUSING:
            return aligned(shape, dtype)
        is_slot = self.pinnable and nbytes >= WORTH_PINNING and is_numeric(dtype)
        if (self._slot_leases if is_slot else self._leases).exhausted():
            return super().empty(shape, dtype)
        # Four sizes to each doubling, so that padded batches of like length share buffers.
        size = round_up(nbytes, 1 << (nbytes.bit_length() - 3))
        if (size, is_slot) not in self._idle and len(self._idle) >= _MAX_IDLE:
            self._idle = {}
        self._largest = max(self._largest, size)
        idle = self._idle.setdefault((size, is_slot), [])
        try:
            buffer = idle.pop()
        except IndexError:
            buffer = None
        if is_slot:
            try:
                base = self._lend_slot(buffer or map_slot(anonymous_file(), size), idle)
            except OSError:
                return super().empty(shape, dtype)
        else:
            buffer = buffer or aligned((size,), np.dtype(np.uint8)).data
            base = self._leases.lend(buffer, lambda forked: idle.append(buffer))
        return view(shape, dtype, base, 0)

    def _lend_slot(self, mapping: Any, idle: list[Any]) -> Array:
        """Private pages will not do: after a fork, a device might go on reading the child's."""

        def returned(forked: bool) -> None:
            mapping.lent = 0
            if not forked:
                idle.append(mapping)

        mapping.lent = len(mapping)
        return self._slot_leases.lend(memoryview(mapping).cast("B"), returned)
