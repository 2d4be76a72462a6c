"""Series that stay in their files give what they give in memory."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.timeseries import Series, Windows

pytestmark = [pytest.mark.main_env("pyarrow"), pytest.mark.filterwarnings("ignore::FutureWarning")]

START = pd.Timestamp("2031-02-01 04:15")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def write(path, columns, rows=2):
    import pyarrow as pa

    table = pa.table(columns)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, rows)
    return path


def batch_of(series, **options):
    windows = Windows(series, 6, 2, min_past=0, **options)
    (batch,) = bk.Loader(windows, len(windows))
    return dict(batch), {name: each.dtype for name, each in batch.items()}


def assert_same(path, freq=None, **options):
    mapped, read = (Series.load(path, freq, mmap=mmap, **options) for mmap in (True, False))
    ids = read.item_ids[::-2]
    pairs = [(mapped, read), (pickle.loads(pickle.dumps(mapped.select(ids))), read.select(ids))]
    for ours, wanted in pairs:
        assert (ours.freq, ours.item_ids) == (wanted.freq, wanted.item_ids)
        np.testing.assert_equal(list(ours), list(wanted))
        for more in ({}, {"scale": "standard", "lags": [1, 4], "holdout": 1, "min_observed": 1}):
            np.testing.assert_equal(batch_of(ours, **more), batch_of(wanted, **more))


@pytest.mark.parametrize("form", ["file", "nested", "lz4", "parquet"])
@pytest.mark.parametrize(("freq", "dimensions"), [("15min", ()), ("B", (2,))], ids=str)
@pytest.mark.gluonts
def test_what_gluonts_wrote_is_mapped(tmp_path, form, freq, dimensions):
    from gluonts.dataset.arrow import ArrowWriter, ParquetWriter

    writer = {
        "file": ArrowWriter(),
        "nested": ArrowWriter(flatten_arrays=False),
        "lz4": ArrowWriter(compression="lz4"),
        "parquet": ParquetWriter(),
    }[form]
    rng = np.random.default_rng(0)
    records = [
        {
            "item_id": f"item {steps}",
            "start": pd.Period(START + pd.Timedelta(days=steps), freq),
            "target": rng.choice([1.5, -2, 7, np.nan], (*dimensions, steps)).astype("f4"),
            "feat_static_cat": np.array([steps, 1]),
            "feat_static_real": np.array([steps / 3]),
            "feat_dynamic_real": rng.random((2, steps + 2)),
            "feat_dynamic_cat": rng.integers(0, 9, (1, steps + 2)),
            "past_feat_dynamic_real": rng.random((3, steps), "f4"),
        }
        for steps in range(11, 16)
    ]
    for number, part in enumerate([records[:3], records[3:]]):
        writer.write_to_file(part, tmp_path / f"{number}{writer.suffix}")
    assert_same(tmp_path, freq)


@pytest.mark.parametrize("kind", ["float16", "float32", "float64", "uint8", "int32", "int64"])
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_any_numbers_with_nulls_are_mapped(tmp_path, kind, dtype):
    import pyarrow as pa

    rows = [[1, None, 3, 4, 5, 6], [7, 8, 9, None, 2, 1], [5, 5, None, None, 6, 7]]
    target = pa.array(rows, pa.large_list(pa.float32())).cast(
        pa.large_list(pa.type_for_alias(kind))
    )
    columns = {"start": ["2031-01-05"] * 3, "target": target, "feat_static_cat": [4, 5, 6]}
    assert_same(write(tmp_path / "data.arrow", columns), "W", dtype=dtype)


def test_the_layout_of_gift_eval_gives_its_own_frequency(tmp_path):
    import pyarrow as pa

    target = pa.array(np.arange(48).reshape(3, 2, 8).tolist(), pa.list_(pa.list_(pa.float32()), 2))
    columns = {"item_id": list("abc"), "start": [START] * 3, "freq": ["5T"] * 3, "target": target}
    write(tmp_path / "data-00000-of-00001.arrow", columns)
    (tmp_path / "state.json").write_text('{\n  "_split": null\n}')
    assert Series.load(tmp_path, mmap=True).freq == "5min"
    assert_same(tmp_path)


def chronos(times, values="target", **more):
    rows = [times[:9], times[2:], times[1:7]]
    targets = [np.arange(len(row), dtype="f4") + 1 for row in rows]
    return {"id": list("abc"), "timestamp": rows, values: targets, **more}


def times_of(freq, start="2031-01-01", **options):
    return list(pd.date_range(start, periods=12, freq=freq, **options))


@pytest.mark.parametrize(
    ("times", "freq", "start"),
    [
        (times_of("30min"), "30min", "2031-01-01 01:00"),
        (times_of("B"), "B", "2031-01-03"),
        (times_of("ME"), "M", "2031-03"),
        (times_of("D", "2031-03-25", tz="Europe/Berlin"), "D", "2031-03-27"),
        ([time.date() for time in times_of("W-FRI")], "W-FRI", "2031-01-11/2031-01-17"),
        ([str(time) for time in times_of("h")], "h", "2031-01-01 02:00"),
        (list(range(5, 17)), "1", "7"),
    ],
    ids=["half hours", "business days", "month ends", "a zone", "dates", "text", "integers"],
)
def test_the_layout_of_chronos_gives_its_ids_starts_and_frequency(tmp_path, times, freq, start):
    path = write(tmp_path / "data.arrow", chronos(times, "power", item_id=["x"] * 3))
    series = Series.load(path, mmap=True)
    assert (series.freq, series.item_ids) == (freq, ["a", "b", "c"])
    assert (str(series[1]["start"]), series[1]["target"].tolist()) == (start, [*range(1, 11)])
    assert_same(path)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (chronos(times_of("D")[:10] + times_of("D")[11:]), "row 1: series 'b' has the time"),
        (chronos(times_of("h")), "row 0: series 'a' .* where steps of 'D'"),
        (chronos(times_of("D")) | {"target": [[1]] * 3}, "9 values of 'timestamp' but 1 steps"),
        (chronos(times_of("D"), "wind", rain=[[1]] * 3), "has no 'target'.*'wind', 'rain'"),
    ],
    ids=["a gap", "another frequency", "too few values", "several lists"],
)
def test_times_that_do_not_fit_the_values_are_refused(tmp_path, columns, message, mmap):
    with pytest.raises(bk.SourceError, match=message):
        Series.load(write(tmp_path / "data.arrow", columns), "D", mmap=mmap)


def test_a_row_group_is_decoded_in_parts_into_a_cache_with_room_for_all(tmp_path, monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    monkeypatch.setattr("batchkit.sources._tables._arrow_file._PART_BYTES", 1000)
    monkeypatch.setattr("batchkit._files._storage._DEFAULT_LIMIT", 5000)
    target = list(np.arange(6000, dtype="f4").reshape(60, 100))
    pq.write_table(pa.table({"target": target}), tmp_path / "data.parquet", row_group_size=30)
    batches = Series.load(tmp_path, 1, mmap=True).__reader__.packed._batches.all
    assert max(batch.nbytes for batch in batches) < 1000
    assert_same(tmp_path, 1)


def test_a_tensor_keeps_its_dimensions(tmp_path):
    import pyarrow as pa

    target = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(48.0).reshape(3, 2, 8))
    assert_same(write(tmp_path / "data.arrow", {"target": target}), 1)


def test_files_without_dates_are_mapped(tmp_path):
    assert_same(write(tmp_path / "data.arrow", {"target": [[1.0, 2, 3, 4, 5]] * 3}), 1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"target": [[1], [2], [2**24 + 1]]}, "row 2: series 2.* too large for float32"),
        ({"target": [[1], None, [3]]}, "row 1: series 1 has no target"),
        ({"target": [["a"]] * 3}, "row 0: series 0 has target of type list"),
        ({"target": [[[1], [2]], [[1], [2, 3]], [[1], [2]]]}, "row 1: .* unequal length"),
        ({"target": [[[1]], [[1]], [[1], [2]]]}, "row 2: .* the width"),
        ({"target._np_shape": [[1], [1], [9]]}, "row 2: .* not of the shape"),
        ({"start": [START, None, START]}, "row 1: series 1 has the start"),
        ({"start": ["01/02/2031"] * 3}, "not a clear time"),
        ({"feat_dynamic_real": [[1], [1], [1, 2]]}, "row 2: series 2 has 2 steps of"),
        ({"feat_dynamic_cat": [[1], [None], [1]]}, "row 1: .* not a category's number"),
        ({"feat_static_real": [[1], [1, 2], [1]]}, "row 1: .* the width"),
        ({"feat_static_real": [[[1], [2]]] * 3}, "two axes"),
        ({"start": [[START]] * 3}, "a time of type list"),
        ({"feat_price": [1, 2, 3]}, "would be lost"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_place(tmp_path, columns, message):
    path = write(tmp_path / "data.arrow", {"start": [START] * 3, "target": [[1]] * 3} | columns)
    with pytest.raises(bk.SourceError, match=rf"data\.arrow.*{message}"):
        Series.load(path, "D", mmap=True)


def test_json_lines_cannot_be_mapped(tmp_path):
    (tmp_path / "data.json").write_text('{"target": [1]}\n')
    with pytest.raises(bk.SourceError, match="Leave mmap out"):
        Series.load(tmp_path, 1, mmap=True)


def test_a_changed_file_is_refused_and_has_another_fingerprint(tmp_path):
    path = write(tmp_path / "data.arrow", {"target": [[1.0, 2, 3]]})
    windows = Windows(Series.load(path, 1, mmap=True), 2, 1)
    before = windows.fingerprint()
    write(path, {"target": [[1.0, 2, 4]]})
    with pytest.raises(bk.SourceError, match="changed"):
        windows[0]
    assert Windows(Series.load(path, 1, mmap=True), 2, 1).fingerprint() != before


def test_neither_memory_nor_a_pickle_grows_with_the_points(tmp_path, monkeypatch):
    import pyarrow as pa

    monkeypatch.setattr("batchkit.timeseries._mapped._LARGE_TABLE", 1000)
    points = 600_000
    target = pa.ListArray.from_arrays([0, points], np.arange(points, dtype="f4"))
    path = write(tmp_path / "data.arrow", {"start": [START], "target": target})
    options = {"scale": "mean", "min_observed": 2, "time_features": ["hour_of_day", "age"]}
    wanted = Windows(Series.load(path, "min"), 8, 2, **options)
    tracemalloc.start()
    windows = Windows(Series.load(path, "min", mmap=True), 8, 2, **options)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(held, len(pickle.dumps(windows))) < points / 4
    with bk.Loader(windows, 8, sampler=windows.sampler(32), num_workers=2) as loader:
        for batch in loader:
            (same,) = bk.Loader(wanted, 8, sampler=batch.indices.tolist())
            np.testing.assert_equal(dict(batch), dict(same))
