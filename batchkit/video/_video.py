"""Decoding chosen frames of an open file, and no more packets than they need.

No seek is trusted: each packet is compared with the index. It is then given its number as its time
stamp, so that a frame says exactly which packet it came from.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.reformatter import VideoReformatter

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile, broken

from ._container import Container, check_frame
from ._index import NO_STAMP, Index, make_index, place_of
from ._unreferenced import unreferenced

# EXIF's orientation, by the signs of the four entries of a display matrix that turn and mirror.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1, (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip
# A decoder keeps these from whatever it read last, if the next part of a file does not state them.
_COLOURS = "color_range", "colorspace"


class Video:
    """It serves one thread at a time, and is of no more use after an error."""

    def __init__(self, file: BinaryIO, track: int | None, index: Index | None) -> None:
        self.file, self._track = file, track
        self._container = Container(file, track)
        self._decoder = self._container.decoder()
        self._colours = {name: getattr(self._decoder, name) for name in _COLOURS}
        self._reformatter = VideoReformatter()
        if index is None:
            with _as_broken():
                index = make_index(self._container, self._decoder, self._from_the_start)
        self.index = index

    def close(self) -> None:
        self._container.close()
        self.file.close()

    def frames(self, numbers: Array) -> Iterator[tuple[int, Array, int]]:
        """These frames, each as its number, its RGB pixels, and how they are turned."""
        index = self.index
        numbers = numbers[index.packets[numbers].argsort()]
        packets = index.packets[numbers]
        groups = index.groups_of(packets)
        # A run of packets goes on unless all later frames can start beyond the next packet.
        starts = index.keys[np.minimum.accumulate(groups[::-1])[::-1]]
        cuts = [0, *(np.flatnonzero(starts[1:] > packets[:-1] + 1) + 1).tolist(), len(packets)]
        for first, end in itertools.pairwise(cuts):
            wanted = dict(zip(packets[first:end].tolist(), numbers[first:end].tolist()))
            group = int(groups[first:end].min())
            with _as_broken():
                yield from self._attempts(group, wanted)

    def _attempts(self, group: int, wanted: dict[int, int]) -> Iterator[tuple[int, Array, int]]:
        for frugal in (True, False):
            with contextlib.suppress(av.InvalidDataError, BadFile):
                yield from self._run(group, dict(wanted), frugal)
                return
        # A key frame may only begin a refresh, which is complete by the next one.
        yield from self._run(max(group - 1, 0), wanted, False)

    def _run(
        self, group: int, wanted: dict[int, int], frugal: bool
    ) -> Iterator[tuple[int, Array, int]]:
        """Decode from a key on. A frame is sure only at the end: it may refer to a later one."""
        decoder, index = self._decoder, self.index
        last = max(wanted) if frugal else min(max(wanted) + 1, len(index.places) - 1)
        while True:
            packets = self._packets(group, last)
            key, first = next(packets)
            if first.is_keyframe or not group:  # A header may list keys that are none.
                break
            group -= 1
        next_key = index.keys[group + 1] if group + 1 < len(index.keys) else len(index.places)
        latest = -1
        decoder.flush_buffers()
        for name, value in self._colours.items():
            setattr(decoder, name, value)
        # The last None makes the decoder give up the frames that it holds back for reordering.
        for number, packet in itertools.chain([(key, first)], packets, [(0, None)]):
            if packet is not None:
                if number == key or number in index.settings:
                    # The decoder may still have those of another part of the file.
                    settings = index.settings[max(at for at in index.settings if at <= number)]
                    _attach(settings, packet)
                    is_unneeded = unreferenced(decoder.name, settings)
                elif (number < next_key and index.leading[number]) or (
                    frugal and number not in wanted and is_unneeded(packet)
                ):
                    continue
                packet.pts = number
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise broken("video", f"packet {frame.pts} has errors")
                if frugal and frame.interlaced_frame:
                    raise BadFile("may have a frame's second field in the next packet.")
                if index.is_in_order and frame.pts is not None:
                    if frame.pts < latest:
                        raise BadFile(
                            "has time stamps that disagree with the order of its frames.\n"
                            "Encode it anew."
                        )
                    latest = frame.pts
                if frame.pts in wanted:
                    pixels, orientation = self._pixels(frame), _orientation(frame)
                    yield wanted.pop(frame.pts), pixels, orientation
        if wanted:
            raise broken("video", f"frame {min(wanted.values())} is missing")

    def _pixels(self, frame: Any) -> Array:
        check_frame(frame.height, frame.width)
        converted = self._reformatter.reformat(frame, format="rgb24", threads=1)
        return np.ascontiguousarray(converted.to_ndarray())

    def _packets(self, group: int, last: int) -> Iterator[tuple[int, Any]]:
        """The packets from a key to ``last``, with their numbers."""
        index = self.index
        number = first = int(index.keys[group])
        places = index.places[first : last + 1].tolist()
        stamps = [*index.stamps[group].tolist(), *index.stamps[max(group - 1, 0)].tolist()]
        for stamp in [*stamps, None]:
            if stamp is None:
                packets: Iterator[Any] = itertools.islice(self._from_the_start(), number, None)
            elif stamp == NO_STAMP or number > first or places[0] < 2:
                continue
            else:
                try:
                    self._container.seek(stamp)
                except av.FFmpegError:
                    continue
                packets = itertools.dropwhile(
                    lambda packet: place_of(packet) < places[0], self._container.packets()
                )
            for packet in packets:
                if place_of(packet) != places[number - first]:
                    break
                yield number, packet
                if (number := number + 1) > last:
                    return
        raise broken("video", "it has changed while it was read")

    def _from_the_start(self) -> Iterator[Any]:
        self._container.close()
        self._container = Container(self.file, self._track)
        return self._container.packets()


@contextlib.contextmanager
def _as_broken() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise broken("video", error.strerror) from error


def _attach(settings: bytes, packet: Any) -> None:
    side = PacketSideData(packet_sidedata_type_from_literal("new_extradata"), len(settings))
    if settings:
        side.update(settings)
        packet.set_sidedata(side)


def _orientation(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    entries = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].tolist()
    largest = max(map(abs, entries)) or 1
    signs = [(entry > 0) - (entry < 0) if 100 * abs(entry) > largest else 0 for entry in entries]
    return _ORIENTATIONS.get((signs[0], signs[1], signs[2], signs[3]), 1)
