"""AAC, and the sound in MP4 and Matroska files, through PyAV.

An AAC decoder fills some bands with noise from a generator that runs on through the file, so its
samples depend on where it started. It is therefore started anew at fixed packets, for a whole file
as for a segment.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from batchkit._core._errors import Unavailable, require
from batchkit._core._tensors import Array
from batchkit._media._containers import open_with_pyav, shortfall
from batchkit._media._file import BadFile, broken

from ._recording import NO_PARTS, Recording, Whole, check_length

_FORMATS = {"MP4": "mov", "Matroska": "matroska", "AAC": "aac"}
# Opening a file decodes some of each stream, to learn its rate. A video's frames are not needed.
_OPTIONS = {"codec_whitelist": "aac,ac3,alac,eac3,flac,mp3float,opus,vorbis"}
_RUN = 512  # Packets from one start of the decoder to the next.
_WARM_UP = 32  # HE-AAC repeats the settings of its upper bands only about once a second.


def open_container(file: BinaryIO, kind: str, stack: contextlib.ExitStack) -> Recording:
    # No row is at fault, so max_errors must not skip them all.
    av = require("av", f"The sound in {kind} files (the extra 'video')", Unavailable)
    if reason := shortfall(_FORMATS[kind], file):
        raise broken(kind, reason)
    file.seek(0)
    with _pyavs_errors(kind):
        container = stack.enter_context(open_with_pyav(file, _FORMATS[kind], _OPTIONS))
        if not container.streams.audio:
            raise BadFile("has no sound.\nLeave it out.")
        stream = container.streams.best("audio") or container.streams.audio[0]
        codec = stream.codec_context
        if codec is None or not (codec.sample_rate and codec.channels):
            raise broken(kind, "its sound is of an unknown kind")
        codec.thread_count = 1
        for other in container.streams.video:
            other.discard = av.stream.Discard.all
        packets = _packets(stream)
        first = list(itertools.islice(packets, 1))
        if kind == "MP4" and codec.name == "aac" and first:
            track = _AacTrack(stream, first[0])
            if track.is_regular:
                return track
        if kind != "AAC" and container.duration:  # That of bare AAC is only a guess.
            length = container.duration / av.time_base * codec.sample_rate
            check_length(length, codec.sample_rate, codec.channels, NO_PARTS)
        shape = codec.sample_rate, codec.channels
        every = itertools.chain(first, packets, [None])
        frames = (frame for packet in every for frame in codec.decode(packet))
        return Whole((_samples(frame, *shape) for frame in frames), *shape)


@contextlib.contextmanager
def _pyavs_errors(kind: str) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise broken(kind, error.strerror) from error


def _packets(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise broken("sound", "a packet is incomplete")
        if packet.size:
            yield packet


def _samples(frame: Any, rate: int, channels: int) -> Array:
    if (frame.rate, frame.layout.nb_channels) != (rate, channels):
        raise BadFile("changes its rate or its channels midway.\nConvert it or leave it out.")
    array = frame.to_ndarray()
    samples: Array = array.T if frame.format.is_planar else array.reshape(-1, channels)
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    half = 1 << 8 * samples.itemsize - 1
    return samples.astype(np.float32) / np.float32(half) - np.float32(samples.dtype.kind == "u")


class _AacTrack:
    """AAC in an MP4 file, in which a packet's number follows from its time if it is regular."""

    def __init__(self, stream: Any, first: Any) -> None:
        self._stream, self._origin = stream, first.pts or 0
        self.rate, self.channels = stream.codec_context.sample_rate, stream.codec_context.channels
        self._per_tick = stream.time_base * self.rate
        self._per_packet = sum(frame.samples for frame in self._decoder()(first))
        self._delay = round(((stream.start_time or 0) - self._origin) * self._per_tick)
        held = stream.frames * self._per_packet - self._delay
        stated = round((stream.duration or 0) * self._per_tick)
        self.length = min(held, stated)
        self.is_regular = self._delay >= 0 < held and abs(held - stated) < 3 * self._per_packet

    def _decoder(self) -> Any:
        import av

        codec = av.CodecContext.create("aac", "r")
        codec.extradata, codec.thread_count = self._stream.codec_context.extradata, 1
        # A bare copy of a packet gives all its samples, whatever the container says of them.
        return lambda packet: codec.decode(av.Packet(bytes(packet)))

    def _from(self, number: int) -> Iterator[Any]:
        stream = self._stream
        for target in (number, 0):
            time = self._origin + int(target * self._per_packet / self._per_tick)
            stream.container.seek(time, stream=stream)
            packets = _packets(stream)
            for packet in itertools.islice(packets, 1):
                at, off = divmod((packet.pts - self._origin) * self._per_tick, self._per_packet)
                if not off and at <= number:  # Otherwise the times waver, and packets are counted.
                    return itertools.islice(itertools.chain([packet], packets), number - at, None)
        raise broken("MP4", "its packets are not where its index says")

    def read(self, start: int, stop: int) -> Array:
        start, stop, per_packet = start + self._delay, stop + self._delay, self._per_packet
        first, last = start // per_packet, -(-stop // per_packet)
        parts, at = [], max(first // _RUN * _RUN - _WARM_UP, 0)
        held: list[Any] = []
        with _pyavs_errors("MP4"):
            packets = self._from(at)
            for run in range(first // _RUN * _RUN, last, _RUN):
                held = held[-_WARM_UP:]
                begin, end, decode = at - len(held), min(run + _RUN, last), self._decoder()
                held += itertools.islice(packets, end - at)
                at = end
                for number, packet in enumerate(held, begin):
                    frames = decode(packet)
                    if number >= max(run, first):
                        parts += [_samples(frame, self.rate, self.channels) for frame in frames]
        if sum(map(len, parts)) != (last - first) * per_packet:
            raise broken("MP4", "it has fewer samples than it says")
        return np.concatenate(parts)[start - first * per_packet : stop - first * per_packet]
