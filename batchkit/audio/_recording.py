"""What all kinds of sound file share, and the cutting of a segment at another rate."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile

MOST_SAMPLES = 1 << 30  # In memory at once, over all channels.
HIGHEST_RATE = 768_000
NO_PARTS = "This file cannot be read in parts. Convert it to FLAC, or cut it into shorter ones."
_BLOCK = 1 << 15  # Samples that stay in the processor's cache.
_MARGIN = 192  # How far soxr's filter reaches, in samples of the lower rate.


class Recording(Protocol):
    """A sound whose length is known. It may not be decoded yet."""

    rate: int
    channels: int
    length: int

    def read(self, start: int, stop: int) -> Array:
        """Just these samples, of which there are some, as (samples, channels) float32 or int16."""


class Whole:
    """A sound that has to be decoded to its end, to learn its length or where a sample is."""

    def __init__(self, parts: Iterable[Array], rate: int, channels: int) -> None:
        self.rate, self.channels, self.length = rate, channels, 0
        self._parts = []
        for part in parts:
            self._parts.append((self.length, part))
            self.length += len(part)
            check_length(self.length, rate, channels, NO_PARTS)

    def read(self, start: int, stop: int) -> Array:
        return np.concatenate(
            [part[max(start - at, 0) : stop - at] for at, part in self._parts if at < stop]
        )


def check_length(length: float, rate: int, channels: int, mend: str = "") -> None:
    if length * channels > MOST_SAMPLES:
        raise BadFile(
            f"would have {length / rate:,.0f} seconds in memory, which at {rate:,} Hz are "
            f"{length * channels:,.0f} samples, and the limit is {MOST_SAMPLES:,}.\n"
            + (mend or "Decode a part of it with seconds=.")
        )


def length_at(recording: Recording, rate: int) -> int:
    return (2 * recording.length * rate + recording.rate) // (2 * recording.rate)


def segment(recording: Recording, rate: int, start: int, stop: int, mono: bool) -> Array:
    """``whole[start:stop]``, where ``whole`` would be all of the sound at ``rate``."""
    own, channels = recording.rate, 1 if mono else recording.channels
    stop = min(stop, length_at(recording, rate))
    if stop <= start:
        return np.zeros((0,) if mono else (0, channels), np.float32)
    check_length(stop - start, rate, channels)
    # The filter has the phase that it has in the whole only from a moment that both rates sample.
    shared = math.gcd(own, rate)
    up, down = rate // shared, own // shared
    margin = 0 if own == rate else _MARGIN * rate // min(own, rate)
    moment = max(start - margin, 0) // up
    first, last = moment * down, min(-(-(stop + margin) * down // up), recording.length)
    check_length(last - first, own, recording.channels)
    samples = _as_floats(recording.read(first, last), mono)
    if own == rate:
        return samples
    import soxr

    samples = soxr.resample(samples, own, rate, "HQ")[start - moment * up : stop - moment * up]
    if missing := stop - start - len(samples):  # soxr may round half a sample the other way.
        samples = np.pad(samples, [(0, missing), (0, 0)][: samples.ndim])
    return samples


def _as_floats(samples: Array, mono: bool) -> Array:
    scale = 2.0**-15 if samples.dtype == np.int16 else 1.0
    if not mono:
        return samples * np.float32(scale)
    mean = np.empty(len(samples), np.float32)
    for at in range(0, len(samples), _BLOCK):
        mean[at : at + _BLOCK] = _sum_of_channels(samples[at : at + _BLOCK])
    mean *= scale / samples.shape[1]
    return mean


def _sum_of_channels(samples: Array) -> Any:
    """Ten times as quick as numpy's sum over so short an axis."""
    if samples.shape[1] == 2 and samples.dtype == np.int16 and samples.flags.c_contiguous:
        pairs = samples.view(np.int32)[:, 0]  # Shifts are vectorised, and strided sums are not.
        return (pairs << 16 >> 16) + (pairs >> 16)
    first, *others = samples.astype(np.float32, copy=False).T
    return sum(others, first)
