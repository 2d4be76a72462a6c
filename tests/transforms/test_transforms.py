import numpy as np
import pytest

import batchkit as bk
from batchkit.transforms import Cast, Filter, FlatMap, Map, Rename, Select
from tests.support import plain

SAMPLE = {"x": [1, 2], "meta": {"id": 300, "name": "a"}, "a.b": 0.1}


def through(transform, sample=SAMPLE):
    (batch,) = bk.Loader([sample], transform=transform)
    return batch


def test_select_keeps_fields_in_the_order_asked():
    assert list(through(Select("a.b", "x"))) == ["a.b", "x"]
    assert plain(through(Select(["meta.id"]))) == {"meta": {"id": [300]}}


def test_rename_keeps_the_place_and_can_swap():
    batch = through(Rename({"meta.id": "number", "a.b": "x"}, x="a.b"))
    assert list(batch) == ["a.b", "meta", "x"]
    assert plain(batch["meta"]) == {"number": [300], "name": ["a"]}
    assert plain(batch["x"]) == [0.1]


def test_cast_gives_the_dtype_and_rounds_only_floats():
    batch = through(Cast({"meta.id": np.int16, "a.b": "float32"}, x="uint8"))
    fields = batch["meta"]["id"], batch["a.b"], batch["x"]
    assert [field.dtype for field in fields] == [np.int16, np.float32, np.uint8]
    assert plain(fields) == [[300], [float(np.float32(0.1))], [[1, 2]]]
    assert SAMPLE["meta"]["id"] == 300 and type(SAMPLE["x"]) is list


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (Select("y"), r"Select.*row 0.*no field 'y', only \['x', 'meta', 'a.b'\]"),
        (Rename(x="meta"), "two fields would be named 'meta'"),
        (Cast({"meta.id": "uint8"}), "'meta.id' holds 300 in this row, which uint8 cannot hold"),
        (Cast({"a.b": int}), "holds 0.1"),
        (Cast({"meta.name": int}), "holds a str"),
        (Map(len) + Select("x"), "needs a mapping"),
        (FlatMap(dict), "returned one dict"),
    ],
)
def test_a_transform_that_would_lose_a_value_says_so(transform, words):
    with pytest.raises(bk.SampleError, match=words):
        through(transform)


def test_transforms_and_functions_join_on_either_side():
    chain = abs + (Filter(bool) + FlatMap(range)) + float
    assert repr(chain) == "Map(abs) + Filter(bool) + FlatMap(range) + Map(float)"
    assert plain(list(bk.Loader([-2, 0, 1], 9, transform=chain))) == [[0.0, 1.0, 0.0]]
    with pytest.raises(TypeError, match="function"):
        Map("name")


@pytest.mark.gluonts
def test_a_bare_gluonts_transformation_is_refused_with_the_way_to_wrap_it():
    from gluonts.transform import Identity

    with pytest.raises(TypeError, match=r"gluonts\.Transform"):
        bk.Loader([SAMPLE], transform=Identity())


@pytest.mark.backend("torch")
def test_cast_reads_a_dtype_as_the_field_rules_do():
    import torch

    (batch,) = bk.Loader([{"x": 1}], transform=bk.transforms.Cast(x=torch.float16))
    assert batch["x"].dtype == "float16"
    with pytest.raises(TypeError, match="another width in each framework"):
        bk.transforms.Cast(x="float")
