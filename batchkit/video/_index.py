"""Which frames a file shows, when, and from which packets.

A header's count and rate are often wrong, so the index is made from the packets, or from a sure
list of them. Where their time stamps do not settle which frames come out and in what order, they
are decoded to see.
"""

from __future__ import annotations

import array
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np

from batchkit._core._tensors import Array
from batchkit._media._file import broken

from ._container import Container, check_length
from ._sample_table import listed_packets

# In these, a packet gives one frame, and a key frame needs nothing before it.
_ORDERLY = ("h264", "hevc", "vp9", "av1")
NO_STAMP = -(2**63)
_TRIED = 64  # Packets. An encoder that may reorder frames does so far sooner.


@dataclass(frozen=True)
class Index:
    """Packets are numbered as they are stored, and frames as they are shown."""

    places: Array  # For each packet, what ``place_of`` gives.
    leading: Array  # For each packet, whether it needs the group before its own.
    keys: Array  # The packets where decoding can start.
    stamps: Array  # For each key, the two time stamps that a container may know it by.
    settings: dict[int, bytes]  # The codec's settings, by the packet that they hold from.
    packets: Array  # For each frame, its packet.
    times: Array  # For each frame, its seconds after the first.
    gap: float  # The usual seconds from one frame to the next.
    is_in_order: bool  # Whether frames are shown in the order of their packets.

    def groups_of(self, packets: Array) -> Array:
        """For each packet, which of the keys its decoding starts from."""
        groups: Array = self.keys.searchsorted(packets, "right") - 1 - self.leading[packets]
        return groups


def place_of(packet: Any) -> int:
    """What tells a packet after a seek. An edit list may both show and hide the same bytes."""
    return 2 * (packet.pos or 0) + int(packet.is_discard)


def make_index(
    container: Container, decoder: Any, from_the_start: Callable[[], Iterator[Any]]
) -> Index:
    codec, kind, stream = decoder.codec, container.kind, container.stream
    name, settings = codec.canonical_name, {0: decoder.extradata or b""}
    tick, rate = float(stream.time_base), float(stream.guessed_rate or 25)
    unread = container.packets()
    if (first := next(unread, None)) is None:
        raise broken("video", "it has no key frame")
    is_listed = kind == "mov" and name in _ORDERLY
    table = listed_packets(container.file, stream, first) if is_listed else None
    if table is None:
        table = _read_packets(itertools.chain([first], unread), settings)
    places, pts, dts, is_key = table
    keys = np.flatnonzero(is_key)
    if not len(keys):
        raise broken("video", "it has no key frame")
    stamps = np.stack([pts[keys], dts[keys]], 1)
    numbers = np.arange(len(places))
    shown = (places % 2 == 0) & (numbers >= keys[0])
    groups = keys.searchsorted(numbers, "right") - 1

    is_orderly = codec.intra_only or name in _ORDERLY or (name, kind) == ("mpeg4", "mov")
    is_timed = pts.min() > NO_STAMP and np.diff(pts).all()  # A hidden frame shares its time.
    is_in_order = bool((pts[1:] > pts[:-1]).all())
    # AVI stores no times of showing, and FFmpeg makes some up. So does copying from AVI or from a
    # bare stream, which stamps the packets as they come.
    is_made_up = kind == "avi" and not codec.intra_only
    if is_in_order and not is_made_up and name in ("h264", "hevc", "mpeg4"):
        is_made_up = _reorders(container.plain_decoder(), first, from_the_start, keys[0])
    if is_orderly and is_timed and not is_made_up:
        leading = pts < pts[keys[groups]]
        # A file that was cut from another may begin with frames that need what was left behind.
        if len(doubtful := np.flatnonzero(shown & leading & (groups == 0))):
            shown[doubtful] = False
            shown[_decoded(decoder, from_the_start(), keys[0], doubtful[-1] + 1)] = True
        packets = np.flatnonzero(shown)
        packets = packets[np.lexsort((pts[packets], groups[packets]))]
    else:
        packets = _decoded(decoder, from_the_start(), keys[0], len(places))
        ranks = np.full(len(places), -1)
        ranks[packets] = np.arange(len(packets))
        leading = (ranks >= 0) & (ranks < ranks[keys[groups]])
        if name not in _ORDERLY and (np.diff(packets) < 0).any():  # One may hold two frames.
            keys, stamps, groups = keys[:1], stamps[:1], np.zeros_like(groups)
    if not len(packets):
        raise broken("video", "it shows no frame")

    ticks = (dts if kind == "avi" else pts)[packets]
    ticks = np.sort(ticks) if is_made_up else ticks
    if ticks.min() == NO_STAMP:
        ticks, tick = np.arange(len(packets)), 1 / rate
    gaps = np.diff(ticks)
    usual = int(np.median(gaps[gaps > 0])) if (gaps > 0).any() else max(first.duration or 1, 1)
    gaps[gaps < 0] = usual  # The clock jumps back where files were joined, and between edits.
    times = np.concatenate([[0], gaps.cumsum()]) * tick
    leading &= groups > 0
    gap, is_in_order = usual * tick, is_in_order and not is_made_up
    return Index(places.copy(), leading, keys, stamps, settings, packets, times, gap, is_in_order)


def _read_packets(packets: Iterable[Any], settings: dict[int, bytes]) -> Array:
    """Their places, both time stamps, and which are keys. New settings go into ``settings``."""
    table = array.array("q")
    for number, packet in enumerate(packets):
        check_length(number + 1)
        if packet.has_sidedata("new_extradata"):
            settings[number] = bytes(packet.get_sidedata("new_extradata"))
        pts, dts = packet.pts, packet.dts
        pts, dts = NO_STAMP if pts is None else pts, NO_STAMP if dts is None else dts
        table.extend((place_of(packet), pts, dts, packet.is_keyframe))
    return np.array(table, np.int64).reshape(-1, 4).T


def _reorders(
    decoder: Any, first: Any, from_the_start: Callable[[], Iterator[Any]], key: int
) -> bool:
    """Whether a track says that it may reorder frames, and does so at its beginning."""
    with contextlib.suppress(av.InvalidDataError):  # Only the clips that need a packet are bad.
        decoder.decode(next(itertools.islice(from_the_start(), key, None)) if key else first)
        if decoder.has_b_frames:
            return bool((np.diff(_decoded(decoder, from_the_start(), key, key + _TRIED)) < 0).any())
    return False


def _decoded(decoder: Any, packets: Iterable[Any], first: int, end: int) -> Array:
    """The packets among these that give a frame, in the order of their frames."""
    decoder.flush_buffers()
    found: dict[int, None] = {}
    numbered = itertools.islice(enumerate(packets), first, end)
    for number, packet in itertools.chain(numbered, [(0, None)]):
        if packet is not None:
            packet.pts = number
        found.update((frame.pts, None) for frame in decoder.decode(packet))
    return np.array([number for number in found if number is not None], np.int64)
