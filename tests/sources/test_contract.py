"""What a user's source can declare, and that none of its private names means anything."""

import copy
import pathlib
import re

import numpy as np
import pytest

import batchkit as bk
from batchkit._random._held import Held
from batchkit.sources import Concat, Mix, Source, Subset, Tokens
from tests.plan.pieces import InPieces
from tests.shards import tar_bytes

PRIVATE = {
    name
    for path in pathlib.Path(bk.__file__).parent.rglob("*.py")
    for name in re.findall(r"\b_[a-z]\w*", path.read_text())
    if name != "_abc_impl"  # It is Python's own.
} | {"_expect", "_stored", "_fingerprint", "_position", "_lazy_columns", "_pieces", "_whence"}
COLUMNS = {"x": np.arange(6)}


class Counting(Source):
    def __len__(self):
        return 6

    def read(self, rows, empty):
        return {"x": rows}


def written(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name


def parquet(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table(COLUMNS), folder / "a.parquet", row_group_size=2)
    return folder / "a.parquet"


def stored_in_chunks(folder):
    import h5py

    if not (folder / "a.h5").exists():
        with h5py.File(folder / "a.h5", "w") as file:
            file.create_dataset("x", data=COLUMNS["x"], chunks=2, compression="gzip")
    return h5py.File(folder / "a.h5")["x"]


def series(kind):
    return kind.from_records([{"target": np.arange(9.0)}] * 3, freq=1)


def packed(kind):
    return kind([[1, 2], [3], [4, 5]], 2, field=None)


MAKERS = {
    "sources.Concat": lambda kind, folder: kind([COLUMNS, Counting()]),
    "sources.Subset": lambda kind, folder: kind(COLUMNS, [4, 0, 2]),
    "sources.Mix": lambda kind, folder: kind([COLUMNS, COLUMNS], [2, 1], length=6),
    "sources.Cached": lambda kind, folder: kind(COLUMNS),
    "sources.Tokens": lambda kind, folder: kind([[1, 2, 3], [4, 5, 6, 7]], 2),
    "sources.Arrow": lambda kind, folder: kind(parquet(folder), cache_dir=folder / "cache"),
    "sources.JsonLines": lambda kind, folder: kind(written(folder, "a", b'{"x": [1]}\n' * 3)),
    "sources.Tar": lambda kind, folder: kind(written(folder, "a", tar_bytes([("1.cls", b"1")]))),
    "sources.Folder": lambda kind, folder: kind(written(folder, "a", b"a").parent),
    "sources.Chunked": lambda kind, folder: kind({"x": stored_in_chunks(folder)}),
    "text.Packed": lambda kind, folder: packed(kind),
    "timeseries.Series": lambda kind, folder: series(kind),
    "timeseries.Windows": lambda kind, folder: kind(series(bk.timeseries.Series), 2, 1),
}


def built_in(name):
    package, name = name.split(".")
    return getattr(getattr(bk, package), name)


def observed(source):
    """All that a program can see of a source, alone and inside another."""
    seen = [len(source), source[-1], source.__getitems__([0]), source.pieces()]
    seen += [source.read(np.array([0]), np.empty)]
    for whole in source, Concat([source]):
        shuffle = True if source.pieces() is None else bk.ByFile()
        with bk.Loader(whole, 2, shuffle=shuffle, backend="numpy") as loader:
            seen += [[dict(batch) for batch in loader], loader.state_dict()]
    return repr(seen)


@pytest.mark.main_env("pyarrow", "pandas", "h5py")
@pytest.mark.parametrize("name", ["own", *MAKERS])
@pytest.mark.parametrize("value", [3, lambda *arguments: 1 / 0], ids=["attribute", "method"])
def test_a_subclass_may_use_every_private_name_of_the_library(name, value, tmp_path):
    base = Counting if name == "own" else built_in(name)
    make = MAKERS.get(name, lambda kind, folder: kind())
    plain = make(base, tmp_path)
    expected = observed(plain)
    source = make(type(base.__name__, (base,), dict.fromkeys(PRIVATE, value)), tmp_path)
    vars(source).update(dict.fromkeys(PRIVATE, value))
    assert observed(source) == expected
    assert repr(source) == repr(plain)


def test_no_public_source_has_a_private_name():
    kinds = [getattr(bk.sources, name) for name in bk.sources.__all__]
    kinds += [bk.text.Packed, bk.timeseries.Series, bk.timeseries.Windows]
    for kind in [*kinds, bk.retrieval.RetroDataset]:
        if issubclass(kind, Source):
            assert not [name for name in dir(kind) if re.match("_[^_]", name)], kind


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_private_names_do_no_harm_in_workers(start):
    names = dict.fromkeys(PRIVATE, 3)
    source = type("Mine", (Concat,), names)([type("Own", (InPieces,), names)([3, 3])])
    pool = bk.Processes(start_method=start)
    with bk.Loader(source, 6, shuffle=bk.ByFile(), num_workers=1, pool=pool) as loader:
        assert sorted(next(iter(loader))["row"].tolist()) == list(range(6))


@pytest.mark.main_env("pyarrow", "pandas", "h5py")
@pytest.mark.parametrize("name", MAKERS)
def test_a_subclass_that_overrides_getitem_gets_its_own_rows(name, tmp_path):
    class Numbered(built_in(name)):
        def __getitem__(self, row):
            super().__getitem__(row)
            return {"mine": row}

    source = MAKERS[name](Numbered, tmp_path)
    assert source.__getitems__([0]) == [{"mine": 0}]  # As torch's DataLoader asks.
    assert list(source.read(np.array([0]), np.empty)["mine"]) == [0]
    for whole in source, Subset(Concat([source]), range(len(source))):
        (batch,) = bk.Loader(whole, len(source), backend="numpy")
        assert batch["mine"].tolist() == list(range(len(source)))


def test_a_copy_of_a_source_has_its_own_epoch():
    mix = Mix([range(10)], [1], length=2, shuffle=False)
    twin = copy.copy(mix)
    twin.set_epoch(1)
    assert (list(mix), list(twin)) == ([0, 1], [2, 3])


class Documents(InPieces):
    def read(self, rows, empty):
        return {"input_ids": rows[:, None]}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda source: source,
        lambda source: Concat([source, Subset(source, [])]),
        lambda source: Subset(source, np.random.default_rng(0).permutation(len(source))),
        lambda source: Mix([source], [1]),
        lambda source: Tokens(source, 1),
    ],
)
@pytest.mark.parametrize("at_once, lanes", [(4, 2), (5, 4), (1, 1)])
def test_a_source_with_pieces_is_read_a_few_pieces_at_a_time(wrap, at_once, lanes):
    source = Documents(np.random.default_rng(1).integers(0, 30, 60))
    loader = bk.Loader(wrap(source), 1, shuffle=bk.ByFile(at_once, lanes), backend="numpy")
    rows = np.array([batch["input_ids"].item() for batch in loader])
    assert sorted(rows) == list(range(len(source))) != rows.tolist()
    pieces = source.piece_of(rows)
    is_open = np.zeros(len(rows), int)
    for piece in set(pieces.tolist()):
        places = np.flatnonzero(pieces == piece)
        is_open[places[0] : places[-1] + 1] += 1
    assert is_open.max() <= at_once + 2 * lanes


def test_a_wrapper_tells_its_pieces_if_its_rows_lie_in_one_after_another():
    source = InPieces([3, 0, 2])
    assert Concat([source, Subset(source, range(2, 4))]).pieces().tolist() == [3, 0, 2, 1, 0, 1]
    assert Subset(source, [4, 0]).pieces() is Mix([source], [1]).pieces() is None
    assert Counting().pieces() is Concat([Counting()]).pieces() is None


def test_a_subclass_of_a_built_in_source_may_say_its_own_pieces():
    class Halves(Subset):
        def pieces(self):
            return [3, 3]

    assert Concat([Halves(COLUMNS, range(6))]).pieces().tolist() == [3, 3]


@pytest.mark.parametrize(
    "given, problem",
    [
        ([3, 2], "add up to 5, but there are 6 rows"),
        ([7, -1], "the count -1"),
        ([3.0, 3.0], "not a list of whole numbers"),
        ([[3, 3]], "not a list of whole numbers"),
        ({2: 1, 4: 5}, "not a list of whole numbers"),
        ({2, 4}, "not a list of whole numbers"),
        (6, "not a list of whole numbers"),
    ],
)
def test_wrong_pieces_are_refused(given, problem):
    source = type("Wrong", (Counting,), {"pieces": lambda self: given})()
    for whole in source, Concat([source]):
        with pytest.raises(bk.SourceError, match=f"Wrong.pieces returned .*{problem}"):
            bk.Loader(whole, 2, shuffle=bk.ByFile())
    assert len(list(bk.Loader(source, 2, shuffle=True))) == 3


def test_an_attribute_called_pieces_declares_nothing():
    source = Counting()
    source.pieces = ["▁to", "▁be"]
    with pytest.raises(bk.SourceError, match="defines pieces"):
        bk.Loader(source, 2, shuffle=bk.ByFile())


def test_the_paths_that_seed_a_held_generator_never_change():
    class Drawing(list):
        pass

    inner = Drawing([[1, 2]])
    inner.rng = np.random.default_rng(0)
    for source, path in [
        (Subset(Mix([inner], [1]), [0]), "_parts.0._parts.0.rng"),
        (Tokens(inner, 1), "_tape.source.rng"),
        (bk.text.Packed(inner, 2, field=None), "_source.rng"),
    ]:
        assert [found for found, _ in Held(source).seeds().values() if found] == [path]
