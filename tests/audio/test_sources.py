import zipfile

import numpy as np
import pytest

import batchkit as bk
from tests.audio.sounds import decoded, file_of, same, sounds
from tests.shards import tar_bytes

pytestmark = pytest.mark.main_env
NAMED = {"0.wav": "wav", "1.flac": "flac", "2.mp3": "mp3", "3.m4a": "aac"}


@pytest.fixture
def files():
    return {name: file_of(kind) for name, kind in NAMED.items()}


@pytest.fixture
def folder(files, tmp_path):
    (tmp_path / "files").mkdir()
    for name, data in files.items():
        (tmp_path / "files" / name).write_bytes(data)
    return tmp_path / "files"


@pytest.fixture
def right(files):
    return [decoded(data, 8000, seconds=0.2) for data in files.values()]


def decode(field, **options):
    return bk.audio.Decode(field, 8000, seconds=0.2, **options)


def test_tar_shards_of_several_formats_give_one_field(files, right, tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([*files.items(), ("3.wav", files["3.m4a"])]))
    tar = bk.sources.Tar(tmp_path / "a.tar")
    batch = bk.Loader(tar, 4, transform=decode("wav;flac;mp3;m4a", to="sound")).peek()
    assert set(batch) == {"__key__", "sound"} and same(batch["sound"], right)
    assert same(sounds(tar, decode("flac;mp3;wav;m4a"), "flac"), right)
    assert bk.audio.durations(tar, "wav;flac;mp3", num_workers=2).tolist() == [3, 3, 3, 2]
    with pytest.raises(bk.SampleError, match=r"none of the fields \['wav', 'flac'\]"):
        sounds(tar, decode("wav;flac"), "wav")


def test_a_file_stays_only_as_long_as_a_decode_needs_it(folder, right):
    chain = decode("data", to="first") + decode("data", start=1, to="second")
    batch = bk.Loader(bk.sources.Folder(folder), 4, transform=chain, backend="numpy").peek()
    assert list(batch) == ["path", "first", "second"] and same(batch["first"], right)


def bytes_read():
    with open("/proc/thread-self/io") as file:
        return int(file.readline().split()[1])


def test_only_a_part_of_a_folders_file_is_read_unless_the_users_code_comes_first(folder, right):
    files = bk.sources.Folder(folder, "*.wav")
    renamed = bk.transforms.Rename(data="x") + decode("x")
    mix = bk.sources.Mix([bk.sources.Subset(files, [0]), bk.sources.Concat([files])], [1, 1])
    for source in files, mix:
        loader = bk.Loader(source, transform=renamed, backend="numpy")
        assert same(loader.peek()["x"], right[:1])
        before = bytes_read()
        loader.peek()
        assert bytes_read() - before < len(files[0]["data"]) / 4
    long = bk.transforms.Filter(lambda row: row["data"].startswith(b"RIFF")) + decode("data")
    assert same(sounds(bk.sources.Folder(folder), long, "data"), right[:1])


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": [3, 0, 5, 1]}])
def test_a_mix_of_folders_keeps_its_order_and_can_locate_its_rows(folder, options):
    def epochs(transform):
        parts = [bk.sources.Folder(folder, pattern) for pattern in ("[012].*", "3.*")]
        mix = bk.sources.Mix(parts, [2, 1], length=7)
        loader = bk.Loader(mix, 4, transform=transform, seed=5, **options)
        return [
            (list(batch["path"]), np.array(mix.locate(batch.indices)).tolist())
            for _ in range(3)
            for batch in loader
        ]

    assert epochs(decode("data")) == epochs(None)


def test_cached_sounds_are_decoded_once(folder, right, tmp_path):
    for _ in range(2):
        cached = bk.sources.Cached(bk.sources.Folder(folder), decode("data"), path=tmp_path / "c")
        assert same([row["data"] for row in cached], right)


def hugging_face(values, **options):
    """As it comes from Parquet files. datasets itself would need torchcodec to write it."""
    import datasets
    import pyarrow as pa

    audio = datasets.Audio(**options)
    features = {"x": audio, "both": datasets.List(audio), "film": datasets.Video()}
    features = datasets.Features({**features, "n": datasets.Value("int64")})
    films = [{"bytes": b"no video", "path": None}] * len(values)
    columns = {"x": values, "both": [[v, v] for v in values], "film": films}
    table = pa.table({**columns, "n": range(len(values))}, features.arrow_schema)
    return datasets.Dataset(table)


@pytest.fixture(params=[False, True], ids=["without-torchcodec", "with-torchcodec"])
def torchcodec(request, monkeypatch):
    """Either way datasets raises if it decodes: the video is none, and torchcodec may be absent."""
    import datasets

    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", request.param)
    return request.param


@pytest.mark.parametrize("holds", ["bytes", "path", "archive"])
def test_datasets_decodes_no_sound_or_video_on_the_way(files, folder, right, holds, torchcodec):
    values = [{"bytes": data, "path": name} for name, data in files.items()]
    if holds != "bytes":
        with zipfile.ZipFile(folder / "a.zip", "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        form = f"{folder}/{{}}" if holds == "path" else f"zip://{{}}::{folder}/a.zip"
        values = [{"bytes": None, "path": form.format(name)} for name in files]
    dataset = hugging_face(values)
    dropped = {"both": bk.Drop(), "film": bk.Drop()}
    joined = bk.sources.Concat([dataset.select([0]), bk.sources.Subset(dataset, [1, 2, 3])])
    stream = dataset.to_iterable_dataset()
    streams = [*map(bk.sources.Streams, (stream, [stream])), bk.sources.Interleave([stream])]
    for source in (dataset, joined, stream, *streams) if holds == "bytes" else [dataset]:
        assert same(sounds(source, decode("x"), "x", fields=dropped), right)
    assert bk.audio.durations(dataset, "both").tolist() == [6, 6, 6, 4]
    late = bk.transforms.Select("x", "n") + bk.transforms.Filter(lambda row: row["n"]) + decode("x")
    assert same(sounds(dataset, late, "x"), right[1:])
    pairs = sounds(dataset, bk.transforms.Select("both") + decode("both"), "both")
    assert same(pairs, [[sound, sound] for sound in right])
    for options in (
        {"transform": bk.transforms.Select("n")},
        {"fields": {**dropped, "x": bk.Drop()}},
    ):
        assert bk.Loader(dataset, 4, **options).peek()["n"].tolist() == [0, 1, 2, 3]
    assert dataset.features["x"].decode and dataset.features["both"].feature.decode


def test_a_columns_sampling_rate_holds_unless_decode_has_its_own(files, right):
    values = [{"bytes": data, "path": name} for name, data in files.items()]
    dataset = hugging_face(values, sampling_rate=8000).select_columns("x")
    assert same(sounds(dataset, bk.audio.Decode("x", seconds=0.2), "x", num_workers=1), right)
    assert len(sounds(dataset, bk.audio.Decode("x", 100, seconds=0.2), "x")[0]) == 20
    with pytest.raises(ValueError, match="asks for stream 1"):
        sounds(hugging_face(values, stream_index=1), decode("x"), "x")
    cut = hugging_face([{"bytes": files["0.wav"][:99], "path": "a.wav"}]).select_columns("x")
    with pytest.raises(bk.SampleError, match=r"'a\.wav' in field 'x' is a cut"):
        sounds(cut, decode("x"), "x")


def test_cached_keeps_a_columns_files_and_its_rate(files, right, torchcodec, tmp_path):
    values = [{"bytes": data, "path": name} for name, data in files.items()]
    dataset = hugging_face(values, sampling_rate=8000)
    at_its_rate = bk.transforms.Select("x") + bk.audio.Decode("x", seconds=0.2)
    for source, path in (dataset.to_iterable_dataset(), None), *[(dataset, tmp_path / "c")] * 2:
        assert same(sounds(bk.sources.Cached(source, path=path), at_its_rate, "x"), right)
    assert bk.sources.Cached(dataset, bk.transforms.Select("n"))[3] == {"n": 3}


@pytest.mark.parametrize("torchcodec", [False], indirect=True)
def test_a_columns_rate_follows_its_files_through_the_users_code(files, right, torchcodec):
    values = [{"bytes": data, "path": name} for name, data in files.items()]
    dataset, own = hugging_face(values, sampling_rate=8000), bk.audio.Decode("y", seconds=0.2)
    assert same(sounds(dataset, lambda row: own({"y": row["x"]}), "y", num_workers=1), right)
    moved = bk.transforms.Map(lambda row: {"y": row["x"]}) + own
    assert same(sounds(dataset.to_iterable_dataset(), moved, "y"), right)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_batch_has_each_rows_list_of_sounds_whole(files, right, num_workers):
    data = list(files.values())
    for cut in 1, 2:
        rows = [{"x": data[:cut]}, {"x": data[cut:]}]
        with bk.Loader(rows, 2, transform=decode("x"), num_workers=num_workers) as loader:
            ((first, second),) = [batch["x"] for batch in loader]
        assert same(first, right[:cut]) and same(second, right[cut:])
