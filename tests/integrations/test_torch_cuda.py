"""The CUDA path, and what a batch ahead does to a loader. See also backends/test_staging.py."""

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows, Stream, everything, indices, plain, run_python


class Ahead(bk.backends.NumpyBatcher):
    """A backend that is sent its batches early, as torch on CUDA is."""

    _sends_ahead = True

    def __init__(self):
        super().__init__()
        self.sent = []

    def _send(self, tree):
        self.sent.append(tree["i"].tolist())
        return super()._send(tree)


def history(loader):
    seen = []
    for stop in (None, 1, None):
        for batch in loader:
            seen.append((everything(batch), loader.state_dict(), loader.skipped))
            if batch.step == stop:
                break
        seen.append(loader.state_dict())
    return seen


def fails_on_7(i):
    return {"i": i, "inverse": 1 / (i - 7)}


LOADERS = {
    "rows": lambda **more: bk.Loader(Rows(11), 3, shuffle=True, index_field="row", **more),
    "workers": lambda **more: bk.Loader(Rows(11), 3, pad_last=True, num_workers=2, **more),
    "skipping": lambda **more: bk.Loader(Rows(11, fails_on_7), 1, max_errors=1, **more),
    "stream": lambda **more: bk.Loader(Stream([{"i": i} for i in range(11)]), 3, **more),
    "one-shot": lambda **more: bk.Loader(
        ({"i": i} for i in range(99)), 3, batches_per_epoch=3, **more
    ),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_batch_ahead_changes_neither_batches_nor_state(make):
    with make(backend=Ahead()) as ahead, make() as usual:
        assert history(ahead) == history(usual)


def test_the_next_batch_is_sent_before_this_one_is_delivered():
    backend = Ahead()
    batches = iter(bk.Loader(Rows(8), 2, backend=backend))
    assert indices([next(batches)]) == [[0, 1]]
    assert backend.sent == [[0, 1], [2, 3]]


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
        with pytest.raises(bk.BatchkitError) as error:
            seen.extend(map(everything, bk.Loader(source(), 2, backend=backend)))
        return seen, error.type

    assert until_error(Ahead()) == until_error("numpy")


@pytest.mark.backend("torch")
def test_a_batch_sent_ahead_follows_the_backend_of_the_next_pass():
    loader = bk.Loader(Rows(9), 2, batches_per_epoch=1)
    with bk.use_backend(Ahead()):
        list(loader)
    with bk.use_backend("torch") as batcher:
        (batch,) = loader
    assert batcher.owns(batch["i"])
    assert plain(batch) == {"i": [2, 3]}


@pytest.fixture
def torch():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return torch


@pytest.mark.gpu
@pytest.mark.backend("torch")
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_cuda_gives_the_batches_and_states_of_the_cpu(torch, make):
    with make(backend="torch", device="cuda") as cuda, make() as usual:
        assert history(cuda) == history(usual)
        assert all(value.is_cuda for value in next(iter(cuda)).values())


@pytest.mark.gpu
@pytest.mark.backend("torch")
@pytest.mark.parametrize("workers", [0, 2])
def test_no_buffer_is_reused_under_a_gpu_that_lags_behind(torch, workers):
    rows = Rows(128, lambda i: {"x": np.full(1 << 18, i, np.int32)})
    load, extremes = torch.ones(4096, 4096, device="cuda"), []
    with bk.Loader(rows, 4, backend="torch", device="cuda", num_workers=workers) as loader:
        for batch in loader:
            for _ in range(10):
                load @ load
            extremes.append(torch.stack(batch["x"].aminmax(dim=1), 1))
    assert torch.cat(extremes).tolist() == [[i, i] for i in range(128)]


@pytest.mark.gpu
@pytest.mark.backend("torch")
def test_a_gpu_that_lags_behind_holds_few_batches(torch):
    size = 32 << 20
    load = torch.ones(8192, 8192, device="cuda")
    load @ load
    before = torch.cuda.memory_reserved()
    rows = Rows(40, lambda i: np.zeros(size, np.uint8))
    for _ in bk.Loader(rows, 1, backend="torch", device="cuda"):
        for _ in range(5):
            load @ load
    assert torch.cuda.memory_reserved() - before <= 6 * size


@pytest.mark.gpu
@pytest.mark.backend("torch")
def test_cuda_starts_only_after_the_workers(torch):
    run_python("""
        import torch
        import batchkit as bk

        def on_gpu(row):
            return torch.tensor(row, device="cuda").item()

        options = {"transform": on_gpu, "num_workers": 1, "pool": bk.Processes("fork")}
        loader = bk.Loader([1, 2], 2, backend="torch", device="cuda", **options)
        assert not torch.cuda.is_initialized()
        assert [batch.tolist() for batch in loader] == [[1, 2]]
    """)


@pytest.mark.gpu
@pytest.mark.backend("torch")
def test_fields_of_all_kinds_reach_the_gpu_with_memory_of_their_own(torch):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    tree = {"x": np.ones(999, "f2"), "y": np.array(7), "none": np.ones(0), "packed": packed}
    (batch,) = bk.Loader([0], collate_fn=lambda _: tree, backend="torch", device="cuda")
    assert (batch["x"].sum().item(), batch["y"].item(), batch["none"].is_cuda) == (999, 7, True)
    assert batch["y"].untyped_storage().nbytes() == 8
    assert batch["packed"].data.is_cuda and batch["packed"].batch_sizes.is_cpu


@pytest.mark.gpu
@pytest.mark.backend("torch")
def test_torchs_dataloader_pins_batches_and_keeps_their_rows(torch):
    bt = bk.integrations.torch
    dataset = bt.Indexed(Rows(4, lambda i: (i, i / 2)))
    (batch,) = torch.utils.data.DataLoader(
        dataset, 4, collate_fn=bt.Collate(), num_workers=1, pin_memory=True
    )
    assert all(tensor.is_pinned() for tensor in batch)
    assert batch.indices.tolist() == batch[0].tolist() == [0, 1, 2, 3]
