"""Installed in each way, the package runs outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.main_env

PROGRAM = """
import importlib.util, pathlib, numpy, batchkit as bk
rows = [{"ids": [1] * i} for i in range(1, 4)]
(batch,) = bk.Loader(rows, 3, fields={"ids": bk.Pad()}, num_workers=1, pool=bk.Processes("spawn"))
assert batch["ids"].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
assert "site-packages" in bk.__file__ and pathlib.Path(bk.__file__).with_name("py.typed").exists()
from batchkit._collate._compiled import NO_KERNEL, kernel
print(numpy.__version__[0], "plain" if kernel is NO_KERNEL else "compiled")
"""


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**environment, "CFLAGS": "-O0", **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    built = shutil.ignore_patterns("*.so", "*.c", "__pycache__")
    shutil.copytree(ROOT / "batchkit", folder / "batchkit", ignore=built)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Add", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


@pytest.fixture
def install(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    python = tmp_path / "env/bin/python"

    def install_and_run(*what, **variables):
        run(python, "-m", "pip", "install", "--no-compile", *what, **variables)
        return run(python, "-c", PROGRAM, cwd=tmp_path)

    return install_and_run


def test_one_wheel_built_from_the_sdist_serves_old_and_new_numpy(built, install):
    assert install(built[1]) == "2 compiled"
    if sys.version_info < (3, 13):
        assert install("numpy==1.23.5" if sys.version_info < (3, 12) else "numpy<2") == "1 compiled"


def test_a_git_url_installs_with_the_kernel(repository, install):
    assert install(f"git+{repository.as_uri()}") == "2 compiled"


def test_an_sdist_installs_without_a_compiler(built, install):
    assert install("--no-cache-dir", built[0], CC="false") == "2 plain"
