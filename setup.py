"""Builds the kernels. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# Some Pythons are built with -O2, which leaves these loops scalar. A fused multiply-add would round
# otherwise than the numpy path. No -march: the kernel picks its instructions when it runs.
VECTORISED = [] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"]
# Debugging symbols take a third of the time to compile. To have them, set CFLAGS.
LEAN = [] if sys.platform == "win32" or "CFLAGS" in os.environ else ["-g0"]
WITH_LOOPS = ("images", "ops", "sources", "timeseries")

kernels = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=[numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_22_API_VERSION"),
        ],
        extra_compile_args=LEAN + (VECTORISED if source.parts[1] in WITH_LOOPS else []),
    )
    for source in sorted(Path("batchkit").rglob("*.pyx"))
]
extensions = cythonize(kernels)
for extension in extensions:
    # Without a compiler the install goes on, and the numpy path takes over.
    extension.optional = True

setup(ext_modules=extensions, options={"build_ext": {"parallel": os.cpu_count()}})
