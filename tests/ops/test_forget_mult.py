import functools
import importlib

import numpy as np
import pytest

import batchkit as bk
from batchkit._memory._arena import HEAP
from batchkit.ops import forget_mult, vjp
from tests.ops.reference import LENGTHS, assert_close, autodiff, case, expected, loop

OPTIONS = [{}, {"lengths": LENGTHS}, {"lengths": LENGTHS, "reverse": True}]


def as_on_a_gpu(framework, monkeypatch):
    module = importlib.import_module(f"batchkit.ops._{framework.name}")
    if framework.name == "jax":  # As in a JAX before 0.6.1, and with nothing compiled yet.
        monkeypatch.setattr(module, "buffer_callback", None)
        monkeypatch.setattr(module, "_compiled", module._compiled.__wrapped__)
    else:
        monkeypatch.setattr(module, "_suits_the_kernel", lambda *tensors: False)
    return forget_mult


@pytest.fixture(params=["kernel", "own operations"])
def either(request, framework, monkeypatch):
    return forget_mult if request.param == "kernel" else as_on_a_gpu(framework, monkeypatch)


def test_the_package_has_two_public_names():
    assert [name for name in dir(bk.ops) if name[0] != "_"] == bk.ops.__all__
    assert bk.ops.__all__ == ["forget_mult", "vjp"]


def test_a_case_worked_by_hand():
    f, x = np.full((3, 2, 1), 0.5), np.array([[8.0, 8], [4, 4], [2, 2]])[..., None]
    assert forget_mult(f, x, lengths=[3, 1])[..., 0].T.tolist() == [[4, 4, 3], [4, 4, 4]]
    backwards = forget_mult(f, x, np.full((2, 1), 2.0), lengths=[3, 1], reverse=True)
    assert backwards[..., 0].T.tolist() == [[5.5, 3, 2], [5, 2, 2]]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_padded_batch_gives_each_row_what_it_would_get_alone(backend, reverse):
    rng = np.random.default_rng(0)
    rows = [{name: rng.random((n, 3), np.float32) for name in "fx"} for n in (4, 1, 6)]
    fields = {"f": bk.Pad(time_major=True, lengths="n"), "x": bk.Pad(time_major=True)}
    batch = bk.batchify(rows, backend, fields=fields)
    h = forget_mult(batch["f"], batch["x"], lengths=batch["n"], reverse=reverse)
    assert (type(h), h.dtype) == (type(batch["x"]), batch["x"].dtype)
    end = 0 if reverse else -1
    alone = [loop(row["f"][:, None], row["x"][:, None], reverse=reverse)[end, 0] for row in rows]
    assert_close(h[end], np.stack(alone))


@pytest.mark.parametrize("options", OPTIONS, ids=["whole", "lengths", "reverse"])
def test_values_and_gradients_agree_with_a_loop_and_differences(framework, either, options):
    *inputs, weights = case()
    wanted = expected(*inputs, weights, **options)
    if options:
        for array in inputs[:2]:
            array[np.arange(7)[:, None] >= LENGTHS] = np.nan
    found = autodiff(framework, functools.partial(either, **options), inputs, weights)
    assert_close(found, wanted)
    if options == OPTIONS[1]:
        assert (found[0][2:, 2] == found[0][2, 2]).all()
        assert (found[0][:, 1] == inputs[2][1]).all()


@pytest.mark.parametrize("shape", [(1, 2, 1), (10, 1, 1)], ids=str)
def test_any_number_of_steps_works(framework, either, shape):
    *inputs, weights = case(shape)
    assert_close(autodiff(framework, either, inputs, weights), expected(*inputs, weights))


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)], ids=str)
def test_an_empty_batch_gives_an_empty_result(backend, shape):
    f, x, h0, _ = bk.convert(case(shape), backend)
    assert bk.convert(forget_mult(f, x, h0, lengths=[0] * shape[1]), "numpy").shape == shape


def test_float64_keeps_its_precision(framework, request):
    if framework.name == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    *inputs, weights = case(dtype="float64")
    found = autodiff(framework, forget_mult, inputs, weights)
    assert_close(found[0], loop(*inputs), 1e-15)
    assert_close(found, expected(*inputs, weights), 1e-8)


def test_half_precision_is_summed_in_float32(framework):
    *inputs, weights = case(dtype="float16")
    found = autodiff(framework, forget_mult, inputs, weights)
    assert {array.dtype.name for array in found} == {"float16"}
    assert_close(found, expected(*inputs, weights), 1e-3)
    assert (forget_mult(*inputs) == found[0]).all()


def test_numpy_arrays_are_constants_beside_tensors(framework):
    f, x, h0, weights = case()
    h, _, dx, _ = expected(f, x, h0, weights)
    assert_close(autodiff(framework, lambda x: forget_mult(f, x, h0), [x], weights), [h, dx])


def test_constants_may_have_any_layout_and_change_before_the_backward_pass(framework):
    f, x, h0, weights = case()
    wanted = expected(f, x, h0, weights, lengths=LENGTHS)[2]
    f, h0, lengths = (
        HEAP.copy(f),
        h0.astype(">f4"),
        HEAP.copy(LENGTHS),
    )  # JAX shares aligned memory.
    _, backprop = vjp(lambda x: forget_mult(f, x, h0, lengths=lengths), x, backend=framework)
    f[:] = h0[:] = lengths[:] = 0
    assert_close(backprop(weights)[0], wanted)


@pytest.mark.backend("torch")
def test_torch_takes_bfloat16_constants_and_refuses_sparse_tensors():
    import ml_dtypes

    f, x, _, _ = case(dtype=ml_dtypes.bfloat16)
    assert_close(forget_mult(f, bk.convert(x, "torch")), forget_mult(f, x).astype(float), 1e-2)
    with pytest.raises(TypeError, match="sparse_coo"):
        forget_mult(f, bk.convert(x, "torch").to_sparse())


def test_one_tensor_as_f_and_x_gets_both_gradients(framework):
    f, _, h0, weights = case()
    h, df, dx, _ = expected(f, f, 0 * h0, weights)
    assert_close(autodiff(framework, lambda f: forget_mult(f, f), [f], weights), [h, df + dx])


def test_any_layout_gives_the_same_result_and_the_inputs_stay():
    f, x, h0, _ = case()
    wanted = forget_mult(f, x, h0)
    unaligned = np.frombuffer(b"\0" + h0.tobytes(), "f4", offset=1).reshape(h0.shape)
    found = forget_mult(np.asfortranarray(f), x.astype(">f4")[::-1].copy()[::-1], unaligned)
    assert (found == wanted).all()
    assert_close([f, x, h0], case()[:3], 0)


def test_a_kept_result_is_unchanged_by_later_calls():
    f, x, _, _ = case((64, 8, 64))
    kept = forget_mult(f, x)[3:]
    for _ in range(20):
        forget_mult(x, f)
    assert_close(kept, loop(f, x)[3:])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((7, 4, 1), "f4")}, ValueError, r"\(7, 4, 3\) and x has shape \(7, 4, 1\)"),
        (dict.fromkeys("fx", np.zeros((7, 4), "f4")), ValueError, r"\(7, 4\).*\n.*time, batch"),
        ({"h0": np.zeros((1, 4, 3), "f4")}, ValueError, r"h0 has shape \(1, 4, 3\).*\n.*\(4, 3\)"),
        ({"x": np.zeros((7, 4, 3), "f2")}, TypeError, "f is float32, x is float16"),
        ({"h0": np.zeros((4, 3), "f2")}, TypeError, "h0 is float16"),
        (dict.fromkeys("fx", np.zeros((7, 4, 3), "i4")), TypeError, "float dtype.*int32"),
        ({"lengths": np.ones(7, "i4")}, ValueError, r"lengths has shape \(7,\)"),
        ({"lengths": np.ones(4, "f4")}, TypeError, "integers, not float32"),
        ({"lengths": np.ones((7, 4), bool)}, TypeError, "integers, not bool"),
        ({"lengths": np.array([1, 8, 1, 1])}, ValueError, r"lengths\[1\] is 8.*7 steps"),
        ({"lengths": [1, 1, -1, 1]}, ValueError, r"lengths\[2\] is -1"),
        ({"f": [[[0.5]]]}, TypeError, "f must be an array or a tensor, not list"),
        ({"reverse": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_are_named(backend, change, error, message):
    f, x, _, _ = case()
    with pytest.raises(error, match=message):
        forget_mult(**bk.convert({"f": f, "x": x} | change, backend))


@pytest.mark.backend("torch", "tensorflow")
def test_tensors_of_two_frameworks_are_refused():
    f, x, _, _ = case()
    with pytest.raises(TypeError, match="f is of torch, x is of tensorflow"):
        forget_mult(bk.convert(f, "torch"), bk.convert(x, "tensorflow"))


def test_a_backend_of_the_users_gets_its_own_arrays():
    class Boxed:
        def __init__(self, array):
            self.array = array

    class Boxes(bk.Batcher):
        name = "boxes"
        from_numpy = staticmethod(Boxed)
        to_numpy = staticmethod(lambda box: box.array)
        owns = staticmethod(lambda value: isinstance(value, Boxed))

    f, x, h0, _ = case()
    assert_close(forget_mult(*bk.convert([f, x, h0], Boxes())).array, loop(f, x, h0))


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=["whole", "lengths", "reverse"])
def test_tensors_on_a_gpu_stay_there(framework, options):
    try:
        gpu = framework._on("cuda" if framework.name == "torch" else "gpu:0")
    except bk.BackendError:
        pytest.skip("there is no CUDA device")

    def checked(f, x, h0):
        return forget_mult(f, x, h0, **bk.convert(options, gpu))

    *inputs, weights = case()
    f, x, h0 = bk.convert(inputs, gpu)
    assert gpu._beside(checked(f, x, h0), None).device == gpu._beside(x, None).device
    assert_close(autodiff(gpu, checked, inputs, weights), expected(*inputs, weights, **options))
