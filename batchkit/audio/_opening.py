"""From a file to a recording. Its first bytes choose the decoder, never its name or the machine."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import BinaryIO

from batchkit._media._file import BadFile, broken, opened

from ._ffmpeg import open_container
from ._mp3 import Mp3, first_frame, tag_size
from ._recording import HIGHEST_RATE, Recording
from ._sndfile import open_sndfile

_FOR_SNDFILE = {
    b"RIFF": "WAV",
    b"RIFX": "WAV",
    b"RF64": "WAV",
    b"FORM": "AIFF",
    b"NIST": "SPHERE",
    b"fLaC": "FLAC",
    b"OggS": "Ogg",
}


@contextlib.contextmanager
def recording_in(file: bytes | str) -> Iterator[Recording]:
    with contextlib.ExitStack() as stack:
        recording = _open(stack.enter_context(opened(file)), stack)
        if not 0 < recording.rate <= HIGHEST_RATE:
            raise BadFile(
                f"has a rate of {recording.rate:,} Hz, and the limit is {HIGHEST_RATE:,}.\n"
                "Convert it or leave it out."
            )
        yield recording


def _open(file: BinaryIO, stack: contextlib.ExitStack) -> Recording:
    size, start = file.seek(0, os.SEEK_END), 0
    while True:
        file.seek(start)
        head = file.read(64)
        if not head.startswith(b"ID3"):
            break
        start += tag_size(head)
    is_wrapped_mp3 = head[8:16] == b"WAVEfmt " and head[20:22] == b"\x55\0"
    if (kind := _FOR_SNDFILE.get(head[:4])) and not is_wrapped_mp3:
        if start and kind != "FLAC":  # libsndfile would take the tag's size off the samples.
            file.seek(start)
            file, size = io.BytesIO(file.read()), size - start
        return open_sndfile(file, size, kind, stack)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return open_container(file, "MP4", stack)
    if head.startswith(b"\x1aE\xdf\xa3"):
        return open_container(file, "Matroska", stack)
    if head[:2] in (b"\xff\xf0", b"\xff\xf1", b"\xff\xf8", b"\xff\xf9"):
        _check_aac_frames(file, start, size)
        return open_container(file, "AAC", stack)
    if (first := first_frame(file, start)) is not None:
        return Mp3(file, size, first)
    found = f"it starts with {head[:16]!r}" if head else "it holds no sound at all"
    raise BadFile(
        f"is not a WAV, FLAC, MP3, Ogg, AAC, MP4, WebM, AIFF or SPHERE file: {found}.\n"
        "Convert it or leave it out."
    )


def _check_aac_frames(file: BinaryIO, at: int, size: int) -> None:
    """Bare AAC states no length but that of each frame."""
    while file.seek(at) < size and (head := file.read(7).ljust(7, b"\0"))[0] == 255:
        at += max(int.from_bytes(head[3:6], "big") >> 5 & 0x1FFF, 7)
    if at > size:
        raise broken("AAC", "it ends in the middle of a frame")
