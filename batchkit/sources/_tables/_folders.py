"""What the folders around table files say: hive partitions, a Delta log, Hugging Face's splits."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from batchkit._core._errors import SourceError, log
from batchkit._core._tensors import Array

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_DELTA_ENTRY = re.compile(r"(\d{20})\.(json|checkpoint\..*parquet)")


def partitions_of(path: str) -> dict[str, str | None]:
    """The values in folder names such as ``year=2031``."""
    folders = path.split("/")[:-1]
    if path.lower().startswith(("http://", "https://")):
        folders = list(map(unquote, folders))  # A URL escapes the folder's name once more.
    pairs = (folder.partition("=") for folder in folders)
    return {
        unquote(key): None if value == _NO_VALUE else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def partition_column(name: str, paths: Sequence[str]) -> Array:
    """Each file's value: int64 if all are plain integers, else text. A missing one is None."""
    values: list[Any] = []
    for path in paths:
        found = partitions_of(path)
        if name not in found:
            raise SourceError(
                f"{path} has no column {name!r}, and is in no folder named {name}=<value>, as "
                "other files are.\nMove it into such a folder, or leave the file out."
            )
        values.append(found[name])
    texts = {value for value in values if value is not None}
    if all(_PLAIN_INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 for text in texts):
        values = [None if value is None else np.int64(value) for value in values]
        if None not in values:
            return np.array(values, np.int64)
    return np.fromiter(values, object, len(values))


def warn_of_partitions(given: Sequence[str], paths: Sequence[str], stored: Collection[str]) -> None:
    """``given`` are the absolute paths that the user wrote, whose shared folders are no news."""
    spelled = [partitions_of(f"{entry}/").items() for entry in given]
    shared = set(spelled[0]).intersection(*spelled[1:])
    names = dict.fromkeys(
        name
        for folder in dict.fromkeys(map(os.path.dirname, paths))
        for name, value in partitions_of(f"{folder}/").items()
        if name not in stored and (name, value) not in shared
    )
    if names:
        log.warning(
            "The folder names under %r hold the values of %s, which the rows will lack. To get "
            "them, pass columns=%s.",
            given[0],
            ", ".join(map(repr, names)),
            [*stored, *names],
        )


def check_folders(given: Collection[str], paths: Sequence[str]) -> None:
    """Look at the files that a folder or a glob led to, for rows that are not meant to be read."""
    folders: dict[str, list[str]] = {}
    for path in paths:
        if path not in given:
            folders.setdefault(os.path.dirname(path), []).append(path)
    tables: dict[Path, list[str]] = {}
    splits: dict[Path, list[str]] = {}
    for name, files in folders.items():
        folder = table = Path(name)
        if (folder.parent / "dataset_dict.json").is_file() and name not in given:
            splits.setdefault(folder.parent, []).append(folder.name)
        while "=" in table.name and not (table / "_delta_log").is_dir():
            table = table.parent
        if (table / "_delta_log").is_dir():
            tables.setdefault(table, []).extend(files)
    for table, files in tables.items():
        _refuse_deleted_rows(table, files)
    for folder, names in splits.items():
        if len(names) > 1:
            log.warning(
                "%r is a saved DatasetDict, and its splits %s are read as one. To read one split, "
                "pass its folder, as in %r.",
                str(folder),
                names,
                str(folder / ("train" if "train" in names else names[0])),
            )


def _refuse_deleted_rows(table: Path, files: Sequence[str]) -> None:
    try:
        live = _live_files(table)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as cause:
        live, why = {}, f"its log cannot be read ({cause}), so {{}} may be no part of it"
    else:
        why = "{} is no part of its current version, so deleted rows would come back"
    for file in files:
        if file not in live:
            raise SourceError(
                f"{table} is a Delta table, and {why.replace('{}', file)}.\nPass the live files: "
                f"bk.sources.Arrow(deltalake.DeltaTable({str(table)!r}).file_uris())."
            )
        if live[file]:
            raise SourceError(
                f"{table} is a Delta table whose log marks rows of {file} as deleted, and they "
                "would come back.\nRewrite the files first, as with Spark's "
                "REORG TABLE ... APPLY (PURGE), and pass the live ones."
            )


def _live_files(table: Path) -> dict[str, bool]:
    """The files of a Delta table's last version, and whether each has deleted rows."""
    entries = {
        file: found
        for file in sorted((table / "_delta_log").iterdir())
        if (found := _DELTA_ENTRY.fullmatch(file.name))
    }
    # A checkpoint, which may be several files, holds all that came before it.
    last = max((found[1] for found in entries.values() if found[2] != "json"), default="")
    live: dict[str, bool] = {}
    for file, found in entries.items():
        if found[1] > last or (found[1] == last and found[2] != "json"):
            actions = list(_actions(file))
            for removed in filter(None, (action.get("remove") for action in actions)):
                live.pop(_resolved(table, removed), None)
            for added in filter(None, (action.get("add") for action in actions)):
                live[_resolved(table, added)] = bool(added.get("deletionVector"))
    return live


def _resolved(table: Path, action: dict[str, Any]) -> str:
    return os.path.abspath(table / unquote(action["path"]).removeprefix("file://"))


def _actions(file: Path) -> Iterator[dict[str, Any]]:
    if file.suffix == ".json":
        return map(json.loads, filter(bytes.strip, file.read_bytes().splitlines()))
    import pyarrow.parquet as pq

    with pq.ParquetFile(file) as checkpoint:
        wanted = ["add.path", "add.deletionVector"]
        actions: list[dict[str, Any]] = checkpoint.read(wanted, use_threads=False).to_pylist()
    return iter(actions)
