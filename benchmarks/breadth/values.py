"""`batchify`, serde and time series."""

import functools
import pickle
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

import batchkit as bk

from ._case import Case, Setting, Sides
from ._columns import COLUMNS, Rule, data_of, rules
from ._compare import arrays, bare, by_id
from ._plain import Order, by_rows, our_loader
from ._routes import Pipeline
from ._sources import SOURCES

STEPS, PAST, FUTURE = 200, 48, 12


def _batchify(kind: str, nulls: bool, rule: Rule, batch: int, setting: Setting) -> Sides:
    data = data_of(kind, nulls, setting.rows, setting.seed)
    groups = [data.samples[start : start + batch] for start in range(0, data.rows, batch)]
    fields = {name: rule.ours(name) for name in data.names} if rule.ours else None
    ours = functools.partial(bk.batchify, fields=fields, backend="numpy")
    plain = Pipeline("list", "ordered", data, rule, batch).by_hand.of_samples
    return Sides(lambda: map(ours, groups), lambda: map(plain, groups), by_id)


def _serde(kind: str, form: str, setting: Setting) -> Sides:
    value = getattr(data_of(kind, False, setting.rows, setting.seed), form)
    return Sides(
        lambda: bk.serde.loads(bk.serde.dumps(value)),
        lambda: pickle.loads(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)),
        bare,
    )


def _frame(setting: Setting, ids: str = "int") -> pd.DataFrame:
    count = setting.rows // STEPS
    names = np.arange(count) if ids == "int" else np.array([f"s{n:07}" for n in range(count)])
    columns = {
        "item": np.tile(names, STEPS),
        "time": np.repeat(pd.date_range("2031-01-01", periods=STEPS, freq="h"), count),
        "target": np.random.default_rng(setting.seed).random(count * STEPS, np.float32),
    }
    return pd.DataFrame(columns)


def _series(frame: pd.DataFrame) -> Any:
    return bk.timeseries.Series.from_dataframe(frame, "h", item_id="item", timestamp="time")


def _scattered(frame: pd.DataFrame) -> np.ndarray:
    codes, names = pd.factorize(frame["item"], sort=True)
    times = frame["time"].to_numpy()
    steps = (times - times.min()) // np.timedelta64(1, "h")
    values = np.full((len(names), steps.max() + 1), np.nan, np.float32)
    values[codes, steps] = frame["target"].to_numpy()
    return values


def _from_dataframe(ids: str, setting: Setting) -> Sides:
    frame = _frame(setting, ids)

    def summary(made: Any) -> list[Any]:
        return arrays({"x": row["target"] if isinstance(row, dict) else row} for row in made)

    return Sides(lambda: _series(frame), lambda: _scattered(frame), summary)


def _to_dataframe(setting: Setting) -> Sides:
    frame = _frame(setting)
    windows = bk.timeseries.Windows(_series(frame), PAST, FUTURE, mode="backtest", windows=8)
    rows = np.arange(len(windows))
    forecasts = np.random.default_rng(setting.seed).random((len(rows), FUTURE), np.float32)
    start, hour = frame["time"].to_numpy()[0], np.timedelta64(1, "h")

    def plain() -> pd.DataFrame:
        items, number = np.divmod(rows, 8)
        cutoffs = start + (STEPS - 1 - (8 - number) * FUTURE) * hour
        columns = {
            "item": items.repeat(FUTURE),
            "time": (cutoffs[:, None] + np.arange(1, FUTURE + 1) * hour).ravel(),
            "cutoff": cutoffs.repeat(FUTURE),
            "forecast": forecasts.ravel(),
        }
        return pd.DataFrame(columns)

    return Sides(lambda: windows.to_dataframe(rows, forecasts), plain, lambda made: arrays([made]))


def _windows(batch: int, workers: int, setting: Setting) -> Sides:
    frame = _frame(setting)
    options = {"min_past": PAST, "time_features": False}
    windows = bk.timeseries.Windows(_series(frame), PAST, FUTURE, **options)
    views = sliding_window_view(_scattered(frame), PAST + FUTURE, axis=1)

    def make(rows: np.ndarray) -> dict[str, np.ndarray]:
        values = views[np.divmod(rows, views.shape[1])]
        observed = ~np.isnan(values)
        values[~observed] = 0
        made = {}
        for name, part in ("past", np.s_[:, :PAST]), ("future", np.s_[:, PAST:]):
            made[f"{name}_target"] = values[part].copy()
            made[f"{name}_observed_values"] = observed[part].astype(np.float32)
        return made

    names = list(make(np.arange(1)))
    return Sides(
        our_loader(setting, windows, batch, workers).__iter__,
        by_rows(make, Order(len(windows), batch, shuffle=False), workers).__iter__,
        lambda batches: arrays({name: batch[name] for name in names} for batch in batches),
    )


def cases() -> Iterator[Case]:
    for kind, nulls, batch in product(COLUMNS, (False, True), (1, 32, 4096)):
        for name, rule in rules(kind, nulls) if SOURCES["list"].takes(kind, nulls) else ():
            make = functools.partial(_batchify, kind, nulls, rule, batch)
            name = f"batchify/list/{kind}{'-nulls' * nulls}/{name}/b{batch}"
            yield Case(name, make, 256 if batch == 1 else 4096, batch)
    for kind, form in product(COLUMNS, ("samples", "lists", "arrays")):
        if SOURCES["arrays" if form == "arrays" else "list"].takes(kind, False):
            make = functools.partial(_serde, kind, form)
            yield Case(f"serde/{form}/{kind}", make, 5120, grows=True)
    for ids in "int", "text":
        make = functools.partial(_from_dataframe, ids)
        yield Case(f"series/from_dataframe/{ids}", make, 1_000_000, grows=True)
    yield Case("series/to_dataframe", _to_dataframe, 1_000_000, grows=True)
    for (batch, rows), workers in product({1: 800, 32: 8000, 4096: 80_000}.items(), (0, 2)):
        make = functools.partial(_windows, batch, workers)
        yield Case(f"series/windows/b{batch}/w{workers}", make, rows, batch, workers)
