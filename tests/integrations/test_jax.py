"""A sharding as the device."""

import pytest

import batchkit as bk
from tests.support import run_python

pytestmark = pytest.mark.backend("jax")


def test_a_model_learns_from_batches_that_are_split_over_four_devices():
    # The number of devices can be set only before JAX has run anything.
    run_python("""
        import jax
        import numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        import batchkit as bk

        jax.config.update("jax_num_cpu_devices", 4)
        mesh = Mesh(jax.devices(), "rows")
        by_rows = NamedSharding(mesh, PartitionSpec("rows", None))
        x = np.random.default_rng(0).normal(size=(30, 2)).astype("f4")
        data = {"x": x, "y": x @ np.float32([2, -1])}
        traces = []

        @jax.jit
        def step(weights, batch):
            traces.append(1)
            loss = lambda w: ((batch["x"] @ w - batch["y"]) ** 2 * (batch["row"] >= 0)).mean()
            return weights - 0.2 * jax.grad(loss)(weights)

        weights = jax.device_put(np.zeros(2, "f4"), NamedSharding(mesh, PartitionSpec()))
        options = dict(shuffle=True, backend="jax", device=by_rows)
        loader = bk.Loader(data, 8, pad_last=True, index_field="row", **options)
        batches = [batch for epoch in range(12) for batch in loader]
        for batch in batches:
            weights = step(weights, batch).block_until_ready()
            for name, column in data.items():
                shards = batch[name].addressable_shards
                assert [shard.device for shard in shards] == jax.devices()
                for shard, rows in zip(shards, batch.indices.reshape(4, 2)):
                    assert (np.asarray(shard.data) == column[rows]).all()
        np.testing.assert_allclose(weights, [2, -1], atol=0.01)
        assert len(traces) == 1 and batches[3].valid.sum() == 6
        assert [batch.size for batch in bk.Loader(data, 8, drop_last=True, **options)] == [8] * 3

        sizes = []
        try:
            for batch in bk.Loader(data, 8, **options):
                sizes.append(batch.size)
        except bk.BackendError as error:
            assert "field 'x': shape (6, 2)" in str(error) and "pad_last=True" in str(error)
        assert sizes == [8, 8, 8]

        grid = Mesh(np.reshape(jax.devices(), (2, 2)), ("rows", "steps"))
        both = NamedSharding(grid, PartitionSpec("rows", "steps"))
        samples = [{"ids": [1, 2, 3], "n": 3, "name": "a"}, {"ids": [4], "n": 1, "name": "b"}]
        batch = bk.batchify(samples, "jax", fields={"ids": bk.Pad(multiple_of=2)}).to(both)
        held = lambda name: [shard.data.tolist() for shard in batch[name].addressable_shards]
        assert held("ids") == [[[1, 2]], [[3, 0]], [[4, 0]], [[0, 0]]]
        assert held("n") == [[3], [3], [1], [1]] and batch["name"] == ["a", "b"]
    """)


def test_what_is_no_device_is_refused_when_the_loader_is_made():
    import jax

    for device in (0, jax.sharding.PartitionSpec("rows")):
        with pytest.raises(bk.BackendError, match="NamedSharding"):
            bk.Loader([1], backend="jax", device=device)
