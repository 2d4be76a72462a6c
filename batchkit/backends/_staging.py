"""Sends the arrays of a batch to a torch device in one transfer, on a thread of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from batchkit._core._dtypes import native
from batchkit._core._tensors import Array
from batchkit._memory._arena import ALIGNMENT

# An array, and the torch dtype that it is to have.
Field = tuple[Array, Any]


class Link(Protocol):
    """All that is particular to a device. Its work is queued, and may run much later."""

    def pinned(self, size: int) -> Any:
        """A uint8 tensor on the host, which is not reused while a transfer still reads it."""

    def transfer(self, host: Any, split: Callable[[Any], list[Any]]) -> Callable[[], list[Any]]:
        """Queue a copy of ``host`` to the device, and ``split`` on that copy.

        The result gives the tensors, safe to use in whatever its caller queues afterwards.
        """

    def mark(self) -> Callable[[], object]:
        """A function that waits until the device has done what the caller has queued so far."""


class Sender:
    """Keeps the order of the batches, and keeps the host from running far ahead of the device."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._thread = ThreadPoolExecutor(1, "batchkit-device")
        self._caught_up: Callable[[], object] = _at_once

    def send_now(self, fields: Sequence[Field]) -> list[Any]:
        """The fields as tensors on the device. The calling thread does the work."""
        return self._start(fields, _at_once)()

    def send(self, fields: Sequence[Field]) -> Callable[[], list[Any]]:
        """Begin ``send_now`` in the background. The result finishes it, or raises its error.

        The transfer waits until the device has done what was queued when the last batch was
        received. Otherwise a slow device would hold every batch that the host had got to.
        """
        try:
            started = self._thread.submit(self._start, fields, self._caught_up)
        except RuntimeError:  # No thread can be started, or the main thread has ended.
            return lambda: self.send_now(fields)

        def receive() -> list[Any]:
            arrive = started.result()
            self._caught_up = self._link.mark()
            return arrive()

        return receive

    def _start(
        self, fields: Sequence[Field], caught_up: Callable[[], object]
    ) -> Callable[[], list[Any]]:
        if not fields:
            return list
        sizes = [array.nbytes + -array.nbytes % ALIGNMENT for array, _ in fields]
        *offsets, size = itertools.accumulate(sizes, initial=0)
        host = self._link.pinned(max(size, ALIGNMENT))
        memory = host.numpy()
        for (array, _), offset in zip(fields, offsets):
            # numpy copies on this thread alone, where torch would take every core.
            np.ndarray(array.shape, native(array.dtype), memory, offset)[...] = array

        def split(buffer: Any) -> list[Any]:
            views = [
                buffer[offset : offset + array.nbytes].view(dtype).view(array.shape)
                for (array, dtype), offset in zip(fields, offsets)
            ]
            # As views, labels that the user keeps would hold their images on the device, a change
            # to one field would upset autograd about the others, and torch.save would refuse them.
            return [view.clone() for view in views]

        caught_up()
        return self._link.transfer(host, split)


def _at_once() -> None:
    pass
