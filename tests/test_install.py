"""Installed in each way, the package runs outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.main_env

PROGRAM = """
import pathlib, numpy, batchkit as bk
rows = [{"ids": [1] * i} for i in range(1, 4)]
(batch,) = bk.Loader(rows, 3, fields={"ids": bk.Pad()}, num_workers=1, pool=bk.Processes("spawn"))
assert batch["ids"].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
assert "site-packages" in bk.__file__ and pathlib.Path(bk.__file__).with_name("py.typed").exists()

from batchkit.timeseries._cut import cut  # Windows would need pandas.
window, zero = numpy.empty((1, 3, 1)), numpy.zeros(1, "i8")
cut(((numpy.array([[5.0], [6.0]]), zero, zero + 2),), zero, zero, -1, window)
assert window.ravel().tolist() == [0, 5, 6]

h = bk.ops.forget_mult(numpy.full((3, 1, 40), 0.5), numpy.full((3, 1, 40), 8.0), lengths=[2])
assert (h.T == [4, 6, 6]).all()

loader = bk.Loader(rows, 3, fields={"ids": bk.Pad()})
list(loader)
told = ["install a C compiler" in repr(shown) for shown in (loader, loader.stats())]
used = cut.__module__.endswith("._kernel")
assert told == [not used] * 2
print(numpy.__version__[0], "compiled" if used else "plain")
"""


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**environment, "CFLAGS": "-O0", "PIP_COMPILE": "no", **variables},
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
    """A wheel that is built from an sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An empty environment. The first install brings the dependencies, and the others use them."""
    folder = tmp_path_factory.mktemp("env")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


def pip(python, *arguments, **variables):
    run(sys.executable, "-m", "pip", "--python", python, *arguments, **variables)


@pytest.fixture
def install(python, tmp_path):
    def install_and_run(*what, **variables):
        pip(python, "install", *what, **variables)
        return run(python, "-c", PROGRAM, cwd=tmp_path)

    yield install_and_run
    pip(python, "uninstall", "--yes", "batchkit")


def test_one_wheel_built_from_the_sdist_serves_old_and_new_numpy(built, install, python, tmp_path):
    assert install(built) == "2 compiled"
    if sys.version_info < (3, 13):
        old = "numpy==1.23.5" if sys.version_info < (3, 12) else "numpy<2"
        pip(python, "install", "--target", tmp_path / "old", old)
        assert run(python, "-c", PROGRAM, cwd=tmp_path, PYTHONPATH=tmp_path / "old") == "1 compiled"


def test_a_git_url_installs_without_a_compiler(repository, install):
    assert install(f"git+{repository.as_uri()}", CC="false") == "2 plain"
