import dataclasses
import importlib

import numpy as np
import pytest

import batchkit as bk
from batchkit.ops import forget_mult, vjp
from tests.ops.reference import LENGTHS, assert_close, case, expected
from tests.support import plain

A, B = np.array([1, 2, 3], "f4"), np.array([4, 5, 6], "f4")
ONES = np.ones(3, "f4")


def test_outputs_and_gradients_are_in_the_inputs_framework(backend, framework):
    a, b, ones = bk.convert([A, B, ONES], backend)

    def fn(a, b):
        assert framework._has_made(a) or backend == "mxnet"
        return a * b, a * a

    outputs, backprop = vjp(fn, a, b, backend=framework)
    assert plain(outputs) == [[4, 10, 18], [1, 4, 9]]
    for _ in range(2):
        gradients = backprop((ones, ones * 10))
        assert plain(gradients) == [[24, 45, 66], [1, 2, 3]]
    assert type(outputs) is type(gradients) is tuple
    assert {type(value) for value in (*outputs, *gradients)} == {type(a)}


def test_numpy_gets_the_gradients_of_forget_mult(framework):
    *inputs, weights = case()
    h, backprop = vjp(
        lambda f, x, h0, n: forget_mult(f, x, h0, lengths=n), *inputs, LENGTHS, backend=framework
    )
    *gradients, none = backprop(weights)
    assert none is None
    assert_close([h, *gradients], expected(*inputs, weights, lengths=LENGTHS))


def test_nested_inputs_and_outputs_keep_their_form(framework):
    @dataclasses.dataclass
    class Layer:
        weight: object
        name: str

    batch = bk.batchify([{"x": x, "id": 7, "text": "t"} for x in A])

    def fn(layers, batch, scale):
        assert (layers[0].name, batch["text"]) == ("first", ["t"] * 3)
        return {"y": layers[0].weight * batch["x"] * scale, "id": batch["id"], "note": "done"}

    outputs, backprop = vjp(fn, [Layer(B, "first")], batch, 2, backend=framework)
    assert plain(outputs) == {"y": [8, 20, 36], "id": [7, 7, 7], "note": "done"}
    (layer,), of_batch, of_scale = backprop({"y": ONES, "id": None, "note": None})
    assert (layer.weight.tolist(), layer.name, of_scale) == ([2, 4, 6], None, None)
    assert (of_batch["x"].tolist(), of_batch["id"]) == ([8, 10, 12], None)


def test_what_is_passed_or_returned_twice_counts_twice(framework):
    a = bk.convert(A, framework)
    _, backprop = vjp(lambda a, b: (a, a, b * 3, b * 5), a, a, backend=framework)
    assert plain(backprop([ONES, B, ONES, None])) == [[5, 6, 7], [3, 3, 3]]


def test_a_gradient_has_its_inputs_dtype_and_a_number_serves_for_a_scalar(framework):
    y, backprop = vjp(lambda a: a * a, np.float64(3), backend=framework)
    (gradient,) = backprop(2)
    assert (y.tolist(), gradient.tolist(), gradient.dtype) == (9, 12, np.float64)


def test_a_loss_and_a_constant_can_be_outputs(backend, framework):
    def fn(a):
        total = a.sum() if hasattr(a, "sum") else sum(a)
        return total * total, bk.convert(B, framework)

    (loss, constant), backprop = vjp(fn, bk.convert(A, backend), backend=framework)
    assert np.ravel(plain(loss)).tolist() == [36]
    assert plain(backprop((np.ones(np.shape(plain(loss))), constant))) == [[12, 12, 12]]


@pytest.mark.backend("jax")
def test_integers_that_jax_derives_from_floats_are_ordinary_outputs():
    import jax

    fn = jax.jit(lambda a: (a * 2, a.argmax(), a > 1, a.astype("int32")))
    for each in (fn, fn.__wrapped__):
        outputs, backprop = vjp(each, A, backend="jax")
        assert plain(outputs) == [[2, 4, 6], 2, [False, True, True], [1, 2, 3]]
        assert plain(backprop((ONES, None, None, None))) == [[2, 2, 2]]


def test_an_unused_input_gets_none_except_from_jax(framework):
    _, backprop = vjp(lambda a, b: a * 2, A, B, backend=framework)
    assert plain(backprop(ONES)) == [[2, 2, 2], [0, 0, 0] if framework.name == "jax" else None]


@pytest.mark.parametrize(
    "home",
    [
        "numpy",
        pytest.param("torch", marks=pytest.mark.backend("torch")),
        pytest.param("mxnet", marks=pytest.mark.backend("mxnet")),
    ],
)
def test_changing_inputs_and_outputs_does_not_change_the_gradient(framework, home):
    a = bk.convert(A.copy(), home)
    y, backprop = vjp(lambda a: 1 / a, a, backend=framework)
    y -= 5
    a += 5
    assert_close(backprop(ONES)[0], -1 / A**2)


@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        ((ONES[:1], None), ValueError, r"outputs\[0\] has shape \(3,\), but .* shape \(1,\)"),
        ((1.0, None), ValueError, r"gradient has shape \(\)"),
        (ONES, ValueError, r"parts \[0, 1\], but its gradient is a numpy.ndarray"),
        ((ONES,), ValueError, r"parts \[0, 1\], but its gradient is for \[0\]"),
        (((ONES,), None), TypeError, "one array, but its gradient is a tuple"),
        ((ONES, ONES), ValueError, r"outputs\[1\] is not an array of floats"),
        ((ONES * 1j, None), bk.BackendError, "complex"),
        (None, ValueError, "every output's gradient is None"),
    ],
)
def test_a_wrong_gradient_is_refused(framework, gradients, error, message):
    _, backprop = vjp(lambda a, n: (a * 2, n), A, np.arange(3), backend=framework)
    with pytest.raises(error, match=message):
        backprop(gradients)


def test_a_function_that_leaves_its_framework_gives_an_error_and_no_zeros(framework):
    def through_numpy(a):
        return bk.convert(bk.convert(a, "numpy") * 2, framework)

    with pytest.raises(bk.BackendError, match=r"no gradient can pass|no numpy form"):
        vjp(through_numpy, A, backend=framework)[1](ONES)
    with pytest.raises(bk.BackendError, match=r"outputs is a numpy\.ndarray, so no gradient"):
        vjp(lambda a: B, A, backend=framework)


@pytest.mark.parametrize(
    ("fn", "value", "name", "error", "message"),
    [
        (abs, A, "numpy", bk.BackendError, "numpy backend has no gradients"),
        (abs, {"z": A * 1j}, "torch", bk.BackendError, r"inputs\[0\]\['z'\] is complex64"),
        (abs, [object()], "torch", TypeError, r"inputs\[0\]\[0\] is a object"),
        (A, A, "torch", TypeError, "fn must be a function"),
    ],
)
@pytest.mark.backend("torch")
def test_what_is_not_supported_is_named(fn, value, name, error, message):
    with pytest.raises(error, match=message):
        vjp(fn, value, backend=name)


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    "first", ["numpy", "tensorflow", pytest.param("jax", marks=pytest.mark.backend("jax"))]
)
def test_a_model_in_two_frameworks_trains_to_the_weights_of_one_in_torch(first):
    import torch

    rng = np.random.default_rng(0)
    x, target, start = (rng.normal(size=s).astype("f4") for s in [(6, 4, 5), (4, 2), (5, 3)])

    def first_half(weight, x, tanh):
        z = tanh(x @ weight)
        return forget_mult((z + 1) / 2, z)[-1]

    def in_torch(weight, second):
        weight = torch.tensor(weight, requires_grad=True)
        y = second(first_half(weight, torch.tensor(x), torch.tanh))
        ((y - torch.tensor(target)) ** 2).mean().backward()
        return weight.grad.numpy()

    def in_numpy(weight, second):
        z = np.tanh(x @ weight)
        y, backprop = vjp(
            lambda f, z: second(forget_mult(f, z)[-1]), (z + 1) / 2, z, backend="torch"
        )
        df, dz = backprop(2 * (y - target) / y.size)
        return np.einsum("tbi,tbh->ih", x, (df / 2 + dz) * (1 - z * z))

    def in_another(weight, second):
        tanh = importlib.import_module("jax.numpy" if first == "jax" else first).tanh
        weight = bk.convert(weight, first)
        hidden, back = vjp(lambda w, x: first_half(w, x, tanh), weight, x, backend=first)
        y, backprop = vjp(second, bk.convert(hidden, first), backend="torch")
        return bk.convert(back(*backprop(2 * (y - target) / target.size))[0], "numpy")

    def train(gradient):
        torch.manual_seed(0)
        second = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
        optimizer, weight = torch.optim.SGD(second.parameters(), 0.2), start
        for _ in range(20):
            optimizer.zero_grad()
            weight = weight - 0.2 * gradient(weight, second)
            optimizer.step()
        return [weight, *second.parameters()]

    wanted = train(in_torch)
    assert abs(wanted[0] - start).max() > 0.05
    assert_close(train(in_numpy if first == "numpy" else in_another), wanted)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_torch_parameters_collect_gradients_in_any_mode(mode):
    import torch

    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 1, bias=False))
    table, a = torch.nn.Embedding(4, 1), A - 2
    with getattr(torch, mode)():
        backprop = vjp(model, a, backend="torch")[1]
        for _ in range(2):
            backprop(ONES[:1])
        assert vjp(table, np.array([1, 1, 3]), backend="torch")[1](B[:, None]) == (None,)
    assert (model[1].weight.grad.tolist(), a.tolist()) == ([[0, 0, 2]], [-1, 0, 1])
    assert table.weight.grad[:, 0].tolist() == [0, 9, 0, 6]


@pytest.mark.main_env
def test_a_model_that_torch_has_compiled_gives_its_gradient():
    import torch

    compiled = torch.compile(lambda a: (a * a).sin().exp(), backend="aot_eager", dynamic=True)
    a = torch.tensor(A, requires_grad=True)
    compiled(a * 1).backward(torch.ones(3))
    assert_close(vjp(lambda a: compiled(a) * 1, A, backend="torch")[1](ONES)[0], a.grad)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.backend(name)) for name in ("tensorflow", "jax")],
)
@pytest.mark.backend("torch")
def test_traced_arrays_serve_their_own_framework_only(name):
    module = importlib.import_module(name)
    compiled = module.jit if name == "jax" else module.function

    def gradient(backend):
        return compiled(lambda a: vjp(lambda a: a * a, a, backend=backend)[1](a))(
            bk.convert(A, name)
        )

    assert plain(gradient(name)) == [[2, 8, 18]]
    with pytest.raises(bk.BackendError, match=r"inputs\[0\] is being traced"):
        gradient("torch")


@pytest.mark.backend("torch", "tensorflow")
def test_tensorflow_variables_are_inputs_beside_torch_data():
    import tensorflow as tf
    import torch

    table, dense = tf.Variable(A[:, None]), tf.keras.layers.Dense(1, kernel_initializer="ones")
    dense.build((None, 1))

    def fn(variables, ids):
        return dense(tf.gather(table, ids))

    y, backprop = vjp(fn, [table, *dense.trainable_variables], torch.tensor([2, 2]), backend="tf")
    assert y.tolist() == [[3], [3]]
    gradients, none = backprop(torch.ones(2, 1))
    assert (plain(gradients), none) == ([[[0], [0], [2]], [[6]], [2]], None)
    assert all(isinstance(gradient, tf.Tensor) for gradient in gradients)


@pytest.mark.backend("tensorflow")
def test_a_tensorflow_variable_that_is_passed_twice_is_refused():
    import tensorflow as tf

    tied = tf.Variable(A, name="tied")
    with pytest.raises(ValueError, match=r"tied.*twice"):
        vjp(lambda a, b: a * 2 + b * 3, tied, tied, backend="tensorflow")


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("shape", [[None], None], ids=["unknown size", "unknown rank"])
def test_a_gradients_shape_is_checked_when_tensorflows_graph_runs(shape):
    import tensorflow as tf

    def gradient(a, dy):
        return vjp(tf.square, a, backend="tensorflow")[1](dy)

    compiled = tf.function(gradient, [tf.TensorSpec(shape), tf.TensorSpec([3])], autograph=False)
    assert plain(compiled(A, B)) == [[8, 20, 36]]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"differ in shape.*3.*1"):
        compiled(A[:1], B)


@pytest.mark.backend("mxnet")
@pytest.mark.parametrize("numpy_mode", [False, True])
def test_gluon_parameters_collect_gradients(numpy_mode, request):
    import mxnet as mx

    if numpy_mode:
        mx.npx.set_np()
        request.addfinalizer(mx.npx.reset_np)
    model = mx.gluon.nn.Dense(1, in_units=3)
    model.initialize(mx.init.One())
    model.hybridize()
    y, backprop = vjp(model, A[None], backend="mxnet")
    assert plain([y, *backprop(np.array([[2.0]]))]) == [[[6]], [[2, 2, 2]]]
    assert plain(model.weight.grad()) == [[2, 4, 6]]


@pytest.mark.gpu
@pytest.mark.backend("torch")
def test_a_model_on_a_gpu_serves_arrays_on_the_host_and_on_the_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    weight = torch.tensor(B, device="cuda")
    for a in (A, torch.tensor(A, device="cuda")):
        y, backprop = vjp(lambda a: a * weight, a, backend=bk.TorchBatcher(device="cuda"))
        (gradient,) = backprop(ONES)
        assert plain([y, gradient]) == [[4, 10, 18], [4, 5, 6]]
        assert {getattr(value, "is_cuda", False) for value in (y, gradient)} == {a is not A}
