import bz2
import gzip
import importlib
import json
import lzma
import multiprocessing
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchkit as bk
from batchkit._core._errors import SourceError
from batchkit._files._compression import _ZSTD
from batchkit.sources._records._jsonlines import JsonLines
from batchkit.sources._records._text_file import TextFile
from tests.support import run_python

ROWS = [{"id": i, "text": "é\u2028\x85😀" * i, "x": [0.1109, 2**70, None]} for i in range(5)]


def text_of(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


TEXT = text_of(ROWS)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def assert_rows(source, rows):
    assert len(source) == len(rows)
    assert list(source) == rows
    assert [source[-i - 1] for i in range(len(rows))] == rows[::-1]
    assert source.__getitems__(list(range(len(rows)))[::-1]) == rows[::-1]


SAVED = {
    "clean": TEXT,
    "bom": "\ufeff" + TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank lines": "\ufeff\n \n" + TEXT.replace("\n", "\n\t \r\n\n") + "  ",
    "indented": "  " + TEXT.replace("\n", " \n\t"),
    "no last newline": TEXT[:-1],
    "joined with boms": TEXT.replace("\n", "\n\ufeff"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16 without bom": TEXT.encode("utf-16-le"),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip in members": gzip.compress(TEXT.encode()[:70]) + gzip.compress(TEXT.encode()[70:]),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, form):
    write(tmp_path / "data.json", SAVED[form])
    source = JsonLines(tmp_path)
    assert_rows(source, ROWS)
    assert_rows(pickle.loads(pickle.dumps(source)), ROWS)


@pytest.mark.main_env
def test_zstandard_is_read_in_frames_and_with_a_long_window_and_is_refused_if_cut(tmp_path):
    zstd = importlib.import_module(_ZSTD)
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    data = packer.compress(TEXT.encode()[:70]) + packer.flush() + zstd.compress(TEXT.encode()[70:])
    write(tmp_path / "a.jsonl.zst", data)
    assert_rows(JsonLines(tmp_path), ROWS)
    with pytest.raises(SourceError, match=r"a\.jsonl\.zst, line \d: the file is damaged or cut"):
        JsonLines(write(tmp_path / "a.jsonl.zst", data[:-2]))


def test_zstandard_without_its_library_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, _ZSTD, None)
    write(tmp_path / "a.jsonl.zst", b"\x28\xb5\x2f\xfd....")
    with pytest.raises(SourceError, match=r"(?s)a\.jsonl\.zst .*install backports"):
        JsonLines(tmp_path)


@given(
    st.lists(st.sampled_from([" ", "\t", "\ufeff", "\n", "\r", "1", "\uff21"]), max_size=30),
    st.integers(1, 9),
)
def test_lines_are_found_alike_wherever_the_blocks_of_a_file_end(characters, size):
    data = "".join(characters).encode()
    lines = re.finditer(rb"[^\r\n]+", data)
    expected = [line.start() for line in lines if line[0].decode().strip(" \t\ufeff")]
    blocks = (data[at : at + size] for at in range(0, len(data), size))
    found = TextFile(__file__).scan(blocks)
    assert [start for starts in found for start in starts.tolist()] == expected


def test_line_too_large_for_memory_or_too_deep_is_named_and_spoils_no_other(tmp_path):
    with open(path := tmp_path / "a.jsonl", "wb") as file:
        file.write(b"[" * 100_000 + b"\n[" + b"[],\t" * 3_000_000 + b"0]\n1\n2")
        file.truncate(200_000_000)
    printed = run_python(f"""
        import resource, psutil, batchkit as bk
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8,) * 2)
        source = bk.sources.JsonLines({str(path)!r})
        for row in range(4):
            try:
                print(source[row])
            except bk.SourceError as error:
                print(str(error).splitlines()[0])
    """).stdout.splitlines()
    assert "a.jsonl, line 1: the value is nested too deeply" in printed[0]
    assert "a.jsonl, line 2: the row has 12000004 bytes, and does not fit" in printed[1]
    assert printed[2] == "1"
    assert re.search(r"a\.jsonl, line 4: the row has 18\d{7} bytes", printed[3])


def test_a_line_or_an_index_past_its_limit_is_refused_before_the_rest_is_read(tmp_path):
    with open(path := tmp_path / "a.jsonl", "wb") as file:
        file.write(b"1\n" + b"2" * 8)
        file.truncate(10**12)
    with pytest.raises(SourceError, match="line at byte 2 is larger than the limit of 256 MiB"):
        JsonLines(path)
    with pytest.raises(SourceError, match=r"b\.gz unpacks to more than 16777216 rows"):
        JsonLines(write(tmp_path / "b.gz", gzip.compress(b"1\n" * 2**20) * 999))


def test_values_are_what_the_standard_library_reads(tmp_path):
    lines = ["0.1109", "[NaN, -Infinity]", '"NaN"', "null", "1e400", "-0.0", str(2**80), "{}"]
    lines += [r'"\ud83d"', r'"\ud83d\u0041\ude00"', '{"a": 1, "b": 2, "a": 3}', "-0", "1E-400"]
    lines += [str(sign * 2**bits + off) for sign in (1, -1) for bits in (63, 64) for off in (-1, 0)]
    lines += ["9" * 4300, "0." + "0" * 120_000 + "1e120001"]
    draw = random.Random(0)
    for _ in range(2000):
        digits = str(draw.randrange(10**16, 10 ** draw.randrange(17, 23)))
        lines += [digits, f"0.{digits}", f"-{digits}e{draw.randrange(-345, 300)}"]
    source = JsonLines(write(tmp_path / "a.jsonl", "\n".join(lines)))
    expected = [repr(json.loads(line)) for line in lines]
    assert list(map(repr, source)) == expected
    assert [repr(source.__getitems__([row])[0]) for row in range(len(lines))] == expected


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 1)])
def test_rows_and_line_numbers_are_right_in_a_file_of_many_blocks(tmp_path, pack):
    rng = random.Random(0)
    rows = ["a" * (2**20 - 3), *("b" * rng.randrange(5000) for _ in range(400)), "c" * 2**21]
    text = text_of(rows).replace("\n", "\r\n") + "\r\nbad"
    source = JsonLines(write(tmp_path / "a", pack(text.encode())))
    assert source.__getitems__(range(402)) == rows
    with pytest.raises(SourceError, match="line 404: "):
        source[402]


def test_rows_are_numbered_like_a_list_and_are_fresh(tmp_path):
    source = JsonLines(write(tmp_path / "a.jsonl", TEXT))
    first, again = source.__getitems__([0, -5])
    first["x"].clear()
    assert again == source[0] == ROWS[0]
    assert source.__getitems__([]) == []
    assert repr(source) == f"JsonLines('{tmp_path}/a.jsonl', rows=5)"
    for row in 5, -6, 2**70:
        with pytest.raises(IndexError, match=f"no row {row}"):
            source[row]
        with pytest.raises(IndexError):
            source.__getitems__([0, row])
    with pytest.raises(TypeError, match="by number"):
        source.__getitems__([1.5])


def test_rows_whose_keys_differ_in_order_keep_it_and_are_still_columns_to_read(tmp_path):
    source = JsonLines(write(tmp_path / "a.jsonl", '{"a": 1, "b": "x"}\n{"b": "y", "a": 2}\n'))
    kept = bk.Loader(source, 2, fields={"": bk.Keep()}).peek()
    assert list(map(list, kept)) == [["a", "b"], ["b", "a"]]
    assert source.read(np.arange(2), np.empty) == {"a": [1, 2], "b": ["x", "y"]}


@pytest.mark.parametrize("pattern", ["app.log*", "*.log*"])
def test_glob_that_spells_the_extension_is_trusted(tmp_path, pattern):
    write(tmp_path / "app.log", text_of(ROWS[:1]))
    write(tmp_path / "app.log.1", text_of(ROWS[1:3]))
    write(tmp_path / "app.log.2.gz", gzip.compress(text_of(ROWS[3:]).encode()))
    write(tmp_path / "app.log.bak", TEXT)
    assert list(JsonLines(tmp_path / pattern)) == ROWS
    assert list(JsonLines(tmp_path / "*.log")) == ROWS[:1]
    assert list(JsonLines(tmp_path / "*.bak")) == ROWS


def test_glob_that_spells_a_metadata_name_reads_it(tmp_path):
    for run in range(2):
        write(tmp_path / f"{run}/stats.json", text_of([ROWS[run]]))
    assert list(JsonLines(tmp_path / "*/stats.json")) == ROWS[:2]


def test_without_posix_the_import_works_and_the_reader_says_what_it_needs(tmp_path):
    code = """
import os, sys
sys.modules["fcntl"] = None
del os.fork, os.register_at_fork, os.pread, os.pwrite
import batchkit as bk
try:
    bk.sources.JsonLines(sys.argv[1])
except bk.SourceError as error:
    print(error)
"""
    path = write(tmp_path / "a.jsonl", TEXT)
    assert b"needs a POSIX system" in subprocess.check_output([sys.executable, "-c", code, path])


def test_damaged_shard_with_no_extension_is_not_left_out(tmp_path):
    write(tmp_path / "part-0", TEXT)
    write(tmp_path / "part-1", gzip.compress(TEXT.encode())[:12])
    with pytest.raises(SourceError, match="part-1, line 1: "):
        JsonLines(tmp_path)


def test_paths_that_give_no_file_are_refused(tmp_path):
    write(tmp_path / "README.md", "Hello")
    for path in tmp_path, tmp_path / "*.jsonl", tmp_path / "a.jsonl", [], "":
        with pytest.raises(SourceError, match=r"No file matches|holds README.md|is empty"):
            JsonLines(path)
    with pytest.raises(TypeError, match="path must be"):
        JsonLines(3)


@pytest.mark.parametrize(
    "data, message",
    [
        ("", "no rows"),
        ("\ufeff\r\n \n", "no rows"),
        (json.dumps(ROWS), "line 1: the whole file is one JSON array"),
        ("\n" + json.dumps(ROWS, indent=2), "line 2: a JSON value spreads"),
        (json.dumps(ROWS * 900, indent=1), "spreads"),
        ("[" + ",\n".join(map(json.dumps, ROWS)) + "]", "spreads"),
        ("[" + ",\n".join(map(json.dumps, ROWS * 900)) + "]", "spreads"),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS), "spreads"),
        # The header is part of the test's id, which must be the same in each pytest process.
        (gzip.compress(TEXT.encode(), mtime=0)[:-4], "line 6: the file is damaged or cut short"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-8] + bytes(8), "CRC check failed"),
        (TEXT.encode("utf-16")[:-1], "line 5: the file is damaged or cut short"),
        (b"PAR1....", "bk.sources.Arrow"),
        (b"PK\3\4....", "zip archive"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_file_that_is_not_json_lines_is_refused_with_the_cause(tmp_path, data, message):
    with pytest.raises(SourceError, match=message) as error:
        JsonLines(write(tmp_path / "bad.json", data))
    assert "bad.json" in str(error.value)


def test_last_shard_of_one_list_is_one_row(tmp_path):
    write(tmp_path / "0.jsonl", "[1]\n[2]\n")
    write(tmp_path / "1.jsonl", "[3, 4]\n")
    assert_rows(JsonLines(tmp_path), [[1], [2], [3, 4]])


def test_bad_line_fails_its_own_row_only(tmp_path):
    data = b'{"a": \n1\r\n\r\n"caf\xe9"\r2\n{} {}\n{"a": "cut'
    source = JsonLines(write(tmp_path / "a.jsonl", data))
    assert source.__getitems__([1, 3]) == [1, 2]
    causes = {0: "1: not valid JSON", 2: "4: byte 0xe9", 4: "6: .*Extra data", 5: "7: .*cut short"}
    for row, cause in causes.items():
        with pytest.raises(SourceError, match=f"a.jsonl, line {cause}"):
            source[row]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_changed_or_removed_file_is_an_error_not_a_wrong_row(tmp_path, pack):
    path = write(tmp_path / "a.jsonl", pack(b"1\n2\n"))
    os.utime(path, (1, 1))
    source = JsonLines(path)
    write(path, pack(b"3\n4\n"))
    with pytest.raises(SourceError, match=r"a\.jsonl has changed"):
        source[0]
    path.unlink()
    with pytest.raises(SourceError, match=r"a\.jsonl cannot be read"):
        source[0]


def test_fingerprint_follows_the_data_not_its_place(tmp_path):
    path = write(tmp_path / "a.jsonl", TEXT)
    fingerprint = JsonLines(path).fingerprint()
    assert JsonLines(shutil.copy(path, tmp_path / "b")).fingerprint() == fingerprint
    assert JsonLines(write(path, TEXT.replace("3", "4"))).fingerprint() != fingerprint


def test_pickle_is_small_and_works_in_a_fresh_process_elsewhere(tmp_path, monkeypatch):
    write(tmp_path / "data/a.jsonl.gz", gzip.compress(text_of(["x" * 99999, 7]).encode()))
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        pickled = pickle.dumps(JsonLines("data"))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[1])"
    assert len(pickled) < 2000
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled) == b"7\n"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_and_threads_read_at_once_and_unpack_each_file_once(tmp_path):
    for shard in range(8):
        data = text_of(range(shard * 50, shard * 50 + 50)).encode()
        write(tmp_path / f"{shard}.jsonl", gzip.compress(data) if shard % 4 else data)
    original = JsonLines(tmp_path)
    source = pickle.loads(pickle.dumps(original))

    def read(seed):
        rows = random.Random(seed).sample(range(400), 400)
        assert [source[row] for row in rows] == rows

    def read_on_threads():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(read, range(os.getpid(), os.getpid() + 3)))

    forks = [multiprocessing.get_context("fork").Process(target=read_on_threads) for _ in range(3)]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()
    assert [fork.exitcode for fork in forks] == [0, 0, 0]
    # Blanked behind the source's back: only what the forks unpacked can give the rows now.
    for shard in 1, 2, 3, 5, 6, 7:
        path = tmp_path / f"{shard}.jsonl"
        status = path.stat()
        write(path, bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(source) == list(original) == list(range(400))


def test_many_files_hold_one_descriptor_until_the_source_goes(tmp_path):
    for row in range(300):
        write(tmp_path / f"{row:03}.jsonl", gzip.compress(b"%d" % row) if row % 2 else str(row))
    before = len(os.listdir("/dev/fd"))
    source = JsonLines(tmp_path)
    assert list(source) == list(range(300))
    assert len(os.listdir("/dev/fd")) <= before + 1
    del source
    assert len(os.listdir("/dev/fd")) <= before
