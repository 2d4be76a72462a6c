"""zarr and HDF5 arrays on a real web server and behind a real S3 client."""

import numpy as np
import pytest

import batchkit as bk
from batchkit._files import _store
from tests.servers import Server, size_of
from tests.sources.test_chunked import POOLS, ROWS, X, Y, assert_gives, in_hdf5, in_zarr, load

pytestmark = pytest.mark.cluster

WIDE = np.random.default_rng(0).random((ROWS, 500))
WANTED = {"x": X, "shards": X, "old": Y * (Y >= 10)}


@pytest.fixture(scope="module", params=["http", "s3"])
def running(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    in_zarr(folder / "x", X, (10, 2, 6))
    in_zarr(folder / "shards", X, (10, 4, 6), shards=(50, 4, 6))
    in_zarr(folder / "old", WANTED["old"], (10,), zarr_format=2, compressors=None)
    in_zarr(folder / "wide", WIDE, (3, 500))
    in_hdf5(folder / "x.h5", chunks=(10, 4, 6), compression="gzip")
    with Server(folder, s3=request.param == "s3") as server:
        yield server


@pytest.fixture
def server(running, monkeypatch, tmp_path):
    monkeypatch.setattr(_store, "PAUSES", (0.01,) * 3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    running.reset()
    return running


def opened(server, name):
    import zarr

    options = server.where("")["storage_options"] or None
    return zarr.open_array(server.url(name), mode="r", storage_options=options)


@pytest.mark.parametrize("pool", POOLS)
def test_bare_remote_arrays_give_their_rows_on_every_pool(server, pool):
    arrays = {name: opened(server, name) for name in WANTED}
    with load(arrays, num_workers=2, pool=POOLS[pool]) as loader:
        assert_gives(loader, WANTED)


def test_each_chunk_is_downloaded_once_for_all_workers_and_runs(server, tmp_path):
    array = opened(server, "wide")
    server.reset()
    for workers in 4, 0:
        with load(bk.sources.Chunked(array, cache_dir=tmp_path), num_workers=workers) as loader:
            assert_gives(loader, WIDE)
    assert server.counts()["bytes"] == size_of(server.folder / "wide/c")


def test_a_small_cache_serves_by_file(server, tmp_path):
    source = bk.sources.Chunked({"x": opened(server, "wide")}, cache_limit=WIDE.nbytes // 2)
    with pytest.raises(bk.SourceError, match="over and over"):
        list(load(source))
    server.reset()
    assert_gives(load(source, 4, shuffle=bk.ByFile(4, lanes=1)), {"x": WIDE})
    assert server.counts()["bytes"] <= 1.2 * WIDE.nbytes
    assert size_of(tmp_path / "default") <= WIDE.nbytes // 2


def test_a_fault_is_tried_again_and_never_gives_the_fill_value(server, tmp_path):
    array = opened(server, "x")
    first, second = (bk.sources.Chunked(array, cache_dir=tmp_path / name) for name in "ab")
    server.fail("503", times=2)
    assert_gives(load(first), X)
    server.fail("404", path="x/c/3/1")
    with pytest.raises(bk.SourceError, match="x/c/3/1/0 does not exist"):
        list(load(second, max_errors=ROWS))


def test_a_rewritten_array_is_never_served_from_the_cache(server, tmp_path):
    sources = []
    for data in X, X[::-1]:
        in_zarr(server.folder / "again", data, compressors=None)
        server.publish()
        sources.append(bk.sources.Chunked(opened(server, "again"), cache_dir=tmp_path / "unread"))
        assert_gives(load(opened(server, "again")), data)
    with pytest.raises(bk.SourceError, match="has changed"):
        sources[0][0]


def test_hdf5_over_a_remote_file_is_read_in_the_process_that_opened_it(server):
    import fsspec
    import h5py

    options = server.where("")["storage_options"]
    with fsspec.open(server.url("x.h5"), **options) as stream, h5py.File(stream) as file:
        for pool in "fork", "spawn":
            with pytest.raises(bk.SourceError, match=r"pool=bk.Threads\(\)"):
                list(load(bk.sources.Chunked(file["x"]), num_workers=1, pool=POOLS[pool]))
        assert_gives(load(bk.sources.Chunked(file["x"]), num_workers=2, pool=bk.Threads()), X)
