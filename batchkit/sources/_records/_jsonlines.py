"""JSON Lines files as rows by number."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from batchkit._collate import _compiled
from batchkit._collate._columns import Columns, Empty, Kept
from batchkit._collate._rules import Keep, Rules
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._files import File, Paths, Storage

from .._file_rows import InFiles
from ._content import BLOCK
from ._json_values import IS_COMPILED, columns_of, quickly
from ._record_reader import RecordReader
from ._text_file import PADDING, LineCounter, TextFile, line_at

SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_HEAD = 1 << 16
_INTEGER_LIST = re.compile(r'":[ \t]*\[[ \t]*-?\d+[ \t]*[,\]]')
_LINE_END = re.compile(r"[\r\n]")


class JsonLines(InFiles):
    """The values in JSON Lines files, one for each line that is not blank.

    ``path`` is a file, a folder, a glob, a URL or a list of those. Each file is read once to note
    where its lines start; a line is parsed when its row is asked for. Files may be compressed with
    gzip, bzip2, xz or Zstandard, and are then unpacked once, into a temporary file or the cache.

    Lines are parsed by msgspec, and by ``json`` where msgspec refuses them, as it does NaN. Lists
    of integers are quickest when all lines have the same keys in the same order and there is no
    transform. A line that does not fit in memory is an error that ``max_errors`` never skips. A
    file with no rows is allowed if another has some. The fingerprint covers all of the content.

    A folder gives its ``.jsonl``, ``.ndjson``, ``.jsonlines`` or ``.json`` files. A byte-order
    mark, UTF-16, UTF-32 and any kind of line ending give the same rows as a clean file. A
    compressed file with more than 16,777,216 rows must have a byte for each, or be unpacked first.

    >>> import pathlib, tempfile
    >>> import batchkit as bk
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.jsonl").write_text('{"x": 1}\\n{"x": 2}\\n')
    ...     bk.sources.JsonLines(folder)[1]
    {'x': 2}
    """

    __reader__: _Lines

    def __init__(
        self,
        path: Paths,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        storage = Storage(storage_options, cache_dir, cache_limit)
        self.__reader__ = _Lines(storage, storage.find(path, "JSON Lines", SUFFIXES))


class _Lines(RecordReader):
    _without_rows = ": line 1 and any after it are blank"
    gives_columns = True

    def __init__(self, storage: Storage, files: list[File]) -> None:
        super().__init__(storage, files, _JsonFile)
        self._refuse_lone_arrays()
        self._has_integer_lists = any(notes["has_integer_lists"] for notes in self._notes)

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        by_field = rules is not None and "" not in rules
        columns = self._get(rows, functools.partial(self._columns, any_order=by_field))
        if rules and by_field and type(columns) is dict:
            for key, column in columns.items():
                if type(column) is list and isinstance(rules.get(key), Keep):
                    columns[key] = Kept(column, own=True)
        return columns

    def _columns(self, records: list[bytes], rows: Array, any_order: bool) -> Columns:
        """Collation by field takes keys in ``any_order``, but a whole row must keep its own."""
        if IS_COMPILED and self._has_integer_lists and (columns := columns_of(records)):
            return columns
        samples = self._parse(records, rows)
        fields: Any = _compiled.kernel.split(samples)
        return fields if fields and (any_order or len(set(map(tuple, samples))) == 1) else samples

    def _parse(self, records: list[bytes], rows: Sequence[int] | Array) -> list[Any]:
        return quickly(records) or list(map(self._value, records, rows))

    def _value(self, raw: bytes, row: int) -> Any:
        try:
            return (quickly([raw]) or [json.loads(raw.decode().strip(PADDING))])[0]
        except (ValueError, RecursionError) as cause:
            advice = "Mend or remove the line, or let the loader skip it with max_errors."
            if isinstance(cause, UnicodeDecodeError):
                problem = f"byte {raw[cause.start]:#04x} is not UTF-8"
                advice = "Save the file as UTF-8."
            elif isinstance(cause, json.JSONDecodeError):
                near = cause.doc[max(cause.pos - 30, 0) : cause.pos + 30]
                problem = f"not valid JSON ({cause.msg.removesuffix(' at')}, near {near!r})"
                if not raw.rstrip(b" \t").endswith((b"\n", b"\r")):
                    problem += "; the file ends here and may have been cut short"
            elif isinstance(cause, RecursionError):
                problem = f"the value is nested too deeply ({cause})"
            else:
                problem = str(cause)
            raise SourceError(f"{self.place(row)}: {problem}.\n{advice}") from cause

    def place(self, row: int) -> str:
        """The line that an editor shows. Only errors need it, so it is not kept."""
        number, place = self._part_of(row)
        file, piece = self._files[number], int(self._piece_starts.searchsorted(row, "right")) - 1
        if self._notes[number]["has_no_blank_lines"]:
            return f"{file.path}, line {place + 1}"
        offset = self._bounds.item(row + number)
        if self._piece_starts[piece] == row - place and not self._offsets[piece]:
            spans = ((at, min(at + BLOCK, offset)) for at in range(0, offset, BLOCK))
            blocks = (self._held.read(piece, [start], [stop])[0] for start, stop in spans)
            return f"{file.path}, line {line_at(blocks, offset)}"
        return f"{file.path}, line {line_at(TextFile(file).blocks(), offset)}"

    def _refuse_lone_arrays(self) -> None:
        """A file of one array is a JSON document, unless other files show that rows are lists."""
        arrays = [number for number, notes in enumerate(self._notes) if notes["starts_with_array"]]
        lengths = {self._starts[n + 1] - self._starts[n]: n for n in reversed(arrays)}
        if list(lengths) == [1]:
            place = self.place(self._starts.item(lengths[1]))
            raise _not_lines(place, "the whole file is one JSON array", "[")


class _JsonFile(TextFile):
    what = "JSON Lines 1"

    def scan(self, blocks: Iterator[bytes]) -> Iterator[Array]:
        head = self.head(_HEAD).decode(errors="replace")
        _refuse_spread_value(self, head)
        counter, rows, is_ended = LineCounter(), 0, True

        def counted() -> Iterator[bytes]:
            nonlocal is_ended
            for block in blocks:
                counter.add(block)
                is_ended = block.endswith((b"\n", b"\r")) if block else is_ended
                yield block

        # The count saves downloading a file again, just to tell the number of a bad line.
        for starts in super().scan(counted() if self.file.is_remote else blocks):
            rows += len(starts)
            yield starts
        self.notes = {
            "has_integer_lists": "[" in head and bool(_INTEGER_LIST.search(head)),
            "starts_with_array": head.lstrip(PADDING).startswith("["),
            "has_no_blank_lines": counter.line - is_ended == rows,
        }


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse_spread_value(file: TextFile, head: str) -> None:
    """Some lines of an indented document are valid JSON alone, and would pass for rows."""
    text = head.lstrip(PADDING)
    text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] if len(head) > _HEAD // 4 else text
    first, *rest = _LINE_END.split(text.rstrip(PADDING), maxsplit=1)
    if not first.startswith(("[", "{")) or _is_json(first):
        return
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
    except json.JSONDecodeError as error:
        # A bad first line fails early; the start of a long document only runs out.
        end = error.pos if rest and error.pos == len(text) else 0
    except (ValueError, RecursionError):
        return
    if end > len(first) or first.rstrip() in ("[", "{"):
        line = len(re.findall(r"\r\n?|\n", head[: len(head) - len(head.lstrip(PADDING))])) + 1
        place = f"{file.file.path}, line {line}"
        raise _not_lines(place, "a JSON value spreads over several lines", first[0])


def _not_lines(place: str, problem: str, opening: str) -> SourceError:
    query = ".[]" if opening == "[" else "."
    return SourceError(
        f"{place}: {problem}, but JSON Lines has one row on each line.\n"
        f"Give the loader the list that json.load reads, or convert the file with jq -c '{query}'."
    )
