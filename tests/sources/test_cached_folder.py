"""``Cached(path=)``."""

import dataclasses
import itertools
import json
import pickle
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Cached
from batchkit.transforms import Filter, FlatMap
from tests.support import Rows, Stream, plain

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noisy(row):
    draws = [bk.rng().random(), np.random.rand(), random.random()]
    return [{"row": row, "ids": [row] * (row % 5), "draws": draws}] * (row % 3)


def files(folder):
    return {name: (folder / name).read_bytes() for name in ("samples.bin", "index.bin")}


def test_values_come_back_as_serde_gives_them(tmp_path):
    picture = np.arange(60, dtype="u1").reshape(4, 5, 3)
    samples = [
        {"image": picture[:, ::2], "ids": [1, 70_000], "label": np.int16(3), "name": "é\ud800"},
        {"image": np.zeros((0, 2)), "ids": [], "big": [2**63, -1], "signed": [-1, 5], 7: [True]},
        (np.array(1.5), [np.array(["a"]), np.arange(3, dtype=">i4")], {"b": b"\0", "n": None}),
        [1, 2],
    ]
    cached = Cached(samples, path=tmp_path)
    assert [bk.serde.dumps(sample) for sample in cached] == list(map(bk.serde.dumps, samples))
    cached[0]["image"] += 1
    assert (pickle.loads(pickle.dumps(cached))[0]["image"] == picture[:, ::2]).all()


@pytest.mark.parametrize("source", [range(300), Rows(300, int), Stream(range(300))])
def test_workers_do_not_change_what_is_stored(source, tmp_path, capfd):
    state = random.getstate(), np.random.get_state()[1].tolist()
    cached = Cached(source, FlatMap(noisy), path=tmp_path / "0")
    assert state == (random.getstate(), np.random.get_state()[1].tolist())
    Cached(source, FlatMap(noisy), path=tmp_path / "2", num_workers=2)
    assert files(tmp_path / "0") == files(tmp_path / "2")
    assert capfd.readouterr().err.count("Caching") >= 2

    rows = [row for row in range(300) for _ in range(row % 3)]
    assert [sample["row"] for sample in cached] == rows == cached.locate(range(300)).tolist()
    assert len(np.unique([sample["draws"] for sample in cached])) == 600
    in_memory = Cached(source, FlatMap(noisy))
    assert [one["draws"][0] for one in cached] == [one["draws"][0] for one in in_memory]


def test_a_filter_may_leave_a_worker_no_rows_without_a_warning(tmp_path, caplog, capfd):
    cached = Cached(range(40), Filter(lambda row: row > 37), path=tmp_path, num_workers=1)
    assert list(cached) == [38, 39]
    assert "collate_fn" not in caplog.text + capfd.readouterr().err


@pytest.mark.parametrize("pool", [None, bk.Processes("spawn")])
def test_a_later_run_makes_no_row_again_and_gives_the_same_batches(pool, tmp_path, capfd):
    def make(row):
        print(row)
        return {"x": np.full(3, row, "f4")}

    first = bk.Loader(Cached(range(100), make, path=tmp_path / "a"), 16, shuffle=True)
    next(iter(first))
    state = first.state_dict()
    first.load_state_dict(state)
    expected = list(map(plain, first))
    (tmp_path / "a").rename(tmp_path / "b")
    for cached in (
        Cached(range(100), make, path=tmp_path / "b"),
        Cached(None, path=tmp_path / "b"),
    ):
        with bk.Loader(cached, 16, shuffle=True, num_workers=1, pool=pool) as later:
            later.load_state_dict(state)
            assert list(map(plain, later)) == expected
    assert capfd.readouterr().out.split() == list(map(str, range(100)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make_source", [lambda: range(200), lambda: iter(range(200))])
def test_a_build_goes_on_at_the_row_that_failed(make_source, workers, tmp_path):
    def failing(row):
        return noisy(row) if row != 150 else 1 / 0

    with pytest.raises(bk.SampleError, match=r"row 150 failed: ZeroDivisionError") as caught:
        Cached(make_source(), FlatMap(failing), path=tmp_path / "a", num_workers=workers)
    assert caught.value.index == 150
    with pytest.raises(bk.SourceError, match="only partly written"):
        Cached(None, path=tmp_path / "a")
    with pytest.raises(bk.SourceError, match="another transform"):
        Cached(make_source(), path=tmp_path / "a")
    made = []
    Cached(make_source(), FlatMap(lambda row: made.append(row) or noisy(row)), path=tmp_path / "a")
    assert made == list(range(200))
    with pytest.raises(bk.SampleError, match="row 150"):
        Cached(make_source(), FlatMap(failing), path=tmp_path / "a")
    Cached(make_source(), FlatMap(noisy), path=tmp_path / "whole")
    assert files(tmp_path / "a") == files(tmp_path / "whole")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_row_that_fails_is_traced_to_its_file(workers, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n')
    (tmp_path / "b.jsonl").write_text('{"text": "b"}\n{}\n')
    lines = bk.sources.JsonLines(tmp_path / "*.jsonl")
    with pytest.raises(bk.SampleError, match=r"(?s)row 1 of \S*b\.jsonl.*before this one are kept"):
        Cached(lines, lambda row: row["text"], path=tmp_path / "cached", num_workers=workers)


def test_a_stream_that_fails_or_ends_early_is_not_taken_for_complete(tmp_path):
    def stream():
        yield from range(100)
        raise OSError("the line is down")

    with pytest.raises(bk.SampleError, match="row 100 of the stream"):
        Cached(stream(), path=tmp_path, num_workers=1)
    with pytest.raises(bk.SourceError, match="ends after 50 rows, but 100 were cached"):
        Cached(iter(range(50)), path=tmp_path)
    assert list(Cached(iter(range(120)), path=tmp_path)) == list(range(120))


BUILD = """
import os, signal, sys, time, batchkit as bk
from batchkit.sources._cached import _writer
_writer._SAVE_SECONDS = 0
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.

def make(row):
    print(row, flush=True)
    if row == 200 and (number := sys.stdin.read()):
        os.kill(os.getpid(), int(number))
    time.sleep(0.001)
    return {"ids": [row] * 9}

cached = bk.sources.Cached(range(300), make, path=sys.argv[1], version=sys.argv[2] or None)
assert len(cached) == 300
"""


def start_build(path, number="", version=""):
    command = [sys.executable, "-c", BUILD, str(path), version]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, text=True, **pipes)
    with process.stdin:
        process.stdin.write(str(number))
    process.stdin = None
    return process


def rows_made(process, code=0):
    rows = list(map(int, process.communicate()[0].split()))
    assert process.returncode == code
    return rows


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_build_that_was_killed_goes_on(number, tmp_path):
    assert rows_made(start_build(tmp_path, int(number)), -number) == list(range(201))
    for name in ("samples.bin", "index.bin"):
        with open(tmp_path / name, "ab") as file:
            file.write(b"half a row")
    assert rows_made(start_build(tmp_path)) == list(range(192, 300))
    assert list(Cached(None, path=tmp_path)) == [{"ids": [row] * 9} for row in range(300)]


def test_of_ranks_that_start_together_one_builds_or_compares_and_the_others_open(tmp_path):
    for version in "", "new":
        ranks = [start_build(tmp_path / "new", version=version) for _ in range(3)]
        assert sorted(len(rows_made(rank)) for rank in ranks) == [0, 0, 300]


LATE = Filter(lambda row: row >= 50)


@pytest.mark.parametrize(
    ("source", "transform", "difference"),
    [
        (range(101), LATE, "had 100 rows, and has 101"),
        (range(100), None, "row 0 of the source gave 0 samples, and gives 1"),
        (range(100), LATE + float, "row 50 of the source, the sample was 50, and is 50.0"),
        (iter(range(60)), LATE, "had 100 rows, and has 60"),
        (itertools.count(), LATE, "had 100 rows, and has more"),
        ([*range(98), 7, 99], LATE, "row 98 of the source gave 1 samples, and gives 0"),
    ],
)
def test_another_source_or_transform_is_refused(source, transform, difference, tmp_path):
    Cached(list(range(100)), LATE, path=tmp_path)
    with pytest.raises(bk.SourceError, match=rf"(?s){difference}.*None as the source"):
        Cached(source, transform, path=tmp_path)
    assert list(Cached(None, path=tmp_path)) == list(range(50, 100))


def test_nothing_is_pickled_into_the_folder(tmp_path):
    @dataclasses.dataclass
    class Sample:
        x: int

    with pytest.raises(bk.SerdeError, match=r"(?s)row 2 cannot be cached.*serde.register"):
        Cached([0, 1, Sample(2)], path=tmp_path, num_workers=1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", [[], Stream([])])
def test_an_empty_source_is_an_empty_folder(source, workers, tmp_path):
    assert len(Cached(source, path=tmp_path, num_workers=workers)) == 0
    assert list(Cached(source, path=tmp_path)) == []


@pytest.mark.parametrize("name", ["samples.bin", "index.bin"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:40] + b"\xff" + data[41:], None]
)
def test_a_damaged_file_is_named(name, damage, tmp_path):
    Cached(range(9), path=tmp_path)
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(bk.SourceError, match=f"{name} is missing or damaged"):
        Cached(None, path=tmp_path)


def test_a_worker_notices_another_folder_in_the_place_of_its_own(tmp_path):
    sent = pickle.dumps(Cached(range(9), path=tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    Cached(range(1, 10), path=tmp_path / "a")
    with pytest.raises(bk.SourceError, match="does not hold what was written"):
        pickle.loads(sent)


def test_misuse_is_explained(tmp_path):
    with pytest.raises(ValueError, match="Pass path="):
        Cached([1], num_workers=2)
    with pytest.raises(ValueError, match="Pass both a source and path="):
        Cached([1], version="1")
    with pytest.raises(TypeError, match="version must be a str"):
        Cached([1], path=tmp_path, version=1)
    with pytest.raises(ValueError, match="applies no transform"):
        Cached(None, str, path=tmp_path)
    with pytest.raises(bk.SourceError, match="does not exist"):
        Cached(None, path=tmp_path / "none")
    with pytest.raises(bk.SourceError, match="local or mounted path"):
        Cached([1], path="memory://bucket/rows")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(bk.SourceError, match="holds other files"):
        Cached([1], path=tmp_path)
    Cached([1], path=tmp_path / "newer")
    manifest = tmp_path / "newer/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))
    with pytest.raises(bk.SourceError, match="version 3"):
        Cached([1], path=tmp_path / "newer")


@pytest.mark.parametrize("size", [4, 2_000_000])
def test_user_code_and_batches_get_arrays_of_their_own(size, tmp_path):
    def in_place(sample):
        sample["x"] += 1
        return sample

    def first_in_place(values):
        values[0] += 1
        return values[0][None]

    cached = Cached([{"x": np.zeros(size, "u1")}], path=tmp_path)
    for source in (cached, bk.sources.Subset(cached, [0]), bk.sources.Concat([cached])):
        for options in (
            {"transform": in_place},
            {"transform": Filter(lambda sample: in_place(sample))},
            {"transform": bk.transforms.Select("x") + in_place},
            {"collate_fn": lambda samples: in_place(samples[0])},
            {"fields": {"x": first_in_place}},
        ):
            (batch,) = bk.Loader(source, backend="numpy", **options)
            assert (batch["x"] == 1).all()
        (batch,) = bk.Loader(source, backend="numpy", fields={"x": bk.Keep()})
        batch["x"][0] += 1
        source.__getitems__([0])[0]["x"] += 1
        source.read(np.array([0]), np.empty)["x"][0] += 1
    assert not cached[0]["x"].any()


@pytest.mark.parametrize("form", [lambda x: {"x": x, "n": 1}, lambda x: (x, 1), lambda x: [x]])
@pytest.mark.parametrize("sizes", [[5000, 5000, 5000], [5000, 7000, 6000], [5000, 3, 0]])
def test_batches_of_large_arrays_equal_those_of_a_list(form, sizes, tmp_path):
    samples = [form(np.arange(size, dtype="u2")) for size in sizes]
    path = "x" if isinstance(samples[0], dict) else "0"
    options = {"shuffle": True, "fields": {path: bk.Pad()}, "backend": "numpy"}
    stored, listed = (bk.Loader(s, 3, **options) for s in (Cached(samples, path=tmp_path), samples))
    assert bk.serde.dumps(list(stored)) == bk.serde.dumps(list(listed))


@pytest.mark.main_env("pyarrow")
def test_a_folder_that_stored_a_null_as_a_plain_nan_still_opens(tmp_path):
    import pyarrow as pa

    bk.sources.Cached(pa.table({"x": [1.5, float("nan")]}), path=tmp_path / "rows")
    cached = bk.sources.Cached(pa.table({"x": [1.5, None]}), path=tmp_path / "rows")
    assert np.array_equal([row["x"] for row in cached], [1.5, np.nan], equal_nan=True)
