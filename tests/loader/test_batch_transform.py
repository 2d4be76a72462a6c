"""``batch_transform``, and other user code that sees a whole batch."""

import random
import time

import numpy as np
import pytest

import batchkit as bk
from batchkit.transforms import Filter, Map, Select
from tests.support import Rows, Stream, everything, plain

ROWS = [{"x": np.full(3, i, np.float32), "ids": [1] * (i % 3 + 1)} for i in range(70)]
SOURCES = {
    "list": (ROWS, None),
    "columns": ({"x": np.stack([r["x"] for r in ROWS]), "ids": [r["ids"] for r in ROWS]}, None),
    "columns and an op": ({"x": np.zeros((70, 3)), "ids": [[1]] * 70}, Select("x", "ids")),
    "filter": (ROWS, Filter(lambda row: row["x"][0] % 4)),
    "stream": (Stream(ROWS), None),
}


def mixup(batch):
    assert type(batch["x"]) is np.ndarray and batch["mask"].shape == batch["ids"].shape
    batch["x"] += bk.rng().random() + random.random()
    return {**batch, "rows": batch.indices * batch.valid, "flipped": batch["x"][::-1]}


def make(kind, **more):
    source, transform = SOURCES[kind]
    fields = {"ids": bk.Pad(mask="mask")}
    return bk.Loader(
        source, 16, transform=transform, fields=fields, batch_transform=mixup, pad_last=True, **more
    )


@pytest.mark.parametrize("kind", SOURCES)
def test_it_gets_the_collated_batch_and_draws_alike_with_workers_and_in_a_replay(kind):
    with (
        make(kind, index_field="row") as inline,
        make(kind, index_field="row", num_workers=2) as two,
    ):
        batches = list(inline)
        assert list(map(everything, two)) == list(map(everything, batches))
        assert everything(inline.replay(0, 2)) == everything(batches[2])
        for batch in batches:
            assert (batch["rows"] == batch.indices * batch.valid).all()
            assert (batch["flipped"] == batch["x"][::-1]).all()
        draws = {round(float(b["x"][0, 0] % 1), 4) for b in [*batches, *inline]}
    assert len(draws) == 2 * len(batches)
    assert ROWS[1]["x"].tolist() == [1, 1, 1]


def test_its_result_becomes_the_backends_tensors_and_shares_no_memory(backend, workers):
    table = np.arange(4, dtype=np.float32)

    def twice(batch):
        return batch[0], batch[0], table

    with bk.Loader([(1.5,)] * 4, 4, batch_transform=twice, backend=backend, **workers) as loader:
        (batch,) = loader
    assert plain(batch) == [[1.5] * 4, [1.5] * 4, [0, 1, 2, 3]] and batch.step == 0
    assert all(map(bk.backends.get_backend().owns, batch)) == (backend == "numpy")
    if backend == "numpy":
        assert not np.shares_memory(batch[0], batch[1]) and not np.shares_memory(batch[2], table)


def test_it_follows_collate_fn():
    loader = bk.Loader(range(4), 2, collate_fn=np.array, batch_transform=lambda batch: -batch)
    assert plain(list(loader)) == [[0, -1], [-2, -3]]


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda batch: 1 / 0, "ZeroDivisionError"), (lambda batch: None, "Return the batch")],
)
def test_its_error_names_the_rows_and_is_never_skipped(function, message, workers):
    with bk.Loader(Rows(4), 2, batch_transform=function, max_errors=9, **workers) as loader:
        with pytest.raises(bk.SampleError, match="batch_transform failed on rows 0, 1") as error:
            list(loader)
        assert message in str(error.value)


def test_it_must_be_a_function():
    with pytest.raises(TypeError, match="batch_transform must be a function"):
        bk.Loader(Rows(4), batch_transform=3)


def quick(value):
    return value


def slow(value):
    time.sleep(0.01)
    return value


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"transform": Map(quick) + slow + quick}, "Map(slow), number 2 of 3"),
        ({"transform": Filter(slow) + quick}, "Filter(slow), number 1 of 2"),
        ({"transform": slow, "batch_transform": quick}, "Map(slow), number 1 of 2"),
        ({"transform": Filter(quick), "batch_transform": slow}, "batch_transform, number 2 of 2"),
    ],
)
def test_stats_name_the_slowest_transform_of_a_chain(options, named, workers):
    with bk.Loader(Rows(12), 2, **options, **workers) as loader:
        list(loader)
        assert f"Slowest transform: {named}" in repr(loader.stats())
