"""Which files a path, a folder or a glob stands for."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from batchkit._core._errors import SourceError, log
from batchkit._files import CACHE_OF_DATASETS, Paths, entries_of

from ._records._text_file import PADDING, TextFile

# These are matched against names in lower case.
_PACKING = r"\.(gz|gzip|bz2|xz|lzma|zst|zstd|lz4|lzo|br|snappy|deflate|z|zip|7z|rar|tar|tgz)"
_NUMBERING = r"[._-]\d+(-of-\d+)?"
_PACKED = re.compile(rf"({_PACKING})+$")
_PACKED_OR_NUMBERED = re.compile(rf"({_PACKING}|{_NUMBERING})+$")
_METADATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation)(\.(txt|rst|cff|json))?"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|config|manifest|schema|stats|info)\.json"
)
_LEFTOVER = re.compile(
    r"(~|^#.*#|\.((bak|old|backup)\d*|orig|save|sw[op]|te?mp|part|partial|filepart|(cr)?download"
    r"|incomplete|inprogress|log))$"
)
_SIDECAR = re.compile(r"\.(lock|crc|md5|sha\d+|md|ipynb|ya?ml|toml|ini)$")
_COPY = re.compile(r"( ?\(\d+\)|[ ._-]+(copy( \d+)?|old|bak|backup|orig))$")
_LINES = (".jsonl", ".ndjson", ".jsonlines")
_OWN_PATH = "To read a file whatever its name, give its own path."


def find_shards(
    paths: Paths, what: str, suffixes: tuple[str, ...], recognise: Callable[[str], bool | None]
) -> list[str]:
    """Absolute paths: sorted within a folder or a glob, and in the order given for a list.

    ``recognise`` judges a file by its content: True for rows, False for one value that describes
    them, None where it cannot tell. Then the name decides, so that a damaged shard is reported
    instead of being left out.
    """
    try:
        return [
            os.path.abspath(shard)
            for entry in entries_of(paths, what)
            for shard in _Search(entry, what, suffixes, recognise).shards()
        ]
    except OSError as cause:
        raise SourceError(f"{cause.filename} cannot be read: {cause.strerror}.") from cause


class _Search:
    """The shards of one file, folder or glob."""

    def __init__(
        self,
        path: str,
        what: str,
        suffixes: tuple[str, ...],
        recognise: Callable[[str], bool | None],
    ) -> None:
        self._path = path
        self._what = what
        self._suffixes = suffixes
        self._recognise = recognise
        self._data_suffix = re.compile(f"({'|'.join(map(re.escape, suffixes))})(?![a-z])")
        self._matches: set[Path] = set()
        self._left_out: dict[tuple[bool, str], list[Path]] = {}

    def shards(self) -> list[str]:
        if os.path.exists(self._path) and not os.path.isdir(self._path):
            return [self._path]
        files = self._files()
        verdicts = {file: self._recognise(str(file)) for file in files if self._may_be_data(file)}
        shards = self._without_lone_values(self._candidates(verdicts), verdicts)
        if not shards:
            names = ", ".join(file.name for file in files[:8]) or "no files"
            raise SourceError(
                f"{self._path!r} has no {self._what} file; it holds {names}.\n{_OWN_PATH}"
            )
        self._refuse_copies(shards)
        for (may_be_rows, reason), left in self._left_out.items():
            more = f" and {len(left) - 8} more" if len(left) > 8 else ""
            names = ", ".join(map(str, left[:8])) + more
            if may_be_rows:
                raise SourceError(
                    f"{self._path!r} holds what may be rows, but is {reason}: {names}.\n"
                    "Move that away, or give a list of the files to read."
                )
            log.info("Left out of %r as %s: %s. %s", self._path, reason, names, _OWN_PATH)
        return [str(file) for file in shards]

    def _leave(self, file: Path, reason: str, *, may_be_rows: bool = False) -> None:
        self._left_out.setdefault((may_be_rows, reason), []).append(file)

    def _files(self) -> list[Path]:
        is_folder = os.path.isdir(self._path)
        matches = [self._path] if is_folder else sorted(self._glob())
        if not matches:
            raise SourceError(
                f"No file matches {self._path!r} (from {os.getcwd()}).\nCheck the path."
            )
        self._matches = set(map(Path, matches))
        visited: set[str] = set()
        return sorted({Path(file) for match in matches for file in self._walk(match, visited)})

    def _glob(self) -> Iterator[str]:
        parts = Path(self._path).parts
        spelled = {part for part in parts if not glob.has_magic(part)}
        asks_for_hidden = any(_is_hidden(part) and glob.has_magic(part) for part in parts)
        for match in glob.iglob(self._path, recursive=True):
            if asks_for_hidden or not any(map(_is_hidden, set(Path(match).parts) - spelled)):
                yield match
            else:
                self._leave_hidden(Path(match))

    def _walk(self, path: str, visited: set[str]) -> Iterator[str]:
        if not os.path.isdir(path):
            # A dangling link is a missing shard; a pipe would block whoever opened it.
            if os.path.isfile(path) or not os.path.exists(path):
                yield path
        elif (real := os.path.realpath(path)) not in visited:
            visited.add(real)
            for name in sorted(os.listdir(path)):
                if _is_hidden(name):
                    self._leave_hidden(Path(path, name))
                else:
                    yield from self._walk(os.path.join(path, name), visited)

    def _leave_hidden(self, file: Path) -> None:
        like_data = file.name.startswith("_") and file.name.lower().endswith(self._suffixes)
        self._leave(file, "hidden by a leading '.' or '_'", may_be_rows=like_data)

    def _spelling(self, file: Path) -> str:
        """The last part of the glob, if that is what matched the file."""
        return Path(self._path).name.lower() if file in self._matches else ""

    def _is_asked_for(self, file: Path) -> bool:
        """Whether the glob spells the file's extension."""
        name, spelling = _bare(file), self._spelling(file)
        extension = "~" if name.endswith("~") else os.path.splitext(name)[1]
        return bool(extension and re.search(re.escape(extension) + "(?![a-z])", spelling))

    def _may_be_data(self, file: Path) -> bool:
        name = _bare(file)
        if CACHE_OF_DATASETS.fullmatch(file.name) and not self._spelling(file).startswith("cache"):
            self._leave(file, "a cache of Hugging Face datasets")
        elif self._is_asked_for(file):
            return True
        elif _SIDECAR.search(name):
            self._leave(file, "notes, settings or a checksum")
        elif _LEFTOVER.search(name):
            like_data = bool(self._data_suffix.search(name))
            with contextlib.suppress(SourceError):
                like_data = like_data or bool(self._recognise(str(file)))
            original = self._original(file) or file.with_suffix("")
            is_spare = name.endswith(".log") or original.exists()
            reason = "a backup, a log or an unfinished file"
            self._leave(file, reason, may_be_rows=like_data and not is_spare)
        else:
            return True
        return False

    def _original(self, file: Path) -> Path | None:
        """For ``a.jsonl.x``, ``a.jsonl``. None unless more follows a data suffix."""
        ends = [found.end() for found in self._data_suffix.finditer(file.name.lower())]
        if not ends or ends[-1] == len(file.name):
            return None
        return file.with_name(file.name[: ends[-1]])

    def _candidates(self, verdicts: dict[Path, bool | None]) -> list[Path]:
        families = {_family(file) for file, verdict in verdicts.items() if verdict}
        found = []
        for file, verdict in verdicts.items():
            name, original = file.name.lower(), self._original(file)
            packed = bool(_PACKED.search(name))
            if verdict or name.endswith(self._suffixes) or _family(file) in families:
                found.append(file)
            elif original is not None and (packed or original not in verdicts):
                if not re.fullmatch(f"({_NUMBERING})+", name[len(original.name) :]):
                    raise SourceError(
                        f"{file} is named like a {self._what} file, but cannot be read as one.\n"
                        "Unpack it, move it away, or give a glob that does not match it."
                    )
                found.append(file)
            elif self._is_asked_for(file) and not _METADATA.fullmatch(name):
                found.append(file)
            else:
                self._leave(file, f"not {self._what}", may_be_rows=packed)
        return found

    def _without_lone_values(
        self, files: list[Path], verdicts: dict[Path, bool | None]
    ) -> list[Path]:
        """A file of one JSON value is a shard of one row, or else it describes the data."""
        if not set(_LINES) & set(self._suffixes):
            return files
        starts = {file: _start(file) for file in files if not _bare(file).endswith(_LINES)}
        lone = {
            file: start.keys
            for file, start in starts.items()
            if start and start.is_all and self._spelling(file) != file.name.lower()
        }
        if not lone:
            return files
        others = {file: starts.get(file) or _start(file) for file in files if file not in lone}
        sure = [file for file, start in others.items() if start or verdicts[file]]
        families = set(map(_family, sure))
        extensions = set(map(_extension, sure))
        row_keys = {start.keys for start in others.values() if start}
        lone_keys = {k for file, k in lone.items() if not _METADATA.fullmatch(file.name.lower())}

        def is_row(file: Path, keys: frozenset[str]) -> bool:
            if (keys and keys in row_keys) or _family(file) in families:
                return True
            overlaps = any(keys & other for other in row_keys)
            if _METADATA.fullmatch(file.name.lower()):
                if keys and keys in lone_keys and not sure:
                    return True
                self._leave(file, "metadata")
                return False
            alike = _extension(file) in extensions
            if verdicts[file] is False or (sure and not alike and not overlaps):
                self._leave(file, "one JSON value that is unlike the rows")
                return False
            if not sure or (alike and (overlaps or keys in row_keys)):
                return True
            raise SourceError(
                f"{file} holds one JSON value, whose keys are not those of the rows in {sure[0]}.\n"
                "If it is a row, give a list of the files; if not, move it away."
            )

        return [file for file in files if file not in lone or is_row(file, lone[file])]

    def _refuse_copies(self, shards: list[Path]) -> None:
        def stem(file: Path) -> Path:
            name = _PACKED.sub("", file.name.lower())
            cut = file.name[: len(name)]
            return file.parent / (
                os.path.splitext(cut)[0] if name.endswith(self._suffixes) else cut
            )

        stems: dict[Path, Path] = {}
        targets: dict[str, Path] = {}
        for file in shards:
            _refuse_pair(stems.setdefault(stem(file), file), file)
            if os.path.getsize(file):
                _refuse_pair(targets.setdefault(os.path.realpath(file), file), file)
        for own, file in stems.items():
            if copy := _COPY.search(own.name.lower()):
                _refuse_pair(stems.get(own.parent / own.name[: copy.start()], file), file)
            # a.jsonl.1 beside a.jsonl is a rotated file, with rows of its own.
            original = self._original(file)
            if original is not None and _bare(file) != original.name.lower():
                _refuse_pair(stems.get(stem(original), file), file)


def _refuse_pair(one: Path, other: Path) -> None:
    if one != other:
        raise SourceError(
            f"{one} and {other} look like copies of one file, whose rows would come twice.\n"
            "Move one away, or give a glob that matches only one. To read both, give a list of "
            "the files."
        )


class _Start(NamedTuple):
    """The keys of the first JSON value in a file, and whether that value is all of the file."""

    keys: frozenset[str]
    is_all: bool


def _start(path: Path) -> _Start | None:
    # Whatever is damaged counts as a shard, so that its reader reports it.
    with contextlib.suppress(SourceError):
        file = TextFile(str(path))
        for size in 1 << 16, 1 << 21, 1 << 26:
            head = file.head(size)
            text = head.decode(errors="replace").strip(PADDING)
            # UTF-32 shrinks to a quarter, less its byte-order mark.
            is_whole = len(head) < size // 8
            try:
                value, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                if is_whole or not text.startswith(("{", "[")):
                    break
                continue
            if end < len(text) or is_whole:
                return _Start(_keys(value), end == len(text))
    return None


def _keys(value: Any) -> frozenset[str]:
    row = value[0] if isinstance(value, list) and value else value
    return frozenset(row if isinstance(row, dict) else ())


def _bare(file: Path) -> str:
    return _PACKED_OR_NUMBERED.sub("", file.name.lower())


def _extension(file: Path) -> str:
    return os.path.splitext(_bare(file))[1]


def _family(file: Path) -> str:
    return re.sub(r"\d+", "0", file.name)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and name not in (".", "..")
