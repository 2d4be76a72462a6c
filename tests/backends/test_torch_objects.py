"""Values that are more than a plain tensor reach a device whole, and keep their class."""

import dataclasses
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import batchkit as bk
from batchkit._core._subclasses import subclasses
from tests.support import Rows, Stream

pytestmark = pytest.mark.backend("torch")


@pytest.fixture
def torch():
    import torch

    return torch


class Graph:
    """Moves in place and takes only a device, as many such classes do."""

    def __init__(self, edges):
        self.edges = edges

    def to(self, device):
        self.edges = self.edges.to(device)
        return self


@dataclasses.dataclass
class Speech:
    wave: object
    lengths: object

    def to(self, device):
        return Speech(self.wave.to(device), self.lengths)


def odd_values(torch):
    rnn = torch.nn.utils.rnn
    return {
        "packed": rnn.pack_sequence(
            [torch.tensor([1]), torch.tensor([2, 3])], enforce_sorted=False
        ),
        "sparse": torch.eye(2).to_sparse(),
        "nested": [{"graph": Graph(torch.ones(2))}],
        "speech": Speech(torch.ones(2), torch.tensor([1, 2])),
        "x": torch.ones(2),
    }


def from_loader(values, **options):
    (batch,) = bk.Loader(Rows(2), 2, collate_fn=lambda _: values, backend="torch", **options)
    return batch


WAYS = {
    "loader": lambda values: from_loader(values, device="meta"),
    "worker": lambda values: from_loader(
        values, device="meta", num_workers=1, pool=bk.Processes("fork", allow_pickle=True)
    ),
    "to": lambda values: from_loader(values).to("meta", non_blocking=True),
    "convert": lambda values: bk.convert(values, "torch", device="meta"),
}


@pytest.mark.parametrize("move", WAYS.values(), ids=WAYS)
def test_each_value_is_moved_by_its_own_method_and_the_original_stays(torch, move):
    values = odd_values(torch)
    batch = move(values)
    packed, speech = batch["packed"], batch["speech"]
    assert (packed.batch_sizes.tolist(), speech.lengths.tolist()) == ([2, 1], [1, 2])
    moved = [packed.data, packed.sorted_indices, batch["sparse"], speech.wave, batch["x"]]
    assert all(tensor.is_meta for tensor in [*moved, batch["nested"][0]["graph"].edges])
    assert values["nested"][0]["graph"].edges.tolist() == [1, 1]


def test_the_whole_batch_may_be_such_a_value(torch):
    packed = from_loader(odd_values(torch)["packed"], device="meta")
    assert packed.data.is_meta and packed.batch_sizes.tolist() == [2, 1]
    assert from_loader(Graph(torch.ones(1)), device="meta").edges.is_meta


def test_a_cast_reaches_only_the_floats_in_such_a_value(torch):
    batch = from_loader(odd_values(torch)).to("meta", torch.float16)
    assert (batch["speech"].wave.dtype, batch["packed"].data.dtype) == (torch.half, torch.int64)
    assert batch["packed"].data.is_meta and batch["packed"].batch_sizes.is_cpu


def test_a_method_of_that_name_that_is_not_about_devices_does_no_harm(torch):
    class Length:
        def to(self, unit):
            return {"cm": 100}[unit]

    @dataclasses.dataclass
    class Reading(Length):
        value: object

    values = {"length": Length(), "reading": Reading(torch.ones(1))}
    with pytest.warns(UserWarning, match="Length stays where it is"):
        batch = from_loader(values, device="meta")
    assert type(batch["length"]) is Length and batch["reading"].value.is_meta


def test_such_a_container_of_numpy_arrays_is_still_cast(torch):
    batch = bk.batchify([{"speech": Speech(0.5, 1)}]).to("cpu", "float16")
    assert batch["speech"].wave.dtype == np.float16


@pytest.mark.main_env
def test_lightning_does_not_wait_for_the_copy_of_a_pinned_batch(torch):
    from lightning.fabric.utilities import move_data_to_device

    class Watched(torch.Tensor):
        def is_pinned(self):  # Only a machine with a GPU can pin.
            return self.pinned

        def to(self, *args, non_blocking=False):
            calls.append(non_blocking)
            return super().to(*args)

    calls, tensor = [], torch.ones(1).as_subclass(Watched)
    tensor.pinned = True
    for batch in ({"x": tensor}, bk.Batch(x=tensor), bk.TupleBatch([tensor])):
        move_data_to_device(batch, "meta")
    assert calls == [True] * 3
    bk.Batch(x=tensor).to("meta", non_blocking=False), bk.Batch(x=tensor).to("cpu")
    tensor.pinned = False
    bk.Batch(x=tensor).to("meta")
    assert calls[3:] == [False] * 3


@pytest.fixture
def boxes(torch):
    class Boxes(torch.Tensor):
        pass

    def make(values, canvas=(4, 6)):
        made = torch.tensor(values).as_subclass(Boxes)
        made.canvas = canvas
        return made

    return SimpleNamespace(cls=Boxes, make=make)


POOLS = {
    "inline": {},
    "threads": {"num_workers": 1, "pool": bk.Threads()},
    "processes": {"num_workers": 1, "pool": bk.Processes("fork")},
}


@pytest.mark.parametrize("options", POOLS.values(), ids=POOLS)
@pytest.mark.parametrize("source", [list, Stream])
def test_a_subclass_from_collate_fn_keeps_its_class_and_attributes(boxes, source, options):
    def collate(rows):
        return {"boxes": boxes.make(rows, rows[0]), "rows": np.array(rows)}

    with bk.Loader(source(range(6)), 2, collate_fn=collate, backend="torch", **options) as loader:
        batches = [loader.peek(), *loader]
    for first, batch in zip((0, 0, 2, 4), batches, strict=True):
        assert batch["boxes"].tolist() == [first, first + 1]
        for kept in (batch, batch.to("meta")):
            assert (type(kept["boxes"]), kept["boxes"].canvas) == (boxes.cls, first)
            assert type(kept["rows"]) is not boxes.cls


@pytest.mark.parametrize("options", POOLS.values(), ids=POOLS)
def test_collate_fn_is_given_the_attributes_of_a_sample(boxes, options):
    source = Stream([boxes.make([1], [i]) for i in range(2)])
    with bk.Loader(
        source, 2, collate_fn=lambda rows: [r.canvas for r in rows], **options
    ) as loader:
        assert list(loader) == [[[0], [1]]]


def test_a_subclass_goes_to_the_loaders_device_and_is_then_forgotten(boxes):
    batch = from_loader(boxes.make([1.0]), device="meta")
    assert (type(batch), batch.canvas, batch.is_meta) == (boxes.cls, (4, 6), True)
    assert not subclasses


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_an_attribute_that_cannot_come_from_a_worker_is_an_error(boxes, allow_pickle):
    options = {"num_workers": 1, "pool": bk.Processes("fork", allow_pickle=allow_pickle)}
    options["collate_fn"] = lambda rows: boxes.make(rows, threading.Lock())
    with pytest.raises(bk.SerdeError, match="'canvas' holds a _thread"):
        list(bk.Loader([1, 2], 2, backend="torch", **options))


def test_a_subclass_keeps_its_slots(torch):
    class Slotted(torch.Tensor):
        __slots__ = ("canvas",)

    def collate(rows):
        made = torch.tensor(rows).as_subclass(Slotted)
        made.canvas = 7
        return {"x": made}

    (batch,) = bk.Loader([1, 2], 2, collate_fn=collate, backend="torch", **POOLS["processes"])
    assert batch["x"].canvas == batch.to("meta")["x"].canvas == 7


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "pool": bk.Processes("fork")}])
def test_on_another_backend_a_subclass_is_a_plain_array_without_a_word(boxes, options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Boxes")
        (batch,) = bk.Loader([1, 2], 2, collate_fn=boxes.make, **options)
    assert (type(batch), batch.tolist()) == (np.ndarray, [1, 2])


def test_a_subclass_among_single_samples_travels_in_both_directions(boxes):
    def widen(made):
        return boxes.make(made.tolist(), made.canvas + 1)

    options = {"transform": widen, "collate_fn": lambda rows: rows[0].canvas}
    assert list(bk.Loader(Stream([boxes.make([1], 4)]), **options, **POOLS["processes"])) == [5]
