"""Sources and helpers that many tests share."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import batchkit as bk

ROOT = Path(__file__).parent.parent


class Rows:
    """A source whose row i is function(i)."""

    def __init__(self, length, function=lambda i: {"i": i}):
        self.length = length
        self.function = function

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        if not 0 <= row < self.length:
            raise IndexError(row)
        return self.function(row)


class Stream:
    """A source that can only be iterated."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Around:
    """A user's dataset that reads a Mix."""

    def __init__(self, mix):
        self.mix = mix

    def __len__(self):
        return len(self.mix)

    def __getitem__(self, row):
        return self.mix[row]


def plain(tree):
    """A batch of any framework as lists, for comparing with ==."""
    if isinstance(tree, dict):
        return {key: plain(value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [plain(value) for value in tree]
    value = bk.convert(tree, "numpy")
    return value.tolist() if isinstance(value, np.ndarray) else value


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


def everything(batch):
    return plain(batch), batch.indices.tolist(), batch.valid.tolist(), batch.epoch, batch.step


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def python_env(**more):
    path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **more}


def run_python(code, *, env=None, **options):
    """Run a program in a new interpreter, which has no framework loaded. It must succeed."""
    done = subprocess.run(
        python_command(code),
        env=python_env(**(env or {})),
        capture_output=True,
        text=True,
        timeout=200,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
