"""Train one model on datasets of several frequencies that stay on disk, as a foundation model is.

    python examples/mixed_frequencies.py [DATASET ...]

A dataset is an Arrow or Parquet file, or a folder of them, with a univariate series in each row, as
gluonts, Chronos and GIFT-Eval keep them. If its files do not show its frequency, write
DATASET=FREQ. Without any dataset, three are made up. Needs pandas, pyarrow and torch.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import batchkit as bk
from batchkit.timeseries import Series, Windows

PAST, FUTURE, BATCH_SIZE = 96, 12, 128
# Calendars differ between frequencies, and sizes between series, so the model sees neither.
SHAPE = {"past": PAST, "future": FUTURE, "min_past": 2 * FUTURE}
SHAPE |= {"scale": "standard", "time_features": False, "min_observed": FUTURE}
FIELDS = ["past_target", "past_observed_values", "future_target", "future_observed_values"]


def made_up(folder: Path) -> list[str]:
    """Many long hourly series, fewer daily ones, and short monthly ones, each with its season."""
    rng, paths = np.random.default_rng(0), []
    for freq, season, count, length in [("h", 24, 200, 2000), ("D", 7, 60, 500), ("M", 12, 90, 80)]:
        turns = np.arange(length) / season + rng.random((count, 1))
        values = 3 + np.sin(2 * np.pi * turns) + rng.normal(0, 0.1, turns.shape)
        values *= 10 ** rng.uniform(0, 4, (count, 1))
        values[rng.random(values.shape) < 0.02] = np.nan
        columns = {"start": ["2031-01-01"] * count, "freq": [freq] * count}
        table = pa.table({**columns, "target": list(values.astype(np.float32))})
        paths.append(str(folder / f"season-{season}.arrow"))
        with pa.ipc.new_file(paths[-1], table.schema) as writer:
            writer.write_table(table)
    return paths


def load(dataset: str) -> Series:
    path, _, freq = (dataset, "", "") if Path(dataset).exists() else dataset.rpartition("=")
    series = Series.load(path or dataset, freq if path and freq else None, dtype="f4", mmap=True)
    if series[0]["target"].ndim > 1:
        sys.exit(f"error: {dataset} is multivariate. Give datasets with one value a step.")
    return series


def inputs(batch: bk.Batch) -> torch.Tensor:
    return torch.cat([batch["past_target"], batch["past_observed_values"]], dim=1)


def errors(forecast: torch.Tensor, batch: bk.Batch) -> torch.Tensor:
    """The absolute errors of the observed steps, in standard deviations of their windows' pasts."""
    return (forecast - batch["future_target"]).abs()[batch["future_observed_values"] > 0]


def train(datasets: list[Series], steps: int) -> torch.nn.Module:
    torch.manual_seed(0)
    layers = torch.nn.Linear(2 * PAST, 256), torch.nn.ReLU(), torch.nn.Linear(256, FUTURE)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    parts = [Windows(series, **SHAPE, holdout=FUTURE) for series in datasets]
    # Every dataset gets the same share of each batch, however many windows it has.
    mix = bk.sources.Mix(parts, [1] * len(parts), length=steps * BATCH_SIZE, shuffle=True)
    for batch in bk.Loader(
        mix, BATCH_SIZE, transform=bk.transforms.Select(*FIELDS), backend="torch"
    ):
        optimizer.zero_grad()
        errors(model(inputs(batch)), batch).mean().backward()
        optimizer.step()
    return model


@torch.no_grad()
def score(model: torch.nn.Module, series: Series) -> str:
    ours, flat = [], []
    for batch in bk.Loader(Windows(series, **SHAPE, mode="validation"), 1024, backend="torch"):
        ours.append(errors(model(inputs(batch)), batch))
        flat.append(errors(torch.zeros(()), batch))
    return f"error {torch.cat(ours).mean():.2f}, of the past's mean {torch.cat(flat).mean():.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets", nargs="*", metavar="DATASET")
    parser.add_argument("--steps", type=int, default=500, help="batches to train on")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        datasets = {path: load(path) for path in args.datasets or made_up(Path(folder))}
        model = train(list(datasets.values()), args.steps)
        print(f"the last {FUTURE} steps of each series, which training did not see:")
        for path, series in datasets.items():
            print(f"  {Path(path).name}, {series}: {score(model, series)}")


if __name__ == "__main__":
    try:
        main()
    except bk.SourceError as error:
        sys.exit(f"error: {error}")
