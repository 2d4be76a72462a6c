import inspect
import json
from functools import partial
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from gluonts import transform as gt
from gluonts.dataset import loader as theirs
from gluonts.dataset.common import FileDataset, ListDataset
from gluonts.dataset.pandas import PandasDataset
from gluonts.dataset.split import split
from gluonts.itertools import Cached, Cyclic, IterableSlice, PseudoShuffled, rows_to_columns
from gluonts.time_feature import time_features_from_frequency_str

import batchkit as bk
from batchkit.integrations import gluonts as ours
from tests.support import everything, indices

LOADERS = ["TrainDataLoader", "ValidationDataLoader", "InferenceDataLoader"]
ARRAYS = ["future_target", "past_target", "past_time_feat"]


def records(count=7):
    return [
        {
            "start": "2020-01-01 00:00",
            "target": [100.0 * row + step for step in range(10 + row % 5)],
            "item_id": f"s{row}",
            "feat_static_cat": [row],
        }
        for row in range(count)
    ]


def dataset(count=7):
    return ListDataset(records(count), "h")


def chain(sampler=None, future=2):
    sampler = sampler or gt.ValidationSplitSampler(min_future=future)
    features = time_features_from_frequency_str("h")
    return gt.AddTimeFeatures("start", "target", "time_feat", features, 2) + gt.InstanceSplitter(
        "target", "is_pad", "start", "forecast_start", sampler, 12, 2, 0, True, ["time_feat"]
    )


def by_chance(num_instances=1.0):
    return chain(gt.ExpectedNumInstanceSampler(num_instances=num_instances, min_future=2))


def torch_batchify():
    from gluonts.torch.batchify import batchify

    return batchify


def assert_same(got, expected):
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    assert type(got) is type(expected)
    if isinstance(expected, (list, tuple)):
        assert len(got) == len(expected)
        for pair in zip(got, expected):
            assert_same(*pair)
    elif hasattr(expected, "shape"):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(*bk.convert([got, expected], "numpy"))
    else:
        assert got == expected


def assert_same_passes(got, expected, most=None):
    for _ in range(3):
        batches = list(islice(expected, most))
        assert batches
        assert_same(list(islice(got, most)), batches)


def assert_rows_are_named(batches):
    for batch in batches:
        first = np.array(batch["future_target"])[:, 0]
        assert batch.indices.tolist() == (first // 100).tolist()


def odd_entries():
    return [
        {
            "floats": np.full((3, 2), row / 3),
            "ints": np.arange(2) + row,
            "flags": np.array([True, row > 0]),
            "number": row,
            "scalar": np.float32(row),
            "text": "x" * (row + 1),
            "none": None,
            "start": pd.Period("2020-01", "M") + row,
            "list": [row, row + 1],
            "pair": (np.ones(2, "f") * row, np.zeros(2, "f")),
        }
        for row in range(3)
    ]


def test_module_has_just_these_names():
    functions = [*LOADERS, "Transform", "as_stacked_batches", "batchify", "use_batchkit"]
    assert sorted(ours.__all__) == sorted(functions)


@pytest.mark.parametrize("name", [*LOADERS, "as_stacked_batches"])
def test_arguments_are_gluonts_own(name):
    own, mine = (inspect.signature(getattr(m, name)).parameters.values() for m in (theirs, ours))
    assert [(p.name, p.kind) for p in mine][: len(own)] == [(p.name, p.kind) for p in own]
    more = [p.name for p in mine][len(own) :]
    assert more == ["backend", "num_workers", "seed", "loader_options"]


@pytest.mark.main_env
@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("given", [False, True])
def test_loaders_give_what_gluonts_gives(name, given):
    # At inference the future is an array of length 0.
    transform = chain(future=0 if name == "InferenceDataLoader" else 2)
    arguments = {"transform": transform, "batch_size": 3}
    how = {"stack_fn": torch_batchify()} if given else {"backend": "torch"}
    got = getattr(ours, name)(dataset(), **arguments, **how)
    expected = getattr(theirs, name)(dataset(), **arguments, stack_fn=torch_batchify())
    assert_same_passes(got, expected, most=4)


@pytest.mark.main_env
def test_training_epochs_go_on_through_the_cycled_data():
    arguments = {"batch_size": 3, "num_batches_per_epoch": 2, "stack_fn": torch_batchify()}
    with ours.TrainDataLoader(dataset(), transform=chain(), num_workers=2, **arguments) as got:
        assert_same_passes(got, theirs.TrainDataLoader(dataset(), transform=chain(), **arguments))
        assert len(got) == 2
        assert indices(got) == [[4, 5, 6], [0, 1, 2]]


@pytest.mark.parametrize("limit", [None, 2, 9])
@pytest.mark.parametrize("field_names", [None, ARRAYS])
@pytest.mark.parametrize("cyclic", [False, True])
def test_stacked_batches_are_gluonts_own(cyclic, field_names, limit):
    def make(module):
        data = chain().apply(Cyclic(dataset()).stream() if cyclic else dataset())
        return module.as_stacked_batches(
            data, batch_size=3, field_names=field_names, num_batches_per_epoch=limit
        )

    assert_same_passes(make(ours), make(theirs), most=None if limit else 5)
    assert_rows_are_named(islice(make(ours), 9))


def test_stacked_batches_make_an_array_of_any_field():
    assert_same_passes(*(m.as_stacked_batches(odd_entries(), batch_size=2) for m in (ours, theirs)))


@pytest.mark.main_env
def test_output_type_is_applied_to_each_field():
    import torch

    arguments = {"batch_size": 3, "output_type": torch.tensor}
    data = chain().apply(dataset())
    assert_same_passes(
        *(m.as_stacked_batches(data, field_names=ARRAYS, **arguments) for m in (ours, theirs))
    )
    with pytest.raises(bk.SampleError, match=r"(?s)failed on field 'start'.*field_names"):
        list(ours.as_stacked_batches(data, **arguments))


def test_any_backend_gets_the_same_batches(backend):
    arguments = {"transform": chain(), "batch_size": 7}
    [expected] = ours.ValidationDataLoader(dataset(), **arguments)
    with bk.use_backend(backend) as batcher:
        [in_context] = ours.ValidationDataLoader(dataset(), **arguments)
    [stacked] = ours.as_stacked_batches(chain().apply(dataset()), batch_size=7, backend=backend)
    to_numpy = partial(ours.batchify, backend="numpy")
    [converted] = ours.ValidationDataLoader(
        dataset(), **arguments, stack_fn=lambda entries: to_numpy(entries), backend=backend
    )
    for batch in (in_context, stacked, converted):
        assert batch.indices.tolist() == list(range(7))
        assert list(batch["item_id"]) == expected["item_id"]
        for name in ARRAYS:
            assert batcher.owns(batch[name])
            np.testing.assert_array_equal(bk.convert(batch[name], "numpy"), expected[name])


def from_file(folder):
    (folder / "data.json").write_text("\n".join(map(json.dumps, records(40))))
    return FileDataset(folder, "h")


def from_frames(_):
    return PandasDataset(
        {
            entry["item_id"]: pd.Series(
                entry["target"], pd.period_range(entry["start"], periods=len(entry["target"]))
            )
            for entry in dataset(40)
        }
    )


class Unmeasurable:
    def __len__(self):
        raise AssertionError("len() would run the whole pipeline")

    def __iter__(self):
        return iter(dataset(40))


DATASETS = {
    "list": lambda _: dataset(40),
    "file": from_file,
    "pandas": from_frames,
    "cached": lambda _: Cached(gt.SetField("extra", 1).apply(Unmeasurable())),
    "transformed": lambda _: gt.SetField("extra", 1).apply(Unmeasurable()),
    "cyclic": lambda _: Cyclic(dataset(40)),
    "stream": lambda _: Cyclic(dataset(40)).stream(),
    "split": lambda _: split(dataset(40), offset=-1)[0],
}


@pytest.mark.parametrize("kind", DATASETS)
def test_any_gluonts_dataset_works(kind, tmp_path):
    def make(module, transform):
        data = DATASETS[kind](tmp_path)
        arguments = {"batch_size": 16, "num_batches_per_epoch": 2, "stack_fn": rows_to_columns}
        return module.TrainDataLoader(data, transform=transform, **arguments)

    assert_same_passes(make(ours, chain()), make(theirs, chain()))
    loader = make(ours, by_chance())
    assert_rows_are_named(batch for _ in range(3) for batch in loader)


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("kind", ["stream", "file"])
def test_workers_and_a_resume_do_not_change_the_batches(kind, limit, tmp_path):
    def make(**options):
        data = by_chance().apply(DATASETS[kind](tmp_path))
        arguments = {"num_batches_per_epoch": limit, "shuffle_buffer_length": 10}
        return ours.TrainDataLoader(data, batch_size=16, **arguments, **options)

    inline = make()
    expected = [everything(batch) for _ in range(2) for batch in islice(inline, 5)]
    with make(num_workers=2 if limit else 0) as first:
        got = [everything(batch) for batch in islice(first, 3)]
        state = first.state_dict()
    resumed = make()
    resumed.load_state_dict(state)
    got += [everything(batch) for count in (2, 5) for batch in islice(resumed, count)]
    assert got == expected
    assert everything(inline.replay(0, 2)) == expected[2]
    assert everything(next(iter(make(seed=1)))) != expected[0]


def test_iterator_is_read_once_and_each_pass_goes_on():
    started = Cyclic(dataset()).stream()
    next(started)
    loader = ours.as_stacked_batches(chain().apply(started), batch_size=2, num_batches_per_epoch=2)
    names = [name for _ in range(2) for batch in loader for name in batch["item_id"]]
    assert names == ["s1", "s2", "s3", "s4", "s5", "s6", "s0", "s1"]
    assert indices(ours.TrainDataLoader(iter(odd_entries()), batch_size=2)) == [[0, 1], [2]]


def test_shuffle_buffer_mixes_the_entries_and_loses_none():
    data = chain().apply(dataset(40))
    for loader in (
        ours.as_stacked_batches(data, batch_size=40, shuffle_buffer_length=10),
        ours.as_stacked_batches(PseudoShuffled(data, 10), batch_size=40),
        ours.TrainDataLoader(data, batch_size=40, shuffle_buffer_length=10),
    ):
        batch = next(iter(loader))
        assert_rows_are_named([batch])
        assert batch.indices.tolist() != sorted(batch.indices.tolist()) == list(range(40))


def test_one_series_and_a_sampler_that_rarely_draws_is_no_error():
    sampler = gt.ExpectedNumInstanceSampler(num_instances=0.004, min_future=2)
    splitter = gt.InstanceSplitter("target", "is_pad", "start", "forecast_start", sampler, 4, 2)
    loader = ours.TrainDataLoader(dataset(1), transform=splitter, batch_size=8)
    assert next(iter(loader)).indices.tolist() == [0] * 8


def test_other_loader_options_are_passed_on():
    loader = ours.ValidationDataLoader(
        dataset(4), transform=chain(), batch_size=3, pad_last=True, index_field="row"
    )
    assert [batch["row"].tolist() for batch in loader] == [[0, 1, 2], [3, -1, -1]]
    arguments = {"transform": chain(), "batch_size": 3, "num_batches_per_epoch": 1}
    assert indices(ours.TrainDataLoader(dataset(), shard=bk.Shard(1, 2), **arguments)) == [
        [1, 3, 5]
    ]
    assert indices(ours.TrainDataLoader(dataset(), shuffle=True, **arguments)) != [[0, 1, 2]]


def test_stack_fn_may_return_anything_and_cannot_change_the_dataset():
    def wipe(entries):
        entries[0]["target"][:] = -1
        return len(entries)

    data = dataset(3)
    loader = ours.InferenceDataLoader(data, batch_size=2, stack_fn=wipe)
    assert [(rows.tolist(), n) for rows, n in loader.indexed()] == [([0, 1], 2), ([2], 1)]
    assert data[0]["target"][0] == 0


def test_errors_name_the_field_the_rows_and_the_way_out():
    data = gt.FilterTransformation(lambda entry: entry["item_id"] > "s1").apply(dataset())
    message = r"(?s)'target' has shape \(12,\) in row 2 but \(13,\) in row 3.*variable_length=True"
    for make in (ours.InferenceDataLoader, ours.as_stacked_batches):
        with pytest.raises(bk.CollateError, match=message):
            list(make(data, batch_size=2))
    with pytest.raises(bk.SampleError, match="stack_fn failed on rows 2, 3: TypeError"):
        list(ours.InferenceDataLoader(data, batch_size=2, stack_fn=sum))
    with pytest.raises(bk.SampleError, match="row 2 failed: KeyError: 'absent'"):
        list(ours.as_stacked_batches(data, batch_size=2, field_names=["absent"]))
    with pytest.raises(bk.CollateError, match="field 'b' is in row 0 but not in row 1"):
        ours.batchify([{"a": 1, "b": 2}, {"a": 1}])
    with pytest.raises(bk.CollateError, match="'a' has length 2 in row 0 but 1 in row 1"):
        ours.batchify([{"a": [1, 2]}, {"a": [1]}])
    with pytest.raises(bk.SampleError, match="reading row 1 failed: KeyError: 'b'"):
        cached = Cached(gt.SelectFields(["b"]).apply([{"b": 1}, {"a": 1}]))
        ours.TrainDataLoader(cached, batch_size=1)
    with pytest.raises(bk.SourceError, match="empty"):
        list(ours.TrainDataLoader([], batch_size=2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transform": len}, "must be a gluonts Transformation"),
        ({"stack_fn": "torch"}, "stack_fn must be a function"),
        ({"num_batches_per_epoch": 0}, "num_batches_per_epoch"),
        ({"shuffle_buffer_length": -1}, "shuffle_buffer_length"),
        ({"shuffle_window": 9}, "shuffle_buffer_length decides it"),
        ({"num_prefetch": 2}, "num_prefetch is not an option"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours.TrainDataLoader(dataset(), batch_size=2, **arguments)


@pytest.mark.main_env
def test_batchify_equals_that_of_gluonts_torch():
    import torch

    expected = torch_batchify()(odd_entries())
    assert_same(ours.batchify(odd_entries(), backend="torch"), expected)
    assert_same(ours.batchify(odd_entries(), device=torch.device("cpu")), expected)
    assert_same(ours.batchify(odd_entries(), "cpu"), expected)
    assert type(ours.batchify([{"x": np.ones(1)}], "cpu", backend="numpy")["x"]) is np.ndarray
    assert ours.batchify(odd_entries()).indices.tolist() == [0, 1, 2]


def uneven_entries():
    return [
        {"x": np.ones((n, 2)) * n, "empty": np.zeros(0), "pair": [np.arange(n) + 1], "n": n}
        for n in (2, 0, 3)
    ]


@pytest.mark.parametrize(
    ("right", "padded"),
    [(True, [[1, 2, 0], [0, 0, 0], [1, 2, 3]]), (False, [[0, 1, 2], [0, 0, 0], [1, 2, 3]])],
)
def test_variable_length_pads_on_any_backend(backend, right, padded):
    stack_fn = partial(ours.batchify, variable_length=True, is_right_pad=right)
    [batch] = ours.InferenceDataLoader(
        uneven_entries(), batch_size=3, stack_fn=stack_fn, backend=backend
    )
    batch = bk.convert(batch, "numpy")
    assert batch["pair"][0].tolist() == padded
    assert (batch["x"].shape, batch["empty"].tolist()) == ((3, 3, 2), [[0]] * 3)


@pytest.mark.backend("mxnet")
@pytest.mark.parametrize("dtype", [{}, {"dtype": np.float64}])
def test_batchify_equals_that_of_gluonts_mx(dtype):
    import mxnet as mx
    from gluonts.mx.batchify import batchify

    own = inspect.signature(batchify).parameters
    assert list(inspect.signature(ours.batchify).parameters)[: len(own)] == list(own)
    assert_same(ours.batchify(odd_entries(), mx.cpu(), **dtype), batchify(odd_entries(), **dtype))
    for right in (True, False):
        arguments = {"variable_length": True, "is_right_pad": right, **dtype}
        got = ours.batchify(uneven_entries(), backend="mxnet", **arguments)
        assert_same(got, batchify(uneven_entries(), **arguments))


@pytest.mark.backend("mxnet")
@pytest.mark.parametrize("given", [False, True])
def test_loader_gives_what_gluonts_mx_gives(given):
    from gluonts.mx.batchify import batchify

    arguments = {"transform": chain(), "batch_size": 3, "num_batches_per_epoch": 2}
    how = {"stack_fn": batchify} if given else {"backend": "mxnet"}
    got = ours.TrainDataLoader(dataset(), **arguments, **how)
    assert_same_passes(got, theirs.TrainDataLoader(dataset(), **arguments, stack_fn=batchify))


@pytest.mark.parametrize("delivered", [2, 3])
def test_resumed_pass_ends_at_its_limit(delivered):
    def make():
        return ours.as_stacked_batches([{"x": 0}] * 20, batch_size=2, num_batches_per_epoch=3)

    whole, first = [[0, 1], [2, 3], [4, 5]], make()
    list(islice(first, delivered))
    resumed, pinned = make(), make()
    for loader in (resumed, pinned):
        loader.load_state_dict(first.state_dict())
    pinned.set_epoch(0)
    assert indices(pinned) == whole[delivered:]
    assert [indices(resumed), indices(resumed)] == [whole[delivered:] or whole, whole]


@pytest.mark.parametrize("where", ["transform", "stack_fn"])
def test_step_that_failed_is_tried_again_and_is_not_counted_as_delivered(where):
    failures = [OSError("busy")]

    def flaky(given):
        if failures and given in ({"x": 32}, [{"x": x} for x in range(32, 48)]):
            raise failures.pop()
        return given if where == "transform" else ours.batchify(given)

    def make():
        how = {where: gt.AdhocTransform(flaky) if where == "transform" else flaky}
        return ours.InferenceDataLoader([{"x": x} for x in range(64)], batch_size=16, **how)

    loader, got = make(), []
    batches = iter(loader)
    with pytest.raises(bk.SampleError, match="busy"):
        for batch in batches:
            got += batch["x"]
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    for rest in (batches, resumed):
        assert got + [x for batch in rest for x in batch["x"]] == list(range(64))


def test_slice_of_a_stream_is_cycled_as_in_gluonts():
    def passes(module):
        data = IterableSlice(Cyclic(dataset()).stream(), 4)
        arguments = {"batch_size": 2, "num_batches_per_epoch": 3, "stack_fn": rows_to_columns}
        loader = module.TrainDataLoader(data, **arguments)
        return [[batch["item_id"] for batch in loader] for _ in range(3)]

    assert passes(ours) == passes(theirs)


def test_split_of_an_iterator_is_read_once():
    data = chain().apply(split(iter(dataset()), offset=-1)[0])
    loader = ours.TrainDataLoader(data, batch_size=2, num_batches_per_epoch=3)
    assert [indices(loader) for _ in range(3)] == [[[0, 1], [2, 3], [4, 5]], [[6]], []]


def test_unknown_length_does_not_advise_an_option_that_is_refused():
    with pytest.raises(TypeError, match=r"no fixed number of batches.\nCount them in a pass"):
        len(ours.ValidationDataLoader(dataset(), batch_size=2))


@pytest.mark.backend("torch")
def test_adapter_that_would_skip_the_stacking_refuses_the_loader():
    loader = ours.ValidationDataLoader(dataset(), transform=chain(), batch_size=2)
    with pytest.raises(TypeError, match=r"(?s)an __iter__ of its own.*gluonts\.Transform"):
        bk.integrations.torch.as_dataloader(loader)
