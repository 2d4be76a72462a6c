"""Training on long recordings: a random 5 s segment of each, in mono at 16 kHz, on two workers.

The peer knows each file's length beforehand, decodes only the segment, and resamples with the same
filter as ours. soundfile and soxr, called directly, are no quicker than librosa.
"""

import os
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from . import Job, Peer, Side, ours, torch_loader
from ._job import our_loader
from ._rows import fields

BATCH, FILES = 16, 24 * 16
RATE, SECONDS = 16_000, 5
FILE_RATE, FILE_SECONDS = 44_100, 180


def write_recordings(folder: Path) -> None:
    """A chord that swells, over soft noise, which FLAC shrinks to about half as it does music."""
    import soundfile

    time = np.arange(FILE_RATE * 10, dtype=np.float32)[:, None] / FILE_RATE
    chord = sum(np.sin(2 * np.pi * time * np.array([f, f * 1.5])) for f in (220, 277, 330, 880))
    noise = np.random.default_rng(0).standard_normal(chord.shape)
    piece = 0.05 * chord * (1.2 + np.sin(2 * np.pi * time)) + 0.003 * noise
    for kind in "wav", "flac", "mp3":
        (folder / kind).mkdir(parents=True)
        first = folder / kind / f"0.{kind}"
        options = {"compression_level": 0.6, "bitrate_mode": "CONSTANT"} if kind == "mp3" else {}
        with soundfile.SoundFile(first, "w", FILE_RATE, 2, **options) as file:
            for _ in range(FILE_SECONDS // 10):
                file.write(piece)
        for number in range(1, FILES):
            os.link(first, first.with_stem(str(number)))


def our_segments(folder: Path, num_workers: int, kind: str) -> Any:
    import batchkit as bk

    decode = bk.audio.Decode("data", RATE, seconds=SECONDS, start="random")
    files = bk.sources.Folder(folder / kind)
    return our_loader(files, BATCH, shuffle=True, transform=decode, num_workers=num_workers)


class Segments:
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(map(str, folder.iterdir()))
        self[0]  # The workers inherit what it imports.

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> dict[str, Any]:
        import librosa

        start = random.uniform(0, FILE_SECONDS - SECONDS)
        return {"data": librosa.load(self.paths[row], sr=RATE, offset=start, duration=SECONDS)[0]}


def torch_with_librosa(folder: Path, num_workers: int, kind: str) -> Any:
    return torch_loader(Segments(folder / kind), BATCH, num_workers, shuffle=True)


def summary(batches: Iterable[Any]) -> object:
    """The segments are random, so this compares their number, their layout and their loudness."""
    sounds = [fields(batch)["data"] for batch in batches]
    loudness = np.mean([sound[:, ::7].std() for sound in sounds])
    return len(sounds), {(s.dtype.name, s.shape) for s in sounds}, round(float(loudness), 2)


def job(kind: str, goal: float) -> Job:
    settings = {"num_workers": 2, "kind": kind}
    librosa = Side("torch with librosa", torch_with_librosa, settings, ("torch", "librosa"))
    return Job(
        f"sound-{kind}",
        f"random segments of 5 s at 16 kHz, from stereo {kind.upper()} files of 3 minutes",
        ours(our_segments, "soundfile", "soxr", workers=[2], kind=kind),
        [Peer("torch with librosa", goal, [librosa])],
        write_recordings,
        summary,
        most_rounds=5,
    )


JOBS = [job("wav", 3), job("flac", 1.4), job("mp3", 1.4)]
