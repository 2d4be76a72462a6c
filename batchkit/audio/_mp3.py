"""MP3 files, whose frames are found here and decoded by libsndfile.

Left to itself, libsndfile guesses the length of a file without a Xing header and stops there, stops
after the first of two joined files, and at low bit rates gives wrong samples for a second after a
seek. So it is only ever given the frames of one segment, as a file of their own.
"""

from __future__ import annotations

import functools
import io
import re
from typing import BinaryIO

from batchkit._core._tensors import Array
from batchkit._media._file import broken

from ._sndfile import SoundFile, sndfiles_errors

# By the header's version, of which 3 is MPEG-1.
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_KILOBITS_AT_LOW_RATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_SYNC = re.compile(rb"\xff(?=[\xe2\xe3\xf2\xf3\xfa\xfb])")
_DECODER_DELAY = 529
_RESERVOIR = 511  # A frame's data may begin this many bytes before it, in earlier frames.
_OVERLAP = 2  # The frames before one that have a part in its samples.
_LARGEST_FRAME = 1441
_CHUNK = 1 << 17


def tag_size(head: bytes) -> int:
    """Of the ID3v2 tag that begins with these bytes."""
    size = functools.reduce(lambda total, byte: total << 7 | byte & 127, head[6:10], 0)
    return size + (20 if head[5:6] and head[5] & 16 else 10)


def _rate(head: bytes) -> int:
    """Of the frame that begins with these bytes, or 0 if none does."""
    if len(head) < 4 or not _SYNC.match(head) or head[2] & 12 == 12 or head[2] >> 4 in (0, 15):
        return 0
    return _RATES[head[1] >> 3 & 3][head[2] >> 2 & 3]


@functools.cache
def _sizes(rate: int) -> dict[bytes, int]:
    """The size of a frame at this rate, by its first three bytes."""
    sizes = {}
    for head in (bytes([255, a, b, 0]) for a in range(0xE2, 0xFC) for b in range(256)):
        if _rate(head) == rate:
            factor, kilobits = (144, _KILOBITS) if rate >= 32000 else (72, _KILOBITS_AT_LOW_RATES)
            size = factor * 1000 * kilobits[(head[2] >> 4) - 1] // rate
            sizes[head[:3]] = size + (head[2] >> 1 & 1)
    return sizes


def _data_start(head: bytes) -> int:
    """Where a frame's data begins, after its header, its checksum and its side information."""
    is_mono, is_mpeg1 = head[3] >> 6 == 3, head[1] & 8
    return (4 if head[1] & 1 else 6) + ((17, 9), (32, 17))[bool(is_mpeg1)][is_mono]


def first_frame(file: BinaryIO, start: int) -> int | None:
    """The first place soon after ``start`` from which frames follow each other."""
    file.seek(start)
    data = file.read(_CHUNK)
    for found in _SYNC.finditer(data):
        at = found.start()
        if rate := _rate(data[at : at + 4]):
            count, sizes = 0, _sizes(rate)
            while count < 4 and (size := sizes.get(data[at : at + 3])):
                count, at = count + 1, at + size
            if count == 4 or (found.start() == 0 and data[at : at + 3] in (b"", b"TAG")):
                return start + found.start()
    return None


class Mp3:
    def __init__(self, file: BinaryIO, size: int, first: int) -> None:
        file.seek(first)
        frame = file.read(256).ljust(256, b"\0")
        self._file, self._size, self._head = file, size, frame[:4]
        self.rate, self.channels = _rate(frame), 1 if frame[3] >> 6 == 3 else 2
        self._per_frame = 1152 if self.rate >= 32000 else 576
        self._starts: list[int] = []  # Of the frames that have been found.
        self._next: int | None = first  # Where to look for more; None at the end.
        count = stated_size = self._delay = padding = 0
        # Encoders differ in whether they leave room for a checksum before the Xing header.
        if xing := re.compile(b"Xing|Info").search(frame, 13, _data_start(frame) + 4):
            at, fields = xing.end() + 4, []
            for bit, width in enumerate((4, 4, 100, 4)):
                width *= frame[xing.end() + 3] >> bit & 1
                fields.append(int.from_bytes(frame[at : at + width], "big"))
                at += width
            count, stated_size = fields[:2]
            gaps = int.from_bytes(frame[at + 21 : at + 24], "big") if frame[at] else 0  # LAME's.
            self._delay = (gaps >> 12) + _DECODER_DELAY
            padding = max((gaps & 0xFFF) - _DECODER_DELAY, 0)
            self._next = first + _sizes(self.rate)[frame[:3]]
        self._count = count
        if not (count and size - first - stated_size in (0, 128)):  # An ID3v1 tag may follow.
            self._find(size)
            self._check_count()
            self._count = max(len(self._starts), count)
        self.length = max(self._count * self._per_frame - self._delay - padding, 0)

    def _check_count(self) -> None:
        # Some encoders count the frame of the Xing header too, and then the bytes are all there.
        if self._next is None and len(self._starts) < self._count - 1:
            raise broken("MP3", f"it has {len(self._starts):,} of its {self._count:,} frames")

    def _find(self, count: int) -> None:
        """Find at least so many frames, or all."""
        starts, size_of = self._starts, _sizes(self.rate).get
        while self._next is not None and len(starts) < count:
            base = self._file.seek(self._next)
            data, at = self._file.read(_CHUNK), 0
            while size := size_of(data[at : at + 3]):
                starts.append(base + at)
                at += size
            if base + at > self._size:
                raise broken("MP3", "it ends in the middle of a frame")
            self._next = base + at if at else self._after_gap(base, data)

    def _after_gap(self, at: int, data: bytes) -> int | None:
        """Where frames go on. Tags lie between files that were joined, and anything at the end."""
        is_tag = data.startswith((b"ID3", b"TAG"))
        if is_tag:
            at += tag_size(data) if data.startswith(b"ID3") else 128
        self._file.seek(at)
        if is_tag and (head := self._file.read(3)) in (b"ID3", b"TAG", *_sizes(self.rate)):
            return at if head else None
        places = range(at, self._size, _CHUNK // 2)
        if any(first_frame(self._file, place) is not None for place in places):
            raise broken("MP3", f"its frames break off or change their rate at byte {at:,}")
        return None

    def read(self, start: int, stop: int) -> Array:
        start, stop, per_frame = start + self._delay, stop + self._delay, self._per_frame
        last = -(-stop // per_frame)
        self._find(last)
        self._check_count()
        first = max(start // per_frame - _OVERLAP, 0)
        # libsndfile takes the first frame's size for that of all, so the smallest goes first.
        # The largest follows, and holds the data that the frames before the first have left for it.
        smallest, largest = self._silence(1), self._silence(14)
        held = self._data_before(first)[_data_start(largest) - len(largest) :]
        lead = smallest + largest[: len(largest) - len(held)] + held
        data = b"".join([lead, *self._frames(first, last), 3 * smallest])
        offset = (first - 2) * per_frame
        with sndfiles_errors("MP3"), SoundFile(io.BytesIO(data)) as sound:
            samples: Array = sound.read(stop - offset, "float32", always_2d=True)
        if len(samples) < stop - offset:
            raise broken("MP3", "some of its frames cannot be decoded")
        return samples[start - offset :]

    def _data_before(self, number: int) -> bytes:
        data = b""
        while number and len(data) < _RESERVOIR:
            frames = self._frames(max(number - 8, 0), number)
            data = b"".join(frame[_data_start(frame) :] for frame in frames) + data
            number = max(number - 8, 0)
        return data

    def _frames(self, first: int, last: int) -> list[bytes]:
        starts, sizes = self._starts[first:last], _sizes(self.rate)
        if not starts:
            return []
        base = self._file.seek(starts[0])
        data = self._file.read(starts[-1] - base + _LARGEST_FRAME)
        places = [start - base for start in starts]
        return [data[at : at + sizes[data[at : at + 3]]] for at in places]

    def _silence(self, bit_rate: int) -> bytes:
        """A frame of silence, by the number that a header has for its bit rate."""
        head = bytes([255, self._head[1] | 1, self._head[2] & 12 | bit_rate << 4, self._head[3]])
        return head.ljust(_sizes(self.rate)[head[:3]], b"\0")
