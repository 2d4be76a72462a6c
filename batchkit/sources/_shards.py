"""Which files a path, a folder or a glob stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from batchkit._core._errors import SourceError

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# What tools and people leave beside shards. Some of these hold rows, so content cannot tell.
_NOT_DATA = re.compile(
    r"""
    (readme|licen[cs]e|notice|changelog|citation)(\.(txt|rst|cff|json))?
    | (dataset_infos?|dataset_dict|state|meta|metadata|config|manifest|schema|stats|info)\.json
    | cache-[0-9a-f]{16}.*\.arrow
    | .*(~|\.(bak|orig|tmp|partial|crdownload|incomplete|lock|crc|log|md|ipynb|ya?ml|toml|ini))
    """,
    re.IGNORECASE | re.VERBOSE,
)


def find_shards(
    paths: Paths, what: str, suffixes: tuple[str, ...], recognise: Callable[[str], bool | None]
) -> list[str]:
    """Absolute paths: sorted within a folder or a glob, and in the order given for a list.

    ``recognise`` judges a file by its content: True for a shard, False for a file that is surely
    not one, None where it cannot tell. Then the name decides, so that a damaged shard is reported
    instead of being left out.
    """
    entries = [paths] if isinstance(paths, (str, bytes, os.PathLike)) else paths
    if not isinstance(entries, Sequence) or not all(
        isinstance(entry, (str, os.PathLike)) for entry in entries
    ):
        raise TypeError(f"path must be a file, a folder, a glob or a list of those, not {paths!r}.")
    if not entries or not all(os.fspath(entry) for entry in entries):
        raise SourceError(f"The path {paths!r} is empty.\nName at least one {what} file.")
    try:
        return [
            os.path.abspath(shard)
            for entry in entries
            for shard in _expand(os.path.expanduser(entry), what, suffixes, recognise)
        ]
    except OSError as cause:
        raise SourceError(f"{cause.filename} cannot be read: {cause.strerror}.") from cause


def _expand(
    path: str, what: str, suffixes: tuple[str, ...], recognise: Callable[[str], bool | None]
) -> list[str]:
    if os.path.exists(path) and not os.path.isdir(path):
        return [path]
    matches = [path] if os.path.isdir(path) else list(_glob(path))
    if not matches:
        advice = "Copy the files to this machine." if "://" in path else "Check the path."
        raise SourceError(f"No file matches {path!r} (from {os.getcwd()}).\n{advice}")
    visited: set[str] = set()
    files = {Path(file) for match in sorted(matches) for file in _walk(match, visited)}
    verdicts = {
        file: recognise(str(file)) for file in sorted(files) if not _NOT_DATA.fullmatch(file.name)
    }
    families = {_family(file) for file, verdict in verdicts.items() if verdict}
    shards = [
        str(file)
        for file, verdict in verdicts.items()
        if verdict is not False
        and (file.name.lower().endswith(suffixes) or _family(file) in families)
    ]
    if not shards:
        names = ", ".join(file.name for file in sorted(files)[:8]) or "no files"
        raise SourceError(
            f"{path!r} has no {what} file; it holds {names}.\n"
            "To read a file whatever its name, give its own path."
        )
    return shards


def _family(file: Path) -> str:
    return re.sub(r"\d+", "0", file.name)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and name not in (".", "..")


def _glob(pattern: str) -> Iterator[str]:
    parts = Path(pattern).parts
    spelled = {part for part in parts if not glob.has_magic(part)}
    asks_for_hidden = any(_is_hidden(part) and glob.has_magic(part) for part in parts)
    for match in glob.iglob(pattern, recursive=True):
        if asks_for_hidden or not any(map(_is_hidden, set(Path(match).parts) - spelled)):
            yield match


def _walk(path: str, visited: set[str]) -> Iterator[str]:
    if not os.path.isdir(path):
        # A dangling link is a missing shard; a pipe would block whoever opened it.
        if os.path.isfile(path) or not os.path.exists(path):
            yield path
    elif (real := os.path.realpath(path)) not in visited:
        visited.add(real)
        for name in sorted(os.listdir(path)):
            if not _is_hidden(name):
                yield from _walk(os.path.join(path, name), visited)
