"""One module for each outside library. Each is imported on first use."""

import importlib
from types import ModuleType

__all__ = ["gluonts", "keras", "mxnet", "ray", "tensorflow", "torch", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
