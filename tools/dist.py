"""Builds an sdist and a manylinux wheel for each Python into dist/, and tries each wheel.

    python tools/dist.py PYTHON...

The kernels read tuples, bytes and types through macros that the stable ABI lacks, so each Python
has a wheel of its own. auditwheel gives it the oldest tag that its symbols allow.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"


def run(*command: object, **options: object) -> None:
    subprocess.run(list(map(str, command)), check=True, **options)


def pip(python: object, verb: str, *arguments: object, **options: object) -> None:
    run(python, "-m", "pip", verb, "--quiet", *arguments, **options)


def trial() -> str:
    """Imports of all kernels, since a build skips any that fail, and the README's program."""
    kernels = [path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("batchkit/**/*.pyx")]
    imports = "".join(f"import {'.'.join(kernel.parts)}\n" for kernel in kernels)
    program = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[0]
    return imports + program.replace('use_backend("torch")', 'use_backend("numpy")')


def make_wheel(python: str, sdist: Path, folder: Path) -> None:
    run(python, "-m", "venv", folder / "env")
    fresh = folder / "env/bin/python"
    pip(fresh, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder / "built", sdist)
    (built,) = folder.glob("built/*.whl")
    # auditwheel looks for patchelf on the PATH.
    tools = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run(sys.executable, "-m", "auditwheel", "repair", "-w", folder, built, env=tools)
    (wheel,) = folder.glob("*.whl")
    pip(fresh, "install", wheel, env={**os.environ, "CC": "false"})
    run(fresh, "-I", "-c", trial(), cwd=folder)
    shutil.move(wheel, DIST)


def main(pythons: list[str]) -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    run(sys.executable, "-m", "build", "--sdist", "--outdir", DIST, ROOT)
    (sdist,) = DIST.iterdir()
    for python in pythons:
        with tempfile.TemporaryDirectory() as folder:
            make_wheel(python, sdist, Path(folder))
    print(*sorted(path.name for path in DIST.iterdir()), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
