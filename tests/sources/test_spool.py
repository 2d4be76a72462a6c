import multiprocessing
import os
import signal
import tempfile

import pytest

from batchkit._core._errors import SourceError
from batchkit._files import Spool


@pytest.mark.filterwarnings("ignore:.*fork")
def test_writer_killed_midway_leaves_no_lock_no_half_piece_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spool = Spool()

    def die(sink):
        sink.write(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        spool.fetch(0, lambda sink: sink.write(b"done"))
        spool.fetch(1, die)

    fork = multiprocessing.get_context("fork").Process(target=work)
    fork.start()
    fork.join()
    assert fork.exitcode == -signal.SIGKILL
    pieces = [spool.view(key, lambda sink: sink.write(b"again")).tobytes() for key in (0, 1)]
    assert pieces == [b"done", b"again"]
    assert not os.listdir(tmp_path)


def test_unusable_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(SourceError, match=r"(?s)gone.*Set TMPDIR"):
        Spool()
