"""Opening a container, and whether it is all there. FFmpeg reads a cut one as a shorter one."""

from __future__ import annotations

import os
from typing import Any, BinaryIO

_TS_PACKETS = (188, 192, 204)


def open_with_pyav(file: BinaryIO, kind: str | None, options: dict[str, str]) -> Any:
    import av

    # Before 19, which has no such argument, PyAV refuses a file whose tags are not UTF-8.
    is_strict = int(av.__version__.partition(".")[0]) < 19
    tags: dict[str, Any] = {"metadata_errors": "replace"} if is_strict else {}
    return av.open(file, "r", kind, container_options=options, **tags)


def shortfall(kind: str, file: BinaryIO) -> str | None:
    """How a file is shorter than it says, if it is. ``kind`` is FFmpeg's name for its format."""
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    stated = _stated_size(kind, file, size)
    file.seek(position)
    return f"it has {size:,} bytes, and needs at least {stated:,}" if stated > size else None


def _stated_size(kind: str, file: BinaryIO, size: int) -> int:
    def read(start: int, count: int) -> bytes:
        file.seek(start)
        return file.read(count)

    end = 0
    if kind == "mov":
        # Boxes lie end to end. Phones append other data, whose first bytes are no box's length.
        names = []
        while (box := read(end, 16))[4:8].isalnum() and len(box) >= 8:
            length = int.from_bytes(box[:4], "big")
            length = int.from_bytes(box[8:], "big") if length == 1 else length
            if length < 8 or (end + length > size and box[4:8] not in (b"moov", b"moof", b"mdat")):
                break
            end += length
            names.append(box[4:8])
        # A fragment's header needs its data, and a few more bytes are the start of the next.
        if names[-1:] == [b"moof"] or (names[-2:] == [b"moof", b"mdat"] and 0 < len(box) < 8):
            end += 8
    elif kind == "matroska":
        # A live recording leaves lengths unknown, so its elements are entered and not stepped over.
        while (head := read(end, 12)) and head[0] >= 0x10:
            start = 9 - head[0].bit_length()
            field = head[start:] or b"\xff"
            width = 9 - field[0].bit_length()
            unknown = (1 << 7 * width) - 1
            length = int.from_bytes(field[:width], "big") & unknown
            end += start + width + (0 if length == unknown else length)
            if head[:4] == b"\x18\x53\x80\x67" and length != unknown:  # The whole segment.
                break
    elif kind == "avi":
        while (chunk := read(end, 8))[:4] == b"RIFF":
            length = int.from_bytes(chunk[4:], "little")
            end += 8 + (0 if length == 0xFFFFFFFF else length)
    elif kind == "mpegts":
        head = read(0, 1024)  # Packets begin with a G, which in those of 192 bytes follows a time.
        lengths = [n for n in _TS_PACKETS if set(head[4 * (n == 192) :: n]) == {ord("G")}]
        end = size + all(size % length for length in lengths or _TS_PACKETS)
    return end
