"""The loop over a stream's rows. ``_pull_kernel.pyx`` compiles this very file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchkit._collate._snapshot import snapshot
from batchkit._core import _cython as cython
from batchkit._core import _pulse
from batchkit._core._errors import BatchkitError
from batchkit._random import _rng
from batchkit._random._global import this_thread
from batchkit.sources._rows._row_context import row_failure

# For a stream's rows: a list that gets a copy of each, or a function that must copy what it keeps.
Sink = list[Any] | Callable[[Any], object]

_END = object()
_SKIPPED_AT_ONCE = 4096


@cython.cclass
@dataclass(init=False, repr=False, eq=False)
class Pull:
    """One pass over a stream. Once ``ended``, ``error`` is what ended it, if anything did."""

    position: cython.longlong  # Of the first row that has not been read.
    ended: cython.bint
    error: BatchkitError | None
    setting: Any  # The stream's code runs inside `with setting`.
    _open: Callable[[], Iterator[Any]]
    _iterator: Any
    _key: tuple[int | str, ...]
    _suffix: str
    _noted: cython.longlong  # The position of the next row for `_note`.
    _drawn: cython.longlong  # That of the row whose generator is at hand.
    _generator: Any

    def __init__(
        self, opener: Callable[[], Iterator[Any]], key: tuple[int | str, ...], suffix: str
    ) -> None:
        self._open, self._key, self._suffix = opener, key, suffix
        self.position, self.ended, self._noted, self._drawn = 0, False, 0, -1
        self.error = self.setting = self._iterator = self._generator = None

    def _note(self, position: int, sample: Any) -> int:
        """Look at the first row, or at a later one, and say which to look at next."""
        raise NotImplementedError

    def feed(self, start: Any, stop: Any, wanted: range, add: Sink, absent: Any = None) -> Any:
        """Move on to ``stop``, and give ``add`` the rows from ``start`` that are ``wanted``.

        The result is the last row that was read, or else ``absent``.
        """
        last = absent
        while self.position < start and not self.ended:
            skipped = range(self.position, min(start, self.position + _SKIPPED_AT_ONCE))
            is_timed = _pulse.listener is not None or this_thread.in_pool  # Only a worker is.
            last = self._advance(skipped.stop, skipped if is_timed else range(0), _beat, last)
        return last if self.ended else self._advance(stop, wanted, add, last)

    def rng(self) -> np.random.Generator:
        if self._drawn != self.position:
            self._generator = None  # It is quicker to seed the last one anew.
            self._generator = _rng.generator(*self._key, "row", self.position, self.position)
            self._drawn = self.position
        generator: np.random.Generator = self._generator
        return generator

    @cython.cfunc
    def _advance(self, stop: cython.longlong, wanted: range, add: Any, last: Any) -> Any:
        due: cython.longlong = wanted.start if wanted else -1
        stride: cython.longlong = wanted.step
        copies: list[Any] | None = add if type(add) is list else None
        end, copy, current = _END, snapshot, _rng.current
        outer = current.provider
        with self.setting:
            try:
                current.provider = self.rng
                if self._iterator is None:
                    self._iterator = self._open()
                iterator = self._iterator
                while self.position < stop:
                    sample = next(iterator, end)
                    if sample is end:
                        self.ended = True
                        break
                    last = sample
                    if self.position == self._noted:
                        self._noted = self._note(self.position, sample)
                    if self.position == due:
                        if copies is None:
                            add(sample)
                        else:
                            copies.append(copy(sample))
                        due += stride
                    self.position += 1
            except Exception as error:
                doing = f"reading row {self.position}{self._suffix or ' of the stream'}"
                self.ended, self.error = True, row_failure(error, doing, self.position)
            finally:
                current.provider = outer
        if self.ended:
            self._iterator = self.setting = None
        return last


def _beat(sample: Any) -> None:
    _pulse.beat()
