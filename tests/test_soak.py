"""tools/soak.py runs, and notices what it is there to notice."""

import runpy
import subprocess
import sys

import pytest

from tests.support import ROOT, python_env

SCRIPT = str(ROOT / "tools/soak.py")


@pytest.fixture(scope="module")
def soak():
    return runpy.run_path(SCRIPT)


@pytest.mark.parametrize(
    "options",
    [
        "--backend numpy",
        pytest.param(
            "--backend torch --files", marks=[pytest.mark.backend("torch"), pytest.mark.main_env]
        ),
    ],
)
def test_a_short_soak_finds_no_fault(options):
    command = [sys.executable, SCRIPT, "0", *options.split()]
    done = subprocess.run(command, env=python_env(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "8 early breaks" in done.stdout and "workers killed" in done.stdout


def test_one_wrong_byte_is_a_fault(soak):
    reader = soak["Reader"]("numpy", 8)
    with reader.loader:
        batch, labels = reader.read()
    batch["bytes"][3, -1] ^= 1
    with pytest.raises(soak["Fault"], match=r"wrong \['bytes'\] in epoch 0, step 0"):
        soak["check"](batch, labels)


def test_steady_growth_is_a_fault_and_warming_up_is_not(soak):
    history = {
        "private kB": [500 * n for n in range(140)],
        "objects": [1000 * min(n, 50) for n in range(140)],
        "descriptors": [12 + n // 100 for n in range(140)],
    }
    assert soak["grown"](history) == ["private kB", "descriptors"]
