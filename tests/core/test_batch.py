import copy
import pickle

import numpy as np
import pytest

import batchkit as bk
from batchkit._core._batch import Origin, with_origin
from tests.support import everything, plain

ORIGIN = Origin(np.array([41, 7, 7]), 2, 3, 5)


def batch_of(kind, backend="numpy"):
    sample = {"tok": 30001, "x": np.float32(0.5), "name": "a", "day": np.datetime64("2031-02-03")}
    fields = bk.batchify([sample] * 3, backend)
    return with_origin(dict(fields) if kind is bk.Batch else tuple(fields.values()), ORIGIN)


def dtypes(batch):
    return {key: bk.convert(batch[key], "numpy").dtype.name for key in ("tok", "x")}


def test_batchify_numbers_rows_by_position():
    for batch in (bk.batchify([{"a": 1}] * 2), bk.batchify([(1,)] * 2)):
        assert everything(batch)[1:] == ([0, 1], [True, True], None, None)
        assert (batch.size, batch.indices.dtype, batch.valid.dtype) == (2, np.int64, bool)


def test_rows_are_attributes_never_fields(backend):
    batch = bk.batchify([{"indices": 9, "size": 8}], backend)
    assert (lambda **fields: plain(fields))(**batch) == {"indices": [9], "size": [8]}
    assert (type(batch.indices), batch.indices.tolist(), batch.size) == (np.ndarray, [0], 1)
    x, y = bk.batchify([(1, 2)], backend)
    assert plain([x, y]) == [[1], [2]]


WAYS = {
    "to": lambda batch, backend: batch.to("cpu"),
    "cast": lambda batch, backend: batch.to("float16"),
    "copy": lambda batch, backend: batch.copy(),
    "copy.copy": lambda batch, backend: copy.copy(batch),
    "deepcopy": lambda batch, backend: copy.deepcopy(batch),
    "pickle": lambda batch, backend: pickle.loads(pickle.dumps(batch)),
    "old pickle": lambda batch, backend: pickle.loads(pickle.dumps(bk.convert(batch), 0)),
    "serde": lambda batch, backend: bk.serde.loads(bk.serde.dumps(batch), backend),
    "convert": lambda batch, backend: bk.convert(batch, "numpy"),
    "nested": lambda batch, backend: bk.convert({"in": [batch]}, "numpy")["in"][0],
}


@pytest.mark.parametrize("kind", [bk.Batch, bk.TupleBatch])
@pytest.mark.parametrize("way", WAYS)
def test_attributes_are_kept(kind, way, backend):
    batch = batch_of(kind, backend)
    after = WAYS[way](batch, backend)
    assert type(after) is kind and after is not batch
    assert everything(after) == (plain(batch), [41, 7, 7], [True, True, False], 3, 5)
    assert after.size == 3


def test_union_keeps_the_attributes_from_either_side():
    batch = batch_of(bk.Batch)
    left, right = batch | {"tok": 0}, {"tok": 0, "new": 1} | batch
    assert (left["tok"], right["tok"] is batch["tok"], right["new"]) == (0, True, 1)
    batch |= {"more": 2}
    for merged in (left, right, batch, bk.Batch() | batch):
        assert (type(merged), merged.indices.tolist(), merged.step) == (bk.Batch, [41, 7, 7], 5)
    assert "more" not in left


@pytest.mark.parametrize("attribute", ["indices", "valid", "size", "epoch", "step"])
def test_rebuilt_batch_points_to_index_field(attribute):
    batch = batch_of(bk.Batch)
    for rebuilt in (bk.Batch(batch), bk.Batch(batch.items()), bk.TupleBatch(batch.values())):
        assert len(rebuilt) == 4
        with pytest.raises(AttributeError, match=f"(?s)no '{attribute}'.*index_field"):
            getattr(rebuilt.to("cpu").copy(), attribute)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (["float16"], {}),
        (["half"], {}),
        ([np.float16], {}),
        ([None, np.dtype("f2")], {}),
        (["cpu", "float16"], {"non_blocking": True}),
        ([], {"device": "cpu", "dtype": "float16"}),
    ],
)
def test_to_casts_floats_only(backend, args, kwargs):
    batch = batch_of(bk.Batch, backend)
    cast = batch.to(*args, **kwargs)
    assert dtypes(cast) == {**dtypes(batch), "x": "float16"}
    assert (dtypes(batch)["x"], plain(cast)) == ("float32", plain(batch))
    assert type(cast["x"]) is type(batch["x"])


@pytest.mark.backend("torch", "tensorflow")
def test_to_takes_any_frameworks_dtype(backend):
    import tensorflow as tf
    import torch

    batch = batch_of(bk.Batch, backend)
    for dtype in (torch.float16, tf.float16):
        assert dtypes(batch.to(dtype)) == {**dtypes(batch), "x": "float16"}
    for dtype in (torch.bfloat16, tf.bfloat16, "bfloat16"):
        if backend == "mxnet":
            with pytest.raises(bk.BackendError, match="field 'x': mxnet has no dtype for bfloat16"):
                batch.to(dtype)
        else:
            assert dtypes(batch.to(dtype))["x"] == "bfloat16"
            assert dtypes(batch.to(dtype).to("float32")) == dtypes(batch)


@pytest.mark.parametrize("dtype", [np.int32, "int32", bool, "complex64"])
def test_to_refuses_a_dtype_that_is_not_a_float(backend, dtype):
    with pytest.raises(TypeError, match=r"(?s)casts floats.*bk\.Stack\(dtype"):
        batch_of(bk.Batch, backend).to(dtype)


def test_to_refuses_a_misspelt_option(backend):
    with pytest.raises(TypeError):
        batch_of(bk.Batch, backend).to(dtpye="float16")


def test_to_names_the_field_that_cannot_go_to_a_device(backend):
    with pytest.raises(bk.BackendError, match=r"field 'tok'.*'abacus'"):
        batch_of(bk.Batch, backend).to("abacus")


@pytest.mark.backend("torch")
def test_to_moves_nested_tensors_and_leaves_text_and_dates_on_the_host():
    import torch

    batch = batch_of(bk.Batch, "torch") | {"in": [{"y": torch.ones(1, requires_grad=True)}]}
    moved = batch.to(torch.device("meta"), torch.float64, non_blocking=True)
    assert (moved["tok"].device.type, moved["tok"].dtype) == ("meta", torch.int64)
    assert moved["in"][0]["y"].is_meta and moved["in"][0]["y"].requires_grad
    assert (moved["name"], moved["day"].dtype, moved.indices[0]) == (["a"] * 3, "M8[D]", 41)
    assert batch.to(moved["x"])["x"].dtype == torch.float64
