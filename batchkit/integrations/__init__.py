"""One module for each outside library. Each is imported on first use."""

import importlib
import sys
from types import ModuleType

from batchkit._core import _loop_hooks

__all__ = ["gluonts", "keras", "mxnet", "ray", "tensorflow", "torch", "transformers"]


def _lightning_hooks() -> _loop_hooks.LoopHooks | None:
    if "lightning.pytorch" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    return importlib.import_module(f"{__name__}._lightning")


_loop_hooks.registered.append(_lightning_hooks)


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
