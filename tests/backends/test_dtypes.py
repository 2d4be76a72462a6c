"""dtypes are kept; where a framework lacks one, values are kept or an error names the field."""

import numpy as np
import pytest

import batchkit as bk
from tests.support import plain

CHANGED = {
    "jax": {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"},
    "mxnet": {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"},
}


def through(backend, array):
    """The ways in which an array reaches a framework, each brought back to numpy."""
    batched = bk.batchify([{"v": array}] * 2, backend)["v"]
    converted = bk.convert({"v": array}, backend)["v"]
    with bk.use_backend(backend) as batcher:
        assert batcher.owns(batched) and batcher.owns(converted)
    return bk.convert(batched, "numpy")[1, ...], bk.convert(converted, "numpy")


@pytest.mark.parametrize("code", [*"?bBhHiIlLqQefdFD", ">i4", ">f4"])
def test_every_dtype_and_shape_is_kept(backend, code):
    name = np.dtype(code).name
    for shape in [(), (0,), (2, 0), (3,), (2, 3)]:
        array = np.arange(1, np.prod(shape) + 1).reshape(shape).astype(code)
        if backend == "mxnet" and "complex" in name:
            with pytest.raises(bk.BackendError, match=f"field 'v': mxnet has no dtype for {name}"):
                through(backend, array)
            continue
        for back in through(backend, array):
            assert back.dtype.name == CHANGED.get(backend, {}).get(name, name)
            assert (back.shape, back.tolist()) == (shape, array.tolist())


@pytest.mark.parametrize("code", "bBhHiIlL")
def test_extreme_integers_are_exact_or_an_error(backend, code):
    limits = np.iinfo(code)
    array = np.array([limits.min, limits.max], code)
    if (backend, code) in [("jax", "l"), ("jax", "L"), ("mxnet", "L")]:
        with pytest.raises(bk.BackendError, match=r"field 'v': .* cannot hold -?\d{19,20}\.\n"):
            through(backend, array)
    else:
        assert [back.tolist() for back in through(backend, array)] == [array.tolist()] * 2


def test_int32_is_not_rounded_through_a_float(backend):
    back = bk.convert(bk.batchify([{"id": np.int32(16_777_217)}], backend), "numpy")["id"]
    assert (back.dtype, back.tolist()) == (np.int32, [16_777_217])


@pytest.mark.backend("jax")
def test_jax_follows_its_own_x64_setting():
    import jax

    samples = [{"meta": {"id": np.int64(5_000_000_000)}, "x": 0.1}]
    with pytest.raises(bk.BackendError, match=r"(?s)'meta.id'.*5000000000.*jax_enable_x64"):
        bk.batchify(samples, "jax")
    # The last JAX for Python 3.10 has it only as an experiment.
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        assert plain(bk.batchify(samples, "jax")) == {"meta": {"id": [5_000_000_000]}, "x": [0.1]}


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_bfloat16_is_kept_where_the_framework_has_it(backend, shape):
    import ml_dtypes

    array = np.full(shape, 1.5, ml_dtypes.bfloat16)
    if backend == "mxnet":
        with pytest.raises(bk.BackendError, match="field 'v': mxnet has no dtype for bfloat16"):
            through(backend, array)
    else:
        assert "bfloat16" in str(bk.convert(array, backend).dtype)
        for back in through(backend, array):
            assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


def test_rare_dtypes_are_kept_or_refused_by_name(backend):
    import ml_dtypes

    kinds = [kind for kind in vars(ml_dtypes).values() if isinstance(kind, type)]
    for kind in [np.longdouble, *(kind for kind in kinds if issubclass(kind, np.generic))]:
        array = np.ones(3, kind)
        try:
            backs = through(backend, array)
        except bk.BackendError as error:
            assert str(error).startswith(f"field 'v': {backend} has no dtype for {array.dtype}")
        else:
            assert all(back.dtype == kind and (back == array).all() for back in backs), kind


@pytest.mark.parametrize("dtype", ["M8[D]", "m8[s]", "U2", "S2", "O", [("a", "f4")]])
def test_dates_text_and_records_stay_on_the_host(backend, dtype):
    array = np.arange(2).astype(dtype)
    for made in (bk.batchify([{"v": array}], backend)["v"][0], bk.convert(array, backend)):
        assert (type(made), made.dtype, made.tolist()) == (np.ndarray, array.dtype, array.tolist())


@pytest.mark.backend("mxnet")
@pytest.mark.parametrize("numpy_semantics", [False, True])
def test_mxnet_gives_nd_or_on_request_np(numpy_semantics):
    import mxnet as mx

    samples = [{"x": np.float32(1.5), "none": []}]
    with mx.util.np_shape(numpy_semantics), mx.util.np_array(numpy_semantics):
        nd, as_np = bk.batchify(samples, "mxnet"), bk.MXNetBatcher(api="np")(samples)
        for batch, kind in [
            (nd, mx.nd.NDArray),
            (as_np, mx.np.ndarray),
            (as_np.to("cpu:1", "float16"), mx.np.ndarray),
            (bk.convert(nd, bk.MXNetBatcher(api="np")), mx.np.ndarray),
            (bk.convert(as_np, "mxnet"), mx.nd.NDArray),
        ]:
            assert {type(tensor) for tensor in batch.values()} == {kind}
            assert plain(batch) == {"x": [1.5], "none": [[]]}
        assert mx.is_np_shape() == numpy_semantics
    with pytest.raises(ValueError, match="'nd' or 'np'"):
        bk.MXNetBatcher(api="sym")
