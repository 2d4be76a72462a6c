"""JPEG, which libjpeg-turbo decodes through simplejpeg, doing no more work than a box needs."""

from __future__ import annotations

import functools
import io
import math
import re
import struct
from collections.abc import Iterable

import numpy as np
import simplejpeg
from PIL import Image, JpegImagePlugin

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile, broken

from ._boxes import Cut
from ._orientation import stored_cut
from ._picture import CHANNELS, check_size
from ._pillow import orientation_of

_END = b"\xff\xd9"
_SCAN, _JFIF, _TAGS, _ADOBE = 0xDA, 0xE0, 0xE1, 0xEE
_PLAIN_JFIF = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE, _LOSSLESS = (0xC2, 0xCA), (0xC3, 0xCB)
# A marker that starts a segment, and the segment's length. Like libjpeg, this passes over junk.
_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])(..)", re.DOTALL)
# Each scan is a pass over the whole picture, so a small file of many could take minutes.
_MOST_SCANS = 500
# libjpeg warns of these in files that cameras write, and of the first when it stops early.
_HARMLESS = re.compile("extraneous bytes|Invalid SOS parameters")
# libjpeg-turbo is quick at these scales only: decoding at 5/8 takes longer than at full size.
_REDUCTIONS = (8, 4, 2)
_ROWS_AT_ONCE = 16
_COLORSPACES = {"L": "GRAY", "RGB": "RGB", "RGBA": "RGBA"}
_UNWRITTEN = b"not yet decoded"
# The components' sampling factors that simplejpeg reads: 4:4:4, 4:2:2, 4:2:0, 4:4:0 and 4:1:1. A
# fourth component is black ink, which must be sampled as the first is.
_USUAL_FACTORS = {
    bytes([first, 0x11, 0x11, first][:components])
    for first in (0x11, 0x21, 0x22, 0x12, 0x41)
    for components in (1, 3, 4)
}


class Jpeg:
    """A JPEG file, of which only the header has been read."""

    def __init__(self, data: bytes, mode: str) -> None:
        self._header, self._frame, scan, self.orientation = _read_header(data)
        self._scans = memoryview(data)[scan:]
        self._mode = mode
        self._kind = self._header[self._frame - 3]
        frame = struct.unpack_from(">BHHB", self._header, self._frame)
        bits, self._rows, self._columns, self._components = frame
        factors = self._header[self._frame + 7 :: 3][: self._components]
        self.has_usual_subsampling = bytes(factors) in _USUAL_FACTORS
        self.stored_size = self._rows, self._columns
        check_size(*self.stored_size)
        if bits != 8:
            raise BadFile(f"is a JPEG file of {bits} bits, not 8.\nSave it as a PNG file.")
        # The decoder may stop before the end, and a cut file must be refused whatever the box is.
        if data.rfind(_END, scan) < 0:
            raise broken("JPEG", "its end is missing")
        if self._kind in _PROGRESSIVE:
            scans = data.count(b"\xff\xda", scan, data.find(_END, scan))
            if scans > _MOST_SCANS:
                raise broken("JPEG", f"it has {scans} scans, and the limit is {_MOST_SCANS}")

    def pixels(self, cuts: Iterable[Cut], spare: float) -> tuple[Array, int]:
        stored = [stored_cut(cut, self.orientation) for cut in cuts]
        shrink = min([min(x.box.height / x.size[0], x.box.width / x.size[1]) for x in stored])
        by = next((by for by in _REDUCTIONS if shrink >= by * spare), 1)
        # A scale is asked for by the size that it gives, which in less than a block is ambiguous.
        if self._kind in _LOSSLESS or max(self._rows, self._columns) < 8:
            by = 1
        # The resizing filter reaches below the box. Whole blocks of rows are decoded alike
        # whatever follows them, but for the colour of their last row.
        bottom = 2 * by + max(
            [x.box.top + x.box.height + 2 * max(x.box.height / x.size[0], by) for x in stored]
        )
        rows = min(math.ceil(bottom / _ROWS_AT_ONCE) * _ROWS_AT_ONCE, self._rows)
        # The decoder takes no region, but it stops at the height that the header gives.
        data = self._header + self._scans
        struct.pack_into(">H", data, self._frame + 1, rows)
        height, width = -(-rows // by), -(-self._columns // by)
        is_ink = self._components == 4
        out: Array = np.empty((height, width, 4 if is_ink else CHANNELS[self._mode]), np.uint8)
        try:
            _decode(data, out, "CMYK" if is_ink else _COLORSPACES[self._mode], shrinks=shrink > 1)
        except ValueError as error:
            raise broken("JPEG", error) from None
        if is_ink:  # Files hold the inks inverted, as Adobe's programs began to write them.
            inks = Image.frombytes("CMYK", (width, height), out, "raw", "CMYK;I")
            out = np.atleast_3d(inks.convert(self._mode))
        return out, by


def _decode(data: bytearray, out: Array, colorspace: str, shrinks: bool) -> None:
    """Fill ``out``. Strict decoding is the only way to learn of damage, but raises any warning."""
    decode = functools.partial(
        simplejpeg.decode_jpeg,
        data,
        colorspace,
        fastupsample=shrinks,  # Shrinking the picture smooths its colours anyway.
        min_height=out.shape[0],
        min_width=out.shape[1],
        buffer=out,
    )
    # A mark in the last pixels shows whether a decoding that raised has got as far as them.
    end = out.data.cast("B")[-len(_UNWRITTEN) :]
    end[:] = _UNWRITTEN[: len(end)]
    try:
        decode(strict=True)
    except ValueError as warning:
        if not _HARMLESS.search(str(warning)):
            raise
        # simplejpeg raises after it has written the last row, but it does not promise to.
        if end == _UNWRITTEN[: len(end)]:
            decode(strict=False)


def _read_header(data: bytes) -> tuple[bytearray, int, int, int]:
    """The header, where its frame is described, where the first scan starts, and the orientation.

    The header is put together anew, without the flaws that viewers pass over, since simplejpeg
    refuses a file for any warning about its header.
    """
    header = bytearray(data[:2])
    frame, at = 0, 2
    tags: list[bytes] = []
    while segment := _SEGMENT.search(data, at):
        marker, start = segment[1][0], segment.end()
        at = start + max(int.from_bytes(segment[2], "big") - 2, 0)
        if marker == _SCAN and frame:
            size = int.from_bytes(header[frame - 2 : frame], "big")
            ends = header[frame - 4 : frame - 2 + size] + data[segment.start() : at]
            return header, frame, segment.start(), _orientation(tags, ends) if tags else 1
        if marker in _FRAMES and not frame and at - start > 5:
            frame = len(header) + 4
        if marker < _JFIF or marker == _ADOBE:
            header += data[segment.start() : at]
        elif marker == _JFIF and data.startswith(b"JFIF\0", start):
            header += _PLAIN_JFIF
        elif marker == _TAGS:
            tags.append(data[segment.start() : at])
    raise broken("JPEG", "its header is incomplete")


def _orientation(tags: list[bytes], ends: bytearray) -> int:
    """Pillow is shown only the EXIF and XMP data, the frame and the scan, which is far quicker."""
    try:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(b"".join([b"\xff\xd8", *tags, ends])))
    except (SyntaxError, OSError):  # The frame is at fault, which is reported with its cause.
        return 1
    return orientation_of(image)
