"""Gathering torch tensors from ranks whose batches differ in size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def gather_rows(tensor: Any, gather: Callable[[Any], Any]) -> Any | None:
    """The rows of all ranks on one axis, or None if each has as many, so that ``gather`` will do.

    ``gather`` takes tensors of one shape, and stacks or joins them in the order of the ranks.
    """
    import torch

    if not tensor.ndim:
        return None
    counts = gather(torch.tensor([len(tensor)], device=tensor.device)).flatten().tolist()
    most, inner = max(counts), tensor.shape[1:]
    if min(counts) == most:
        return None
    padded = torch.cat([tensor, tensor.new_zeros(most - len(tensor), *inner)])
    parts = gather(padded).reshape(len(counts), most, *inner)
    return torch.cat([part[:count] for part, count in zip(parts, counts)])


def gather_unequal(gather: Callable[[Any], Any], tensors: Any) -> Any:
    """As accelerate's ``gather``, which aborts if the first axes differ."""
    from accelerate.utils import recursively_apply

    def rows(part: Any) -> Any:
        gathered = gather_rows(part, gather)
        return gather(part) if gathered is None else gathered

    return recursively_apply(rows, tensors, error_on_other_type=True)
