"""Which frames a clip takes, and writing them into it."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable

import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._tensors import Array
from batchkit._media._file import BadFile
from batchkit._media._start import Start
from batchkit.images._boxes import Box, Cut
from batchkit.images._framing import Framing

MOST_FRAMES = 10_000_000  # Of a file, and of a clip.
_MOST_BYTES = 4 << 30
_ROUNDING = 1e-7  # Seconds. It keeps a tie between two frames from falling either way.


class Timing:
    """The arguments that choose frames."""

    def __init__(
        self, frames: int | None, stride: int, fps: float | None, start: float | str
    ) -> None:
        self.frames = None if frames is None else whole_number("frames", frames, 1)
        self.stride = whole_number("stride", stride, 1)
        self.start = Start(start)
        if fps is not None:
            if isinstance(fps, bool) or not isinstance(fps, numbers.Real):
                raise TypeError(f"fps must be a number of frames a second, not {fps!r}.")
            if not 0 < fps < math.inf:
                raise ValueError(f"fps must be above 0, not {fps!r}.")
            if stride != 1:
                raise ValueError("give either stride, which counts frames, or fps, not both.")
        if self.start.is_chosen and frames is None:
            raise ValueError(f"start={start!r} needs the clip's length, as in frames=16.")
        self.fps = None if fps is None else float(fps)

    def choose(
        self,
        times: Array,
        gap: float,
        seconds: float | None,
        generator: Callable[[], np.random.Generator],
    ) -> Array:
        """The numbers of a clip's frames. ``seconds`` is None if the start is chosen here."""
        steps = (self.frames or len(times)) - 1
        latest = times[-1] + gap / 2 + _ROUNDING  # A later time is nearer to no frame than to one.
        if seconds is None:
            count = len(times) - steps * self.stride
            if self.fps is not None:
                count = int(times.searchsorted(latest - steps / self.fps, "right"))
            first = self.start.among(count, generator)
            seconds = float(times[first])
        elif seconds < times[-1] + gap - _ROUNDING:
            first = int(_nearest(times, np.array([seconds]))[0])
        elif self.start.field is None:
            return np.arange(0)
        else:
            raise BadFile(
                f"ends at {times[-1] + gap:g} seconds, and field {self.start.field!r} says to "
                f"start at {seconds:g}.\nCheck that it holds seconds after the file's first frame."
            )
        if self.fps is None:
            return np.array(range(first, len(times), self.stride)[: self.frames])
        count = int(min(max(latest - seconds, 0) * self.fps + 1, self.frames or math.inf))
        if count > MOST_FRAMES:
            raise _too_long(count)
        return _nearest(times, seconds + np.arange(count) / self.fps)


def _nearest(times: Array, wanted: Array) -> Array:
    """Of two frames that are equally near, the earlier."""
    after = times.searchsorted(wanted).clip(max=len(times) - 1)
    before = (after - 1).clip(min=0)
    return np.where(wanted - times[before] <= times[after] - wanted + _ROUNDING, before, after)


class Clip:
    """One result. Unless it is given memory, it takes its own when its first frame has come."""

    out: Array

    def __init__(
        self, framing: Framing, seconds: float | None, seed: int, memory: Array | None
    ) -> None:
        self.seconds = seconds
        # Its own generator, so that the order in which files are decoded changes no draw.
        self.generator = functools.cache(lambda: np.random.default_rng(seed))
        self.count = 0
        self._framing, self._memory = framing, memory
        self._cut: Cut | None = None

    def write(self, place: int, pixels: Array, orientation: int) -> None:
        framing = self._framing
        height, width = pixels.shape[:2] if orientation < 5 else pixels.shape[1::-1]
        if self._cut is None:
            self._cut = framing.draw(height, width, self.generator)
            shape = self.count, *framing.shape(self._cut.size)
            if math.prod(shape) * framing.dtype.itemsize > _MOST_BYTES:
                raise _too_long(self.count)
            memory = np.empty(shape, framing.dtype) if self._memory is None else self._memory
            self.out = memory[: self.count]
        if not self.count:
            return
        cut = self._cut
        if cut.whole != (height, width):  # Recorded calls change their size as they go.
            zooms = height / cut.whole[0], width / cut.whole[1]
            box = Box(*(length * zoom for length, zoom in zip(cut.box, zooms * 2)))
            cut = cut._replace(box=box, whole=(height, width))
        framing.write(pixels, cut, self.out[place], orientation)


def _too_long(count: int) -> BadFile:
    return BadFile(
        f"would give a clip of {count:,} frames, and the limits are {_MOST_BYTES >> 30} GiB and "
        f"{MOST_FRAMES:,} frames.\nTake a part of it with frames=, or pass a smaller size."
    )
