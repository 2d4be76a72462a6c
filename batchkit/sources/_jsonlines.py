"""JSON Lines files as rows by number."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from batchkit._core._errors import SourceError

from ._file_rows import FileRows
from ._shards import Paths, find_shards
from ._spool import Spool
from ._text_file import PADDING, TextFile

_SUFFIXES = tuple(
    name + packing
    for name in (".jsonl", ".ndjson", ".jsonlines", ".json")
    for packing in ("", ".gz", ".bz2", ".xz", ".zst")
)
_HEAD = 1 << 16
_decode = msgspec.json.Decoder().decode
# msgspec reads a number as 0 if it has this many zeros after its point, whatever its exponent.
_MANY_ZEROS = b"0" * 65_000


class JsonLines(FileRows):
    """The values in JSON Lines files, one for each line that is not blank.

    ``path`` is a file, a folder, a glob or a list of those. Each file is read once to note where
    its lines start; a line is parsed when its row is asked for. Files may be compressed with gzip,
    bzip2 or xz, and are then unpacked once into a temporary file.
    """

    def __init__(self, path: Paths) -> None:
        paths = find_shards(path, "JSON Lines", _SUFFIXES, _recognise)
        self._files = [TextFile(shard) for shard in paths]
        spool = None if all(file.is_plain for file in self._files) else Spool(len(paths))
        for key, file in enumerate(self._files):
            _refuse_spread_value(file)
            file.index(spool, key)
        _refuse_lone_arrays(self._files)
        super().__init__(paths, [len(file) for file in self._files])
        if not len(self):
            raise SourceError(
                f"There are no rows in {self._origin}: line 1 and any after it are blank.\n"
                "Check that whatever writes the data has finished."
            )

    def __getitem__(self, row: int) -> Any:
        part, line = self._locate(row)
        file = self._files[part]
        return _parse(file.lines([line])[0], file, line)

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        parts, lines = self._locate_all(rows)
        places = list(zip(parts.tolist(), lines.tolist()))
        wanted: dict[int, list[int]] = {}
        for part, line in places:
            wanted.setdefault(part, []).append(line)
        texts = {part: iter(self._files[part].lines(wanted[part])) for part in wanted}
        return [_parse(next(texts[part]), self._files[part], line) for part, line in places]

    def _fingerprint(self) -> str:
        summary = repr([(len(file), file.checksum) for file in self._files])
        return hashlib.blake2b(summary.encode(), digest_size=8).hexdigest()


def _parse(raw: bytes, file: TextFile, line: int) -> Any:
    """The value that ``json`` gives. msgspec is quicker, but refuses NaN and much else."""
    try:
        if _MANY_ZEROS not in raw:
            return _decode(raw)
    except (msgspec.DecodeError, ValueError, RecursionError, MemoryError):
        pass
    try:
        return json.loads(raw.decode().strip(PADDING))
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
        else:
            problem = str(cause)
        where = f"{file.file.path}, line {file.line_number(line)}"
        raise SourceError(f"{where}: {problem}.\n{advice}") from cause


def _head(file: TextFile) -> str:
    return file.head(_HEAD).decode(errors="replace")


def _recognise(path: str) -> bool | None:
    try:
        text = _head(TextFile(path)).strip(PADDING)
    except SourceError:
        return None
    if re.match(r"\{[ \t]*[\r\n]", text) and _is_json(text):
        return False  # One indented object describes the data; it is not a row of it.
    first, *rest = re.split(r"[\r\n]", text, maxsplit=1)
    if re.match(r'\{\s*"', first) or (first.startswith("[") and rest and _is_json(first)):
        return True
    return None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse_spread_value(file: TextFile) -> None:
    """Some lines of an indented document are valid JSON alone, and would pass for rows."""
    head = _head(file)
    text = head.lstrip(PADDING)
    text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] if len(head) > _HEAD // 4 else text
    first, *rest = re.split(r"[\r\n]", text.rstrip(PADDING), maxsplit=1)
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
        raise _not_lines(file, line, "a JSON value spreads over several lines", first[0])


def _refuse_lone_arrays(files: list[TextFile]) -> None:
    """A file of one array is a JSON document, unless other files show that the rows are lists."""

    def starts_with_array(file: TextFile) -> bool:
        return _head(file).lstrip(PADDING).startswith("[")

    lone = next((file for file in files if len(file) == 1 and starts_with_array(file)), None)
    if lone is not None and not any(len(file) > 1 and starts_with_array(file) for file in files):
        raise _not_lines(lone, lone.line_number(0), "the whole file is one JSON array", "[")


def _not_lines(file: TextFile, line: int, problem: str, opening: str) -> SourceError:
    query = ".[]" if opening == "[" else "."
    return SourceError(
        f"{file.file.path}, line {line}: {problem}, but JSON Lines has one row on each line.\n"
        f"Give the loader the list that json.load reads, or convert the file with jq -c '{query}'."
    )
