"""From a DataFrame to a rolling backtest that names the days on which the forecast failed.

    python examples/taxi.py CSV

The CSV has the columns timestamp and value, like nyc_taxi.csv of the Numenta Anomaly Benchmark,
with several rows a day for at least ten weeks. Needs pandas.
"""

import argparse
import re
import sys

import numpy as np
import pandas as pd

import batchkit as bk
from batchkit.timeseries import Series, Windows

COUNT = r"\+?\d+(\.00?|(\.\d+)?[eE]\+?\d+)?"


def read_counts(path: str) -> pd.DataFrame:
    form = "Save it as CSV in UTF-8, with commas, and with timestamp,value as its first line."
    try:
        # With a header, pandas would make an index of the cell that 10,844 adds to a line.
        cells = pd.read_csv(path, header=None, dtype=str, na_filter=False, skip_blank_lines=False)
    except ValueError as error:
        raise ValueError(f"{str(error).strip()}. {form}") from None
    names = [name.strip().lower() for name in cells.iloc[0]]
    if not names.count("timestamp") == names.count("value") == 1:
        raise ValueError(f"the first line does not name the columns of the others. {form}")
    frame = cells[1:].set_axis(names, axis=1)[["timestamp", "value"]]
    frame = frame.apply(lambda column: column.str.strip())
    frame = frame.mask(frame.isin(["", "NA", "NaN"])).dropna(how="all")
    # Counts are whole, so a mark before three digits, as in 10.844, would be misread.
    odd = frame["value"][~frame["value"].fillna("0").str.fullmatch(COUNT)]
    if len(odd):
        raise ValueError(
            f"line {odd.index[0] + 1}: {odd.iloc[0]!r} is not a count. Write whole numbers in "
            "digits alone, and leave the cell empty where there is none."
        )
    return frame.astype({"value": float})


def inputs(batch: bk.Batch) -> np.ndarray:
    past = batch["past_target"].astype(np.float64)
    return np.column_stack([past, np.ones(len(past))])


def is_complete(batch: bk.Batch) -> np.ndarray:
    return batch["past_observed_values"].all(axis=1) & batch["future_observed_values"].all(axis=1)


def fit(windows: Windows) -> np.ndarray:
    """Ridge regression from the past to the future, summed up a batch at a time."""
    gram, moments = 0.0, 0.0
    for batch in bk.Loader(windows, batch_size=512):
        complete = is_complete(batch)
        x = inputs(batch)[complete]
        gram, moments = gram + x.T @ x, moments + x.T @ batch["future_target"][complete]
    if not gram.any():
        raise ValueError("no eight days are without a gap. Fill the gaps, or give more data.")
    return np.linalg.solve(gram + 1e-4 * np.diag(gram.diagonal()), moments)


def backtest(windows: Windows, weights: np.ndarray) -> pd.DataFrame:
    """The mean absolute error of each window that has no gap."""
    parts = []
    for batch in bk.Loader(windows, batch_size=32):
        actual = batch["future_target"]
        week_before = batch["past_target"][:, : actual.shape[1]]
        forecasts = {"regression": inputs(batch) @ weights, "a week before": week_before}
        errors = {name: np.abs(each - actual).mean(axis=1) for name, each in forecasts.items()}
        _, starts = windows.locate(batch.indices)
        parts.append(pd.DataFrame(errors, starts)[is_complete(batch)])
    return pd.concat(parts)


def main(path: str) -> None:
    series = Series.from_dataframe(read_counts(path), timestamp="timestamp", target="value")
    print(series)
    day = 0
    if re.fullmatch(r"\d*(h|min|s)", series.freq):
        day, rest = divmod(pd.Timedelta(days=1), pd.tseries.frequencies.to_offset(series.freq))
    if not day or rest:
        raise ValueError(
            f"steps of {series.freq} do not divide a day. Give hourly or finer counts."
        )

    test_days = max(len(series[0]["target"]) // day // 2, 1)
    training = Windows(series, past=7 * day, future=day, holdout=test_days * day)
    testing = Windows(series, past=7 * day, future=day, mode="backtest", windows=test_days)
    errors = backtest(testing, fit(training))

    print(f"fitted on {len(training):,} windows; forecast {len(errors)} days, each from the last 7")
    for name, error in errors.mean().items():
        print(f"  mean absolute error, {name}: {error:,.1f}")
    for start, error in errors["regression"].nlargest(5).items():
        print(f"  worst: the day from {start}, error {error:,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv")
    csv = parser.parse_args().csv
    try:
        main(csv)
    except (bk.SourceError, OSError, ValueError) as error:
        sys.exit(f"error: {csv}: {error}")
