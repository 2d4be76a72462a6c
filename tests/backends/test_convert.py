import collections

import numpy as np
import pytest

import batchkit as bk
from tests.support import plain, run_python

Pair = collections.namedtuple("Pair", "x y")


@pytest.fixture
def backends(request):
    return request.config.getoption("--backends").split(",")


def owns(backend, value):
    with bk.use_backend(backend) as batcher:
        return batcher.owns(value)


def test_every_framework_converts_to_every_other(backend, backends):
    tree = {"a": [Pair(np.array([[1.5], [2]], "f4"), "text")], 3: (np.array(7, "i4"), None)}
    for target in backends:
        converted = bk.convert(bk.convert(tree, backend), target)
        assert owns(target, converted["a"][0].x) and owns(target, converted[3][0])
        assert plain(converted) == plain(tree)
        assert plain(converted["a"][0].x * 2) == [[3], [4]]


def test_any_frameworks_tensors_are_samples(backend, backends):
    rows = [np.arange(size, dtype="i4") for size in (1, 2)]
    samples = [
        {"x": bk.convert(np.ones(2, "f4"), backend), "t": bk.convert(r, backend)} for r in rows
    ]
    for target in backends:
        batch = bk.batchify(samples, target, fields={"t": bk.Pad(9)})
        assert owns(target, batch["x"]) and owns(target, batch["t"])
        assert plain(batch) == {"x": [[1, 1], [1, 1]], "t": [[0, 9], [0, 1]]}


def test_arrays_that_rules_make_or_keep_become_tensors(backend):
    rules = {"k": bk.Keep(), "f": np.concatenate, "p": bk.Pad(mask="m")}
    batch = bk.batchify([dict.fromkeys(rules, np.ones(2, "f4"))], backend, fields=rules)
    assert all(owns(backend, value) for value in (batch["k"][0], batch["f"], batch["m"]))


def test_awkward_layouts_convert_and_can_be_computed_with(backend):
    whole = np.arange(64, dtype="f4").reshape(8, 8)
    unaligned = np.ndarray(8, "f4", bytearray(b"-" + whole.tobytes()), 1)
    layouts = [whole[::-1], whole.T, whole[1:, 1], whole[:1][::-1], whole.ravel()[1:], unaligned]
    for array in [*layouts, np.broadcast_to(whole[0], (2, 8))]:
        with bk.use_backend(backend) as batcher:
            for tensor in (bk.convert(array), batcher.from_numpy(array)):
                assert plain(tensor + 1) == (array + 1).tolist()


def test_only_numpy_and_torch_share_memory(backend):
    array = np.zeros(4096, "f4")
    array = array[-array.ctypes.data % 64 // 4 :]
    tensor = bk.convert(array, backend)
    array[0] = 1
    bk.convert(tensor, "numpy")[1] = 1
    assert plain(tensor)[:2] == ([1, 1] if backend in ("numpy", "torch") else [0, 0])


def test_batch_never_aliases_a_tensor_and_outlives_later_batches(backend):
    source = np.zeros(20_000, "f4")
    sample, kept = bk.convert(source, "numpy"), []
    for number in range(24):
        source[:] = number
        kept.append(bk.batchify([sample], backend))
    assert [set(plain(tensor)[0]) for tensor in kept] == [{number} for number in range(24)]


@pytest.mark.backend("torch")
def test_torch_gradients_and_views_are_resolved():
    import torch

    leaf = torch.ones(2, requires_grad=True)
    batch = bk.batchify([(leaf * 2, torch.tensor([1j]).conj())], "torch")
    assert (plain(batch), batch[0].requires_grad) == ([[[2, 2]], [[-1j]]], False)
    assert bk.convert(leaf, "torch") is leaf
    with pytest.raises(bk.BackendError, match=r"(?s)field 's': .*Make it a dense tensor"):
        bk.convert({"s": torch.eye(2).to_sparse()}, "numpy")


@pytest.mark.backend("tensorflow")
def test_tensorflow_variables_and_strings_convert_and_ragged_tensors_do_not():
    import tensorflow as tf

    variable = tf.Variable([1.0])
    array = bk.convert(variable, "numpy")
    variable.assign_add([1.0])
    assert array.tolist() == [1]
    assert plain(bk.batchify([tf.constant(b"a\0"), tf.constant(b"bc")])) == [b"a\0", b"bc"]
    ragged = bk.Batch(r=tf.ragged.constant([[1.0], []]))
    assert ragged.to("cpu", tf.float16)["r"].dtype == tf.float16
    with pytest.raises(bk.BackendError, match="field 'r': a RaggedTensor has no numpy form"):
        bk.convert(ragged, "numpy")


def test_missing_device_is_an_error(backend):
    for device in ("abacus", "gpu:77"):
        with pytest.raises(bk.BackendError, match=device):
            bk.batchify([1], backend, device=device)
    assert plain(bk.batchify([1], backend, device="cpu")) == [1]


@pytest.mark.backend("torch")
def test_device_comes_from_the_argument_or_the_context():
    assert bk.batchify([{"a": 1}], "torch", device="meta")["a"].is_meta
    assert bk.convert(bk.batchify([1], "torch"), "torch", device="meta").is_meta
    with bk.use_backend("torch", device="meta"):
        assert bk.batchify([1]).is_meta and bk.convert(np.ones(1)).is_meta
        assert bk.batchify([1], device="cpu").is_cpu and bk.batchify([1], "torch").is_cpu
        assert bk.batchify([1]).is_meta


@pytest.mark.backend("jax")
def test_jax_batches_go_to_a_device_or_a_sharding_and_stay_there():
    run_python("""
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        import batchkit as bk

        samples = [{"x": 1.0}] * 2
        batch = bk.batchify(samples, "jax", device="cpu:1")
        assert batch["x"].device.id == batch.to("float16")["x"].device.id == 1
        assert batch.to(jax.devices()[0])["x"].device.id == 0
        mesh = jax.sharding.Mesh(jax.devices(), "rows")
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
        for spread in (batch.to(sharding), bk.batchify(samples, "jax", device=sharding)):
            assert len(spread.to("float16")["x"].devices()) == 2
    """)


@pytest.mark.backend("mxnet")
def test_mxnet_batches_go_to_a_context_and_stay_there():
    import mxnet as mx

    batch = bk.batchify([{"x": 1.0}], "mxnet", device="cpu:1")
    assert batch["x"].ctx == batch.to("float16")["x"].ctx == mx.cpu(1)
    assert batch.to(mx.cpu(2))["x"].ctx == mx.cpu(2)


@pytest.mark.backend("jax")
def test_jax_refuses_what_names_no_device():
    from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

    for device in ("cpu:-1", "", NamedSharding(AbstractMesh((2,), ("rows",)), PartitionSpec())):
        with pytest.raises(bk.BackendError, match="device"):
            bk.JaxBatcher(device=device)
