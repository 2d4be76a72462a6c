"""Passes over a loader that can be taken back, for frameworks that look at a batch first."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._loader._loader import Loader
from batchkit._loader._pass import Pass
from batchkit._loader._progress import Point
from batchkit.backends._numpy import NumpyBatcher

from ._loaders import check_loader, length_of

Step = tuple[Array, Any]


class _Position(NamedTuple):
    at: Point
    upcoming: Point
    pinned: bool


class Passes:
    """Opens passes of ``(indices, batch of numpy arrays)``."""

    def __init__(self, loader: Loader) -> None:
        check_loader(loader, "as_dataset")
        self.loader = loader
        self._taken_back: Reading | None = None

    def open(self, keep: int = 0) -> Reading:
        """The next pass. Its first ``keep`` steps can be taken back without a second reading."""
        reading, self._taken_back = self._taken_back, None
        if reading is None or not reading.is_next():
            reading = Reading(self.loader)
        reading.keep = keep
        return reading

    def take_back(self, reading: Reading) -> None:
        self._taken_back = reading if reading.rewind() else None

    def peek(self) -> tuple[Any, int | None]:
        """The next pass's first batch, and its number of steps. The loader stays where it is."""
        reading = self.open(keep=1)
        try:
            _, batch = next(reading, (None, None))
        finally:
            self.take_back(reading)
        return batch, reading.steps

    def example(self) -> Any:
        """A batch to take shapes and dtypes from. The loader stays where it is."""
        progress = self.loader._runner.progress
        batch, steps = self.peek()
        if steps == 0 and progress.pinned and self.is_loaded():
            # set_epoch has asked for the rest of an epoch that was finished.
            progress.pinned = False
            try:
                batch, steps = self.peek()
            finally:
                progress.pinned = True
        if steps == 0:
            raise SourceError(
                "the loader's next pass has no batch to take shapes and dtypes from.\n"
                "Check that the source has rows, and with drop_last enough for one batch."
            )
        return batch

    def is_loaded(self) -> bool:
        """Whether the next pass goes on from a saved state, and so may be short or empty."""
        return self.loader._runner.progress.upcoming.step > 0


class Reading:
    """One pass. Steps are kept, not read again, since a stream may give each row only once."""

    def __init__(self, loader: Loader) -> None:
        self.keep = 0
        self.steps: int | None = 0  # Of this pass, once it has given one. None if unknown.
        self._loader = loader
        self._progress = loader._runner.progress
        self._pass = Pass(loader._runner, NumpyBatcher(), indexed=True)
        self._before = self._position()
        self._kept: list[tuple[Step, _Position]] = []
        self._given = 0

    def __iter__(self) -> Reading:
        return self

    def __next__(self) -> Step:
        if self._given < len(self._kept):
            step, after = self._kept[self._given]
            if self._given:
                self._progress.at = after.at
            else:
                self._move_to(after)
        else:
            step = next(self._pass)
            if self.steps == 0:
                self.steps = self._count()
            if self._given < self.keep:
                self._kept.append((step, self._position()))
            else:
                self._kept.clear()
        self._given += 1
        return step

    def rewind(self) -> bool:
        """Put the loader back. True if this pass can then be given again from its start."""
        whole = bool(self._kept)
        self._move_to(self._before)
        self._given = 0
        return whole

    def is_next(self) -> bool:
        """False once the loader has been read or moved by somebody else."""
        now, before = self._position(), self._before
        self._loader._runner.heed_users_epoch()
        if self._position() != now:
            return False
        same_pin = now.pinned == before.pinned or not now.upcoming.step
        return now.upcoming == before.upcoming and now.at == before.at and same_pin

    def _count(self) -> int | None:
        # Not before the first step: the source's length may depend on the epoch.
        length, at = length_of(self._loader), self._progress.at
        if length is None:
            return None
        return 1 if at.finished else length - at.step + 1

    def _position(self) -> _Position:
        progress = self._progress
        return _Position(progress.at, progress.upcoming, progress.pinned)

    def _move_to(self, position: _Position) -> None:
        progress = self._progress
        progress.at, progress.upcoming, progress.pinned = position
