"""Batches enter compiled functions, and their rows cause no retrace."""

import numpy as np
import pytest

import batchkit as bk
from batchkit._core._batch import Origin, with_origin
from tests.support import plain, run_python

kinds = pytest.mark.parametrize("kind", [bk.Batch, bk.TupleBatch])


def run_steps(kind, backend, compile):
    x, y = ("x", "y") if kind is bk.Batch else (0, 1)
    step = compile(lambda batch: (batch[x] * batch[y], batch))
    for number in range(3):
        parts = bk.batchify([(np.float32(number), np.float32(2))] * 2, backend)
        fields = dict(zip("xy", parts)) if kind is bk.Batch else parts
        origin = Origin(np.array([number, 9]), 1 + number % 2, number, number)
        product, same = step(with_origin(fields, origin))
        assert plain(product) == [2 * number] * 2
        assert plain(same) == plain(fields)
        # Rows may be lost on the way, but are never another batch's.
        assert getattr(same, "step", number) == number


def counted(function, traces):
    def traced(batch):
        traces.append(type(batch))
        return function(batch)

    return traced


@kinds
@pytest.mark.backend("jax")
def test_jax_jit_traces_once(kind):
    import jax

    traces = []
    run_steps(kind, "jax", lambda step: jax.jit(counted(step, traces)))
    assert traces == [kind]


@kinds
@pytest.mark.backend("tensorflow")
def test_tf_function_traces_once(kind):
    import tensorflow as tf

    traces = []
    run_steps(kind, "tensorflow", lambda step: tf.function(counted(step, traces), autograph=False))
    assert len(traces) == 1


def torch_compile(function, graphs):
    import torch

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    return torch.compile(function, backend=count, fullgraph=True)


@kinds
@pytest.mark.backend("torch")
def test_torch_compile_compiles_one_whole_graph(kind):
    graphs = []
    run_steps(kind, "torch", lambda step: torch_compile(step, graphs))
    assert len(graphs) == 1


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    "use",
    [
        lambda batch: dict(**batch),
        lambda batch: bk.Batch({key: +value for key, value in batch.items()}),
        lambda batch: batch | {"y": 1},
        lambda batch: batch.copy(),
        lambda batch: batch.to("cpu"),
    ],
)
def test_torch_compile_follows_what_is_done_with_a_batch(use):
    graphs = []
    step = torch_compile(lambda batch: use(batch)["x"] * 2, graphs)
    for number in range(3):
        fields = bk.batchify([{"x": number}], "torch")
        batch = with_origin(fields, Origin(np.array([number]), 1, number, number))
        assert plain(step(batch)) == [2 * number]
    assert len(graphs) == 1


@pytest.mark.backend("jax")
def test_batch_is_cast_inside_jax_jit_and_differentiated():
    import jax

    batch = bk.batchify([{"x": 3.0}], "jax")
    assert jax.jit(lambda batch: batch.to("float16"))(batch)["x"].dtype == "float16"
    assert plain(jax.grad(lambda batch: batch["x"][0] ** 2)(batch)) == {"x": [6]}


@pytest.mark.backend("tensorflow")
def test_batch_is_cast_inside_tf_function():
    import tensorflow as tf

    batch = bk.batchify([{"x": 3.0, "n": 1}], "tf")
    cast = tf.function(lambda batch: batch.to(tf.float16))(batch)
    assert (cast["x"].dtype, cast["n"].dtype) == (tf.float16, tf.int64)


@pytest.mark.backend("jax")
def test_numpy_batch_enters_jit_when_jax_was_imported_after_batchkit():
    run_python("""
        import batchkit as bk
        data = bk.serde.dumps(bk.batchify([{"x": 1}]))
        import jax
        assert jax.jit(lambda batch: batch["x"] + 1)(bk.serde.loads(data)) == 2
    """)
