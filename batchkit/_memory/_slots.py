"""The loader's end of the slots that one worker writes its results to."""

from __future__ import annotations

import os

from ._shared import map_shared

# Each costs the worker a descriptor. Further tasks get their arrays inside the message.
_MAX_SLOTS = 128


class SlotView:
    """One slot, as the loader's process sees it."""

    __slots__ = ("_idle", "memory", "number", "renew")

    def __init__(self, number: int, idle: list[SlotView]) -> None:
        self.number = number
        self.memory = memoryview(b"")
        self.renew = False  # Whether the worker must replace the memory before it writes again.
        self._idle: list[SlotView] | None = idle

    def attach(self, descriptor: int) -> None:
        """Map the slot's file, which is new or has grown, and close the descriptor."""
        try:
            self.memory = memoryview(map_shared(descriptor, os.fstat(descriptor).st_size)).cast("B")
        finally:
            os.close(descriptor)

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

    def take(self) -> SlotView | None:
        if self._idle:
            return self._idle.pop()  # The last one used is the likeliest to be in cache.
        if len(self._all) == _MAX_SLOTS:
            return None
        self._all.append(SlotView(len(self._all), self._idle))
        return self._all[-1]

    def close(self) -> None:
        for slot in self._all:
            slot.retire()
        self._all, self._idle = [], []
