"""The one switch between the compiled kernels and their numpy twins.

A module asks ``has_kernel`` before it imports its kernel, and else takes the twin, which gives the
same results. A kernel is absent if the install found no compiler, if it was built for another
Python or numpy, or if ``BATCHKIT_NO_KERNELS`` is set, which workers inherit.
"""

from __future__ import annotations

import functools
import importlib
import os

_SWITCH = "BATCHKIT_NO_KERNELS"
_IS_OFF = os.environ.get(_SWITCH, "") not in ("", "0")
_failures: list[str] = []


@functools.cache
def has_kernel(name: str) -> bool:
    """Whether the kernel ``batchkit.<name>`` is to be used."""
    if _IS_OFF:
        return False
    try:
        importlib.import_module(f"batchkit.{name}")
    except ImportError as error:
        _failures.append(str(error))
        return False
    return True


def absent_kernels() -> str | None:
    """Why kernels that this process has asked for are absent, and how to get them."""
    if _IS_OFF:
        return f"switched off, so slower code runs. To use them, unset {_SWITCH}."
    if not _failures:
        return None
    return (
        f"{len(_failures)} absent ({_failures[0]}), so slower code runs. To build them, install "
        "a C compiler, and then batchkit again with pip's --force-reinstall --no-cache-dir."
    )
