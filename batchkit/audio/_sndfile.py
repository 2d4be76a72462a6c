"""What libsndfile decodes. It reads a cut file as a shorter one, so the cut is looked for here."""

from __future__ import annotations

import contextlib
import io
import os
import re
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

import numpy as np
import soundfile

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile, broken

from ._ogg import LONGEST_PAGE, check_pages, samples_of_last_page
from ._recording import NO_PARTS, Recording, Whole, check_length

_OPUS_WARM_UP = 1.0  # Seconds until the decoder has forgotten where it started.
_UNKNOWN_LENGTH = (1 << 63) - 1
_LAST_FRAMES = 2 * 4608  # Samples in two of the largest usual frames.


def _renew_lock() -> None:
    """soundfile 0.14 opens files under one lock, which another thread may hold during a fork."""
    soundfile.SoundFile._sf_error_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class SoundFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, to where it is, which decodes anew."""
        return False


class _ForCallbacks:
    """A damaged header makes libsndfile seek anywhere, and a callback's error would be printed."""

    def __init__(self, file: Any) -> None:
        self._file, self.readinto, self.tell = file, file.readinto, file.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        with contextlib.suppress(ValueError, OverflowError, OSError):  # It stays, as lseek does.
            self._file.seek(offset, whence)


@contextlib.contextmanager
def sndfiles_errors(kind: str) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise broken(kind, error.error_string.rstrip(".") or "it cannot be decoded") from error


def open_sndfile(file: BinaryIO, size: int, kind: str, stack: contextlib.ExitStack) -> Recording:
    file.seek(0)
    if kind in ("WAV", "AIFF"):
        _check_chunks(file, size, kind)
    last_page = samples_of_last_page(file, size) if kind == "Ogg" else 0
    file.seek(0)
    stated = re.search(rb"sample_count -i (\d+)", file.read(1024)) if kind == "SPHERE" else None
    given: Any = _ForCallbacks(file)
    file.seek(0)
    if not isinstance(file, io.BytesIO) and kind != "Ogg":  # Its pages are checked from here too.
        # libsndfile then reads without Python. It closes a descriptor that it cannot decode.
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        given = os.dup(file.fileno())
    with sndfiles_errors(kind):
        sound = stack.enter_context(SoundFile(given))
        if sound.frames == _UNKNOWN_LENGTH:  # It was written to a pipe.
            return _read_through(sound)
    if stated and sound.frames < int(stated[1]):
        raise broken(kind, f"it has {sound.frames:,} of {int(stated[1]):,} samples")
    tail = last_page + _LAST_FRAMES if kind in ("Ogg", "FLAC") else 0
    recording = _Seekable(file, sound, kind, tail)
    if kind == "FLAC" and sound.frames:
        try:
            recording.read(sound.frames - 1, sound.frames)
        except BadFile as error:
            raise broken(kind, "its end is missing") from error.__cause__
    return recording


class _Seekable:
    """It never seeks into the ``tail``. There Vorbis lands wrongly, and FLAC takes 50 ms."""

    def __init__(self, file: BinaryIO, sound: SoundFile, kind: str, tail: int) -> None:
        self._file, self._sound, self._kind, self._tail = file, sound, kind, tail
        self.rate, self.channels, self.length = sound.samplerate, sound.channels, sound.frames

    def read(self, start: int, stop: int) -> Array:
        sound, subtype = self._sound, self._sound.subtype
        warm_up = round(_OPUS_WARM_UP * self.rate) if subtype == "OPUS" else 0
        first = max(min(start - warm_up, self.length - self._tail), 0)
        if not soundfile.SoundFile.seekable(sound):  # As in GSM.
            first = 0
            check_length(stop, self.rate, self.channels, NO_PARTS)
        # numpy makes floats of 16 bits more quickly than libsndfile does.
        dtype = "int16" if subtype == "PCM_16" else "float32"
        with sndfiles_errors(self._kind):
            if first or self._kind == "FLAC":
                sound.seek(first)
            reached = self._file.tell()
            samples: Array = sound.read(stop - first, dtype, always_2d=True)[start - first :]
        if self._kind == "Ogg":
            check_pages(self._file, reached - 2 * LONGEST_PAGE, self._file.tell())
        if len(samples) < stop - start:
            raise broken(self._kind, "it has fewer samples than it says")
        if subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
            raise broken(self._kind, "some of its samples are NaN or infinite")
        return samples


def _read_through(sound: SoundFile) -> Recording:
    def parts() -> Iterator[Array]:
        while len(part := sound.read(1 << 16, "float32", always_2d=True)):
            yield part

    return Whole(parts(), sound.samplerate, sound.channels)


def _check_chunks(file: BinaryIO, size: int, kind: str) -> None:
    order: Literal["big", "little"] = "big" if file.read(4) in (b"RIFX", b"FORM") else "little"
    at, long = 12, None
    while at + 8 <= size:
        file.seek(at)
        head = file.read(24)
        stated, at = int.from_bytes(head[4:8], order), at + 8
        if head.startswith(b"ds64"):
            long = int.from_bytes(head[16:], order)
        elif head.startswith((b"data", b"SSND")):
            stated = stated if long is None else long
            # A writer to a pipe cannot know the size, and gives about the largest that there is.
            is_unknown = any(0 <= most - stated < 1 << 13 for most in (1 << 31, 1 << 32))
            if stated > size - at and not is_unknown:
                raise broken(kind, f"it has {size - at:,} of its {stated:,} bytes of samples")
            if not stated and size > at and not head[8:12].strip().isalnum():
                raise broken(kind, "its header was never finished, and says that it is empty")
            return
        at += stated + stated % 2
