import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import batchkit as bk
from tests.support import ROOT


@pytest.mark.main_env
def test_the_tool_finds_a_changed_draw_and_shrinks_the_pipeline_to_its_cause(tmp_path):
    copy = shutil.copytree(Path(bk.__file__).parent, tmp_path / "batchkit")
    with (copy / "__init__.py").open("a") as file:
        file.write("import numpy\nrng = lambda: numpy.random.default_rng(0)\n")
    pipeline = {"source": "rows", "rows": 9, "fields": ["grid"], "transforms": ["flip", "draw"]}
    tool = [sys.executable, ROOT / "tools/against_release.py", tmp_path, "--pipeline"]
    done = subprocess.run([*tool, json.dumps(pipeline)], capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "DIFFERENT at run > steps > 0 > batch > value > 'draw'" in done.stdout
    again = shlex.split(done.stdout.partition("again:")[2].splitlines()[0])
    assert json.loads(again[-1]) == {"transforms": ["draw"]}
