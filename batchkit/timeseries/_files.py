"""The records and the frequency of a gluonts dataset on disk."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError, require
from batchkit._files import LocalFile, Storage
from batchkit.sources._records import _jsonlines
from batchkit.sources._records._text_file import PADDING, TextFile
from batchkit.sources._tables import _arrow
from batchkit.sources._tables._arrow_file import ArrowFile, format_of

from ._chronos import HEAD, TIMES, frequency_of, record_has_times
from ._frequency import Frequency

_SPLITS = ("train", "test")
# gluonts flattens an array, and keeps its shape in a column whose name has this ending.
SHAPE = "._np_shape"
_TABLE = re.compile(r"\.(csv|tsv|xlsx?)(\.\w+)?$", re.IGNORECASE)


def find_files(path: Path) -> list[str]:
    _refuse_table(path)
    folder = path / "train" if (path / "train").is_dir() else path
    what, suffixes = "JSON Lines, Arrow or Parquet", _arrow.SUFFIXES + _jsonlines.SUFFIXES
    files = [file.path for file in Storage().find(folder, what, suffixes)]
    return [file for file in files if not _is_empty(file)] or files


def _refuse_table(path: Path) -> None:
    """Refuse a file that is named like a table, unless it holds what can be loaded after all."""
    if path.is_dir():
        files = sorted(path.iterdir())
        if files and all(_TABLE.search(file.name) for file in files):
            _refuse_table(files[0])
    elif _TABLE.search(path.name) and path.exists() and not _holds_records(str(path)):
        raise SourceError(
            f"{path} is a table, and Series.load reads JSON Lines, Arrow and Parquet with a series "
            "in each row.\nRead it into a frame, as with pd.read_csv, and give that to "
            "Series.from_dataframe."
        )


def _holds_records(file: str) -> bool:
    return bool(format_of(LocalFile(file))) or _holds_objects(file)


def _holds_objects(file: str) -> bool:
    try:
        return TextFile(file).head(4096).decode(errors="replace").lstrip(PADDING).startswith("{")
    except SourceError:
        return False


def is_arrow(file: str) -> bool:
    if format_of(LocalFile(file)):
        return True
    return file.lower().endswith(_arrow.SUFFIXES) and not _holds_objects(file)


def _is_empty(file: str) -> bool:
    if not format_of(LocalFile(file)):
        return not os.path.getsize(file)
    require("pyarrow", f"Reading {file}", SourceError)
    shard = ArrowFile(file)
    shard.index()
    return not any(shard.lengths)


def find_frequency(path: Path, files: list[str], times: Iterator[Any]) -> Frequency:
    """``times`` has each series' first times, if the files list them. It is the last resort."""
    folder = Path(os.path.abspath(path if path.is_dir() else path.parent))
    places = [folder, folder.parent] if folder.name in _SPLITS else [folder]
    for file in (place / "metadata.json" for place in places):
        if file.exists():
            try:
                return Frequency.parse(json.loads(file.read_bytes())["freq"])
            except (OSError, ValueError, LookupError, TypeError, SourceError) as cause:
                problem = "it has no 'freq'" if isinstance(cause, KeyError) else str(cause)
                raise SourceError(
                    f"{file} does not give a frequency ({problem.splitlines()[0].rstrip('.')}).\n"
                    "Mend the file, or pass freq, such as freq='h'."
                ) from cause
    named = {Frequency.parse(freq) for file in files for freq in _frequency_column(file)}
    if len(named) > 1:
        raise SourceError(
            f"{path} has series of the frequencies {sorted(map(str, named))}.\n"
            "Keep each frequency in files of its own, and load them one by one."
        )
    found = named.pop() if named else frequency_of(times)
    if found is None:
        raise SourceError(
            f"the frequency of {path} is unknown: it has no metadata.json, and its rows do not "
            "show one.\nPass freq, such as freq='h'."
        )
    return found


def _frequency_column(file: str) -> set[Any]:
    """GIFT-Eval's Arrow files give the frequency in each row."""
    if not is_arrow(file):
        return set()
    require("pyarrow", f"Reading {file}", SourceError)
    if "freq" not in ArrowFile(file).index().names:
        return set()
    return {row["freq"] for row in _arrow.Arrow(file, columns=["freq"])} - {None}


class Records:
    """The records of files, in turn."""

    def __init__(self, files: list[str]) -> None:
        self._files = files

    def __iter__(self) -> Iterator[Any]:
        try:
            for file in self._files:
                yield from self._read(file)
        except SourceError as error:
            # The readers' advice is for those who give them to a loader.
            problem = re.sub(r", or let the loader skip .* max_errors", "", str(error))
            problem = problem.replace("Give the loader", "Give Series.from_records")
            raise SourceError(problem) from error.__cause__

    def first_times(self) -> Iterator[Any]:
        for record in itertools.takewhile(record_has_times, self):
            yield record[TIMES][:HEAD]

    def _read(self, file: str) -> Iterator[Any]:
        flattened = is_arrow(file)
        source = _arrow.Arrow(file) if flattened else _jsonlines.JsonLines(file)
        for row, record in enumerate(source):
            self._latest = file, source, row
            yield _unflattened(record, self.place()) if flattened else record

    def place(self) -> str:
        file, source, row = self._latest
        if isinstance(source, _jsonlines.JsonLines):
            return source.__reader__.place(row)
        return f"{file}, row {row}"


def _unflattened(record: dict[str, Any], place: str) -> dict[str, Any]:
    for key in [key for key in record if key.endswith(SHAPE)]:
        name, shape = key.removesuffix(SHAPE), record.pop(key)
        if record.get(name) is not None:
            try:
                record[name] = np.reshape(record[name], tuple(shape))
            except (TypeError, ValueError) as cause:
                raise SourceError(
                    f"{place}: {name} does not have the shape {shape} that {key} gives.\n"
                    "Write the file again."
                ) from cause
    return record
