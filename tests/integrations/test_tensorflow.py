"""A loader as a tf.data.Dataset, and a tf.data.Dataset as a source."""

import collections
import dataclasses

import numpy as np
import pytest

import batchkit as bk
from batchkit.integrations.tensorflow import as_dataset
from tests.support import Rows, everything, indices, plain, run_python

pytestmark = pytest.mark.backend("tensorflow")

TEXTS = [{"ids": list(range(i // 4 + 1)), "name": f"é{i}", "y": i % 2} for i in range(10)]


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def shapes(dataset):
    import tensorflow as tf

    return tf.nest.map_structure(lambda spec: str(spec.shape), dataset.element_spec)


def rows_of(dataset):
    return [rows.tolist() for rows, _ in dataset.as_numpy_iterator()]


def test_elements_are_the_loaders_batches_with_strings_and_padding(tf):
    loader = bk.Loader(TEXTS, 4, fields={"ids": bk.Pad(-1, mask="mask", lengths="n")})
    dataset = as_dataset(loader)
    assert dataset.element_spec == {
        "ids": tf.TensorSpec([None, None], tf.int64),
        "mask": tf.TensorSpec([None, None], tf.bool),
        "n": tf.TensorSpec([None], tf.int64),
        "name": tf.TensorSpec([None], tf.string),
        "y": tf.TensorSpec([None], tf.int64),
    }
    assert dataset.cardinality() == len(dataset) == 3
    for element, batch in zip(list(dataset), loader, strict=True):
        assert plain(element) == plain(batch) | {"name": [name.encode() for name in batch["name"]]}


@pytest.mark.parametrize(
    ("rule", "options", "wanted"),
    [
        (bk.Pad(), {"drop_last": True}, "(2, None, 3)"),
        (bk.Pad(length=6), {"pad_last": True}, "(2, 6, 3)"),
        (bk.Pad(multiple_of=2), {"drop_last": True, "max_errors": 1}, "(None, None, 3)"),
        (bk.Pad(time_major=True), {"pad_last": True}, "(None, 2, 3)"),
        (bk.Ragged(), {"pad_last": True}, "(None, 3)"),
        (np.concatenate, {}, "(None, None)"),
    ],
)
def test_only_axes_that_cannot_change_are_known(rule, options, wanted):
    source = Rows(5, lambda i: {"in": {"x": np.full((i + 1, 3), i)}})
    loader = bk.Loader(source, 2, fields={"in.x": rule}, **options)
    dataset = as_dataset(loader)
    assert shapes(dataset) == {"in": {"x": wanted}}
    assert plain(list(dataset)) == plain(list(loader))


def test_rules_follow_a_tuples_items_when_some_are_dropped_and_added():
    source = Rows(4, lambda i: (None, [1] * (i + 1), np.zeros(3)))
    fields = {0: bk.Drop(), 1: bk.Pad(mask="mask")}
    loader = bk.Loader(source, 2, fields=fields, index_field="row", drop_last=True)
    dataset = as_dataset(loader)
    assert shapes(dataset) == ("(2, None)", "(2, 3)", "(2, None)", "(2,)")
    assert plain(list(dataset)) == plain(list(loader))


def test_every_kind_of_sample_has_an_element():
    pair = collections.namedtuple("Pair", "a b")
    record = dataclasses.make_dataclass("Record", ["a", "b"])
    for sample, wanted in [
        (1.5, [1.5]),
        (b"a\0", [b"a\0"]),
        (["a", "b"], [[b"a", b"b"]]),
        (pair(1, 2), [[1], [2]]),
        (record(1, 2), {"a": [1], "b": [2]}),
        ([np.ones(1), {"a": 2}], [[[1]], {"a": [2]}]),
    ]:
        assert plain(list(as_dataset(bk.Loader([sample])))) == [wanted]


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 2}, {"shuffle_window": 4}])
def test_each_iteration_is_the_next_epoch_and_making_the_dataset_moves_nothing(options):
    loader, twin = (bk.Loader(Rows(10), 4, shuffle=True, **options) for _ in range(2))
    dataset = as_dataset(loader, indices=True)
    assert loader.state_dict() == twin.state_dict()
    for _ in range(3):
        assert rows_of(dataset) == indices(twin)
        assert loader.state_dict() == twin.state_dict()


def test_the_loaders_state_is_never_ahead_of_the_loop():
    loader = bk.Loader(Rows(200), 2)
    steps = [loader.state_dict()["step"] for _ in as_dataset(loader)]
    assert steps == list(range(1, 101))


@pytest.mark.parametrize(
    "chain",
    [
        lambda data: data.prefetch(-1),
        lambda data: data.map(lambda *element: element, num_parallel_calls=4).prefetch(50).take(25),
        lambda data: data.repeat(2).prefetch(7),
        lambda data: data.filter(lambda rows, _: True).take(9),
    ],
)
def test_a_state_leaves_out_what_tensorflow_has_read_ahead(chain):
    def load():
        return bk.Loader(Rows(40), 2, shuffle=True)

    loader, twin = load(), load()
    wanted = indices(twin) + indices(twin) + indices(twin)
    dataset = chain(as_dataset(loader, indices=True))
    states = [loader.state_dict() for _ in dataset.as_numpy_iterator()]
    for seen, state in enumerate([*states, loader.state_dict()], 1):
        resumed = load()
        resumed.load_state_dict(state)
        assert next(iter(resumed)).indices.tolist() == wanted[min(seen, len(states))]


def test_a_state_counts_what_a_compiled_step_takes_from_a_prefetching_iterator(tf):
    loader = bk.Loader(Rows(40), 2)
    iterator = iter(as_dataset(loader).prefetch(10))
    step = tf.function(lambda iterator: next(iterator), autograph=False)
    for seen in range(1, 21):
        step(iterator)
        assert loader.state_dict()["step"] == seen


@pytest.mark.parametrize(
    "chain",
    [
        lambda data: data.shuffle(5),
        lambda data: data.filter(lambda _: True).prefetch(2),
        lambda data: data.map(lambda batch: batch, 2, False),
    ],
)
def test_behind_a_reader_that_cannot_be_followed_only_an_epochs_start_is_saved(chain):
    loader = bk.Loader(Rows(8), 2)
    dataset = as_dataset(loader)
    for _ in chain(dataset):
        with pytest.raises(bk.StateError, match=r"call loader\.set_epoch"):
            loader.state_dict()
    loader.set_epoch(1)
    assert (loader.state_dict()["epoch"], loader.state_dict()["step"]) == (1, 0)
    assert [loader.state_dict()["step"] for _ in dataset] == [1, 2, 3, 4]


def test_an_epoch_chosen_after_the_dataset_was_made_is_followed():
    loader, twin = (bk.Loader(Rows(10), 4, shuffle=True, backend="torch") for _ in range(2))
    dataset = as_dataset(loader, indices=True)
    loader.set_epoch(5)
    twin.set_epoch(5)
    assert rows_of(dataset) == indices(twin)


def test_a_generator_loses_no_row_and_has_unknown_cardinality(tf):
    dataset = as_dataset(bk.Loader(iter(range(100)), 8))
    assert dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY
    assert np.concatenate(list(dataset)).tolist() == list(range(100))


def test_a_resumed_loader_gives_the_rest_of_its_epoch(tf):
    first, resumed, late = (bk.Loader(Rows(10), 4, shuffle=True) for _ in range(3))
    batches = iter(first)
    next(batches)
    too_early = as_dataset(late)
    resumed.load_state_dict(first.state_dict())
    late.load_state_dict(first.state_dict())
    dataset = as_dataset(resumed, indices=True)
    assert [rows_of(dataset), rows_of(dataset)] == [indices(batches), indices(first)]
    with pytest.raises(tf.errors.OpError, match="Call as_dataset after load_state_dict"):
        list(too_early)


@pytest.mark.parametrize("epoch_first", [True, False])
def test_the_rest_of_a_finished_epoch_is_empty(epoch_first):
    first, resumed = (bk.Loader(Rows(10), 4, shuffle=True) for _ in range(2))
    list(first)
    resumed.load_state_dict(first.state_dict())
    if epoch_first:
        resumed.set_epoch(0)
    dataset = as_dataset(resumed, indices=True)
    if not epoch_first:
        resumed.set_epoch(0)
    assert [rows_of(dataset), rows_of(dataset)] == [[], indices(first)]


class FirstRows:
    """A sampler that gives one more row in each epoch, from the epoch's number on."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.epoch + 1

    def __iter__(self):
        return iter(range(self.epoch, 2 * self.epoch + 1))


def test_an_epoch_set_on_the_sampler_is_followed_and_another_length_is_named(tf):
    sampler = FirstRows()
    loader = bk.Loader(Rows(10), 3, sampler=sampler)
    dataset = as_dataset(loader, indices=True)
    sampler.set_epoch(2)
    assert rows_of(dataset) == [[2, 3, 4]]
    with pytest.raises(tf.errors.OpError, match=r"promised 1 batches .* next pass has 2"):
        list(dataset)
    assert rows_of(as_dataset(loader, indices=True)) == [[3, 4, 5], [6]]


def test_a_strategy_shards_only_what_the_loader_has_not():
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    for shard in (bk.Shard(1, 2), None):
        dataset = as_dataset(bk.Loader(Rows(6), shard=shard), indices=True)
        assert rows_of(auto_shard_dataset(dataset, 2, 1)) == [[1], [3], [5]]
    dataset = as_dataset(bk.Loader(Rows(6), sampler=[1, 3, 5], shard=False), indices=True)
    assert rows_of(auto_shard_dataset(dataset, 2, 1)) == [[1], [3], [5]]


def test_a_batch_whose_rows_are_all_skipped_breaks_no_promise():
    loader = bk.Loader([1, 0, 4], transform=lambda x: 1 / x, max_errors=1)
    assert plain(list(as_dataset(loader))) == [[1.0], [0.25]]


def test_kept_elements_are_unchanged_by_later_ones_from_workers():
    source = Rows(40, lambda i: np.full((64, 1024), i, np.uint8))
    with bk.Loader(source, 2, shuffle=True, num_workers=2) as loader:
        kept = list(as_dataset(loader, indices=True).prefetch(2))
    assert sorted(row for rows, _ in kept for row in rows.numpy()) == list(range(40))
    assert all((images.numpy() == rows.numpy()[:, None, None]).all() for rows, images in kept)


def test_what_has_no_element_spec_is_refused_at_once():
    for value, found in [(None, "NoneType"), (np.datetime64("2020"), "datetime64")]:
        with pytest.raises(bk.BackendError, match=rf"(?s)field 'v' holds {found}.*bk.Drop"):
            as_dataset(bk.Loader([{"v": value}]))
    with pytest.raises(bk.BackendError, match="field 'v' holds rows of unequal length"):
        as_dataset(bk.Loader([{"v": ["a"]}, {"v": ["a", "b"]}], 2))
    with pytest.raises(bk.SourceError, match="no batch"):
        as_dataset(bk.Loader(Rows(3), 4, drop_last=True))
    with pytest.raises(TypeError, match=r"takes a bk\.Loader, not a list"):
        as_dataset([1])


def test_a_later_batch_that_does_not_fit_is_named_and_never_narrowed(tf):
    assert plain(list(as_dataset(bk.Loader([0.5, 2])))) == [[0.5], [2.0]]
    for later, message in [([0.5], "is float64, but int64"), ([1, 2], r"has shape \(1, 2\)")]:
        with pytest.raises(tf.errors.OpError, match=f"field 'v' {message}"):
            list(as_dataset(bk.Loader([{"v": [1]}, {"v": later}])))


def test_a_field_that_only_a_later_batch_has_is_never_dropped(tf):
    arrays = bk.Loader([np.ones(1)] * 3, batch_sampler=[[0], [1, 2]], collate_fn=list)
    for loader, field in [(bk.Loader([{"a": 1}, {"a": 1, "b": 2}]), "b"), (arrays, "1")]:
        with pytest.raises(tf.errors.OpError, match=f"field '{field}' is in some batches"):
            list(as_dataset(loader))


def test_an_error_names_a_tuples_item_as_the_rules_do(tf):
    with pytest.raises(tf.errors.OpError, match=r"fields=\{'1': bk.Pad"):
        list(as_dataset(bk.Loader([(0, [1]), (0, [1, 2])], fields={0: bk.Drop()})))


def test_empty_rows_and_nan_fit_the_first_batchs_spec():
    rows = [{"boxes": [[0.5, 2]], "v": 1.0}, {"boxes": [], "v": np.float32("nan")}]
    _, last = as_dataset(bk.Loader(rows, fields={"boxes": bk.Pad()}))
    assert last["boxes"].shape == (1, 0, 2) and np.isnan(last["v"]).all()


def test_what_a_collate_fn_gives_is_read_by_columns(tf):
    loader = bk.Loader([(1, "a")] * 3, 2, collate_fn=lambda rows: tuple(zip(*rows)))
    assert plain(list(as_dataset(loader))) == [[[1, 1], [b"a", b"a"]], [[1], [b"a"]]]
    with pytest.raises(bk.BackendError, match="holds a RaggedTensor"):
        as_dataset(bk.Loader([[1], [1, 2]], 2, collate_fn=tf.ragged.constant))


def test_a_model_learns_from_the_dataset_in_a_compiled_loop(tf):
    x = np.random.default_rng(0).normal(size=(64, 2)).astype("f4")
    dataset = as_dataset(bk.Loader({"x": x, "y": x @ np.float32([2, -1])}, 8, shuffle=True))
    weights = tf.Variable([0.0, 0.0])

    @tf.function(autograph=False)
    def step(iterator):
        batch = next(iterator)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.linalg.matvec(batch["x"], weights) - batch["y"]) ** 2)
        weights.assign_sub(0.2 * tape.gradient(loss, weights))

    iterator = iter(dataset.repeat(4))
    for _ in range(32):
        step(iterator)
    np.testing.assert_allclose(weights.numpy(), [2, -1], atol=0.01)


@pytest.mark.main_env
def test_a_tf_dataset_is_a_stream_that_gives_the_same_batches_with_workers(tf):
    columns = {"x": np.arange(80, dtype="f4").reshape(40, 2), "name": [f"n{i}" for i in range(40)]}
    source = tf.data.Dataset.from_tensor_slices(columns)

    def change(row):
        return {"x": np.asarray(row["x"]) * 2, "name": row["name"].decode()}

    inline = bk.Loader(source, 16, transform=change, shuffle_window=8)
    for batch in bk.Loader(source, 16):
        assert (batch["x"] == columns["x"][batch.indices]).all()
        assert batch["name"] == [b"n%d" % row for row in batch.indices]
    with bk.Loader(source, 16, transform=change, shuffle_window=8, num_workers=1) as loader:
        for _ in range(2):
            assert list(map(everything, loader)) == list(map(everything, inline))


def test_a_tf_dataset_can_feed_the_dataset_that_is_made_of_its_loader(tf):
    dataset = as_dataset(bk.Loader(tf.data.Dataset.range(70), 32))
    for _ in range(2):
        assert np.concatenate(list(dataset)).tolist() == list(range(70))


@pytest.mark.main_env
def test_a_loader_puts_every_field_on_its_device_and_reading_ahead_does_not_block_exit():
    # The number of devices can be set only before TensorFlow has run anything.
    run_python("""
        import time

        import tensorflow as tf

        import batchkit as bk

        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        rows = [{"x": 0.5, "none": [], "name": "a"}]
        spec = tf.DeviceSpec.from_string("/device:CPU:1")
        for device in ("cpu:1", "/device:CPU:1", spec, tf.config.list_logical_devices("CPU")[1]):
            (batch,) = bk.Loader(rows, backend="tf", device=device)
            for field in (batch["x"], batch["none"], batch.to("float16")["x"]):
                assert field.device.endswith("CPU:1"), field.device
            assert batch["x"].numpy().tolist() == [0.5] and batch["name"] == ["a"]
            assert batch.to("cpu:0")["x"].device.endswith("CPU:0")

        slow = bk.Loader(range(10_000), transform=lambda row: time.sleep(0.05) or row)
        dataset = bk.integrations.tensorflow.as_dataset(slow)
        reading_ahead = iter(dataset.repeat().prefetch(10_000))
        next(reading_ahead)
    """)


def test_loader_whose_own_iteration_would_be_skipped_is_refused():
    class Doubled(bk.Loader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with pytest.raises(TypeError, match="Doubled, which has an __iter__ of its own"):
        bk.integrations.tensorflow.as_dataset(Doubled([1, 2]))
