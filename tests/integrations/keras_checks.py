"""Run by test_keras.py, once for each Keras backend, which is fixed when Keras is imported."""

import itertools
import os

import keras
import numpy as np
import pytest

import batchkit as bk
from batchkit.integrations.keras import as_dataset

X = np.random.default_rng(0).normal(size=(22, 2)).astype("f4")
Y = X @ np.float32([[2], [-1]])
ROWS = [{"x": x, "y": y, "name": "a"} for x, y in zip(X, Y)]


def linear():
    """Not built, so that Keras reads a batch to build it."""
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    return model


def by_hand(passes, weights=None):
    weights = np.zeros((2, 1)) if weights is None else weights
    for batch in itertools.chain(*passes):
        x, y = batch["x"], batch["y"]
        weights = weights - 0.1 * 2 * x.T @ (x @ weights - y) / len(x)
    return weights


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def each_keras_epoch_is_one_loader_epoch():
    model = linear()
    loader, twin = (bk.Loader(ROWS, 8, shuffle=True) for _ in range(2))
    data = as_dataset(loader, x="x", y="y")
    held_out = as_dataset(bk.Loader(ROWS, 11), x="x", y="y")
    history = model.fit(data, epochs=3, validation_data=held_out, verbose=0).history
    weights = by_hand([twin] * 3)
    close(model.get_weights()[0], weights)
    assert loader.state_dict() == twin.state_dict()
    loss = ((X @ weights - Y) ** 2).mean()
    close([history["val_loss"][-1], model.evaluate(held_out, verbose=0)], [loss, loss])
    close(model.predict(as_dataset(bk.Loader(ROWS, 8), x="x"), verbose=0), X @ weights)

    # The rest of a resumed epoch, and then a whole one.
    rest = iter(twin)
    next(rest)
    loader.load_state_dict(twin.state_dict())
    model.fit(data, epochs=2, verbose=0)
    weights = by_hand([rest, twin], weights)
    close(model.get_weights()[0], weights)

    stream, twin = (bk.Loader(ROWS, 8, transform=bk.transforms.Filter(bool)) for _ in range(2))
    data = as_dataset(stream, x="x", y="y")
    model.fit(data, epochs=2, validation_data=data, verbose=0)
    close(model.get_weights()[0], by_hand([twin] * 2, weights))

    # Nor is a later epoch cut to a resumed one's length, which Keras takes for that of all.
    filtered = {"batch_size": 8, "transform": bk.transforms.Filter(bool)}
    for before, after in [(filtered, filtered), ({"batch_size": 8}, {"batch_size": 4})]:
        saved = bk.Loader(ROWS, **before)
        assert len(list(itertools.islice(saved, 2))) == 2
        resumed, twin = (bk.Loader(ROWS, **after) for _ in range(2))
        resumed.load_state_dict(saved.state_dict())
        twin.load_state_dict(saved.state_dict())
        with pytest.raises(ValueError, match="goes on from an earlier pass"):
            model.predict(as_dataset(resumed, x="x"))
        weights = model.get_weights()[0]
        model.fit(as_dataset(resumed, x="x", y="y"), epochs=2, verbose=0)
        close(model.get_weights()[0], by_hand([twin] * 2, weights))
        assert resumed.state_dict()["step"] == twin.state_dict()["step"]

    resumed.load_state_dict(twin.state_dict())
    resumed.set_epoch(1)
    with pytest.raises(bk.StateError, match="leave out set_epoch"):
        model.fit(as_dataset(resumed, x="x", y="y"), verbose=0)
    with pytest.raises(ValueError, match="class_weight needs one field"):
        model.fit(as_dataset(loader, x="x", y=["y"]), class_weight={0: 2})
    with pytest.raises(ValueError, match="loader that shuffles"):
        model.predict(as_dataset(loader, x="x"))
    with pytest.raises(ValueError, match="y must come from the loader"):
        model.fit(data, Y)


def building_a_model_takes_no_row_and_no_epoch():
    model = linear()
    model.fit(as_dataset(bk.Loader(iter(ROWS), 8), x="x", y="y"), verbose=0)
    close(model.get_weights()[0], by_hand([bk.Loader(ROWS, 8)]))

    model = linear()
    loader, twin = (bk.Loader(ROWS, 8, shuffle=True, batches_per_epoch=1) for _ in range(2))
    model.fit(as_dataset(loader, x="x", y="y"), epochs=3, verbose=0)
    close(model.get_weights()[0], by_hand([twin] * 3))

    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    predicted = model.predict(as_dataset(bk.Loader(iter(X), 8)), verbose=0)
    close(predicted, X.sum(1, keepdims=True))


def padded_widths_may_change_late_and_classes_are_weighed():
    texts = [{"ids": [1] * (1 + i // 4), "label": i % 2} for i in range(6)]
    inputs = {"tokens": keras.Input([None], dtype="int32", name="tokens")}
    steps = keras.layers.Embedding(2, 1, embeddings_initializer="ones")(inputs["tokens"])
    model = keras.Model(inputs, keras.ops.sum(steps, axis=1))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)
    loader = bk.Loader(texts, 2, fields={"ids": bk.Pad()})
    data = as_dataset(loader, x={"tokens": "ids"}, y="label")
    options = {"class_weight": {0: 3, 1: 1}, "validation_data": data, "verbose": 0}
    history = model.fit(data, epochs=2, **options).history
    close([history["loss"], history["val_loss"]], [[19 / 6] * 2, [7 / 6] * 2])


def filler_is_never_counted():
    model, loader = linear(), bk.Loader(ROWS, 8, pad_last=True)
    model.fit(as_dataset(loader, x="x", y="y"), verbose=0)
    weights = by_hand([bk.Loader(ROWS, 8)])
    close(model.get_weights()[0], weights)
    no_row_for_last_step = bk.Loader(ROWS[:5], shard=bk.Shard(1, 2))
    for data, rows in [(loader, slice(None)), (no_row_for_last_step, [1, 3])]:
        loss = model.evaluate(as_dataset(data, x="x", y="y"), verbose=0)
        close(loss, ((X @ weights - Y)[rows] ** 2).mean())
        close(model.predict(as_dataset(data, x="x"), verbose=0), X[rows] @ weights)
    if keras.backend.backend() == "tensorflow":
        pairs = bk.integrations.tensorflow.as_dataset(loader).map(lambda it: (it["x"], it["y"]))
        close(model.predict(pairs, verbose=0)[: len(X)], X @ weights)
        with pytest.raises(Exception, match="Keras would count the filler"):
            model.evaluate(pairs, verbose=0)


def callbacks_save_the_steps_that_were_trained():
    loader, saved = bk.Loader(ROWS, 4), []

    def save(*_, **__):
        state = loader.state_dict()
        saved.append(6 * state["epoch"] + state["step"])

    def check(model, data):
        loader.set_epoch(0)
        saved.clear()
        hooks = dict.fromkeys(["on_train_batch_begin", "on_train_batch_end", "on_epoch_end"], save)
        model.fit(data, epochs=2, callbacks=[keras.callbacks.LambdaCallback(**hooks)], verbose=0)
        epoch = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6]
        assert saved == epoch + [6 + step for step in epoch], saved

    check(linear(), as_dataset(loader, x="x", y="y"))
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        pairs = bk.integrations.tensorflow.as_dataset(loader).map(lambda it: (it["x"], it["y"]))
        check(linear(), pairs.prefetch(4))
        with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
            model = linear()
        check(model, as_dataset(loader, x="x", y="y"))


def fields_are_chosen_by_path():
    def first(sample, choice, **options):
        element = next(iter(as_dataset(bk.Loader([sample], **options), **choice)))
        return keras.tree.map_structure(lambda array: array.item(), element)

    sample = {"a": 1, "b": {"c": 2, "d": 3}}
    assert first(sample, {"y": "b.d"}, index_field="row") == ({"a": 1, "b": {"c": 2}}, 3)
    assert first(sample, {"x": ["a", "b.c"]}) == ({"a": 1, "b.c": 2},)
    assert first(sample, {"x": ("b.c", "a"), "y": "a", "sample_weight": "b.d"}) == ((2, 1), 1, 3)
    assert first((1, 2), {}, index_field="row") == (1, 2)
    assert first((1, 2), {"y": 0}) == (2, 1)
    with pytest.raises(bk.CollateError, match=r"(?s)no field 'c'.*'b\.c'"):
        first(sample, {"x": "c"})
    with pytest.raises(ValueError, match="which is which"):
        first((1, 2, 3, 4), {})
    if keras.backend.backend() == "tensorflow":
        assert first("a", {}) == ("a",)
    else:
        with pytest.raises(bk.BackendError, match="field 'name' holds strings"):
            as_dataset(bk.Loader(ROWS), y="y")
    if keras.backend.backend() == "jax":
        with pytest.raises(bk.BackendError, match="cannot hold 1099511627776"):
            first(2**40, {})


def changed_hooks_are_refused_at_set_up():
    from keras.src.trainers.epoch_iterator import EpochIterator

    for hook in ("reset", "_enumerate_iterator"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(EpochIterator, hook, lambda self: None)
            with pytest.raises(bk.BackendError, match="lacks the hooks"):
                as_dataset(bk.Loader(ROWS), x="x")


if __name__ == "__main__":
    assert keras.backend.backend() == os.environ["KERAS_BACKEND"]
    changed_hooks_are_refused_at_set_up()
    each_keras_epoch_is_one_loader_epoch()
    building_a_model_takes_no_row_and_no_epoch()
    padded_widths_may_change_late_and_classes_are_weighed()
    filler_is_never_counted()
    callbacks_save_the_steps_that_were_trained()
    fields_are_chosen_by_path()
