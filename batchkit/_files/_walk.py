"""What lies below a folder, on a disk or behind a URL. Both are walked by the same code."""

from __future__ import annotations

import abc
import fnmatch
import operator
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from batchkit._core._errors import Unavailable

from ._clients import Info
from ._faults import is_missing
from ._file import File, unreadable
from ._remote import RemoteFile
from ._secrets import shown
from ._store import Store
from ._threads import each

# What Windows, macOS and Synology add to folders and to zip archives, and hide from their users.
_OF_THE_SYSTEM = frozenset(
    {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
    | {"__macosx", "icon\r", "@eadir"}
)
_BY_PARTS = operator.methodcaller("replace", "/", "\0")  # Sorts as splitting at the slashes would.
_SIGNS = ("\0.", "zone.identifier", *_OF_THE_SYSTEM)


def is_hidden(name: str) -> bool:
    return (
        name.startswith(".") or name.endswith("Zone.Identifier") or name.lower() in _OF_THE_SYSTEM
    )


def _hidden_among(names: Collection[str]) -> list[str]:
    """A folder may hold a million names, and a search of them all at once seldom finds a sign."""
    text = "\0".join(["", *names]).lower()
    if not any(sign in text for sign in _SIGNS):
        return []
    return [name for name in names if is_hidden(name.rstrip("/"))]


class Tree(abc.ABC):
    """Folders by their keys. What one holds is by name, and a subfolder's name ends in "/"."""

    def __init__(self) -> None:
        self._listed: dict[str, dict[str, Any]] = {}

    @abc.abstractmethod
    def shown(self, key: str) -> str:
        """The path or the URL, for a message."""

    @abc.abstractmethod
    def _list(self, folders: list[str]) -> list[dict[str, Any]]: ...

    @abc.abstractmethod
    def _key(self, entry: Any) -> str: ...

    @abc.abstractmethod
    def is_folder(self, key: str) -> bool: ...

    def inside(self, folder: str) -> dict[str, Any]:
        return self._inside([folder])[0]

    def _inside(self, folders: list[str]) -> list[dict[str, Any]]:
        new = [folder for folder in folders if folder not in self._listed]
        self._listed.update(zip(new, self._list(new)))
        return [self._listed[folder] for folder in folders]

    def walk(
        self,
        root: str,
        pattern: Sequence[str] = (),
        hides: Callable[[str], bool] = lambda folder: False,
        markers: Sequence[str] = (),
    ) -> dict[str, Any]:
        """What matches the parts of a glob below ``root``, or is in a folder that does, sorted.

        ``hides`` may leave out a folder that is not hidden anyway. ``markers`` are names that are
        given wherever they are met, and are not looked into.
        fsspec's ``glob`` and Python's pass over a folder that cannot be listed, without a word.
        """
        found: dict[str, Any] = {}
        folders, is_flat = {"": root}, True
        asked = [part for part in pattern if is_hidden(part) or hides(f"{part}/")]
        while folders:
            above, folders = folders, {}
            for folder, listing in zip(above, self._inside(list(above.values()))):
                inner = [name for name in listing if name[-1] == "/"]
                shown = dict(listing)
                for name in {*_hidden_among(listing), *filter(hides, inner)}:
                    if not any(fnmatch.fnmatchcase(name.rstrip("/"), part) for part in asked):
                        del shown[name]
                if pattern:
                    parents = folder.split("/")[:-1]
                    shown = {
                        name: entry
                        for name, entry in shown.items()
                        if _matches([*parents, name.rstrip("/")], pattern, name[-1] == "/")
                    }
                for name in inner:
                    if name in shown and name not in markers:
                        folders[folder + name] = self._key(shown[name])
                shown.update((name, listing[name]) for name in markers if name in listing)
                found.update(zip(map(folder.__add__, shown), shown.values()) if folder else shown)
                is_flat = is_flat and not inner
        names = sorted(found, key=None if is_flat else _BY_PARTS)
        return dict(zip(names, map(found.__getitem__, names)))


class Disk(Tree):
    has_links = False  # Among all that it has listed.

    def shown(self, key: str) -> str:
        return key

    def is_folder(self, key: str) -> bool:
        return os.path.isdir(key)

    def _key(self, entry: str) -> str:
        return entry

    def _list(self, folders: list[str]) -> list[dict[str, Any]]:
        return list(map(self._scan, folders))

    def _scan(self, folder: str) -> dict[str, str]:
        found = {}
        try:
            with os.scandir(folder) as listing:
                for entry in listing:
                    if entry.is_symlink():
                        self.has_links = True
                    if entry.is_file():
                        found[entry.name] = entry.path
                    elif entry.is_dir():
                        if not (entry.is_symlink() and _leads_back(entry.path)):
                            found[f"{entry.name}/"] = entry.path
                    # A dangling link is a missing file; a pipe would block whoever opened it.
                    elif not os.path.exists(entry.path):
                        found[entry.name] = entry.path
        except OSError as cause:
            raise unreadable(folder, cause) from cause
        return found


def _leads_back(link: str) -> bool:
    """Whether a link stands for a folder that it is in."""
    return any(os.path.samefile(link, folder) for folder in Path(link).parents)


class Remote(Tree):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store

    def shown(self, key: str) -> str:
        return shown(self.store.url(key))

    def is_folder(self, key: str) -> bool:
        try:
            return bool(self.inside(key))
        except Unavailable as error:
            if is_missing(error):
                return False
            raise

    def files(self, listed: list[Info]) -> list[File]:
        if all(info.get("size") is not None for info in listed):
            return list(map(self._file, listed))
        return each(self._file, listed, "Finding files", 32)

    def _file(self, info: Info) -> File:
        store, key = self.store, info["name"]
        return RemoteFile(store, key, store.look(key) if info.get("size") is None else info)

    def _key(self, entry: Info) -> str:
        return str(entry["name"].rstrip("/"))

    def _list(self, folders: list[str]) -> list[dict[str, Any]]:
        listings = each(self.store.ls, folders)
        return [{self._name(info): info for info in listing} for listing in listings]

    def _name(self, info: Info) -> str:
        last = self._key(info).rpartition("/")[2]
        last = unquote(last) if self.store.is_http else last
        return f"{last}/" if info["type"] == "directory" else last


def _matches(parts: list[str], pattern: Sequence[str], may_go_on: bool) -> bool:
    if not parts or not pattern:
        return not pattern or may_go_on
    if pattern[0] == "**":
        return _matches(parts, pattern[1:], may_go_on) or _matches(parts[1:], pattern, may_go_on)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:], may_go_on)
