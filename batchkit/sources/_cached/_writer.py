"""Appending records to a folder, so that a build can stop at any moment and go on."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from batchkit._core._stored_folder import StoredFolder, spot_checks, sync

from ._maker import EncodedRows
from ._samples import (
    FIRST_PLACE,
    INDEX,
    NUMBER,
    PLACE_WIDTH,
    SAMPLES,
    SOURCE_ROW,
    START,
    StoredSamples,
    index_width,
)

_SAVE_SECONDS = 5.0
_MOST_SEQUENCES = 8


class Writer:
    """Only what the manifest counts is part of the folder; the rest of each file is cut off."""

    def __init__(self, folder: StoredFolder, manifest: dict[str, Any]) -> None:
        self._folder, self.manifest = folder, manifest
        self._saved = time.monotonic()
        index_bytes = manifest["rows"] * index_width(manifest) * NUMBER.itemsize
        self._sizes = {SAMPLES: manifest["bytes"], INDEX: index_bytes}

    def __enter__(self) -> Writer:
        self._files = {name: (self._folder.path / name).open("ab") for name in self._sizes}
        for name, size in self._sizes.items():
            self._files[name].truncate(size)
        return self

    def __exit__(self, *error: object) -> None:
        with self._files[SAMPLES], self._files[INDEX]:
            self._save()

    def add(self, records: EncodedRows) -> None:
        manifest, count = dict(self.manifest), len(records.source_rows)
        if not manifest["rows"]:
            of_first = sorted(name for name, places in records.places.items() if places[0, 1] >= 0)
            manifest["sequences"] = of_first[:_MOST_SEQUENCES]
        index = np.full((count, index_width(manifest)), -1, NUMBER)
        index[:, START] = records.edges[:-1] + manifest["bytes"]
        index[:, SOURCE_ROW] = records.source_rows
        for number, name in enumerate(manifest["sequences"]):
            if name in records.places:
                first = FIRST_PLACE + PLACE_WIDTH * number
                index[:, first : first + PLACE_WIDTH] = records.places[name]
                index[:, first] += index[:, START]
        self._files[SAMPLES].write(records.data.data)
        self._files[INDEX].write(index.tobytes())
        manifest["rows"] += count
        manifest["bytes"] += len(records.data)
        manifest["source_rows"] = records.stop
        # Ctrl-C may come between any two lines, so the counts change last, and all together.
        self.manifest = manifest
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self._save()

    def finish(self) -> None:
        for file in self._files.values():
            file.flush()
        checks = spot_checks(StoredSamples(self._folder, self.manifest).files())
        self.manifest = {**self.manifest, "checks": checks, "complete": True}

    def _save(self) -> None:
        for file in self._files.values():
            sync(file)
        self._folder.write(self.manifest)
        self._saved = time.monotonic()
