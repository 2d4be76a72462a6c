"""Each pass sees the program as it is then, and workers start again only when they must."""

import os
import types

import numpy as np
import psutil
import pytest

import batchkit as bk
from tests.support import plain, run_python

FORKED = {"num_workers": 2, "pool": bk.Processes("fork")}
FRESH = {"num_workers": 1, "pool": bk.Processes("spawn")}
POOLS = [FORKED["pool"], FRESH["pool"], bk.Threads()]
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
        self.rows = [{"y": 0} for _ in range(5000)]
        self.large = np.zeros(300_000)

    def __len__(self):
        return 8

    @property
    def step(self):
        return STEP

    def method(self):
        return 0

    def __getitem__(self, row):
        parts = self.mosaic, self.order[row], self.labels[row], self.options["crop"].size, self.step
        return [
            *parts,
            config.SIZE,
            self.factor,
            (self.augment or abs)(row),
            SHIFT,
            len(self.options),
            self.rows[4321]["y"],
            int(self.large[77]),
            self.method(),
        ]


CHANGES = {
    "a flag": lambda data, patch: setattr(data, "mosaic", False),
    "a list in place": lambda data, patch: data.order.reverse(),
    "an array in place": lambda data, patch: data.labels.put(5, 1),
    "a nested object": lambda data, patch: setattr(data.options["crop"], "size", 2),
    "a row of many": lambda data, patch: data.rows[4321].update(y=1),
    "a cell of many": lambda data, patch: data.large.put(77, 1),
    "a method": lambda data, patch: patch.setattr(Dataset, "method", lambda self: 1),
    "a new key": lambda data, patch: data.options.update(flip=True),
    "None to a function": lambda data, patch: setattr(data, "augment", lambda row: -row),
    "the class": lambda data, patch: patch.setattr(Dataset, "factor", 3),
    "a global": lambda data, patch: patch.setitem(globals(), "SHIFT", 4),
    "a global in a property": lambda data, patch: patch.setitem(globals(), "STEP", 4),
    "a module's attribute": lambda data, patch: patch.setattr(config, "SIZE", 2),
}


@pytest.mark.parametrize("workers", [FORKED, FRESH], ids=["forked", "fresh"])
def test_the_next_pass_sees_any_change_and_fresh_workers_stay(workers, monkeypatch):
    data = Dataset()
    source = bk.sources.Subset(bk.sources.Concat([data]), range(8))
    with bk.Loader(source, 2, **workers) as loader:
        before, pids = plain(list(loader)), loader.worker_pids
        for name, change in CHANGES.items():
            change(data, monkeypatch)
            after = plain(list(loader))
            assert before != after == plain(list(bk.Loader(source, 2))), name
            assert (loader.worker_pids == pids) == (workers is FRESH)
            before = after


@pytest.mark.parametrize("workers", [FORKED, FRESH], ids=["forked", "fresh"])
def test_the_next_pass_sees_the_environment_and_the_working_folder(workers, monkeypatch, tmp_path):
    def look(row):
        return f"{os.environ.get('STAGE')} {os.getcwd()}"

    with bk.Loader([0], transform=look, **workers) as loader:
        assert loader.peek() == [look(0)]
        monkeypatch.setenv("STAGE", "late"), monkeypatch.chdir(tmp_path)
        assert list(loader) == [[look(0)]]


@pytest.mark.parametrize("pool", [*POOLS, None], ids=repr)
def test_what_was_made_ahead_for_the_next_epoch_is_made_again(pool):
    scale = types.SimpleNamespace()
    times = bk.transforms.Map(lambda row: row * scale.by)
    sources = [
        (range(1, 999), {"transform": times}),
        (range(1, 999), {"transform": times, "sampler": range(998)}),
        (range(1, 999), {"transform": times + bk.transforms.Filter(bool)}),
        *[(bk.sources.Streams([range(1, 999)]), {"transform": times})] * bool(pool),
    ]
    for source, options in sources:
        scale.by = 1
        workers = {"num_workers": 1, "pool": pool} if pool else {}
        with bk.Loader(source, batches_per_epoch=3, **options, **workers) as loader:
            assert plain(list(loader)) == [[1], [2], [3]]
            scale.by = 10
            assert plain(list(loader)) == [[40], [50], [60]], options


@pytest.mark.parametrize("pool", [FORKED["pool"], bk.Threads()], ids=["forked", "threads"])
def test_a_streams_rows_that_were_transformed_ahead_are_transformed_again_and_once(pool):
    def add(sample):
        sample["x"] += step
        return sample

    step, rows = 1, ({"x": np.zeros(1, "i8")} for _ in range(9999))
    options = {"transform": add, "batches_per_epoch": 2, "num_workers": 2, "pool": pool}
    with bk.Loader(rows, 32, **options) as loader:
        assert {x for batch in loader for x in batch["x"].flat} == {1}
        step = 10
        assert {x for batch in loader for x in batch["x"].flat} == {10}


def test_auto_sees_a_change_too():
    rows = [0] * 4
    with bk.Loader(rows, 4, num_workers="auto", timeout=30) as loader:
        list(loader)
        rows[2] = 1
        assert plain(list(loader)) == [[0, 0, 1, 0]] and loader.worker_pids


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_workers_keep_what_their_first_pass_had(method):
    rows = [0, 0]
    with bk.Loader(rows, 2, num_workers=1, pool=bk.Processes(method, persistent=True)) as loader:
        list(loader)
        rows[0], pids = 1, loader.worker_pids
        assert plain(list(loader)) == [[0, 0]] and loader.worker_pids == pids
        loader.close()
        assert plain(list(loader)) == [[1, 0]]


def test_workers_are_kept_only_where_nothing_can_have_changed(tmp_path):
    class Mine(bk.sources.JsonLines):
        pass

    (path := tmp_path / "rows.jsonl").write_text('{"x": 1}\n' * 4)
    lines, select = bk.sources.JsonLines(path), bk.transforms.Select("x")

    def are_kept(source, **options):
        with bk.Loader(source, 2, num_workers=1, **options) as loader:
            list(loader)
            pids = loader.worker_pids
            list(loader)
            return loader.worker_pids == pids

    assert are_kept(bk.sources.Concat([lines, lines]), transform=select, fields={"x": bk.Stack()})
    assert are_kept(bk.sources.Subset(bk.sources.Cached([1, 2]), [0]))
    assert not are_kept(bk.sources.Concat([lines, [{"x": 1}]]))
    assert not are_kept(Mine(path))
    assert not are_kept(lines, transform=select + dict)
    assert not are_kept(lines, collate_fn=list)
    assert not are_kept(lines, fields={"x": list})


def test_a_stream_that_goes_on_in_the_next_epoch_is_not_read_again(tmp_path):
    def rows():
        with open(tmp_path / "opened", "a") as file:
            file.write("x")
        yield from range(9999)

    source = bk.sources.Streams([rows])
    with bk.Loader(source, batches_per_epoch=2, num_workers=1) as loader:
        list(loader)
        opened = (tmp_path / "opened").read_text()
        assert plain([*loader, *loader]) == [[2], [3], [4], [5]]
        assert (tmp_path / "opened").read_text() == opened


def test_a_fresh_worker_is_set_up_again_only_for_a_changed_pipeline(tmp_path):
    def init(number):
        with open(tmp_path / "set up", "a") as file:
            file.write("x")

    rows = [1, 2]
    source = bk.sources.Concat([rows, bk.sources.Cached([3])])
    with bk.Loader(source, 3, num_workers=1, pool=bk.Processes("spawn", init)) as loader:
        for first, times in [(1, 1), (1, 1), (7, 2), (8, 3), (8, 3)]:
            rows[0] = first
            assert plain(list(loader)) == [[first, 2, 3]]
            assert len((tmp_path / "set up").read_text()) == times
        psutil.Process(*loader.worker_pids).kill()
        assert plain(list(loader)) == [[8, 2, 3]]


class Connects:
    connection = None

    def __len__(self):
        return 4

    def __getitem__(self, row):
        if self.connection is None:
            self.connection = os.getpid(), (row for row in "not to be pickled")
        return self.connection[0] == os.getpid()


@pytest.mark.parametrize("workers", [FORKED, FRESH], ids=["forked", "fresh"])
def test_what_a_replay_opens_on_first_use_does_not_reach_later_workers(workers):
    with bk.Loader(Connects(), 4, **workers) as loader:
        list(loader), loader.replay(0, 0)
        assert plain(list(loader)) == [[True] * 4]


def test_a_pass_goes_on_without_its_template_only_if_it_can_have_the_same_rows():
    def interrupted(rows, **workers):
        with bk.Loader(rows, **workers) as loader:
            batches = iter(loader)
            next(batches), rows.reverse()
            psutil.Process(loader.worker_pids[0]).parent().kill()
            return np.concatenate(list(batches)).tolist()

    assert interrupted(list(range(999)), **FRESH) == list(range(1, 999))
    with pytest.raises(bk.WorkerError, match="forked from was ended"):
        interrupted(list(range(999)), **FORKED)


MODULES = {
    "project/__init__.py": "",
    "project/config.py": "SIZE = 1\nLATE = 1\nBY_NAME = 1",
    "project/data.py": """
import dataclasses, enum, functools, threading
from random import random
import batchkit as bk
from . import config

LOCK, UNSET, TABLE = threading.Lock(), object(), {"a": 1}
MIXED = {"lock": threading.Lock(), "value": 1}

class Options:
    def __init__(self, **values):
        self.values = values
    def __getattr__(self, name):
        return self.values[name]

OPTIONS = Options(size=1)

class Kind(enum.Enum):
    A = 1

@dataclasses.dataclass
class Row:
    values: list
    kind: Kind = Kind.A

class Registered:
    pass

bk.serde.register(Registered, "registered", lambda _: 0, lambda _: Registered())

def locked(function):
    lock = threading.Lock()
    @functools.wraps(function)
    def wrapper():
        with lock:
            return function()
    return wrapper

@locked
def wrapped():
    return WRAPPED

@functools.lru_cache(0)
def cached(given=UNSET):
    return CACHED + (given is UNSET)

@functools.singledispatch
def dispatched(value): ...

dispatched.register(int, lambda value: DISPATCHED)

def helper():
    return 1

WRAPPED = CACHED = DISPATCHED = 1

class Base:
    scale = 1
    def __len__(self):
        return 1
    @functools.cached_property
    def unused(self):
        return 1

class Data(Base):
    def __getitem__(self, row):
        from .config import LATE
        with LOCK:
            found = [config.SIZE, LATE, getattr(config, "BY_" + "name".upper()), TABLE["a"]]
        found += [MIXED["value"], self.scale, helper(), wrapped(), cached(), super().__len__()]
        return {"row": Row([*found, random(), dispatched(0), OPTIONS.size]), "own": Registered()}
""",
}


def test_fresh_workers_get_the_users_own_modules_as_the_program_has_them(tmp_path):
    (tmp_path / "project").mkdir()
    for name, text in MODULES.items():
        (tmp_path / name).write_text(text)
    run_python(f"""
        import importlib, sys, batchkit as bk
        sys.path.insert(0, {str(tmp_path)!r})
        from project import config, data

        config.SIZE = 2
        source = data.Data()
        options = dict(fields=dict(row=bk.Keep(), own=bk.Keep()), backend="numpy")
        fresh = bk.Loader(source, num_workers=1, pool=bk.Processes("spawn"), **options)
        inline, seen, pids = bk.Loader(source, **options), [], set()
        for change in [
            "", "config.LATE = 2", "config.BY_NAME = 2", "data.TABLE['a'] = 2",
            "data.MIXED['value'] = 2", "data.Base.scale = 2", "data.Data.scale = 3",
            "del data.Data.scale", "data.helper = lambda: 2", "data.WRAPPED = 2", "data.CACHED = 2",
            "data.OPTIONS.values['size'] = 2", "data.DISPATCHED = 2",
            "import tempfile; tempfile.gettempdir()",
        ]:
            exec(change)
            ((got,), (wanted,)) = fresh, inline
            assert got["row"] == wanted["row"], (change, got, wanted)
            assert type(got["own"][0]) is data.Registered
            pids.update(fresh.worker_pids)
        assert len(pids) == 1

        with open(data.__file__, "a") as file:
            file.write("class New(Data):\\n    scale = 9")
        source.__class__ = importlib.reload(data).New
        assert list(fresh)[0]["row"] == list(inline)[0]["row"]

        data.TABLE = data.Options(lock=data.LOCK)
        try:
            list(fresh), sys.exit("the worker kept the TABLE of its import")
        except bk.WorkerError as error:
            assert "set project.data.TABLE to a value of type Options" in str(error)
    """)
