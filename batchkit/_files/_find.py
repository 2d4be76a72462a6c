"""Which files a path or a URL stands for, judged by their names alone."""

from __future__ import annotations

import fnmatch
import functools
import glob
import itertools
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import unquote

from batchkit._core._errors import SourceError, Unavailable, log

from ._file import File, unreadable
from ._remote import RemoteFile, look
from ._secrets import shown
from ._store import Store, is_missing, root_of
from ._threads import each

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Info: TypeAlias = Mapping[str, Any]

_URL = re.compile(r"([a-z][a-z0-9+]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_IN_A_RANGE = 10**6
_URL_AS_PATH = re.compile(r"[a-z][a-z0-9+]+:/(?!/)", re.IGNORECASE)  # pathlib joins the slashes.
CACHE_OF_DATASETS = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
# What Windows and macOS add to folders and to zip archives, and hide from their own users.
_OF_THE_SYSTEM = frozenset({"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "icon\r"})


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
    if os.path.lexists(entry) and not os.path.isdir(entry):
        return [os.path.abspath(entry)]
    matches = [entry] if os.path.isdir(entry) else glob.glob(entry, recursive=True)
    if not matches:
        raise SourceError(f"No file matches {entry!r} (from {os.getcwd()}).\nCheck the path.")
    found: dict[str, bool] = {}
    spelled, is_hidden = set(entry.split("/")), _hiding(entry, suffixes)
    for match in matches:
        if any(map(is_hidden, set(match.split("/")) - spelled)):
            continue
        if os.path.isdir(match):
            for name in _walk_local(match, is_hidden, ()):
                found.setdefault(os.path.abspath(os.path.join(match, name)), False)
        else:
            found[os.path.abspath(match)] = _spells_extension(entry)
    return _chosen(found, entry, what, suffixes)


def find_remote(
    entries: list[str], options: Mapping[str, Any], what: str, suffixes: tuple[str, ...]
) -> list[list[File]]:
    """The files of each URL."""
    roots = {root_of(entry): entry for entry in entries}
    stores = {root: Store(entry, options) for root, entry in roots.items()}

    def files_of(entry: str) -> list[File]:
        store = stores[root_of(entry)]
        key = store.key(entry)
        parts = (key.partition("?")[0] if store.is_http else key).rstrip("/").split("/")
        literal = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), parts)))
        if literal == len(parts) and not entry.endswith("/"):
            info = look(store, key)
            is_page = info.get("mimetype") == "text/html" and "." not in parts[-1]
            if info["type"] != "directory" and not is_page:
                return [RemoteFile(store, key, info)]
        pattern = parts[literal:]
        root = "/".join(parts[:literal])
        listed = _walk_remote(store, root, _hiding(shown(entry), suffixes), pattern)
        trusted = _spells_extension(entry) and bool(pattern)
        found = {
            name: trusted and fnmatch.fnmatchcase(name.rpartition("/")[2], pattern[-1])
            for name in listed
            if not name.endswith("/")
        }
        names = _chosen(found, shown(entry), what, suffixes)
        splits = list(dict.fromkeys(name.partition("/")[0] for name in names))
        if "dataset_dict.json" in listed and len(splits) > 1:
            log.warning(
                "%r is a saved DatasetDict, and its splits %s are read as one. To read one split, "
                "pass its folder.",
                shown(entry),
                splits,
            )
        return _described(store, [listed[name] for name in names])

    return each(files_of, entries, "Finding files", 32)


class Listing:
    """What is in a folder at any depth, but for hidden names.

    ``names`` are relative and sorted, and those of folders end in "/".
    """

    def __init__(self, path: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        entry, *more = entries_of(path, "a folder's")
        if more:
            raise SourceError(
                f"{shown(repr(path))} stands for several folders.\n"
                "Give the folder that they are in, or join sources with bk.sources.Concat."
            )
        self.is_remote = is_url(entry)
        if "*" in shown(entry) and not os.path.isdir(entry):
            raise SourceError(
                f"{shown(entry)!r} is a glob, not a folder.\n"
                "Give the folder, and choose its files with pattern=, as in pattern='*.jpg'."
            )
        if self.is_remote:
            self.root = shown(entry).rstrip("/")
            self._store = Store(entry, options)
            key = self._store.key(entry).rstrip("/")
            self._listed = _walk_remote(self._store, key, _is_hidden, [])
            self.names = sorted(self._listed, key=_parts)
        elif os.path.isdir(entry):
            self.root = os.path.abspath(entry)
            self.names = sorted(_walk_local(entry, _is_hidden, ()), key=_parts)
        else:
            raise SourceError(f"{entry!r} is not a folder (from {os.getcwd()}).\nCheck the path.")

    def files(self, names: list[str]) -> list[File]:
        """The remote files of these names."""
        return _described(self._store, [self._listed[name] for name in names])


def _walk_local(
    folder: str, is_hidden: Callable[[str], bool], above: tuple[str, ...]
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        return  # A link back to a folder that it is in.
    try:
        with os.scandir(folder) as listing:
            inside = [entry for entry in listing if not is_hidden(entry.name)]
    except OSError as cause:
        raise unreadable(folder, cause) from cause
    for entry in inside:
        if entry.is_dir():
            yield f"{entry.name}/"
            below = _walk_local(entry.path, is_hidden, (*above, real))
            yield from (f"{entry.name}/{name}" for name in below)
        # A dangling link is a missing file; a pipe would block whoever opened it.
        elif entry.is_file() or not os.path.exists(entry.path):
            yield entry.name


def _walk_remote(
    store: Store, root: str, is_hidden: Callable[[str], bool], pattern: list[str]
) -> dict[str, Info]:
    """What matches the parts of a glob below ``root``, or is in a folder that does.

    fsspec's own ``glob`` and ``find`` pass over a folder that could not be listed, without a word.
    """
    found: dict[str, Info] = {}
    folders = {"": root}
    while folders:
        listings = each(functools.partial(_list, store), list(folders.values()))
        above, folders = list(folders), {}
        for folder, listing in zip(above, listings):
            for info in listing:
                last = info["name"].rstrip("/").rpartition("/")[2]
                last = unquote(last) if store.is_http else last
                if last == "_delta_log" and is_hidden(last):
                    _refuse_delta_table(store.url(root))
                if last not in pattern and is_hidden(last):
                    continue
                parts, is_folder = [*folder.split("/")[:-1], last], info["type"] == "directory"
                if _matches(parts, pattern, is_folder):
                    found[folder + last + "/" * is_folder] = info
                    if is_folder:
                        folders[f"{folder}{last}/"] = info["name"].rstrip("/")
    return found


def _refuse_delta_table(url: str) -> None:
    raise SourceError(
        f"{shown(url)} holds a Delta table, whose folder also has files of deleted rows.\n"
        "Pass the live files: deltalake.DeltaTable(url).file_uris()."
    )


def _list(store: Store, folder: str) -> list[Info]:
    def request(client: Any) -> list[Info]:
        client.invalidate_cache(folder)
        return list(client.ls(folder + "/" * store.is_http, detail=True))

    try:
        listing = store.ask(store.url(folder), request)
    except Unavailable as error:
        if not (store.is_http and is_missing(error)):
            raise
        advice = "\nA server that lists no folders needs the files' own URLs, or a range."
        raise Unavailable(f"{error}{advice}") from None
    # A web page has other links too, and a bucket may have an empty object for the folder itself.
    return [
        info
        for info in listing
        if info["name"].strip("/").rpartition("/")[0] == folder.strip("/")
        and not (store.is_http and re.search("[?#]", info["name"]))
    ]


def _matches(parts: list[str], pattern: list[str], may_go_on: bool) -> bool:
    if not parts or not pattern:
        return not pattern or may_go_on
    if pattern[0] == "**":
        return _matches(parts, pattern[1:], may_go_on) or _matches(parts[1:], pattern, may_go_on)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:], may_go_on)


def _described(store: Store, listed: list[Info]) -> list[File]:
    def file_of(info: Info) -> File:
        key = info["name"]
        return RemoteFile(store, key, look(store, key) if info.get("size") is None else info)

    if all(info.get("size") is not None for info in listed):
        return list(map(file_of, listed))
    return each(file_of, listed, "Finding files", 32)


def _chosen(found: dict[str, bool], entry: str, what: str, suffixes: tuple[str, ...]) -> list[str]:
    """Of files that are noted with whether a glob spells their extension, those to read."""
    names = sorted((name for name in found if not name.endswith("/")), key=_parts)
    chosen = [name for name in names if found[name] or _has_suffix(name, suffixes)]
    if not chosen and glob.has_magic(entry):  # Hive and Athena give their files no extension.
        chosen = [name for name in names if "." not in os.path.basename(name)]
    left = sorted(os.path.basename(name) for name in set(names) - set(chosen))
    if not chosen:
        raise SourceError(
            f"{entry!r} has no {what} file; it holds {', '.join(left[:8]) or 'no files'}.\n"
            f"The names must end in one of {', '.join(suffixes[:12])}. To read a file whatever "
            "its name, give its own path."
        )
    if left:
        like_data = any(suffix in name.lower() for name in left for suffix in suffixes)
        level = logging.WARNING if like_data else logging.INFO
        log.log(level, "Left out of %r as not %s: %s.", entry, what, ", ".join(left[:8]))
    if doubts := ", ".join(map(os.path.basename, _doubtful(chosen, suffixes)[:8])):
        log.warning(
            "Among the files of %r, these look like copies of others or like notes about them, "
            "but are read as rows: %s. To leave them out, give a glob that matches only the rest.",
            entry,
            doubts,
        )
    return chosen


def _has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    """In a suffix, ``-N-of-N`` stands for a shard's number, such as ``-00007-of-00128``."""
    name = name.lower()
    return name.endswith(suffixes) or re.sub(r"-\d+-of-\d+", "-N-of-N", name).endswith(suffixes)


def _doubtful(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    """Such as ``a.tar.gz`` beside ``a.tar``, or ``dataset_info.json`` beside ``a.jsonl``."""
    has_lines = any(re.search(r"\.(jsonl|ndjson)", name) for name in names)
    has_caches_only = all(CACHE_OF_DATASETS.fullmatch(os.path.basename(name)) for name in names)
    stems: dict[str, str] = {}
    found = []
    for name in names:
        suffix = next((suffix for suffix in suffixes if name.lower().endswith(suffix)), "")
        is_copy = stems.setdefault(name[: len(name) - len(suffix)], name) != name
        is_cache = not has_caches_only and CACHE_OF_DATASETS.fullmatch(os.path.basename(name))
        if is_copy or is_cache or (has_lines and suffix == ".json"):
            found.append(name)
    return found


def _spells_extension(pattern: str) -> bool:
    return bool(re.search(r"\.\w+$", pattern))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _OF_THE_SYSTEM


def _hiding(entry: str, suffixes: tuple[str, ...]) -> Callable[[str], bool]:
    """Among shards, a leading "_" hides a name too, as it does Spark's ``_SUCCESS``."""

    @functools.cache  # So that each name gets one warning.
    def is_hidden(name: str) -> bool:
        if name.startswith("_") and (name.lower().endswith(suffixes) or "=" in name):
            log.warning("Left out of %r as hidden by its leading '_': %s.", entry, name)
        return name.startswith("_") or _is_hidden(name)

    return is_hidden


def _parts(name: str) -> list[str]:
    return name.split("/")
