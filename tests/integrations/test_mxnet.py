"""batchify_fn in gluon's DataLoader, and MXNet's devices."""

import numpy as np
import pytest

import batchkit as bk
from batchkit.integrations.mxnet import Indexed, batchify_fn
from tests.support import Rows, plain, run_python

pytestmark = pytest.mark.backend("mxnet")


@pytest.fixture
def mx():
    import mxnet

    return mxnet


def test_gluon_trains_on_batches_that_know_their_rows_with_and_without_its_workers():
    # gluon forks, which is not safe in a process where other tests have run TensorFlow.
    run_python("""
        import mxnet as mx
        import numpy as np

        import batchkit as bk
        from batchkit.integrations.mxnet import Indexed, batchify_fn

        x = np.random.default_rng(0).normal(size=(30, 2)).astype("f4")
        y = x @ np.float32([2, -1])
        rows = [
            {"x": mx.nd.array(x[i]), "y": y[i], "ids": [i] * (i % 3), "name": str(i), "none": []}
            for i in range(30)
        ]
        collate = batchify_fn(fields={"ids": bk.Pad(-1, mask="mask")})
        for options in [{}, {"num_workers": 2}, {"num_workers": 2, "thread_pool": True}]:
            loader = mx.gluon.data.DataLoader(
                Indexed(rows), 8, shuffle=True, batchify_fn=collate, **options
            )
            net = mx.gluon.nn.Dense(1, use_bias=False)
            net.initialize()
            trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.4})
            for epoch in range(12):
                seen = []
                for batch in loader:
                    with mx.autograd.record():
                        loss = mx.gluon.loss.L2Loss()(net(batch["x"]), batch["y"])
                    loss.backward()
                    trainer.step(batch.size)
                    seen += batch.indices.tolist()
                    assert (batch["x"].asnumpy() == x[batch.indices]).all()
                    assert (batch["mask"].asnumpy().sum(1) == batch.indices % 3).all()
                    assert batch["name"] == [str(row) for row in batch.indices]
                    assert bk.convert(batch["none"], "numpy").shape == (batch.size, 0)
                assert sorted(seen) == list(range(30)) != seen
            np.testing.assert_allclose(net.weight.data().asnumpy(), [[2, -1]], atol=0.01)

        mx.npx.set_np()
        for workers in (0, 1):
            loader = mx.gluon.data.DataLoader(
                Indexed([(1, 0.5)]), 1, batchify_fn=batchify_fn, num_workers=workers
            )
            (batch,) = loader
            assert [type(field) for field in batch] == [mx.np.ndarray] * 2
            assert [field.item() for field in batch] == [1, 0.5] and batch.indices == [0]
    """)


def test_without_indexed_a_batch_has_the_values_and_claims_no_rows(mx):
    dataset = mx.gluon.data.ArrayDataset(np.arange(4) + 2**40, np.arange(4, dtype="f4"))
    _, batch = mx.gluon.data.DataLoader(dataset, 2, batchify_fn=batchify_fn)
    assert plain(batch) == [[2**40 + 2, 2**40 + 3], [2, 3]]
    assert [field.dtype for field in batch] == [np.int64, np.float32]
    assert not hasattr(batch, "indices")


def test_errors_name_source_rows_and_bad_arguments_are_refused_at_once(mx):
    dataset = Indexed(Rows(9, lambda i: {"ids": [0] * i}))
    with pytest.raises(bk.CollateError, match=r"row 7.*row 4|row 4.*row 7"):
        list(mx.gluon.data.DataLoader(dataset, batch_sampler=[[7, 4]], batchify_fn=batchify_fn))
    with pytest.raises(TypeError, match=r"Write bk\.Pad\(\)"):
        batchify_fn(fields={"ids": bk.Pad})
    with pytest.raises(TypeError, match=r"batchify_fn\(fields="):
        batchify_fn({"ids": bk.Pad()})
    with pytest.raises(bk.SourceError, match="For a stream"):
        Indexed(iter([]))


def test_indexed_reads_columns_by_row(mx):
    dataset = Indexed({"a": np.arange(5) * 2})
    (batch,) = mx.gluon.data.DataLoader(dataset, batch_sampler=[[3, -1]], batchify_fn=batchify_fn)
    assert plain(batch) == {"a": [6, 8]} and batch.indices.tolist() == [3, 4]


def test_a_row_number_never_passes_for_data(mx):
    data, rows = mx.gluon.data, Indexed([(1, 2)])
    with pytest.raises(TypeError, match="only batchify_fn can read"):
        list(data.DataLoader(rows, 1))
    with pytest.raises(TypeError, match="Indexed"):
        data.SimpleDataset(rows).transform_first(lambda x: x * 2)[0]


def test_a_loader_puts_every_field_on_its_device(mx):
    for device in ("cpu:1", mx.cpu(1)):
        (batch,) = bk.Loader(Rows(2), 2, index_field="row", backend="mxnet", device=device)
        assert [field.ctx for field in batch.values()] == [mx.cpu(1)] * 2
        assert plain(batch) == {"i": [0, 1], "row": [0, 1]}
    for device in (3, "cpu:-1"):
        with pytest.raises(bk.BackendError, match="Pass a context"):
            bk.Loader(Rows(2), backend="mxnet", device=device)


def test_keras_2_is_sent_to_the_tensorflow_dataset_and_learns_from_it():
    import keras

    loader = bk.Loader([(np.float32([i / 4]), np.float32([i / 2])) for i in range(-4, 4)], 4)
    with pytest.raises(bk.BackendError, match=r"(?s)needs Keras 3.*tensorflow\.as_dataset"):
        bk.integrations.keras.as_dataset(loader)
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.9), "mse")
    model.fit(bk.integrations.tensorflow.as_dataset(loader), epochs=5, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], [[2]], atol=0.01)
