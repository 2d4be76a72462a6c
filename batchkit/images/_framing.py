"""The size, crop, flip and levels of a result, for pictures and for a video's frames."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from batchkit._core._checks import true_or_false, whole_number
from batchkit._core._tensors import Array

from ._boxes import RANDOM_BOX_DRAWS, Box, Cut, centred_box, random_box
from ._orientation import stored_cut, stored_view
from ._picture import MOST_PIXELS, check_size
from ._resample import resample


class Framing:
    """Checks the arguments that ``Decode`` documents, draws cuts, and writes their pixels."""

    def __init__(
        self,
        size: int | tuple[int, int] | None,
        *,
        crop: Literal["center", "random"] | float | None = None,
        scale: tuple[float, float] = (0.08, 1),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        channels: int = 3,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        channels_first: bool = False,
        interpolation: Literal["bilinear", "bicubic"] = "bilinear",
    ) -> None:
        if not isinstance(flip, (bool, np.bool_)):
            raise TypeError(f"flip must be True, for half of the pictures, or False, not {flip!r}.")
        if interpolation not in ("bilinear", "bicubic"):
            raise ValueError(
                f"interpolation must be 'bilinear' or 'bicubic', not {interpolation!r}."
            )
        self._size = _checked_size(size, crop)
        self.crop = _checked_crop(crop)
        self._scale = _checked_range("scale", scale, most=1)
        self._ratio = _checked_range("ratio", ratio, most=MOST_PIXELS)
        self._flip = flip
        self._channels = channels
        self._levels = _levels(mean, std, channels)
        self.channels_first = true_or_false("channels_first", channels_first)
        self._cubic = interpolation == "bicubic"
        self.dtype = np.dtype("uint8" if self._levels is None else "float32")
        self.fixed_size = self._size if isinstance(self._size, tuple) else None
        self.is_random = bool(flip) or self.crop == "random"

    def arguments(self) -> list[str]:
        """The size and the augmentation, for a ``repr``."""
        parts = [] if self._size is None else [str(self._size)]
        if self.crop is not None:
            parts.append(f"crop={'center' if self.crop == 1 else self.crop!r}")
        return [*parts, "flip=True"] if self._flip else parts

    def shape(self, size: tuple[int, int]) -> tuple[int, int, int]:
        return (self._channels, *size) if self.channels_first else (*size, self._channels)

    def draw(self, height: int, width: int, generator: Callable[[], np.random.Generator]) -> Cut:
        """A cut of an upright picture. ``generator`` is called only if something is random."""
        size = self.fixed_size
        if size is None:
            zoom = self._size / min(height, width) if isinstance(self._size, int) else 1
            size = round(height * zoom), round(width * zoom)
            check_size(*size, verb="would become")
        # Those of the box, and then one for the flip.
        draws = generator().random(RANDOM_BOX_DRAWS + 1).tolist() if self.is_random else []
        if self.crop is None:
            box = Box(0, 0, height, width)
        elif isinstance(self.crop, float):
            box = centred_box(height, width, size, self.crop)
        else:
            box = random_box(height, width, self._scale, self._ratio, draws)
        return Cut(box, size, bool(self._flip and draws[-1] < 0.5), (height, width))

    def write(
        self, pixels: Array, cut: Cut, out: Array, orientation: int = 1, reduced: int = 1
    ) -> None:
        """Fill ``out``, which has ``shape(cut.size)`` and ``dtype``.

        ``pixels`` are contiguous (rows, columns, channels). They are as stored, which is turned as
        EXIF's ``orientation`` says, and may have been decoded ``reduced`` times smaller.
        """
        if self.channels_first:
            out = out.transpose(1, 2, 0)
        box = stored_cut(cut, orientation).box
        if reduced != 1:
            box = Box(*(length / reduced for length in box))
        resample(pixels, box, stored_view(out, cut.flipped, orientation), self._levels, self._cubic)


def _checked_size(size: Any, crop: Any) -> int | tuple[int, int] | None:
    """(height, width) if all pictures get that size; else the shorter side, or None."""
    if size is None:
        if crop is not None:
            raise ValueError(f"crop={crop!r} needs a size, as in Decode(field, 224, crop=...).")
        return None
    is_side = np.ndim(size) == 0
    sides = [size, size] if is_side else list(size)
    if len(sides) != 2:
        raise ValueError(f"size must be a side or (height, width), not {size!r}.")
    height, width = (whole_number("size", side, 1) for side in sides)
    if height * width > MOST_PIXELS:
        raise ValueError(f"size={size!r} is beyond the limit of {MOST_PIXELS:,} pixels.")
    return height if crop is None and is_side else (height, width)


def _checked_crop(crop: Any) -> Literal["random"] | float | None:
    if isinstance(crop, numbers.Real) and not isinstance(crop, bool) and 0 < float(crop) <= 1:
        return float(crop)
    if crop not in (None, "center", "random"):
        raise ValueError(
            "crop must be None, 'center', 'random', or a fraction above 0 and at most 1 such as "
            f"0.875, not {crop!r}."
        )
    return 1.0 if crop == "center" else "random" if crop else None


def _checked_range(name: str, value: Any, most: float) -> tuple[float, float]:
    if np.shape(value) != (2,) or not 0 < value[0] <= value[1] <= most:
        raise ValueError(
            f"{name} must be (least, most), with 0 < least <= most <= {most:,}, not {value!r}."
        )
    return float(value[0]), float(value[1])


def _levels(mean: Any, std: Any, channels: int) -> Array | None:
    """For each channel, what a byte is multiplied by, and what is then added to it."""
    if mean is None and std is None:
        return None
    means = np.asarray(0 if mean is None else mean, np.float64).ravel()
    stds = np.asarray(1 if std is None else std, np.float64).ravel()
    for name, values in (("mean", means), ("std", stds)):
        if len(values) not in (1, channels):
            raise ValueError(
                f"{name} must be one number, or one for each of the mode's {channels} channels, "
                f"not {values.tolist()}."
            )
        if not ((values >= 0) & (values <= 1)).all():
            raise ValueError(
                f"{name} is on a scale of 0 to 1, and {values.tolist()} is not.\n"
                "Divide figures on a scale of 0 to 255 by 255."
            )
    if not stds.all():
        raise ValueError(f"std must be above 0, not {stds.tolist()}.")
    levels = np.empty((2, channels), np.float32)
    levels[0], levels[1] = 1 / (255 * stds), -means / stds
    return levels
