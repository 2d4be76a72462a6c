"""Which files a path or a URL stands for, judged by their names alone."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import unquote

from batchkit._core._errors import SourceError, Unavailable

from ._choose import DATASET_DICT, Choice, choose, globs_for
from ._faults import is_missing
from ._file import File
from ._remote import RemoteFile
from ._secrets import shown
from ._splits import split_of
from ._store import Store, root_of
from ._threads import each
from ._walk import Disk, Remote, Tree, is_hidden

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_URL = re.compile(r"([a-z][a-z0-9+]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_IN_A_RANGE = 10**6
_URL_AS_PATH = re.compile(r"[a-z][a-z0-9+]+:/(?!/)", re.IGNORECASE)  # pathlib joins the slashes.
_DELTA_LOG = "_delta_log/"
_HUDI_LOG = ".hoodie/"
_MARKERS = (_DELTA_LOG, _HUDI_LOG, DATASET_DICT)
_OTHER_TABLE = re.compile(r"(|.*/)(\.hoodie/|metadata/[^/]*\.metadata\.json)")


def entries_of(paths: Paths, what: str) -> list[str]:
    """The paths and URLs in the argument of a source, with each range written out."""
    if not hasattr(os, "pread"):
        raise SourceError(
            f"Reading {what} files by row number needs a POSIX system.\n"
            "On Windows, use WSL, or read the rows into a list or a table."
        )
    given = [paths] if isinstance(paths, (str, bytes, os.PathLike)) else paths
    if not isinstance(given, Sequence) or not all(
        isinstance(entry, (str, os.PathLike)) for entry in given
    ):
        is_unordered = isinstance(given, (Iterator, set, frozenset))
        raise TypeError(
            f"path must be a file, a folder, a glob or a list of those, not {shown(repr(paths))}."
            + ("\nTo give the files an order, pass sorted(...)." if is_unordered else "")
        )
    if not given or not all(os.fspath(entry) for entry in given):
        raise SourceError(
            f"The path {shown(repr(paths))} is empty.\nName at least one {what} file."
        )
    return [one for entry in given for one in _written_out(_plain(os.fsdecode(entry)))]


def as_given(paths: Paths, what: str) -> list[str]:
    """The entries in the form of the files' own paths: absolute, and without credentials."""
    return [shown(e) if is_url(e) else os.path.abspath(e) for e in entries_of(paths, what)]


def is_url(entry: str) -> bool:
    return bool(_URL.match(entry)) and not os.path.exists(entry)


def _plain(entry: str) -> str:
    """A path or a URL. These errors do not quote it, since it may hold credentials."""
    if entry.startswith("file://"):
        path = entry.removeprefix("file://")
        entry = path if os.path.exists(path) else unquote(path)
    elif not os.path.exists(entry.partition("/")[0]):
        if entry.startswith("pipe:"):
            raise SourceError(
                "A path starts with 'pipe:', but what a command prints cannot be read by row "
                "number.\nGive the URL itself, and any credentials in storage_options."
            )
        if scheme := _URL_AS_PATH.match(entry):
            raise SourceError(
                f"A path starts with {scheme[0]!r}, as a URL does once pathlib has joined its two "
                "slashes.\nGive the URL as a str."
            )
    return os.path.expanduser(entry)


def _written_out(entry: str) -> list[str]:
    first, *rest = _RANGE.split(entry)
    if not rest or os.path.exists(entry) or next(glob.iglob(entry), None):
        return [entry]
    ends = list(zip(rest[::3], rest[1::3], rest[2::3]))
    count = math.prod(max(int(high) - int(low) + 1, 0) for low, high, _ in ends)
    if not 0 < count <= _MOST_IN_A_RANGE:
        raise SourceError(
            f"The range in {shown(entry)} stands for {count} files.\nPut the lower number first, "
            f"and use a folder or a glob for more than {_MOST_IN_A_RANGE} files."
        )
    choices = [
        [f"{number:0{len(low)}}{after}" for number in range(int(low), int(high) + 1)]
        for low, high, after in ends
    ]
    return [first + "".join(parts) for parts in itertools.product(*choices)]


def find_local(entry: str, what: str, suffixes: tuple[str, ...]) -> list[str]:
    path = os.path.abspath(entry)
    if os.path.lexists(entry) and not os.path.isdir(entry):
        return [path]
    if os.path.isdir(entry):
        root, pattern = path, list[str]()
    else:  # The current folder's own name is never part of a glob.
        start, pattern = _cut(entry)
        root = os.path.abspath(start or ("/" if entry.startswith("/") else "."))
    search = _Search(disk := Disk(), root, what, suffixes)
    if not os.path.isdir(root) or (pattern and not search.files(pattern)):
        raise SourceError(f"No file matches {entry!r} (from {os.getcwd()}).\nCheck the path.")
    paths: list[str] = search.shards(pattern)
    if disk.has_links:
        _refuse_links(paths)
    return paths


def find_remote(
    entries: list[str], options: Mapping[str, Any], what: str, suffixes: tuple[str, ...]
) -> list[list[File]]:
    """The files of each URL."""
    roots = {root_of(entry): entry for entry in entries}
    stores = {root: Store(entry, options) for root, entry in roots.items()}

    def files_of(entry: str) -> list[File]:
        store = stores[root_of(entry)]
        key, tree = store.key(entry), Remote(store)
        path = (key.partition("?")[0] if store.is_http else key).rstrip("/")
        root, pattern = _cut(path + "/" * entry.endswith("/"))
        # As on a disk, a name such as x[1].jsonl is a glob only if nothing is called that.
        if "*" not in path and (pattern or not entry.endswith("/")):
            try:
                info = store.look(key)
            except Unavailable as error:
                if not (pattern and is_missing(error)):
                    raise
            else:
                is_page = info.get("mimetype") == "text/html" and "." not in path.split("/")[-1]
                if info["type"] != "directory" and not is_page:
                    return [RemoteFile(store, key, info)]
                root, pattern = path, []
        return tree.files(_Search(tree, root, what, suffixes).shards(pattern))

    return each(files_of, entries, "Finding files", 32)


def _cut(path: str) -> tuple[str, list[str]]:
    """The folder that a glob starts from, and its parts from there on."""
    parts = path.rstrip("/").split("/")
    literal = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), parts)))
    pattern = [part for part in parts[literal:] if part not in ("", ".")]
    only_folders = ["*"] if pattern and path.endswith("/") else []
    return "/".join(parts[:literal]), pattern + only_folders


class _Search:
    """The shards of one format below a folder."""

    def __init__(self, tree: Tree, root: str, what: str, suffixes: tuple[str, ...]) -> None:
        self._tree, self._root, self._what, self._suffixes = tree, root, what, suffixes

    def files(self, pattern: list[str]) -> dict[str, Any]:
        found = self._tree.walk(self._root, pattern, _is_of_a_tool, _MARKERS)
        return {n: entry for n, entry in found.items() if n[-1] != "/" or n.endswith(_MARKERS)}

    def shards(self, pattern: list[str]) -> list[Any]:
        """What the tree has listed about each."""
        found = self.files(pattern)
        shards, doubt = self._choose(found, pattern)
        place = self._shown(*pattern)
        self._refuse_delta_table(found, shards)
        self._refuse_other_table(found, shards)
        if doubt:
            example = self._example(shards)
            raise SourceError(
                f"{place!r} holds {doubt.what}: {listed(doubt.names)}.\n"
                + (f"Choose among them, as with {example!r}, or give" if example else "Give")
                + " a list of the files to read."
            )
        if not shards:
            raise SourceError(
                f"{place!r} has no {self._what} file; it holds {listed(found) or 'no files'}.\n"
                f"The names must end in one of {', '.join(self._suffixes)}. To read other files, "
                "give their own paths, or a glob that spells their extension."
            )
        return [found[name] for name in shards]

    def _choose(self, found: dict[str, Any], pattern: list[str]) -> Choice:
        markers = {name for name in found if f"/{name}".endswith(tuple(f"/{m}" for m in _MARKERS))}
        return choose([n for n in found if n not in markers], markers, pattern, self._suffixes)

    def _shown(self, *parts: str) -> str:
        return self._tree.shown("/".join([self._root.rstrip("/"), *parts]) if parts else self._root)

    def _example(self, shards: list[str]) -> str | None:
        """A glob that has been seen to give just these files."""
        for text in dict.fromkeys(globs_for(shards)) if shards else ():
            pattern = text.split("/")
            if self._choose(self.files(pattern), pattern) == (shards, None):
                return self._tree.shown(f"{glob.escape(self._root.rstrip('/'))}/{text}")
        return self._shown(*shards) if len(shards) == 1 else None

    def _refuse_delta_table(self, found: dict[str, Any], shards: list[str]) -> None:
        folders = [name.removesuffix(_DELTA_LOG) for name in found if name.endswith(_DELTA_LOG)]
        tables = [
            self._shown(*folder.split("/")[:-1])
            for folder in folders
            if any(name.startswith(folder) for name in shards)
        ]
        above = self._root
        while "=" in unquote(above.rpartition("/")[2]):  # A partition, perhaps of such a table.
            above = above.rpartition("/")[0]
            with contextlib.suppress(Unavailable):  # The credentials may not reach that far.
                if self._tree.is_folder(f"{above}/{_DELTA_LOG[:-1]}"):
                    tables.append(self._tree.shown(above))
        if tables:
            raise SourceError(
                f"{tables[0]} is a Delta table, whose folder also keeps rows that were deleted.\n"
                f"Pass its live files, deltalake.DeltaTable({tables[0]!r}).file_uris(). If it has "
                "deletion vectors, first apply them with REORG TABLE ... APPLY (PURGE)."
            )

    def _refuse_other_table(self, found: dict[str, Any], shards: list[str]) -> None:
        for log in filter(None, map(_OTHER_TABLE.fullmatch, found)):
            if any(name.startswith(log[1]) for name in shards):
                kind = "a Hudi" if log[2] == _HUDI_LOG else "an Iceberg"
                raise SourceError(
                    f"{self._shown(*log[1].split('/')[:-1])} is {kind} table, whose folder also "
                    "keeps rows that were deleted.\nExport the table to Parquet. If rows were only "
                    "ever appended to it, a list of its data files will do."
                )


def listed(names: Collection[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(itertools.islice(names, 8)) + more


def _is_of_a_tool(folder: str) -> bool:
    """Among shards, a leading "_" hides a folder such as ``_temporary``, but no partition."""
    return folder.startswith("_") and "=" not in folder


def _refuse_links(paths: list[str]) -> None:
    real_folder = functools.cache(os.path.realpath)
    firsts: dict[str, str] = {}
    for path in paths:
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if os.path.islink(path) else f"{real_folder(folder)}/{name}"
        # Hugging Face's cache links all empty files to one.
        if firsts.setdefault(real, path) != path and os.path.exists(real) and os.path.getsize(real):
            raise SourceError(
                f"{firsts[real]} and {path} are one file, whose rows would come twice.\n"
                "Remove the link, or give a list of the files to read."
            )


class Listing:
    """What is in a folder at any depth, but for hidden names.

    ``names`` are relative and sorted, and those of folders end in "/". ``name`` is the end of its
    own path, which may tell a split, as ``val`` and ``val/images`` do.
    """

    def __init__(self, path: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        entry, *more = entries_of(path, "a folder's")
        if more:
            raise SourceError(
                f"{shown(repr(path))} stands for several folders.\n"
                "Give the folder that they are in, or join sources with bk.sources.Concat."
            )
        if "*" in shown(entry) and not os.path.isdir(entry):
            raise SourceError(
                f"{shown(entry)!r} is a glob, not a folder.\n"
                "Give the folder, and choose its files with pattern=, as in pattern='*.jpg'."
            )
        self._tree: Tree
        if is_url(entry):
            self.root, store = shown(entry).rstrip("/"), Store(entry, options)
            self._tree, self._key = Remote(store), store.key(entry).rstrip("/")
        elif os.path.isdir(entry):
            self.root = self._key = os.path.abspath(entry)
            self._tree = Disk()
        else:
            raise SourceError(f"{entry!r} is not a folder (from {os.getcwd()}).\nCheck the path.")
        # A host or a bucket is left off, so that no other is asked for a folder beside this one.
        end = self._key.rpartition("://")[2].split("/")[1:][-2:]
        is_in_split = len(end) == 2 and end[0] == split_of(end[0]) and not split_of(end[1])
        self.name = "/".join(end if is_in_split else end[-1:])
        self._listed = self._tree.walk(self._key)
        self.names = list(self._listed)

    def remote_files(self, names: list[str]) -> list[File]:
        """Empty for a folder on a disk."""
        tree = self._tree
        return tree.files([self._listed[n] for n in names]) if isinstance(tree, Remote) else []

    def subfolders_of(self, sibling: str) -> list[str]:
        """Those of the folder whose path has ``sibling`` in place of ``name``, if any."""
        key = self._key.removesuffix(self.name) + sibling
        inside = self._tree.inside(key) if self._tree.is_folder(key) else {}
        return sorted(name[:-1] for name in inside if name[-1] == "/" and not is_hidden(name[:-1]))
