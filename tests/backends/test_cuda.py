"""torch's way to a CUDA device. A test that takes ``cuda`` runs on a simulated one too."""

import gc
import io
import os
import signal
import threading

import numpy as np
import pytest

import batchkit as bk
from batchkit._memory import _pins
from tests.support import Rows, Stream, plain, run_python

from .test_stage import LOADERS, history

pytestmark = pytest.mark.backend("torch")

SMALL, MEDIUM, LARGE = 10, 1 << 16, 1 << 19  # A row's numbers, for each way that a batch can take.


class RealCuda:
    name = "cuda"

    def __init__(self, torch):
        self._load = torch.ones(4096, 4096, device="cuda")
        self._wait = torch.cuda.synchronize
        self._wait()

    def read(self, tensor):
        assert tensor.is_cuda
        self._load @ self._load  # The device lags behind the host.
        seen = tensor.clone()
        return lambda: self._wait() or seen.cpu()


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def gpu(torch):
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    yield RealCuda(torch)
    gc.collect()
    assert not _pins.pinned


@pytest.fixture
def simulated(monkeypatch):
    from .simulated_cuda import SimulatedCuda

    yield (device := SimulatedCuda(monkeypatch))
    if device.registered:
        gc.collect()
    assert not (device.faults or device.registered or _pins.pinned)


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    return request.getfixturevalue(request.param)


def numbered(length, size):
    return Rows(length, lambda i: {"x": np.full(size, i, "i4"), "y": i})


def loader_for(cuda, source, batch_size=2, **options):
    return bk.Loader(source, batch_size, backend="torch", device=cuda.name, **options)


def begin_reading(cuda, batches):
    return [(batch.indices, list(map(cuda.read, batch.values()))) for batch in batches]


def are_right(reads):
    """Whether each row of each field holds nothing but its number."""
    return all((rows == read().numpy().T).all() for rows, fields in reads for read in fields)


def kinds(simulated):
    return [kind for kind, *_ in simulated.copies]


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
    large = np.arange(1 << 17).reshape(2, -1)
    return [*(grid[0, :, :3].astype(code) for code in codes), *shapes, large.T, large.astype(">u4")]


@pytest.mark.parametrize("together", [1, 2, 5, 99])
def test_every_kind_of_array_arrives(cuda, torch, together):
    there, here, every = bk.TorchBatcher(device=cuda.name), bk.TorchBatcher(), arrays()
    for start in range(0, len(every), together):
        tree = {"all": every[start : start + together], "text": "a", "dates": np.zeros(2, "M8[s]")}
        got = there._wrap(tree)
        assert got["text"] == "a" and got["dates"] is tree["dates"]
        for ours, theirs in zip(got["all"], here._wrap(tree)["all"], strict=True):
            assert ours.is_contiguous() and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert np.array_equal(cuda.read(ours)(), theirs)


@pytest.mark.main_env("ml_dtypes")
@pytest.mark.parametrize(("fields", "size"), [(1, 1), (3, 1), (1, LARGE)])
def test_bfloat16_arrives(cuda, torch, fields, size):
    import ml_dtypes

    row = (np.full(size, -1.5, ml_dtypes.bfloat16),) * fields
    (batch,) = loader_for(cuda, [row, row])
    assert all(it.dtype == torch.bfloat16 and (cuda.read(it)() == -1.5).all() for it in batch)


def test_a_batch_of_no_arrays_arrives(cuda):
    assert bk.batchify([{"name": "a"}], "torch", device=cuda.name) == {"name": ["a"]}


def test_small_fields_travel_together_and_get_memory_of_their_own(simulated, torch):
    rows = [{"x": np.ones(500, "f4"), "y": i} for i in range(2)]
    (batch,) = loader_for(simulated, rows, index_field="row")
    assert kinds(simulated) == ["pinned"]
    assert simulated.read(batch["y"])().tolist() == batch["row"].tolist() == [0, 1]
    assert batch["y"].untyped_storage().nbytes() == 16
    loss = (batch["x"] * torch.ones(1, requires_grad=True)).sum()
    batch["y"] += 1
    loss.backward()
    torch.save(batch, io.BytesIO())


@pytest.mark.parametrize("label", ["f4", "i8"])
def test_fields_that_were_split_can_be_changed_as_on_the_cpu(cuda, torch, label):
    with torch.no_grad():
        (batch,) = loader_for(cuda, [(np.ones(3, "f4"),) * 2 + (np.ones((), label),)] * 2)
    batch[0].add_(torch.ones_like(batch[0], requires_grad=True))
    assert batch[0].requires_grad and batch[1].detach_().shape == (2, 3)


WAYS = {
    "no workers": {},
    "threads": {"num_workers": 2, "pool": bk.Threads()},
    "processes": {"num_workers": 1, "prefetch_factor": 2},
    "regrouped": {"transform": bk.transforms.Filter(bool)},
}


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("size", [MEDIUM, LARGE])
def test_a_large_field_is_read_where_it_was_written_and_not_reused_before(cuda, options, size):
    with loader_for(cuda, numbered(32, size), shuffle=True, **options) as loader:
        assert are_right(begin_reading(cuda, loader))
    if not isinstance(cuda, RealCuda):
        assert {kind for kind, nbytes, *_ in cuda.copies if nbytes > 16} == {"slot"}
        assert {thread for *_, thread in cuda.copies} == {threading.current_thread()}
        assert cuda.registrations < 16


@pytest.mark.parametrize(("rows", "codes"), [(4096, ["i4"]), (3001, ["i4", "f8", "i2"])])
def test_a_wide_batch_crosses_from_its_slot_in_one_piece(cuda, rows, codes):
    table = {f"c{k}": (np.arange(4 * rows) + k).astype(codes[k % len(codes)]) for k in range(39)}
    with loader_for(cuda, table, rows, num_workers=1, index_field="row") as loader:
        reads = begin_reading(cuda, loader)
    for numbers, (*columns, index) in reads:
        assert np.array_equal(index(), numbers)
        for read, column in zip(columns, table.values(), strict=True):
            assert read().numpy().dtype == column.dtype and np.array_equal(read(), column[numbers])
    if not isinstance(cuda, RealCuda):
        assert kinds(cuda) == ["slot", "pinned"] * 4


def test_batches_stay_right_as_they_change_size_and_workers_die_and_passes_break(cuda, torch):
    rows = Rows(60, lambda i: {"x": np.full(20_000 << (i // 4 % 6), i, "i4"), "y": i, "z": i / 1})
    reads = []
    with loader_for(cuda, rows, num_workers=2) as loader:
        for stop in (9, None):
            with torch.cuda.stream(torch.cuda.Stream()):
                for batch in loader:
                    reads += begin_reading(cuda, [batch])
                    if batch.step == 20:
                        os.kill(loader.worker_pids[0], signal.SIGKILL)
                    if batch.step == stop:
                        break
    assert not _pins.pinned
    assert len(reads) == 40 and are_right(reads)


def test_a_pass_that_only_the_collector_can_end_waits_for_its_copies(cuda):
    batches = iter(loader_for(cuda, numbered(8, MEDIUM)))
    reads = begin_reading(cuda, [next(batches), next(batches)])
    cycle = [batches]
    cycle.append(cycle)
    del batches, cycle
    gc.collect()
    assert not _pins.pinned and are_right(reads)


def test_a_pass_that_ends_leaves_the_slots_registered_for_one_that_goes_on(simulated):
    loader, simulated.keeps_up = loader_for(simulated, numbered(12, MEDIUM)), True
    first, second = iter(loader), iter(loader)
    reads = begin_reading(simulated, [next(first), next(first), next(first), next(second)])
    del first
    assert len(simulated.registered) == 1 and are_right(reads)


def test_a_batch_that_stays_on_the_host_is_never_in_registered_memory(cuda):
    loader = bk.Loader(numbered(64, MEDIUM), 2)
    with bk.use_backend("torch", device=cuda.name):
        on_device = iter(loader)
        reads = begin_reading(cuda, [next(on_device) for _ in range(12)])
    assert are_right(reads) and are_right(begin_reading(cuda, [next(on_device)]))
    assert not any(_pins.is_pinned(batch["x"]) for batch in loader)


def test_a_value_that_moves_itself_does_not_do_so_from_a_slot(simulated, torch):
    def collate(rows):
        x = torch.full((MEDIUM,), rows[0])
        return {"x": x, "packed": torch.nn.utils.rnn.pack_sequence([x])}

    reads = []
    for batch in loader_for(simulated, range(14), 1, collate_fn=collate):
        reads.append((batch.indices, [simulated.read(batch["packed"].data)]))
    assert kinds(simulated) == ["slot", "pageable"] * 14 and are_right(reads)


def test_an_object_that_batch_transform_makes_does_not_move_from_a_slot(simulated, torch):
    class Graph:
        def __init__(self, x):
            self.x = torch.from_numpy(x)

        def to(self, device):
            self.x = self.x.to(device, non_blocking=True)

    def with_graph(batch):
        return {"x": batch["x"], "graph": Graph(batch["y"])}

    rows, reads = Rows(14, lambda i: dict.fromkeys("xy", np.full(MEDIUM, i, "i4"))), []
    for batch in loader_for(simulated, rows, 1, batch_transform=with_graph):
        reads.append((batch.indices, [simulated.read(batch["graph"].x)]))
    assert are_right(reads)


@pytest.mark.parametrize("size", [MEDIUM, LARGE])
def test_batches_are_copied_if_cuda_refuses_to_register(cuda, torch, monkeypatch, size):
    register = torch.cuda.cudart().cudaHostRegister
    if isinstance(cuda, RealCuda):
        monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda *_: register(0, 0, 0))
    cuda.refuses = True
    with loader_for(cuda, numbered(12, size), **WAYS["threads"]) as loader:
        assert are_right(begin_reading(cuda, loader))
    if not isinstance(cuda, RealCuda):
        assert set(kinds(cuda)) == {"pinned"}
        threads = {thread for _, nbytes, _, thread in cuda.copies if nbytes > 16}
        assert (threading.current_thread() in threads) == (size == MEDIUM)


def test_ctrl_c_leaves_no_memory_registered(simulated, torch, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", simulated._register)
        simulated._register(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", interrupted)
    batches = iter(loader_for(simulated, numbered(8, MEDIUM)))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    reads = begin_reading(simulated, batches)
    assert len(reads) == 4 and are_right(reads)


def test_ctrl_c_at_the_end_of_a_pass_does_not_free_what_is_still_read(simulated, monkeypatch):
    from .simulated_cuda import Event

    def interrupted(event):
        monkeypatch.setattr(Event, "synchronize", wait)
        wait(event)
        raise KeyboardInterrupt

    loader, wait, ignored = loader_for(simulated, numbered(8, MEDIUM)), Event.synchronize, []
    batches = iter(loader)
    reads = begin_reading(simulated, [next(batches) for _ in range(3)])
    monkeypatch.setattr(Event, "synchronize", interrupted)
    monkeypatch.setattr("sys.unraisablehook", lambda it: ignored.append(it.exc_type))
    del batches
    assert ignored == [KeyboardInterrupt]
    assert are_right(reads + begin_reading(simulated, loader))


def test_registered_memory_has_a_budget(simulated, monkeypatch):
    monkeypatch.setattr(_pins, "_budget", lambda: 2 << 20)
    assert are_right(begin_reading(simulated, loader_for(simulated, numbered(40, MEDIUM))))
    assert simulated.most_registered == 2 << 20
    assert {kind for kind, nbytes, *_ in simulated.copies if nbytes > 16} == {"slot", "pinned"}


def test_a_device_that_lags_behind_holds_at_most_four_large_batches(simulated, monkeypatch):
    monkeypatch.setattr("batchkit.backends._cuda._MARK_EVERY", 1 << 20)
    done, held = [], []
    with loader_for(simulated, numbered(12, LARGE), 1, **WAYS["threads"]) as loader:
        for batch in loader:
            simulated.read(batch["x"], lambda: done.append(None))
            held.append(kinds(simulated).count("slot") - len(done))
    assert held[0] == 2 and max(held) == 4


@pytest.mark.parametrize("size", [SMALL, MEDIUM, LARGE])
def test_a_copy_that_fails_does_so_at_its_own_step_and_can_be_tried_again(simulated, torch, size):
    rows, simulated.full_at, reads = Rows(5, lambda i: {"x": np.full(size, i, "i4")}), 3, []
    with loader_for(simulated, rows, 1, **WAYS["threads"]) as loader:
        batches = iter(loader)
        with pytest.raises(torch.OutOfMemoryError):
            for batch in batches:
                reads += begin_reading(simulated, [batch])
        assert len(reads) == 2
        simulated.full_at = None
        reads += begin_reading(simulated, batches)
    assert [rows.item() for rows, _ in reads] == [0, 1, 2, 3, 4] and are_right(reads)


def test_a_batch_sent_in_inference_mode_can_be_trained_on(cuda, torch):
    with loader_for(cuda, numbered(4, LARGE), **WAYS["threads"]) as loader:
        batches = iter(loader)
        with torch.inference_mode():
            next(batches)
        assert not next(batches)["x"].is_inference()


def test_a_dtype_that_torch_lacks_is_named(cuda):
    with pytest.raises(bk.BackendError, match="'wide'"):
        list(loader_for(cuda, {"wide": np.ones(2, np.longdouble)}))


@pytest.mark.parametrize("source", [list, Stream])
def test_filler_and_the_index_field_arrive(cuda, source):
    rows = source([{"x": i / 2} for i in range(5)])
    batches = loader_for(cuda, rows, index_field="row", pad_last=True)
    assert [plain(cuda.read(batch["row"])()) for batch in batches] == [[0, 1], [2, 3], [4, -1]]


def test_naming_a_device_does_not_start_cuda_and_a_forked_child_never_calls_it():
    run_python("""
        import gc, os, sys, numpy as np, pytest, torch
        import batchkit as bk
        from tests.backends.simulated_cuda import Event, SimulatedCuda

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

        cuda = SimulatedCuda(pytest.MonkeyPatch())
        rows = np.arange(40, dtype="i4").repeat(1 << 17).reshape(40, -1)
        batches = iter(bk.Loader(rows, 1, backend="torch", device=cuda.name))
        reads = [cuda.read(next(batches)) for _ in range(3)]
        if not os.fork():
            cuda.registered.clear(), cuda._reading.clear()
            cuda.lock = cuda.current = None  # Any call to CUDA would fail.
            failures = []
            sys.unraisablehook = failures.append
            Event.__del__ = lambda event: failures.append(event)
            del batches
            gc.collect()
            os._exit(len(failures))
        assert os.wait()[1] == 0
        reads += map(cuda.read, batches)
        assert all((read() == row).all() for row, read in enumerate(reads))
        assert not (cuda.faults or cuda.registered)
    """)


MISTAKES = {
    "written before its copy": ("simulated_cuda.Event.query", lambda event: True),
    "unregistered while a copy": (
        "batchkit.backends._cuda._settle",
        lambda held, marks, pins, *_: pins.release(),
    ),
    "unmapped while it was registered": ("batchkit._memory._shared.unpin", lambda start: None),
    "was not told": ("torch.Tensor.record_stream", lambda tensor, stream: None),
    "did not wait": ("simulated_cuda.Stream.wait_event", lambda stream, event: None),
}


def goes_right(simulated):
    loader = loader_for(simulated, numbered(16, LARGE), 1)
    batches = iter(loader)
    first_is_there = are_right(begin_reading(simulated, [next(batches)]))
    reads = begin_reading(simulated, [next(batches) for _ in range(4)])
    are_right(reads)  # The device catches up, and so the next batch frees their slots.
    reads += begin_reading(simulated, [next(batches)])
    loader.close()  # The idle slots go, while the pass still has a copy under way.
    del batches
    return are_right(reads) and first_is_there


def test_a_batch_can_be_used_at_once_and_a_loader_be_closed_at_any_time(simulated):
    assert goes_right(simulated)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_simulated_device_notices(simulated, monkeypatch, mistake):
    target, stand_in = MISTAKES[mistake]
    monkeypatch.setattr(target.replace("simulated", f"{__package__}.simulated"), stand_in)
    if not goes_right(simulated):
        simulated.faults.append("the consumer did not wait")
    assert any(mistake in fault for fault in simulated.faults)
    simulated.faults.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_cuda_gives_the_batches_and_states_of_the_cpu(gpu, make):
    with make(backend="torch", device="cuda") as cuda, make() as usual:
        assert history(cuda) == history(usual)
        assert all(value.is_cuda for value in next(iter(cuda)).values())


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_no_buffer_is_reused_under_a_gpu_that_lags_behind(gpu, torch, workers):
    rows = Rows(128, lambda i: {"x": np.full(1 << 18, i, np.int32)})
    load, extremes = torch.ones(4096, 4096, device="cuda"), []
    with bk.Loader(rows, 4, backend="torch", device="cuda", num_workers=workers) as loader:
        for batch in loader:
            for _ in range(10):
                load @ load
            extremes.append(torch.stack(batch["x"].aminmax(dim=1), 1))
    assert torch.cat(extremes).tolist() == [[i, i] for i in range(128)]


@pytest.mark.gpu
def test_a_gpu_that_lags_behind_holds_few_batches(gpu, torch):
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
def test_cuda_starts_only_after_the_workers(gpu):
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
def test_fields_of_all_kinds_reach_the_gpu_with_memory_of_their_own(gpu, torch):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    tree = {"x": np.ones(999, "f2"), "y": np.array(7), "none": np.ones(0), "packed": packed}
    (batch,) = bk.Loader([0], collate_fn=lambda _: tree, backend="torch", device="cuda")
    assert (batch["x"].sum().item(), batch["y"].item(), batch["none"].is_cuda) == (999, 7, True)
    assert batch["y"].untyped_storage().nbytes() == 8
    assert batch["packed"].data.is_cuda and batch["packed"].batch_sizes.is_cpu


@pytest.mark.gpu
def test_torchs_dataloader_pins_batches_and_keeps_their_rows(gpu, torch):
    bt = bk.integrations.torch
    dataset = bt.Indexed(Rows(4, lambda i: (i, i / 2)))
    (batch,) = torch.utils.data.DataLoader(
        dataset, 4, collate_fn=bt.Collate(), num_workers=1, pin_memory=True
    )
    assert all(tensor.is_pinned() for tensor in batch)
    assert batch.indices.tolist() == batch[0].tolist() == [0, 1, 2, 3]
