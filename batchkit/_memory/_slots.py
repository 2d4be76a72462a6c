"""The loader's end of the slots that one worker writes its results to.

A slot goes round: idle, taken for a task, lent to the user as a batch, and idle again once the last
view of that batch has died. The worker owns its file and grows it. If a fork may have kept a view,
the slot is marked ``renew``, and the worker takes fresh memory for it.
"""

from __future__ import annotations

import os
import time
import weakref
from typing import Any

from batchkit._core._tensors import Array

from ._lease import Leases
from ._shared import make_private, map_shared

# Each costs the worker a descriptor. Further tasks get their arrays inside the message.
_MAX_SLOTS = 128
_SMALL = 1 << 20  # A slot of this size is never too large.
# A slot goes when it has been idle for both of these, since each new page is a fault. Trims alone
# would pass too soon in a quick loop, and seconds alone whenever the loop pauses.
_IDLE_TRIMS, _IDLE_SECONDS = 8, 10.0
_EMPTY = memoryview(b"")

# Each mapping has the attribute `lent`: how many of its bytes are a delivered batch.
_mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _stop_sharing() -> None:
    """A forked child gets batches of its own, as it would of any other memory."""
    for mapping in list(_mappings.values()):
        make_private(mapping, mapping.lent)
    _mappings.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_sharing)


def map_slot(descriptor: int, size: int = 0) -> Any:
    """Map a slot's file, which is first given ``size`` if that is not 0. Close the descriptor."""
    try:
        if size:
            os.ftruncate(descriptor, size)
        mapping = map_shared(descriptor, size or os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)
    mapping.lent = 0
    _mappings[id(mapping)] = mapping
    return mapping


class SlotView:
    """One slot, as the loader's process sees it."""

    __slots__ = ("_idle", "_mapping", "idle_since", "idle_trims", "memory", "number", "renew")

    def __init__(self, number: int, idle: list[SlotView]) -> None:
        self.number = number
        self.memory = _EMPTY
        self.renew = False  # Whether the worker must replace the memory before it writes again.
        self.idle_trims = 0  # How many trims have found it idle since it was last taken.
        self.idle_since = 0.0  # The time of the first of those.
        self._mapping: Any = None
        self._idle: list[SlotView] | None = idle

    def attach(self, descriptor: int) -> None:
        """Map the slot's file, which is new or has grown, and close the descriptor."""
        self._mapping = map_slot(descriptor)
        self.memory = memoryview(self._mapping).cast("B")

    def detach(self) -> None:
        self.memory, self._mapping, self.renew = _EMPTY, None, True

    def lend(self, used: int, leases: Leases) -> Array:
        self._mapping.lent = used
        return leases.lend(self.memory[:used], self._returned)

    def _returned(self, forked: bool) -> None:
        self._mapping.lent = 0
        self.free(forked)

    def free(self, renew: bool) -> None:
        self.renew = renew
        if self._idle is not None:
            self._idle.append(self)

    def retire(self) -> None:
        self._idle = None  # Now the memory goes with the last ticket or array that needs it.


class Slots:
    def __init__(self) -> None:
        self._all: list[SlotView] = []
        self._idle: list[SlotView] = []
        self._too_large = float("inf")

    def take(self) -> SlotView | None:
        if self._idle:
            slot = self._idle.pop()  # The last one used is the likeliest to be in cache.
            slot.idle_trims = 0
            if len(slot.memory) > self._too_large:
                slot.detach()
            return slot
        if len(self._all) == _MAX_SLOTS:
            return None
        self._all.append(SlotView(len(self._all), self._idle))
        return self._all[-1]

    def trim(self, largest: int) -> list[int]:
        """Let go of memory that results of this size do not need. Give those slots' numbers."""
        self._too_large = 8 * largest + _SMALL
        dropped, now = [], time.monotonic()
        for slot in list(self._idle):
            if not slot.idle_trims:
                slot.idle_since = now
            slot.idle_trims += 1
            unneeded = slot.idle_trims > _IDLE_TRIMS and now - slot.idle_since > _IDLE_SECONDS
            size = len(slot.memory)
            if size > self._too_large or (size and unneeded):
                slot.detach()
                dropped.append(slot.number)
        return dropped

    def close(self) -> None:
        for slot in self._all:
            slot.retire()
        self._all, self._idle = [], []
