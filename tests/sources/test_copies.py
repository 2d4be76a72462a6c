"""Small files are read from memory once that pays, and give the same rows and errors."""

import copy
import gc
import gzip
import pickle
import time

import pytest

import batchkit as bk
from batchkit.sources._records import _copy

ROWS = 60


def written(folder, files=3):
    for number in range(files):
        rows = range(number * ROWS // files, (number + 1) * ROWS // files)
        text = b"\n\n" + b"\r\n".join(b"%d" % row for row in rows)
        (folder / f"{number}.jsonl").write_bytes(gzip.compress(text) if number == 1 else text)
    if files > 1:
        (folder / "9.jsonl").touch()
    return bk.sources.JsonLines(folder)


def rows_of(source, **options):
    with bk.Loader(source, 7, shuffle=True, backend="numpy", **options) as loader:
        return sorted(row for batch in loader for row in batch.tolist())


def is_copied(source):
    return source.__reader__._copy is not None


@pytest.fixture(autouse=True)
def room():
    gc.collect()


def test_a_copy_gives_the_rows_of_plain_and_compressed_files(tmp_path):
    source = written(tmp_path)
    assert rows_of(source) == list(range(ROWS)) and is_copied(source)
    assert source.__getitems__([59, 0, 20, 19, 0]) == [59, 0, 20, 19, 0]
    assert source.__getitems__([]) == []
    for twin in pickle.loads(pickle.dumps(source)), copy.copy(source):
        assert not is_copied(twin) and rows_of(twin) == list(range(ROWS))


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_between_passes_is_an_error(tmp_path, files, workers):
    source = written(tmp_path, files)
    with bk.Loader(source, 7, num_workers=workers, backend="numpy") as loader:
        assert len([*loader, *loader]) == 18
        (tmp_path / "0.jsonl").write_text("1\n")
        with pytest.raises(bk.SourceError, match=r"0\.jsonl has changed"):
            list(loader)


def test_a_change_during_a_pass_is_an_error(tmp_path):
    source = written(tmp_path)
    rows_of(source)
    batches = iter(bk.Loader(source, 2, backend="numpy"))
    next(batches)
    (tmp_path / "0.jsonl").write_text("1\n")
    time.sleep(0.05)
    with pytest.raises(bk.SourceError, match=r"0\.jsonl has changed"):
        next(batches)


def test_a_file_that_is_gone_fails_only_its_own_rows(tmp_path):
    source = written(tmp_path)
    (tmp_path / "2.jsonl").unlink()
    assert all(source.__getitems__(range(40)) == list(range(40)) for _ in range(3))
    with pytest.raises(bk.SourceError, match=r"2\.jsonl cannot be read"):
        source.__getitems__([0, 40])


def test_the_copies_of_a_process_keep_within_their_limit(tmp_path):
    line = b'"%b"\n' % (b"x" * 4000)
    (tmp_path / "a.jsonl").write_bytes(line * (rows := _copy.MOST_BYTES // 7000))
    first, second = (bk.sources.JsonLines(tmp_path) for _ in range(2))
    for source in first, second, first, second:
        assert source.__getitems__(range(rows)) == ["x" * 4000] * rows
    assert is_copied(first) and not is_copied(second)
    del first
    gc.collect()
    for _ in range(2):
        second.__getitems__(range(rows))
    assert is_copied(second)
