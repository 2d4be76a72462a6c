"""The settings of a process that rows may depend on, which a fresh worker does not inherit."""

from __future__ import annotations

import contextlib
import importlib
import locale
import operator
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

# A module, a function or `variable=` in it, and its arguments.
Setting = tuple[str, str, tuple[Any, ...]]

# For each module and setter: how to read the arguments, and what they are unless changed. An
# unchanged setting is not sent, so that a worker imports no library for its sake.
_KNOWN: dict[tuple[str, str], tuple[Callable[[Any], tuple[Any, ...]], str]] = {
    ("sys", "setrecursionlimit"): (lambda m: (m.getrecursionlimit(),), "1000"),
    ("sys", "set_int_max_str_digits"): (lambda m: (m.get_int_max_str_digits(),), "4300"),
    ("csv", "field_size_limit"): (lambda m: (m.field_size_limit(),), "131072"),
    ("decimal", "setcontext"): (lambda m: (m.getcontext(),), ""),
    ("locale", "setlocale"): (lambda m: (locale.LC_ALL, m.setlocale(locale.LC_ALL)), ""),
    ("logging", "root.setLevel"): (lambda m: (m.root.level,), "30"),
    ("socket", "setdefaulttimeout"): (lambda m: (m.getdefaulttimeout(),), "None"),
    ("tempfile", "tempdir="): (lambda m: (_unless_usual(m.tempdir),), "None"),
    ("numpy", "seterr"): (
        lambda m: (None, *map(m.geterr().get, ("divide", "over", "under", "invalid"))),
        "",
    ),
    ("torch", "set_default_dtype"): (lambda m: (m.get_default_dtype(),), "torch.float32"),
    ("torch", "use_deterministic_algorithms"): (
        lambda m: (m.are_deterministic_algorithms_enabled(),),
        "False",
    ),
    ("torch", "set_float32_matmul_precision"): (
        lambda m: (m.get_float32_matmul_precision(),),
        "highest",
    ),
    ("PIL.Image", "MAX_IMAGE_PIXELS="): (lambda m: (m.MAX_IMAGE_PIXELS,), "89478485"),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES="): (lambda m: (m.LOAD_TRUNCATED_IMAGES,), "False"),
}


def _unless_usual(tempdir: str | None) -> str | None:
    """tempfile notes its folder at the first use, which is no reason for new workers."""
    usual = os.getenv("TMPDIR") or os.getenv("TEMP") or os.getenv("TMP") or "/tmp"
    return None if tempdir == os.path.abspath(usual) else tempdir


def of_this_process() -> list[bytes]:
    """Each setting is pickled by itself, so that one that cannot travel costs no other."""
    settings: list[Setting] = []
    for (module, setter), (read, default) in _KNOWN.items():
        with contextlib.suppress(Exception):  # The module is not loaded, or is of another version.
            arguments = read(sys.modules[module])
            if str(arguments[-1]) != default:
                settings.append((module, setter, arguments))
    for action, text, category, module_pattern, line in reversed(warnings.filters):
        if category.__module__ == "builtins":
            patterns = [getattr(part, "pattern", part) or "" for part in (text, module_pattern)]
            arguments = (action, patterns[0], category, patterns[1], line)
            settings.append(("warnings", "filterwarnings", arguments))
    if "multiprocessing" in sys.modules:
        from multiprocessing import current_process, resource_tracker

        key = bytes(current_process().authkey)
        settings.append(("multiprocessing", "process._current_process.authkey=", (key,)))
        # With a tracker of its own, a worker would unlink the program's SharedMemory as it ends.
        tracker = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
        settings.append(("multiprocessing.resource_tracker", "_resource_tracker._fd=", (tracker,)))
    return [pickle.dumps(setting) for setting in settings]


def descriptors() -> list[int]:
    """The descriptors that the settings refer to."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    tracker = module and module._resource_tracker._fd
    return [tracker] if isinstance(tracker, int) else []


def environment() -> dict[str, str]:
    """The settings of libraries that read them as they are imported."""
    config = getattr(sys.modules.get("jax"), "config", None)
    return {"JAX_ENABLE_X64": "1"} if getattr(config, "jax_enable_x64", False) else {}


def apply(settings: list[bytes]) -> None:
    for module, setter, arguments in map(pickle.loads, settings):
        owner = importlib.import_module(module)
        if setter.endswith("="):
            path, _, name = setter[:-1].rpartition(".")
            setattr(operator.attrgetter(path)(owner) if path else owner, name, *arguments)
        else:
            operator.attrgetter(setter)(owner)(*arguments)
