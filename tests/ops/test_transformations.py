"""forget_mult under each framework's compilers, batching and higher derivatives."""

import functools
import sys

import numpy as np
import pytest

import batchkit as bk
from batchkit.ops import forget_mult
from tests.ops.reference import LENGTHS, assert_close, autodiff, case, differences, expected, loop
from tests.support import run_python

F, X, H0, WEIGHTS = case()
INPUTS = [F, X, H0]
WANTED = expected(*INPUTS, WEIGHTS, lengths=LENGTHS)
padded = functools.partial(forget_mult, lengths=LENGTHS)


def with_lengths(f, x, h0, lengths):
    return forget_mult(f, x, h0, lengths=lengths)


@functools.cache
def second_derivatives():
    """The gradients of sum(WEIGHTS * d sum(h * h) / df)."""

    def along_weights(f, x, h0):
        # A step along the imaginary axis gives a derivative with no loss of digits.
        return (loop(f + 1e-20j * WEIGHTS.astype(float), x, h0, LENGTHS) ** 2).sum().imag / 1e-20

    return differences(along_weights, INPUTS)


@pytest.mark.backend("torch")
class TestTorch:
    @pytest.fixture
    def torch(self):
        import torch

        return torch

    def test_second_derivatives_are_right(self, torch):
        def first(f, x, h0):
            return torch.autograd.grad((padded(f, x, h0) ** 2).sum(), f, create_graph=True)[0]

        assert_close(autodiff("torch", first, INPUTS, WEIGHTS)[1:], second_derivatives(), 1e-4)

    @pytest.mark.filterwarnings("ignore")
    def test_gradcheck_passes_in_every_mode(self, torch):
        inputs = [a.requires_grad_() for a in bk.convert(case(dtype="f8")[:3], "torch")]
        modes = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
        assert torch.autograd.gradcheck(padded, inputs, **modes)
        assert torch.autograd.gradgradcheck(lambda f: padded(f, f * f), inputs[:1], fast_mode=True)

    def test_torch_func_gives_gradients_for_each_example(self, torch):
        def loss(f, x, h0, length, weights):
            h = with_lengths(f[:, None], x[:, None], h0[None], length[None])
            return (h[:, 0] * weights).sum()

        each = torch.func.vmap(torch.func.grad(loss, (0, 1, 2)), (1, 1, 0, 0, 1), (1, 1, 0))
        assert_close(each(*bk.convert([*INPUTS, LENGTHS, WEIGHTS], "torch")), WANTED[1:])

    @pytest.mark.main_env
    def test_torch_compile_makes_one_graph_for_any_number_of_steps(self, torch):
        compiled = torch.compile(with_lengths, fullgraph=True, dynamic=True, backend="aot_eager")
        run = functools.partial(compiled, lengths=torch.tensor(LENGTHS))
        assert_close(autodiff("torch", run, INPUTS, WEIGHTS), WANTED)
        *longer, weights = case((10, 4, 3))
        with torch.compiler.set_stance("fail_on_recompile"):
            found = autodiff("torch", run, longer, weights)
        assert_close(found, expected(*longer, weights, lengths=LENGTHS))

    @pytest.mark.main_env
    def test_torch_compile_needs_no_other_framework_nor_argument(self, torch, monkeypatch):
        for name in ("tensorflow", "jax"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        compiled = torch.compile(lambda f, x: forget_mult(f, x), fullgraph=True, backend="eager")
        assert_close(compiled(torch.tensor(F), torch.tensor(X)), loop(F, X))

    def test_tensors_stay_on_their_device_and_must_share_it(self, torch):
        f, x = (torch.tensor(a, device="meta") for a in (F, X))
        assert padded(f, x).device.type == "meta"
        with pytest.raises(ValueError, match="meta, meta, cpu"):
            forget_mult(f, x, torch.tensor(H0))


@pytest.mark.backend("jax")
class TestJax:
    @pytest.fixture
    def jax(self):
        import jax

        return jax

    def test_jit_takes_traced_lengths_and_checks_them_when_it_runs(self, jax):
        compiled = jax.jit(with_lengths)
        assert_close(autodiff("jax", lambda *a: compiled(*a, LENGTHS), INPUTS, WEIGHTS), WANTED)
        with pytest.raises(Exception, match=r"lengths\[0\] is 8"):
            compiled(*INPUTS, LENGTHS + 1).block_until_ready()

    def test_vmap_and_checkpoint_give_gradients_for_each_example(self, jax):
        def loss(f, x, h0, length, weights):
            h = jax.checkpoint(with_lengths)(f[:, None], x[:, None], h0[None], length[None])
            return (h[:, 0] * weights).sum()

        each = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2)), (1, 1, 0, 0, 1), (1, 1, 0)))
        assert_close(each(*INPUTS, LENGTHS, WEIGHTS), WANTED[1:])

    def test_second_derivatives_are_right(self, jax):
        first = jax.jit(jax.grad(lambda *a: (padded(*a) ** 2).sum()))
        with jax.numpy_rank_promotion("raise"):
            found = autodiff("jax", first, INPUTS, WEIGHTS)
        assert_close(found[1:], second_derivatives(), 1e-4)

    def test_shard_map_gives_values_and_gradients(self, jax):
        mesh, split = jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.P(None, "rows")
        each = jax.shard_map(
            with_lengths,
            mesh=mesh,
            in_specs=(split, split, jax.P("rows"), jax.P("rows")),
            out_specs=split,
        )
        assert_close(
            autodiff("jax", jax.jit(lambda *a: each(*a, LENGTHS)), INPUTS, WEIGHTS), WANTED
        )

    def test_forward_mode_is_refused(self, jax):
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(lambda f: forget_mult(f, X), [F], [WEIGHTS])

    def test_only_the_program_for_a_cpu_calls_the_host(self, jax):
        traced = jax.jit(jax.grad(lambda *a: padded(*a).sum())).trace(*INPUTS)
        assert "callback" in traced.lower(lowering_platforms=("cpu",)).as_text()
        for platform in ("cuda", "tpu"):
            assert "callback" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.backend("tensorflow")
class TestTensorFlow:
    @pytest.fixture
    def tf(self):
        import tensorflow as tf

        return tf

    def signature(self, tf):
        return [*map(tf.TensorSpec, [[None] * 3, None, [None, 3]]), tf.TensorSpec([None], "int64")]

    @pytest.mark.parametrize("way", ["fixed shapes", "unknown shapes", "xla"])
    def test_tf_function_gives_values_and_gradients(self, tf, way):
        signature = self.signature(tf) if way == "unknown shapes" else None
        compiled = tf.function(with_lengths, signature, jit_compile=way == "xla")
        found = autodiff("tensorflow", lambda *a: compiled(*a, LENGTHS), INPUTS, WEIGHTS)
        assert_close(found, WANTED)

    def test_unknown_shapes_are_checked_when_the_graph_runs(self, tf):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"x has shape \(7, 4, 1\)"):
            tf.function(with_lengths, self.signature(tf))(F, X[..., :1], H0, LENGTHS)

    def test_a_saved_model_holds_no_call_to_python(self, tf, tmp_path):
        model = tf.Module()
        model.run = tf.function(with_lengths, self.signature(tf))
        model.run(*INPUTS, LENGTHS)
        tf.saved_model.save(model, str(tmp_path))
        assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
        run = tf.saved_model.load(str(tmp_path)).run
        assert_close(run(*INPUTS, LENGTHS), WANTED[0])
        with pytest.raises(tf.errors.InvalidArgumentError, match="differ in shape"):
            run(F, X[..., :1], H0, LENGTHS)
        with pytest.raises(tf.errors.InvalidArgumentError, match="lengths and the batch differ"):
            run(*INPUTS, LENGTHS[:1])

    @pytest.mark.parametrize("compiled", [False, True])
    def test_second_derivatives_are_right(self, tf, compiled):
        def first(f, x, h0):
            with tf.GradientTape() as tape:
                tape.watch(f)
                loss = tf.reduce_sum(padded(f, x, h0) ** 2)
            return tape.gradient(loss, f)

        found = autodiff("tensorflow", tf.function(first) if compiled else first, INPUTS, WEIGHTS)
        assert_close(found[1:], second_derivatives(), 1e-4)

    def test_forward_mode_is_refused(self, tf):
        f = tf.constant(F)
        with (
            pytest.raises(bk.BackendError, match="forward-mode"),
            tf.autodiff.ForwardAccumulator(f, f),
        ):
            forget_mult(f, X)

    def test_a_variable_and_a_gathered_result_get_their_gradients(self, tf):
        h0 = tf.Variable(H0)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(padded(F, X, h0), tf.range(7)) * WEIGHTS)
        assert_close(tape.gradient(loss, h0), WANTED[3])


@pytest.mark.backend("mxnet")
class TestMXNet:
    def test_a_constant_gate_and_gradients_that_add_up(self):
        import mxnet as mx

        f, x, h0, weights = bk.convert([*INPUTS, WEIGHTS], "mxnet")
        x.attach_grad("add")
        for _ in range(2):
            with mx.autograd.record():
                h = padded(f, x, h0)
            h.backward(weights)
        assert_close(x.grad, 2 * WANTED[2])

    def test_second_derivatives_are_refused(self):
        import mxnet as mx

        def first(f, x, h0):
            return mx.autograd.grad(padded(f, x, h0) ** 2, [f], create_graph=True)[0]

        with pytest.raises(mx.MXNetError, match="non-differentiable"):
            autodiff("mxnet", first, INPUTS, WEIGHTS)

    def test_fork_and_exit_during_the_backward_pass_do_not_hang(self):
        program = """
            import os, signal
            import mxnet as mx
            from batchkit.ops import forget_mult

            def step():
                signal.alarm(60)
                x = mx.nd.ones((256, 32, 64))
                x.attach_grad()
                with mx.autograd.record():
                    h = forget_mult(x, x)
                h.backward()
                return x.grad

            step()
            if not os.fork():
                os._exit(int(step()[-1, 0, 0].asscalar()))
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            step()
        """
        assert run_python(program).stdout == "1\n"

    def test_sparse_arrays_are_refused(self):
        import mxnet as mx

        sparse = mx.nd.array(X).tostype("row_sparse")
        with pytest.raises(TypeError, match="row_sparse"):
            forget_mult(F, sparse)
        with pytest.raises(TypeError, match="row_sparse"):
            bk.ops.vjp(abs, sparse, backend="mxnet")

    def test_nothing_is_kept_after_a_step(self):
        import mxnet as mx

        held = mx.autograd.Function._registry.ref_holder
        before = len(held)
        for _ in range(5):
            autodiff("mxnet", padded, INPUTS, np.ones_like(F))
        mx.nd.waitall()
        assert len(held) <= before + 1
