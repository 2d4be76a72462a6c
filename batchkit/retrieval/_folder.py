"""The folder of an index or a dataset: ``.npy`` files, and a manifest with an alphabet."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchkit._core._stored_folder import MANIFEST, StoredFolder, sync
from batchkit._core._tensors import Array

from ._corpus import code_points


def checksum(*parts: Any) -> str:
    """Of arrays and of values that JSON holds."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype.str}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).data)
        else:
            state.update(json.dumps(part, sort_keys=True).encode())
    return state.hexdigest()[:32]


def stored_alphabet(alphabet: str | None) -> list[int] | None:
    # As a JSON string, two lone surrogates side by side would come back as one character.
    return None if alphabet is None else code_points(alphabet).tolist()


class RetrievalFolder(StoredFolder):
    _for_a_file = "Pass a folder. RetroDataset.from_labml opens the JSON file of labml's tutorial."

    def alphabet(self, manifest: Mapping[str, Any]) -> str | None:
        try:
            points = manifest["alphabet"]
            if points is None:
                return None
            if not isinstance(points, list) or not 0 < len(set(points)) == len(points):
                raise ValueError("its characters must each be there once")
            return "".join(map(chr, points))
        except (KeyError, TypeError, ValueError, OverflowError) as cause:
            raise self.damaged(MANIFEST, "it has no valid 'alphabet'") from cause

    def array(self, name: str, shape: tuple[int, ...], dtype: str) -> Array:
        """A read-only map of a file whose dtype, such as ``"f4"``, starts with ``dtype``."""
        try:
            array = np.lib.format.open_memmap(self.path / name, "r")
        except Exception as cause:  # The header's parser has errors of many types.
            raise self.damaged(name, cause) from cause
        if array.shape != shape or not (
            array.dtype.isnative and array.dtype.str[1:].startswith(dtype)
        ):
            problem = f"it holds {array.dtype} of shape {array.shape}, which the manifest does not"
            raise self.damaged(name, f"{problem} describe")
        return np.asarray(array)

    def write_rows(self, name: str, first: int, rows: Array) -> None:
        """Replace the rows of an array from ``first`` on."""
        # Not through a map, where a failed write would be a SIGBUS.
        with open(self.path / name, "r+b") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            file.seek(first * rows[0].nbytes, os.SEEK_CUR)
            file.write(rows.tobytes())
            sync(file)
