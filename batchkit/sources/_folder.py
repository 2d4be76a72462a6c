"""The files in a folder as rows by number."""

from __future__ import annotations

import copy
import fnmatch
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._core._checks import row_numbers
from batchkit._core._errors import SourceError
from batchkit._core._offsets import edges_of
from batchkit._core._tensors import Array
from batchkit._files import File, Listing, Pieces, Span, Storage, read_whole

from ._classes import Classes
from ._folder_classes import checked_classes, labelled
from ._identity._survey import surveying
from ._piece_map import Needs, PieceMap
from ._reader import BuiltIn, Reader


class Folder(BuiltIn):
    """A row for each file in a folder, at any depth: its ``data``, ``path`` and ``label``.

    ``data`` is the file's bytes, and ``path`` is relative to the folder. ``label`` is the place of
    the file's first-level subfolder in the list ``classes``; without subfolders, or with
    ``classes=[]``, there is none. By default the classes are the sorted subfolders, and a split
    such as ``val`` takes those of the folder ``train`` beside it. ``pattern``, such as ``"*.jpg"``,
    chooses the files whatever their case.

    The pattern is matched against a file's name, or against its relative path if the pattern has a
    slash. Its ``*`` also matches slashes. Rows are sorted by path, and the fingerprint covers the
    paths and labels, but not the content.

    Hidden files and those that a desktop adds, such as ``Thumbs.db``, are left out. Files beside
    the subfolders are refused unless ``classes=[]``, but for READMEs and a few such as
    ``labels.csv``, which are left out. ``val/images`` takes the classes of ``train/images``, and a
    split keeps its own if the two have none in common. A folder that holds several splits is
    refused.

    >>> import pathlib, tempfile
    >>> import batchkit as bk
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for name in "cat", "dog":
    ...         pathlib.Path(folder, name).mkdir()
    ...         _ = pathlib.Path(folder, name, "1.txt").write_text(name)
    ...     pets = bk.sources.Folder(folder)
    ...     pets.classes, pets[1]
    (['cat', 'dog'], {'data': b'dog', 'path': 'dog/1.txt', 'label': 1})
    """

    __reader__: _Files

    def __init__(
        self,
        path: str | os.PathLike[str],
        pattern: str | None = None,
        *,
        classes: Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        given = None if classes is None else checked_classes(classes)
        storage = Storage(storage_options, cache_dir, cache_limit)
        self.__reader__ = _Files(path, pattern, given, storage)
        self.classes = list(self.__reader__.label_names["label"])

    def locate(self, indices: ArrayLike) -> tuple[list[str], NDArray[np.int64]]:
        """For each of a batch's ``indices``: the full path of its file, and its row there, 0."""
        rows = row_numbers("indices", indices, len(self))
        return self.__reader__.paths(rows), np.zeros_like(rows)


class Unread(str):
    """The path of a ``Folder``'s file, in place of its bytes."""


def unread(source: Any) -> Any:
    """A local ``Folder`` whose ``data`` is ``Unread``, for a reader that needs a part of each."""
    if type(source) is not Folder or source.__reader__.stored is not None:
        return source
    twin: Any = copy.copy(source)
    twin.__reader__.reads = Unread
    return twin


class _Files(Reader):
    is_fixed = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        pattern: str | None,
        classes: list[str] | None,
        storage: Storage,
    ) -> None:
        listing = Listing(path, storage.options)
        self._root = listing.root
        self.reads: Callable[[str], Any] = read_whole
        names, self._classes, own = labelled(listing, _matching(listing, pattern), classes)
        self._labels = _labels(names, self._classes)
        is_borrowed = classes is None and own != self._classes
        self._former_labels = _labels(names, own) if is_borrowed else self._labels
        # Forked workers would come to copy a list of a million strings, by counting references.
        self._names = "".join(names)
        self._bounds = edges_of(np.fromiter(map(len, names), np.int64, len(names)))
        self.length = len(names)
        self._remote = files = listing.remote_files(names)
        if files:
            self._sizes = np.array([file.size for file in files], np.int64)
            self.stored = Pieces(storage, [Span(file, 0, file.size) for file in files])

    @property
    def label_names(self) -> Classes:
        return {"label": self._classes}

    def describe(self) -> str:
        return f"{self._root!r}, rows={self.length}"

    def row(self, row: int) -> dict[str, Any]:
        return self.rows(np.array([row], np.int64))[0]

    def paths(self, rows: Array) -> list[str]:
        return [f"{self._root}/{name}" for name in self._names_of(rows)]

    def whence(self, row: int) -> str:
        return self.paths(np.array([row]))[0]

    def rows(self, rows: Array) -> list[dict[str, Any]]:
        names = self._names_of(rows)
        if self.stored is None:
            contents = [self.reads(f"{self._root}/{name}") for name in names]
        else:
            contents = self.stored.gather(rows, np.zeros_like(rows), self._sizes[rows])
        samples: list[dict[str, Any]] = [{"data": d, "path": n} for d, n in zip(contents, names)]
        for sample, label in zip(samples, self._labels[rows].tolist() if len(self._labels) else ()):
            sample["label"] = label
        return samples

    def _names_of(self, rows: Array) -> list[str]:
        spans = zip(self._bounds[rows].tolist(), self._bounds[rows + 1].tolist())
        return [self._names[start:stop] for start, stop in spans]

    def identity(self) -> str:
        names = self._names.encode(errors="surrogateescape")
        with surveying() as survey:
            # Under the earlier rules, a split numbered its own subfolders.
            labels = self._labels if survey.edition > 2 else self._former_labels
        return hashlib.blake2b(names + labels.astype("<i4").tobytes(), digest_size=8).hexdigest()

    def made_of(self) -> tuple[Iterable[File | str], Any]:
        return self._remote or self.paths(np.arange(self.length)), (self._names, self._labels)

    def piece_map(self) -> PieceMap:
        return PieceMap(np.ones(self.length, np.int64), [(0, self.stored)] if self.stored else [])

    def needs(self, rows: Array, places: Array) -> Needs:
        if self.stored is not None:
            yield self.stored, rows, places


def _labels(names: list[str], classes: list[str]) -> Array:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[n.partition("/")[0]] for n in names] if numbers else [], np.int32)


def _matching(listing: Listing, pattern: str | None) -> list[str]:
    files = names = [name for name in listing.names if name[-1] != "/"]
    if pattern is not None:
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a glob such as '*.jpg', not {pattern!r}.")
        match = re.compile(fnmatch.translate(pattern.replace("**/", "*")), re.IGNORECASE).match
        is_for_paths = "/" in pattern
        names = [name for name in files if match(name if is_for_paths else name.rpartition("/")[2])]
    if not names:
        advice = f"None of its files, such as {files[0]!r}, matches {pattern!r}." if files else ""
        raise SourceError(f"There are no rows in {listing.root!r}.\n{advice or 'Check the path.'}")
    return names
