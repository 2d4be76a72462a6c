import bz2
import copy
import functools
import gzip
import itertools
import lzma
import pickle
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources._records import _index
from tests.servers import Server

ROWS = [{"id": i, "data": bytes([i]) * (i * 37 % 101)} for i in range(40)]


def packed(rows):
    return b"REC1" + b"".join(struct.pack("<II", len(r["data"]), r["id"]) + r["data"] for r in rows)


class Mine(bk.sources.Records):
    suffixes = (".rec",)

    def scan(self, file):
        assert file.read(4) == b"REC1"
        while head := file.read(8):
            yield file.tell() - len(head)
            file.seek(struct.unpack("<II", head)[0], 1)

    def parse(self, record):
        return {"id": struct.unpack_from("<II", record)[1], "data": record[8:]}


class Fixed(bk.sources.Records):
    suffixes = ".BIN"

    def __init__(self, path, width, **options):
        self._width = width
        super().__init__(path, **options)

    def scan(self, file):
        return np.arange(0, file.seek(0, 2), self._width)

    def parse(self, record):
        return record


def scanning(scan):
    return type("Odd", (Mine,), {"scan": scan})


def ids(source, **options):
    with bk.Loader(source, 7, backend="numpy", **options) as loader:
        return [i for batch in loader for i in batch["id"].tolist()]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    names = "a.rec", "b.rec.gz", "c.REC.bz2", "d.rec-00003-of-00004.xz"
    for at, (name, pack) in enumerate(
        zip(names, [bytes, gzip.compress, bz2.compress, lzma.compress])
    ):
        (folder / name).write_bytes(pack(packed(ROWS[10 * at : 10 * at + 10])))
    (folder / "e.rec").write_bytes(packed([]))
    (folder / "README.md").write_text("notes")
    return folder


def test_a_format_gets_folders_compression_locate_and_pieces(folder):
    source = Mine(folder)
    assert list(source) == list(pickle.loads(pickle.dumps(source))) == ROWS
    assert source.__getitems__([39, -40, 39]) == [ROWS[39], ROWS[0], ROWS[39]]
    paths, rows = source.locate([12])
    assert (paths, rows.tolist()) == ([str(folder / "b.rec.gz")], [2])
    assert list(source.pieces()) == [10] * 4
    assert repr(source) == f"Mine({str(folder / 'a.rec')!r} and 4 more, rows=40)"
    order = ids(source, shuffle=bk.ByFile())
    assert order != sorted(order) == list(range(40))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_a_format_that_uses_any_private_name(folder, start):
    names = {name for kind in type(Mine(folder).__reader__).__mro__ for name in vars(kind)}
    names = {*names, *vars(Mine(folder).__reader__), "_expect", "_reader", "_fingerprint"}
    names = [name for name in names if name.startswith("_") and not name.endswith("__")]
    source = type("Private", (Mine,), dict.fromkeys(names))(folder)
    vars(source).update(dict.fromkeys(names))
    workers = {"num_workers": 2, "pool": bk.Processes(start)}
    assert ids(source, shuffle=True, seed=1, **workers) == ids(Mine(folder), shuffle=True, seed=1)


@pytest.mark.main_env
def test_remote_files_are_downloaded_once_for_the_index_and_the_rows(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(_index, "SPAN", 1 << 19)
    (folder / "large.bin").write_bytes(data := np.random.default_rng(0).bytes(3 << 20))

    class Ahead(Fixed):
        def scan(self, file):
            return range(0, len(data), self._width)

    with Server(folder) as server:
        where = server.where(tmp_path / "cache")
        assert list(Mine(server.url(), **where)) == ROWS
        for kind in Fixed, Ahead:
            server.reset()
            source = kind(
                server.url("large.bin"), 100_000, **server.where(tmp_path / kind.__name__)
            )
            assert b"".join(source) == data and len(source.pieces()) == 6
            assert server.counts()["bytes"] == len(data)
        server.reset()
        assert list(Mine(server.url(), **where)) == ROWS
        assert server.counts()["bytes"] == 0


def test_the_fingerprint_follows_the_rows_and_not_their_compression(tmp_path):
    def fingerprint(data, width=2):
        (tmp_path / "a.bin").write_bytes(data)
        return Fixed(tmp_path, width).fingerprint()

    assert fingerprint(b"abcde") == fingerprint(gzip.compress(b"abcde"))
    assert len({fingerprint(b"abcde", 3), fingerprint(b"abcde", 4), fingerprint(b"abcdf", 4)}) == 3


def test_a_state_resumes_and_is_refused_for_other_rows(folder):
    def loader():
        return bk.Loader(Mine(folder), 10, shuffle=True, seed=0, backend="numpy")

    next(batches := iter(first := loader()))
    (second := loader()).load_state_dict(state := first.state_dict())
    assert [b["id"].tolist() for b in second] == [b["id"].tolist() for b in batches]
    (folder / "a.rec").write_bytes(packed(ROWS[9::-1]))
    with pytest.raises(bk.StateError):
        loader().load_state_dict(state)


PROGRAM = """
import sys
import batchkit as bk
WIDTH = %s
def width():
    return WIDTH
class Mine(bk.sources.Records):
    suffixes = (".bin",)
    def scan(self, file):
        print("scanned", end=" ")
        return range(%s, len(file.read()), width())
    def parse(self, record):
        return %s
print(len(Mine("a.bin", cache_dir="cache")))
"""


def test_a_cached_index_serves_later_runs_until_scan_or_what_it_uses_changes(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(12))

    def run(*values):
        command = [sys.executable, "-c", PROGRAM % values]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    assert [run(2, 0, 0), run(2, 0, 1)] == ["scanned 6", "6"]
    assert [run(3, 0, 0), run(2, 2, 0)] == ["scanned 4", "scanned 5"]
    assert [run(2, "self.parse(0)", first) for first in (0, 2)] == ["scanned 6", "scanned 5"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_formats_and_settings_do_not_share_an_index(tmp_path, pack, caplog):
    class Slotted(Fixed):
        __slots__ = ("_width",)

    class Locked(Fixed):
        lock = threading.Lock()

    (path := tmp_path / "a").write_bytes(pack(data := packed(ROWS)))
    assert list(Mine(path, cache_dir=tmp_path / "cache")) == ROWS
    for kind, width in itertools.product([Fixed, Slotted, Locked], [100, 200]):
        rows = list(kind(path, width, cache_dir=tmp_path / "cache"))
        assert len(rows[0]) == width and b"".join(rows) == data
    assert "Locked scans its files in every run" in caplog.text


@pytest.mark.parametrize("mark", [b"\x1f\x8b\x08\0", b"BZh9", b"\x28\xb5\x2f\xfd"])
@pytest.mark.main_env
def test_a_plain_file_may_start_like_a_compressed_one(tmp_path, mark):
    (tmp_path / "a.bin").write_bytes(mark + b"\xff" * 60)
    assert Fixed(tmp_path, 4)[0] == mark


def keeps_header(self, file):
    self.header = file.read(4)
    yield 4


def hides_errors(self, file):
    try:
        yield from Mine.scan(self, file)
    except Exception:
        return


@pytest.mark.parametrize("name", ["a.rec", "b.rec.gz"])
@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (lambda self, file: [4, 4], "{}, Odd.scan yielded 4 after 4"),
        (lambda self, file: [9, 4], "{}, Odd.scan yielded 4 after 9"),
        (lambda self, file: [-1], "{}, Odd.scan yielded -1"),
        (lambda self, file: [4.0], "{}, Odd.scan yielded 4.0, which is not a whole number"),
        (lambda self, file: [(4, 8)], r"{}, Odd.scan yielded \(4, 8\)"),
        (lambda self, file: file, "{}, Odd.scan yielded b'REC1"),
        (lambda self, file: [0, len(file.read())], r"yielded (\d+) for .*{}, which has \1 bytes"),
        (lambda self, file: (len(file.read(9)) * 0 + at for at in itertools.count()), "{}, which"),
        (lambda self, file: itertools.count(0, 16), "{}, which has"),
        (lambda self, file: None, "Odd.scan failed on .*{}: TypeError"),
        (lambda self, file: (4 // at for at in (1, 0)), "{}, after the row at byte 4: ZeroDiv"),
        (lambda self, file: [file.read(1), file.seek(0)], "seeks back from byte 1 to 0 of .*{}"),
        (lambda self, file: [], "no rows in .*{}': Odd.scan yields no offset"),
        (keeps_header, "Odd.scan changed self.header"),
    ],
)
def test_a_scan_that_misbehaves_is_named(folder, name, scan, message):
    with pytest.raises(bk.SourceError, match=message.format(name)):
        scanning(scan)(folder / name)


@pytest.mark.parametrize("name", ["a.rec", "b.rec.gz"])
@pytest.mark.parametrize("kind", [Mine, scanning(hides_errors)])
def test_a_cut_file_is_refused_even_if_scan_hides_the_error(folder, name, kind):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(bk.SourceError, match=f"{name}: the file is damaged or cut short"):
        kind(folder)


def test_scan_may_close_its_file_stop_early_and_use_a_cached_property(folder):
    class Early(Mine):
        first = functools.cached_property(lambda self: 4)

        def scan(self, file):
            with file:
                yield self.first

    assert Early(folder / "b.rec.gz")[0]["data"] == packed(ROWS[10:20])[12:]


def test_a_class_that_lacks_a_part_is_told_which(folder):
    for part in "suffixes", "scan", "parse":
        with pytest.raises(TypeError, match=f"Odd(.| must define ){part}"):
            type("Odd", (Mine,), {part: getattr(bk.sources.Records, part)})(folder)
    with pytest.raises(TypeError, match=r"super\(\).__init__"):
        bk.Loader(type("Odd", (Mine,), {"__init__": lambda self: None})())


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_parse_that_fails_makes_a_bad_row_that_names_its_file(folder, num_workers):
    class Picky(Mine):
        def parse(self, record):
            return [][0] if (row := super().parse(record))["id"] == 12 else row

    message = r"b.rec.gz, row 2: Picky.parse raised IndexError"
    with pytest.raises(bk.SourceError, match=message):
        list(Picky(folder))
    with pytest.raises(bk.BatchkitError, match=message):
        ids(Picky(folder), num_workers=num_workers)
    assert ids(Picky(folder), num_workers=num_workers, max_errors=1) == [*range(12), *range(13, 40)]


def test_a_transform_that_fails_names_the_file(folder):
    with pytest.raises(bk.SampleError, match=r"row 2 of .*b.rec.gz"):
        ids(Mine(folder), transform=lambda row: {"id": 1 // (row["id"] - 12)})


SHARED = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda self, record: {"id": bk.rng().integers(10**9)},
        lambda self, record: {"id": np.random.randint(10**9)},
        lambda self, record: {"id": self.rng.integers(10**9)},
        lambda self, record: {"id": SHARED.integers(10**9)},
    ],
)
def test_what_parse_draws_does_not_depend_on_the_workers(folder, draw):
    source = type("Drawing", (Mine,), {"parse": draw})(folder)
    source.rng = np.random.default_rng(1)
    drawn = ids(source, seed=0)
    assert len(set(drawn)) == 40 and drawn == ids(source, seed=0, num_workers=2)


def test_parse_may_refill_a_buffer_and_a_copy_parses_in_its_own_way(folder):
    class Refilling(Mine):
        buffer, add = np.zeros((), int), 0

        def parse(self, record):
            self.buffer[...] = super().parse(record)["id"] + self.add
            return {"id": self.buffer}

    (twin := copy.copy(source := Refilling(folder))).add = 1
    assert (ids(source), ids(twin)) == (list(range(40)), list(range(1, 41)))


class Marked(bk.sources.Records):
    """Like FASTA, it has no header by which to tell a file of its own."""

    suffixes = ".fa"

    def scan(self, file):
        return (file.tell() - len(line) for line in file if line.startswith(b">"))

    def parse(self, record):
        return record


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("b.fa", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("b.fa.gz", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("b.fa", b"<!DOCTYPE html>\n<p>Sign in", "is a web page"),
        ("b.fa.gz", b"\0\0" + gzip.compress(b">b\n", mtime=0)[2:], "is named like a compressed"),
    ],
    ids=["pointer", "packed pointer", "page", "damaged mark"],
)
def test_a_file_that_stands_in_for_the_data_does_not_pass_for_empty(tmp_path, name, data, message):
    (tmp_path / "a.fa").write_bytes(b">a\n")
    (tmp_path / name).write_bytes(data)
    with pytest.raises(bk.SourceError, match=f"{name} {message}"):
        Marked(tmp_path)


def test_a_scan_can_peek_at_a_long_header(tmp_path):
    class Headed(bk.sources.Records):
        suffixes = (".rec",)

        def scan(self, file):
            yield file.peek().index(b"\n") + 1

        def parse(self, record):
            return record

    (tmp_path / "a").write_bytes(b"h" * 20_000 + b"\nrow")
    assert list(Headed(tmp_path / "a")) == [b"row"]
