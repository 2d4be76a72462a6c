"""The fingerprints that states of versions 1 and 2 hold: eight rows, or the name of a class.

They belong with ``_loader/_migrations.py``, but ``Cached`` must take them while it has its source.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from batchkit._core._nulls import without_null_bits
from batchkit._core._tensors import Array

from .._mix._mixes import hides_new_order
from ._fingerprint import PROBED_TOKENS, fingerprint, probes
from ._survey import Survey, digest, surveying


class _Former(Survey):
    """In edition 1, the files of a Hugging Face dataset count with their folder."""

    with_changes = False

    def __init__(self, edition: int) -> None:
        super().__init__()
        self.edition = edition

    def sequence(self, values: Any) -> str:
        return digest([values[row] for row in probes(len(values))])

    def indices(self, rows: Array) -> Array:
        return rows

    def torch_indices(self, rows: Any) -> list[int]:
        return [int(rows[at]) for at in probes(len(rows))]

    def tokens(self, tokens: Array) -> str:
        return digest([tokens[at : at + PROBED_TOKENS].tolist() for at in probes(len(tokens))])

    def tensors(self, source: Any) -> str:
        return type(source).__name__

    def frame(self, frame: Any) -> str:
        return type(frame).__name__

    def columns(self, source: Any) -> str:
        if source.runs_user_code:
            return digest(list(source._lengths))
        return digest(without_null_bits(source.__getitems__(list(probes(len(source))))))

    def dataset(self, dataset: Any) -> str:
        if not len(dataset):
            return type(dataset).__name__
        rows = dataset.with_format("arrow")[list(probes(len(dataset)))].to_pylist()
        files = [file for file in _files_in(rows) if os.path.isabs(file["path"])]
        if files and self.edition > 1:
            folder = os.path.commonpath([os.path.dirname(file["path"]) for file in files])
            for file in files:
                file["path"] = os.path.relpath(file["path"], folder)
        return digest(rows)


def _files_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        if isinstance(value["path"], str):
            yield value
    elif isinstance(value, (dict, list)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _files_in(part)


def former_fingerprints(source: Any) -> list[str]:
    """What an old state of this source may hold, the oldest first."""
    return [fingerprint(source, _Former(edition)) for edition in (1, 2)]


class Remembered:
    """The fingerprint of a source that is not kept, by the rules of each edition."""

    def __init__(self, source: Any) -> None:
        survey = Survey()
        second = fingerprint(source, _Former(2))
        self._texts = {1: second, 2: second, 3: fingerprint(source, survey)}
        if hides_new_order(source):  # Its class alone would pass for that of the other rows.
            self._texts = dict.fromkeys(self._texts, digest([self._texts[3], "Mix"]))
        self._is_unread = bool(survey.unread)

    def fingerprint(self, holder: Any) -> str:
        """``holder`` has rows that were made from the source, and is read in its place."""
        with surveying() as survey:
            if self._is_unread:
                survey.unread.append(holder)
            return self._texts[survey.edition]
