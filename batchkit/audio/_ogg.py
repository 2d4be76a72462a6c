"""Checking an Ogg file's pages. libsndfile leaves out a bad one in silence, and goes on."""

from __future__ import annotations

import itertools
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from batchkit._media._file import BadFile, broken

LONGEST_PAGE = 1 << 16
_HEADER = struct.Struct("<5xBqII4sB")
_BEGINS, _ENDS = 2, 4  # A page's flags.
# Ogg's checksum is zlib's with every bit in the opposite order.
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    start: int
    stop: int
    flags: int
    samples: int  # In the stream up to its end; 0 for the headers, and -1 if no packet ends in it.
    stream: int
    number: int


def samples_of_last_page(file: BinaryIO, size: int) -> int:
    """Raises unless the file's one stream has its beginning and its end."""
    first = check_pages(file, 0, LONGEST_PAGE // 2)
    last = check_pages(file, size - 2 * LONGEST_PAGE, size, summed=False)
    if not (first and last and last[-1].flags & _ENDS):
        raise broken("Ogg", "its last page is missing")
    if first[0].stream != last[-1].stream:
        raise _several()
    return last[-1].samples - max([0, *(page.samples for page in last[:-1])])


def check_pages(file: BinaryIO, start: int, stop: int, summed: bool = True) -> list[_Page]:
    """The good pages within these bytes, if none is missing between them."""
    base = file.seek(max(start, 0))
    pages = list(_good_pages(file.read(stop - base), summed))
    for before, page in itertools.pairwise(pages):
        if page.flags & _BEGINS or page.stream != before.stream:
            raise _several()
        # The recording of a broadcast has the headers, and then begins anywhere.
        if page.start != before.stop or (before.samples and page.number != before.number + 1):
            raise broken("Ogg", f"a page is missing or damaged at byte {base + before.stop:,}")
    return pages


def _good_pages(data: bytes, summed: bool) -> Iterator[_Page]:
    for found in re.finditer(rb"OggS\0.{22}", data, re.DOTALL):
        start, table = found.span()
        flags, samples, stream, number, stated, parts = _HEADER.unpack(found[0])
        stop = table + parts + sum(data[table : table + parts])
        if stop <= len(data) and (not summed or _checksum(data[start:stop]) == stated):
            yield _Page(start, stop, flags, samples, stream, number)


def _checksum(page: bytes) -> bytes:
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    return (zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4, "big").translate(_MIRRORED)


def _several() -> BadFile:
    return BadFile(
        "is an Ogg file of several streams, of which only the first could be read.\n"
        "Convert it or leave it out."
    )
