"""Sending each batch to its device a step before it is wanted.

This happens below the pass, which alone moves the position, so a state never counts that batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from batchkit.backends._batcher import Batcher

from ._feed import Deliveries, Delivery


class _Sent:
    """A delivery's ``make``, which has already run."""

    def __init__(self, make: Callable[[], Any], batcher: Batcher) -> None:
        self._target = type(batcher), batcher.device
        self._error: Exception | None = None
        self._receive: Callable[[], Any] | None = None
        try:
            self._tree = make()
        except Exception as error:
            self._error = error
            return
        # If this fails, the copy is tried again at its own step, and fails there.
        with contextlib.suppress(Exception):
            self._receive = batcher._send(self._tree)

    def __call__(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._tree

    def to(self, batcher: Batcher) -> Any:
        # An endless reading outlives its pass, and the next pass may have another backend.
        if self._receive is None or self._target != (type(batcher), batcher.device):
            return self()
        return self._receive()


def made_for(make: Callable[[], Any], batcher: Batcher) -> Any:
    """A delivery's arrays, or its tensors if they were sent ahead."""
    return make.to(batcher) if type(make) is _Sent else make()


def one_ahead(deliveries: Deliveries, batcher: Batcher) -> Deliveries:
    """The same deliveries and errors in the same order, each sent before the last is given."""
    held: list[Delivery] = []
    with contextlib.closing(deliveries):
        try:
            for delivery in deliveries:
                if delivery.make is not None and delivery.error is None:
                    delivery = delivery._replace(make=_Sent(delivery.make, batcher))
                held.append(delivery)
                if len(held) == 2:
                    yield held.pop(0)
        except Exception:
            yield from held
            raise
        yield from held
