"""Which backend is in force."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from batchkit._core._errors import BackendError
from batchkit._core._tensors import add_framework

from ._batcher import Batcher
from ._registry import make_backend

in_context: ContextVar[Batcher | None] = ContextVar("batchkit_backend", default=None)
_default: Batcher | None = None


def resolve(backend: str | Batcher | None, device: Any = None) -> Batcher:
    """The batcher that a ``backend`` and a ``device`` argument stand for."""
    if isinstance(backend, str):
        return make_backend(backend, device)
    if backend is None:
        backend = get_backend()
    elif not isinstance(backend, Batcher):
        raise BackendError(
            f"backend must be a name such as 'torch', or a Batcher instance, not {backend!r}."
        )
    add_framework(backend)
    return backend if device is None else backend._on(device)


def get_backend() -> Batcher:
    """The batcher in force.

    That is the innermost ``use_backend``, else ``set_backend``, else the environment variable
    ``BATCHKIT_BACKEND``, else numpy.
    """
    chosen = in_context.get() or _default
    if chosen is not None:
        return chosen
    name = os.environ.get("BATCHKIT_BACKEND", "").strip()
    try:
        return make_backend(name or "numpy")
    except BackendError as error:
        raise BackendError(f"BATCHKIT_BACKEND is {name!r}, but {error}") from error.__cause__


def set_backend(backend: str | Batcher | None) -> None:
    """Set the default backend of the process. None takes it back."""
    global _default
    _default = None if backend is None else resolve(backend)


@contextmanager
def use_backend(backend: str | Batcher, *, device: Any = None) -> Iterator[Batcher]:
    """Use a backend inside a ``with`` block or a decorated function, in this thread or task."""
    batcher = resolve(backend, device)
    token = in_context.set(batcher)
    try:
        yield batcher
    finally:
        in_context.reset(token)
