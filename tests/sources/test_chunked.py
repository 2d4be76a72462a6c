"""zarr and HDF5 arrays, as those libraries wrote them."""

import collections
import copy
import json
import os
import pickle
import shutil
import subprocess
import time

import numpy as np
import pytest

import batchkit as bk
from tests.servers import size_of
from tests.support import indices, plain, python_command, python_env

pytestmark = [
    pytest.mark.main_env("zarr", "h5py"),
    pytest.mark.filterwarnings("ignore:The data type .* does not have a Zarr V3 specification"),
]

ROWS = 103
X = np.random.default_rng(0).random((ROWS, 4, 6), np.float32)
Y = np.arange(ROWS)
WORDS = ["é" * (row % 7) for row in range(ROWS)]
POOLS = {
    "fork": bk.Processes(start_method="fork"),
    "spawn": bk.Processes(start_method="spawn"),
    "threads": bk.Threads(),
}


def in_zarr(store, data=X, chunks=(10, 4, 6), **options):
    import zarr

    store = str(store) if isinstance(store, os.PathLike) else store
    dtype = options.pop("dtype", data.dtype)
    array = zarr.create_array(
        store, shape=data.shape, dtype=dtype, chunks=chunks, overwrite=True, **options
    )
    array[...] = data
    return array


def in_hdf5(path, data=X, **options):
    import h5py

    with h5py.File(f"{path}.new", "w") as file:
        file.create_dataset("x", data=data, **options)
    os.replace(f"{path}.new", path)
    return h5py.File(path)["x"]


def in_zip(path, data=X):
    import zarr

    with zarr.storage.ZipStore(path, mode="w") as store:
        in_zarr(store, data)
    return zarr.open_array(zarr.storage.ZipStore(path), mode="r")


def through_fsspec(path, data=X):
    import zarr

    in_zarr(path, data, name="a/x")
    return zarr.open_group(zarr.storage.FsspecStore.from_url(f"file://{path}"), mode="r")["a/x"]


LAYOUTS = {
    "zarr": in_zarr,
    "zarr plain": lambda path, data=X: in_zarr(path, data, compressors=None),
    "zarr 2": lambda path, data=X: in_zarr(path, data, zarr_format=2, order="F"),
    "zarr 2, big-endian": lambda path, data=X: in_zarr(path, data.astype(">f4"), zarr_format=2),
    "zarr, cut on all axes": lambda path, data=X: in_zarr(path, data, (7, 3, 4)),
    "zarr in shards": lambda path, data=X: in_zarr(path, data, (5, 2, 6), shards=(20, 2, 6)),
    "zarr in memory": lambda path, data=X: in_zarr({}, data, name="a/x"),
    "zarr through fsspec": through_fsspec,
    "zarr in a zip": in_zip,
    "hdf5 without chunks": in_hdf5,
    "hdf5 gzip": lambda path, data=X: in_hdf5(path, data, chunks=(9, 3, 6), compression="gzip"),
    "hdf5 big-endian": lambda path, data=X: in_hdf5(path, data.astype(">f4"), chunks=(1, 4, 6)),
}


def load(source, size=16, **options):
    return bk.Loader(source, size, **{"backend": "numpy", "shuffle": True, "seed": 1, **options})


def assert_gives(loader, wanted):
    """An epoch has each row once, with the values of `wanted`: an array, or a dict of them."""
    batches = list(loader)
    if not isinstance(wanted, dict):
        for got, batch in zip(batches, load(wanted), strict=True):
            np.testing.assert_array_equal(got, batch, strict=True)
        return
    assert sorted(np.concatenate([batch.indices for batch in batches])) == list(range(ROWS))
    for batch in batches:
        for name, column in wanted.items():
            np.testing.assert_array_equal(batch[name], column[batch.indices], name, strict=True)


@pytest.mark.parametrize("pool", [None, *POOLS])
def test_every_layout_gives_its_rows_on_every_pool(tmp_path, pool):
    arrays = {name: write(tmp_path / name) for name, write in LAYOUTS.items()}
    options = {"num_workers": 2, "pool": POOLS[pool]} if pool else {}
    with load(bk.sources.Chunked(arrays), **options) as loader:
        assert_gives(loader, dict.fromkeys(LAYOUTS, X))


def test_rows_are_read_singly_and_cannot_be_changed_through_a_sample(tmp_path):
    arrays = {"x": in_zarr(tmp_path / "x"), "more": {"y": in_hdf5(tmp_path / "y", Y)}}
    source = bk.sources.Chunked(arrays)
    source[-1]["x"][:] = 0
    assert (source[-1]["x"] == X[-1]).all() and source[5]["more"] == {"y": 5}
    assert (source.read(np.array([3, 99, 3]), np.empty)["x"] == X[[3, 99, 3]]).all()
    with pytest.raises(IndexError):
        source[ROWS]


def test_other_dtypes_come_as_the_library_gives_them(tmp_path):
    import h5py

    words, ragged = np.array(WORDS, object), np.empty(ROWS, object)
    ragged[:] = [np.arange(row % 5, dtype="i2") for row in range(ROWS)]
    encoded = np.array([word.encode() for word in WORDS], object)
    pairs = np.stack([words, words[::-1]], 1)
    records = np.array([(row, row / 2) for row in range(ROWS)], [("a", ">i4"), ("b", "<f8")])
    arrays = {
        "text": in_zarr(tmp_path / "a", words, (10,), dtype=str),
        "text 2": in_zarr(tmp_path / "b", words, (11,), dtype=str, zarr_format=2),
        "bytes": in_zarr(tmp_path / "c", encoded, (12,), dtype="variable_length_bytes"),
        "fixed text": in_zarr(tmp_path / "d", np.array(WORDS), (13,)),
        "pairs": in_zarr(tmp_path / "e", pairs, (14, 1), dtype=str),
        "days": in_zarr(tmp_path / "f", Y.astype("M8[D]"), (15,)),
        "flags": in_zarr(tmp_path / "g", Y > 50, (16,)),  # zarr writes no chunk that is all False.
        "hdf5 text": in_hdf5(tmp_path / "h", words, dtype=h5py.string_dtype(), chunks=(8,)),
        "hdf5 fixed": in_hdf5(tmp_path / "i", encoded.astype("S")),
        "ragged": in_hdf5(tmp_path / "j", ragged, dtype=h5py.vlen_dtype("i2"), chunks=(4,)),
        "records": in_hdf5(tmp_path / "k", records),
    }
    whole = {name: array[...] for name, array in arrays.items()}
    for options in {}, {"cache_dir": tmp_path / "cache"}:
        source = bk.sources.Chunked(arrays, **options)
        for row in range(ROWS):
            for name, value in source[row].items():
                assert np.asarray(value).tolist() == np.asarray(whole[name][row]).tolist(), name
    chosen = bk.sources.Chunked({name: arrays[name] for name in ("text", "hdf5 text", "ragged")})
    batch = next(iter(load(chosen, 3, shuffle=False, fields={"ragged": bk.Pad(-1)})))
    assert (batch["text"], batch["hdf5 text"]) == (WORDS[:3], list(encoded[:3]))
    assert batch["ragged"].tolist() == [[-1, -1], [0, -1], [0, 1]]


def test_a_bare_zarr_array_is_read_as_a_column(tmp_path):
    x, y = in_zarr(tmp_path / "x"), in_zarr({}, Y, (50,))
    assert_gives(load(x), X)
    assert_gives(load({"x": x, "y": y}, shuffle=bk.ByFile()), {"x": X, "y": Y})
    for columns in {"y": Y, "x": x}, {"x": x, "y": in_hdf5(tmp_path / "y", Y)}:
        assert_gives(loader := load(columns, shuffle=bk.ByFile()), {"x": X, "y": Y})
        load(columns, shuffle=bk.ByFile()).load_state_dict(loader.state_dict())
    other = load({**columns, "x": in_zarr({}, X + 1)}, shuffle=bk.ByFile())
    with pytest.raises(bk.StateError, match="source="):
        other.load_state_dict(loader.state_dict())
    nested = {"a": WORDS, "b": {"c": Y, "d": y}, "e": {"f": y}}
    for options in {}, {"transform": dict}:
        batch = next(iter(load(nested, 1, shuffle=False, **options)))
        assert repr(plain(batch)) == repr({"a": [""], "b": {"c": [0], "d": [0]}, "e": {"f": [0]}})
    with pytest.raises(bk.SourceError, match="differ in length"):
        load({"x": x, "y": Y[:5]})


def test_a_bare_hdf5_dataset_is_still_read_row_by_row(tmp_path):
    import h5py

    with h5py.File(tmp_path / "x", "w") as file:
        loader = load(file.create_dataset("x", data=X))
        assert_gives(loader, X)
        file["x"][...] = X + 1
        loader.set_epoch(0)
        assert_gives(loader, X + 1)


COUNTED = """
import copy
import json, os, sys, zarr, batchkit as bk
from zarr.codecs import ZstdCodec

decode = ZstdCodec._decode_single

async def counted(self, data, spec):
    decoded = await decode(self, data, spec)
    with open({log!r}, "a") as log:
        log.write(decoded.to_bytes()[:8].hex() + "\\n")
    return decoded

ZstdCodec._decode_single = counted
arrays = dict(zarr.open_group({group!r}, mode="r").arrays())
source = bk.sources.Chunked(arrays, cache_dir={cache!r})
pool = bk.Processes(start_method="fork")
options = dict(shuffle=True, seed=0, shard=bk.Shard{shard}, num_workers=4, pool=pool)
with bk.Loader(source, 8, backend="numpy", **options) as loader:
    epochs = [[row for batch in loader for row in batch["y"].tolist()] for _ in range(2)]
print(json.dumps(epochs[0]))
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_shuffled_epochs_decode_each_chunk_once_for_all_workers_and_ranks(tmp_path, ranks):
    group, log = str(tmp_path / "group"), tmp_path / "log"
    in_zarr(group, np.random.default_rng(0).random((1600, 64)), (50, 64), name="x")
    in_zarr(group, np.arange(1600), (70,), name="y")
    given = {"group": group, "log": str(log), "cache": str(tmp_path / "c") if ranks > 1 else None}
    codes = [COUNTED.format(shard=(rank, ranks), **given) for rank in range(ranks)]
    running = [
        subprocess.Popen(python_command(code), env=python_env(), stdout=subprocess.PIPE)
        for code in codes
    ]
    rows = [row for rank in running for row in json.loads(rank.communicate()[0])]
    assert sorted(rows) == list(range(1600))
    assert list(collections.Counter(log.read_text().split()).values()) == [1] * (32 + 23)


def test_wrappers_states_and_replay_work_by_file(tmp_path):
    def source(folder):
        x = in_zarr(tmp_path / folder)
        part = bk.sources.Chunked(
            {"y": in_hdf5(tmp_path / f"{folder}.h5", Y, chunks=(33,)), "x": x}
        )
        return bk.sources.Concat([bk.sources.Subset(part, range(60, ROWS)), part])

    order = bk.ByFile(at_once=2, lanes=1)
    whole = list(load(source("a"), 5, shuffle=order))
    assert sorted(np.concatenate([batch["y"] for batch in whole])) == sorted([*Y[60:], *Y])
    assert all((batch["x"] == X[batch["y"]]).all() for batch in whole)
    assert max(len(set(batch["y"] // 10)) for batch in whole) <= 4
    first, second = load(source("b"), 5, shuffle=order), load(source("c"), 5, shuffle=order)
    next(batches := iter(first)), next(batches)
    second.load_state_dict(first.state_dict())
    assert indices(second) == indices(whole[2:])
    assert (second.replay(0, 7)["x"] == whole[7]["x"]).all()


def test_the_array_with_the_largest_chunks_gives_the_pieces():
    source = bk.sources.Chunked({"y": in_zarr({}, Y, (60,)), "x": in_zarr({}, X, (50, 1, 1))})
    assert source.pieces().tolist() == [0, 0, 50, 50, 3]  # ByFile's order depends on these.


def test_the_fingerprint_goes_by_the_values(tmp_path):
    other = X.copy()
    other[47, 1, 1] = 0
    one, same = in_zarr(tmp_path / "a"), in_hdf5(tmp_path / "b", X.astype(">f4"), chunks=(10, 2, 2))
    arrays = one, same, in_zarr({}, other), {"x": one}, {"y": one}
    first, second, *others = (bk.sources.Chunked(array).fingerprint() for array in arrays)
    assert first == second == "be0d545900cd6899" and len({first, *others}) == 4


def test_a_small_cache_refuses_a_full_shuffle_and_serves_by_file(tmp_path):
    wide = np.random.default_rng(0).random((ROWS, 500))
    arrays = {"a": in_zarr(tmp_path / "a", wide, (3, 500)), "b": in_zarr({}, wide, (2, 500))}
    limit = wide.nbytes * 3 // 2  # Either array would fit alone.
    source = bk.sources.Chunked(arrays, cache_dir=tmp_path / "cache", cache_limit=limit)
    with pytest.raises(bk.SourceError, match=r"over and over.\nGive the loader shuffle=bk.ByFile"):
        list(load(source))
    for workers in 0, 2:
        with load(source, 4, shuffle=bk.ByFile(4, lanes=1), num_workers=workers) as loader:
            assert_gives(loader, {"a": wide, "b": wide})
        assert size_of(tmp_path / "cache") <= limit


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_in_the_place_of_another_shares_no_piece_with_it(tmp_path, layout):
    for data in X, X[::-1]:
        array = LAYOUTS[layout](tmp_path / "x", data)
        assert_gives(load(bk.sources.Chunked(array, cache_dir=tmp_path / "cache")), data)


@pytest.mark.parametrize("layout", ["zarr", "zarr in shards", "zarr in memory"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_write_between_epochs_is_an_error(tmp_path, layout, workers):
    array = LAYOUTS[layout](tmp_path / "x")
    with load(array, num_workers=workers, max_errors=ROWS) as loader:
        assert_gives(loader, X)
        array[55, 3] = 7
        with pytest.raises(bk.SourceError, match="has changed"):
            list(loader)


def test_a_chunk_that_comes_or_goes_is_an_error_and_not_the_fill_value(tmp_path):
    array = in_zarr(tmp_path / "x", Y * (Y >= 10), (10,))
    source = bk.sources.Chunked(array)
    assert source[3] == 0
    array[3] = 3
    (tmp_path / "x/c/2").unlink()
    for row, said in (3, "has changed"), (25, "x/c/2 cannot be read"):
        with pytest.raises(bk.SourceError, match=said):
            source[row]


def test_an_hdf5_file_may_be_closed_but_not_changed(tmp_path):
    import h5py

    dataset = in_hdf5(tmp_path / "x", chunks=(10, 4, 6))
    source = bk.sources.Chunked(dataset)
    dataset.file.close()
    assert_gives(load(source), X)
    with h5py.File(tmp_path / "x", "r+") as file:
        file["x"][0] = 1
        with pytest.raises(bk.SourceError, match="open for writing"):
            bk.sources.Chunked(file["x"])
    with pytest.raises(bk.SourceError, match="has changed"):
        source[0]


def test_an_open_hdf5_file_is_not_taken_for_the_one_that_has_its_name_now(tmp_path):
    old, new = in_hdf5(tmp_path / "x"), in_hdf5(tmp_path / "x", X + 1)
    for dataset, data in (new, X + 1), (old, X), (new, X + 1):
        assert_gives(load(bk.sources.Chunked(dataset, cache_dir=tmp_path / "cache")), data)
    with pytest.raises(bk.SourceError, match="no path by which to open it again"):
        pickle.loads(pickle.dumps(bk.sources.Chunked(old)))[0]


@pytest.mark.parametrize("userblock", [0, 1024])
def test_a_dataset_without_chunks_is_read_in_place(tmp_path, userblock):
    import h5py

    wide = np.random.default_rng(0).random((ROWS, 4000))
    with h5py.File(tmp_path / "x", "w", userblock_size=userblock) as file:
        file["x"], file["y"] = wide, Y
        file.create_dataset("unwritten", (ROWS,), "i8", fillvalue=7)
    with h5py.File(tmp_path / "x") as file:
        source = bk.sources.Chunked(file, cache_dir=tmp_path / "cache")
    assert [count for count in source.pieces() if count] == [32, 32, 32, 7]
    assert_gives(load(source), {"x": wide, "y": Y, "unwritten": np.full(ROWS, 7)})
    assert size_of(tmp_path / "cache") < 1000


def test_a_virtual_dataset_follows_the_files_behind_it(tmp_path):
    import h5py

    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[...] = h5py.VirtualSource(tmp_path / "part", "x", X.shape)
    with h5py.File(tmp_path / "whole", "w") as file:
        file.create_virtual_dataset("x", layout)
    for data in X, X + 1:
        in_hdf5(tmp_path / "part", data).file.close()
        with h5py.File(tmp_path / "whole") as file:
            assert_gives(load(bk.sources.Chunked(file["x"], cache_dir=tmp_path / "cache")), data)


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("layout", ["compressed", "plain", "shard"])
def test_a_damaged_chunk_names_its_array_and_rows(tmp_path, layout, kept):
    options = {"plain": {"compressors": None}, "shard": {"shards": (10, 4, 6)}}.get(layout, {})
    array = in_zarr(tmp_path / "x", **options)
    chunk = tmp_path / "x/c/2/0/0"
    os.truncate(chunk, int(chunk.stat().st_size * kept))
    with pytest.raises(bk.SourceError, match=f"{tmp_path}/x, rows 20 to 29: the chunk is damaged"):
        list(load(array))
    loader = load({"x": array}, max_errors=10)
    assert sorted(np.concatenate([batch.indices for batch in loader])) == [*Y[:20], *Y[30:]]
    assert loader.state_dict()


def test_a_damaged_hdf5_chunk_names_its_dataset_and_rows(tmp_path):
    dataset = in_hdf5(tmp_path / "x", chunks=(10, 4, 6), compression="gzip")
    with open(tmp_path / "x", "r+b") as file:
        os.pwrite(file.fileno(), bytes(50), dataset.id.get_chunk_info(2).byte_offset + 20)
    with pytest.raises(bk.SourceError, match=f"/x in {tmp_path}/x, rows 20 to 29"):
        list(load(bk.sources.Chunked(dataset)))


def test_a_cached_folder_is_not_reused_for_other_rows(tmp_path):
    def cached():
        return bk.sources.Cached(bk.sources.Chunked(array), path=tmp_path / "kept")

    array = in_zarr(tmp_path / "x")
    assert (cached()[50] == cached()[50]).all()
    array[50] = 0
    with pytest.raises(bk.SourceError):
        cached()
    shutil.rmtree(tmp_path / "kept")
    assert not cached()[50].any()


def test_what_has_no_rows_or_unequal_ones_is_refused(tmp_path):
    import zarr

    x = in_zarr({})
    for given in "x.zarr", X, {}, zarr.group():
        with pytest.raises(TypeError, match="Chunked takes an array"):
            bk.sources.Chunked(given)
    with pytest.raises(bk.SourceError, match=r"has 103 rows but .* has 5"):
        bk.sources.Chunked({"x": x, "y": in_zarr({}, Y[:5], (5,))})
    for empty in zarr.zeros(()), zarr.zeros((0, 3)), in_hdf5(tmp_path / "x", 3):
        with pytest.raises(bk.SourceError, match="no rows"):
            bk.sources.Chunked(empty)


def test_a_group_is_refused_with_a_way_that_works():
    import zarr

    group = zarr.group()
    group.create_array("train/y", data=Y)
    with pytest.raises(bk.SourceError, match="Pass its arrays by name"):
        bk.Loader(group, 4)
    assert bk.Loader({"y": group["train/y"]}, 2).peek()["y"].tolist() == [0, 1]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_arrays_that_are_the_values_of_rows_stay_whole(tmp_path, num_workers):
    import zarr

    rows = [{"x": zarr.create_array(tmp_path / str(at), data=Y + at)} for at in range(2)]
    pool = bk.Processes(allow_pickle=True) if num_workers else None
    with bk.Loader(rows, 2, num_workers=num_workers, pool=pool) as loader:
        assert [array[0] for array in loader.peek()["x"]] == [0, 1]


def test_a_write_during_a_pass_is_an_error(tmp_path):
    array = in_zarr(tmp_path / "x", Y, (50,))
    batches = iter(bk.Loader(bk.sources.Chunked(array), 2, backend="numpy"))
    assert next(batches).tolist() == [0, 1]
    array[3] = 7
    time.sleep(0.05)
    with pytest.raises(bk.SourceError, match="has changed"):
        next(batches)


def test_a_copy_of_a_source_opens_its_chunks_for_itself(tmp_path):
    source = bk.sources.Chunked(in_zarr(tmp_path / "x"))
    assert_gives(load(source), X)
    assert np.array_equal(copy.copy(source).__getitems__([5, 99]), X[[5, 99]])


def test_columns_keep_their_rows_when_the_cache_gives_up_their_chunks(tmp_path):
    reader = bk.sources.Chunked(in_zarr(tmp_path / "x"), cache_dir=tmp_path / "cache").__reader__
    rows = np.array([99, 5, 42, 7])
    taken = reader.columns(rows, np.empty, None)
    reader._forget([0, 4, 9])
    for columns in taken, reader.columns(rows, np.empty, None):
        assert np.array_equal(columns.values(), X[rows])
