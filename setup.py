"""Builds the kernels. Everything else is in pyproject.toml."""

import sys

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# Some Pythons are built with -O2, which leaves these loops scalar. A fused multiply-add would round
# otherwise than the numpy path. No -march: the kernel picks its instructions when it runs.
VECTORISED = [] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"]

kernels = [
    Extension(
        f"batchkit.{package}._kernel",
        [f"batchkit/{package}/_kernel.pyx"],
        include_dirs=[numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_22_API_VERSION"),
        ],
        extra_compile_args=VECTORISED if package == "ops" else [],
    )
    for package in ("_collate", "_memory", "ops", "timeseries")
]
extensions = cythonize(kernels)
for extension in extensions:
    # Without a compiler the install goes on, and the numpy path takes over.
    extension.optional = True

setup(ext_modules=extensions)
