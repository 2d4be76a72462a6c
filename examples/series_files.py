"""Series for the examples: read from a CSV file with one series a row, or made up."""

import re

import numpy as np
import pandas as pd

MISSING = ["", "na", "n/a", "nan", "null"]
ID_HEADING = re.compile(r"|(.*[ _])?(id|name|series)", re.IGNORECASE)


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
    form = (
        "Save it as CSV in UTF-8, with commas and no title: an id and its values in each row, and "
        "empty cells to fill up the shorter rows."
    )
    try:
        table = pd.read_csv(path, header=None, dtype=str, na_filter=False, skip_blank_lines=False)
    except OSError as error:
        raise SeriesFileError(f"{path}: {error.strerror or error}") from None
    except ValueError as error:
        raise SeriesFileError(f"{path}: {str(error).strip()}. {form}") from None

    series = {}
    for line, row in enumerate(table.to_numpy(str), 1):
        row, where = np.char.strip(row), f"{path}, line {line}"
        if not any(row):
            continue
        name, *cells = row[: np.flatnonzero(row != "")[-1] + 1].tolist()
        if not cells or name.lower() in ("total", "sum"):
            raise SeriesFileError(f"{where}: {name[:40]!r} is not a series. {form}")
        is_number = np.isfinite(pd.to_numeric(cells, errors="coerce"))
        is_bad = ~is_number & ~np.isin(np.char.lower(cells), MISSING)
        counts_up = cells in ([str(first + at) for at in range(len(cells))] for first in (0, 1))
        if line == 1 and (is_bad.all() or ID_HEADING.fullmatch(name) or counts_up):
            continue  # The header names or numbers the columns.
        if not name or name in series:
            raise SeriesFileError(f"{where}: the first cell, {name!r}, must be an id of its own.")
        if is_bad.any():
            column = is_bad.argmax()
            raise SeriesFileError(
                f"{where}, column {column + 2}: cannot read {cells[column][:40]!r}. Write plain "
                "numbers, with commas between them, a decimal point and no thousands separators."
            )
        series[name] = np.where(is_number, cells, "nan").astype(float)
    if not series:
        raise SeriesFileError(f"{path}: no series found. {form}")
    return series
