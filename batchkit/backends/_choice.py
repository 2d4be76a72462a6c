"""Which backend is in force."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Generator
from contextvars import ContextVar, Token
from typing import Any, TypeVar, cast

from batchkit._core._errors import BackendError
from batchkit._core._tensors import add_framework

from ._batcher import Batcher
from ._registry import make_backend

_F = TypeVar("_F", bound=Callable[..., Any])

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


def use_backend(backend: str | Batcher, *, device: Any = None) -> _Scope:
    """Use a backend inside a ``with`` block or a decorated function, in this thread or task."""
    if not isinstance(backend, Batcher) and inspect.isfunction(backend):
        raise TypeError("use_backend needs a backend. Write @bk.use_backend('torch').")
    return _Scope(backend, device)


class _Scope:
    def __init__(self, backend: str | Batcher, device: Any) -> None:
        self._choice = backend, device
        self._tokens: list[Token[Batcher | None]] = []

    def __enter__(self) -> Batcher:
        batcher = resolve(*self._choice)
        self._tokens.append(in_context.set(batcher))
        return batcher

    def __exit__(self, *exception: object) -> None:
        in_context.reset(self._tokens.pop())

    def __call__(self, function: _F) -> _F:
        # The bodies of coroutines and generators run after the call has returned.
        def plain(*args: Any, **kwargs: Any) -> Any:
            with _Scope(*self._choice):
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with _Scope(*self._choice):
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from _stepped(function(*args, **kwargs), resolve(*self._choice)))

        if inspect.isasyncgenfunction(function):
            raise TypeError(
                "use_backend cannot decorate an asynchronous generator.\n"
                "Pass backend= to the calls in it."
            )
        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        return cast(_F, functools.wraps(function)(wrapper))


def _stepped(body: Generator[Any, Any, Any], batcher: Batcher) -> Generator[Any, Any, Any]:
    """``body``, with a backend of its own that its consumer never sees."""
    inside: Batcher | None = batcher
    resume: Callable[[Any], Any] = body.send
    given: Any = None
    while True:
        outside = in_context.set(inside)
        try:
            item = resume(given)
        except StopIteration as stop:
            return stop.value
        finally:
            inside = in_context.get()
            in_context.reset(outside)
        try:
            resume, given = body.send, (yield item)
        except BaseException as error:
            resume, given = body.throw, error
