"""Series for the examples: read from a CSV file with one series a row, or made up."""

import codecs
import csv
import io
import math
import re
from pathlib import Path

import numpy as np

MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
ID_HEADING = re.compile(r"|0|.*(id|name|series)", re.IGNORECASE)
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class SeriesFileError(Exception):
    pass


def synthetic_series() -> dict[str, np.ndarray]:
    """Hourly counts with a daily cycle. Series H7 has a false reading at position 300."""
    rng = np.random.default_rng(0)
    series = {}
    for number in range(1, 61):
        hours = np.arange(rng.choice([700, 960])) + rng.integers(24)
        shape = 1 + 0.3 * np.sin(2 * np.pi * hours / 24) + rng.normal(0, 0.03, len(hours))
        series[f"H{number}"] = np.round(rng.integers(100, 5000) * shape)
    series["H7"][300] *= 50
    return series


def read_series(path: str) -> dict[str, np.ndarray]:
    """Map each id to its values. Gaps become NaN, and empty cells at a row's end are dropped."""
    text = _text(path)
    delimiter = max("\t;|,", key=lambda mark: _width(text, mark))
    rows = _rows(path, text, delimiter)
    start = next((at for at, (_, cells) in enumerate(rows) if _holds_values(cells)), None)
    if start is None:
        raise SeriesFileError(f"{path}: no series found. Each row needs an id, then its values.")
    header, rows = rows[start - 1][1] if start else None, rows[start:]
    rows = [(line, cells) for line, cells in rows if cells != header]
    mark = _decimal_mark([cell for _, cells in rows for cell in cells[1:]], delimiter)

    series = {}
    for line, (name, *cells) in rows:
        where = f"{path}, line {line}"
        if not name or name in series:
            raise SeriesFileError(f"{where}: the first cell, {name!r}, must be an id of its own.")
        if not cells or name.lower() in ("total", "sum"):
            raise SeriesFileError(f"{where}: {name[:40]!r} is not a series. Remove the line.")
        values = [_number(cell, mark) for cell in cells]
        if None in values:
            column = values.index(None)
            raise SeriesFileError(
                f"{where}, column {column + 2}: cannot read {cells[column][:40]!r}. Write plain "
                "numbers with one kind of decimal mark and no thousands separators."
            )
        series[name] = np.array(values)
    return series


def _rows(path: str, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith("#"):
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise SeriesFileError(f"{path}, line {reader.line_num}: {error}") from None
    return rows


def _text(path: str) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise SeriesFileError(f"{path}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data:
        raise SeriesFileError(f"{path} is not a text file. Unpack it, or save it as CSV in UTF-8.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _width(text: str, delimiter: str) -> int:
    # A row has one cell more than it has numbers, so decimal commas never outnumber delimiters.
    return max((line.count(delimiter) for line in text.splitlines()), default=0)


def _holds_values(cells: list[str]) -> bool:
    """False for a title, or a header that names or numbers the columns."""
    numbers = [_number(re.sub(r"[\s.,']", "", cell), ".") for cell in cells[1:]]
    counts_up = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
    if counts_up and ID_HEADING.fullmatch(cells[0]):
        return False
    known = [number for number in numbers if number is not None and not math.isnan(number)]
    # A title such as "Hourly load, 2031" has one number.
    return len(known) > max(1, numbers.count(None))


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """Empty where "1.234" or "1,234" could be a fraction or thousands, so that it is refused."""
    for mark in ".,":
        if any(cell.count(mark) == 1 and not THOUSANDS.fullmatch(cell) for cell in cells):
            return mark
    return "" if delimiter == ";" else "."


def _number(cell: str, mark: str) -> float | None:
    if cell.lower() in MISSING:
        return math.nan
    if any(other in cell for other in ".," if other != mark):
        return None
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
