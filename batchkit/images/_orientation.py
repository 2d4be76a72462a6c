"""Pictures that are stored turned or mirrored, as EXIF's orientation says with a number to 8.

No pixel is moved to set them upright. The crop is turned instead, and so is the view that it fills.
"""

from __future__ import annotations

import contextlib
import struct

from batchkit._core._tensors import Array

from ._boxes import Box

_TAG, _LONG = 0x112, 4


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


def as_stored(box: Box, out: Array, height: int, width: int, orientation: int) -> tuple[Box, Array]:
    """For a box of the upright picture, the stored picture's box and the view that it must fill.

    ``height`` and ``width`` are the upright picture's, and ``orientation`` is EXIF's number.
    """
    top, left, rows, columns = box
    if orientation in (2, 3, 6, 7):
        left, out = max(width - left - columns, 0), out[:, ::-1]
    if orientation in (3, 4, 7, 8):
        top, out = max(height - top - rows, 0), out[::-1]
    if orientation >= 5:
        return Box(left, top, columns, rows), out.swapaxes(0, 1)
    return Box(top, left, rows, columns), out
