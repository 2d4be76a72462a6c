import gzip
import json
import multiprocessing
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

import batchkit as bk
from batchkit._core._errors import SourceError
from batchkit._files import Decoded
from batchkit._files._spool import Spool


@pytest.mark.filterwarnings("ignore:.*fork")
def test_writer_killed_midway_leaves_no_lock_no_half_piece_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spool = Spool()

    def die(sink):
        sink.write(b"half" * 10_000)
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        spool.fetch("00" * 20, lambda sink: sink.write(b"done"))
        spool.fetch("11" * 20, die)

    fork = multiprocessing.get_context("fork").Process(target=work)
    fork.start()
    fork.join()
    assert fork.exitcode == -signal.SIGKILL
    again = Decoded(None, "", 5, lambda sink: sink.write(b"again"))
    pieces = [spool.view(digit * 40, again).tobytes() for digit in "01"]
    assert pieces == [b"done", b"again"]
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("sizes", [[], [3, 0, 5], [3, 100_000, 5], [9000] * 5])
def test_a_piece_has_its_writes_in_order_and_none_of_a_piece_that_failed(sizes):
    spool, parts = Spool(), list(map(os.urandom, sizes))

    def fail(sink):
        sink.writelines(parts)
        raise OSError("of the source")

    with pytest.raises(OSError, match="of the source"):
        spool.fetch("00" * 20, fail)
    piece = Decoded(None, "", 0, lambda sink: sink.writelines(reversed(parts)))
    for digit in "010":
        assert spool.view(digit * 40, piece).tobytes() == b"".join(reversed(parts))


def test_unusable_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(SourceError, match=r"(?s)gone.*Set TMPDIR"):
        Spool()


@pytest.mark.parametrize("kind", ["JsonLines", pytest.param("Arrow", marks=pytest.mark.main_env)])
def test_fresh_workers_share_one_temporary_copy(tmp_path, kind):
    rows = [{"text": f"{row:1000}"} for row in range(600)]
    if kind == "Arrow":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data", row_group_size=100)
    else:
        (tmp_path / "data").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    source = getattr(bk.sources, kind)(tmp_path / "data")
    pool = bk.Processes("spawn")
    with bk.Loader(source, 20, shuffle=True, num_workers=2, pool=pool, backend="numpy") as loader:
        assert sorted(int(text) for batch in loader for text in batch["text"]) == list(range(600))
        held = [link for pid in loader.worker_pids for link in Path(f"/proc/{pid}/fd").iterdir()]
        # Where the system allows it, a temporary file never has a name.
        unnamed = re.compile(rf"{re.escape(tempfile.gettempdir())}/(#\d+|batchkit-.*) \(deleted\)")
        copies = {s.st_ino: s.st_size for s in map(os.stat, filter(_links_to(unnamed), held))}
    assert 600_000 < sum(copies.values()) < 700_000


def _links_to(pattern):
    return lambda link: pattern.fullmatch(os.readlink(link)) and int(link.name) > 2
