"""The calls to CUDA. None of them starts it before the first batch is sent."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from ._staging import Sender


def checked(device: Any) -> Any:
    """A CUDA device with its number, or a RuntimeError if there is no such device."""
    # device_count asks NVML where it can. is_available would start the driver, and spoil a fork.
    count = torch.cuda.device_count()
    number = device.index
    if number is None:
        # set_device starts CUDA, so until it has started the current device is the first.
        number = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if number >= count:
        raise RuntimeError(f"it sees {count} CUDA devices")
    return torch.device("cuda", number)


def sender(device: Any) -> Sender:
    return _sender(device, os.getpid())  # A forked child does not have its parent's thread.


@functools.cache
def _sender(device: Any, process: int) -> Sender:
    return Sender(_Link(device))


class _Link:
    """Transfers on a stream of their own, so that they run beside the model's kernels."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def pinned(self, size: int) -> Any:
        # A new thread's current device is the first, on which every rank would make a context.
        with torch.cuda.device(self._device):
            # torch's allocator does not hand a block out again before the copies from it end.
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def transfer(self, host: Any, split: Callable[[Any], list[Any]]) -> Callable[[], list[Any]]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            tensors = split(host.to(self._device, non_blocking=True))
            # Waiting for the whole stream would also wait for the batch after this one.
            copied = self._stream.record_event()

        def arrive() -> list[Any]:
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(copied)
            for tensor in tensors:
                # Or its memory could go to a later copy while the consumer's kernels still read it.
                tensor.record_stream(consumer)
            return tensors

        return arrive

    def mark(self) -> Callable[[], object]:
        event = torch.cuda.Event(blocking=True)  # The default spins while it waits.
        event.record(torch.cuda.current_stream(self._device))

        def wait() -> None:
            with torch.cuda.device(self._device):  # It runs on the same thread as `pinned`.
                event.synchronize()

        return wait
