import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from batchkit._core._errors import SourceError
from batchkit.sources._arrow import Arrow
from batchkit.sources._tables import arrow_columns

pytestmark = pytest.mark.main_env

FORMS = ["parquet", "file", "file lz4", "stream", "stream zstd"]


@pytest.fixture
def pa():
    import pyarrow

    return pyarrow


def write(path, table, form="parquet", chunk=7):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table(table)
    if form == "parquet":
        pq.write_table(table, path, row_group_size=chunk)
        return path
    layout, _, compression = form.partition(" ")
    options = pa.ipc.IpcWriteOptions(compression=compression or None)
    with getattr(pa.ipc, f"new_{layout}")(str(path), table.schema, options=options) as writer:
        writer.write_table(table, chunk)
    return path


def ids(source):
    return [row["id"] for row in source]


@pytest.fixture
def table(pa):
    count = range(30)
    images = np.arange(30 * 6, dtype=np.uint8).reshape(30, 2, 3)
    return pa.table(
        {
            "id": pa.array(count, pa.int16()),
            "rare_null": pa.array([None if i == 20 else 2**63 + i for i in count], pa.uint64()),
            "score": pa.array([None if i % 9 == 0 else i / 4 for i in count], pa.float32()),
            "flag": [i % 3 == 0 for i in count],
            "day": pa.array(count, pa.date32()),
            "time": pa.array(count, pa.timestamp("ns")),
            "aware": pa.array(count, pa.timestamp("us", "Asia/Tokyo")),
            "text": [None if i == 3 else "é" * i for i in count],
            "label": pa.array(["ab"[i % 2] for i in count]).dictionary_encode(),
            "tokens": pa.array([[i] * (i % 4) for i in count], pa.list_(pa.int32())),
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "wide": pa.FixedSizeListArray.from_arrays(np.arange(30 * 2100), 2100),
            "meta": [{"n": i, "tags": ["x"] * (i % 2)} for i in count],
        }
    )


@pytest.mark.parametrize("form", FORMS)
def test_rows_have_the_values_and_types_of_the_table_in_memory(tmp_path, table, form):
    write(tmp_path / "0.data", table[:17], form)
    write(tmp_path / "1.data", table[:0], form)
    write(tmp_path / "2.data", table[17:], form)
    source = Arrow(tmp_path)
    rows = np.random.default_rng(0).integers(30, size=50)
    taken, samples = source._take(rows), source.__getitems__(rows.tolist())
    assert ids(source) == list(range(30))
    assert list(taken) == list(source[0]) == table.column_names
    for name, column in arrow_columns(table).items():
        expected = column[rows] if isinstance(column, np.ndarray) else column.take(rows)
        assert type(taken[name]) is type(expected)
        with np.printoptions(threshold=10):
            assert repr(list(taken[name])) == repr(list(expected))
            assert repr([sample[name] for sample in samples]) == repr(list(expected))
            assert repr([source[row][name] for row in rows]) == repr(list(expected))


def test_integers_have_one_type_whether_or_not_their_row_group_has_nulls(tmp_path, table):
    source = Arrow(write(tmp_path / "a", table))
    values = [source[row]["rare_null"] for row in (0, 19, 20)]
    assert values == [2**63, 2**63 + 19, None]
    assert type(values[0]) is type(values[1]) is np.uint64


@pytest.mark.parametrize("form", ["parquet", "file"])
def test_rows_may_be_changed_without_changing_the_source(tmp_path, table, form):
    source = Arrow(write(tmp_path / "a", table, form))
    for row in source[1], *source.__getitems__([1, 1]), source._take(np.array([1])):
        for name in "image", "wide":
            row[name] += 1
        row["tokens"][0] += 1
    assert (source[1]["image"][0, 0], source[1]["wide"][0], source[1]["tokens"][0]) == (6, 2100, 1)


def test_rows_are_numbered_like_a_list(tmp_path):
    source = Arrow(write(tmp_path / "a", {"id": [5, 6, 7]}))
    assert source[-1] == {"id": 7}
    assert ids(source.__getitems__([-3, 2])) == [5, 7]
    assert source.__getitems__([]) == []
    assert repr(source) == f"Arrow('{tmp_path}/a', rows=3)"
    for row in 3, -4:
        with pytest.raises(IndexError):
            source[row]
        with pytest.raises(IndexError):
            source._take(np.array([0, row]))


def test_what_lies_beside_the_shards_is_left_out(tmp_path, pa):
    write(tmp_path / "b.arrow", {"s": pa.array(["b"], pa.large_string()), "id": [1]}, "stream")
    pd.DataFrame({"id": [0], "s": pd.Categorical(["a"])}, index=[9]).to_parquet(tmp_path / "a")
    for name in "_metadata", ".a.crc", "cache-0123456789abcdef.arrow", "a.tmp":
        write(tmp_path / name, {"id": [9]})
    for name in "_SUCCESS", "README.md", "dataset_info.json", "state.json", "notes.txt":
        (tmp_path / name).write_text("{}")
    assert list(Arrow(tmp_path)) == [{"id": 0, "s": "a"}, {"id": 1, "s": "b"}]


@pytest.mark.parametrize("other, told", [({"id": [0.5]}, "double"), ({"x": [1]}, "missing")])
def test_unequal_schemas_name_the_column_and_both_files(tmp_path, other, told):
    write(tmp_path / "a", {"id": [1]})
    write(tmp_path / "b", other)
    with pytest.raises(SourceError, match=f"'id' is int64 in .*/a but {told} in .*/b"):
        Arrow(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_file_cut_anywhere_is_an_error_not_fewer_rows(tmp_path, form):
    write(tmp_path / "0.arrow", {"id": range(20)}, form)
    path = write(tmp_path / "1.arrow", {"id": range(20)}, form)
    for size in reversed(range(0, path.stat().st_size, 8)):
        os.truncate(path, size)
        with pytest.raises(SourceError, match=r"1\.arrow"):
            Arrow(tmp_path)


def test_streams_joined_end_to_end_are_refused(tmp_path):
    path = write(tmp_path / "a", {"id": [1]}, "stream")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(SourceError, match="follow the end of the stream"):
        Arrow(path)


def test_damaged_row_group_fails_its_own_rows_only(tmp_path):
    path = write(tmp_path / "a", {"id": range(14)})
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 20 + data[24:])
    source = Arrow(path)
    with pytest.raises(SourceError, match="/a, row group 0: "):
        source[0]
    assert source[7] == {"id": 7}


@pytest.mark.parametrize("values", [["abc", "de", "f"], [[1, 2, 3], [4, 5], [6]]])
def test_damaged_offset_in_a_mapped_file_is_an_error_not_a_crash(tmp_path, values):
    path = write(tmp_path / "a", {"x": values}, "file")
    good, bad = (np.array([0, 3, end, 6], "i4").tobytes() for end in (5, 2**30))
    path.write_bytes(path.read_bytes().replace(good, bad))
    source = Arrow(path)
    assert list(source[0]["x"]) == list(values[0])
    with pytest.raises(SourceError, match="/a, row 1: the value of 'x'"):
        source[1]


@pytest.mark.parametrize("form", ["parquet", "file"])
def test_changed_file_is_an_error_not_a_wrong_row(tmp_path, form):
    path = write(tmp_path / "a", {"id": [1, 2]}, form)
    os.utime(path, (1, 1))
    source = Arrow(path)
    assert source[0] == {"id": 1}
    write(path, {"id": [3, 4]}, form)
    for read in source.__getitem__, lambda row: source._take(np.array([row])):
        with pytest.raises(SourceError, match="has changed"):
            read(0)


def test_fingerprint_follows_the_data_not_its_place(tmp_path):
    path = write(tmp_path / "a", {"id": [1, 2, 3, 4]})
    fingerprint = Arrow(path)._fingerprint()
    assert Arrow(shutil.copy(path, tmp_path / "b"))._fingerprint() == fingerprint
    assert Arrow(write(path, {"id": [1, 3, 2, 4]}))._fingerprint() != fingerprint


def test_pickle_is_small_and_gives_the_same_values_in_a_fresh_process(tmp_path):
    frame = pd.DataFrame({"start": pd.period_range("2031-02", periods=5000, freq="D")})
    frame.to_parquet(tmp_path / "a")
    source = Arrow(tmp_path)
    assert source[1] == {"start": pd.Period("2031-02-02")}
    pickled = pickle.dumps(source)
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[1]['start'])"
    assert len(pickled) < 2000
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled) == b"2031-02-02\n"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("form", ["parquet", "file lz4", "stream zstd"])
def test_forks_and_threads_read_at_once_and_share_what_they_decode(tmp_path, form):
    path = write(tmp_path / "a", {"id": range(400), "odd": [False, True] * 200}, form, chunk=20)
    source = Arrow(path)

    def read(seed):
        for rows in np.random.default_rng(seed).permutation(400).reshape(-1, 8):
            taken = source._take(rows)
            assert (taken["id"] == rows).all() and (taken["odd"] == rows % 2).all()

    def read_on_threads():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(read, range(os.getpid(), os.getpid() + 3)))

    forks = [multiprocessing.get_context("fork").Process(target=read_on_threads) for _ in range(3)]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()
    assert [fork.exitcode for fork in forks] == [0, 0, 0]
    # Blanked behind the source's back: only what the forks decoded can give the rows now.
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert ids(source) == list(range(400))


def test_many_files_hold_one_descriptor_until_the_source_goes(tmp_path):
    for row in range(200):
        write(tmp_path / f"{row:03}", {"id": [row]}, FORMS[row % 5])
    before = len(os.listdir("/dev/fd"))
    source = Arrow(tmp_path)
    assert source._take(np.arange(200))["id"].tolist() == list(range(200))
    assert len(os.listdir("/dev/fd")) <= before + 1
    del source
    assert len(os.listdir("/dev/fd")) <= before
