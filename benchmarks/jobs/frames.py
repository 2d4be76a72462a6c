"""Series from a long DataFrame and forecasts back, against the same by hand with no checks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..race import Pace
from ..report import Report
from ..same_data import DifferentData
from . import Measurement
from ._calls import Case, compare_calls

SERIES, STEPS, FUTURE = 10_000, 1000, 48
HOUR = np.timedelta64(1, "h")


def our_series(frame: Any) -> Any:
    from batchkit.timeseries import Series

    return Series.from_dataframe(frame, target="y", timestamp="time", item_id="id", end="global")


def scattered(frame: Any) -> np.ndarray:
    (codes, ids), times = frame["id"].factorize(sort=True), frame["time"].to_numpy()
    steps = (times - times.min()) // HOUR
    table = np.full((len(ids), steps.max() + 1), np.nan, np.float32)
    table[codes, steps] = frame["y"].to_numpy()
    return table


def gathered(ids: Any, starts: np.ndarray, forecasts: np.ndarray) -> Any:
    import pandas as pd

    columns = {
        "id": ids.array.repeat(FUTURE),
        "time": (starts[:, None] + np.arange(FUTURE) * HOUR).ravel(),
        "cutoff": (starts - HOUR).repeat(FUTURE),
        "forecast": forecasts.ravel(),
    }
    return pd.DataFrame(columns)


def _from_frame(name: str, goal: float | None, frame: Any) -> Case:
    if not np.array_equal(our_series(frame)[7]["target"], scattered(frame)[7], equal_nan=True):
        raise DifferentData(f"the series of the frame with {name} differ.")
    return f"from {name}", goal, partial(our_series, frame), partial(scattered, frame)


def _to_frame(name: str, series: Any, **options: Any) -> Case:
    import pandas as pd

    from batchkit.timeseries import Windows

    windows = Windows(series, 96, FUTURE, **options)
    rows, forecasts = np.arange(len(windows)), np.ones((len(windows), FUTURE), np.float32)
    ids, periods = windows.locate(rows)
    ours = partial(windows.to_dataframe, rows, forecasts)
    theirs = partial(gathered, pd.Series(ids), periods.to_timestamp().to_numpy(), forecasts)
    if not (ours() == theirs()).all(axis=None):
        raise DifferentData(f"the frames of forecasts with {name} differ.")
    return f"to {name}, {options['mode']}", 0.5, ours, theirs


def cases() -> Iterator[Case]:
    import pandas as pd

    rng, size = np.random.default_rng(0), SERIES * STEPS
    times = np.tile(pd.date_range("2031", periods=STEPS, freq="h").to_numpy(), SERIES)
    order = rng.permutation(size)
    for kind, ids in ("integer", range(SERIES)), ("text", [f"s{n:05}" for n in range(SERIES)]):
        columns = {"id": pd.Series(ids).array.repeat(STEPS), "time": times, "y": rng.random(size)}
        frame, name = pd.DataFrame(columns), f"{kind} ids"
        yield _from_frame(f"{name}, sorted", 0.5, frame)
        yield _from_frame(f"{name}, shuffled", 0.5, frame.take(order))
        if kind == "integer":
            is_kept = (order % 20 > 0) | (times == times[0])
            yield _from_frame(f"{name}, 5% of rows absent", None, frame[is_kept])
        yield _to_frame(name, our_series(frame), mode="predict")
        yield _to_frame(name, our_series(frame), mode="backtest", windows=10)


def run(report: Report, folder: Path, pace: Pace) -> None:
    compare_calls(report, "dataframes", "by hand", cases(), min(pace.rounds, 3))


JOBS = [Measurement("dataframes", "a frame of 10 million rows to series, and forecasts back", run)]
