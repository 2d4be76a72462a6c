"""Train gluonts' DeepAR network from Windows and from gluonts' own loader, and compare them.

    python examples/deepar.py TRAIN_CSV TEST_CSV --plot forecast.png

Both files hold one hourly series a row, its id first, like those of the M4 competition. The test
file has the values that follow. Needs gluonts, torch, lightning and matplotlib.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from gluonts.itertools import Cached
from gluonts.torch import DeepAREstimator
from matplotlib.figure import Figure
from series_files import SeriesFileError, read_series

import batchkit as bk
from batchkit.timeseries import Series, Windows

BATCH_SIZE, SEASON, SAMPLE_PATHS = 64, 24, 20
# The files have no dates. This is the one that gluonts gives them.
START = "1750-01-01 00:00"
NO_PAD_FIELD = {"past_is_pad": bk.Drop()}


def from_windows(series: Series, estimator: DeepAREstimator, module) -> Iterator[dict]:
    windows = Windows(series, module.model._past_length, estimator.prediction_length, min_past=0)
    loader = bk.Loader(windows, BATCH_SIZE, shuffle=True, fields=NO_PAD_FIELD, backend="torch")
    while True:
        yield from loader


def from_gluonts(series: Series, estimator: DeepAREstimator, module) -> Iterator[dict]:
    data = Cached(estimator.create_transformation().apply(series))
    loader = estimator.create_training_data_loader(data, module)
    while True:
        yield from loader


class Training:
    def __init__(self, series: Series, estimator: DeepAREstimator, load: Callable, steps: int):
        torch.manual_seed(0)
        module = estimator.create_lightning_module()
        self.network, self.batches = module.model, load(series, estimator, module)
        self.optimizer = torch.optim.Adam(self.network.parameters())
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 1e-2, steps)
        self.seconds = self.waited = 0.0

    def step(self) -> None:
        start = time.perf_counter()
        batch = next(self.batches)
        self.waited += time.perf_counter() - start
        self.optimizer.zero_grad()
        self.network.loss(**batch).mean().backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 10)
        self.optimizer.step()
        self.schedule.step()
        self.seconds += time.perf_counter() - start


@torch.no_grad()
def predict(network: torch.nn.Module, series: Series) -> dict[str, np.ndarray]:
    """Map each id to its sample paths."""
    network.eval()
    past, future = network._past_length, network.prediction_length
    windows = Windows(series, past, future, mode="predict", min_past=0)
    paths = {}
    for batch in bk.Loader(windows, BATCH_SIZE, backend="torch"):
        inputs = {name: batch[name] for name in network.describe_inputs()}
        ids, _ = windows.locate(batch.indices)
        paths.update(zip(ids, network(**inputs, num_parallel_samples=SAMPLE_PATHS).numpy()))
    return paths


def scores(forecasts: dict, history: dict, truth: dict) -> str:
    """MASE and sMAPE, as the M4 competition defines them."""
    mase, smape = [], []
    for name, forecast in forecasts.items():
        error = np.abs(forecast - truth[name])
        scale = np.nanmean(np.abs(history[name][SEASON:] - history[name][:-SEASON]))
        if scale > 0:
            mase.append(np.nanmean(error) / scale)
        size = np.abs(forecast) + np.abs(truth[name])
        smape.append(np.nanmean(200 * error / np.where(size == 0, 1, size)))
    return f"MASE {np.nanmean(mase):6.3f}  sMAPE {np.nanmean(smape):5.2f}"


def plot(path: str, name: str, history: np.ndarray, truth: np.ndarray, paths: np.ndarray) -> None:
    shown, hours = history[-4 * len(truth) :], np.arange(len(truth))
    low, median, high = np.quantile(paths, [0.1, 0.5, 0.9], axis=0)
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.add_subplot(title=f"Series {name}", xlabel="hours from the forecast's start")
    axes.plot(np.arange(-len(shown), len(truth)), [*shown, *truth], "k", lw=1, label="actual")
    axes.plot(hours, median, label="DeepAR from Windows: median")
    axes.fill_between(hours, low, high, alpha=0.3, label="10% to 90%")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def read(train_csv: str, test_csv: str) -> tuple[dict, dict, int]:
    history, truth = read_series(train_csv), read_series(test_csv)
    if unmatched := sorted(history.keys() ^ truth.keys()):
        raise SeriesFileError(f"series {unmatched[0]!r} is in only one file. Give it in both.")
    future = max(map(len, truth.values()))
    for name, values in history.items():
        if len(values) < future + SEASON:
            raise SeriesFileError(
                f"{train_csv}: series {name!r} has {len(values)} values, and needs "
                f"{future + SEASON}. Give the training file first, and leave out short series."
            )
        truth[name] = np.pad(truth[name], (0, future - len(truth[name])), constant_values=np.nan)
    return history, truth, future


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train_csv")
    parser.add_argument("test_csv")
    parser.add_argument("--steps", type=int, default=1000, help="batches for each training")
    parser.add_argument("--plot", default="forecast.png", help="where to draw the first series")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    history, truth, future = read(args.train_csv, args.test_csv)
    records = [{"item_id": name, "start": START, "target": history[name]} for name in history]
    series = Series.from_records(records, "h", dtype="float32")
    estimator = DeepAREstimator("h", prediction_length=future, batch_size=BATCH_SIZE)
    print(f"{len(series):,} series, {future} hours ahead, {args.steps:,} batches of {BATCH_SIZE}")

    last_day = {name: np.resize(values[-SEASON:], future) for name, values in history.items()}
    print(f"{'the last day again':<24}{scores(last_day, history, truth)}")

    np.random.seed(0)
    ours = Training(series, estimator, from_windows, args.steps)
    theirs = Training(series, estimator, from_gluonts, args.steps)
    # In turns, so that a busy spell on the machine slows both alike.
    for _ in range(args.steps):
        ours.step()
        theirs.step()

    for label, training in {"DeepAR, Windows": ours, "DeepAR, gluonts cached": theirs}.items():
        paths = predict(training.network, series)
        medians = {name: np.median(each, axis=0) for name, each in paths.items()}
        print(
            f"{label:<24}{scores(medians, history, truth)}  trained in {training.seconds:.1f} s, "
            f"of which {training.waited:.2f} s waiting for batches"
        )
        if training is ours:
            name = next(iter(history))
            plot(args.plot, name, history[name], truth[name], paths[name])
    print(f"drew {args.plot}")


if __name__ == "__main__":
    # gluonts' way of indexing makes torch warn at every step.
    warnings.filterwarnings("ignore", "Using a non-tuple sequence")
    try:
        main()
    except (bk.SourceError, SeriesFileError, OSError) as error:
        sys.exit(f"error: {error}")
