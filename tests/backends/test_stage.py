"""What batches that are under way to a device do to a loader, and JAX's way there."""

import numpy as np
import pytest

import batchkit as bk
from batchkit.backends._stage import Stage, in_background
from tests.support import Rows, Stream, everything, indices, plain, run_python

THREADS = {"num_workers": 1, "pool": bk.Threads()}


class Ahead(bk.backends.NumpyBatcher, Stage):
    """A backend that is sent its batches early, as a GPU is."""

    depth = 2

    def __init__(self):
        super().__init__()
        self.sent = []

    def _stage(self):
        return self

    def send(self, tree):
        self.sent.append(tree["i"].tolist())
        return in_background(lambda: tree)


def history(loader):
    seen = []
    for stop in (None, 1, None):
        for batch in loader:
            seen.append((everything(batch), loader.state_dict(), loader.skipped))
            if batch.step == stop:
                break
        seen += [loader.state_dict(), plain(loader.peek())]
    return seen


def fails_on_7(i):
    return {"i": i, "inverse": 1 / (i - 7)}


def eleven():
    return Stream([{"i": i} for i in range(11)])


def maker(source, size, **options):
    return lambda **more: bk.Loader(source(), size, **{**THREADS, **options, **more})


LOADERS = {
    "rows": maker(lambda: Rows(11), 3, shuffle=True, index_field="row"),
    "processes": maker(lambda: Rows(11), 3, pad_last=True, pool=None),
    "skipping": maker(lambda: Rows(11, fails_on_7), 1, max_errors=1),
    "window": maker(lambda: Rows(70), 9, shuffle_window=5, batches_per_epoch=5),
    "stream": maker(eleven, 3, transform=dict),
    "lanes": maker(lambda: bk.sources.Streams([eleven(), eleven()]), 3),
    "one-shot": maker(
        lambda: ({"i": i} for i in range(99)), 3, transform=dict, batches_per_epoch=3
    ),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_batches_ahead_change_neither_batches_nor_states(make):
    with make(backend=Ahead()) as ahead, make() as usual:
        assert history(ahead) == history(usual)


@pytest.mark.parametrize("name", ["rows", "skipping", "window", "stream", "lanes"])
def test_a_state_that_was_saved_with_batches_ahead_resumes_after_the_last_one_given(name):
    make = LOADERS[name]
    with make(backend=Ahead()) as first, make(backend=Ahead()) as second, make() as usual:
        batches = iter(first)
        given = [next(batches), next(batches)]
        second.load_state_dict(first.state_dict())
        assert list(map(everything, [*given, *second])) == list(map(everything, usual))


@pytest.mark.parametrize(
    ("options", "count"), [(THREADS, 3), ({**THREADS, "batches_per_epoch": 2}, 2), ({}, 1)]
)
def test_batches_are_sent_ahead_only_with_workers_and_within_the_epoch(options, count):
    backend = Ahead()
    with bk.Loader(Rows(8), 2, backend=backend, **options) as loader:
        assert indices([next(iter(loader))]) == [[0, 1]]
    assert backend.sent == [[0, 1], [2, 3], [4, 5]][:count]


def broken_stream():
    yield from ({"i": i} for i in range(64))
    raise OSError


@pytest.mark.parametrize(
    "source",
    [
        lambda: Rows(11, fails_on_7),
        lambda: Stream([{"i": [0] * (1 + (i == 7))} for i in range(11)]),
        broken_stream,
    ],
    ids=["sample", "collation", "stream"],
)
def test_an_error_in_the_batch_ahead_waits_for_its_step(source):
    def until_error(backend):
        seen = []
        loader = bk.Loader(source(), 2, transform=dict, backend=backend, **THREADS)
        with loader, pytest.raises(bk.BatchkitError) as error:
            seen.extend(map(everything, loader))
        return seen, error.type

    assert until_error(Ahead()) == until_error("numpy")


@pytest.mark.backend("torch")
def test_a_batch_sent_ahead_follows_the_backend_of_the_next_pass():
    loader = bk.Loader(iter(eleven()), 2, transform=dict, batches_per_epoch=3, **THREADS)
    with bk.use_backend(Ahead()) as ahead:
        loader.peek()
    with bk.use_backend("torch") as batcher, loader:
        _, batch, _ = loader
    assert len(ahead.sent) == 3
    assert batcher.owns(batch["i"])
    assert plain(batch) == {"i": [2, 3]}


JAX = """
    import threading
    import jax, numpy as np, pytest
    import batchkit as bk
    from batchkit.backends import _jax

    jax.config.update("jax_num_cpu_devices", 4)
    devices, threads, put = jax.devices(), [], jax.device_put
    jax.device_put = lambda *args: threads.append(threading.current_thread()) or put(*args)
    large = {"x": np.arange(24, dtype="i4").repeat(1 << 16).reshape(24, -1), "y": np.arange(24)}
    wide = {f"c{k}": (np.arange(24) + k).astype("fl?"[k % 3]) for k in range(26)}
    wide["name"] = np.array(["a"] * 24)

    def check(data, **options):
        options = {"backend": "jax", "num_workers": 2, "pool": bk.Threads(), **options}
        with bk.Loader(data, 4, shuffle=True, **options) as loader:
            batches = list(loader)
        puts = threads.copy()
        for batch in batches:
            rows = {key: column[batch.indices] for key, column in data.items()}
            wanted = bk.JaxBatcher(device=options.get("device"))._wrap(rows)
            assert list(batch) == list(data)
            for ours, theirs in zip(batch.values(), wanted.values()):
                assert np.array_equal(ours, theirs)
                for name in {"dtype", "sharding", "committed"} & set(dir(ours)):
                    assert getattr(ours, name) == getattr(theirs, name)
        threads.clear()
        return len(puts), threading.current_thread() in puts

    mesh = jax.sharding.Mesh(devices, "rows")
    by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    assert check(large, device=by_rows) == (12, False)
    assert check(large, device=by_rows, pool=None, num_workers=1) == (12, False)
    assert check(wide, device=by_rows) == (6 * 26, False)
    assert check({"y": large["y"]}, device=by_rows) == (6, True)
    assert check(large) == (6, True)

    bk.JaxBatcher._stage = lambda batcher: _jax.JaxStage(batcher)  # As on a GPU.
    assert check(wide, device=devices[3]) == (6 * 3, False)
    with jax.default_device(devices[2]):
        assert check(wide) == (6 * 3, False)
    with jax.enable_x64():
        check({**wide, "c1": np.arange(24) << 40})
        check(large)
    seen = []
    with pytest.raises(bk.BackendError, match="'c1'.*cannot hold"):
        too_large = {**wide, "c1": (np.arange(24) == 9) << 40}
        seen.extend(bk.Loader(too_large, 4, backend="jax", num_workers=1, pool=bk.Threads()))
    assert len(seen) == 2
"""


@pytest.mark.backend("jax")
def test_jax_gets_large_and_wide_batches_from_a_thread_as_it_would_without():
    run_python(JAX)


@pytest.mark.gpu
@pytest.mark.backend("jax")
@pytest.mark.parametrize("shape", [(1, 1 << 17), (39,)], ids=["large", "wide"])
def test_jax_gets_the_right_bytes_on_a_gpu(shape):
    import jax

    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    draw = np.random.default_rng(0)
    data = {f"c{k}": draw.integers(0, 255, (1024, *shape[1:]), "u1") for k in range(shape[0])}
    with bk.Loader(data, 32, shuffle=True, num_workers=4, backend="jax") as loader:
        for batch in list(loader):
            assert all(np.array_equal(batch[key], data[key][batch.indices]) for key in data)
