"""The compiled reader of tar rows, against the one in Python."""

import io
import random
import tarfile

import pytest

import batchkit as bk
from batchkit.sources._records import _tar

NAMES = ["{}.cls", "a.b/{}.TXT", "./{}.seg.json", "é\udce9{}.bin", "{}.", "d/" * 60 + "{}.txt"]
NAMES += ["{}." + "x" * 97, "__{}__/a.txt", "__{}.txt", "d/._{}.txt", "d{}/", "{}/README"]


def written(form, draw):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for key in range(10, 99):
            [name] = draw.choices(NAMES, [9, 5, 5, 3, *[1] * 8])
            member = tarfile.TarInfo(name.format(key))
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            member.size = draw.choice([1, 511, 512, 513]) * member.isfile()
            member.mtime = draw.choice([0, 0.5])  # With a fraction, it takes a pax header.
            archive.addfile(member, io.BytesIO(b"1".rjust(member.size)))
    return file.getvalue()


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_rows_are_the_same_without_the_kernel(tmp_path, monkeypatch, form):
    (tmp_path / "a.tar").write_bytes(written(form, random.Random(form)) * 2)
    source = bk.sources.Tar(tmp_path)
    rows = [list(row.items()) for row in source.__getitems__(range(len(source)))]
    monkeypatch.setattr(_tar, "IS_COMPILED", False)
    assert len(rows) > 100 and rows == [list(row.items()) for row in source]


def test_usual_rows_are_compiled_and_a_cut_one_is_declined(pytestconfig):
    assert ("kernels" not in pytestconfig.getoption("--without")) == _tar.IS_COMPILED
    (member := tarfile.TarInfo("a.bin")).size, member.mtime = 3, 0.5
    whole = member.tobuf(tarfile.PAX_FORMAT) + b"abc".ljust(512, b"\0")
    if _tar.IS_COMPILED:
        cuts = [whole[:n] for n in range(len(whole) + 1)]
        made = _tar._tar_kernel.samples(cuts, lambda field: (None, None), 0)
        assert made == [None] * len(whole) + [{"__key__": "a", "bin": b"abc"}]
