"""Builds the kernels. Everything else is in pyproject.toml."""

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

kernels = [
    Extension(
        f"batchkit.{package}._kernel",
        [f"batchkit/{package}/_kernel.pyx"],
        include_dirs=[numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_22_API_VERSION"),
        ],
    )
    for package in ("_collate", "timeseries")
]
extensions = cythonize(kernels)
for extension in extensions:
    # Without a compiler the install goes on, and the numpy path takes over.
    extension.optional = True

setup(ext_modules=extensions)
