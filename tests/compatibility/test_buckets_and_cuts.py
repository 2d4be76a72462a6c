"""A trained model relies on Hash's buckets, and a resumed run on where its media are cut."""

import numpy as np
import pytest

import batchkit as bk
from tests.audio.sounds import by_soundfile
from tests.video.videos import file_of, full_decode


def second_epoch(sample, transform):
    """Four rows that differ only by their draws."""
    loader = bk.Loader([sample] * 4, 4, transform=transform, seed=11, backend="numpy")
    return loader.replay(1, 0)


def test_an_id_keeps_its_bucket():
    ids = ["north", "naïve", b"\xff", 7, -7, 2**63, 3.0, True, None]
    batch = bk.batchify([{"x": x} for x in ids], fields={"x": bk.Hash(1000)}, backend="numpy")
    assert batch["x"].tolist() == [76, 11, 631, 991, 164, 496, 717, 565, 0]


@pytest.mark.main_env
def test_the_views_of_a_picture_keep_their_crops_and_flips():
    sample = {"x": np.zeros((100, 100, 3), np.uint8), "at": np.arange(10_000).reshape(100, 100)}
    decode = bk.images.Decode("x", 100, crop="random", flip=True, views=2, masks="at")
    at = second_epoch(sample, decode)["at"]
    assert at[..., 0, 0].tolist() == [[413, 97], [881, 518], [410, 1146], [2853, 800]]
    assert at[..., -1, -1].tolist() == [[9599, 9228], [7804, 8699], [8698, 4286], [7707, 8086]]


@pytest.mark.main_env
def test_a_segment_of_sound_keeps_its_start():
    ramp = by_soundfile(np.arange(1000, dtype=np.float32)[:, None], 100, "WAV", "FLOAT")
    batch = second_epoch({"x": ramp}, bk.audio.Decode("x", seconds=1, start="random"))
    assert batch["x"][:, 0].tolist() == [718, 464, 647, 151]


@pytest.mark.main_env("av")
def test_a_clip_keeps_its_start():
    data = file_of("h264")
    frames = [frame.tobytes() for frame in full_decode(data)[0]]
    batch = second_epoch({"x": data}, bk.video.Decode("x", frames=4, stride=2, start="random"))
    assert [frames.index(clip[0].tobytes()) for clip in batch["x"]] == [0, 35, 31, 26]


@pytest.mark.main_env("av")
def test_a_clip_keeps_its_crop_and_flip():
    decode = bk.video.Decode("x", 2, frames=1, start="random", crop="random", flip=True)
    reds = second_epoch({"x": file_of("h264")}, decode)["x"][:, 0, 0, :, 0]
    # The file is encoded here, so its pixels depend a little on the encoder's version.
    assert np.allclose(reds, [[122, 139], [106, 102], [131, 86], [165, 100]], rtol=0, atol=4)
