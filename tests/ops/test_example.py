import re
import runpy
import sys

import numpy as np
import pytest

from benchmarks.same_data import DifferentData
from benchmarks.sections import ops
from tests.support import ROOT

pytestmark = [pytest.mark.main_env, pytest.mark.usefixtures("one_torch_thread")]


@pytest.fixture
def qrnn():
    return runpy.run_path(str(ROOT / "examples/qrnn.py"))


def test_the_qrnn_learns_more_than_the_letters_frequencies(qrnn, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["qrnn.py", "--steps", "10"])
    qrnn["main"]()
    found = re.search(r"held out: (\S+) bits .* alone, (\S+)", capsys.readouterr().out)
    assert float(found[1]) < 0.8 * float(found[2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_is_the_same_however_it_was_saved(qrnn, tmp_path, encoding):
    (tmp_path / "text").write_bytes("Café \r\n\r\nau lait\r\n".encode(encoding))
    assert qrnn["read_text"](tmp_path / "text") == "Café\n\nau lait"


@pytest.mark.parametrize(
    ("data", "message"), [(None, "No such file"), (b"", "too short"), (b"Caf\xe9 noir", "as UTF-8")]
)
def test_a_file_that_is_of_no_use_is_named(qrnn, tmp_path, monkeypatch, data, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    monkeypatch.setattr(sys, "argv", ["qrnn.py", str(tmp_path / "text")])
    with pytest.raises(SystemExit, match=f"text.*{message}"):
        qrnn["main"]()


@pytest.mark.parametrize("entry", [ops.OURS, ops.LOOP, ops.SCAN], ids=lambda entry: entry.name)
def test_the_benchmarks_check_passes_a_contender_and_rejects_swapped_gradients(entry):
    inputs = ops.arrays((5, 2, 3))
    h, df, dx = map(np.asarray, entry.make(*inputs, **entry.settings[0])())
    ops.check(entry.name, [h, df, dx], *inputs)
    with pytest.raises(DifferentData):
        ops.check(entry.name, [h, dx, df], *inputs)
