from contextlib import closing
from itertools import islice

import pytest

from benchmarks.same_data import DifferentData
from benchmarks.sections import timeseries

pytestmark = [
    pytest.mark.main_env,
    pytest.mark.gluonts,
    pytest.mark.usefixtures("one_torch_thread"),
]

RECORDS = timeseries.hourly(0)[165:175]
RECORDS = [record | {"feat_static_cat": [item]} for item, record in enumerate(RECORDS)]


@pytest.mark.parametrize(
    ("start", "settings"),
    [
        (timeseries.native, {}),
        (timeseries.by_series, {"scale": "mean"}),
        (timeseries.transformed, {}),
        (timeseries.gluonts_loader, {"cache_data": True}),
        (timeseries.gluonts_loader, {"cache_data": False}),
    ],
)
def test_every_contender_passes_the_check(start, settings):
    with closing(start(RECORDS, 4, **settings)) as batches:
        found = list(islice(batches, 5))
    timeseries.check(found, RECORDS, 4, scale=settings.get("scale"))
    assert [batch["past_time_feat"].shape for batch in found] == [(4, 768, 5)] * 5


@pytest.mark.parametrize(
    "spoil",
    [
        lambda batch: batch | {"future_target": batch["future_target"] + 1},
        lambda batch: batch | {"past_target": batch["past_target"].double()},
        lambda batch: {name: value[1:] for name, value in batch.items()},
        lambda batch: {name: value for name, value in batch.items() if name != "past_time_feat"},
    ],
    ids=["other values", "other dtype", "lost row", "lost field"],
)
def test_the_check_rejects_a_spoiled_batch(spoil):
    with closing(timeseries.native(RECORDS, 4)) as batches, pytest.raises(DifferentData):
        timeseries.check([spoil(next(batches))], RECORDS, 4)
