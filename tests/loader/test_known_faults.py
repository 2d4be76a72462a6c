"""Faults that people have met in other loaders, each from the source to the delivered batch."""

import gzip
import itertools
import json
import threading

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows, everything, indices, plain


def test_lists_are_not_transposed_or_cut_and_a_mask_comes_from_lengths(workers):
    rows = [
        {"v": [1, 2, 3], "tags": ["a"], "ids": [7, 0]},
        {"v": [4, 5, 6], "tags": ["b", "c"], "ids": [7, 8, 0]},
    ]
    (batch,) = bk.Loader(rows, 2, fields={"ids": bk.Pad(0, mask="m")}, **workers)
    assert plain(batch) == {
        "v": [[1, 2, 3], [4, 5, 6]],
        "tags": [["a"], ["b", "c"]],
        "ids": [[7, 0, 0], [7, 8, 0]],
        "m": [[1, 1, 0], [1, 1, 1]],
    }


def test_dtypes_are_kept_and_to_casts_only_floats(backend, workers):
    row = {"id": np.int32(16_777_217), "x": 0.5, "half": np.float16(2), "flag": True, "name": "a"}
    (batch,) = bk.Loader([row], backend=backend, **workers)

    def dtypes(batch):
        return [str(field.dtype) for field in list(bk.convert(batch, "numpy").values())[:4]]

    double = "float32" if backend == "jax" else "float64"  # JAX's own x64 setting decides.
    assert dtypes(batch) == ["int32", double, "float16", "bool"]
    assert dtypes(batch.to("float16")) == ["int32", "float16", "float16", "bool"]
    whole = {name: [value] for name, value in row.items()}, [0], [True], 0, 0
    assert everything(batch.to("float16")) == everything(batch.to("cpu")) == whole


@pytest.mark.backend("jax")
def test_jax_does_not_wrap_a_large_id_round(workers):
    with pytest.raises(bk.BackendError, match=r"field 'id'.* 5000000000"):
        list(bk.Loader([{"id": np.int64(5_000_000_000)}], backend="jax", **workers))


def test_without_workers_a_lock_is_listed_like_any_object():
    lock = threading.Lock()
    assert list(bk.Loader([{"lock": lock}])) == [{"lock": [lock]}]


@pytest.mark.parametrize(
    "name", ["object", "records", pytest.param("bfloat16", marks=pytest.mark.main_env("ml_dtypes"))]
)
def test_rare_dtypes_arrive_equal_and_writable(name, workers):
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401
    dtype = [("id", ">i2"), ("at", [("xy", "f4", (2,))])] if name == "records" else name
    values = np.arange(6).astype(dtype).reshape(2, 3)
    (batch,) = bk.Loader(list(values), 2, **workers)
    assert batch.dtype.newbyteorder("=") == values.dtype.newbyteorder("=")
    assert batch.shape == values.shape and (batch == values).all()
    batch[0] = batch[1]
    assert (batch == values[1]).all()


def drawing(length, **options):
    return bk.Loader(Rows(length, lambda i: {"x": np.random.rand()}), 2, **options)


def test_set_epoch_reaches_workers_that_are_running(workers):
    second = drawing(8, shuffle=True)
    list(second)
    expected = list(map(everything, second))
    with drawing(8, shuffle=True, **workers) as loader:
        loader.set_epoch(7)
        next(iter(loader))
        loader.set_epoch(1)
        assert list(map(everything, loader)) == expected
    assert indices(drawing(8, shuffle=True, seed=1, **workers)) != [
        rows for _, rows, *_ in expected
    ]


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle_window": 5}], ids=str)
def test_a_state_counts_what_was_delivered_not_what_was_prefetched(options, workers):
    with drawing(12, **options, **workers) as loader:
        states, batches = [], []
        for _ in range(3):
            for batch in loader:
                batches.append(everything(batch))
                states.append(loader.state_dict())
    with drawing(12, **options, **workers) as resumed:
        for done, left in [(6, 6), (7, 5), (9, 3), (12, 6)]:  # At an epoch's end, and inside one.
            resumed.load_state_dict(states[done - 1])
            assert list(map(everything, resumed)) == batches[done : done + left]


def test_no_worker_reads_the_rows_before_a_resume(workers):
    loader = bk.Loader(Rows(1000), shuffle=True)
    batches = iter(loader)
    before = {batch.indices[0] for batch in itertools.islice(batches, 900)}

    def read(row):
        assert row not in before
        return {"i": row}

    resumed = bk.Loader(Rows(1000, read), shuffle=True, **workers)
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == indices(batches)


def test_json_floats_are_those_of_the_standard_library(workers, tmp_path):
    line = '{"x": [' + ", ".join(f"0.{n:04}" for n in range(2000)) + "]}"
    (tmp_path / "a.jsonl").write_text(line)
    (batch,) = bk.Loader(bk.sources.JsonLines(tmp_path), **workers)
    assert batch["x"].tolist() == [json.loads(line)["x"]]


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_one_untidy_megabyte_gives_every_row_to_any_number_of_workers(pack, count, tmp_path):
    rows = [{"id": row, "text": f"{row}\u2028".ljust(2600, "x")} for row in range(400)]
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "data.json").write_bytes(pack(text.encode()))
    source = bk.sources.JsonLines(tmp_path / "data.json")
    assert (len(source), source[399]) == (400, rows[399])
    batches = bk.Loader(source, 64, collate_fn=list, num_workers=count)
    assert [row for batch in batches for row in batch] == rows


def test_a_lead_time_and_missing_values_at_the_end_of_a_series(workers, tmp_path):
    (tmp_path / "data.json").write_text(
        '{"start": "2031-02-03", "target": [1, NaN, "NaN", null, 5, 6, 7, 8]}'
    )
    series = bk.timeseries.Series.load(tmp_path / "data.json", "D")
    (batch,) = bk.Loader(bk.timeseries.Windows(series, 2, 2, lead_time=2), 9, **workers)
    assert batch["future_target"].tolist() == [[5, 6], [6, 7], [7, 8]]
    assert batch["past_observed_values"].tolist() == [[1, 0], [0, 0], [0, 0]]


def test_a_random_filter_may_pass_nothing_for_many_cycles(workers):
    rarely = bk.transforms.Filter(lambda row: bk.rng().random() < 0.02)
    loader = bk.Loader([{"i": 7}], 2, transform=rarely, batches_per_epoch=3, **workers)
    assert plain(list(loader)) == [{"i": [7, 7]}] * 3
