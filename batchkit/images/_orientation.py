"""Pictures that are stored turned or mirrored, as EXIF's orientation says with a number to 8.

No pixel is moved to set them upright. The crop is turned instead, and so is the view that it fills.
"""

from __future__ import annotations

from collections.abc import Sequence

from batchkit._core._tensors import Array

from ._boxes import Box, Cut

_MIRRORED, _UPSIDE_DOWN = (2, 3, 6, 7), (3, 4, 7, 8)


def upright(stored_size: Sequence[int], orientation: int) -> tuple[int, int]:
    rows, columns = stored_size
    return (columns, rows) if orientation >= 5 else (rows, columns)


def stored_cut(cut: Cut, orientation: int) -> Cut:
    """A cut of the upright picture, as one of the stored picture."""
    if orientation == 1:
        return cut
    (top, left, rows, columns), size, flipped, (height, width) = cut
    if orientation in _MIRRORED:
        left = max(width - left - columns, 0)
    if orientation in _UPSIDE_DOWN:
        top = max(height - top - rows, 0)
    if orientation >= 5:
        return Cut(Box(left, top, columns, rows), size[::-1], flipped, (width, height))
    return Cut(Box(top, left, rows, columns), size, flipped, (height, width))


def stored_view(out: Array, flipped: bool, orientation: int) -> Array:
    """The view of a result that ``stored_cut`` must fill, for it to be upright and flipped."""
    if flipped != (orientation in _MIRRORED):
        out = out[:, ::-1]
    if orientation in _UPSIDE_DOWN:
        out = out[::-1]
    return out.swapaxes(0, 1) if orientation >= 5 else out
