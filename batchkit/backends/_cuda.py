"""Copies to a CUDA device, through pinned memory and on a stream of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from batchkit._core._tree import map_leaves


@functools.cache
def _side_stream(device: Any) -> Any:
    import torch

    return torch.cuda.Stream(device)


def send(tree: Any, on_host: Callable[[Any, str], Any], device: Any) -> Callable[[], Any]:
    """Start copying the arrays of ``tree``, which ``on_host`` makes into CPU tensors.

    The result gives the tree of tensors, safe to use on the stream that is current at that call.
    """
    import torch

    stream, sent = _side_stream(device), []

    def start(value: Any, path: str) -> Any:
        tensor = on_host(value, path)
        if tensor is value:
            return value
        # pin_memory copies at once, so the slot is never read later. torch's allocator of pinned
        # memory does not hand a block out again before the copies from it have ended.
        sent.append(tensor.pin_memory().to(device, non_blocking=True))
        return sent[-1]

    with torch.cuda.device(device), torch.cuda.stream(stream):
        tensors = map_leaves(start, tree)
        # Waiting for the whole stream would also wait for the batch after this one.
        copied = stream.record_event() if sent else None

    def receive() -> Any:
        if copied is not None:
            consumer = torch.cuda.current_stream(device)
            consumer.wait_event(copied)
            for tensor in sent:
                # Or its memory could go to a later copy while the consumer's kernels still read it.
                tensor.record_stream(consumer)
        return tensors

    return receive
