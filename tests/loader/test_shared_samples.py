"""User code cannot change the dataset, and a buffer that is refilled gives right rows."""

import collections
import types
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest

import batchkit as bk
from batchkit._collate import _snapshot

LARGE = 300_000  # Of float32, these are more than is copied as a matter of course.
KEEP = bk.transforms.Filter(lambda row: True)
ROUTES = {"batches": {}, "blocks": {"shuffle_window": 1}, "workers": {"num_workers": 1}}
each_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
torch_case = lambda *values, id: pytest.param(*values, id=id, marks=pytest.mark.backend("torch"))  # noqa: E731


def ones(size):
    return np.ones(size, "float32")


def tensor(array):
    import torch

    return torch.from_numpy(array)


def divide(x):
    x /= 2
    return x


def by_out(x):
    import torch

    return torch.div(x, 2, out=x)


def by_option(x):
    import torch

    return torch.nn.functional.hardtanh(x, 0, 0.5, inplace=True)


def firsts(loader):
    return [value for batch in loader for value in np.asarray(batch["x"])[:, 0].tolist()]


@each_route
@pytest.mark.parametrize("size", [10, LARGE])
@pytest.mark.parametrize(
    ("wrap", "halve"),
    [
        pytest.param(np.asarray, divide, id="numpy"),
        pytest.param(np.asarray, lambda x: divide(x[:5]), id="window"),
        torch_case(tensor, lambda x: x[1:6].mul_(0.5), id="tensor's window"),
    ],
)
def test_a_transform_that_works_in_place_gives_the_same_rows_each_epoch(wrap, halve, size, route):
    rows = [{"x": wrap(ones(size))} for _ in range(4)]
    with bk.Loader(rows, 2, transform=lambda row: {"x": halve(row["x"])}, **route) as loader:
        assert firsts(loader) + firsts(loader) == [0.5] * 8
    assert all((row["x"] == 1).all() for row in rows)


@each_route
@pytest.mark.parametrize("by", ["collate_fn", "rule"])
def test_collation_that_works_in_place_leaves_large_arrays_alone(by, route):
    rows = [{"x": ones(LARGE)} for _ in range(4)]
    options = {"fields": {"x": lambda xs: np.stack(list(map(divide, xs)))}}
    if by == "collate_fn":
        options = {"collate_fn": lambda rows: {"x": np.stack([divide(r["x"]) for r in rows])}}
    with bk.Loader(rows, 2, **options, **route) as loader:
        assert firsts(loader) + firsts(loader) == [0.5] * 8


def test_a_refused_write_changes_no_draw():
    def noisy(row):
        noise = np.float32(np.random.random() + bk.rng().random())
        if row["late"]:
            row["x"] += noise
        return row

    small, large = ([{"x": ones(n), "late": i > 9} for i in range(12)] for n in (10, LARGE))
    assert firsts(bk.Loader(large, 2, transform=noisy)) == firsts(
        bk.Loader(small, 2, transform=noisy)
    )


@pytest.mark.parametrize(
    ("wrap", "cut"),
    [
        pytest.param(np.asarray, lambda x: x[:5], id="numpy"),
        torch_case(np.asarray, lambda x: tensor(x[:5]), id="numpy as a tensor"),
        torch_case(tensor, lambda x: x[:5], id="tensor"),
    ],
)
def test_a_long_recording_is_not_copied_for_a_window_even_after_a_bad_row(wrap, cut):
    recordings, shared = [ones(LARGE) for _ in range(24)], []

    def window(row):
        if row["number"] == 20:
            raise ValueError("a bad row")
        shared.append(np.shares_memory(np.asarray(row["x"]), recordings[row["number"]]))
        return {"x": cut(row["x"])}

    rows = [{"x": wrap(x), "number": number} for number, x in enumerate(recordings)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert firsts(bk.Loader(rows, 1, transform=window, max_errors=1)) == [1] * 23
    assert all(shared[8:])


def test_a_write_that_the_transform_would_take_for_a_damaged_row_is_not_refused():
    def careful(row):
        try:
            return {"x": divide(row["x"])}
        except Exception:
            return {"x": np.zeros(LARGE, "float32")}

    rows = [{"x": ones(LARGE)} for _ in range(12)]
    assert firsts(bk.Loader(rows, 2, transform=careful)) == [0.5] * 12


@pytest.mark.parametrize(
    ("wrap", "halve"),
    [
        pytest.param(np.asarray, divide, id="numpy"),
        torch_case(np.asarray, lambda x: tensor(x).div_(2), id="numpy as a tensor"),
        torch_case(tensor, divide, id="tensor"),
        torch_case(tensor, lambda x: divide(x.numpy()), id="tensor as numpy"),
        torch_case(tensor, by_out, id="out"),
        torch_case(tensor, by_option, id="inplace"),
    ],
)
def test_a_first_write_after_many_rows_changes_nothing_either(wrap, halve):
    rows = [{"x": wrap(ones(LARGE)), "late": number > 9} for number in range(12)]
    loader = bk.Loader(rows, 2, transform=lambda r: {"x": halve(r["x"]) if r["late"] else r["x"]})
    assert firsts(loader) == [1] * 10 + [0.5] * 2
    assert all((row["x"] == 1).all() for row in rows)


class Boxed:
    __slots__ = ("inner",)

    def __init__(self, owner):
        self.inner = Graph()

    @property
    def x(self):
        return self.inner.x

    @x.setter
    def x(self, value):
        self.inner.x = value


class Graph:
    def __init__(self, owner=None):
        self.x, self.owner = ones(3), owner


@pytest.mark.parametrize("make", [Graph, Boxed, lambda owner: types.SimpleNamespace(x=ones(3))])
def test_a_transform_cannot_change_a_plain_object_of_the_dataset(make):
    owner = Refilling([])
    rows = [make(owner) for _ in range(2)]

    def halve(graph):
        assert getattr(graph, "owner", owner) is owner
        graph.x /= 2
        return {"x": graph.x}

    loader = bk.Loader(rows, 2, transform=halve)
    assert firsts(loader) + firsts(loader) == [0.5] * 4


@pytest.mark.main_env
def test_a_transform_cannot_change_a_picture_or_a_frame_of_the_dataset():
    import pandas as pd
    from PIL import Image

    def shrink(row):
        row["picture"].thumbnail([row["picture"].width // 2] * 2)
        row["frame"]["a"] += 1
        return {"x": [row["picture"].width + row["frame"]["a"].sum()]}

    rows = [{"picture": Image.new("L", (16, 16)), "frame": pd.DataFrame({"a": [1]})}]
    loader = bk.Loader(rows, transform=shrink)
    assert firsts(loader) + firsts(loader) == [10, 10]


class Refilling:
    def __init__(self, buffers, form=lambda buffer: {"x": buffer}):
        self.buffers, self.form = buffers, form

    def __len__(self):
        return 40

    def __getitem__(self, row):
        buffer = self.buffers[row % len(self.buffers)]
        buffer[0] = row
        return self.form(buffer)

    __call__ = __getitem__


class RefillingBatches(Refilling):
    def __getitems__(self, rows):
        self.buffers[: len(rows), 0] = rows
        return [{"x": buffer} for buffer in self.buffers[: len(rows)]]


def one_dict():
    sample = {}
    return Refilling([[0]], lambda buffer: sample.update(x=buffer.copy()) or sample)


REFILLING = [
    pytest.param(lambda: Refilling([ones(2)]), id="array"),
    pytest.param(lambda: Refilling([ones(3_000_000)], lambda x: {"x": x}), id="huge array"),
    pytest.param(lambda: Refilling([ones(4)], lambda x: {"x": x[:2]}), id="view"),
    pytest.param(lambda: Refilling([[0, 0]]), id="list"),
    pytest.param(one_dict, id="dict"),
    pytest.param(lambda: Refilling(np.ones((12, 2))), id="ring"),
    torch_case(lambda: Refilling([tensor(ones(2))]), id="tensor"),
]


@each_route
@pytest.mark.parametrize("make", REFILLING)
@pytest.mark.parametrize("role", ["source", "wrapped source", "transform"])
def test_a_refilled_buffer_gives_right_rows(make, role, route):
    maker, options = (
        make(),
        {"collate_fn": lambda rows: {"x": np.array([[r["x"][0]] for r in rows])}},
    )
    if role == "transform":
        options["transform"], maker = maker, range(40)
    elif role == "wrapped source":
        maker = bk.sources.Concat([maker])
    if len(make()[0]["x"]) > LARGE:
        maker = bk.sources.Subset(maker, range(3))
    with bk.Loader(maker, 20, **options, **route) as loader:
        assert firsts(loader) == list(range(len(maker)))


def test_a_buffer_for_whole_batches_gives_right_rows_in_blocks():
    loader = bk.Loader(RefillingBatches(np.ones((64, 2))), 40, shuffle_window=40)
    assert sorted(firsts(loader)) == list(range(40))


def test_a_streams_transform_may_refill_a_buffer():
    assert firsts(bk.Loader(iter(range(40)), 20, transform=Refilling([ones(2)]))) == [*range(40)]


def test_rows_that_share_a_constant_are_read_once():
    read, constant = [], ones(2)
    source = Refilling(np.ones((40, 2)), lambda x: read.append(x[0]) or {"x": x, "c": constant})
    assert firsts(bk.Loader(source, 20)) == read == list(range(40))


def test_the_kernel_and_python_find_the_same_shared_parts():
    random, array = np.random.default_rng(0), ones(40)
    pool = [array[:0], np.float32(1), "text", (1, 2), *(array[at:] for at in range(20))]
    pool += [[1], [array[30:]], {"a": 1}, bytearray(1), Graph(), Path("a")]
    pool += [collections.OrderedDict(a=array[31:]), collections.namedtuple("One", "a")(array[1:])]
    verdicts = set()
    for _ in range(300):
        samples = [(pool[a], {"b": pool[b]}) for a, b in random.integers(len(pool), size=(3, 2))]
        verdicts.add(verdict := _snapshot._plain_shares_memory(samples))
        assert _snapshot.shares_memory(samples) == verdict
    assert verdicts == {False, True}
    assert not _snapshot.shares_memory([ones(1) for _ in range(5000)])


class Fresh:
    """Each sample is new, but for a part that ``keep`` may hold on to in some way."""

    def __init__(self, keep):
        self.keep, self.kept = keep, {}

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return {"parts": [{"x": self.keep(self.kept, row)}]}


def weakly(kept, row):
    array = kept.setdefault("cache", weakref.WeakValueDictionary()).setdefault(row % 2, ones(2))
    return array if row >= 20 else array.copy()


@pytest.mark.parametrize(
    "keep",
    [
        pytest.param(lambda kept, row: ones(2), id="nothing"),
        pytest.param(lambda kept, row: kept.setdefault(row, ones(2)), id="array"),
        pytest.param(lambda kept, row: kept.setdefault(row, ones(2))[:], id="base"),
        pytest.param(lambda kept, row: kept.setdefault(row, [1.0, 1.0]), id="list"),
        pytest.param(lambda kept, row: np.frombuffer(ones(2).tobytes(), "float32"), id="read-only"),
        pytest.param(weakly, id="weak"),
    ],
)
@pytest.mark.parametrize("copies", [1, 3])
def test_a_new_sample_may_be_changed_whatever_of_it_the_source_has_kept(keep, copies):
    def halve(sample):
        x = sample["parts"][0]["x"]
        x[0] /= 2
        return {"x": np.asarray(x)}

    transform = bk.transforms.FlatMap(lambda sample: [sample] * copies) + halve
    loader = bk.Loader(Fresh(keep), 8, transform=transform, backend="numpy")
    assert firsts(loader) == firsts(loader) == [0.5] * 40 * copies


def test_tensors_that_were_met_before_their_backend_are_copied_once_it_is_there():
    class Tensor:
        def __init__(self, array):
            self.array = array

        def __hash__(self):
            return id(self)

    class Late(bk.Batcher):
        name = "late"
        from_numpy = staticmethod(Tensor)
        to_numpy = staticmethod(lambda tensor: tensor.array)
        owns = staticmethod(lambda value: isinstance(value, Tensor))

    def double(sample):
        sample.array *= 2
        return sample

    source = [Tensor(ones(2))]
    bk.Loader(source, transform=lambda sample: sample).peek()
    (batch,) = bk.Loader(source, transform=double, backend=Late())
    assert (batch.array.tolist(), source[0].array.tolist()) == ([[2, 2]], [1, 1])
