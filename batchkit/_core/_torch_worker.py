"""Answering torch's ``get_worker_info()``, for code that was written for its DataLoader."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

# torch keeps one answer for the whole process, so threads must take turns.
_turn = threading.RLock()


def _new_turn() -> None:
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_turn)


@contextlib.contextmanager
def as_torch_worker(number: int, count: int, seed: int, dataset: object) -> Iterator[None]:
    """Inside ``with``, ``get_worker_info()`` gives these. It does not import torch."""
    module = sys.modules.get("torch.utils.data._utils.worker")
    if module is None:
        yield
        return
    names = vars(module)
    with _turn:
        before = names["_worker_info"]
        names["_worker_info"] = module.WorkerInfo(
            id=number, num_workers=count, seed=seed, dataset=dataset
        )
        try:
            yield
        finally:
            names["_worker_info"] = before
