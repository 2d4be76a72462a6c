"""Slots that are registered with a device, so that it can read a batch where that was written.

A slot is registered once, when a batch in it is first sent. It stays so until it is unmapped, or
until all who have sent from it are done. Whoever sends must hold the lease until the copy has
ended, which keeps the slot from being written, unregistered or unmapped meanwhile.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from batchkit._core._per_process import PerProcess
from batchkit._core._tensors import Array

# Fewer bytes than this are copied sooner than a device can be asked whether it has read them.
WORTH_PINNING = 1 << 18


class _Pin(NamedTuple):
    size: int
    unregister: Callable[[int], object]
    users: set[Pins]


pinned: dict[int, _Pin] = {}  # By the address of the slot.
_guard = PerProcess()  # The collector may end a slot or a user at any time, on any thread.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pinned.clear)  # A child cannot use its parent's device.


@functools.cache
def _budget() -> int:
    """Registered pages cannot be swapped out, and a machine may well have eight ranks."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16


def _slot_of(array: Array) -> Any:
    """The mapping that the array's lease is on, or None."""
    mapping = getattr(getattr(array.base, "base", None), "obj", None)
    return mapping if isinstance(mapping, ctypes.Array) and hasattr(mapping, "lent") else None


def is_pinned(array: Array) -> bool:
    return (slot := _slot_of(array)) is not None and ctypes.addressof(slot) in pinned


def unpin(start: int) -> None:
    if start in pinned:
        with _guard.lock:
            if (pin := pinned.pop(start, None)) is not None:
                pin.unregister(start)


class Pins:
    """The slots that one sender has had registered. ``register`` says whether it has worked."""

    def __init__(
        self, register: Callable[[int, int], bool], unregister: Callable[[int], object]
    ) -> None:
        self._register, self._unregister = register, unregister
        self._refused = False

    def cover(self, array: Array) -> bool:
        """Whether the device can read this array in place, from now until ``release``."""
        if (slot := _slot_of(array)) is None:
            return False
        start, needed = ctypes.addressof(slot), slot.lent
        with _guard.lock:
            if (pin := pinned.get(start)) is not None and pin.size >= needed:
                pin.users.add(self)
                if start in pinned:  # The collector may have ended its last user just before.
                    return True
            # What is too short served an earlier lease, and so no copy still reads it.
            unpin(start)
            size = min(needed + needed // 4, len(slot))  # Padded batches vary in size.
            if self._refused or size + sum(p.size for p in pinned.copy().values()) > _budget():
                return False
            pinned[start] = _Pin(size, self._unregister, {self})
            try:
                self._refused = not self._register(start, size)
            except BaseException:
                # Ctrl-C may come when it has worked. If that were forgotten, the device would read
                # these pages in place of whatever is mapped at their address next.
                unpin(start)
                raise
            if self._refused:
                del pinned[start]
            return not self._refused

    def release(self) -> None:
        """To be called once none of this sender's copies is under way."""
        with _guard.lock:
            for start, pin in pinned.copy().items():
                pin.users.discard(self)
                if not pin.users:
                    unpin(start)
