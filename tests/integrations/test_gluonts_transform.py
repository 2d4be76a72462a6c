import json
import threading

import numpy as np
import pandas as pd
import pytest
from gluonts import itertools as tools
from gluonts import transform as gt
from gluonts.dataset import DatasetCollection
from gluonts.dataset.split import split
from gluonts.env import env

import batchkit as bk
from batchkit.integrations.gluonts import Transform
from tests.support import Rows, everything, run_python


def series(lengths):
    """Row i counts up from 10,000 i, so that a value tells its row."""
    start = pd.Period("2020-01-01", "h")
    return [
        {"start": start, "target": 10_000.0 * row + np.arange(length)}
        for row, length in enumerate(lengths)
    ]


def windows(num_instances=1.0):
    sampler = gt.ExpectedNumInstanceSampler(num_instances=num_instances, min_future=2)
    splitter = gt.InstanceSplitter("target", "is_pad", "start", "forecast_start", sampler, 4, 2)
    return splitter + gt.SelectFields(["past_target", "future_target"])


def rows_of(values):
    return (np.asarray(values)[:, 0] // 10_000).astype(int).tolist()


def all_rows(batches):
    return [row for batch in batches for row in batch.indices.tolist()]


class Sized:
    def __init__(self, entries):
        self.entries = entries

    def __len__(self):
        return len(self.entries)

    def __iter__(self):
        return iter(self.entries)


class Backwards(gt.Transformation):
    def __call__(self, data_it, is_train):
        for entry in reversed(list(data_it)):
            yield {**entry, "future_target": entry["future_target"] + 0}


class Scaled(gt.Transformation):
    def __call__(self, data_it, is_train):
        for entry in data_it:
            yield {key: value * 1 for key, value in entry.items()}


class Counting(gt.MapTransformation):
    seen = 0

    def map_transform(self, data, is_train):
        self.seen += 1
        return {"seen": self.seen, "is_train": is_train}


@pytest.mark.parametrize("last", [gt.Identity(), Backwards(), Scaled()])
def test_indices_name_the_series_of_each_window(last):
    batches = list(bk.Loader(series([50] * 70), 16, transform=Transform(windows(2) + last)))
    assert len(all_rows(batches)) > 100
    for batch in batches:
        assert list(batch) == ["past_target", "future_target"]
        assert batch.indices.tolist() == rows_of(batch["future_target"])


@pytest.mark.parametrize("kind", [list, Sized])
def test_windows_are_the_same_at_any_worker_count_and_after_a_resume(kind):
    def loader(**options):
        data = kind(series([30, 90] * 40))
        options = {"shuffle_window": 20, "batches_per_epoch": 14, **options}
        return bk.Loader(data, 8, transform=Transform(windows()), **options)

    inline = loader()
    expected = [everything(batch) for _ in range(2) for batch in inline]
    with loader(num_workers=2) as first:
        batches = iter(first)
        got = [everything(next(batches)) for _ in range(5)]
        state = json.loads(json.dumps(first.state_dict()))
    resumed = loader()
    resumed.load_state_dict(state)
    assert got + [everything(batch) for _ in range(2) for batch in resumed] == expected
    assert everything(inline.replay(1, 3)) == expected[17]
    assert [everything(batch) for batch in loader(seed=1)] != expected[:14]


@pytest.mark.parametrize(
    ("kind", "lengths"),
    [
        (list, [100] * 20 + [1900] * 20),
        (list, [100] * 1000 + [1900] * 1000),
        (list, [100, 1900] * 1024),
        (Sized, [100] * 1200 + [1900] * 1200),
        (lambda data: tools.Filter(bool, data), [100] * 100 + [1900] * 100),
    ],
)
def test_short_and_long_series_get_as_many_windows_as_in_gluonts(kind, lengths):
    data, long = series(lengths), np.array(lengths) > 100
    cycles = 12_000 // len(data)

    def per_series(rows):
        return np.bincount(long[rows]) / (cycles * len(data) / 2)

    np.random.seed(0)
    own = windows()
    list(own(iter(data * 3), True))  # Its running mean settles.
    theirs = rows_of([window["future_target"] for window in own(iter(data * cycles), True)])
    loader = bk.Loader(kind(data), 256, transform=Transform(windows()))
    ours = [row for _ in range(cycles) for row in all_rows(loader)]
    assert per_series(ours) == pytest.approx(per_series(theirs), rel=0.15)
    assert per_series(ours) == pytest.approx([0.1, 1.9], rel=0.15)


class Queue:
    def __init__(self, entries):
        self.entries = iter(entries)

    def __iter__(self):
        yield from self.entries


WRAPPERS = {
    "none": lambda data: data,
    "transformed": gt.Identity().apply,
    "map": lambda data: tools.Map(dict, data),
    "chain": lambda data: tools.Chain([[], data]),
    "collection": lambda data: DatasetCollection([data]),
    "training": lambda data: split(data, offset=-1)[0],
    "test": lambda data: split(data, offset=-1)[1].generate_instances(1).input,
}


@pytest.mark.parametrize("once", [iter, Queue])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_priming_takes_no_row_from_a_stream_that_can_be_read_once(wrap, once):
    data = once(series([100, 1900] * 100))
    rows = np.array(all_rows(bk.Loader(wrap(data), 256, transform=Transform(windows(20)))))
    assert set(rows[rows % 2 == 1]) == set(range(1, 200, 2))
    assert np.mean(rows % 2 == 0) == pytest.approx(0.05, abs=0.015)


def test_sampler_is_primed_on_what_earlier_steps_give():
    def lengthen(entry):
        return {**entry, "target": np.tile(entry["target"], 10)}

    loader = bk.Loader(series([20] * 300), 64, transform=lengthen + Transform(windows()))
    assert len(all_rows(loader)) == pytest.approx(300, rel=0.15)


@pytest.mark.parametrize("is_train", [True, False])
def test_each_block_goes_through_a_fresh_copy_as_one_iterator(is_train):
    counting = Counting()
    [batch] = bk.Loader(series([1] * 40), 40, transform=Transform(counting, is_train))
    assert batch["seen"].tolist() == [*range(1, 33), *range(1, 9)]
    assert batch["is_train"].tolist() == [is_train] * 40
    assert counting.seen == 0


def test_neither_the_dataset_nor_the_sampler_is_changed():
    def zero(entry):
        entry["target"][:] = 0
        return entry

    data, chain = series([10, 300_000]), windows(50)
    list(bk.Loader(data, 8, transform=Transform(gt.AdhocTransform(zero) + chain)))
    assert [entry["target"][-1] for entry in data] == [9, 309_999]
    assert chain.transformations[0].instance_sampler.n == 0


def test_drawing_nothing_for_a_while_is_no_error():
    with env._let(max_idle_transforms=2):
        rare = windows(0.05)
    loader = bk.Loader(series([50] * 40), 4, transform=Transform(rare), batches_per_epoch=5)
    assert len(all_rows(loader)) == 20


def test_pass_over_one_series_that_draws_nothing_is_empty_and_no_error():
    loader = bk.Loader(series([50]), 99, transform=Transform(windows()))
    counts = set()
    for epoch in range(30):
        loader.set_epoch(epoch)
        counts.add(len(list(loader)))
    assert counts == {0, 1}
    cycled = bk.Loader(series([50]), 8, transform=Transform(windows(0.004)), batches_per_epoch=1)
    assert all_rows(cycled) == [0] * 8


def test_series_that_are_all_too_short_are_an_error_and_no_endless_wait():
    loader = bk.Loader(series([1] * 40), transform=Transform(windows()), batches_per_epoch=1)
    with pytest.raises(bk.SourceError, match=r"InstanceSplitter \+ SelectFields\) left no sample"):
        list(loader)


def test_it_joins_with_other_transforms_on_both_sides():
    def add_one(window):
        window["future_target"] += 1
        return window

    odd = bk.transforms.Filter(lambda entry: entry["target"][0] % 20_000)
    [batch] = bk.Loader(series([3] * 6), 999, transform=odd + Transform(windows(50)) + add_one)
    assert batch.indices.tolist() == [1, 1, 3, 3, 5, 5]
    assert (batch["future_target"] % 10_000).tolist() == [[1, 2], [2, 3]] * 3


def test_it_works_in_cached():
    def cache():
        return bk.sources.Cached(series([100] * 256 + [1900] * 256), Transform(windows(5)))

    cached = cache()
    [batch] = bk.Loader(cached, len(cached))
    rows = cached.locate(batch.indices)
    assert rows.tolist() == rows_of(batch["future_target"])
    assert np.mean(rows < 256) == pytest.approx(0.05, abs=0.02)
    assert np.array_equal(cache()[7]["past_target"], cached[7]["past_target"])


def test_error_names_the_row_and_max_errors_skips_that_row_alone():
    data = series([3] * 40)
    del data[35]["start"]
    transform = Transform(windows(50) + Backwards())
    with pytest.raises(bk.SampleError, match="on row 35 failed: KeyError: 'start'") as caught:
        list(bk.Loader(data, 4, transform=transform))
    assert caught.value.index == 35
    with pytest.raises(bk.SampleError, match="on row 35 failed"):
        bk.sources.Cached(data, transform)
    loader = bk.Loader(data, 4, transform=transform, max_errors=1)
    assert all_rows(loader) == [row for row in range(40) for _ in range(2) if row != 35]
    assert loader.skipped == [35]


def test_row_that_cannot_be_read_is_reported_by_the_pass_and_not_by_priming():
    data = series([3] * 4)
    loader = bk.Loader(Rows(5, data.__getitem__), 2, transform=Transform(windows(50)))
    with pytest.raises(bk.SampleError, match="reading row 4"):
        list(loader)


def test_rng_belongs_to_the_row_inside_a_transformation():
    def draw(entry):
        return {"x": bk.rng().random()}

    [ours] = bk.Loader(series([1] * 40), 40, transform=Transform(gt.AdhocTransform(draw)))
    [plain] = bk.Loader(series([1] * 40), 40, transform=draw)
    assert ours["x"].tolist() == plain["x"].tolist()


def test_what_cannot_be_run_is_refused_at_once():
    with pytest.raises(TypeError, match="takes a gluonts Transformation"):
        Transform(lambda entry: entry)
    locked = Counting()
    locked.lock = threading.Lock()
    with pytest.raises(TypeError, match="Counting cannot be copied"):
        Transform(locked)


def test_missing_gluonts_says_what_to_install():
    done = run_python("""
        import sys
        sys.modules["gluonts"] = None
        import batchkit as bk
        ours = bk.integrations.gluonts
        for call in (ours.Transform, ours.use_batchkit,
                     lambda data: ours.TrainDataLoader(data, batch_size=1)):
            try:
                call([])
            except bk.BatchkitError as error:
                print(error)
    """)
    assert done.stdout.count("To install it: pip install gluonts") == 3
