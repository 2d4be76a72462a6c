"""zarr and HDF5 arrays, whose chunks are decoded once. Telling one imports no reader of files."""

from __future__ import annotations

from typing import Any

from batchkit._core._tree import class_names


def is_zarr(given: Any) -> bool:
    """zarr 2 has a class of the same name, whose arrays have no ``metadata``."""
    return "zarr.Array" in class_names(given) and hasattr(given, "metadata")


def holds_zarr(given: Any) -> bool:
    """Whether this is a zarr array, or a dict of columns with one among them."""
    if isinstance(given, dict) and all(isinstance(key, str) for key in given):
        return any(map(holds_zarr, given.values()))
    return is_zarr(given)
