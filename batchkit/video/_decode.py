"""``Decode``: from a video's file to the batch's memory."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from batchkit._collate._columns import Columns, views_of
from batchkit._core._entries import Entries
from batchkit._core._errors import BatchkitError, require
from batchkit._core._tensors import Array
from batchkit._media._decoder import Decoder
from batchkit._media._file import are_several
from batchkit._random._rng import rng
from batchkit.images._framing import Framing
from batchkit.transforms._chain import RowsAtHand
from batchkit.transforms._paths import field_at, keys_to

from ._clip import Clip, Timing


class Decode(Decoder, fixed=True):
    """Replace a field by a clip of its video, as RGB of (frames, height, width, channels).

    A clip equals those frames of a full decode, turned upright, and one crop and one flip serve
    all of them. A file that ends too early gives the frames that it has, for ``Pad`` to fill.

    Pixels have 8 bits and are taken as square, and high dynamic range is not mapped to the
    standard one. If a file changes its size midway, a clip keeps that of its first frame.

    >>> import batchkit as bk
    >>> bk.video.Decode("mp4", 224, frames=16, stride=4, start="random", crop="random")
    Decode('mp4', (224, 224), crop='random', frames=16, stride=4, start='random')

    Args:
        field: The field's name or dotted path, or its place in a tuple. ``"mp4;webm"`` takes the
            first of those that a row has. It holds a file's bytes, its path or a value of a
            Hugging Face ``Video`` column, or a list of these.
        size: A side, or (height, width). With no ``crop``, a side is that of the shorter side, and
            the aspect is kept. None keeps each video's size.
        frames: How many frames to take. None takes all up to the end.
        stride: Take each ``stride``-th frame, whatever their times are.
        fps: Take the frames that are nearest to this many even times a second. They may repeat.
        start: The seconds after the file's first frame, ``"random"``, ``"center"``, or the name of
            a field that holds seconds. The clip begins with the nearest frame.
        to: The name of the result's field, which is otherwise ``field``.
        crop: None for the whole frame, ``"center"`` for the largest centred box of the result's
            shape, a fraction of that box's sides such as 0.875, or ``"random"``.
        scale: The least and the most of the frame's area that a random crop takes.
        ratio: The least and the most width over height of a random crop.
        flip: Whether to mirror half of the clips from left to right, at random.
        interpolation: ``"bilinear"`` or ``"bicubic"``. Both antialias, as Pillow's do.
        mean: What to subtract, on a scale of 0 to 1: one number, or one for each channel. With
            ``mean`` or ``std`` the result is float32, and otherwise it is uint8.
        std: What to divide by then, on the same scale.
        channels_first: Give (frames, channels, height, width).
    """

    _noun = "video"
    _reads_parts = True
    _prefers_columns = True
    _track: int | None = None

    def __init__(
        self,
        field: str | int,
        size: int | tuple[int, int] | None = None,
        *,
        frames: int | None = None,
        stride: int = 1,
        fps: float | None = None,
        start: float | str = 0.0,
        to: str | None = None,
        crop: Literal["center", "random"] | float | None = None,
        scale: tuple[float, float] = (0.08, 1),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        interpolation: Literal["bilinear", "bicubic"] = "bilinear",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        channels_first: bool = False,
    ) -> None:
        require("av", "Decode", BatchkitError, pip="av")
        super().__init__(field, to)
        self._timing = Timing(frames, stride, fps, start)
        self._framing = Framing(
            size,
            crop=crop,
            scale=scale,
            ratio=ratio,
            flip=flip,
            mean=mean,
            std=std,
            channels_first=channels_first,
            interpolation=interpolation,
        )

    def __repr__(self) -> str:
        timing = self._timing
        stride = None if timing.stride == 1 else timing.stride
        named: dict[str, object] = {"frames": timing.frames, "stride": stride, "fps": timing.fps}
        named |= {"start": timing.start.given, "to": self._to}
        given = [f"{name}={value!r}" for name, value in named.items() if value]
        return f"Decode({', '.join([repr(self._field), *self._framing.arguments(), *given])})"

    def _heed(self, feature: Any) -> None:
        self._track = getattr(feature, "stream_index", None)

    def _apply(self, sample: Any) -> Any:
        def decode(value: Any, entry: int | None) -> Array:
            clip = self._clip(sample, entry, rng, None)
            self._fill(self._file(value), [clip])
            return clip.out

        return self._put(sample, self._each(sample, decode))

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        if not isinstance(columns, (dict, tuple)):
            return None
        values, frames = views_of(self._get(columns)), self._timing.frames
        starts: list[Any] = [None] * len(values)
        if (name := self._timing.start.field) is not None:
            starts = views_of(field_at(columns, keys_to(columns, name)))
        out, size = None, self._framing.fixed_size
        if frames and size and not any(map(are_several, values)):
            out = rows.empty((len(values), frames, *self._framing.shape(size)), self._framing.dtype)

        by_file: dict[bytes | str, list[Clip]] = collections.defaultdict(list)
        clips: list[list[Clip]] = [[] for _ in values]
        for at, value in enumerate(values):
            generator, memory = functools.partial(rows.rng, at), None if out is None else out[at]
            for entry, one in enumerate(value) if are_several(value) else [(None, value)]:
                clips[at].append(self._clip({name: starts[at]}, entry, generator, memory))
                by_file[self._file(one)].append(clips[at][-1])
        for file, sharing in by_file.items():
            self._fill(file, sharing)

        column: Columns
        if out is None:
            arrays = [Entries(clip.out for clip in row) for row in clips]
            column = [row if are_several(value) else row[0] for row, value in zip(arrays, values)]
        elif all(row[0].count == frames for row in clips):
            column = out
        else:
            column = [row[0].out.copy() for row in clips]
        decoded: Columns = self._put(columns, column)
        return decoded

    def _clip(
        self,
        sample: Any,
        entry: int | None,
        generator: Callable[[], np.random.Generator],
        memory: Array | None,
    ) -> Clip:
        start = self._timing.start
        is_random = self._framing.is_random or start.given == "random"
        seconds = None if start.is_chosen else start.seconds(sample, entry)
        seed = int(generator().integers(2**63)) if is_random else 0
        return Clip(self._framing, seconds, seed, memory)

    def _fill(self, file: bytes | str, clips: list[Clip]) -> None:
        """Decode the frames of all these clips in one go through the file."""
        from ._open_files import borrowed  # Late, so that this package imports without PyAV.

        with borrowed(file, self._track) as video:
            times, gap = video.index.times, video.index.gap
            places: dict[int, list[tuple[Clip, int]]] = collections.defaultdict(list)
            for clip in clips:
                numbers = self._timing.choose(times, gap, clip.seconds, clip.generator)
                clip.count = len(numbers)
                # An empty clip needs a frame too, for its shape.
                for place, number in enumerate(numbers.tolist() or [0]):
                    places[number].append((clip, place))
            for number, pixels, orientation in video.frames(np.array(list(places))):
                for clip, place in places[number]:
                    clip.write(place, pixels, orientation)
