"""The example and the benchmark."""

import re
import runpy
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.main_env, pytest.mark.usefixtures("one_torch_thread")]


@pytest.fixture(scope="module")
def retro():
    return runpy.run_path(str(ROOT / "examples/retro.py"))


def test_the_examples_model_learns_from_its_neighbours(retro, tmp_path, capsys):
    retro["run"](retro["made_up_text"]()[:60_000], None, tmp_path, 30)
    without, with_them = map(float, re.findall(r"neighbours: (\S+)", capsys.readouterr().out))
    assert with_them < 0.8 * without
    with pytest.raises(SystemExit, match="another text"):
        retro["run"]("another text " * 200, None, tmp_path, 1)


def test_the_examples_model_sees_a_chunks_neighbours_only_from_its_last_place(retro):
    import torch

    model = retro["TinyRetro"](9, retrieves=True)
    src, mask = torch.arange(64)[None] % 9, torch.ones(1, 4, 2, dtype=torch.bool)
    neighbors = torch.zeros(1, 4, 2, 32, dtype=torch.long)
    before = model(src, neighbors, mask)
    neighbors[0, 1] = 5
    changed = (model(src, neighbors, mask) != before).any(-1)[0]
    assert changed.nonzero().ravel().tolist() == list(range(31, 47))
    assert model(src, neighbors, ~mask).isfinite().all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_example_reads_a_text_however_it_was_saved(retro, encoding, tmp_path):
    (tmp_path / "text.txt").write_bytes("Été\r\nhiver\r\n".encode(encoding))
    assert retro["read_text"](tmp_path / "text.txt") == "Été\nhiver\n"


def test_the_benchmarks_loaders_deliver_the_same_data(tmp_path):
    from benchmarks import same_data, workloads
    from benchmarks.sections import retrieval

    (figures,) = retrieval._build(workloads.made_up_text(workloads.LEAST_CHARACTERS), tmp_path)
    ours = retrieval.native(tmp_path, retrieval._rows(tmp_path, 32), 16)
    theirs = retrieval.from_json(tmp_path, figures["alphabet"], None, 16)
    with closing(ours), closing(theirs):
        assert same_data.digest(islice(ours, 2)) == same_data.digest(islice(theirs, 2))
    assert figures["recall"] >= 0.9
    assert retrieval.recall(np.array([[1, 2], [3, -1]]), np.array([[2, 7], [3, -1]])) == 2 / 3
