"""Workers see what an inline loader would see, and start again only when they must."""

import functools
import random
import tracemalloc
import types
import warnings

import numpy as np
import pytest

import batchkit as bk
from batchkit._workers._look import Look
from tests.support import Rows, plain

FORKED = {"num_workers": 2, "pool": bk.Processes("fork")}
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")
SHIFT = STEP = 0
config = types.ModuleType("config")
config.SIZE = 1


class Dataset:
    factor = 1

    def __init__(self):
        self.mosaic = True
        self.order = list(range(8))
        self.labels = np.zeros(8, "i8")
        self.options = {"crop": types.SimpleNamespace(size=1)}
        self.augment = None

    def __len__(self):
        return 8

    @property
    def step(self):
        return STEP

    def __getitem__(self, row):
        parts = self.mosaic, self.order[row], self.labels[row], self.options["crop"].size, self.step
        return [
            *parts,
            config.SIZE,
            self.factor,
            (self.augment or abs)(row),
            SHIFT,
            len(self.options),
        ]


CHANGES = {
    "a flag": lambda data, patch: setattr(data, "mosaic", False),
    "a list in place": lambda data, patch: data.order.reverse(),
    "an array in place": lambda data, patch: data.labels.put(5, 1),
    "a nested object": lambda data, patch: setattr(data.options["crop"], "size", 2),
    "a new key": lambda data, patch: data.options.update(flip=True),
    "None to a function": lambda data, patch: setattr(data, "augment", lambda row: -row),
    "the class": lambda data, patch: patch.setattr(Dataset, "factor", 3),
    "a global": lambda data, patch: patch.setitem(globals(), "SHIFT", 4),
    "a global in a property": lambda data, patch: patch.setitem(globals(), "STEP", 4),
    "a module's attribute": lambda data, patch: patch.setattr(config, "SIZE", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_pass_sees_a_change_through_wrappers(change, monkeypatch):
    data = Dataset()
    source = bk.sources.Subset(bk.sources.Concat([data]), range(8))
    with bk.Loader(source, 2, **FORKED) as loader:
        before = plain(list(loader))
        CHANGES[change](data, monkeypatch)
        assert before != plain(list(loader)) == plain(list(bk.Loader(source, 2)))


@pytest.mark.parametrize("pool", [FORKED["pool"], bk.Processes("spawn"), bk.Threads()], ids=repr)
def test_batches_that_were_made_ahead_for_the_next_epoch_are_made_again(pool):
    scale = types.SimpleNamespace(by=1)
    options = {"transform": lambda row: row * scale.by, "batches_per_epoch": 3}
    with bk.Loader(range(1, 99), num_workers=2, pool=pool, **options) as loader:
        assert plain(list(loader)) == [[1], [2], [3]]
        scale.by = 10
        assert plain(list(loader)) == [[40], [50], [60]]


class Caching:
    def __init__(self):
        self.seen, self.slots, self.file, self.reads, self.epoch = {}, [None] * 99, None, 0, 0

    def __len__(self):
        return 99

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        self.file = self.file or object()
        self.reads += 1
        self.slots[row] = self.seen.setdefault(row, row)
        return row + self.epoch


def test_a_cache_that_fills_and_a_new_epoch_restart_no_worker():
    source = Caching()
    with bk.Loader(source, 9, **FORKED) as loader:
        list(loader)
        pids = loader.worker_pids
        for epoch in (1, 2, 3):
            source[epoch], loader.replay(0, epoch), loader.state_dict()
            if epoch == 2:
                source.set_epoch(epoch)
            assert np.concatenate(list(loader)).tolist() == list(range(epoch, 99 + epoch))
            assert loader.worker_pids == pids


def test_a_change_is_seen_in_a_source_that_also_takes_the_epoch():
    source = Caching()
    source.shift = 0
    with bk.Loader(source, 99, transform=lambda row: row + source.shift, **FORKED) as loader:
        list(loader)
        source.shift = 100
        assert next(iter(loader))[0] == 101


def test_a_look_at_ten_million_rows_is_small_and_sees_them_shuffled():
    rows = [{"x": row} for row in range(7)] * 1_500_000
    tracemalloc.start()
    first = Look({"source": rows})
    assert tracemalloc.get_traced_memory()[1] < 200_000
    tracemalloc.stop()
    assert not Look({"source": rows}).changes(first)
    rows.reverse()
    assert "source" in Look({"source": rows}).changes(first)


def test_a_look_sees_an_object_that_has_the_id_of_the_one_that_it_replaces():
    data = Dataset()
    data.augment = lambda row: row
    first = Look({"source": data})
    data.augment = None
    data.augment = lambda row: -row
    assert Look({"source": data}).changes(first) == {"source.augment"}


@pytest.mark.parametrize(
    ("code", "is_change"),
    [
        ("frame['n'].mean(), frame.describe(), frame.loc['b'], frame.index.is_unique", False),
        ("frame.loc['a', 'n'] = 5", True),
        ("frame.loc['a', 'kind'] = 'y'", True),
        ("frame.loc['a', 'count'] = None", True),
        ("frame.columns = list('xyz')", True),
    ],
)
def test_a_look_tells_changing_a_frame_from_reading_it(code, is_change):
    import pandas as pd

    columns = {"n": [1, 2], "kind": pd.Categorical(["x", "y"]), "count": pd.array([1, 2])}
    frame = pd.DataFrame(columns, index=["a", "b"])
    first = Look({"source": frame})
    exec(code, {"frame": frame})
    assert bool(Look({"source": frame}).changes(first)) == is_change


def test_a_look_runs_no_code_of_what_it_looks_at():
    touched = []

    class Touchy(list):
        __getattribute__ = __len__ = __iter__ = __eq__ = lambda *args: touched.append(args)

    Look({"source": Touchy([Touchy()])})
    assert not touched


def test_a_lost_template_warns_if_the_source_has_changed_in_mid_pass(caplog):
    import psutil

    rows = list(range(999))
    with bk.Loader(rows, **FORKED) as loader:
        batches = iter(loader)
        next(batches), rows.reverse()
        psutil.Process(loader.worker_pids[0]).parent().kill()
        list(batches)
    assert "source has changed since it started" in caplog.text


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, row):
        return self.generator.random()


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_held_generator_gets_one_warning_that_names_it(make):
    with pytest.warns(UserWarning, match=r"(?s)transform.*\.generator: .*bk\.rng\(\)") as caught:
        list(bk.Loader(range(16), transform=Noise(make(0)), **FORKED))
    assert len([one for one in caught if one.category is UserWarning]) == 1


class SeededOnce(Noise):
    def reset(self):
        self.generator.seed(0)


class SeededForEachEpoch(Rows):
    generator = None

    def set_epoch(self, epoch):
        self.generator = random.Random(epoch)

    def __getitem__(self, row):
        return self.generator.random()


class Library:
    """Draws as often as its row says, so that no two workers come to one state."""

    def __call__(self, row):
        return self.generator.sample(range(99), row)[:0]

    __module__ = __call__.__module__ = "numpy"


@pytest.mark.parametrize("case", ["once", "for each epoch", "another generator"])
def test_a_generator_that_is_seeded_but_not_for_each_row_gets_the_warning(case):
    library = Library()
    library.generator = random.Random(0)
    source, transform = {
        "once": (range(16), SeededOnce(random.Random(0))),
        "for each epoch": (SeededForEachEpoch(16), None),
        "another generator": (range(16), lambda row: random.seed(row) or len(library(row))),
    }[case]
    with pytest.warns(UserWarning, match=r"\.generator: each worker draws"):
        list(bk.Loader(source, 4, transform=transform, **FORKED))


def replaced(noise, row):
    noise.generator = random.Random(int(bk.rng().integers(2**32)))
    return noise(row)


def seeded(noise, row):
    noise.generator.seed(int(bk.rng().integers(2**32)))
    return noise(row)


@pytest.mark.parametrize("how", ["replaced", "seeded", "by init", "unused", "global"])
def test_a_generator_that_does_no_harm_gets_no_warning(how):
    noise = Noise(np.random.mtrand._rand if how == "global" else random.Random(9))
    transform = {
        "replaced": functools.partial(replaced, noise),
        "seeded": functools.partial(seeded, noise),
        "unused": lambda row: noise and bk.rng().random(),
    }.get(how, noise)
    pool = bk.Processes("fork", noise.generator.seed if how == "by init" else None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        draws = list(bk.Loader(Rows(16), transform=transform, num_workers=2, pool=pool))
    assert len(np.unique(draws)) == 16
