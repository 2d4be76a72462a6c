"""What all kinds of picture share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile

from ._boxes import Cut

CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
MOST_PIXELS = 120_000_000


class Picture(Protocol):
    """A picture whose size is known. It may not be decoded yet."""

    stored_size: tuple[int, int]
    orientation: int  # How the stored pixels are turned, by EXIF's number.

    def pixels(self, cuts: Iterable[Cut], spare: float) -> tuple[Array, int]:
        """Enough of the stored pixels for these cuts, and how many times smaller they are.

        They may be reduced only if each box stays ``spare`` times the size of its result.
        """


def check_size(height: int, width: int, verb: str = "is") -> None:
    if height < 1 or width < 1:
        raise BadFile(f"{verb} {width} pixels wide and {height} high, which is empty.")
    if height * width > MOST_PIXELS:
        raise BadFile(
            f"{verb} {width} pixels wide and {height} high, and the limit is {MOST_PIXELS:,} "
            "pixels.\nShrink it, or cut it into tiles."
        )
