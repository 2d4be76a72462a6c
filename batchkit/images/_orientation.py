"""Pictures that are stored turned or mirrored, as EXIF's orientation says with a number to 8.

No pixel is moved to set them upright. The crop is turned instead, and so is the view that it fills.
"""

from __future__ import annotations

import contextlib
import struct

from batchkit._core._tensors import Array

from ._boxes import Box, Cut

_TAG, _LONG = 0x112, 4
_MIRRORED, _UPSIDE_DOWN = (2, 3, 6, 7), (3, 4, 7, 8)


def read_orientation(exif: bytes) -> int:
    """Viewers show a picture as stored if its EXIF data are damaged, where Pillow would raise."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    with contextlib.suppress(struct.error):
        (table,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, table)
        for entry in range(table + 2, table + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == _TAG:
                (value,) = struct.unpack_from(order + "HI"[kind == _LONG], exif, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    return 1


def upright(rows: int, columns: int, orientation: int) -> tuple[int, int]:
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


def stored_view(out: Array, cut: Cut, orientation: int) -> Array:
    """The view of a result that ``stored_cut`` must fill, for it to be upright and flipped."""
    if cut.flipped != (orientation in _MIRRORED):
        out = out[:, ::-1]
    if orientation in _UPSIDE_DOWN:
        out = out[::-1]
    return out.swapaxes(0, 1) if orientation >= 5 else out
