"""The last stage of a batch's way, from the host to a device."""

from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from batchkit._core._subclasses import remember, subclasses
from batchkit._core._tree import map_leaves
from batchkit._memory._arena import HEAP
from batchkit._memory._pins import is_pinned

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_T = TypeVar("_T")


class Stage(ABC):
    """Takes the batches of one reading to one device. It ends when nothing refers to it."""

    depth = 0  # How many more batches should be under way, if they are like the last one sent.
    pins = False  # Whether it would have the device read shared memory in place.

    @abstractmethod
    def send(self, tree: Any) -> Callable[[], Any]:
        """Begin what the batcher's ``_wrap`` does. The result finishes it, and may be dropped."""


def in_background(work: Callable[[], _T]) -> Callable[[], _T]:
    """Begin ``work`` after all that was begun before. The result waits for it."""
    try:
        return _thread(os.getpid()).submit(work).result
    except RuntimeError:  # No thread can be started, or the main thread has ended.
        return work


@functools.cache
def _thread(process: int) -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1, "batchkit-device")


def unpinned(tree: Any) -> Any:
    """The tree, with copies of the arrays that lie in a registered slot.

    For code that holds no lease. A copy from ordinary memory to a device has read its source when
    the call returns, but one from such a slot may not have begun.
    """
    found = False

    def leaf(value: Any, path: str) -> Any:
        nonlocal found
        if type(value) is not np.ndarray or not is_pinned(value):
            return value
        found = True
        return remember(HEAP.copy(value), subclasses.get(id(value)))

    copied = map_leaves(leaf, tree)
    return copied if found else tree
