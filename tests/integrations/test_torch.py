"""as_dataloader, and Indexed and Collate in torch's own DataLoader."""

import json
import pickle

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows, Stream, everything, indices, plain, run_python

pytestmark = pytest.mark.backend("torch")

POINTS = [{"x": np.float32([i, i % 3]) / 10, "y": np.float32([i % 2])} for i in range(22)]


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def bt():
    return bk.integrations.torch


def trained(batches, epochs=2):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            (model(batch["x"]) - batch["y"]).square().mean().backward()
            optimizer.step()
    return plain(dict(model.state_dict()))


def test_a_dataloader_trains_to_the_weights_of_the_bare_loader(torch, bt):
    with bk.Loader(POINTS, 4, shuffle=True, num_workers=2) as loader:
        data = bt.as_dataloader(loader)
        assert isinstance(data, torch.utils.data.DataLoader)
        assert (len(data), len(data.dataset), data.batch_size, data.num_workers) == (6, 22, 4, 2)
        assert trained(data) == trained(bk.Loader(POINTS, 4, shuffle=True, backend="torch"))


def test_a_dataloader_has_the_epochs_and_state_of_its_loader(bt):
    bare = bk.Loader(POINTS, 4, shuffle=True)
    data = bt.as_dataloader(bk.Loader(POINTS, 4, shuffle=True))
    resumed = pickle.loads(pickle.dumps(data))
    epochs = [list(map(everything, bare)) for _ in range(3)]
    data.sampler.set_epoch(2)
    assert list(map(everything, data)) == epochs[2]
    data.set_epoch(1)
    next(iter(data))
    resumed.load_state_dict(json.loads(json.dumps(data.state_dict())))
    assert list(map(everything, resumed)) == epochs[1][1:]


def test_a_dataloader_gives_torch_tensors_on_the_device_that_was_asked_for(torch, bt):
    def first(**options):
        return next(iter(bt.as_dataloader(bk.Loader(POINTS, 2, **options))))["x"]

    assert isinstance(first(backend="numpy"), torch.Tensor)
    assert first(device="meta").is_meta
    with bk.use_backend("torch", device="meta"):
        assert first().is_meta


def test_a_dataloader_over_a_stream_has_no_length(bt):
    data = bt.as_dataloader(bk.Loader(Stream(POINTS[:3]), 2))
    with pytest.raises(TypeError, match="batches_per_epoch"):
        len(data)
    assert indices(data) == [[0, 1], [2]]


def test_a_dataloader_shows_its_source_but_cannot_be_rebuilt_over_it(torch, bt):
    data = bt.as_dataloader(bk.Loader(Rows(5), 2))
    assert (data.dataset.length, data.dataset[3]) == (5, {"i": 3})
    columns = bt.as_dataloader(bk.Loader({"a": np.arange(7)})).dataset
    assert (len(columns), columns[3], columns["a"].tolist()) == (7, {"a": 3}, [*range(7)])
    with pytest.raises(TypeError, match="another DataLoader"):
        list(torch.utils.data.DataLoader(data.dataset))
    with pytest.raises(TypeError, match=r"takes a bk\.Loader"):
        bt.as_dataloader(POINTS)


def test_without_torch_the_integration_says_what_to_install():
    run_python("""
        import sys
        import batchkit as bk
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            bk.integrations.torch
        except bk.BackendError as error:
            assert "pip install torch" in str(error)
        else:
            sys.exit(1)
    """)


@pytest.fixture
def accelerator():
    from accelerate import Accelerator

    return Accelerator(cpu=True, gradient_accumulation_steps=4)


@pytest.mark.main_env
@pytest.mark.parametrize("order", [{}, {"sampler": range(22)}], ids=["in turn", "sampler"])
def test_accelerate_ends_an_accumulation_with_the_epoch(torch, bt, accelerator, order):
    model, data = torch.nn.Linear(2, 1), bt.as_dataloader(bk.Loader(POINTS, 4, **order))
    model, prepared = accelerator.prepare(model, data)
    assert prepared is data
    for _ in range(2):
        stepped = []
        for batch in data:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["x"]).sum())
                stepped.append(accelerator.sync_gradients)
        assert stepped == [False, False, False, True, False, True]


@pytest.mark.main_env
def test_gather_for_metrics_leaves_out_filler_or_says_that_it_cannot(torch, bt, accelerator):
    gather = accelerator.gather_for_metrics
    for batch in accelerator.prepare(bt.as_dataloader(bk.Loader(Rows(2), 3, pad_last=True))):
        rows = batch["i"]
        assert plain(gather({"pair": (rows, rows[batch.valid])})) == {"pair": [[0, 1], [0, 1]]}
        assert gather(rows.sum()).shape == ()
        assert gather(["a", "b", "c"]) == ["a", "b"]
        assert gather((rows.tolist(), ["a", "b", "c"])) == ([0, 1], ["a", "b"])
        with pytest.raises(bk.BackendError, match="6 entries for a batch of 3 rows"):
            gather(rows.repeat(2))
        assert accelerator.gather(rows[batch.valid].repeat(2)).tolist() == [0, 1, 0, 1]
    for rows in accelerator.prepare(torch.utils.data.DataLoader(range(5), 3)):
        assert gather(rows).tolist() == rows.tolist()


@pytest.mark.main_env
def test_a_loss_that_is_repeated_for_a_full_batch_counts_once_for_each_row(bt, accelerator):
    gather = accelerator.gather_for_metrics
    for pad_last in (False, True):
        data = accelerator.prepare(bt.as_dataloader(bk.Loader(Rows(4), 3, pad_last=pad_last)))
        losses = [gather(batch["i"].float().mean().repeat(3)).tolist() for batch in data]
        assert losses == [[1, 1, 1], [3]]


@pytest.mark.main_env
def test_a_prepared_pass_goes_on_after_an_error_and_is_forgotten_when_dropped(bt, accelerator):
    faults = [OSError("only once")]

    def flaky(row):
        if row["i"] == 2 and faults:
            raise faults.pop()
        return row

    data = accelerator.prepare(bt.as_dataloader(bk.Loader(Rows(6), 2, transform=flaky)))
    next(iter(data))
    assert not accelerator.gradient_state.in_dataloader
    batches = iter(data)
    next(batches)
    with pytest.raises(bk.SampleError):
        next(batches)
    assert indices(batches) == [[2, 3], [4, 5]]
    assert not accelerator.gradient_state.in_dataloader


@pytest.mark.main_env
def test_accelerate_saves_and_loads_the_position(bt, accelerator, tmp_path):
    data = accelerator.prepare(bt.as_dataloader(bk.Loader(POINTS, 4, shuffle=True)))
    batches = iter(data)
    next(batches)
    accelerator.save_state(tmp_path)
    rest = indices(batches)
    accelerator.load_state(tmp_path)
    assert indices(data) == rest
    with pytest.raises(TypeError, match="load_state in place of skip_first_batches"):
        next(iter(accelerator.skip_first_batches(data, 1)))


@pytest.mark.parametrize("workers", [0, 2])
def test_collate_pads_and_knows_the_rows_in_torchs_dataloader(torch, bt, workers):
    def row(i):
        return {"ids": [i] * (i % 3 + 1), "name": str(i), "image": torch.full((130, 130), i / 2)}

    fields = {"ids": bk.Pad(-1, mask="mask")}
    dataset, collate = bt.Indexed(Rows(11, row)), bt.Collate(fields=fields)
    batches = list(
        torch.utils.data.DataLoader(dataset, 4, True, collate_fn=collate, num_workers=workers)
    )
    assert sorted(i for batch in batches for i in batch.indices) == list(range(11))
    for batch in batches:
        wanted = bk.batchify(map(row, batch.indices.tolist()), fields=fields)
        assert plain(batch) == plain(wanted)
        assert (batch["image"].dtype, batch["mask"].dtype) == (torch.float32, torch.bool)


def test_collate_trains_to_the_weights_of_torchs_collation(torch, bt):
    ours = torch.utils.data.DataLoader(bt.Indexed(POINTS), 4, collate_fn=bt.Collate())
    assert trained(ours) == trained(torch.utils.data.DataLoader(POINTS, 4))


def test_indices_are_rows_of_what_indexed_wraps(torch, bt):
    dataset = bt.Indexed(torch.utils.data.TensorDataset(torch.arange(9) * 10))
    part = pickle.loads(pickle.dumps(torch.utils.data.Subset(dataset, [7, 2, -1])))
    (batch,) = torch.utils.data.DataLoader(part, 3, collate_fn=bt.Collate(), num_workers=1)
    assert (plain(batch), batch.indices.tolist()) == ([[70, 20, 80]], [7, 2, 8])


def test_collate_never_makes_indices_up(bt):
    assert not hasattr(bt.Collate()(POINTS[3:5]), "indices")
    with pytest.raises(bk.CollateError, match="only 1 of 2"):
        bt.Collate()([bt.Indexed(POINTS)[0], POINTS[1]])
    with pytest.raises(bk.CollateError, match="cannot carry indices"):
        bt.Collate()([bt.Indexed(np.eye(2))[0]])
    with pytest.raises(TypeError, match="batch_size"):
        bt.Collate()(bt.Indexed(POINTS)[0])
    with pytest.raises(bk.SourceError, match="is a stream"):
        bt.Indexed(Stream(POINTS))


def test_collate_errors_name_source_rows(bt):
    dataset = bt.Indexed(Rows(50, lambda i: {"x": np.zeros(i)}))
    with pytest.raises(bk.CollateError, match="row 41"):
        bt.Collate()(dataset.__getitems__([7, 41]))


class Pinnable:
    """torch's protocol for custom batch types, which needs no GPU."""

    def pin_memory(self):
        return "pinned"


@pytest.mark.parametrize("sample", [{0: Pinnable()}, (Pinnable(),)], ids=["dict", "tuple"])
def test_torchs_pinning_keeps_the_rows(bt, sample):
    from torch.utils.data._utils.pin_memory import pin_memory

    batch = pin_memory(bt.Collate()(bt.Indexed([sample] * 5).__getitems__([4, 1])))
    assert (batch[0], batch.indices.tolist()) == (["pinned", "pinned"], [4, 1])


def test_indexed_gives_a_subclasss_own_rows_as_a_loader_does(bt):
    class Many(list):
        def __getitems__(self, rows):
            return [list.__getitem__(self, row) for row in rows]

    class Doubled(Many):
        def __getitem__(self, row):
            return 2 * super().__getitem__(row)

    assert bt.Indexed(Doubled([1, 2, 3])).__getitems__([2, 0]) == [(2, 6), (0, 2)]
