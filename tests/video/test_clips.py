"""A clip is that part of a full decode."""

import numpy as np
import pytest

import batchkit as bk
from tests.video.videos import (
    COUNT,
    KINDS,
    RATE,
    UNEVEN,
    batches,
    clip,
    encode,
    file_of,
    full_decode,
)

pytestmark = pytest.mark.main_env("av")

# FFmpeg's own time stamps jump back in these, or are made up.
RETIMED = ("two edits", "two joined", "h264 in avi", "mpeg4 in avi")
RETIMED += ("h264 stamped as it came", "hevc stamped as it came")


@pytest.mark.parametrize("kind", KINDS)
def test_every_clip_equals_that_part_of_a_full_decode(kind, tmp_path):
    pixels, times = full_decode(file_of(kind))
    times = np.arange(len(pixels)) / RATE if kind in RETIMED else times
    (path := tmp_path / "video").write_bytes(file_of(kind))
    assert np.array_equal(clip(file_of(kind)), pixels)
    rng = np.random.default_rng(0)
    for first in rng.permutation(len(pixels)):
        frames, stride = rng.choice([1, 1, 3, 6]), rng.choice([1, 2, 4, 17])
        made = clip(path, frames=frames, stride=stride, start=times[first])
        assert np.array_equal(made, pixels[first::stride][:frames]), (first, frames, stride)

    firsts = rng.integers(0, len(pixels) - 5, 24)
    rows = {"x": [str(path)] * len(firsts), "t": times[firsts].astype(np.float32)}
    made = [row["x"] for row in batches(rows, bk.video.Decode("x", frames=2, stride=5, start="t"))]
    assert np.array_equal(np.concatenate(made), pixels[firsts[:, None] + [0, 5]])


@pytest.mark.parametrize("fps", [3, 10, 25, 60])
@pytest.mark.parametrize("start", [0, 0.333, 4.9])
def test_fps_takes_the_nearest_frames_by_time(fps, start):
    data = file_of("a variable rate")
    wanted = start + np.arange(12) / fps
    wanted = wanted[wanted <= (UNEVEN[-1] + 1) / RATE + 1e-9]
    nearest = np.abs(wanted[:, None] - np.divide(UNEVEN, RATE)).round(9).argmin(1)
    made = clip(data, frames=12, fps=fps, start=start)
    assert len(made) and np.array_equal(made, full_decode(data)[0][nearest])


def test_a_files_own_rate_gives_each_frame_once_although_its_times_are_rounded():
    for count in (10, 11, 12):
        data = encode(container="matroska", stamps=range(count), rate=30)
        assert np.array_equal(clip(data, fps=30), full_decode(data)[0])


@pytest.mark.parametrize("step", [{"stride": 5}, {"fps": 5}])
def test_a_random_or_central_clip_lies_anywhere_that_it_fits(step):
    data = file_of("h264")
    fitting = [full_decode(data)[0][first::5][:10].tobytes() for first in range(5)]
    decode = bk.video.Decode("x", frames=10, start="random", **step)
    (batch,) = batches([{"x": data}] * 40, decode, 40, seed=0)
    assert {made.tobytes() for made in batch["x"]} == set(fitting)
    assert clip(data, frames=10, start="center", **step).tobytes() == fitting[2]


@pytest.mark.parametrize("size", [None, (8, 8)])
def test_a_short_file_gives_what_it_has_for_pad_to_fill(size):
    files = [file_of("h264"), encode(stamps=range(7))]
    decode = bk.video.Decode("x", size, frames=5, stride=3, start="center")
    (batch,) = batches([{"x": data} for data in files], decode, fields={"x": bk.Pad()})
    assert np.array_equal(batch["x"][1, :3], clip(files[1], size)[::3])
    assert not batch["x"][1, 3:].any()
    assert clip(files[1], size, start=1).shape == (0, *batch["x"].shape[2:])


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_turned_video_comes_upright(degrees, mirrored):
    data = encode(stamps=range(3), turn=(degrees, mirrored))
    upright = np.rot90(full_decode(data)[0], degrees // 90, (1, 2))
    assert np.array_equal(clip(data), upright[:, :, ::-1] if mirrored else upright)


@pytest.mark.main_env
@pytest.mark.parametrize(
    "options",
    [
        {"size": 20},
        {"size": (20, 30)},
        {"size": 16, "crop": 0.875, "mean": 0.5, "std": [0.2, 0.3, 0.4], "channels_first": True},
    ],
)
def test_each_frame_is_framed_as_a_picture_would_be(options):
    decode = bk.images.Decode("x", **options)
    right = [decode({"x": frame})["x"] for frame in full_decode(file_of("vp9"))[0][:3]]
    assert np.array_equal(clip(file_of("vp9"), frames=3, **options), right)


def test_one_crop_and_flip_serve_all_frames_of_a_clip():
    decode = bk.video.Decode("x", 16, frames=3, fps=1000, crop="random", flip=True)
    (batch,) = batches([{"x": file_of("h264")}] * 8, decode, 8)
    assert (batch["x"] == batch["x"][:, :1]).all()
    assert len({made.tobytes() for made in batch["x"]}) == 8


def test_a_clip_keeps_the_size_of_its_first_frame():
    small, large = (encode(container="mpegts", size=(side, side)) for side in (32, 64))
    made = clip(small + large, stride=COUNT)
    assert np.array_equal(made, [clip(small)[0], clip(large, (32, 32))[0]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames"),
        ({"stride": 1.5}, "stride"),
        ({"fps": 0}, "fps must be above 0"),
        ({"fps": "30"}, "fps must be a number"),
        ({"fps": 5, "stride": 2}, "not both"),
        ({"start": "random"}, "frames=16"),
        ({"start": -1}, "start"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bk.video.Decode("x", **options)
