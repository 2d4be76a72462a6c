"""Answering torch's ``get_worker_info()``, for code that was written for its DataLoader."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._errors import BackendError
from ._per_process import PerProcess

# torch keeps one answer for the whole process, so threads must take turns.
_turn = PerProcess()


def as_torch_worker(
    number: int, count: int, seed: int, dataset: object, asked: set[str] | None = None
) -> contextlib.AbstractContextManager[None]:
    """Inside ``with``, ``get_worker_info()`` gives these. It does not import torch.

    ``asked`` gets the name of each field of the answer that is read.
    """

    def info(kind: Any) -> Any:
        kind = kind if asked is None else _noting(kind)
        made = kind(id=number, num_workers=count, seed=seed, dataset=dataset)
        if asked is not None:
            object.__setattr__(made, "_asked", asked)
        return made

    return _answering(info)


def as_no_torch_worker() -> contextlib.AbstractContextManager[None]:
    return _answering(lambda kind: None)


@contextlib.contextmanager
def _answering(info: Callable[[Any], Any]) -> Iterator[None]:
    if not hasattr(sys.modules.get("torch.utils.data"), "get_worker_info"):
        yield
        return
    names = getattr(sys.modules.get("torch.utils.data._utils.worker"), "__dict__", {})
    if not names.keys() >= {"_worker_info", "WorkerInfo"}:
        raise BackendError(
            "this version of torch cannot be told which worker is asking, so a dataset that splits "
            "itself would repeat rows.\nInstall torch 2.13, or upgrade batchkit."
        )
    with _turn.lock:
        before = names["_worker_info"]
        names["_worker_info"] = info(names["WorkerInfo"])
        try:
            yield
        finally:
            names["_worker_info"] = before


@functools.cache
def _noting(kind: Any) -> Any:
    def read(info: Any, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            object.__getattribute__(info, "_asked").add(name)
        return object.__getattribute__(info, name)

    return type(kind.__name__, (kind,), {"__getattribute__": read})
