"""A folder of stored files and a versioned manifest, which says whether they are complete."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ._errors import MACHINE_ADVICE, SourceError, Unavailable, is_machine_fault, log
from ._locks import locked
from ._tensors import Array

MANIFEST = "manifest.json"
_LOCK = "writing.lock"
_PART = ".part"
# Part of the stored format.
_BLOCKS, _BLOCK_BYTES = 64, 1 << 14


@dataclass(frozen=True)
class Format:
    """``keys`` gives the type of each entry of the manifest, or for a number its least value.

    ``added`` are those that the manifest of an earlier version may lack.
    """

    name: str
    version: int
    noun: str
    remedy: str
    keys: Mapping[str, Any]
    added: Mapping[str, Any] = field(default_factory=dict)


def spot_checks(arrays: Mapping[str, Array]) -> dict[str, int]:
    """A CRC of each array, or of blocks all over a large one, so that opening stays quick."""
    checks = {}
    for name, array in arrays.items():
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if len(data) > _BLOCKS * _BLOCK_BYTES:
            starts = (n * (len(data) - _BLOCK_BYTES) // (_BLOCKS - 1) for n in range(_BLOCKS))
            data = np.concatenate([data[at : at + _BLOCK_BYTES] for at in starts])
        checks[name] = zlib.crc32(data.data)
    return checks


class StoredFolder:
    _for_a_file = "Pass a folder."

    def __init__(self, path: str | os.PathLike[str], kind: Format) -> None:
        if "://" in str(path):
            raise SourceError(
                f"{path} is a URL, but {kind.noun} is a folder on a file system.\n"
                "Give a local or mounted path."
            )
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.kind = kind

    def damaged(self, name: str, problem: object) -> SourceError:
        if isinstance(problem, Exception) and is_machine_fault(problem):
            return Unavailable(f"{self.path / name} cannot be read: {problem}.\n{MACHINE_ADVICE}")
        return SourceError(
            f"{self.path / name} is missing or damaged: {problem}.\n"
            f"Copy the whole folder again, or remove it and {self.kind.remedy}."
        )

    def manifest(self) -> dict[str, Any] | None:
        """The checked manifest, complete or not. None if there is none."""
        if self.path.is_file():
            raise SourceError(
                f"{self.path} is a file, but {self.kind.noun} is a folder.\n{self._for_a_file}"
            )
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as cause:
            if is_machine_fault(cause):
                raise self.damaged(MANIFEST, cause) from cause
            # The folder may be another program's, so this must not say to remove it.
            raise SourceError(
                f"{self.path / MANIFEST} cannot be read as that of {self.kind.noun}: {cause}.\n"
                "Give another folder, or if this is a damaged copy, copy it again."
            ) from cause
        name = manifest.get("format") if isinstance(manifest, dict) else None
        if name != self.kind.name:
            raise SourceError(
                f"{self.path} does not hold {self.kind.noun}: its format is {name!r:.80}, not "
                f"{self.kind.name!r}.\n"
                "Indexes, datasets and cached rows each have a folder of their own."
            )
        if (version := manifest.get("version")) not in range(1, self.kind.version + 1):
            raise SourceError(
                f"{self.path} has version {version!r:.80} of its format, and this batchkit reads "
                f"up to version {self.kind.version}.\nOpen it with the batchkit that wrote it."
            )
        is_current = version == self.kind.version
        added = {
            key: rule for key, rule in self.kind.added.items() if is_current or key in manifest
        }
        for key, rule in {"complete": bool, "checks": dict, **self.kind.keys, **added}.items():
            if key not in manifest or not _fits(manifest[key], rule):
                raise self.damaged(MANIFEST, f"it has no valid {key!r}")
        return dict(manifest)

    def complete_manifest(self) -> dict[str, Any]:
        manifest = self.manifest()
        if manifest is None:
            state = f"has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise SourceError(
                f"{self.path} {state}.\nGive the folder of {self.kind.noun}, or {self.kind.remedy}."
            )
        if not manifest["complete"]:
            raise SourceError(
                f"{self.path} holds {self.kind.noun} that is only partly written.\n"
                f"To finish it, {self.kind.remedy} again, with the same arguments."
            )
        return manifest

    def verify(self, manifest: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        """Refuse files that have the right shape, but are another build's or were not filled."""
        for name, check in spot_checks(arrays).items():
            if manifest["checks"].get(name) != check:
                raise self.damaged(name, "it does not hold what was written")

    @contextlib.contextmanager
    def writing(self) -> Iterator[dict[str, Any] | None]:
        """Wait for any other writer, and give the manifest. Others' files are never replaced."""
        # Listed first: another writer may start at any time, and its manifest comes before these.
        names = os.listdir(self.path) if self.path.is_dir() else []
        others = [name for name in names if name != _LOCK and not name.endswith(_PART)]
        others = [name for name in others if not name.startswith(".")]
        if self.manifest() is None and others:
            raise SourceError(
                f"{self.path} holds other files, such as {min(others)!r}.\n"
                "Give a new or empty folder."
            )
        waiting = "Waiting for another process that is writing %s"
        with locked(str(self.path / _LOCK), lambda: log.warning(waiting, self.path)):
            yield self.manifest()

    def write(self, manifest: Mapping[str, Any], arrays: Mapping[str, Array] | None = None) -> None:
        """Replace files. If this is cut short, the folder is as it was or is marked incomplete."""
        if arrays:
            try:
                for name, array in arrays.items():
                    with self._part(name) as file:
                        np.save(file, array, allow_pickle=False)
            except BaseException:
                for name in arrays:
                    (self.path / (name + _PART)).unlink(missing_ok=True)
                raise
            self.write({**manifest, "complete": False})
            for name in arrays:
                os.replace(self.path / (name + _PART), self.path / name)
        with self._part(MANIFEST) as file:
            whole = {"format": self.kind.name, "version": self.kind.version, **manifest}
            file.write(json.dumps(whole).encode() + b"\n")
        os.replace(self.path / (MANIFEST + _PART), self.path / MANIFEST)

    @contextlib.contextmanager
    def _part(self, name: str) -> Iterator[BinaryIO]:
        with open(self.path / (name + _PART), "wb") as file:
            yield file
            sync(file)


def _fits(value: Any, rule: Any) -> bool:
    if isinstance(rule, int):
        return type(value) is int and value >= rule
    return isinstance(value, rule)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
