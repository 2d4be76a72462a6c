import gzip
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

import batchkit as bk
from batchkit._core._errors import SourceError
from batchkit.sources._tables._arrow import Arrow
from batchkit.sources._tables._frames import arrow_columns

pytestmark = pytest.mark.main_env("pyarrow")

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
    taken, samples = source.read(rows, np.empty), source.__getitems__(rows.tolist())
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
    for row in source[1], *source.__getitems__([1, 1]), source.read(np.array([1]), np.empty):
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
            source.read(np.array([0, row]), np.empty)


def test_what_lies_beside_the_shards_is_left_out(tmp_path, pa):
    write(tmp_path / "b.arrow", {"s": pa.array(["b"], pa.large_string()), "id": [1]}, "stream")
    pd.DataFrame({"id": [0], "s": pd.Categorical(["a"])}, index=[9]).to_parquet(tmp_path / "a.pq")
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


def test_clash_names_the_two_files_that_clash_not_one_of_nulls(tmp_path):
    for name, value in {"a": None, "b": [1], "c": [], "d": ["x"]}.items():
        write(tmp_path / name, {"x": [value]})
    with pytest.raises(SourceError, match=r"int64> in .*/b but .*string> in .*/d"):
        Arrow(tmp_path)


def test_packed_or_copied_shard_is_refused(tmp_path):
    path = write(tmp_path / "0.parquet", {"id": [1]})
    packed = tmp_path / "1.parquet.gz"
    packed.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(SourceError, match=r"1\.parquet\.gz is not a Parquet"):
        Arrow(tmp_path)
    write(packed, {"id": [2]})
    assert ids(Arrow(tmp_path)) == [1, 2]
    write(tmp_path / "0.feather", {"id": [1]}, "file")
    with pytest.raises(SourceError, match=r"copies: 0\.parquet, 0\.feather"):
        Arrow(tmp_path)


@pytest.mark.parametrize("form", ["parquet", "file"])
@pytest.mark.parametrize("order", [1, -1])
def test_null_columns_give_the_rows_of_one_clean_file(tmp_path, pa, form, order):
    columns = {
        "text": ([None, None], ["a", None]),
        "n": ([None, None], [1, 2]),
        "score": ([None, None], [0.5, 1.5]),
        "time": ([None, None], list(pd.to_datetime(["2031-02-03", "2031-02-04"]))),
        "tokens": ([[], None], [[1, 2], [3]]),
        "gaps": ([[None], []], [[0.5], []]),
        "deep": ([[[]], []], [[[1]], [[2]]]),
        "meta": ([{"a": None, "b": [1]}, None], [{"a": 0.5, "b": []}, {"a": 1.5, "b": []}]),
        "boxes": ([[], [None]], [[{"x": 1}], []]),
    }
    (tmp_path / "d").mkdir()
    for at, part in enumerate([0, 1][::order]):
        write(tmp_path / f"d/{at}", {k: v[part] for k, v in columns.items()}, form, chunk=1)
    whole = {name: [v for part in parts[::order] for v in part] for name, parts in columns.items()}
    clean = Arrow(write(tmp_path / "clean", whole, form))
    source = pickle.loads(pickle.dumps(Arrow(tmp_path / "d")))
    assert repr(list(source)) == repr(list(clean))
    assert repr(source.read([3, 0, 1, 2], np.empty)) == repr(clean.read([3, 0, 1, 2], np.empty))


def test_null_matches_maps_fixed_lists_and_tensors(tmp_path, pa):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 1, 1), "i1"))
    for name, kind, value in ("a", pa.null(), None), ("b", pa.float32(), 1):
        table = {
            "map": pa.array([[("k", value)]], pa.map_(pa.string(), kind)),
            "pair": pa.array([[value] * 2], pa.list_(kind, 2)),
            "tensor": tensor if value else [None],
        }
        write(tmp_path / name, table, "file")
    expected = {"map": [("k", None)], "pair": np.full(2, np.nan, "f4"), "tensor": None}
    assert repr(Arrow(tmp_path)[0]) == repr(expected)


def test_shards_that_pandas_wrote_from_little_or_nothing_are_read(tmp_path):
    month = pd.Period("2031-02", "M")
    pd.DataFrame().to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"s": [], "p": []}).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(SourceError, match=r"no rows in .*0\.parquet' and 1 more"):
        Arrow(tmp_path)
    pd.DataFrame({"s": [None], "p": [None]}).to_parquet(tmp_path / "2.parquet")
    pd.DataFrame({"s": ["a"], "p": [month]}).to_parquet(tmp_path / "3.parquet")
    assert list(Arrow(tmp_path)) == [{"s": None, "p": None}, {"s": "a", "p": month}]


def test_named_index_that_pandas_saved_is_a_field(tmp_path):
    pd.DataFrame({"x": [1]}, index=pd.Index(["a"], name="key")).to_parquet(tmp_path / "a")
    assert list(Arrow(tmp_path)) == [{"x": 1, "key": "a"}]


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("fields", [None, {"meta.n": bk.Stack("int8")}])
def test_lists_of_objects_are_lists_even_in_a_batch_of_empty_ones(tmp_path, pa, in_file, fields):
    lists = {
        "tags": [[], [], ["a"], []],
        "deep": [[[]], [[]], [["a"]], []],
        "boxes": [[], [], [{"name": "a"}], []],
        "map": [[], [], [("k", "v")], []],
    }
    table = pa.table(
        {
            **lists,
            "map": pa.array(lists["map"], pa.map_(pa.string(), pa.string())),
            "meta": [{"n": n, "tags": tags} for n, tags in enumerate(lists["tags"])],
            "tokens": pa.array([[], [], [1], [2]], pa.list_(pa.int16())),
        }
    )
    source = Arrow(write(tmp_path / "a", table)) if in_file else table
    for start, batch in zip((0, 2), bk.Loader(source, 2, fields=fields), strict=True):
        for name, values in lists.items():
            assert repr(batch[name]) == repr(values[start : start + 2])
        assert repr(batch["meta"]["tags"]) == repr(batch["tags"])
        assert batch["meta"]["n"].tolist() == [start, start + 1]
        assert batch["tokens"].dtype == np.int16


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


def spoil(path, good, bad):
    assert good in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(good, bad))
    return path


OFFSETS = [np.array([0, 3, end, 6], "i4").tobytes() for end in (5, 2**30)]


def test_damaged_offset_that_pyarrow_would_follow_is_an_error_not_a_crash(tmp_path, pa):
    maps = pa.MapArray.from_arrays([0, 3, 5, 6], list("abcdef"), range(6))
    views = pa.array(["a" * 20] * 3, pa.string_view())
    places = (b"aaaa" + np.array([0, at], "i4").tobytes() for at in (40, 2**30))
    words = pa.array(["one two three four"] * 3, pa.string_view())
    shifted = (b"one " + np.array([0, at], "i4").tobytes() for at in (36, 33))
    for at, (values, change) in enumerate([(maps, OFFSETS), (views, places), (words, shifted)]):
        path = spoil(write(tmp_path / str(at), {"x": values}, "file"), *change)
        with pytest.raises(SourceError, match="row 2: the value of 'x'"):
            Arrow(path)[2]


@pytest.mark.parametrize("count", [-1, 2**63 - 1])
def test_impossible_row_count_is_refused(tmp_path, pa, count):
    path = write(tmp_path / "a", pa.table({"x": range(777)}).select([]), "stream", 777)
    with pytest.raises(SourceError, match="damaged"):
        Arrow(spoil(path, np.int64(777).tobytes(), np.int64(count).tobytes()))


def test_damaged_dictionary_is_not_decoded_to_match_another_file(tmp_path, pa):
    lists = pa.array([[None] * 3, [None] * 2, [None]])
    coded = pa.DictionaryArray.from_arrays([2, 1], lists)
    spoil(write(tmp_path / "0.arrow", {"x": coded}, "file"), *OFFSETS)
    write(tmp_path / "1.arrow", {"x": [[1]]}, "file")
    with pytest.raises(SourceError, match=r"0\.arrow.* damaged"):
        Arrow(tmp_path)[0]


@pytest.mark.parametrize(
    ("good", "bad"), [(b"Paris", b"Parix"), (b'"freq"', b'"frex"'), (b"when", b"wh\xff\xff")]
)
def test_damaged_schema_is_an_error_that_names_the_file(tmp_path, pa, good, bad):
    table = {
        "when": pa.array([1], pa.timestamp("s", "Europe/Paris")),
        "period": pa.array(pd.period_range("2031", periods=1, freq="D")),
    }
    with pytest.raises(SourceError, match=r"/a\b"):
        Arrow(spoil(write(tmp_path / "a", table, "file"), good, bad))[0]


@pytest.mark.parametrize("form", ["parquet", "file"])
def test_changed_file_is_an_error_not_a_wrong_row(tmp_path, form):
    path = write(tmp_path / "a", {"id": [1, 2]}, form)
    os.utime(path, (1, 1))
    source = Arrow(path)
    assert source[0] == {"id": 1}
    write(path, {"id": [3, 4]}, form)
    for read in source.__getitem__, lambda row: source.read(np.array([row]), np.empty):
        with pytest.raises(SourceError, match="has changed"):
            read(0)


@pytest.mark.parametrize("workers", [0, 1])
def test_one_of_many_files_that_has_changed_is_an_error_in_the_next_pass(tmp_path, workers):
    paths = [write(tmp_path / f"{n}.parquet", {"id": [2 * n, 2 * n + 1]}) for n in range(3)]
    with bk.Loader(Arrow(tmp_path), 6, num_workers=workers, backend="numpy") as loader:
        assert [batch["id"].tolist() for batch in loader] == [list(range(6))]
        os.utime(paths[1], (1, 1))
        with pytest.raises(SourceError, match=r"1\.parquet has changed"):
            list(loader)


def test_fingerprint_follows_the_data_not_its_place(tmp_path):
    path = write(tmp_path / "a", {"id": [1, 2, 3, 4]})
    fingerprint = Arrow(path).fingerprint()
    assert Arrow(shutil.copy(path, tmp_path / "b")).fingerprint() == fingerprint
    assert Arrow(write(path, {"id": [1, 3, 2, 4]})).fingerprint() != fingerprint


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
            taken = source.read(rows, np.empty)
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
    assert source.read(np.arange(200), np.empty)["id"].tolist() == list(range(200))
    assert len(os.listdir("/dev/fd")) <= before + 1
    del source
    assert len(os.listdir("/dev/fd")) <= before
