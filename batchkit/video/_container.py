"""Opening a video file with FFmpeg, and what its header alone can tell."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import av

from batchkit._media._containers import open_with_pyav, shortfall
from batchkit._media._file import BadFile, broken

from ._clip import MOST_FRAMES

_MOST_PIXELS = 8192 * 8192

_OPTIONS = {
    # FFmpeg goes by a file's content, and playlists would make it open whatever they name.
    "format_whitelist": "mov,matroska,avi,mpegts",
    "protocol_whitelist": "none",
    # Otherwise opening decodes some frames, which takes as long as a short clip does.
    "codec_whitelist": "none",
}


class Container:
    """The packets of a file's video track: the first, or the stream with that number."""

    def __init__(self, file: BinaryIO, track: int | None) -> None:
        if not file.seek(0, os.SEEK_END):
            raise broken("video", "it is empty")
        self.file = file
        file.seek(0)
        try:
            self._opened = open_with_pyav(file, None, _OPTIONS)
        except av.FFmpegError as error:
            raise BadFile(
                "is cut or broken, or is no MP4, MOV, Matroska, WebM, AVI or MPEG-TS file "
                f"({error.strerror}).\nReplace it or leave it out."
            ) from error
        self.kind: str = self._opened.format.name.partition(",")[0]
        if reason := shortfall(self.kind, file):
            raise broken("video", reason)
        cover = av.stream.Disposition.attached_pic
        tracks = [each for each in self._opened.streams.video if not each.disposition & cover]
        tracks = [each for each in tracks if track in (None, each.index)]
        if not tracks or tracks[0].codec_context is None:
            raise BadFile("has no video track that FFmpeg can decode.\nLeave it out.")
        self.stream = tracks[0]
        check_frame(self.stream.codec_context.height, self.stream.codec_context.width)
        check_length(self.stream.frames)
        for other in self._opened.streams:
            if other is not self.stream:
                other.discard = av.stream.Discard.all

    def decoder(self) -> Any:
        """The track's decoder, which outlives the container."""
        decoder = _limited(self.stream.codec_context)
        if decoder.name == "h264":
            # Else it guesses how far frames are reordered, and drops one if the guess was low.
            decoder.options["strict"] = "strict"
        else:
            # H.264 would then refuse any start in an open group. It marks what it has patched up.
            decoder.options["err_detect"] = "explode"
        return decoder

    def plain_decoder(self) -> Any:
        """Another, whose ``has_b_frames`` is what the track states, and whose pixels are rough."""
        own = self.stream.codec_context
        decoder = _limited(av.CodecContext.create(own.name, "r"))
        decoder.extradata = own.extradata
        decoder.options["skip_loop_filter"] = "all"
        return decoder

    def packets(self) -> Iterator[Any]:
        return (packet for packet in self._opened.demux(self.stream) if packet.size)

    def seek(self, stamp: int) -> None:
        """Go to somewhere near a time stamp."""
        self._opened.seek(stamp, stream=self.stream)

    def close(self) -> None:
        """Else a circle of references keeps the decoder's frames until Python collects garbage."""
        self._opened.close()


def _limited(decoder: Any) -> Any:
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(2 * _MOST_PIXELS)}  # It counts padding too.
    return decoder


def check_frame(height: int, width: int) -> None:
    if height * width > _MOST_PIXELS:
        raise BadFile(
            f"has frames of {width} by {height} pixels, and the limit is {_MOST_PIXELS:,} pixels."
            "\nShrink it."
        )


def check_length(frames: int) -> None:
    if frames > MOST_FRAMES:
        raise BadFile(f"has more than {MOST_FRAMES:,} frames.\nCut it into several files.")
