"""From a long DataFrame to a trained model, a frame of forecasts and a plot.

    python examples/long_frame.py TRAIN_CSV TEST_CSV --plot forecast.png

Both files hold one hourly series a row, its id first, like those of the M4 competition. The test
file has the values that follow. Needs pandas, torch and matplotlib.
"""

import argparse
import sys

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from series_files import SeriesFileError, read_series

import batchkit as bk
from batchkit.timeseries import Series, Windows

DAY, PAST, BATCH_SIZE, SAMPLE_PATHS = 24, 15 * 24, 256, 400
KEYS = ["series", "hour"]


def long_frames(train_csv: str, test_csv: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each series and hour. The files have no dates, so hours are counted from 0."""
    history, truth = read_series(train_csv), read_series(test_csv)
    if unmatched := sorted(history.keys() ^ truth.keys()):
        raise SeriesFileError(f"series {unmatched[0]!r} is in only one file. Give it in both.")
    values = {name: pd.Series([*history[name], *truth[name]]) for name in history}
    frame = pd.concat(values, names=KEYS).reset_index(name="load")
    is_known = frame["hour"] < frame["series"].map({name: len(history[name]) for name in history})
    return frame[is_known], frame[~is_known]


class Forecaster(torch.nn.Module):
    """Repeats the last day, and corrects that by how the earlier days differed from each other."""

    def __init__(self, future: int) -> None:
        super().__init__()
        self.future = future
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(PAST, 256),
            torch.nn.ReLU(),
            torch.nn.Linear(256, 256),
            torch.nn.ReLU(),
            torch.nn.Linear(256, 2 * future),
        )

    def forward(self, batch: bk.Batch) -> torch.distributions.Laplace:
        past, observed = batch["past_target"], batch["past_observed_values"]
        changes = (past[:, DAY:] - past[:, :-DAY]) * observed[:, DAY:] * observed[:, :-DAY]
        unit = changes.abs().mean(dim=1, keepdim=True) + 1e-3
        last_day = past[:, -DAY:]
        inputs = torch.cat([torch.asinh(changes / unit), last_day], dim=1)
        shift, spread = self.layers(inputs).chunk(2, dim=1)
        repeated = last_day[:, torch.arange(self.future) % DAY]
        spread = torch.nn.functional.softplus(spread) + 0.05
        return torch.distributions.Laplace(repeated + unit * shift, unit * spread)


def train(model: Forecaster, windows: Windows, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps)
    # Every series counts alike in the score, so every series is drawn alike.
    sampler = windows.sampler(steps * BATCH_SIZE)
    for batch in bk.Loader(windows, BATCH_SIZE, sampler=sampler, backend="torch"):
        likelihood = model(batch).log_prob(batch["future_target"])
        optimizer.zero_grad()
        (-likelihood * batch["future_observed_values"]).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def predict(model: Forecaster, windows: Windows) -> pd.DataFrame:
    parts = []
    for batch in bk.Loader(windows, BATCH_SIZE, backend="torch"):
        paths = model(batch).sample([SAMPLE_PATHS]).transpose(0, 1)
        parts.append(windows.to_dataframe(batch.indices, paths, quantiles=[0.1, 0.5, 0.9]))
    return pd.concat(parts)


def report(results: pd.DataFrame, history: pd.DataFrame) -> None:
    """MASE as the M4 competition defines it, and how often the interval holds the truth."""
    changes = history.groupby("series")["load"].diff(DAY).abs()
    unit = changes.groupby(history["series"]).mean().replace(0, np.nan)
    a_day_back = results["cutoff"] - (results["cutoff"] - results["hour"]) % DAY
    naive = results[["series"]].assign(hour=a_day_back).merge(history, "left", KEYS)["load"]
    for label, forecast in {"the last day again": naive, "the model": results["0.5"]}.items():
        errors = (forecast - results["load"]).abs().groupby(results["series"]).mean()
        print(f"{label:<20}MASE {(errors / unit).mean():.3f}")
    known = results.dropna(subset="load")
    inside = known["load"].between(known["0.1"], known["0.9"]).mean()
    print(f"{inside:.0%} of the actual values lie between the 10% and 90% quantiles")


def plot(path: str, results: pd.DataFrame, history: pd.DataFrame) -> None:
    names = history["series"].unique()
    names = names[:: -(-len(names) // 3)]
    figure = Figure(figsize=(10, 1 + 2.2 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(len(names), squeeze=False)[:, 0], names):
        ahead = results[results["series"] == name]
        actual = pd.concat([history[history["series"] == name].tail(3 * len(ahead)), ahead])
        axes.plot(actual["hour"], actual["load"], "k", lw=1, label="actual")
        axes.plot(ahead["hour"], ahead["0.5"], label="forecast: median")
        axes.fill_between(ahead["hour"], ahead["0.1"], ahead["0.9"], alpha=0.3, label="10% to 90%")
        axes.set_title(f"Series {name}", loc="left", parse_math=False)
    axes.set_xlabel("hours from the start of the series")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train_csv")
    parser.add_argument("test_csv")
    parser.add_argument("--steps", type=int, default=1000, help="batches to train on")
    parser.add_argument("--plot", default="forecast.png", help="where to draw three series")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    history, truth = long_frames(args.train_csv, args.test_csv)
    future = int(truth.groupby("series").size().max())
    series = Series.from_dataframe(
        history, item_id="series", timestamp="hour", target="load", dtype="float32"
    )
    print(f"{len(history):,} rows make {series}")
    shape = {"past": PAST, "future": future, "min_past": 2 * DAY}
    shape |= {"scale": "standard", "time_features": False}

    torch.manual_seed(0)
    model = Forecaster(future)
    train(model, Windows(series, **shape), args.steps)
    forecasts = predict(model, Windows(series, **shape, mode="predict"))
    results = forecasts.merge(truth, on=KEYS)
    print(results.head(3).to_string(index=False, float_format="%.1f"))
    report(results, history)
    plot(args.plot, results, history)
    print(f"drew {args.plot}")


if __name__ == "__main__":
    try:
        main()
    except (bk.SourceError, SeriesFileError, OSError) as error:
        sys.exit(f"error: {error}")
