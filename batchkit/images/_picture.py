"""What all kinds of picture share."""

from __future__ import annotations

from typing import Protocol

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile

from ._boxes import Box

CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
MOST_PIXELS = 120_000_000


class Picture(Protocol):
    """A picture whose size is known. It may not be decoded yet."""

    height: int  # The height and the width are those of the upright picture.
    width: int
    orientation: int  # How the stored pixels are turned, by EXIF's number.

    def pixels(self, box: Box, target: tuple[int, int], spare: float) -> tuple[Array, Box]:
        """Enough of the stored pixels to resize ``box`` to ``target``, and the box in them.

        They may be at a smaller scale, if the box stays ``spare`` times the size of the target.
        """


def check_size(height: int, width: int, verb: str = "is") -> None:
    if height < 1 or width < 1:
        raise BadFile(f"{verb} {width} pixels wide and {height} high, which is empty.")
    if height * width > MOST_PIXELS:
        raise BadFile(
            f"{verb} {width} pixels wide and {height} high, and the limit is {MOST_PIXELS:,} "
            "pixels.\nShrink it, or cut it into tiles."
        )
