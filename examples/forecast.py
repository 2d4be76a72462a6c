"""Train one small forecaster in any framework, from one unchanged pipeline.

    python examples/forecast.py [CSV] --backend torch tensorflow jax

The CSV holds one series a row, its id first, like the files of the M4 competition. Needs pandas.
"""

import argparse
import hashlib
import importlib
import sys

import numpy as np
from series_files import SeriesFileError, read_series, synthetic_series

import batchkit as bk

PAST, FUTURE, STRIDE, EPOCHS = 96, 24, 12, 3


class Windows:
    """A source needs only `__len__` and `__getitem__`. This one has a row for each window."""

    def __init__(self, series: dict[str, np.ndarray]) -> None:
        self.series = series
        self.places = [
            (name, start)
            for name, values in series.items()
            for start in range(PAST, len(values) - FUTURE + 1, STRIDE)
            if not np.isnan(values[start - PAST : start + FUTURE]).any()
        ]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        name, start = self.places[row]
        window = self.series[name][start - PAST : start + FUTURE]
        past = window[:PAST]
        scaled = ((window - past.mean()) / (past.std() or 1)).astype(np.float32)
        return {"past": scaled[:PAST], "future": scaled[PAST:]}


def train(windows: Windows) -> str:
    """Train in the backend that is in force, and return a digest of every batch."""
    model = importlib.import_module(f"models.{bk.get_backend().name}").Model(PAST, FUTURE)
    digest, losses = hashlib.sha256(), np.zeros(len(windows))

    with bk.Loader(windows, batch_size=128, shuffle=True, num_workers=2) as loader:
        for epoch in range(EPOCHS):
            for batch in loader:
                loss_of_each_row = model.step(batch["past"], batch["future"])
                losses[batch.indices] = bk.convert(loss_of_each_row, "numpy")
                for array in bk.convert(batch, "numpy").values():
                    digest.update(array.tobytes())
            print(f"  epoch {epoch}: loss {losses.mean():.4f}")

    for row in np.argsort(-losses)[:3]:
        name, start = windows.places[row]
        print(f"  worst: row {row}, series {name} from position {start}, loss {losses[row]:.2f}")
    print(f"  digest of all batches: {digest.hexdigest()[:16]}")
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="one series a row, id first (default: synthetic)")
    parser.add_argument(
        "--backend",
        nargs="+",
        default=["numpy"],
        choices=["numpy", "torch", "tensorflow", "jax", "mxnet"],
    )
    args = parser.parse_args()

    series = synthetic_series() if args.csv is None else read_series(args.csv)
    windows = Windows(series)
    if not windows:
        sys.exit(f"error: {args.csv}: no series has the {PAST + FUTURE} values a window needs")
    print(f"{len(windows):,} windows from {len(series):,} series")

    digests = set()
    for backend in args.backend:
        print(backend)
        with bk.use_backend(backend):
            digests.add(train(windows))
    if len(digests) > 1:
        sys.exit("error: the backends got different batches")


if __name__ == "__main__":
    try:
        main()
    except (bk.BackendError, SeriesFileError) as error:
        sys.exit(f"error: {error}")
