"""All of the CUDA path but the calls to CUDA, with a thread on the host as the device."""

import gc
import io
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchkit as bk
from batchkit._core import _tensors
from batchkit.backends._staging import Sender
from tests.support import Rows, Stream, everything, run_python

pytestmark = pytest.mark.backend("torch")


class HostLink:
    """A device that does its queued ``work`` in order, and whenever it gets to it."""

    def __init__(self):
        self.work = ThreadPoolExecutor(1)
        self.may_copy = threading.Event()
        self.may_copy.set()
        self.threads, self.sizes, self.transfers = set(), [], 0
        self.full_at = None

    def pinned(self, size):
        import torch

        assert self.may_copy.wait(60)
        self.threads.add(threading.current_thread())
        self.sizes.append(size)
        return torch.full((size,), 255, dtype=torch.uint8)

    def transfer(self, host, split):
        self.transfers += 1
        if self.transfers == self.full_at:
            raise RuntimeError("the device is full")
        tensors = split(host.clone())
        return lambda: tensors

    def mark(self):
        return self.work.submit(int).result


class Staged(bk.TorchBatcher):
    _sends_ahead = True

    def __init__(self):
        super().__init__(device="cpu")
        self.link = HostLink()
        self.sender = Sender(self.link)

    def _sender(self):
        return self.sender


@pytest.fixture
def staged():
    batcher = Staged()
    yield batcher
    batcher.link.work.shutdown()
    batcher.sender._thread.shutdown()
    # Every backend that has been used is sent to later fresh workers, and this one cannot be.
    _tensors._frameworks.pop(Staged, None)
    _tensors._reset_owners()


def arrays():
    grid = np.arange(24).reshape(2, 3, 4)
    codes = ["?", "u1", "i2", "u4", "q", "f2", ">f4", "f8", "c16"]
    shapes = [
        grid[:0],
        np.array(7),
        grid.T,
        grid[::-1, :, ::2],
        np.broadcast_to(grid, (2, 2, 3, 4)),
    ]
    return [*(grid[0, :, :3].astype(code) for code in codes), *shapes]


@pytest.mark.parametrize("finish", [lambda it, tree: it._send(tree)(), Staged._wrap])
def test_every_array_arrives_by_one_buffer_and_one_transfer(staged, finish):
    tree = {"all": arrays(), "pair": (np.ones(3), "text"), "dates": np.zeros(2, "M8[s]")}
    got, expected = finish(staged, tree), bk.TorchBatcher()._wrap(tree)
    for ours, theirs in zip(got["all"], expected["all"], strict=True):
        assert (ours.dtype, ours.shape, ours.tolist()) == (
            theirs.dtype,
            theirs.shape,
            theirs.tolist(),
        )
        assert ours.is_contiguous()
    assert (got["pair"][0].tolist(), got["pair"][1]) == ([1, 1, 1], "text")
    assert got["dates"] is tree["dates"]
    (size,) = staged.link.sizes
    assert size < sum(array.nbytes + 64 for array in tree["all"]) + 64
    assert staged.link.transfers == 1


@pytest.mark.main_env("ml_dtypes")
def test_bfloat16_arrives(staged):
    import ml_dtypes
    import torch

    tensor = staged._send(np.array([1.5, -2], ml_dtypes.bfloat16))()
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1.5, -2])


def test_a_batch_of_nothing_or_of_no_arrays_arrives(staged):
    assert staged._send({"names": ["a"]})() == {"names": ["a"]}
    assert staged.link.transfers == 0
    assert staged._send(np.ones((0, 2)))().shape == (0, 2)


def test_each_field_has_memory_of_its_own(staged):
    import torch

    batch = staged._send({"x": np.ones(1000, "f4"), "y": np.arange(2)})()
    assert batch["y"].untyped_storage().nbytes() == 16
    loss = (batch["x"] * torch.ones(1, requires_grad=True)).sum()
    batch["y"] += 1
    loss.backward()
    torch.save(batch, io.BytesIO())


def test_the_training_thread_does_not_copy_and_the_arrays_live_until_they_are_copied(staged):
    staged.link.may_copy.clear()
    array = np.arange(3)
    alive, receive = weakref.ref(array), staged._send({"x": array})
    del array
    assert alive() is not None and not staged.link.sizes
    staged.link.may_copy.set()
    assert receive()["x"].tolist() == [0, 1, 2]
    assert threading.current_thread() not in staged.link.threads
    del receive
    staged._send(np.ones(1))()
    gc.collect(0)
    assert alive() is None


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_the_same_batches_with_one_transfer_each(staged, workers):
    rows = Rows(21, lambda i: {"x": np.full(5000, i), "y": i, "name": str(i)})
    options = {"shuffle": True, "num_workers": workers}
    with (
        bk.Loader(rows, 2, backend=staged, **options) as ours,
        bk.Loader(rows, 2, **options) as usual,
    ):
        assert list(map(everything, list(ours))) == list(map(everything, usual))
    assert staged.link.transfers == len(staged.link.sizes) == 11
    assert threading.current_thread() not in staged.link.threads


@pytest.mark.parametrize("source", [list, Stream])
def test_the_index_field_travels_in_its_batchs_one_transfer(staged, source):
    rows = source([{"x": i / 2} for i in range(5)])
    batches = list(bk.Loader(rows, 2, index_field="row", pad_last=True, backend=staged))
    assert [batch["row"].tolist() for batch in batches] == [[0, 1], [2, 3], [4, -1]]
    assert all(staged.owns(batch["row"]) for batch in batches)
    assert (staged.link.transfers, staged.link.sizes) == (3, [128] * 3)
    assert threading.current_thread() not in staged.link.threads


def test_a_device_that_lags_behind_holds_at_most_three_batches(staged):
    link, held = staged.link, []

    def step(number):
        time.sleep(0.02)  # The host has all this time to run ahead.
        held.append(link.transfers - number)

    for batch in bk.Loader(Rows(12), 1, backend=staged):
        link.work.submit(step, batch.step)
    link.work.shutdown()
    assert len(held) == 12 and max(held) <= 3


def test_a_transfer_that_fails_does_so_at_its_own_step(staged):
    staged.link.full_at, seen = 3, []
    with pytest.raises(RuntimeError, match="full"):
        seen.extend(batch["i"].item() for batch in bk.Loader(Rows(5), 1, backend=staged))
    assert seen == [0, 1]
    assert staged._send(np.ones(1))().tolist() == [1]


def test_a_dtype_that_torch_lacks_is_named_when_its_batch_is_received(staged):
    receive = staged._send({"wide": np.ones(2, np.longdouble)})
    with pytest.raises(bk.BackendError, match="'wide'"):
        receive()


def test_values_that_move_themselves_stay_out_of_the_transfer(staged):
    import torch

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    tree = bk.convert({"packed": packed, "x": torch.arange(3)}, "numpy")
    got = staged._send(tree)()
    assert (got["packed"].batch_sizes.tolist(), got["x"].tolist()) == ([1, 1], [0, 1, 2])
    assert staged.link.sizes == [64]


def test_batches_still_arrive_once_no_thread_can_be_had(staged):
    staged.sender._thread.shutdown()
    assert staged._send(np.arange(2))().tolist() == [0, 1]


def test_naming_a_cuda_device_does_not_start_cuda():
    run_python("""
        import pytest, torch
        import batchkit as bk

        torch.cuda.device_count = lambda: 2  # A build without CUDA raises at any start of it.
        loader = bk.Loader([1, 2], backend="torch", device="cuda")
        assert bk.TorchBatcher(device="cuda").device == torch.device("cuda:0")
        assert bk.TorchBatcher(device="cuda:1").device == torch.device("cuda:1")
        with pytest.raises(bk.BackendError, match="cuda:2.*2 CUDA devices"):
            bk.TorchBatcher(device="cuda:2")
        assert not torch.cuda.is_initialized()
        if not torch.cuda.is_available():
            with pytest.raises(bk.BackendError, match="cannot use the device"):
                list(loader)
    """)
