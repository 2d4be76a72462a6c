"""Telling the user's own modules from installed libraries."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig


def is_own_module(name: object) -> bool:
    """Whether a module is the program's own: not Python's, batchkit's or an installed library's."""
    if not isinstance(name, str):
        return False
    package = name.partition(".")[0]
    if package == "batchkit":
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if isinstance(file, str):
        return not is_installed(file)
    # A notebook's code has no file, and neither has a module that is built into Python.
    return package not in sys.stdlib_module_names


def is_installed(path: str) -> bool:
    return path.startswith(_installed())


@functools.cache
def _installed() -> tuple[str, ...]:
    folders = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
    folders.update(site.getsitepackages(), [site.getusersitepackages()])
    return tuple(folder + os.sep for folder in folders)
