"""Which part of a picture is taken."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_TRIES = 10
RANDOM_BOX_DRAWS = 2 * _TRIES + 2


class Box(NamedTuple):
    """A part of a picture, in pixels. Its edges may lie inside pixels."""

    top: float
    left: float
    height: float
    width: float


class Cut(NamedTuple):
    """How one result is made from a picture. Sizes are (height, width)."""

    box: Box
    size: tuple[int, int]  # The result's.
    flipped: bool
    whole: tuple[int, int]  # The picture's.


def centred_box(height: int, width: int, target: tuple[int, int], fraction: float) -> Box:
    """``fraction`` of the largest centred box that has the shape of ``target``."""
    zoom = fraction * min(height / target[0], width / target[1])
    if math.isclose(zoom, 1):
        # Nothing is resized, so a start in the middle of a pixel would only blur the picture.
        return Box((height - target[0]) // 2, (width - target[1]) // 2, *target)
    rows, columns = min(zoom * target[0], height), min(zoom * target[1], width)
    return Box((height - rows) / 2, (width - columns) / 2, rows, columns)


def random_box(
    height: int,
    width: int,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    draws: Sequence[float],
) -> Box:
    """A box distributed as torchvision's ``RandomResizedCrop``, from uniform ``draws``."""
    for at in range(0, 2 * _TRIES, 2):
        area = height * width * (scale[0] + draws[at] * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[at + 1]
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(draws[2 * _TRIES] * (height - rows + 1))
            left = int(draws[2 * _TRIES + 1] * (width - columns + 1))
            return Box(top, left, rows, columns)
    rows = max(min(height, round(width / ratio[0])), 1)
    columns = max(min(width, round(height * ratio[1])), 1)
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)
