"""A state fits the data that it was saved on, in any process, and no other."""

import dataclasses
import itertools
import json
import os
import random
import sqlite3

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Cached, Concat, Subset, Tokens
from batchkit.sources._identity._survey import Survey
from tests.support import Rows, everything, indices, run_python

COUNT = 5000


def state_within(loader):
    next(iter(loader))
    return json.loads(json.dumps(loader.state_dict()))


def resumed(saved_on, source, **options):
    state = state_within(bk.Loader(saved_on, 2, collate_fn=len, **options))
    loader = bk.Loader(source, 2, collate_fn=len, **options)
    loader.load_state_dict(state)
    next(iter(loader))


@dataclasses.dataclass
class Example:
    text: str


class Own(bk.sources.Source):
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def read(self, rows, empty):
        return {"id": self.ids[rows]}


def frame(ids):
    import pandas as pd

    return pd.DataFrame({"n": 0, "at": pd.to_datetime(ids, unit="s", utc=True)})


def table(ids, chunks=1):
    import pyarrow as pa

    whole = pa.table({"tags": [[{"name": str(row)}, None] for row in ids]})
    return pa.Table.from_batches(whole.to_batches(len(ids) // chunks))


def polars(ids):
    import polars as pl

    return pl.DataFrame({"id": ids, "name": "a"})


def hugging_face(ids):
    import datasets

    return datasets.Dataset.from_dict({"text": list(map(str, range(COUNT)))}).select(ids)


def of_torch(ids):
    import torch
    from torch.utils import data

    tensors = data.TensorDataset(torch.from_numpy(ids))
    return data.ConcatDataset([data.Subset(tensors, range(COUNT))])


def torch_subset(ids):
    from torch.utils import data

    return data.Subset(Rows(COUNT), ids.tolist())


IN_MEMORY = {
    "list": lambda ids: [{"id": row, "lock": object()} for row in ids.tolist()],
    "arrays": lambda ids: [(np.full(3, row), np.float32(1)) for row in ids],
    "dataclasses": lambda ids: [Example(str(row)) for row in ids],
    "columns": lambda ids: {"x": np.zeros((COUNT, 2)), "meta": {"name": list(map(str, ids))}},
    "subset": lambda ids: Concat([range(3), Subset(Rows(COUNT), ids)]),
    "tokens": lambda ids: Tokens(ids, 4),
    "packed": lambda ids: bk.text.Packed([[row, 1] for row in ids.tolist()], 8, field=None),
    "cached": lambda ids: Cached(ids.tolist()),
}
OF_LIBRARIES = [pytest.param(f, marks=pytest.mark.main_env) for f in (frame, table, polars)]
OF_LIBRARIES += [pytest.param(hugging_face, marks=pytest.mark.main_env)]
OF_LIBRARIES += [
    pytest.param(f, marks=pytest.mark.backend("torch")) for f in (of_torch, torch_subset)
]


@pytest.mark.parametrize(
    "make", [pytest.param(f, id=n) for n, f in IN_MEMORY.items()] + OF_LIBRARIES
)
def test_two_rows_that_change_places_in_memory_are_found(make):
    ids = np.arange(COUNT)
    swapped = np.r_[ids[:1234], 1235, 1234, ids[1236:]]
    resumed(make(ids), make(ids.copy()))
    with pytest.raises(bk.StateError, match="rows would be lost or repeated"):
        resumed(make(ids), make(swapped))


@pytest.mark.main_env
def test_the_chunks_of_a_table_do_not_count():
    ids = np.arange(COUNT)[::-1]
    resumed(table(ids), table(ids, 7))
    resumed(hugging_face(ids), hugging_face(ids).flatten_indices())


@pytest.mark.main_env
@pytest.mark.parametrize("chunks", [3, 500])
def test_the_chunks_of_a_hugging_face_dataset_do_not_count(chunks):
    import datasets

    resumed(*(datasets.Dataset(table(np.arange(COUNT), count)) for count in (1, chunks)))


@pytest.mark.main_env
@pytest.mark.parametrize("cut", [0, 3])
def test_the_fingerprint_of_a_table_is_as_released_wherever_its_buffers_begin(cut):
    import pyarrow as pa

    turn = pa.struct({"text": pa.large_string(), "data": pa.binary()})
    columns = {
        "text": (pa.string(), lambda n: "ab" * (n % 9)),
        "gaps": (pa.large_binary(), lambda n: None if n == 4500 else b"%d" % n),
        "ids": (pa.large_list(pa.int16()), lambda n: list(range(n % 40))),
        "pair": (pa.list_(pa.float32(), 2), lambda n: [n, n / 2]),
        "turns": (pa.list_(turn), lambda n: [{"text": str(n), "data": b""}] * (n % 3)),
    }
    rows = range(-cut, COUNT)
    whole = pa.table({name: pa.array(map(f, rows), kind) for name, (kind, f) in columns.items()})
    assert bk.Loader(whole.slice(cut)).state_dict()["source"] == "729f7af0cf2d7f2d"


EDGES = [x + step for bits in (5, 7, 8, 15, 16, 31, 32, 63, 64) for x in (1 << bits, -1 << bits)
         for step in (-1, 0)]  # fmt: skip
SIZED = [unit * size for size in (15, 16, 31, 32, 255, 256, 65_535, 65_536)
         for unit in ("a", b"a", [0])]  # fmt: skip
OTHERS = [0.5, -0.0, float("nan"), None, True, "é", "\udc80", dict.fromkeys("abcdefghijklmnop")]


def test_plain_values_have_one_hash_whichever_library_packs_them():
    for value in [*EDGES, *SIZED, *OTHERS]:
        # msgpack writes a tuple as it does a list, and only msgpack is given tuples.
        assert Survey().value([value]) == Survey().value((value,))


@pytest.mark.parametrize(
    "shape", [(1,), (5, 0), (4096, 2), (4097,), (16, 512), (17, 512), (1, 8193)]
)
def test_a_small_array_has_the_hash_and_the_cost_of_its_runs(shape):
    values, quick, by_runs = np.random.default_rng(0).random(shape[::-1]).T, Survey(), Survey()
    assert quick.sequence(values) == by_runs.rows(len(values), lambda a, b: values[a:b])
    assert quick.left == by_runs.left


def test_beyond_the_limit_rows_count_evenly_and_a_small_column_still_counts_whole():
    def text(pictures, labels):
        return bk.Loader({"x": pictures, "y": labels}).state_dict()["source"]

    pictures, labels = np.zeros((40_000, 4096), "u1"), np.zeros(40_000, "i8")
    seen = {text(pictures, labels)}
    for start in (3000, 21_000, 38_000):
        pictures[start : start + 400] = 1
        seen.add(text(pictures, labels))
    labels[12_345] = 1
    assert len(seen | {text(pictures, labels)}) == 5


def listed(ids):
    return Rows(len(ids), lambda row: {"index": row, "name": f"{ids[row]}.png"})


@pytest.mark.parametrize(
    "make",
    [
        listed,
        Own,
        lambda ids: Concat([range(10_000), Own(ids)]),
        lambda ids: Cached(listed(ids)),
        lambda ids: {"n": np.arange(len(ids)), "id": Rows(len(ids), ids.item)},
    ],
)
def test_a_dataset_whose_files_come_in_another_order_is_refused(make):
    ids = np.arange(50)
    resumed(make(ids), make(ids.copy()))
    with pytest.raises(bk.StateError, match=r"row \d+ of the dataset is not what it was"):
        resumed(make(ids), make(np.roll(ids, 1)))


class Untidy:
    """All that could make the same rows seem to be others."""

    def __init__(self, path, seed, shift=0):
        self.path, self.shift, self.reads = path, shift, 0
        self.seeded, self.unseeded = np.random.RandomState(seed), random.Random()

    def __len__(self):
        return 40

    def __getitem__(self, row):
        self.reads += 1
        if row == 39:
            raise OSError("damaged")
        return {
            "id": row + self.shift,
            "draws": (
                bk.rng().random(),
                np.random.rand(),
                self.seeded.rand(),
                self.unseeded.random(),
            ),
            "noise": np.random.default_rng().random(),
            "flipped": random.SystemRandom().random() < 0.3,
            "reads": self.reads,
            "path": self.path,
            "handle": object(),
            "words": {"a", "b", "c"},
        }


def test_noise_bad_rows_and_a_moved_folder_refuse_no_state_and_hide_no_change(tmp_path):
    here, there = tmp_path / "a/data", tmp_path / "b/data"
    for folder in (here, there):
        folder.mkdir(parents=True)
    resumed(Untidy(here, 0), Untidy(there, 1))
    with pytest.raises(bk.StateError, match="field 'id' in row 0"):
        resumed(Untidy(here, 0), Untidy(here, 0, shift=1))


def test_a_state_is_the_same_in_every_process():
    code = """
        import json, numpy as np, batchkit as bk
        from tests.support import Rows
        held = np.random.default_rng()
        words = [{"words": set("abcdef"), "lock": object()}] * 9
        loader = bk.Loader(bk.sources.Concat([Rows(9, lambda i: held.random()), words]))
        next(iter(loader))
        print(json.dumps(loader.state_dict()))
    """
    first, second = (run_python(code, env={"PYTHONHASHSEED": s}) for s in "12")
    assert first.stdout == second.stdout and json.loads(first.stdout)["source"][2:]


def test_saving_a_state_at_every_step_changes_no_draw_and_seldom_reads_rows():
    def run(saves):
        reads, held = [], np.random.default_rng(0)
        source = Rows(60, lambda i: reads.append(i) or {"x": held.random() + np.random.rand()})
        loader = bk.Loader(source, 6)
        np.random.seed(0)
        batches = [(everything(b), saves and loader.state_dict())[0] for b in loader]
        return batches, held.random(), np.random.rand(), len(reads)

    quiet, saving = run(False), run(True)
    assert quiet[:3] == saving[:3] and saving[3] <= quiet[3] + 2 * 16


def test_workers_do_not_get_what_a_state_has_opened(workers):
    class Lazy:
        connection = None

        def __len__(self):
            return 8

        def __getitem__(self, row):
            if self.connection is None:
                self.connection, self.opener = sqlite3.connect(":memory:"), os.getpid()
            return self.opener == os.getpid()

    state = state_within(bk.Loader(Lazy(), 2))
    with bk.Loader(Lazy(), 2, **workers) as loader:
        loader.load_state_dict(state)
        assert all(batch.all() and loader.state_dict() for _ in range(2) for batch in loader)


def test_a_state_describes_labels_as_they_are_when_it_is_saved():
    columns = {"x": np.arange(8), "y": np.zeros(8)}
    loader = bk.Loader(columns, 2)
    for steps in (None, 2):
        for _ in itertools.islice(loader, steps):
            loader.state_dict()
        columns["y"] += 1
        state = loader.state_dict()
        bk.Loader({"x": np.arange(8), "y": columns["y"].copy()}, 2).load_state_dict(state)
    fresh = bk.Loader({"x": np.arange(8), "y": np.zeros(8)}, 2)
    with pytest.raises(bk.StateError, match=r"labels, before.*state\['source'\] = None"):
        fresh.load_state_dict(state)
    fresh.load_state_dict({**state, "source": None})
    assert indices(fresh) == [[4, 5], [6, 7]]


def test_a_loop_may_set_a_datasets_labels_again_after_it_has_loaded_the_state():
    labels = np.ones(8)
    loader, late = (bk.Loader(Rows(8, lambda i: (i, labels[i])), 2) for _ in range(2))
    within = state_within(loader)
    list(loader)
    between, labels[:] = loader.state_dict(), 0
    late.load_state_dict(between)
    assert len(list(late)) == 4
    late.load_state_dict(within)
    assert late.state_dict() == within
    with pytest.raises(bk.StateError, match="field '1' in row 0"):
        list(late)
    labels[:] = 1
    assert len(list(late)) == 3


@pytest.mark.parametrize("source", [["Rows"], ["Rows", -1], ["Rows", 0, [0, "i"]], ["Rows", 0, 5]])
def test_a_damaged_description_is_refused(source):
    loader = bk.Loader(Rows(8), 2)
    with pytest.raises(bk.StateError, match="'source'"):
        loader.load_state_dict({**state_within(loader), "source": source})
