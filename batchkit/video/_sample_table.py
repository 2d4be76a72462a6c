"""The packets of an MP4 track as its header lists them, which saves reading the whole file.

FFmpeg gives that list with the edits applied. It leaves out only how long after its decoding each
frame is shown, which is read here.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from batchkit._core._tensors import Array

Span = tuple[int, int]  # Where a box's content begins and ends.
_ENTRY = np.dtype([(name, np.int64) for name in ("pos", "timestamp", "flags", "size")])
_KEY, _DISCARD = 1, 2


def listed_packets(file: BinaryIO, stream: Any, first: Any) -> Array | None:
    """What reading all packets would tell, or None if that is unsure. ``first`` has been read."""
    position = file.tell()
    offsets = _offsets(file, stream.index, len(stream.index_entries))
    file.seek(position)
    if offsets is None:
        return None
    rows = map(operator.attrgetter(*_ENTRY.names or ()), stream.index_entries)
    entries = np.fromiter(rows, _ENTRY, len(offsets))
    pos, dts, flags = entries["pos"], entries["timestamp"], entries["flags"]
    if (
        (np.diff(pos) <= 0).any()  # An edit repeats some packets.
        or not entries["size"].all()
        or (first.pos, first.dts, first.is_keyframe) != (pos[0], dts[0], True)
        or not flags[0] & _KEY
        or first.pts is None
    ):
        return None
    pts = dts + offsets
    pts += first.pts - pts[0]
    # No frame may be shown before one of an earlier group, or a false key would change the order.
    keys = np.flatnonzero(flags & _KEY)
    if (np.maximum.reduceat(pts, keys)[:-1] >= np.minimum.reduceat(pts, keys)[1:]).any():
        return None
    return np.stack([2 * pos + (flags & _DISCARD > 0), pts, dts, flags & _KEY])


def _offsets(file: BinaryIO, track: int, count: int) -> Array | None:
    """Those of a track that has ``count`` packets, all in the header and with the same settings."""

    def words(span: Span, most: int) -> Array:
        file.seek(span[0])
        return np.frombuffer(file.read(min(span[1] - span[0], 4 * most) // 4 * 4), ">i4")

    movies = _inside(file, [(0, file.seek(0, os.SEEK_END))], b"moov")
    if len(movies) != 1 or _inside(file, movies, b"mvex"):  # Fragments follow.
        return None
    tracks = _inside(file, movies, b"trak")[track : track + 1]
    tables = _inside(file, tracks, b"mdia", b"minf", b"stbl")
    boxes = dict(_boxes(file, tables[0])) if len(tables) == 1 else {}
    if not (
        count
        and {b"stsd", b"stsz", b"stss"} <= boxes.keys()
        and words(boxes[b"stsd"], 2)[1:].tolist() == [1]
        and words(boxes[b"stsz"], 3)[2:].tolist() == [count]
    ):
        return None
    if b"ctts" not in boxes:
        return np.zeros(count, np.int64)
    table = words(boxes[b"ctts"], 2 + 2 * count).astype(np.int64)
    runs, offsets = table[2::2], table[3::2]
    is_whole = table[1:2].tolist() == [len(runs)] == [len(offsets)] and runs.sum() == count
    return offsets.repeat(runs) if is_whole and runs.min() >= 0 else None


def _inside(file: BinaryIO, spans: list[Span], *path: bytes) -> list[Span]:
    for wanted in path:
        spans = [inner for span in spans for name, inner in _boxes(file, span) if name == wanted]
    return spans


def _boxes(file: BinaryIO, span: Span) -> Iterator[tuple[bytes, Span]]:
    at, end = span
    while at + 8 <= end:
        file.seek(at)
        head = file.read(16)
        length, start = int.from_bytes(head[:4], "big") or end - at, 8
        if length == 1:
            length, start = int.from_bytes(head[8:], "big"), 16
        if not start <= length <= end - at:
            return
        yield head[4:8], (at + start, at + length)
        at += length
