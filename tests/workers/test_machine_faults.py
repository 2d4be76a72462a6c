"""When the machine runs out of something, no good row is skipped and no good file is blamed."""

import errno
import os

import pytest

import batchkit as bk
from tests.support import Rows, run_python


def fills_the_disk():
    with open("/dev/full", "wb", buffering=0) as file:
        file.write(b"x")


def wraps_it():
    try:
        fills_the_disk()
    except OSError as error:
        raise ValueError("cannot make the row") from error


def passes_on_only_the_words():
    raise RuntimeError(f"unable to mmap: {os.strerror(errno.ENOMEM)}")


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize(
    "fault", [fills_the_disk, wraps_it, passes_on_only_the_words, lambda: bytearray(1 << 60)]
)
def test_max_errors_does_not_skip_a_row_for_the_machines_fault(fault, count):
    loader = bk.Loader(Rows(4, lambda row: row or fault()), max_errors=9, num_workers=count)
    with pytest.raises(bk.SampleError, match=r"(?s)row 0.*The machine is at fault"):
        list(loader)
    assert loader.skipped == []


def test_a_missing_file_is_still_a_bad_row(tmp_path):
    loader = bk.Loader(Rows(3, lambda row: row or os.stat(tmp_path / "none")), 3, max_errors=1)
    assert [batch.tolist() for batch in loader] == [[1, 2]]


def test_a_lack_of_descriptors_is_seen_even_where_a_library_does_not_name_it(tmp_path):
    program = """
        import os, resource, sqlite3, batchkit as bk
        stored = bk.sources.Cached(range(3), path="stored")
        list(bk.Loader([1, 0], transform=lambda x: 1 / x, max_errors=1))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        leaked = []
        leak = lambda row: leaked.append(sqlite3.connect(f"{row}.db")) or row
        loader = bk.Loader(range(200), transform=leak, max_errors=1000)
        for attempt in (lambda: list(loader), lambda: bk.sources.Cached(None, path="stored")):
            try:
                attempt()
            except bk.BatchkitError as error:
                assert "ulimit -n" in str(error) and "damaged" not in str(error), error
            else:
                raise AssertionError("there was no error")
        assert loader.skipped == []
    """
    run_python(program, cwd=tmp_path)
