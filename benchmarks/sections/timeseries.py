"""DeepAR's training batches, from gluonts' loader, from its transformations on workers, and native.

Each loader draws other windows, so the check is that every window delivered is one of the dataset.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from .. import by_hand, series_on_disk
from ..contenders.batchkit import persistent
from ..fresh import Fresh
from ..race import Contender, Pace, Result, _run, touch
from ..report import Report
from ..same_data import DifferentData
from ..workloads import Sample, Workload
from . import Options

PAST, FUTURE = 768, 48
# Enough for a whole pass over the series, which also fills gluonts' cache.
CHECKED_BATCHES = 8

Batches = Generator[Any, None, None]


def hourly(_: int) -> list[Sample]:
    """Shaped like the hourly series of the M4 competition."""
    rng = np.random.default_rng(0)
    return [
        {
            "start": "2031-01-01 00:00",
            "target": rng.random(700 if item < 169 else 960, np.float32),
            "feat_static_cat": [item],
        }
        for item in range(414)
    ]


DEEPAR = Workload(
    "DeepAR",
    f"64 windows, past {PAST}, future {FUTURE}, 5 time features; 414 series of 700 or 960 points",
    hourly,
    batch_size=64,
    steps=0,
)


def _deepar(records: Sequence[Sample], batch_size: int) -> tuple[Any, Any, Any]:
    from gluonts.dataset.common import ListDataset
    from gluonts.torch import DeepAREstimator

    estimator = DeepAREstimator(
        "h", FUTURE, batch_size=batch_size, num_feat_static_cat=1, cardinality=[len(records)]
    )
    return estimator, estimator.create_lightning_module(), ListDataset(records, "h")


def gluonts_loader(records: Sequence[Sample], batch_size: int, cache_data: bool) -> Batches:
    import torch
    from gluonts.itertools import Cached

    # With more threads, torch.tensor's copy is several times slower whenever a core is busy.
    torch.set_num_threads(1)
    estimator, module, dataset = _deepar(records, batch_size)
    data = estimator.create_transformation().apply(dataset)
    loader = estimator.create_training_data_loader(Cached(data) if cache_data else data, module)
    yield from by_hand.epochs(loader)


def transformed(records: Sequence[Sample], batch_size: int, **settings: Any) -> Batches:
    from gluonts.torch.model.deepar.estimator import TRAINING_INPUT_NAMES
    from gluonts.transform import SelectFields

    import batchkit as bk

    estimator, module, dataset = _deepar(records, batch_size)
    chain = estimator.create_transformation()
    chain += estimator._create_instance_splitter(module, "training")
    chain += SelectFields(TRAINING_INPUT_NAMES)
    with bk.Loader(
        dataset,
        batch_size,
        transform=bk.integrations.gluonts.Transform(chain),
        batches_per_epoch=estimator.num_batches_per_epoch,
        backend="torch",
        **persistent(settings),
    ) as loader:
        yield from by_hand.epochs(loader)


def _windows(records: Sequence[Sample], **options: Any) -> Any:
    from batchkit.timeseries import Series, Windows

    return Windows(Series.from_records(records, "h"), PAST, FUTURE, min_past=0, **options)


def native(records: Sequence[Sample], batch_size: int, **settings: Any) -> Batches:
    import batchkit as bk

    with bk.Loader(
        _windows(records),
        batch_size,
        shuffle=True,
        drop_last=True,
        fields={"past_is_pad": bk.Drop()},
        backend="torch",
        **persistent(settings),
    ) as loader:
        yield from by_hand.epochs(loader)


def by_series(records: Sequence[Sample], batch_size: int, **options: Any) -> Batches:
    import batchkit as bk

    windows = _windows(records, **options)
    sampler = windows.sampler(len(windows) // batch_size * batch_size)
    fields = {"past_is_pad": bk.Drop()}
    with bk.Loader(windows, batch_size, sampler=sampler, fields=fields, backend="torch") as loader:
        yield from by_hand.epochs(loader)


def neuralforecast(records: Sequence[Sample], batch_size: int) -> Batches:
    """What its models do in `training_step` before they run the network.

    It is quickest at its default of 1,024 windows from 32 series, so those are handed out in parts.
    """
    import pandas as pd
    import torch
    from neuralforecast.models import MLP
    from neuralforecast.tsdataset import TimeSeriesDataModule, TimeSeriesDataset

    torch.set_num_threads(1)
    targets = {item: pd.Series(record["target"]) for item, record in enumerate(records)}
    frame = pd.concat(targets, names=["unique_id", "ds"]).reset_index(name="y")
    model = MLP(FUTURE, PAST, hidden_size=1, scaler_type="standard", start_padding_enabled=True)
    model.val_size = model.test_size = 0
    data = TimeSeriesDataModule(TimeSeriesDataset.from_df(frame)[0], batch_size=model.batch_size)
    for batch in by_hand.epochs(data.train_dataloader()):
        every, static, static_cols, usable, _, columns = model._create_windows(batch, "train")
        drawn = torch.randperm(len(usable))[: model.windows_batch_size]
        windows = model._sample_windows(every, static, static_cols, columns, drawn, usable)
        parts = model._parse_windows(batch, model._normalization(windows, batch["y_idx"]))[:4]
        names = "past_target", "past_observed_values", "future_target", "future_observed_values"
        for first in range(0, len(drawn) - batch_size + 1, batch_size):
            yield {name: part[first : first + batch_size] for name, part in zip(names, parts)}


def check(
    batches: Iterable[Mapping[str, Any]], records: Sequence[Sample], size: int, **options: Any
) -> None:
    """Require full batches of the dataset's windows, equal in fields, dtypes, shapes and values."""
    windows = _windows(records, **options)
    firsts = np.cumsum([0, *(len(record["target"]) - FUTURE + 1 for record in records)])
    for batch in batches:
        found = {name: np.asarray(value) for name, value in batch.items()}
        # The age feature is log10(2 + t), and the category is the number of the series.
        points = np.rint(10.0 ** found["future_time_feat"][:, 0, -1] - 2).astype(np.int64)
        rows = firsts[found["feat_static_cat"][:, 0]] + points
        wanted = by_hand.stack([windows[row] for row in rows])
        del wanted["past_is_pad"]
        if len(rows) != size or found.keys() != wanted.keys():
            raise DifferentData(f"a batch has {len(rows)} windows and the fields {list(found)}")
        for name, array in wanted.items():
            if found[name].dtype != array.dtype or not np.array_equal(found[name], array):
                raise DifferentData(f"{name} is not that of the dataset's windows")


def _checked(
    start: Callable[..., Batches], records: Sequence[Sample], batch_size: int, **settings: Any
) -> Batches:
    with closing(start(records, batch_size, **settings)) as batches:
        check(islice(batches, CHECKED_BATCHES), records, batch_size, scale=settings.get("scale"))
        yield from batches


def _race(contenders: Sequence[Contender], pace: Pace) -> list[Result]:
    with ExitStack() as stack:
        runs = [
            stack.enter_context(closing(Fresh(each.name, _run, each, DEEPAR, pace, touch)))
            for each in contenders
        ]
        for run in runs:
            next(run)
        memory = [next(run)[1] for run in runs]
        rounds = [[next(run) for run in runs] for _ in range(pace.rounds)]
    return [
        Result(contender, list(own), megabytes)
        for contender, own, megabytes in zip(contenders, zip(*rounds), memory)
    ]


def _contender(name: str, start: Callable[..., Batches], **settings: Any) -> Contender:
    needs = ("batchkit", "pandas", "torch")
    if start not in (native, by_series):
        needs += ("lightning", "gluonts.torch")
    ahead = 2 * settings.get("num_workers", 0)
    return Contender(name, partial(_checked, start), settings, needs, ahead)


CONTENDERS = [
    _contender("batchkit Windows, inline", native),
    _contender("batchkit Windows, 2 workers", native, num_workers=2),
    _contender("batchkit Windows, scaled and by series", by_series, scale="mean"),
    _contender("batchkit Transform, 2 workers", transformed, num_workers=2),
    _contender("gluonts, cached", gluonts_loader, cache_data=True),
    _contender("gluonts, uncached", gluonts_loader, cache_data=False),
]
TARGETS_ALONE = [
    Contender(
        "batchkit Windows, inline",
        by_series,
        {"scale": "standard", "time_features": False},
        ("batchkit", "pandas", "torch"),
    ),
    Contender("neuralforecast", neuralforecast, needs=("neuralforecast",)),
]


def run(report: Report, options: Options) -> None:
    report.text("## Time series")
    if not all(contender.installed() for contender in CONTENDERS):
        report.text("This section needs gluonts, lightning and torch.")
        return
    report.text(
        "Every loader delivers torch tensors. Each draws other windows, and those of its first "
        "batches equal the dataset's, field by field. Transform runs DeepAR's own transformations, "
        "with no cache. Ratios are to gluonts with its cache on."
    )
    # Longer, so that a round holds many of the slowest loader's batches.
    results = _race(CONTENDERS, replace(options.pace, seconds=3 * options.pace.seconds))
    inline, _, scaled, on_workers, cached, uncached = results
    report.text(f"### {DEEPAR.name}: {DEEPAR.about}")
    report.results(results, baseline=cached)
    report.at_least("DeepAR batches: Windows, inline / gluonts, cached", 30, inline, cached)
    what = "DeepAR batches: Transform, 2 workers / gluonts, uncached"
    report.at_least(what, 1.5, on_workers, uncached)
    report.at_least("DeepAR batches: scaled and by series / plain Windows", 0.7, scaled, inline)
    report.at_least("DeepAR batches: scaled and by series / gluonts, cached", 30, scaled, cached)

    report.text("### The same series: standardised targets and their masks, drawn by series")
    if all(contender.installed() for contender in TARGETS_ALONE):
        results = _race(TARGETS_ALONE, replace(options.pace, seconds=3 * options.pace.seconds))
        report.results(results, baseline=results[1])
    else:
        report.text("This comparison needs neuralforecast.")
    series_on_disk.run(report, files=1 if options.quick else 20)
