"""Clips in a loader: from any source, on any workers, and from files that stay open."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import batchkit as bk
from tests.shards import tar_bytes
from tests.video.videos import RATE, batches, clip, encode, file_of, full_decode

pytestmark = pytest.mark.main_env("av")

KINDS = ["h264 with open groups", "hevc", "vp9", "av1", "a variable rate", "fragments"]


def random_clips(field):
    return bk.video.Decode(field, 16, frames=3, stride=4, start="random", crop="random", flip=True)


def joined(source, field, decode=None, **options):
    made = batches(source, decode or random_clips(field), seed=0, **options)
    return np.concatenate([batch[field] for batch in made])


@pytest.fixture
def paths(tmp_path):
    for number, kind in enumerate(KINDS):
        (tmp_path / f"{number}.mp4").write_bytes(file_of(kind))
    return sorted(map(str, tmp_path.iterdir()))


def test_clips_are_the_same_on_any_workers_and_after_a_resume(paths):
    rows = [{"x": path} for path in paths for _ in range(6)]
    # This leaves the files open, at the same place for all workers that are forked from here.
    right = joined(rows, "x", shuffle=True)
    for pool in (bk.Processes(), bk.Threads()):
        assert np.array_equal(joined(rows, "x", shuffle=True, num_workers=2, pool=pool), right)
    one_by_one = random_clips("x") + (lambda row: row)
    assert np.array_equal(joined(rows, "x", one_by_one, shuffle=True), right)

    options = {"transform": random_clips("x"), "shuffle": True, "seed": 0, "backend": "numpy"}
    with bk.Loader(rows, 4, **options) as first, bk.Loader(rows, 4, num_workers=2, **options) as on:
        next(iter(first))
        on.load_state_dict(first.state_dict())
        assert np.array_equal(np.concatenate([batch["x"] for batch in on]), right[4:])


def test_a_frames_colours_do_not_depend_on_what_was_read_before(tmp_path):
    tagged = "libx264", {"x264-params": "colormatrix=bt709:fullrange=on"}
    (path := tmp_path / "a.ts").write_bytes(encode(container="mpegts") + encode(tagged, "mpegts"))
    pixels, _ = full_decode(path.read_bytes())
    for number in (3, 70, 3):
        assert np.array_equal(clip(path, frames=1, start=number / RATE)[0], pixels[number])


def test_threads_may_decode_one_file_at_once(paths):
    with ThreadPoolExecutor(4) as threads:
        made = threads.map(lambda n: clip(paths[0], frames=1, start=n / RATE)[0], range(50))
        assert np.array_equal(list(made), full_decode(file_of(KINDS[0]))[0])


def test_a_folder_and_a_shard_give_the_clips_of_their_files(paths, tmp_path):
    right = joined([{"x": file_of(kind)} for kind in KINDS], "x")
    assert np.array_equal(joined(bk.sources.Folder(tmp_path), "data"), right)
    names = [f"{n}.webm" if kind == "vp9" else f"{n}.mp4" for n, kind in enumerate(KINDS)]
    (tmp_path / "a.tar").write_bytes(tar_bytes(zip(names, map(file_of, KINDS))))
    shard = bk.sources.Tar(tmp_path / "a.tar")
    assert np.array_equal(joined(shard, "mp4", random_clips("mp4;webm")), right)


@pytest.mark.main_env
def test_a_hugging_face_column_gives_the_clips_of_its_files(paths):
    import datasets
    import pyarrow as pa

    table = pa.table({"x": [{"bytes": None, "path": path} for path in paths]})
    features = datasets.Features({"x": datasets.Video()})
    dataset = datasets.Dataset(table.cast(features.arrow_schema))
    assert dataset.features == features
    assert np.array_equal(joined(dataset, "x"), joined([{"x": path} for path in paths], "x"))


def test_each_of_a_list_of_files_has_its_own_start_and_draws(paths):
    decode = bk.video.Decode("x", frames=1, start="t", to="y")
    (batch,) = batches([{"x": paths[:2], "t": [0.4, 1.0]}] * 2, decode)
    right = [full_decode(file_of(KINDS[n]))[0][[frame]] for n, frame in enumerate([10, 25])]
    assert np.array_equal(batch["y"], [right, right])
    rows = [{"x": [paths[0], paths[1], paths[0]]}] * 3
    made = joined(rows, "x")
    assert np.array_equal(made, joined(rows, "x", random_clips("x") + (lambda row: row)))
    assert not np.array_equal(made[:, 0], made[:, 2])


@pytest.mark.parametrize("size", [None, (8, 8)])
def test_rows_that_share_a_group_of_pictures_read_it_once(size, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(
        encode(("libx264", {"qp": "0", "preset": "ultrafast"}), size=(160, 240))
    )
    decode = bk.video.Decode("x", size, frames=1, start="t")
    rows = [{"x": str(path), "t": n / RATE} for n in reversed(range(50))]
    loader = bk.Loader(rows, 50, transform=decode, backend="numpy")
    list(loader)
    before = psutil.Process().io_counters().read_chars
    list(loader)
    assert psutil.Process().io_counters().read_chars - before < 1.5 * path.stat().st_size


def test_only_the_needed_part_of_an_mp4_file_is_read(tmp_path):
    options = {"qp": "1", "preset": "superfast", "g": "6"}
    data = encode(("libx264", options), size=(160, 240), stamps=range(300))
    (tmp_path / "a.mp4").write_bytes(data)
    decode = bk.video.Decode("data", frames=1, start=9)
    batches([{"data": data}], decode)
    before = psutil.Process().io_counters().read_chars
    (batch,) = batches(bk.sources.Folder(tmp_path), decode)
    assert psutil.Process().io_counters().read_chars - before < len(data) / 3
    assert np.array_equal(batch["data"][0, 0], full_decode(data)[0][9 * RATE])


def test_a_decoders_frames_are_freed_without_a_garbage_collection():
    data = file_of("h264")
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        clip(data, frames=1)
        gc.collect()
        assert "VideoCodecContext" not in {type(each).__name__ for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_only_a_few_files_stay_open(tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.mp4").write_bytes(file_of("h264"))
    batches(bk.sources.Folder(tmp_path), bk.video.Decode("data", frames=1))
    held = [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
    assert len(held) == 8


@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_that_has_changed_is_read_anew(in_place, paths):
    clip(paths[0], frames=1)
    if in_place:
        with open(paths[0], "wb") as file:
            file.write(file_of(KINDS[1]))
    else:
        os.replace(paths[1], paths[0])
    assert np.array_equal(clip(paths[0]), full_decode(file_of(KINDS[1]))[0])
