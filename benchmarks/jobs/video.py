"""Clips and single frames of H.264 files, on two workers.

The peers seek by the header's rate, which is right for these files. They convert only the frames
that they keep, decode on one thread for each worker, and resize with OpenCV's quickest filter.
"""

import functools
import math
import os
import random
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from . import Job, Peer, Side, ours, torch_loader
from ._job import our_loader
from ._rows import fields
from .jpeg import SIDE, random_box

HEIGHT, WIDTH, RATE = 360, 640, 30
FRAMES, STRIDE, CLIPS = 16, 4, 48
LONG_FILES, LONG_SECONDS, ROWS = 4, 300, 160


def write_scene(path: Path, group: int) -> None:
    """Ten seconds of a camera that pans over one photograph, while another crosses it."""
    import av
    import skimage.data
    from PIL import Image

    photographs = Path(skimage.data.__file__).parent
    scene = Image.open(photographs / "coffee.png").convert("RGB").resize((960, 640), Image.LANCZOS)
    thing = Image.open(photographs / "chelsea.png").convert("RGB").resize((225, 150))
    noise = np.random.default_rng(0).integers(0, 6, (7, HEIGHT, WIDTH, 1), np.uint8)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", RATE, {"preset": "faster", "g": str(group)})
        stream.height, stream.width = HEIGHT, WIDTH
        for number in range(10 * RATE):
            left, top = 150 + 140 * math.sin(number / 50), 130 + 120 * math.cos(number / 70)
            box = left, top, left + WIDTH + number / 20, top + HEIGHT + number / 35
            picture = scene.resize((WIDTH, HEIGHT), Image.BILINEAR, box)
            picture.paste(thing, (2 * number - 100, 100 + number // 5))
            pixels = np.minimum(np.asarray(picture), 250) + noise[number % 7]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())


def write_short(folder: Path) -> None:
    """More files than a worker keeps open."""
    (folder / "files").mkdir()
    write_scene(folder / "scene.mp4", 2 * RATE)
    for number in range(CLIPS):
        os.link(folder / "scene.mp4", folder / "files" / f"{number}.mp4")


def write_long(folder: Path, group: int = RATE) -> None:
    import av

    write_scene(folder / "scene.mp4", group)
    with av.open(folder / "0.mp4", "w") as file:
        for repeat in range(LONG_SECONDS // 10):
            with av.open(folder / "scene.mp4") as scene:
                if not repeat:
                    stream = file.add_stream_from_template(scene.streams.video[0])
                for packet in filter(lambda packet: packet.size, scene.demux()):
                    shift = int(10 * repeat / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    file.mux(packet)
    for number in range(1, LONG_FILES):
        os.link(folder / "0.mp4", folder / f"{number}.mp4")


def write_dense(folder: Path) -> None:
    """As robotics datasets are written, for random access."""
    write_long(folder, 2)


def moments(folder: Path) -> list[dict[str, Any]]:
    places = np.random.default_rng(0).integers(0, (LONG_FILES, LONG_SECONDS * RATE), (ROWS, 2))
    return [
        {"data": str(folder / f"{file}.mp4"), "time": frame / RATE}
        for file, frame in places.tolist()
    ]


def our_clips(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    decode = bk.video.Decode(
        "data", SIDE, frames=FRAMES, stride=STRIDE, start="random", crop="random", flip=True
    )
    source = bk.sources.Folder(folder / "files")
    return our_loader(source, 4, shuffle=True, transform=decode, num_workers=num_workers)


def our_frames(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    decode = bk.video.Decode("data", (SIDE, SIDE), frames=1, start="time")
    return our_loader(moments(folder), 8, shuffle=True, transform=decode, num_workers=num_workers)


class WithOpenCV:
    def __init__(self, path: str) -> None:
        import cv2

        self.file = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        self.count = int(self.file.get(cv2.CAP_PROP_FRAME_COUNT))

    def read(self, numbers: range) -> Iterable[np.ndarray]:
        import cv2

        self.file.set(cv2.CAP_PROP_POS_FRAMES, numbers[0])
        for number in range(numbers[0], numbers[-1] + 1):
            self.file.grab()
            if number in numbers:
                yield cv2.cvtColor(self.file.retrieve()[1], cv2.COLOR_BGR2RGB)


class WithPyAV:
    def __init__(self, path: str) -> None:
        import av

        self.file = av.open(path)
        self.stream = self.file.streams.video[0]
        self.stream.thread_count = 1
        self.count = self.stream.frames

    def read(self, numbers: range) -> Iterable[np.ndarray]:
        start = int(Fraction(numbers[0], RATE) / self.stream.time_base)
        self.file.seek(start, stream=self.stream)
        for frame in self.file.decode(self.stream):
            if (number := round(frame.time * RATE)) in numbers:
                yield frame.to_ndarray(format="rgb24", threads=1)
            if number >= numbers[-1]:
                return


class Clips:
    def __init__(self, folder: Path, reader: Any) -> None:
        self.paths, self.reader = sorted(map(str, (folder / "files").iterdir())), reader

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> dict[str, Any]:
        import cv2

        cv2.setNumThreads(0)
        video = self.reader(self.paths[row])
        first = random.randrange(video.count - (FRAMES - 1) * STRIDE)
        left, top, right, bottom = random_box(HEIGHT, WIDTH)
        clip, is_flipped = np.empty((FRAMES, SIDE, SIDE, 3), np.uint8), random.random() < 0.5
        for out, frame in zip(clip, video.read(range(first, first + FRAMES * STRIDE, STRIDE))):
            cv2.resize(frame[top:bottom, left:right], (SIDE, SIDE), out)
            if is_flipped:
                cv2.flip(out, 1, out)
        return {"data": clip}


class Frames:
    def __init__(self, folder: Path, reader: Any) -> None:
        self.rows, self.reader = moments(folder), reader

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> dict[str, Any]:
        import cv2

        cv2.setNumThreads(0)
        path, time = self.rows[row].values()
        number = round(time * RATE)
        (frame,) = self.reader(path).read(range(number, number + 1))
        return {"data": cv2.resize(frame, (SIDE, SIDE))[None], "time": time}


READERS = {"OpenCV": WithOpenCV, "PyAV": WithPyAV}


def torch_clips(folder: Path, num_workers: int, library: str) -> Any:
    return torch_loader(Clips(folder, READERS[library]), 4, num_workers, shuffle=True)


def torch_frames(folder: Path, num_workers: int, library: str, kept: bool = False) -> Any:
    reader = functools.cache(READERS[library]) if kept else READERS[library]
    return torch_loader(Frames(folder, reader), 8, num_workers, shuffle=True)


def summary(batches: Iterable[Any]) -> object:
    """Crops and filters differ, so this compares the count, the layout, and which colour leads."""
    count, layouts, colours = 0, set(), np.zeros(3)
    for batch in map(fields, batches):
        count += len(batch["data"])
        layouts.add((batch["data"].dtype.name, batch["data"].shape))
        colours += batch["data"][:, :, ::8, ::8].mean(axis=(0, 1, 2, 3))
    return count, layouts, colours.argsort().tolist()


def sides(start: Any, *libraries: str, **settings: Any) -> list[Side]:
    each = [{"num_workers": 2, "library": library, **settings} for library in libraries]
    return [Side("torch", start, one, ("torch", "av", "cv2")) for one in each]


def frames_job(name: str, keys: str, write: Any) -> Job:
    return Job(
        name,
        f"single frames by time, from four H.264 files of five minutes with {keys}, resized to 224",
        ours(our_frames, "av", workers=[2]),
        [
            Peer("the faster of OpenCV and PyAV", 2, sides(torch_frames, *READERS)),
            Peer("PyAV with its files kept open", None, sides(torch_frames, "PyAV", kept=True)),
        ],
        write,
        summary,
        most_rounds=3,
    )


JOBS = [
    Job(
        "video-clips",
        "16 frames at a stride of 4 from H.264 files of 640x360 pixels, cropped at random to 224",
        ours(our_clips, "av", workers=[2]),
        [Peer("the faster of OpenCV and PyAV", 1.4, sides(torch_clips, *READERS))],
        write_short,
        summary,
        most_rounds=4,
    ),
    frames_job("video-frames", "a key frame each second", write_long),
    frames_job("video-frames-dense", "every other frame a key frame", write_dense),
]
