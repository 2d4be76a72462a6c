"""Hooks for a library whose loop reads plain loaders, and so never calls its integration."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class LoopHooks(Protocol):
    """Each gets the loader's ``Handle``."""

    def before_pass(self, handle: Any) -> Any:
        """The consumer of a pass that the library is opening, or else None."""

    def set_epoch(self, handle: Any, told: int) -> None:
        """In place of ``loader.sampler.set_epoch``."""


# An integration adds a function, which gives its hooks once the program uses its library.
registered: list[Callable[[], LoopHooks | None]] = []


def loop_hooks() -> LoopHooks | None:
    return next(filter(None, (find() for find in registered)), None)
